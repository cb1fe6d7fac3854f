//! `lameduck run`: runs the drain in the foreground, without the agent.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use lameduck_core::drain::{Cause, Notice, Run};
use lameduck_core::protocol::{Kind, Report, RunState};
use lameduck_remote::blocking;
use lameduck_remote::values::Period;
use tracing::level_filters::LevelFilter;

use super::foreground::Foreground;
use super::live::LiveView;
use super::{Exit, Global, Outcome, failed, plan, usage};
use crate::agent::Signals;
use crate::config::Config;
use crate::host::identity::host_name;
use crate::host::trust::Trust;
use crate::host::{clock, logging};
use crate::runner::Handle;
use crate::steps::StepAction;

/// How long to wait at the end for a fleet slot, or a place in its queue, to be given back.
const RELEASE_LIMIT: Duration = Duration::from_secs(5);
/// How long past the deadline the result may wait for its reader.
const OUTPUT_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// What is happening to the machine
    #[arg(long, value_enum, default_value = "stop")]
    kind: Kind,
    /// Show what would run, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the last report as JSON
    #[arg(long)]
    json: bool,
    /// Act as if the machine goes in this long, whatever the drain does
    #[arg(long, value_name = "DURATION")]
    deadline: Option<Period>,
    /// The whole cluster is going: take no fleet slot, and leave out `skip_on_teardown` steps
    #[arg(long)]
    teardown: bool,
}

pub async fn run(args: Args, global: Global) -> Outcome {
    let limit = args.deadline.map(|deadline| clock::now() + deadline.0);
    let mut live = LiveView::new(args.json);
    logging::for_foreground_run(if live.redraws() { LevelFilter::OFF } else { LevelFilter::INFO });
    let mut config = load(global, args.deadline).await.map_err(usage)?;
    blocking::protect_this_thread();
    if let Some(rules) = &mut config.plan.fleet {
        rules.release_when_drained = true;
    }
    let cause = if args.deadline.is_some() { Cause::Removal } else { Cause::Asked };
    let notice =
        Notice { limit, teardown: args.teardown, ..Notice::new("run", cause, config.plan.kind_for(args.kind)) };
    if args.dry_run {
        print_dry_run(&config, &notice, args.json);
        return Ok(Exit::Success);
    }

    let nohup = super::signals::runs_under_nohup();
    let mut signals = Signals::catch().map_err(failed)?;
    let commands =
        config.steps.iter().filter(|step| matches!(step.action, StepAction::Run(_) | StepAction::WaitFor(_)));
    live.logged = commands.map(|step| step.name.clone()).collect();
    let local = Foreground::start(&config).await;
    local.runner.notice(notice).await.map_err(failed)?;
    let report = follow(&local.runner, &mut live, &mut signals, nohup).await.map_err(failed)?;
    // A drained run has waited for its release already.
    if report.state != RunState::Drained {
        local.settle(limit.map_or(RELEASE_LIMIT, |limit| limit.since(clock::now()).min(RELEASE_LIMIT))).await;
    }
    let result = live.into_result(&report);
    tokio::select! {
        _ = blocking::run("standard output", move || say!("{result}")) => {}
        () = clock::sleep_until(limit.map(|limit| limit.max(clock::now()) + OUTPUT_GRACE)) => {}
        _ = signals.interrupt.recv() => {}
        _ = signals.terminate.recv() => {}
    }
    for (part, condition) in local.health.conditions().into_iter().filter(|(_, condition)| !condition.ok) {
        warn!("{part}: {}", condition.detail);
    }
    Ok(if report.state == RunState::Drained { Exit::Success } else { Exit::Failed })
}

/// Loads the config. That checks every program and secret, and one on a mount that hangs must not outlast the deadline.
async fn load(global: Global, deadline: Option<Period>) -> Result<Config> {
    let load = move || Config::load(&global.config, Trust::Person);
    match deadline {
        Some(deadline) => blocking::run_within(deadline.0.max(OUTPUT_GRACE), "a file of the config", load).await,
        None => load(),
    }
}

/// Shows the run and handles signals, until the run has settled. With `nohup`, SIGHUP is ignored.
async fn follow(runner: &Handle, live: &mut LiveView, signals: &mut Signals, nohup: bool) -> Result<Arc<Report>> {
    let mut snapshots = runner.watch();
    loop {
        let snapshot = snapshots.borrow_and_update().clone();
        let report = snapshot.report.context("the run left no report")?;
        live.show(report.clone());
        if snapshot.settled {
            return Ok(report);
        }
        tokio::select! {
            changed = live.during(snapshots.changed()) => changed?,
            _ = signals.interrupt.recv(), if report.ended.is_none() => drop(runner.interrupt().await?),
            // SIGTERM and SIGHUP undo nothing. They may come from a shutdown, when nothing should go back into service.
            _ = signals.terminate.recv() => drop(runner.abort().await?),
            _ = signals.reload.recv(), if !nohup => drop(runner.abort().await?),
        }
    }
}

fn print_dry_run(config: &Config, notice: &Notice, json: bool) {
    let (plan, now) = (Arc::new(config.plan.clone()), clock::now());
    let report = Run::dry_run(plan, notice, Timestamp::now(), now).report(&host_name(), None, now);
    if json {
        super::print_json(&report);
    } else {
        say!("Dry run for {}: nothing is changed.", report.kind);
        plan::print(config, Some(&report));
    }
}
