use std::time::Duration;

use anyhow::{Context, Result};

use super::{Exit, Global, Outcome, failed};
use crate::drain::{Cause, Notice};
use crate::systemd::Manager;
use crate::{agent, clock, logging, retry};

/// Long enough for PID 1 to come back from a `daemon-reexec`.
const PATIENCE: Duration = Duration::from_secs(120);
/// The same as the agent's `WatchdogSec=`, which systemd does not offer to an `ExecStop=` command.
const WATCHDOG_SECONDS: u32 = 60;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn run(_args: Args, global: Global) -> Outcome {
    logging::for_service();
    tokio::task::spawn_local(die_if_stuck());
    let asked = tokio::time::timeout(PATIENCE, retry::while_transient(shutdown_notice, |_| {})).await;
    let notice = asked.context("systemd does not answer").flatten();
    let Some(notice) =
        notice.context("cannot tell whether this is a shutdown, so nothing is drained").map_err(failed)?
    else {
        return Ok(Exit::Success);
    };
    // The guard has done its work whatever the outcome, which the run itself reports.
    let report = agent::drain_for_shutdown(&global.config, notice).await.map_err(failed)?;
    tracing::info!("the shutdown may go on: {}", report.summary());
    Ok(Exit::Success)
}

/// A file on a mount that hangs can block the one thread, and its deadlines with it. SIGALRM ends the process.
async fn die_if_stuck() {
    loop {
        nix::unistd::alarm::set(WATCHDOG_SECONDS);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn shutdown_notice() -> Result<Option<Notice>> {
    // Nothing is ordered after the guard, so its stop begins with the stop phase, and both limits count from now.
    let began = clock::now();
    let manager = Manager::connect().await?;
    let Some(shutdown) = manager.shutdown().await? else { return Ok(None) };
    let (whole, own) = tokio::join!(manager.shutdown_limit(&shutdown.target), manager.guard_limit());
    let mut notice = Notice::new("guard", Cause::StopPhase, shutdown.kind);
    // A limit that cannot be read is no reason not to drain.
    notice.limit = [whole, own].into_iter().flatten().flatten().min().map(|limit| began + limit);
    Ok(Some(notice))
}
