//! The promises of a run, checked from outside: from its events, actions and reports alone.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::drain::{Action, Cause, Event, Job, Moment, Notice, Plan, Run, SlotNews, SlotWish, StepRules};
use crate::protocol::{Kind, Report, RunState, StepState};

/// A kill that is due at once takes a turn of the loop.
const SLACK: Duration = Duration::from_millis(5);

/// Said again here, since a check that asks the core would share its mistakes.
fn is_for(step: &StepRules, kind: Kind) -> bool {
    step.when.iter().any(|listed| *listed == kind || (*listed, kind) == (Kind::Reboot, Kind::Unknown))
}

pub struct Oracle {
    plan: Arc<Plan>,
    standing: Vec<Notice>,
    /// Each running job, and whether it has been told to stop.
    jobs: HashMap<Job, bool>,
    succeeded: BTreeSet<usize>,
    /// Steps that began and are not undone, the latest last.
    began: Vec<usize>,
    has_slot: bool,
    /// When a limit last changed, or the agent came back.
    disturbed: Moment,
    shutdown_began: Option<Moment>,
    /// The agent asked for the shutdown, or is asking.
    own_shutdown: bool,
    power_despite_failure: bool,
    last: Option<Report>,
}

impl Oracle {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self {
            plan,
            standing: Vec::new(),
            jobs: HashMap::new(),
            succeeded: BTreeSet::new(),
            began: Vec::new(),
            has_slot: false,
            disturbed: Moment::default(),
            shutdown_began: None,
            own_shutdown: false,
            power_despite_failure: false,
            last: None,
        }
    }

    pub fn observe(&mut self, event: &Event, actions: &[Action], run: &Run, now: Moment) {
        let report = run.report("host", None, now);
        if self.last.as_ref().is_some_and(|last| last.run != report.run) {
            self.jobs.clear();
            self.succeeded.clear();
        }
        if self.plan != run.plan {
            self.follow(&run.plan, &report);
        }
        self.note(event, run, now);
        // A step with nothing to undo is passed over without a job.
        for (index, step) in report.steps.iter().enumerate() {
            if step.state == StepState::Undone && !self.plan.steps[index].has_undo {
                self.succeeded.remove(&index);
                self.began.retain(|other| *other != index);
            }
        }
        for action in actions {
            match action {
                Action::Start(start) if start.job.undo => self.check_undo(start.job),
                Action::Start(start) => self.check_start(start.job, &report),
                Action::Stop(job) => {
                    assert_eq!(self.jobs.insert(*job, true), Some(false), "stopped a job that is not running")
                }
                Action::Kill(job) => assert_eq!(self.jobs.remove(job), Some(true), "killed a job without asking first"),
            }
        }
        self.check_report(&report, run);
        self.check_release(run, now);
        self.last = Some(report);
    }

    /// Steps are known by name from one plan to the next.
    fn follow(&mut self, plan: &Arc<Plan>, report: &Report) {
        assert!(self.jobs.is_empty(), "the plan changed under a job");
        let moved = |index: &usize| plan.steps.iter().position(|step| step.name == self.plan.steps[*index].name);
        if let Some(last) = self.last.take().filter(|last| last.run == report.run) {
            let owed = |index: &&usize| self.succeeded.contains(index) && self.plan.steps[**index].has_undo;
            assert!(self.began.iter().filter(owed).all(|index| moved(index).is_some()), "lost a step's undo");
            assert!(report.seq > last.seq, "changed under the same seq");
        }
        self.succeeded = self.succeeded.iter().filter_map(moved).collect();
        self.began = self.began.iter().filter_map(moved).collect();
        self.plan = plan.clone();
    }

    fn note(&mut self, event: &Event, run: &Run, now: Moment) {
        match event {
            Event::Notice(notice) => {
                let same = self.standing.iter_mut().filter(|other| other.is(&notice.trigger, &notice.event));
                same.for_each(|other| other.limit = notice.limit);
                if notice.cause == Cause::Asked {
                    self.standing.iter_mut().for_each(|other| other.teardown = notice.teardown);
                }
                let is_final = self.plan.poweroff_is_final && notice.kind == Kind::Stop;
                self.standing
                    .push(Notice { kind: if is_final { Kind::Terminate } else { notice.kind }, ..notice.clone() });
                self.disturbed = now;
            }
            Event::Withdraw { trigger, event } => {
                let stop_phase = self.standing.iter().any(|notice| notice.cause == Cause::StopPhase);
                if self.shutdown_began.is_none() || (trigger == "logind" && !stop_phase) {
                    self.standing.retain(|notice| !notice.is(trigger, event));
                }
                self.disturbed = now;
            }
            Event::Cancel { .. } => {
                assert!(self.shutdown_began.is_none(), "cancelled during a shutdown");
                self.standing.clear();
            }
            Event::PowerOff { even_if_failed } => self.power_despite_failure |= even_if_failed,
            Event::Ended { job, succeeded, .. } => {
                let counts = self.jobs.remove(job) == Some(false) && *succeeded;
                if counts && job.undo {
                    self.began.retain(|step| *step != job.step);
                } else if counts {
                    self.succeeded.insert(job.step);
                }
            }
            Event::Slot { news: SlotNews::Taken, .. } => self.has_slot |= run.slot().wish == SlotWish::Held,
            Event::Restarted => (self.jobs, self.disturbed) = (HashMap::new(), now),
            Event::Booted(_) => {
                self.jobs.clear();
                self.succeeded.clear();
                self.standing.clear();
            }
            _ => {}
        }
        match run.slot().wish {
            SlotWish::Force => self.has_slot = true,
            SlotWish::Release | SlotWish::None | SlotWish::Wait => self.has_slot = false,
            SlotWish::Held => {}
        }
        let shutting_down = self.standing.iter().any(|notice| notice.cause.is_shutdown());
        self.shutdown_began = self.shutdown_began.or(Some(now)).filter(|_| shutting_down);
        if !shutting_down {
            self.own_shutdown = run.power().is_some();
        }
    }

    fn is_required(&self, index: usize, report: &Report) -> bool {
        let rules = &self.plan.steps[index];
        let asked_for = self.standing.iter().filter(|notice| !notice.cause.is_shutdown()).map(|notice| notice.kind);
        let teardown = self.standing.iter().any(|notice| notice.teardown);
        !(rules.optional || (rules.skip_on_teardown && teardown))
            && asked_for.chain([report.kind]).any(|kind| is_for(rules, kind))
    }

    fn all_before(&self, index: usize) -> BTreeSet<usize> {
        self.plan.steps[index]
            .after
            .iter()
            .flat_map(|&before| self.all_before(before).into_iter().chain([before]))
            .collect()
    }

    fn check_start(&mut self, job: Job, report: &Report) {
        let rules = &self.plan.steps[job.step];
        assert!(
            self.standing.iter().any(|notice| is_for(rules, notice.kind)),
            "a step ran for a kind that nobody gave"
        );
        assert!(!self.succeeded.contains(&job.step), "a finished step ran again");
        assert!(self.jobs.keys().all(|other| other.step != job.step), "a step ran twice at once");
        assert!(self.plan.fleet.is_none() || self.has_slot, "a step ran without a slot");
        // A retry goes on even if a later notice has put a new step before it.
        if self
            .last
            .as_ref()
            .is_none_or(|last| last.run != report.run || last.steps[job.step].state != StepState::Running)
        {
            let presses_on = rules.essential && self.standing.iter().any(|notice| notice.cause != Cause::Asked);
            for before in self.all_before(job.step) {
                assert!(self.jobs.keys().all(|other| other.step != before), "a step overlapped one that it follows");
                let in_order = presses_on || self.succeeded.contains(&before) || !self.is_required(before, report);
                assert!(in_order, "a step ran before one that it follows had succeeded");
            }
        }
        self.began.retain(|step| *step != job.step);
        self.began.push(job.step);
        self.jobs.insert(job, false);
    }

    fn check_undo(&mut self, job: Job) {
        assert!(self.standing.is_empty(), "undo while a notice stands");
        assert!(self.jobs.is_empty(), "undo beside another job");
        assert_eq!(self.began.last(), Some(&job.step), "undo of a step that is not the last to have begun");
        self.succeeded.remove(&job.step);
        self.jobs.insert(job, false);
    }

    fn check_report(&self, report: &Report, run: &Run) {
        if report.state == RunState::Drained && !report.earlier_boot {
            assert!(!self.standing.is_empty(), "drained with no notice");
            for index in (0..self.plan.steps.len()).filter(|&index| self.is_required(index, report)) {
                assert!(self.succeeded.contains(&index), "drained, though a required step has not succeeded");
            }
        }
        if report.kind == Kind::Terminate && !self.standing.is_empty() {
            assert!(self.standing.iter().any(|notice| notice.kind == Kind::Terminate), "guessed upward");
        }
        if report.state == RunState::Restored {
            assert!(self.began.is_empty(), "restored with a step not undone");
        }
        if report.ended.is_some() {
            assert!(self.jobs.is_empty(), "ended with a job running");
        } else {
            assert!(!run.is_settled(), "released before the end");
            assert!(run.next_wake().is_some(), "waits without an end");
        }
        if run.power().is_some() {
            assert!(report.state == RunState::Drained || self.power_despite_failure, "powered off undrained");
        }
        if let Some(last) = &self.last {
            let states =
                |report: &Report| (report.state, report.steps.iter().map(|step| step.state).collect::<Vec<_>>());
            assert!(
                report.seq > last.seq || (report.seq == last.seq && states(report) == states(last)),
                "changed under the same seq"
            );
        }
    }

    pub fn check_release(&self, run: &Run, now: Moment) {
        let stop_phase = self.standing.iter().any(|notice| notice.cause == Cause::StopPhase);
        let counts =
            |notice: &&Notice| notice.cause != Cause::Asked && !(stop_phase && notice.cause == Cause::ShutdownDelay);
        let limits = self.standing.iter().filter(counts).filter_map(|notice| notice.limit);
        let longest_hold =
            self.plan.timeout.min(self.plan.stop_limit.filter(|_| !self.own_shutdown).unwrap_or(Duration::MAX));
        let limit = limits.chain(self.shutdown_began.map(|began| began + longest_hold)).min();
        if limit.is_some_and(|limit| now > limit.max(self.disturbed + SLACK)) {
            assert!(run.is_settled(), "held the machine past its deadline");
        }
    }
}
