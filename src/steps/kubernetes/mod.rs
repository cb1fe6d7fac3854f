//! `kubernetes`: cordons a node or a pool, evicts its pods, and waits until they and their volumes are gone.

pub(super) mod access;
mod attachments;
mod check;
pub(super) mod cluster;
mod cordon;
mod drain;
mod eviction;
mod kubeconfig;
mod nodes;
pub(super) mod objects;
mod plugin;
mod pods;
mod probe;
mod record;
mod volumes;

use access::Access;
use anyhow::{Result, ensure};
use cluster::Cluster;
use drain::Drain;
use lameduck_core::text;
use lameduck_remote::values::{ConfigPath, Period};
use nodes::Selection;
use objects::Node;
use record::Record;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::service::{self, require_filled};
use super::{Context, Environment, StepKind};
use crate::host::placeholders::Place;
use crate::host::trust::Trust;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    /// The credentials. Default: KUBECONFIG, ~/.kube/config, the kubelet's own, or the pod's service account.
    kubeconfig: Option<ConfigPath>,
    /// The context in that file. Default: the current one.
    context: Option<String>,
    /// The node to drain. Default: the one that the credentials belong to, or else the host name.
    node: Option<String>,
    /// Labels of a pool to drain instead. All its nodes are cordoned first, and so is any that joins meanwhile.
    selector: Option<String>,
    /// A label selector, to evict only some pods.
    pod_selector: Option<String>,
    /// Also evicts pods that no controller will replace.
    #[serde(default)]
    force: bool,
    /// Also evicts pods with an emptyDir volume, whose data is lost.
    #[serde(default)]
    delete_emptydir_data: bool,
    /// The time each pod has to end. Default: its own.
    grace_period: Option<Period>,
    /// After this long, deletes the pods that a budget still holds back, or sooner if the machine goes regardless.
    /// Default: never, except in a teardown.
    delete_after: Option<Period>,
    /// Stops waiting for a pod this long after its grace period ended. Default: never.
    skip_wait_for_delete_timeout: Option<Period>,
    /// Waits until the evicted pods' volumes are detached.
    #[serde(default = "yes")]
    wait_for_volumes: bool,
    /// Labels the node so that the cloud's balancers drop it.
    #[serde(default = "yes")]
    exclude_from_load_balancers: bool,
    /// On `terminate`, deletes the Node once it is drained.
    #[serde(default)]
    delete_node: bool,
    /// Succeeds if there is no such node, as when an earlier run deleted it.
    #[serde(default)]
    missing_ok: bool,
}

fn yes() -> bool {
    true
}

impl Kubernetes {
    fn access(&self) -> Access<'_> {
        Access { kubeconfig: self.kubeconfig.as_ref(), context: self.context.as_deref() }
    }
}

/// Names a single node, and counts several.
fn names(nodes: &[Node]) -> String {
    match nodes {
        [node] => node.name().to_owned(),
        nodes => text::count(nodes.len(), "node"),
    }
}

impl StepKind for Kubernetes {
    fn describe(&self) -> String {
        let selection = match (&self.selector, &self.node) {
            (Some(selector), _) => format!("the nodes with {selector}"),
            (None, Some(node)) => format!("node {node}"),
            (None, None) => "this node".to_owned(),
        };
        format!("drain {selection}{}", if self.delete_node { ", and delete it" } else { "" })
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(self.node.iter_mut().chain(&mut self.selector).chain(&mut self.pod_selector))
    }

    fn waits(&self) -> Vec<(&'static str, Option<Period>)> {
        vec![("delete_after", self.delete_after), ("grace_period", self.grace_period)]
    }

    fn validate(&self) -> Result<()> {
        ensure!(self.node.is_none() || self.selector.is_none(), "give `node` or `selector`, not both");
        require_filled("node", self.node.as_deref())?;
        require_filled("selector", self.selector.as_deref())?;
        require_filled("pod_selector", self.pod_selector.as_deref())?;
        ensure!(
            self.grace_period.is_none_or(|period| period >= Period::seconds(1)),
            "a `grace_period` under 1s removes pods from the API while they still run; use at least \"1s\""
        );
        Ok(())
    }

    fn verify(&self, _: &Environment, _: Trust) -> Result<()> {
        self.access().verify()
    }

    fn without_terminate_work(&self) -> Option<Box<Self>> {
        self.delete_node.then(|| Self { delete_node: false, ..self.clone() }.into())
    }

    fn undoes(&self) -> bool {
        true
    }

    fn is_lasting(&self) -> bool {
        self.delete_node
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let cluster = Cluster::connect(self.access(), context).await?;
        let selection = context.retry(async || Selection::of(self, &cluster).await).await?;
        Record::update(context, |record| record.turn_to(format!("{selection} at {}", cluster.address))).await?;
        let mut nodes = context.retry(async || selection.nodes(&cluster).await).await?;
        nodes.extend(nodes::departed(context, &nodes).await?);
        if nodes.is_empty() {
            let record = Record::of(context)?;
            ensure!(
                record.deleting || record.done_in == context.attempt.run || self.missing_ok,
                selection.missing(&cluster)
            );
            context.detail(format!("no such node is left at {}", cluster.address));
            return Ok(());
        }
        context.detail(format!("cordoning {} and evicting pods", names(&nodes)));
        let mut drain = Drain::new(self, &cluster, &selection);
        drain.finish().await?;
        if self.delete_node {
            nodes::delete(&cluster, &selection, &drain.nodes).await?;
        }
        let record_success = |record: &mut Record| {
            record.done_in.clone_from(&context.attempt.run);
            record.returning = drain.pods.returning_placements();
            // A node that leaves the pool from now on may be in service elsewhere by the time this step runs again.
            if self.selector.is_some() {
                record.seen.clear();
            }
        };
        Record::update(context, record_success).await?;
        let outcome = if self.delete_node { "drained and deleted" } else { "drained" };
        context.detail(format!("{} {outcome}: {}", names(&drain.nodes), drain.pods.summary()));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        check::undone(self, &Cluster::connect(self.access(), context).await?).await
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let record = Record::of(context)?;
        if record.cordoned.is_empty() && record.excluded.is_empty() {
            return Ok(());
        }
        let cluster = Cluster::connect(self.access(), context).await?;
        let mut lifted = 0;
        for name in record.cordoned.union(&record.excluded) {
            lifted += usize::from(context.retry(async || cordon::lift(&cluster, name, &record).await).await?);
        }
        context.detail(format!("{} uncordoned", text::count(lifted, "node")));
        Ok(())
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        probe::run(self, &Cluster::connect(self.access(), context).await?).await.map(Some)
    }
}
