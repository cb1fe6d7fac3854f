//! The agent's side of `gate gcp`: requests from the instance's metadata, answers in a guest attribute.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use lameduck_core::drain::MailboxTiming;
use lameduck_core::protocol::{Answer, lines, written};
use lameduck_remote::clients::gcp::metadata::Metadata;
use lameduck_remote::clients::gcp::{REPORT_KEY, REQUEST_KEY};
use tokio::time::{Instant, sleep};

use super::TRIGGER;
use crate::inbox::Inbox;
use crate::runner::AgentHandle;

const RATE_WINDOW: Duration = Duration::from_secs(61);
/// The most queries of guest attributes in one window. The server allows 10 a minute and 3 a second, for all programs
/// on the machine together.
const MAX_QUERIES: usize = 9;
const MIN_GAP: Duration = Duration::from_millis(550);
/// The least time between writes of mere progress. Those then take four queries a minute, which leaves the rest for
/// verdicts and replies.
const PROGRESS_GAP: Duration = Duration::from_secs(16);

pub async fn serve(metadata: &Metadata, agent: &AgentHandle, interval: Duration, takes_requests: bool) {
    wait_for_guest_attributes(metadata, agent, interval).await;
    let inbox = Inbox::open(TRIGGER, agent, MailboxTiming::METADATA);
    let key = format!("attributes/{REQUEST_KEY}");
    let fetch = async || Ok(metadata.get(&key).await?.map(|reply| reply.text().into_owned()));
    let budget = RefCell::new(WriteBudget { queries: VecDeque::from([Instant::now()]), written: Vec::new() });
    let write = async |answers: &[Answer]| {
        if budget.borrow().is_worth_writing(answers, Instant::now()) {
            budget.borrow_mut().spend(Instant::now());
            let text = written::encode(Timestamp::now()) + &lines::encode_output(answers) + &lines::encode(answers);
            metadata.set_guest_attribute(REPORT_KEY, text).await?;
            budget.borrow_mut().written = answers.to_vec();
        }
        Ok(())
    };
    tokio::select! {
        () = inbox.poll("gcp requests", interval * 2, fetch), if takes_requests => {}
        () = inbox.publish_rate_limited("gcp reports", || budget.borrow().next_free(), write) => {}
    }
}

/// Waits until guest attributes are enabled. A machine that cannot answer takes no requests either.
async fn wait_for_guest_attributes(metadata: &Metadata, agent: &AgentHandle, interval: Duration) {
    let health = agent.health.part("gcp reports");
    // The other polls show any trouble with the server.
    while metadata.get(&format!("guest-attributes/{REPORT_KEY}")).await.is_err() {
        health.ok("off until the metadata has enable-guest-attributes=TRUE");
        sleep(interval * 20).await;
    }
}

/// Keeps writes of the guest attribute within the server's rate limit.
struct WriteBudget {
    /// When the latest queries were made, oldest first.
    queries: VecDeque<Instant>,
    /// The answers that the attribute is known to contain.
    written: Vec<Answer>,
}

impl WriteBudget {
    /// Counts a write. One that fails may still have arrived, so the attribute's contents are unknown until one
    /// succeeds.
    fn spend(&mut self, now: Instant) {
        self.queries.push_back(now);
        self.queries.drain(..self.queries.len().saturating_sub(MAX_QUERIES));
        self.written.clear();
    }

    /// Whether `answers` differ from those written, or progress is due. An attribute stays until it is replaced, so a
    /// repeat adds nothing.
    fn is_worth_writing(&self, answers: &[Answer], now: Instant) -> bool {
        let same = |a: &Answer, b: &Answer| {
            (a.state, a.out, a.kind, &a.to, a.left.is_some()) == (b.state, b.out, b.kind, &b.to, b.left.is_some())
                && (a.stopping, a.teardown, &a.skipped, &a.lacks) == (b.stopping, b.teardown, &b.skipped, &b.lacks)
        };
        let has_changed = answers.iter().any(|answer| !self.written.iter().any(|old| same(answer, old)));
        let under_way = answers.iter().any(|answer| answer.left.is_some());
        has_changed || (under_way && self.queries.back().is_none_or(|last| now >= *last + PROGRESS_GAP))
    }

    /// The earliest time at which the limit allows another query.
    fn next_free(&self) -> Option<Instant> {
        let after_gap = self.queries.back().map(|last| *last + MIN_GAP);
        let after_window = match self.queries.front() {
            Some(first) if self.queries.len() == MAX_QUERIES => Some(*first + RATE_WINDOW),
            _ => None,
        };
        after_gap.max(after_window)
    }
}

#[cfg(test)]
mod tests {
    use lameduck_core::protocol::AnswerState;

    use super::*;

    #[test]
    fn a_verdict_is_written_at_once_and_progress_seldom() {
        let start = Instant::now();
        let draining =
            |detail: &str| Answer { detail: detail.into(), left: Some(9), ..Answer::new(AnswerState::Draining) };
        let budget = WriteBudget { queries: VecDeque::from([start]), written: vec![draining("2 left")] };
        assert!(!budget.is_worth_writing(&[draining("1 left")], start));
        assert!(budget.is_worth_writing(&[draining("1 left")], start + PROGRESS_GAP));
        assert!(budget.is_worth_writing(&[Answer::new(AnswerState::Drained)], start));
    }

    #[test]
    fn after_a_write_that_failed_any_state_is_worth_writing() {
        let (now, idle) = (Instant::now(), [Answer::new(AnswerState::Idle)]);
        let mut budget = WriteBudget { queries: VecDeque::new(), written: idle.to_vec() };
        budget.spend(now);
        assert!(budget.is_worth_writing(&idle, now));
    }

    #[test]
    fn a_full_minute_waits_for_its_first_query_to_age() {
        let start = Instant::now();
        let after = |count| {
            WriteBudget { queries: vec![start; count].into(), written: Vec::new() }.next_free().unwrap() - start
        };
        assert_eq!([after(MAX_QUERIES - 1), after(MAX_QUERIES)], [MIN_GAP, RATE_WINDOW]);
    }
}
