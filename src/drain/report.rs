//! What a run shows to the outside.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::head::{Flush, Phase};
use super::{Moment, Notice, Plan, Power, Run, Slot};
use crate::protocol::{Kind, Report, RunState, StepReport, StepState, VERSION};

impl Run {
    pub fn id(&self) -> &str {
        &self.head.id
    }

    pub fn seq(&self) -> u64 {
        self.head.seq
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn trigger(&self) -> &str {
        &self.head.trigger
    }

    pub fn kind(&self) -> Kind {
        self.head.kind
    }

    pub fn teardown(&self) -> bool {
        self.head.teardown
    }

    pub fn slot(&self) -> Slot {
        self.head.slot
    }

    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.head.claims.notices()
    }

    /// The run has ended, and its last report is on its way.
    pub fn awaits_delivery(&self) -> bool {
        matches!(self.head.flush, Flush::Until(_))
    }

    /// Whatever holds the machine may let go.
    pub fn is_settled(&self) -> bool {
        self.head.flush == Flush::Done
    }

    /// How the agent should take the machine down now, if at all.
    pub fn power(&self) -> Option<Power> {
        self.head.power.filter(|_| self.is_settled() && !self.head.claims.shutting_down())
    }

    pub fn state(&self) -> RunState {
        match self.head.phase {
            Phase::Waiting { .. } => RunState::Waiting,
            Phase::Draining | Phase::Releasing { .. } => RunState::Draining,
            Phase::Drained => RunState::Drained,
            Phase::Failed | Phase::UndoFailed => RunState::Failed,
            Phase::TimedOut => RunState::TimedOut,
            Phase::Aborting | Phase::Aborted | Phase::Undoing => RunState::Cancelled,
            Phase::Restored => RunState::Restored,
        }
    }

    /// A run for `notice` that is called off before any step starts.
    pub fn rehearsal(plan: Arc<Plan>, notice: &Notice, time: Timestamp, now: Moment) -> Self {
        let mut run = Self::new("dry-run".to_owned(), plan, notice, None, time, now);
        run.join(notice.clone(), now);
        run.head.age_at_deadline = run.age(run.bound().deadline);
        for index in 0..run.steps.len() {
            if let Some(why) = run.why_left_out(index) {
                run.steps[index].finish_because(StepState::Skipped, why, now);
            }
        }
        run.enter_because(Phase::Aborted, "dry run".to_owned(), now);
        run
    }

    pub fn report(&self, host: &str, instance: Option<&str>, now: Moment) -> Report {
        let head = &self.head;
        let ended = head.phase.has_ended().then_some(head.age_at_phase);
        let age = ended.unwrap_or_else(|| self.age(now));
        // Wall times follow from the start and the monotonic clock, so a stepped clock cannot move them.
        let at = |age: Duration| whole_seconds(head.started.saturating_add(age).unwrap_or(head.started));
        let steps = self.plan.steps.iter().zip(&self.steps).map(|(rules, step)| StepReport {
            name: rules.name.clone(),
            state: step.state,
            attempts: step.attempts,
            seconds: seconds(step.spent_by(now)),
            detail: step.detail.clone(),
            offset: step.offset.map(seconds),
            optional: rules.optional,
        });
        let time_left = match head.phase {
            Phase::Waiting { .. } | Phase::Draining | Phase::Releasing { .. } => {
                head.age_at_deadline.saturating_sub(age)
            }
            Phase::Undoing => self.plan.undo_timeout,
            _ => Duration::ZERO,
        };
        Report {
            v: VERSION,
            run: head.id.clone(),
            seq: head.seq,
            request: head.request.clone(),
            host: host.to_owned(),
            instance: instance.map(str::to_owned),
            trigger: head.trigger.clone(),
            kind: head.kind,
            teardown: head.teardown,
            state: self.state(),
            detail: head.detail.clone(),
            started: at(Duration::ZERO),
            deadline: at(head.age_at_deadline),
            ended: ended.map(at),
            seconds: seconds(age),
            seconds_left: seconds(time_left),
            earlier_boot: head.rebooted && head.phase.is_verdict(),
            steps: steps.collect(),
        }
    }
}

/// Whole milliseconds, which print without a tail of digits.
fn seconds(span: Duration) -> f64 {
    span.as_millis() as f64 / 1000.0
}

fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
