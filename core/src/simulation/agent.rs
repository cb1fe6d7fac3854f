//! An agent's process: the real core and inbox, with model steps.

use std::sync::Arc;
use std::time::Duration;

use super::evidence::{Evidence, STEPS, Step, TIMEOUT};
use super::world::{Shared, seconds};
use crate::drain::{
    CheckResult, Controller, Event, InboxState, Input, Job, JobAction, Now, Plan, Refusal, SlotRules, Snapshot,
    StepRules, order,
};
use crate::protocol::Kind;

pub const LONGEST_QUEUE: Duration = Duration::from_secs(400);

pub struct Agent {
    pub controller: Controller<Step>,
    pub inbox: InboxState,
    pub snapshot: Snapshot,
    /// The answers have changed since they were published.
    pub has_unpublished_answers: bool,
    tasks: Vec<Task>,
}

struct Task {
    job: Job,
    step: Step,
    is_check: bool,
    ends_at: Duration,
    succeeds: bool,
}

/// The config with every step but `dropped`.
pub fn config(dropped: Option<Step>, in_fleet: bool) -> (Plan, Arc<[Step]>) {
    let steps: Arc<[Step]> = STEPS.into_iter().filter(|step| Some(*step) != dropped).collect();
    let rules = |(index, &step): (usize, &Step)| StepRules {
        name: format!("{step:?}"),
        after: Vec::from_iter(index.checked_sub(1)),
        when: [Kind::Reboot, Kind::Stop, Kind::Terminate]
            .into_iter()
            .filter(|kind| step.is_for(*kind, false))
            .collect(),
        timeout: (step == Step::Stop).then_some(seconds(5)),
        retries: u32::from(step == Step::LeavePool),
        retry_delay: seconds(1),
        optional: false,
        essential: step == Step::Stop,
        skip_on_teardown: step == Step::HandOver,
        has_undo: step != Step::Deregister,
        lasting: step == Step::Deregister,
        eased_by_teardown: false,
        repeats_after_teardown: false,
        conditional: false,
        can_check: step != Step::Deregister,
        max_age: None,
        digest: String::new(),
    };
    let rules: Vec<StepRules> = steps.iter().enumerate().map(rules).collect();
    let plan = Plan {
        timeout: TIMEOUT,
        undo_timeout: seconds(15),
        stop_limit: None,
        poweroff_is_final: false,
        fleet: in_fleet.then_some(SlotRules { longest_wait: LONGEST_QUEUE, release_when_drained: false }),
        order: order(&rules).unwrap(),
        steps: rules,
    };
    (plan, steps)
}

impl Agent {
    pub fn new(controller: Controller<Step>, inbox: InboxState) -> Self {
        Self { controller, inbox, snapshot: Snapshot::default(), has_unpublished_answers: true, tasks: Vec::new() }
    }

    pub fn handle(&mut self, input: Input, host: &mut Host<'_>) -> Result<(), Refusal> {
        let actions = self.controller.handle(input, host.now)?;
        self.perform(actions, host);
        Ok(())
    }

    pub fn perform(&mut self, actions: Vec<JobAction>, host: &mut Host<'_>) {
        let Some(current) = self.controller.current() else { return };
        for action in actions {
            match action {
                JobAction::Start(start) => {
                    assert!(self.tasks.iter().all(|task| task.is_check), "two steps of one chain ran at once");
                    self.tasks.push(host.start(start.job, current.steps[start.job.step], false));
                }
                JobAction::Check(start) => self.tasks.push(host.start(start.job, current.steps[start.job.step], true)),
                JobAction::Stop(job) => self.tasks.iter_mut().filter(|task| task.job == job).for_each(|task| {
                    task.ends_at = host.shared.now + seconds(host.shared.rng.u64(..4));
                    task.succeeds = false;
                    if job.undo {
                        // Cutting an undo short is the first act of a drain.
                        host.evidence.note_work(host.shared.now);
                    }
                }),
                JobAction::Kill(job) => self.tasks.retain(|task| task.job != job),
            }
        }
        self.snapshot.follow(&current.run);
        if self.snapshot.report.as_ref().is_none_or(|report| report.seq != current.run.seq()) {
            let report = current.run.report("", None, host.now.moment);
            if self.snapshot.report.as_ref().is_none_or(|last| last.state != report.state) {
                host.shared.note(host.index, format_args!("is {} for {}", report.summary(), report.kind));
            }
            self.snapshot.set_report(&current.run, Arc::new(report), host.now.moment);
            self.has_unpublished_answers = true;
        }
    }

    /// A drain begins with its first step or check.
    pub fn is_working(&self) -> bool {
        self.tasks.iter().any(|task| !task.job.undo)
    }

    pub fn next_task_end(&self) -> Option<Duration> {
        self.tasks.iter().map(|task| task.ends_at).min()
    }

    /// Ends a task that is due, or else lets time pass.
    pub fn wake(&mut self, host: &mut Host<'_>) {
        let due = self.tasks.iter().position(|task| task.ends_at <= host.shared.now);
        let event = due.map_or(Event::Tick, |index| host.end(&self.tasks.remove(index)));
        self.handle(Input::Event(event), host).unwrap();
        if self.controller.run().is_some_and(|run| run.awaits_delivery()) && !host.shared.one_in(8) {
            self.handle(Input::Event(Event::Delivered), host).unwrap();
        }
    }
}

/// What an agent's steps act on.
pub struct Host<'a> {
    pub index: usize,
    pub now: Now,
    pub evidence: &'a mut Evidence,
    pub shared: &'a mut Shared,
}

impl Host<'_> {
    fn start(&mut self, job: Job, step: Step, is_check: bool) -> Task {
        let (now, shared) = (self.shared.now, &mut *self.shared);
        if job.undo {
            shared.note(self.index, format_args!("undoes {step:?}"));
            self.evidence.start_undo(step, now);
        } else if !is_check {
            shared.note(self.index, format_args!("starts {step:?}"));
            self.evidence.start(step, shared.store.limit.is_some(), now);
        }
        let is_slow = !shared.is_healed && shared.one_in(12);
        let millis = if is_slow { shared.rng.u64(10_000..60_000) } else { shared.rng.u64(1..3000) };
        let succeeds = shared.is_healed || !shared.one_in(12);
        if job.undo && (is_slow || !succeeds) {
            self.evidence.fail_undo(step);
        }
        Task { job, step, is_check, ends_at: now + Duration::from_millis(millis), succeeds }
    }

    fn end(&mut self, &Task { job, step, is_check, succeeds, .. }: &Task) -> Event {
        if is_check {
            let result = match self.evidence.is_in_effect(step) {
                _ if step == Step::HandOver && self.evidence.is_in_effect(Step::Stop) => {
                    CheckResult::Silent(String::new())
                }
                true => CheckResult::InEffect,
                false => CheckResult::Undone("it is back".to_owned()),
            };
            self.shared.note(self.index, format_args!("checks {step:?}: {result:?}"));
            return Event::Checked { job, result };
        }
        match (succeeds, job.undo) {
            (false, _) => self.shared.note(self.index, format_args!("{step:?} fails")),
            (true, true) => self.evidence.complete_undo(step),
            (true, false) => self.evidence.complete(step),
        }
        self.evidence.note_terminate(false);
        Event::Ended { job, succeeded: succeeds, detail: String::new() }
    }
}
