//! What withdrawals, cancels, crashes and boots do to a run.

use std::time::Duration;

use jiff::Timestamp;

use super::header::{Delivery, Outcome, Phase};
use super::progress::{Activity, Check};
use super::request::{MOST_IDS, Request, Stage, Verdict, keep_newest};
use super::{Cause, MARGIN, Moment, Notice, Refusal, Run};
use crate::protocol::{Kind, RunState, StepState};

const MOST_DISMISSED: usize = 8;

impl Run {
    /// Removes the requests of a notice that was called off.
    ///
    /// An event that vanishes during a shutdown has begun rather than been called off. So then only the shutdown
    /// itself can be withdrawn, by the stage that it has reached. That takes the withdrawals along that came meanwhile.
    pub(super) fn withdraw(&mut self, trigger: &str, event: &str, now: Moment) {
        self.header.dismissed.retain(|notice| !notice.is(trigger, event));
        self.header.unconfirmed.retain(|notice| !notice.is(trigger, event));
        let shutting_down = self.header.shutting_down();
        let requests = &mut self.header.requests;
        let stages = requests.iter().filter(|it| it.is_shutdown()).map(|it| &it.notice);
        let ends_shutdown =
            stages.max_by_key(|it| it.cause == Cause::StopPhase).is_some_and(|it| it.is(trigger, event));
        for request in requests.iter_mut().filter(|it| it.notice.is(trigger, event) && !it.is_shutdown()) {
            request.is_withdrawn = true;
        }
        let goes = |it: &mut Request| (ends_shutdown || !shutting_down) && (it.is_withdrawn || it.is_shutdown());
        if !self.remove_requests(goes) {
            return;
        }
        self.undo_if_unwanted(format!("{trigger} withdrew its request"), now);
        self.count_as_down();
        if let Some(state) = self.header.phase.verdict() {
            // The verdict was for the withdrawn request, among others.
            let delivered = self.header.phase;
            self.enter(Phase::DRAINING, "");
            self.count_as_down();
            self.conclude(now);
            if self.header.phase.verdict() == Some(state) {
                self.header.phase = delivered;
            }
            if self.is_power_overdue(now) {
                self.fail_power("a shutdown was in its way for too long");
            }
        }
    }

    /// Removes requests that were called off, with what they had begun besides steps. Returns whether there were any.
    pub(super) fn remove_requests(&mut self, goes: impl FnMut(&mut Request) -> bool) -> bool {
        let requests = &mut self.header.requests;
        let removed: Vec<Request> = requests.extract_if(.., goes).collect();
        let is_final = |request: &Request| request.kind() == Some(Kind::Terminate) && request.keeps_machine_out();
        if removed.iter().any(is_final) && !requests.iter().any(is_final) {
            self.header.retired = self.header.retired_earlier;
        }
        if removed.iter().any(|request| request.own_shutdown) {
            self.clear_power_actions();
        }
        !removed.is_empty()
    }

    /// Takes notices out of the queue that their cloud could call off unseen: those of `trigger`, or of any.
    pub(super) fn set_aside_queued_notices(&mut self, trigger: Option<&str>, now: Moment) {
        let queued = self.header.requests.iter().filter(|it| it.stage == Stage::Queued).map(|it| &it.notice);
        let is_unwatched = |it: &&Notice| it.is_from_cloud() && !it.certain && trigger.is_none_or(|t| it.trigger == t);
        for notice in queued.filter(is_unwatched).cloned().collect::<Vec<_>>() {
            self.withdraw(&notice.trigger, &notice.event, now);
            if !self.notices().any(|kept| kept.is(&notice.trigger, &notice.event)) {
                self.header.unconfirmed.push(notice);
            }
        }
    }

    /// Puts the machine back in service if no request keeps it out.
    pub(super) fn undo_if_unwanted(&mut self, why: String, now: Moment) {
        if !self.header.retired && !self.header.requests.iter().any(Request::keeps_machine_out) {
            self.begin_undo(why, now);
        }
    }

    pub(super) fn cancel(&mut self, request: Option<String>, now: Moment) -> Result<(), Refusal> {
        if self.is_past_recall() {
            return Err(Refusal::ShuttingDown);
        }
        if let Some(id) = request {
            let summary = &mut self.header.summary;
            summary.request = Some(id.clone());
            summary.cancels.push(id);
            keep_newest(&mut summary.cancels, MOST_IDS);
        }
        self.dismiss_events();
        self.dismiss_gates();
        if self.header.phase != Phase::Undoing && self.header.phase.outcome() != Some(Outcome::Restored) {
            self.begin_undo(String::new(), now);
        }
        Ok(())
    }

    /// Whether an asker has been told `drained`, or the machine goes whatever the drain does.
    pub(super) fn may_be_leaving(&self, now: Moment) -> bool {
        let is_removal = |request: &Request| request.is_removal_ahead(Duration::ZERO, now);
        let is_drained = self.header.summary.has_passed || self.header.phase.verdict() == Some(RunState::Drained);
        is_drained || self.header.requests.iter().any(is_removal)
    }

    /// Remembers the cloud's events that a cancel overrules, so that a restarted agent does not drain for them again.
    ///
    /// A removal with no set time is left out, since a later one could not be distinguished from it.
    fn dismiss_events(&mut self) {
        let is_distinct = |it: &&Notice| it.is_from_cloud() && (it.limit.is_some() || it.cause == Cause::Asked);
        let unconfirmed = std::mem::take(&mut self.header.unconfirmed);
        let notices = self.header.requests.iter().map(|request| &request.notice).chain(&unconfirmed);
        self.header.dismissed.extend(notices.filter(is_distinct).cloned());
        keep_newest(&mut self.header.dismissed, MOST_DISMISSED);
    }

