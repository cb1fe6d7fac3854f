//! Looks at the machine: its programs, ports, containers and cloud. It contacts no server but systemd and a container engine.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use lameduck_remote::blocking;

use crate::cloud::Clouds;
use crate::host::containers::{Engine, Inspected};
use crate::host::programs::{self, Program};
use crate::host::sockets::{Descriptors, LISTEN, Socket};
use crate::systemd::Manager;

/// The label in which Podman names the unit that runs a container.
pub const UNIT_LABEL: &str = "PODMAN_SYSTEMD_UNIT";
const DMI_FILES: [&str; 3] = ["sys_vendor", "product_name", "chassis_asset_tag"];
/// Services whose main process starts unrelated programs.
const SHARED_UNITS: [&str; 15] = [
    "cron",
    "crond",
    "atd",
    "supervisor",
    "supervisord",
    "runit",
    "runsvdir",
    "daemontools",
    "monit",
    "pm2",
    "ssh",
    "sshd",
    "cloud-final",
    "rc-local",
    "google-startup-scripts",
];

pub struct Survey {
    /// The programs that run on the machine itself, and not in a container's network.
    pub programs: Vec<Program>,
    /// The main process of each of their services, or 0.
    main_pids: BTreeMap<String, u32>,
    pub listeners: Vec<Socket>,
    pub containers: Vec<(Engine, Inspected)>,
    /// The key of the cloud's table.
    pub cloud: Option<&'static str>,
    /// What could not be looked at.
    pub blind_spots: Vec<String>,
}

impl Survey {
    pub async fn take() -> Result<Self> {
        let (table, _) = Descriptors::open()?.register()?;
        let listeners = table.list(&[LISTEN], |_| true).await?;
        let mut programs = blocking::run("the list of processes", programs::all).await?;
        let (mut containers, mut blind_spots) = (Vec::new(), Vec::new());
        let engines: BTreeSet<Engine> = programs.iter().filter_map(|it| Engine::of_process(&it.name)).collect();
        for engine in engines {
            match blocking::run(engine, move || engine.running()).await.flatten() {
                Ok(running) => containers.extend(running.into_iter().map(|container| (engine, container))),
                Err(error) => blind_spots.push(format!("the containers of {engine} cannot be listed ({error:#})")),
            }
        }
        if !nix::unistd::geteuid().is_root() {
            blind_spots.push("only root can see which program has a port".to_owned());
        }
        programs.retain(|program| program.is_in_our_network);
        let main_pids = main_pids_of(&programs).await.unwrap_or_else(|error| {
            blind_spots.push(format!("which service runs a program ({error:#})"));
            BTreeMap::new()
        });
        for vault in programs.iter_mut().filter(|program| program.name == "vault") {
            // The same binary serves as a client, which has no part in the cluster.
            if let Some(role) = vault.arguments().get(1).filter(|verb| ["agent", "proxy"].contains(&verb.as_str())) {
                vault.name = format!("vault {role}");
            }
        }
        let dmi =
            DMI_FILES.map(|name| std::fs::read_to_string(format!("/sys/class/dmi/id/{name}")).unwrap_or_default());
        Ok(Self { programs, main_pids, listeners, containers, cloud: Clouds::recognise(&dmi), blind_spots })
    }

    pub fn program(&self, name: &str) -> Option<&Program> {
        self.programs.iter().find(|program| program.name == name)
    }

