//! Finds a plan that deletes one gate of a machine and keeps another, so that the machine would drain and stay.
//!
//! An apply leaves such a pair if it ends between the create of a gate and the delete of the one that it replaces.

use crate::gate::Gate;
use crate::plugin::messages::Diagnostic;

/// The gates planned so far. Terraform plans them in any order, so the second of a pair gives the error.
#[derive(Default)]
pub struct PlannedGates {
    staying: Vec<Gate>,
    draining: Vec<Gate>,
}

impl PlannedGates {
    pub fn add_staying(&mut self, gate: Gate) -> Option<Diagnostic> {
        let error = conflict(&gate, &self.draining);
        self.staying.push(gate);
        error
    }

    pub fn add_draining(&mut self, gate: Gate) -> Option<Diagnostic> {
        let error = conflict(&gate, &self.staying);
        self.draining.push(gate);
        error
    }
}

fn conflict(gate: &Gate, others: &[Gate]) -> Option<Diagnostic> {
    others.iter().find(|other| other.takes_id_of(gate) && other.address == gate.address)?;
    let advice = format!(
        "The plan deletes one gate and keeps another with the same `server_id`. If the server stays, plan and apply \
         with LAMEDUCK_SKIP={}. If it is being replaced, drain the old one first.",
        gate.server_id
    );
    Some(Diagnostic::error(format!("Machine {} has two gates", gate.name()), advice))
}
