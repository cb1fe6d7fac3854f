//! The gates in a state, the server that each guards, and whether the apply will run it.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::Options;
use super::attributes::{Attributes, Flattened};
use super::document::Plan;
use super::fleet_names::{FleetName, Holders};
use super::objects::{Action, Object, split_keys};

/// Resources that are known to be machines. A gate may guard any other too.
const SERVER_TYPES: [&str; 10] = [
    "aws_instance",
    "azurerm_linux_virtual_machine",
    "digitalocean_droplet",
    "google_compute_instance",
    "google_compute_instance_from_template",
    "hcloud_server",
    "huaweicloud_compute_instance",
    "openstack_compute_instance_v2",
    "opentelekomcloud_compute_instance_v2",
    "opentelekomcloud_ecs_instance_v1",
];

/// How a gate is written in the configuration.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// `terraform_data` with a destroy-time provisioner.
    Module,
    /// `lameduck_gate`.
    Provider,
}

/// Why the apply will not run a gate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SkipReason {
    NotPlanned,
    NotDestroyed,
    Forgotten,
    Disabled,
    Tainted,
    BlockRemoved,
    CreateBeforeDestroy,
}

pub struct Gate<'a> {
    pub object: &'a Object<'a>,
    pub form: Form,
    /// The id or name by which the gate addresses its machine.
    pub machine: &'a str,
    pub server: Option<&'a Object<'a>>,
    /// Whether `server` may only share its id or name with the real one.
    pub is_doubtful: bool,
    /// Something that the gate depends on and the plan destroys. It could be a server that was not found.
    pub destroyed_dependency: Option<&'a Object<'a>>,
    /// If its server was not found: whether its `server_id` comes from something that the plan creates, and so will change.
    pub gets_new_id: bool,
    /// `None` if the apply runs the gate.
    pub skip: Option<SkipReason>,
    /// The values of the gate that takes its place, if that exists before this one runs.
    successor: Option<&'a Attributes>,
    /// Whether a gate at another address has its fleet name after the apply.
    has_namesake: bool,
}

impl Gate<'_> {
    /// An argument of `lameduck_gate` in the state. A delete does not see the configuration's new value.
    pub fn argument(&self, name: &str) -> &Value {
        self.object.state.values.get(name)
    }

    pub fn has_begun_drain(&self) -> bool {
        self.argument("drain_begun") == true
    }

    /// Whether the gate that has taken its place has the same `server_id`.
    pub fn is_succeeded_with_same_id(&self) -> bool {
        self.successor.is_some_and(|successor| successor.text("server_id") == Some(self.machine))
    }

    /// Whether it addresses its server by another Azure resource id than the one that the server has now.
    pub fn has_old_azure_address(&self) -> bool {
        let is_azure = |id: &&str| id.starts_with("/subscriptions/");
        let (address, id) = (self.object.state.values.address(), self.server.and_then(|server| server.text("id")));
        address.filter(is_azure).zip(id.filter(is_azure)).is_some_and(|(address, id)| !address.eq_ignore_ascii_case(id))
    }

    /// The fleet name that the old machine shares with a newer one, if it does. A fleet knows a machine only by name.
    pub fn name_shared_with_replacement(&self) -> Option<&str> {
        let own = FleetName::of(&self.object.state.values)?;
        let is_shared_with = |successor| {
            // With no server to show otherwise, a name that is not known yet may come out the same.
            let is_undecided = self.object.change.is_some_and(|change| change.after_unknown.get("name") == true);
            (self.server.is_none() && is_undecided)
                || FleetName::of(successor).is_some_and(|new| own.may_be_same_as(&new))
        };
        (self.has_namesake || self.successor.is_some_and(is_shared_with)).then_some(own.name)
    }
}

fn is_server(object: &Object) -> bool {
    object.state.mode == "managed" && is_server_type(&object.state.kind)
}

pub fn is_server_type(kind: &str) -> bool {
    SERVER_TYPES.contains(&kind)
}

/// The machines among `objects`: those of a known type, those with a gate, and the current ones of their blocks.
pub fn servers<'a>(objects: &'a [Object<'a>], gates: &[Gate<'a>]) -> impl Iterator<Item = &'a Object<'a>> + use<'a> {
    let gated = || gates.iter().filter_map(|gate| gate.server);
    let (keys, blocks): (HashSet<_>, HashSet<_>) = gated().map(|server| (server.key(), &server.block)).collect();
    // A deposed one loses its gate once it has drained.
    let is_sibling = move |it: &Object| it.state.deposed_key.is_none() && blocks.contains(&it.block);
    objects.iter().filter(move |it| is_server(it) || keys.contains(&it.key()) || is_sibling(it))
}

