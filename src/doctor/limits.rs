//! Each time limit between a request to stop and the loss of power, and whether the drain fits it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::machine::Machine;
use super::{Finding, Level, Needs, patiently};
use crate::config::Config;
use crate::systemd::logind::{Logind, NO_LIMIT};
use crate::systemd::{GUARD_UNIT, Manager, limit};
use crate::text;

const RAISE: &str = "run `systemctl reload-or-restart lameduck`, and the agent raises it";

#[derive(Debug, Serialize)]
pub struct Limit {
    pub name: String,
    /// `None` if it is switched off.
    #[serde(rename = "seconds", serialize_with = "super::as_seconds")]
    pub span: Option<Duration>,
    /// What sets it.
    pub source: String,
    /// Of the limits that bind the whole drain.
    pub tightest: bool,
    #[serde(skip)]
    rule: Rule,
    #[serde(skip)]
    fix: String,
}

/// When being too short is a problem, and not only a warning.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Rule {
    BelowWorstCase,
    BelowSlowestRun,
    /// A gate or a cloud's notice starts the drain before this limit applies.
    Never,
}

impl Limit {
    pub(super) fn new(name: &str, span: Option<Duration>, source: impl Into<String>, fix: impl Into<String>) -> Self {
        let (name, source, fix) = (name.to_owned(), source.into(), fix.into());
        Self { name, span, source, tightest: false, rule: Rule::BelowSlowestRun, fix }
    }
}

/// A limit, or why it could not be read.
type Reading = Result<Limit, Finding>;

pub async fn gather(config: &Config, machine: &Machine) -> Vec<Reading> {
    let mut readings = vec![Ok(Limit::new("timeout", Some(config.plan.timeout), "the config", "raise `timeout`"))];
    let unread =
        |error: anyhow::Error| Finding::warning("time limits", format!("{error:#}"), "run doctor again, as root");
    if let Ok(logind) = &machine.logind {
        readings.push(of_logind(logind).await.map_err(unread));
    }
    if let Ok(manager) = &machine.manager {
        match of_stop_phase(manager).await {
            Ok(limits) => readings.extend(limits.into_iter().map(Ok)),
            Err(error) => readings.push(Err(unread(error))),
        }
    }
    readings.extend(of_platform(config).map(Ok));
    readings.extend(of_hooks(config).await.into_iter().map(Ok));
    readings
}

async fn of_logind(logind: &Logind) -> Result<Limit> {
    let span = logind.limit().await.context("cannot read logind's limit")?;
    let (source, fix) = match limit::settings(Path::new("/")).pop() {
        Some(last) if last.limit == span && last.file != Path::new(limit::DROP_IN) => {
            let file = last.file.display().to_string();
            let fix = match last.file.file_name() >= Path::new(limit::DROP_IN).file_name() {
                true => format!("remove InhibitDelayMaxSec from {file}, then run `systemctl reload lameduck`"),
                false => RAISE.to_owned(),
            };
            (file, fix)
        }
        Some(last) if last.limit == span => (limit::DROP_IN.to_owned(), RAISE.to_owned()),
        Some(last) => (format!("logind has not read {} yet", last.file.display()), RAISE.to_owned()),
        None => ("logind's default".to_owned(), RAISE.to_owned()),
    };
    let span = Some(span).filter(|span| *span < NO_LIMIT);
    Ok(Limit { rule: Rule::BelowWorstCase, ..Limit::new("logind's delay", span, source, fix) })
}

async fn of_stop_phase(manager: &Manager) -> Result<Vec<Limit>> {
    let mut limits = Vec::new();
    if manager.unit(GUARD_UNIT).await?.exists().await? {
        let fix = format!("raise TimeoutStopSec= with `systemctl edit {GUARD_UNIT}`");
        limits.push(Limit::new("guard", manager.guard_limit().await?, format!("TimeoutStopSec= of {GUARD_UNIT}"), fix));
    }
    let fix = "raise JobTimeoutSec= with `systemctl edit poweroff.target reboot.target`";
    let span = manager.shutdown_limit("poweroff.target").await?;
    limits.push(Limit::new("whole shutdown", span, "JobTimeoutSec= of poweroff.target", fix));
    Ok(limits)
}

