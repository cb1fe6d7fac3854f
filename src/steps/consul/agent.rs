//! The calls that the step makes to one Consul agent, about its own node and about the catalog.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use lameduck_remote::net::api::Api;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use crate::steps::service::require_own_node;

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
#[serde(rename_all = "PascalCase")]
struct Service {
    #[serde(rename = "Service")]
    name: String,
    #[serde(default)]
    port: u16,
    #[serde(default)]
    address: String,
    proxy: Option<Proxy>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Proxy {
    #[serde(rename = "DestinationServiceID")]
    destination_id: String,
    #[serde(rename = "DestinationServiceName")]
    destination_name: String,
    #[serde(rename = "LocalServicePort")]
    destination_port: u16,
    #[serde(rename = "LocalServiceAddress")]
    destination_address: String,
}

impl Service {
    /// Consul's own lookup by name ignores case.
    fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

impl Proxy {
    /// Whether `service` has the name, port and address that the proxy forwards to.
    fn fits(&self, service: &Service) -> bool {
        let is_any_address =
            service.address.is_empty() || ["", "127.0.0.1", "localhost"].contains(&&*self.destination_address);
        service.is_named(&self.destination_name)
            && service.port == self.destination_port
            && (is_any_address || service.address == self.destination_address)
    }

    /// Whether it stands in front of the service with the ID or name `wanted`. Returns `None` if that is unclear, as it
    /// can be for a proxy that does not name its instance.
    fn serves(&self, wanted: &str, services: &Services) -> Option<bool> {
        if self.destination_id == wanted || self.destination_name.eq_ignore_ascii_case(wanted) {
            return Some(true);
        }
        let may_be_its = match services.get(wanted) {
            Some(service) => service.is_named(&self.destination_name),
            None if services.values().any(|service| service.is_named(wanted)) => false,
            // It may have deregistered itself. A gateway has no destination.
            None => !self.destination_name.is_empty() && wanted.contains(&self.destination_name),
        };
        if !may_be_its || !self.destination_id.is_empty() {
            return Some(false);
        }
        let fitting: Vec<bool> = services.iter().filter(|(_, it)| self.fits(it)).map(|(id, _)| id == wanted).collect();
        fitting.first().copied().filter(|first| fitting.iter().all(|it| it == first))
    }
}

/// Services, by their ID.
type Services = BTreeMap<String, Service>;

#[derive(Deserialize)]
struct CatalogNode {
    #[serde(rename = "Services")]
    services: Option<Services>,
}

/// The IDs of the services with that ID or name, after those of their proxies, which would keep them in the mesh.
fn matching(services: &Services, wanted: &str) -> Vec<String> {
    let (own, others): (Vec<_>, Vec<_>) =
        services.iter().partition(|(id, service)| *id == wanted || service.is_named(wanted));
    let serves_it = |proxy: &Proxy| proxy.serves(wanted, services) == Some(true);
    let proxies = others.iter().filter(|(_, other)| other.proxy.as_ref().is_some_and(serves_it));
    proxies.chain(&own).map(|(id, _)| (*id).clone()).collect()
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

    async fn services(&self) -> Result<Services> {
        self.api.get(&["v1", "agent", "services"]).await
    }

    /// The IDs of `service` and its proxies. A sidecar with Consul's default checks is left out: it follows its
    /// service by itself, so the token need not cover it.
    pub async fn service_ids(&self, service: &str) -> Result<Vec<String>> {
        let (all, checks) = (matching(&self.services().await?, service), self.checks().await?);
        let is_alias = |check: &Check| {
            check.name.strip_prefix("Connect Sidecar Aliasing ").is_some_and(|to| all.iter().any(|id| id == to))
        };
        let follows = |id: &&String| {
            id.ends_with("-sidecar-proxy") && checks.values().any(|check| check.service_id == **id && is_alias(check))
        };
        Ok(all.iter().filter(|id| !follows(id)).cloned().collect())
    }

    /// Describes a proxy that may or may not be that of `service`, if there is one.
    pub async fn unclear_proxy(&self, service: &str) -> Result<Option<String>> {
        let services = self.services().await?;
        let is_unclear = |proxy: &Proxy| proxy.serves(service, &services).is_none();
        let found = services.iter().find(|(_, other)| other.proxy.as_ref().is_some_and(is_unclear));
        Ok(found.map(|(id, _)| {
            format!(
                "the proxy {id} may belong to `{service}` or to another instance; give it a `destination_service_id`"
            )
        }))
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
