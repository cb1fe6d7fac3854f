//! The note that a gate leaves beside its request, so that a later gate knows how far the machine had come.
//!
//! An agent goes silent as its machine shuts down, and a cloud may not show the answers of a machine that is off.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Answer, AnswerState, Kind, VERSION};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NoteStage {
    /// The gate has made an `Offer`. This proves nothing without the agent's receipt.
    Offered,
    /// The gate has read `drained`, and asks for the power-off.
    Drained,
    /// The gate has seen the drained machine off.
    Off,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub v: u32,
    pub stage: NoteStage,
    /// When it was written, by the gate's clock.
    pub at: Timestamp,
    /// The machine's last start, as the cloud gave it. After another start the note is void.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Timestamp>,
    /// This and the rest say what the drain covers, as in an `Answer`.
    pub kind: Kind,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub teardown: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lacks: Vec<Kind>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skipped: Option<String>,
}

impl Note {
    /// The name of the note among a server's metadata or tags, where a dot is allowed.
    pub const KEY: &str = "lameduck.note";

    /// One line of ASCII JSON, well under 255 characters.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// `None` for anything but a note of this version.
    pub fn decode(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok().filter(|note: &Self| note.v == VERSION)
    }

    /// The `drained` that it records, if it records one.
    pub fn answer(&self) -> Option<Answer> {
        (self.stage >= NoteStage::Drained).then(|| Answer {
            kind: Some(self.kind),
            teardown: self.teardown,
            lacks: self.lacks.clone(),
            skipped: self.skipped.clone(),
            ..Answer::new(AnswerState::Drained)
        })
    }

    /// The receipt by which an agent voids this note, if none of its `answers` bears the note out.
    pub fn refutation(&self, answers: &[Answer]) -> Option<Answer> {
        let is_upheld = answers.iter().any(|answer| answer.covers(self.kind, self.teardown, self.skipped.as_deref()));
        let last = answers.iter().rfind(|answer| !answer.state.is_reply() && answer.state != AnswerState::Drained);
        let state = last.map_or(AnswerState::Idle, |answer| answer.state);
        let is_refuted = self.stage == NoteStage::Drained && !is_upheld;
        is_refuted.then(|| Answer::new(state))
    }
}
