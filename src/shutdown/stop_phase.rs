//! Handles the stop phase, the part of a shutdown in which systemd stops units. The guard holds it, or else the agent's
//! own stop does.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::{Cause, Notice, Refusal, Snapshot};
use lameduck_core::protocol::Kind;

use crate::host::clock;
use crate::runner::Handle;
use crate::systemd::logind::Logind;
use crate::systemd::{GUARD_UNIT, Manager, notify};

const TRIGGER: &str = "guard";
/// How often a shutdown under way is polled. Its cancellation has no signal in the stop phase, nor at all on systemd 257.
pub(super) const POLL: Duration = Duration::from_secs(1);
/// How long a stopping agent waits to learn whether the whole machine is shutting down.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a shutdown that is known already, whose drain may be out of time.
const RECHECK_TIMEOUT: Duration = Duration::from_secs(1);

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

/// Asks PID 1 for the kind of the shutdown under way, if there is one.
async fn read_kind() -> Result<Option<Kind>> {
    Ok(Manager::connect().await?.shutdown().await?.map(|shutdown| shutdown.kind))
}

/// The kind of the shutdown under way, if there is one and PID 1 says so at once.
pub async fn current_kind() -> Option<Kind> {
    tokio::time::timeout(RECHECK_TIMEOUT, read_kind()).await.ok()?.ok()?
}

/// Like `current_kind`, but first waits for a shutdown that logind is delaying to begin. That wait holds nothing, and the
/// guard of a cancelled shutdown is the only one that the next will get.
pub async fn coming_kind() -> Option<Kind> {
    let mut last_delayed_at = None;
    loop {
        match tokio::time::timeout(RECHECK_TIMEOUT, read_kind()).await {
            Ok(Ok(Some(kind))) => return Some(kind),
            Ok(Ok(None)) if tokio::time::timeout(RECHECK_TIMEOUT, is_delayed_by_logind()).await != Ok(false) => {
                last_delayed_at = Some(clock::now());
            }
            Ok(Ok(None)) => return None,
            // PID 1 is silent while it reloads.
            _ if last_delayed_at.is_some_and(|at| clock::now() < at + QUERY_TIMEOUT) => {}
            _ => return None,
        }
        tokio::time::sleep(POLL / 10).await;
    }
}

/// Follows the guard's shutdown, which `systemctl cancel` can end and another can replace. Returns only if the runner has
/// stopped.
pub async fn follow(runner: &Handle) -> Result<()> {
    if !notify::is_supervised() {
        return std::future::pending().await;
    }
    loop {
        runner.until(is_in_run).await?;
        // The guard needs its new start even if another shutdown has taken its notice out of the run.
        loop {
            tokio::time::sleep(POLL).await;
            match reconcile(runner).await {
                Ok(ControlFlow::Break(())) => break,
                Ok(ControlFlow::Continue(())) => {}
                Err(error) => tracing::debug!("cannot follow the shutdown: {error:#}"),
            }
        }
    }
}

/// Breaks once no shutdown is left, and the guard has been started again.
async fn reconcile(runner: &Handle) -> Result<ControlFlow<()>> {
    let (manager, before) = (Manager::connect().await?, runner.snapshot());
    if let Some(shutdown) = manager.shutdown().await? {
        return follow_kind(runner, shutdown.kind).await.map(|_| ControlFlow::Continue(()));
    }
    // The shutdown is cancelled, so one that logind has announced since is what comes instead.
    let newest = before.notices().filter(|it| it.cause.is_shutdown()).last();
    if let Some(next) = newest.filter(|it| it.cause == Cause::ShutdownDelay) {
        // Nothing irreversible runs on a guess. The stop phase adds the steps of a power-off again.
        let is_final = known_notice(&before).is_some_and(|it| it.kind == Kind::Terminate);
        let kind = if next.kind == Kind::Unknown && is_final { Kind::Reboot } else { next.kind };
        if follow_kind(runner, kind).await? {
            return Ok(ControlFlow::Continue(()));
        }
    }
    // The drain goes on to its end, since the services may stop all the same, and another shutdown would find no guard.
    let guard = manager.unit(GUARD_UNIT).await?;
    let is_at_rest = before.settled && guard.state().await? != "deactivating" && !manager.has_stop_jobs().await?;
    if is_at_rest && !is_delayed_by_logind().await && runner.snapshot().notices().eq(before.notices()) {
        tracing::info!("the shutdown was cancelled");
        runner.withdraw(TRIGGER, "").await?;
        // With `fail`, the start cannot cancel a shutdown that has begun meanwhile.
        if let Err(error) = guard.queue("Start", "fail").await {
            tracing::warn!("{error:#}");
        }
        return Ok(ControlFlow::Break(()));
    }
    Ok(ControlFlow::Continue(()))
}

