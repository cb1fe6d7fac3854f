//! Extends the hook while the drain lasts, then answers it.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::TRIGGER;
use super::watcher::{SOURCE, Watcher};
use crate::clock;
use crate::drain::Moment;
use crate::protocol::RunState;
use crate::retry::{self, Backoff};
use crate::runner::Snapshot;

/// What one EXTEND adds.
pub const EXTENSION: Duration = Duration::from_secs(3600);
/// Early enough to outlast an outage, and a clock that is off by the 15 minutes that signatures allow.
const EXTEND_WITHIN: Duration = Duration::from_secs(30 * 60);

/// What the run, as it stands, wants of the hook.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Wish {
    Nothing,
    Extend,
    Answer(&'static str),
}

/// The end that the hook showed when it was last extended.
#[derive(Debug, Clone, Copy)]
struct Extended {
    from: Option<Timestamp>,
    at: Moment,
}

pub async fn keep(watcher: &Watcher) -> Result<()> {
    let runner = &watcher.link.runner;
    runner.until(|snapshot| wish(watcher, snapshot) != Wish::Nothing).await?;
    let health = watcher.link.health.part("otc_scaling answer");
    let (mut backoff, mut extended) = (Backoff::default(), None);
    loop {
        let wanted = wish(watcher, &runner.snapshot());
        let pause = match act(watcher, wanted, &mut extended).await {
            Ok(news) => {
                news.inspect(|news| health.ok(news));
                backoff.reset();
                watcher.settings.interval.0
            }
            Err(error) => {
                health.failing(&error);
                backoff.next_pause()
            }
        };
        if let Ok(changed) = tokio::time::timeout(pause, runner.until(|now| wish(watcher, now) != wanted)).await {
            changed?;
        }
    }
}

fn wish(watcher: &Watcher, snapshot: &Snapshot) -> Wish {
    let in_run = watcher.sources.in_run(SOURCE, snapshot).next().is_some();
    let releases = watcher.settings.on_failure.releases(snapshot, TRIGGER);
    match snapshot.verdict_for(TRIGGER).map(|report| report.state) {
        None if in_run => Wish::Extend,
        Some(RunState::Drained) => Wish::Answer("CONTINUE"),
        Some(_) if releases => Wish::Answer("ABANDON"),
        _ => Wish::Nothing,
    }
}

/// Acts on what the last poll saw, so a restarted agent carries on by itself. Returns news for `status`.
async fn act(watcher: &Watcher, wish: Wish, extended: &mut Option<Extended>) -> Result<Option<String>> {
    let Some((place, hold)) = watcher.hold.borrow().clone() else { return Ok(None) };
    let machine = watcher.machine().await?;
    let (api, hook) = (&machine.api, &hold.hook);
    match wish {
        Wish::Nothing => Ok(Some(format!("`{hook}` is left to time out, since the machine has not drained"))),
        Wish::Extend => {
            if needs_extending(hold.end(), *extended, clock::now()) {
                let result = api.call_back(&place.group_id, &hold, "EXTEND").await;
                watcher.cannot_extend.set(result.as_ref().is_err_and(|error| !retry::is_transient(error)));
                result?;
                *extended = Some(Extended { from: hold.end(), at: clock::now() });
            }
            Ok(Some(format!("holding `{hook}` while the drain lasts")))
        }
        Wish::Answer(result) => {
            let was_holding = api.call_back(&place.group_id, &hold, result).await?;
            watcher.hold.take();
            if was_holding {
                tracing::info!("{TRIGGER}: answered `{hook}` with {result}");
            }
            Ok(was_holding.then(|| format!("answered `{hook}` with {result}")))
        }
    }
}

fn needs_extending(end: Option<Timestamp>, last: Option<Extended>, now: Moment) -> bool {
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
        assert!(!needs_extending(soon, Some(Extended { from: soon, at: now }), now));
        let unreadable = Some(Extended { from: None, at: now });
        assert!(!needs_extending(None, unreadable, now));
        assert!(needs_extending(None, unreadable, now + EXTEND_WITHIN));
    }
}
