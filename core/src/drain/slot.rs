//! When a run wants a fleet slot, and how it reacts to the store's updates.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::checks::FRESH;
use super::confirmation::RECENT;
use super::header::Phase;
use super::request::{Request, Stage, Verdict};
use super::{Moment, Run};
use crate::protocol::RunState;

/// How long a machine that cannot wait stays up to give its slot back.
const URGENT_RELEASE_WAIT: Duration = Duration::from_secs(10);

/// What the store should show for this machine. It is a state, not a command, so a crash loses nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    #[serde(rename = "wish")]
    pub desired: DesiredSlot,
    /// Rises with each change of `desired`, so that a late update for an earlier value is ignored.
    #[serde(rename = "turn")]
    pub generation: u64,
    /// With `Wait`: the machine held a slot until now, and may have lost it to a restore of the store.
    #[serde(default)]
    pub was_held: bool,
    /// With `Held`: it was taken by `Force`, and so perhaps past the limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_forced: bool,
    /// With `Release`: the machine stays in the fleet, so a slot of a run that has been lost stays too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_inherited: bool,
    /// The generation with which the saved runs begin. It is 0 if they go back to release 0.1.0.
    #[serde(default)]
    pub first_generation: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DesiredSlot {
    /// Neither a slot nor a place in the queue.
    #[default]
    None,
    /// Queue for a slot; one that this machine holds already will do.
    Wait,
    /// Count as down at once, even past the limit. The steps do not wait for this.
    Force,
    /// The slot was taken, and the store must go on showing it.
    Held,
    /// Give up the slot, or the place in the queue.
    Release,
}

/// What the store answers to a `DesiredSlot`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SlotUpdate {
    /// Why the store does not agree yet.
    Pending(String),
    Taken,
    /// Why it never will, as when members disagree on the limit.
    Refused(String),
    Released,
}

impl Slot {
    /// The slot of a machine with no saved run. Its generations must differ from those of any that has been lost.
    pub(super) fn starting_at(time: Timestamp) -> Self {
        let generation = time.as_millisecond().unsigned_abs();
        Self { generation, first_generation: generation, ..Self::default() }
    }

    /// Whether the saved runs know of the slot that was held in `generation`.
    pub fn remembers(self, generation: u64) -> bool {
        (self.first_generation..=self.generation).contains(&generation)
    }

    pub(super) fn set_desired(&mut self, desired: DesiredSlot) {
        if self.desired != desired {
            *self = Self {
                desired,
                generation: self.generation.wrapping_add(1),
                was_held: self.desired == DesiredSlot::Held,
                was_forced: self.desired == DesiredSlot::Force,
                keeps_inherited: false,
                first_generation: self.first_generation,
            };
        }
    }

    /// Takes back a `Wait`, so that the store's receipt for the earlier slot decides whether that still stands.
    fn return_to_held(&mut self) {
        let generation = self.generation.wrapping_sub(1);
        *self =
            Self { desired: DesiredSlot::Held, generation, first_generation: self.first_generation, ..Self::default() };
    }

    fn is_forced(self) -> bool {
        self.desired == DesiredSlot::Force || (self.desired == DesiredSlot::Held && self.was_forced)
    }
}

impl Run {
    /// Gives a request the time that it may wait for a slot.
    pub(super) fn queue(&self, request: &mut Request, now: Moment) {
        request.stage = Stage::Queued;
        if request.can_wait() {
            request.clock_from = now + self.plan.fleet.map(|rules| rules.longest_wait).unwrap_or_default();
        } else if !request.is_shutdown() {
            request.clock_from = now;
        }
    }

    pub(super) fn requeue_request(&mut self, index: usize, now: Moment) {
        let mut request = self.header.requests[index].clone();
        self.queue(&mut request, now);
        self.header.requests[index] = request;
    }

