//! What a gate asks of an agent.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Kind, VERSION};

const SIZE_LIMIT: usize = 1024;
const LONGEST_ID: usize = 36;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Report the agent's version and health, and drain nothing.
    Probe,
    Drain,
    /// Power off, if drained.
    Poweroff,
    Cancel,
}

/// What a gate asks of an agent. It contains no commands: all it can do is start, end or undo the machine's own drain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub v: u32,
    pub id: String,
    /// Orders requests among themselves. One that is far from the agent's clock has to be posted again.
    pub at: Timestamp,
    #[serde(rename = "do")]
    pub action: Action,
    #[serde(default = "least_final_power_off")]
    pub kind: Kind,
    #[serde(default)]
    pub teardown: bool,
    /// The name of one step that this gate does not want.
    #[serde(rename = "skip", default, skip_serializing_if = "Option::is_none")]
    pub skip_step: Option<String>,
    /// The same in every request of one gate, so that a repeat is not taken for a new asker. 0.1.0 sends none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub by: String,
    /// The gate has read `ignored` for its last post, so this is no post that has been under way since before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub again: bool,
    /// With `drain`: the agent may power off unasked if it has drained within this many seconds. See `Offer`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub off_within: Option<u64>,
    /// With `cancel`: the agent refuses if somebody may be removing the machine already. 0.1.0 ignores it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_unfinished: bool,
    /// In a store: the id of the one machine that may take it, of those that have the name. 0.1.0 ignores it.
    #[serde(rename = "for", default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
}

fn least_final_power_off() -> Kind {
    Kind::Stop
}

impl Request {
    /// The name of the request among a server's metadata or tags, where a dot is allowed.
    pub const KEY: &str = "lameduck.request";

    /// The longest `skip_step`, as JSON, with which a request, its answer and its note fit a cloud's metadata.
    pub const LONGEST_SKIP_STEP: usize = 64;

    /// One line of JSON, under 255 characters.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn decode(text: &str) -> Result<Self> {
        ensure!(text.len() <= SIZE_LIMIT, "it is longer than {SIZE_LIMIT} bytes");
        let request: Self = serde_json::from_str(text).context("it is not a request")?;
        ensure!(request.v == VERSION, "it has version {}, and this agent knows only {VERSION}", request.v);
        ensure!(is_id(&request.id), "its id is not 1 to {LONGEST_ID} letters, digits, `-` or `_`");
        ensure!(request.by.is_empty() || is_id(&request.by), "its `by` is not an id");
        Ok(request)
    }
}

fn is_id(text: &str) -> bool {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    plain && (1..=LONGEST_ID).contains(&text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAIN: &str =
        r#"{"v":1,"id":"a1","at":"2030-01-01T12:00:00Z","do":"drain","kind":"terminate","teardown":false}"#;

    #[test]
    fn the_documented_form_is_read_and_written() {
        assert_eq!(Request::decode(DRAIN).unwrap().encode(), DRAIN);
    }

    #[test]
    fn a_missing_kind_is_never_terminate_and_new_fields_are_ignored() {
        let request = Request::decode(&DRAIN.replace("kind", "later")).unwrap();
        assert_eq!(request.kind, Kind::Stop);
    }

    #[test]
    fn anything_else_is_refused() {
        let long = "a".repeat(37);
        for (from, to) in
            [(":1", ":2"), ("a1", ""), ("a1", "a 1"), ("a1", &long), ("drain", "run"), ("Z", ""), ("}", "")]
        {
            assert!(Request::decode(&DRAIN.replace(from, to)).is_err(), "{from} as {to}");
        }
    }
}
