//! A runner with a pretend clock, disk and steps.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::oracle::Oracle;
use crate::drain::{
    Cause, CheckResult, Controller, Event, Input, Job, JobAction, Moment, Notice, Now, Plan, Refusal, Run,
    RunWithSteps, Snapshot, StepRules, order,
};
use crate::protocol::{AnswerState, Kind, Report, RunState, StepState};

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn step(name: &str, after: &[usize]) -> StepRules {
    StepRules {
        name: name.to_owned(),
        after: after.to_vec(),
        when: vec![Kind::Reboot, Kind::Stop, Kind::Terminate],
        timeout: None,
        retries: 0,
        retry_delay: seconds(1),
        optional: false,
        essential: false,
        skip_on_teardown: false,
        has_undo: true,
        lasting: false,
        eased_by_teardown: false,
        repeats_after_teardown: false,
        conditional: false,
        can_check: false,
        max_age: None,
        digest: String::new(),
    }
}

pub fn plan(steps: Vec<StepRules>) -> Plan {
    let order = order(&steps).unwrap();
    Plan {
        timeout: seconds(900),
        undo_timeout: seconds(60),
        stop_limit: None,
        poweroff_is_final: false,
        fleet: None,
        steps,
        order,
    }
}

/// Steps `a`, `b` and `c`, one after another.
pub fn chain() -> Plan {
    plan(vec![step("a", &[]), step("b", &[0]), step("c", &[1])])
}

pub fn asked(kind: Kind) -> Notice {
    Notice::new("drain", Cause::Asked, kind)
}

/// A request of the gate that calls itself `by`.
pub fn gate(by: &str, id: &str, kind: Kind) -> Notice {
    let (event, request) = (by.to_owned(), Some(id.to_owned()));
    Notice { event, request, confirm_within: seconds(10), ..Notice::new("gate", Cause::Asked, kind) }
}

pub fn next_run_id() -> String {
    thread_local!(static RUNS: Cell<u32> = const { Cell::new(0) });
    RUNS.replace(RUNS.get() + 1).to_string()
}

fn names(plan: &Plan) -> Arc<[String]> {
    plan.steps.iter().map(|step| step.name.clone()).collect()
}

/// Every event passes the `Oracle`, so each example also checks every invariant.
pub struct World {
    pub config: Plan,
    pub now: Moment,
    pub jobs: Vec<Job>,
    pub checks: Vec<Job>,
    /// `a` for each start of that step, `-a` for each of its undo, `a?` for each of its check.
    pub started: Vec<String>,
    controller: Controller<String>,
    has_config: bool,
    /// The saved steps, and the saved lines.
    disk: (Arc<[String]>, Vec<String>),
    oracle: Oracle,
}

impl World {
    pub fn new(plan: Plan) -> Self {
        Self {
            now: Moment::default() + seconds(1000),
            jobs: Vec::new(),
            checks: Vec::new(),
            started: Vec::new(),
            controller: Controller::new(plan.clone(), names(&plan), next_run_id),
            has_config: true,
            disk: Default::default(),
            oracle: Oracle::new(Arc::new(plan.clone())),
            config: plan,
        }
    }

    pub fn reconfigure(&mut self, plan: Plan) {
        self.controller.configure(plan.clone(), names(&plan));
        self.config = plan;
        self.has_config = true;
    }

    /// Restarts the agent with no usable config. A reload or another restart brings that back.
    pub fn restart_without_config(&mut self) {
        self.crash();
        self.controller.await_config();
        self.has_config = false;
    }

    pub fn clocks(&self) -> Now {
        Now { moment: self.now, wall: Timestamp::UNIX_EPOCH + self.now.since(Moment::default()) }
    }

    pub fn try_send(&mut self, event: Event) -> Result<(), Refusal> {
        let run_and_plan = |world: &Self| world.last_run().map(|run| (run.id().to_owned(), run.plan.clone()));
        let before = run_and_plan(self);
        let actions = self.controller.handle(Input::Event(event.clone()), self.clocks())?;
        assert!(self.has_config || run_and_plan(self) == before, "a run began or changed its plan with no config");
        self.commit(&event, actions);
        Ok(())
    }

