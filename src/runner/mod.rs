//! Performs the core's actions and saves its state, for the agent, the guard and `lameduck run`.

mod feed;
mod handle;
pub mod history;
mod identity;
mod jobs;
mod link;
mod publisher;
mod saver;
pub mod state_file;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

pub use feed::Feed;
pub use handle::{Handle, Snapshot};
pub use identity::Identity;
pub use link::Link;
pub use publisher::host_name;
pub use saver::Saver;

use crate::clock;
use crate::config::Config;
use crate::drain::{Action, Event, Origin, Outlook, Plan, Refusal, Run};
use crate::protocol::{RunState, random_id};
use crate::steps::Step;
use handle::{Call, Command};
use jobs::{Jobs, Word};
use publisher::Publisher;

/// Where a run is saved: on disk, or in memory-backed `fallback` while the disk refuses.
#[derive(Debug, Clone)]
pub struct Folders {
    pub state: PathBuf,
    pub fallback: PathBuf,
}

/// A run, with what its steps do.
pub struct Work {
    pub run: Run,
    pub steps: Arc<[Step]>,
}

impl Work {
    pub fn is_draining(&self) -> bool {
        matches!(self.run.state(), RunState::Waiting | RunState::Draining)
    }

    fn revise_for(&mut self, event: &Event, config: &Config) {
        let Some(origins) = self.run.revise_for(event, &config.plan) else { return };
        let step = |origin| match origin {
            Origin::Run(index) => self.steps[index].clone(),
            Origin::Config(index) => config.steps[index].clone(),
        };
        self.steps = origins.into_iter().map(step).collect();
    }
}

pub struct Runner {
    config: Arc<Config>,
    plan: Arc<Plan>,
    work: Option<Work>,
    outlook: Outlook,
    saver: Option<Saver>,
    jobs: Jobs,
    publisher: Publisher,
    calls: mpsc::UnboundedReceiver<Call>,
    /// What waits for the next save.
    actions: Vec<Action>,
    answers: Vec<(oneshot::Sender<Result<Snapshot>>, Result<()>)>,
    saved_memos: Vec<oneshot::Sender<()>>,
    suspending: bool,
}

impl Runner {
    /// Without a `saver`, nothing outlives the process.
    pub fn new(config: Arc<Config>, saver: Option<Saver>) -> (Self, Handle) {
        let (call_sender, calls) = mpsc::unbounded_channel();
        let publisher = Publisher::default();
        let handle = publisher.handle(call_sender);
        let runner = Self {
            plan: Arc::new(config.plan.clone()),
            config,
            work: None,
            outlook: Outlook::default(),
            saver,
            jobs: Jobs::default(),
            publisher,
            calls,
            actions: Vec::new(),
            answers: Vec::new(),
            saved_memos: Vec::new(),
            suspending: false,
        };
        (runner, handle)
    }

    /// Takes over a saved run. `since` is `Event::Restarted` or `Event::Booted`.
    pub async fn resume(&mut self, work: Work, since: Event) {
        self.publisher.resume(&work.run);
        self.work = Some(work);
        let _ = self.handle(since);
        self.outlook = self.work.as_ref().map(|work| Outlook::resuming(&work.run)).unwrap_or_default();
        self.commit().await;
    }

    /// Returns once suspended, or when no `Handle` is left.
    pub async fn serve(mut self) {
        while !self.suspending {
            let run = self.work.as_ref().map(|work| &work.run);
            let wakes = [run.and_then(Run::next_wake), self.outlook.next_wake(&self.plan), self.publisher.next_wake()];
            tokio::select! {
                biased;
                // A step that ended in time is heard before the timer that would end it.
                word = self.jobs.next_word() => self.hear(word),
                call = self.calls.recv() => match call {
                    Some(call) => self.answer(call),
                    None => self.suspending = true,
                },
                () = clock::sleep_until(wakes.into_iter().flatten().min()) => {
                    let due = self.outlook.take_due(&self.plan, clock::now());
                    let _ = due.into_iter().chain([Event::Tick]).try_for_each(|event| self.handle(event));
                }
                () = self.publisher.all_delivered(), if run.is_some_and(Run::awaits_delivery) => {
                    let _ = self.handle(Event::Delivered);
                }
            }
            // Steps that run side by side share one save.
            while let Some(word) = self.jobs.queued_word() {
                self.hear(word);
            }
            self.commit().await;
        }
    }

    fn hear(&mut self, Word { event, saved }: Word) {
        let _ = self.handle(event);
        self.saved_memos.extend(saved);
    }

    fn answer(&mut self, (command, answer): Call) {
        let events = self.events_for(command);
        let result = events.into_iter().try_for_each(|event| self.handle(event));
        self.answers.push((answer, result.map_err(Into::into)));
    }

    fn events_for(&mut self, command: Command) -> Vec<Event> {
        match command {
            Command::Event(event) => return vec![event],
            Command::Announce { trigger, notices } => {
                return self.outlook.announce(&trigger, notices, &self.plan, clock::now());
            }
            Command::Interrupt => {
                let run = self.work.as_ref().map(|work| &work.run);
                let undo = run.is_some_and(|run| run.has_something_to_undo() && run.state() != RunState::Cancelled);
                return vec![if undo { Event::Cancel { request: None } } else { Event::Abort }];
            }
            Command::Instance(id) => self.publisher.set_instance(id),
            Command::Configure(config) => (self.plan, self.config) = (Arc::new(config.plan.clone()), config),
            Command::Suspend => self.suspending = true,
        }
        Vec::new()
    }

    fn handle(&mut self, event: Event) -> Result<(), Refusal> {
        let now = clock::now();
        let previous = self.work.as_ref().map(|work| &work.run);
        if let Event::Notice(notice) = &event
            && !previous.is_some_and(Run::can_be_joined)
        {
            let run = Run::new(random_id(), self.plan.clone(), notice, previous, Timestamp::now(), now);
            self.work = Some(Work { run, steps: self.config.steps.clone() });
            // An undo from after a boot may still be running.
            self.actions = self.jobs.running().map(Action::Kill).collect();
        }
        match &mut self.work {
            Some(work) => {
                work.revise_for(&event, &self.config);
                self.actions.extend(work.run.handle(event, now)?);
            }
            None if matches!(event, Event::PowerOff { .. }) => return Err(Refusal::NotDrained),
            None => {}
        }
        Ok(())
    }

    /// Saves, and only then acts and tells.
    async fn commit(&mut self) {
        if let Some(work) = &mut self.work {
            let changes = work.run.take_changes();
            let report = self.publisher.next_report(&work.run, !self.answers.is_empty());
            if let Some(saver) = &mut self.saver {
                let ended = report.clone().filter(|report| report.ended.is_some());
                saver.save(work, changes, ended).await;
            }
            self.jobs.perform(std::mem::take(&mut self.actions), work, self.config.trust).await;
            self.publisher.publish(&work.run, report);
        }
        if self.suspending {
            self.jobs.end_all().await;
        }
        for saved in self.saved_memos.drain(..) {
            let _ = saved.send(());
        }
        for (answer, result) in self.answers.drain(..) {
            let _ = answer.send(result.map(|()| self.publisher.snapshot()));
        }
    }
}
