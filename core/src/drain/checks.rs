//! Checks of finished steps, so that a new asker gets `drained` only for work that is still in effect.

use std::sync::Arc;
use std::time::Duration;

use super::demand::Demand;
use super::header::Phase;
use super::progress::{Activity, Check, Interruption, Progress};
use super::request::{Request, Stage, Verdict};
use super::{CheckResult, JobAction, Moment, Run, Start};
use crate::protocol::{RunState, StepState};

/// The longest that a check takes, if its step has no shorter `timeout`.
const LONGEST_CHECK: Duration = Duration::from_secs(30);

/// Work is checked again if an outage has held up its `drained` for longer than this.
pub(super) const FRESH: Duration = Duration::from_secs(15);

impl Run {
    /// Makes a check due for every finished step that has one. A step past its `max_age` counts as undone at once.
    pub(super) fn schedule_checks(&mut self, now: Moment) {
        let ends_before = self.last_end_before_each();
        for (index, end_before) in ends_before.into_iter().enumerate() {
            let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
            if step.state != StepState::Done {
                continue;
            }
            let why_void = if rules.max_age.is_some_and(|age| now >= step.done_at + age) {
                Some("it is older than its `max_age`")
            } else {
                // A reload has changed the order.
                (step.can_be_repeated() && end_before > Some(step.done_at))
                    .then_some("it ran ahead of a step before it")
            };
            if let Some(why) = why_void {
                self.cancel_check(index);
                self.step_mut_unreported(index).check = Check::Found(CheckResult::Undone(why.to_owned()));
            } else if rules.can_check && !rules.is_dropped() {
                self.step_mut_unreported(index).check = Check::Due;
            }
        }
    }

    /// Work that an earlier attempt began before this is outdated: by a step before it, or by the step's `max_age` when
    /// the newest request came.
    pub fn work_counts_from(&self, index: usize) -> Option<Moment> {
        let asked_at = self.header.requests.iter().map(|request| request.arrived).max();
        self.last_end_before_each()[index].max(asked_at.zip(self.plan.steps[index].max_age).map(|(at, age)| at - age))
    }

    /// For each step, when the last of the finished steps before it ended.
    fn last_end_before_each(&self) -> Vec<Option<Moment>> {
        let end = |index: usize| {
            let counts = self.steps[index].state == StepState::Done && !self.plan.is_terminate_part(index);
            counts.then_some(self.steps[index].done_at)
        };
        let mut ends = vec![None; self.steps.len()];
        for &index in &self.plan.order {
            ends[index] = self.plan.steps[index].after.iter().filter_map(|&before| ends[before].max(end(before))).max();
        }
        ends
    }

    /// Runs again each finished step that comes after the one at `late`, which is starting.
    ///
    /// A wait for a hand-over proves nothing if it ended before the hand-over began.
    pub(super) fn repeat_followers(&mut self, late: usize, now: Moment) {
        let plan = Arc::clone(&self.plan);
        if plan.is_terminate_part(late) {
            return;
        }
        let mut follows = vec![false; plan.steps.len()];
        let mut first = None;
        for &index in &plan.order {
            follows[index] = plan.steps[index].after.iter().any(|&before| before == late || follows[before]);
            let step = &self.steps[index];
            if follows[index] && (step.can_be_repeated() || (step.has_failed() && plan.steps[index].optional)) {
                first.get_or_insert(&plan.steps[index].name);
                self.repeat_step(index, now);
            }
        }
        if let Some(name) = first {
            self.withdraw_passes(format!("{name} has to run again after {}", plan.steps[late].name), now);
        }
    }

