//! `nomad`: drains a client within the time left, and waits for its allocations to end.

mod client;
mod disks;

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use client::{Allocation, Client, Node};
use disks::{Disk, Fate};
use lameduck_core::text;
use lameduck_remote::net::address::Address;
use lameduck_remote::net::api::{Endpoint, Product};
use lameduck_remote::net::http::Tls;
use lameduck_remote::values::{ConfigPath, Period};
use lameduck_remote::variables::Variables;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::service::require_filled;
use super::{Context, Environment, StepKind, service};
use crate::host::placeholders::Place;
use crate::host::trust::Trust;

const DEFAULT_ADDRESS: &str = "http://127.0.0.1:4646";
/// The most time between Nomad's deadline and the step's. Tasks that the deadline stops still get their `kill_timeout`,
/// which a client caps at 30 s by default.
const LONGEST_MARGIN: Duration = Duration::from_secs(45);

const NOMAD: Product = Product {
    name: "Nomad",
    if_unreachable: "start the Nomad agent, or set `address` or NOMAD_ADDR",
    if_refused: "set `token_file` or NOMAD_TOKEN to a token that may read the agent and write nodes",
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Nomad {
    /// A node's name or ID, needed if `address` is a balancer's. Default: the client at `address`.
    node: Option<String>,
    /// When Nomad stops what has not moved. A teardown stops all at once. Default: the most that is allowed, which is
    /// the step's time less a quarter or 45s, whichever is shorter.
    deadline: Option<Period>,
    /// Leaves system jobs running.
    #[serde(default)]
    ignore_system_jobs: bool,
    /// On `terminate`, removes the node from the cluster once it is drained.
    #[serde(default)]
    purge: bool,
    /// Succeeds if there is no such node, as when an earlier run purged it.
    #[serde(default)]
    missing_ok: bool,
    /// The HTTP API. Default: NOMAD_ADDR, or 127.0.0.1:4646.
    address: Option<String>,
    /// An ACL token. Default: NOMAD_TOKEN.
    token_file: Option<ConfigPath>,
    /// The files for TLS: `ca_file`, `cert_file` and `key_file`. Default: the variables that `nomad` reads.
    #[serde(default)]
    tls: Tls,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    node: String,
    /// The mark on the drain that this step began.
    run: String,
    was_eligible: bool,
    /// The node that the step named when it wrote the fields below. 0.1.0 left it empty.
    subject: String,
    /// The drain was over and the purge had begun, so a missing node is not an error.
    purging: bool,
    /// The run in which the step last succeeded. In that run, a missing node is not an error either.
    done_in: String,
    /// The run and the ID of the node that it found. A later machine of the same name is not that node.
    found: Option<(String, String)>,
}

/// What a node still has.
struct Remaining {
    /// The allocations that have not ended, and those whose disk is still to be copied.
    awaited: Vec<Allocation>,
    stranded: Vec<Allocation>,
}

impl Remaining {
    /// Describes what the drain still waits for. A stranded disk fails it only at the end, since the rest can be saved.
    fn waiting_for(&self, node: &Node) -> Result<Option<String>> {
        match waiting_for(node, &self.awaited) {
            None => disks::require_none(&self.stranded).map(|()| None),
            detail => Ok(detail),
        }
    }
}

/// The deadline to give Nomad, in nanoseconds. It is never 0, which Nomad takes for no deadline.
fn nanoseconds_to_drain(time_left: Duration, wanted: Option<Period>) -> i64 {
    let most = time_left - (time_left / 4).min(LONGEST_MARGIN);
    let span = wanted.map_or(most, |wanted| wanted.0.min(most));
    i64::try_from(span.as_nanos()).unwrap_or(i64::MAX).max(1)
}

/// Describes what the drain still waits for. Allocations count too, since at its deadline Nomad calls a drain complete
/// while tasks still run.
fn waiting_for(node: &Node, allocations: &[Allocation]) -> Option<String> {
    match allocations.iter().min_by_key(|allocation| allocation.is_system()) {
        Some(first) => {
            let left = text::count(allocations.len(), "allocation");
            Some(format!("{left} left; {}/{} {}", first.namespace, first.name, first.state()))
        }
        None => node.draining().then(|| format!("waiting for Nomad to complete the drain of {}", node.name)),
    }
}

impl Nomad {
    fn endpoint(&self, variables: &Variables) -> Result<Endpoint> {
        let tls = self.tls.or_variables(variables, ["NOMAD_CACERT", "NOMAD_CLIENT_CERT", "NOMAD_CLIENT_KEY"]);
        let address = variables.key_or(self.address.as_deref(), "NOMAD_ADDR");
        let address = Address::parse(address.as_deref().unwrap_or(DEFAULT_ADDRESS), tls.ca_file.is_some())?
            .with_server_name(variables.get("NOMAD_TLS_SERVER_NAME"));
        let credential = variables.secret(self.token_file.as_ref(), &["NOMAD_TOKEN"])?;
        Ok(Endpoint { product: NOMAD, address, tls, header: "X-Nomad-Token", credential })
    }

    fn open(&self, context: &Context) -> Result<Client> {
        let variables = context.step.environment.variables()?;
        let api = service::open(self.endpoint(&variables)?, context)?;
        Ok(Client { api, region: variables.get("NOMAD_REGION") })
    }

    fn missing(&self, client: &Client) -> anyhow::Error {
        let name = self.node.as_ref().map_or("for this client".to_owned(), |name| format!("`{name}`"));
        anyhow!("{} has no node {name}; set `node` to a name or ID from `nomad node status`", client.api.address())
    }

    fn subject(&self, client: &Client) -> String {
        format!("{} at {}", self.node.as_deref().unwrap_or("the client"), client.api.address())
    }

    /// The step's record, without what it found before it was corrected to another node.
    fn own_record(&self, client: &Client, context: &Context) -> Result<Record> {
        let (record, subject): (Record, _) = (context.recall()?.unwrap_or_default(), self.subject(client));
        Ok(if record.subject.is_empty() || record.subject == subject {
            Record { subject, ..record }
        } else {
            Record { subject, purging: false, done_in: String::new(), found: None, ..record }
        })
    }

    /// Finds the node: by `node`, the one that this run has found before, if it has. The agent's own is always the one.
    async fn find(&self, client: &Client, context: &Context) -> Result<Option<Node>> {
        match self.own_record(client, context)?.found {
            Some((run, id)) if run == context.attempt.run && self.purge && self.node.is_some() => {
                client.node(&id).await
            }
            _ => client.find(self.node.as_deref(), self.purge).await,
        }
    }

    async fn remaining(&self, client: &Client, id: &str, context: &Context) -> Result<Remaining> {
        let (ended, mut awaited): (Vec<_>, Vec<_>) =
            client.allocations(id).await?.into_iter().partition(Allocation::has_ended);
        let mut stranded = Vec::new();
        // Each look at a disk takes calls, so they wait until they can decide.
        if !context.teardown() && awaited.iter().all(Allocation::is_system) {
            for ended in ended {
                match (Disk { client, ended: &ended }).fate(context.attempt.run_started).await? {
                    Fate::Settled => {}
                    Fate::Awaited => awaited.push(ended),
                    Fate::Stranded => stranded.push(ended),
                }
            }
        }
        awaited.retain(|allocation| !(self.ignore_system_jobs && allocation.is_system()));
        Ok(Remaining { awaited, stranded })
    }

    /// Begins the drain, or updates its deadline. Returns `false`, and changes nothing, if somebody else has a drain
    /// under way.
    async fn begin(&self, client: &Client, id: &str, context: &Context) -> Result<bool> {
        let node = client.node(id).await?.ok_or_else(|| self.missing(client))?;
        let earlier = context.recall::<Record>()?.filter(|record| node.drained_by(&record.run));
        if node.draining() && earlier.is_none() {
            return Ok(false);
        }
        let was_eligible = node.eligible() || earlier.as_ref().is_some_and(|record| record.was_eligible);
        // A new mark would disown the earlier drain if this request failed.
        let run = earlier.map_or_else(|| context.attempt.run.clone(), |record| record.run);
        let found = Some((context.attempt.run.clone(), node.id.clone()));
        let record =
            Record { node: node.id, run, was_eligible, subject: self.subject(client), found, ..Record::default() };
        context.remember(&record).await?;
        // In a teardown no replacement would ever become healthy.
        let deadline = if context.teardown() { -1 } else { nanoseconds_to_drain(context.time_left(), self.deadline) };
        client.drain(id, deadline, self.ignore_system_jobs, &record.run).await.map(|()| true)
    }

    async fn drain(&self, client: &Client, node: &Node, context: &Context) -> Result<()> {
        let sees_all = context.retry(async || client.require_every_namespace().await).await;
        if sees_all.is_err() && !context.goes_regardless() {
            return sees_all;
        }
        // A node that is already closed and empty is left alone. Another drain would only replace the mark of whoever
        // emptied it.
        let is_closed = !node.eligible() && !node.draining();
        if is_closed
            && sees_all.is_ok()
            && context
                .retry(async || self.remaining(client, &node.id, context).await?.waiting_for(node))
                .await?
                .is_none()
        {
            return Ok(());
        }
        // Whether it was a teardown, and the step's cutoff, when Nomad was last given a deadline.
        let mut begun_for = None;
        let mut is_ours = true;
        let check = async || {
            let situation = Some((context.teardown(), context.attempt.removal_cutoff.get()));
            if begun_for != situation {
                is_ours = self.begin(client, &node.id, context).await?;
                begun_for = situation;
            }
            let current = client.node(&node.id).await?;
            let current = current.context("the node was purged before its allocations were seen to end")?;
            ensure!(
                !current.drain_cancelled() && !current.eligible(),
                "somebody cancelled the drain of {}",
                current.name
            );
            let remaining = self.remaining(client, &node.id, context).await?;
            if !is_ours && !current.draining() && !remaining.awaited.iter().all(Allocation::is_leaving) {
                // The other drain ignored system jobs, so they need one of this step's own.
                begun_for = None;
            }
            let whose = if is_ours { "" } else { " (in a drain that somebody else began)" };
            Ok(remaining.waiting_for(&current)?.map(|detail| detail + whose))
        };
        context.wait_while(check).await.and(sees_all)
    }
}

impl StepKind for Nomad {
    fn describe(&self) -> String {
        let node = self.node.as_ref().map_or("this node".to_owned(), |name| format!("node {name}"));
        format!("drain {node}{}", if self.purge { ", and purge it" } else { "" })
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(&mut self.node)
    }

    fn waits(&self) -> Vec<(&'static str, Option<Period>)> {
        vec![("deadline", self.deadline)]
    }

    fn validate(&self) -> Result<()> {
        require_filled("node", self.node.as_deref())?;
        self.address.iter().try_for_each(|address| Address::parse(address, false).map(drop))
    }

    fn verify(&self, environment: &Environment, _: Trust) -> Result<()> {
        self.endpoint(&environment.variables()?)?.verify()
    }

    fn without_terminate_work(&self) -> Option<Box<Self>> {
        self.purge.then(|| Self { purge: false, ..self.clone() }.into())
    }

    fn undoes(&self) -> bool {
        true
    }

    fn is_lasting(&self) -> bool {
        self.purge
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let client = self.open(context)?;
        let Some(node) = context.retry(async || self.find(&client, context).await).await? else {
            let record = self.own_record(&client, context)?;
            ensure!(record.purging || record.done_in == context.attempt.run || self.missing_ok, self.missing(&client));
            context.detail(format!("no such node is left at {}", client.api.address()));
            return Ok(());
        };
        self.drain(&client, &node, context).await?;
        if self.purge {
            let found = Some((context.attempt.run.clone(), node.id.clone()));
            context.remember(&Record { purging: true, found, ..self.own_record(&client, context)? }).await?;
            context.retry(async || client.purge(&node.id).await).await?;
        }
        let done_in = context.attempt.run.clone();
        context.remember(&Record { done_in, ..self.own_record(&client, context)? }).await?;
        context.detail(format!("{} drained{}", node.name, if self.purge { " and purged" } else { "" }));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let client = self.open(context)?;
        let Some(node) = self.find(&client, context).await? else { return Ok(None) };
        if self.purge {
            return Ok(Some(format!("{} has registered again", node.name)));
        }
        if node.eligible() {
            return Ok(Some(format!("{} is eligible", node.name)));
        }
        client.require_every_namespace().await?;
        self.remaining(&client, &node.id, context).await?.waiting_for(&node)
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let Some(record) = context.recall::<Record>()?.filter(|record| !record.node.is_empty()) else { return Ok(()) };
        let client = self.open(context)?;
        let end = async || match client.node(&record.node).await? {
            Some(node) if node.drained_by(&record.run) => {
                client.end_drain(&node.id, record.was_eligible).await?;
                Ok(format!(
                    "{} is {}",
                    node.name,
                    if record.was_eligible { "eligible" } else { "ineligible, as before" }
                ))
            }
            _ => Ok("no drain of this run is left to end".to_owned()),
        };
        context.detail(context.retry(end).await?);
        Ok(())
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let client = self.open(context)?;
        let address = client.api.address();
        let Some(node) = self.find(&client, context).await? else {
            ensure!(self.missing_ok, self.missing(&client));
            return Ok(Some(format!("{address} has no such node")));
        };
        client.require_every_namespace().await?;
        let remaining = self.remaining(&client, &node.id, context).await?;
        disks::require_none(&remaining.stranded)?;
        let allocations = text::count(remaining.awaited.len(), "allocation");
        Ok(Some(format!("{} at {address}: {allocations} to drain", node.name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_leaves_tasks_time_to_stop_and_is_never_none() {
        let drain =
            |left, wanted: Option<u64>| nanoseconds_to_drain(Duration::from_secs(left), wanted.map(Period::seconds));
        let seconds = [drain(900, None), drain(60, None), drain(900, Some(300)), drain(60, Some(300))];
        assert_eq!(seconds.map(|nanoseconds| nanoseconds / 1_000_000_000), [855, 45, 300, 45]);
        assert_eq!([drain(0, None), drain(60, Some(0))], [1, 1]);
    }
}
