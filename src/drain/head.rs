//! Where a run stands as a whole.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::claims::Claims;
use super::{Moment, Notice, Power, Slot};
use crate::protocol::Kind;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// For a fleet slot.
    Waiting {
        until: Moment,
    },
    Draining,
    /// Every step is done. The slot is given back before anyone hears so.
    Releasing {
        since: Moment,
    },
    Drained,
    Failed,
    TimedOut,
    Aborting,
    Aborted,
    Undoing,
    UndoFailed,
    Restored,
}

impl Phase {
    pub fn has_ended(self) -> bool {
        self.is_verdict() || matches!(self, Self::Aborted | Self::UndoFailed | Self::Restored)
    }

    pub fn is_verdict(self) -> bool {
        matches!(self, Self::Drained | Self::Failed | Self::TimedOut)
    }
}

/// The last report's way out.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flush {
    NotYet,
    Until(Moment),
    Done,
}

/// All of a run but its plan and steps. It is small, and saved whole with every change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub id: String,
    pub seq: u64,
    pub started: Timestamp,
    pub trigger: String,
    pub request: Option<String>,
    pub kind: Kind,
    pub teardown: bool,
    pub phase: Phase,
    pub detail: String,
    pub claims: Claims,
    /// A moment of this boot, and the run's age at that moment.
    pub origin: (Moment, Duration),
    /// The run's age when it last changed phase, and at its deadline.
    pub age_at_phase: Duration,
    pub age_at_deadline: Duration,
    /// When `timeout` began to count.
    pub clock_from: Moment,
    pub jobs: u64,
    pub slot: Slot,
    pub flush: Flush,
    /// Asked for, should the drain succeed.
    pub then: Option<Power>,
    /// Decided, and due once the last report is out.
    pub power: Option<Power>,
    pub rebooted: bool,
    /// A cloud's events that a cancel has overruled in this boot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dismissed: Vec<Notice>,
}

impl Head {
    /// What a report shows of it, apart from the passing of time.
    pub fn as_reported(&self) -> impl PartialEq {
        (
            &self.request,
            self.kind,
            self.teardown,
            self.phase,
            &self.detail,
            self.age_at_phase,
            self.age_at_deadline,
            self.rebooted,
        )
    }
}
