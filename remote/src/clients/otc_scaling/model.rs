//! The objects in the Auto Scaling API's replies. States are strings, so that an unknown one does not fail the parse.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Group {
    #[serde(rename = "scaling_group_id")]
    pub id: String,
    #[serde(rename = "scaling_group_name")]
    pub name: String,
    #[serde(rename = "scaling_group_status")]
    pub status: String,
    #[serde(rename = "scaling_configuration_id")]
    pub configuration: Option<String>,
    #[serde(flatten)]
    pub size: Size,
    pub is_scaling: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Size {
    #[serde(rename = "min_instance_number")]
    pub min: usize,
    #[serde(rename = "desire_instance_number")]
    pub desired: usize,
    #[serde(rename = "max_instance_number")]
    pub max: usize,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Instance {
    /// The server's id. A machine that is still being created may have none.
    #[serde(rename = "instance_id")]
    pub id: Option<String>,
    #[serde(rename = "instance_name")]
    pub name: Option<String>,
    #[serde(rename = "life_cycle_state")]
    pub state: String,
    #[serde(rename = "health_status")]
    pub health: Option<String>,
    #[serde(rename = "scaling_configuration_id")]
    pub configuration: Option<String>,
    #[serde(rename = "protect_from_scaling_down", default)]
    pub protected: bool,
    /// When it joined the group, in a form that sorts as text.
    #[serde(rename = "create_time")]
    pub added_at: Option<String>,
}

impl Instance {
    pub fn label(&self) -> &str {
        self.name.as_deref().or(self.id.as_deref()).unwrap_or("a new machine")
    }

    /// Whether the machine was added to the group and not created by it. The group never deletes such a machine.
    pub fn was_added_by_hand(&self) -> bool {
        self.configuration.as_ref().is_none_or(String::is_empty)
    }

    pub fn is_in_service(&self) -> bool {
        self.state == "INSERVICE"
    }

    pub fn is_leaving(&self) -> bool {
        self.state.starts_with("REMOVING")
    }

    pub fn is_healthy(&self) -> bool {
        self.is_in_service() && self.health.as_deref() == Some("NORMAL")
    }

    pub fn is_faulty(&self) -> bool {
        self.health.as_deref() == Some("ERROR")
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct Hook {
    #[serde(rename = "lifecycle_hook_name")]
    pub name: String,
    #[serde(rename = "lifecycle_hook_type")]
    kind: String,
    default_timeout: u32,
    default_result: Option<String>,
}

impl Hook {
    pub fn is_for_removal(&self) -> bool {
        self.kind == "INSTANCE_TERMINATING"
    }

    /// Whether a timeout counts as `CONTINUE`. If so, an unanswered hook looks just like a successful drain.
    pub fn continues_by_default(&self) -> bool {
        self.default_result.as_deref() == Some("CONTINUE")
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.default_timeout.into())
    }
}

/// A lifecycle hook that one machine has entered.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct PendingHook {
    #[serde(rename = "instance_id")]
    pub instance: String,
    #[serde(rename = "lifecycle_hook_name")]
    pub hook: String,
    /// Tells it from an earlier wait of the same machine at the same hook.
    #[serde(rename = "lifecycle_action_key")]
    pub key: Option<String>,
    #[serde(rename = "lifecycle_hook_status")]
    status: String,
    timeout: Option<String>,
}

impl PendingHook {
    pub fn is_hanging(&self) -> bool {
        self.status == "HANGING"
    }

    pub fn is_abandoned(&self) -> bool {
        self.status == "ABANDON"
    }

    /// When the hook times out. It is parsed only here, so that an invalid time does not hide the pending hook.
    pub fn end(&self) -> Option<Timestamp> {
        self.timeout.as_ref()?.parse().ok()
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct Activity {
    pub id: String,
    status: String,
    pub description: Option<String>,
}

impl Activity {
    pub fn has_failed(&self) -> bool {
        self.status == "FAIL"
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct Tag {
    pub key: String,
    pub value: Option<String>,
}