    /// Goes on to the steps, after a wait for a slot if the fleet asks for one and the machine can wait.
    pub(super) fn seek_slot(&mut self, now: Moment) {
        for index in 0..self.header.requests.len() {
            if self.header.requests[index].is_open() {
                self.requeue_request(index, now);
            }
        }
        let detail =
            if self.header.phase == Phase::Rechecking { self.header.summary.detail.clone() } else { String::new() };
        if self.has_jumped_in_vain() {
            self.give_back_slot();
        }
        // A machine that is down already, and has yet to write that to the store, gains nothing by waiting.
        if self.plan.fleet.is_some() && self.header.can_wait() && self.header.slot.desired != DesiredSlot::Force {
            self.header.slot.set_desired(DesiredSlot::Wait);
            return self.enter(Phase::Waiting { since: now, queued: false }, detail);
        }
        // The slot of a machine that has been down before may have been released since.
        if self.plan.fleet.is_some() && (self.header.slot.desired != DesiredSlot::Held || self.has_begun()) {
            self.header.slot.set_desired(DesiredSlot::Force);
        }
        self.begin_confirming(false, detail, now);
    }

    pub(super) fn advance_waiting(&mut self, now: Moment) {
        for index in 0..self.header.requests.len() {
            let request = &self.header.requests[index];
            if !request.is_open() {
                continue;
            }
            let (can_wait, until) = (request.can_wait(), request.clock_from);
            // The answer to a challenge may be on its way, and from a gate of 0.1.0 it would begin a new wait.
            let may_end = !request.awaits_confirmation();
            let must_start = request.notice.limit.map(|limit| limit - self.plan.lead_time());
            if !can_wait || must_start.is_some_and(|moment| self.is_due(moment, now)) {
                return self.jump_queue("the machine cannot wait for a slot", now);
            }
            if may_end && self.is_due(until, now) {
                let why = format!("no fleet slot came free in time: {}", self.header.summary.detail);
                return self.do_without_slot(index, Verdict::new(RunState::TimedOut, why), now);
            }
        }
    }

    fn stop_waiting(&mut self, desired: DesiredSlot, detail: String, now: Moment) {
        let Phase::Waiting { since, queued } = self.header.phase else { return };
        self.header.slot.set_desired(desired);
        self.begin_confirming(queued, detail, now);
        if queued || now > since + RECENT {
            self.schedule_checks(now);
        }
    }

    fn jump_queue(&mut self, why: &str, now: Moment) {
        self.stop_waiting(DesiredSlot::Force, format!("regardless of the fleet's limit: {why}"), now);
    }

    /// Whether the machine has jumped the queue, and is still in service.
    pub(super) fn is_ahead_of_its_turn(&self) -> bool {
        self.header.slot.is_forced() && !self.has_begun() && !self.header.requests.iter().any(Request::is_drained)
    }

    /// Whether it jumped the queue for a request that has gone, so that those who are left have to queue after all.
    pub(super) fn has_jumped_in_vain(&self) -> bool {
        let can_wait = self.header.can_wait() && !self.header.open_requests().any(Request::goes_regardless);
        self.plan.fleet.is_some() && can_wait && self.is_ahead_of_its_turn()
    }

    /// Ends a request that will get no slot with `verdict`, unless the machine goes regardless.
    fn do_without_slot(&mut self, index: usize, verdict: Verdict, now: Moment) {
        if self.header.requests[index].goes_regardless() {
            self.jump_queue(&verdict.detail, now);
        } else {
            self.end_request(index, verdict, now);
        }
    }

    /// Stops waiting for a slot. A machine that is part-way drained keeps the one that it had. It takes no other, which
    /// would let its next request past the queue.
    pub(super) fn leave_queue(&mut self) {
        if self.header.slot.desired == DesiredSlot::Wait {
            let is_out = self.has_begun() || self.header.requests.iter().any(Request::is_drained);
            if is_out && self.header.slot.was_held {
                self.header.slot.return_to_held();
            } else {
                self.give_back_slot();
            }
        }
    }

    /// Takes back a slot that was given up for good, when a machine that is draining turns out to be in the fleet after
    /// all. One that only checks its work has to queue instead.
    pub(super) fn count_as_down(&mut self) {
        if matches!(self.header.phase, Phase::Draining { .. }) {
            self.take_back_slot();
        }
    }

