//! A run's header: its phase, its requests, its fleet slot and what reports show of it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::request::Request;
use super::{Moment, Notice, PowerAction, Slot};
use crate::protocol::{Kind, RunState};

/// Everything about a run but its plan and its steps. It is small, so it is saved whole with every change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub origin: Origin,
    pub phase: Phase,
    /// Oldest first. Those that have ended stay to be answered, and want nothing.
    pub requests: Vec<Request>,
    pub summary: Summary,
    pub slot: Slot,
    /// Work was done for a `terminate`, so a boot does not undo it.
    pub retired: bool,
    /// That was so before this run, so no request of this run takes it back when it is withdrawn.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retired_earlier: bool,
    /// A cloud's events that a cancel has overruled in this boot.
    pub dismissed: Vec<Notice>,
    /// The names of the gates whose drain a cancel has called off. One that has not heard of that may post again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cancelled_gates: Vec<String>,
    /// A cloud's events that were queued when their watcher stopped. They count again once they are listed again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unconfirmed: Vec<Notice>,
    /// The action that systemd is being asked for, which nothing can drop any more. That call ends with the agent.
    #[serde(skip)]
    pub power_begun: Option<PowerAction>,
    /// The number of the latest report.
    pub seq: u64,
    /// The number of the latest job.
    pub jobs: u64,
}

/// How and when the run began.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub id: String,
    pub trigger: String,
    pub started: Timestamp,
    /// A moment of this boot, and the run's age at that moment.
    pub anchor: (Moment, Duration),
    pub in_earlier_boot: bool,
}

/// What reports show of the run. It outlasts the requests.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub kind: Kind,
    pub teardown: bool,
    pub detail: String,
    /// Why the last drain failed. An undo keeps it.
    pub failure: String,
    /// The run's age at its deadline.
    pub deadline: Duration,
    /// The id of the latest post of any gate.
    pub request: Option<String>,
    /// The ids of gates that asked for a cancel.
    pub cancels: Vec<String>,
    /// The ids of gates whose drain is being undone.
    pub called_off: Vec<String>,
    /// The power-off that is due has been refused for now, so it is not too late to cancel.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub power_delayed: bool,
    /// An asker has been told `drained`, whatever later askers were told. An undo clears it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_passed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// A run that had ended was asked again. Its steps check their work, which needs no fleet slot.
    Rechecking,
    /// Waiting for a fleet slot. `queued` is set once the store has answered that none is free.
    Waiting {
        since: Moment,
        queued: bool,
    },
    /// The steps could start, but only gates that may have left want them.
    Confirming,
    /// `releasing_since` is set once the slot of a machine that will not return is being given back.
    Draining {
        releasing_since: Option<Moment>,
    },
    /// Ending the running steps, to undo nothing.
    Aborting,
    Undoing,
    /// `age` is the run's age when it ended.
    Ended {
        outcome: Outcome,
        age: Duration,
        delivery: Delivery,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The verdict of its last requests: `Drained`, `Failed` or `TimedOut`.
    Verdict(RunState),
    Aborted,
    UndoFailed,
    Restored,
}

/// Whether the final report has been delivered.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    Pending { until: Moment },
    Done,
}

impl Phase {
    pub const DRAINING: Self = Self::Draining { releasing_since: None };

    /// Whether the run is working towards a verdict.
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Rechecking | Self::Waiting { .. } | Self::Confirming | Self::Draining { .. })
    }

    pub fn outcome(self) -> Option<Outcome> {
        match self {
            Self::Ended { outcome, .. } => Some(outcome),
            _ => None,
        }
    }

    pub fn verdict(self) -> Option<RunState> {
        match self.outcome()? {
            Outcome::Verdict(state) => Some(state),
            _ => None,
        }
    }

    pub fn state(self) -> RunState {
        match self {
            Self::Waiting { .. } | Self::Confirming => RunState::Waiting,
            Self::Rechecking | Self::Draining { .. } => RunState::Draining,
            Self::Aborting | Self::Undoing | Self::Ended { outcome: Outcome::Aborted, .. } => RunState::Cancelled,
            Self::Ended { outcome: Outcome::Verdict(state), .. } => state,
            Self::Ended { outcome: Outcome::UndoFailed, .. } => RunState::Failed,
            Self::Ended { outcome: Outcome::Restored, .. } => RunState::Restored,
        }
    }
}

impl Summary {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            teardown: false,
            detail: String::new(),
            failure: String::new(),
            deadline: Duration::ZERO,
            request: None,
            cancels: Vec::new(),
            called_off: Vec::new(),
            power_delayed: false,
            has_passed: false,
        }
    }
}

impl Header {
    pub fn open_requests(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(|request| request.is_open())
    }

    pub fn shutting_down(&self) -> bool {
        self.requests.iter().any(Request::is_shutdown)
    }

    /// Whether the run may spend time on the fleet's store.
    pub fn can_wait(&self) -> bool {
        !self.shutting_down() && self.open_requests().all(Request::can_wait)
    }

    /// Whether a `terminate` request has the verdict `drained`.
    pub fn is_drained_for_good(&self) -> bool {
        self.requests.iter().any(|request| request.is_drained() && request.kind() == Some(Kind::Terminate))
    }

    pub fn end_retirement(&mut self) {
        (self.retired, self.retired_earlier) = (false, false);
    }

    /// Whether a boot may put the machine back to work after `request` has passed. Its gate then has to ask again.
    pub fn withholds_pass_from(&self, request: &Request) -> bool {
        let is_reboot = |it: &Request| it.goes_regardless() && it.notice.kind == Kind::Reboot && !it.notice.is_past;
        let newest_shutdown = self.requests.iter().rfind(|it| it.is_shutdown());
        let is_in_doubt = newest_shutdown.is_some_and(|it| it.kind() == Some(Kind::Unknown));
        // No boot undoes a `terminate`, but the services start again.
        let wants_machine_out = request.is_drained() && request.kind() >= Some(Kind::Stop);
        let is_rebooting = self.power_begun == Some(PowerAction::Reboot) || self.requests.iter().any(is_reboot);
        wants_machine_out && (is_in_doubt || is_rebooting)
    }

    /// What reports and answers show of it, apart from the passing of time.
    pub fn as_reported(&self) -> impl PartialEq {
        let ended = match self.phase {
            Phase::Ended { age, .. } => Some(age),
            _ => None,
        };
        let gates = self.requests.iter().filter(|request| request.gate.is_some());
        let gates: Vec<_> =
            gates.map(|it| (it.ids(), it.ending(), it.awaits_confirmation(), self.withholds_pass_from(it))).collect();
        (
            std::mem::discriminant(&self.phase),
            self.phase.state(),
            ended,
            &self.summary,
            self.origin.in_earlier_boot,
            gates,
        )
    }
}
