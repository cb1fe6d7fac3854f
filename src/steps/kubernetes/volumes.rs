//! Waits until the volumes of evicted pods are detached, so that their successors can start elsewhere.

use std::collections::BTreeSet;

use anyhow::Result;
use lameduck_core::text;
use reqwest::StatusCode;
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::Value;

use super::cluster::Cluster;
use super::objects::{Node, Pod};
use super::record::Record;
use crate::steps::Context;

/// Where the `spec` of a PersistentVolume names its disk, with the older drivers that CSI now serves.
const DISK_FIELDS: [&str; 4] =
    ["/awsElasticBlockStore/volumeID", "/azureDisk/diskURI", "/cinder/volumeID", "/gcePersistentDisk/pdName"];

/// How a node's name for a CSI volume begins. The driver, `^` and the handle follow.
const CSI_PREFIX: &str = "kubernetes.io/csi/";
const ATTACHMENTS: [&str; 4] = ["apis", "storage.k8s.io", "v1", "volumeattachments"];

/// Volumes, each as its node and its name.
type Volumes = BTreeSet<(String, String)>;

/// Records the volumes that are attached now, so that a later attempt waits for them too.
pub async fn record_attached(context: &Context, nodes: &[Node]) -> Result<()> {
    Record::update(context, |record| record.volumes.extend(attached(nodes))).await.map(drop)
}

/// The volumes that `nodes` list as attached.
pub fn attached(nodes: &[Node]) -> Volumes {
    nodes.iter().flat_map(|node| node.volumes().map(|name| (node.name().to_owned(), name.to_owned()))).collect()
}

/// Records the volumes that began to detach before the step could see them, as after an earlier drain.
pub async fn record_detaching(cluster: &Cluster<'_>, nodes: &[Node]) -> Result<()> {
    let volumes = with_attachment(cluster, nodes).await?;
    Record::update(cluster.context, |record| record.volumes.extend(volumes)).await.map(drop)
}

/// The volumes that have a VolumeAttachment to one of `nodes`. There are none for credentials that may not list those,
/// such as a kubelet's.
pub async fn with_attachment(cluster: &Cluster<'_>, nodes: &[Node]) -> Result<Volumes> {
    #[derive(Deserialize)]
    struct Attachment {
        spec: Spec,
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
        persistent_volume_name: Option<String>,
    }
    let mut volumes = Volumes::new();
    if !cluster.may("list", "volumeattachments.storage.k8s.io", "", "").await? {
        return Ok(volumes);
    }
    for Attachment { spec } in cluster.list(&ATTACHMENTS, &[]).await? {
        let is_ours = nodes.iter().any(|node| node.name() == spec.node_name);
        let Some(name) = spec.source.persistent_volume_name.filter(|_| is_ours) else { continue };
        let volume: Value = cluster.get(&["api", "v1", "persistentvolumes", &name]).await?.unwrap_or_default();
        let csi = &volume["spec"]["csi"];
        if let Some((driver, handle)) = csi["driver"].as_str().zip(csi["volumeHandle"].as_str()) {
            volumes.insert((spec.node_name, format!("{CSI_PREFIX}{driver}^{handle}")));
        }
    }
    Ok(volumes)
}

pub async fn waiting_for(cluster: &Cluster<'_>, nodes: &[Node], staying: &[Pod]) -> Result<Option<String>> {
    let (left, detached) = survey(cluster, nodes, staying, Record::of(cluster.context)?.volumes).await?;
    Record::update(cluster.context, |record| record.volumes.retain(|volume| !detached.contains(volume))).await?;
    Ok(left)
}