    /// Runs the checks of a run that was asked again. It seeks a fleet slot only if that takes the machine further out.
    pub(super) fn advance_rechecking(&mut self, now: Moment) {
        self.activate_requests(now);
        let demand = self.demand();
        if !self.advance_checks(&demand, now) {
            return;
        }
        let steps = || self.plan.steps.iter().zip(&self.steps);
        let has_work =
            steps().any(|(rules, step)| step.is_busy() && self.header.open_requests().any(|it| it.wants(rules)));
        let is_down_for = |request: &Request| {
            steps().any(|(rules, step)| {
                request.wants(rules) && rules.always_changes_something() && step.state == StepState::Done
            })
        };
        let is_down = self.header.is_drained_for_good() || self.header.open_requests().all(is_down_for);
        if has_work || (self.plan.fleet.is_some() && !is_down) {
            self.seek_slot(now);
        } else {
            self.header.phase = Phase::DRAINING;
            self.count_as_down();
        }
    }

    /// Starts and ends checks. Returns true once none is left, and their results have been acted on.
    pub(super) fn advance_checks(&mut self, demand: &Demand, now: Moment) -> bool {
        self.doubt_eased_steps(demand);
        let is_pending = |step: &Progress| step.is_being_checked() || step.check == Check::Due;
        if self.steps.iter().any(is_pending) {
            let Some(deadline) = demand.first_deadline() else { return false };
            // Should a check fail, every essential step may have to run again.
            let is_owed = |index: usize| demand.cap.is_some() && demand.wants(&self.plan.steps[index]);
            let latest = deadline - self.plan.essential_time(is_owed);
            for index in 0..self.steps.len() {
                self.advance_check(index, demand, latest, now);
            }
        }
        if self.steps.iter().any(is_pending) {
            return false;
        }
        if self.steps.iter().any(|step| step.check != Check::NotDue) {
            self.act_on_results(now);
        }
        true
    }

    /// Checks or repeats each step that was done for a teardown, and is now wanted in full.
    fn doubt_eased_steps(&mut self, demand: &Demand) {
        for index in 0..self.steps.len() {
            let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
            if !step.eased || step.state != StepState::Done || !demand.wants_in_full(rules) {
                continue;
            }
            if rules.repeats_after_teardown {
                self.cancel_check(index);
                let result = CheckResult::Undone("it was done only for a teardown".to_owned());
                self.step_mut_unreported(index).check = Check::Found(result);
            } else if rules.can_check && step.is_idle() && step.check == Check::NotDue {
                self.step_mut_unreported(index).check = Check::Due;
            }
        }
    }

    fn advance_check(&mut self, index: usize, demand: &Demand, latest: Moment, now: Moment) {
        let rules = &self.plan.steps[index];
        let limit = rules.timeout.unwrap_or(LONGEST_CHECK).min(LONGEST_CHECK);
        let deadline = demand.first_deadline().unwrap_or(latest);
        // Half of the spare time is left for the steps. If none is spare, a check is still quicker than its step.
        let cutoff = |since: Moment| since + limit.min((latest.since(since) / 2).max(deadline.since(since) / 20));
        if self.steps[index].check == Check::Due && self.steps[index].is_idle() {
            let kind = demand.kind_for(rules).unwrap_or(self.header.summary.kind);
            let job = self.next_job(index, false);
            let step = self.step_mut_unreported(index);
            step.activity = Activity::Checking { job, since: now };
            step.check = Check::NotDue;
            let start =
                Start { job, attempt: 1, kind, cutoff: cutoff(now), memo: step.memo.clone(), began_before: true };
            self.actions.push(JobAction::Check(start));
        }
        if let Activity::Checking { since, .. } = self.steps[index].activity
            && self.is_due(cutoff(since), now)
        {
            self.cancel_check(index);
            let result = CheckResult::Undone("its check ran out of time".to_owned());
            self.step_mut_unreported(index).check = Check::Found(result);
        }
    }

    /// Ends a running check at once, as it changes nothing, and leaves it due.
    pub(super) fn cancel_check(&mut self, index: usize) {
        if let Activity::Checking { job, .. } = self.steps[index].activity {
            self.actions.extend([JobAction::Stop(job), JobAction::Kill(job)]);
            let step = self.step_mut_unreported(index);
            step.activity = Activity::Idle;
            step.check = Check::Due;
        }
    }

