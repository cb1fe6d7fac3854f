//! How far one step has come.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Job, Moment};
use crate::protocol::StepState;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub state: StepState,
    pub activity: Activity,
    pub attempts: u32,
    /// Failures in a row, of the step or of its undo. A crash is none.
    pub failures: u32,
    /// The number of its latest job, until it is undone. Undo goes from the highest down.
    pub began: Option<u64>,
    /// Set once its undo has begun: when to give that up.
    pub undo_until: Option<Moment>,
    /// From the start of the run to its first attempt.
    pub offset: Option<Duration>,
    pub spent: Duration,
    pub running_since: Option<Moment>,
    pub detail: String,
    pub memo: Option<serde_json::Value>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    #[default]
    Idle,
    Working {
        job: Job,
        since: Moment,
    },
    /// Between attempts.
    Pausing {
        until: Moment,
    },
    Stopping {
        job: Job,
        kill_at: Moment,
        why: Interruption,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interruption {
    OutOfTime,
    /// The run has changed course, and what the job did counts for nothing.
    Overtaken,
}

impl Progress {
    pub fn job(&self) -> Option<Job> {
        match self.activity {
            Activity::Working { job, .. } | Activity::Stopping { job, .. } => Some(job),
            Activity::Idle | Activity::Pausing { .. } => None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.activity == Activity::Idle
    }

    pub fn went_wrong(&self) -> bool {
        matches!(self.state, StepState::Failed | StepState::TimedOut)
    }

    pub fn spent_by(&self, now: Moment) -> Duration {
        self.spent.saturating_add(self.running_since.map(|since| now.since(since)).unwrap_or_default())
    }

    pub fn finish(&mut self, state: StepState, now: Moment) {
        self.spent = self.spent_by(now);
        (self.state, self.activity, self.running_since, self.failures) = (state, Activity::Idle, None, 0);
    }

    pub fn finish_because(&mut self, state: StepState, detail: impl Into<String>, now: Moment) {
        self.finish(state, now);
        self.detail = detail.into();
    }

    /// Puts the step back in line. What it did so far stays on record for undo.
    pub fn requeue(&mut self, now: Moment) {
        self.finish_because(StepState::Pending, "", now);
        self.undo_until = None;
    }
}
