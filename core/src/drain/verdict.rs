//! Each request is judged by the steps that it wants. The run ends when the last one has been.

use std::time::Duration;

use super::admission::SHORTEST_RETRY;
use super::demand::Demand;
use super::header::{Outcome, Phase};
use super::progress::{Activity, Progress};
use super::request::{Ending, Request, Stage, Verdict};
use super::time_limit::TimeLimit;
use super::{MARGIN, Moment, PowerAction, Run, StepRules};
use crate::protocol::{Kind, RunState, StepState};

impl Run {
    fn steps_wanted_by(&self, request: &Request) -> impl Iterator<Item = (&StepRules, &Progress)> {
        self.plan.steps.iter().zip(&self.steps).filter(|(rules, _)| request.wants(rules))
    }

    /// The verdict that `request` would get if it ended now.
    pub(super) fn judge(&self, request: &Request) -> Verdict {
        let missing =
            || self.steps_wanted_by(request).filter(|(rules, step)| !rules.optional && step.state != StepState::Done);
        let blame = |step_state: StepState, state: RunState| {
            let (rules, step) = missing().find(|(_, step)| step.state == step_state)?;
            Some(Verdict { state, step: rules.name.clone(), detail: step.detail.clone() })
        };
        let Some((first, _)) = missing().next() else { return Verdict::new(RunState::Drained, "") };
        let blocked_by_another = || {
            let mut steps = self.plan.steps.iter().zip(&self.steps);
            let (failed, _) =
                steps.find(|(rules, step)| step.has_failed() && !rules.optional && !request.wants(rules))?;
            let why =
                format!("{} did not run, since {} failed for another request; ask again", first.name, failed.name);
            (!request.goes_regardless()).then(|| Verdict::new(RunState::Failed, why))
        };
        blame(StepState::Failed, RunState::Failed)
            .or_else(|| blame(StepState::TimedOut, RunState::TimedOut))
            .or_else(|| blame(StepState::Running, RunState::TimedOut))
            .or_else(blocked_by_another)
            .unwrap_or_else(|| Verdict::new(RunState::TimedOut, format!("no time was left for {}", first.name)))
    }

    /// Gives a verdict to each request whose steps have ended, or whose time has.
    pub(super) fn judge_requests(&mut self, demand: &Demand, now: Moment) {
        let mut verdicts = Vec::new();
        for index in 0..self.header.requests.len() {
            if self.can_be_judged(index, demand.cap, now) {
                verdicts.push((index, self.judge(&self.header.requests[index])));
            }
        }
        let is_final = |(index, verdict): &(usize, Verdict)| {
            verdict.is_drained() && self.header.requests[*index].kind() == Some(Kind::Terminate)
        };
        let for_good = verdicts.iter().any(is_final);
        let any_drained = verdicts.iter().any(|(_, verdict)| verdict.is_drained());
        let awaits_release = any_drained && !self.release_slot_if_owed(for_good, now);
        for (index, verdict) in verdicts {
            let request = &self.header.requests[index];
            if awaits_release && (verdict.is_drained() || request.goes_regardless()) {
                continue;
            }
            match self.deferral(request, &verdict, demand.cap, now) {
                Some(until) => self.header.requests[index].stage = Stage::Deferred { until },
                None => self.end_request(index, verdict, now),
            }
        }
    }

    /// Whether a request can be judged now.
    fn can_be_judged(&mut self, index: usize, cap: Option<TimeLimit>, now: Moment) -> bool {
        if !self.header.requests[index].is_open() {
            return false;
        }
        let out_of_time = self.is_due(self.time_limit_of(&self.header.requests[index], cap).deadline, now);
        let request = &self.header.requests[index];
        if request.stage == Stage::Queued {
            return out_of_time;
        }
        if request.goes_regardless() {
            // Its verdict lets the machine go, so it waits for the other requests too.
            let others_wait = self.header.requests.iter().any(|other| other.stage == Stage::Queued);
            return !self.steps.iter().any(Progress::is_busy) && (out_of_time || !others_wait);
        }
        let mut busy = self.steps_wanted_by(request).map(|(_, step)| step).filter(|step| step.is_busy());
        if out_of_time {
            // Steps that are still busy either go on for a later request, or are about to end.
            !busy.any(|step| matches!(step.activity, Activity::Stopping { .. }))
        } else {
            busy.next().is_none()
        }
    }

