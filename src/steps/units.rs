//! What the steps that end systemd units share.

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::Context;
use crate::host::json_file::JsonFile;
use crate::host::paths;
use crate::systemd::{Manager, Unit, UnitResults};

/// Runs `work` while the ends of units are recorded, and again after a temporary fault.
pub async fn with_results(context: &Context, work: impl AsyncFn(&Manager, &UnitResults) -> Result<()>) -> Result<()> {
    // Connect once without retries. Where there is no systemd at all, waiting for it would only use up the run.
    Manager::connect().await?;
    let attempt = async || {
        let manager = Manager::connect().await?;
        UnitResults::during(&manager, async |results| work(&manager, results).await).await
    };
    context.retry(attempt).await
}

/// What `quit_unit` has sent to a unit. It is kept for the whole boot, since any step, run or process may come next.
#[derive(Default, Serialize, Deserialize)]
pub struct QuitMark {
    /// The last run that has told the unit to quit.
    pub run: String,
    pub invocation: String,
    pub signals: Vec<i32>,
}

impl QuitMark {
    pub fn file(name: &str) -> JsonFile<Self> {
        JsonFile::new(paths::runtime_dir().join("quit").join(name))
    }
}

/// The inner error says why `unit`, one of the step's `names`, looks like a typo.
pub async fn check_name(unit: &Unit, names: &[String], manager: &Manager, context: &Context) -> Result<Result<()>> {
    let name = &unit.name;
    // systemd forgets a transient unit or an instance that has ended.
    if QuitMark::file(&unit.id().await?).load().is_some_and(|mark| mark.run == context.attempt.run) {
        return Ok(Ok(()));
    }
    if !unit.exists().await? {
        return Ok(Err(anyhow!("there is no unit {name}; `systemctl list-units --all` shows the names")));
    }
    Ok(match instance_in_place_of(unit, names, manager).await? {
        Some(other) => Err(anyhow!("{name} is neither running nor enabled, but {other} is running; correct the name")),
        None => Ok(()),
    })
}

/// Another instance of the same template that runs and is not among `names`, if nothing shows that `unit` is in use.
///
/// systemd knows every instance of a template, so a wrong one is never missing.
async fn instance_in_place_of(unit: &Unit, names: &[String], manager: &Manager) -> Result<Option<String>> {
    let Some((template, _)) = unit.name.split_once('@') else { return Ok(None) };
    if !unit.is_down().await?
        || unit.active_since().await? > 0
        || unit.is_enabled().await?
        || !unit.related("WantedBy").await?.is_empty()
    {
        return Ok(None);
    }
    let running = manager.active_units(&format!("{template}@*")).await?;
    Ok(running.into_iter().find(|other| !names.contains(other)))
}

/// Refuses to end a unit in a rehearsal if it cannot be started again.
pub async fn require_recoverable(unit: &Unit, context: &Context) -> Result<()> {
    let is_lost = context.attempt.is_rehearsal && unit.is_transient().await?;
    ensure!(!is_lost, "{} is transient, so a rehearsal would lose it", unit.name);
    Ok(())
}

/// Starts a unit for an undo. A timer's or a path's job may be skipped, and a task is not waited for.
pub async fn start(unit: &Unit) -> Result<()> {
    if unit.is_task().await? {
        return unit.queue("Start", "replace").await;
    }
    let is_job =
        unit.related("TriggeredBy").await?.iter().any(|name| name.ends_with(".timer") || name.ends_with(".path"));
    let skipped_before = unit.skipped_at().await?;
    let started = unit.perform("Start").await;
    let has_nothing_to_do = is_job && unit.skipped_at().await? > skipped_before;
    if has_nothing_to_do { Ok(()) } else { started }
}
