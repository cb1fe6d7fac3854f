//! `lameduck agent`: runs the daemon.

use anyhow::anyhow;

use super::{Exit, Global, Outcome, failed};
use crate::agent::{Agent, InstanceLock, Signals, variables};
use crate::host::{logging, paths};
use crate::systemd;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn run(_: Args, global: Global) -> Outcome {
    let inherited = systemd::inherit();
    let mut signals = Signals::catch().map_err(failed)?;
    logging::for_service();
    let taken = || failed(anyhow!("another agent is using {}", paths::runtime_dir().display()));
    let lock = InstanceLock::take().map_err(failed)?.ok_or_else(taken)?;
    variables::save().await;
    let agent = Agent::start(lock, &global.config, false).await.map_err(failed)?;
    agent.serve(inherited, &mut signals).await.map_err(failed)?;
    Ok(Exit::Success)
}
