//! What the runner is told of a watcher's events, without mistaking an event that has begun for one that was called off.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::OnFailure;
use crate::config::Period;
use crate::drain::{Cause, Moment, Notice};
use crate::protocol::Kind;
use crate::runner::Snapshot;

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
    /// Events that the cloud will not call off.
    certain: BTreeSet<String>,
    /// When each event that is under way was first missed.
    missed: BTreeMap<String, Moment>,
}

impl Announcer {
    pub fn new(trigger: &'static str, on_failure: OnFailure, rejoin_after: Duration) -> Self {
        Self {
            trigger,
            on_failure,
            rejoin_after,
            announced: Vec::new(),
            certain: BTreeSet::new(),
            missed: BTreeMap::new(),
        }
    }

    pub fn mark_certain(&mut self, event: &str) {
        self.certain.insert(event.to_owned());
    }

    /// The event as it was last announced, by this process or the one before it.
    pub fn known<'a>(&'a self, event: &str, snapshot: &'a Snapshot) -> Option<&'a Notice> {
        self.announced.iter().chain(&snapshot.notices).find(|old| old.is(self.trigger, event))
    }

    /// An event that is gone is withdrawn, unless it was past calling off: its time had come, or it had its answer.
    pub fn reconcile(&mut self, mut notices: Vec<Notice>, snapshot: &Snapshot, now: Moment) -> Vec<Notice> {
        for notice in &mut notices {
            let before = self.known(&notice.event, snapshot);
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
            let under_way = due || self.certain.contains(&notice.event) || (answered && notice.cause == Cause::Held);
            if under_way && may_yet_happen {
                self.missed.insert(notice.event.clone(), since);
                notices.push(notice.clone());
            }
        }
        self.certain.retain(|event| notices.iter().any(|notice| notice.event == *event));
        self.announced.clone_from(&notices);
        notices
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::after_boot(Duration::from_secs(seconds))
    }

    fn event(kind: Kind, limit: Moment) -> Notice {
        Notice { event: "e".to_owned(), limit: Some(limit), ..Notice::new("cloud", Cause::Removal, kind) }
    }

    fn running(notice: &Notice) -> (Announcer, Snapshot) {
        let announcer = Announcer::new("cloud", OnFailure::Release, Duration::from_secs(600));
        (announcer, Snapshot { notices: vec![notice.clone()], ..Snapshot::default() })
    }

    #[test]
    fn an_event_that_goes_before_its_time_was_called_off() {
        let (mut announcer, snapshot) = running(&event(Kind::Terminate, at(100)));
        assert_eq!(announcer.reconcile(Vec::new(), &snapshot, at(50)), []);
    }

    #[test]
    fn an_event_that_goes_at_its_time_is_kept_until_it_plainly_has_not_happened() {
        for (kind, kept_at_last) in [(Kind::Reboot, 0), (Kind::Terminate, 1)] {
            let (mut announcer, snapshot) = running(&event(kind, at(100)));
            let kept = [100, 699, 700].map(|now| announcer.reconcile(Vec::new(), &snapshot, at(now)).len());
            assert_eq!(kept, [1, 1, kept_at_last]);
        }
    }

    #[test]
    fn a_certain_event_is_never_called_off() {
        let (mut announcer, snapshot) = running(&event(Kind::Stop, at(100)));
        announcer.mark_certain("e");
        assert_eq!(announcer.reconcile(Vec::new(), &snapshot, at(50)), snapshot.notices);
    }

    #[test]
    fn a_limit_moves_only_when_it_really_has() {
        let (mut announcer, snapshot) = running(&event(Kind::Stop, at(100)));
        let limits =
            [101, 90].map(|new| announcer.reconcile(vec![event(Kind::Stop, at(new))], &snapshot, at(1))[0].limit);
        assert_eq!(limits, [Some(at(100)), Some(at(90))]);
    }
}
