//! The promises of one run, checked from outside: from its events, actions and reports alone.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::drain::{
    Cause, CheckResult, DesiredSlot, Event, Job, JobAction, Moment, Notice, Plan, Run, SlotUpdate, Snapshot, StepRules,
    probe_answer,
};
use crate::protocol::{AnswerState, Facts, Kind, Report, RunState, StepState};

/// A kill that is due at once waits for the next tick.
const SLACK: Duration = Duration::from_millis(5);

/// Whether a request wants `step`. It is repeated here, since asking the core would share its mistakes.
fn wants(step: &StepRules, kind: Kind, teardown: bool) -> bool {
    let is_listed = step.when.iter().any(|listed| *listed == kind || (*listed, kind) == (Kind::Reboot, Kind::Unknown));
    is_listed && !(teardown && step.skip_on_teardown)
}

/// A gate of 0.1.0 reads only the last answer, as does any gate whose mailbox has room for one.
fn check_latest_post_is_answered_last(event: &Event, report: &Report, run: &Run, now: Moment) {
    let (Event::Notice(notice) | Event::PowerOffFor(notice)) = event else { return };
    let Some(id) = &notice.request else { return };
    let mut answers = run.answers(report, now);
    answers.retain(|answer| !answer.state.is_reply());
    if let Some(own) = answers.iter().rposition(|answer| answer.to.contains(id)) {
        assert!(own + 1 == answers.len(), "another answer hides the one for the latest post");
    }
}

