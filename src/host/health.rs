//! Tracks the health of the agent's parts, for the log and for `lameduck status`.
//!
//! A part is a long-running task, such as a cloud's watcher or a callback. A concern is a fault that is reported to a
//! gate that probes the machine.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::Concern;
use lameduck_core::text;
use lameduck_remote::retry::Backoff;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const DETAIL_LIMIT: usize = 400;
const REFRESH_WAIT: Duration = Duration::from_secs(3);

/// Whether a part works, with a line of text about what it is doing or why it fails.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub ok: bool,
    pub detail: String,
}

/// The condition of each part, by the part's name.
pub type Conditions = BTreeMap<String, Condition>;

/// The name of the part that saves runs.
pub const STATE_PART: &str = "state";

/// The names of the two parts that hold a shutdown: logind's lock, and the guard unit.
pub const LOCK_PART: &str = "lock";
pub const GUARD_PART: &str = "guard";

pub fn holds_shutdowns(parts: &Conditions) -> bool {
    [LOCK_PART, GUARD_PART].iter().any(|name| parts.get(*name).is_some_and(|part| part.ok))
}

/// What a concern is about. Each subject has at most one concern.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Config,
    /// The programs, users and files that the config names.
    Files,
    Protection,
}

/// The conditions of all parts, and the agent's concerns. Clones share the same data.
#[derive(Debug, Clone, Default)]
pub struct HealthRegistry {
    conditions: watch::Sender<Conditions>,
    concerns: watch::Sender<BTreeMap<Subject, Concern>>,
    /// The number of the latest call of `refresh`.
    refresh_requests: watch::Sender<u64>,
    /// The number of the latest call that has been served.
    refreshed: watch::Sender<u64>,
}

impl HealthRegistry {
    /// Returns the handle through which the part called `name` reports its condition.
    pub fn part(&self, name: impl Into<String>) -> Health {
        Health { registry: self.clone(), name: name.into() }
    }

    pub fn watch(&self) -> watch::Receiver<Conditions> {
        self.conditions.subscribe()
    }

    pub fn conditions(&self) -> Conditions {
        self.conditions.borrow().clone()
    }

    /// Lists the concerns, those that would stop a drain first. The errors of watchers and mailboxes are left out.
    pub fn concerns(&self) -> Vec<Concern> {
        let mut concerns: Vec<_> = self.concerns.borrow().values().cloned().collect();
        if let Some(state) = self.conditions.borrow().get(STATE_PART).filter(|state| !state.ok) {
            concerns.push(Concern::new(&format!("saved state: {}", state.detail), false));
        }
        concerns.sort_by_key(|concern| !concern.stops_drain);
        concerns
    }

    /// Asks for a new check of the files that the config names, and waits briefly for it. Those files are not polled
    /// while all is well.
    pub async fn refresh(&self) {
        self.refresh_requests.send_modify(|number| *number += 1);
        let own = *self.refresh_requests.borrow();
        let mut refreshed = self.refreshed.subscribe();
        let _ = tokio::time::timeout(REFRESH_WAIT, refreshed.wait_for(|number| *number >= own)).await;
    }

    /// Numbers the calls of `refresh`. The part that serves a call passes its number to `mark_refreshed`.
    pub fn refresh_requests(&self) -> watch::Receiver<u64> {
        self.refresh_requests.subscribe()
    }

    pub fn mark_refreshed(&self, number: u64) {
        self.refreshed.send_replace(number);
    }

    pub fn set_concern(&self, subject: Subject, concern: Option<Concern>) {
        self.concerns.send_modify(|concerns| match concern {
            Some(concern) => drop(concerns.insert(subject, concern)),
            None => drop(concerns.remove(&subject)),
        });
    }
}

/// One part's entry in the registry. Dropping it removes the entry.
#[derive(Debug)]
pub struct Health {
    registry: HealthRegistry,
    name: String,
}

impl Health {
    pub fn ok(&self, detail: &str) {
        self.set(true, detail);
    }

    pub fn failing(&self, error: &anyhow::Error) {
        self.set(false, &format!("{error:#}"));
    }

    pub fn is_failing(&self) -> bool {
        self.registry.conditions.borrow().get(&self.name).is_some_and(|condition| !condition.ok)
    }

    /// Repeats `attempt` until it succeeds. Each error shows as this part's condition, and is followed by a pause.
    pub async fn keep_trying<T>(&self, backoff: Backoff, attempt: impl AsyncFnMut() -> Result<T>) -> T {
        self.keep_trying_with_wake(backoff, attempt, async || std::future::pending().await).await
    }

    /// Like `keep_trying`, but if `wake` succeeds during a pause, the next attempt starts at once.
    pub async fn keep_trying_with_wake<T>(
        &self,
        mut backoff: Backoff,
        mut attempt: impl AsyncFnMut() -> Result<T>,
        mut wake: impl AsyncFnMut() -> Result<()>,
    ) -> T {
        loop {
            let error = match attempt().await {
                Ok(value) => return value,
                Err(error) => error,
            };
            self.failing(&error);
            tokio::select! {
                () = backoff.pause_after(&error) => {}
                Ok(()) = wake() => backoff.reset(),
            }
        }
    }

    /// Stores the condition. Only a change between ok and failing is logged, since error texts often differ on every
    /// poll.
    fn set(&self, ok: bool, detail: &str) {
        let condition = Condition { ok, detail: text::one_line(detail, DETAIL_LIMIT) };
        self.registry.conditions.send_if_modified(|conditions| {
            let before = conditions.insert(self.name.clone(), condition.clone());
            match (before.as_ref().map(|before| before.ok), ok) {
                (None | Some(false), true) => tracing::info!("{}: {}", self.name, condition.detail),
                (None | Some(true), false) => tracing::warn!("{}: {}", self.name, condition.detail),
                _ => {}
            }
            before != Some(condition)
        });
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        self.registry.conditions.send_if_modified(|conditions| conditions.remove(&self.name).is_some());
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn concerns_leave_out_poll_errors_and_put_the_worst_first() {
        let registry = HealthRegistry::default();
        let (mailbox, state) = (registry.part("aws"), registry.part(STATE_PART));
        mailbox.failing(&anyhow!("no answer"));
        state.failing(&anyhow!("the disk is full"));
        registry.set_concern(Subject::Config, Some(Concern::new("a typo", false)));
        registry.set_concern(Subject::Files, Some(Concern::new("no script", true)));
        let texts = || registry.concerns().into_iter().map(|concern| concern.text).collect::<Vec<_>>();
        assert_eq!(texts(), ["no script", "a typo", "saved state: the disk is full"]);

        state.ok("runs are saved");
        registry.set_concern(Subject::Files, None);
        assert_eq!(texts(), ["a typo"]);
    }
}
