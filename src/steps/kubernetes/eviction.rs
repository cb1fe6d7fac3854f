//! Evicts one pod, and interprets the API server's reply.

use std::time::Duration;

use anyhow::{Result, anyhow};
use lameduck_core::text;
use lameduck_remote::retry;
use lameduck_remote::values::Period;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::cluster::{Cluster, ErrorBody};
use super::objects::Pod;

/// What came of trying to evict a pod.
pub enum EvictionResult {
    /// The pod is terminating, or already gone.
    Accepted,
    /// The pod was deleted, since its budget allowed no eviction.
    Deleted,
    /// The eviction is worth trying again. The text gives the reason, and is shown after the pod's name.
    Blocked(String),
    /// The eviction failed for good, unless the pod has gone by itself meanwhile: a kubelet's credentials may not touch
    /// its successor.
    Refused(anyhow::Error),
}

/// How pods are evicted in one round.
#[derive(Clone, Copy)]
pub struct EvictionPolicy {
    pub grace_period: Option<Period>,
    pub past_budget: PastBudget,
    /// Only asks whether the eviction would be allowed.
    pub dry_run: bool,
}

/// When a pod that its disruption budget protects is deleted instead.
#[derive(Clone, Copy, PartialEq)]
pub enum PastBudget {
    Never,
    Later,
    /// Once its grace period would take all of this time, which is what the machine has left.
    ToEndWithin(Duration),
    Now,
}

impl EvictionPolicy {
    pub fn overrides_budget(&self, pod: &Pod) -> bool {
        match self.past_budget {
            PastBudget::Never | PastBudget::Later => false,
            PastBudget::ToEndWithin(time) => self.grace_period.map_or(pod.grace_period(), |period| period.0) >= time,
            PastBudget::Now => true,
        }
    }
}

pub async fn evict(cluster: &Cluster<'_>, pod: &Pod, policy: EvictionPolicy) -> EvictionResult {
    match try_evict(cluster, pod, policy).await {
        Ok(result) => result,
        Err(error) if retry::is_transient(&error) => EvictionResult::Blocked(format!("not evicted yet: {error:#}")),
        Err(error) => EvictionResult::Refused(error),
    }
}

async fn try_evict(cluster: &Cluster<'_>, pod: &Pod, policy: EvictionPolicy) -> Result<EvictionResult> {
    if !policy.dry_run && has_been_ended_since_listed(cluster, pod).await? {
        return Ok(EvictionResult::Blocked("is being ended by its kubelet".into()));
    }
    let (name, namespace) = (pod.metadata.name.as_str(), pod.metadata.namespace.as_str());
    let path = ["api", "v1", "namespaces", namespace, "pods", name];
    // The precondition on the uid protects a successor of the same name.
    let options = json!({
        "preconditions": { "uid": pod.metadata.uid },
        "gracePeriodSeconds": policy.grace_period.map(|period| period.0.as_secs()),
    });
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": { "name": name, "namespace": namespace },
        "deleteOptions": options,
    });
    let query = Vec::from_iter(policy.dry_run.then_some(("dryRun", "All")));
    let reply = cluster.call(Method::POST, &[&path[..], &["eviction"]].concat(), &query, &eviction).await?;
    if reply.status == StatusCode::CONFLICT {
        return Ok(EvictionResult::Blocked("has just changed".into()));
    }
    if reply.status.is_success() || reply.status == StatusCode::NOT_FOUND {
        return Ok(EvictionResult::Accepted);
    }
    let body = ErrorBody::of(&reply);
    let budget = body.cause("DisruptionBudget");
    let several_budgets = body.message.contains("more than one PodDisruptionBudget");
    if policy.overrides_budget(pod) && (budget.is_some() || several_budgets) {
        return delete(cluster, &path, &options).await;
    }
    Ok(match budget {
        Some(cause) => EvictionResult::Blocked(blocked_by(cause)),
        None if several_budgets && policy.past_budget != PastBudget::Never => {
            EvictionResult::Blocked("blocked by overlapping budgets".into())
        }
        None if several_budgets => EvictionResult::Refused(anyhow!(
            "{pod} is under more than one budget, so it can never be evicted; \
             correct those of `kubectl get pdb -n {namespace}`, or set `delete_after`"
        )),
        None if body.cause("NamespaceTerminating").is_some() => {
            EvictionResult::Blocked("goes with its namespace".into())
        }
        // This is throttling, or an admission webhook that moves the workload first.
        None if reply.status == StatusCode::TOO_MANY_REQUESTS => {
            EvictionResult::Blocked(format!("blocked: {}", text::one_line(&body.message, 200)))
        }
        None => return Err(cluster.error(&reply)),
    })
}

/// Whether the kubelet's shutdown has ended `pod` meanwhile. It would pass any budget, and count as evicted.
///
/// A precondition on its version cannot do this, since an eviction that fails one still uses up the budget.
async fn has_been_ended_since_listed(cluster: &Cluster<'_>, pod: &Pod) -> Result<bool> {
    if pod.finished() || pod.is_ended_by_shutdown() {
        return Ok(false);
    }
    let path = ["api", "v1", "namespaces", &pod.metadata.namespace, "pods"];
    let fields = format!("spec.nodeName={},metadata.name={}", pod.node(), pod.metadata.name);
    Ok(cluster.list::<Pod>(&path, &[("fieldSelector", &fields)]).await?.iter().any(Pod::is_ended_by_shutdown))
}

async fn delete(cluster: &Cluster<'_>, path: &[&str], options: &Value) -> Result<EvictionResult> {
    let reply = cluster.call(Method::DELETE, path, &[], options).await?;
    Ok(cluster.found(reply)?.map_or(EvictionResult::Accepted, |_| EvictionResult::Deleted))
}

/// Rewords the cause of a blocked eviction. The API server names the budget only inside a sentence.
fn blocked_by(cause: &str) -> String {
    match cause.strip_prefix("The disruption budget ").and_then(|rest| rest.split_once(' ')) {
        Some((name, reason)) => format!("blocked by budget {name} ({})", reason.trim_end_matches('.')),
        None => format!("blocked by a budget ({cause})"),
    }
}
