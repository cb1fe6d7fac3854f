//! Runs jobs, each as a task. A job is one attempt at a step or its undo, or one check of its work.

use std::cell::Cell;
use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use lameduck_core::drain::{CheckResult, Event, GRACE, Job, JobAction, Moment, Notice, Run, Start};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::RunWithSteps;
use crate::host::trust::Trust;
use crate::steps::{Attempt, Context, Facts, Progress, has_finished_work};

/// A step that prints without pause changes its report no more often than this.
const DETAIL_INTERVAL: Duration = Duration::from_millis(250);

/// An event from a job.
pub struct JobEvent {
    pub event: Event,
    /// Signalled once the event has been saved.
    pub saved: Option<oneshot::Sender<()>>,
}

/// The running jobs, and the channel of their events.
pub struct Jobs {
    running: HashMap<Job, Task>,
    sender: mpsc::UnboundedSender<JobEvent>,
    events: mpsc::UnboundedReceiver<JobEvent>,
    /// Whether the run is a teardown. Jobs share it, since that can change while they run.
    teardown: Rc<Cell<bool>>,
    /// The run's `removal_deadline`, as the running jobs know it.
    removal_deadline: Option<Moment>,
    facts: Facts,
}

struct Task {
    handle: JoinHandle<()>,
    stop: CancellationToken,
    /// Shared with the job's `Attempt`.
    removal_cutoff: Rc<Cell<Option<Moment>>>,
}

impl Jobs {
    pub fn new(facts: Facts) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        Self { running: HashMap::new(), sender, events, teardown: Rc::default(), removal_deadline: None, facts }
    }

    fn running(&self) -> impl Iterator<Item = Job> {
        self.running.keys().copied()
    }

    pub async fn next_event(&mut self) -> JobEvent {
        match self.events.recv().await {
            Some(job_event) => self.forget_if_ended(job_event),
            None => std::future::pending().await,
        }
    }

    /// Returns an event that has already arrived, without waiting.
    pub fn queued_event(&mut self) -> Option<JobEvent> {
        self.events.try_recv().ok().map(|job_event| self.forget_if_ended(job_event))
    }

    fn forget_if_ended(&mut self, job_event: JobEvent) -> JobEvent {
        if let Event::Ended { job, .. } | Event::Checked { job, .. } = &job_event.event {
            self.running.remove(job);
        }
        job_event
    }

    pub async fn perform(&mut self, actions: Vec<JobAction>, work: &RunWithSteps, trust: Trust) {
        self.teardown.set(work.run.teardown());
        self.follow_removal(&work.run);
        for action in actions {
            match action {
                JobAction::Start(start) => self.start(start, work, trust, run_attempt),
                JobAction::Check(start) => self.start(start, work, trust, run_check),
                JobAction::Stop(job) => self.stop(job),
                JobAction::Kill(job) => self.kill(job).await,
            }
        }
    }

    /// Tells the running jobs of a removal that has joined the run, moved, or been called off.
    fn follow_removal(&mut self, run: &Run) {
        if std::mem::replace(&mut self.removal_deadline, run.removal_deadline()) == self.removal_deadline {
            return;
        }
        let cutoffs = run.removal_cutoffs().unwrap_or_default();
        for (job, task) in &self.running {
            task.removal_cutoff.set(cutoffs.get(job.step).copied());
        }
    }

    fn start<F: Future<Output = ()> + 'static>(
        &mut self,
        Start { job, attempt, kind, cutoff, memo, began_before }: Start,
        RunWithSteps { run, steps }: &RunWithSteps,
        trust: Trust,
        task: fn(Job, Context, Progress, mpsc::UnboundedSender<JobEvent>) -> F,
    ) {
        let removal_cutoff = Rc::new(Cell::new(self.removal_deadline.and(Some(cutoff))));
        let attempt = Attempt {
            run: run.id().to_owned(),
            run_started: run.started(),
            trigger: run.trigger().to_owned(),
            kind,
            notice: run.notice_for(job.step).map(Notice::notice_type),
            facts: self.facts.clone(),
            removal_cutoff: removal_cutoff.clone(),
            number: attempt,
            deadline: cutoff,
            teardown: self.teardown.clone(),
            work_counts_from: memo.as_ref().and_then(|_| run.work_counts_from(job.step)),
            is_rehearsal: run.notices().all(|notice| notice.trigger == crate::steps::REHEARSAL),
            memo,
            began_before,
            main_step_has_worked: run.memo_of_main_step(job.step).is_some_and(has_finished_work),
            trust,
        };
        let (context, progress) = Context::new(steps[job.step].clone(), attempt);
        let stop = context.stop.clone();
        let handle = tokio::task::spawn_local(task(job, context, progress, self.sender.clone()));
        self.running.insert(job, Task { handle, stop, removal_cutoff });
    }

    fn stop(&self, job: Job) {
        if let Some(task) = self.running.get(&job) {
            task.stop.cancel();
        }
    }

    async fn kill(&mut self, job: Job) {
        if let Some(Task { handle, .. }) = self.running.remove(&job) {
            handle.abort();
            // Its processes are killed as the task is dropped.
            let _ = handle.await;
        }
    }

    /// Stops every job, and kills those that are still running after `GRACE`.
    pub async fn end_all(&mut self) {
        self.running.values().for_each(|task| task.stop.cancel());
        let _ = tokio::time::timeout(GRACE, async {
            while !self.running.is_empty() {
                self.next_event().await;
            }
        })
        .await;
        for job in self.running().collect::<Vec<_>>() {
            self.kill(job).await;
        }
    }
}