/// Returns a description of the `volumes` that are still attached, if any are, and the set of those that are detached.
pub async fn survey(
    cluster: &Cluster<'_>,
    nodes: &[Node],
    staying: &[Pod],
    volumes: Volumes,
) -> Result<(Option<String>, Volumes)> {
    if volumes.is_empty() {
        return Ok((None, volumes));
    }
    let kept = kept_disks(cluster, staying).await?;
    let (mut left, mut detached) = (Vec::new(), BTreeSet::new());
    for (node, volume) in volumes {
        let handle = volume.find('^').map(|start| &volume[start..]);
        if handle.into_iter().chain([disk(&volume)]).any(|name| kept.contains(&(node.as_str(), name.to_owned()))) {
            continue;
        }
        let listed = nodes.iter().any(|n| n.name() == node && n.volumes().any(|name| name == volume));
        let state = if listed { Some("still attached".to_owned()) } else { detaching(cluster, &node, &volume).await? };
        match state {
            Some(state) => left.push(format!("{} on {node} is {state}", disk(&volume))),
            None => detached.extend([(node, volume)]),
        }
    }
    Ok((left.first().map(|first| format!("{} left; {first}", text::count(left.len(), "volume"))), detached))
}

/// Describes a detachment that is still under way. A node stops listing a volume when that begins, but the
/// VolumeAttachment lasts until it is over.
async fn detaching(cluster: &Cluster<'_>, node: &str, volume: &str) -> Result<Option<String>> {
    let Some((driver, handle)) = volume.strip_prefix(CSI_PREFIX).and_then(|rest| rest.split_once('^')) else {
        return Ok(None);
    };
    let name = format!("csi-{}", hex::encode(digest(&SHA256, format!("{handle}{driver}{node}").as_bytes())));
    let reply = cluster.read(&[&ATTACHMENTS[..], &[&name]].concat()).await?;
    // A kubelet may read its attachments only for as long as they exist.
    if reply.status == StatusCode::FORBIDDEN && reply.text().contains("system:node:") {
        return Ok(None);
    }
    let Some(reply) = cluster.found(reply)? else { return Ok(None) };
    Ok(Some(match reply.json::<Value>()?["status"]["detachError"]["message"].as_str() {
        Some(error) => format!("failing to detach: {error}"),
        None => "detaching".to_owned(),
    }))
}

/// The disks of the pods that stay, by node. They never detach.
async fn kept_disks<'a>(cluster: &Cluster<'_>, staying: &'a [Pod]) -> Result<BTreeSet<(&'a str, String)>> {
    let mut kept = BTreeSet::new();
    for pod in staying {
        kept.extend(pod.inline_disks().filter_map(|spec| Some((pod.node(), disk_of(&spec)?))));
        for claim in pod.claims() {
            let path = ["api", "v1", "namespaces", &pod.metadata.namespace, "persistentvolumeclaims", &claim];
            let claim: Value = cluster.get(&path).await?.unwrap_or_default();
            let Some(name) = claim["spec"]["volumeName"].as_str() else { continue };
            let volume: Value = cluster.get(&["api", "v1", "persistentvolumes", name]).await?.unwrap_or_default();
            kept.extend(disk_of(&volume["spec"]).map(|disk| (pod.node(), disk)));
        }
    }
    Ok(kept)
}

/// The disk that the `spec` of a PersistentVolume describes, as the end of the name under which its node lists it.
fn disk_of(spec: &Value) -> Option<String> {
    if let Some(handle) = spec["csi"]["volumeHandle"].as_str() {
        return Some(format!("^{handle}"));
    }
    let (iscsi, fibre) = (&spec["iscsi"], &spec["fc"]);
    let list = |items: &Value| Some(items.as_array()?.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" "));
    let of_iscsi = || Some(format!("{}:{}:{}", iscsi["targetPortal"].as_str()?, iscsi["iqn"].as_str()?, iscsi["lun"]));
    let of_fibre = || match list(&fibre["targetWWNs"]) {
        Some(targets) => Some(format!("[{targets}]:{}", fibre["lun"])),
        None => Some(format!("[{}]", list(&fibre["wwids"])?)),
    };
    let named = DISK_FIELDS.iter().find_map(|field| spec.pointer(field)?.as_str()).map(str::to_owned);
    named.or_else(of_iscsi).or_else(of_fibre).map(|name| disk(&name).to_owned())
}

/// The last part of a volume's name or handle, which is the same in both.
fn disk(name: &str) -> &str {
    name.rsplit(['^', '/']).next().unwrap_or(name)
}
