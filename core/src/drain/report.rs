//! What a run shows to the outside.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::header::{Delivery, Outcome, Phase};
use super::request::{Request, Stage};
use super::{Moment, Notice, Now, Plan, PowerAction, Run, Slot};
use crate::protocol::{Report, RunState, StepReport, StepState, VERSION};

impl Run {
    pub fn id(&self) -> &str {
        &self.header.origin.id
    }

    pub fn started(&self) -> Timestamp {
        self.header.origin.started
    }

    pub fn seq(&self) -> u64 {
        self.header.seq
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn trigger(&self) -> &str {
        &self.header.origin.trigger
    }

    /// Whether steps may do less, since every request that they run for is a teardown.
    pub fn teardown(&self) -> bool {
        match self.header.phase {
            Phase::Rechecking | Phase::Draining { .. } => self.demand().is_teardown(),
            _ => self.header.summary.teardown,
        }
    }

    pub fn slot(&self) -> Slot {
        self.header.slot
    }

    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.header.requests.iter().map(|request| &request.notice)
    }

    /// The verdict on a cloud's event, once the run has settled.
    pub(super) fn settled_verdict_of(&self, notice: &Notice) -> Option<RunState> {
        let request = self.header.requests.iter().find(|it| it.notice.is(&notice.trigger, &notice.event))?;
        let ending = request.ending()?;
        self.is_settled().then_some(ending.verdict.state)
    }

    /// Whether the run has ended and its final report has yet to be delivered.
    pub fn awaits_delivery(&self) -> bool {
        matches!(self.header.phase, Phase::Ended { delivery: Delivery::Pending { .. }, .. })
    }

    /// Whether the run has ended and its final report is out, so the machine may be released.
    pub fn is_settled(&self) -> bool {
        matches!(self.header.phase, Phase::Ended { delivery: Delivery::Done, .. })
    }

    /// How the agent should take the machine down now, if at all.
    pub fn power(&self) -> Option<PowerAction> {
        if self.header.shutting_down() { None } else { self.header.power_begun.or(self.due_power()) }
    }

    pub fn state(&self) -> RunState {
        self.header.phase.state()
    }

    /// A run for `notice` that is called off before any step starts.
    pub fn dry_run(plan: Arc<Plan>, notice: &Notice, wall: Timestamp, now: Moment) -> Self {
        let mut run = Self::new("dry-run".to_owned(), plan, notice, Now { moment: now, wall });
        run.header.requests.push(Request { stage: Stage::Active, ..Request::new(notice.clone(), now) });
        run.summarise_open_requests();
        let demand = run.demand();
        for index in 0..run.steps.len() {
            if !demand.wants(&run.plan.steps[index]) {
                let why = run.why_left_out(&run.plan.steps[index], &demand);
                run.steps[index].finish_because(StepState::Skipped, why, now);
            }
        }
        run.end(Outcome::Aborted, "dry run".to_owned(), now);
        run
    }

    pub fn report(&self, host: &str, instance: Option<&str>, now: Moment) -> Report {
        let (origin, summary, phase) = (&self.header.origin, &self.header.summary, self.header.phase);
        let ended = if let Phase::Ended { age, .. } = phase { Some(age) } else { None };
        let age = ended.unwrap_or_else(|| self.age(now));
        // Wall times follow from the start and the monotonic clock, so a stepped clock cannot move them.
        let at = |age: Duration| whole_seconds(origin.started.saturating_add(age).unwrap_or(origin.started));
        let steps = self.plan.steps.iter().zip(&self.steps).map(|(rules, step)| StepReport {
            name: rules.name.clone(),
            state: step.state,
            attempts: step.attempts,
            seconds: seconds(step.spent_by(now)),
            detail: step.detail.clone(),
            output: step.output.clone(),
            offset: step.offset.map(seconds),
            optional: rules.optional,
        });
        let time_left = match phase {
            _ if phase.is_under_way() => summary.deadline.saturating_sub(age),
            Phase::Undoing => self.plan.undo_timeout,
            _ => Duration::ZERO,
        };
        let detail = match phase {
            Phase::Confirming => "the gate has to confirm its request",
            Phase::Rechecking if summary.detail.is_empty() => "checking the steps that are done",
            _ => &summary.detail,
        };
        Report {
            v: VERSION,
            run: origin.id.clone(),
            seq: self.header.seq,
            request: summary.request.clone(),
            host: host.to_owned(),
            instance: instance.map(str::to_owned),
            trigger: origin.trigger.clone(),
            kind: summary.kind,
            teardown: summary.teardown,
            state: self.state(),
            detail: detail.to_owned(),
            failure: summary.failure.clone(),
            started: at(Duration::ZERO),
            deadline: at(summary.deadline),
            ended: ended.map(at),
            seconds: seconds(age),
            seconds_left: seconds(time_left),
            earlier_boot: origin.in_earlier_boot && phase.verdict().is_some(),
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