    /// When to resume `request`, if the earlier limit of another removal has cut it short.
    fn deferral(&self, request: &Request, verdict: &Verdict, cap: Option<TimeLimit>, now: Moment) -> Option<Moment> {
        let until = cap.filter(|cap| now >= cap.deadline)?.limit + MARGIN;
        let has_time_left =
            request.is_removal_ahead(SHORTEST_RETRY, until) && until < request.time_limit(&self.plan).deadline;
        (has_time_left && !verdict.is_drained() && !self.header.shutting_down()).then_some(until)
    }

    pub(super) fn end_request(&mut self, index: usize, verdict: Verdict, now: Moment) {
        let request = &mut self.header.requests[index];
        let is_draining = matches!(self.header.phase, Phase::Draining { .. });
        let served = verdict.is_drained() || (is_draining && request.stage == Stage::Active);
        if !verdict.is_drained() {
            request.notice.then = None;
        }
        if let Some(gate) = &mut request.gate {
            gate.confirm_by = None;
        }
        self.header.summary.has_passed |= verdict.is_drained();
        self.header.retired |= verdict.is_drained() && request.kind() == Some(Kind::Terminate);
        request.stage = Stage::Ended(Ending { verdict, at: now, seq: self.header.seq, served });
        if request.is_drained() && request.kind() >= Some(Kind::Stop) {
            self.drop_reboots_of_others(index);
        }
    }

    /// Drops the reboots that would put the machine back to work behind the request at `passed`.
    fn drop_reboots_of_others(&mut self, passed: usize) {
        for (index, request) in self.header.requests.iter_mut().enumerate() {
            request.notice.then.take_if(|action| *action == PowerAction::Reboot && index != passed);
        }
    }

    /// Keeps the report's kind and deadline in line with the requests.
    pub(super) fn summarise_open_requests(&mut self) {
        if self.header.open_requests().next().is_none() {
            return;
        }
        let Some(time_limit) = self.last_time_limit() else { return };
        let standing = self.header.requests.iter().filter(|request| request.is_open() || request.is_drained());
        let kind = standing.filter_map(Request::kind).max();
        let teardown = self.header.open_requests().all(|request| request.notice.teardown);
        let deadline = self.age(time_limit.deadline);
        let summary = &mut self.header.summary;
        summary.kind = kind.unwrap_or(summary.kind);
        summary.teardown = teardown;
        summary.deadline = deadline;
    }

    /// Once no request is open, ends the running jobs and then the run, with the verdict of its last requests.
    pub(super) fn conclude(&mut self, now: Moment) {
        self.leave_queue();
        self.interrupt_jobs(now);
        if !matches!(self.header.phase, Phase::Draining { .. }) {
            // An undo that a request interrupted may still be stopping.
            self.kill_stopping_jobs(now, |_, _| true);
        }
        if !self.is_idle() {
            return;
        }
        self.skip_pending_steps(now);
        let (verdict, kind) = self.last_verdict(now);
        self.header.summary.kind = kind;
        if verdict.is_drained() {
            self.header.summary.failure.clear();
        } else {
            self.header.summary.failure = verdict.reason();
            // The machine stays up after a failure, whoever wanted it off.
            self.clear_power_actions();
        }
        let own_detail = verdict.step.is_empty().then_some(verdict.detail);
        let detail = self.settle_slot().or(own_detail).unwrap_or_default();
        self.end(Outcome::Verdict(verdict.state), detail, now);
    }

    /// The worst verdict among the requests that ended last and the removals that are still ahead, and its kind.
    fn last_verdict(&self, now: Moment) -> (Verdict, Kind) {
        let requests = || self.header.requests.iter().filter(|request| !request.own_shutdown);
        let last = requests().filter_map(Request::ending).map(|ending| ending.seq).max();
        let failures = requests().filter_map(|request| {
            let verdict = request.ending().map_or_else(|| self.judge(request), |ending| ending.verdict.clone());
            let counts =
                request.ending().is_none_or(|it| Some(it.seq) == last) || request.is_removal_ahead(Duration::ZERO, now);
            (counts && !verdict.is_drained()).then_some((verdict, request.notice.kind))
        });
        let worst = failures.max_by_key(|(verdict, kind)| (verdict.state == RunState::Failed, *kind));
        let drained_for = requests().filter(|request| request.is_drained()).filter_map(Request::kind).max();
        match (worst, drained_for) {
            (Some(failure), _) => failure,
            (None, Some(kind)) => (Verdict::new(RunState::Drained, ""), kind),
            (None, None) => {
                (Verdict::new(RunState::Failed, "nobody wants the drain any more"), self.header.summary.kind)
            }
        }
    }
}
