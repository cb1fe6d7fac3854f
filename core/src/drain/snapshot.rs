//! The present state of a run, as watchers and reporters see it, and what it means for a cloud that waits.

use std::sync::Arc;

use super::request::{Request, Verdict};
use super::{Cause, Moment, Notice, OnFailure, PowerAction, Run, Slot};
use crate::protocol::{Answer, Report, RunState};

/// What the agent's parts can see of the run at one moment.
///
/// A restarted agent shows the same snapshot again, so parts act on the state that it shows, not on changes to it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Snapshot {
    /// The current run, or the last one.
    pub report: Option<Arc<Report>>,
    /// The answers to gates. Empty if no run describes the machine.
    pub answers: Arc<[Answer]>,
    /// When `report` and `answers` were made.
    pub reported_at: Moment,
    /// The run has ended and its final report is out, so the machine may be released.
    pub settled: bool,
    pub slot: Slot,
    /// The agent should take the machine down now.
    pub power: Option<PowerAction>,
    /// A step has begun and is not undone, in this run or in one that it took over from.
    pub(super) has_begun: bool,
    /// Each request, with its verdict once it has one. Empty after a cancel or a boot.
    requests: Vec<(Notice, Option<Verdict>)>,
    /// A cloud's events that wait to be listed again.
    unconfirmed: Vec<Notice>,
    /// The gates that have to confirm their requests, each with the moment by which.
    pub(super) challenges: Vec<(String, Moment)>,
}

/// What a scaling group's lifecycle hook needs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum HookAction {
    /// Keep the hook from timing out.
    Extend,
    /// `CONTINUE` or `ABANDON`, which both clouds spell alike.
    Complete(&'static str),
}

impl Snapshot {
    /// Updates every field from `run`, except the report and the answers. Returns whether any changed.
    pub fn follow(&mut self, run: &Run) -> bool {
        let with_verdict = |it: &Request| (it.notice.clone(), it.ending().map(|ending| ending.verdict.clone()));
        let requests: Vec<_> = run.header.requests.iter().map(with_verdict).collect();
        let challenge = |it: &Request| Some((it.notice.event.clone(), it.gate.as_ref()?.confirm_by?));
        let challenges: Vec<_> = run.header.requests.iter().filter_map(challenge).collect();
        let changed = self.settled != run.is_settled()
            || self.slot != run.slot()
            || self.power != run.power()
            || self.has_begun != run.has_begun()
            || self.unconfirmed != run.header.unconfirmed
            || self.challenges != challenges
            || self.requests != requests;
        self.settled = run.is_settled();
        self.slot = run.slot();
        self.power = run.power();
        self.has_begun = run.has_begun();
        self.requests = requests;
        self.challenges = challenges;
        self.unconfirmed.clone_from(&run.header.unconfirmed);
        changed
    }

    /// Takes in a new report of `run`.
    pub fn set_report(&mut self, run: &Run, report: Arc<Report>, now: Moment) {
        self.answers = run.answers(&report, now).into();
        self.report = Some(report);
        self.reported_at = now;
    }

    /// `report` with its elapsed times brought up to `now`.
    pub fn report_at(&self, now: Moment) -> Option<Arc<Report>> {
        self.report.as_ref().map(|report| Arc::new(report.aged(now.since(self.reported_at))))
    }

    /// The run that describes the machine, which the verdict of an earlier boot does not.
    pub fn current_report(&self) -> Option<&Report> {
        self.report.as_deref().filter(|report| !report.earlier_boot)
    }

    /// Whether the run has taken the machine out of service, wholly or in part. That can outlast a boot.
    pub(super) fn is_out(&self) -> bool {
        self.report.as_deref().is_some_and(|report| match report.state {
            RunState::Restored => false,
            RunState::Draining | RunState::Drained => true,
            _ => self.has_begun || report.steps.iter().any(|step| step.attempts > 0),
        })
    }

    /// `notice` as the run has it, where the config may have made its kind more final.
    pub fn as_admitted(&self, notice: Notice) -> Notice {
        let is_own =
            |own: &&Notice| own.kind >= notice.kind && own.repeats(&Notice { kind: own.kind, ..notice.clone() });
        self.notices().filter(is_own).min_by_key(|own| own.kind).cloned().unwrap_or(notice)
    }

