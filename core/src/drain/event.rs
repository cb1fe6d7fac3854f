//! What goes into a run, and what comes out.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Moment, Notice, SlotUpdate};
use crate::protocol::Kind;

/// One attempt at a step, at its undo or at its check.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Job {
    pub step: usize,
    /// Never reused, so that a late message from an earlier job is ignored.
    pub number: u64,
    pub undo: bool,
}

/// What a step that is done finds when it checks its work.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckResult {
    InEffect,
    /// Its `only_if` left it out, and still does. It has done nothing.
    NotNeeded,
    /// Nothing listens where its service should be. A later step may have stopped that service.
    Silent(String),
    /// The work has come undone, or the check failed, and why.
    Undone(String),
}

/// Something that happens to a run.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// The time from `Controller::next_wake` has come.
    Tick,
    Notice(Notice),
    /// A gate asks a machine that has drained for `notice` to power off.
    PowerOffFor(Notice),
    /// A gate has taken its request out of a mailbox, so any gate that waits may have left.
    MailboxEmptied,
    Withdraw {
        trigger: String,
        event: String,
    },
    /// A cloud no longer lists an event, because that has begun.
    Past {
        trigger: String,
        event: String,
    },
    /// A cloud's watcher has stopped, so nothing will tell if its events are called off.
    Unwatched {
        trigger: String,
    },
    Cancel {
        request: Option<String>,
    },
    /// A `Cancel` that is refused if somebody may be removing the machine already.
    CancelUnfinished {
        request: Option<String>,
    },
    /// Ends running steps and undoes nothing.
    Abort,
    /// A cloud waits for the machine to power itself off.
    PowerOff {
        even_if_failed: bool,
    },
    /// The power-off or reboot has to wait, for this reason.
    PowerDelayed(String),
    /// Nothing is in its way, and it is carried out if the run still asks for it after this.
    PowerAllowed,
    PowerFailed(String),
    Slot {
        generation: u64,
        update: SlotUpdate,
    },
    Detail {
        job: Job,
        detail: String,
    },
    /// The last lines that a job printed before it failed or was stopped.
    Output {
        job: Job,
        lines: Vec<String>,
    },
    Memo {
        job: Job,
        memo: serde_json::Value,
    },
    Ended {
        job: Job,
        succeeded: bool,
        detail: String,
    },
    Checked {
        job: Job,
        result: CheckResult,
    },
    /// Every reporter is done with the latest report.
    Delivered,
    /// A new process has taken over the run, whose jobs died with the old one.
    Restarted,
    /// The machine has started again; the wall clock reads this.
    Booted(Timestamp),
}

/// What the runner is to do with a job, but only after the run's changes are saved.
#[derive(Debug, Clone, PartialEq)]
pub enum JobAction {
    /// Runs a step or its undo, and answers with `Event::Ended`.
    Start(Start),
    /// Checks whether a step's work is still in effect, and answers with `Event::Checked`.
    Check(Start),
    /// Asks the job to end.
    Stop(Job),
    /// Ends it by force. The run waits for it no longer.
    Kill(Job),
}

impl JobAction {
    pub(super) fn job(&self) -> Job {
        match self {
            Self::Start(start) | Self::Check(start) => start.job,
            Self::Stop(job) | Self::Kill(job) => *job,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Start {
    pub job: Job,
    pub attempt: u32,
    /// The most final kind among the requests that want the step.
    pub kind: Kind,
    /// When it will be stopped, as far as is known now.
    pub cutoff: Moment,
    pub memo: Option<serde_json::Value>,
    /// An earlier attempt has begun, and has not been undone.
    pub began_before: bool,
}

/// Why an event was not accepted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    ShuttingDown,
    NotDrained,
    NotDrainedFor(Kind),
    NoConfig,
    Leaving,
    LostRun,
    Cancelled,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ShuttingDown => f.write_str("the machine is shutting down, so it is too late to cancel"),
            Self::Leaving => f.write_str("the machine may be being removed, so it is left as it is"),
            Self::LostRun => f.write_str("the saved run is not in use, so it cannot be undone; see `lameduck status`"),
            Self::Cancelled => f.write_str("the drain was cancelled"),
            Self::NotDrained => f.write_str("the machine is not drained"),
            Self::NotDrainedFor(kind) => write!(f, "the machine is not drained for `{kind}`"),
            Self::NoConfig => f.write_str("the agent has no usable config, so it cannot drain; see `lameduck check`"),
        }
    }
}

impl std::error::Error for Refusal {}
