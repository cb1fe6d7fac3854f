//! The daemon: it connects the config, the watchers, the reporters and the control socket to the runner.

pub mod control;
mod last_good;
mod loader;
mod parts;
mod requirements;
mod server;
mod takeover;
pub mod variables;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lameduck_core::drain::Event;
use loader::ConfigLoader;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
pub use parts::Parts;
use server::Server;
pub use takeover::drain_for_shutdown;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_local;

use crate::config::Config;
use crate::host::health::{HealthRegistry, STATE_PART};
use crate::host::identity::HostIdentity;
use crate::host::{clock, paths};
use crate::runner::{AgentHandle, DrainConfig, Folders, Runner, Saver};
use crate::steps::REHEARSAL;
use crate::{shutdown, systemd};

/// How often config files that could not be used are read again.
const CONFIG_RETRY: Duration = Duration::from_secs(2);

/// The one process that may run the machine's drain: the agent, or the guard in its place.
pub struct Agent {
    handle: AgentHandle,
    config: watch::Sender<Arc<Config>>,
    /// The sending end of `handle.config`.
    drain_config: watch::Sender<Arc<DrainConfig>>,
    loader: ConfigLoader,
    /// Whether a reload is under way.
    reloading: watch::Sender<bool>,
    parts: Parts,
    _lock: InstanceLock,
}

/// Ensures that no other process runs the drain. It is a file lock, so a crash releases it.
pub struct InstanceLock {
    _lock: File,
}

impl InstanceLock {
    /// Takes the lock. Returns `None` while another process has it.
    pub fn take() -> Result<Option<Self>> {
        let path = paths::runtime_dir().join("agent.lock");
        let take = || {
            DirBuilder::new().recursive(true).mode(0o700).create(paths::runtime_dir())?;
            let lock = File::create(&path)?;
            // Unlike an flock, a POSIX lock is not shared with a step between its fork and its exec.
            let whole_file = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
            match fcntl(&lock, FcntlArg::F_SETLK(&whole_file)) {
                Ok(_) => Ok(Some(Self { _lock: lock })),
                Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
                Err(error) => Err(std::io::Error::from(error)),
            }
        };
        take().with_context(|| format!("cannot lock {}; the agent runs as root", path.display()))
    }
}

impl Agent {
    /// Resumes or undoes the saved run, and starts the reporters and watchers. A bad config does not stop it.
    ///
    /// With `hurried`, a shutdown is waiting, so the state folder gets no trial write.
    pub async fn start(lock: InstanceLock, config_path: &Path, hurried: bool) -> Result<Self> {
        let health = HealthRegistry::default();
        let (loader, config) = ConfigLoader::start(config_path, &health).await?;
        let saver = saver(&health).await;
        let drain_config = config.for_drain();
        let trial_config = if hurried { None } else { Some(&*drain_config) };
        let saved = saver.open(trial_config).await;
        let has_history = !saver.has_lost_a_run();
        let (mut runner, runner_handle) = Runner::new(drain_config.clone(), Some(saver));
        if let Some((work, since)) = saved {
            runner.resume(work, since).await;
        }

        let drain_config = watch::Sender::new(drain_config);
        let handle = AgentHandle {
            runner: runner_handle,
            health,
            config: drain_config.subscribe(),
            state_dir: Some(paths::state_dir()),
            has_history,
        };
        let mut parts = Parts::new(handle.clone());
        parts.follow_config(&config, true).await;
        let config = watch::Sender::new(config);
        spawn_local(runner.serve());
        Ok(Self { handle, config, drain_config, loader, reloading: watch::Sender::default(), parts, _lock: lock })
    }

    /// Runs until SIGTERM, which drains nothing unless the machine is shutting down.
    pub async fn serve(mut self, inherited: systemd::Inherited, signals: &mut Signals) -> Result<()> {
        let handle = self.handle.clone();
        // A rehearsal ends with its connection, which went with the agent before this one.
        if handle.runner.snapshot().notices().any(|notice| notice.trigger == REHEARSAL) {
            handle.runner.withdraw(REHEARSAL, "").await?;
        }
        let protection = watch::Sender::default();
        spawn_local(last_good::keep_current(self.config.subscribe(), handle.health.clone()));
        spawn_local(requirements::watch(self.config.subscribe(), handle.clone()));
        spawn_local(systemd::install::keep_spare_binary());
        let server = Server {
            agent: handle.clone(),
            config: self.config.subscribe(),
            protection: protection.subscribe(),
            reloading: self.reloading.subscribe(),
        };
        spawn_local(server.listen()?);
        let mut shutdown_task = spawn_local(shutdown::serve(inherited, handle.clone(), protection));
        let mut runner = handle.runner.watch();
        tokio::select! {
            ended = self.keep_configured(&mut signals.reload) => ended?,
            _ = signals.terminate.recv() => {}
            _ = signals.interrupt.recv() => {}
            // The agent protects nothing once the shutdown task or the runner has ended. It exits, and systemd starts a
            // new one.
            ended = &mut shutdown_task => {
                ended??;
                bail!("lost touch with systemd");
            }
            _ = runner.wait_for(|_| false) => bail!("the runner has stopped"),
        }
        shutdown::stop_phase::stand_in_for_guard(&handle.runner).await?;
        handle.runner.suspend().await.map(drop)
    }

    /// Applies each reload, and picks up broken files once they are mended. Returns only if the runner has stopped.
    async fn keep_configured(&mut self, reloads: &mut Signal) -> Result<()> {
        loop {
            let config = tokio::select! {
                _ = reloads.recv() => {
                    self.reloading.send_replace(true);
                    self.loader.reload().await
                }
                () = tokio::time::sleep(CONFIG_RETRY), if self.loader.is_on_fallback() => self.loader.retry().await,
            };
            if let Some(config) = config {
                let drain_config = config.for_drain();
                self.handle.runner.configure(drain_config.clone()).await?;
                tracing::info!("reloaded {}", config.path.display());
                self.drain_config.send_replace(drain_config);
                self.config.send_replace(config.clone());
                self.parts.follow_config(&config, true).await;
            }
            self.reloading.send_replace(false);
        }
    }
}

async fn saver(health: &HealthRegistry) -> Saver {
    let folders = Folders { state: paths::state_dir(), fallback: paths::runtime_dir() };
    Saver::new(folders, HostIdentity::current(systemd::userspace_id().await), health.part(STATE_PART))
}

/// Calls off the drain or the power-off that a stopped agent left under way, so that no later agent resumes it. Returns
/// whether there was one.
pub async fn abandon_drain(_lock: InstanceLock) -> Result<bool> {
    let mut saver = saver(&HealthRegistry::default()).await;
    let Some((mut work, Event::Restarted)) = saver.open(None).await else { return Ok(false) };
    let event = match (work.is_draining(), work.run.wants_power()) {
        (true, _) => Event::Abort,
        (false, true) => Event::PowerFailed("lameduck was uninstalled".to_owned()),
        (false, false) => return Ok(false),
    };
    work.run.handle(event, clock::now())?;
    let changes = work.run.take_changes();
    saver.save(&work, changes, None).await;
    Ok(true)
}

/// The Unix signals that the agent handles. They are caught from the very start, since an early SIGHUP would otherwise
/// end the process.
pub struct Signals {
    pub reload: Signal,
    pub terminate: Signal,
    pub interrupt: Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        Ok(Self {
            reload: signal(SignalKind::hangup())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }
}
