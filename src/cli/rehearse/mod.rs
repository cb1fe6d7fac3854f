//! `lameduck rehearse`: drains, undoes and reports, with steady requests throughout if there is a URL.

mod drainer;
mod findings;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use drainer::Drainer;
use findings::{Findings, Times};
use futures_util::future::select_all;
use lameduck_core::protocol::{Kind, Report, RunState};
use lameduck_remote::net::http::Tls;
use lameduck_remote::values::{ConfigPath, Period};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep};
use tracing::level_filters::LevelFilter;
use url::Url;

use super::live::LiveView;
use super::load::{self, Load};
use super::{Exit, Global, Outcome, failed, no_verdict, usage};
use crate::config::Config;
use crate::host::logging;
use crate::host::trust::Trust;

const POLL: Duration = Duration::from_millis(100);
/// How long requests are sent before the drain, and after the undo.
const MARGIN: Duration = Duration::from_secs(1);
/// What a terminal or `kill` ends a process with. Each leads to the undo instead.
const ENDING_SIGNALS: [SignalKind; 4] =
    [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Send GET requests here throughout, usually to the load balancer
    #[arg(long)]
    url: Option<Url>,
    /// How many requests to send each second
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1000), requires = "url")]
    rate: u32,
    /// PEM certificates to trust for --url, instead of the system's
    #[arg(long, value_name = "FILE", requires = "url")]
    ca_file: Option<PathBuf>,
    /// How long the machine stays drained while requests go on
    #[arg(long, value_name = "DURATION", default_value = "2s", requires = "url")]
    hold: Period,
    /// Whose steps to run [default: stop, or reboot if the config counts a stop as final]
    #[arg(long, value_parser = ["stop", "reboot"])]
    kind: Option<String>,
    /// Also run the steps that have no undo, and leave them done
    #[arg(long)]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args, global: Global) -> Outcome {
    logging::for_foreground_run(LevelFilter::OFF);
    let config = Config::load(&global.config, Trust::Person).map_err(usage)?;
    let is_reboot = args.kind.as_deref().map_or(config.plan.poweroff_is_final, |kind| kind == "reboot");
    let kind = if is_reboot { Kind::Reboot } else { Kind::Stop };
    require_harmless(&config, kind, args.force).map_err(usage)?;
    let mut signals = ENDING_SIGNALS.into_iter().map(signal).collect::<Result<Vec<_>, _>>().map_err(failed)?;
    let mut drainer = Drainer::choose(&config).await.map_err(usage)?;

    let (tls, load_began) = (Tls { ca_file: args.ca_file.map(ConfigPath), ..Tls::default() }, Instant::now());
    let mut load = args.url.map(|url| Load::start(url, &tls, args.rate)).transpose().map_err(usage)?;
    if let Some(load) = &load {
        let baseline = until_signal(&mut signals, require_working(load)).await;
        if let Err(error) = baseline.unwrap_or_else(|| Err(anyhow!("interrupted, so nothing was drained"))) {
            if args.json {
                let samples = load.samples();
                super::print_json(
                    &serde_json::json!({ "requests": samples.len(), "failed": load::failures(&samples), "drained": false }),
                );
            }
            return Err(failed(error));
        }
    }

    let (mut live, drain_began) = (LiveView::new(args.json), Instant::now());
    drainer.begin(kind).await.map_err(no_verdict)?;
    let has_ended = |report: &Report| report.ended.is_some() || report.state == RunState::Cancelled;
    let mut was_interrupted = until_signal(&mut signals, follow(&drainer, &mut live, has_ended)).await.is_none();
    let (drain, verdict) = (drainer.report().await.map_err(no_verdict)?, Instant::now());
    if load.is_some() && !was_interrupted {
        was_interrupted = until_signal(&mut signals, sleep(args.hold.0)).await.is_none();
    }

    let undo_began = Instant::now();
    drainer.end().await.map_err(no_verdict)?;
    // Signals are ignored from here on, so that a second Ctrl-C cannot leave the machine half drained.
    let is_over = |report: &Report| report.ended.is_some() || report.state != RunState::Cancelled;
    let undo = follow(&drainer, &mut live, is_over).await.map_err(no_verdict)?;
    let undone = Instant::now();
    drainer.settle().await;
    if let Some(load) = &mut load {
        let finish = async {
            sleep(MARGIN).await;
            load.finish().await;
        };
        was_interrupted |= until_signal(&mut signals, finish).await.is_none();
    }

    live.clear();
    let times = Times { load: load_began, drain: drain_began, verdict, undo: undo_began, undone, end: Instant::now() };
    let findings = Findings::new(&times, &load.map(|load| load.samples()).unwrap_or_default(), drain, undo);
    if args.json {
        super::print_json(&findings);
    } else {
        say!("{}", findings.render());
    }
    let has_passed = findings.drained && findings.restored && findings.failed == 0 && !was_interrupted;
    Ok(if has_passed { Exit::Success } else { Exit::Failed })
}

/// Refuses a plan whose steps for `kind` would leave something behind.
fn require_harmless(config: &Config, kind: Kind, is_forced: bool) -> Result<()> {
    ensure!(config.plan.kind_for(kind) == kind, "with `poweroff_is_final`, a stop is a terminate; use --kind reboot");
    let wanted = || config.steps.iter().zip(&config.plan.steps).filter(|(_, rules)| rules.runs_for(kind));
    if let Some((step, _)) = wanted().find(|(step, _)| step.action.irreversible()) {
        bail!(
            "step `{}` is irreversible, and its `when` has it run for a {kind}; a rehearsal runs no such step",
            step.name
        );
    }
    let lasting: Vec<String> =
        wanted().filter(|(_, rules)| rules.lasting).map(|(step, _)| format!("`{}`", step.name)).collect();
    ensure!(
        lasting.is_empty() || is_forced,
        "there is no undo for {}; add one (`undo = \"true\"` if nothing needs undoing), or use --force",
        lasting.join(", ")
    );
    Ok(())
}

/// Fails if a request fails before anything has been drained.
async fn require_working(load: &Load) -> Result<()> {
    sleep(MARGIN).await;
    while load.samples().is_empty() {
        sleep(POLL).await;
    }
    let samples = load.samples();
    // A balancer often sends the redirect itself, so such requests would pass whatever the machine does.
    ensure!(
        !samples.iter().any(|sample| sample.is_redirect),
        "the URL answers with a redirect, so nothing was drained; give the address that it leads to"
    );
    match samples.iter().find_map(|sample| sample.error.as_ref()) {
        Some(error) => bail!("{} before the drain, so nothing was drained: {error}", load::tally(&samples)),
        None => Ok(()),
    }
}

/// Shows the run until `is_done` accepts a report, and returns that.
async fn follow(drainer: &Drainer, live: &mut LiveView, is_done: impl Fn(&Report) -> bool) -> Result<Arc<Report>> {
    loop {
        let report = drainer.report().await?;
        live.show(report.clone());
        if is_done(&report) {
            return Ok(report);
        }
        live.during(sleep(POLL)).await;
    }
}

/// Returns `None` if a signal comes first.
async fn until_signal<T>(signals: &mut [Signal], work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        result = work => Some(result),
        _ = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))) => None,
    }
}
