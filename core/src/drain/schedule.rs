//! Which steps run now, and for how long.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::demand::Demand;
use super::progress::{Activity, Interruption};
use super::request::Stage;
use super::{Moment, Run, StepRules};
use crate::protocol::{Kind, StepState};

/// Whether the steps before one let it start. Of several values, the greatest counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    Clear,
    Blocked { by: usize },
    Busy,
}

/// What the steps before and after one mean for it.
struct Neighbours {
    before: Readiness,
    /// A step that comes after it and is running. Only a step that a later request added has one.
    running_follower: Option<usize>,
    /// The lowest undo rank among the steps that come after it.
    followers_rank: Option<u64>,
    /// The time kept for the essential steps that come after it.
    reserved: Duration,
}

impl Run {
    pub(super) fn advance_draining(&mut self, now: Moment) {
        self.activate_requests(now);
        let checked = self.advance_checks(&self.demand(), now);
        let demand = self.demand();
        // A step that the config has dropped is in no order, so it keeps all the others back until it has stopped.
        let mut steps = self.plan.steps.iter().zip(&self.steps);
        let is_ending = steps.any(|(rules, step)| step.job().is_some_and(|job| job.undo || rules.is_dropped()));
        self.advance_steps(&demand, checked && !is_ending, now);
        if checked {
            self.judge_requests(&demand, now);
        }
    }

    /// Starts the clock of each queued request whose asker is known to be there.
    pub(super) fn activate_requests(&mut self, now: Moment) {
        let mut any = false;
        for request in &mut self.header.requests {
            if request.stage == Stage::Queued && !request.awaits_confirmation() {
                request.stage = Stage::Active;
                request.clock_from = request.clock_from.min(now);
                any = true;
            }
        }
        if any {
            // Its steps were skipped if the drain went on while its gate had not confirmed.
            self.requeue_steps(false, now);
        }
    }

    /// Advances every step, in order.
    ///
    /// `may_start` is false while an interrupted job is still stopping, and while checks run: they may find that an
    /// earlier step has to run first.
    fn advance_steps(&mut self, demand: &Demand, may_start: bool, now: Moment) {
        let plan = Arc::clone(&self.plan);
        let reserved = self.reserved_times(demand);
        let running = plan.max_after_each(|index| self.steps[index].job().map(|_| index));
        let ranks = plan.max_after_each(|index| self.steps[index].began.map(Reverse));
        let start = if may_start { Readiness::Clear } else { Readiness::Busy };
        let mut readiness = vec![Readiness::Clear; plan.steps.len()];
        for &index in &plan.order {
            let before = plan.steps[index].after.iter().map(|&before| readiness[before]).fold(start, Readiness::max);
            let neighbours = Neighbours {
                before,
                running_follower: running[index],
                followers_rank: ranks[index].map(|Reverse(rank)| rank),
                reserved: reserved[index],
            };
            self.advance_step(index, demand, &neighbours, now);
            readiness[index] = match self.readiness_after(index, demand) {
                // Later steps name the first failure, not each step that it skipped.
                Readiness::Blocked { .. } if before != Readiness::Clear => before,
                own => own.max(before),
            };
        }
    }

    /// For each step, the time that is kept for the essential steps after it.
    fn reserved_times(&self, demand: &Demand) -> Vec<Duration> {
        let is_owed = |index: usize| {
            let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
            if demand.wants(rules) {
                step.state == StepState::Pending || step.can_be_repeated()
            } else {
                demand.may_come_to_want(rules)
            }
        };
        self.plan.reserved_after_each(|index| demand.cap.is_some() && is_owed(index))
    }

    /// If the machine goes regardless, by when each step has to end to leave the essential steps their time.
    pub fn removal_cutoffs(&self) -> Option<Vec<Moment>> {
        let demand = self.demand();
        let deadline = demand.cap?.deadline;
        Some(self.reserved_times(&demand).into_iter().map(|reserved| deadline - reserved).collect())
    }

    /// What the step at `index` means for the steps that follow it.
    fn readiness_after(&self, index: usize, demand: &Demand) -> Readiness {
        let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
        if step.is_busy() {
            Readiness::Busy
        } else if step.state != StepState::Done && !rules.optional && demand.wants(rules) {
            Readiness::Blocked { by: index }
        } else {
            Readiness::Clear
        }
    }

