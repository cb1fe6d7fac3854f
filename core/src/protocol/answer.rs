//! What an agent sends back through a mailbox: a report cut down to what a gate needs.

use std::fmt::{self, Write};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Kind, Report, RunState, VERSION};
use crate::text;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AnswerState {
    /// No run since the machine started.
    #[default]
    Idle,
    Waiting,
    Draining,
    Drained,
    Failed,
    TimedOut,
    Cancelled,
    Restored,
    /// The reply to a probe.
    Ready,
    /// The request cannot be carried out; `detail` says why.
    Refused,
    /// The request was there before the agent, or is older than another. A fresh one will be taken.
    Ignored,
    /// A state of a later release.
    #[serde(other)]
    Unknown,
}

impl AnswerState {
    /// Whether this is a reply to one request, as opposed to the state of a run.
    pub fn is_reply(self) -> bool {
        matches!(self, Self::Ready | Self::Refused | Self::Ignored)
    }
}

impl From<RunState> for AnswerState {
    fn from(state: RunState) -> Self {
        match state {
            RunState::Waiting => Self::Waiting,
            RunState::Draining => Self::Draining,
            RunState::Drained => Self::Drained,
            RunState::Failed => Self::Failed,
            RunState::TimedOut => Self::TimedOut,
            RunState::Cancelled => Self::Cancelled,
            RunState::Restored => Self::Restored,
        }
    }
}

impl fmt::Display for AnswerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a probe learns.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub version: String,
    /// The digest of the config.
    pub config: String,
    pub steps: usize,
    /// The longest that the steps can take, in seconds.
    pub worst_case: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub v: u32,
    /// The ids of the requests that this answers, oldest first. Empty for a run that no gate has joined.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub to: Vec<String>,
    /// When the agent's saved state began, in milliseconds. Without a run, when the agent started. 0.1.0 sends none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<u64>,
    /// Rises with every answer of an `epoch`, repeats included.
    pub seq: u64,
    pub state: AnswerState,
    /// A reply has this, `teardown`, `lacks` and `skipped` from the run's `drained`, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub trigger: String,
    /// The step that is running, or else the one to blame.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub step: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// With a failure: the last lines that `step` printed. They travel beside the answer, as `lines::encode_output`
    /// writes them.
    #[serde(skip)]
    pub output: Vec<String>,
    /// Seconds to the run's deadline. Absent once nothing is running or waiting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left: Option<u64>,
    /// With `ready`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub facts: Option<Facts>,
    /// With `ignored`: the newest `at` that the agent has seen, so that a gate with a slow clock can pass it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<Timestamp>,
    /// With `drained`: a `skip_on_teardown` step was left out, so it counts only for a teardown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub teardown: bool,
    /// With `drained`: kinds below `kind` that have a step of their own which was not run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lacks: Vec<Kind>,
    /// With `drained`: this step was left out for a gate's `--skip-step`, so it counts only for such a gate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skipped: Option<String>,
    /// With `drained`: seconds since the oldest step was done, or was last found to hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub age: Option<u64>,
    /// Set if askers have different verdicts: the number of answers, with consecutive `seq`, that were sent together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub of: Option<u64>,
    /// The machine is shutting down, so the agent is about to go silent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopping: bool,
    /// Whether the machine is out of service, if `state` suggests the opposite. Read it with `is_out`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub out: Option<bool>,
}

impl Answer {
    /// The name of the answer among a server's metadata or tags, where a dot is allowed.
    pub const KEY: &str = "lameduck.report";
    /// The most that OpenStack and AWS allow in one such value.
    pub const SHORT: usize = 255;

    pub fn new(state: AnswerState) -> Self {
        Self { v: VERSION, state, ..Self::default() }
    }

    pub fn of(report: &Report) -> Self {
        let step = report.current_step();
        let detail = step.map(|step| &step.detail).filter(|detail| !detail.is_empty()).unwrap_or(&report.detail);
        Self {
            kind: Some(report.kind),
            trigger: report.trigger.clone(),
            step: step.map(|step| step.name.clone()).unwrap_or_default(),
            detail: detail.clone(),
            left: report.ended.is_none().then_some(report.seconds_left.ceil() as u64),
            ..Self::new(report.state.into())
        }
    }

    /// Whether it was sent after `other`.
    pub fn is_later_than(&self, other: &Self) -> bool {
        let (epoch, of_other) = self.epoch.zip(other.epoch).unwrap_or_default();
        (epoch, self.seq) > (of_other, other.seq)
    }

    /// Puts it in `latest`, unless that has a later one.
    pub fn keep_as_latest(&self, latest: &mut Option<Self>) {
        if latest.as_ref().is_none_or(|known| self.is_later_than(known)) {
            *latest = Some(self.clone());
        }
    }

    /// The `drained` that a reply stands for. It has no kind if the machine is not drained.
    pub fn shown_work(&self) -> Self {
        Self { state: AnswerState::Drained, ..self.clone() }
    }

