//! What is wrong with a plan, and the fix.

use std::collections::HashSet;

use lameduck_core::text;

use super::attributes::IMAGE;
use super::availability::Outage;
use super::gates::{Form, Gate, SkipReason, servers};
use super::objects::{Action, Object};
use super::{Finding, Options, Severity};

fn warning(rule: &'static str, object: &Object, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { severity: Severity::Warning, rule, address: object.label(), message: message.into(), fix: fix.into() }
}

fn error(rule: &'static str, object: &Object, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { severity: Severity::Error, ..warning(rule, object, message, fix) }
}

/// The object's address, quoted for a shell.
fn quoted(object: &Object) -> String {
    format!("'{}'", object.state.address.replace('\'', r"'\''"))
}

fn verb(server: &Object) -> &'static str {
    if server.action == Action::Deleted { "deleted" } else { "replaced" }
}

pub fn for_gate(gate: &Gate, options: &Options) -> Option<Finding> {
    let finding = match (gate.server, gate.skip) {
        (None, None) => unknown_server(gate),
        (None, Some(skip)) => skipped_without_server(gate, skip)?,
        (Some(server), Some(skip)) if server.action.destroys() => undrained(gate, server, skip),
        (Some(server), Some(SkipReason::BlockRemoved)) => maybe_removed(gate, server),
        (Some(_), Some(skip)) if gate.is_doubtful => skipped_without_server(gate, skip)?,
        (Some(_), Some(_)) => return None,
        (Some(server), None) if !server.action.destroys() => server_stays(gate, server),
        (Some(server), None) => drained(gate, server)?,
    };
    let allowed = [Some(gate.object), gate.server].into_iter().flatten().any(|object| object.is_within(&options.allow));
    Some(if allowed { Finding { severity: Severity::Warning, ..finding } } else { finding })
}

fn undrained(gate: &Gate, server: &Object, skip: SkipReason) -> Finding {
    let (rule, cause, fix) = explain(gate, skip);
    error(rule, server, format!("is {} undrained: its gate {} {cause}", verb(server), gate.object.label()), fix)
}

/// The rule, the cause and the fix for a gate that does not run.
fn explain(gate: &Gate, skip: SkipReason) -> (&'static str, &'static str, String) {
    let address = quoted(gate.object);
    match skip {
        SkipReason::NotPlanned => {
            ("targeted", "is left out of the plan", format!("plan without -target, or add -target={address}"))
        }
        SkipReason::NotDestroyed => (
            "not_replaced",
            "is not destroyed with it",
            match gate.form {
                Form::Module => "put the server's `id` in the gate's `triggers_replace`, in an apply of its own",
                Form::Provider => "set `server_id` to a reference to the server's `id`",
            }
            .to_owned()
                + &format!("; for this once, plan with -replace={address}"),
        ),
        SkipReason::Forgotten => {
            ("forgotten", "is only forgotten", "set `destroy = true` in its `removed` block".into())
        }
        SkipReason::Disabled => {
            ("disabled", "has `enabled = false` in the state", "apply `enabled = true` on its own first".into())
        }
        SkipReason::Tainted => (
            "tainted",
            "is tainted, so Terraform skips its provisioner",
            format!("run `terraform untaint {address}`, and plan again"),
        ),
        SkipReason::BlockRemoved => (
            "block_removed",
            "has lost its provisioner along with its block",
            format!(
                "put the block back and lower its `count` or `for_each` instead; if a `removed` block has the provisioner, \
                 pass --removed {address}"
            ),
        ),
        SkipReason::CreateBeforeDestroy => (
            "create_before_destroy",
            "has or inherits `create_before_destroy`, so Terraform skips its provisioner",
            "remove that from the gate and from whatever depends on it, or use the provider's `lameduck_gate`".into(),
        ),
    }
}

fn server_stays(gate: &Gate, server: &Object) -> Finding {
    let address = quoted(gate.object);
    let fix = match (gate.object.action, gate.form) {
        _ if gate.object.state.tainted => format!("run `terraform untaint {address}`, and plan again"),
        (Action::Deleted, Form::Provider) => "apply `enabled = false` on its own first, then remove the gate".into(),
        (Action::Deleted, Form::Module) => format!("remove the gate with `terraform state rm {address}`"),
        _ => {
            format!("keep its server id known and unchanged, or drop the old gate with `terraform state rm {address}`")
        }
    };
    let message = format!("is {}, which drains {} though that stays", verb(gate.object), server.label());
    error("server_stays", gate.object, message, format!("{fix}; a gate that was renamed needs a `moved` block"))
}

/// Checks a gate that runs and whose server is destroyed.
fn drained(gate: &Gate, server: &Object) -> Option<Finding> {
    let label = gate.object.label();
    if !gate.object.depends_on(server) {
        let message = format!("is {} without waiting for its gate {label}, which does not depend on it", verb(server));
        return Some(error(
            "unordered",
            server,
            message,
            "give the gate a reference to the server's `id`, and apply that, or any `moved` block, by itself first",
        ));
    }
    if gate.has_old_azure_address() {
        let message = format!("has moved, so its gate {label} would not find it");
        return Some(error(
            "moved",
            server,
            message,
            "give the gate the server's new `id` as its `name`, and apply that by itself first",
        ));
    }
    if let Some(name) = gate.name_shared_with_replacement() {
        let message = format!("and its replacement are both named {name}, so {label} cannot tell which to drain");
        let fix = "give each machine a fleet `name` of its own, or keep its key and do without `create_before_destroy`";
        return Some(error("same_name", server, message, fix));
    }
    if gate.argument("keep") == true {
        let fix = format!("once a person has checked it, apply with LAMEDUCK_RELEASE={}", gate.machine);
        return Some(warning(
            "kept",
            server,
            format!("will be drained and then kept, since {label} has `keep = true`"),
            fix,
        ));
    }
    (server.action == Action::ReplacedCreateFirst && gate.object.action == Action::Replaced).then(|| {
        let message = "is drained before its replacement exists, in spite of `create_before_destroy`";
        warning(
            "drained_first",
            server,
            message,
            "use the provider's `lameduck_gate`, with `create_before_destroy` too",
        )
    })
}

