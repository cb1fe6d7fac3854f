//! Sets and clears Consul's maintenance flags. Each flag is a critical check, whose note shows whether this step or an
//! operator set it.

use anyhow::{Result, anyhow, ensure};
use lameduck_core::text;
use lameduck_remote::retry;
use serde::{Deserialize, Serialize};

use super::agent::Agent;
use crate::steps::Context;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The note on the flags that this step set.
    reason: String,
    /// The flags that this step set. Each is a service's ID, or `None` for the whole node.
    pub flags: Vec<Option<String>>,
    /// The run in which the step last succeeded. In that run, a missing service is not an error.
    pub done_in: String,
}

fn check_id(service: Option<&str>) -> String {
    service.map_or("_node_maintenance".to_owned(), |id| format!("_service_maintenance:{id}"))
}

async fn set(agent: &Agent<'_>, service: Option<&str>, query: &[(&str, &str)]) -> Result<bool> {
    match service {
        Some(id) => agent.put(&["service", "maintenance", id], query).await,
        None => agent.put(&["maintenance"], query).await,
    }
}

/// Describes one of `flags` that the agent or the catalog lacks, if there is one.
pub async fn find_lifted(agent: &Agent<'_>, flags: &[Option<String>]) -> Result<Option<String>> {
    let checks = agent.checks().await?;
    match flags.iter().find(|flag| !checks.contains_key(&check_id(flag.as_deref()))) {
        Some(flag) => Ok(Some(format!("{} is not in maintenance", flag.as_deref().unwrap_or(&agent.node)))),
        None => missing_from_catalog(agent, flags).await,
    }
}

/// Describes the problem if the catalog lacks one of `flags`. Clients act on the catalog, and the agent answers 200
/// even if it could not update that.
async fn missing_from_catalog(agent: &Agent<'_>, flags: &[Option<String>]) -> Result<Option<String>> {
    let known = agent.catalog_checks().await?;
    let pending = flags.iter().any(|flag| !known.contains(&check_id(flag.as_deref())));
    Ok(pending.then(|| {
        format!(
            "the catalog does not show the maintenance of {agent}; check its servers, and that the token reads the node"
        )
    }))
}

/// Sets `flags`. Unless they `are_complete`, the step does not count as done.
pub async fn enable(agent: &Agent<'_>, flags: &[Option<String>], are_complete: bool, context: &Context) -> Result<()> {
    let reason = format!("Draining (lameduck run {})", context.attempt.run);
    let mut record: Record = context.recall()?.unwrap_or(Record { reason, ..Record::default() });
    let check = async || {
        let (checks, mut refusal) = (agent.checks().await?, Ok(()));
        for flag in flags.iter().filter(|flag| !checks.contains_key(&check_id(flag.as_deref()))) {
            if !record.flags.contains(flag) {
                record.flags.push(flag.clone());
                context.remember(&record).await?;
            }
            let found = set(agent, flag.as_deref(), &[("enable", "true"), ("reason", &record.reason)]).await;
            let gone = || anyhow!("{agent} no longer has {}", flag.as_deref().unwrap_or("a maintenance endpoint"));
            // One service's refusal must not leave the others in service.
            refusal = refusal.and(found.and_then(|found| found.then_some(()).ok_or_else(gone)));
        }
        refusal?;
        missing_from_catalog(agent, flags).await
    };
    context.wait_while(check).await?;
    record.done_in = if are_complete { context.attempt.run.clone() } else { String::new() };
    context.remember(&record).await?;
    let services: Vec<&str> = flags.iter().flatten().map(String::as_str).collect();
    let subject = if services.is_empty() { String::new() } else { format!("{} on ", services.join(", ")) };
    let state = if record.flags.is_empty() { "already in" } else { "in" };
    context.detail(format!("{subject}{} {state} maintenance", agent.node));
    Ok(())
}

pub async fn disable(agent: &Agent<'_>, record: &Record, context: &Context) -> Result<()> {
    let checks = agent.checks().await?;
    // A check that is not listed may be hidden from the token. Clearing it anyway makes Consul report the refusal.
    let ours = record
        .flags
        .iter()
        .filter(|flag| checks.get(&check_id(flag.as_deref())).is_none_or(|check| check.notes == record.reason));
    let (mut cleared, mut refusal) = (0, Ok(()));
    for flag in ours {
        let found = set(agent, flag.as_deref(), &[("enable", "false")]).await;
        refusal = refusal.and(found.map(|found| cleared += usize::from(found)));
    }
    refusal?;
    let checks = agent.checks().await?;
    let mut listed = record.flags.iter().filter_map(|flag| checks.get(&check_id(flag.as_deref())));
    let is_left = listed.any(|check| check.notes == record.reason);
    ensure!(!is_left, retry::transient(anyhow!("{agent} still has a maintenance flag of this step")));
    context.detail(format!("{} cleared", text::count(cleared, "maintenance flag")));
    Ok(())
}
