//! Finds a plan that runs one gate of a machine and leaves it with another, so that the machine would drain and stay.
//!
//! That comes of a renamed block, of `count` indexes that shift, or of an apply that ended between the create of a gate
//! and the delete of the one that it replaces.

use std::collections::HashMap;

use crate::plugin::messages::Diagnostic;

#[derive(Clone, PartialEq)]
pub struct Machine {
    pub server_id: String,
    pub name: String,
    /// The gate's flags, which tell machines of one name apart, as in two regions or groups.
    pub flags: Vec<(&'static str, String)>,
}

impl Machine {
    /// A flag that only one of them gives may be what the other finds in its environment.
    fn may_be(&self, other: &Self) -> bool {
        let differs = |(flag, value): &(_, _)| other.flags.iter().any(|it| it.0 == *flag && it.1 != *value);
        self.name == other.name && !self.flags.iter().any(differs)
    }
}

/// Machines by their `server_id`.
#[derive(Default)]
struct Machines(HashMap<String, Vec<Machine>>);

impl Machines {
    /// Returns whether the machine is new.
    fn insert(&mut self, machine: &Machine) -> bool {
        let same_id = self.0.entry(machine.server_id.clone()).or_default();
        let is_new = !same_id.contains(machine);
        same_id.extend(is_new.then(|| machine.clone()));
        is_new
    }

    fn may_have(&self, machine: &Machine) -> bool {
        self.0.get(&machine.server_id).is_some_and(|same_id| same_id.iter().any(|it| it.may_be(machine)))
    }
}

/// The machines of the gates planned so far. Terraform plans them in any order, so the second of a pair gives the error.
#[derive(Default)]
pub struct PlannedGates {
    in_state: Machines,
    staying: Machines,
    draining: Machines,
}

impl PlannedGates {
    pub fn add_in_state(&mut self, machine: &Machine) {
        self.in_state.insert(machine);
    }

    pub fn add_staying(&mut self, machine: &Machine) -> Option<Diagnostic> {
        (self.staying.insert(machine) && self.draining.may_have(machine)).then(|| conflict(machine))
    }

    pub fn add_draining(&mut self, machine: &Machine) -> Option<Diagnostic> {
        (self.draining.insert(machine) && self.staying.may_have(machine)).then(|| conflict(machine))
    }

    /// The warning for a new gate of a machine that has one, which is all that a provider sees of a tainted gate.
    /// Terraform drops it from the plan of a `-replace`.
    pub fn check_created(&self, machine: &Machine) -> Option<Diagnostic> {
        let Machine { server_id, name, .. } = machine;
        let advice = format!(
            "It has a gate, and the plan creates one. If that replaces a tainted one, the old gate \
             drains the machine. If the server stays, apply with LAMEDUCK_SKIP={server_id}."
        );
        let is_unannounced = self.in_state.may_have(machine) && !self.draining.may_have(machine);
        is_unannounced.then(|| Diagnostic::warning(format!("Machine {name} may drain"), advice))
    }
}

/// A destroy begins with an ordinary plan, to refresh, and a provider cannot tell that from any other.
fn conflict(Machine { server_id, name, .. }: &Machine) -> Diagnostic {
    let advice = format!(
        "The plan deletes one gate and keeps or creates another with the same `server_id`. If the server stays, add a \
         `moved` block, or plan and apply with LAMEDUCK_SKIP={server_id}. If it is being replaced, drain the old one \
         before you skip it. If this is a destroy, give -refresh=false instead."
    );
    Diagnostic::error(format!("Machine {name} has two gates"), advice)
}
