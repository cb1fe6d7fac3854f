//! The calls that a drain makes to Nomad.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use lameduck_remote::net::api::Api;
use lameduck_remote::net::http::{Reply, TooLarge};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::steps::service::require_own_node;

/// The key in a drain's metadata whose value is the run that began the drain.
const MARK: &str = "lameduck_run";
/// How many allocations are asked for at a time, where Nomad has pages.
const PAGE_SIZE: &str = "200";

pub struct Client {
    pub api: Api,
    pub region: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    #[serde(rename = "HTTPAddr", default)]
    http_address: String,
    attributes: Option<Attributes>,
    status: String,
    scheduling_eligibility: String,
    drain_strategy: Option<Value>,
    last_drain: Option<LastDrain>,
}

#[derive(Deserialize)]
struct Attributes {
    #[serde(rename = "unique.hostname", default)]
    host_name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LastDrain {
    status: String,
    meta: Option<BTreeMap<String, String>>,
}

impl Node {
    fn other_names(&self) -> [&str; 2] {
        let machine = self.attributes.as_ref().map_or("", |attributes| &attributes.host_name);
        [machine, self.http_address.rsplit_once(':').map_or("", |(host, _)| host)]
    }

    pub fn draining(&self) -> bool {
        self.drain_strategy.is_some()
    }

    pub fn eligible(&self) -> bool {
        self.scheduling_eligibility == "eligible"
    }

    pub fn drain_cancelled(&self) -> bool {
        self.last_drain.as_ref().is_some_and(|drain| drain.status == "canceled")
    }

