//! Drives the core's state machine, for the agent, the guard and `lameduck run`.
//!
//! The runner passes each input to the core, saves the new state, and only then starts and stops jobs and publishes
//! reports.

mod agent_handle;
mod drain_config;
mod feed;
mod handle;
pub mod history;
mod jobs;
mod report_builder;
mod saver;
pub mod state_file;

use std::path::PathBuf;
use std::sync::Arc;

pub use agent_handle::AgentHandle;
use anyhow::Result;
pub use drain_config::{DrainConfig, Origin};
pub use feed::Feed;
pub use handle::Handle;
use handle::{Call, Command};
use jobs::{JobEvent, Jobs};
use lameduck_core::drain::{Controller, Event, Input, JobAction, Refusal, Run, Snapshot};
use lameduck_remote::random::random_id;
use report_builder::ReportBuilder;
pub use saver::Saver;
use tokio::sync::{mpsc, oneshot};

use crate::host::clock;
use crate::host::trust::Trust;
use crate::steps::Step;

/// The folders in which a run is saved.
#[derive(Debug, Clone)]
pub struct Folders {
    /// The usual folder, on disk.
    pub state: PathBuf,
    /// A folder in memory, used while the disk cannot be written.
    pub fallback: PathBuf,
}

/// A run, together with the definitions of its steps.
pub type RunWithSteps = lameduck_core::drain::RunWithSteps<Step>;

/// The task that owns the current run. Everything else reaches it through a `Handle`.
pub struct Runner {
    controller: Controller<Step>,
    trust: Trust,
    saver: Option<Saver>,
    jobs: Jobs,
    reports: ReportBuilder,
    calls: mpsc::UnboundedReceiver<Call>,
    /// The actions to perform after the next save.
    actions: Vec<JobAction>,
    /// The replies to send after the next save.
    replies: Vec<(oneshot::Sender<Result<Snapshot>>, Result<()>)>,
    /// The jobs that wait for the next save.
    save_waiters: Vec<oneshot::Sender<()>>,
    suspending: bool,
}

impl Runner {
    /// Creates a runner and its handle. Without a `saver`, nothing is saved.
    pub fn new(config: Arc<DrainConfig>, saver: Option<Saver>) -> (Self, Handle) {
        let (call_sender, calls) = mpsc::unbounded_channel();
        let reports = ReportBuilder::default();
        let handle = reports.handle(call_sender);
        let mut controller = Controller::new(config.plan.clone(), config.steps.clone(), random_id);
        if config.origin == Origin::Missing {
            controller.await_config();
        }
        if saver.as_ref().is_some_and(Saver::has_lost_a_run) {
            controller.note_lost_run();
        }
        let runner = Self {
            controller,
            trust: config.trust,
            saver,
            jobs: Jobs::new(reports.facts()),
            reports,
            calls,
            actions: Vec::new(),
            replies: Vec::new(),
            save_waiters: Vec::new(),
            suspending: false,
        };
        (runner, handle)
    }

    /// Takes over a saved run. `since` is `Event::Restarted` or `Event::Booted`.
    pub async fn resume(&mut self, work: RunWithSteps, since: Event) {
        self.reports.resume(&work.run);
        self.actions = self.controller.resume(work, since, clock::both());
        self.commit().await;
    }

    /// Handles inputs until the runner is suspended, or no `Handle` is left.
    pub async fn serve(mut self) {
        while !self.suspending {
            let wake = self.controller.next_wake().into_iter().chain(self.reports.next_wake()).min();
            let awaits_delivery = self.controller.run().is_some_and(Run::awaits_delivery);
            tokio::select! {
                biased;
                // Jobs go first, so that a step that ended in time is not timed out.
                job_event = self.jobs.next_event() => self.handle_job_event(job_event),
                call = self.calls.recv() => match call {
                    Some(call) => self.handle_call(call),
                    None => self.suspending = true,
                },
                () = clock::sleep_until(wake) => self.handle_event(Event::Tick),
                () = self.reports.all_delivered(), if awaits_delivery => self.handle_event(Event::Delivered),
            }
            // Steps that run side by side share one save.
            while let Some(job_event) = self.jobs.queued_event() {
                self.handle_job_event(job_event);
            }
            self.commit().await;
        }
    }

    fn handle_job_event(&mut self, JobEvent { event, saved }: JobEvent) {
        self.handle_event(event);
        self.save_waiters.extend(saved);
    }

    fn handle_call(&mut self, (command, reply): Call) {
        let mut result = Ok(());
        match command {
            Command::Input(input) => result = self.handle(input),
            Command::SetInstance(id) => self.reports.set_instance(id),
            Command::Configure(config) => self.controller.configure(config.plan.clone(), config.steps.clone()),
            Command::Suspend => self.suspending = true,
        }
        self.replies.push((reply, result.map_err(Into::into)));
    }

    /// Handles an event that the core never refuses.
    fn handle_event(&mut self, event: Event) {
        let _ = self.handle(Input::Event(event));
    }

    fn handle(&mut self, input: Input) -> Result<(), Refusal> {
        self.actions.extend(self.controller.handle(input, clock::both())?);
        Ok(())
    }

    /// Saves the run, and only then performs the pending actions, publishes a report and sends the replies.
    async fn commit(&mut self) {
        if let Some(work) = self.controller.current_mut() {
            let changes = work.run.take_changes();
            let report = self.reports.next_report(&work.run, !self.replies.is_empty());
            if let Some(saver) = &mut self.saver {
                let ended = report.clone().filter(|report| report.ended.is_some());
                saver.save(work, changes, ended).await;
            }
            self.jobs.perform(std::mem::take(&mut self.actions), work, self.trust).await;
            self.reports.publish(&work.run, report);
        }
        if self.suspending {
            self.jobs.end_all().await;
        }
        for saved in self.save_waiters.drain(..) {
            let _ = saved.send(());
        }
        for (reply, result) in self.replies.drain(..) {
            let _ = reply.send(result.map(|()| self.reports.snapshot()));
        }
    }
}

/// Whether the agent's saved run shows the machine out of service. It is for a command that finds no agent to ask.
pub fn has_saved_drain() -> bool {
    let saved = state_file::read(&crate::host::paths::state_dir().join(state_file::NAME));
    saved.is_ok_and(|(work, _)| work.run.state() != lameduck_core::protocol::RunState::Restored)
}
