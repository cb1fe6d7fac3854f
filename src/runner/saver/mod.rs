//! Saves a run as it goes. A disk that is full, read-only or hung does not stop the drain: the run is kept in a
//! spare file or in the fallback folder, and the write is retried.

mod copies;
mod load;
mod spare;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use copies::{Contents, FileCopy};
use jiff::Timestamp;
use lameduck_core::drain::{Cause, Changes, Event, Notice, Run};
use lameduck_core::protocol::{Kind, Report};
use lameduck_remote::blocking;
use load::Saved;
use tokio::task::{JoinHandle, spawn_local};

use super::{Folders, RunWithSteps, history, state_file};
use crate::host::health::Health;
use crate::host::identity::HostIdentity;
use crate::host::write_queue::WriteQueue;
use crate::host::{clock, process};
use crate::runner::DrainConfig;
use crate::steps::Step;

/// How long the start waits for the state folder. A disk is often busy during a boot.
const OPEN_WAIT: Duration = Duration::from_secs(15);
/// How long the start waits for the state folder during a shutdown.
const HURRIED_OPEN_WAIT: Duration = Duration::from_secs(5);
/// The file is rewritten whole once its appended changes outgrow its first line by this many bytes.
const COMPACTION_SLACK: usize = 256 << 10;
const HEALTHY: &str = "runs are saved on disk";
const IN_MEMORY: &str = "a run is kept in memory, and may not be undone after a boot";

/// Loads the saved run at start, and saves each change: a first line with the whole run, then a line for each change.
pub struct Saver {
    folders: Folders,
    identity: HostIdentity,
    header: Option<Header>,
    disk: Arc<FileCopy>,
    run_writes: WriteQueue,
    history_writes: WriteQueue,
    shared: Rc<Shared>,
    /// The task that passes the outcome of each retry to `Shared::apply_outcome`.
    outcome_task: JoinHandle<()>,
    has_lost_a_run: Cell<bool>,
}

/// Which run the file's first line describes.
struct Header {
    run: String,
    /// The run's steps. They are replaced when the run is revised, which needs a new first line.
    steps: Arc<[Step]>,
    /// The line's length in bytes.
    size: usize,
}

/// What the saver shares with its `outcome_task`.
struct Shared {
    contents: Contents,
    /// The copy in the fallback folder. It exists only while it is newer than the disk's copy.
    fallback: FileCopy,
    /// A marker file that exists while neither copy is current, so that neither is resumed. It is empty, and so fits on
    /// a full disk.
    outdated: PathBuf,
    health: Health,
    /// Why an earlier run has not been undone.
    warning: RefCell<Option<String>>,
}

impl Saver {
    pub fn new(folders: Folders, identity: HostIdentity, health: Health) -> Self {
        let fallback = FileCopy::new(&folders.fallback);
        let (contents, outdated) = (Contents::default(), folders.fallback.join("run.outdated"));
        let shared = Rc::new(Shared { contents, fallback, outdated, health, warning: RefCell::default() });
        let run_writes = WriteQueue::new(folders.state.clone());
        let (mut outcomes, task_shared) = (run_writes.watch(), shared.clone());
        let outcome_task = spawn_local(async move {
            while outcomes.changed().await.is_ok() {
                if let Some(outcome) = outcomes.borrow_and_update().clone() {
                    task_shared.apply_outcome(outcome.map_err(|error| anyhow!(error)));
                }
            }
        });
        let (disk, history_writes) = (Arc::new(FileCopy::new(&folders.state)), WriteQueue::new(folders.state.clone()));
        Self {
            folders,
            identity,
            header: None,
            disk,
            run_writes,
            history_writes,
            shared,
            outcome_task,
            has_lost_a_run: Cell::new(false),
        }
    }

    /// Ends the processes that an earlier agent left, and loads this machine's saved run. The event says whether the
    /// agent restarted or the machine booted since.
    ///
    /// With a `trial_config`, it also tests that a run can be saved, unless the saved run is still draining.
    pub async fn open(&self, trial_config: Option<&DrainConfig>) -> Option<(RunWithSteps, Event)> {
        #[cfg(target_os = "linux")]
        process::end_orphans(&self.folders.fallback).await;
        let wait = if trial_config.is_some() { OPEN_WAIT } else { HURRIED_OPEN_WAIT };
        let saved = self.load(wait).await.inspect_err(|error| self.shared.health.failing(error));
        self.has_lost_a_run.set(saved.is_err() || self.shared.warning.borrow().is_some());
        let saved = saved.ok()?;
        let is_draining = saved.as_ref().is_some_and(|saved| saved.work.is_draining());
        if !is_draining && let Some(config) = trial_config {
            self.trial_save(config).await;
        }
        let Saved { work, identity } = saved?;
        let since =
            if identity.is_same_boot(&self.identity) { Event::Restarted } else { Event::Booted(Timestamp::now()) };
        Some((work, since))
    }

    /// Whether `open` has found a run that it could not take up, so that the machine may be out of service unknown to us.
    pub fn has_lost_a_run(&self) -> bool {
        self.has_lost_a_run.get()
    }

