//! Finds, in a Terraform plan, servers that would go undrained and gates that would drain a server that stays.
//!
//! `document` reads the plan, `objects` and `gates` say what it does, `overlap` and `availability` count how
//! much of that can happen at once, and `rules` judges it. `machines` sorts the changes by machine, for a roll.

mod attributes;
mod availability;
mod document;
mod fleet_names;
mod gates;
mod keys;
mod machines;
mod objects;
mod overlap;
mod ownership;
mod providers;
mod restarts;
mod rules;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;

use clap::builder::BoolishValueParser;
pub use document::{Plan, deposed_in_state};
use lameduck_core::text;
pub use machines::{Changes, Machine, Resource, Work};
pub use objects::{is_within, split_keys};
use serde::Serialize;

/// The limit to check, and facts about the apply that a plan does not contain.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Options {
    /// Fail if more than N machines can be out of service at once
    #[arg(long, value_name = "N")]
    pub max_unavailable: Option<usize>,
    /// The -parallelism that the apply will have [default: 10]
    #[arg(long, value_name = "N")]
    pub parallelism: Option<NonZeroUsize>,
    /// The apply will be a teardown, which lifts `max_concurrent`
    #[arg(long, env = "LAMEDUCK_TEARDOWN", value_parser = BoolishValueParser::new())]
    pub teardown: bool,
    /// A gate, or its module, whose `removed` block has the destroy-time provisioner; a plan does not show that
    #[arg(long, value_name = "ADDRESS")]
    pub removed: Vec<String>,
    /// A server, gate or module whose findings are only warnings
    #[arg(long, value_name = "ADDRESS")]
    pub allow: Vec<String>,
    /// Fail on warnings too
    #[arg(long)]
    pub strict: bool,
}

impl Options {
    fn parallelism(&self) -> usize {
        self.parallelism.map_or(10, NonZeroUsize::get)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// The rule's name, which is stable so that programs can match on it.
    pub rule: &'static str,
    pub address: String,
    pub message: String,
    pub fix: String,
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let severity = if self.severity == Severity::Error { "error" } else { "warning" };
        let [address, message, fix] = [&self.address, &self.message, &self.fix].map(|it| text::one_line(it, 2000));
        write!(f, "{severity}: {address}: {message}\n  fix: {fix}")
    }
}

/// The result of checking a plan.
#[derive(Debug, Serialize)]
pub struct Review {
    pub passed: bool,
    /// How many gates are in the state.
    pub gates: usize,
    /// The gates that the apply will run.
    pub drains: Vec<String>,
    /// The most of those that can run at once.
    pub at_once: usize,
    /// The most machines that can be out of service at once.
    pub unavailable: usize,
    pub findings: Vec<Finding>,
}

/// Applies every rule to the plan. Errors come first among the findings.
pub fn review(plan: &Plan, options: &Options) -> Review {
    let objects = objects::from_plan(plan);
    let gates = gates::find(plan, &objects, options);
    let running: Vec<_> = gates.iter().filter(|gate| gate.skip.is_none()).collect();
    let at_once =
        overlap::at_once(running.iter().copied(), &providers::Providers::of(plan), options).min(options.parallelism());
    let outage = availability::worst_case(plan, &objects, &gates, options);

    let mut findings: Vec<_> = gates.iter().flat_map(|gate| rules::for_gate(gate, options)).collect();
    findings.extend(availability::restarted(&objects, &gates).into_iter().map(rules::for_restarted));
    findings.extend(rules::for_ungated(&objects, &gates));
    findings.extend(rules::for_outage(&outage, at_once, options));
    findings.sort_by_key(|finding| finding.severity);
    Review {
        passed: findings.iter().all(|finding| finding.severity == Severity::Warning && !options.strict),
        gates: gates.len(),
        drains: running.iter().map(|gate| gate.object.label()).collect(),
        at_once,
        unavailable: outage.machines,
        findings,
    }
}
