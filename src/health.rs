//! How each long-running part of the agent is doing, for the log and for `status`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::text;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub ok: bool,
    pub detail: String,
}

pub type Conditions = BTreeMap<String, Condition>;

/// The conditions of all parts, by name.
#[derive(Debug, Clone, Default)]
pub struct Board(watch::Sender<Conditions>);

impl Board {
    pub fn part(&self, name: impl Into<String>) -> Health {
        Health { board: self.clone(), name: name.into() }
    }

    pub fn watch(&self) -> watch::Receiver<Conditions> {
        self.0.subscribe()
    }

    pub fn conditions(&self) -> Conditions {
        self.0.borrow().clone()
    }
}

/// One part's line on the board, which goes when this is dropped.
#[derive(Debug)]
pub struct Health {
    board: Board,
    name: String,
}

impl Health {
    pub fn ok(&self, detail: &str) {
        self.set(true, detail);
    }

    pub fn failing(&self, error: &anyhow::Error) {
        self.set(false, &format!("{error:#}"));
    }

    /// Logs only a turn from ok to failing or back: error texts often differ on every poll.
    fn set(&self, ok: bool, detail: &str) {
        let condition = Condition { ok, detail: text::one_line(detail, 400) };
        self.board.0.send_if_modified(|conditions| {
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
        self.board.0.send_if_modified(|conditions| conditions.remove(&self.name).is_some());
    }
}
