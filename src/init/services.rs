//! The services that `init` knows, and the recipe for each, fitted to what the survey found.

use std::collections::{BTreeMap, BTreeSet};

use lameduck_core::text;
use serde_json::json;

use super::survey::{Survey, UNIT_LABEL};
use crate::host::containers::{Engine, Inspected};
use crate::host::programs::Program;
use crate::host::sockets::Socket;

/// The port that the nginx recipe gives the health check.
const HEALTH_PORT: u16 = 8099;
const KUBELET_STEP: &str = "\
# A Kubernetes node: evicts its pods within their budgets.
#
# To do: turn the kubelet's own graceful shutdown off if `lameduck doctor` finds it on.

[[step]]
name = \"drain-node\"
kubernetes = { force = true, delete_emptydir_data = true }
";
const NOMAD_STEP: &str =
    "# A Nomad client: migrates its allocations.\n\n[[step]]\nname = \"drain-nomad\"\nnomad = {}\n";
const CONSUL_STEP: &str =
    "# Takes the node's services out of Consul.\n\n[[step]]\nname = \"consul-maintenance\"\nconsul = {}\n";

/// One service's part of the config.
pub struct Section {
    pub service: String,
    pub text: String,
}

/// A service that is known by its program's name.
struct Known {
    programs: &'static [&'static str],
    recipe: &'static str,
    /// The unit and the port that the recipe names, if any. They are replaced by the ones that were found.
    unit: &'static str,
    port: Option<u16>,
}

const fn known(programs: &'static [&'static str], recipe: &'static str) -> Known {
    Known { programs, recipe, unit: "", port: None }
}

/// Those that bring work to the machine. They go first.
const FRONT: [Known; 7] = [
    known(&["consul"], CONSUL_STEP),
    Known {
        unit: "actions.runner.service",
        ..known(&["Runner.Listener"], include_str!("../../config/recipes/github-runner.toml"))
    },
    Known {
        unit: "gitlab-runner.service",
        ..known(&["gitlab-runner"], include_str!("../../config/recipes/gitlab-runner.toml"))
    },
    Known {
        unit: "buildkite-agent.service",
        ..known(&["buildkite-agent"], include_str!("../../config/recipes/buildkite.toml"))
    },
    known(&["slurmd"], include_str!("../../config/recipes/slurm.toml")),
    known(&["kubelet"], KUBELET_STEP),
    known(&["nomad"], NOMAD_STEP),
];
/// Those that hold data, which the others may need to the end. Patroni needs etcd.
const BACK: [Known; 5] = [
    known(&["rabbitmq-server"], include_str!("../../config/recipes/rabbitmq.toml")),
    Known {
        port: Some(6379),
        ..known(&["valkey-server", "redis-server"], include_str!("../../config/recipes/valkey.toml"))
    },
    Known { port: Some(8008), ..known(&["patroni"], include_str!("../../config/patroni.toml")) },
    known(&["vault"], include_str!("../../config/recipes/vault.toml")),
    Known { port: Some(2379), ..known(&["etcd"], include_str!("../../config/etcd.toml")) },
];
const NGINX: Known =
    Known { unit: "nginx.service", ..known(&["nginx"], include_str!("../../config/recipes/nginx.toml")) };
/// The ports of socket units that have nothing to drain.
const SSH_AND_RPCBIND: [u16; 2] = [22, 111];
/// Programs that listen on behalf of a service above, or that have nothing to drain.
const NEED_NO_STEP: [&str; 17] = [
    "nginx",
    "docker-proxy",
    "dockerd",
    "conmon",
    "sshd",
    "systemd",
    "systemd-resolve",
    "rpcbind",
    "kube-proxy",
    "epmd",
    "node_exporter",
    "prometheus-node",
    "containerd",
    "slurmstepd",
    "chronyd",
    "exim4",
    "master",
];

/// The sections for all that the survey found, in the order of a drain.
pub fn sections(survey: &Survey) -> Vec<Section> {
    let fit = |all: &'static [Known]| all.iter().filter_map(|known| known.fit(survey));
    fit(&FRONT).chain(web(survey)).chain(containers(survey)).chain(fit(&BACK)).collect()
}

