//! One schedule: a time of faults, a time to recover, and a last destroy that has to succeed.

use std::fmt::Display;
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;

use super::gate::Gate;
use super::machine::Machine;
use super::store::Store;
use crate::judge::{PowerState, Verdict};
use crate::protocol::Kind;

pub const MACHINES: usize = 3;
const FAULTY_SECONDS: u64 = 150;
/// Once faults stop, each later stage has to end within this long. Gates that overwrite each other's posts may queue
/// for a slot several times.
const SETTLE_SECONDS: u64 = 3000;

/// What every part of the world shares.
pub struct Shared {
    pub rng: Rng,
    /// Since the schedule began.
    pub now: Duration,
    /// Faults have stopped, so steps are quick and succeed.
    pub is_healed: bool,
    /// Some gates have `--skip-step`.
    pub gates_skip_steps: bool,
    pub store: Store,
    /// Whether to print what happens, which is slow.
    verbose: bool,
}

pub struct World {
    pub shared: Shared,
    pub machines: Vec<Machine>,
    pub gates: Vec<Gate>,
}

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

impl Shared {
    pub fn wall_clock(&self) -> Timestamp {
        Timestamp::constant((1 << 30) + self.now.as_secs() as i64, self.now.subsec_nanos() as i32)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    pub fn note(&self, machine: usize, what: impl Display) {
        if self.verbose {
            println!("{:7.1} m{machine} {what}", self.now.as_secs_f64());
        }
    }
}

impl World {
    pub fn new(seed: u64, verbose: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let slots = [None, Some(1), Some(1), Some(2)][rng.usize(..4)];
        let (store, gates_skip_steps) = (Store::new(slots), seed.is_multiple_of(5));
        let mut shared = Shared { rng, now: Duration::ZERO, is_healed: false, gates_skip_steps, store, verbose };
        let machines = (0..MACHINES).map(|index| Machine::new(index, &mut shared)).collect();
        Self { shared, machines, gates: Vec::new() }
    }

    pub fn play(&mut self) {
        let pace = self.shared.rng.u32(2..10);
        for _ in 0..FAULTY_SECONDS {
            if self.shared.one_in(pace) {
                self.inject_fault();
            }
            self.pass_one_second();
        }
        self.heal();
        self.settle("a gate or a run never ended");
        for machine in &mut self.machines {
            machine.put_back_in_service(&mut self.shared);
        }
        self.settle("an undo never ended");
        for machine in &self.machines {
            machine.expect_in_service(&self.shared.store);
        }
        self.destroy_all();
    }

    fn settle(&mut self, failure: &str) {
        let mut quiet = 0;
        for _ in 0..SETTLE_SECONDS {
            self.pass_one_second();
            let is_quiet = self.gates.is_empty() && self.machines.iter().all(Machine::is_at_rest);
            quiet = if is_quiet { quiet + 1 } else { 0 };
            // Long enough for a request to come through a cache.
            if quiet == 20 {
                return;
            }
        }
        panic!("{failure}");
    }

    /// With no fault left, a destroy of every machine at once passes.
    fn destroy_all(&mut self) {
        for machine in self.machines.iter_mut().filter(|machine| machine.power == PowerState::On) {
            let mut gate = Gate::drain(machine, Kind::Terminate, false, &mut self.shared);
            gate.must_pass = true;
            self.gates.push(gate);
        }
        self.settle("the last destroy never ended");
    }

    fn pass_one_second(&mut self) {
        let start = self.shared.now;
        for machine in &mut self.machines {
            self.shared.now = start;
            machine.run_until(start + seconds(1), &mut self.shared);
        }
        self.shared.now = start + seconds(1);
        for machine in &mut self.machines {
            machine.poll(&mut self.shared);
            if machine.is_waiting() {
                machine.evidence.note_wait(self.shared.now);
            }
        }
        self.serve_slots();
        if self.shared.is_healed {
            // Of gates that post within one second, the last wins. That one always loses is a fault too.
            self.shared.rng.shuffle(&mut self.gates);
        }
        self.gates.retain_mut(|gate| {
            let machine = &mut self.machines[gate.machine];
            machine.evidence.note_gate(self.shared.now);
            let Some(verdict) = gate.step(machine, &mut self.shared) else { return true };
            let passed = matches!(verdict, Verdict::Drained(_) | Verdict::DrainedAndOff(_));
            assert!(passed || !gate.must_pass, "a healthy machine did not get through: {verdict:?}");
            gate.finish(&verdict, machine, &mut self.shared);
            false
        });
    }
}
