//! The calls that a drain makes to Nomad.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use jiff::Timestamp;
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
    pub id: String,
    pub name: String,
    pub namespace: String,
    pub client_status: String,
    pub desired_status: String,
    desired_transition: Option<Migration>,
    job: Option<Job>,
    /// A list of the cluster's allocations has this in place of `job`.
    #[serde(default)]
    job_type: String,
    #[serde(rename = "NodeID")]
    node_id: String,
    task_states: Option<BTreeMap<String, TaskState>>,
    #[serde(default)]
    pub task_group: String,
    #[serde(default)]
    pub next_allocation: String,
    #[serde(default, rename = "JobID")]
    pub job_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskState {
    state: String,
    finished_at: Option<Timestamp>,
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
    pub fn has_ended(&self) -> bool {
        match &*self.client_status {
            "failed" => self.task_states.iter().flatten().all(|(_, task)| task.state == "dead"),
            status => matches!(status, "complete" | "lost"),
        }
    }

    /// When its last task ended, by the client's clock.
    pub fn ended_at(&self) -> Option<Timestamp> {
        self.task_states.iter().flatten().filter_map(|(_, task)| task.finished_at).max()
    }

    /// Whether its replacement copies its ephemeral disk before it starts. `None` if the list has left the job out.
    pub fn migrates_disk(&self) -> Option<bool> {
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

    /// Whether a drain is moving it to another client. A system job's are only stopped.
    pub fn is_moving(&self) -> bool {
        self.is_marked_to_migrate() && matches!(self.job_type(), "service" | "batch")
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

    pub async fn allocations(&self, id: &str) -> Result<Vec<Allocation>> {
        match self.get(&["node", id, "allocations"]).await {
            Err(error) if error.is::<TooLarge>() => self.allocations_in_pages(id).await,
            reply => Ok(reply?.success()?.json::<Option<_>>()?.unwrap_or_default()),
        }
    }

    pub async fn read<T: DeserializeOwned>(&self, namespace: &str, path: &[&str]) -> Result<Option<T>> {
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
