//! One attempt of the step: finds the main process, signals it once, and records how it ends.

use anyhow::{Result, bail, ensure};
use lameduck_remote::retry;
use nix::libc;

use super::quit::{POLL, Quit};
use super::{QuitSignal, QuitUnit};
use crate::steps::Context;
use crate::steps::units::{self, QuitMark};
use crate::systemd::{Manager, Unit, UnitResults};

/// The kernel keeps this many bytes of a program's name.
const LONGEST_PROGRAM: usize = 15;

impl QuitSignal {
    fn number(self) -> i32 {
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

impl QuitUnit {
    /// Whether the unit has a main process. Fails if that is not `program`, or if the unit runs without one.
    pub(super) async fn has_main_process(&self, unit: &Unit) -> Result<bool> {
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
        let (invocation, state) = (unit.invocation().await?, unit.state().await?);
        let is_stopping = state == "deactivating";
        if quits.iter().all(|quit| quit.invocation != invocation) {
            let by_systemd = is_stopping && unit.stop_signal().await? == self.signal.number();
            quits.push(Quit {
                unit: unit.name.clone(),
                invocation: invocation.clone(),
                by_systemd,
                was_starting: state == "activating",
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

    pub(super) async fn quit(&self, context: &Context, manager: &Manager, results: &UnitResults) -> Result<()> {
        let mut quits = context.recall::<Vec<Quit>>()?.unwrap_or_default();
        // An alias must find what was done under the unit's main name.
        let name = manager.unit(&self.name()).await?.id().await?;
        let unit = manager.unit(&name).await?;
        if quits.iter().all(|quit| quit.unit != name) {
            units::check_name(&unit, &[self.name()], manager, context).await??;
        }
        results.expect(&unit).await?;
        let watched = match quits.iter().rfind(|quit| quit.unit == name) {
            Some(quit) if unit.main_pid().await? == 0 && quit.is_running(&unit).await? => Some(quit.invocation.clone()),
            _ => {
                wait_while_in_between(&unit, context).await?;
                match self.has_main_process(&unit).await? {
                    true => Some(self.begin(&unit, &mut quits, context).await?),
                    false => None,
                }
            }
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

/// Waits while the service runs a command before its main process or after it.
async fn wait_while_in_between(unit: &Unit, context: &Context) -> Result<()> {
    while unit.main_pid().await? == 0 && unit.is_working().await? && !unit.is_active().await? {
        context.detail(format!("{} is {}", unit.name, unit.state().await?));
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}
