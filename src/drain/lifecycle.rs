//! How notices, cancels, crashes and boots change a run's course.

use std::time::Duration;

use jiff::Timestamp;

use super::claims::Claims;
use super::head::{Flush, Phase};
use super::progress::{Activity, Interruption};
use super::{Cause, MARGIN, Moment, Notice, Power, Refusal, Run};
use crate::protocol::{Kind, StepState};

const MOST_DISMISSED: usize = 8;

impl Run {
    /// Otherwise a notice needs a new run: nothing done before a boot is trusted.
    pub fn can_be_joined(&self) -> bool {
        !self.head.rebooted && self.head.phase != Phase::Restored
    }

    pub(super) fn join(&mut self, mut notice: Notice, now: Moment) {
        notice.kind = self.plan.kind_for(notice.kind);
        let before = self.head.claims.clone();
        let going_down = self.is_going_down();
        // A machine that was going already has had its try, and its shutdown must not hold it twice over.
        let has_had_its_try = match notice.cause {
            Cause::Asked => before.shutting_down(),
            Cause::Held | Cause::Removal => before.shutting_down() || before.knows(&notice),
            Cause::ShutdownDelay | Cause::StopPhase => before.goes_regardless(),
        };
        let (cause, then, request) = (notice.cause, notice.then, notice.request.clone());
        if !self.head.claims.add(notice, going_down, now) && cause != Cause::Asked {
            return;
        }
        self.head.request = request.or(self.head.request.take());
        self.head.then = then.or(self.head.then);
        self.follow_claims();
        let adds_steps = self.plan.steps.iter().zip(&self.steps).any(|(rules, step)| {
            step.state == StepState::Skipped && self.head.claims.want(rules) && !before.want(rules)
        });
        match self.head.phase {
            Phase::Waiting { .. } | Phase::Draining => self.requeue(false, now),
            Phase::Failed | Phase::TimedOut if !going_down && !has_had_its_try => self.reopen(true, &before, now),
            Phase::Failed | Phase::TimedOut if adds_steps => self.reopen(false, &before, now),
            // A step may have failed while no notice wanted it.
            Phase::Releasing { .. } | Phase::Drained if adds_steps || !self.missing().is_empty() => {
                self.reopen(true, &before, now)
            }
            Phase::Drained if self.owes_slot() => {
                self.restart_clock(&before, now);
                self.conclude(now);
            }
            Phase::Drained => self.head.power = self.head.then.take().or(self.head.power),
            Phase::Failed | Phase::TimedOut => self.head.then = None,
            Phase::Releasing { .. } => {}
            Phase::Aborting | Phase::Aborted | Phase::Undoing | Phase::UndoFailed | Phase::Restored => {
                self.interrupt_jobs(now);
                self.reopen(true, &before, now);
            }
        }
    }

    fn follow_claims(&mut self) {
        if let Some(kind) = self.head.claims.kind() {
            (self.head.kind, self.head.teardown) = (kind, self.head.claims.teardown());
        }
    }

    fn reopen(&mut self, retry_failed: bool, before: &Claims, now: Moment) {
        self.requeue(retry_failed, now);
        self.restart_clock(before, now);
        self.seek_slot(now);
    }

    fn restart_clock(&mut self, before: &Claims, now: Moment) {
        self.head.then = self.head.then.or(self.head.power.take());
        self.head.power = None;
        if !before.shutting_down() {
            self.head.clock_from = now;
        }
    }

    /// Lines up again each step whose turn may have come back. The schedule skips what is not wanted.
    fn requeue(&mut self, retry_failed: bool, now: Moment) {
        for index in 0..self.steps.len() {
            let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
            let retried = retry_failed && step.went_wrong() && !rules.optional;
            let undone = step.state == StepState::Undone || step.undo_until.is_some();
            if step.is_idle() && (step.state == StepState::Skipped || retried || undone) {
                self.step_mut(index).requeue(now);
            }
        }
    }

    pub(super) fn withdraw(&mut self, trigger: &str, event: &str, now: Moment) {
        let was_shutting_down = self.head.claims.shutting_down();
        if !self.head.claims.withdraw(trigger, event) {
            return;
        }
        if was_shutting_down {
            // Someone called off the agent's own shutdown, if that is what it was.
            self.head.power = None;
        }
        self.follow_claims();
        if self.head.claims.kind().is_none() {
            self.begin_undo(format!("{trigger} withdrew its notice"), now);
        }
    }