/// Checks whether the work of a finished step is still in effect.
async fn run_check(job: Job, context: Context, _: Progress, events: mpsc::UnboundedSender<JobEvent>) {
    let (run, step) = (context.attempt.run.as_str(), context.step.name.as_str());
    let checked = AssertUnwindSafe(context.step.check(&context)).catch_unwind().await;
    let result = checked.unwrap_or_else(|_| CheckResult::Undone("lameduck met a bug in its check".to_owned()));
    match &result {
        CheckResult::InEffect => tracing::info!(run, step, "{step}: its work still holds"),
        CheckResult::NotNeeded => tracing::info!(run, step, "{step}: it is still not needed"),
        CheckResult::Silent(why) => tracing::info!(run, step, "{step}: its service does not answer: {why}"),
        CheckResult::Undone(why) => tracing::warn!(run, step, "{step}: its work has come undone: {why}"),
    }
    let _ = events.send(JobEvent { event: Event::Checked { job, result }, saved: None });
}

/// Runs one attempt at a step or its undo, and passes on its memos, details and result as events.
async fn run_attempt(
    job: Job,
    context: Context,
    Progress { mut detail, mut memos }: Progress,
    events: mpsc::UnboundedSender<JobEvent>,
) {
    let send = |event, saved| drop(events.send(JobEvent { event, saved }));
    let (run, step) = (context.attempt.run.as_str(), context.step.name.as_str());
    let what = if job.undo { "undo" } else { "attempt" };
    tracing::info!(run, step, "{step}: {what} {} begins", context.attempt.number);
    let work = async { if job.undo { context.step.undo(&context).await } else { context.step.run(&context).await } };
    let last_detail = detail.clone();
    let stopped = async {
        context.stop.cancelled().await;
        // Sent now too, since a job that has to be killed sends nothing more.
        send(Event::Output { job, lines: context.output() }, None);
        // A step that runs a program ends by itself, once that program has exited.
        if context.runs_a_program() {
            std::future::pending::<()>().await;
        }
    };
    let forward_memos = async {
        while let Some((memo, saved)) = memos.recv().await {
            send(Event::Memo { job, memo }, Some(saved));
        }
    };
    let forward_details = async {
        while detail.changed().await.is_ok() {
            tokio::time::sleep(DETAIL_INTERVAL).await;
            send(Event::Detail { job, detail: detail.borrow_and_update().clone() }, None);
        }
    };
    let result = tokio::select! {
        biased;
        () = stopped => Err(anyhow!("stopped")),
        result = AssertUnwindSafe(work).catch_unwind() => {
            result.unwrap_or_else(|_| Err(anyhow!("lameduck met a bug in this step")))
        }
        () = forward_memos => Err(anyhow!("stopped")),
        () = forward_details => Err(anyhow!("stopped")),
    };
    match &result {
        Ok(()) => tracing::info!(run, step, "{step}: {what} succeeded"),
        // The detail is left as it is: what the step was waiting for is more useful than "stopped".
        Err(_) if context.stop.is_cancelled() => tracing::warn!(run, step, "{step}: {what} was stopped"),
        Err(error) => {
            context.detail(format!("{error:#}"));
            tracing::warn!(run, step, "{step}: {what} failed: {}", *last_detail.borrow());
        }
    }
    if result.is_err() {
        send(Event::Output { job, lines: context.output() }, None);
    }
    send(Event::Ended { job, succeeded: result.is_ok(), detail: last_detail.borrow().clone() }, None);
}
