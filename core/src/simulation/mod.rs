//! A seeded simulation of the whole: real agent cores and real gate judges, with a model cloud, store and services.
//!
//! Agents and gates are killed, machines boot, mailboxes and the store fail, backups are restored, configs are
//! reloaded and services come back by hand. `evidence` judges each schedule from what the steps did, and never from
//! the core's own report. `SCHEDULES` sets how many are played, and `FIRST_SEED` where they begin.

mod agent;
mod evidence;
mod faults;
mod gate;
mod machine;
mod store;
mod world;

use std::panic::catch_unwind;

use world::World;

const QUICK_SET: u64 = 8000;
/// The test goes on after a failure, so that one rare seed does not end a long run.
const MOST_FAILURES: usize = 5;

#[expect(clippy::disallowed_methods, reason = "a test may read its settings")]
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn the_whole_keeps_its_promises() {
    let first = setting("FIRST_SEED", 0);
    let fails = |seed: &u64| catch_unwind(|| World::new(*seed, false).play()).is_err();
    let seeds = first..first + setting("SCHEDULES", QUICK_SET);
    let failed: Vec<u64> = seeds.filter(fails).take(MOST_FAILURES).collect();
    if let Some(&seed) = failed.first() {
        println!("seeds {failed:?} fail, and the first is played again:");
        World::new(seed, true).play();
        panic!("seed {seed} failed only once, so the simulation is not deterministic");
    }
}

/// In these schedules a gate confirms its request, and leaves while the agent waits for another gate.
#[test]
fn a_confirmation_does_not_count_for_ever() {
    for seed in [76464, 101842, 104624, 142407, 183347, 312138] {
        World::new(seed, false).play();
    }
}

/// A teardown and a gate that skips the same step share one answer, and a third gate reads the teardown's note.
#[test]
fn a_note_does_not_hide_a_step_that_two_gates_let_go() {
    World::new(607_495, false).play();
}
