//! The life of one attempt at a step or its undo: start, stop, kill, and whether to try again.

use std::time::Duration;

use super::header::Phase;
use super::progress::{Activity, Check, Interruption};
use super::undo::UNDOING;
use super::{GRACE, Job, JobAction, Moment, Run, Start};
use crate::protocol::{Kind, StepState};

/// How many steps of a run keep their output, which bounds a report. Optional steps have as many places of their own.
const MOST_OUTPUTS: usize = 8;
const OUT_OF_TIME: &str = "ran out of time";

impl Run {
    pub(super) fn start_job(&mut self, index: usize, undo: bool, kind: Kind, cutoff: Moment, now: Moment) -> Job {
        let job = self.next_job(index, undo);
        let step = self.step_mut(index);
        step.state = StepState::Running;
        step.activity = Activity::Working { job, since: now };
        let attempt = if undo { step.failures.saturating_add(1) } else { step.attempts };
        let start = Start { job, attempt, kind, cutoff, memo: step.memo.clone(), began_before: step.began.is_some() };
        self.actions.push(JobAction::Start(start));
        self.is_due(cutoff, now);
        job
    }

    /// Ends whatever the step is doing.
    pub(super) fn interrupt(&mut self, index: usize, why: Interruption, now: Moment) {
        match self.steps[index].activity {
            Activity::Idle => {}
            Activity::Checking { .. } => self.cancel_check(index),
            Activity::Pausing { .. } => self.discard_attempt(index, now),
            Activity::Stopping { why: earlier, .. } if earlier == why => {}
            Activity::Stopping { job, kill_at, .. } => {
                self.step_mut(index).activity = Activity::Stopping { job, kill_at, why };
            }
            Activity::Working { job, .. } => {
                let kill_at = now + GRACE;
                self.step_mut(index).activity = Activity::Stopping { job, kill_at, why };
                self.actions.push(JobAction::Stop(job));
                // A kill that is due already waits for the next tick, so that the run advances after it.
                self.is_due(self.kill_time(kill_at).max(now + Duration::from_millis(1)), now);
            }
        }
    }

    pub(super) fn interrupt_jobs(&mut self, now: Moment) {
        for index in 0..self.steps.len() {
            self.interrupt(index, Interruption::Superseded, now);
        }
    }

    fn kill_time(&self, kill_at: Moment) -> Moment {
        self.last_time_limit().map_or(kill_at, |time_limit| kill_at.min(time_limit.last_kill()))
    }

    pub(super) fn kill_overdue_jobs(&mut self, now: Moment) {
        self.kill_stopping_jobs(now, |run, kill_at| run.is_due(run.kill_time(kill_at), now));
    }

    pub(super) fn kill_stopping_jobs(&mut self, now: Moment, should: impl Fn(&mut Self, Moment) -> bool) {
        for index in 0..self.steps.len() {
            if let Activity::Stopping { job, kill_at, .. } = self.steps[index].activity
                && should(self, kill_at)
            {
                self.actions.push(JobAction::Kill(job));
                self.end_job(index, false, String::new(), now);
            }
        }
    }

    pub(super) fn keep_output(&mut self, index: usize, lines: Vec<String>) {
        let is_superseded =
            matches!(self.steps[index].activity, Activity::Stopping { why: Interruption::Superseded, .. });
        let competes = |other: &usize| {
            let is_alike = self.plan.steps[*other].optional == self.plan.steps[index].optional;
            *other != index && is_alike && !self.steps[*other].output.is_empty()
        };
        if !is_superseded && (0..self.steps.len()).filter(competes).count() < MOST_OUTPUTS {
            self.step_mut(index).output = lines;
        }
    }

    pub(super) fn end_job(&mut self, index: usize, succeeded: bool, detail: String, now: Moment) {
        let step = self.step_mut(index);
        if succeeded || !detail.is_empty() {
            step.detail = detail;
        }
        match step.activity {
            Activity::Stopping { why: Interruption::Superseded, .. } => self.discard_attempt(index, now),
            // A step that exits 0 on SIGTERM has not done its work.
            Activity::Stopping { why: Interruption::OutOfTime, .. } => self.fail(index, StepState::TimedOut, now),
            _ if !succeeded => self.fail(index, StepState::Failed, now),
            Activity::Working { job, .. } if job.undo => self.mark_undone(index, now),
            _ => self.mark_done(index, now),
        }
    }

    fn mark_done(&mut self, index: usize, now: Moment) {
        let eased = self.plan.steps[index].eased_by_teardown && self.demand().is_teardown();
        let is_outdated = self.plan.steps[index].conditional && self.was_asked_for_while_working(index);
        let step = self.step_mut(index);
        step.finish(StepState::Done, now);
        step.done_at = now;
        step.confirmed_at = now;
        step.eased |= eased;
        step.output.clear();
        if is_outdated {
            // Its `only_if` may have another answer for the new asker.
            step.check = Check::Due;
        }
    }

    fn was_asked_for_while_working(&self, index: usize) -> bool {
        let Activity::Working { since, .. } = self.steps[index].activity else { return false };
        self.header.open_requests().any(|request| request.arrived > since && request.wants(&self.plan.steps[index]))
    }

    /// Pauses before another attempt, or gives up with `state`.
    fn fail(&mut self, index: usize, state: StepState, now: Moment) {
        let step = self.step_mut(index);
        step.failures = step.failures.saturating_add(1);
        let (failures, undo_until) = (step.failures, step.undo_until);
        let rules = &self.plan.steps[index];
        let until = now + rules.pause_after(failures);
        let may_retry = match undo_until {
            Some(undo_until) => until < undo_until,
            None => failures <= rules.retries && Some(until) < self.demand().deadline_for(rules),
        };
        if may_retry {
            self.step_mut(index).activity = Activity::Pausing { until };
        } else {
            self.give_up(index, state, now);
        }
    }

    pub(super) fn give_up(&mut self, index: usize, state: StepState, now: Moment) {
        let step = self.step_mut(index);
        step.finish(state, now);
        if state == StepState::TimedOut && (step.detail.is_empty() || step.detail == UNDOING) {
            step.detail = OUT_OF_TIME.to_owned();
        }
    }

    /// Discards a superseded attempt, so that it counts as neither success nor failure.
    fn discard_attempt(&mut self, index: usize, now: Moment) {
        let aborting = self.header.phase == Phase::Aborting;
        let step = self.step_mut(index);
        step.requeue(now);
        if aborting {
            step.finish_because(StepState::Failed, "interrupted", now);
        }
    }
}
