//! The client of logind: its calls, properties and signals.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use lameduck_core::drain::PowerAction;
use lameduck_core::protocol::Kind;
use lameduck_core::text;
use zbus::{Connection, OwnedVariant};

use super::bus::{Object, SignalStream};
use super::{bus, kind_of, logind_config};

const NAME: &str = "org.freedesktop.login1";
const INTERFACE: &str = "org.freedesktop.login1.Manager";
const BUS: &str = "org.freedesktop.DBus";
/// How `systemd-inhibit --list` names the lock's holder.
pub const WHO: &str = "lameduck";
/// Stands for a limit of "infinity", and can be added to a clock without overflow.
pub const NO_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// One running logind process. After logind restarts, `find` it again.
pub struct Logind(Object);

/// An inhibitor lock that some program holds.
pub struct Inhibitor {
    pub what: String,
    pub who: String,
    pub why: String,
    pub mode: String,
    pub pid: u32,
}

impl Inhibitor {
    pub fn delays_shutdown(&self) -> bool {
        self.covers_shutdown() && self.mode == "delay"
    }

    /// Whether it makes logind ignore the power button. From systemd 257 it refuses root's own shutdowns too.
    pub fn blocks_shutdown(&self) -> bool {
        self.covers_shutdown() && self.mode.starts_with("block")
    }

    fn covers_shutdown(&self) -> bool {
        self.what.split(':').any(|what| what == "shutdown")
    }
}

impl std::fmt::Display for Inhibitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (PID {}: {})", text::one_line(&self.who, 60), self.pid, text::one_line(&self.why, 80))
    }
}

impl Logind {
    /// Connects through the system bus. Returns `None` if logind is not running.
    pub async fn connect() -> Result<Option<Self>> {
        Self::find(&bus::system().await?).await
    }

    /// Finds the running logind. Calls go to its unique bus name, so they never start a logind that someone has
    /// stopped.
    pub async fn find(connection: &Connection) -> Result<Option<Self>> {
        match Object::new(connection, BUS, "/org/freedesktop/DBus", BUS).call::<String>("GetNameOwner", &NAME).await {
            Ok(owner) => Ok(Some(Self(Object::new(connection, &owner, "/org/freedesktop/login1", INTERFACE)))),
            Err(error) if bus::is_error_named(&error, "NameHasNoOwner") => Ok(None),
            Err(error) => Err(error.context("cannot look for logind")),
        }
    }

    /// Takes a delay lock. Returns `None` if a shutdown has already begun.
    pub async fn take_lock(&self) -> Result<Option<OwnedFd>> {
        match self.0.call::<zbus::OwnedFd>("Inhibit", &("shutdown", WHO, "Drain before shutdown", "delay")).await {
            Ok(lock) => Ok(Some(lock.into())),
            Err(error) if bus::is_error_named(&error, "OperationInProgress") => Ok(None),
            Err(error) => Err(error.context("logind refused the lock")),
        }
    }

    pub async fn inhibitors(&self) -> Result<Vec<Inhibitor>> {
        let all: Vec<(String, String, String, String, u32, u32)> = self.0.call("ListInhibitors", &()).await?;
        Ok(all.into_iter().map(|(what, who, why, mode, _, pid)| Inhibitor { what, who, why, mode, pid }).collect())
    }

    pub async fn is_shutting_down(&self) -> Result<bool> {
        self.0.get("PreparingForShutdown").await
    }

    /// The longest time for which logind delays a shutdown.
    pub async fn limit(&self) -> Result<Duration> {
        Ok(self.0.get_duration("InhibitDelayMaxUSec").await?.unwrap_or(NO_LIMIT).min(NO_LIMIT))
    }

    /// What logind does when the power button is pressed, such as `poweroff` or `ignore`.
    pub async fn button_action(&self) -> Result<String> {
        self.0.get("HandlePowerKey").await
    }

    /// The kind of shutdown that the power button starts, if logind acts on it.
    pub async fn button_kind(&self) -> Result<Option<Kind>> {
        let (action, blocked) = tokio::try_join!(self.button_action(), self.0.get::<String>("BlockInhibited"))?;
        let is_blocked = blocked.split(':').any(|what| {
            what == "handle-power-key" || (what == "shutdown" && !logind_config::is_on("PowerKeyIgnoreInhibited"))
        });
        Ok(if is_blocked { None } else { kind_of(&action) })
    }

    /// The kind of a shutdown that a call to logind asked for, if logind shows it.
    pub async fn requested_kind(&self) -> Result<Option<Kind>> {
        let (action, microseconds): (String, u64) = self.0.get("ScheduledShutdown").await?;
        // A shutdown that is scheduled for later is not the one under way.
        let is_due = Duration::from_micros(microseconds) <= SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(if is_due { kind_of(&action) } else { None })
    }

    pub async fn shut_down(&self, power: PowerAction) -> Result<()> {
        let method = match power {
            PowerAction::Poweroff => "PowerOff",
            PowerAction::Reboot => "Reboot",
        };
        match self.0.call(method, &false).await {
            Err(error) if bus::is_error_named(&error, "OperationInProgress") && self.is_shutting_down().await? => {
                Ok(())
            }
            result => result.context("logind refused"),
        }
    }
}

pub enum LogindEvent {
    /// A shutdown has begun. systemd 255 and later give its kind.
    Shutdown(Option<Kind>),
    Cancelled,
    /// logind has stopped or started.
    NewOwner,
}

/// A subscription to logind's signals.
pub struct LogindEvents {
    metadata: SignalStream,
    shutdowns: SignalStream,
    owners: SignalStream,
    /// The kind from the signal with metadata, kept for the plain signal that follows it.
    announced: Option<Kind>,
}

impl LogindEvents {
    pub async fn subscribe(connection: &Connection) -> Result<Self> {
        let of_logind = |member| format!("sender='{NAME}',interface='{INTERFACE}',member='{member}'");
        let of_bus = format!("sender='{BUS}',interface='{BUS}',member='NameOwnerChanged',arg0='{NAME}'");
        Ok(Self {
            metadata: SignalStream::matching(connection, &of_logind("PrepareForShutdownWithMetadata")).await?,
            shutdowns: SignalStream::matching(connection, &of_logind("PrepareForShutdown")).await?,
            owners: SignalStream::matching(connection, &of_bus).await?,
            announced: None,
        })
    }

    /// Waits for the next event. Safe to cancel.
    pub async fn next(&mut self) -> Result<LogindEvent> {
        loop {
            tokio::select! {
                // The signal with metadata is sent first, and must be read first.
                biased;
                signal = self.metadata.next() => {
                    let (_, metadata): (bool, HashMap<String, OwnedVariant>) = signal?.body().deserialize()?;
                    self.announced = metadata.get("type").and_then(|action| kind_of(<&str>::try_from(action).ok()?));
                }
                signal = self.shutdowns.next() => {
                    let kind = self.announced.take();
                    let has_begun: bool = signal?.body().deserialize()?;
                    return Ok(if has_begun { LogindEvent::Shutdown(kind) } else { LogindEvent::Cancelled });
                }
                signal = self.owners.next() => return signal.map(|_| LogindEvent::NewOwner),
            }
        }
    }
}
