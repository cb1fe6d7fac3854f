//! The drain of the nodes: it lists and evicts their pods in rounds, until none is left.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use lameduck_remote::retry::Backoff;

use super::cluster::Cluster;
use super::eviction::{EvictionPolicy, PastBudget};
use super::nodes::Selection;
use super::objects::{Node, Pod};
use super::pods::{CONCURRENCY, Pods, joined, some_of};
use super::record::Record;
use super::{Kubernetes, cordon, nodes, volumes};

/// The pause after a successful eviction. It is short, since many pods end at once.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The time that the kubelet needs beyond a pod's grace period, to report that the pod has ended.
const KUBELET_MARGIN: Duration = Duration::from_secs(3);

pub struct Drain<'a> {
    settings: &'a Kubernetes,
    cluster: &'a Cluster<'a>,
    selection: &'a Selection,
    began: Instant,
    backoff: Backoff,
    pub pods: Pods,
    /// The nodes being drained, as of the latest round.
    pub nodes: Vec<Node>,
}

impl<'a> Drain<'a> {
    pub fn new(settings: &'a Kubernetes, cluster: &'a Cluster<'a>, selection: &'a Selection) -> Self {
        let interval = cluster.context.step.interval.0;
        let backoff = Backoff::new(FIRST_PAUSE.min(interval), interval);
        Self { settings, cluster, selection, began: Instant::now(), backoff, pods: Pods::default(), nodes: Vec::new() }
    }

    /// Repeats rounds until the nodes are drained.
    pub async fn finish(&mut self) -> Result<()> {
        let context = self.cluster.context;
        while let Some(waiting_for) = context.retry(async || self.round().await).await? {
            context.detail(waiting_for);
            tokio::time::sleep(self.backoff.next_pause()).await;
        }
        Ok(())
    }

    /// Cordons, lists and evicts once. Returns what there is to wait for, or `None` once the nodes are drained. A pod
    /// that cannot be evicted fails the step only after the others have left.
    async fn round(&mut self) -> Result<Option<String>> {
        // The nodes are read in each round, since a pool grows when its pods have nowhere to go.
        let present = self.selection.nodes(self.cluster).await?;
        self.nodes = nodes::departed(self.cluster.context, &present).await?;
        if !present.iter().all(Node::cordoned) {
            self.pods.note_open_node();
        }
        cordon::set(self.cluster, &present, self.settings.exclude_from_load_balancers).await?;
        self.nodes.extend(present);
        if self.settings.wait_for_volumes {
            volumes::record_attached(self.cluster.context, &self.nodes).await?;
        }

        let (chosen, others) = list_pods(self.settings, self.cluster, &self.nodes).await?;
        let (leaving, mut staying) = self.pods.partition(self.settings, chosen, self.cluster.server_time());
        let kubelet_kills = self.kubelet_kills(&leaving).await?;
        let losses = self.settings.losses(&leaving);
        // As with kubectl, one such pod stops the drain before any is evicted.
        if let Some(losses) = losses.as_ref().filter(|_| !self.cluster.context.goes_regardless()) {
            bail!(losses.clone());
        }
        let refusal = leaving.iter().find_map(|pod| self.pods.refusal(pod)).map(|error| format!("{error:#}"));
        let faults = joined([kubelet_kills, losses, refusal]);
        let (stuck, leaving): (Vec<Pod>, Vec<Pod>) =
            leaving.into_iter().partition(|pod| self.settings.would_lose(pod) || self.pods.refusal(pod).is_some());
        staying.extend(stuck.into_iter().chain(others));

        match (self.advance(&leaving, &staying).await?, faults) {
            (None, Some(faults)) => bail!(faults),
            (waiting_for, faults) => Ok(joined([waiting_for, faults])),
        }
    }

    /// Describes the pods that the kubelet has ended in any attempt, if there are any.
    async fn kubelet_kills(&mut self, leaving: &[Pod]) -> Result<Option<String>> {
        let ended = self.pods.ended_by_kubelet(leaving, &self.nodes);
        let record = Record::update(self.cluster.context, |record| record.ended_by_kubelet.extend(ended)).await?;
        Ok(some_of(record.ended_by_kubelet.iter()).map(|pods| {
            format!(
                "the kubelet's own shutdown ended {pods} whatever the budgets; `lameduck doctor` has the fix, and \
                 `lameduck undrain` clears this"
            )
        }))
    }

    /// Evicts the pods that are `leaving`, and once there are none, waits for their volumes.
    async fn advance(&mut self, leaving: &[Pod], staying: &[Pod]) -> Result<Option<String>> {
        if !leaving.is_empty() {
            if self.pods.evict(self.cluster, leaving, self.eviction_policy()).await {
                self.backoff.reset();
            }
            return Ok(Some(self.pods.waiting_for(leaving, &self.nodes)));
        }
        if !self.settings.wait_for_volumes {
            return Ok(None);
        }
        volumes::waiting_for(self.cluster, &self.nodes, staying).await
    }

    fn eviction_policy(&self) -> EvictionPolicy {
        let context = self.cluster.context;
        let past_budget = match self.settings.delete_after {
            _ if context.teardown() => PastBudget::Now,
            None => PastBudget::Never,
            Some(period) if self.began.elapsed() >= period.0 => PastBudget::Now,
            Some(_) if context.goes_regardless() => PastBudget::ToEndWithin(
                context.time_left().saturating_sub(KUBELET_MARGIN + 2 * context.step.interval.0),
            ),
            Some(_) => PastBudget::Later,
        };
        EvictionPolicy { grace_period: self.settings.grace_period, past_budget, dry_run: false }
    }
}

/// Lists the pods on `nodes`: first those that `pod_selector` chooses, then the others.
pub async fn list_pods(settings: &Kubernetes, cluster: &Cluster<'_>, nodes: &[Node]) -> Result<(Vec<Pod>, Vec<Pod>)> {
    let list = async |labels: &str| {
        let on_node = async |node: &Node| {
            let field = format!("spec.nodeName={}", node.name());
            cluster.list::<Pod>(&["api", "v1", "pods"], &[("fieldSelector", &field), ("labelSelector", labels)]).await
        };
        stream::iter(nodes).map(on_node).buffered(CONCURRENCY).try_concat().await
    };
    let Some(selector) = &settings.pod_selector else { return Ok((list("").await?, Vec::new())) };
    let (mut others, chosen) = (list("").await?, list(selector).await?);
    others.retain(|other| chosen.iter().all(|pod| pod.metadata.uid != other.metadata.uid));
    Ok((chosen, others))
}
