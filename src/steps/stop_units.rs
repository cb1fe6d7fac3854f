//! `stop_units`: stops systemd units one after another, in logind's delay or in the stop phase.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[cfg(target_os = "linux")]
use super::units;
use super::{Context, StepKind, service};
use crate::host::placeholders::Place;
#[cfg(target_os = "linux")]
use crate::systemd::{GUARD_UNIT, KILLED, Manager, Unit, UnitResults};
use crate::systemd::{UnitName, is_lameduck_unit};

const POLL: Duration = Duration::from_millis(100);
/// The results of a unit that did not get to finish its work.
#[cfg(target_os = "linux")]
const KILLS: [&str; 4] = ["timeout", "watchdog", "oom-kill", KILLED];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct StopUnits(pub Vec<UnitName>);

/// What the step remembers for later attempts and for its undo.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// The units that were running, in the order in which they were stopped.
    stopped: Vec<String>,
    /// The units that were stopping already. They are judged too, and not started again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    awaited: Vec<String>,
    /// The results of the units that systemd unloads as they end, for later attempts. A result is `None` until the unit
    /// is seen to end.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    results: BTreeMap<String, Option<String>>,
}

impl StopUnits {
    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(UnitName::full).collect()
    }

    /// Looks up the units. Returns those that exist, and the error for the first that does not.
    #[cfg(target_os = "linux")]
    async fn find(&self, context: &Context, manager: &Manager, record: &Record) -> Result<(Vec<Unit>, Result<()>)> {
        let (names, mut found, mut all_exist) = (self.names(), Vec::new(), Ok(()));
        for name in &names {
            let unit = manager.unit(name).await?;
            // A transient unit is gone once an earlier attempt has stopped it.
            let is_recorded = record.stopped.contains(name) || record.awaited.contains(name);
            if !is_recorded {
                all_exist = all_exist.and(units::check_name(&unit, &names, manager, context).await?);
            }
            if is_recorded || unit.exists().await? {
                found.push(unit);
            }
        }
        Ok((found, all_exist))
    }

    /// Describes a unit that is running, among those named and those that stop with them.
    #[cfg(target_os = "linux")]
    async fn still_running(&self, manager: &Manager) -> Result<Option<String>> {
        for name in self.names() {
            if let Some(unit) = running_with(manager, &name).await?.last() {
                let state = if unit.is_down().await? {
                    "about to start, or has left its process".to_owned()
                } else {
                    unit.state().await?
                };
                return Ok(Some(format!("{} is {state}", unit.name)));
            }
        }
        Ok(None)
    }

    /// The units that have failed since the drain began. An earlier step may stop one, and so may the shutdown.
    #[cfg(target_os = "linux")]
    async fn failed_in_the_drain(&self, context: &Context, manager: &Manager) -> Result<Vec<String>> {
        let mut failed = Vec::new();
        for name in self.names() {
            for unit in manager.units_stopped_with(&name).await? {
                let has_failed = unit.state().await? == "failed" || unit.has_hidden_kill().await?;
                if has_failed && went_down_in_the_drain(&unit, context, manager).await? {
                    failed.push(unit.name);
                }
            }
        }
        Ok(failed)
    }

    #[cfg(target_os = "linux")]
    async fn stop_all(&self, context: &Context, manager: &Manager, results: &UnitResults) -> Result<()> {
        let mut record: Record = context.recall()?.unwrap_or_default();
        let (units, all_exist) = self.find(context, manager, &record).await?;
        // A typo stops nothing, unless the machine goes regardless.
        if all_exist.is_err() && !context.goes_regardless() {
            return all_exist;
        }
        for unit in units {
            let affected = running_with(manager, &unit.name).await?;
            for member in &affected {
                ensure!(!is_lameduck_unit(&member.name), "stopping {} would stop {} too", unit.name, member.name);
                units::require_recoverable(member, context).await?;
                let state = member.state().await?;
                // A stop would wipe the result of one that was killed and waits for its restart.
                let before = match state.as_str() {
                    "activating" if went_down_in_the_drain(member, context, manager).await? => {
                        member.stop_result().await?.filter(|result| KILLS.contains(&result.as_str()))
                    }
                    _ => None,
                };
                if before.is_some() || member.loses_its_result().await? {
                    results.expect(member).await?;
                    record.results.insert(member.name.clone(), before);
                } else {
                    record.results.remove(&member.name);
                }
                let list = if state == "deactivating" { &mut record.awaited } else { &mut record.stopped };
                if !list.contains(&member.name) {
                    list.push(member.name.clone());
                }
            }
            context.remember(&record).await?;
            if unit.exists().await? {
                unit.queue("Stop", "replace").await?;
            }
            for member in affected {
                context.detail(format!("stopping {}", member.name));
                wait_until_down(manager, &member).await?;
                if let Some(result @ None) = record.results.get_mut(&member.name) {
                    *result = results.of(&member).await?;
                    context.remember(&record).await?;
                }
            }
        }
        let mut to_judge = record.awaited;
        to_judge.retain(|name| !record.stopped.contains(name));
        to_judge.extend(record.stopped);
        for name in self.failed_in_the_drain(context, manager).await? {
            if !to_judge.contains(&name) {
                to_judge.push(name);
            }
        }
        context.detail(judge_results(manager, &to_judge, &record.results).await?);
        if let Some(running) = self.still_running(manager).await? {
            bail!("{running} again; list the socket, timer or unit that starts it before it");
        }
        all_exist
    }
}

