//! Decides which pods must leave, and tracks their evictions.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use lameduck_core::text;

use super::cluster::Cluster;
use super::eviction::{EvictionPolicy, EvictionResult};
use super::objects::{Node, Pod};
use super::{Kubernetes, eviction};

/// The most requests in flight, and the most blocked pods that are tried again in one round.
pub const CONCURRENCY: usize = 16;

#[derive(Default)]
pub struct Pods {
    round: u64,
    /// How many rounds had passed when a node was last found open.
    rounds_while_open: u64,
    /// Each pod that must leave, by uid, with its last eviction if there has been one.
    leaving: HashMap<String, Option<LastEviction>>,
    /// When each controller was first seen to have a new pod on a node that was already cordoned.
    latecomers: HashMap<String, Timestamp>,
    /// The name and placement of each pod that stays, because its controller puts back every pod that is evicted.
    returning: Vec<(String, String)>,
    /// The pods, by uid, that were still running when they were first listed.
    seen_running: HashSet<String>,
}

struct LastEviction {
    round: u64,
    result: EvictionResult,
}

impl Pods {
    /// Splits a fresh list into the pods that must leave and those that stay.
    pub fn partition(&mut self, settings: &Kubernetes, pods: Vec<Pod>, listed_at: Timestamp) -> (Vec<Pod>, Vec<Pod>) {
        self.round += 1;
        self.returning.clear();
        pods.into_iter().partition(|pod| !settings.skips(pod, listed_at) && self.must_leave(pod, listed_at))
    }

    /// Notes that a node is open to new pods, so those of the next list say nothing about the cordon.
    pub fn note_open_node(&mut self) {
        self.latecomers.clear();
        self.rounds_while_open = self.round;
    }

    /// The names of the pods that the kubelet has ended for its node's shutdown, which respects no budget.
    pub fn ended_by_kubelet(&mut self, leaving: &[Pod], nodes: &[Node]) -> Vec<String> {
        let mut ended = Vec::new();
        for pod in leaving {
            if !pod.finished() {
                self.seen_running.insert(pod.metadata.uid.clone());
            }
            let is_recent = self.seen_running.contains(&pod.metadata.uid)
                || nodes.iter().any(|node| node.name() == pod.node() && pod.was_ended_in_shutdown_of(node));
            let was_removed = matches!(self.last_result(pod), Some(EvictionResult::Accepted | EvictionResult::Deleted));
            if pod.is_ended_by_shutdown() && is_recent && !was_removed && !pod.terminating() {
                ended.push(pod.to_string());
            }
        }
        ended
    }

    /// Why the eviction of `pod` failed for good, if it did.
    pub fn refusal(&self, pod: &Pod) -> Option<&anyhow::Error> {
        match self.last_result(pod) {
            Some(EvictionResult::Refused(error)) if !pod.terminating() => Some(error),
            _ => None,
        }
    }

    /// Whether `pod` must leave. The scheduler may bind a pod long after it chose the node, so latecomers leave too.
    /// Only one that was created after its controller's first latecomer shows that the cordon does not stop them.
    fn must_leave(&mut self, pod: &Pod, listed_at: Timestamp) -> bool {
        let late = self.round > self.rounds_while_open + 1 && !self.leaving.contains_key(&pod.metadata.uid);
        if late && let Some(placement) = pod.placement() {
            let is_first = !self.latecomers.contains_key(&placement);
            let first = *self.latecomers.entry(placement.clone()).or_insert(listed_at);
            if !is_first && pod.metadata.creation_timestamp > Some(first) {
                self.returning.push((pod.to_string(), placement));
                return false;
            }
        }
        self.leaving.entry(pod.metadata.uid.clone()).or_default();
        true
    }

    /// Evicts the pods that are not terminating yet. Returns whether that made progress.
    pub async fn evict(&mut self, cluster: &Cluster<'_>, pods: &[Pod], policy: EvictionPolicy) -> bool {
        let (mut urgent, mut retries) = (Vec::new(), Vec::new());
        for pod in pods.iter().filter(|pod| !pod.terminating()) {
            match self.leaving.entry(pod.metadata.uid.clone()).or_default() {
                Some(last) if !policy.overrides_budget(pod) => retries.push((last.round, pod)),
                _ => urgent.push(pod),
            }
        }
        retries.sort_by_key(|(round, _)| *round);
        let chosen = urgent.into_iter().chain(retries.into_iter().take(CONCURRENCY).map(|(_, pod)| pod));
        let mut results = stream::iter(chosen)
            .map(async |pod| (pod, eviction::evict(cluster, pod, policy).await))
            .buffer_unordered(CONCURRENCY);
        let mut progress = false;
        while let Some((pod, result)) = results.next().await {
            let first_time = self.last_result(pod).is_none_or(|before| matches!(before, EvictionResult::Blocked(_)));
            progress |= first_time && !matches!(result, EvictionResult::Blocked(_));
            if matches!(result, EvictionResult::Deleted) {
                tracing::warn!("{}: deleted {pod} past its budget", cluster.context.step.name);
            }
            self.leaving.insert(pod.metadata.uid.clone(), Some(LastEviction { round: self.round, result }));
        }
        progress
    }