    fn commit(&mut self, event: &Event, actions: Vec<JobAction>) {
        let Some(RunWithSteps { run, steps }) = self.controller.current_mut() else { return };
        let changes = run.take_changes();
        if Arc::ptr_eq(steps, &self.disk.0) {
            self.disk.1.extend(changes.map(|changes| serde_json::to_string(&changes).unwrap()));
        } else {
            self.disk = (steps.clone(), vec![serde_json::to_string(&run.everything()).unwrap()]);
        }
        assert_eq!(*steps, names(run.plan()), "a step has another's definition");
        self.oracle.observe(event, &actions, run, self.now);
        match event {
            Event::Ended { job, .. } => self.jobs.retain(|other| other != job),
            Event::Checked { job, .. } => self.checks.retain(|other| other != job),
            _ => {}
        }
        for action in actions {
            match action {
                JobAction::Start(start) => {
                    let name = &steps[start.job.step];
                    self.started.push(if start.job.undo { format!("-{name}") } else { name.clone() });
                    self.jobs.push(start.job);
                }
                JobAction::Check(start) => {
                    self.started.push(format!("{}?", steps[start.job.step]));
                    self.checks.push(start.job);
                }
                JobAction::Stop(_) => {}
                JobAction::Kill(job) => {
                    self.jobs.retain(|other| *other != job);
                    self.checks.retain(|other| *other != job);
                }
            }
        }
    }

    pub fn send(&mut self, event: Event) {
        self.try_send(event).unwrap();
    }

    pub fn notice(&mut self, notice: Notice) {
        self.send(Event::Notice(notice));
    }

    /// A notice whose limit is `span` seconds away.
    pub fn notice_within(&mut self, trigger: &str, cause: Cause, kind: Kind, span: u64) {
        self.notice(Notice { limit: Some(self.now + seconds(span)), ..Notice::new(trigger, cause, kind) });
    }

    pub fn withdraw(&mut self, trigger: &str) {
        self.send(Event::Withdraw { trigger: trigger.to_owned(), event: String::new() });
    }

    pub fn cancel(&mut self) -> Result<(), Refusal> {
        self.try_send(Event::Cancel { request: None })
    }

    /// Ends the job that has run longest.
    pub fn finish(&mut self, succeeded: bool) {
        self.send(Event::Ended { job: self.jobs[0], succeeded, detail: String::new() });
    }

    /// Ends the running checks, in the order of their steps.
    pub fn end_checks(&mut self, results: &[CheckResult]) {
        assert_eq!(self.checks.len(), results.len());
        for result in results {
            self.send(Event::Checked { job: self.checks[0], result: result.clone() });
        }
    }

    pub fn finish_all(&mut self) {
        while !self.jobs.is_empty() {
            self.finish(true);
        }
    }

    pub fn wait(&mut self, span: Duration) {
        let until = self.now + span;
        while let Some(wake) = self.controller.next_wake().filter(|wake| *wake <= until) {
            assert!(wake > self.now, "the run would spin");
            self.now = wake;
            self.send(Event::Tick);
        }
        self.now = until;
        if let Some(run) = self.controller.run() {
            self.oracle.check_release(run, self.now);
        }
    }

    /// Starts a new process on what was saved.
    fn resume(&mut self, since: Event) {
        let Some(RunWithSteps { run: before, steps }) = self.controller.current().cloned() else { return };
        let saved = self.disk.1.iter().map(|line| serde_json::from_str(line).unwrap());
        let run = Run::restore(before.plan.clone(), saved).unwrap();
        assert_eq!(run.everything(), before.everything(), "a change was not saved");
        self.jobs.clear();
        self.checks.clear();
        self.controller = Controller::new(self.config.clone(), names(&self.config), next_run_id);
        self.has_config = true;
        let actions = self.controller.resume(RunWithSteps { run, steps }, since.clone(), self.clocks());
        self.commit(&since, actions);
    }

    pub fn crash(&mut self) {
        self.resume(Event::Restarted);
    }

    pub fn boot(&mut self) {
        self.now = Moment::default() + seconds(20);
        self.resume(Event::Booted(Timestamp::UNIX_EPOCH + seconds(3600)));
    }

    pub fn last_run(&self) -> Option<&Run> {
        self.controller.run()
    }

    pub fn run(&self) -> &Run {
        self.last_run().unwrap()
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        snapshot.follow(self.run());
        snapshot.set_report(self.run(), Arc::new(self.report()), self.now);
        snapshot
    }

    /// The ids and the state of each answer.
    pub fn answers(&self) -> Vec<(String, AnswerState)> {
        self.snapshot().answers.iter().map(|answer| (answer.to.join(" "), answer.state)).collect()
    }

    pub fn report(&self) -> Report {
        self.run().report("host", None, self.now)
    }

    pub fn state(&self) -> RunState {
        self.run().state()
    }

    pub fn steps(&self) -> Vec<StepState> {
        self.report().steps.iter().map(|step| step.state).collect()
    }
}
