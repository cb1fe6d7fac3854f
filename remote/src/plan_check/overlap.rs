//! The most gates that can run at the same time. It may overstate that, and never understates it.

use std::collections::{BTreeMap, HashMap};

use super::Options;
use super::gates::Gate;
use super::objects::Object;
use super::providers::{Process, Providers};

/// The most of `gates` that Terraform and the provider let run together, whatever `-parallelism` is.
pub fn at_once<'a>(
    gates: impl IntoIterator<Item = &'a Gate<'a>>,
    providers: &Providers<'a>,
    options: &Options,
) -> usize {
    let mut groups = HashMap::<(Process, Option<&str>), Group>::new();
    let mut blocks = BTreeMap::<&str, Vec<&Object>>::new();
    for gate in gates {
        match limit_of(gate, providers, options) {
            Some((limit, process)) => {
                let group = groups.entry((process, gate.argument("group").as_str())).or_default();
                group.gates += 1;
                group.highest_limit = group.highest_limit.max(usize::try_from(limit).unwrap_or(usize::MAX));
            }
            None => blocks.entry(&gate.object.block).or_default().push(gate.object),
        }
    }
    let limited: usize = groups.values().map(|group| group.gates.min(group.highest_limit)).sum();
    limited + unlimited_at_once(blocks.into_values().collect())
}

/// The gate's `max_concurrent` and the process that applies it, if it is sure to bind.
pub fn limit_of<'a>(gate: &Gate<'a>, providers: &Providers<'a>, options: &Options) -> Option<(u64, Process<'a>)> {
    let is_teardown = options.teardown || gate.argument("teardown") == true;
    gate.argument("max_concurrent").as_u64().filter(|_| !is_teardown).zip(providers.limiting_process(gate.object))
}

/// Gates that share a `max_concurrent`.
#[derive(Default)]
struct Group {
    gates: usize,
    highest_limit: usize,
}

/// The most gates of these blocks that run at once.
///
/// The instances of a block run side by side, and blocks that depend on each other run one after another. So the blocks
/// are strung into chains, and each chain counts as its largest block.
fn unlimited_at_once(mut blocks: Vec<Vec<&Object>>) -> usize {
    // Dependencies are listed transitively, so this puts a block after those that it depends on.
    blocks.sort_by_key(|instances| instances.first().map(|first| first.state.depends_on.len()));
    // By the address of a chain's last block: one instance of that block, and the size of the chain's largest.
    let mut chains = HashMap::<&str, (&Object, usize)>::new();
    for instances in blocks {
        let Some(&first) = instances.first() else { continue };
        let is_chain_to_extend = |block: &&String| {
            chains.get(block.as_str()).is_some_and(|(last, _)| instances.iter().all(|it| is_ordered(it, last)))
        };
        let extended = first.state.depends_on.iter().find(is_chain_to_extend);
        let largest = extended.and_then(|block| chains.remove(block.as_str())).map_or(0, |(_, largest)| largest);
        chains.insert(&first.block, (first, largest.max(instances.len())));
    }
    chains.values().map(|(_, largest)| largest).sum()
}

/// Whether Terraform destroys `object` before every instance of the block of `dependency`.
///
/// Within a module that has `count` or `for_each`, it orders only the objects of the same module instance.
fn is_ordered(object: &Object, dependency: &Object) -> bool {
    let module = object.repeated_module();
    object.depends_on(dependency) && (module.is_none() || module != dependency.repeated_module())
}
