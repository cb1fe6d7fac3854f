//! The client of systemd's service manager, PID 1.

use std::time::Duration;

use anyhow::{Context, Result};
use lameduck_core::protocol::Kind;
use zbus::{Connection, OwnedObjectPath};

use super::bus::{Object, SignalStream};
use super::{GUARD_UNIT, Unit, bus, kind_of};

pub(super) const NAME: &str = "org.freedesktop.systemd1";

#[derive(Clone)]
pub struct Manager(pub(super) Object);

/// A shutdown whose stop phase has begun.
#[derive(Debug, PartialEq)]
pub struct Shutdown {
    pub kind: Kind,
    pub target: String,
}

impl Manager {
    /// Connects through PID 1's private socket, which still works after the bus has stopped. Users other than root fall
    /// back to the bus.
    pub async fn connect() -> Result<Self> {
        match bus::private().await {
            Ok(connection) => Ok(Self::on(&connection)),
            Err(error) => bus::system().await.map(|connection| Self::on(&connection)).map_err(|_| error),
        }
    }

    pub fn on(connection: &Connection) -> Self {
        Self(Object::new(connection, NAME, "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"))
    }

    /// Looks up a unit. This succeeds even if the unit does not exist.
    pub async fn unit(&self, name: &str) -> Result<Unit> {
        let path: OwnedObjectPath =
            self.0.call("LoadUnit", &name).await.with_context(|| format!("cannot look up {name}"))?;
        Ok(Unit::new(name, Object::new(&self.0.connection, NAME, path.as_str(), "org.freedesktop.systemd1.Unit")))
    }

    /// Subscribes to changes of properties. `filter_rule` is the rest of a match rule, with its leading comma.
    pub async fn changes(&self, filter_rule: &str) -> Result<SignalStream> {
        let connection = &self.0.connection;
        let sender = if connection.is_bus() { format!("sender='{NAME}',") } else { String::new() };
        self.0.call::<()>("Subscribe", &()).await?;
        SignalStream::matching(connection, &format!("{sender}member='PropertiesChanged'{filter_rule}")).await
    }

    /// The units that wait to start, or are starting.
    pub async fn starting(&self) -> Result<Vec<String>> {
        self.units_with_job(&["start", "restart"]).await
    }

    pub async fn has_stop_jobs(&self) -> Result<bool> {
        Ok(!self.units_with_job(&["stop"]).await?.is_empty())
    }

    async fn units_with_job(&self, kinds: &[&str]) -> Result<Vec<String>> {
        type Job = (u32, String, String, String, OwnedObjectPath, OwnedObjectPath);
        let jobs: Vec<Job> = self.0.call("ListJobs", &()).await.context("cannot list systemd's jobs")?;
        Ok(jobs.into_iter().filter(|job| kinds.contains(&job.2.as_str())).map(|job| job.1).collect())
    }

    /// The active units whose names match a shell pattern.
    pub async fn active_units(&self, pattern: &str) -> Result<Vec<String>> {
        type Listed = (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);
        let units: Vec<Listed> =
            self.0.call("ListUnitsByPatterns", &(vec!["active"], vec![pattern])).await.context("cannot list units")?;
        Ok(units.into_iter().map(|unit| unit.0).collect())
    }

    /// The shutdown under way, if any. This reads the job queue, since `SystemState` stays `starting` if the boot never
    /// finished.
    pub async fn shutdown(&self) -> Result<Option<Shutdown>> {
        Ok(shutdown_among(&self.starting().await?))
    }

    /// How long systemd gives a whole shutdown that ends in `target`.
    pub async fn shutdown_limit(&self, target: &str) -> Result<Option<Duration>> {
        self.unit(target).await?.job_timeout().await
    }

    /// How long systemd waits for the guard.
    pub async fn guard_limit(&self) -> Result<Option<Duration>> {
        self.unit(GUARD_UNIT).await?.stop_timeout().await
    }

    /// Does what `systemctl daemon-reload` does.
    pub async fn reload(&self) -> Result<()> {
        self.0.call("Reload", &()).await.context("cannot reload systemd")
    }
}

fn shutdown_among(starting: &[String]) -> Option<Shutdown> {
    let queued = starting.iter().find(|unit| *unit == "shutdown.target")?;
    let targets = starting.iter().filter_map(|unit| Some((kind_of(unit.strip_suffix(".target")?)?, unit)));
    // If two are queued, take the milder kind, so that nothing irreversible runs on a guess.
    let (kind, target) = targets.min().unwrap_or((Kind::Unknown, queued));
    Some(Shutdown { kind, target: target.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_queued_shutdown_target_is_a_shutdown() {
        let kind = |units: &str| {
            shutdown_among(&units.split(' ').map(str::to_owned).collect::<Vec<_>>()).map(|shutdown| shutdown.kind)
        };
        assert_eq!(kind("multi-user.target app.service"), None);
        assert_eq!(kind("poweroff.target shutdown.target"), Some(Kind::Stop));
        assert_eq!(kind("shutdown.target soft-reboot.target"), Some(Kind::Reboot));
        assert_eq!(kind("shutdown.target poweroff.target kexec.target"), Some(Kind::Reboot));
        assert_eq!(kind("shutdown.target poweroff.service exit.target"), Some(Kind::Unknown));
    }
}
