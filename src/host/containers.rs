//! Docker's and Podman's containers, as their `inspect` commands describe them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use lameduck_core::text;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Engine {
    Docker,
    Podman,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Engine {
    /// The engine that a process belongs to, if it is one that holds a container's published ports.
    pub fn of_process(name: &str) -> Option<Self> {
        match name {
            "docker-proxy" | "dockerd" => Some(Self::Docker),
            "conmon" => Some(Self::Podman),
            _ => None,
        }
    }

    /// Lists the containers that are running, the newest first. This blocks.
    pub fn running(self) -> Result<Vec<Inspected>> {
        let ids = String::from_utf8(self.output(&["ps", "--quiet"])?)?;
        // One at a time, since a container may end in between.
        let inspect = |id| self.output(&["container", "inspect", id]).ok().map(|output| Inspected::parse(&output));
        let mut containers: Vec<Inspected> = ids.split_whitespace().filter_map(inspect).collect::<Result<_>>()?;
        containers.sort_by_key(|container| Reverse(container.created));
        Ok(containers)
    }

    fn output(self, arguments: &[&str]) -> Result<Vec<u8>> {
        let output = Command::new(self.to_string()).args(arguments).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {self}"))?;
        ensure!(output.status.success(), "{self}: {}", text::one_line(&String::from_utf8_lossy(&output.stderr), 200));
        Ok(output.stdout)
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Inspected {
    name: String,
    created: Option<Timestamp>,
    pub state: State,
    config: Settings,
    host_config: HostSettings,
    network_settings: Network,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct State {
    status: String,
    pub pid: u32,
    pub exit_code: i32,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    #[serde(default)]
    image: String,
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HostSettings {
    #[serde(default)]
    auto_remove: bool,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Network {
    /// The host's ports for each of the container's, such as `80/tcp`.
    ports: Option<BTreeMap<String, Option<Vec<Binding>>>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Binding {
    host_ip: String,
    host_port: String,
}

/// A TCP port of the host that leads into a container.
#[derive(Debug, Clone, Copy)]
pub struct Published {
    pub outer: u16,
    pub inner: u16,
    /// The host's address. `None` stands for all of them.
    address: Option<IpAddr>,
}

impl Published {
    pub fn is_loopback(&self) -> bool {
        self.address.is_some_and(|address| address.is_loopback())
    }

    /// Whether what comes to `local` on the host goes into the container.
    pub fn takes(&self, local: SocketAddr) -> bool {
        let has_address = |own: IpAddr| own == local.ip() || (own.is_unspecified() && own.is_ipv4() == local.is_ipv4());
        self.outer == local.port() && self.address.is_none_or(has_address)
    }
}

impl Inspected {
    /// Reads what `container inspect` prints for one container.
    pub fn parse(output: &[u8]) -> Result<Self> {
        // The parser's message could quote the container's variables.
        let [container]: [Self; 1] =
            serde_json::from_slice(output).ok().context("cannot read what `inspect` printed")?;
        Ok(container)
    }

    pub fn name(&self) -> &str {
        self.name.trim_start_matches('/')
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state.status.as_str(), "running" | "paused" | "restarting" | "stopping")
    }

    /// Whether Podman has sent it its stop signal. Docker does not show that.
    pub fn is_stopping(&self) -> bool {
        self.state.status == "stopping"
    }

    /// The image, as it was named when the container was made.
    pub fn image(&self) -> &str {
        &self.config.image
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.config.labels.as_ref()?.get(name).map(String::as_str)
    }

    /// Whether it was started with `--rm`.
    pub fn goes_when_stopped(&self) -> bool {
        self.host_config.auto_remove
    }

    /// The scheduler that runs it, and would replace it if it were stopped.
    pub fn scheduler(&self) -> Option<&'static str> {
        let labels = [
            ("io.kubernetes.pod.uid", "Kubernetes"),
            ("com.hashicorp.nomad.alloc_id", "Nomad"),
            ("com.docker.swarm.task.id", "Swarm"),
            ("com.amazonaws.ecs.task-arn", "ECS"),
            ("com.gitlab.gitlab-runner.managed", "GitLab Runner"),
        ];
        labels.into_iter().find(|(label, _)| self.label(label).is_some()).map(|(_, scheduler)| scheduler)
    }

    pub fn published(&self) -> Vec<Published> {
        let mut published = Vec::new();
        for (port, bindings) in self.network_settings.ports.iter().flatten() {
            let Some(Ok(inner)) = port.strip_suffix("/tcp").map(str::parse) else { continue };
            published.extend(bindings.iter().flatten().filter_map(|binding| {
                Some(Published { outer: binding.host_port.parse().ok()?, inner, address: binding.host_ip.parse().ok() })
            }));
        }
        published
    }
}
