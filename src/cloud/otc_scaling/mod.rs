//! `[otc_scaling]`: the lifecycle hook of an Open Telekom Cloud scaling group. Also `roll`, which relies on it.

pub mod access;
pub mod api;
mod hook;
mod model;
mod place;
pub mod roll;
mod watcher;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{OnFailure, poll};
use crate::config::{ConfigPath, Period};
use crate::http::{self, Tls};
use crate::runner::Link;
use access::Access;
use api::AutoScaling;
use place::Place;
use watcher::{SOURCE, Search, Watcher};

const TRIGGER: &str = "otc_scaling";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "OtcScaling")]
pub struct Settings {
    /// The scaling group's name or id. Default: whichever group lists this machine.
    pub group: Option<String>,
    /// The INSTANCE_TERMINATING hook to extend and answer. No other is touched.
    pub hook: String,
    /// Whether a failed drain answers the hook, with ABANDON, or leaves it to time out.
    pub on_failure: OnFailure,
    /// A clouds.yaml with an IAM user's key. Default: the keys of the machine's agency.
    pub clouds_file: Option<ConfigPath>,
    /// Its entry, if it has several.
    pub cloud: Option<String>,
    /// How often to ask whether the hook holds this machine.
    pub interval: Period,
    /// The identity service, for an agency. Default: that of the machine's region.
    pub auth_url: Option<Url>,
    /// The Auto Scaling service, without a path. Default: the one in the catalog.
    pub endpoint_url: Option<Url>,
    /// Default: http://169.254.169.254.
    pub metadata_url: Option<Url>,
    /// A private CA for the API, for an agency.
    pub tls: Tls,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            group: None,
            hook: "lameduck".to_owned(),
            on_failure: OnFailure::default(),
            clouds_file: None,
            cloud: None,
            interval: poll::INTERVAL,
            auth_url: None,
            endpoint_url: None,
            metadata_url: None,
            tls: Tls::default(),
        }
    }
}

struct Machine {
    id: String,
    api: AutoScaling,
}

impl Settings {
    /// Refuses values that cannot work anywhere.
    pub fn validate(&self) -> Result<()> {
        ensure!(!self.hook.is_empty(), "`hook` must name a lifecycle hook");
        let has_file = self.clouds_file.is_some();
        ensure!(has_file || self.cloud.is_none(), "`cloud` names an entry of `clouds_file`, which is not set");
        ensure!(
            !has_file || (self.auth_url.is_none() && self.tls == Tls::default()),
            "`auth_url` and `tls` are for an agency; a `clouds_file` has its own `auth_url` and `cacert`"
        );
        [&self.auth_url, &self.endpoint_url, &self.metadata_url]
            .into_iter()
            .flatten()
            .try_for_each(http::check_scheme)?;
        poll::check_interval(self.interval)
    }

    /// Reaches every endpoint with its credentials, once, changing nothing. Says what it found.
    pub async fn probe(&self) -> Result<String> {
        let machine = self.connect().await?;
        let Some(place) = self.find(&machine).await? else {
            return Ok(format!("{} is in no scaling group", machine.id));
        };
        machine.api.holds(&place.group_id, Some(&machine.id)).await?;
        Ok(format!("{} is in {}, whose hook `{}` will hold it", machine.id, place.group_name, self.hook))
    }

    /// How long the hook is sure to hold this machine, with one extension; nothing outside a group.
    /// OTC does not say how many more it grants.
    pub async fn hook_limit(&self) -> Result<Option<Duration>> {
        Ok(self.find(&self.connect().await?).await?.map(|place| place.hook.timeout() + hook::EXTENSION))
    }

    async fn connect(&self) -> Result<Machine> {
        let (id, access) = Access::of_this_machine(self).await?;
        Ok(Machine { id, api: AutoScaling(access) })
    }

    async fn find(&self, machine: &Machine) -> Result<Option<Place>> {
        let place = self.look_for(machine).await?;
        if let (None, Some(group)) = (&place, &self.group) {
            bail!("{} is not in the group {group}; correct `group`", machine.id);
        }
        Ok(place)
    }

    async fn look_for(&self, machine: &Machine) -> Result<Option<Place>> {
        Place::find(&machine.api, &machine.id, self.group.as_deref(), &self.hook).await
    }
}

/// Runs for as long as the table is configured. After an error it is started again, with backoff.
pub async fn serve(settings: Settings, link: Link) -> Result<()> {
    let (watcher, mut search) = (Watcher::new(settings, link), Search::default());
    let polls = watcher.sources.watch(SOURCE, watcher.settings.interval.0, async || watcher.poll(&mut search).await);
    tokio::select! {
        () = polls => Ok(()),
        result = hook::keep(&watcher) => result,
    }
}
