//! `quit_unit`: signals a service to finish its work and exit, and waits for that with no stop job.

#[cfg(target_os = "linux")]
mod quit;
#[cfg(target_os = "linux")]
mod signal;

use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[cfg(target_os = "linux")]
use super::units;
use super::{Context, StepKind, service};
use crate::host::placeholders::Place;
#[cfg(target_os = "linux")]
use crate::systemd::Manager;
use crate::systemd::{UnitName, is_lameduck_unit};

/// The least time before a restart in which the next step can stop the unit.
const SHORTEST_RESTART: Duration = Duration::from_secs(2);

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

impl QuitUnit {
    pub fn name(&self) -> String {
        self.unit.full()
    }
}

impl StepKind for QuitUnit {
    fn describe(&self) -> String {
        format!("send SIG{} to {}", format!("{:?}", self.signal).to_uppercase(), self.name())
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names([&mut self.unit.0])
    }

    fn validate(&self) -> Result<()> {
        self.unit.validate()?;
        let name = self.name();
        ensure!(name.ends_with(".service"), "{name} is not a service, so it has no process to signal");
        ensure!(!is_lameduck_unit(&name), "{name} runs the drain, so a step cannot end it");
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
        units::with_results(context, async |manager, results| self.quit(context, manager, results).await).await
    }

    #[cfg(target_os = "linux")]
    async fn check(&self, _: &Context) -> Result<Option<String>> {
        let unit = Manager::connect().await?.unit(&self.name()).await?;
        Ok(unit.is_working().await?.then(|| format!("{} is running", unit.name)))
    }

    #[cfg(target_os = "linux")]
    async fn undo(&self, context: &Context) -> Result<()> {
        let quits = context.recall::<Vec<quit::Quit>>()?.unwrap_or_default();
        let mut outcome = Ok(());
        for quit in quits.iter().rev() {
            // A unit that fails to start must not keep the others down.
            outcome = outcome.and(quit.start_again(context).await);
        }
        context.detail("");
        outcome
    }

    #[cfg(target_os = "linux")]
    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let manager = Manager::connect().await?;
        let unit = manager.unit(&self.name()).await?;
        units::check_name(&unit, &[self.name()], &manager, context).await??;
        self.has_main_process(&unit).await?;
        ensure!(
            unit.restart_after_success().await?.is_none_or(|delay| delay >= SHORTEST_RESTART),
            "systemd would start {} again at once; set its RestartSec= to 5 s or more",
            unit.name
        );
        Ok(Some(format!("{} is {}", unit.name, unit.state().await?)))
    }
}
