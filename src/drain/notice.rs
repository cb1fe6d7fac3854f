//! Word that the machine is going away.

use serde::{Deserialize, Serialize};

use super::Moment;
use crate::protocol::Kind;

/// How much say the drain has in the machine's going.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A person or a gate asked, or a cloud advised it. If the drain fails, the machine stays.
    Asked,
    /// The machine will go, but its remover waits for an answer, as a lifecycle hook does.
    Held,
    /// The machine goes whatever the drain does, as in a spot reclaim.
    Removal,
    /// logind is delaying a shutdown.
    ShutdownDelay,
    /// systemd is stopping units, and the guard holds the rest.
    StopPhase,
}

impl Cause {
    pub fn is_shutdown(self) -> bool {
        matches!(self, Self::ShutdownDelay | Self::StopPhase)
    }
}

/// How the agent takes the machine down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Power {
    Poweroff,
    Reboot,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// Who tells: `logind`, `guard`, `cli`, `gate`, `aws` and so on.
    pub trigger: String,
    /// Tells one trigger's notices apart, so that one can be updated or withdrawn.
    pub event: String,
    pub cause: Cause,
    pub kind: Kind,
    /// When the machine goes, or this way of holding it ends.
    pub limit: Option<Moment>,
    /// The event is planned for `limit`, so the drain starts only when it has to.
    pub planned: bool,
    /// The whole cluster is going.
    pub teardown: bool,
    /// The id of the gate request to answer.
    pub request: Option<String>,
    /// What to do once drained.
    pub then: Option<Power>,
}

impl Notice {
    pub fn new(trigger: &str, cause: Cause, kind: Kind) -> Self {
        Self {
            trigger: trigger.to_owned(),
            event: String::new(),
            cause,
            kind,
            limit: None,
            planned: false,
            teardown: false,
            request: None,
            then: None,
        }
    }

    pub fn is(&self, trigger: &str, event: &str) -> bool {
        self.trigger == trigger && self.event == event
    }
}
