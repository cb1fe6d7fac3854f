//! Tells the runner what a watcher sees, without mistaking an event that has begun for one that was called off.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::OnFailure;
use crate::clock;
use crate::config::Period;
use crate::drain::{Cause, Moment, Notice};
use crate::protocol::Kind;
use crate::runner::{Handle, Snapshot};

/// The default of each watcher's `rejoin_after`.
pub const REJOIN_AFTER: Period = Period::seconds(10 * 60);
/// Limits come from the wall clock, so the same one differs a little from poll to poll.
const SAME_LIMIT: Duration = Duration::from_secs(2);

pub struct Announcer {
    trigger: &'static str,
    on_failure: OnFailure,
    /// How long a machine that should have stopped or rebooted, and has not, stays drained.
    rejoin_after: Duration,
    announced: Vec<Notice>,
    /// When each event that is under way was first missed.
    missed: BTreeMap<String, Moment>,
}

impl Announcer {
    pub fn new(trigger: &'static str, on_failure: OnFailure, rejoin_after: Duration) -> Self {
        Self { trigger, on_failure, rejoin_after, announced: Vec::new(), missed: BTreeMap::new() }
    }

    /// Takes all that a good poll found.
    ///
    /// An event that is gone is withdrawn, unless it was past calling off: its time had come, or it had its answer.
    pub async fn announce(&mut self, runner: &Handle, seen: Vec<Notice>) -> Result<Snapshot> {
        let notices = self.reconcile(seen, &runner.snapshot(), clock::now());
        runner.announce(self.trigger, notices).await
    }

    fn reconcile(&mut self, mut notices: Vec<Notice>, snapshot: &Snapshot, now: Moment) -> Vec<Notice> {
        for notice in &mut notices {
            let before = self.announced.iter().chain(&snapshot.notices).find(|old| old.is(self.trigger, &notice.event));
            if let (Some(old), Some(new)) = (before.and_then(|old| old.limit), notice.limit)
                && (old.since(new).max(new.since(old)) < SAME_LIMIT || old.max(new) <= now)
            {
                notice.limit = Some(old);
            }
        }
        let answered = self.on_failure.releases(snapshot, self.trigger);
        let missed_before = std::mem::take(&mut self.missed);
        for notice in snapshot.notices.iter().filter(|notice| notice.trigger == self.trigger) {
            if notices.iter().any(|seen| seen.event == notice.event) {
                continue;
            }
            let due = notice.limit.is_some_and(|limit| limit <= now + SAME_LIMIT);
            let since = missed_before.get(&notice.event).copied().unwrap_or(now);
            let may_yet_happen = notice.kind == Kind::Terminate || now.since(since) < self.rejoin_after;
            if (due || (answered && notice.cause == Cause::Held)) && may_yet_happen {
                self.missed.insert(notice.event.clone(), since);
                notices.push(notice.clone());
            }
        }
        self.announced.clone_from(&notices);
        notices
    }
}
