//! A plan's changes, sorted by the gated machine that they belong to.

use std::collections::{BTreeSet, HashMap};

use super::Options;
use super::availability::is_stopped_in_place;
use super::document::{Plan, ResourceChange};
use super::gates::{self, Form, Gate};
use super::objects::{self, Action, Object, split_keys};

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

#[derive(Debug, Clone)]
pub struct Machine {
    /// The address of its server, or of its gate if the server is not known.
    pub address: String,
    /// What its server is called, and what its gate calls it.
    pub name: Option<String>,
    pub gate_name: Option<String>,
    pub work: Work,
    pub has_module_gate: bool,
    /// The addresses of its server and its gate, whether they change or not.
    pub anchors: BTreeSet<String>,
    /// Those, and the resources with the same key that are tied to them, as far as they change.
    pub own: Vec<Resource>,
    /// What depends on every server of its block, such as a DNS record, and changes.
    pub shared: Vec<String>,
    /// The blocks that its gate names in `depends_on`, or depends on though its server does not. They have to outlive its drain.
    pub needed_to_drain: BTreeSet<String>,
    /// Those of them of which no instance is its own: other servers, or a router with `count = 1`.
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
    /// Resources that a `moved` block renames.
    pub moved: Vec<String>,
    /// Old servers that have no gate, since that has passed.
    pub past_their_gate: Vec<String>,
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
        for Machine { own, anchors, .. } in &mut machines {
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
        Self {
            machines,
            doubled,
            past_their_gate,
            restarted: servers.filter(|server| is_stopped_in_place(server)).map(Object::label).collect(),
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

struct Sorter<'a> {
    plan: &'a Plan,
    gates: &'a [Gate<'a>],
    /// The resources that change, by their instance keys.
    by_keys: HashMap<String, Vec<&'a Resource>>,
    resources: &'a [Resource],
    /// The blocks that each block depends on.
    dependencies: HashMap<&'a str, BTreeSet<&'a str>>,
    /// The blocks of all that the plan manages.
    blocks: BTreeSet<String>,
    /// The blocks of gates and of their servers.
    gated_blocks: BTreeSet<&'a str>,
    /// The keys of each block's instances in the state, and of those that are a gate's server.
    keys: HashMap<&'a str, BTreeSet<String>>,
    server_keys: HashMap<&'a str, BTreeSet<String>>,
    /// Each block whose instances each name just the server of their own key, as volume attachments do, with the block of
    /// those servers.
    attached_to: HashMap<&'a str, Option<&'a str>>,
}

fn attached_to<'a>(objects: &'a [Object<'a>], gates: &[Gate<'a>]) -> HashMap<&'a str, Option<&'a str>> {
    let servers: HashMap<_, _> = gates.iter().filter_map(|it| Some((it.server?.text("id")?, it.server?))).collect();
    let mut blocks = HashMap::new();
    for object in objects {
        let ids = ["instance_id", "server_id", "virtual_machine_id"].into_iter().filter_map(|name| object.text(name));
        let ids = ids.chain(object.state.values.triggers_replace.strings.iter().map(|id| &**id));
        let named: Vec<&Object> = ids.filter_map(|id| servers.get(id).copied()).collect();
        let has_own_key = |server: &&Object| split_keys(&server.state.address).1 == split_keys(&object.state.address).1;
        let block = named.first().filter(|_| named.iter().all(has_own_key)).map(|server| server.block.as_str());
        let of_all = blocks.entry(object.block.as_str()).or_insert(block);
        of_all.take_if(|others| Some(*others) != block);
    }
    blocks
}

fn keys_by_block<'a>(objects: impl Iterator<Item = &'a Object<'a>>) -> HashMap<&'a str, BTreeSet<String>> {
    let mut keys = HashMap::<_, BTreeSet<_>>::new();
    for object in objects {
        keys.entry(object.block.as_str()).or_default().insert(split_keys(&object.state.address).1);
    }
    keys
}