impl StepKind for StopUnits {
    fn describe(&self) -> String {
        self.names().join(", ")
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(self.0.iter_mut().map(|name| &mut name.0))
    }

    fn validate(&self) -> Result<()> {
        ensure!(!self.0.is_empty(), "the list is empty; write stop_units = [\"app.service\"]");
        self.0.iter().try_for_each(UnitName::validate)?;
        match self.names().into_iter().find(|name| is_lameduck_unit(name)) {
            Some(name) => bail!("{name} runs the drain, so a step cannot stop it"),
            None => Ok(()),
        }
    }

    fn undoes(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    #[cfg(target_os = "linux")]
    async fn run(&self, context: &Context) -> Result<()> {
        units::with_results(context, async |manager, results| self.stop_all(context, manager, results).await).await
    }

    #[cfg(target_os = "linux")]
    async fn check(&self, _: &Context) -> Result<Option<String>> {
        self.still_running(&Manager::connect().await?).await
    }

    #[cfg(target_os = "linux")]
    async fn undo(&self, context: &Context) -> Result<()> {
        let Some(Record { mut stopped, .. }) = context.recall()? else { return Ok(()) };
        let manager = Manager::connect().await?;
        let mut first_error = None;
        // The last to stop starts first, but sockets before all: systemd refuses one whose service is up.
        stopped.sort_by_key(|name| name.ends_with(".socket"));
        for name in stopped.iter().rev() {
            let unit = manager.unit(name).await?;
            // Its stop may still be waiting for another unit's.
            let is_staying_up = !unit.has_job().await? && unit.is_active().await?;
            // One that is unneeded would stop again. What needs it starts it.
            if unit.exists().await? && !is_staying_up && !manager.is_unneeded(name).await? {
                context.detail(format!("starting {name}"));
                // A unit that fails to start must not keep the others down.
                first_error = first_error.or(units::start(&unit).await.err());
            }
        }
        context.detail("");
        first_error.map_or(Ok(()), Err)
    }

    #[cfg(target_os = "linux")]
    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let mut states = Vec::new();
        let (units, all_exist) = self.find(context, &Manager::connect().await?, &Record::default()).await?;
        all_exist?;
        for unit in units {
            states.push(format!("{} is {}", unit.name, unit.state().await?));
        }
        Ok(Some(states.join(", ")))
    }
}

#[cfg(target_os = "linux")]
async fn went_down_in_the_drain(unit: &Unit, context: &Context, manager: &Manager) -> Result<bool> {
    let guard = manager.unit(GUARD_UNIT).await?;
    let is_in_shutdown =
        guard.state().await? == "deactivating" && unit.went_down_at().await? >= guard.began_to_stop_at().await?;
    Ok(is_in_shutdown || unit.went_down_time().await? >= context.attempt.run_started)
}

/// The units that stop with `name`, and that run or wait to start.
#[cfg(target_os = "linux")]
async fn running_with(manager: &Manager, name: &str) -> Result<Vec<Unit>> {
    let (mut running, starting) = (Vec::new(), manager.starting().await?);
    for unit in manager.units_stopped_with(name).await? {
        if !unit.is_down().await? || starting.contains(&unit.id().await?) || unit.has_left_main_process().await? {
            running.push(unit);
        }
    }
    Ok(running)
}

#[cfg(target_os = "linux")]
async fn wait_until_down(manager: &Manager, unit: &Unit) -> Result<()> {
    loop {
        match unit.state().await?.as_str() {
            "inactive" | "failed" if !unit.has_left_main_process().await? => return Ok(()),
            "inactive" | "failed" | "deactivating" => {}
            // In the stop phase the unit's job waits for the guard, which waits for this step.
            _ if manager.shutdown().await?.is_some() => unit.queue("Stop", "ignore-dependencies").await?,
            // Someone has started it again, or cancelled the job.
            _ if !unit.has_job().await? && !unit.is_down().await? => unit.queue("Stop", "replace").await?,
            _ => {}
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Fails if one of the units was killed, and otherwise returns the step's detail. A bad exit code is only noted, since
/// many programs answer SIGTERM with one.
#[cfg(target_os = "linux")]
async fn judge_results(
    manager: &Manager,
    names: &[String],
    recorded: &BTreeMap<String, Option<String>>,
) -> Result<String> {
    let mut stopped = Vec::new();
    for name in names {
        let unit = manager.unit(name).await?;
        let result = match recorded.get(name) {
            Some(None) if unit.invocation().await?.is_empty() => {
                bail!("systemd unloaded {name} unseen, and may have killed it; `lameduck undrain` clears this")
            }
            Some(result @ Some(_)) => result.clone(),
            _ => unit.stop_result().await?,
        };
        let reset = match recorded.contains_key(name) || unit.has_hidden_kill().await? {
            true => "lameduck undrain".to_owned(),
            false => format!("systemctl reset-failed {name}"),
        };
        match result.as_deref() {
            Some("timeout") => bail!(
                "systemd killed {name}, or gave up on it, as it did not stop in time; raise its TimeoutStopSec=, \
                 or accept this with `{reset}`"
            ),
            Some(KILLED) => bail!(
                "{name} was killed, perhaps by its container engine; give it more time, or accept this with `{reset}`"
            ),
            Some(result) if KILLS.contains(&result) => {
                bail!("{name} was killed ({result}); accept this with `{reset}`")
            }
            None | Some("success") => stopped.push(name.clone()),
            Some(result) => stopped.push(format!("{name} ({result})")),
        }
    }
    Ok(if stopped.is_empty() { "nothing was running".to_owned() } else { format!("stopped {}", stopped.join(", ")) })
}