/// `stop_limit`, or else the default of a platform that publishes one.
fn of_platform(config: &Config) -> Option<Limit> {
    let settings = &config.settings;
    let product = std::fs::read_to_string("/sys/class/dmi/id/product_name").unwrap_or_default();
    let (span, source) = match config.plan.stop_limit {
        Some(span) => (span, "`stop_limit` in the config"),
        None if settings.openstack.is_some() || product.starts_with("OpenStack") => {
            (Duration::from_secs(60), "OpenStack's default; `stop_limit` is not set")
        }
        None if settings.gcp.is_some() || product.starts_with("Google Compute Engine") => {
            (Duration::from_secs(120), "Compute Engine's default; `stop_limit` is not set")
        }
        None => return None,
    };
    let clouds =
        [settings.openstack.is_some(), settings.aws.is_some(), settings.azure.is_some(), settings.gcp.is_some()];
    let hears_early = clouds.contains(&true) || settings.otc_scaling.is_some();
    let mut fix =
        "drain before the stop, with `lameduck gate` or a cloud's notice, or give steps a `timeout`".to_owned();
    if config.plan.stop_limit.is_none() {
        fix += &format!("; set stop_limit = \"{}s\" so that essential steps still run", span.as_secs());
    }
    let rule = if hears_early { Rule::Never } else { Rule::BelowSlowestRun };
    Some(Limit { rule, ..Limit::new("hypervisor's stop", Some(span), source, fix) })
}

/// A hook that cannot be read is left out: its table's probe says why.
async fn of_hooks(config: &Config) -> Vec<Limit> {
    let settings = &config.settings;
    let aws = async { patiently(settings.aws.as_ref()?.hook_limit()).await.ok()? };
    let otc = async { patiently(settings.otc_scaling.as_ref()?.hook_limit()).await.ok()? };
    let (aws, otc) = tokio::join!(aws, otc);
    let hook = |(span, source): (Option<Duration>, &str)| {
        Some(Limit::new("lifecycle hook", Some(span?), source, "raise the hook's timeout, or lower `timeout`"))
    };
    [(aws, "the Auto Scaling group"), (otc, "the scaling group")].into_iter().filter_map(hook).collect()
}

/// Sorts them, tightest first.
pub fn rank(limits: &mut [Limit]) {
    limits.sort_by_key(|limit| limit.span.unwrap_or(Duration::MAX));
    limits.iter_mut().take(1).for_each(|limit| limit.tightest = true);
}

pub fn judge(readings: &[Reading], needs: &Needs) -> Vec<Finding> {
    let findings = readings.iter().filter_map(|reading| match reading {
        Ok(limit) => shortfall(limit, needs),
        Err(finding) => Some(finding.clone()),
    });
    let findings: Vec<_> = findings.collect();
    if findings.is_empty() { vec![Finding::ok("time limits", "the worst case fits every limit")] } else { findings }
}

fn shortfall(limit: &Limit, needs: &Needs) -> Option<Finding> {
    let span = limit.span?;
    let (need, what, is_problem) = match needs.slowest_run().filter(|slowest| *slowest > span) {
        Some(slowest) => (slowest, "the slowest run took", limit.rule != Rule::Never),
        None if needs.worst_case() > span => {
            (needs.worst_case(), "the plan can take", limit.rule == Rule::BelowWorstCase)
        }
        None => return None,
    };
    let detail = format!("allows {} ({}), but {what} {}", text::duration(span), limit.source, text::duration(need));
    Some(Finding::new(if is_problem { Level::Problem } else { Level::Warning }, &limit.name, detail, &limit.fix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_a_problem_once_it_is_known_to_be_too_short() {
        let level = |rule, seconds, slowest_run_seconds| {
            let limit = Limit { rule, ..Limit::new("", Some(Duration::from_secs(seconds)), "", "") };
            shortfall(&limit, &Needs { worst_case_seconds: 100.0, slowest_run_seconds }).map(|finding| finding.level)
        };
        assert_eq!(level(Rule::BelowWorstCase, 100, Some(70.0)), None);
        assert_eq!(level(Rule::BelowWorstCase, 60, None), Some(Level::Problem));
        assert_eq!(level(Rule::BelowSlowestRun, 60, Some(50.0)), Some(Level::Warning));
        assert_eq!(level(Rule::BelowSlowestRun, 60, Some(70.0)), Some(Level::Problem));
        assert_eq!(level(Rule::Never, 60, Some(70.0)), Some(Level::Warning));
    }
}
