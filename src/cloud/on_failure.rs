use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::protocol::RunState;
use crate::runner::Snapshot;

/// What a cloud that waits for the machine is told when the drain fails.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "CloudOnFailure")]
pub enum OnFailure {
    /// Let the machine go at once.
    #[default]
    Release,
    /// Say nothing, so that the machine stays until the cloud's own time is up.
    Hold,
}

impl OnFailure {
    /// Whether the run has ended in a way that lets `trigger` release the machine now.
    pub fn releases(self, snapshot: &Snapshot, trigger: &str) -> bool {
        snapshot.verdict_for(trigger).is_some_and(|report| match report.state {
            RunState::Drained => true,
            RunState::Failed | RunState::TimedOut => self == Self::Release,
            RunState::Waiting | RunState::Draining | RunState::Cancelled | RunState::Restored => false,
        })
    }
}