    /// The report as the sender of an admitted `notice` should read it, and whether it is that sender's last.
    pub fn report_for(&self, notice: &Notice, now: Moment) -> (Option<Arc<Report>>, bool) {
        let report = self.report_at(now);
        if notice.cause != Cause::Asked || self.requests.is_empty() {
            return (report, self.settled);
        }
        let called_off = Some(Verdict::new(RunState::Cancelled, "the run goes on for another request"));
        let own = self.requests.iter().find(|(own, _)| own.repeats(notice));
        let (Some(run), Some(verdict)) = (&report, own.map_or(&called_off, |(_, verdict)| verdict)) else {
            return (report, self.settled);
        };
        if run.state == verdict.state {
            return (report, self.settled);
        }
        let detail = if verdict.is_drained() { String::new() } else { verdict.reason() };
        let own_report = Report { state: verdict.state, kind: notice.kind, detail, ..Report::clone(run) };
        (Some(Arc::new(own_report)), true)
    }

    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.requests.iter().map(|(notice, _)| notice)
    }

    /// Whether the machine is shutting down, or will be as soon as the final report is out.
    pub fn is_going_down(&self) -> bool {
        let is_drained = self.current_report().is_some_and(|report| report.state == RunState::Drained);
        self.notices().any(|notice| notice.cause.is_shutdown() || (is_drained && notice.then.is_some()))
    }

    /// Whether the run has settled while answering a notice of `trigger`.
    pub fn has_settled_for(&self, trigger: &str) -> bool {
        self.settled && self.notices().any(|notice| notice.trigger == trigger)
    }

    /// The ids of the events of one source that the run answers, or has set aside.
    pub fn events_of<'a>(&'a self, trigger: &'a str, source: &'a str) -> impl Iterator<Item = &'a str> {
        self.notices().chain(&self.unconfirmed).filter_map(move |notice| notice.id_within(trigger, source))
    }

    /// The verdicts that let a cloud have the machine now, with their notices.
    fn released(&self, on_failure: OnFailure) -> impl Iterator<Item = (&Notice, RunState)> {
        let verdicts = self.requests.iter().filter_map(|(notice, verdict)| Some((notice, verdict.as_ref()?.state)));
        verdicts.filter(move |(notice, state)| self.settled && !notice.is_past && on_failure.releases(*state))
    }

    /// The ids of the events of one source that may go ahead now, each with the notice that it drained for.
    pub fn released_events<'a>(
        &'a self,
        trigger: &'a str,
        source: &'a str,
        on_failure: OnFailure,
    ) -> impl Iterator<Item = (&'a str, &'a Notice)> {
        self.released(on_failure).filter_map(move |(notice, _)| Some((notice.id_within(trigger, source)?, notice)))
    }

    /// The request that the hook of `source` waits for. A past event has none: a hook that is found is the next one's.
    pub fn hook_request(&self, trigger: &str, source: &str) -> Option<&(Notice, Option<Verdict>)> {
        self.requests.iter().rfind(|(notice, _)| notice.id_within(trigger, source).is_some() && !notice.is_past)
    }

    /// `None` if the hook of `source` has no request, or is left to time out.
    pub fn hook_action(&self, trigger: &str, source: &str, on_failure: OnFailure) -> Option<HookAction> {
        let (_, verdict) = self.hook_request(trigger, source)?;
        if !self.settled {
            return Some(HookAction::Extend);
        }
        match verdict.as_ref().map(|verdict| verdict.state) {
            None => Some(HookAction::Extend),
            Some(RunState::Drained) => Some(HookAction::Complete("CONTINUE")),
            Some(state) => on_failure.releases(state).then_some(HookAction::Complete("ABANDON")),
        }
    }

    /// Whether a cloud that takes a power-off as its answer should get it now.
    pub fn owes_power_off(&self, trigger: &str, on_failure: OnFailure) -> bool {
        let is_going = self.power.is_some() || self.notices().any(|notice| notice.cause.is_shutdown());
        !is_going && self.released(on_failure).any(|(it, _)| it.trigger == trigger && it.cause == Cause::Held)
    }
}
