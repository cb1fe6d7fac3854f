//! Finds each time limit between a request to stop and the loss of power, and checks whether the drain fits it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use lameduck_core::drain::margin;
use lameduck_core::text;
use serde::Serialize;

use super::machine::Machine;
use super::{DrainTimes, Finding, Level, RETRY_AS_ROOT, with_timeout};
use crate::cloud::{Clouds, HookLimit, Table};
use crate::config::Config;
use crate::systemd::logind::{Logind, NO_LIMIT};
use crate::systemd::{GUARD_UNIT, Manager, limit};

const RAISE_FIX: &str = "run `systemctl reload-or-restart lameduck`, and the agent raises it";

/// A time limit that can cut a drain short.
#[derive(Debug, Serialize)]
pub struct Limit {
    pub name: String,
    /// The limit's length, or `None` if it is switched off.
    #[serde(rename = "seconds", serialize_with = "super::as_seconds")]
    pub span: Option<Duration>,
    /// What sets it.
    pub source: String,
    /// This is the shortest of the limits that apply to the whole drain.
    pub tightest: bool,
    #[serde(skip)]
    rule: Rule,
    #[serde(skip)]
    fix: String,
}

/// When a limit that is too short counts as a problem, and not only as a warning.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Rule {
    BelowWorstCase,
    BelowSlowestRun,
    /// It is only ever a warning, since a gate or a cloud's notice starts the drain before this limit applies.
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

pub async fn gather(config: &Config, machine: &Machine, installed: bool) -> Vec<Reading> {
    let mut readings = vec![Ok(Limit::new("timeout", Some(config.plan.timeout), "the config", "raise `timeout`"))];
    let unreadable = |error: anyhow::Error| Finding::warning("time limits", format!("{error:#}"), RETRY_AS_ROOT);
    // logind's limit means nothing until the agent is installed and has raised it.
    if installed && let Ok(logind) = &machine.logind {
        readings.push(of_logind(logind).await.map_err(unreadable));
    }
    if let Ok(manager) = &machine.manager {
        match of_stop_phase(manager).await {
            Ok(limits) => readings.extend(limits.into_iter().map(Ok)),
            Err(error) => readings.push(Err(unreadable(error))),
        }
    }
    let product = std::fs::read_to_string("/sys/class/dmi/id/product_name").unwrap_or_default();
    readings.extend(of_platform(config, &product).map(Ok));
    readings.extend(of_hooks(config).await.into_iter().map(Ok));
    readings
}

