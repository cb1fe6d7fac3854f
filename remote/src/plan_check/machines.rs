//! A plan's changes, sorted by the gated machine that they belong to.

use std::collections::{BTreeSet, HashMap};

use super::Options;
use super::availability::{is_stopped_in_place, restarted};
use super::document::{Plan, ResourceChange};
use super::gates;
use super::objects::{self, Action, Object, split_keys};
use super::ownership::Sorter;

/// What a plan does to a machine. A roll takes them in this order, so that the cluster is whole before it loses one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    /// Create the machine, or only its gate, and wait until it is ready.
    Add,
    /// Drain and delete a machine whose replacement exists, after a roll that stopped.
    Finish,
    Replace,
    Remove,
}

/// One resource that a plan changes.
#[derive(Debug, Clone, PartialEq)]
pub struct Resource {
    pub address: String,
    /// The address without its instance keys.
    pub block: String,
    /// Whether an object of this address is destroyed.
    pub is_destroyed: bool,
    /// Whether that object is an old one, whose replacement exists already.
    pub is_deposed: bool,
    /// Whether it changes in place, in a way that would stop a server.
    pub is_restarted: bool,
    pub is_created: bool,
    /// Whether it goes because its instance of a module does.
    pub goes_with_module: bool,
    /// For a replacement: whether the new object comes first.
    pub creates_first: Option<bool>,
    /// The id of the old object, if only `-replace` or `replace_triggered_by` has it replaced. A later plan would not.
    pub forced: Option<String>,
}

impl Resource {
    pub(super) fn is_gone_for_good(&self) -> bool {
        self.is_destroyed && !self.is_created && !self.is_deposed
    }
}

#[derive(Debug, Clone)]
pub struct Machine {
    /// The address of its server, or of its gate if the server is not known.
    pub address: String,
    /// What its server is called, and what its gate calls it.
    pub name: Option<String>,
    pub gate_name: Option<String>,
    pub work: Work,
    pub has_module_gate: bool,
    /// The plan shows it to be out of service already: its server is lost, or an apply has begun its drain.
    pub is_out: bool,
    /// The addresses of its server and its gate, whether they change or not.
    pub anchors: BTreeSet<String>,
    /// Those, and the resources with the same key that are tied to them, as far as they change.
    pub own: Vec<Resource>,
    /// What depends on the servers of its block, changes, and is no machine's own, such as a DNS record.
    pub shared: Vec<String>,
    /// The same, if it is created under a key that is no machine's. Nothing shows which wave it belongs to.
    pub stranded: Vec<String>,
    /// The blocks that its gate names in `depends_on`, or depends on though its server does not, or that may hold its
    /// disk. They have to outlive its drain.
    pub needed_to_drain: BTreeSet<String>,
    /// The blocks that its gate depends on, and of which no instance is its own: other servers, or a router with `count = 1`.
    pub in_common: BTreeSet<String>,
    /// For a new gate whose server is not known: the blocks that its `server_id` refers to, if it names any itself.
    pub server_blocks: BTreeSet<String>,
}

impl Machine {
    /// Whether `resource` is its server, or could be since that is not known.
    pub fn may_have_server(&self, resource: &Resource) -> bool {
        if self.anchors.len() > 1 {
            resource.address == self.address
        } else if self.server_blocks.is_empty() {
            !self.own.contains(resource)
        } else {
            self.server_blocks.contains(&resource.block)
        }
    }
}

#[derive(Debug)]
pub struct Changes {
    pub machines: Vec<Machine>,
    /// Every resource that changes.
    pub resources: Vec<Resource>,
    /// Addresses at which two machines drain: a half-replaced one, and its replacement.
    pub doubled: Vec<String>,
    /// Gated servers that the plan stops or rebuilds in place, for which no gate runs.
    pub restarted: Vec<String>,
    /// What is destroyed or stopped and could be the server of a gate that names none, each with such a gate.
    pub suspects: Vec<(String, String)>,
    /// Resources that a `moved` block renames.
    pub moved: Vec<String>,
    /// Old servers that have no gate, since that has passed.
    pub past_their_gate: Vec<String>,
    /// Machines that an apply has begun to drain, and that this plan leaves as they are.
    pub left_draining: Vec<String>,
}

impl Changes {
    /// Whether `resource` is left over from an old machine that has drained, and so has lost its gate.
    pub fn is_leftover(&self, resource: &Resource) -> bool {
        let keys = split_keys(&resource.address).1;
        let is_server = |it: &Resource| self.machines.iter().any(|machine| split_keys(&machine.address).0 == it.block);
        let mut old_servers = self.resources.iter().filter(|it| it.is_deposed && is_server(it));
        let is_per_machine =
            !keys.is_empty() && self.machines.iter().all(|machine| !machine.in_common.contains(&resource.block));
        resource.is_deposed && is_per_machine && old_servers.any(|server| split_keys(&server.address).1 == keys)
    }

