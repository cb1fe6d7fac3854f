//! Powers off or reboots the machine when a run asks for that.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lameduck_core::drain::{Event, PowerAction};
use lameduck_remote::retry;
use lameduck_remote::retry::Backoff;

use crate::host::clock;
use crate::runner::AgentHandle;
use crate::systemd::logind::{Inhibitor, Logind};
use crate::systemd::{Manager, notify};

const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// Carries out each `Snapshot::power`. Returns only if the runner has stopped.
pub async fn serve(agent: &AgentHandle) -> Result<()> {
    let runner = &agent.runner;
    loop {
        let Some(power) = runner.until(|snapshot| snapshot.power.is_some()).await?.power else { continue };
        let called_off = || runner.until(|snapshot| snapshot.power != Some(power));
        let result = tokio::select! {
            biased;
            _ = called_off() => continue,
            result = shut_down_once_allowed(power, agent) => result,
        };
        if let Err(error) = result {
            tracing::error!("{error:#}");
            // The run may ask again before this task sees another snapshot, so do not wait for `power` to change.
            if runner.power_failed(&error).await?.power.is_none() {
                continue;
            }
        }
        called_off().await?;
    }
}

/// Tries for as long as a run may take, while a program such as apt blocks shutdowns or logind does not answer.
async fn shut_down_once_allowed(power: PowerAction, agent: &AgentHandle) -> Result<()> {
    let give_up = clock::now() + agent.config.borrow().plan.timeout;
    let mut backoff = Backoff::new(Duration::from_millis(250), LONGEST_PAUSE);
    let mut may_have_been_blocked = true;
    loop {
        let Err(error) = shut_down(power).await else { return Ok(()) };
        let (error, may_pass) = match blocker().await {
            Some(holder) => (error.context(format!("{holder} blocks shutdowns")), true),
            // A lock may have gone just after it refused the call.
            None if std::mem::take(&mut may_have_been_blocked) => continue,
            None => {
                let is_transient = retry::is_transient(&error) && notify::is_supervised();
                (error, is_transient)
            }
        };
        if !may_pass || clock::now() > give_up {
            return Err(error);
        }
        may_have_been_blocked = true;
        agent.runner.send(Event::PowerDelayed(format!("{error:#}"))).await?;
        tokio::time::sleep(backoff.next_pause()).await;
    }
}

async fn blocker() -> Option<Inhibitor> {
    Logind::connect().await.ok()??.inhibitors().await.ok()?.into_iter().find(Inhibitor::blocks_shutdown)
}

/// Starts the shutdown. It goes through logind if that runs, so that others who delay shutdowns, such as the kubelet,
/// get their time.
async fn shut_down(power: PowerAction) -> Result<()> {
    let (verb, target) = match power {
        PowerAction::Poweroff => ("power off", "poweroff.target"),
        PowerAction::Reboot => ("reboot", "reboot.target"),
    };
    let attempt = async {
        let manager = Manager::connect().await?;
        if manager.shutdown().await?.is_some() {
            return Ok(());
        }
        // Before systemd 257, logind lets root past a block lock.
        ensure!(blocker().await.is_none(), "it has to wait");
        tracing::info!("asking systemd to {verb}");
        match Logind::connect().await {
            Ok(Some(logind)) => logind.shut_down(power).await,
            _ => manager.unit(target).await?.queue("Start", "replace-irreversibly").await,
        }
    };
    attempt.await.with_context(|| format!("cannot {verb}"))
}
