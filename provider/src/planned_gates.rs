//! Finds a plan that runs one gate of a machine and leaves it with another, so that the machine would drain and stay.
//!
//! That comes of a renamed block, of `count` indexes that shift, or of an apply that ended between the create of a gate
//! and the delete of the one that it replaces.

use std::collections::HashSet;

use crate::plugin::messages::Diagnostic;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Machine {
    pub server_id: String,
    pub name: String,
    /// Tells machines of one name apart, as in two regions or groups.
    pub place: String,
}

/// The machines of the gates planned so far. Terraform plans them in any order, so the second of a pair gives the error.
#[derive(Default)]
pub struct PlannedGates {
    staying: HashSet<Machine>,
    draining: HashSet<Machine>,
}

impl PlannedGates {
    pub fn add_staying(&mut self, machine: Machine) -> Option<Diagnostic> {
        (self.staying.insert(machine.clone()) && self.draining.contains(&machine)).then(|| conflict(&machine))
    }

    pub fn add_draining(&mut self, machine: Machine) -> Option<Diagnostic> {
        (self.draining.insert(machine.clone()) && self.staying.contains(&machine)).then(|| conflict(&machine))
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