    /// The service that ends `program` when it stops. One that has only left it behind, as a script does, may not.
    pub fn own_unit<'a>(&self, program: &'a Program) -> Option<&'a str> {
        let unit = program.unit.as_deref().filter(|unit| !is_shared(unit))?;
        program.is_under(*self.main_pids.get(unit)?).then_some(unit)
    }

    fn is_main_process(&self, program: &Program) -> bool {
        self.own_unit(program).is_some_and(|unit| self.main_pids[unit] == program.pid)
    }

    /// The service that runs `container`: the one in Podman's label, or the one that has started the engine's client for it.
    pub fn unit_of(&self, container: &Inspected) -> Option<&str> {
        let runs_it = |program: &&Program| match container.label(UNIT_LABEL) {
            // podman-compose sets the label whether there is such a unit or not.
            Some(unit) => program.unit.as_deref() == Some(unit),
            None if is_attached_client(program) && self.is_main_process(program) => {
                let arguments = program.arguments();
                // A client with no name for its container is known by its image, if no other container could be meant.
                let is_only_match = || {
                    let mut matches =
                        self.containers.iter().filter(|(_, it)| arguments.iter().any(|word| word == it.image()));
                    matches.next().is_some_and(|(_, only)| only.name() == container.name()) && matches.next().is_none()
                };
                container_run_by(&arguments).map_or_else(is_only_match, |name| name == container.name())
            }
            None => false,
        };
        self.programs.iter().filter(runs_it).find_map(|program| program.unit.as_deref())
    }

    /// Whether the unit of `container` names it. Otherwise its next start has another name.
    pub fn has_fixed_name(&self, container: &Inspected) -> bool {
        let mut clients = self.programs.iter().filter(|it| is_attached_client(it));
        clients.any(|it| container_run_by(&it.arguments()) == Some(container.name()))
    }

    /// The services that run containers, though it is not known which. They may start one again that is stopped.
    pub fn units_of_unknown_containers(&self) -> BTreeSet<&str> {
        let known: BTreeSet<_> = self.containers.iter().filter_map(|(_, container)| self.unit_of(container)).collect();
        let runners = self.programs.iter().filter(|it| is_attached_client(it) || it.name == "conmon");
        let units = runners.filter_map(|it| it.unit.as_deref());
        units.filter(|unit| !known.contains(unit)).collect()
    }

    /// The sockets on which programs of that name listen.
    pub fn listeners_of(&self, name: &str) -> Vec<&Socket> {
        let is_held = |socket: &&Socket| self.holders(socket).any(|program| program.name == name);
        self.listeners.iter().filter(is_held).collect()
    }

    pub fn holders<'a>(&'a self, socket: &'a Socket) -> impl Iterator<Item = &'a Program> {
        self.programs.iter().filter(|program| program.sockets.contains(&socket.inode))
    }
}

/// pm2 names its unit after a user.
fn is_shared(unit: &str) -> bool {
    SHARED_UNITS.contains(&unit.trim_end_matches(".service")) || unit.starts_with("pm2-")
}

async fn main_pids_of(programs: &[Program]) -> Result<BTreeMap<String, u32>> {
    let units: BTreeSet<&String> = programs.iter().flat_map(|program| &program.unit).collect();
    let mut pids = BTreeMap::new();
    if !units.is_empty() {
        let manager = Manager::connect().await?;
        for unit in units {
            pids.insert(unit.clone(), manager.unit(unit).await?.main_pid().await?);
        }
    }
    Ok(pids)
}

/// Whether it is a client of an engine that lasts as long as the containers that it has started.
fn is_attached_client(program: &Program) -> bool {
    ["docker", "docker-compose", "podman", "podman-compose"].contains(&program.name.as_str())
        && program.arguments().iter().any(|it| ["run", "start", "up"].contains(&it.as_str()))
}

/// The container that a command line of `docker run` or `docker start` is about.
fn container_run_by(arguments: &[String]) -> Option<&str> {
    let verb = arguments.iter().position(|it| it == "run" || it == "start")?;
    let mut rest = arguments[verb + 1..].iter().map(String::as_str);
    if arguments[verb] == "start" {
        return rest.find(|it| !it.starts_with('-'));
    }
    let flag = rest.find(|it| *it == "--name" || it.starts_with("--name="))?;
    flag.strip_prefix("--name=").or_else(|| rest.next())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_containers_own_name_counts() {
        for (line, expected) in [
            ("docker run --volumes-from db --name backup image", Some("backup")),
            ("docker run --name=web db", Some("web")),
            ("docker container start --attach web", Some("web")),
            ("docker run --link db image", None),
            ("docker logs --follow db", None),
        ] {
            assert_eq!(super::container_run_by(&Vec::from_iter(line.split(' ').map(str::to_owned))), expected);
        }
    }
}
