//! Which of a plan's resources are one machine's own, and which its drain needs.

use std::collections::{BTreeSet, HashMap};

use super::document::{Plan, ResourceChange};
use super::gates::{self, Form, Gate};
use super::keys::MachineKeys;
use super::machines::{Machine, Resource, Work};
use super::objects::{self, Action, Object, split_keys};

pub struct Sorter<'a> {
    plan: &'a Plan,
    gates: &'a [Gate<'a>],
    /// The resources that change, by the keys of their machine.
    by_keys: HashMap<String, Vec<&'a Resource>>,
    resources: &'a [Resource],
    /// The blocks that each block depends on.
    dependencies: HashMap<&'a str, BTreeSet<&'a str>>,
    /// The blocks of all that the plan manages.
    blocks: BTreeSet<String>,
    /// The blocks of gates and of their servers.
    gated_blocks: BTreeSet<&'a str>,
    /// The blocks of the servers whose gates run.
    rolled_pools: BTreeSet<&'a str>,
    /// The blocks that lose an instance for good.
    shrinking_blocks: BTreeSet<&'a str>,
    /// The keys of each block's instances in the state, and of those that are a gate's server.
    keys: HashMap<&'a str, BTreeSet<String>>,
    server_keys: HashMap<&'a str, BTreeSet<String>>,
    /// The same, with those that the plan creates.
    all_keys: HashMap<&'a str, BTreeSet<String>>,
    /// Each block whose instances each name just the server of their own key, as volume attachments do, with the block of
    /// those servers.
    attached_to: HashMap<&'a str, Option<&'a str>>,
}

fn attached_to<'a>(
    objects: &'a [Object<'a>],
    gates: &[Gate<'a>],
    machine_keys: &MachineKeys,
) -> HashMap<&'a str, Option<&'a str>> {
    let servers: HashMap<_, _> = gates.iter().filter_map(|it| Some((it.server?.text("id")?, it.server?))).collect();
    let mut blocks = HashMap::new();
    for object in objects {
        let ids = ["instance_id", "server_id", "virtual_machine_id"].into_iter().filter_map(|name| object.text(name));
        let ids = ids.chain(object.state.values.triggers_replace.strings.iter().map(|id| &**id));
        let named: Vec<&Object> = ids.filter_map(|id| servers.get(id).copied()).collect();
        let has_own_key =
            |server: &&Object| split_keys(&server.state.address).1 == machine_keys.of(&object.state.address);
        let block = named.first().filter(|_| named.iter().all(has_own_key)).map(|server| server.block.as_str());
        let of_all = blocks.entry(object.block.as_str()).or_insert(block);
        of_all.take_if(|others| Some(*others) != block);
    }
    blocks
}

fn keys_by_block<'a>(
    objects: impl Iterator<Item = &'a Object<'a>>,
    machine_keys: &MachineKeys,
) -> HashMap<&'a str, BTreeSet<String>> {
    let mut keys = HashMap::<_, BTreeSet<_>>::new();
    for object in objects {
        keys.entry(object.block.as_str()).or_default().insert(machine_keys.of(&object.state.address));
    }
    keys
}

