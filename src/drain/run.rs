//! A run's state, and the way in for every event.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::claims::{Bound, Claims};
use super::head::{Flush, Head, Phase};
use super::progress::Progress;
use super::{Action, Event, MARGIN, Moment, Notice, Plan, Refusal, SlotWish};

/// What changed since the last save.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    head: Head,
    steps: BTreeMap<usize, Progress>,
}

#[derive(Debug, Clone)]
pub struct Run {
    pub(super) plan: Arc<Plan>,
    pub(super) head: Head,
    pub(super) steps: Vec<Progress>,
    pub(super) actions: Vec<Action>,
    wake: Option<Moment>,
    touched: bool,
    unsaved: Option<BTreeSet<usize>>,
}

impl Run {
    /// A run for `notice`, which must be its first event. It takes over what `previous` left to undo.
    pub fn new(
        id: String,
        plan: Arc<Plan>,
        notice: &Notice,
        previous: Option<&Self>,
        started: Timestamp,
        now: Moment,
    ) -> Self {
        let head = Head {
            id,
            seq: previous.map_or(0, |run| run.head.seq),
            started,
            trigger: notice.trigger.clone(),
            request: None,
            kind: notice.kind,
            teardown: false,
            // The one phase in which a notice finds every step still to do.
            phase: Phase::Aborted,
            detail: String::new(),
            claims: Claims::default(),
            origin: (now, Duration::ZERO),
            age_at_phase: Duration::ZERO,
            age_at_deadline: Duration::ZERO,
            clock_from: now,
            jobs: previous.map_or(0, |run| run.head.jobs),
            slot: previous.map(|run| run.head.slot).unwrap_or_default(),
            flush: Flush::NotYet,
            then: None,
            power: None,
            rebooted: false,
            dismissed: previous.map(|run| run.head.dismissed.clone()).unwrap_or_default(),
        };
        let mut run = Self::with(plan, head);
        let earlier = previous.into_iter().flat_map(|run| run.plan.steps.iter().zip(&run.steps));
        let earlier: BTreeMap<&str, &Progress> = earlier.map(|(rules, step)| (rules.name.as_str(), step)).collect();
        for (rules, step) in run.plan.steps.iter().zip(&mut run.steps) {
            if let Some(earlier) = earlier.get(rules.name.as_str()) {
                (step.began, step.memo) = (earlier.began, earlier.memo.clone());
            }
        }
        run
    }

    fn with(plan: Arc<Plan>, head: Head) -> Self {
        let steps = vec![Progress::default(); plan.steps.len()];
        Self { plan, head, steps, actions: Vec::new(), wake: None, touched: false, unsaved: None }
    }

    /// Rebuilds a run from `everything` and the changes since, unless they do not fit the plan.
    pub fn restore(plan: Arc<Plan>, saved: impl IntoIterator<Item = Changes>) -> Option<Self> {
        let mut saved = saved.into_iter().peekable();
        let mut run = Self::with(plan, saved.peek()?.head.clone());
        for Changes { head, steps } in saved {
            run.head = head;
            for (index, step) in steps {
                let fits = step.job().is_none_or(|job| job.step == index);
                *run.steps.get_mut(index).filter(|_| fits)? = step;
            }
        }
        run.plan.is_sound().then_some(run)
    }

    pub fn everything(&self) -> Changes {
        Changes { head: self.head.clone(), steps: self.steps.iter().cloned().enumerate().collect() }
    }

    pub fn take_changes(&mut self) -> Option<Changes> {
        let steps = self.unsaved.take()?.into_iter().map(|index| (index, self.steps[index].clone())).collect();
        Some(Changes { head: self.head.clone(), steps })
    }

    pub fn handle(&mut self, event: Event, now: Moment) -> Result<Vec<Action>, Refusal> {
        let before = self.head.clone();
        self.apply(event, now)?;
        self.advance(now);
        if self.head != before {
            self.unsaved.get_or_insert_default();
        }
        if std::mem::take(&mut self.touched) || self.head.as_reported() != before.as_reported() {
            self.head.seq = self.head.seq.saturating_add(1);
        }
        Ok(std::mem::take(&mut self.actions))
    }

