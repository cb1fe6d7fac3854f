//! No step starts for a gate that has left: one whose request has waited must ask again first.
//!
//! The agent challenges a gate by answering `ignored`, which makes a gate of any release post again.

use std::time::Duration;

use super::header::Phase;
use super::request::{Request, Stage};
use super::{Moment, Run};
use crate::protocol::StepState;

/// A gate that has posted this recently needs no challenge, unless its request has stood in the fleet's queue.
pub(super) const RECENT: Duration = Duration::from_secs(5);
/// How long a confirmation counts. Gates share one mailbox, so two that are both there confirm some seconds apart.
const CONFIRMATION_LASTS: Duration = Duration::from_secs(10);
/// How often a gate in the queue is challenged, so that gates that have left delay nobody.
const CHALLENGE_PERIOD: Duration = Duration::from_secs(60);
const GATE_LEFT: &str = "the gate left before its drain began";

impl Run {
    /// Asks the gate of a request to post again, unless it has no gate or has been asked already.
    pub(super) fn challenge(&mut self, index: usize, now: Moment) {
        let Request { gate, notice, .. } = &mut self.header.requests[index];
        if let Some(gate) = gate {
            gate.confirm_by.get_or_insert(now + notice.confirm_within);
        }
    }

    /// Challenges each gate for which no step has started: it is queued, or only checks are running.
    pub(super) fn challenge_waiting_gates(&mut self, now: Moment) {
        for index in 0..self.header.requests.len() {
            let request = &self.header.requests[index];
            if request.stage == Stage::Queued || (request.is_open() && self.header.phase == Phase::Rechecking) {
                self.challenge(index, now);
            }
        }
    }

    /// Enters the last phase before the steps, in which each gate that may have left has to confirm its request.
    pub(super) fn begin_confirming(&mut self, was_queued: bool, detail: String, now: Moment) {
        for index in 0..self.header.requests.len() {
            let request = &self.header.requests[index];
            let was_queued = was_queued && request.can_wait();
            let may_have_left = request.gate.as_ref().is_some_and(|it| was_queued || now > it.last_post_at + RECENT);
            if request.is_open() && may_have_left {
                self.challenge(index, now);
            }
            let request = &mut self.header.requests[index];
            if request.stage == Stage::Queued && request.can_wait() {
                request.clock_from = request.gate.as_ref().and_then(|gate| gate.confirm_by).unwrap_or(now);
            }
        }
        self.enter(Phase::Confirming, detail);
    }

    /// Starts the steps once someone wants them for sure. A gate that would add steps is waited for, to keep the order.
    pub(super) fn advance_confirming(&mut self, now: Moment) {
        let (unsure, sure): (Vec<&Request>, Vec<&Request>) =
            self.header.open_requests().partition(|request| request.awaits_confirmation());
        let adds_steps = self.plan.steps.iter().zip(&self.steps).any(|(rules, step)| {
            let is_wanted_by = |requests: &[&Request]| requests.iter().any(|request| request.wants(rules));
            step.state != StepState::Done && is_wanted_by(&unsure) && !is_wanted_by(&sure)
        });
        let is_urgent = sure.iter().any(|request| request.goes_regardless());
        if is_urgent || (!sure.is_empty() && !adds_steps) {
            self.challenge_gates_kept_waiting(now);
            // Only a request that cannot wait may take the machine out past the fleet's limit.
            let may_jump = self.header.open_requests().any(|it| !it.can_wait() && !it.awaits_confirmation());
            if is_urgent || may_jump || !self.is_ahead_of_its_turn() {
                self.header.phase = Phase::DRAINING;
            }
        }
    }

    /// A gate that confirmed early may have left while the others were waited for. Its own steps need a new post.
    fn challenge_gates_kept_waiting(&mut self, now: Moment) {
        for index in 0..self.header.requests.len() {
            let request = &self.header.requests[index];
            if request.is_open() && request.gate.as_ref().is_some_and(|it| now > it.last_post_at + CONFIRMATION_LASTS) {
                self.challenge(index, now);
            }
        }
    }

    /// Challenges gates that have been queued for long, and drops the requests of those that stayed silent.
    pub(super) fn advance_confirmations(&mut self, now: Moment) {
        let is_in_queue = matches!(self.header.phase, Phase::Waiting { .. });
        // A shutdown does not wait for a gate that may have left.
        let may_wait = !self.header.shutting_down();
        let count = self.header.requests.len();
        for index in (0..count).rev() {
            let request = &self.header.requests[index];
            if !request.is_open() {
                continue;
            }
            let Some(gate) = &request.gate else { continue };
            match (gate.confirm_by, gate.last_post_at) {
                (Some(limit), _) if !may_wait || self.is_due(limit, now) => drop(self.header.requests.remove(index)),
                (None, last_post_at) if is_in_queue && self.is_due(last_post_at + CHALLENGE_PERIOD, now) => {
                    self.challenge(index, now)
                }
                _ => {}
            }
        }
        if self.header.requests.len() < count {
            if self.header.phase == Phase::Confirming {
                // The gates that did confirm have been waiting for this one since.
                self.begin_confirming(false, self.header.summary.detail.clone(), now);
            }
            self.undo_if_unwanted(GATE_LEFT.to_owned(), now);
        }
    }
}
