//! The controller, which makes every decision for one machine from its config, its current run and its cloud's events.

use std::sync::Arc;

use super::cloud_events::Tracker;
use super::header::Outcome;
use super::revision::Source;
use super::{Event, Job, JobAction, Moment, Notice, Now, Plan, Poll, Refusal, Run};
use crate::protocol::RunState;

/// A run, with the definition of each of its steps. An `S` is opaque to the core.
#[derive(Debug, Clone)]
pub struct RunWithSteps<S> {
    pub run: Run,
    pub steps: Arc<[S]>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    Event(Event),
    /// What one of a cloud's endpoints lists now.
    Poll(Poll),
    /// A cloud's watcher has stopped, so its events whose drain has not begun are forgotten.
    StopWatching {
        trigger: String,
    },
    /// Ctrl-C: cancels if there is something to undo, and aborts if not, or if the undo has begun.
    Interrupt,
    /// Something that was missing has appeared, so an undo that has failed gets another try.
    RetryUndo,
}

#[derive(Debug)]
pub struct Controller<S> {
    plan: Arc<Plan>,
    steps: Arc<[S]>,
    /// Without a config, a saved run goes on with its own plan and no other begins.
    has_config: bool,
    has_lost_a_run: bool,
    current: Option<RunWithSteps<S>>,
    cloud_events: Tracker,
    new_run_id: fn() -> String,
}

impl<S> RunWithSteps<S> {
    pub fn is_draining(&self) -> bool {
        self.run.header.phase.is_under_way()
    }
}

impl<S: Clone> Controller<S> {
    /// `steps` has the definition of each step of `plan`.
    pub fn new(plan: Plan, steps: Arc<[S]>, new_run_id: fn() -> String) -> Self {
        Self {
            plan: Arc::new(plan),
            steps,
            has_config: true,
            has_lost_a_run: false,
            current: None,
            cloud_events: Tracker::default(),
            new_run_id,
        }
    }

    /// Sets the config for later requests. A run that is under way keeps its plan.
    pub fn configure(&mut self, plan: Plan, steps: Arc<[S]>) {
        self.plan = Arc::new(plan);
        self.steps = steps;
        self.has_config = true;
    }

    /// Refuses new drains until `configure` is called.
    pub fn await_config(&mut self) {
        self.has_config = false;
    }

    /// Notes that a saved run could not be taken over, so that no cancel claims that the machine is in service.
    pub fn note_lost_run(&mut self) {
        self.has_lost_a_run = true;
    }

    /// Takes over a saved run. `since` is `Event::Restarted` or `Event::Booted`.
    pub fn resume(&mut self, mut current: RunWithSteps<S>, since: Event, now: Now) -> Vec<JobAction> {
        let actions = current.run.handle(since, now.moment).unwrap_or_default();
        self.cloud_events = Tracker::resuming(&current.run);
        self.current = Some(current);
        actions
    }

    pub fn current(&self) -> Option<&RunWithSteps<S>> {
        self.current.as_ref()
    }

    pub fn current_mut(&mut self) -> Option<&mut RunWithSteps<S>> {
        self.current.as_mut()
    }

    pub fn run(&self) -> Option<&Run> {
        self.current.as_ref().map(|current| &current.run)
    }

    /// When to send `Event::Tick`.
    pub fn next_wake(&self) -> Option<Moment> {
        self.run().and_then(Run::next_wake).into_iter().chain(self.cloud_events.next_wake(&self.plan)).min()
    }

    /// Applies an input. The actions are to be performed once the run's changes are saved.
    pub fn handle(&mut self, input: Input, now: Now) -> Result<Vec<JobAction>, Refusal> {
        let run = self.current.as_ref().map(|current| &current.run);
        let events = match input {
            Input::Event(Event::Tick) => {
                self.cloud_events.take_due(&self.plan, now.moment).into_iter().chain([Event::Tick]).collect()
            }
            Input::Event(Event::CancelUnfinished { .. }) if run.is_some_and(|run| run.may_be_leaving(now.moment)) => {
                return Err(Refusal::Leaving);
            }
            Input::Event(Event::CancelUnfinished { request }) => vec![Event::Cancel { request }],
            Input::Event(event) => vec![event],
            Input::Poll(poll) => self.cloud_events.take_poll(&poll, run, &self.plan, now),
            Input::StopWatching { trigger } => {
                let actions = self.send(Event::Unwatched { trigger: trigger.clone() }, now)?;
                self.cloud_events.stop_watching(&trigger, self.current.as_ref().map(|current| &current.run));
                return Ok(actions);
            }
            Input::Interrupt => {
                let undo = run.is_some_and(|run| run.has_something_to_undo() && run.state() != RunState::Cancelled);
                vec![if undo { Event::Cancel { request: None } } else { Event::Abort }]
            }
            Input::RetryUndo => {
                let has_failed = run.is_some_and(|run| run.header.phase.outcome() == Some(Outcome::UndoFailed));
                if has_failed { vec![Event::Cancel { request: None }] } else { Vec::new() }
            }
        };
        let (mut actions, plan) = (Vec::new(), self.run().map(|run| run.plan.clone()));
        for event in events {
            actions.extend(self.send(event, now)?);
        }
        if plan.zip(self.run()).is_some_and(|(before, run)| !Arc::ptr_eq(&before, &run.plan)) {
            self.drop_moved_jobs(&mut actions);
        }
        Ok(actions)
    }

