//! One systemd unit.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use zbus::OwnedObjectPath;

use super::bus;
use super::bus::Object;

const POLL: Duration = Duration::from_millis(50);

pub struct Unit {
    pub name: String,
    pub(super) object: Object,
}

impl Unit {
    pub(super) fn new(name: &str, object: Object) -> Self {
        Self { name: name.to_owned(), object }
    }

    pub fn object_path(&self) -> &str {
        &self.object.path
    }

    /// The unit's main name, which differs from `name` if that is an alias.
    pub async fn id(&self) -> Result<String> {
        self.object.get("Id").await
    }

    /// The unit's state: `active`, `reloading`, `activating`, `deactivating`, `inactive` or `failed`.
    pub async fn state(&self) -> Result<String> {
        self.object.get("ActiveState").await
    }

    pub async fn is_active(&self) -> Result<bool> {
        Ok(matches!(self.state().await?.as_str(), "active" | "reloading" | "refreshing"))
    }

    pub async fn is_down(&self) -> Result<bool> {
        Ok(matches!(self.state().await?.as_str(), "inactive" | "failed"))
    }

    /// When it last began to stop, in microseconds since the boot; 0 if it never has.
    pub async fn began_to_stop_at(&self) -> Result<u64> {
        self.object.get("ActiveExitTimestampMonotonic").await
    }

    /// When it last went down, by the same clock.
    pub async fn went_down_at(&self) -> Result<u64> {
        self.last_end("TimestampMonotonic").await
    }

    /// The same, by the wall clock.
    pub async fn went_down_time(&self) -> Result<Timestamp> {
        Ok(Timestamp::UNIX_EPOCH.checked_add(Duration::from_micros(self.last_end("Timestamp").await?))?)
    }

    /// A service with `RestartMode=direct` never becomes inactive, so the end of its main process counts too.
    async fn last_end(&self, clock: &str) -> Result<u64> {
        let inactive: u64 = self.object.get(&format!("InactiveEnter{clock}")).await?;
        if !self.is_service() {
            return Ok(inactive);
        }
        Ok(inactive.max(self.type_interface().get(&format!("ExecMainExit{clock}")).await?))
    }

    /// When its main process ended, by the same clock as `began_to_stop_at`; 0 if it has not since the last start.
    pub(super) async fn main_ended_at(&self) -> Result<u64> {
        self.type_interface().get("ExecMainExitTimestampMonotonic").await
    }

    /// An id that is new with each start. It is empty if the unit has not run since systemd loaded it.
    pub async fn invocation(&self) -> Result<String> {
        Ok(hex::encode(self.object.get::<Vec<u8>>("InvocationID").await?))
    }

    pub(super) fn is_service(&self) -> bool {
        self.name.ends_with(".service")
    }

    /// Whether systemd knows the unit. One whose file has been deleted exists for as long as it runs.
    pub async fn exists(&self) -> Result<bool> {
        Ok(self.object.get::<String>("LoadState").await? != "not-found" || !self.is_down().await?)
    }

    pub async fn is_enabled(&self) -> Result<bool> {
        Ok(self.object.get::<String>("UnitFileState").await? == "enabled")
    }

    /// Whether its files have changed since systemd read them.
    pub async fn is_stale(&self) -> Result<bool> {
        self.object.get("NeedDaemonReload").await
    }

    /// Whether it has no file, as one of `systemd-run`, and so is gone once it has stopped.
    pub async fn is_transient(&self) -> Result<bool> {
        self.object.get("Transient").await
    }

    pub async fn has_job(&self) -> Result<bool> {
        Ok(self.object.get::<(u32, OwnedObjectPath)>("Job").await?.0 != 0)
    }

    /// The id of its job, and whether that stops it. The id is 0 if it has none.
    pub(super) async fn job(&self) -> Result<(u32, bool)> {
        let (id, path) = self.object.get::<(u32, OwnedObjectPath)>("Job").await?;
        if id == 0 {
            return Ok((0, false));
        }
        let job = Object {
            path: path.to_string(),
            interface: "org.freedesktop.systemd1.Job".to_owned(),
            ..self.object.clone()
        };
        match job.get::<String>("JobType").await {
            Err(error) if bus::is_error_named(&error, "UnknownObject") => Ok((id, false)),
            kind => Ok((id, matches!(kind?.as_str(), "stop" | "restart" | "try-restart"))),
        }
    }

    /// When it last became active, in microseconds of the monotonic clock.
    pub async fn active_since(&self) -> Result<u64> {
        self.object.get("ActiveEnterTimestampMonotonic").await
    }

    /// The units that systemd stops along with this one.
    pub async fn dependents(&self) -> Result<Vec<String>> {
        self.related_by_any(&["RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf", "PropagatesStopTo"]).await
    }

    /// The units that this one keeps needed.
    pub async fn needs(&self) -> Result<Vec<String>> {
        self.related_by_any(&["Requires", "Requisite", "Wants", "BindsTo", "Upholds"]).await
    }

    pub async fn needed_by(&self) -> Result<Vec<String>> {
        self.related_by_any(&["RequiredBy", "RequisiteOf", "WantedBy", "BoundBy", "UpheldBy"]).await
    }

    pub async fn stops_when_unneeded(&self) -> Result<bool> {
        self.object.get("StopWhenUnneeded").await
    }

