//! What a mailbox reads from its cloud for the judge, besides the agent's answers.

use jiff::Timestamp;

use crate::protocol::{Answer, Note, Request};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PowerState {
    /// Anything but the other two: starting, running, paused, shutting down.
    On,
    Off,
    /// The cloud itself says that there is no such machine. A 404 from anything else is an error.
    Gone,
}

/// What the cloud is doing with a machine that is on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// Nothing: it takes the machine to be running.
    Running,
    Stopping,
    /// Anything else, such as a reboot, a migration or a pause.
    Other,
}

/// One read of the machine in its cloud's API.
#[derive(Debug, Clone, PartialEq)]
pub struct Observation {
    pub power: PowerState,
    pub activity: Activity,
    /// The request that lies in the mailbox, whoever posted it.
    pub request: Option<Request>,
    pub note: Option<Note>,
    /// The machine's last start, if the same read shows it.
    pub started: Option<Timestamp>,
    /// When it was read, by the gate's clock.
    pub at: Timestamp,
}

impl Observation {
    /// A machine with an empty mailbox, which the cloud is leaving alone.
    pub fn new(power: PowerState, at: Timestamp) -> Self {
        Self { power, activity: Activity::Running, request: None, note: None, started: None, at }
    }
}

/// The place where an agent with no credentials can leave one answer that outlasts the power-off.
#[derive(Debug, Clone, Default, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a gate keeps one")]
pub enum Receipt {
    /// The cloud has no such place, does not show it, or something else is stored there.
    #[default]
    Unavailable,
    Empty,
    Written(Answer),
}

/// What the cloud has on record about the machine. It changes seldom, and may take several calls to read.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    /// The machine's last start, by the cloud's clock.
    pub started: Option<Timestamp>,
    /// When it stopped after that start, if the cloud says.
    pub stopped: Option<Timestamp>,
    pub receipt: Receipt,
    /// A bare-metal machine must not power itself off, since its cloud would switch it on again.
    pub is_bare_metal: bool,
}
