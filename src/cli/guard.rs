//! `lameduck guard`: what the guard unit runs when it is stopped. It drains if the machine is shutting down.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use lameduck_remote::retry;

use super::{Exit, Global, Outcome, failed};
use crate::agent;
use crate::host::logging;
use crate::shutdown::stop_phase;

/// How long to wait for PID 1 to answer. It is long enough for a `daemon-reexec`.
const SYSTEMD_TIMEOUT: Duration = Duration::from_secs(120);
/// The guard's own watchdog, equal to the agent's `WatchdogSec=`. systemd offers none to an `ExecStop=` command.
const WATCHDOG_SECONDS: u32 = 60;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// This process has the agent's variables already.
    #[arg(long, hide = true)]
    adopted: bool,
}

pub async fn run(args: Args, global: Global) -> Outcome {
    logging::for_service();
    tokio::task::spawn_local(die_if_stuck());
    if !args.adopted
        && let Err(error) = adopt_agents_variables()
    {
        tracing::warn!("going on without the agent's variables: {error:#}");
    }
    let result = tokio::time::timeout(SYSTEMD_TIMEOUT, retry::while_transient(stop_phase::notice, |_| {})).await;
    let notice = result.context("systemd does not answer").flatten();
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

/// Starts this process anew with the agent's variables, if it lacks any. With threads it cannot safely set its own.
fn adopt_agents_variables() -> anyhow::Result<()> {
    let variables = agent::variables::lacking();
    if variables.is_empty() {
        return Ok(());
    }
    let arguments = std::env::args_os().skip(1);
    Err(Command::new(std::env::current_exe()?).args(arguments).arg("--adopted").envs(variables).exec().into())
}

/// Lets SIGALRM end the process if its thread blocks, as on a mount that hangs. No deadline could fire then.
async fn die_if_stuck() {
    loop {
        nix::unistd::alarm::set(WATCHDOG_SECONDS);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
