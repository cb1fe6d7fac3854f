//! Tracks a cloud's events from poll to poll, and makes notices and withdrawals of those that are new, changed or gone.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::header::Phase;
use super::{Cause, Event, Moment, Notice, NoticeType, Now, Plan, Run};
use crate::protocol::{Kind, RunState};

/// The time that a drain gets when the event's own has passed and the machine is still here.
pub const LAST_CHANCE: Duration = Duration::from_secs(30);
/// Limits come from the wall clock, so the same one differs a little from poll to poll.
const SAME_LIMIT: Duration = Duration::from_secs(2);

/// One event that a cloud lists for this machine.
#[derive(Debug, Clone, PartialEq)]
pub struct CloudEvent {
    /// Unique within its source.
    pub id: String,
    pub about: NoticeType,
    pub cause: Cause,
    pub kind: Kind,
    pub due: Due,
    pub urgency: Urgency,
}

/// When an event takes the machine.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Due {
    At(Timestamp),
    /// No later than this, nor than any limit that the event had before.
    By(Moment),
    /// This long after it was first listed.
    Within(Duration),
    /// Any limit that the event had before stands.
    Unknown,
    /// The event can be put off for as long as the drain needs.
    Never,
}

/// When an event's drain starts, and whether the event can still be called off.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Urgency {
    /// The drain starts when it has to. The event may be called off.
    Planned,
    /// The drain starts at once. The event may be called off.
    Imminent,
    /// The drain starts at once, and stands even if the event vanishes.
    Certain,
}

/// What a cloud that waits for the machine is told when the drain fails.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "CloudOnFailure")]
pub enum OnFailure {
    /// Let the machine go at once.
    #[default]
    Release,
    /// Say nothing, so that the machine stays until the cloud's own time is up.
    Hold,
}

/// The settings that all clouds share.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct WatchPolicy {
    pub on_failure: OnFailure,
    /// How long a machine that should have stopped or rebooted, and has not, stays drained.
    pub rejoin_after: Duration,
}

/// One successful read of one endpoint. An event of that source that it leaves out has gone.
#[derive(Debug, Clone, PartialEq)]
pub struct Poll {
    pub trigger: String,
    pub source: String,
    pub events: Vec<CloudEvent>,
    /// For each listed event that could not be read, as much of the start of its id as is known.
    pub unreadable: Vec<String>,
    pub policy: WatchPolicy,
}

/// The events that polls have listed and that are not over.
#[derive(Debug, Default)]
pub(super) struct Tracker(Vec<Tracked>);

#[derive(Debug)]
struct Tracked {
    notice: Notice,
    status: EventStatus,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum EventStatus {
    /// Its drain need not start yet.
    Upcoming,
    /// It was waiting for its turn when its watcher stopped, and may have been called off since.
    Unconfirmed,
    /// Its notice has been sent to the run.
    Announced,
    /// It is no longer listed, because it has begun.
    UnderWay { since: Moment },
    /// A cancel has overruled it, until it changes.
    Dismissed,
}

impl OnFailure {
    /// Whether a request that ended in `verdict` lets the cloud have the machine.
    pub fn releases(self, verdict: RunState) -> bool {
        verdict == RunState::Drained || self == Self::Release
    }
}

impl Due {
    fn limit(self, known: Option<Moment>, now: Now) -> Option<Moment> {
        let new = match self {
            Self::At(time) if time > now.wall => now.moment_of(time),
            Self::At(_) => return Self::Within(LAST_CHANCE).limit(known, now),
            Self::Within(span) => return Self::By(now.moment + span).limit(known, now),
            Self::By(moment) => known.map_or(moment, |known| known.min(moment)),
            Self::Unknown => return known,
            Self::Never => return None,
        };
        // The known limit stays if the new one is nearly the same, or if both have passed.
        let is_same = |old: &Moment| old.max(&new).since(*old.min(&new)) < SAME_LIMIT || *old.max(&new) <= now.moment;
        known.filter(is_same).or(Some(new))
    }
}

impl Tracker {
    /// A tracker that knows the events of a saved run, so that a restart does not announce them again.
    pub fn resuming(run: &Run) -> Self {
        let mut tracked: Vec<Tracked> = Vec::new();
        let announced = run.notices().filter(|notice| notice.is_from_cloud()).map(|it| (it, EventStatus::Announced));
        let dismissed = run.header.dismissed.iter().rev().map(|notice| (notice, EventStatus::Dismissed));
        let unconfirmed = run.header.unconfirmed.iter().map(|notice| (notice, EventStatus::Unconfirmed));
        for (notice, status) in announced.chain(unconfirmed).chain(dismissed) {
            if !tracked.iter().any(|known| known.notice.is(&notice.trigger, &notice.event)) {
                tracked.push(Tracked { notice: notice.clone(), status });
            }
        }
        Self(tracked)
    }