/// Tells the runner if a shutdown of `kind` has taken the place of the one that it knows, and returns whether so.
/// systemd does not run the guard again for that.
async fn follow_kind(runner: &Handle, kind: Kind) -> Result<bool> {
    let Some(known) = known_notice(&runner.snapshot()).cloned() else { return Ok(false) };
    let current = Notice { kind, ..known.clone() };
    let has_changed = is_news(&current, &known);
    if has_changed {
        runner.notice(current).await?;
    }
    Ok(has_changed)
}

/// Drains for `notice` and for any shutdown that takes its place, in a process that does not [`follow`] already.
///
/// `last_look` gives the kind once the run has settled: [`current_kind`] or [`coming_kind`].
pub async fn hold(runner: &Handle, notice: Notice, last_look: impl AsyncFn() -> Option<Kind>) -> Result<Snapshot> {
    runner.notice(notice).await?;
    loop {
        let settled = tokio::time::timeout(POLL, runner.until(|snapshot| snapshot.settled)).await;
        let kind = if settled.is_ok() { last_look().await } else { current_kind().await };
        let has_changed = match kind {
            Some(kind) => follow_kind(runner, kind).await?,
            None => false,
        };
        // The last look may have taken long.
        let snapshot = runner.snapshot();
        if settled.ok().transpose()?.is_some() && snapshot.settled && !has_changed {
            return Ok(snapshot);
        }
    }
}

fn known_notice(snapshot: &Snapshot) -> Option<&Notice> {
    snapshot.notices().filter(|it| it.trigger == TRIGGER).max_by_key(|it| it.kind)
}

/// Whether the `current` shutdown wants other steps than the one that the run knows.
fn is_news(current: &Notice, known: &Notice) -> bool {
    current.kind > known.kind || current.replaces_shutdown(known)
}

async fn is_delayed_by_logind() -> bool {
    let Ok(Some(logind)) = Logind::connect().await else { return false };
    logind.is_shutting_down().await.unwrap_or(true)
}

pub(super) fn is_in_run(snapshot: &Snapshot) -> bool {
    known_notice(snapshot).is_some()
}

/// If PID 1 does not answer, the stop phase counts as under way: the machine stays drained, and the next poll asks again.
pub(super) async fn is_under_way() -> bool {
    read_kind().await.map_or(notify::is_supervised(), |kind| kind.is_some())
}

/// Drains before the agent stops, if its stop is part of a shutdown that the guard has not held.
///
/// That can happen early in a boot: there is no guard until the boot has finished, and no lock in the agent's first
/// moments. Nor is there one for a shutdown that takes the place of one that it has let go.
pub async fn stand_in_for_guard(runner: &Handle) -> Result<()> {
    if !notify::is_supervised() {
        return Ok(());
    }
    let Ok(Ok(Some(notice))) = tokio::time::timeout(QUERY_TIMEOUT, notice()).await else { return Ok(()) };
    let snapshot = runner.snapshot();
    if snapshot.settled && known_notice(&snapshot).is_some_and(|known| !is_news(&notice, known)) {
        return Ok(());
    }
    tracing::warn!("the guard has not held this shutdown, so the agent drains before it stops");
    tokio::select! {
        ended = hold(runner, notice, current_kind) => match ended {
            Err(refusal) if refusal.is::<Refusal>() => {
                tracing::error!("{refusal}");
                Ok(())
            }
            ended => ended.map(drop),
        },
        never = notify::extend_stop_timeout() => never,
    }
}
