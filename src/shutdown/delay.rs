//! Keeps logind's delay lock, and turns its shutdowns into notices.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::OptionFuture;
use lameduck_core::drain::{Cause, Notice, Refusal, Snapshot};
use lameduck_core::protocol::Kind;
use tokio::sync::watch;

use super::protection::{HeldLock, HookStates, reconnect_backoff};
use super::stop_phase::{self, POLL};
use crate::host::clock;
use crate::runner::{AgentHandle, Handle};
use crate::systemd::button::Buttons;
use crate::systemd::config_watch::ConfigWatch;
use crate::systemd::lock::DelayLock;
use crate::systemd::logind::{Logind, LogindEvent, LogindEvents};
use crate::systemd::{bus, limit, notify};

const TRIGGER: &str = "logind";
/// The longest that a drain waits to learn its shutdown's kind and time limit.
const DETAILS_TIMEOUT: Duration = Duration::from_secs(3);

/// Releases the lock once the shutdown's run has settled. It uses neither the bus nor logind, so their faults cannot
/// hold a drained machine.
pub async fn release_when_settled(lock: &DelayLock, runner: &Handle) -> Result<()> {
    let mut snapshots = runner.watch();
    loop {
        if snapshots.borrow_and_update().has_settled_for(TRIGGER) {
            lock.release();
        }
        snapshots.changed().await?;
    }
}

/// Keeps the lock and follows logind, reconnecting after each error. Never returns.
pub async fn serve(lock: &DelayLock, agent: &AgentHandle, hooks: &watch::Sender<HookStates>) -> Result<()> {
    let shutting_down = is_in_run(&agent.runner.snapshot());
    let mut delay =
        ShutdownDelay { lock, agent, hooks, shutting_down, buttons: Buttons::default(), limit: None, shortfall: None };
    let mut backoff = reconnect_backoff();
    loop {
        let Err(error) = delay.follow().await;
        if hooks.borrow().lock.as_ref().is_some_and(|state| state.is_ok()) {
            backoff.reset();
        }
        // Without logind's signals, the agent would hold the next shutdown for the whole limit and not drain.
        if !delay.shutting_down {
            lock.release();
        }
        delay.set_lock_state(Err(format!("{error:#}")));
        if !notify::is_supervised() {
            return std::future::pending().await;
        }
        backoff.pause_after(&error).await;
    }
}

fn is_in_run(snapshot: &Snapshot) -> bool {
    snapshot.notices().any(|notice| notice.trigger == TRIGGER)
}

struct ShutdownDelay<'a> {
    lock: &'a DelayLock,
    agent: &'a AgentHandle,
    hooks: &'a watch::Sender<HookStates>,
    /// The runner has a notice of a shutdown, which has not been cancelled since.
    shutting_down: bool,
    buttons: Buttons,
    /// logind's limit when it was last read.
    limit: Option<Duration>,
    /// Why that limit is too low, if it is.
    shortfall: Option<String>,
}