impl<'a> Sorter<'a> {
    pub fn new(plan: &'a Plan, objects: &'a [Object<'a>], gates: &'a [Gate<'a>], resources: &'a [Resource]) -> Self {
        let servers = || gates.iter().map(|gate| gate.server.unwrap_or(gate.object));
        let machine_keys = MachineKeys::new(plan, objects, gates);
        let mut by_keys = HashMap::<_, Vec<_>>::new();
        let keys = keys_by_block(objects.iter(), &machine_keys);
        let mut all_keys = keys.clone();
        for resource in resources {
            let keys = machine_keys.of(&resource.address);
            all_keys.entry(&resource.block).or_default().insert(keys.clone());
            by_keys.entry(keys).or_default().push(resource);
        }
        let mut dependencies = HashMap::<_, BTreeSet<_>>::new();
        for object in objects {
            dependencies
                .entry(object.block.as_str())
                .or_default()
                .extend(object.state.depends_on.iter().map(String::as_str));
        }
        let gated = gates.iter().flat_map(|gate| [Some(gate.object), gate.server]).flatten();
        let drained = gates.iter().filter(|gate| gate.skip.is_none()).filter_map(|gate| gate.server);
        Self {
            plan,
            gates,
            by_keys,
            resources,
            dependencies,
            blocks: plan.resource_changes.iter().map(|it| split_keys(&it.address).0).collect(),
            gated_blocks: gated.map(|it| it.block.as_str()).collect(),
            rolled_pools: drained.map(|it| it.block.as_str()).collect(),
            shrinking_blocks: resources.iter().filter(|it| it.is_gone_for_good()).map(|it| it.block.as_str()).collect(),
            keys,
            all_keys,
            attached_to: attached_to(objects, gates, &machine_keys),
            server_keys: keys_by_block(servers(), &machine_keys),
        }
    }

    pub fn drained(&self, gate: &Gate) -> Machine {
        let subject = gate.server.unwrap_or(gate.object);
        let work = match subject.action {
            _ if subject.state.deposed_key.is_some() => Work::Finish,
            Action::Deleted => Work::Remove,
            _ => Work::Replace,
        };
        let lost = gate.server.is_none().then(|| self.lost_server(&gate.object.state.address)).flatten();
        Machine {
            is_out: lost.is_some() || gate.has_begun_drain(),
            name: gate.server.and_then(|server| server.text("name")).map(str::to_owned),
            gate_name: Some(gate.object.text("name").unwrap_or(gate.machine).to_owned()),
            has_module_gate: gate.form == Form::Module,
            ..self.machine(work, &gate.object.state.address, gate.server.map(|server| &*server.state.address).or(lost))
        }
    }

    /// The machine of a gate that is yet to be created, or whose module has yet to probe.
    pub fn added(&self, gate: &ResourceChange) -> Option<Machine> {
        let is_probed_again =
            || self.rest_of_module(&gate.address).next().is_some() && gate.change.actions == ["no-op"];
        if gate.change.actions != ["create"] && !is_probed_again() {
            return None;
        }
        let server = self.planned_server(&gate.address);
        let referred_to = self.plan.configuration.root_module.referred_to_by_gate(&split_keys(&gate.address).0);
        Some(Machine {
            server_blocks: referred_to.into_iter().filter(|it| self.blocks.contains(it)).collect(),
            ..self.machine(Work::Add, &gate.address, server.map(|server| &*server.address))
        })
    }

    /// What goes down and could be the server of an unmatched gate, each with the address of such a gate.
    pub fn suspects(&self) -> Vec<(String, String)> {
        let mut gate_of = HashMap::new();
        for gate in gates::unmatched(self.gates).map(|gate| &gate.object.state) {
            if self.lost_server(&gate.address).is_none() {
                gate_of.extend(gate.depends_on.iter().map(|block| (block, &gate.address)));
            }
        }
        let going = self.resources.iter().filter(|it| it.is_destroyed || it.is_restarted);
        let ungated = going.filter(|it| !self.gated_blocks.contains(it.block.as_str()));
        ungated.filter_map(|it| Some((it.address.clone(), gate_of.get(&it.block)?.to_string()))).collect()
    }

    /// The server of a gate that the state does not tie to one. It is in the same block as those of the gates beside it.
    fn planned_server(&self, gate: &str) -> Option<&'a ResourceChange> {
        let (block, keys) = split_keys(gate);
        let sibling = self.gates.iter().filter(|other| other.object.block == block).find_map(|other| other.server)?;
        let address = (sibling.block.clone(), keys);
        self.plan.resource_changes.iter().find(|it| split_keys(&it.address) == address)
    }

    /// The address of a gate's server that a refresh has dropped since the cloud has lost it, and the plan creates again.
    fn lost_server(&self, gate: &str) -> Option<&'a str> {
        let (block, keys) = split_keys(gate);
        let referred_to = self.plan.configuration.root_module.referred_to_by_gate(&block);
        let is_referred_to = |it: &&ResourceChange| {
            let (its_block, its_keys) = split_keys(&it.address);
            its_keys == keys && referred_to.contains(&its_block)
        };
        let server = self.planned_server(gate).or_else(|| self.plan.resource_changes.iter().find(is_referred_to))?;
        (server.change.actions == ["create"]).then_some(&server.address)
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
        // The plan does not show what a deleted block named, nor what a variable, an output or a data source stands for.
        let is_value = |name: &String| {
            let is_data = match name.rsplit('.').collect::<Vec<_>>()[..] {
                [_, _, "data", "module", ..] => false,
                [_, _, "data", ..] => true,
                _ => false,
            };
            is_data || !self.blocks.iter().any(|it| objects::is_within(it, std::slice::from_ref(name)))
        };
        // A named block needs what it is built on. One that is built on the server has all of the server's too.
        let named_blocks = self.dependencies.iter().filter(|(it, _)| objects::is_within(it, &named));
        let below_named: BTreeSet<&str> = named_blocks
            .filter(|(it, _)| **it != block && !depends(it, &block))
            .flat_map(|(_, below)| below.iter().copied())
            .collect();
        let is_deleted = self.gates.iter().any(|it| it.object.block == gate_block && it.object.config.is_none());
        let may_name_all = is_deleted || named.iter().any(is_value);
        let lacks_a_machine = |other: &str| {
            let keys = self.server_keys.get(block.as_str()).zip(self.keys.get(other));
            keys.is_some_and(|(of_servers, of_other)| !of_servers.is_subset(of_other))
        };
        let is_common = |other: &str| lacks_a_machine(other) && self.attached_to.get(other) != Some(&Some(&*block));
        let is_needed = |other: &str| {
            let is_for_gate_alone = !self.gated_blocks.contains(other) && !depends(&block, other);
            // The new configuration cannot name what goes for good.
            let is_given_up =
                self.shrinking_blocks.contains(other) && (self.gated_blocks.contains(other) || is_common(other));
            let is_named = may_name_all || objects::is_within(other, &named) || below_named.contains(other);
            // One of several may be this server's disk.
            let is_one_of_several =
                !self.gated_blocks.contains(other) && self.keys.get(other).is_some_and(|it| it.len() > 1);
            other != block && (is_for_gate_alone || is_given_up || is_named || is_one_of_several)
        };
        let needed = of_gate.clone().filter(|it| is_needed(it));
        let in_common = of_gate.filter(|it| if self.gated_blocks.contains(it) { is_needed(it) } else { is_common(it) });
        let in_common: BTreeSet<String> = in_common.map(str::to_owned).collect();
        let dependents = self.dependents(&block);
        // A volume's attachment would bring in every volume, unless its own is a target too.
        let below_dependents: BTreeSet<&str> = dependents
            .iter()
            .filter(|(_, follows)| **follows)
            .flat_map(|(it, _)| self.dependencies.get(it).into_iter().flatten().copied())
            .collect();
        let is_tied = |it: &&&Resource| {
            let is_below = || depends(&gate_block, &it.block) || below_dependents.contains(it.block.as_str());
            let is_of_lower_tier =
                || self.rolled_pools.iter().any(|pool| depends(&block, pool) && depends(pool, &it.block));
            let is_own = dependents
                .get(it.block.as_str())
                .copied()
                .unwrap_or_else(|| is_below() && !is_of_lower_tier() && self.follows(&it.block, &block));
            is_own && !in_common.contains(&it.block)
        };
        let with_keys = |keys: &str| self.by_keys.get(keys).into_iter().flatten().filter(is_ungated);

        let mut own: Vec<&Resource> = self.resources.iter().filter(|it| anchors.contains(&it.address)).collect();
        own.extend(self.rest_of_module(gate));
        let tied = with_keys(&keys).filter(is_tied).filter(|it| !keys.is_empty() && !own.contains(it));
        own.extend(tied.collect::<Vec<_>>());
        let (shared, stranded) = self.unclaimed(&block, &dependents);
        Machine {
            address: address.to_owned(),
            name: None,
            gate_name: None,
            work,
            has_module_gate: false,
            is_out: false,
            shared,
            stranded,
            needed_to_drain: needed.map(str::to_owned).collect(),
            in_common,
            server_blocks: BTreeSet::new(),
            own: own.into_iter().cloned().collect(),
            anchors,
        }
    }

