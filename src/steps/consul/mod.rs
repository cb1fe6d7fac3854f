//! `consul`: takes a node or a service out of Consul's answers.

mod connection;

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use connection::Connection;

use super::{Context, StepKind};
use crate::config::ConfigPath;
use crate::http::Tls;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Consul {
    /// Default: `maintenance`.
    #[serde(default)]
    action: ConsulAction,
    /// The ID or name of a service on this agent. Without it, `maintenance` covers the whole node.
    service: Option<String>,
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

impl Consul {
    /// Whether the agent is gone after this step, and its sessions with it.
    pub fn leaves(&self) -> bool {
        self.action == ConsulAction::Leave
    }
}

impl StepKind for Consul {
    fn describe(&self) -> String {
        String::new()
    }

    async fn run(&self, _context: &Context) -> Result<()> {
        bail!("not built yet")
    }
}