    async fn related_by_any(&self, relations: &[&str]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for relation in relations {
            match self.related(relation).await {
                // Some came with systemd 249.
                Err(error) if bus::is_error_named(&error, "UnknownProperty") => {}
                related => names.extend(related?),
            }
        }
        Ok(names)
    }

    /// The units in a relation such as `After` or `TriggeredBy`.
    pub async fn related(&self, relation: &str) -> Result<Vec<String>> {
        self.object.get(relation).await
    }

    pub async fn may_notify(&self) -> Result<bool> {
        Ok(self.type_interface().get::<String>("NotifyAccess").await? != "none")
    }

    /// How soon systemd starts the service again after a clean exit, if it does.
    pub async fn restart_after_success(&self) -> Result<Option<Duration>> {
        let service = self.type_interface();
        match service.get::<String>("Restart").await?.as_str() {
            "always" | "on-success" => service.get_duration("RestartUSec").await,
            _ => Ok(None),
        }
    }

    /// The signal that systemd stops the service with.
    pub async fn stop_signal(&self) -> Result<i32> {
        self.type_interface().get("KillSignal").await
    }

    /// How long systemd waits before it kills the unit's processes.
    pub async fn stop_timeout(&self) -> Result<Option<Duration>> {
        match self.type_interface().get_duration("TimeoutStopUSec").await {
            Err(error) if bus::is_error_named(&error, "UnknownProperty") => Ok(None),
            timeout => timeout,
        }
    }

    pub async fn job_timeout(&self) -> Result<Option<Duration>> {
        self.object.get_duration("JobTimeoutUSec").await
    }

    pub async fn main_pid(&self) -> Result<u32> {
        self.type_interface().get("MainPID").await
    }

    /// Whether a service is starting, running or stopping, with its main process or without.
    pub async fn is_working(&self) -> Result<bool> {
        let state = self.object.get::<String>("SubState").await?;
        Ok(!["dead", "failed", "exited", "auto-restart"].iter().any(|at_rest| state.starts_with(at_rest))
            || self.has_left_main_process().await?)
    }

    pub async fn outlives_main_process(&self) -> Result<bool> {
        match self.type_interface().get::<String>("ExitType").await {
            // It came with systemd 250.
            Err(error) if bus::is_error_named(&error, "UnknownProperty") => Ok(false),
            exit_type => Ok(exit_type? == "cgroup"),
        }
    }

    /// Whether it is a service that is never active, since its start is all its work.
    pub async fn is_task(&self) -> Result<bool> {
        let service = self.type_interface();
        Ok(self.name.ends_with(".service")
            && service.get::<String>("Type").await? == "oneshot"
            && !service.get::<bool>("RemainAfterExit").await?)
    }

    /// When a `Condition…=` kept it from starting, in microseconds since the boot; 0 unless that was its last start.
    pub async fn skipped_at(&self) -> Result<u64> {
        if self.object.get("ConditionResult").await? {
            Ok(0)
        } else {
            self.object.get("ConditionTimestampMonotonic").await
        }
    }

    /// The service that a socket starts, unless it starts one for each connection.
    pub async fn only_service(&self) -> Result<Option<String>> {
        if self.type_interface().get("Accept").await? { Ok(None) } else { Ok(self.related("Triggers").await?.pop()) }
    }

    /// Queues a job without waiting for it. `verb` is `Start`, `Stop`, `Restart` or `Reload`.
    pub async fn queue(&self, verb: &str, mode: &str) -> Result<()> {
        let queued = self.object.call::<OwnedObjectPath>(verb, &mode).await;
        queued.map(drop).with_context(|| format!("cannot {} {}", verb.to_lowercase(), self.name))
    }

    /// Queues a job and waits for its end. The caller sets the time limit.
    pub async fn perform(&self, verb: &str) -> Result<()> {
        let last_start = async || self.object.get::<u64>("InactiveExitTimestampMonotonic").await;
        // A start that systemd refuses, as for a dependency, leaves the time and the result of an earlier one.
        let earlier_start = if self.state().await? == "activating" { 0 } else { last_start().await? };
        self.queue(verb, "replace").await?;
        while self.has_job().await? {
            tokio::time::sleep(POLL).await;
        }
        if verb != "Stop" && !self.is_active().await? {
            // A oneshot that has done its work is inactive again.
            let ran = last_start().await? > earlier_start;
            if !ran || self.result().await?.is_some_and(|result| result != "success") {
                bail!("{0} did not start; see `journalctl -u {0}`", self.name);
            }
        }
        Ok(())
    }

    pub async fn reset_failed(&self) -> Result<()> {
        self.object.call("ResetFailed", &()).await
    }

    pub async fn signal_main(&self, signal: i32) -> Result<()> {
        self.object.call("Kill", &("main", signal)).await
    }

    /// The interface for the unit's type, such as `org.freedesktop.systemd1.Service`.
    pub(super) fn type_interface(&self) -> Object {
        let mut letters = self.name.rsplit('.').next().unwrap_or_default().chars();
        let initial = letters.next().unwrap_or_default().to_ascii_uppercase();
        Object { interface: format!("org.freedesktop.systemd1.{initial}{}", letters.as_str()), ..self.object.clone() }
    }
}