    pub fn of(plan: &Plan) -> Self {
        let objects = objects::from_plan(plan);
        let gates = gates::find(plan, &objects, &Options::default());
        let resources = changed_resources(plan, &objects);
        let sorter = Sorter::new(plan, &objects, &gates, &resources);

        let mut machines: Vec<Machine> = Vec::new();
        let drained = gates.iter().filter(|gate| gate.skip.is_none()).map(|gate| sorter.drained(gate));
        let added = plan.resource_changes.iter().filter(|it| it.is_gate()).filter_map(|gate| sorter.added(gate));
        // An address can have a deposed gate beside the current one. One apply of that address serves both.
        let mut seen = BTreeSet::new();
        machines.extend(drained.chain(added).filter(|machine| seen.insert(machine.address.clone())));
        let mut claims = HashMap::<String, usize>::new();
        for address in machines.iter().flat_map(|it| BTreeSet::from_iter(it.own.iter().map(|own| &own.address))) {
            *claims.entry(address.clone()).or_default() += 1;
        }
        // What machines of two blocks have under one key belongs to neither.
        for Machine { own, anchors, shared, stranded, .. } in &mut machines {
            for addresses in [shared, stranded] {
                addresses.retain(|address| claims.get(address) != Some(&1));
            }
            own.retain(|it| anchors.contains(&it.address) || claims.get(&it.address).is_none_or(|count| *count == 1));
        }
        let runs = |is_deposed: bool| -> BTreeSet<&String> {
            let running =
                gates.iter().filter(|it| it.skip.is_none() && it.object.state.deposed_key.is_some() == is_deposed);
            running.map(|gate| &gate.server.unwrap_or(gate.object).state.address).collect()
        };
        let doubled = runs(true).intersection(&runs(false)).map(|address| address.to_string()).collect();
        let position: HashMap<_, _> = plan.resource_changes.iter().map(|it| &it.address).zip(0..).collect();
        machines.sort_by_key(|machine| (machine.work, position.get(&machine.address).copied()));

        let servers = gates.iter().filter_map(|gate| gate.server);
        let gated: BTreeSet<_> = servers.clone().map(Object::key).collect();
        let is_past_its_gate = |it: &&Object| {
            let is_server = servers.clone().any(|server| server.block == it.block);
            it.state.deposed_key.is_some() && is_server && !gated.contains(&it.key())
        };
        let past_their_gate = objects.iter().filter(is_past_its_gate).map(Object::label).collect();
        let is_moved = |it: &&ResourceChange| it.previous_address.as_ref().is_some_and(|old| *old != it.address);
        let left_draining = gates.iter().filter(|gate| gate.skip.is_some() && gate.has_begun_drain());
        Self {
            left_draining: left_draining.map(|gate| gate.server.unwrap_or(gate.object).label()).collect(),
            machines,
            doubled,
            past_their_gate,
            suspects: sorter.suspects(),
            restarted: restarted(&objects, &gates).into_iter().map(Object::label).collect(),
            moved: plan.resource_changes.iter().filter(is_moved).map(|it| it.address.clone()).collect(),
            resources,
        }
    }
}

impl Plan {
    /// What tells each object in the state from its replacement, by its address.
    pub fn current_ids(&self) -> HashMap<String, String> {
        current_ids(&objects::from_plan(self))
    }
}

fn current_ids(objects: &[Object]) -> HashMap<String, String> {
    let id = |it: &Object| {
        let id = ["virtual_machine_id", "instance_id", "id", "server_id"].map(|name| it.text(name).unwrap_or_default());
        (it.state.address.clone(), id.join(" ").trim().to_owned())
    };
    objects.iter().filter(|it| it.state.deposed_key.is_none()).map(id).collect()
}

fn changed_resources(plan: &Plan, objects: &[Object]) -> Vec<Resource> {
    let restarted: BTreeSet<_> =
        objects.iter().filter(|it| is_stopped_in_place(it)).map(|it| &it.state.address).collect();
    let ids = current_ids(objects);
    let changes =
        plan.resource_changes.iter().filter(|it| it.change.actions != ["no-op"] && it.change.actions != ["read"]);
    let resource = |entry: &ResourceChange| {
        let action = Action::of(&entry.change);
        let is_forced = ["replace_by_request", "replace_by_triggers"].contains(&entry.action_reason.as_str());
        Resource {
            address: entry.address.clone(),
            block: split_keys(&entry.address).0,
            is_destroyed: action.destroys(),
            is_deposed: entry.deposed.is_some(),
            is_created: entry.change.actions.iter().any(|action| action == "create"),
            goes_with_module: entry.action_reason == "delete_because_no_module",
            is_restarted: restarted.contains(&entry.address),
            creates_first: (action.destroys() && action != Action::Deleted)
                .then_some(action == Action::ReplacedCreateFirst),
            forced: ids.get(&entry.address).filter(|_| is_forced).cloned(),
        }
    };
    changes.map(resource).collect()
}
