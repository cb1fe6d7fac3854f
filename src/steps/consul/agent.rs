//! The calls that the step makes to one Consul agent, about its own node and about the catalog.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use lameduck_remote::net::api::Api;
use lameduck_remote::net::http::Reply;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::services::{Services, matching, unclear_proxy, without_proxy};
use crate::steps::service::require_own_node;

/// How the ID of a sidecar ends, unless its registration gives another.
const SIDECAR: &str = "-sidecar-proxy";

/// A Consul agent whose node is known to be the right one.
pub struct Agent<'a> {
    api: &'a Api,
    pub node: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Check {
    #[serde(rename = "CheckID")]
    id: String,
    pub notes: String,
    #[serde(default, rename = "ServiceID")]
    service_id: String,
    #[serde(default)]
    name: String,
}

#[derive(Deserialize)]
struct CatalogNode {
    #[serde(rename = "Services")]
    services: Option<Services>,
}

/// What an agent has of one service.
#[derive(Default)]
pub struct Found {
    /// The IDs of the service and its proxies. A sidecar with Consul's default checks is left out: it follows its
    /// service by itself, so the token need not cover it.
    pub ids: Vec<String>,
    /// Why the service may stay in the mesh without `ids`.
    pub doubt: Option<String>,
}

/// Whether the token's rights have shortened a list.
fn is_filtered(reply: &Reply) -> bool {
    reply.header("X-Consul-Results-Filtered-By-ACLs") == Some("true")
}

impl<'a> Agent<'a> {
    /// Asks the agent for its node, and refuses one that is not `expected` or, by default, not this machine.
    pub async fn identify(api: &'a Api, expected: Option<&str>, is_irreversible: bool) -> Result<Self> {
        let (address, itself) = (api.address(), api.get::<Value>(&["v1", "agent", "self"]).await?);
        let node = itself["Config"]["NodeName"].as_str();
        let node = node.with_context(|| format!("{address} is not a Consul agent; set `address`"))?.to_owned();
        match expected {
            None => require_own_node(address, &node, itself["Member"]["Addr"].as_str().as_slice(), is_irreversible)?,
            Some(expected) => ensure!(
                node.eq_ignore_ascii_case(expected),
                "the agent at {address} is on `{node}`, not `{expected}`; set `address` to that node's own agent"
            ),
        }
        Ok(Self { api, node })
    }

    pub async fn find(&self, service: &str) -> Result<Found> {
        let reply = self.api.send(self.api.request(Method::GET, &["v1", "agent", "services"])?).await?.success()?;
        let (services, checks) = (reply.json::<Services>()?, self.checks().await?);
        let all = matching(&services, service);
        let is_alias = |check: &Check| {
            check.name.strip_prefix("Connect Sidecar Aliasing ").is_some_and(|to| all.iter().any(|id| id == to))
        };
        let follows = |id: &&String| {
            id.ends_with(SIDECAR) && checks.values().any(|check| check.service_id == **id && is_alias(check))
        };
        let doubt = match unclear_proxy(&services, service) {
            Some(id) => Some(format!(
                "the proxy {id} may belong to `{service}` or to another instance; give it a `destination_service_id`"
            )),
            None if is_filtered(&reply) => self.hidden_proxy(&services, service).await?,
            None => None,
        };
        Ok(Found { ids: all.iter().filter(|id| !follows(id)).cloned().collect(), doubt })
    }

    /// Describes the problem if `service` is in the mesh, and the token sees no proxy for it on this node.
    async fn hidden_proxy(&self, services: &Services, service: &str) -> Result<Option<String>> {
        for (id, name) in without_proxy(services, service) {
            let sidecar = self.api.request(Method::GET, &["v1", "agent", "service", &format!("{id}{SIDECAR}")])?;
            if self.api.send_unchecked(sidecar).await?.status == StatusCode::FORBIDDEN {
                continue;
            }
            let here = format!("Node.Node == {}", Value::from(self.node.as_str()));
            let mesh = self.api.request(Method::GET, &["v1", "health", "connect", name])?;
            if is_filtered(&self.api.send(mesh.query(&[("filter", &*here), ("stale", "")])).await?.success()?) {
                return Ok(Some(format!("{id} may have a proxy that the token cannot see; let it read every service")));
            }
        }
        Ok(None)
    }

    /// Fails if the token may not read `service`. The list of services would silently leave it out.
    pub async fn require_visible(&self, service: &str) -> Result<()> {
        for path in [&["v1", "agent", "service", service][..], &["v1", "agent", "health", "service", "name", service]] {
            let reply = self.api.send(self.api.request(Method::GET, path)?).await;
            let reply = reply.with_context(|| format!("cannot look for service `{service}`"))?;
            if reply.status != StatusCode::NOT_FOUND {
                reply.success()?;
            }
        }
        Ok(())
    }

    pub async fn in_catalog(&self, service: &str) -> Result<bool> {
        let node: Option<CatalogNode> = self.api.get(&["v1", "catalog", "node", &self.node]).await?;
        let node = node.with_context(|| {
            format!("the catalog does not show {self}; let the token read the node, and check that it has joined")
        })?;
        Ok(!matching(&node.services.unwrap_or_default(), service).is_empty())
    }

    /// The agent's health checks, by their ID.
    pub async fn checks(&self) -> Result<BTreeMap<String, Check>> {
        self.api.get(&["v1", "agent", "checks"]).await
    }

    pub async fn catalog_checks(&self) -> Result<Vec<String>> {
        let checks: Vec<Check> = self.api.get(&["v1", "health", "node", &self.node]).await?;
        Ok(checks.into_iter().map(|check| check.id).collect())
    }

    /// Sends a change to a path below `/v1/agent`. Returns whether its subject exists.
    pub async fn put(&self, path: &[&str], query: &[(&str, &str)]) -> Result<bool> {
        let request = self.api.request(Method::PUT, &[&["v1", "agent"], path].concat())?;
        let reply = self.api.send(request.query(query)).await?;
        if reply.status == StatusCode::NOT_FOUND { Ok(false) } else { reply.success().map(|_| true) }
    }
}

impl std::fmt::Display for Agent<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} at {}", self.node, self.api.address())
    }
}
