//! Which steps run now, and for how long.

use std::sync::Arc;
use std::time::Duration;

use super::head::Phase;
use super::progress::{Activity, Interruption};
use super::{Action, GRACE, Job, Moment, Run, Start};
use crate::protocol::StepState;

const OUT_OF_TIME: &str = "ran out of time";

/// What a step and all before it mean for the steps after it. The worst one counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Clear,
    Blocked { by: usize },
    Busy,
}

impl Run {
    pub(super) fn advance_steps(&mut self, now: Moment) {
        let plan = Arc::clone(&self.plan);
        let deadline = self.bound().deadline;
        let reserved = self.reserved_after_each();
        let mut ways = vec![Way::Clear; plan.steps.len()];
        for &index in &plan.order {
            let before = plan.steps[index].after.iter().map(|&before| ways[before]).max().unwrap_or(Way::Clear);
            self.advance_step(index, before, deadline, deadline - reserved[index], now);
            ways[index] = match self.way_past(index) {
                // Later steps name the first failure, not each step that it skipped.
                Way::Blocked { .. } if before != Way::Clear => before,
                own => own.max(before),
            };
        }
        if !ways.contains(&Way::Busy) {
            self.conclude(now);
        }
    }

    fn way_past(&self, index: usize) -> Way {
        match self.steps[index].state {
            StepState::Pending | StepState::Running => Way::Busy,
            _ if self.is_missing(index) => Way::Blocked { by: index },
            _ => Way::Clear,
        }
    }

    /// The run cannot be drained without this step, and it is not done.
    fn is_missing(&self, index: usize) -> bool {
        let rules = &self.plan.steps[index];
        self.steps[index].state != StepState::Done && !rules.optional && self.head.claims.want(rules)
    }

    pub(super) fn missing(&self) -> Vec<usize> {
        (0..self.steps.len()).filter(|&index| self.is_missing(index)).collect()
    }

    fn reserved_after_each(&self) -> Vec<Duration> {
        if !self.head.claims.goes_regardless() {
            return vec![Duration::ZERO; self.steps.len()];
        }
        let is_pending = |index: usize| self.steps[index].state == StepState::Pending;
        self.plan.reserved_after_each(|index| is_pending(index) && self.head.claims.want(&self.plan.steps[index]))
    }

    /// `yield_by` is when the step must make way for the essential steps behind it.
    fn advance_step(&mut self, index: usize, before: Way, deadline: Moment, yield_by: Moment, now: Moment) {
        let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
        if !matches!(step.state, StepState::Pending | StepState::Running) {
            return;
        }
        let essential = rules.essential && self.head.claims.goes_regardless();
        // Only its first try is reserved for an essential step.
        let latest = if essential && step.failures == 0 { deadline } else { yield_by };
        let timeout = rules.timeout;
        let cutoff = |since: Moment| timeout.map_or(latest, |timeout| latest.min(since + timeout));
        match (step.activity, self.why_left_out(index), before) {
            (Activity::Stopping { .. }, ..) | (Activity::Idle, None, Way::Busy) => {}
            (Activity::Working { .. }, Some(_), _) => self.interrupt(index, Interruption::Overtaken, now),
            (_, Some(why), _) => self.step_mut(index).finish_because(StepState::Skipped, why, now),
            (Activity::Idle, None, Way::Blocked { by }) if !essential => {
                let why = format!("{} did not succeed", self.plan.steps[by].name);
                self.step_mut(index).finish_because(StepState::Skipped, why, now);
            }
            (Activity::Idle, ..) if now >= latest => {
                self.step_mut(index).finish_because(StepState::Skipped, "no time was left", now)
            }
            (Activity::Idle, ..) => self.start_job(index, false, cutoff(now), now),
            (Activity::Working { since, .. }, ..) => {
                if self.is_due(cutoff(since), now) {
                    self.interrupt(index, Interruption::OutOfTime, now);
                }
            }
            (Activity::Pausing { until }, ..) => {
                if self.is_due(latest, now) {
                    self.give_up(index, StepState::TimedOut, now);
                } else if self.is_due(until, now) {
                    self.start_job(index, false, cutoff(now), now);
                }
            }
        }
    }

    pub(super) fn why_left_out(&self, index: usize) -> Option<String> {
        let rules = &self.plan.steps[index];
        let on_teardown = rules.skip_on_teardown && self.head.teardown;
        (!self.head.claims.want(rules))
            .then(|| if on_teardown { "not on teardown".to_owned() } else { format!("not for {}", self.head.kind) })
    }

