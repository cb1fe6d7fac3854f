//! Runs the guard's drain: through the agent while that is running, and in its place if it is not.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lameduck_core::drain::Notice;
use lameduck_core::protocol::Report;

use super::control::{Connection, ControlRequest, Refused, Update};
use super::{Agent, InstanceLock};
use crate::host::clock;
use crate::shutdown::stop_phase;

/// How long an agent may keep the instance lock without replying. Its watchdog should end it sooner.
const UNANSWERED_LIMIT: Duration = Duration::from_secs(60);
/// How often the guard repeats a notice that the run has not kept.
const MOST_REPEATS: u32 = 8;
const LOCK_POLL: Duration = Duration::from_millis(100);

/// Drains for `notice`, and returns the last report once the shutdown may go on.
pub async fn drain_for_shutdown(config_path: &Path, mut notice: Notice) -> Result<Arc<Report>> {
    let (mut last_reply_at, mut repeats) = (clock::now(), 0);
    loop {
        if let Some(lock) = InstanceLock::take()? {
            tracing::warn!("the agent is not running, so the guard drains");
            return drain_alone(lock, config_path, notice).await;
        }
        let ended = drain_through_agent(&notice, || last_reply_at = clock::now()).await;
        // Another shutdown may have taken the place of the first.
        let current = stop_phase::current_kind().await;
        let coming = if ended.is_ok() && current.is_none() { stop_phase::coming_kind().await } else { current };
        if ended.is_ok() {
            last_reply_at = clock::now();
        }
        let kind = coming.unwrap_or(notice.kind);
        // A report from before a shutdown that has been waited for says nothing of it.
        let is_same = std::mem::replace(&mut notice.kind, kind) == kind && coming == current;
        match ended {
            // The run has taken a shutdown between the two for a reboot.
            Ok(report) if is_same && Some(report.kind) < coming && repeats < MOST_REPEATS => repeats += 1,
            Ok(report) if is_same => return Ok(report),
            Err(error) if error.is::<Refused>() || clock::now() > last_reply_at + UNANSWERED_LIMIT => {
                bail!("{error:#}")
            }
            Ok(_) | Err(_) => {}
        }
        tokio::time::sleep(LOCK_POLL).await;
    }
}

async fn drain_through_agent(notice: &Notice, mut on_update: impl FnMut()) -> Result<Arc<Report>> {
    let mut agent = Connection::open(&ControlRequest::Notice(notice.clone())).await?;
    loop {
        match agent.reply().await? {
            Update { report: Some(report), settled: true } => return Ok(report),
            _ => on_update(),
        }
    }
}

async fn drain_alone(lock: InstanceLock, config_path: &Path, notice: Notice) -> Result<Arc<Report>> {
    let agent = Agent::start(lock, config_path, true).await?;
    let ended = stop_phase::hold(&agent.handle.runner, notice, stop_phase::coming_kind).await?;
    ended.report.context("the run left no report")
}