    /// Whether an instance of `block` goes with the server of its key. An index shows that only if the counts are equal.
    fn follows(&self, block: &str, servers: &str) -> bool {
        let Some((own, of_servers)) = self.all_keys.get(block).zip(self.all_keys.get(servers)) else { return true };
        let is_leaving = |keys: &String| {
            let mut resources = self.by_keys.get(keys).into_iter().flatten();
            resources.any(|it| [block, servers].contains(&it.block.as_str()) && it.is_gone_for_good())
        };
        own.iter().all(|keys| keys.ends_with("\"]"))
            || own.symmetric_difference(of_servers).all(is_leaving)
            || self.attached_to.get(block) == Some(&Some(servers))
    }

    /// The ungated blocks that depend on `servers`, each with whether it `follows` them.
    fn dependents(&self, servers: &str) -> HashMap<&'a str, bool> {
        let blocks =
            self.dependencies.iter().filter(|(it, on)| on.contains(servers) && !self.gated_blocks.contains(*it));
        // Dependencies are transitive, so what is built on a higher tier depends on this one too.
        let is_higher = |pool: &&str| self.dependencies.get(pool).is_some_and(|on| on.contains(servers));
        let higher: Vec<&str> = self.rolled_pools.iter().copied().filter(is_higher).collect();
        blocks
            .map(|(it, on)| (*it, self.follows(it, servers) && !higher.iter().any(|pool| on.contains(pool))))
            .collect()
    }

    /// The changes among `dependents` that go with no one server: `Machine::shared` and `Machine::stranded`.
    fn unclaimed(&self, servers: &str, dependents: &HashMap<&str, bool>) -> (Vec<String>, Vec<String>) {
        let (mut shared, mut stranded) = (Vec::new(), Vec::new());
        for (keys, resources) in &self.by_keys {
            let is_of_a_server = !keys.is_empty() && self.all_keys.get(servers).is_some_and(|all| all.contains(keys));
            for it in resources {
                if dependents.get(it.block.as_str()).is_none_or(|follows| *follows && is_of_a_server) {
                    continue;
                }
                let is_only_one = self.all_keys.get(it.block.as_str()).is_some_and(|all| all.len() == 1);
                // One of several may be the disk of a machine whose turn has not come, so it is only updated in place.
                if keys.is_empty() || (it.is_created && is_only_one) || !(it.is_created || it.is_destroyed) {
                    shared.push(it.address.clone());
                } else if it.is_created {
                    stranded.push(it.address.clone());
                }
            }
        }
        stranded.sort();
        (shared, stranded)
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
