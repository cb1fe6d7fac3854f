//! For `doctor`: asks whether the drain would be allowed, and changes nothing.

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt, stream};
use lameduck_core::text;

use super::cluster::Cluster;
use super::eviction::{EvictionPolicy, EvictionResult, PastBudget};
use super::nodes::Selection;
use super::objects::Pod;
use super::pods::{CONCURRENCY, Pods};
use super::{Kubernetes, drain, eviction, names};

pub async fn run(settings: &Kubernetes, cluster: &Cluster<'_>) -> Result<String> {
    let selection = Selection::of(settings, cluster).await?;
    let nodes = selection.nodes(cluster).await?;
    let Some(node) = nodes.first() else {
        ensure!(settings.missing_ok, selection.missing(cluster));
        return Ok(format!("{} has no such node", cluster.address));
    };
    let permissions = [
        (true, "patch", "nodes", node.name()),
        (true, "create", "pods/eviction", ""),
        (settings.delete_after.is_some(), "delete", "pods", ""),
        (settings.delete_node, "delete", "nodes", node.name()),
    ];
    for (_, verb, resource, name) in permissions.into_iter().filter(|(needed, ..)| *needed) {
        cluster.require(verb, resource, "", name).await?;
    }
    if settings.delete_node {
        selection.require_proof(&nodes)?;
    }
    let (pods, _) = drain::list_pods(settings, cluster, &nodes).await?;
    let (leaving, _) = Pods::default().partition(settings, pods, cluster.server_time());
    if let Some(losses) = settings.losses(&leaving) {
        bail!(losses);
    }
    let found = format!("{} at {}: {} to evict", names(&nodes), cluster.address, text::count(leaving.len(), "pod"));
    match (first_blocked(settings, cluster, &leaving).await?, settings.delete_after) {
        (None, _) => Ok(found),
        (Some(blocked), Some(period)) => Ok(format!("{found}; {blocked}, and would be deleted after {period}")),
        (Some(blocked), None) => bail!("{blocked}, so a drain would wait; add replicas, or set `delete_after`"),
    }
}

/// Tries each eviction as a dry run, and describes the first that would have to wait.
async fn first_blocked(settings: &Kubernetes, cluster: &Cluster<'_>, pods: &[Pod]) -> Result<Option<String>> {
    let past_budget = if settings.delete_after.is_some() { PastBudget::Later } else { PastBudget::Never };
    let policy = EvictionPolicy { grace_period: settings.grace_period, past_budget, dry_run: true };
    let mut results =
        stream::iter(pods).map(async |pod| (pod, eviction::evict(cluster, pod, policy).await)).buffered(CONCURRENCY);
    let mut blocked = None;
    while let Some((pod, result)) = results.next().await {
        match result {
            EvictionResult::Accepted | EvictionResult::Deleted => {}
            EvictionResult::Blocked(reason) => blocked = blocked.or(Some(format!("{pod} {reason}"))),
            EvictionResult::Refused(error) => return Err(error),
        }
    }
    Ok(blocked)
}