    /// Forces a slot if the machine is down without one, and will be back.
    pub(super) fn take_back_slot(&mut self) {
        let has_none = matches!(self.header.slot.desired, DesiredSlot::None | DesiredSlot::Release);
        if self.plan.fleet.is_some() && has_none && self.has_begun() && !self.header.is_drained_for_good() {
            self.header.slot.set_desired(DesiredSlot::Force);
            if let Phase::Draining { releasing_since } = &mut self.header.phase {
                *releasing_since = None;
            }
        }
    }

    pub(super) fn give_back_slot(&mut self) {
        if !matches!(self.header.slot.desired, DesiredSlot::None | DesiredSlot::Release) {
            self.header.slot.set_desired(DesiredSlot::Release);
            self.header.slot.keeps_inherited = !self.header.is_drained_for_good();
        }
    }

    pub(super) fn apply_slot_update(&mut self, update: SlotUpdate, now: Moment) {
        match (update, self.header.slot.desired, self.header.phase) {
            (SlotUpdate::Pending(why), _, Phase::Waiting { since, .. }) => {
                self.enter(Phase::Waiting { since, queued: true }, why);
            }
            (SlotUpdate::Pending(why), DesiredSlot::Release, Phase::Draining { releasing_since: Some(_) }) => {
                self.header.summary.detail = why;
            }
            (SlotUpdate::Taken, DesiredSlot::Wait, _) => self.stop_waiting(DesiredSlot::Held, String::new(), now),
            (SlotUpdate::Taken, DesiredSlot::Force, _) => self.header.slot.set_desired(DesiredSlot::Held),
            (SlotUpdate::Refused(why), DesiredSlot::Wait, _)
                if self.header.open_requests().any(Request::goes_regardless) =>
            {
                self.jump_queue(&why, now);
            }
            (SlotUpdate::Refused(why), DesiredSlot::Wait, _) => {
                for index in 0..self.header.requests.len() {
                    if self.header.requests[index].is_open() {
                        self.end_request(index, Verdict::new(RunState::Failed, why.clone()), now);
                    }
                }
            }
            (SlotUpdate::Released, DesiredSlot::Release, phase) => {
                self.header.slot.set_desired(DesiredSlot::None);
                if matches!(phase, Phase::Draining { releasing_since: Some(since) } if now > since + FRESH) {
                    // Work that has come undone has to queue for a slot again.
                    self.enter(Phase::Rechecking, "");
                    self.schedule_checks(now);
                }
            }
            _ => {}
        }
    }

    /// Releases the slot of a machine that will not be back, before any `drained`, as it may be deleted at once.
    ///
    /// `for_good` means that a `terminate` is about to pass. Returns false while the release is worth waiting for.
    pub(super) fn release_slot_if_owed(&mut self, for_good: bool, now: Moment) -> bool {
        let is_owed = self.plan.fleet.is_some_and(|rules| rules.release_when_drained)
            || for_good
            || self.header.is_drained_for_good();
        if is_owed && matches!(self.header.slot.desired, DesiredSlot::Held | DesiredSlot::Force) {
            self.header.slot.set_desired(DesiredSlot::Release);
            self.enter(Phase::Draining { releasing_since: Some(now) }, "giving back the fleet slot");
        }
        let (Phase::Draining { releasing_since: Some(since) }, DesiredSlot::Release) =
            (self.header.phase, self.header.slot.desired)
        else {
            return true;
        };
        let deadline = self.demand().first_deadline().unwrap_or(now);
        self.is_due(if self.header.can_wait() { deadline } else { deadline.min(since + URGENT_RELEASE_WAIT) }, now)
    }

    /// At the end of a run, frees a slot that is no longer needed. Returns a detail if its release is overdue.
    pub(super) fn settle_slot(&mut self) -> Option<String> {
        let was_releasing = matches!(self.header.phase, Phase::Draining { releasing_since: Some(_) });
        let is_late = was_releasing && self.header.slot.desired == DesiredSlot::Release;
        let is_out = self.has_begun() || self.header.requests.iter().any(Request::keeps_machine_out);
        if self.header.is_drained_for_good() || !is_out {
            self.give_back_slot();
        }
        is_late.then(|| format!("the fleet slot is still held: {}", self.header.summary.detail))
    }
}
