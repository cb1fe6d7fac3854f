//! A request: one asker's notice, with its own clock and its own verdict.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::time_limit::TimeLimit;
use super::{Cause, Moment, Notice, Plan, StepRules};
use crate::protocol::{Kind, RunState};

/// The most ids that an answer names. A gate whose id is pushed out asks again.
pub const MOST_IDS: usize = 6;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub notice: Notice,
    pub arrived: Moment,
    /// When `timeout` began to count. While the request is queued, the latest that it can begin.
    pub clock_from: Moment,
    pub stage: Stage,
    /// Set if a gate sent it.
    pub gate: Option<Gate>,
    /// It is a shutdown that the agent began itself, so it wants no steps and no hypervisor limits it.
    pub own_shutdown: bool,
    /// It was withdrawn during a shutdown, and goes if that is cancelled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_withdrawn: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Waiting for a fleet slot, or for its gate to confirm it. No step starts for it.
    Queued,
    /// Its steps are being checked or run.
    Active,
    /// An earlier limit cut its steps short. If the machine is still up at `until`, it gets its own time.
    Deferred {
        until: Moment,
    },
    Ended(Ending),
}

/// How and when a request ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub verdict: Verdict,
    pub at: Moment,
    /// The run's `seq` then, which orders endings within one millisecond.
    pub seq: u64,
    /// It got past the queue, so the machine stays out of service for it until a cancel or a boot.
    pub served: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// `Drained`, `Failed` or `TimedOut`.
    pub state: RunState,
    /// The step to blame, if there is one.
    pub step: String,
    pub detail: String,
}

/// What is known of the gate behind a request.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    /// The ids of its posts, oldest first.
    pub ids: Vec<String>,
    pub last_post_at: Moment,
    /// Set while it has been asked to show that it is still there.
    pub confirm_by: Option<Moment>,
}

impl Verdict {
    pub fn new(state: RunState, detail: impl Into<String>) -> Self {
        Self { state, step: String::new(), detail: detail.into() }
    }

    pub fn is_drained(&self) -> bool {
        self.state == RunState::Drained
    }

    /// The step and the detail, on one line.
    pub fn reason(&self) -> String {
        let parts = [self.step.as_str(), self.detail.as_str()];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    }
}

impl Request {
    pub fn new(notice: Notice, now: Moment) -> Self {
        let gate = notice.request.clone().map(|id| Gate { ids: vec![id], last_post_at: now, confirm_by: None });
        Self {
            notice,
            arrived: now,
            clock_from: now,
            stage: Stage::Queued,
            gate,
            own_shutdown: false,
            is_withdrawn: false,
        }
    }

    /// Whether it still waits for a verdict from the steps that are running or to come.
    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Queued | Stage::Active)
    }

    pub fn ending(&self) -> Option<&Ending> {
        match &self.stage {
            Stage::Ended(ending) => Some(ending),
            _ => None,
        }
    }

    pub fn is_drained(&self) -> bool {
        self.ending().is_some_and(|ending| ending.verdict.is_drained())
    }

    /// Whether the machine is out of service for it, or is about to be.
    pub fn keeps_machine_out(&self) -> bool {
        self.ending().is_none_or(|ending| ending.served)
    }

    pub fn is_shutdown(&self) -> bool {
        self.notice.cause.is_shutdown()
    }

    pub fn goes_regardless(&self) -> bool {
        self.notice.cause.goes_regardless()
    }

    /// The kind that it gives the run. The agent's own shutdown gives none.
    pub fn kind(&self) -> Option<Kind> {
        (!self.own_shutdown).then_some(self.notice.kind)
    }

    pub fn wants(&self, step: &StepRules) -> bool {
        !self.own_shutdown && self.notice.wants(step)
    }

    /// Whether it may spend time on the fleet's store.
    pub fn can_wait(&self) -> bool {
        !self.notice.teardown && matches!(self.notice.cause, Cause::Asked | Cause::Held)
    }

    /// Whether it is a cloud's removal that is still more than `span` ahead, or has no set time.
    pub fn is_removal_ahead(&self, span: Duration, now: Moment) -> bool {
        self.goes_regardless() && !self.is_shutdown() && self.notice.limit.is_none_or(|limit| now + span < limit)
    }

    pub fn awaits_confirmation(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| gate.confirm_by.is_some())
    }

    pub fn ids(&self) -> &[String] {
        self.gate.as_ref().map_or(&[], |gate| &gate.ids)
    }

    /// Stops answering its gate, which asks again if it is still there.
    pub fn stop_answering_gate(&mut self) {
        self.gate.iter_mut().for_each(|gate| gate.ids.clear());
    }

    /// Records a further post of its gate, which also confirms the request.
    pub fn record_posts(&mut self, ids: &[String], now: Moment) {
        if let Some(gate) = &mut self.gate {
            gate.ids.extend_from_slice(ids);
            keep_newest(&mut gate.ids, MOST_IDS);
            gate.last_post_at = now;
            gate.confirm_by = None;
        }
    }

    /// The tightest of `timeout`, the notice's own limit and, for a shutdown from outside, `stop_limit`.
    pub fn time_limit(&self, plan: &Plan) -> TimeLimit {
        let is_outside_shutdown = self.is_shutdown() && !self.own_shutdown;
        let power_cut = if is_outside_shutdown { plan.stop_limit } else { None };
        let limits = self.notice.limit.into_iter().chain(power_cut.map(|span| self.arrived + span));
        let timeout = TimeLimit::new(self.clock_from, self.clock_from + plan.timeout);
        limits.map(|limit| TimeLimit::new(self.arrived, limit)).fold(timeout, TimeLimit::earliest)
    }
}

pub fn keep_newest<T>(items: &mut Vec<T>, most: usize) {
    items.drain(..items.len().saturating_sub(most));
}
