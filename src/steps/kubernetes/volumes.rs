//! Waits until the volumes of evicted pods are detached, so that their successors can start elsewhere.

use std::collections::BTreeSet;

use anyhow::Result;
use lameduck_core::text;
use reqwest::StatusCode;
use ring::digest::{SHA256, digest};
use serde_json::Value;

use super::attachments::{self, Attachment};
use super::cluster::Cluster;
use super::objects::{Node, Pod};
use super::record::Record;
use crate::steps::Context;

/// Where the `spec` of a PersistentVolume names its disk, with the older drivers that CSI now serves.
const DISK_FIELDS: [&str; 4] =
    ["/awsElasticBlockStore/volumeID", "/azureDisk/diskURI", "/cinder/volumeID", "/gcePersistentDisk/pdName"];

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

pub async fn waiting_for(cluster: &Cluster<'_>, nodes: &[Node], staying: &[Pod]) -> Result<Option<String>> {
    let (left, detached) = survey(cluster, nodes, staying, Record::of(cluster.context)?.volumes).await?;
    Record::update(cluster.context, |record| record.volumes.retain(|volume| !detached.contains(volume))).await?;
    if left.is_some() { Ok(left) } else { attachments::left(cluster, nodes, staying).await }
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
    let Some((driver, handle)) = volume.strip_prefix("kubernetes.io/csi/").and_then(|rest| rest.split_once('^')) else {
        return Ok(None);
    };
    let name = format!("csi-{}", hex::encode(digest(&SHA256, format!("{handle}{driver}{node}").as_bytes())));
    let reply = cluster.read(&[&attachments::PATH[..], &[&name]].concat()).await?;
    // A kubelet may read its attachments only for as long as they exist.
    if reply.status == StatusCode::FORBIDDEN && reply.text().contains("system:node:") {
        return Ok(None);
    }
    cluster.found(reply)?.map(|reply| Ok(reply.json::<Attachment>()?.state())).transpose()
}

/// The disks of the pods that stay and still run, by node. They never detach.
async fn kept_disks<'a>(cluster: &Cluster<'_>, staying: &'a [Pod]) -> Result<BTreeSet<(&'a str, String)>> {
    let mut kept = BTreeSet::new();
    for pod in staying.iter().filter(|pod| !pod.finished()) {
        kept.extend(pod.inline_disks().filter_map(|spec| Some((pod.node(), disk_of(&spec)?))));
        for name in attachments::volumes_of(cluster, pod).await? {
            let volume: Value = cluster.get(&["api", "v1", "persistentvolumes", &name]).await?.unwrap_or_default();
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
