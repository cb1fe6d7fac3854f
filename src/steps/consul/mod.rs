//! `consul`: takes a node or a service out of Consul's service discovery.

mod agent;
mod maintenance;
mod removal;
mod services;

use agent::{Agent, Found};
use anyhow::{Result, anyhow, bail, ensure};
use lameduck_remote::clients::consul::Connection;
use lameduck_remote::net::address::Address;
use lameduck_remote::net::api::Api;
use lameduck_remote::net::http::Tls;
use lameduck_remote::values::ConfigPath;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::service::require_filled;
use super::{Context, Environment, StepKind, service};
use crate::host::placeholders::Place;
use crate::host::trust::Trust;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Consul {
    /// `"maintenance"`, `"deregister"` or `"leave"`.
    #[serde(default)]
    action: ConsulAction,
    /// The ID or name of a service on this agent. Without it, `maintenance` covers the whole node.
    service: Option<String>,
    /// The node that the agent must be on: a guard against an address that leads to another.
    node: Option<String>,
    /// The node's own agent, as a URL, HOST:PORT or unix:///PATH. Default: CONSUL_HTTP_ADDR, or 127.0.0.1:8500.
    address: Option<String>,
    /// An ACL token. Default: CONSUL_HTTP_TOKEN_FILE or CONSUL_HTTP_TOKEN.
    token_file: Option<ConfigPath>,
    /// The files for TLS: `ca_file`, `cert_file` and `key_file`. Default: the variables that `consul` reads.
    #[serde(default)]
    tls: Tls,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ConsulAction {
    /// Marks the node or service as critical, until the step is undone.
    #[default]
    Maintenance,
    /// Removes the service from the agent and the catalog.
    Deregister,
    /// Makes the agent leave the cluster and exit.
    Leave,
}

impl Consul {
    /// Whether the agent is gone after this step, and its sessions with it.
    pub fn leaves(&self) -> bool {
        self.action == ConsulAction::Leave
    }

    /// The `address` key, as written.
    pub fn address(&self) -> Option<&str> {
        self.address.as_deref()
    }

    fn connection(&self) -> Connection<'_> {
        Connection { address: self.address.as_deref(), token_file: self.token_file.as_ref(), tls: &self.tls }
    }

    fn open(&self, context: &Context) -> Result<Api> {
        service::open(self.connection().endpoint(&context.step.environment.variables()?)?, context)
    }

    async fn agent<'a>(&self, api: &'a Api) -> Result<Agent<'a>> {
        Agent::identify(api, self.node.as_deref(), self.irreversible()).await
    }

    /// What the agent has of the step's service, if it has one.
    async fn find(&self, agent: &Agent<'_>) -> Result<Found> {
        let Some(service) = &self.service else { return Ok(Found::default()) };
        let found = agent.find(service).await?;
        if found.ids.is_empty() {
            agent.require_visible(service).await?;
        }
        Ok(found)
    }

    /// The maintenance flags that the step is about. The list is empty if the agent does not have the service.
    fn flags(&self, found: &Found) -> Vec<Option<String>> {
        if self.service.is_some() { found.ids.iter().cloned().map(Some).collect() } else { vec![None] }
    }

    fn missing(&self, agent: &Agent<'_>) -> anyhow::Error {
        let service = self.service.as_deref().unwrap_or_default();
        anyhow!("{agent} has no service `{service}`; set `service` to the name or ID of one that it has")
    }

    async fn enter_maintenance(&self, agent: &Agent<'_>, found: &Found, context: &Context) -> Result<()> {
        let flags = self.flags(found);
        let service = match &self.service {
            Some(service) if flags.is_empty() => service,
            _ => return maintenance::enable(agent, &flags, found.doubt.is_none(), context).await,
        };
        // A service often deregisters itself when a later step stops it.
        let record: maintenance::Record = context.recall()?.unwrap_or_default();
        ensure!(record.done_in == context.attempt.run, self.missing(agent));
        context.wait_while(async || removal::still_in_catalog(agent, service).await).await?;
        context.detail(format!("{agent} no longer has `{service}`"));
        Ok(())
    }
}

impl StepKind for Consul {
    fn describe(&self) -> String {
        let subject = self.service.as_ref().map_or("the node".to_owned(), |service| format!("service {service}"));
        match self.action {
            ConsulAction::Maintenance => format!("put {subject} in maintenance"),
            ConsulAction::Deregister => format!("deregister {subject}"),
            ConsulAction::Leave => "leave the cluster".to_owned(),
        }
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(self.node.iter_mut().chain(&mut self.service))
    }

    fn validate(&self) -> Result<()> {
        require_filled("service", self.service.as_deref())?;
        ensure!(
            self.action != ConsulAction::Deregister || self.service.is_some(),
            "`deregister` needs a `service`; to remove the whole node, use `leave`"
        );
        ensure!(!self.leaves() || self.service.is_none(), "`leave` is for the whole node; remove `service`");
        self.address.iter().try_for_each(|address| Address::parse(address, false).map(drop))
    }

    fn verify(&self, environment: &Environment, _: Trust) -> Result<()> {
        self.connection().endpoint(&environment.variables()?)?.verify()
    }

    fn irreversible(&self) -> bool {
        !self.undoes()
    }

    fn undoes(&self) -> bool {
        self.action == ConsulAction::Maintenance
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let api = self.open(context)?;
        if self.leaves() {
            return removal::leave(&api, self.node.as_deref(), context).await;
        }
        let agent = context.retry(async || self.agent(&api).await).await?;
        let found = context.retry(async || self.find(&agent).await).await?;
        match (self.action, &self.service) {
            (ConsulAction::Deregister, Some(service)) => removal::deregister(&agent, service, &found, context).await?,
            _ => self.enter_maintenance(&agent, &found, context).await?,
        }
        found.doubt.map_or(Ok(()), |doubt| Err(anyhow!(doubt)))
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let api = self.open(context)?;
        if self.leaves() {
            return removal::running_again(&api, self.node.as_deref()).await;
        }
        let agent = self.agent(&api).await?;
        let found = self.find(&agent).await?;
        let flags = self.flags(&found);
        match (self.action, &self.service) {
            _ if found.doubt.is_some() => Ok(found.doubt),
            (_, Some(service)) if flags.is_empty() => removal::still_in_catalog(&agent, service).await,
            (ConsulAction::Deregister, Some(service)) => Ok(Some(format!("{service} is registered again"))),
            _ => maintenance::find_lifted(&agent, &flags).await,
        }
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let record = context.recall::<maintenance::Record>()?;
        let Some(record) = record.filter(|record| !record.flags.is_empty()) else { return Ok(()) };
        let api = self.open(context)?;
        context.retry(async || maintenance::disable(&self.agent(&api).await?, &record, context).await).await
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let api = self.open(context)?;
        let agent = self.agent(&api).await?;
        let found = self.find(&agent).await?;
        ensure!(!self.flags(&found).is_empty(), self.missing(&agent));
        if let Some(doubt) = found.doubt {
            bail!(doubt);
        }
        let has = if found.ids.is_empty() { "answers".to_owned() } else { format!("has {}", found.ids.join(", ")) };
        Ok(Some(format!("{agent} {has}")))
    }
}
