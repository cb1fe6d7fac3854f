//! Publishes the agent's answers to a mailbox, and repeats them.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::Snapshot;
use lameduck_core::protocol::{Answer, AnswerState};
use lameduck_remote::retry::Backoff;
use tokio::time::Instant;

use super::{Inbox, LONGEST_BACKOFF};
use crate::host::clock;
use crate::host::publish::{Change, Publisher};

/// An answer is repeated after this long, then after twice as long, and so on.
const FIRST_REPEAT: Duration = Duration::from_secs(1);
/// The longest pause between answers while a run is under way.
const HEARTBEAT: Duration = Duration::from_secs(10);
/// When nothing is under way, repeats end at a pause of this length.
const LONGEST_IDLE_REPEAT: Duration = Duration::from_secs(60);
/// A step's detail may change far more often than is worth publishing.
const DETAIL_PAUSE: Duration = Duration::from_secs(1);

/// What the last write was based on.
#[derive(Default)]
struct Written {
    snapshot: Snapshot,
    requests_taken: u64,
    succeeded: bool,
}

impl Inbox {
    /// Calls `send` at the start, at each change, and as a repeat; after an error, again with backoff. Never returns.
    ///
    /// The state of the run comes first, from whichever trigger; replies to single requests follow.
    /// `lines::encode` turns them all into text. A mailbox with room for one short answer sends the last, with
    /// `Answer::encode`. Several publishers may run at once. A shutdown waits a few seconds at most for `send` to
    /// succeed with the run's last state.
    pub async fn publish<T>(&self, part: &str, send: impl AsyncFnMut(&[Answer]) -> Result<()>) -> T {
        self.publish_rate_limited(part, || None, send).await
    }

    /// For a mailbox with a rate limit. The wait comes before the state is read, so that no stale one is sent.
    pub async fn publish_rate_limited<T>(
        &self,
        part: &str,
        next_allowed: impl Fn() -> Option<Instant>,
        mut send: impl AsyncFnMut(&[Answer]) -> Result<()>,
    ) -> T {
        let health = self.agent.health.part(part);
        let (feed, written) = (self.agent.runner.subscribe(), RefCell::new(Written::default()));

        let write = async |repeats: u32| {
            if let Some(allowed) = next_allowed() {
                tokio::time::sleep_until(allowed).await;
            }
            let snapshot = self.agent.runner.snapshot();
            // Every other repeat leaves the replies out, or they would hide the run in a mailbox with room for one.
            let answers = self.state.borrow_mut().answers(&snapshot, repeats.is_multiple_of(2), clock::both());
            let report = snapshot.report.clone();
            written.replace(Written { snapshot, requests_taken: *self.taken.borrow(), succeeded: false });

            send(&answers).await?;
            written.borrow_mut().succeeded = true;
            health.ok("reporting");
            report.iter().for_each(|report| feed.delivered(report));
            Ok(repeat_after(&answers, repeats))
        };

        let next_change = async || {
            let (mut taken, known) = (self.taken.subscribe(), written.borrow().requests_taken);
            loop {
                let report = tokio::select! {
                    report = feed.newest() => report,
                    _ = taken.wait_for(|count| *count != known) => return Change::Urgent,
                };
                let Written { snapshot, succeeded, .. } = &*written.borrow();
                if *succeeded && snapshot.report.as_ref().is_some_and(|sent| sent.seq == report.seq) {
                    feed.delivered(&report);
                } else if report.ended.is_none()
                    && has_same_states(&snapshot.answers, &self.agent.runner.snapshot().answers)
                {
                    return Change::Minor;
                } else {
                    return Change::Urgent;
                }
            }
        };

        let backoff = Backoff::new(Duration::from_millis(500), LONGEST_BACKOFF).never_longer();
        Publisher { health: &health, backoff, pace: DETAIL_PAUSE }.run(write, next_change).await
    }
}

/// When to write `answers` again, given how often they have been repeated.
fn repeat_after(answers: &[Answer], repeats: u32) -> Option<Duration> {
    let pause = FIRST_REPEAT * (1 << repeats.min(8));
    if answers.iter().any(|answer| answer.left.is_some()) {
        return Some(pause.min(HEARTBEAT));
    }
    let is_idle = matches!(answers, [only] if only.state == AnswerState::Idle);
    (pause <= LONGEST_IDLE_REPEAT && !is_idle).then_some(pause)
}

/// Whether two sets of answers give each gate the same state, whatever their details.
fn has_same_states(old: &[Answer], new: &[Answer]) -> bool {
    old.iter().map(|answer| (answer.state, &answer.to)).eq(new.iter().map(|answer| (answer.state, &answer.to)))
}
