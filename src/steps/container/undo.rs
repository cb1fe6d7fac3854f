//! Starts the containers again, the last to stop first.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::{TryFutureExt, ready};
use jiff::Timestamp;
use tokio::time::timeout;

use super::Container;
use super::record::{self, Stopped};
use super::stop::KILLED;
use crate::host::containers::{Engine, Inspected};
use crate::steps::Context;

impl Container {
    pub(super) async fn start_all_again(&self, context: &Context) -> Result<()> {
        let (mut remarks, mut outcome) = (Vec::new(), Ok(()));
        let mut queue: VecDeque<String> = record::all(context)?.into_iter().rev().map(|it| it.name).collect();
        // One that is slow to stop, or fails to start, must not keep the others down.
        while let Some(name) = queue.pop_front() {
            let Some(stopped) = record::find(context, &name)? else { continue };
            let patience = if queue.is_empty() { Duration::MAX } else { context.time_left() / 2 };
            let Ok(ended) = timeout(patience, self.finish_stop(context, &stopped)).await else {
                queue.push_back(name);
                continue;
            };
            match ready(ended).and_then(|()| self.start_again(context, &stopped)).await {
                Ok(remark) => {
                    remarks.extend(remark);
                    record::set(context, &name, None).await?;
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome?;
        context.detail(remarks.join("; "));
        Ok(())
    }

    /// Sees an interrupted stop to its end, since a start would do nothing meanwhile. It never kills sooner than that
    /// stop would have.
    async fn finish_stop(&self, context: &Context, stopped: &Stopped) -> Result<()> {
        let container = self.inspect(context, &stopped.name).await?;
        // Podman shows its signal, so one that does not is as the drain found it.
        let may_be_stopping = |it: &Inspected| self.engine() == Engine::Docker || it.is_stopping();
        let Some(container) = container.filter(|it| stopped.is_unfinished(it) && may_be_stopping(it)) else {
            return Ok(());
        };
        let limit = stopped.kill_at.unwrap_or_default();
        if !(stopped.is_under_way(&container) && self.wait_for_end(context, stopped, Some(limit)).await?) {
            let promised = Duration::try_from(Timestamp::now().duration_until(limit)).unwrap_or_default();
            let spare = context.time_left() / 3;
            self.stop(context, stopped, self.grace_or(spare).min(spare).max(promised)).await?;
        }
        Ok(())
    }

    /// Starts a container unless it is running. Returns what the operator should know of it.
    async fn start_again(&self, context: &Context, stopped: &Stopped) -> Result<Option<String>> {
        let name = &stopped.name;
        context.detail(format!("starting {name}"));
        let gone = Some(format!("no longer there: {name}"));
        // Docker's `start` does not end with the reason when the container is gone.
        let Some(ended) = self.inspect(context, name).await? else { return Ok(gone) };
        if !ended.is_running() && self.call(context, &["start"], name).await?.is_none() {
            return Ok(gone);
        }
        let is_news = stopped.was_killed.is_none() && ended.state.exit_code == KILLED;
        Ok(is_news.then(|| format!("{name} was killed before it started again")))
    }
}