/// Describes each program that other machines can reach or that takes jobs, and that no section drains.
pub fn undrained(survey: &Survey) -> Vec<String> {
    let is_covered = |program: &Program| {
        let name = program.name.as_str();
        let goes_with = |helper, main| {
            let shares_unit = |it: &Program| it.name == main && it.unit.is_some() && it.unit == program.unit;
            name == helper && survey.programs.iter().any(shares_unit)
        };
        NEED_NO_STEP.contains(&name)
            || FRONT.iter().chain(&BACK).any(|known| known.covers(program, survey))
            || goes_with("postgres", "patroni")
            || goes_with("beam.smp", "rabbitmq-server")
    };
    let mut found: BTreeMap<String, BTreeSet<u16>> = BTreeMap::new();
    for socket in survey.listeners.iter().filter(|socket| is_public(socket)) {
        // systemd holds a socket beside the service that it starts for it.
        let name = match survey.holders(socket).min_by_key(|program| program.name == "systemd") {
            Some(program) if program.name == "systemd" && !SSH_AND_RPCBIND.contains(&socket.local.port()) => {
                "a socket unit of systemd".to_owned()
            }
            Some(program) if is_covered(program) => continue,
            Some(program) => {
                format!("{}{}", program.name, program.unit.as_ref().map(|it| format!(" ({it})")).unwrap_or_default())
            }
            None => "an unknown program".to_owned(),
        };
        found.entry(name).or_default().insert(socket.local.port());
    }
    let listening = found.into_iter().map(|(name, ports)| format!("{name} on port {}", list(&ports)));
    let schedulers: BTreeSet<_> = survey.containers.iter().filter_map(|(_, container)| container.scheduler()).collect();
    let without_step =
        schedulers.into_iter().filter(|scheduler| !["Kubernetes", "Nomad", "GitLab Runner"].contains(scheduler));
    listening
        .chain(FRONT.iter().chain([&NGINX]).flat_map(|known| known.in_other_units(survey)))
        .chain(without_step.map(|scheduler| format!("the containers of {scheduler}")))
        .chain(survey.units_of_unknown_containers().into_iter().map(|unit| {
            format!("{unit}, which runs a container; if it starts that again, stop it with `stop_units` instead")
        }))
        .collect()
}

impl Known {
    /// The one listener that the recipe is fitted to, if it names a port.
    fn listener<'a>(&self, survey: &'a Survey) -> Option<&'a Socket> {
        let (usual, program) = (self.port?, self.programs.iter().find_map(|name| survey.program(name))?);
        let rank = |it: &&Socket| (it.local.port() != usual, !it.local.ip().is_loopback(), it.local.port());
        survey.listeners_of(&program.name).into_iter().min_by_key(rank)
    }

    /// Whether the recipe drains `program`, and not another instance of its service.
    fn covers(&self, program: &Program, survey: &Survey) -> bool {
        self.programs.contains(&program.name.as_str())
            && self.listener(survey).is_none_or(|socket| program.sockets.contains(&socket.inode))
    }

    /// Describes the instances that run outside the unit that the recipe is fitted to.
    fn in_other_units(&self, survey: &Survey) -> BTreeSet<String> {
        let instances = survey.programs.iter().filter(|it| !self.unit.is_empty() && self.programs.contains(&&*it.name));
        let fitted = instances.clone().next().and_then(|it| usable_unit(it, survey));
        let others = instances.filter(|it| fitted.is_none() || survey.own_unit(it) != fitted);
        others.map(|it| format!("{} ({})", it.name, it.unit.as_deref().unwrap_or("in no service"))).collect()
    }

    fn fit(&self, survey: &Survey) -> Option<Section> {
        let program = self.programs.iter().find_map(|name| survey.program(name))?;
        let mut text = self.recipe.to_owned();
        if !self.unit.is_empty() {
            text = text.replace(self.unit, usable_unit(program, survey)?);
        }
        if let Some((usual, found)) = self.port.zip(self.listener(survey).map(|socket| socket.local)) {
            let address =
                if found.ip().is_unspecified() { format!("127.0.0.1:{}", found.port()) } else { found.to_string() };
            let is_local = found.ip().is_unspecified() || found.ip() == std::net::Ipv4Addr::LOCALHOST;
            let host = if is_local { String::new() } else { format!("-h {} ", found.ip()) };
            text = text
                .replace(&format!("127.0.0.1:{usual}"), &address)
                .replace(&format!("-p {usual}"), &format!("{host}-p {}", found.port()));
        }
        if program.name == "redis-server" {
            text = text.replace("valkey-", "redis-");
        }
        Some(Section { service: program.name.clone(), text })
    }
}

fn usable_unit<'a>(program: &'a Program, survey: &Survey) -> Option<&'a str> {
    survey.own_unit(program).filter(|unit| is_plain(unit))
}

