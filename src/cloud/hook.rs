//! When a scaling group's lifecycle hook is held, answered or left alone. A cloud supplies only the calls.

use std::time::Duration;

use anyhow::Result;

use super::sources::Sources;
use crate::health::Health;
use crate::protocol::RunState;
use crate::retry::Backoff;
use crate::runner::Snapshot;

/// For each call: short enough for another try within the shortest hook, which is 30 s.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(8);
const LONGEST_RETRY: Duration = Duration::from_secs(4);

/// What the run, as it stands, wants of the hook.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wish {
    Hold,
    /// `CONTINUE` or `ABANDON`, which both clouds spell alike.
    Answer(&'static str),
}

pub enum Next {
    /// Or sooner, if the wish changes.
    After(Duration),
    Done,
}

/// Calls `act` for as long as the run wants something of the hook behind the events of `source`.
///
/// `part` names it in `status`. It acts on states, so a restarted agent carries on by itself.
pub async fn keep(
    sources: &Sources,
    source: &str,
    part: &str,
    mut act: impl AsyncFnMut(Wish, &Health) -> Result<Next>,
) -> Result<()> {
    // A hook that ended while the agent was down has not given the machine back.
    sources.mark_certain(source);
    let runner = &sources.link.runner;
    let wish = |snapshot: &Snapshot| wish(sources, source, snapshot);
    runner.until(|snapshot| wish(snapshot).is_some()).await?;
    let health = sources.link.health.part(part);
    let mut backoff = Backoff::new(Duration::from_millis(250), LONGEST_RETRY);
    loop {
        let Some(wanted) = wish(&runner.snapshot()) else {
            health.ok("left to time out, since the machine has not drained");
            runner.until(|snapshot| wish(snapshot).is_some()).await?;
            continue;
        };
        let pause = match act(wanted, &health).await {
            // Its last condition stays, for `status`.
            Ok(Next::Done) => return std::future::pending().await,
            Ok(Next::After(pause)) => {
                backoff.reset();
                pause
            }
            Err(error) => {
                health.failing(&error);
                backoff.next_pause()
            }
        };
        if let Ok(changed) = tokio::time::timeout(pause, runner.until(|now| wish(now) != Some(wanted))).await {
            changed?;
        }
    }
}

fn wish(sources: &Sources, source: &str, snapshot: &Snapshot) -> Option<Wish> {
    sources.in_run(source, snapshot).next()?;
    match snapshot.verdict_for(sources.trigger).map(|report| report.state) {
        None => Some(Wish::Hold),
        Some(RunState::Drained) => Some(Wish::Answer("CONTINUE")),
        Some(_) => sources.releases(snapshot).then_some(Wish::Answer("ABANDON")),
    }
}