    fn last_result(&self, pod: &Pod) -> Option<&EvictionResult> {
        Some(&self.leaving.get(&pod.metadata.uid)?.as_ref()?.result)
    }

    /// Describes how many pods are left, and the one most in need of attention.
    pub fn waiting_for(&self, pods: &[Pod], nodes: &[Node]) -> String {
        let unready: HashSet<&str> = nodes.iter().filter(|node| node.unready()).map(Node::name).collect();
        let reasons = pods.iter().map(|pod| match self.last_result(pod) {
            Some(EvictionResult::Blocked(reason)) if !pod.terminating() => (0, format!("{pod} {reason}")),
            _ if unready.contains(pod.node()) => (1, format!("{pod} cannot end: node {} is not ready", pod.node())),
            _ if pod.terminating() && !pod.metadata.finalizers.is_empty() => {
                (2, format!("{pod} held by finalizer {}", pod.metadata.finalizers.join(", ")))
            }
            _ => (3, format!("{pod} is terminating")),
        });
        let reason = reasons.min().map(|(_, reason)| reason).unwrap_or_default();
        format!("{} left; {reason}", text::count(pods.len(), "pod"))
    }

    pub fn returning_placements(&self) -> BTreeSet<String> {
        self.returning.iter().map(|(_, placement)| placement.clone()).collect()
    }

    pub fn summary(&self) -> String {
        let count =
            |wanted: fn(&EvictionResult) -> bool| self.leaving.values().flatten().filter(|a| wanted(&a.result)).count();
        let mut parts =
            vec![format!("{} evicted", text::count(count(|a| matches!(a, EvictionResult::Accepted)), "pod"))];
        match count(|result| matches!(result, EvictionResult::Deleted)) {
            0 => {}
            deleted => parts.push(format!("{deleted} deleted past a budget")),
        }
        if !self.returning.is_empty() {
            let names: Vec<&str> = self.returning.iter().map(|(name, _)| name.as_str()).collect();
            parts.push(format!("put back despite the cordon: {}", names.join(" ")));
        }
        parts.join(", ")
    }
}

impl Kubernetes {
    /// Whether the drain leaves `pod` alone: it belongs to the node, or has been terminating for too long.
    pub(super) fn skips(&self, pod: &Pod, listed_at: Timestamp) -> bool {
        let overdue = pod.metadata.deletion_timestamp.map(|due| listed_at.duration_since(due));
        let overdue = overdue.and_then(|span| Duration::try_from(span).ok());
        let given_up = match (overdue, self.skip_wait_for_delete_timeout) {
            (Some(overdue), Some(limit)) => overdue >= limit.0,
            _ => false,
        };
        given_up || pod.belongs_to_node()
    }

    /// Whether the config forbids the eviction of `pod`, since that would lose the pod or its data.
    pub(super) fn would_lose(&self, pod: &Pod) -> bool {
        self.would_orphan(pod) || self.would_erase(pod)
    }

    fn would_orphan(&self, pod: &Pod) -> bool {
        is_at_stake(pod) && !self.force && pod.controller().is_none()
    }

    fn would_erase(&self, pod: &Pod) -> bool {
        is_at_stake(pod) && !self.delete_emptydir_data && pod.has_empty_dir()
    }

    /// Describes the pods that would be lost, if there are any.
    pub(super) fn losses(&self, pods: &[Pod]) -> Option<String> {
        let unmanaged = some_of(pods.iter().filter(|pod| self.would_orphan(pod)));
        let with_data = some_of(pods.iter().filter(|pod| self.would_erase(pod)));
        joined([
            unmanaged.map(|pods| format!("no controller would replace {pods}: set `force = true`")),
            with_data.map(|pods| format!("{pods} would lose emptyDir data: set `delete_emptydir_data = true`")),
        ])
    }
}

fn is_at_stake(pod: &Pod) -> bool {
    !pod.finished() && !pod.terminating()
}

/// The faults that there are, on one line.
pub fn joined(faults: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    faults.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"))
}

/// Names the first pod and counts the others. Returns `None` if there is none.
pub fn some_of(mut pods: impl Iterator<Item = impl std::fmt::Display>) -> Option<String> {
    let first = pods.next()?;
    Some(match pods.count() {
        0 => first.to_string(),
        others => format!("{first} and {}", text::count(others, "other pod")),
    })
}