/// The steps that take nginx and the containers' published ports out of a balancer.
fn web(survey: &Survey) -> Option<Section> {
    let published = own_containers(survey).flat_map(|(_, container)| container.published());
    let mut ports: BTreeSet<u16> = published.filter(|port| !port.is_loopback()).map(|port| port.outer).collect();
    let of_nginx = survey.listeners_of("nginx");
    ports.extend(of_nginx.iter().filter(|socket| is_public(socket)).map(|socket| socket.local.port()));
    if ports.is_empty() {
        ports.extend(of_nginx.iter().map(|socket| socket.local.port()));
    }
    ports.remove(&HEALTH_PORT);
    if ports.is_empty() {
        return None;
    }
    let recipe = NGINX.recipe.replace("[80]", &format!("[{}]", list(&ports)));
    let (leaving, _) = recipe.split_once("\n[[step]]\nname = \"nginx-finishes\"")?;
    Some(match survey.program("nginx").map(|it| usable_unit(it, survey)) {
        Some(Some(unit)) => Section { service: "nginx".to_owned(), text: recipe.replace(NGINX.unit, unit) },
        Some(None) => Section { service: "nginx".to_owned(), text: leaving.replace(", and stops.", ".") },
        None => Section {
            service: "the containers' ports".to_owned(),
            text: format!(
                "# Containers behind a load balancer: fails its health check, and lets the requests end.\n#\n\
                 # To do: have the health check fail while /run/lameduck-draining exists, or replace the first two steps\n\
                 # with `haproxy`, `aws_target_group` or `openstack_pool`.\n\n{}",
                &leaving[leaving.find("[[step]]")?..]
            ),
        },
    })
}

/// The containers that no scheduler runs.
fn own_containers(survey: &Survey) -> impl Iterator<Item = &(Engine, Inspected)> {
    survey.containers.iter().filter(|(_, container)| container.scheduler().is_none())
}

/// A step for each engine, which stops the newest container first, and one for those that units run.
///
/// A container whose server has a recipe is left to the shutdown, as that server is on the host, since it must hand over.
fn containers(survey: &Survey) -> Vec<Section> {
    let servers = || survey.programs.iter().filter(|it| BACK.iter().any(|known| known.covers(it, survey)));
    let has_no_recipe = |(_, container): &&(Engine, Inspected)| !servers().any(|it| it.is_under(container.state.pid));
    let (mut names, mut units) = (BTreeMap::<_, Vec<&str>>::new(), BTreeSet::new());
    let mut has_ended = String::new();
    for (engine, container) in own_containers(survey).filter(has_no_recipe) {
        let name = container.name();
        if let Some(unit) = survey.unit_of(container) {
            units.insert(unit);
            let filter = if container.label(UNIT_LABEL).is_some() {
                format!("label={UNIT_LABEL}={unit}")
            } else if survey.has_fixed_name(container) {
                format!("name=^{name}$")
            } else {
                has_ended += &format!(
                    "# To do: give {unit} a --name to wait for. This misses an image that has lost its tag.\n"
                );
                format!("ancestor={}", container.image())
            };
            let list = format!("{engine} ps --quiet --filter {}", text::shell_word(&filter));
            has_ended += &format!("id=$({list}) || exit 69\ntest -z \"$id\" || exit 1\n");
        } else {
            names.entry(*engine).or_default().push(name);
        }
    }
    let section = |service: String, action: String| Section {
        text: format!("# Stops {service}, and fails if one has to be killed.\n\n[[step]]\n{action}\n"),
        service,
    };
    let mut sections: Vec<Section> = names
        .into_iter()
        .map(|(engine, names)| {
            let action = format!(
                "name = \"stop-{engine}-containers\"\ncontainer = {{ name = {}, engine = \"{engine}\" }}",
                json!(names)
            );
            section(format!("{engine}'s containers"), action)
        })
        .collect();
    if !units.is_empty() {
        sections.push(section(
            "the containers of units".to_owned(),
            format!(
                "name = \"stop-container-units\"\nstop_units = {}\n\n\
                 # A unit may end only the engine's client. If this times out, give that unit an ExecStop= for its container.\n\
                 [[step]]\nname = \"containers-have-ended\"\ntimeout = \"1m\"\n\
                 wait_for = '''\n{has_ended}'''\ncheck = '''\n{has_ended}'''",
                json!(units)
            ),
        ));
    }
    sections
}

fn is_public(socket: &Socket) -> bool {
    !socket.local.ip().is_loopback()
}

/// Whether a name can stand in a script or a string as it is.
fn is_plain(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c))
}

fn list(ports: &BTreeSet<u16>) -> String {
    ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ")
}
