//! The most machines that can be out of service at the same time. It may overstate that, and never understates it.
//!
//! A machine is out of service from its drain, or its undrained end, until its replacement exists. One that is removed
//! for good, or whose replacement is created first, counts only while it goes.

use std::collections::HashSet;

use super::attributes::IMAGE;
use super::document::Plan;
use super::gates::{Gate, SkipReason, is_server_type, servers, unmatched};
use super::objects::{Action, Object};
use super::providers::Providers;
use super::restarts::RESTARTING;
use super::{Options, overlap};

/// The worst moment of an apply.
pub struct Outage {
    /// How many machines can be out of service then.
    pub machines: usize,
    /// The addresses of all that the apply takes out of service: a machine's gate if that runs, or else the machine.
    pub addresses: Vec<String>,
}

/// For how long the apply takes a machine out of service.
#[derive(Clone, Copy, PartialEq)]
enum Span {
    /// While it goes, since its replacement exists by then.
    WhileReplaced,
    /// While it goes, unless a machine that the plan creates under another address is its replacement.
    WhileRemoved,
    /// Until some later point, which Terraform does not wait for before it takes the next machine.
    Open,
}

impl Span {
    /// The span of a machine or a gate that is destroyed.
    fn of(object: &Object) -> Self {
        match object.action {
            Action::ReplacedCreateFirst => Self::WhileReplaced,
            Action::Deleted if object.state.deposed_key.is_some() => Self::WhileReplaced,
            Action::Deleted => Self::WhileRemoved,
            _ => Self::Open,
        }
    }
}

/// One machine that the apply takes out of service.
struct Loss<'a> {
    subject: &'a Object<'a>,
    span: Span,
    /// The gate that drains it, if one is sure to.
    gate: Option<&'a Gate<'a>>,
}

pub fn worst_case<'a>(plan: &'a Plan, objects: &'a [Object<'a>], gates: &'a [Gate<'a>], options: &Options) -> Outage {
    let mut losses = losses(objects, gates);
    let providers = Providers::of(plan);
    // A kept machine stays drained, and Terraform goes on to the next gate. Only `max_concurrent` stops its group there.
    let is_kept = |gate: &&Gate| gate.argument("keep") == true;
    for loss in &mut losses {
        if loss.gate.filter(is_kept).is_some_and(|gate| overlap::limit_of(gate, &providers, options).is_none()) {
            loss.span = Span::Open;
        }
    }
    let (open, brief): (Vec<&Loss>, Vec<&Loss>) = losses.iter().partition(|loss| loss.span == Span::Open);

    let draining = overlap::at_once(brief.iter().filter_map(|loss| loss.gate), &providers, options);
    let undrained = brief.iter().filter(|loss| loss.gate.is_none()).count();
    let kept = overlap::at_once(brief.iter().filter_map(|loss| loss.gate).filter(is_kept), &providers, options);
    let going_at_once = (draining + undrained).min(options.parallelism().saturating_add(kept));

    // Under a new key or name, a replacement looks like a removal and an unrelated new machine, in no set order.
    let removed = brief.iter().filter(|loss| loss.span == Span::WhileRemoved).count();
    let renamed = removed.min(new_machines(plan));

    Outage {
        machines: open.len() + (going_at_once + renamed).min(brief.len()),
        addresses: losses.iter().map(|loss| loss.subject.label()).collect(),
    }
}

fn losses<'a>(objects: &'a [Object<'a>], gates: &'a [Gate<'a>]) -> Vec<Loss<'a>> {
    let mut losses: Vec<Loss> = gates.iter().filter_map(through_gate).collect();
    let drained: HashSet<_> = losses.iter().filter_map(|loss| Some(loss.gate?.server?.key())).collect();
    let undrained = servers(objects, gates).filter(|server| !drained.contains(&server.key()));
    let disrupted = undrained.filter(|server| server.action.destroys() || is_stopped_in_place(server));
    losses.extend(disrupted.map(|server| Loss { subject: server, span: Span::of(server), gate: None }));
    losses
}

/// The loss that a gate causes, or that only the gate shows since its server was not found.
fn through_gate<'a>(gate: &'a Gate<'a>) -> Option<Loss<'a>> {
    let destroyed_server = gate.server.filter(|server| server.action.destroys());
    if let Some(skip) = gate.skip {
        // A `removed` block, which the plan does not show, may drain a server that stays.
        let may_run = skip == SkipReason::BlockRemoved && destroyed_server.is_none();
        let is_unknown = gate.server.is_none() || (gate.is_doubtful && destroyed_server.is_none());
        let may_lose_server = is_unknown && gate.destroyed_dependency.is_some();
        return (may_run || may_lose_server).then_some(Loss { subject: gate.object, span: Span::Open, gate: None });
    }
    let span = match (Span::of(gate.object), destroyed_server.map(Span::of)) {
        (Span::Open, _) => Span::Open,
        (Span::WhileReplaced, None) if gate.server.is_none() => Span::WhileReplaced,
        // It is drained, and this apply neither removes nor replaces it.
        (_, None) => Span::Open,
        // A gate that is only deleted does not wait for its server's replacement.
        (Span::WhileRemoved, Some(Span::WhileReplaced)) => Span::Open,
        (_, Some(of_server)) => of_server,
    };
    Some(Loss { subject: gate.object, span, gate: Some(gate) })
}

pub fn is_stopped_in_place(server: &Object) -> bool {
    let Some(change) = server.change else { return false };
    let differs =
        |name: &&str| server.state.values.get(name) != change.after.get(name) || change.after_unknown.marks(name);
    change.actions == ["update"] && IMAGE.iter().chain(RESTARTING.iter().map(|(name, _)| name)).any(differs)
}

/// How many machines the plan adds, going by its new servers or its new gates.
fn new_machines(plan: &Plan) -> usize {
    let created = || plan.resource_changes.iter().filter(|entry| entry.change.actions == ["create"]);
    let servers = created().filter(|entry| is_server_type(&entry.kind)).count();
    servers.max(created().filter(|entry| entry.is_gate()).count())
}

/// The servers that are stopped in place and have a gate, or may have one whose server was not found.
pub fn restarted<'a>(objects: &'a [Object<'a>], gates: &[Gate<'a>]) -> Vec<&'a Object<'a>> {
    let gated: HashSet<_> = gates.iter().filter_map(|gate| Some(gate.server?.key())).collect();
    let suspects: HashSet<_> = unmatched(gates).flat_map(|gate| &gate.object.state.depends_on).collect();
    let has_gate = |it: &&Object| gated.contains(&it.key()) || suspects.contains(&it.block);
    servers(objects, gates).filter(|it| is_stopped_in_place(it)).filter(has_gate).collect()
}