pub struct Oracle {
    plan: Arc<Plan>,
    /// Every notice since the last cancel or boot that was not withdrawn.
    standing: Vec<Notice>,
    /// The trigger and event of each withdrawal that came during the shutdown.
    withdrawn: Vec<(String, String)>,
    /// Each running job, and whether it has been asked to stop.
    jobs: HashMap<Job, bool>,
    checks: Vec<Job>,
    succeeded: BTreeSet<usize>,
    /// Steps that have succeeded, and that a check has cast doubt on or a cancel has passed over.
    may_repeat: BTreeSet<usize>,
    /// Steps that began and are not undone.
    began: BTreeSet<usize>,
    /// Steps that began and had no undo at a cancel. A later config may give them one.
    passed_over: BTreeSet<usize>,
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
            withdrawn: Vec::new(),
            jobs: HashMap::new(),
            checks: Vec::new(),
            succeeded: BTreeSet::new(),
            may_repeat: BTreeSet::new(),
            began: BTreeSet::new(),
            passed_over: BTreeSet::new(),
            has_slot: false,
            disturbed: Moment::default(),
            shutdown_began: None,
            own_shutdown: false,
            power_despite_failure: false,
            last: None,
        }
    }

    pub fn observe(&mut self, event: &Event, actions: &[JobAction], run: &Run, now: Moment) {
        let report = run.report("host", None, now);
        if self.last.as_ref().is_some_and(|last| last.run != report.run) {
            // The new run kills what the last one left running.
            self.jobs.values_mut().for_each(|stopped| *stopped = true);
            self.succeeded.clear();
        }
        if self.plan != run.plan {
            self.follow(&run.plan, &report);
        }
        self.note(event, run, now);
        if matches!(report.state, RunState::Cancelled | RunState::Restored) {
            // A step with nothing to undo is passed over without a job.
            self.passed_over.extend(self.began.extract_if(.., |&index| !self.plan.steps[index].has_undo));
            self.may_repeat.extend((0..self.plan.steps.len()).filter(|&index| !self.plan.steps[index].has_undo));
        }
        for action in actions {
            match action {
                JobAction::Start(start) if start.job.undo => self.check_undo(start.job),
                JobAction::Start(start) => self.check_start(start.job),
                JobAction::Check(start) => {
                    assert!(self.succeeded.contains(&start.job.step), "checked a step that is not done");
                    self.checks.push(start.job);
                }
                JobAction::Stop(job) if self.checks.contains(job) => drop(self.may_repeat.insert(job.step)),
                JobAction::Kill(job) if self.checks.contains(job) => self.checks.retain(|other| other != job),
                JobAction::Stop(job) => {
                    assert_eq!(self.jobs.insert(*job, true), Some(false), "stopped a job that is not running")
                }
                JobAction::Kill(job) => {
                    assert_eq!(self.jobs.remove(job), Some(true), "killed a job without asking first")
                }
            }
        }
        self.check_report(&report, run);
        self.check_answers(&report, run, now);
        check_latest_post_is_answered_last(event, &report, run, now);
        self.check_nothing_is_hidden(event, &report, run, now);
        self.check_release(run, now);
        self.last = Some(report);
    }

    /// Steps are known by name from one plan to the next.
    fn follow(&mut self, plan: &Arc<Plan>, report: &Report) {
        let moved = |index: &usize| plan.steps.iter().position(|step| step.name == self.plan.steps[*index].name);
        if let Some(last) = &self.last {
            let undo_failed = |index: usize| matches!(last.steps[index].state, StepState::Failed | StepState::TimedOut);
            let owed = |index: &&usize| self.plan.steps[**index].has_undo && !undo_failed(**index);
            assert!(self.began.iter().filter(owed).all(|index| moved(index).is_some()), "lost a step's undo");
            assert!(report.seq > last.seq, "changed under the same seq");
        }
        self.succeeded = self.succeeded.iter().filter_map(moved).collect();
        self.may_repeat =
            (0..self.plan.steps.len()).filter(|&it| self.is_in_doubt(it)).filter_map(|it| moved(&it)).collect();
        self.began = self.began.iter().filter_map(moved).collect();
        self.passed_over = self.passed_over.iter().filter_map(moved).collect();
        self.plan = plan.clone();
        self.last = None;
    }

    fn note(&mut self, event: &Event, run: &Run, now: Moment) {
        match event {
            Event::Notice(notice) | Event::PowerOffFor(notice) => {
                if self.standing.iter().any(|earlier| notice.replaces_shutdown(earlier)) {
                    self.standing.retain(|earlier| !earlier.cause.is_shutdown());
                    self.shutdown_began = None;
                }
                let same = self.standing.iter_mut().filter(|other| other.is(&notice.trigger, &notice.event));
                same.for_each(|other| other.limit = notice.limit);
                self.withdrawn.retain(|(trigger, event)| !notice.is(trigger, event));
                let is_final = self.plan.poweroff_is_final && notice.kind == Kind::Stop;
                let kind = if is_final { Kind::Terminate } else { notice.kind };
                self.standing.push(Notice { kind, ..notice.clone() });
                self.disturbed = now;
            }
            Event::Withdraw { trigger, event } => {
                let stop_phase = self.standing.iter().any(|notice| notice.cause == Cause::StopPhase);
                let holder = if stop_phase { "guard" } else { "logind" };
                if !["logind", "guard"].contains(&trigger.as_str()) {
                    self.withdrawn.push((trigger.clone(), event.clone()));
                }
                if self.shutdown_began.is_none() || trigger == holder {
                    let withdrawn = std::mem::take(&mut self.withdrawn);
                    let is_withdrawn = |it: &Notice| withdrawn.iter().any(|(trigger, event)| it.is(trigger, event));
                    self.standing.retain(|notice| !notice.cause.is_shutdown() && !is_withdrawn(notice));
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
                    self.began.remove(&job.step);
                } else if counts {
                    self.succeeded.insert(job.step);
                }
            }
            Event::Checked { job, result } => {
                self.checks.retain(|other| other != job);
                if *result != CheckResult::InEffect {
                    self.may_repeat.insert(job.step);
                }
            }
            Event::Slot { update: SlotUpdate::Taken, .. } => self.has_slot |= run.slot().desired == DesiredSlot::Held,
            Event::Restarted | Event::Booted(_) => {
                self.jobs.clear();
                self.checks.clear();
                self.disturbed = now;
                if *event != Event::Restarted {
                    self.succeeded.clear();
                    self.standing.clear();
                }
            }
            _ => {}
        }
        match run.slot().desired {
            DesiredSlot::Force => self.has_slot = true,
            // A machine that has drained for good no longer counts in its fleet.
            DesiredSlot::Release | DesiredSlot::None => self.has_slot = self.has_drained_for_good(),
            DesiredSlot::Wait => self.has_slot = false,
            DesiredSlot::Held => {}
        }
        let shutting_down = self.standing.iter().any(|notice| notice.cause.is_shutdown());
        self.shutdown_began = self.shutdown_began.or(Some(now)).filter(|_| shutting_down);
        if !shutting_down {
            self.own_shutdown = run.power().is_some();
        }
    }

    fn has_drained_for_good(&self) -> bool {
        let always = self.plan.fleet.is_some_and(|rules| rules.release_when_drained);
        self.standing.iter().any(|it| (always || it.kind == Kind::Terminate) && self.missing(it.kind, true).is_none())
    }

    /// A required step that has not succeeded.
    fn missing(&self, kind: Kind, teardown: bool) -> Option<usize> {
        let is_required = |rules: &StepRules| !rules.optional && wants(rules, kind, teardown);
        (0..self.plan.steps.len())
            .find(|index| is_required(&self.plan.steps[*index]) && !self.succeeded.contains(index))
    }

    fn all_before(&self, index: usize) -> BTreeSet<usize> {
        let direct = self.plan.steps[index].after.iter();
        direct.flat_map(|&before| self.all_before(before).into_iter().chain([before])).collect()
    }

    fn is_in_doubt(&self, index: usize) -> bool {
        let any_teardown = self.standing.iter().any(|notice| notice.teardown);
        let is_doubted = |index: usize| {
            let rules = &self.plan.steps[index];
            self.may_repeat.contains(&index) || rules.max_age.is_some() || (rules.eased_by_teardown && any_teardown)
        };
        is_doubted(index) || self.all_before(index).into_iter().any(is_doubted)
    }

    fn check_start(&mut self, job: Job) {
        let (rules, before) = (&self.plan.steps[job.step], self.all_before(job.step));
        let askers: Vec<&Notice> = self.standing.iter().filter(|it| wants(rules, it.kind, it.teardown)).collect();
        assert!(!askers.is_empty(), "a step ran that nobody wants");
        assert!(!self.succeeded.contains(&job.step) || self.is_in_doubt(job.step), "a finished step ran again");
        assert!(self.plan.fleet.is_none() || self.has_slot, "a step ran without a slot");
        for other in self.jobs.keys() {
            assert_ne!(other.step, job.step, "a step ran twice at once");
            assert!(!before.contains(&other.step), "a step overlapped one that it follows");
            assert!(!self.all_before(other.step).contains(&job.step), "a step overlapped one that follows it");
        }
        let presses_on = rules.essential && self.standing.iter().any(|notice| notice.cause != Cause::Asked);
        let is_retry = self.began.contains(&job.step);
        let any_teardown = self.standing.iter().any(|notice| notice.teardown);
        for (index, earlier) in before.iter().map(|&index| (index, &self.plan.steps[index])) {
            let is_required = !earlier.optional && askers.iter().all(|it| wants(earlier, it.kind, any_teardown));
            let in_order = presses_on || is_retry || !is_required || self.succeeded.contains(&index);
            assert!(in_order, "a step ran before one that it follows had succeeded");
        }
        let ran_early = |other: &&usize| self.all_before(**other).contains(&job.step);
        let followers: Vec<usize> = self.succeeded.iter().filter(ran_early).copied().collect();
        self.may_repeat.extend(followers);
        self.succeeded.remove(&job.step);
        self.began.insert(job.step);
        self.jobs.insert(job, false);
    }

    fn check_undo(&mut self, job: Job) {
        assert!(self.jobs.is_empty(), "undo beside another job");
        assert!(
            self.began.contains(&job.step) || self.passed_over.contains(&job.step),
            "undo of a step that never began"
        );
        // Only a request that never got to its steps can have ended without a cancel, a boot or a withdrawal.
        assert!(self.standing.iter().all(|notice| notice.cause == Cause::Asked), "undo while the machine is going");
        self.succeeded.remove(&job.step);
        self.jobs.insert(job, false);
    }

    fn check_report(&self, report: &Report, run: &Run) {
        if report.state == RunState::Drained && !report.earlier_boot {
            assert!(!self.standing.is_empty(), "drained with no notice");
            let teardown = self.standing.iter().any(|notice| notice.teardown);
            assert_eq!(self.missing(report.kind, teardown), None, "drained, though a required step has not succeeded");
        }
        if report.kind == Kind::Terminate && report.state == RunState::Drained && !report.earlier_boot {
            assert!(self.standing.iter().any(|notice| notice.kind == Kind::Terminate), "guessed upward");
        }
        if report.state == RunState::Restored {
            assert!(self.began.is_empty(), "restored with a step not undone");
        }
        if report.ended.is_some() {
            assert!(self.jobs.is_empty() && self.checks.is_empty(), "ended with a job running");
        } else {
            assert!(!run.is_settled(), "released before the end");
            assert!(run.next_wake().is_some(), "waits without an end");
        }
        if run.power().is_some() && run.header.power_begun.is_none() {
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

    /// A gate that is named in a `drained` has its own steps, and a stranger has those that the answer covers.
    fn check_answers(&self, report: &Report, run: &Run, now: Moment) {
        for answer in run.answers(report, now).iter().filter(|answer| answer.state == AnswerState::Drained) {
            for id in &answer.to {
                let mut posts = self.standing.iter().filter(|notice| notice.request.as_ref() == Some(id)).peekable();
                let is_cancel = posts.peek().is_none();
                let has_its_steps = posts.any(|it| self.missing(it.kind, it.teardown).is_none());
                assert!(is_cancel || has_its_steps, "a gate was told drained without its steps");
            }
            for kind in [Kind::Unknown, Kind::Reboot, Kind::Stop, Kind::Terminate] {
                for teardown in [false, true].into_iter().filter(|&teardown| answer.covers(kind, teardown, None)) {
                    assert_eq!(self.missing(kind, teardown), None, "an answer covers a step that is not done");
                }
            }
        }
    }

    /// Reports and probes do not make a machine look better than it is.
    fn check_nothing_is_hidden(&self, event: &Event, report: &Report, run: &Run, now: Moment) {
        if !self.began.is_empty() && report.ended.is_some() {
            let mut snapshot = Snapshot::default();
            snapshot.follow(run);
            snapshot.set_report(run, Arc::new(report.clone()), now);
            let probe = probe_answer(Facts::default(), &[], &snapshot);
            assert!(!probe.detail.is_empty(), "a probe hides that the machine is out of service");
        }
        let Some(last) = &self.last else { return };
        for (index, rules) in self.plan.steps.iter().enumerate() {
            let was_undone_now =
                report.steps[index].state == StepState::Undone && last.steps[index].state != StepState::Undone;
            assert!(!was_undone_now || rules.has_undo || !rules.lasting, "a step with no undo is shown as undone");
        }
        if matches!(event, Event::Cancel { .. }) && last.ended.is_some() {
            assert!(report.failure == last.failure, "a cancel lost why the drain failed");
        }
    }

    pub fn check_release(&self, run: &Run, now: Moment) {
        let Some(began) = self.shutdown_began else { return };
        let stop_phase = self.standing.iter().any(|notice| notice.cause == Cause::StopPhase);
        let holder = if stop_phase { Cause::StopPhase } else { Cause::ShutdownDelay };
        let limits = self.standing.iter().filter(|notice| notice.cause == holder).filter_map(|notice| notice.limit);
        let power_cut = self.plan.stop_limit.filter(|_| !self.own_shutdown).unwrap_or(Duration::MAX);
        let limit = limits.fold(began + self.plan.timeout.min(power_cut), Moment::min);
        if now > limit.max(self.disturbed + SLACK) {
            assert!(run.is_settled(), "held a shutdown past its deadline");
        }
    }
}