    fn advance_step(&mut self, index: usize, demand: &Demand, neighbours: &Neighbours, now: Moment) {
        let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
        if !step.is_busy() || matches!(step.activity, Activity::Stopping { .. }) {
            return;
        }
        let (Some(deadline), Some(kind)) = (demand.deadline_for(rules), demand.kind_for(rules)) else {
            return self.leave_out(index, demand, now);
        };
        let essential = rules.essential && demand.cap.is_some();
        // Only its first try is reserved for an essential step. Otherwise it makes way for those that follow.
        let latest = match demand.cap {
            Some(cap) if !essential || step.failures > 0 => deadline.min(cap.deadline - neighbours.reserved),
            _ => deadline,
        };
        let timeout = rules.timeout;
        let cutoff = |since: Moment| timeout.map_or(latest, |timeout| latest.min(since + timeout));
        match (step.activity, neighbours.before) {
            (Activity::Working { since, .. }, _) => {
                if self.is_due(cutoff(since), now) {
                    self.interrupt(index, Interruption::OutOfTime, now);
                }
            }
            (_, Readiness::Blocked { by }) if !essential => {
                let why = format!("{} did not succeed", self.plan.steps[by].name);
                self.step_mut(index).finish_because(StepState::Skipped, why, now);
            }
            (Activity::Pausing { until }, before) => {
                let is_free = before != Readiness::Busy && neighbours.running_follower.is_none();
                let cannot_wait = essential && until + timeout.unwrap_or_default() >= latest;
                if self.is_due(latest, now) {
                    self.give_up(index, StepState::TimedOut, now);
                } else if is_free && (cannot_wait || self.is_due(until, now)) {
                    self.start_step(index, kind, neighbours.followers_rank, cutoff(now), now);
                }
            }
            (_, Readiness::Busy) => {}
            _ if self.is_due(latest, now) => {
                self.step_mut(index).finish_because(StepState::Skipped, "no time was left", now);
            }
            // `after` binds both ways: a step never runs beside one that follows it.
            _ => match neighbours.running_follower {
                Some(follower) if essential => self.interrupt(follower, Interruption::Superseded, now),
                Some(_) => {}
                None => self.start_step(index, kind, neighbours.followers_rank, cutoff(now), now),
            },
        }
    }

    /// Stops or skips a step that no request wants.
    fn leave_out(&mut self, index: usize, demand: &Demand, now: Moment) {
        if matches!(self.steps[index].activity, Activity::Working { .. }) {
            self.interrupt(index, Interruption::Superseded, now);
        } else {
            let why = self.why_left_out(&self.plan.steps[index], demand);
            self.step_mut(index).finish_because(StepState::Skipped, why, now);
        }
    }

    pub(super) fn why_left_out(&self, rules: &StepRules, demand: &Demand) -> String {
        if demand.skips_by_name(rules) {
            return "let go by a gate's --skip-step".to_owned();
        }
        if demand.skips_for_teardown(rules) {
            return "not on teardown".to_owned();
        }
        let active = self.header.requests.iter().filter(|request| request.stage == Stage::Active);
        format!("not for {}", active.map(|request| request.notice.kind).max().unwrap_or(self.header.summary.kind))
    }

    fn start_step(&mut self, index: usize, kind: Kind, followers_rank: Option<u64>, cutoff: Moment, now: Moment) {
        if followers_rank.is_some() {
            self.repeat_followers(index, now);
        }
        self.header.retired |= kind == Kind::Terminate;
        let age = self.age(now);
        // A command learns of a teardown only as it starts.
        let eased = self.plan.steps[index].eased_by_teardown && self.demand().is_teardown();
        let step = self.step_mut(index);
        step.eased = eased;
        step.attempts = step.attempts.saturating_add(1);
        step.offset.get_or_insert(age);
        step.running_since.get_or_insert(now);
        let job = self.start_job(index, false, kind, cutoff, now);
        // A step that starts late is still undone after those that follow it.
        let rank = followers_rank.map_or(job.number, |rank| rank.min(job.number));
        let step = self.step_mut(index);
        step.began = Some(step.began.map_or(rank, |earlier| earlier.min(rank)));
    }

    pub(super) fn skip_pending_steps(&mut self, now: Moment) {
        for index in 0..self.steps.len() {
            if self.steps[index].state == StepState::Pending {
                self.step_mut(index).finish(StepState::Skipped, now);
            }
        }
    }
}
