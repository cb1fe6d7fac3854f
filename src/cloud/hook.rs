//! The loop that extends and completes a scaling group's lifecycle hook. A cloud supplies only the calls.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::{HookAction, Snapshot};
use lameduck_remote::retry::Backoff;

use super::sources::Sources;
use crate::host::health::Health;

const LONGEST_RETRY: Duration = Duration::from_secs(4);

/// When the cloud's `act` should be called again.
pub enum NextCall {
    /// After this pause, or sooner if the wanted action changes.
    After(Duration),
    /// Not for this event, since its hook needs nothing more.
    Done,
}

/// Calls `act` for as long as the run needs the lifecycle hook of the events of `source` extended or completed.
///
/// `act` is told whether its call is the first for an event. `part` is its name in `status`. It follows the run's
/// state, not its changes, so a restarted agent carries on by itself.
pub async fn serve(
    sources: &Sources,
    source: &str,
    part: &str,
    mut act: impl AsyncFnMut(HookAction, bool, &Health) -> Result<NextCall>,
) -> Result<()> {
    let runner = &sources.agent.runner;
    let action = |snapshot: &Snapshot| snapshot.hook_action(sources.trigger, source, sources.policy.on_failure);
    // The saved run may be about an event that has since made way for another.
    sources.until_polled(source).await;
    runner.until(|snapshot| action(snapshot).is_some()).await?;
    let health = sources.agent.health.part(part);
    let backoff = Backoff::new(Duration::from_millis(250), LONGEST_RETRY).never_longer();
    let last_action = Cell::new(None);
    let action_changed = async || runner.until(|snapshot| action(snapshot) != last_action.get()).await.map(drop);
    let event = |snapshot: &Snapshot| {
        snapshot.hook_request(sources.trigger, source).map(|(notice, _)| (notice.event.clone(), notice.recurrence))
    };
    let (mut served, mut is_first) = (None, true);
    loop {
        let attempt = async || {
            is_first |= std::mem::replace(&mut served, event(&runner.snapshot())) != served;
            last_action.set(action(&runner.snapshot()));
            let Some(wanted) = last_action.get() else { return Ok(None) };
            // Its lookups may take so long that the answer is no longer true.
            tokio::select! {
                biased;
                changed = action_changed() => changed.map(|()| Some(NextCall::After(Duration::ZERO))),
                next = act(wanted, std::mem::take(&mut is_first), &health) => next.map(Some),
            }
        };
        match health.keep_trying_with_wake(backoff.clone(), attempt, action_changed).await {
            Some(NextCall::Done) => {
                runner.until(|snapshot| event(snapshot) != served).await?;
            }
            Some(NextCall::After(pause)) => tokio::time::timeout(pause, action_changed()).await.unwrap_or(Ok(()))?,
            None => {
                if served.is_some() {
                    health.ok("left to time out, since the machine has not drained");
                } else if health.is_failing() {
                    health.ok("has nothing to answer");
                }
                action_changed().await?;
            }
        }
    }
}
