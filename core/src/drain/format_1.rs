//! Reads a run that release 0.1.0 saved. That kept one kind, one clock and one verdict for all its notices.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;

use super::header::{self, Delivery, Origin, Outcome, Summary};
use super::progress::Progress;
use super::request::{Ending, Request, Stage, Verdict};
use super::{Cause, Moment, Notice, Plan, PowerAction, Run, Slot};
use crate::protocol::{Kind, RunState};

/// The mailbox of a saved request is not known, so its gate gets the time that the slowest needs.
const CONFIRM_WITHIN: Duration = Duration::from_secs(90);
/// The events that stood whether or not they were still listed: those of a lifecycle hook.
const CERTAIN_EVENTS: [&str; 2] = ["auto scaling/scale-in", "hook/scale-in"];

#[derive(Deserialize)]
pub struct Changes {
    #[serde(rename = "head")]
    header: Header,
    steps: BTreeMap<usize, Progress>,
}

#[derive(Deserialize)]
struct Header {
    id: String,
    seq: u64,
    started: Timestamp,
    trigger: String,
    request: Option<String>,
    kind: Kind,
    teardown: bool,
    phase: Phase,
    detail: String,
    claims: Vec<Claim>,
    origin: (Moment, Duration),
    age_at_phase: Duration,
    age_at_deadline: Duration,
    clock_from: Moment,
    jobs: u64,
    slot: Slot,
    flush: Flush,
    then: Option<PowerAction>,
    power: Option<PowerAction>,
    rebooted: bool,
    #[serde(default)]
    dismissed: Vec<Notice>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    Waiting { until: Moment },
    Draining,
    Releasing { since: Moment },
    Drained,
    Failed,
    TimedOut,
    Aborting,
    Aborted,
    Undoing,
    UndoFailed,
    Restored,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Flush {
    NotYet,
    Until(Moment),
    Done,
}

#[derive(Deserialize)]
struct Claim {
    notice: Notice,
    since: Moment,
    /// Its kind added nothing to the run.
    echo: bool,
    own: bool,
}

/// Rebuilds a run from its first line and the changes since, unless they do not fit the plan.
pub fn restore(plan: Arc<Plan>, saved: Vec<Changes>) -> Option<Run> {
    let converted =
        saved.into_iter().map(|Changes { header, steps }| super::Changes { header: header.convert(), steps });
    let mut run = Run::restore(plan, converted)?;
    let has_begun = run.has_begun();
    let verdict = run.header.phase.verdict();
    run.header.retired &= has_begun || verdict == Some(RunState::Drained);
    for index in 0..run.header.requests.len() {
        let Some(state) = verdict else { break };
        let mut verdict = run.judge(&run.header.requests[index]);
        if verdict.state != state {
            verdict = Verdict::new(state, run.header.summary.detail.clone());
        }
        if !verdict.is_drained() {
            run.header.summary.failure = verdict.reason();
        }
        let (anchor, anchor_age) = run.header.origin.anchor;
        let age = if let header::Phase::Ended { age, .. } = run.header.phase { age } else { anchor_age };
        let (at, served) = (anchor + age.saturating_sub(anchor_age), has_begun || verdict.is_drained());
        run.header.requests[index].stage = Stage::Ended(Ending { verdict, at, seq: run.header.seq, served });
    }
    for (step, rules) in run.steps.iter_mut().zip(&run.plan.steps) {
        step.eased = run.header.summary.teardown && rules.eased_by_teardown && step.began.is_some();
    }
    let followers_ranks = run.plan.max_after_each(|index| run.steps[index].began.map(Reverse));
    let (anchor, anchor_age) = run.header.origin.anchor;
    for (step, followers_rank) in run.steps.iter_mut().zip(followers_ranks) {
        if let (Some(rank), Some(Reverse(lowest))) = (&mut step.began, followers_rank) {
            *rank = lowest.min(*rank);
        }
        step.done_at = anchor + step.offset.unwrap_or_default().saturating_add(step.spent).saturating_sub(anchor_age);
        step.confirmed_at = step.done_at;
    }
    Some(run)
}

impl Header {
    fn convert(self) -> header::Header {
        let phase = self.new_phase();
        let mut requests: Vec<Request> = self.claims.iter().map(|claim| self.request_for(claim)).collect();
        let latest_id = Vec::from_iter(self.request.clone());
        if let Some(request) = requests.iter_mut().rfind(|it| it.gate.is_some() && it.ids() != latest_id) {
            request.record_posts(&latest_id, request.arrived);
        }
        if let Some(last) = requests.iter_mut().rfind(|request| !request.is_shutdown()) {
            last.notice.then = self.power.or(self.then);
        }
        let was_called_off = !phase.is_under_way() && phase.verdict().is_none();
        let summary = Summary {
            teardown: self.teardown,
            detail: self.detail,
            deadline: self.age_at_deadline,
            request: self.request,
            called_off: if was_called_off { latest_id } else { Vec::new() },
            has_passed: phase.verdict() == Some(RunState::Drained),
            ..Summary::new(self.kind)
        };
        let (id, trigger, started) = (self.id, self.trigger, self.started);
        header::Header {
            origin: Origin { id, trigger, started, anchor: self.origin, in_earlier_boot: self.rebooted },
            phase,
            requests,
            summary,
            slot: self.slot,
            retired: self.kind == Kind::Terminate && !was_called_off,
            retired_earlier: false,
            power_begun: None,
            dismissed: self.dismissed,
            cancelled_gates: Vec::new(),
            unconfirmed: Vec::new(),
            seq: self.seq,
            jobs: self.jobs,
        }
    }

    fn new_phase(&self) -> header::Phase {
        let outcome = match self.phase {
            Phase::Waiting { .. } => return header::Phase::Waiting { since: self.clock_from, queued: true },
            Phase::Draining => return header::Phase::DRAINING,
            Phase::Releasing { since } => return header::Phase::Draining { releasing_since: Some(since) },
            Phase::Aborting => return header::Phase::Aborting,
            Phase::Undoing => return header::Phase::Undoing,
            Phase::Drained => Outcome::Verdict(RunState::Drained),
            Phase::Failed => Outcome::Verdict(RunState::Failed),
            Phase::TimedOut => Outcome::Verdict(RunState::TimedOut),
            Phase::Aborted => Outcome::Aborted,
            Phase::UndoFailed => Outcome::UndoFailed,
            Phase::Restored => Outcome::Restored,
        };
        let delivery = match self.flush {
            Flush::Until(until) => Delivery::Pending { until },
            Flush::NotYet | Flush::Done => Delivery::Done,
        };
        header::Phase::Ended { outcome, age: self.age_at_phase, delivery }
    }

    /// An open request. `restore` ends it if the run had ended.
    fn request_for(&self, claim: &Claim) -> Request {
        let in_stop_phase = self.claims.iter().any(|other| other.notice.cause == Cause::StopPhase);
        let delay_is_over = in_stop_phase && claim.notice.cause == Cause::ShutdownDelay;
        let notice = Notice {
            kind: if claim.echo { self.kind } else { claim.notice.kind },
            limit: if delay_is_over { None } else { claim.notice.limit },
            certain: CERTAIN_EVENTS.contains(&claim.notice.event.as_str()),
            teardown: self.teardown,
            confirm_within: CONFIRM_WITHIN,
            then: None,
            ..claim.notice.clone()
        };
        let (stage, clock_from) = match self.phase {
            Phase::Waiting { until } => (Stage::Queued, until),
            _ => (Stage::Active, self.clock_from),
        };
        Request { stage, clock_from, own_shutdown: claim.own, ..Request::new(notice, claim.since) }
    }
}
