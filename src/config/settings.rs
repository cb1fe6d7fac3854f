//! Everything in a config file but its steps and callbacks.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Period;
use crate::cloud::{aws, azure, gcp, openstack, otc_scaling};
use crate::fleet;
use crate::report::metrics;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    /// The limit for a whole run.
    pub timeout: Period,
    /// How long each step's undo is retried.
    pub undo_timeout: Period,
    /// When the hypervisor cuts power after a stop from outside.
    pub stop_limit: Option<Period>,
    /// A known `stop` counts as `terminate`, for machines that are never restarted.
    pub poweroff_is_final: bool,
    pub openstack: Option<openstack::Settings>,
    pub aws: Option<aws::Settings>,
    pub azure: Option<azure::Settings>,
    pub gcp: Option<gcp::Settings>,
    pub otc_scaling: Option<otc_scaling::Settings>,
    pub fleet: Option<fleet::Settings>,
    pub metrics: Option<metrics::Settings>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            timeout: Period::seconds(15 * 60),
            undo_timeout: Period::seconds(2 * 60),
            stop_limit: None,
            poweroff_is_final: false,
            openstack: None,
            aws: None,
            azure: None,
            gcp: None,
            otc_scaling: None,
            fleet: None,
            metrics: None,
        }
    }
}

impl Settings {
    /// The first top-level key whose value cannot work, and why. Looks at nothing outside the config.
    pub(super) fn problem(&self) -> Option<(&'static str, anyhow::Error)> {
        let positive = |period: &Period| {
            anyhow::ensure!(!period.0.is_zero(), "a time limit must be more than zero");
            Ok(())
        };
        let results = [
            ("timeout", Some(positive(&self.timeout))),
            ("undo_timeout", Some(positive(&self.undo_timeout))),
            ("stop_limit", self.stop_limit.as_ref().map(positive)),
            ("openstack", self.openstack.as_ref().map(openstack::Settings::validate)),
            ("aws", self.aws.as_ref().map(aws::Settings::validate)),
            ("azure", self.azure.as_ref().map(azure::Settings::validate)),
            ("gcp", self.gcp.as_ref().map(gcp::Settings::validate)),
            ("otc_scaling", self.otc_scaling.as_ref().map(otc_scaling::Settings::validate)),
            ("fleet", self.fleet.as_ref().map(fleet::Settings::validate)),
            ("metrics", self.metrics.as_ref().map(metrics::Settings::validate)),
        ];
        results.into_iter().find_map(|(key, result)| Some((key, result?.err()?)))
    }
}