    /// Every step has ended: gives the verdict.
    pub(super) fn conclude(&mut self, now: Moment) {
        let missing = self.missing();
        if missing.is_empty() {
            self.release_slot_then_drained(now);
        } else if missing.iter().any(|&index| self.steps[index].state == StepState::Failed) {
            self.enter(Phase::Failed, now);
        } else if missing.iter().any(|&index| self.steps[index].state == StepState::TimedOut) {
            self.enter(Phase::TimedOut, now);
        } else {
            self.enter_because(
                Phase::TimedOut,
                format!("no time was left for {}", self.plan.steps[missing[0]].name),
                now,
            );
        }
    }

    pub(super) fn start_job(&mut self, index: usize, undo: bool, cutoff: Moment, now: Moment) {
        self.head.jobs = self.head.jobs.wrapping_add(1);
        let (job, age) = (Job { step: index, number: self.head.jobs, undo }, self.age(now));
        let step = self.step_mut(index);
        (step.state, step.activity) = (StepState::Running, Activity::Working { job, since: now });
        if !undo {
            step.attempts = step.attempts.saturating_add(1);
            step.began = Some(job.number);
            step.offset.get_or_insert(age);
            step.running_since.get_or_insert(now);
        }
        let attempt = if undo { step.failures.saturating_add(1) } else { step.attempts };
        let start = Start { job, attempt, cutoff, memo: step.memo.clone() };
        self.actions.push(Action::Start(start));
        self.is_due(cutoff, now);
    }

    /// Ends whatever the step is doing.
    pub(super) fn interrupt(&mut self, index: usize, why: Interruption, now: Moment) {
        match self.steps[index].activity {
            Activity::Idle => {}
            Activity::Pausing { .. } => self.set_aside(index, now),
            Activity::Stopping { job, kill_at, .. } => {
                self.step_mut(index).activity = Activity::Stopping { job, kill_at, why }
            }
            Activity::Working { job, .. } => {
                let kill_at = now + GRACE;
                self.step_mut(index).activity = Activity::Stopping { job, kill_at, why };
                self.actions.push(Action::Stop(job));
                // A kill that is due already gets a turn of its own, so that the run moves on from it.
                self.is_due(self.kill_time(kill_at).max(now + Duration::from_millis(1)), now);
            }
        }
    }

    fn kill_time(&self, kill_at: Moment) -> Moment {
        if self.head.claims.kind().is_some() { kill_at.min(self.bound().last_kill()) } else { kill_at }
    }

    pub(super) fn kill_overdue_jobs(&mut self, now: Moment) {
        self.kill_stopping_jobs(now, |run, kill_at| run.is_due(run.kill_time(kill_at), now));
    }

    pub(super) fn kill_stopping_jobs(&mut self, now: Moment, should: impl Fn(&mut Self, Moment) -> bool) {
        for index in 0..self.steps.len() {
            if let Activity::Stopping { job, kill_at, .. } = self.steps[index].activity
                && should(self, kill_at)
            {
                self.actions.push(Action::Kill(job));
                self.end_job(job, false, String::new(), now);
            }
        }
    }

    pub(super) fn end_job(&mut self, job: Job, succeeded: bool, detail: String, now: Moment) {
        let step = self.step_mut(job.step);
        if succeeded || !detail.is_empty() {
            step.detail = detail;
        }
        let outcome = match step.activity {
            Activity::Stopping { why: Interruption::Overtaken, .. } => return self.set_aside(job.step, now),
            // A step that exits 0 on SIGTERM has not done its work.
            Activity::Stopping { why: Interruption::OutOfTime, .. } => StepState::TimedOut,
            _ if succeeded && job.undo => return self.mark_undone(job.step, now),
            _ if succeeded => return step.finish(StepState::Done, now),
            _ => StepState::Failed,
        };
        step.failures = step.failures.saturating_add(1);
        let (failures, undo_until) = (step.failures, step.undo_until);
        let rules = &self.plan.steps[job.step];
        let until = now + rules.pause_after(failures);
        let may_retry = match undo_until {
            Some(undo_until) => until < undo_until,
            None => failures <= rules.retries && until < self.bound().deadline,
        };
        if may_retry {
            self.step_mut(job.step).activity = Activity::Pausing { until };
        } else {
            self.give_up(job.step, outcome, now);
        }
    }

    pub(super) fn give_up(&mut self, index: usize, state: StepState, now: Moment) {
        let step = self.step_mut(index);
        step.finish(state, now);
        if state == StepState::TimedOut && step.detail.is_empty() {
            step.detail = OUT_OF_TIME.to_owned();
        }
    }

    /// The step was overtaken by a cancel, or its undo by a notice.
    fn set_aside(&mut self, index: usize, now: Moment) {
        let aborting = self.head.phase == Phase::Aborting;
        let step = self.step_mut(index);
        step.requeue(now);
        if aborting {
            step.finish_because(StepState::Failed, "interrupted", now);
        }
    }
}
