//! Deletes one object, and waits until it and its volumes are gone.

use anyhow::{Result, ensure};
use lameduck_core::text;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::discovery::{self, Resource};
use crate::steps::kubernetes::cluster::Cluster;
use crate::steps::kubernetes::objects::{Metadata, Pod};

pub struct Object<'a> {
    /// The entry as it is written in the config.
    pub written: &'a str,
    pub resource: Resource,
    pub namespace: &'a str,
    pub name: &'a str,
}

#[derive(Deserialize)]
pub struct State {
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl Object<'_> {
    pub async fn read(&self, cluster: &Cluster<'_>) -> Result<Option<State>> {
        cluster.get(&self.resource.path(self.namespace, self.name)).await
    }

    /// Deletes the object, and waits until it is gone. Returns whether it existed.
    pub async fn delete(&self, cluster: &Cluster<'_>) -> Result<bool> {
        let (context, written) = (cluster.context, self.written);
        let (mut deleted, mut has_asked) = (None, false);
        context.detail(format!("deleting {written}"));
        let check = async || {
            let Some(state) = self.read(cluster).await? else { return Ok(None) };
            let uid = &state.metadata.uid;
            ensure!(
                deleted.get_or_insert_with(|| uid.clone()) == uid,
                "{written} was deleted, but something created it again; put what manages it earlier in `objects`"
            );
            if state.metadata.deletion_timestamp.is_some() && has_asked {
                return Ok(Some(format!("{written} {}", self.describe_blockers(cluster, &state).await)));
            }
            // With foreground deletion, an owner stays until all that it owns is gone. That also holds if somebody has
            // deleted it in the background already, and a finalizer keeps it.
            let options = json!({ "propagationPolicy": "Foreground", "preconditions": { "uid": uid } });
            let path = self.resource.path(self.namespace, self.name);
            let reply = cluster.call(Method::DELETE, &path, &[], &options).await?;
            // Some servers refuse to delete a namespace twice.
            if reply.status != StatusCode::CONFLICT || state.metadata.deletion_timestamp.is_none() {
                cluster.found(reply)?;
            }
            has_asked = true;
            Ok(Some(format!("{written} is being deleted")))
        };
        context.wait_while(check).await?;
        Ok(deleted.is_some())
    }

    async fn describe_blockers(&self, cluster: &Cluster<'_>, state: &State) -> String {
        let finalizers = state.metadata.finalizers.iter().filter(|name| *name != "foregroundDeletion");
        let finalizers: Vec<&str> = finalizers.map(String::as_str).collect();
        let mut reasons = Vec::new();
        if !finalizers.is_empty() {
            reasons.push(format!("is held by finalizer {}", finalizers.join(", ")));
        }
        if self.resource.full_name() == "namespaces" {
            // Conditions are read in reverse, since the last one names the finalizers.
            let conditions = state.status["conditions"].as_array().into_iter().flatten().rev();
            let problems = conditions.filter(|condition| condition["status"] == "True");
            reasons.extend(problems.filter_map(|problem| Some(format!("waits: {}", problem["message"].as_str()?))));
        }
        reasons.extend(self.pods_in_the_way(cluster, state).await);
        if reasons.is_empty() { "is being deleted".to_owned() } else { reasons.join("; ") }
    }

    /// Describes the pods of a workload, or those that use a claim. This only explains a wait, so errors such as
    /// missing permissions are ignored.
    async fn pods_in_the_way(&self, cluster: &Cluster<'_>, state: &State) -> Option<String> {
        let is_claim = self.resource.full_name() == "persistentvolumeclaims";
        let mut labels = Vec::new();
        if !is_claim {
            if !self.resource.namespaced {
                return None;
            }
            let wanted = state.spec["selector"]["matchLabels"].as_object()?;
            labels.extend(wanted.iter().filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))));
        }
        let path = ["api", "v1", "namespaces", self.namespace, "pods"];
        let mut pods: Vec<Pod> = cluster.list(&path, &[("labelSelector", &labels.join(","))]).await.ok()?;
        pods.retain(|pod| !is_claim || pod.claims().any(|claim| claim == self.name));
        let pod = pods.iter().max_by_key(|pod| pod.metadata.finalizers.iter().any(|f| f != "foregroundDeletion"))?;
        let finalizer_note = match pod.metadata.finalizers.join(", ") {
            finalizers if finalizers.is_empty() => String::new(),
            finalizers => format!(" (finalizer {finalizers})"),
        };
        Some(format!("waits for {}, such as {pod}{finalizer_note}", text::count(pods.len(), "pod")))
    }

    pub fn has_volumes(&self) -> bool {
        matches!(self.resource.full_name().as_str(), "persistentvolumeclaims" | "namespaces")
    }

    /// Describes what is left of the object, or of the volumes that should go with it.
    pub async fn remains(&self, cluster: &Cluster<'_>) -> Result<Option<String>> {
        if self.read(cluster).await?.is_some() {
            return Ok(Some(format!("{} exists again", self.written)));
        }
        Ok(self.volumes(cluster).await?.0.first().map(|volume| self.volume_state(volume)))
    }

    /// Like `remains`, for an object whose type a later object may have defined.
    pub async fn remains_unless_type_is_gone(&self, cluster: &Cluster<'_>) -> Result<Option<String>> {
        match self.remains(cluster).await {
            Err(_) if discovery::find(cluster, &self.resource.full_name()).await?.is_none() => Ok(None),
            remains => remains,
        }
    }

    /// The volumes of a claim or namespace: those that go with it, and those that their policy keeps.
    ///
    /// They are found by their own record of the claim, so a run after a crash finds them too.
    async fn volumes(&self, cluster: &Cluster<'_>) -> Result<(Vec<State>, Vec<State>)> {
        if !self.has_volumes() {
            return Ok(Default::default());
        }
        let mut volumes: Vec<State> = cluster.list(&["api", "v1", "persistentvolumes"], &[]).await?;
        volumes.retain(|volume| match (&volume.spec["claimRef"], self.resource.namespaced) {
            (claim, true) => claim["namespace"] == self.namespace && claim["name"] == self.name,
            (claim, false) => claim["namespace"] == self.name,
        });
        Ok(volumes.into_iter().partition(|volume| volume.spec["persistentVolumeReclaimPolicy"] == "Delete"))
    }

    /// Waits for the volumes of a deleted claim or namespace. Returns those that their policy keeps.
    pub async fn wait_for_volumes(&self, cluster: &Cluster<'_>) -> Result<Vec<String>> {
        let context = cluster.context;
        let (going, kept) = context.retry(async || self.volumes(cluster).await).await?;
        for State { metadata: Metadata { name, .. }, .. } in &going {
            let check = async || {
                let volume: Option<State> = cluster.get(&["api", "v1", "persistentvolumes", name]).await?;
                Ok(volume.map(|volume| self.volume_state(&volume)))
            };
            context.wait_while(check).await?;
        }
        Ok(kept.into_iter().map(|volume| volume.metadata.name).collect())
    }

    fn volume_state(&self, volume: &State) -> String {
        let state = match volume.status["message"].as_str() {
            Some(message) => format!("cannot be deleted: {message}"),
            None if volume.metadata.deletion_timestamp.is_some() => {
                format!("is held by finalizer {}", volume.metadata.finalizers.join(", "))
            }
            None => "waits for its storage driver to delete it".to_owned(),
        };
        format!("volume {} of {} {state}", volume.metadata.name, self.written)
    }
}
