//! When a run wants a fleet slot, and what it and the store say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::head::Phase;
use super::{Moment, Run};
use crate::protocol::Kind;

/// How long a machine that cannot wait stays up to give its slot back.
const HURRIED_RELEASE: Duration = Duration::from_secs(10);

/// What the store should hold for this machine. It is a state, not an order, so a crash loses nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub wish: SlotWish,
    /// Rises with each new wish, so that news of an earlier one is not mistaken for its answer.
    pub turn: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SlotWish {
    /// Nothing to do.
    #[default]
    None,
    /// Queue for a slot; one that this machine holds already will do.
    Wait,
    /// Count as down at once, even past the limit. The steps do not wait for this.
    Force,
    /// The slot was taken, and is left as it is.
    Held,
    /// Give up the slot, or the place in the queue.
    Release,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SlotNews {
    /// Why the wish is not met yet.
    Pending(String),
    Taken,
    /// It never will be, as when members disagree on the limit.
    Refused(String),
    Released,
}

impl Slot {
    pub(super) fn wish_for(&mut self, wish: SlotWish) {
        if self.wish != wish {
            *self = Self { wish, turn: self.turn.wrapping_add(1) };
        }
    }
}

impl Run {
    /// Starts the steps, after a wait for a slot if the fleet asks for one and the machine can wait.
    pub(super) fn seek_slot(&mut self, now: Moment) {
        match self.plan.fleet {
            Some(rules) if self.head.claims.can_wait() => {
                self.head.slot.wish_for(SlotWish::Wait);
                self.enter(Phase::Waiting { until: now + rules.longest_wait }, now);
            }
            Some(_) => {
                self.head.slot.wish_for(SlotWish::Force);
                self.enter(Phase::Draining, now);
            }
            None => self.enter(Phase::Draining, now),
        }
    }

    pub(super) fn advance_waiting(&mut self, until: Moment, now: Moment) {
        let must_start = self.head.claims.bound(None).map(|bound| bound.limit - self.plan.lead_time());
        if !self.head.claims.can_wait() || must_start.is_some_and(|moment| self.is_due(moment, now)) {
            self.jump_queue("the machine cannot wait for a slot", now);
        } else if self.is_due(until, now) {
            let why = format!("no fleet slot came free in time: {}", self.head.detail);
            self.do_without_slot(Phase::TimedOut, why, now);
        }
    }

    fn stop_waiting(&mut self, wish: SlotWish, now: Moment) {
        self.head.slot.wish_for(wish);
        self.head.clock_from = now;
        self.enter(Phase::Draining, now);
    }

    fn jump_queue(&mut self, why: &str, now: Moment) {
        self.stop_waiting(SlotWish::Force, now);
        self.head.detail = format!("regardless of the fleet's limit: {why}");
    }

    fn do_without_slot(&mut self, verdict: Phase, why: String, now: Moment) {
        if self.head.claims.goes_regardless() {
            return self.jump_queue(&why, now);
        }
        self.leave_queue();
        // An undo that the notice interrupted may still be stopping.
        self.kill_stopping_jobs(now, |_, _| true);
        self.halt(verdict, why, now);
    }

    /// A machine that is part-way drained counts as down, slot or no slot.
    pub(super) fn leave_queue(&mut self) {
        if self.head.slot.wish == SlotWish::Wait {
            let untouched = self.steps.iter().all(|step| step.began.is_none());
            self.head.slot.wish_for(if untouched { SlotWish::Release } else { SlotWish::Force });
        }
    }

    pub(super) fn hear_of_slot(&mut self, news: SlotNews, now: Moment) {
        let waiting = matches!(self.head.phase, Phase::Waiting { .. });
        let releasing = matches!(self.head.phase, Phase::Releasing { .. });
        match (news, self.head.slot.wish) {
            (SlotNews::Pending(why), _) if waiting || releasing => self.head.detail = why,
            (SlotNews::Taken, SlotWish::Wait) if waiting => self.stop_waiting(SlotWish::Held, now),
            (SlotNews::Taken, SlotWish::Force) => self.head.slot.wish_for(SlotWish::Held),
            (SlotNews::Refused(why), SlotWish::Wait) if waiting => self.do_without_slot(Phase::Failed, why, now),
            (SlotNews::Released, SlotWish::Release) => {
                self.head.slot.wish_for(SlotWish::None);
                if releasing {
                    self.enter(Phase::Drained, now);
                }
            }
            _ => {}
        }
    }

    /// The machine will not be back to give up its slot.
    pub(super) fn owes_slot(&self) -> bool {
        let for_good =
            self.plan.fleet.is_some_and(|rules| rules.release_when_drained || self.head.kind == Kind::Terminate);
        for_good && matches!(self.head.slot.wish, SlotWish::Held | SlotWish::Force)
    }

    pub(super) fn release_slot_then_drained(&mut self, now: Moment) {
        if self.owes_slot() {
            self.head.slot.wish_for(SlotWish::Release);
            self.enter_because(Phase::Releasing { since: now }, "giving back the fleet slot".to_owned(), now);
        } else {
            self.enter(Phase::Drained, now);
        }
    }

    pub(super) fn advance_releasing(&mut self, since: Moment, now: Moment) {
        let deadline = self.bound().deadline;
        if self.is_due(if self.head.claims.can_wait() { deadline } else { deadline.min(since + HURRIED_RELEASE) }, now)
        {
            let why = format!("the fleet slot is still held: {}", self.head.detail);
            self.enter_because(Phase::Drained, why, now);
        }
    }
}
