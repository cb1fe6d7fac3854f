//! How a unit has ended, as systemd shows it for as long as the unit is loaded.

use std::time::Duration;

use anyhow::Result;
use nix::libc;

use super::{Unit, bus};

/// The result of a service whose main process or command SIGKILL has ended. systemd has no word for that.
pub const KILLED: &str = "killed";

/// A command's path, its arguments, whether its failure is ignored, and how it has run since the service's start.
type Command = (String, Vec<String>, bool, u64, u64, u64, u64, u32, i32, i32);

/// The ends that a service names in `SuccessExitStatus=`.
#[derive(Clone, Default)]
pub(super) struct Successes {
    pub codes: Vec<i32>,
    signals: Vec<i32>,
    /// It has `ExecStart=-`, so systemd counts every other end as a success too.
    pub hides_failures: bool,
}

impl Successes {
    pub fn hides_kills(&self) -> bool {
        self.hides_failures && !self.codes.contains(&(128 + libc::SIGKILL)) && !self.signals.contains(&libc::SIGKILL)
    }
}

impl Unit {
    /// How it last ended, such as `success` or `timeout`. Targets and slices have no result.
    pub async fn result(&self) -> Result<Option<String>> {
        match self.type_interface().get("Result").await {
            Err(error) if bus::is_error_named(&error, "UnknownProperty") => Ok(None),
            result => result.map(Some),
        }
    }

    /// Like `result`, for a unit that has been stopped, with [`KILLED`] if something other than systemd has killed it.
    ///
    /// systemd keeps only the first failure, so a bad exit code hides a later `timeout`. The time that the stop took
    /// still shows it.
    pub async fn stop_result(&self) -> Result<Option<String>> {
        let result = self.result().await?;
        if !matches!(result.as_deref(), Some("exit-code" | "signal" | "core-dump")) {
            let is_hidden_kill = result.as_deref() == Some("success") && self.has_hidden_kill().await?;
            return Ok(if is_hidden_kill { Some(KILLED.to_owned()) } else { result });
        }
        if has_run_out(self.began_to_stop_at().await?, self.went_down_at().await?, self.stop_timeout().await?) {
            return Ok(Some("timeout".to_owned()));
        }
        Ok(if self.was_killed().await? { Some(KILLED.to_owned()) } else { result })
    }

    async fn was_killed(&self) -> Result<bool> {
        if !self.is_service() {
            return Ok(false);
        }
        let mut ends = vec![self.main_exit().await?];
        for list in ["ExecStart", "ExecStop", "ExecStopPost"] {
            ends.extend(self.commands(list).await?.into_iter().map(|(.., code, status)| (code, status)));
        }
        Ok(ends.into_iter().any(|(code, status)| is_kill(code, status)) && !self.is_stopped_by_kill().await?)
    }

    async fn commands(&self, list: &str) -> Result<Vec<Command>> {
        self.type_interface().get(list).await
    }

    /// Whether a service that is down has left its main process running, as `KillMode=none` and `SendSIGKILL=no` can.
    pub async fn has_left_main_process(&self) -> Result<bool> {
        let service = self.type_interface();
        if !self.is_service()
            || (service.get::<String>("KillMode").await? != "none" && service.get::<bool>("SendSIGKILL").await?)
        {
            return Ok(false);
        }
        let main: u32 = service.get("ExecMainPID").await?;
        Ok(service
            .call::<Vec<(String, u32, String)>>("GetProcesses", &())
            .await?
            .iter()
            .any(|(_, pid, _)| *pid == main))
    }

    pub(super) async fn successes(&self) -> Result<Successes> {
        if !self.is_service() {
            return Ok(Successes::default());
        }
        let (codes, signals) = self.type_interface().get("SuccessExitStatus").await?;
        let hides_failures = self.commands("ExecStart").await?.iter().any(|command| command.2);
        Ok(Successes { codes, signals, hides_failures })
    }

    async fn hides_kills(&self) -> Result<bool> {
        Ok(self.successes().await?.hides_kills())
    }

    /// Whether a kill has ended the service, and counts as a success by accident. A oneshot's main process ends before it is active.
    pub async fn has_hidden_kill(&self) -> Result<bool> {
        Ok(self.hides_kills().await?
            && self.was_killed().await?
            && self.main_ended_at().await? >= self.active_since().await?)
    }

    pub(super) async fn fatal_signal(&self) -> Result<Option<i32>> {
        self.main_exit().await.map(|(code, status)| fatal_signal(code, status))
    }

    pub(super) async fn main_exit(&self) -> Result<(i32, i32)> {
        let service = self.type_interface();
        Ok((service.get("ExecMainCode").await?, service.get("ExecMainStatus").await?))
    }

    pub(super) async fn is_stopped_by_kill(&self) -> Result<bool> {
        Ok(self.is_service() && self.stop_signal().await? == libc::SIGKILL)
    }

    /// Whether systemd may unload it even after a kill, and its result with it.
    pub async fn loses_its_result(&self) -> Result<bool> {
        let is_collected = self.object.get::<String>("CollectMode").await? == "inactive-or-failed";
        Ok((is_collected && self.result().await?.is_some()) || self.hides_kills().await?)
    }
}

/// Whether `ExecMainCode` and `ExecMainStatus` show a SIGKILL. A shell or a container's client passes one on as exit code 137.
pub(super) fn is_kill(code: i32, status: i32) -> bool {
    [(libc::CLD_KILLED, libc::SIGKILL), (libc::CLD_EXITED, 128 + libc::SIGKILL)].contains(&(code, status))
}

/// The signal that `ExecMainCode` and `ExecMainStatus` show a death by.
pub(super) fn fatal_signal(code: i32, status: i32) -> Option<i32> {
    [libc::CLD_KILLED, libc::CLD_DUMPED].contains(&code).then_some(status)
}

/// Whether a stop has taken all of `limit`. The times are in microseconds, and 0 stands for never.
pub(super) fn has_run_out(began: u64, ended: u64, limit: Option<Duration>) -> bool {
    let took = Duration::from_micros(if began == 0 { 0 } else { ended.saturating_sub(began) });
    limit.is_some_and(|limit| !limit.is_zero() && took >= limit)
}