    /// Copies what `drained` covers.
    pub fn with_work_of(self, drained: &Self) -> Self {
        let Self { kind, teardown, lacks, skipped, .. } = drained.clone();
        Self { kind, teardown, lacks, skipped, ..self }
    }

    /// Whether it is a pass for an asker that it does not name.
    pub fn covers(&self, kind: Kind, teardown: bool, skip_step: Option<&str>) -> bool {
        let lacks_a_step =
            self.lacks.contains(&kind) || self.skipped.as_deref().is_some_and(|it| Some(it) != skip_step);
        self.is_drained_for(kind) && !lacks_a_step && (teardown || !self.teardown)
    }

    /// Whether it is a pass for an asker of `kind` that it names.
    pub fn is_drained_for(&self, kind: Kind) -> bool {
        self.state == AnswerState::Drained && self.kind >= Some(kind)
    }

    /// Whether a drain has taken the machine out of service, wholly or in part.
    pub fn is_out(&self) -> bool {
        self.out.unwrap_or(!matches!(self.state, AnswerState::Idle | AnswerState::Waiting | AnswerState::Restored))
    }

    /// Whether the machine was shutting down when this was sent. 0.1.0 shows that only by what started the run.
    pub fn is_stopping(&self) -> bool {
        let is_called_off = matches!(self.state, AnswerState::Cancelled | AnswerState::Restored);
        self.stopping || (matches!(self.trigger.as_str(), "logind" | "guard") && !is_called_off)
    }

    /// The state and its reason on one printable line: `draining: app: 3 sessions left`.
    pub fn summary(&self) -> String {
        let state = self.state.to_string();
        let remark =
            if self.state == AnswerState::Idle && self.is_out() { "out of service since before its boot" } else { "" };
        let parts: Vec<&str> =
            [&*state, remark, &self.step, &self.detail].into_iter().filter(|part| !part.is_empty()).collect();
        text::one_line(&parts.join(": "), 500)
    }

    /// One line of ASCII JSON of at most `limit` characters, which is `SHORT` or more.
    pub fn encode(&self, limit: usize) -> String {
        let mut answer = self.clone();
        answer.step = text::one_line(&self.step, 64);
        answer.detail = text::one_line(&self.detail, limit);
        loop {
            let json = ascii_json(&answer);
            if json.len() <= limit || !answer.shorten(json.len() - limit) {
                return json;
            }
        }
    }

    /// Drops or cuts the field that a gate needs least. Returns false if nothing is left to drop.
    fn shorten(&mut self, excess: usize) -> bool {
        // An escaped character takes up to 12 places.
        let cut =
            |text: &mut String| *text = text::one_line(text, text.chars().count().saturating_sub(excess.div_ceil(12)));
        if !self.trigger.is_empty() {
            self.trigger.clear();
        } else if self.detail.chars().count() > 40 {
            cut(&mut self.detail);
        } else if self.to.len() > 2 {
            self.to.remove(0);
        } else if self.detail.chars().count() > 1 {
            cut(&mut self.detail);
        } else if self.step.chars().count() > 1 {
            cut(&mut self.step);
        } else if self.state.is_reply() && self.kind.is_some() {
            *self = self.clone().with_work_of(&Self::default());
        } else {
            return self.epoch.take().is_some();
        }
        true
    }

    /// `None` for anything but a whole answer of this version.
    pub fn decode(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok().filter(|answer: &Self| answer.v == VERSION)
    }
}

/// `value` as JSON in printable ASCII, since consoles replace or drop every other byte.
pub(super) fn ascii_json(value: &impl Serialize) -> String {
    let mut ascii = String::new();
    for character in serde_json::to_string(value).unwrap_or_default().chars() {
        if matches!(character, ' '..='~') {
            ascii.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(ascii, "\\u{unit:04x}");
            }
        }
    }
    ascii
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_form_keeps_the_verdict_the_step_and_the_newest_ids() {
        let answer = Answer {
            to: (0..6).map(|index| format!("{index:016}")).collect(),
            seq: u64::MAX,
            kind: Some(Kind::Terminate),
            step: "hand-over".into(),
            detail: "🦆\"é".repeat(300),
            ..Answer::new(AnswerState::Failed)
        };
        let json = answer.encode(Answer::SHORT);
        assert!(json.len() <= Answer::SHORT && json.is_ascii(), "{json}");
        let read = Answer::decode(&json).unwrap();
        assert_eq!((read.state, &*read.step, &*read.to), (AnswerState::Failed, "hand-over", &answer.to[4..]));
        assert!(read.detail.starts_with("🦆\"é") && read.detail.ends_with('…'));
    }

    #[test]
    fn a_later_release_is_understood_as_far_as_it_can_be() {
        let answer = Answer::decode(r#"{"v":1,"seq":1,"state":"pondering","mood":"calm"}"#).unwrap();
        assert_eq!(answer.state, AnswerState::Unknown);
        assert_eq!(Answer::decode(r#"{"v":2,"seq":1,"state":"drained"}"#), None);
    }
}
