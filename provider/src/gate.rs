//! The arguments of a `lameduck_gate`. All of them land in state, so none is a credential.

use std::num::NonZeroU32;

use anyhow::{Context, Result, anyhow, ensure};
use lameduck_remote::values::Period;
use serde::Deserialize;
use serde_json::{Map, Value};
use url::Url;

use crate::flags;
use crate::plugin::Values;
use crate::plugin::schema::{Attribute, Block, Type};

pub const TYPE: &str = "lameduck_gate";
/// The one argument whose change replaces the gate, and so drains the machine.
pub const SERVER_ID: &str = "server_id";
/// Where the machine was last found. It is an attribute, since Terraform drops a tainted resource's private state.
pub const PLACE: &str = "place";
/// Set by a delete that has asked for a drain and failed. A plan does not show private state, and a roll has to know.
pub const DRAIN_BEGUN: &str = "drain_begun";

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Gate {
    pub server_id: String,
    #[serde(flatten)]
    pub address: Address,
    pub max_concurrent: Option<NonZeroU32>,
    pub keep: bool,
    enabled: Option<bool>,
    probe: Option<bool>,
    pub ready_url: Option<Url>,
    pub ready_command: Option<Vec<String>>,
    pub ready_timeout: Option<Period>,
    pub place: Option<String>,
    pub drain_begun: bool,
    /// The rest, which are flags of `lameduck gate`.
    #[serde(flatten)]
    pub options: Map<String, Value>,
}

/// How the machine is found.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Address {
    pub mailbox: String,
    pub name: Option<String>,
    pub region: Option<String>,
    pub zone: Option<String>,
    pub project: Option<String>,
    pub group: Option<String>,
}

impl Address {
    pub fn is_store(&self) -> bool {
        ["etcd", "consul"].contains(&self.mailbox.as_str())
    }
}

pub fn schema() -> Block {
    use Type::{Bool, Number, String, Strings};
    let mailboxes = format!("How requests reach the machine: {}", flags::mailboxes().join(", "));
    let mut attributes = vec![
        Attribute::optional(SERVER_ID, String, "The server's `id`. A change drains the old server").required(),
        Attribute::optional("mailbox", String, &mailboxes).required(),
    ];
    attributes.extend(
        [
            ("name", String, "The machine's name in the mailbox, if that is not `server_id`"),
            ("region", String, "The machine's region, if that is not the provider's"),
            ("zone", String, "The machine's zone, if that is not the provider's"),
            ("project", String, "The machine's project, if that is not the provider's"),
            ("group", String, "The group that `max_concurrent` counts in; with etcd and Consul, the fleet's group"),
            ("max_concurrent", Number, "How many machines of the group drain at once. After a failure, none starts"),
            ("keep", Bool, "Drain, leave the machine on, and refuse the delete until a person releases it"),
            ("enabled", Bool, "With false the gate does nothing, and can be removed without touching its server"),
            ("probe", Bool, "With false, the gate is created without waiting for the agent to answer"),
            ("ready_url", String, "The gate is created once a GET of this gives 2xx"),
            ("ready_command", Strings, "The gate is created once this program, run beside Terraform, exits 0"),
            ("ready_timeout", String, "The limit for the probe and the readiness checks together [default: 10m]"),
        ]
        .map(|(name, kind, description)| Attribute::optional(name, kind, description)),
    );
    attributes.push(Attribute::optional(PLACE, String, "Where the last probe found the machine").computed());
    attributes.push(Attribute::optional(DRAIN_BEGUN, Bool, "A delete has asked for a drain, and failed").computed());
    attributes.extend(flags::option_attributes());
    Block { attributes, blocks: Vec::new(), description: "Drains a server before it is deleted".into() }
}

impl Gate {
    /// Checks whatever is known so far.
    pub fn read(values: &Values) -> Result<Self> {
        for (name, value) in &values.known {
            // One at a time, so that an error can name its argument.
            let alone = Value::from_iter([(name.clone(), value.clone())]);
            Self::deserialize(alone).map_err(|error| anyhow!("`{name}`: {error}"))?;
            ensure!(value.as_str().is_none_or(|text| !text.trim().is_empty()), "`{name}` is empty");
        }
        let gate = Self::deserialize(&values.known)?;
        let (mailbox, mailboxes) = (&gate.address.mailbox, flags::mailboxes());
        if values.known.contains_key("mailbox") {
            ensure!(
                mailboxes.contains(mailbox),
                "`mailbox` is {mailbox:?}; it must be one of {}",
                mailboxes.join(", ")
            );
            // If it were ignored, the gate would look in another place, and could take the machine for gone.
            for name in ["region", "zone", "project"].into_iter().filter(|name| values.known.contains_key(*name)) {
                ensure!(flags::has_flag(mailbox, name), "the {mailbox} mailbox takes no `{name}`");
            }
        }
        flags::check_options(&gate.options)?;
        gate.ready_url.as_ref().map(lameduck_remote::net::http::check_scheme).transpose().context("`ready_url`")?;
        ensure!(gate.ready_command.as_ref().is_none_or(|argv| !argv.is_empty()), "`ready_command` names no program");
        Ok(gate)
    }

    /// The machine, as messages name it.
    pub fn name(&self) -> &str {
        self.address.name.as_deref().unwrap_or(&self.server_id)
    }

    /// Whether it is another server's gate, under the fleet name of `other`. A fleet knows a machine only by name.
    pub fn takes_name_of(&self, other: &Self) -> bool {
        let is_same_name = self.address.is_store() && self.address == other.address && self.name() == other.name();
        is_same_name && self.server_id != other.server_id
    }

    /// Whether it names the same machine as `other`, as when an id was unknown in the plan and came out the same.
    pub fn takes_id_of(&self, other: &Self) -> bool {
        self.server_id == other.server_id && self.name() == other.name()
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled != Some(false)
    }

    pub fn probes(&self) -> bool {
        self.is_enabled() && self.probe != Some(false)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(known: Value) -> Result<Gate> {
        Gate::read(&Values { known: serde_json::from_value(known).unwrap(), ..Values::default() })
    }

    #[test]
    fn a_bad_argument_is_named() {
        for (name, value) in [
            ("server_id", json!(" ")),
            ("mailbox", json!("openstak")),
            ("max_concurrent", json!(0)),
            ("max_concurrent", json!(1.5)),
            ("ready_timeout", json!("5M")),
            ("ready_url", json!("ftp://web-1/")),
            ("ready_command", json!([])),
            ("if_off", json!("ignore")),
            ("ack_timeout", json!("soon")),
        ] {
            let error = format!("{:#}", read(json!({ name: value })).unwrap_err());
            assert!(error.contains(&format!("`{name}`")), "{error}");
        }
    }

    #[test]
    fn a_place_that_the_mailbox_would_ignore_is_refused() {
        assert!(read(json!({"mailbox": "openstack", "region": "eu-de"})).is_ok());
        let error = read(json!({"mailbox": "openstack", "project": "shop"})).unwrap_err();
        assert_eq!(error.to_string(), "the openstack mailbox takes no `project`");
    }

    #[test]
    fn flags_of_the_gate_are_kept_apart() {
        let gate = read(json!({"server_id": "a", "mailbox": "openstack", "keep": true, "then": "hold"})).unwrap();
        assert!(gate.keep && gate.probes());
        assert_eq!(Value::Object(gate.options), json!({"then": "hold"}));
    }
}
