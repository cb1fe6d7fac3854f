//! Handles the stop phase, the part of a shutdown in which systemd stops units. The guard holds it, or else the agent's
//! own stop does.

use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::{Cause, Notice, Refusal, Snapshot};

use crate::host::clock;
use crate::runner::Handle;
use crate::systemd::logind::Logind;
use crate::systemd::{GUARD_UNIT, Manager, notify};

const TRIGGER: &str = "guard";
/// How often a shutdown under way is polled. Its cancellation has no signal in the stop phase, nor at all on systemd 257.
pub(super) const POLL: Duration = Duration::from_secs(1);
/// How long a stopping agent waits to learn whether the whole machine is shutting down.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

/// Builds the notice for the shutdown under way. Returns `None` unless the stop phase has begun.
pub async fn notice() -> Result<Option<Notice>> {
    // Nothing is ordered after the guard, so its stop begins with the stop phase, and both limits count from now.
    let began = clock::now();
    let manager = Manager::connect().await?;
    let Some(shutdown) = manager.shutdown().await? else { return Ok(None) };
    let (shutdown_limit, guard_limit) = tokio::join!(manager.shutdown_limit(&shutdown.target), manager.guard_limit());
    let mut notice = Notice::new(TRIGGER, Cause::StopPhase, shutdown.kind);
    // A limit that cannot be read is ignored, so that the drain still runs.
    notice.limit = [shutdown_limit, guard_limit].into_iter().flatten().flatten().min().map(|limit| began + limit);
    Ok(Some(notice))
}

/// Follows the guard's shutdown, which `systemctl cancel` can end and another can replace. Returns only if the runner has
/// stopped.
pub async fn follow(runner: &Handle) -> Result<()> {
    if !notify::is_supervised() {
        return std::future::pending().await;
    }
    loop {
        runner.until(is_in_run).await?;
        tokio::time::sleep(POLL).await;
        if let Err(error) = reconcile(runner).await {
            tracing::debug!("cannot follow the shutdown: {error:#}");
        }
    }
}

async fn reconcile(runner: &Handle) -> Result<()> {
    let (manager, before) = (Manager::connect().await?, runner.snapshot());
    let Some(known) = before.notices().filter(|it| it.trigger == TRIGGER).max_by_key(|it| it.kind) else {
        return Ok(());
    };
    if let Some(shutdown) = manager.shutdown().await? {
        // systemd does not run the guard again for a shutdown that takes the place of another.
        let current = Notice { kind: shutdown.kind, ..known.clone() };
        if current.kind > known.kind || current.replaces_shutdown(known) {
            runner.notice(current).await?;
        }
        return Ok(());
    }
    // The drain goes on to its end, since the services may stop all the same, and another shutdown would find no guard.
    let guard = manager.unit(GUARD_UNIT).await?;
    let is_at_rest = before.settled && guard.state().await? != "deactivating" && !manager.has_stop_jobs().await?;
    if is_at_rest && !is_delayed_by_logind().await && runner.snapshot().notices().eq(before.notices()) {
        tracing::info!("the shutdown was cancelled");
        runner.withdraw(TRIGGER, "").await?;
        // With `fail`, the start cannot cancel a shutdown that has begun meanwhile.
        guard.queue("Start", "fail").await?;
    }
    Ok(())
}

async fn is_delayed_by_logind() -> bool {
    let Ok(Some(logind)) = Logind::connect().await else { return false };
    logind.is_shutting_down().await.unwrap_or(true)
}

pub(super) fn is_in_run(snapshot: &Snapshot) -> bool {
    snapshot.notices().any(|notice| notice.trigger == TRIGGER)
}

/// If PID 1 does not answer, the stop phase counts as under way: the machine stays drained, and the next poll asks again.
pub(super) async fn is_under_way() -> bool {
    let shutdown = async { Manager::connect().await?.shutdown().await };
    shutdown.await.map_or(notify::is_supervised(), |shutdown| shutdown.is_some())
}

/// Drains before the agent stops, if its stop is part of a shutdown that the guard has not held.
///
/// That can happen early in a boot: there is no guard until the boot has finished, and no lock in the agent's first
/// moments.
pub async fn stand_in_for_guard(runner: &Handle) -> Result<()> {
    if !notify::is_supervised() || runner.snapshot().has_settled_for(TRIGGER) {
        return Ok(());
    }
    let Ok(Ok(Some(notice))) = tokio::time::timeout(QUERY_TIMEOUT, notice()).await else { return Ok(()) };
    tracing::warn!("the guard has not held this shutdown, so the agent drains before it stops");
    let drain = async {
        runner.notice(notice).await?;
        runner.until(|snapshot| snapshot.settled).await.map(drop)
    };
    tokio::select! {
        ended = drain => match ended {
            Err(refusal) if refusal.is::<Refusal>() => {
                tracing::error!("{refusal}");
                Ok(())
            }
            ended => ended,
        },
        never = notify::extend_stop_timeout() => never,
    }
}
