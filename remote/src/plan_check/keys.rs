//! Which machine's `count` or `for_each` key a resource has, if modules give it further keys.

use std::collections::{HashMap, HashSet};

use super::document::Plan;
use super::gates::Gate;
use super::objects::{Object, split_keys};

pub struct MachineKeys<'a> {
    keys: HashSet<String>,
    /// The module instances that hold a gate or its server, such as `module.gate[2]`.
    modules: HashSet<&'a str>,
    /// How many instances each block has in each module instance.
    instances: HashMap<(String, &'a str), usize>,
}

impl<'a> MachineKeys<'a> {
    pub fn new(plan: &'a Plan, objects: &'a [Object<'a>], gates: &[Gate<'a>]) -> Self {
        let anchors = gates.iter().flat_map(|gate| [Some(gate.object), gate.server]).flatten();
        let planned = plan.resource_changes.iter().map(|it| &it.address);
        let mut instances = HashMap::new();
        for address in planned.chain(objects.iter().map(|it| &it.state.address)).collect::<HashSet<_>>() {
            for prefix in keyed_prefixes(address).skip(1) {
                *instances.entry((split_keys(address).0, prefix)).or_default() += 1;
            }
        }
        Self {
            keys: gates.iter().map(|it| split_keys(&it.server.unwrap_or(it.object).state.address).1).collect(),
            modules: anchors.filter_map(|it| keyed_prefixes(&it.state.address).next()).collect(),
            instances,
        }
    }

    /// The keys of `address`, cut to a machine's if the rest cannot stand for another machine: in that machine's own
    /// module, or with `count = 1`.
    pub fn of(&self, address: &str) -> String {
        let (block, keys) = split_keys(address);
        let is_for_one =
            |prefix: &&str| self.modules.contains(prefix) || self.instances.get(&(block.clone(), prefix)) == Some(&1);
        let of_machine = keyed_prefixes(address).find(|prefix| self.keys.contains(&split_keys(prefix).1));
        of_machine.filter(is_for_one).map_or(keys, |prefix| split_keys(prefix).1)
    }
}

/// Each start of `address` that ends with a key, the longest first.
fn keyed_prefixes(address: &str) -> impl Iterator<Item = &str> {
    address.rmatch_indices(']').map(|(end, _)| &address[..=end])
}
