//! `quit_unit`: signals a service to finish its work and exit, and waits for that. Unlike a stop, it never kills.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[cfg(target_os = "linux")]
use super::stop_units::with_unit_results;
use super::{Context, StepKind, service};
use crate::host::placeholders::Place;
use crate::systemd::{AGENT_UNIT, GUARD_UNIT, UnitName};
#[cfg(target_os = "linux")]
use crate::systemd::{Manager, Unit, UnitResults};

const POLL: Duration = Duration::from_millis(100);
/// The kernel keeps this many bytes of a program's name.
const LONGEST_PROGRAM: usize = 15;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuitUnit {
    /// The service.
    unit: UnitName,
    /// `"TERM"`, `"QUIT"`, `"INT"`, `"HUP"`, `"USR1"`, `"USR2"` or `"WINCH"`.
    signal: QuitSignal,
    /// The name that its main process must have: a guard against a wrapper, which would not pass the signal on.
    program: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
enum QuitSignal {
    Term,
    Quit,
    Int,
    Hup,
    Usr1,
    Usr2,
    Winch,
}

#[cfg(target_os = "linux")]
impl QuitSignal {
    fn number(self) -> i32 {
        use nix::libc;
        match self {
            Self::Term => libc::SIGTERM,
            Self::Quit => libc::SIGQUIT,
            Self::Int => libc::SIGINT,
            Self::Hup => libc::SIGHUP,
            Self::Usr1 => libc::SIGUSR1,
            Self::Usr2 => libc::SIGUSR2,
            Self::Winch => libc::SIGWINCH,
        }
    }
}

/// The run of the service that the step has told to quit. A second signal may cancel its work.
#[derive(Serialize, Deserialize)]
struct Record {
    unit: String,
    invocation: String,
    /// systemd was stopping it already, with the same signal.
    by_systemd: bool,
}

#[cfg(target_os = "linux")]
impl Record {
    async fn is_running(&self, unit: &Unit) -> Result<bool> {
        Ok(unit.main_pid().await? != 0 && unit.invocation().await? == self.invocation)
    }

    async fn wait_for_exit(&self, unit: &Unit, context: &Context) -> Result<()> {
        while self.is_running(unit).await? {
            context.detail(format!("waiting for {} to exit", unit.name));
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Fails unless the service has ended by itself, and well.
    async fn judge_end(&self, unit: &Unit, results: &UnitResults) -> Result<()> {
        let cut_short = |how: &str| format!("{} {how}, so its work may be cut short", unit.name);
        let failure = results.of(unit).await?.filter(|result| result != "success");
        let was_stopped = results.was_stopped(unit).await?;
        // systemd unloads a unit that has ended well and that nothing refers to.
        let invocation = unit.invocation().await?;
        ensure!(invocation.is_empty() || invocation == self.invocation, cut_short("was restarted"));
        if let Some(result) = failure {
            bail!(cut_short(&format!("did not end cleanly ({result})")));
        }
        ensure!(self.by_systemd || !was_stopped, cut_short("was stopped meanwhile"));
        Ok(())
    }
}

#[cfg(target_os = "linux")]
impl QuitUnit {
    async fn find(&self, manager: &Manager) -> Result<Unit> {
        let unit = manager.unit(&self.unit.full()).await?;
        ensure!(unit.exists().await?, "there is no unit {}; `systemctl list-units --all` shows the names", unit.name);
        Ok(unit)
    }

    /// Whether the unit has a main process. Fails if that is not `program`.
    async fn has_main_process(&self, unit: &Unit) -> Result<bool> {
        let pid = unit.main_pid().await?;
        if let (Some(program), Ok(name)) = (&self.program, std::fs::read(format!("/proc/{pid}/comm"))) {
            ensure!(
                program.bytes().take(LONGEST_PROGRAM).eq(name.trim_ascii_end().iter().copied()),
                "the main process of {} is not {program}; start that with exec",
                unit.name
            );
        }
        Ok(pid != 0)
    }

    async fn send_signal(&self, unit: &Unit, context: &Context) -> Result<Record> {
        let is_stopping = unit.state().await? == "deactivating";
        let by_systemd = is_stopping && unit.stop_signal().await? == self.signal.number();
        let record = Record { unit: unit.name.clone(), invocation: unit.invocation().await?, by_systemd };
        context.remember(&record).await?;
        if !is_stopping {
            unit.signal_main(self.signal.number()).await?;
        }
        Ok(record)
    }

    async fn quit(&self, context: &Context, manager: &Manager, results: &UnitResults) -> Result<()> {
        let earlier = context.recall::<Record>()?.filter(|record| record.unit == self.unit.full());
        let unit = if earlier.is_some() { manager.unit(&self.unit.full()).await? } else { self.find(manager).await? };
        let record = match earlier {
            Some(record) if record.is_running(&unit).await? => record,
            _ if self.has_main_process(&unit).await? => self.send_signal(&unit, context).await?,
            _ => {
                let has_no_main = unit.is_active().await? && unit.main_pid().await? == 0;
                ensure!(!has_no_main, "{} is active, but has no main process to signal", unit.name);
                context.detail(format!("{} is not running", unit.name));
                return Ok(());
            }
        };
        record.wait_for_exit(&unit, context).await?;
        record.judge_end(&unit, results).await?;
        context.detail(format!("{} has exited", unit.name));
        Ok(())
    }
}

impl StepKind for QuitUnit {
    fn describe(&self) -> String {
        format!("send SIG{} to {}", format!("{:?}", self.signal).to_uppercase(), self.unit.full())
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names([&mut self.unit.0])
    }

    fn validate(&self) -> Result<()> {
        self.unit.validate()?;
        let name = self.unit.full();
        ensure!(name.ends_with(".service"), "{name} is not a service, so it has no process to signal");
        ensure!(![AGENT_UNIT, GUARD_UNIT].contains(&name.as_str()), "{name} runs the drain, so a step cannot end it");
        service::require_filled("program", self.program.as_deref())
    }

    fn undoes(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    #[cfg(target_os = "linux")]
    async fn run(&self, context: &Context) -> Result<()> {
        with_unit_results(context, async |manager, results| self.quit(context, manager, results).await).await
    }

    #[cfg(target_os = "linux")]
    async fn check(&self, _: &Context) -> Result<Option<String>> {
        let unit = Manager::connect().await?.unit(&self.unit.full()).await?;
        Ok((unit.main_pid().await? != 0).then(|| format!("{} is running", unit.name)))
    }

    #[cfg(target_os = "linux")]
    async fn undo(&self, context: &Context) -> Result<()> {
        let Some(record) = context.recall::<Record>()?.filter(|record| !record.by_systemd) else { return Ok(()) };
        let unit = Manager::connect().await?.unit(&record.unit).await?;
        // A service that was told to quit goes on to do so, and can be started only afterwards.
        record.wait_for_exit(&unit, context).await?;
        context.detail("");
        unit.perform("Start").await
    }

    #[cfg(target_os = "linux")]
    async fn probe(&self, _: &Context) -> Result<Option<String>> {
        let unit = self.find(&Manager::connect().await?).await?;
        self.has_main_process(&unit).await?;
        Ok(Some(format!("{} is {}", unit.name, unit.state().await?)))
    }
}