    /// Whether `run` began the node's last drain. A cancelled drain does not count, since whoever cancelled it has
    /// chosen the node's eligibility.
    pub fn drained_by(&self, run: &str) -> bool {
        let mark = self.last_drain.as_ref().and_then(|drain| drain.meta.as_ref()?.get(MARK));
        !self.drain_cancelled() && mark.is_some_and(|mark| mark == run)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Allocation {
    #[serde(default, rename = "ID")]
    id: String,
    pub name: String,
    pub namespace: String,
    client_status: String,
    desired_status: String,
    desired_transition: Option<Migration>,
    job: Option<Job>,
    /// A list of the cluster's allocations has this in place of `job`.
    #[serde(default)]
    job_type: String,
    #[serde(rename = "NodeID")]
    node_id: String,
    task_states: Option<BTreeMap<String, TaskState>>,
    #[serde(default)]
    task_group: String,
    #[serde(default)]
    next_allocation: String,
    #[serde(default, rename = "JobID")]
    job_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskState {
    state: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Migration {
    migrate: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Job {
    r#type: String,
    task_groups: Option<Vec<TaskGroup>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskGroup {
    name: String,
    ephemeral_disk: Option<Migration>,
}

impl Allocation {
    fn job_type(&self) -> &str {
        self.job.as_ref().map_or(&self.job_type, |job| &job.r#type)
    }

    /// An allocation is `failed` from its first failed task on, while others, such as a `poststop`, may still run.
    fn has_ended(&self) -> bool {
        match &*self.client_status {
            "failed" => self.task_states.iter().flatten().all(|(_, task)| task.state == "dead"),
            status => matches!(status, "complete" | "lost"),
        }
    }

    /// Whether its replacement copies its ephemeral disk before it starts. `None` if the list has left the job out.
    fn migrates_disk(&self) -> Option<bool> {
        let mut groups = self.job.as_ref()?.task_groups.iter().flatten().filter(|it| it.name == self.task_group);
        Some(groups.any(|group| group.ephemeral_disk.as_ref().is_some_and(|disk| disk.migrate == Some(true))))
    }

    pub fn is_system(&self) -> bool {
        self.job_type() == "system"
    }

    /// Whether the allocation is marked for migration or told to stop. A drain marks it first, and the scheduler then
    /// stops it.
    pub fn is_leaving(&self) -> bool {
        self.desired_status != "run" || self.is_marked_to_migrate()
    }

    fn is_marked_to_migrate(&self) -> bool {
        self.desired_transition.as_ref().is_some_and(|next| next.migrate == Some(true))
    }

    pub fn state(&self) -> &'static str {
        match (self.desired_status.as_str(), self.job_type()) {
            _ if self.has_ended() => "has a disk that its replacement has yet to copy",
            ("stop" | "evict", _) => "is stopping",
            (_, "batch" | "sysbatch") => "is a batch job, which may run until the deadline",
            (_, "system") => "is a system job, which stops last",
            _ => "waits for its turn to migrate",
        }
    }
}

impl Client {
    fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        Ok(self.api.request(method, &[&["v1"], path].concat())?.query(&[("region", &self.region)]))
    }

    async fn get(&self, path: &[&str]) -> Result<Reply> {
        self.api.send(self.request(Method::GET, path)?).await
    }

    /// Finds the node with the ID, short ID or name `wanted`, or else the agent's own.
    pub async fn find(&self, wanted: Option<&str>, to_purge: bool) -> Result<Option<Node>> {
        let address = self.api.address();
        let Some(wanted) = wanted else {
            let agent: Value = self.get(&["agent", "self"]).await?.success()?.json()?;
            let id = agent["stats"]["client"]["node_id"].as_str().with_context(|| {
                format!("the agent at {address} is not a Nomad client; set `node`, or `address` to the client's own")
            })?;
            let node = self.node(id).await?;
            node.iter().try_for_each(|node| require_own_node(address, &node.name, &node.other_names(), to_purge))?;
            return Ok(node);
        };
        let mut nodes: Vec<Node> = self.get(&["nodes"]).await?.success()?.json()?;
        nodes.retain(|node| node.name == wanted || node.id == wanted || node.id.split('-').next() == Some(wanted));
        // Earlier machines of the same name stay listed for a while.
        if nodes.iter().any(|node| node.status != "down") {
            nodes.retain(|node| node.status != "down");
        }
        match &nodes[..] {
            [] => Ok(None),
            [node] => self.node(&node.id).await,
            several => bail!("{address} has {} nodes called `{wanted}`; set `node` to an ID", several.len()),
        }
    }

    pub async fn node(&self, id: &str) -> Result<Option<Node>> {
        let reply = self.get(&["node", id]).await?;
        if is_unknown_node(&reply) { Ok(None) } else { reply.success()?.json() }
    }

    /// Fails unless the token can read all namespaces. A node's list of allocations silently leaves out those that it
    /// cannot.
    pub async fn require_every_namespace(&self) -> Result<()> {
        // Only a rule for `*` covers a namespace that does not exist.
        let request = self.request(Method::GET, &["job", "lameduck"])?.query(&[("namespace", "any-namespace")]);
        let reply = self.api.send_unchecked(request).await?;
        ensure!(
            reply.status != StatusCode::FORBIDDEN,
            "Nomad at {} would hide allocations from this token; give it `read-job` in `namespace \"*\"`",
            self.api.address()
        );
        if reply.status == StatusCode::NOT_FOUND { Ok(()) } else { reply.success().map(drop) }
    }

    /// Lists the node's allocations that have not ended, and, `with_disks`, those whose disk is still needed.
    pub async fn allocations(&self, id: &str, with_disks: bool) -> Result<Vec<Allocation>> {
        let all: Vec<Allocation> = match self.get(&["node", id, "allocations"]).await {
            Err(error) if error.is::<TooLarge>() => self.allocations_in_pages(id).await?,
            reply => reply?.success()?.json::<Option<_>>()?.unwrap_or_default(),
        };
        let (ended, mut left): (Vec<_>, Vec<_>) = all.into_iter().partition(Allocation::has_ended);
        // Each look takes a call, so they wait until they can decide.
        if with_disks && left.iter().all(Allocation::is_system) {
            for allocation in ended {
                if self.is_disk_needed(&allocation).await? {
                    left.push(allocation);
                }
            }
        }
        Ok(left)
    }

    /// Whether a replacement of an `ended` allocation has yet to fetch its disk. That only begins at the end.
    async fn is_disk_needed(&self, ended: &Allocation) -> Result<bool> {
        let (namespace, mut next) = (&ended.namespace, ended.next_allocation.clone());
        let has_failed = ended.client_status == "failed" && ended.desired_status == "run";
        if next.is_empty() && has_failed && ended.migrates_disk() != Some(false) {
            let is_due = self.may_reschedule(ended).await?;
            let Some(now) = self.read::<Allocation>(namespace, &["allocation", &ended.id]).await? else {
                return Ok(false);
            };
            if is_due && now.next_allocation.is_empty() {
                return Ok(now.migrates_disk() == Some(true));
            }
            next = now.next_allocation;
        }
        if next.is_empty() && ended.is_marked_to_migrate() && ended.migrates_disk() != Some(false) {
            self.require_placed(ended).await?;
        }
        // A replacement that a deploy has stopped before it began still passes the disk on.
        while !next.is_empty() {
            let replacement = self.read::<Allocation>(namespace, &["allocation", &next]).await?;
            let Some(replacement) = replacement.filter(|it| it.client_status == "pending") else { break };
            if replacement.desired_status == "run" {
                return Ok(replacement.migrates_disk() == Some(true));
            }
            next = replacement.next_allocation;
        }
        Ok(false)
    }

    /// Fails if a drain has stopped an allocation whose disk should migrate, and found no place for its replacement.
    /// Waiting would not help: one that is placed later does not inherit the disk.
    async fn require_placed(&self, ended: &Allocation) -> Result<()> {
        let Allocation { id, name, namespace, .. } = ended;
        let summary = self.read::<Value>(namespace, &["job", &ended.job_id, "summary"]).await?.unwrap_or_default();
        if summary["Summary"][&ended.task_group]["Queued"].as_u64().unwrap_or_default() == 0 {
            return Ok(());
        }
        let whole = self.read::<Allocation>(namespace, &["allocation", id]).await?;
        ensure!(
            whole.is_none_or(|it| it.migrates_disk() != Some(true)),
            "Nomad has no place for {namespace}/{name}, so its disk will not be copied. Save it from `alloc/{id}` in \
             the client's data folder, then make room or stop the job"
        );
        Ok(())
    }

    /// Whether the job of a `failed` allocation has work ahead. A deployment leads to an evaluation, so it is read first.
    async fn may_reschedule(&self, failed: &Allocation) -> Result<bool> {
        let read = async |part| self.read::<Value>(&failed.namespace, &["job", &failed.job_id, part]).await;
        let is_deploying = read("deployment").await?.is_some_and(|deployment| deployment["Status"] == "running");
        let evaluations = read("evaluations").await?.unwrap_or_default();
        Ok(is_deploying || evaluations.as_array().into_iter().flatten().any(|it| it["Status"] == "pending"))
    }

    async fn read<T: DeserializeOwned>(&self, namespace: &str, path: &[&str]) -> Result<Option<T>> {
        let reply = self.api.send(self.request(Method::GET, path)?.query(&[("namespace", namespace)])).await?;
        if reply.status == StatusCode::NOT_FOUND { Ok(None) } else { reply.success()?.json() }
    }

    /// Lists the node's allocations from among the cluster's. That costs the servers more, but the node's own list has
    /// no pages, and holds the whole job of every allocation that has ended.
    async fn allocations_in_pages(&self, id: &str) -> Result<Vec<Allocation>> {
        let (mut all, mut next) = (Vec::new(), String::new());
        let filter = format!("NodeID == {}", json!(id));
        loop {
            let query = [("namespace", "*"), ("filter", &filter), ("per_page", PAGE_SIZE)];
            let request = self.request(Method::GET, &["allocations"])?.query(&query).query(&[("next_token", &next)]);
            let reply = self.api.send(request).await?.success()?;
            // Nomad before 1.3 ignores the filter.
            all.extend(reply.json::<Vec<Allocation>>()?.into_iter().filter(|allocation| allocation.node_id == id));
            match reply.header("X-Nomad-NextToken").filter(|token| !token.is_empty()) {
                Some(token) => next = token.to_owned(),
                None => return Ok(all),
            }
        }
    }

    /// Starts or updates the node's drain. `deadline` is in nanoseconds, and a negative one stops everything now.
    pub async fn drain(&self, id: &str, deadline: i64, ignore_system_jobs: bool, run: &str) -> Result<()> {
        let body = json!({
            "DrainSpec": { "Deadline": deadline, "IgnoreSystemJobs": ignore_system_jobs },
            "Meta": { "message": "Drained by lameduck", MARK: run },
        });
        self.update_drain(id, body).await
    }

    pub async fn end_drain(&self, id: &str, eligible: bool) -> Result<()> {
        self.update_drain(id, json!({ "DrainSpec": null, "MarkEligible": eligible })).await
    }

    async fn update_drain(&self, id: &str, body: Value) -> Result<()> {
        self.api.send(self.request(Method::POST, &["node", id, "drain"])?.json(&body)).await?.success().map(drop)
    }

    pub async fn purge(&self, id: &str) -> Result<()> {
        let reply = self.api.send(self.request(Method::POST, &["node", id, "purge"])?).await?;
        if is_unknown_node(&reply) { Ok(()) } else { reply.success().map(drop) }
    }
}

/// Whether `reply` reports a missing node. Its status is 404 or 500, depending on the call.
fn is_unknown_node(reply: &Reply) -> bool {
    !reply.status.is_success() && reply.text().contains("node not found")
}