    pub(super) fn end_check(&mut self, index: usize, result: CheckResult, now: Moment) {
        let stays_eased = self.demand().is_teardown() || self.plan.steps[index].repeats_after_teardown;
        let step = self.step_mut_unreported(index);
        step.activity = Activity::Idle;
        if matches!(result, CheckResult::InEffect | CheckResult::NotNeeded) {
            step.confirmed_at = now;
        }
        if !matches!(result, CheckResult::Undone(_)) {
            step.eased &= stays_eased;
        }
        // If a newer asker came meanwhile, the check stays due.
        if step.check == Check::NotDue {
            step.check = Check::Found(result);
        }
    }

    /// Runs again each step that has come undone, and all that follows it.
    fn act_on_results(&mut self, now: Moment) {
        let plan = Arc::clone(&self.plan);
        let mut reasons = self.reasons_to_repeat();
        let mut repeats = vec![false; plan.steps.len()];
        let mut first = None;
        for &index in &plan.order {
            let check = std::mem::take(&mut self.step_mut_unreported(index).check);
            let reason = reasons[index].take();
            repeats[index] = reason.is_some() || plan.steps[index].after.iter().any(|&before| repeats[before]);
            // A service that a later step has stopped cannot have taken on new work.
            let is_stopped = reason.is_none() && matches!(check, Check::Found(CheckResult::Silent(_)));
            if check != Check::NotDue {
                self.step_mut_unreported(index).service_stopped = is_stopped;
            }
            if repeats[index] && !is_stopped {
                self.repeat_step(index, now);
            }
            if let Some(reason) = reason {
                first.get_or_insert_with(|| format!("{} has come undone: {reason}", plan.steps[index].name));
            }
        }
        if let Some(why) = first {
            self.withdraw_passes(why, now);
        }
    }

    /// Takes back what rested on steps that now have to run again.
    fn withdraw_passes(&mut self, why: String, now: Moment) {
        self.revoke_verdicts(&why);
        self.reopen_removals(now);
        self.count_as_down();
        self.header.summary.detail = why;
    }

    /// For each step, why its work is no longer in effect.
    ///
    /// A silent service is no reason if a later step may have stopped it.
    fn reasons_to_repeat(&self) -> Vec<Option<String>> {
        let mut reasons = vec![None; self.steps.len()];
        let mut may_be_stopped = vec![false; self.steps.len()];
        for &index in self.plan.order.iter().rev() {
            let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
            reasons[index] = match &step.check {
                Check::Found(CheckResult::Undone(why)) => Some(why.clone()),
                Check::Found(CheckResult::Silent(why)) if !may_be_stopped[index] => Some(why.clone()),
                _ => None,
            };
            let may_have_done_nothing = match step.state {
                StepState::Done => step.check == Check::Found(CheckResult::NotNeeded),
                _ => rules.conditional,
            };
            let has_worked = step.began.is_some() && step.attempts > 0 && !may_have_done_nothing;
            let is_in_effect = has_worked && reasons[index].is_none();
            let stops = may_be_stopped[index] || (is_in_effect && rules.changes_something());
            for &before in &rules.after {
                may_be_stopped[before] |= stops;
            }
        }
        reasons
    }

    fn repeat_step(&mut self, index: usize, now: Moment) {
        if !self.steps[index].is_idle() {
            self.interrupt(index, Interruption::Superseded, now);
        } else if self.steps[index].state != StepState::Pending {
            self.step_mut(index).requeue(now);
        }
    }

    /// Changes an earlier `drained` to `failed` if its request now lacks a step.
    pub(super) fn revoke_verdicts(&mut self, why: &str) {
        for index in 0..self.header.requests.len() {
            let request = &self.header.requests[index];
            if request.is_drained() && !self.judge(request).is_drained() {
                let request = &mut self.header.requests[index];
                request.notice.then = None;
                request.stop_answering_gate();
                if let Stage::Ended(ending) = &mut request.stage {
                    ending.verdict = Verdict::new(RunState::Failed, why);
                }
            }
        }
    }
}
