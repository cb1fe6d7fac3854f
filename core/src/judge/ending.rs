//! The verdicts that follow from the machine's power or from time, and what the gate leaves behind.

use std::time::Duration;

use jiff::Timestamp;

use super::{Console, Contact, Goal, Judge, Phase, PowerState, Settings, Verdict};
use crate::protocol::{Action, Answer, Note, NoteStage};

/// What a gate does about the note when it ends.
#[derive(Debug, Clone, PartialEq)]
pub enum Closing {
    /// The machine may yet power off, or the note is as good as it can be.
    Leave,
    Write(Note),
    /// The machine stays on or the note is void, so the note and the receipt go.
    Erase,
}

impl Judge {
    pub(super) fn by_power(&self) -> Option<Verdict> {
        let (power, goal) = (self.power(), self.settings.goal);
        if power == Some(PowerState::Gone) {
            return Some(Verdict::Gone);
        }
        if goal == Goal::Locate && (power.is_some() || !self.settings.sees_power) {
            return Some(Verdict::Status(power, None));
        }
        if self.uses_record() && self.machine.record_at.is_none() {
            return None;
        }
        // A missing console only hastens a pass. Any other verdict waits until the cloud says that the machine is off.
        if self.machine.console == Console::GuestIsOff
            && let Some(pass) = self.last_pass()
        {
            return Some(Verdict::DrainedAndOff(pass));
        }
        self.view.read_at?;
        let last = || self.last_reports().into_iter().next();
        match power {
            _ if self.phase == Phase::Reading => Some(Verdict::Status(power, last())),
            Some(PowerState::Off) => {
                Some(self.last_pass().map_or_else(|| Verdict::Off(last()), Verdict::DrainedAndOff))
            }
            _ => None,
        }
    }

    /// What is known of the machine's last state. The agent's answer to this gate outranks whatever else lies in the
    /// mailbox. A receipt or a note may be later than either, since an answer that contradicts one makes it void.
    fn last_reports(&self) -> Vec<Answer> {
        let stands = |pass: &Answer| self.view.contradiction.as_ref().is_none_or(|it| pass.is_later_than(it));
        let of_others = self.view.last.as_ref().filter(|last| !self.is_pass(last) || stands(last));
        let read = self.report().or(of_others).cloned();
        read.into_iter().chain(self.traces.proof(self.occasion())).collect()
    }

    pub(super) fn last_pass(&self) -> Option<Answer> {
        self.last_reports().into_iter().find(|report| self.settings.goal == Goal::Drain && self.is_pass(report))
    }

    /// Whether `report` lets this gate pass. One that names only other askers has to show that this gate's steps ran.
    pub(super) fn is_pass(&self, report: &Answer) -> bool {
        match self.requests.newest_in(report) {
            Some(index) => index >= self.view.first_since_start && report.is_drained_for(self.settings.kind),
            None => self.is_covered_by(report),
        }
    }

    pub(super) fn is_covered_by(&self, report: &Answer) -> bool {
        let Settings { kind, teardown, ref skip_step, .. } = self.settings;
        report.covers(kind, teardown, skip_step.as_deref())
    }

    /// The verdict once the deadline has passed. It waits for one more read of the mailbox, or until that is overdue.
    pub(super) fn by_time(&self, now: Duration) -> Option<Verdict> {
        let deadline = self.deadline();
        let has_reread =
            self.view.read_at >= Some(deadline) && !self.has_power_to_read(now) && !self.has_record_to_read(now);
        let is_about_to_post = self.ids().is_empty() && self.power().is_some();
        let must_reread = self.contact != Contact::None || self.phase == Phase::Reading || is_about_to_post;
        let grace = if must_reread { self.settings.round_trip } else { self.settings.pace };
        if !has_reread && now < deadline.saturating_add(grace) {
            return None;
        }
        Some(match self.contact {
            _ if self.power() == Some(PowerState::Off) => Verdict::Unreachable,
            Contact::Answered if self.action() == Some(Action::Poweroff) => Verdict::StillOn,
            _ if self.is_stopping() => Verdict::Stopping,
            Contact::Answered => Verdict::Late(self.report().cloned()),
            Contact::Delivered if self.view.has_seen_agent => Verdict::Late(None),
            Contact::Delivered if has_reread && !self.machine.has_lost_request => Verdict::Silent,
            Contact::Delivered | Contact::None => Verdict::Unreachable,
        })
    }

    pub fn closing(&self, verdict: &Verdict, wall_clock: Timestamp) -> Closing {
        let may_erase = matches!(self.settings.goal, Goal::Drain | Goal::Cancel) && self.traces.exist();
        match verdict {
            Verdict::DrainedAndOff(report) => {
                let stage = self.traces.valid_note(self.occasion()).map(|note| note.stage);
                let is_new = stage.map_or(self.is_named_in(report), |stage| stage < NoteStage::Off);
                if is_new && self.traces.record.started.is_some() {
                    Closing::Write(self.make_note(NoteStage::Off, report, wall_clock))
                } else {
                    Closing::Leave
                }
            }
            Verdict::Drained(_) | Verdict::Restored(_) | Verdict::Silent if may_erase => Closing::Erase,
            Verdict::Failed(_) if may_erase && !self.is_stopping() => Closing::Erase,
            _ if may_erase && self.traces.is_contradicted() => Closing::Erase,
            _ => Closing::Leave,
        }
    }
}