    pub fn take_poll(&mut self, poll: &Poll, run: Option<&Run>, plan: &Plan, now: Now) -> Vec<Event> {
        let mut events: Vec<Event> = poll.events.iter().filter_map(|event| self.record(poll, event, now)).collect();
        if run.is_some_and(|run| matches!(run.header.phase, Phase::Waiting { .. }) && !run.has_begun()) {
            events.extend(self.take_postponed(plan, now.moment));
        }
        events.extend(self.take_due(plan, now.moment));
        // Withdrawals come last, so that an event which replaces another starts no undo in between.
        self.0.retain_mut(|tracked| {
            if !tracked.is_missing_from(poll) {
                return true;
            }
            let (trigger, event) = (poll.trigger.clone(), tracked.notice.event.clone());
            let still_counts = tracked.counts_while_unlisted(poll.policy, run, now.moment);
            if still_counts && !std::mem::replace(&mut tracked.notice.is_past, true) {
                events.push(Event::Past { trigger, event });
            } else if !still_counts && tracked.status != EventStatus::Upcoming {
                events.push(Event::Withdraw { trigger, event });
            }
            still_counts
        });
        events
    }

    /// Records a listed event. Returns a notice if the run knows of the event and it has changed.
    fn record(&mut self, poll: &Poll, event: &CloudEvent, now: Now) -> Option<Event> {
        let name = format!("{}/{}", poll.source, event.id);
        let namesakes = self.0.iter().map(|known| &known.notice).filter(|notice| notice.is(&poll.trigger, &name));
        let recurrence = namesakes.map(|notice| notice.recurrence.saturating_add(notice.is_past.into())).max();
        let known = self.0.iter_mut().find(|known| known.notice.is(&poll.trigger, &name) && !known.notice.is_past);
        let notice = Notice {
            event: name,
            recurrence: recurrence.unwrap_or(0),
            due_at: if let Due::At(time) = event.due { Some(time) } else { None },
            cloud_type: Some(event.about),
            limit: event.due.limit(known.as_ref().and_then(|known| known.notice.limit), now),
            planned: event.urgency == Urgency::Planned,
            certain: event.urgency == Urgency::Certain || known.as_ref().is_some_and(|known| known.notice.certain),
            ..Notice::new(&poll.trigger, event.cause, event.kind)
        };
        let Some(known) = known else {
            self.0.push(Tracked { notice, status: EventStatus::Upcoming });
            return None;
        };
        let old = std::mem::replace(&mut known.notice, notice.clone());
        let is_another_sort = old.cause != notice.cause || !is_same_kind(old.kind, notice.kind);
        let has_changed = is_another_sort || old.limit != notice.limit;
        let is_at_the_same_time = old.due_at.is_some() && old.due_at == notice.due_at;
        let is_new = is_another_sort || (old.limit != notice.limit && !is_at_the_same_time);
        match known.status {
            EventStatus::Unconfirmed => known.status = EventStatus::Upcoming,
            EventStatus::Dismissed if is_new => known.status = EventStatus::Upcoming,
            EventStatus::Dismissed | EventStatus::Upcoming => {}
            EventStatus::Announced | EventStatus::UnderWay { .. } => {
                known.status = EventStatus::Announced;
                return (has_changed || old.certain != notice.certain).then_some(Event::Notice(notice));
            }
        }
        None
    }

    /// Announces the events whose drain has to start by now.
    pub fn take_due(&mut self, plan: &Plan, now: Moment) -> Vec<Event> {
        let mut announced = Vec::new();
        for tracked in &mut self.0 {
            if tracked.status == EventStatus::Upcoming && start_of(&tracked.notice, plan) <= now {
                tracked.status = EventStatus::Announced;
                announced.push(tracked.notice.clone());
            }
        }
        // In the run too, an event takes the place of a past one of its name.
        let is_replaced = |old: &Notice| old.is_past && announced.iter().any(|new| new.is(&old.trigger, &old.event));
        self.0.retain(|tracked| !is_replaced(&tracked.notice));
        announced.into_iter().map(Event::Notice).collect()
    }

