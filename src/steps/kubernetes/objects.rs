//! The few fields of pods and nodes that a drain reads.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::host::identity::{BOOT_ID, MACHINE_ID, SYSTEM_UUID, read_id};

/// The label with which a cloud's balancers drop a node.
pub const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// The annotation that says who cordoned a node.
pub const CORDON_ANNOTATION: &str = "lameduck/cordoned-by";
const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// How much later than its first kill a kubelet may report that its node is shutting down.
const REPORT_DELAY: SignedDuration = SignedDuration::from_mins(1);

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub uid: String,
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub resource_version: String,
    pub creation_timestamp: Option<Timestamp>,
    /// When the grace period ends.
    pub deletion_timestamp: Option<Timestamp>,
    #[serde(default)]
    pub finalizers: Vec<String>,
    #[serde(default)]
    annotations: Annotations,
    #[serde(default)]
    labels: Labels,
    #[serde(default)]
    owner_references: Vec<Owner>,
    #[serde(default)]
    managed_fields: Vec<ManagedFields>,
}

#[derive(Debug, Default, Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<IgnoredAny>,
    #[serde(rename = "lameduck/cordoned-by")]
    cordoned_by: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
struct Labels {
    #[serde(rename = "node.kubernetes.io/exclude-from-external-load-balancers")]
    exclusion: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Owner {
    pub kind: String,
    pub uid: String,
    #[serde(default)]
    controller: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ManagedFields {
    manager: String,
    fields_v1: Fields,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "f:spec")]
    spec: SpecFields,
}

#[derive(Debug, Default, Deserialize)]
struct SpecFields {
    #[serde(rename = "f:unschedulable")]
    unschedulable: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
pub struct Pod {
    pub metadata: Metadata,
    #[serde(default)]
    spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    volumes: Vec<Volume>,
    termination_grace_period_seconds: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
    reason: String,
    conditions: Vec<Condition>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    name: String,
    empty_dir: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
    persistent_volume_claim: Option<Claim>,
    iscsi: Option<Value>,
    fc: Option<Value>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Claim {
    claim_name: String,
}

impl Pod {
    pub fn node(&self) -> &str {
        &self.spec.node_name
    }

    pub fn controller(&self) -> Option<&Owner> {
        self.metadata.owner_references.iter().find(|owner| owner.controller)
    }

    /// Identifies the pod's controller and node. A replacement on the same node has the same placement.
    pub fn placement(&self) -> Option<String> {
        self.controller().map(|controller| format!("{} {}", controller.uid, self.node()))
    }

    /// Whether evicting the pod would only bring it back: it is a DaemonSet's and has not finished, or it mirrors a
    /// static pod.
    pub fn belongs_to_node(&self) -> bool {
        let of_daemon_set = self.controller().is_some_and(|owner| owner.kind == "DaemonSet");
        self.metadata.annotations.mirror.is_some() || (of_daemon_set && !self.finished())
    }

    pub fn finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn grace_period(&self) -> Duration {
        self.spec.termination_grace_period_seconds.map_or(DEFAULT_GRACE_PERIOD, Duration::from_secs)
    }

    /// Whether the kubelet is ending the pod, or has ended it, because its node is shutting down.
    pub fn is_ended_by_shutdown(&self) -> bool {
        self.status.reason == "Terminated" || self.disruption().is_some_and(|it| it.message.contains("node shutdown"))
    }

    /// Whether the kubelet ended the pod in the shutdown that `node` is in now, and not in an earlier one.
    pub fn was_ended_in_shutdown_of(&self, node: &Node) -> bool {
        let ended = self.disruption().and_then(|condition| condition.last_transition_time);
        ended.zip(node.shutting_down_since()).is_some_and(|(ended, since)| since.duration_since(ended) < REPORT_DELAY)
    }

    fn disruption(&self) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.r#type == "DisruptionTarget")
    }

    /// The pod's own iSCSI and Fibre Channel volumes, each in the form of a PersistentVolume's `spec`.
    pub fn inline_disks(&self) -> impl Iterator<Item = Value> {
        self.spec.volumes.iter().map(|volume| serde_json::json!({ "iscsi": volume.iscsi, "fc": volume.fc }))
    }

    pub fn has_empty_dir(&self) -> bool {
        self.spec.volumes.iter().any(|volume| volume.empty_dir.is_some())
    }

    /// The names of the pod's PersistentVolumeClaims.
    pub fn claims(&self) -> impl Iterator<Item = String> {
        self.spec.volumes.iter().filter_map(|volume| match &volume.persistent_volume_claim {
            Some(claim) => Some(claim.claim_name.clone()),
            None => volume.ephemeral.map(|_| format!("{}-{}", self.metadata.name, volume.name)),
        })
    }
}

impl std::fmt::Display for Pod {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.metadata.namespace, self.metadata.name)
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct Node {
    pub metadata: Metadata,
    #[serde(default)]
    spec: NodeSpec,
    #[serde(default)]
    status: NodeStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<Condition>,
    volumes_attached: Vec<Attached>,
    node_info: NodeInfo,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot: String,
    #[serde(rename = "machineID")]
    machine: String,
    #[serde(rename = "systemUUID")]
    system: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    message: String,
    last_transition_time: Option<Timestamp>,
}

#[derive(Debug, Deserialize)]
struct Attached {
    name: String,
}

impl Node {
    /// A node that is no longer listed, so that only its name is known.
    pub fn departed(name: String) -> Self {
        Self { metadata: Metadata { name, ..Metadata::default() }, ..Self::default() }
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn cordoned(&self) -> bool {
        self.spec.unschedulable
    }

    /// The field managers that the API server credits with the cordon.
    pub fn cordoned_by(&self) -> impl Iterator<Item = &str> {
        let owners = self.metadata.managed_fields.iter().filter(|entry| entry.fields_v1.spec.unschedulable.is_some());
        owners.map(|entry| entry.manager.as_str())
    }

    /// The value of `CORDON_ANNOTATION`.
    pub fn cordon_note(&self) -> Option<&str> {
        self.metadata.annotations.cordoned_by.as_deref()
    }

    /// The value of `EXCLUSION_LABEL`.
    pub fn exclusion(&self) -> Option<&str> {
        self.metadata.labels.exclusion.as_deref()
    }

    /// Whether the node's kubelet runs on this machine. Returns `None` if it has reported no ids.
    pub fn is_this_machine(&self) -> Option<bool> {
        let NodeInfo { boot, machine, system } = &self.status.node_info;
        let is_ours = |id: &str, file| !id.is_empty() && id.eq_ignore_ascii_case(&read_id(file));
        // The boot's id is out of date until the kubelet reports again, and clones of an image can share a machine id.
        let has_our_ids = is_ours(machine, MACHINE_ID) && system.eq_ignore_ascii_case(&read_id(SYSTEM_UUID));
        (!boot.is_empty() || !machine.is_empty()).then(|| is_ours(boot, BOOT_ID) || has_our_ids)
    }

    fn shutting_down_since(&self) -> Option<Timestamp> {
        let says_so = |it: &&Condition| it.r#type == "Ready" && it.message.contains("node is shutting down");
        self.status.conditions.iter().find(says_so)?.last_transition_time
    }

    pub fn unready(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status != "True")
    }

    pub fn volumes(&self) -> impl Iterator<Item = &str> {
        self.status.volumes_attached.iter().map(|volume| volume.name.as_str())
    }
}