/// Checks a gate that runs and whose server was not found.
fn unknown_server(gate: &Gate) -> Finding {
    if gate.is_succeeded_with_same_id() {
        let message = format!("drains {}, though the gate that replaces it has the same server", gate.machine);
        return error("server_stays", gate.object, message, format!("apply with LAMEDUCK_SKIP={}", gate.machine));
    }
    if let Some(name) = gate.name_shared_with_replacement() {
        let message = format!("could drain a new {name}, since the old machine of that name is not in this state");
        let fix = match gate.object.state.deposed_key {
            Some(_) => format!("if the old one is gone, apply with LAMEDUCK_SKIP={}", gate.machine),
            None => format!("if the old one is gone, run `terraform state rm {}`", quoted(gate.object)),
        };
        return error("same_name", gate.object, message, fix);
    }
    let has_unknown_id = gate.object.change.is_some_and(|change| change.after_unknown.marks_server_id());
    if has_unknown_id && !gate.gets_new_id {
        let message = format!("drains {}, though its next server id is unknown and may be the same", gate.machine);
        let fix = "apply what that id depends on first, with -target, so that the plan knows it; if the machine is \
                   meant to go, give the gate to --allow";
        return error("server_stays", gate.object, message, fix);
    }
    let message = format!("drains {}, which is not in this state", gate.machine);
    warning("unknown_server", gate.object, message, "make sure that the machine is gone, or meant to go")
}

/// Checks a gate that does not run and whose server was not found for certain.
fn skipped_without_server(gate: &Gate, skip: SkipReason) -> Option<Finding> {
    let going = gate.destroyed_dependency?;
    // A gate that goes together with what it depends on was meant to run.
    if gate.object.action.destroys() {
        let (rule, cause, fix) = explain(gate, skip);
        let message = format!("{cause}, and its machine {} could be one of {}, which goes", gate.machine, going.block);
        return Some(error(rule, gate.object, message, fix));
    }
    let message = format!("does not run, and {} could be its machine {}", going.label(), gate.machine);
    Some(warning(
        "unknown_server",
        gate.object,
        message,
        "give the gate the server's `id`, so that this can be checked",
    ))
}

fn maybe_removed(gate: &Gate, server: &Object) -> Finding {
    let message =
        format!("leaves {} with no gate, and drains it if a `removed` block has the provisioner", server.label());
    warning("gate_dropped", gate.object, message, "make sure that there is no such block")
}

/// Warns of a change in place that stops the server. For a new image OpenStack providers rebuild it, which wipes its disk.
pub fn for_restarted(server: &Object) -> Finding {
    let after = |name: &str| server.change.and_then(|change| change.after.text(name));
    let changes = |name: &&str| server.text(name).is_some() && after(name) != server.text(name);
    let replace = format!("plan with -replace={}, or use `replace_triggered_by`", quoted(server));
    if IMAGE.iter().any(changes) {
        warning("rebuilt", server, "gets another image in place, for which no gate runs", replace)
    } else {
        let fix = format!("drain it first with `lameduck gate --kind stop --then hold`, or {replace}");
        warning("restarted", server, "may be stopped for a change in place, for which no gate runs", fix)
    }
}

/// Warns of each server that is destroyed and has no gate.
pub fn for_ungated<'a>(objects: &'a [Object<'a>], gates: &[Gate<'a>]) -> Vec<Finding> {
    let guarded: HashSet<_> = gates.iter().filter_map(|gate| Some(gate.server?.key())).collect();
    let going = servers(objects, gates).filter(|server| server.action.destroys());
    let finding = |server: &Object| {
        let message = format!("is {}, and the state has no gate for it", verb(server));
        warning("no_gate", server, message, "if it should drain, add a gate in an apply of its own first")
    };
    going.filter(|server| !guarded.contains(&server.key())).map(finding).collect()
}

/// Checks `--max-unavailable`.
pub fn for_outage(outage: &Outage, at_once: usize, options: &Options) -> Option<Finding> {
    let limit = options.max_unavailable?;
    let (rule, message, fix) = if at_once > limit {
        let fix = "replace fewer at a time, or give `lameduck_gate` a `max_concurrent` in an apply of its own first; \
                   it counts only within one provider configuration, which with OpenTofu must have no `alias`";
        ("too_many", format!("{} can be draining at once", text::count(at_once, "machine")), fix)
    } else if outage.machines > limit {
        let fix =
            "replace fewer at a time, or give every server a `lameduck_gate` and use `create_before_destroy` on both";
        ("all_out", format!("{} can be out of service at once", text::count(outage.machines, "machine")), fix)
    } else {
        return None;
    };
    Some(Finding {
        severity: Severity::Error,
        rule,
        address: outage.addresses.join(", "),
        message: format!("{message}; --max-unavailable is {limit}"),
        fix: fix.into(),
    })
}
