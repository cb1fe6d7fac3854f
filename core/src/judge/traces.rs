//! What a gate's note and an agent's receipt prove, and when they are void.

use std::time::Duration;

use jiff::Timestamp;

use super::{Receipt, Record};
use crate::protocol::{Answer, AnswerState, Kind, Note, NoteStage};

/// The note and the receipt, as this gate last read or wrote them.
#[derive(Debug, Clone, Default)]
pub struct Traces {
    pub note: Option<Note>,
    pub record: Record,
    /// A note that the agent's answers have contradicted. It may still lie in the mailbox.
    void: Option<Note>,
}

/// The moment that traces are judged for.
#[derive(Debug, Clone, Copy)]
pub struct Occasion {
    pub now: Timestamp,
    pub is_off: bool,
    /// The longest that a power-off can take. A machine that outlived a note by more did not go off because of it.
    pub longest_stop: Duration,
}

impl Traces {
    /// The note, unless it is void: contradicted, from before a start, or too old to explain a power-off.
    pub fn valid_note(&self, occasion: Occasion) -> Option<&Note> {
        let note = self.note.as_ref().filter(|_| !self.is_contradicted())?;
        let has_restarted = matches!((note.start, self.record.started), (Some(then), Some(now)) if then != now);
        let end = if occasion.is_off { self.record.stopped.unwrap_or(occasion.now) } else { occasion.now };
        let age = Duration::try_from(end.duration_since(note.at)).unwrap_or_default();
        let was_seen_off = occasion.is_off && note.stage == NoteStage::Off;
        let is_in_time = was_seen_off || age <= occasion.longest_stop;
        (is_in_time && !has_restarted && self.refutation().is_none()).then_some(note)
    }

    /// The agent's receipt, if it says something other than `drained`.
    pub fn refutation(&self) -> Option<&Answer> {
        self.receipt().filter(|receipt| receipt.state != AnswerState::Drained)
    }

    pub fn is_contradicted(&self) -> bool {
        self.note.is_some() && self.note == self.void
    }

    pub fn receipt(&self) -> Option<&Answer> {
        match &self.record.receipt {
            Receipt::Written(answer) => Some(answer),
            Receipt::Empty | Receipt::Unavailable => None,
        }
    }

    /// The `drained` that was to be followed by a power-off.
    ///
    /// A receipt has no date, so it counts only beside the note of an offer, which is made when there is no receipt.
    pub fn claim(&self, occasion: Occasion) -> Option<Answer> {
        self.valid_note(occasion)?.answer().or_else(|| self.receipt().cloned())
    }

    /// The claim, if it may pass a machine: the cloud must show that it has not been started since.
    pub fn proof(&self, occasion: Occasion) -> Option<Answer> {
        let is_same_start = self.note.as_ref().is_some_and(|it| it.start.is_some() && it.start == self.record.started);
        self.claim(occasion).filter(|_| is_same_start)
    }

    /// Voids the note if the agent's last `reports`, read later than these traces, show less than it claims.
    pub fn compare_with(&mut self, reports: &[&Answer], occasion: Occasion) {
        let is_upheld = |claim: &Answer| {
            let kind = claim.kind.unwrap_or(Kind::Unknown);
            reports.iter().any(|report| report.covers(kind, claim.teardown, claim.skipped.as_deref()))
        };
        if self.claim(occasion).is_some_and(|claim| !is_upheld(&claim)) {
            self.void_note();
        }
    }

    pub fn void_note(&mut self) {
        self.void.clone_from(&self.note);
    }

    pub fn wrote(&mut self, note: Note) {
        self.note = Some(note);
        self.void = None;
    }

    pub fn erased(&mut self) {
        self.note = None;
        if self.receipt().is_some() {
            self.record.receipt = Receipt::Empty;
        }
    }

    pub fn exist(&self) -> bool {
        self.note.is_some() || self.receipt().is_some()
    }
}