    async fn load(&self, wait: Duration) -> Result<Option<Saved>> {
        let folder = &self.folders.state;
        if self.shared.outdated.exists() {
            self.disk.mark_unread();
            bail!("the last changes of the run could not be saved anywhere, so nothing of it is resumed or undone");
        }
        // The fallback is in memory, and cannot hang.
        if let Some(saved) = load::own_run(&self.shared.fallback.path, &self.folders.fallback, &self.identity)? {
            self.shared.contents.replace(state_file::opening_line(&saved.work, &saved.identity)?);
            self.update_disk();
            return Ok(Some(saved));
        }
        let (state_dir, identity) = (folder.clone(), self.identity.clone());
        let read = move || Ok((load::from_disk(&state_dir, &identity), load::warning(&state_dir)));
        let (saved, warning) = blocking::run_within(wait, folder.display(), read).await.map_err(|error| {
            self.disk.mark_unread();
            anyhow!("{error:#}, so no saved run is resumed or undone; restart the agent once it does")
        })?;
        if let Some(warning) = &warning {
            self.shared.health.failing(&anyhow!("{warning}"));
        }
        self.shared.warning.replace(warning);
        saved
    }

    /// Writes and removes a sample run, so that a disk that cannot be written shows in `status` long before a drain
    /// needs it. Then reserves room for when the disk is full.
    async fn trial_save(&self, config: &DrainConfig) {
        let notice = Notice::new("rehearsal", Cause::ShutdownDelay, Kind::Stop);
        let run = Run::dry_run(Arc::new(config.plan.clone()), &notice, Timestamp::now(), clock::now());
        let line = match state_file::opening_line(&RunWithSteps { run, steps: config.steps.clone() }, &self.identity) {
            Ok(line) => line,
            Err(error) => return self.shared.health.failing(&error),
        };
        // If a real run is being written, that is trial enough.
        if self.shared.contents.size() == 0 {
            let path = self.folders.state.join("rehearsal");
            self.run_writes.submit("run", move || {
                state_file::create(&path, &line)?;
                std::fs::remove_file(&path)?;
                spare::reserve(&path.with_file_name(state_file::NAME));
                Ok(())
            });
        }
        // `outcome_task` shows the outcome. A timeout is ignored, since a disk that is slow during a boot may be fine
        // later.
        let _ = self.run_writes.flush().await;
        tokio::task::yield_now().await;
    }

    /// Saves `changes`, and adds the report `ended` to the history.
    pub async fn save(&mut self, work: &RunWithSteps, changes: Option<Changes>, ended: Option<Arc<Report>>) {
        let mut disk_works = true;
        if let Some(changes) = changes {
            match self.record(work, &changes) {
                Ok(()) => {
                    self.update_disk();
                    let outcome = self.run_writes.flush().await;
                    disk_works = outcome.is_ok();
                    self.shared.apply_outcome(outcome);
                }
                Err(error) => self.shared.mark_unsaved(error),
            }
        }
        if let Some(report) = ended {
            let (folder, run) = (self.folders.state.clone(), report.run.clone());
            self.history_writes.submit(&run, move || history::record(&folder, &report));
            if disk_works && let Err(error) = self.history_writes.flush().await {
                tracing::warn!("the run is not in the history yet: {error:#}");
            }
        }
    }

    /// Adds `changes` to the copy in memory.
    fn record(&mut self, work: &RunWithSteps, changes: &Changes) -> Result<()> {
        let contents = &self.shared.contents;
        let header = self.header.take().filter(|header| {
            let is_same_run = header.run == work.run.id() && Arc::ptr_eq(&header.steps, &work.steps);
            is_same_run && contents.size() < 2 * header.size + COMPACTION_SLACK
        });
        match header {
            Some(_) => contents.append(&state_file::line(changes)?),
            None => contents.replace(state_file::opening_line(work, &self.identity)?),
        }
        let fresh = || Header { run: work.run.id().to_owned(), steps: work.steps.clone(), size: contents.size() };
        self.header = Some(header.unwrap_or_else(fresh));
        Ok(())
    }

    fn update_disk(&self) {
        let (disk, contents) = (self.disk.clone(), self.shared.contents.clone());
        self.run_writes.submit("run", move || disk.update(&contents).inspect(|()| spare::reserve(&disk.path)));
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        self.outcome_task.abort();
    }
}

impl Shared {
    /// Updates the fallback copy and the health after a write to the disk has succeeded or failed.
    fn apply_outcome(&self, on_disk: Result<()>) {
        let Err(error) = on_disk else {
            self.fallback.remove();
            let _ = std::fs::remove_file(&self.outdated);
            return match &*self.warning.borrow() {
                Some(warning) => self.health.failing(&anyhow!("{warning}")),
                None => self.health.ok(HEALTHY),
            };
        };
        let in_fallback = if self.contents.size() == 0 { Ok(()) } else { self.fallback.update(&self.contents) };
        match in_fallback {
            Ok(()) => {
                let _ = std::fs::remove_file(&self.outdated);
                self.health.failing(&anyhow!("{error:#}; {IN_MEMORY}"));
            }
            Err(error) => self.mark_unsaved(error),
        }
    }

    fn mark_unsaved(&self, error: anyhow::Error) {
        let _ = std::fs::File::create(&self.outdated);
        self.health.failing(&error.context("the run is not saved, so a crash would lose it"));
    }
}
