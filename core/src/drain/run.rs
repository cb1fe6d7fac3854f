//! A run's state, and the handling of every event.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::header::{Delivery, Header, Outcome, Phase};
use super::progress::Progress;
use super::request::Request;
use super::{DesiredSlot, Event, Job, JobAction, MARGIN, Moment, Plan, Refusal};
use crate::protocol::StepState;

/// The time to get past three addresses of a store that do not answer.
const STORE_FAILOVER: Duration = Duration::from_secs(15);

/// What changed since the last save.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    #[serde(rename = "head")]
    pub(super) header: Header,
    pub(super) steps: BTreeMap<usize, Progress>,
}

/// The record of what a machine's steps have done, and the requests that share it.
#[derive(Debug, Clone)]
pub struct Run {
    pub(super) plan: Arc<Plan>,
    pub(super) header: Header,
    pub(super) steps: Vec<Progress>,
    pub(super) actions: Vec<JobAction>,
    wake: Option<Moment>,
    /// A step has changed during this event.
    touched: bool,
    /// The steps that changed since the last save; `None` if nothing did.
    unsaved: Option<BTreeSet<usize>>,
}

impl Run {
    pub(super) fn with(plan: Arc<Plan>, header: Header, steps: Vec<Progress>) -> Self {
        Self { plan, header, steps, actions: Vec::new(), wake: None, touched: false, unsaved: None }
    }

    /// Rebuilds a run from `everything` and the changes since, unless they do not fit the plan.
    pub fn restore(plan: Arc<Plan>, saved: impl IntoIterator<Item = Changes>) -> Option<Self> {
        let mut saved = saved.into_iter().peekable();
        let steps = vec![Progress::default(); plan.steps.len()];
        let mut run = Self::with(plan, saved.peek()?.header.clone(), steps);
        for Changes { header, steps } in saved {
            run.header = header;
            for (index, step) in steps {
                *run.steps.get_mut(index)? = step;
            }
        }
        run.plan.is_sound().then_some(run)
    }

    pub fn everything(&self) -> Changes {
        Changes { header: self.header.clone(), steps: self.steps.iter().cloned().enumerate().collect() }
    }

    pub fn take_changes(&mut self) -> Option<Changes> {
        let steps = self.unsaved.take()?.into_iter().map(|index| (index, self.steps[index].clone())).collect();
        Some(Changes { header: self.header.clone(), steps })
    }

    pub fn handle(&mut self, event: Event, now: Moment) -> Result<Vec<JobAction>, Refusal> {
        let before = self.header.clone();
        let asks_again = matches!(event, Event::Notice(_) | Event::PowerOffFor(_)) && before.phase.verdict().is_some();
        let steps_before = (asks_again && !self.touched).then(|| self.steps.clone());
        let was_frozen = self.wake.is_some_and(|wake| now > wake + MARGIN);
        self.apply(event, now)?;
        if was_frozen {
            self.end_what_is_overdue(now);
        }
        self.advance(now);
        if steps_before.is_some_and(|steps| steps == self.steps) {
            self.keep_earlier_ending(&before, now);
        }
        if self.header != before {
            self.unsaved.get_or_insert_default();
        }
        if std::mem::take(&mut self.touched) || self.header.as_reported() != before.as_reported() {
            self.header.seq = self.header.seq.saturating_add(1);
        }
        Ok(std::mem::take(&mut self.actions))
    }

    /// Keeps the final report as it was after a request that found nothing to do, so that it is not sent again.
    fn keep_earlier_ending(&mut self, before: &Header, now: Moment) {
        let header = &mut self.header;
        if header.phase.verdict() == before.phase.verdict() && header.summary.kind == before.summary.kind {
            header.phase = before.phase;
            header.summary.deadline = before.summary.deadline;
            header.summary.detail.clone_from(&before.summary.detail);
            self.touched = false;
            self.advance(now);
        }
    }

