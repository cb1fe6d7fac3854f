//! Checks the units that `stop_units` and `quit_unit` steps name.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;

use super::machine::Machine;
use super::{Finding, Limit, RETRY_AS_ROOT};
use crate::config::Config;
use crate::steps::StepAction;
use crate::systemd::{GUARD_UNIT, Manager};

pub async fn examine(config: &Config, machine: &Machine) -> (Vec<Limit>, Vec<Finding>) {
    let named = config.steps.iter().flat_map(|step| match &step.action {
        StepAction::StopUnits(units) => units.names(),
        StepAction::QuitUnit(quit) => vec![quit.name()],
        _ => Vec::new(),
    });
    let names: BTreeSet<String> = named.collect();
    // The step's own probe reports a missing systemd or unit.
    let Ok(manager) = &machine.manager else { return Default::default() };
    if names.is_empty() {
        return Default::default();
    }
    inspect(config, manager, &names)
        .await
        .unwrap_or_else(|error| (Vec::new(), vec![Finding::warning("stop_units", format!("{error:#}"), RETRY_AS_ROOT)]))
}

/// The sockets of one step whose service would be up before their undo. systemd refuses to start them then.
async fn sockets_that_stay_down(
    manager: &Manager,
    of_step: &[String],
    of_all: &BTreeSet<String>,
) -> Result<Vec<Finding>> {
    let sockets: Vec<&String> = of_step.iter().filter(|name| name.ends_with(".socket")).collect();
    if sockets.is_empty() {
        return Ok(Vec::new());
    }
    let (mut findings, mut stopped) = (Vec::new(), HashSet::new());
    for name in of_step {
        for unit in manager.units_stopped_with(name).await? {
            stopped.insert(unit.id().await?);
        }
    }
    for name in sockets {
        for service in manager.unit(name).await?.only_service().await?.iter().filter(|it| !stopped.contains(*it)) {
            if !(of_all.contains(service) && manager.unit(service).await?.needs().await?.contains(name)) {
                let detail = format!("its undo fails while {service} runs");
                let fix =
                    format!("list {service} after it in the same step, or stop that later and give it Wants={name}");
                findings.push(Finding::warning(name, detail, fix));
            }
        }
    }
    Ok(findings)
}

async fn inspect(config: &Config, manager: &Manager, names: &BTreeSet<String>) -> Result<(Vec<Limit>, Vec<Finding>)> {
    let (mut limits, mut findings) = (Vec::new(), Vec::new());
    let held = held_by_guard(manager).await?;
    for name in names {
        let unit = manager.unit(name).await?;
        if !unit.exists().await? {
            continue;
        }
        if let Some(span) = unit.stop_timeout().await? {
            limits.push(Limit::new(name, Some(span), "its TimeoutStopSec=, for this unit alone", ""));
        }
        if !held.is_empty() && !held.contains(&unit.id().await?) {
            let detail = "it is not ordered before the guard, so a shutdown that bypasses logind stops it at once";
            let fix = format!("enable it, or add After={name} under [Unit] with `systemctl edit {GUARD_UNIT}`");
            findings.push(Finding::warning(name, detail, fix));
        }
        for trigger in unit.related("TriggeredBy").await? {
            if !names.contains(&trigger) && manager.unit(&trigger).await?.is_active().await? {
                let fix = format!("list {trigger} before it in `stop_units`");
                findings.push(Finding::warning(name, format!("{trigger} can start it again"), fix));
            }
        }
    }
    for step in config.steps.iter() {
        if let StepAction::StopUnits(units) = &step.action {
            findings.extend(sockets_that_stay_down(manager, &units.names(), names).await?);
        }
    }
    Ok((limits, findings))
}

/// The units whose stop waits for the guard's. An ordering carries over only through units that are running.
async fn held_by_guard(manager: &Manager) -> Result<HashSet<String>> {
    let (mut held, mut unvisited) = (HashSet::new(), vec![GUARD_UNIT.to_owned()]);
    while let Some(name) = unvisited.pop() {
        let unit = manager.unit(&name).await?;
        if unit.is_active().await? {
            unvisited.extend(unit.related("After").await?.into_iter().filter(|earlier| held.insert(earlier.clone())));
        }
    }
    Ok(held)
}