impl<'a> Sorter<'a> {
    fn new(plan: &'a Plan, objects: &'a [Object<'a>], gates: &'a [Gate<'a>], resources: &'a [Resource]) -> Self {
        let mut by_keys = HashMap::<_, Vec<_>>::new();
        for resource in resources {
            by_keys.entry(split_keys(&resource.address).1).or_default().push(resource);
        }
        let mut dependencies = HashMap::<_, BTreeSet<_>>::new();
        for object in objects {
            dependencies
                .entry(object.block.as_str())
                .or_default()
                .extend(object.state.depends_on.iter().map(String::as_str));
        }
        let gated = gates.iter().flat_map(|gate| [Some(gate.object), gate.server]).flatten();
        Self {
            plan,
            gates,
            by_keys,
            resources,
            dependencies,
            blocks: plan.resource_changes.iter().map(|it| split_keys(&it.address).0).collect(),
            gated_blocks: gated.map(|it| it.block.as_str()).collect(),
            keys: keys_by_block(objects.iter()),
            attached_to: attached_to(objects, gates),
            server_keys: keys_by_block(gates.iter().map(|gate| gate.server.unwrap_or(gate.object))),
        }
    }

    fn drained(&self, gate: &Gate) -> Machine {
        let subject = gate.server.unwrap_or(gate.object);
        let work = match subject.action {
            _ if subject.state.deposed_key.is_some() => Work::Finish,
            Action::Deleted => Work::Remove,
            _ => Work::Replace,
        };
        Machine {
            name: gate.server.and_then(|server| server.text("name")).map(str::to_owned),
            gate_name: Some(gate.object.text("name").unwrap_or(gate.machine).to_owned()),
            has_module_gate: gate.form == Form::Module,
            ..self.machine(work, &gate.object.state.address, gate.server.map(|server| &*server.state.address))
        }
    }

    /// The machine of a gate that is yet to be created, or whose module has yet to probe.
    fn added(&self, gate: &ResourceChange) -> Option<Machine> {
        let is_probed_again =
            || self.rest_of_module(&gate.address).next().is_some() && gate.change.actions == ["no-op"];
        if gate.change.actions != ["create"] && !is_probed_again() {
            return None;
        }
        // Its server is not known yet, but will be in the same block as those of the gates beside it.
        let (block, keys) = split_keys(&gate.address);
        let sibling = self.gates.iter().filter(|other| other.object.block == block).find_map(|other| other.server);
        let is_server = |it: &&ResourceChange| {
            sibling.is_some_and(|sibling| split_keys(&it.address) == (sibling.block.clone(), keys.clone()))
        };
        let server = self.plan.resource_changes.iter().find(is_server);
        let referred_to = self.plan.configuration.root_module.referred_to_by_gate(&block);
        Some(Machine {
            server_blocks: referred_to.into_iter().filter(|it| self.blocks.contains(it)).collect(),
            ..self.machine(Work::Add, &gate.address, server.map(|server| &*server.address))
        })
    }

    fn machine(&self, work: Work, gate: &str, server: Option<&str>) -> Machine {
        let address = server.unwrap_or(gate);
        let anchors = BTreeSet::from([address.to_owned(), gate.to_owned()]);
        let ((block, keys), (gate_block, _)) = (split_keys(address), split_keys(gate));
        let depends = |from: &str, on: &str| self.dependencies.get(from).is_some_and(|all| all.contains(on));
        let is_ungated = |it: &&&Resource| !self.gated_blocks.contains(it.block.as_str());
        let of_gate = self.dependencies.get(gate_block.as_str()).into_iter().flatten().copied();
        let named = self.plan.configuration.root_module.named_in_depends_on(&gate_block);
        let named: Vec<String> = named.iter().map(|address| split_keys(address).0).collect();
        // The state does not show which of a deleted block's dependencies it named.
        let is_deleted = self.gates.iter().any(|it| it.object.block == gate_block && it.object.config.is_none());
        let is_needed = |other: &&str| {
            let is_for_gate_alone = !self.gated_blocks.contains(other) && !depends(&block, other);
            *other != block && (is_for_gate_alone || is_deleted || objects::is_within(other, &named))
        };
        let needed = of_gate.filter(is_needed);
        let lacks_a_machine = |other: &str| {
            let keys = self.server_keys.get(block.as_str()).zip(self.keys.get(other));
            keys.is_some_and(|(of_servers, of_other)| !of_servers.is_subset(of_other))
        };
        let in_common = needed.clone().filter(|it| {
            self.gated_blocks.contains(it) || (lacks_a_machine(it) && self.attached_to.get(it) != Some(&Some(&*block)))
        });
        let in_common: BTreeSet<String> = in_common.map(str::to_owned).collect();
        let is_tied = |it: &&&Resource| {
            (depends(&it.block, &block) || depends(&gate_block, &it.block)) && !in_common.contains(&it.block)
        };
        let with_keys = |keys: &str| self.by_keys.get(keys).into_iter().flatten().filter(is_ungated);

        let mut own: Vec<&Resource> = self.resources.iter().filter(|it| anchors.contains(&it.address)).collect();
        own.extend(self.rest_of_module(gate));
        own.extend(with_keys(&keys).filter(is_tied).filter(|_| !keys.is_empty()));
        let shared = with_keys("").filter(|it| depends(&it.block, &block) && !own.contains(it));
        Machine {
            address: address.to_owned(),
            name: None,
            gate_name: None,
            work,
            has_module_gate: false,
            shared: shared.map(|it| it.address.clone()).collect(),
            needed_to_drain: needed.map(str::to_owned).collect(),
            in_common,
            server_blocks: BTreeSet::new(),
            own: own.into_iter().cloned().collect(),
            anchors,
        }
    }

    /// The other resources of the gate module that `gate` is in, as far as they change.
    fn rest_of_module(&self, gate: &str) -> impl Iterator<Item = &'a Resource> {
        let module = gate.strip_suffix("terraform_data.gate").filter(|module| !module.is_empty());
        let is_part = move |rest: &str| {
            ["locate", "place", "probe"].iter().any(|name| rest == format!("terraform_data.{name}[0]"))
        };
        self.resources
            .iter()
            .filter(move |it| module.and_then(|module| it.address.strip_prefix(module)).is_some_and(is_part))
    }
}
