//! Turns what watchers see, poll after poll, into the events that are news.

use std::time::Duration;

use super::{Cause, Event, Moment, Notice, Plan, Run};

/// A limit comes from a wall-clock time, so each poll gives a slightly different one.
const SAME_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Outlook {
    /// Planned events whose drain need not start yet.
    upcoming: Vec<Notice>,
    /// Kept apart from the run's own list, so that a cancel is not overruled by the next poll.
    passed_on: Vec<Notice>,
    /// Cancelled before a restart. They may come from a source that has not answered yet.
    dismissed: Vec<Notice>,
}

impl Outlook {
    /// After a restart, what the saved run has heard already is no news.
    pub fn resuming(run: &Run) -> Self {
        Self {
            upcoming: Vec::new(),
            passed_on: run.notices().cloned().collect(),
            dismissed: run.head.dismissed.clone(),
        }
    }

    /// `seen` is every notice of `trigger` that stands now.
    pub fn announce(&mut self, trigger: &str, seen: Vec<Notice>, plan: &Plan, now: Moment) -> Vec<Event> {
        self.upcoming.retain(|notice| notice.trigger != trigger);
        let gone =
            |notice: &mut Notice| notice.trigger == trigger && !seen.iter().any(|other| other.event == notice.event);
        let withdrawn: Vec<Notice> = self.passed_on.extract_if(.., gone).collect();
        let mut events = Vec::new();
        for notice in seen {
            let is_dismissed = |old: &Notice| old.is(trigger, &notice.event) && is_unchanged(old, &notice, now);
            match self.passed_on.iter_mut().find(|known| known.is(trigger, &notice.event)) {
                Some(known) if is_unchanged(known, &notice, now) => {}
                Some(known) => {
                    known.clone_from(&notice);
                    events.push(Event::Notice(notice));
                }
                None if self.dismissed.iter().any(is_dismissed) => {}
                None => self.upcoming.push(notice),
            }
        }
        events.extend(self.take_due(plan, now));
        // Last, so that an event which replaces another starts no undo in between.
        events.extend(withdrawn.into_iter().map(|Notice { trigger, event, .. }| Event::Withdraw { trigger, event }));
        events
    }

    pub fn take_due(&mut self, plan: &Plan, now: Moment) -> Vec<Event> {
        let due: Vec<Notice> = self.upcoming.extract_if(.., |notice| start_of(notice, plan) <= now).collect();
        self.passed_on.extend(due.iter().cloned());
        due.into_iter().map(Event::Notice).collect()
    }

    pub fn next_wake(&self, plan: &Plan) -> Option<Moment> {
        self.upcoming.iter().map(|notice| start_of(notice, plan)).min()
    }
}

fn start_of(notice: &Notice, plan: &Plan) -> Moment {
    let queueing = plan.fleet.filter(|_| notice.cause == Cause::Held).map(|rules| rules.longest_wait);
    let limit = notice.limit.filter(|_| notice.planned);
    limit.map(|limit| limit - plan.lead_time() - queueing.unwrap_or_default()).unwrap_or_default()
}

fn is_unchanged(known: &Notice, seen: &Notice, now: Moment) -> bool {
    let same_limit = match (known.limit, seen.limit) {
        // One limit that has passed is as good as another.
        (Some(a), Some(b)) => a.max(b).max(now).since(a.min(b).max(now)) < SAME_LIMIT,
        (a, b) => a == b,
    };
    same_limit && (known.kind, known.cause) == (seen.kind, seen.cause)
}