impl ShutdownDelay<'_> {
    /// Follows logind for as long as one connection to the bus lasts.
    async fn follow(&mut self) -> Result<Infallible> {
        let connection = bus::system().await?;
        // Subscribe before taking the lock, or a shutdown could wait for an agent that missed its signal.
        let mut events = LogindEvents::subscribe(&connection).await?;
        let (mut config, mut hooks) = (self.agent.config.clone(), self.hooks.subscribe());
        let files = ConfigWatch::start().inspect_err(|error| tracing::warn!("cannot watch logind's config: {error}"));
        let files_changed = || OptionFuture::from(files.as_ref().ok().map(ConfigWatch::changed));
        loop {
            let Some(logind) = Logind::find(&connection).await? else {
                self.set_lock_state(Err("logind is not running".to_owned()));
                events.next().await?;
                continue;
            };
            self.reconcile(&logind).await?;
            loop {
                tokio::select! {
                    event = events.next() => match event? {
                        LogindEvent::Shutdown(kind) => self.begin(&logind, kind).await?,
                        LogindEvent::Cancelled => self.reconcile(&logind).await?,
                        LogindEvent::NewOwner => break,
                    },
                    () = tokio::time::sleep(POLL), if self.shutting_down => self.reconcile(&logind).await?,
                    Ok(()) = config.changed() => self.reconcile(&logind).await?,
                    Some(Ok(())) = files_changed(), if !self.shutting_down => {
                        self.raise_limit(&logind).await?;
                        self.show_lock();
                    }
                    // Open new buttons when the guard starts. That is at the end of the boot, by when udev has found
                    // them all.
                    Ok(()) = hooks.changed() => self.buttons.open(),
                }
            }
        }
    }

    /// Brings the run and the lock in line with logind's state. It reads that state, since missed signals are not sent
    /// again.
    async fn reconcile(&mut self, logind: &Logind) -> Result<()> {
        if !logind.is_shutting_down().await? {
            if self.shutting_down {
                // A logind that was restarted in the stop phase does not know of the shutdown.
                if stop_phase::is_in_run(&self.agent.runner.snapshot()) || stop_phase::is_under_way().await {
                    return Ok(());
                }
                tracing::info!("the shutdown was cancelled");
                self.agent.runner.withdraw(TRIGGER, "").await?;
                self.shutting_down = false;
            }
            self.buttons.open();
            self.raise_limit(logind).await?;
            if let Some(new) = logind.take_lock().await? {
                self.lock.hold(new);
            }
        } else if !self.shutting_down || self.is_left_waiting().await {
            self.begin(logind, None).await?;
        }
        self.show_lock();
        Ok(())
    }

    /// Whether logind waits for a run that has dropped its shutdown for another, which has been cancelled since.
    async fn is_left_waiting(&self) -> bool {
        self.lock.is_held() && !is_in_run(&self.agent.runner.snapshot()) && !stop_phase::is_under_way().await
    }

    fn show_lock(&self) {
        let state = HeldLock { limit: self.limit, shortfall: self.shortfall.clone() };
        let held = self.lock.is_held() || self.shutting_down;
        self.set_lock_state(if held { Ok(state) } else { Err("a shutdown has begun".to_owned()) });
    }

    async fn raise_limit(&mut self, logind: &Logind) -> Result<()> {
        let needed = limit::needed(&self.agent.config.borrow().plan);
        // An agent that someone started by hand leaves the machine's settings alone.
        let cause = match notify::is_supervised() {
            true => limit::raise(logind, needed).await.err().map(|error| format!("{error:#}")),
            false => Some("the agent was not started by systemd".to_owned()),
        };
        let limit = logind.limit().await?;
        self.limit = Some(limit);
        self.shortfall = if limit < needed { cause } else { None };
        if let Some(cause) = &self.shortfall {
            tracing::warn!("logind's limit can cut a drain short: {cause}");
        }
        Ok(())
    }

    /// Sends the runner a notice of the shutdown that has just begun. `announced` is its kind, if logind gave one.
    async fn begin(&mut self, logind: &Logind, announced: Option<Kind>) -> Result<()> {
        let began = clock::now();
        self.shutting_down = true;
        let pressed = self.buttons.just_pressed();
        let kind = async {
            if announced.is_some() {
                return announced;
            }
            let by_button = async { if pressed { logind.button_kind().await } else { Ok(None) } };
            let (requested, by_button) = tokio::try_join!(logind.requested_kind(), by_button).ok()?;
            // If they disagree, take the milder kind, so that nothing irreversible runs on a guess.
            requested.into_iter().chain(by_button).min()
        };
        let details = tokio::time::timeout(DETAILS_TIMEOUT, async { tokio::join!(kind, logind.limit()) }).await;
        let (kind, limit) = details.map(|(kind, limit)| (kind, limit.ok())).unwrap_or_default();
        self.limit = limit.or(self.limit);

        let mut notice = Notice::new(TRIGGER, Cause::ShutdownDelay, kind.unwrap_or(Kind::Unknown));
        // A shutdown that came before the lock is held in its stop phase, which logind's limit does not end.
        if self.lock.is_held() {
            notice.limit = self.limit.map(|limit| began + limit);
        }
        match self.agent.runner.notice(notice).await {
            Ok(snapshot) if !snapshot.has_settled_for(TRIGGER) => {}
            Ok(_) => self.lock.release(),
            Err(refusal) if refusal.is::<Refusal>() => {
                tracing::error!("the shutdown is not held: {refusal}");
                self.lock.release();
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn set_lock_state(&self, state: Result<HeldLock, String>) {
        self.hooks.send_if_modified(|hooks| hooks.lock.replace(state.clone()) != Some(state));
    }
}