/// The gates that name a machine by something else than its id or name, or that may and do not run.
///
/// One beside a matched gate has only lost its server.
pub fn unmatched<'a, 'b>(gates: &'b [Gate<'a>]) -> impl Iterator<Item = &'b Gate<'a>> {
    let matched: HashSet<_> =
        gates.iter().filter(|gate| gate.server.is_some()).map(|gate| &gate.object.block).collect();
    gates.iter().filter(move |gate| !matched.contains(&gate.object.block) || (gate.is_doubtful && gate.skip.is_some()))
}

/// The gates among `objects`.
pub fn find<'a>(plan: &'a Plan, objects: &'a [Object<'a>], options: &Options) -> Vec<Gate<'a>> {
    let index = Index::of(objects);
    let destroyed = objects.iter().filter(|object| object.action.destroys());
    // Reversed, so that the first instance of a block is the one that stays in the map.
    let destroyed: HashMap<_, _> = destroyed.rev().map(|object| (&object.block, object)).collect();
    let current = objects.iter().filter(|object| object.state.deposed_key.is_none());
    let current: HashMap<_, _> = current.map(|object| (&object.state.address, &object.state.values)).collect();
    let successor = |object: &'a Object<'a>| match object.action {
        _ if object.state.deposed_key.is_some() => current.get(&object.state.address).copied(),
        Action::ReplacedCreateFirst => object.change.map(|change| &change.after),
        _ => None,
    };
    let renewed = plan.resource_changes.iter().filter(|it| it.change.actions.iter().any(|action| action == "create"));
    let renewed: HashMap<_, _> = renewed.map(|it| (split_keys(&it.address).0, is_server_type(&it.kind))).collect();
    let gets_new_id = |gate: &Object| {
        let referred_to = plan.configuration.root_module.referred_to_by_gate(&gate.block);
        referred_to.iter().any(|block| renewed.contains_key(block))
            || gate.state.depends_on.iter().any(|block| renewed.get(block) == Some(&true))
    };
    let holders = Holders::after(plan, objects);
    let gate = |object: &'a Object<'a>| {
        let (form, machine) = recognise(object)?;
        let server = index.server(object, machine);
        Some(Gate {
            object,
            form,
            machine,
            server,
            is_doubtful: server.is_some_and(|server| index.may_be_namesake(object, machine, server)),
            destroyed_dependency: object.state.depends_on.iter().find_map(|block| destroyed.get(block).copied()),
            gets_new_id: server.is_none() && gets_new_id(object),
            skip: skip_reason(object, form, options),
            successor: successor(object),
            has_namesake: holders.has_namesake_of(object),
        })
    };
    objects.iter().filter_map(gate).collect()
}

/// The form of a gate and the machine that it names, or `None` if the object is no gate.
fn recognise<'a>(object: &'a Object) -> Option<(Form, &'a str)> {
    match (object.state.mode.as_str(), object.state.kind.as_str()) {
        ("managed", "lameduck_gate") => Some((Form::Provider, object.text("server_id")?)),
        ("managed", "terraform_data") => Some((Form::Module, object.state.values.machine()?)),
        _ => None,
    }
}

fn skip_reason(gate: &Object, form: Form, options: &Options) -> Option<SkipReason> {
    let has_provisioner = match gate.config {
        Some(block) => !block.provisioners.is_empty(),
        None => gate.is_within(&options.removed),
    };
    match (gate.action, form) {
        (Action::NotPlanned, _) => Some(SkipReason::NotPlanned),
        (Action::Stays, _) => Some(SkipReason::NotDestroyed),
        (Action::Forgotten, _) => Some(SkipReason::Forgotten),
        (_, Form::Provider) => (gate.state.values.get("enabled") == false).then_some(SkipReason::Disabled),
        _ if gate.state.tainted => Some(SkipReason::Tainted),
        (action, _) if action == Action::ReplacedCreateFirst || gate.state.deposed_key.is_some() => {
            Some(SkipReason::CreateBeforeDestroy)
        }
        _ => (!has_provisioner).then_some(SkipReason::BlockRemoved),
    }
}

