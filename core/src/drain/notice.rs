//! A notice: a message that the machine is going away, from a person, a gate, a cloud or systemd.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Moment, StepRules};
use crate::protocol::Kind;

/// Why the machine is going, which decides whether a failed drain can keep it.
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
    /// Whether the machine goes even if the drain fails.
    pub fn goes_regardless(self) -> bool {
        self != Self::Asked
    }

    pub fn is_shutdown(self) -> bool {
        matches!(self, Self::ShutdownDelay | Self::StopPhase)
    }
}

/// What a notice is about, in the same words on every cloud.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NoticeType {
    /// A person or a gate asked.
    Request,
    Shutdown,
    /// The cloud takes back a spot or preemptible machine.
    Spot,
    /// The cloud advises that it may soon do so.
    Rebalance,
    ScaleIn,
    Maintenance,
}

impl std::fmt::Display for NoticeType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// How the agent takes the machine down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PowerAction {
    Poweroff,
    Reboot,
}

impl PowerAction {
    /// Whether a shutdown of `kind` can be the one that this action began.
    pub fn may_look_like(self, kind: Kind) -> bool {
        kind == Kind::Unknown || (kind == Kind::Reboot) == (self == Self::Reboot)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// Who sent it: `logind`, `guard`, `drain`, `gate`, `aws` and so on.
    pub trigger: String,
    /// Identifies it among its trigger's notices: a cloud's `SOURCE/ID`, or the id that a gate gives itself.
    pub event: String,
    /// How many events that are over had the same name. Some clouds give theirs no id.
    #[serde(default)]
    pub recurrence: u32,
    /// The event has begun and is no longer listed, so one that is listed under its name is another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_past: bool,
    /// The event's time as its cloud gave it. Unlike `limit`, it stays the same when the machine's clock is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due_at: Option<Timestamp>,
    /// Set if a cloud sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloud_type: Option<NoticeType>,
    pub cause: Cause,
    pub kind: Kind,
    /// When the machine goes, or this way of holding it ends.
    pub limit: Option<Moment>,
    /// The event is planned for `limit`, so the drain starts only when it has to.
    pub planned: bool,
    /// The cloud will not call the event off, so it stands even if it is no longer listed.
    #[serde(default)]
    pub certain: bool,
    /// The whole cluster is going.
    pub teardown: bool,
    /// The name of a step that the asker lets go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skip_step: Option<String>,
    /// The id of the gate request to answer.
    pub request: Option<String>,
    /// How long that gate gets to confirm that it is still there.
    #[serde(default)]
    pub confirm_within: Duration,
    /// What to do once drained.
    pub then: Option<PowerAction>,
}

impl Notice {
    pub fn new(trigger: &str, cause: Cause, kind: Kind) -> Self {
        Self {
            trigger: trigger.to_owned(),
            event: String::new(),
            recurrence: 0,
            is_past: false,
            due_at: None,
            cloud_type: None,
            cause,
            kind,
            limit: None,
            planned: false,
            certain: false,
            teardown: false,
            skip_step: None,
            request: None,
            confirm_within: Duration::ZERO,
            then: None,
        }
    }

    pub fn is(&self, trigger: &str, event: &str) -> bool {
        self.trigger == trigger && self.event == event
    }

    pub fn notice_type(&self) -> NoticeType {
        self.cloud_type.unwrap_or(if self.cause.is_shutdown() { NoticeType::Shutdown } else { NoticeType::Request })
    }

    /// Whether a cloud's watcher sent it.
    pub fn is_from_cloud(&self) -> bool {
        self.request.is_none() && !self.event.is_empty()
    }

    /// The id of its event, if that is one of `source`.
    pub fn id_within(&self, trigger: &str, source: &str) -> Option<&str> {
        self.event.strip_prefix(source)?.strip_prefix('/').filter(|_| self.trigger == trigger)
    }

    /// Whether both come from one asker and ask for the same steps.
    pub fn repeats(&self, other: &Self) -> bool {
        self.is(&other.trigger, &other.event)
            && (self.cause, self.kind, self.teardown) == (other.cause, other.kind, other.teardown)
            && (&self.skip_step, self.recurrence) == (&other.skip_step, other.recurrence)
    }

    /// Whether it shows that the `earlier` shutdown is not what happens: it is a reboot in place of a stop, or the reverse.
    ///
    /// The stop phase outranks logind's delay, which has yet to begin anything.
    pub fn replaces_shutdown(&self, earlier: &Self) -> bool {
        let kinds = [self.kind, earlier.kind];
        let is_other_way = kinds.contains(&Kind::Reboot) && kinds.iter().any(|kind| *kind >= Kind::Stop);
        let outranks = self.cause == earlier.cause || self.cause == Cause::StopPhase;
        self.cause.is_shutdown() && earlier.cause.is_shutdown() && outranks && is_other_way
    }

    pub fn wants(&self, step: &StepRules) -> bool {
        step.is_wanted(self.kind, self.teardown) && !self.skips(step)
    }

    pub fn skips(&self, step: &StepRules) -> bool {
        self.skip_step.as_ref().is_some_and(|name| step.is_named(name))
    }
}
