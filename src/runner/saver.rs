//! Saves a run as it goes. A disk that is full, read-only or hung does not stop the drain.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Folders, Identity, Work, history, state_file};
use crate::clock;
use crate::config::Config;
use crate::drain::{Cause, Changes, Event, Notice, Run};
use crate::health::Health;
use crate::protocol::{Kind, Report};
use crate::steps::Step;
use crate::write_queue::{PATIENCE, WriteQueue};

const DISK_RETRY: Duration = Duration::from_secs(10);
/// Past this many appended bytes, the file is written afresh.
const LONGEST_TAIL: usize = 8 << 20;
const HEALTHY: &str = "runs are saved on disk";
const IN_MEMORY: &str = "a run is kept in memory, and may not be undone after a boot";

pub struct Saver {
    folders: Folders,
    identity: Identity,
    health: Health,
    /// The file to append to, while it is known to be whole.
    tail: Option<Tail>,
    disk: WriteQueue,
}

struct Tail {
    run: String,
    /// Those in its first line. A revised run has others.
    steps: Arc<[Step]>,
    in_fallback: bool,
    created: Instant,
    length: usize,
}

impl Saver {
    pub fn new(folders: Folders, identity: Identity, health: Health) -> Self {
        Self { disk: WriteQueue::new(folders.state.clone()), folders, identity, health, tail: None }
    }

    fn file(&self, in_fallback: bool) -> PathBuf {
        (if in_fallback { &self.folders.fallback } else { &self.folders.state }).join(state_file::NAME)
    }

    /// The saved run of this machine, and what has happened since it was saved.
    ///
    /// Unless that run is under way, a run of `to_rehearse` is saved as a trial.
    pub async fn open(&self, to_rehearse: Option<&Config>) -> Option<(Work, Event)> {
        let saved = self.load().inspect_err(|error| self.health.failing(error)).ok()?;
        if let Some(config) = to_rehearse.filter(|_| !saved.as_ref().is_some_and(|(work, _)| work.is_draining())) {
            match timeout(PATIENCE, self.rehearse(config)).await {
                Ok(Ok(())) => self.health.ok(HEALTHY),
                Ok(Err(error)) => self.health.failing(&anyhow!("{error:#}; {IN_MEMORY}")),
                // A disk is often busy during a boot, which says nothing of later.
                Err(_) => {}
            }
        }
        saved
    }

    fn load(&self) -> Result<Option<(Work, Event)>> {
        // The fallback exists only while it is the newer of the two.
        let newest = [true, false].map(|in_fallback| self.file(in_fallback)).into_iter().find(|path| path.exists());
        let Some(path) = newest else { return Ok(None) };
        match state_file::read(&path) {
            Ok((_, identity)) if !identity.is_same_machine(&self.identity) => {
                tracing::info!("the saved run is another machine's, as on a cloned disk; forgetting it");
                let _ = std::fs::remove_file(&path);
                Ok(None)
            }
            Ok((work, identity)) if identity.is_same_boot(&self.identity) => Ok(Some((work, Event::Restarted))),
            Ok((work, _)) => Ok(Some((work, Event::Booted(Timestamp::now())))),
            Err(error) => {
                let aside = path.with_extension("unreadable");
                let _ = std::fs::rename(&path, &aside);
                bail!("{error:#}; kept as {}, and nothing of it is resumed or undone", aside.display())
            }
        }
    }

    /// A disk that refuses then shows in `status` long before the drain that needs it.
    async fn rehearse(&self, config: &Config) -> Result<()> {
        let notice = Notice::new("rehearsal", Cause::ShutdownDelay, Kind::Stop);
        let run = Run::rehearsal(Arc::new(config.plan.clone()), &notice, Timestamp::now(), clock::now());
        let line = state_file::opening_line(&Work { run, steps: config.steps.clone() }, &self.identity)?;
        let path = self.folders.state.join("rehearsal");
        spawn_blocking(move || state_file::create(&path, &line).and_then(|()| Ok(std::fs::remove_file(&path)?))).await?
    }

    /// `ended` is a report for the history.
    pub async fn save(&mut self, work: &Work, changes: Option<Changes>, ended: Option<Arc<Report>>) {
        if let Some(changes) = changes
            && let Err(error) = self.save_run(work, &changes).await
        {
            self.health.failing(&error.context("the run is not saved, so a crash would repeat steps"));
        }
        if let Some(report) = ended {
            let folder = self.folders.state.clone();
            if let Err(error) = self.disk.write(move || history::record(&folder, &report)).await {
                tracing::warn!("the run may be missing from the history: {error:#}");
            }
        }
    }

    async fn save_run(&mut self, work: &Work, changes: &Changes) -> Result<()> {
        // Only the disk outlives a boot, so it gets another try now and then, and when the run ends.
        let try_disk =
            |tail: &Tail| tail.in_fallback && (work.run.awaits_delivery() || tail.created.elapsed() > DISK_RETRY);
        let fits = |tail: &Tail| tail.run == work.run.id() && Arc::ptr_eq(&tail.steps, &work.steps);
        let usable = |tail: &Tail| fits(tail) && tail.length < LONGEST_TAIL && !try_disk(tail);
        if let Some(tail) = self.tail.take().filter(usable) {
            let (path, line) = (self.file(tail.in_fallback), state_file::line(changes)?);
            let length = tail.length + line.len();
            let appended = match tail.in_fallback {
                true => state_file::append(&path, &line),
                false => self.disk.write(move || state_file::append(&path, &line)).await,
            };
            if appended.is_ok() {
                self.tail = Some(Tail { length, ..tail });
                return Ok(());
            }
        }
        let line: Arc<[u8]> = state_file::opening_line(work, &self.identity)?.into();
        let (path, for_disk) = (self.file(false), line.clone());
        let on_disk = self.disk.write(move || state_file::create(&path, &for_disk)).await;
        match &on_disk {
            Ok(()) => {
                let _ = std::fs::remove_file(self.file(true));
                self.health.ok(HEALTHY);
            }
            Err(error) => {
                state_file::create(&self.file(true), &line)?;
                self.health.failing(&anyhow!("{error:#}; {IN_MEMORY}"));
            }
        }
        self.tail = Some(Tail {
            run: work.run.id().to_owned(),
            steps: work.steps.clone(),
            in_fallback: on_disk.is_err(),
            created: Instant::now(),
            length: 0,
        });
        Ok(())
    }
}