/// Everything that is not a gate.
struct Index<'a> {
    /// By id and by name. Any number of objects can share a name, so only the best one for each key is kept.
    best: HashMap<Key<'a>, &'a Object<'a>>,
    /// A server of each block whose type is a known one.
    server_blocks: HashMap<&'a str, &'a Object<'a>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Key<'a> {
    attribute: &'static str,
    value: &'a str,
    /// `None` stands for any block.
    block: Option<&'a str>,
    is_deposed: bool,
}

/// Orders objects by how likely their kind is to be a server.
fn kind_rank(object: &Object) -> (bool, bool) {
    (is_server(object), object.state.mode == "managed")
}

impl<'a> Index<'a> {
    fn of(objects: &'a [Object<'a>]) -> Self {
        let server_blocks = objects.iter().filter(|it| is_server(it)).map(|it| (it.block.as_str(), it)).collect();
        let mut index = Self { best: HashMap::new(), server_blocks };
        for object in objects.iter().filter(|object| recognise(object).is_none()) {
            // On Compute Engine and Azure only these change with the machine. Elsewhere they point at another resource.
            let unique_id = object.text("instance_id").or(object.text("virtual_machine_id"));
            let instance_id = unique_id.filter(|_| is_server(object));
            for (attribute, value) in [("id", object.text("id")), ("id", instance_id), ("name", object.text("name"))] {
                if let Some(value) = value {
                    index.insert(attribute, value, object);
                }
            }
        }
        index
    }

    fn insert(&mut self, attribute: &'static str, value: &'a str, object: &'a Object<'a>) {
        let is_deposed = object.state.deposed_key.is_some();
        for block in [None, Some(object.block.as_str())] {
            let best = self.best.entry(Key { attribute, value, block, is_deposed }).or_insert(object);
            if kind_rank(object) >= kind_rank(best) {
                *best = object;
            }
        }
    }

    /// The best objects with this value: of all blocks, and of each block that `gate` depends on.
    fn candidates(&self, gate: &'a Object, attribute: &'static str, value: &'a str) -> Vec<&'a Object<'a>> {
        let in_block =
            |block| [false, true].map(|is_deposed| self.best.get(&Key { attribute, value, block, is_deposed }));
        let mut found: Vec<_> = in_block(None).into_iter().flatten().copied().collect();
        if !found.is_empty() {
            found.extend(gate.state.depends_on.iter().flat_map(|block| in_block(Some(block.as_str()))).flatten());
        }
        found
    }

    /// Finds the server that a gate guards.
    ///
    /// A name, or an id among the gate's other values, could be anything's. So it counts only for a known kind of server,
    /// or for something that the gate depends on.
    fn server(&self, gate: &'a Object, machine: &'a str) -> Option<&'a Object<'a>> {
        let with = |attribute, value| self.candidates(gate, attribute, value).into_iter();
        // Several objects can match: other resources reuse a server's id, and so can its replacement.
        let rank = |object: &&Object| {
            let same_generation = object.state.deposed_key.is_some() == gate.state.deposed_key.is_some();
            (kind_rank(object), gate.depends_on(object), same_generation)
        };
        let is_plausible = |object: &&Object| is_server(object) || gate.depends_on(object);
        let by_id_in = |value: &'a Flattened| {
            value.strings.iter().flat_map(|id| with("id", id)).filter(is_plausible).max_by_key(rank)
        };
        let by_name = || with("name", machine).filter(is_plausible).max_by_key(rank);
        let is_outranked = |it: &&Object| !is_server_type(&it.state.kind) && by_name().is_some_and(is_server);
        let by_own_id = with("id", machine).max_by_key(rank).filter(|it| !is_outranked(it));
        let values = &gate.state.values;
        by_own_id.or_else(|| by_id_in(&values.triggers_replace)).or_else(by_name).or_else(|| by_id_in(&values.input))
    }

    /// Whether `found` could be a `random_pet`, a key pair or a volume that has the name of the gate's real server.
    fn may_be_namesake(&self, gate: &'a Object, machine: &'a str, found: &Object) -> bool {
        let named = self.candidates(gate, "name", machine).into_iter().filter(|it| gate.depends_on(it));
        let servers = gate.state.depends_on.iter().filter_map(|it| self.server_blocks.get(it.as_str())).copied();
        let mut rivals = servers.filter(|it| it.depends_on(found)).chain(named);
        let has_rival = rivals.any(|it| it.block != found.block && it.state.mode == "managed");
        let kind = &found.state.kind;
        !is_server_type(kind) && (has_rival || !gate.depends_on(found) || kind.starts_with("random_"))
    }
}
