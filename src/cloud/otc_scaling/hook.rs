//! Extends the lifecycle hook while the drain lasts, and then completes it.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use lameduck_core::drain::{HookAction, Moment};
use lameduck_remote::retry;

use super::TRIGGER;
use super::watcher::{SOURCE, Watcher};
use crate::cloud::hook;
use crate::cloud::hook::NextCall;
use crate::host::clock;
use crate::host::health::Health;

/// The time that one EXTEND call adds.
pub const EXTENSION: Duration = Duration::from_secs(3600);
/// The hook is extended when its end is this near. That leaves room for an outage, and for a clock that is off by the
/// 15 minutes that signatures allow.
const EXTEND_WITHIN: Duration = Duration::from_secs(30 * 60);

/// The hook's last extension: the end that it showed before, and when the call was made.
#[derive(Debug, Clone, Copy)]
struct LastExtension {
    from: Option<Timestamp>,
    at: Moment,
}

pub async fn serve(watcher: &Watcher) -> Result<()> {
    let mut extended = None;
    hook::serve(&watcher.sources, SOURCE, "otc_scaling answer", async |action, _, health| {
        act(watcher, action, health, &mut extended).await?;
        Ok(NextCall::After(watcher.settings.interval.0))
    })
    .await
}

/// Extends or completes the pending action that the last poll saw.
async fn act(
    watcher: &Watcher,
    action: HookAction,
    health: &Health,
    extended: &mut Option<LastExtension>,
) -> Result<()> {
    let Some((membership, pending)) = watcher.pending.borrow().clone() else { return Ok(()) };
    let snapshot = watcher.sources.agent.runner.snapshot();
    let event = snapshot.hook_request(TRIGGER, SOURCE).and_then(|(notice, _)| notice.id_within(TRIGGER, SOURCE));
    // A poll may have found a new wait that the run has yet to hear of.
    if pending.key.is_some() && pending.key.as_deref() != event {
        return Ok(());
    }
    let machine = watcher.machine().await?;
    let (api, hook) = (&machine.api, &pending.hook);
    match action {
        HookAction::Extend => {
            if needs_extending(pending.end(), *extended, clock::now()) {
                let result = api.call_back(&membership.group_id, &pending, "EXTEND").await;
                watcher.cannot_extend.set(result.as_ref().is_err_and(|error| !retry::is_transient(error)));
                result?;
                *extended = Some(LastExtension { from: pending.end(), at: clock::now() });
            }
            health.ok(&format!("holding `{hook}` while the drain lasts"));
        }
        HookAction::Complete(result) => {
            if api.call_back(&membership.group_id, &pending, result).await? {
                tracing::info!("{TRIGGER}: answered `{hook}` with {result}");
                health.ok(&format!("answered `{hook}` with {result}"));
            }
            watcher.pending.take();
        }
    }
    Ok(())
}

fn needs_extending(end: Option<Timestamp>, last: Option<LastExtension>, now: Moment) -> bool {
    let is_near = end.is_none_or(|end| clock::moment_of(end).since(now) < EXTEND_WITHIN);
    // Each call adds an hour, so an end that has not moved yet is no reason for another.
    is_near && last.is_none_or(|last| last.from != end || now.since(last.at) >= EXTEND_WITHIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hook_is_extended_once_for_each_end_that_comes_near() {
        let (now, soon) = (clock::now(), Some(Timestamp::now() + Duration::from_secs(60)));
        assert!(!needs_extending(Some(Timestamp::now() + EXTENSION), None, now));
        assert!(needs_extending(soon, None, now));
        assert!(!needs_extending(soon, Some(LastExtension { from: soon, at: now }), now));
        let unreadable = Some(LastExtension { from: None, at: now });
        assert!(!needs_extending(None, unreadable, now));
        assert!(needs_extending(None, unreadable, now + EXTEND_WITHIN));
    }
}
