//! Which call the gate makes next, and what it posts.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    Console, Contact, Goal, Judge, MOST_OPTIONAL_TRIES, Next, Phase, PowerState, READ_CYCLE, Receipt, Verdict,
};
use crate::protocol::{Action, Answer, Note, NoteStage, Request, VERSION};

/// The longest drain, in seconds, after which the agent may power off unasked. A gate that is stopped later than this
/// leaves the machine on.
const SHORT_DRAIN: u64 = 10;

impl Judge {
    pub fn next(&mut self, now: Duration) -> Next {
        if let Phase::Done(verdict) = &self.phase {
            return Next::Done(Verdict::clone(verdict));
        }
        self.follow_shutdown(now);
        if let Some(verdict) = self.by_power().or_else(|| self.by_time(now)) {
            return Next::Done(verdict);
        }
        self.schedule.calls_since_post = self.schedule.calls_since_post.wrapping_add(1);
        let urgent = self.urgent_call(now);
        self.schedule.is_urgent = urgent.is_some();
        urgent.unwrap_or_else(|| self.routine_read())
    }

    /// Whether the call that `next` has just given follows from a change, and is not a poll.
    pub fn is_urgent(&self) -> bool {
        self.schedule.is_urgent
    }

    /// The machine is read before anything is posted, so that an earlier gate's traces are seen and not overwritten.
    fn urgent_call(&self, now: Duration) -> Option<Next> {
        let is_overdue = now >= self.deadline() && self.contact != Contact::None;
        let is_rare_read = self.schedule.calls_since_post.is_multiple_of(READ_CYCLE);
        let seems_off = self.power() == Some(PowerState::Off) || self.machine.console == Console::MissingWithoutReboot;
        if self.has_power_to_read(now) || self.machine.console == Console::Missing {
            Some(Next::ReadPower)
        } else if self.has_record_to_read(now) {
            Some(Next::ReadRecord)
        } else if seems_off || (is_overdue && !is_rare_read) {
            Some(Next::ReadAnswers)
        } else if self.has_void_traces() {
            Some(Next::Erase)
        } else if let Some(due) = self.schedule.post_at.filter(|at| *at <= now) {
            // An offer's note names the machine's last start, and a start may be why nobody has answered.
            let needs_record = self.is_unanswered() && self.can_offer() && self.machine.record_at < Some(due);
            if needs_record { Some(Next::ReadRecord) } else { self.action().map(Next::Post) }
        } else {
            None
        }
    }

    fn routine_read(&self) -> Next {
        let place_in_cycle = self.schedule.calls_since_post % READ_CYCLE;
        let power_is_next = match (self.is_stopping(), self.settings.console_shows_power) {
            (false, _) => place_in_cycle == 0,
            (true, true) => place_in_cycle == 1,
            (true, false) => place_in_cycle != 0,
        };
        if self.settings.sees_power && power_is_next { Next::ReadPower } else { Next::ReadAnswers }
    }

    /// Whether a read that was last made `at` has to be made before a verdict. Silence is judged on fresh reads only.
    fn is_due(&self, at: Option<Duration>, now: Duration) -> bool {
        let deadline = self.deadline();
        at.is_none_or(|at| self.is_unanswered() && at < deadline && deadline <= now)
    }

    pub(super) fn has_power_to_read(&self, now: Duration) -> bool {
        let observed_at = self.machine.observed.as_ref().map(|(_, at)| *at);
        self.settings.sees_power && (self.machine.is_outdated || self.is_due(observed_at, now))
    }

    pub(super) fn has_record_to_read(&self, now: Duration) -> bool {
        self.uses_record() && self.is_due(self.machine.record_at, now)
    }

    pub(super) fn uses_record(&self) -> bool {
        match self.settings.goal {
            Goal::Drain | Goal::Cancel => self.settings.sees_power,
            Goal::Status => self.power() == Some(PowerState::Off),
            Goal::Probe | Goal::Locate => false,
        }
    }

    /// A void note is erased at once: a later gate might not see what contradicts it.
    fn has_void_traces(&self) -> bool {
        let may_write = matches!(self.settings.goal, Goal::Drain | Goal::Cancel);
        let is_void = self.traces.exist() && self.traces.valid_note(self.occasion()).is_none();
        may_write && is_void && self.schedule.failed_erases < MOST_OPTIONAL_TRIES
    }

    pub fn erased(&mut self, succeeded: bool) {
        if succeeded {
            self.traces.erased();
            self.schedule.failed_erases = 0;
        } else {
            self.schedule.failed_erases += 1;
        }
    }

    /// The request for `Next::Post`. `id` must be fresh. Its `at` never goes back, whatever `wall_clock` does.
    pub fn request(&mut self, action: Action, id: String, wall_clock: Timestamp) -> Request {
        let offers = self.can_offer();
        let has_claim = self.traces.claim(self.occasion()).is_some();
        self.note = match (action, self.report()) {
            (Action::Poweroff, Some(report)) => Some(self.make_note(NoteStage::Drained, report, wall_clock)),
            _ if offers && !has_claim => Some(self.make_note(NoteStage::Offered, &Answer::default(), wall_clock)),
            _ => None,
        };
        let request = self.requests.make(action, id, wall_clock, &self.settings);
        Request { off_within: offers.then_some(SHORT_DRAIN), ..request }
    }

    /// The note to write with the newest request, and no later than it.
    pub fn note(&self) -> Option<&Note> {
        self.note.as_ref()
    }

    /// An offer is made only where a later gate could prove the drain from the receipt, and only until it is answered.
    fn can_offer(&self) -> bool {
        let record = &self.traces.record;
        let is_asking = matches!(self.phase, Phase::Asking { action: Action::Drain, .. });
        is_asking && self.powers_off() && record.receipt == Receipt::Empty && record.started.is_some()
    }

    /// A note for a `report` that passes this gate, and so covers at least what this gate wants.
    pub(super) fn make_note(&self, stage: NoteStage, report: &Answer, wall_clock: Timestamp) -> Note {
        let kind = self.settings.kind;
        // An answer names a missing step by one asker's reason, which may be another gate's.
        let lacks_a_step = report.teardown || report.skipped.is_some();
        // An agent of 0.1.0 gives no age, and does not say what a teardown has left out.
        let may_lack_a_step = lacks_a_step || report.age.is_none();
        Note {
            v: VERSION,
            stage,
            at: Timestamp::from_second(wall_clock.as_second()).unwrap_or(wall_clock),
            start: self.traces.record.started,
            kind,
            teardown: may_lack_a_step && self.settings.teardown,
            skipped: self.settings.skip_step.clone().filter(|_| lacks_a_step),
            lacks: report.lacks.iter().copied().filter(|lacking| *lacking < kind).collect(),
        }
    }

    /// The newest request was sent. One that was not `delivered` may have arrived all the same, so it counts too.
    pub fn posted(&mut self, delivered: bool, now: Duration) {
        self.schedule.calls_since_post = 0;
        if !delivered {
            self.machine.is_outdated = true;
            return;
        }
        if let Some(note) = &self.note {
            self.traces.wrote(note.clone());
        }
        if self.contact == Contact::None {
            self.contact = Contact::Delivered;
            self.schedule.deadline = now.saturating_add(self.settings.ack_timeout);
        }
        self.schedule.post_at = Some(now + self.settings.round_trip);
    }
}
