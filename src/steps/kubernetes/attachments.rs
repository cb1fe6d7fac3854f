//! A node's VolumeAttachments. They show a volume before the node lists it, and after.

use std::collections::BTreeSet;

use anyhow::Result;
use lameduck_core::text;
use serde::Deserialize;
use serde_json::Value;

use super::cluster::Cluster;
use super::objects::{Metadata, Node, Pod};

pub const PATH: [&str; 4] = ["apis", "storage.k8s.io", "v1", "volumeattachments"];

#[derive(Deserialize)]
pub struct Attachment {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: String,
    source: Source,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Source {
    /// A pod's own volume has none.
    persistent_volume_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    detach_error: Option<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    #[serde(default)]
    message: String,
}

impl Attachment {
    pub fn state(&self) -> String {
        self.status.detach_error.as_ref().map_or("detaching".into(), |it| format!("failing to detach: {}", it.message))
    }
}

/// Describes the attachments to `nodes` that no pod among `staying` needs, if there are any. Credentials that may not
/// list them, such as a kubelet's, find none.
pub async fn left(cluster: &Cluster<'_>, nodes: &[Node], staying: &[Pod]) -> Result<Option<String>> {
    if !cluster.may("list", "volumeattachments.storage.k8s.io", "", "").await? {
        return Ok(None);
    }
    let mut left: Vec<Attachment> = cluster.list(&PATH, &[]).await?;
    left.retain(|it| nodes.iter().any(|node| node.name() == it.spec.node_name));
    let mut needed = BTreeSet::new();
    for pod in staying.iter().filter(|pod| !pod.finished() && left.iter().any(|it| it.spec.node_name == pod.node())) {
        needed.extend(volumes_of(cluster, pod).await?.into_iter().map(|name| (pod.node().to_owned(), name)));
    }
    left.retain(|it| match &it.spec.source.persistent_volume_name {
        Some(name) => !needed.contains(&(it.spec.node_name.clone(), name.clone())),
        None => it.metadata.deletion_timestamp.is_some(),
    });
    Ok(left.first().map(|first| {
        let name = first.spec.source.persistent_volume_name.as_ref().unwrap_or(&first.metadata.name);
        format!("{} left; {name} on {} is {}", text::count(left.len(), "volume"), first.spec.node_name, first.state())
    }))
}

/// The names of the PersistentVolumes that the pod's claims are bound to.
pub async fn volumes_of(cluster: &Cluster<'_>, pod: &Pod) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for claim in pod.claims() {
        let path = ["api", "v1", "namespaces", &pod.metadata.namespace, "persistentvolumeclaims", &claim];
        let claim: Value = cluster.get(&path).await?.unwrap_or_default();
        names.extend(claim["spec"]["volumeName"].as_str().map(str::to_owned));
    }
    Ok(names)
}