    /// Drops the actions of each job that was to start, and whose step a later event of the same input has moved.
    fn drop_moved_jobs(&self, actions: &mut Vec<JobAction>) {
        let has_moved = |job: &Job| self.run().and_then(|run| run.step_of(*job)) != Some(job.step);
        let started = |action: &JobAction| matches!(action, JobAction::Start(_) | JobAction::Check(_));
        let moved: Vec<Job> = actions.iter().filter(|it| started(it)).map(JobAction::job).filter(has_moved).collect();
        actions.retain(|action| !moved.contains(&action.job()));
    }

    fn send(&mut self, event: Event, now: Now) -> Result<Vec<JobAction>, Refusal> {
        let is_cancel = matches!(event, Event::Cancel { .. });
        let has_own_work = |run: &Run| run.has_ever_begun() || run.header.phase.is_under_way();
        if is_cancel && self.has_lost_a_run && !self.run().is_some_and(has_own_work) {
            return Err(Refusal::LostRun);
        }
        if let Event::Notice(notice) | Event::PowerOffFor(notice) = &event
            && self.run().is_some_and(|run| run.has_cancelled(notice))
        {
            return Err(Refusal::Cancelled);
        }
        let mut actions = Vec::new();
        match (&event, &mut self.current) {
            (Event::Notice(notice), current) if !self.has_config => {
                let goes_on = |current: &RunWithSteps<S>| current.is_draining() || notice.cause.is_shutdown();
                if !current.as_ref().is_some_and(|current| current.run.can_be_joined() && goes_on(current)) {
                    return Err(Refusal::NoConfig);
                }
            }
            (_, Some(_)) if !self.has_config => {}
            (Event::Notice(notice), current)
                if !current.as_ref().is_some_and(|current| current.run.can_be_joined()) =>
            {
                actions = self.begin_run(notice, now);
            }
            (_, Some(current)) => {
                if let Some(sources) = current.run.revise_for(&event, &self.plan, now.moment) {
                    current.steps = gather(&sources, &current.steps, &self.steps);
                }
            }
            (Event::PowerOff { .. }, None) => return Err(Refusal::NotDrained),
            (Event::PowerOffFor(notice), None) => return Err(Refusal::NotDrainedFor(notice.kind)),
            (_, None) => {}
        }
        if let Some(current) = &mut self.current {
            actions.extend(current.run.handle(event, now.moment)?);
        }
        if is_cancel {
            self.cloud_events.dismiss_announced();
        }
        Ok(actions)
    }

    /// Replaces the run. Returns the actions that end the old one's jobs, such as an undo from after a boot.
    fn begin_run(&mut self, notice: &Notice, now: Now) -> Vec<JobAction> {
        let run = Run::new((self.new_run_id)(), self.plan.clone(), notice, now);
        let mut current = RunWithSteps { run, steps: self.steps.clone() };
        let mut actions = Vec::new();
        if let Some(previous) = self.current.take() {
            if let Some(sources) = current.run.inherit(&previous.run) {
                current.steps = gather(&sources, &previous.steps, &self.steps);
            }
            let jobs = previous.run.steps.iter().filter_map(|step| step.job());
            actions.extend(jobs.map(JobAction::Kill));
        }
        self.current = Some(current);
        actions
    }
}

/// The step definitions of a revised plan.
fn gather<S: Clone>(sources: &[Source], of_run: &[S], of_config: &[S]) -> Arc<[S]> {
    let step = |source: &Source| match *source {
        Source::Run(index) => of_run[index].clone(),
        Source::Config(index) => of_config[index].clone(),
    };
    sources.iter().map(step).collect()
}
