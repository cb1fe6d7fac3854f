//! `quit_unit`: signals a service to finish its work and exit, and waits for that with no stop job.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
#[cfg(target_os = "linux")]
use lameduck_remote::retry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[cfg(target_os = "linux")]
use super::units::{self, QuitMark};
use super::{Context, StepKind, service};
use crate::host::placeholders::Place;
use crate::systemd::{AGENT_UNIT, GUARD_UNIT, UnitName};
#[cfg(target_os = "linux")]
use crate::systemd::{Manager, Unit, UnitResults};

const POLL: Duration = Duration::from_millis(100);
/// The least time before a restart in which the next step can stop the unit.
const SHORTEST_RESTART: Duration = Duration::from_secs(2);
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

/// One run of a service that the step has told to quit. The undo record is a list of these.
#[derive(Serialize, Deserialize)]
struct Quit {
    unit: String,
    invocation: String,
    /// systemd was stopping it already, with the same signal.
    by_systemd: bool,
    is_judged: bool,
    /// How it has ended, unless that was by itself and well.
    fault: Option<String>,
}

#[cfg(target_os = "linux")]
impl Quit {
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

    async fn find_fault(&self, unit: &Unit, results: &UnitResults, was_watched: bool) -> Result<Option<String>> {
        let (result, fatal_signal) = (results.of(unit).await?, results.fatal_signal(unit).await?);
        let is_own_doing = self.by_systemd || (was_watched && results.may_have_stopped_itself(unit).await?);
        let was_stopped = results.began_to_stop_first(unit).await? && !is_own_doing;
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

impl QuitUnit {
    pub fn name(&self) -> String {
        self.unit.full()
    }
}

#[cfg(target_os = "linux")]
impl QuitUnit {
    /// Whether the unit has a main process. Fails if that is not `program`, or if the unit runs without one.
    async fn has_main_process(&self, unit: &Unit) -> Result<bool> {
        let is_active = unit.is_active().await?;
        let pid = unit.main_pid().await?;
        ensure!(pid != 0 || !is_active || !unit.is_active().await?, "{} has no main process to signal", unit.name);
        if let (Some(program), Ok(name)) = (&self.program, std::fs::read(format!("/proc/{pid}/comm"))) {
            ensure!(
                program.bytes().take(LONGEST_PROGRAM).eq(name.trim_ascii_end().iter().copied()),
                "the main process of {} is not {program}; start that with exec",
                unit.name
            );
        }
        Ok(pid != 0)
    }

    /// Signals the unit's main process, unless it has had this signal: a second may cancel its work.
    async fn send_signal(&self, unit: &Unit, invocation: &str, context: &Context) -> Result<()> {
        let (file, signal) = (QuitMark::file(&unit.name), self.signal.number());
        let signals = file.load().filter(|mark| mark.invocation == invocation).unwrap_or_default().signals;
        let mut mark = QuitMark { run: context.attempt.run.clone(), invocation: invocation.to_owned(), signals };
        let is_new = !mark.signals.contains(&signal);
        mark.signals.extend(is_new.then_some(signal));
        // The mark goes first, since a signal that a crash has lost costs only time.
        if let Err(error) = file.save(&mark).await {
            tracing::warn!("{} may be signalled again: {error:#}", unit.name);
        }
        let sent = if is_new { unit.signal_main(signal).await } else { Ok(()) };
        if sent.as_ref().is_err_and(|error| !retry::is_transient(error)) {
            mark.signals.pop();
            file.save(&mark).await?;
        }
        sent
    }

    /// Tells the running service to quit, and returns the id of its run.
    async fn begin(&self, unit: &Unit, quits: &mut Vec<Quit>, context: &Context) -> Result<String> {
        units::require_recoverable(unit, context).await?;
        let (invocation, is_stopping) = (unit.invocation().await?, unit.state().await? == "deactivating");
        if quits.iter().all(|quit| quit.invocation != invocation) {
            let by_systemd = is_stopping && unit.stop_signal().await? == self.signal.number();
            quits.push(Quit {
                unit: self.name(),
                invocation: invocation.clone(),
                by_systemd,
                is_judged: false,
                fault: None,
            });
            context.remember(quits).await?;
        }
        if !is_stopping {
            self.send_signal(unit, &invocation, context).await?;
        }
        Ok(invocation)
    }

    async fn quit(&self, context: &Context, manager: &Manager, results: &UnitResults) -> Result<()> {
        let (mut quits, name) = (context.recall::<Vec<Quit>>()?.unwrap_or_default(), self.name());
        let unit = manager.unit(&name).await?;
        if quits.iter().all(|quit| quit.unit != name) {
            units::check_name(&unit, &[self.name()], manager, context).await??;
        }
        results.expect(&unit).await?;
        let watched = if self.has_main_process(&unit).await? {
            Some(self.begin(&unit, &mut quits, context).await?)
        } else {
            None
        };
        while let Some(quit) = quits.iter_mut().find(|quit| quit.unit == name && !quit.is_judged) {
            quit.wait_for_exit(&unit, context).await?;
            let was_watched = watched.as_ref() == Some(&quit.invocation);
            (quit.fault, quit.is_judged) = (quit.find_fault(&unit, results, was_watched).await?, true);
            context.remember(&quits).await?;
        }
        quits.retain(|quit| quit.unit == name);
        if let Some(fault) = quits.iter().find_map(|quit| quit.fault.as_ref()) {
            bail!("{name} {fault}, so its work may be cut short; `lameduck undrain` clears this");
        }
        context.detail(format!("{name} {}", if quits.is_empty() { "is not running" } else { "has exited" }));
        Ok(())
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
        units::with_results(context, async |manager, results| self.quit(context, manager, results).await).await
    }

    #[cfg(target_os = "linux")]
    async fn check(&self, _: &Context) -> Result<Option<String>> {
        let unit = Manager::connect().await?.unit(&self.name()).await?;
        Ok((unit.main_pid().await? != 0).then(|| format!("{} is running", unit.name)))
    }

    #[cfg(target_os = "linux")]
    async fn undo(&self, context: &Context) -> Result<()> {
        let quits = context.recall::<Vec<Quit>>()?.unwrap_or_default();
        for quit in quits.iter().rev().filter(|quit| !quit.by_systemd) {
            let unit = Manager::connect().await?.unit(&quit.unit).await?;
            // A service that was told to quit goes on to do so, and can be started only afterwards.
            quit.wait_for_exit(&unit, context).await?;
            if unit.exists().await? {
                unit.perform("Start").await?;
            }
        }
        context.detail("");
        Ok(())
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
