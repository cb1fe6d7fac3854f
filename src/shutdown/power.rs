//! Powers off or reboots the machine when a run asks for that.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use lameduck_core::drain::{Event, PowerAction};
use lameduck_remote::retry;
use lameduck_remote::retry::Backoff;

use crate::host::clock;
use crate::runner::{AgentHandle, Handle};
use crate::systemd::logind::{Inhibitor, Logind};
use crate::systemd::{Manager, notify};

const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// Carries out each `Snapshot::power`. Returns only if the runner has stopped.
pub async fn serve(agent: &AgentHandle) -> Result<()> {
    let runner = &agent.runner;
    loop {
        runner.until(|snapshot| snapshot.power.is_some()).await?;
        if let Err(error) = shut_down_once_allowed(agent).await {
            tracing::error!("{error:#}");
            runner.power_failed(&error).await?;
        }
    }
}

/// Tries for as long as a run may take, while a program such as apt blocks shutdowns or logind does not answer.
///
/// Returns once the run no longer asks, as when its shutdown has begun.
async fn shut_down_once_allowed(agent: &AgentHandle) -> Result<()> {
    let runner = &agent.runner;
    let give_up = clock::now() + agent.config.borrow().plan.timeout;
    let mut backoff = Backoff::new(Duration::from_millis(250), LONGEST_PAUSE);
    let mut has_been_refused = false;
    // A call that has timed out can still take effect, so the run stays committed until systemd answers again.
    let mut is_unanswered = false;
    while let Some(power) = runner.until(|snapshot| snapshot.settled).await?.power {
        let (error, may_pass) = match shut_down(runner, power).await {
            Ok(Attempt::Begun) => return runner.until(|snapshot| snapshot.power != Some(power)).await.map(drop),
            Ok(Attempt::NotDue) => continue,
            Ok(Attempt::Unanswered(error)) => {
                is_unanswered = true;
                (error, notify::is_supervised())
            }
            Ok(Attempt::Blocked(holder)) => {
                (has_been_refused, is_unanswered) = (false, false);
                (anyhow!("{holder} blocks shutdowns"), true)
            }
            Err(error) => {
                // The first refusal may be for a lock that has only just been taken.
                let is_first = !std::mem::replace(&mut has_been_refused, true);
                is_unanswered &= retry::is_transient(&error);
                let may_pass = notify::is_supervised() && (is_first || retry::is_transient(&error));
                (error, may_pass)
            }
        };
        if !may_pass || clock::now() > give_up {
            return Err(error);
        }
        if is_unanswered {
            tracing::warn!("{error:#}");
        } else {
            runner.send(Event::PowerDelayed(format!("{error:#}"))).await?;
        }
        tokio::select! {
            _ = runner.until(|snapshot| snapshot.power.is_none() && snapshot.settled) => break,
            () = tokio::time::sleep(backoff.next_pause()) => {}
        }
    }
    Ok(())
}

enum Attempt {
    Begun,
    Blocked(Inhibitor),
    Unanswered(anyhow::Error),
    /// The run no longer asks for this action, or checks its steps first.
    NotDue,
}

/// Starts the shutdown. It goes through logind if that runs, so that others who delay shutdowns, such as the kubelet,
/// get their time.
async fn shut_down(runner: &Handle, power: PowerAction) -> Result<Attempt> {
    let (verb, target) = match power {
        PowerAction::Poweroff => ("power off", "poweroff.target"),
        PowerAction::Reboot => ("reboot", "reboot.target"),
    };
    let attempt = async {
        let manager = Manager::connect().await?;
        if manager.shutdown().await?.is_some() {
            return Ok(Attempt::Begun);
        }
        let logind = Logind::connect().await.ok().flatten();
        // Before systemd 257, logind lets root past a block lock.
        if let Some(logind) = &logind
            && let Some(holder) = logind.inhibitors().await?.into_iter().find(Inhibitor::blocks_shutdown)
        {
            return Ok(Attempt::Blocked(holder));
        }
        // This comes last, since each call above can take long.
        if runner.send(Event::PowerAllowed).await?.power != Some(power) {
            return Ok(Attempt::NotDue);
        }
        tracing::info!("asking systemd to {verb}");
        let asked = match logind {
            Some(logind) => logind.shut_down(power).await,
            None => manager.unit(target).await?.queue("Start", "replace-irreversibly").await,
        };
        match asked {
            Err(error) if retry::is_transient(&error) => {
                Ok(Attempt::Unanswered(error.context(format!("cannot {verb}"))))
            }
            asked => asked.map(|()| Attempt::Begun),
        }
    };
    attempt.await.with_context(|| format!("cannot {verb}"))
}