    fn apply(&mut self, event: Event, now: Moment) -> Result<(), Refusal> {
        match event {
            Event::Notice(notice) => self.admit(notice, now),
            Event::PowerOffFor(notice) => self.power_off_for(notice, now)?,
            Event::MailboxEmptied => self.challenge_waiting_gates(now),
            Event::Withdraw { trigger, event } => self.withdraw(&trigger, &event, now),
            Event::Past { trigger, event } => {
                let notices = self.header.requests.iter_mut().map(|request| &mut request.notice);
                notices.filter(|notice| notice.is(&trigger, &event)).for_each(|notice| notice.is_past = true);
            }
            Event::Unwatched { trigger } => self.set_aside_queued_notices(Some(&trigger), now),
            Event::Cancel { request } | Event::CancelUnfinished { request } => self.cancel(request, now)?,
            Event::Abort => self.abort(now),
            Event::PowerOff { even_if_failed } => self.power_off(even_if_failed)?,
            Event::PowerDelayed(why) => self.delay_power(&why, now),
            Event::PowerAllowed => self.allow_power(now),
            Event::PowerFailed(why) => self.fail_power(&why),
            Event::Slot { generation, update } if generation == self.header.slot.generation => {
                self.apply_slot_update(update, now)
            }
            Event::Detail { job, detail } => {
                if let Some(index) = self.worked_on_by(job) {
                    self.step_mut(index).detail = detail;
                }
            }
            Event::Output { job, lines } => {
                if let Some(index) = self.worked_on_by(job) {
                    self.keep_output(index, lines);
                }
            }
            Event::Memo { job, memo } => {
                if let Some(index) = self.worked_on_by(job) {
                    self.step_mut(index).memo = Some(memo);
                }
            }
            Event::Ended { job, succeeded, detail } => {
                if let Some(index) = self.worked_on_by(job) {
                    self.end_job(index, succeeded, detail, now);
                }
            }
            Event::Checked { job, result } => {
                if let Some(index) = self.checked_by(job) {
                    self.end_check(index, result, now);
                }
            }
            Event::Delivered => self.set_delivery(Delivery::Done),
            Event::Restarted => self.restart(now),
            Event::Booted(time) => self.boot(time, now),
            // A tick only lets time pass. An update of an earlier slot is late.
            Event::Tick | Event::Slot { .. } => {}
        }
        Ok(())
    }

    /// Does all that is due by `now`, and works out when more will be.
    fn advance(&mut self, now: Moment) {
        loop {
            self.wake = None;
            let phase_before = self.header.phase;
            let requests_before = self.header.requests.clone();
            self.kill_overdue_jobs(now);
            self.advance_confirmations(now);
            self.resume_deferred_requests(now);
            self.summarise_open_requests();
            match self.header.phase {
                phase if phase.is_under_way() && self.header.open_requests().next().is_none() => self.conclude(now),
                Phase::Rechecking => self.advance_rechecking(now),
                Phase::Waiting { .. } => self.advance_waiting(now),
                Phase::Confirming | Phase::Draining { .. } if self.has_jumped_in_vain() => self.seek_slot(now),
                Phase::Confirming => self.advance_confirming(now),
                Phase::Draining { .. } => self.advance_draining(now),
                Phase::Aborting if self.is_idle() => self.end(Outcome::Aborted, String::new(), now),
                Phase::Aborting => {}
                Phase::Undoing => self.advance_undo(now),
                Phase::Ended { age, delivery, .. } => self.advance_delivery(age, delivery, now),
            }
            if phase_before == self.header.phase && requests_before == self.header.requests {
                break;
            }
        }
    }

    /// Waits a few seconds for the final report's delivery, but never past the limit of a shutdown or a removal.
    fn advance_delivery(&mut self, ended_at_age: Duration, delivery: Delivery, now: Moment) {
        let Delivery::Pending { until } = delivery else { return };
        // A machine that is off cannot write its slot. A teardown's store may be gone for good.
        let is_leaving_a_fleet = |request: &Request| request.is_shutdown() && !request.notice.teardown;
        let owes_slot =
            self.header.slot.desired == DesiredSlot::Force && self.header.requests.iter().any(is_leaving_a_fleet);
        let until = if owes_slot { until + STORE_FAILOVER } else { until };
        // Steps that are being stopped can put the run's end a little after that of its requests.
        let is_recent = |at: Moment| self.age(at + MARGIN) >= ended_at_age;
        let binds = |request: &&Request| {
            request.is_shutdown() || (request.goes_regardless() && request.ending().is_some_and(|it| is_recent(it.at)))
        };
        let limits =
            self.header.requests.iter().filter(binds).map(|request| request.time_limit(&self.plan).last_release());
        if self.is_due(limits.fold(until, Moment::min), now) {
            self.set_delivery(Delivery::Done);
        }
    }

