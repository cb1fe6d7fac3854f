//! Polls a cloud's endpoints for events, and passes them to the runner. Each endpoint is a source, and is polled by
//! itself so that a broken one hides no other.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Error, Result};
use jiff::Timestamp;
use lameduck_core::drain::{CloudEvent, Due, OnFailure, Poll, WatchPolicy};
use lameduck_core::text;
use lameduck_remote::values::Period;
use tokio::sync::watch;

use crate::host::{clock, poll};
use crate::runner::AgentHandle;

/// The default of each watcher's `rejoin_after`.
pub const REJOIN_AFTER: Period = Period::seconds(10 * 60);

/// An entry in a list of events that could not be read.
#[derive(Debug)]
pub struct Unreadable {
    /// The event's id, or as much of its start as is known.
    pub id: String,
    pub error: Error,
}

/// One entry in a list of events.
pub type Entry = Result<CloudEvent, Unreadable>;

/// Whether the machine has started since `time`: an event that was due then is over, though it may still be listed.
pub fn before_boot(time: Timestamp) -> bool {
    Timestamp::now().checked_sub(clock::uptime()).is_ok_and(|boot| time < boot)
}

/// Polls the sources of one cloud.
pub struct Sources {
    pub trigger: &'static str,
    pub agent: AgentHandle,
    pub policy: WatchPolicy,
    /// The sources of which the runner has had a poll.
    polled: watch::Sender<BTreeSet<String>>,
}

impl Sources {
    pub fn new(trigger: &'static str, agent: AgentHandle, on_failure: OnFailure, rejoin_after: Duration) -> Self {
        Self { trigger, agent, policy: WatchPolicy { on_failure, rejoin_after }, polled: watch::Sender::default() }
    }

    /// Polls `source` with `read`, for ever.
    pub async fn watch(
        &self,
        source: &str,
        interval: Duration,
        mut read: impl AsyncFnMut() -> Result<Vec<CloudEvent>>,
    ) {
        self.watch_list(source, interval, async || Ok(read().await?.into_iter().map(Ok).collect())).await;
    }

    /// Like `watch`, for a source whose entries are read one by one, so that an unreadable one hides no other.
    pub async fn watch_list(
        &self,
        source: &str,
        interval: Duration,
        mut read: impl AsyncFnMut() -> Result<Vec<Entry>>,
    ) {
        let health = self.agent.health.part(format!("{} {source}", self.trigger));
        let (mut unreadable_health, mut logged) = (None, Vec::new());
        poll::forever(&health, interval, async || {
            let (mut events, mut unreadable) = (Vec::new(), Vec::new());
            for entry in read().await? {
                match entry {
                    Ok(event) => events.push(event),
                    Err(bad) => unreadable.push(bad),
                }
            }
            let part = || self.agent.health.part(format!("{} unreadable event", self.trigger));
            match unreadable.first() {
                Some(bad) => unreadable_health.get_or_insert_with(part).failing(&bad.error),
                None => unreadable_health = None,
            }
            for event in events.iter().filter(|event| !logged.contains(&event.id)) {
                tracing::info!("{} {source}: {}", self.trigger, describe(std::slice::from_ref(event)));
            }
            logged = events.iter().map(|event| event.id.clone()).collect();
            let summary = describe(&events);
            let unreadable = unreadable.into_iter().map(|bad| bad.id).collect();
            let poll =
                Poll { trigger: self.trigger.into(), source: source.into(), events, unreadable, policy: self.policy };
            self.agent.runner.report_poll(poll).await?;
            self.polled.send_if_modified(|polled| polled.insert(source.to_owned()));
            Ok(summary)
        })
        .await
    }

    /// Returns once the run has been brought in line with a poll of `source`.
    pub async fn until_polled(&self, source: &str) {
        let _ = self.polled.subscribe().wait_for(|polled| polled.contains(source)).await;
    }

    /// The ids of the events of `source` that the current run is draining for.
    pub fn in_run(&self, source: &str) -> Vec<String> {
        self.agent.runner.snapshot().events_of(self.trigger, source).map(str::to_owned).collect()
    }
}

/// Forgets the planned and queued events, so that a table that is removed from the config leaves no drain to start days later.
impl Drop for Sources {
    fn drop(&mut self) {
        self.agent.runner.stop_watching(self.trigger);
    }
}

fn describe(events: &[CloudEvent]) -> String {
    let describe_one = |event: &CloudEvent| match event.due {
        Due::At(time) => format!("{} at {time:.0} ({})", event.kind, event.id),
        Due::By(_) | Due::Within(_) | Due::Unknown | Due::Never => format!("{} ({})", event.kind, event.id),
    };
    match events {
        [] => "no notice".to_owned(),
        _ => text::one_line(&events.iter().map(describe_one).collect::<Vec<_>>().join(", "), 300),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_times_before_this_boot_are_over() {
        assert!(before_boot(Timestamp::UNIX_EPOCH));
        assert!(!before_boot(Timestamp::now()));
    }
}