    fn apply(&mut self, event: Event, now: Moment) -> Result<(), Refusal> {
        match event {
            Event::Tick => {}
            Event::Notice(notice) => self.join(notice, now),
            Event::Withdraw { trigger, event } => self.withdraw(&trigger, &event, now),
            Event::Cancel { request } => self.cancel(request, now)?,
            Event::Abort => self.abort(now),
            Event::PowerOff { even_if_failed } => self.power_off(even_if_failed)?,
            Event::PowerFailed(why) => {
                (self.head.power, self.head.detail) = (None, format!("cannot take the machine down: {why}"))
            }
            Event::Slot { turn, news } if turn == self.head.slot.turn => self.hear_of_slot(news, now),
            Event::Detail { job, detail } if self.is_current(job) => self.step_mut(job.step).detail = detail,
            Event::Memo { job, memo } if self.is_current(job) => self.step_mut(job.step).memo = Some(memo),
            Event::Ended { job, succeeded, detail } if self.is_current(job) => {
                self.end_job(job, succeeded, detail, now)
            }
            Event::Delivered if self.awaits_delivery() => self.head.flush = Flush::Done,
            Event::Slot { .. } | Event::Detail { .. } | Event::Memo { .. } | Event::Ended { .. } | Event::Delivered => {
            }
            Event::Restarted => self.restart(now),
            Event::Booted(time) => self.boot(time, now),
        }
        Ok(())
    }

    /// Does all that is due by `now`, and works out when more will be.
    fn advance(&mut self, now: Moment) {
        loop {
            self.wake = None;
            let phase = self.head.phase;
            if matches!(phase, Phase::Waiting { .. } | Phase::Draining) {
                self.head.age_at_deadline = self.age(self.bound().deadline);
            }
            self.kill_overdue_jobs(now);
            match phase {
                Phase::Waiting { until } => self.advance_waiting(until, now),
                Phase::Draining => self.advance_steps(now),
                Phase::Releasing { since } => self.advance_releasing(since, now),
                Phase::Aborting if self.is_idle() => self.enter(Phase::Aborted, now),
                Phase::Undoing => self.advance_undo(now),
                _ => {}
            }
            if self.head.phase == phase {
                break;
            }
        }
        if let Flush::Until(until) = self.head.flush {
            let goes = self.head.claims.goes_regardless();
            if self.is_due(if goes { until.min(self.bound().last_release()) } else { until }, now) {
                self.head.flush = Flush::Done;
            }
        }
    }

    pub(super) fn enter(&mut self, phase: Phase, now: Moment) {
        self.head.phase = phase;
        self.head.age_at_phase = self.age(now);
        self.head.flush = if phase.has_ended() { Flush::Until(now + MARGIN) } else { Flush::NotYet };
        self.head.detail.clear();
        match phase {
            Phase::Drained => self.head.power = self.head.then.take(),
            // A later success, asked for by someone else, must not take the machine down.
            Phase::Failed | Phase::TimedOut | Phase::Aborting | Phase::Undoing => {
                (self.head.then, self.head.power) = (None, None)
            }
            Phase::Restored if self.head.slot.wish != SlotWish::None => self.head.slot.wish_for(SlotWish::Release),
            _ => {}
        }
    }

    pub(super) fn enter_because(&mut self, phase: Phase, detail: String, now: Moment) {
        self.enter(phase, now);
        self.head.detail = detail;
    }

    /// The tightest of all the run's limits.
    pub(super) fn bound(&self) -> Bound {
        let from = match self.head.phase {
            Phase::Waiting { until } => until,
            _ => self.head.clock_from,
        };
        let own = Bound::new(from, from + self.plan.timeout);
        self.head.claims.bound(self.plan.stop_limit).map_or(own, |theirs| theirs.earliest(own))
    }

    pub(super) fn age(&self, now: Moment) -> Duration {
        self.head.origin.1.saturating_add(now.since(self.head.origin.0))
    }

    /// Whether `moment` has come. If not, the run will be woken then.
    pub(super) fn is_due(&mut self, moment: Moment, now: Moment) -> bool {
        if now < moment {
            self.wake = Some(self.wake.map_or(moment, |wake| wake.min(moment)));
        }
        now >= moment
    }

    pub(super) fn step_mut(&mut self, index: usize) -> &mut Progress {
        self.touched = true;
        self.unsaved.get_or_insert_default().insert(index);
        &mut self.steps[index]
    }

    /// Saved changes name steps by index, so the caller has to save the run afresh.
    pub(super) fn replace_steps(&mut self, plan: Arc<Plan>, steps: Vec<Progress>) {
        (self.plan, self.steps, self.touched, self.unsaved) = (plan, steps, true, Some(BTreeSet::new()));
    }

    fn is_current(&self, job: super::Job) -> bool {
        self.steps.get(job.step).and_then(Progress::job) == Some(job)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.steps.iter().all(Progress::is_idle)
    }

    pub fn next_wake(&self) -> Option<Moment> {
        self.wake
    }
}