    pub(super) fn set_delivery(&mut self, new: Delivery) {
        if let Phase::Ended { delivery, .. } = &mut self.header.phase {
            *delivery = new;
        }
    }

    pub(super) fn enter(&mut self, phase: Phase, detail: impl Into<String>) {
        self.header.phase = phase;
        self.header.summary.power_delayed = false;
        self.header.summary.detail = detail.into();
    }

    pub(super) fn end(&mut self, outcome: Outcome, detail: String, now: Moment) {
        let delivery = Delivery::Pending { until: now + MARGIN };
        self.enter(Phase::Ended { outcome, age: self.age(now), delivery }, detail);
    }

    pub(super) fn age(&self, now: Moment) -> Duration {
        let (moment, age) = self.header.origin.anchor;
        age.saturating_add(now.since(moment))
    }

    /// Whether `moment` has come. If not, the run will be woken then.
    pub(super) fn is_due(&mut self, moment: Moment, now: Moment) -> bool {
        if now < moment {
            self.wake = Some(self.wake.map_or(moment, |wake| wake.min(moment)));
        }
        now >= moment
    }

    /// A step to change in a way that reports show.
    pub(super) fn step_mut(&mut self, index: usize) -> &mut Progress {
        self.touched = true;
        self.step_mut_unreported(index)
    }

    pub(super) fn step_mut_unreported(&mut self, index: usize) -> &mut Progress {
        self.unsaved.get_or_insert_default().insert(index);
        &mut self.steps[index]
    }

    /// Replaces the plan. Saved changes name steps by index, so the caller has to save the run afresh.
    pub(super) fn replace_steps(&mut self, plan: Arc<Plan>, steps: Vec<Progress>) {
        self.plan = plan;
        self.steps = steps;
        self.touched = true;
        self.unsaved = Some(BTreeSet::new());
    }

    pub(super) fn next_job(&mut self, step: usize, undo: bool) -> Job {
        self.header.jobs = self.header.jobs.wrapping_add(1);
        Job { step, number: self.header.jobs, undo }
    }

    /// The step that has `job`. A revision of the plan may have moved it since the job began.
    pub(super) fn step_of(&self, job: Job) -> Option<usize> {
        let has_job = |index: &usize| self.steps.get(*index).is_some_and(|step| step.job() == Some(job));
        std::iter::once(job.step).chain(0..self.steps.len()).find(has_job)
    }

    fn worked_on_by(&self, job: Job) -> Option<usize> {
        self.step_of(job).filter(|&index| !self.steps[index].is_being_checked())
    }

    fn checked_by(&self, job: Job) -> Option<usize> {
        self.step_of(job).filter(|&index| self.steps[index].is_being_checked())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.steps.iter().all(Progress::is_idle)
    }

    /// Whether any step has begun and is not undone.
    pub(super) fn has_begun(&self) -> bool {
        self.steps.iter().any(|step| step.began.is_some())
    }

    /// Whether any step has begun, even if it is undone by now.
    pub(super) fn has_ever_begun(&self) -> bool {
        self.steps.iter().any(|step| step.began.is_some() || step.attempts > 0 || step.state == StepState::Undone)
    }

    /// The record of the step that the one at `index` was split off from.
    pub fn memo_of_main_step(&self, index: usize) -> Option<&serde_json::Value> {
        let name = self.plan.steps.get(index)?.main_step()?;
        self.steps[self.plan.steps.iter().position(|rules| rules.name == name)?].memo.as_ref()
    }

    pub fn next_wake(&self) -> Option<Moment> {
        self.wake
    }
}
