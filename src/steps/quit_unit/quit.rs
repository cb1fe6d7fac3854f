//! Follows one run of a service to its end, and judges that.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::steps::Context;
use crate::systemd::{Manager, Unit, UnitResults};

pub const POLL: Duration = Duration::from_millis(100);

/// One run of a service that the step has told to quit. The undo record is a list of these.
#[derive(Serialize, Deserialize)]
pub struct Quit {
    pub unit: String,
    pub invocation: String,
    /// systemd was stopping it already, with the same signal.
    pub by_systemd: bool,
    /// It was not active yet, as a oneshot never is while it works.
    #[serde(default)]
    pub was_starting: bool,
    pub is_judged: bool,
    /// How it has ended, unless that was by itself and well.
    pub fault: Option<String>,
}

impl Quit {
    pub async fn is_running(&self, unit: &Unit) -> Result<bool> {
        Ok(unit.is_working().await? && unit.invocation().await? == self.invocation)
    }

    pub async fn wait_for_exit(&self, unit: &Unit, context: &Context) -> Result<()> {
        while self.is_running(unit).await? {
            context.detail(format!("waiting for {} to exit", unit.name));
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    pub async fn start_again(&self, context: &Context) -> Result<()> {
        if self.by_systemd {
            return Ok(());
        }
        let unit = Manager::connect().await?.unit(&self.unit).await?;
        // A service that was told to quit goes on to do so, and can be started only afterwards.
        self.wait_for_exit(&unit, context).await?;
        // With `RemainAfterExit=` it is still active.
        let remains = unit.is_active().await? && unit.invocation().await? == self.invocation;
        match (unit.exists().await?, if remains { "Restart" } else { "Start" }) {
            (false, _) => Ok(()),
            // Its start may last as long as its work.
            (true, verb) if self.was_starting => unit.queue(verb, "replace").await,
            (true, verb) => unit.perform(verb).await,
        }
    }

    async fn was_stopped(&self, unit: &Unit, results: &UnitResults, was_watched: bool) -> Result<bool> {
        let may_have_had_job = results.has_had_stop_job(unit) || !was_watched;
        // The order of its stop and its main process's end says nothing of these.
        if self.was_starting || unit.outlives_main_process().await? {
            // systemd merges a restart into a start job, which is then still there.
            return Ok(may_have_had_job || (self.was_starting && unit.has_job().await?));
        }
        // With `STOPPING=1` a service begins to stop by itself.
        Ok(results.began_to_stop_first(unit).await? && (may_have_had_job || !unit.may_notify().await?))
    }

    pub async fn find_fault(&self, unit: &Unit, results: &UnitResults, was_watched: bool) -> Result<Option<String>> {
        let (result, fatal_signal) = (results.of(unit).await?, results.fatal_signal(unit).await?);
        let was_stopped = !self.by_systemd && self.was_stopped(unit, results, was_watched).await?;
        let result = match results.bad_exit_code(unit).await? {
            Some(code) if results.hides_failures(unit).await? => Some(format!("exit code {code}")),
            // systemd runs `ExecStop=` even after the exit, when one that sends a signal fails.
            None if !self.was_starting => result.filter(|result| result != "exit-code"),
            _ => result,
        };
        // systemd unloads a unit that has ended well and that nothing refers to.
        let invocation = unit.invocation().await?;
        Ok(match (result.filter(|result| result != "success"), fatal_signal) {
            _ if invocation.is_empty() && !was_watched => Some("has ended unseen".to_owned()),
            _ if !invocation.is_empty() && invocation != self.invocation => Some("was restarted".to_owned()),
            (Some(result), _) => Some(format!("did not end cleanly ({result})")),
            _ if was_stopped => {
                Some(if was_watched { "was stopped meanwhile" } else { "was stopped, or has ended unseen" }.to_owned())
            }
            (None, signal) => signal.map(|number| format!("died of signal {number}")),
        })
    }
}