    /// Remembers the gates that a cancel overrules. One of 0.1.0 has no name.
    fn dismiss_gates(&mut self) {
        let notices = self.header.requests.iter().map(|request| &request.notice);
        let names = notices.filter(|it| it.request.is_some() && !it.event.is_empty()).map(|it| it.event.clone());
        self.header.cancelled_gates.extend(names);
        keep_newest(&mut self.header.cancelled_gates, MOST_IDS);
    }

    /// Whether `notice` is from a gate whose drain has been cancelled.
    pub(super) fn has_cancelled(&self, notice: &Notice) -> bool {
        notice.request.is_some() && self.header.cancelled_gates.contains(&notice.event)
    }

    pub(super) fn abort(&mut self, now: Moment) {
        if self.header.phase.outcome().is_none() {
            self.call_off_drain(Phase::Aborting, String::new(), now);
        }
    }

    /// Ends every request and every running step.
    pub(super) fn call_off_drain(&mut self, phase: Phase, why: String, now: Moment) {
        let requests = std::mem::take(&mut self.header.requests);
        self.header.summary.has_passed = false;
        let called_off = &mut self.header.summary.called_off;
        called_off.extend(requests.iter().flat_map(Request::ids).cloned());
        keep_newest(called_off, MOST_IDS);
        self.leave_queue();
        self.enter(phase, why);
        self.skip_pending_steps(now);
        self.interrupt_jobs(now);
    }

    /// Resumes after a crash of the agent, in which every job died. A queued notice has to be listed again.
    pub(super) fn restart(&mut self, now: Moment) {
        for index in 0..self.steps.len() {
            if self.steps[index].undo_until.is_some() && !self.steps[index].is_idle() {
                // The time for which the agent was dead does not count against an undo.
                self.step_mut_unreported(index).undo_until = Some(now + self.plan.undo_timeout);
            }
            match self.steps[index].activity {
                Activity::Working { .. } => self.step_mut(index).activity = Activity::Pausing { until: now },
                Activity::Stopping { .. } => self.end_job(index, false, String::new(), now),
                Activity::Checking { .. } => {
                    let step = self.step_mut_unreported(index);
                    step.activity = Activity::Idle;
                    step.check = Check::Due;
                }
                Activity::Idle | Activity::Pausing { .. } => {}
            }
        }
        if self.awaits_delivery() {
            self.set_delivery(Delivery::Pending { until: now + MARGIN });
        }
        self.end_what_is_overdue(now);
        self.set_aside_queued_notices(None, now);
        // An event with no set time may have been followed by another of its name.
        self.header.dismissed.retain(|notice| notice.due_at.is_some() || notice.limit.is_none_or(|limit| now < limit));
    }

    /// Ends the requests whose time ran out while the agent was stopped or frozen, so that none starts a step or a
    /// power-off now.
    pub(super) fn end_what_is_overdue(&mut self, now: Moment) {
        const WHY: &str = "the agent was not running in time";
        if self.is_power_overdue(now) {
            self.fail_power(WHY);
        }
        for index in 0..self.header.requests.len() {
            let request = &self.header.requests[index];
            let is_late = request.is_open() && now >= request.time_limit(&self.plan).deadline;
            // Its verdict will name the step that was cut short.
            let fails_anyway = matches!(self.header.phase, Phase::Draining { .. }) && !self.judge(request).is_drained();
            if is_late && !fails_anyway && !request.goes_regardless() {
                self.end_request(index, Verdict::new(RunState::TimedOut, WHY), now);
                // Its slot may have been given up for a pass that never came.
                if matches!(self.header.phase, Phase::Draining { releasing_since: Some(_) }) {
                    self.take_back_slot();
                }
            }
        }
    }

    /// Resumes after a boot: ends every request, and begins the undo unless the machine is retired.
    pub(super) fn boot(&mut self, time: Timestamp, now: Moment) {
        let phase = self.header.phase;
        let ended_at = if let Phase::Ended { age, .. } = phase { age } else { Duration::ZERO };
        let origin = &mut self.header.origin;
        let age = Duration::try_from(time.duration_since(origin.started)).unwrap_or_default();
        origin.anchor = (now, age.max(ended_at));
        origin.in_earlier_boot = true;
        // A gate that is still there finds itself unanswered, and asks again.
        self.header.requests.clear();
        self.header.dismissed.clear();
        self.header.unconfirmed.clear();
        for index in 0..self.steps.len() {
            if self.steps[index].is_being_checked() {
                self.step_mut(index).activity = Activity::Idle;
            } else if !self.steps[index].is_idle() {
                let step = self.step_mut(index);
                step.running_since = None;
                step.finish_because(StepState::Failed, "the machine went down while it ran", now);
            }
        }
        if self.header.retired && phase.is_under_way() {
            let why = "the machine went down before the drain ended".to_owned();
            self.leave_queue();
            self.skip_pending_steps(now);
            self.header.summary.failure.clone_from(&why);
            self.end(Outcome::Verdict(RunState::Failed), why, now);
        } else if phase.outcome() == Some(Outcome::Restored) || (self.header.retired && phase.verdict().is_some()) {
            // Sent now, an old `drained` would be false.
            self.set_delivery(Delivery::Done);
        } else {
            self.begin_undo("the machine is back".to_owned(), now);
        }
    }
}
