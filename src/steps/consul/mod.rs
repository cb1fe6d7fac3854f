//! `consul`: takes a node or a service out of Consul's answers.

mod agent;
mod connection;
mod maintenance;

use anyhow::{Result, bail, ensure};
use reqwest::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::connection::Connection;

use self::agent::Agent;
use super::api::{Address, Api, Variables};
use super::{Context, Environment, StepKind};
use crate::config::{ConfigPath, Trust};
use crate::http::Tls;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Consul {
    /// Default: `maintenance`.
    #[serde(default)]
    action: ConsulAction,
    /// The ID or name of a service on this agent. Without it, `maintenance` covers the whole node.
    service: Option<String>,
    /// The node that the agent must be on: a guard against an address that leads to another.
    node: Option<String>,
    /// The node's own agent. Default: CONSUL_HTTP_ADDR, or http://127.0.0.1:8500.
    address: Option<String>,
    /// An ACL token. Default: CONSUL_HTTP_TOKEN_FILE or CONSUL_HTTP_TOKEN.
    token_file: Option<ConfigPath>,
    /// Default: CONSUL_CACERT, CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY.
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

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// The note on the maintenance flags that this step set.
    reason: String,
    /// The flags that it set: the IDs of services, or none for the node.
    flags: Vec<Option<String>>,
    /// The agent or service was there before the step removed it, so its absence is no mistake.
    seen: bool,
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
        let api = self.connection().open(Variables::Step(&context.step.environment))?;
        context.detail(format!("waiting for {} to answer", api.address()));
        Ok(api)
    }

    async fn agent<'a>(&self, api: &'a Api) -> Result<Agent<'a>> {
        Agent::identify(api, self.node.as_deref()).await
    }

    /// The maintenance flags that the step is about.
    async fn flags(&self, agent: &Agent<'_>) -> Result<Vec<Option<String>>> {
        let Some(service) = &self.service else { return Ok(vec![None]) };
        let ids = agent.service_ids(service).await?;
        if ids.is_empty() {
            agent.require_visible(service).await?;
            bail!("{agent} has no service `{service}`; set `service` to the name or ID of one that it has");
        }
        Ok(ids.into_iter().map(Some).collect())
    }

    async fn deregister(&self, api: &Api, context: &Context) -> Result<()> {
        let service = self.service.as_deref().unwrap_or_default();
        let agent = context.retry(async || self.agent(api).await).await?;
        let mut removed = Vec::new();
        let check = async || {
            let ids = agent.service_ids(service).await?;
            match (context.recall::<Record>()?.is_some_and(|record| record.seen), ids.is_empty()) {
                (false, true) => agent.require_visible(service).await?,
                (false, false) => context.remember(&Record { seen: true, ..Record::default() }).await?,
                (true, _) => {}
            }
            for id in ids {
                agent.put(&["service", "deregister", &id], &[]).await?;
                removed.push(id);
            }
            let listed = agent.in_catalog(service).await?;
            Ok(listed.then(|| format!("the catalog still has {service}; check the agent's own token and its servers")))
        };
        context.wait_while(check).await?;
        context.detail(match removed.is_empty() {
            true => format!("{agent} has no service `{service}`"),
            false => format!("deregistered {} from {}", removed.join(", "), agent.node),
        });
        Ok(())
    }

    async fn leave(&self, api: &Api, context: &Context) -> Result<()> {
        let leave = async || {
            let agent = self.agent(api).await?;
            context.remember(&Record { seen: true, ..Record::default() }).await?;
            context.detail(format!("waiting for {} to leave", agent.node));
            api.send(api.request(Method::PUT, &["v1", "agent", "leave"])?).await?.success().map(drop)
        };
        let attempt = async || match leave().await {
            Err(error) if nothing_listens(&error) && context.recall::<Record>()?.is_some_and(|r| r.seen) => Ok(()),
            result => result,
        };
        context.retry(attempt).await?;
        context.detail(format!("the agent at {} has left", api.address()));
        Ok(())
    }
}

/// Unlike silence, these show that the agent has exited.
fn nothing_listens(error: &anyhow::Error) -> bool {
    let said = format!("{error:#}");
    [nix::libc::ECONNREFUSED, nix::libc::ENOENT].iter().any(|code| said.contains(&format!("(os error {code})")))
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

    fn validate(&self) -> Result<()> {
        ensure!(self.service.as_ref().is_none_or(|name| !name.trim().is_empty()), "`service` is empty; fill it in");
        ensure!(
            self.action != ConsulAction::Deregister || self.service.is_some(),
            "`deregister` needs a `service`; to remove the whole node, use `leave`"
        );
        ensure!(!self.leaves() || self.service.is_none(), "`leave` is for the whole node; remove `service`");
        self.address.iter().try_for_each(|address| Address::parse(address, false).map(drop))
    }

    fn verify(&self, environment: &Environment, _: Trust) -> Result<()> {
        self.connection().endpoint(Variables::Step(environment))?.verify()
    }

    fn irreversible(&self) -> bool {
        !self.undoes()
    }

    fn undoes(&self) -> bool {
        self.action == ConsulAction::Maintenance
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let api = self.open(context)?;
        match self.action {
            ConsulAction::Deregister => self.deregister(&api, context).await,
            ConsulAction::Leave => self.leave(&api, context).await,
            ConsulAction::Maintenance => {
                let agent = context.retry(async || self.agent(&api).await).await?;
                let flags = context.retry(async || self.flags(&agent).await).await?;
                maintenance::enable(&agent, &flags, context).await
            }
        }
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let Some(record) = context.recall::<Record>()? else { return Ok(()) };
        let api = self.open(context)?;
        context.retry(async || maintenance::disable(&self.agent(&api).await?, &record, context).await).await
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let api = self.open(context)?;
        let agent = self.agent(&api).await?;
        let services: Vec<String> = self.flags(&agent).await?.into_iter().flatten().collect();
        let has = if services.is_empty() { "answers".to_owned() } else { format!("has {}", services.join(", ")) };
        Ok(Some(format!("{agent} {has}")))
    }
}
