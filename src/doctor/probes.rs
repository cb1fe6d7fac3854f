//! Reaches each step's server, callback, cloud and store with its credentials.

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt, stream};

use super::{Finding, Level, PATIENCE, patiently};
use crate::config::{Config, Trust};
use crate::drain::StepRules;
use crate::steps::{Context, Step};
use crate::text;

const AT_ONCE: usize = 16;

type Probe<'a> = LocalBoxFuture<'a, Option<Finding>>;

pub async fn all(config: &Config) -> Vec<Finding> {
    let (mut findings, mut probes) = (Vec::new(), Vec::<Probe<'_>>::new());
    for (step, rules) in config.steps.iter().zip(&config.plan.steps) {
        match step.verify(Trust::Agent) {
            Ok(()) => probes.push(of_step(step, rules).boxed_local()),
            // Even in an optional step, this keeps the agent from starting.
            Err((key, error)) => findings.push(Finding::problem(
                &format!("step {}", step.name),
                format!("{error:#}"),
                format!("correct the step's `{key}`, or what it names; until then the agent cannot start"),
            )),
        }
    }
    if findings.is_empty() && !config.steps.is_empty() {
        let steps = text::count(config.steps.len(), "step");
        findings.push(Finding::ok("scripts", format!("the programs, users and files of {steps} are usable")));
    }
    for (number, callback) in (1..).zip(&config.callbacks) {
        probes.push(reach(format!("callback {number}"), "its [[callback]]".to_owned(), callback.probe()));
    }
    macro_rules! tables {
        ($($key:ident),*) => {$(
            if let Some(table) = &config.settings.$key {
                probes.push(reach(stringify!($key).to_owned(), format!("[{}]", stringify!($key)), table.probe()));
            }
        )*};
    }
    tables!(openstack, aws, azure, gcp, otc_scaling, fleet, metrics);
    findings.extend(stream::iter(probes).buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten());
    findings
}

async fn of_step(step: &Step, rules: &StepRules) -> Option<Finding> {
    let (name, context) = (format!("step {}", step.name), Context::for_probe(step.clone(), PATIENCE));
    match patiently(step.action.probe(&context)).await {
        Ok(found) => Some(Finding::ok(&name, found?)),
        Err(error) => {
            let level = if rules.optional { Level::Warning } else { Level::Problem };
            Some(Finding::new(level, &name, format!("{error:#}"), fix(&format!("the step's `{}`", step.action.key()))))
        }
    }
}

fn reach<'a>(name: String, place: String, probe: impl Future<Output = Result<String>> + 'a) -> Probe<'a> {
    let judge = move |found: Result<String>| match found {
        Ok(found) => Some(Finding::ok(&name, found)),
        Err(error) => Some(Finding::problem(&name, format!("{error:#}"), fix(&place))),
    };
    patiently(probe).map(judge).boxed_local()
}

fn fix(place: &str) -> String {
    format!("correct {place}, or bring up what it names; then run `systemctl reload lameduck`")
}
