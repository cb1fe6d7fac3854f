//! Checks that drained nodes are still drained.

use anyhow::Result;

use super::cluster::Cluster;
use super::nodes::Selection;
use super::objects::Pod;
use super::record::Record;
use super::{Kubernetes, attachments, drain, nodes, pods, volumes};

/// Describes what has come undone since the drain, if anything has.
pub async fn undone(settings: &Kubernetes, cluster: &Cluster<'_>) -> Result<Option<String>> {
    let record = Record::of(cluster.context)?;
    let mut nodes = Selection::of(settings, cluster).await?.nodes(cluster).await?;
    for node in &nodes {
        // A finalizer can keep a Node listed for long after its deletion.
        if settings.delete_node && node.metadata.deletion_timestamp.is_none() {
            return Ok(Some(format!("node {} has registered again", node.name())));
        }
        if !node.cordoned() {
            return Ok(Some(format!("node {} is not cordoned", node.name())));
        }
    }
    nodes.extend(nodes::absent(&record, &nodes));

    let (chosen, mut staying) = drain::list_pods(settings, cluster, &nodes).await?;
    let may_stay = |pod: &Pod| {
        let is_returning = pod.placement().is_some_and(|placement| record.returning.contains(&placement));
        settings.skips(pod, cluster.server_time()) || pod.finished() || is_returning
    };
    if let Some(arrived) = pods::some_of(chosen.iter().filter(|pod| !may_stay(pod))) {
        return Ok(Some(format!("{arrived} arrived after the drain")));
    }
    if !settings.wait_for_volumes {
        return Ok(None);
    }
    staying.extend(chosen);
    match volumes::survey(cluster, &nodes, &staying, volumes::attached(&nodes)).await?.0 {
        None => attachments::left(cluster, &nodes, &staying).await,
        left => Ok(left),
    }
}