async fn of_logind(logind: &Logind) -> Result<Limit> {
    let span = logind.limit().await.context("cannot read logind's limit")?;
    let (source, fix) = match limit::settings(Path::new("/")).pop() {
        Some(last) if last.limit == span && !last.is_ours() => {
            let file = last.file.display().to_string();
            let fix = match last.file.file_name() >= Path::new(limit::LAST_DROP_IN).file_name() {
                true => format!("remove InhibitDelayMaxSec from {file}, then run `systemctl reload lameduck`"),
                false => RAISE_FIX.to_owned(),
            };
            (file, fix)
        }
        Some(last) if last.limit == span => (last.file.display().to_string(), RAISE_FIX.to_owned()),
        Some(last) => (format!("logind has not read {} yet", last.file.display()), RAISE_FIX.to_owned()),
        None => ("logind's default".to_owned(), RAISE_FIX.to_owned()),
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

/// The hypervisor's limit: `stop_limit`, or else the default of a platform that publishes one.
fn of_platform(config: &Config, product: &str) -> Option<Limit> {
    let settings = &config.settings;
    let (span, source) = match &settings.stop_limit {
        Some(period) => (period.0, "`stop_limit` in the config".to_owned()),
        None => {
            let configured = config.clouds.tables().iter().find_map(|table| table.limits().stop);
            let mut known = Clouds::LIMITS.iter().filter_map(|limits| limits.stop);
            let default = configured.or_else(|| known.find(|stop| product.starts_with(stop.product)))?;
            (default.span, format!("{}'s default; `stop_limit` is not set", default.cloud))
        }
    };
    let mut fix =
        "drain before the stop, with `lameduck gate` or a cloud's notice, or give steps a `timeout`".to_owned();
    if settings.stop_limit.is_none() {
        fix += &format!("; set stop_limit = \"{}s\" so that essential steps still run", span.as_secs());
    }
    let rule = if config.has_early_trigger() { Rule::Never } else { Rule::BelowSlowestRun };
    Some(Limit { rule, ..Limit::new("hypervisor's stop", Some(span), source, fix) })
}

/// The limits of lifecycle hooks. A hook that cannot be read is left out, since its table's probe reports why.
async fn of_hooks(config: &Config) -> Vec<Limit> {
    let read = async |table: Table| {
        let HookLimit { span, source } = with_timeout(table.hook_limit()).await.ok()??;
        Some(Limit::new("lifecycle hook", Some(span), source, "raise the hook's timeout, or lower `timeout`"))
    };
    join_all(config.clouds.tables().into_iter().map(read)).await.into_iter().flatten().collect()
}

/// Sorts the limits, and marks the first as the tightest.
pub fn rank(limits: &mut [Limit]) {
    limits.sort_by_key(|limit| limit.span.unwrap_or(Duration::MAX));
    if let Some(tightest) = limits.first_mut() {
        tightest.tightest = true;
    }
}

pub fn judge(readings: &[Reading], needs: &DrainTimes, timeout: Duration) -> Vec<Finding> {
    let findings = readings.iter().filter_map(|reading| match reading {
        Ok(limit) => shortfall(limit, needs, timeout),
        Err(finding) => Some(finding.clone()),
    });
    let findings: Vec<_> = findings.collect();
    if findings.is_empty() { vec![Finding::ok("time limits", "the worst case fits every limit")] } else { findings }
}

/// The warning or problem for a limit that is too short.
fn shortfall(limit: &Limit, needs: &DrainTimes, timeout: Duration) -> Option<Finding> {
    let span = limit.span?;
    // Under a limit that is shorter than the run's own, steps are ended early to leave time for the last report.
    let usable = if span < timeout { span - margin(span) } else { span };
    let (need, what, is_problem) = match needs.slowest_run().filter(|slowest| *slowest > usable) {
        Some(slowest) => (slowest, "the slowest run took", limit.rule != Rule::Never),
        None if needs.worst_case() > usable => {
            (needs.worst_case(), "the plan can take", limit.rule == Rule::BelowWorstCase)
        }
        None => return None,
    };
    let less = if need > span { String::new() } else { format!(", less {} to report", text::duration(span - usable)) };
    let (span, need) = (text::duration(span), text::duration(need));
    let detail = format!("allows {span} ({}){less}, but {what} {need}", limit.source);
    Some(Finding::new(if is_problem { Level::Problem } else { Level::Warning }, &limit.name, detail, &limit.fix))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::disk;
    use crate::host::trust::Trust;

    fn judged(rule: Rule, seconds: u64, slowest_run_seconds: Option<f64>, timeout: u64) -> Option<Finding> {
        let limit = Limit { rule, ..Limit::new("", Some(Duration::from_secs(seconds)), "a file", "") };
        shortfall(&limit, &DrainTimes { worst_case_seconds: 100.0, slowest_run_seconds }, Duration::from_secs(timeout))
    }

    #[test]
    fn the_time_for_the_last_report_is_not_the_steps() {
        let detail = |seconds| judged(Rule::Never, seconds, None, 600).map(|finding| finding.detail);
        assert_eq!(detail(105), None);
        assert_eq!(detail(100).unwrap(), "allows 1m 40s (a file), less 5s to report, but the plan can take 1m 40s");
        assert_eq!(detail(60).unwrap(), "allows 1m (a file), but the plan can take 1m 40s");
    }

    #[test]
    fn the_platforms_limit_comes_from_the_config_or_the_product_name() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.toml");
        let limit = |config: &str, product| {
            disk::write_atomically(&path, config.as_bytes(), 0o600).unwrap();
            let limit = of_platform(&Config::read(&path, Trust::Person).unwrap(), product)?;
            Some((limit.span?.as_secs(), limit.rule))
        };
        assert_eq!(limit("", "Standard PC\n"), None);
        assert_eq!(limit("[aws]", "m7i.large\n"), None);
        assert_eq!(limit("", "OpenStack Nova\n"), Some((60, Rule::BelowSlowestRun)));
        assert_eq!(limit("", "Google Compute Engine\n"), Some((120, Rule::BelowSlowestRun)));
        assert_eq!(limit("[gcp]", ""), Some((120, Rule::Never)));
        assert_eq!(limit("stop_limit = 900\n[openstack]", ""), Some((900, Rule::Never)));
        let fleet = "[fleet]\ngroup = 'web'\netcd = 'http://etcd.example:2379'";
        assert_eq!(limit(fleet, "OpenStack Nova\n"), Some((60, Rule::Never)));
    }

    #[test]
    fn a_limit_is_a_problem_once_it_is_known_to_be_too_short() {
        let level = |rule, seconds, slowest| judged(rule, seconds, slowest, 100).map(|finding| finding.level);
        assert_eq!(level(Rule::BelowWorstCase, 100, Some(70.0)), None);
        assert_eq!(level(Rule::BelowWorstCase, 60, None), Some(Level::Problem));
        assert_eq!(level(Rule::BelowSlowestRun, 60, Some(50.0)), Some(Level::Warning));
        assert_eq!(level(Rule::BelowSlowestRun, 60, Some(70.0)), Some(Level::Problem));
        assert_eq!(level(Rule::Never, 60, Some(70.0)), Some(Level::Warning));
    }
}
