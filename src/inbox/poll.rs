//! Reads a mailbox that has to be polled.

use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::Snapshot;
use lameduck_core::protocol::RunState;
use lameduck_remote::retry::Backoff;
use tokio::time::{Instant, sleep_until};

use super::{Inbox, LONGEST_BACKOFF};
use crate::host::poll;

/// Once a drain has ended for a gate, that gate is about to ask for the power-off. Until each of these ages, polls come
/// at the shorter interval beside it. That stays within Neutron's rate limit, where it is on, of ten polls in 10 s.
const EAGER_POLLS: [(Duration, Duration); 2] =
    [(Duration::from_secs(2), Duration::from_millis(500)), (Duration::from_secs(20), Duration::from_secs(3))];

fn is_drained_for_gate(snapshot: &Snapshot) -> bool {
    snapshot.current_report().is_some_and(|report| report.state == RunState::Drained && report.request.is_some())
}

impl Inbox {
    /// Calls `fetch` every `interval`, with backoff after errors, and takes what it finds. Never returns.
    ///
    /// `part` names it in `status`. Under `lameduck run` nothing is fetched.
    pub async fn poll<T>(
        &self,
        part: &str,
        interval: Duration,
        fetch: impl AsyncFnMut() -> Result<Option<String>>,
    ) -> T {
        self.poll_then(part, interval, fetch, async || {}).await
    }

    /// Like `poll`, and calls `after_poll` each time that it has taken what it found.
    pub async fn poll_then<T>(
        &self,
        part: &str,
        interval: Duration,
        mut fetch: impl AsyncFnMut() -> Result<Option<String>>,
        mut after_poll: impl AsyncFnMut(),
    ) -> T {
        if self.file.is_none() {
            return std::future::pending().await;
        }
        let health = self.agent.health.part(part);
        let backoff = Backoff::new(interval, LONGEST_BACKOFF.max(interval)).never_longer();
        let mut drained_at = None;
        loop {
            let attempt = async || {
                let began = Instant::now();
                fetch().await.inspect_err(|_| self.read_failed()).map(|text| (began, text))
            };
            let (began, text) = health.keep_trying(backoff.clone(), attempt).await;
            self.take(text.as_deref(), async || None).await;
            health.ok("watching for a gate's request");
            if is_drained_for_gate(&self.agent.runner.snapshot()) {
                drained_at.get_or_insert(began);
            } else {
                drained_at = None;
            }
            after_poll().await;

            let eager = EAGER_POLLS.iter().find(|(until, _)| drained_at.is_some_and(|at| began < at + *until));
            let pause = eager.map_or(interval, |(_, shorter)| interval.min(*shorter));
            tokio::select! {
                () = sleep_until(poll::next_tick(began, pause)) => {}
                Ok(_) = self.agent.runner.until(is_drained_for_gate), if drained_at.is_none() => {}
            }
        }
    }
}
