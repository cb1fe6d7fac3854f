//! Undoing the steps that began, one at a time: the latest first, and each before those that it comes after.

use super::header::{Outcome, Phase};
use super::progress::{Activity, Check, Interruption};
use super::{Moment, Run};
use crate::protocol::StepState;

pub(super) const UNDOING: &str = "undoing";
const STAYS_DONE: &str = "it has no undo, so it stays done";

impl Run {
    pub(super) fn begin_undo(&mut self, why: String, now: Moment) {
        if self.header.phase.is_under_way() {
            // A step may have failed while others still ran.
            let steps = self.plan.steps.iter().zip(&self.steps);
            let mut failed = steps.filter(|(rules, step)| step.has_failed() && !rules.optional);
            if let Some((rules, step)) = failed.next() {
                self.header.summary.failure = format!("{}: {}", rules.name, step.detail);
            }
        }
        self.header.end_retirement();
        self.call_off_drain(Phase::Undoing, why, now);
        // An undo that was given up gets a fresh try.
        for index in 0..self.steps.len() {
            if self.steps[index].undo_until.is_some() {
                self.step_mut(index).undo_until = None;
            }
        }
    }

    /// Whether a cancel would run anything.
    pub fn has_something_to_undo(&self) -> bool {
        self.plan.steps.iter().zip(&self.steps).any(|(rules, step)| rules.has_undo && step.began.is_some())
    }

    /// The steps that began, with the first to undo last. Steps of one rank are in the order of the plan.
    pub(super) fn undo_stack(&self) -> Vec<usize> {
        let mut began = self.plan.order.clone();
        began.retain(|&index| self.steps[index].began.is_some());
        began.sort_by_key(|&index| self.steps[index].began);
        began
    }

    pub(super) fn advance_undo(&mut self, now: Moment) {
        if self.steps.iter().any(|step| matches!(step.activity, Activity::Stopping { .. })) {
            return;
        }
        let had_begun = self.steps.iter().any(|step| step.attempts > 0);
        for index in self.undo_stack().into_iter().rev() {
            if self.plan.steps[index].has_undo {
                return self.advance_undo_of(index, now);
            }
            self.pass_over(index, now);
        }
        self.skip_pending_steps(now);
        self.give_back_slot();
        let why = if had_begun { self.what_stays_done() } else { self.header.summary.detail.clone() };
        self.end(Outcome::Restored, why, now);
    }

    /// Passes over a step that has no undo. If it changed something, or failed, its state stays as it is.
    fn pass_over(&mut self, index: usize, now: Moment) {
        let lasting = self.plan.steps[index].lasting;
        let step = self.step_mut(index);
        step.began = None;
        match step.state {
            StepState::Failed | StepState::TimedOut => {}
            StepState::Done if lasting => step.detail = STAYS_DONE.to_owned(),
            _ if lasting => step.finish_because(StepState::Failed, "it was interrupted, and has no undo", now),
            _ => {
                step.detail = "nothing to undo".to_owned();
                self.mark_undone(index, now);
            }
        }
    }

    fn what_stays_done(&self) -> String {
        let steps = self.plan.steps.iter().zip(&self.steps);
        let lasting = steps.filter(|(_, step)| step.state == StepState::Done && step.detail == STAYS_DONE);
        let names: Vec<&str> = lasting.map(|(rules, _)| rules.name.as_str()).collect();
        match names[..] {
            [] => String::new(),
            [name] => format!("{name} has no undo, and stays done"),
            _ => format!("these steps have no undo, and stay done: {}", crate::text::one_line(&names.join(", "), 300)),
        }
    }

    fn advance_undo_of(&mut self, index: usize, now: Moment) {
        let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
        let (timeout, kind) = (rules.timeout, self.header.summary.kind);
        let latest = step.undo_until.unwrap_or(now + self.plan.undo_timeout);
        let cutoff = |since: Moment| timeout.map_or(latest, |timeout| latest.min(since + timeout));
        match step.activity {
            // It was given up. Earlier steps stay done: a machine whose service is down must not rejoin its pool.
            Activity::Idle if step.undo_until.is_some() => {
                let why = format!("cannot undo {}: {}", rules.name, step.detail);
                self.end(Outcome::UndoFailed, why, now);
            }
            Activity::Idle => {
                let step = self.step_mut(index);
                step.undo_until = Some(latest);
                step.detail = UNDOING.to_owned();
                self.start_job(index, true, kind, cutoff(now), now);
            }
            Activity::Working { since, .. } => {
                if self.is_due(cutoff(since), now) {
                    self.interrupt(index, Interruption::OutOfTime, now);
                }
            }
            Activity::Pausing { .. } if now >= latest => {
                self.give_up(index, StepState::TimedOut, now);
                self.advance_undo_of(index, now);
            }
            Activity::Pausing { until } => {
                if self.is_due(until, now) {
                    self.start_job(index, true, kind, cutoff(now), now);
                }
            }
            Activity::Stopping { .. } | Activity::Checking { .. } => {}
        }
    }

    pub(super) fn mark_undone(&mut self, index: usize, now: Moment) {
        let step = self.step_mut(index);
        step.finish(StepState::Undone, now);
        step.check = Check::NotDue;
        step.began = None;
        step.undo_until = None;
        step.memo = None;
    }
}