    pub(super) fn cancel(&mut self, request: Option<String>, now: Moment) -> Result<(), Refusal> {
        if self.head.claims.shutting_down() || self.is_going_down() {
            return Err(Refusal::ShuttingDown);
        }
        self.head.request = request.or(self.head.request.take());
        self.dismiss_events();
        if !matches!(self.head.phase, Phase::Undoing | Phase::Restored) {
            self.begin_undo(String::new(), now);
        }
        Ok(())
    }

    /// Only those with an id and a time, or mere advice: a later removal could not be told from the others.
    fn dismiss_events(&mut self) {
        let is_distinct = |it: &&Notice| !it.event.is_empty() && (it.limit.is_some() || it.cause == Cause::Asked);
        let dismissed = &mut self.head.dismissed;
        dismissed.extend(self.head.claims.notices().filter(is_distinct).cloned());
        dismissed.drain(..dismissed.len().saturating_sub(MOST_DISMISSED));
    }

    pub(super) fn abort(&mut self, now: Moment) {
        if !self.head.phase.has_ended() {
            self.leave_queue();
            self.turn_back(Phase::Aborting, String::new(), now);
        }
    }

    pub(super) fn turn_back(&mut self, phase: Phase, why: String, now: Moment) {
        self.head.claims = Claims::default();
        self.halt(phase, why, now);
        self.interrupt_jobs(now);
    }

    /// Enters a phase in which no further step starts.
    pub(super) fn halt(&mut self, phase: Phase, why: String, now: Moment) {
        self.enter_because(phase, why, now);
        for index in 0..self.steps.len() {
            if self.steps[index].state == StepState::Pending {
                self.step_mut(index).finish(StepState::Skipped, now);
            }
        }
    }

    fn interrupt_jobs(&mut self, now: Moment) {
        for index in 0..self.steps.len() {
            self.interrupt(index, Interruption::Overtaken, now);
        }
    }

    pub(super) fn power_off(&mut self, even_if_failed: bool) -> Result<(), Refusal> {
        let allowed = self.head.phase == Phase::Drained || (even_if_failed && self.head.phase.is_verdict());
        if !allowed || self.head.rebooted {
            return Err(Refusal::NotDrained);
        }
        if !self.head.claims.shutting_down() {
            self.head.power = Some(Power::Poweroff);
        }
        Ok(())
    }

    pub(super) fn is_going_down(&self) -> bool {
        self.head.power.is_some() && self.is_settled()
    }

    pub(super) fn restart(&mut self, now: Moment) {
        for index in 0..self.steps.len() {
            match self.steps[index].activity {
                Activity::Working { .. } => self.step_mut(index).activity = Activity::Pausing { until: now },
                Activity::Stopping { job, .. } => self.end_job(job, false, String::new(), now),
                Activity::Idle | Activity::Pausing { .. } => {}
            }
        }
        if self.awaits_delivery() {
            self.head.flush = Flush::Until(now + MARGIN);
        }
    }

    pub(super) fn boot(&mut self, time: Timestamp, now: Moment) {
        let age = Duration::try_from(time.duration_since(self.head.started)).unwrap_or_default();
        self.head.origin = (now, age.max(self.head.age_at_phase));
        (self.head.claims, self.head.rebooted, self.head.then, self.head.power) = (Claims::default(), true, None, None);
        self.head.dismissed.clear();
        for index in 0..self.steps.len() {
            if !self.steps[index].is_idle() {
                let step = self.step_mut(index);
                step.running_since = None;
                step.finish_because(StepState::Failed, "the machine went down while it ran", now);
            }
        }
        let was_draining = matches!(self.head.phase, Phase::Waiting { .. } | Phase::Draining | Phase::Releasing { .. });
        if self.head.kind == Kind::Terminate && was_draining {
            self.leave_queue();
            self.halt(Phase::Failed, "the machine went down before the drain ended".to_owned(), now);
        } else if self.head.phase == Phase::Restored
            || (self.head.kind == Kind::Terminate && self.head.phase.is_verdict())
        {
            // Sent now, an old `drained` would be false.
            self.head.flush = Flush::Done;
        } else {
            self.begin_undo("the machine is back".to_owned(), now);
        }
    }
}
