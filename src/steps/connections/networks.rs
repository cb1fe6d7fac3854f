//! Finds the network namespace of each port. The kernel forwards a container's published port past the host's sockets,
//! so its connections can be seen only inside the container.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow};
use lameduck_remote::{blocking, retry};
use nix::sched::{CloneFlags, setns};

use crate::host::containers::{Engine, Published};
use crate::host::programs;
use crate::host::sockets::{Closings, Descriptors, LISTEN, Socket, Table};

/// One network namespace, with the step's ports that lead into it.
pub struct Network {
    pub table: Table,
    pub closings: Closings,
    /// The step's port for each port in this namespace.
    pub ports: BTreeMap<u16, u16>,
    /// What leads on into a container. An engine's proxy there may still be sending a reply that the container has ended.
    passed_on: Vec<Published>,
}

impl Network {
    /// The step's port that a listener at `local` serves. An engine's serves none.
    pub fn port_served_at(&self, local: SocketAddr) -> Option<u16> {
        self.ports.get(&local.port()).copied().filter(|_| !self.passed_on.iter().any(|port| port.takes(local)))
    }
}

/// The machine's own network first, and then those of containers.
pub async fn of(ports: &[u16]) -> Result<Vec<Network>> {
    let (table, closings) = Descriptors::open()?.register()?;
    let listeners = table.list(&[LISTEN], |socket| ports.contains(&socket.local.port())).await?;
    let wanted = ports.to_vec();
    let inside = blocking::run("the container engine", move || open_containers(&listeners, &wanted)).await??;

    let passed_on = inside.iter().flat_map(|(_, published)| published).copied().collect();
    let mut networks = vec![Network { table, closings, ports: ports.iter().map(|it| (*it, *it)).collect(), passed_on }];
    for (descriptors, published) in inside {
        let (table, closings) = descriptors.register()?;
        let ports = published.iter().map(|port| (port.inner, port.outer)).collect();
        networks.push(Network { table, closings, ports, passed_on: Vec::new() });
    }
    Ok(networks)
}

/// Opens the network of each container that publishes one of `ports`. An engine is asked only if it holds one of the
/// `listeners`. This blocks.
fn open_containers(listeners: &[Socket], ports: &[u16]) -> Result<Vec<(Descriptors, Vec<Published>)>> {
    let mut held = BTreeMap::<Engine, BTreeSet<u16>>::new();
    for program in programs::all() {
        let Some(engine) = Engine::of_process(&program.name) else { continue };
        for listener in listeners.iter().filter(|socket| program.sockets.contains(&socket.inode)) {
            held.entry(engine).or_default().insert(listener.local.port());
        }
    }
    let mut opened = Vec::new();
    for (engine, mut unexplained) in held {
        for container in engine.running().context("cannot tell which container has the port")? {
            let mut published = container.published();
            published.retain(|port| ports.contains(&port.outer));
            unexplained.retain(|held| published.iter().all(|port| port.outer != *held));
            if !published.is_empty() {
                let inside = open_inside(container.state.pid);
                opened.push((inside.with_context(|| format!("cannot look into {}", container.name()))?, published));
            }
        }
        // Transient, since a container may be just starting or ending.
        if let Some(port) = unexplained.first() {
            let error =
                anyhow!("{engine} holds port {port} for no one container, as for Swarm, so its clients cannot be seen");
            return Err(retry::transient(error));
        }
    }
    Ok(opened)
}

fn open_inside(pid: u32) -> Result<Descriptors> {
    let network = File::open(format!("/proc/{pid}/ns/net"))?;
    // A thread of its own, which ends in that namespace.
    let enter = move || setns(network, CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| Descriptors::open());
    std::thread::Builder::new().spawn(enter)?.join().map_err(|_| anyhow!("lameduck met a bug"))?
}