    /// Withdraws the events that the cloud has put off since they were announced, until it is time again.
    fn take_postponed(&mut self, plan: &Plan, now: Moment) -> Vec<Event> {
        let is_postponed =
            |it: &&mut Tracked| it.status == EventStatus::Announced && start_of(&it.notice, plan) > now + SAME_LIMIT;
        let withdraw = |Tracked { notice, status }: &mut Tracked| {
            *status = EventStatus::Upcoming;
            Event::Withdraw { trigger: notice.trigger.clone(), event: notice.event.clone() }
        };
        self.0.iter_mut().filter(is_postponed).map(withdraw).collect()
    }

    pub fn next_wake(&self, plan: &Plan) -> Option<Moment> {
        self.0.iter().filter(|it| it.status == EventStatus::Upcoming).map(|it| start_of(&it.notice, plan)).min()
    }

    pub fn dismiss_announced(&mut self) {
        for tracked in self.0.iter_mut().filter(|tracked| tracked.status != EventStatus::Upcoming) {
            tracked.status = EventStatus::Dismissed;
        }
    }

    /// Forgets the planned events of `trigger`, and doubts those that `run` has set aside.
    pub fn stop_watching(&mut self, trigger: &str, run: Option<&Run>) {
        self.0.retain(|tracked| tracked.notice.trigger != trigger || tracked.status != EventStatus::Upcoming);
        let unconfirmed = run.map_or(&[][..], |run| &run.header.unconfirmed);
        for Tracked { notice, status } in &mut self.0 {
            if unconfirmed.iter().any(|it| it.is(&notice.trigger, &notice.event)) {
                *status = EventStatus::Unconfirmed;
            }
        }
    }
}

impl Tracked {
    /// Whether `poll` leaves the event out. It does not if an entry that could not be read may be this event.
    fn is_missing_from(&self, poll: &Poll) -> bool {
        let Some(id) = self.notice.id_within(&poll.trigger, &poll.source) else { return false };
        let may_be_listed =
            poll.events.iter().any(|event| event.id == id) || poll.unreadable.iter().any(|start| id.starts_with(start));
        self.notice.is_past || !may_be_listed
    }

    /// Whether an event that is no longer listed still counts.
    ///
    /// It was called off, unless it was certain, its time had come or it had its answer. Then it counts until the
    /// machine has stayed up for `rejoin_after`, or for good if it is a `terminate`.
    fn counts_while_unlisted(&mut self, policy: WatchPolicy, run: Option<&Run>, now: Moment) -> bool {
        let notice = &self.notice;
        if self.status == EventStatus::Announced {
            let verdict = run.and_then(|run| run.settled_verdict_of(notice));
            let was_answered = notice.cause == Cause::Held && verdict.is_some_and(|it| policy.on_failure.releases(it));
            if notice.is_past
                || notice.certain
                || was_answered
                || notice.limit.is_some_and(|limit| limit <= now + SAME_LIMIT)
            {
                self.status = EventStatus::UnderWay { since: now };
            }
        }
        let EventStatus::UnderWay { since } = self.status else { return false };
        let kind = run.map_or(notice.kind, |run| run.plan.kind_for(notice.kind));
        kind == Kind::Terminate || now.since(since) < policy.rejoin_after
    }
}

/// Whether an event's kind is unchanged. `poweroff_is_final` may have raised that of a saved notice.
fn is_same_kind(known: Kind, listed: Kind) -> bool {
    known == listed || (known, listed) == (Kind::Terminate, Kind::Stop)
}

/// When the drain for `notice` has to start.
fn start_of(notice: &Notice, plan: &Plan) -> Moment {
    let queueing = match plan.fleet {
        Some(rules) if notice.cause == Cause::Held => rules.longest_wait,
        _ => Duration::ZERO,
    };
    match notice.limit {
        Some(limit) if notice.planned => limit - plan.lead_time() - queueing,
        _ => Moment::default(),
    }
}
