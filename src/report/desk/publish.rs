//! What the desk says, and how often.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::{Desk, LONGEST_BACKOFF, current};
use crate::clock;
use crate::drain::Moment;
use crate::protocol::{Answer, AnswerState, Report};
use crate::retry::Backoff;
use crate::runner::Snapshot;

/// An answer is repeated after this long, then after twice as long, and so on.
const FIRST_REPEAT: Duration = Duration::from_secs(1);
/// The longest pause between answers while a run is under way.
const HEARTBEAT: Duration = Duration::from_secs(10);
/// When nothing is under way, repeats end at a pause of this length, and replies are dropped at this age.
const LINGER: Duration = Duration::from_secs(60);
/// A step's detail may change far more often than is worth publishing.
const DETAIL_PAUSE: Duration = Duration::from_secs(1);

impl Desk {
    /// Calls `send` at the start, at each change, and as a repeat; after an error, again with backoff. Never returns.
    ///
    /// The first answer is always the state of the run, from whichever trigger; replies to single requests follow.
    /// `lines::encode` turns them all into text. A mailbox with room for one short answer sends the last, with
    /// `Answer::encode`. Several publishers may run at once. The machine is not released, for a few seconds, until
    /// `send` has succeeded with the run's last state.
    pub async fn publish<T>(&self, part: &str, send: impl AsyncFnMut(&[Answer]) -> Result<()>) -> T {
        self.publish_rationed(part, || None, send).await
    }

    /// For a mailbox with a rate limit. A `send` that waited for its turn would write a state that has passed.
    pub async fn publish_rationed<T>(
        &self,
        part: &str,
        next_turn: impl Fn() -> Option<Instant>,
        mut send: impl AsyncFnMut(&[Answer]) -> Result<()>,
    ) -> T {
        let health = self.link.health.part(part);
        let (mut feed, mut replies) = (self.link.runner.subscribe(), self.replies.subscribe());
        let mut backoff = Backoff::new(Duration::from_millis(500), LONGEST_BACKOFF);
        let mut pause = FIRST_REPEAT;
        loop {
            if let Some(turn) = next_turn() {
                tokio::time::sleep_until(turn).await;
            }
            replies.mark_unchanged();
            let snapshot = self.link.runner.snapshot();
            let answers = self.answers(&snapshot, pause);
            let (state, under_way) = (answers[0].state, answers[0].left.is_some());
            let sent = send(&answers).await;
            match &sent {
                Ok(()) => {
                    health.ok("reporting");
                    backoff.reset();
                    snapshot.report.iter().for_each(|report| feed.delivered(report));
                }
                Err(error) => health.failing(error),
            }
            let repeat = async {
                match &sent {
                    Err(error) => backoff.pause_after(error).await,
                    Ok(()) if under_way => tokio::time::sleep(pause.min(HEARTBEAT)).await,
                    Ok(()) if pause > LINGER || (state == AnswerState::Idle && answers.len() == 1) => {
                        std::future::pending().await
                    }
                    Ok(()) => tokio::time::sleep(pause).await,
                }
            };
            let news = async {
                let sent_seq = snapshot.report.as_ref().filter(|_| sent.is_ok()).map(|report| report.seq);
                let mut quiet_until = None;
                loop {
                    tokio::select! {
                        report = feed.newest() => if Some(report.seq) == sent_seq {
                            feed.delivered(&report);
                        } else if report.ended.is_some() || AnswerState::from(report.state) != state {
                            return;
                        } else {
                            quiet_until.get_or_insert(clock::now() + DETAIL_PAUSE);
                        },
                        () = clock::sleep_until(quiet_until) => return,
                    }
                }
            };
            pause = tokio::select! {
                () = repeat => pause.saturating_mul(2).min(2 * LINGER),
                () = news => FIRST_REPEAT,
                _ = replies.changed() => FIRST_REPEAT,
            };
        }
    }

    /// Every other repeat leaves the replies out, so that they cannot hide the run in a mailbox that holds one answer.
    fn answers(&self, snapshot: &Snapshot, pause: Duration) -> Vec<Answer> {
        let now = clock::now();
        let mut answers = vec![
            current(snapshot)
                .map_or(Answer::new(AnswerState::Idle), |run| self.of_run(run, now.since(snapshot.reported_at))),
        ];
        let replies = self.replies.borrow();
        let fresh = replies.iter().filter(|(made, _)| now.since(*made) < LINGER);
        if answers[0].to.is_empty() || pause.as_secs().max(1).ilog2().is_multiple_of(2) {
            answers.extend(fresh.map(|(_, reply)| reply.clone()));
        }
        for answer in &mut answers {
            // The report's `seq` keeps rising through a boot, and the time since boot through a crash.
            let changes = snapshot.report.as_ref().map_or(0, |report| report.seq);
            let tenths = now.since(Moment::default()).as_millis() as u64 / 100;
            answer.seq =
                changes.saturating_mul(1_000_000_000).saturating_add(tenths).max(self.seq.get().saturating_add(1));
            self.seq.set(answer.seq);
        }
        answers
    }

    fn of_run(&self, report: &Report, age: Duration) -> Answer {
        let answer = Answer::of(report);
        let left = answer.left.map(|left| left.saturating_sub(age.as_secs()));
        Answer { to: self.ledger.borrow().joined(report), left, ..answer }
    }
}
