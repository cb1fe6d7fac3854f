//! Stops one container, and finds out whether it was killed.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures_util::future::OptionFuture;
use jiff::Timestamp;

use super::record::{self, Stopped};
use super::{Container, require_unscheduled};
use crate::host::containers::{Engine, Inspected};
use crate::steps::Context;

/// The exit code of a process that SIGKILL ended.
pub const KILLED: i32 = 137;
/// How long `docker stop` has to have run before its signal counts as sent.
const SIGNAL_DELAY: Duration = Duration::from_secs(2);

impl Container {
    pub(super) fn grace_or(&self, default: Duration) -> Duration {
        self.kill_after.map_or(default, |period| period.0)
    }

    /// Signals a container, and kills it after `grace`. Returns whether it has taken all that time.
    pub(super) async fn stop(&self, context: &Context, stopped: &Stopped, grace: Duration) -> Result<bool> {
        let name = &stopped.name;
        context.detail(format!("stopping {name}"));
        let (seconds, began) = (grace.as_secs().max(1), Instant::now());
        let note_signal = async {
            if self.engine() == Engine::Docker {
                tokio::time::sleep(SIGNAL_DELAY).await;
                record::set(context, name, Some(Stopped { is_signalled: true, ..stopped.clone() })).await?;
            }
            std::future::pending().await
        };
        let verb = ["stop", "-t", &seconds.to_string()];
        tokio::select! {
            result = self.call(context, &verb, name) => result.map(|_| began.elapsed() >= Duration::from_secs(seconds)),
            failed = note_signal => failed,
        }
    }

    /// Waits for a stop that is under way, but not past `limit`. Returns whether it has ended.
    pub(super) async fn wait_for_end(
        &self,
        context: &Context,
        stopped: &Stopped,
        limit: Option<Timestamp>,
    ) -> Result<bool> {
        context.detail(format!("stopping {}", stopped.name));
        while self.inspect(context, &stopped.name).await?.is_some_and(|it| stopped.is_unfinished(&it)) {
            if limit.is_some_and(|limit| Timestamp::now() >= limit) {
                return Ok(false);
            }
            context.pause().await;
        }
        Ok(true)
    }

    /// Sees a running container to its end, and returns whether it was killed.
    async fn stop_and_judge(&self, context: &Context, stopped: &Stopped, container: &Inspected) -> Result<bool> {
        let name = &stopped.name;
        // One that was started with --rm takes its exit code along. `wait` misses that only if it ends at once.
        let exit_code = async {
            let wait = container.goes_when_stopped().then(|| self.call(context, &["wait"], name));
            let printed = OptionFuture::from(wait).await.and_then(Result::ok).flatten();
            Ok(printed.and_then(|text| String::from_utf8_lossy(&text).trim().parse::<u8>().ok().map(i32::from)))
        };
        // Whether it was killed, for certain and if its exit code is lost.
        let end = async {
            if !stopped.is_under_way(container) {
                return Ok((false, self.stop(context, stopped, self.grace_or(context.time_left())).await?));
            }
            let has_ended = self.wait_for_end(context, stopped, self.kill_after.and(stopped.kill_at)).await?;
            if !has_ended {
                self.stop(context, stopped, Duration::ZERO).await?;
            }
            anyhow::Ok((!has_ended, true))
        };
        let (exit_code, (was_cut_short, may_be_killed)) = tokio::try_join!(exit_code, end)?;
        let exit_code = match exit_code {
            None => self.inspect(context, name).await?.map(|ended| ended.state.exit_code),
            known => known,
        };
        Ok(was_cut_short || exit_code.map_or(may_be_killed, |code| code == KILLED))
    }

    /// Stops one container, unless an earlier attempt has, and records how it ended.
    pub(super) async fn take_down(&self, context: &Context, name: &str) -> Result<()> {
        let entry = Stopped { name: name.to_owned(), ..Stopped::default() };
        let was_killed = match (self.inspect(context, name).await?, record::find(context, name)?) {
            (Some(container), earlier) if container.is_running() => {
                require_unscheduled(&container)?;
                let is_lost = context.attempt.is_rehearsal && container.goes_when_stopped();
                ensure!(!is_lost, "{name} has --rm, so a rehearsal would lose it");
                let is_stopping_again = earlier.as_ref().is_some_and(|it| it.was_killed == Some(true));
                let mut stopped = earlier.filter(|it| it.is_under_way(&container)).unwrap_or_else(|| Stopped {
                    was_killed: is_stopping_again.then_some(true),
                    is_stopping_again,
                    started_at: container.state.started_at,
                    asked_at: Some(Timestamp::now()),
                    ..entry.clone()
                });
                // A retry may have more time than the attempt that sent the signal.
                let counted_from = self.kill_after.and(stopped.asked_at).unwrap_or_else(Timestamp::now);
                stopped.kill_at = counted_from.checked_add(self.grace_or(context.time_left())).ok();
                record::set(context, name, Some(stopped.clone())).await?;
                self.stop_and_judge(context, &stopped, &container).await? || is_stopping_again
            }
            (Some(ended), Some(earlier)) => earlier.was_killed == Some(true) || ended.state.exit_code == KILLED,
            (None, Some(Stopped { was_killed: Some(was_killed), .. })) => was_killed,
            (None, Some(_)) => bail!("{name} ended unseen, and may have been killed; `lameduck undrain` clears this"),
            // An earlier step, or the end of another container, has stopped it.
            (Some(ended), None) => {
                let was_in_the_drain = ended.state.finished_at >= Some(context.attempt.run_started);
                ensure!(!was_in_the_drain || ended.state.exit_code != KILLED, "{name} was killed during the drain");
                return Ok(());
            }
            (None, None) => return Err(self.missing(name)),
        };
        record::set(context, name, Some(Stopped { was_killed: Some(was_killed), ..entry })).await?;
        ensure!(!was_killed, "{name} had to be killed; make it exit on its stop signal, or give it more time");
        Ok(())
    }
}
