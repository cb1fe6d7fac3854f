//! Undoing the steps that began, one at a time, the latest first.

use super::head::Phase;
use super::progress::{Activity, Interruption};
use super::{Moment, Run};
use crate::protocol::StepState;

impl Run {
    pub(super) fn begin_undo(&mut self, why: String, now: Moment) {
        self.leave_queue();
        self.turn_back(Phase::Undoing, why, now);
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

    pub(super) fn advance_undo(&mut self, now: Moment) {
        if self.steps.iter().any(|step| matches!(step.activity, Activity::Stopping { .. })) {
            return;
        }
        let mut began: Vec<usize> = (0..self.steps.len()).filter(|&index| self.steps[index].began.is_some()).collect();
        began.sort_by_key(|&index| self.steps[index].began);
        while let Some(index) = began.pop() {
            if self.plan.steps[index].has_undo {
                return self.advance_undo_of(index, now);
            }
            self.step_mut(index).detail = "nothing to undo".to_owned();
            self.mark_undone(index, now);
        }
        self.enter(Phase::Restored, now);
    }

    fn advance_undo_of(&mut self, index: usize, now: Moment) {
        let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
        let (activity, given_up, timeout) = (step.activity, step.undo_until.is_some(), rules.timeout);
        let latest = step.undo_until.unwrap_or(now + self.plan.undo_timeout);
        let cutoff = |since: Moment| timeout.map_or(latest, |timeout| latest.min(since + timeout));
        match activity {
            // Earlier steps stay done: a machine whose service is down must not rejoin its pool.
            Activity::Idle if given_up => {
                let why = format!("cannot undo {}: {}", rules.name, step.detail);
                self.enter_because(Phase::UndoFailed, why, now);
            }
            Activity::Idle => {
                let step = self.step_mut(index);
                (step.undo_until, step.detail) = (Some(latest), "undoing".to_owned());
                self.start_job(index, true, cutoff(now), now);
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
                    self.start_job(index, true, cutoff(now), now);
                }
            }
            Activity::Stopping { .. } => {}
        }
    }

    pub(super) fn mark_undone(&mut self, index: usize, now: Moment) {
        let step = self.step_mut(index);
        step.finish(StepState::Undone, now);
        (step.began, step.undo_until, step.memo) = (None, None, None);
    }
}
