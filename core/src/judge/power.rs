//! Follows a machine on its way down: whether it is shutting down, and whether it is off.

use std::time::Duration;

use jiff::Timestamp;

use super::traces::Occasion;
use super::{Activity, Console, Contact, Goal, Judge, MOST_OPTIONAL_TRIES, Observation, Phase, PowerState, Record};
use crate::protocol::{Action, Answer, AnswerState, LONGEST_STOP};

impl Judge {
    /// Records a read of the machine. After a change of power the answers and the record are read again.
    pub fn observe(&mut self, observation: Observation, now: Duration) {
        if self.machine.observed.as_ref().is_none_or(|(last, _)| last.power != observation.power) {
            (self.view.read_at, self.machine.record_at) = (None, None);
        }
        if observation.started.is_some() && observation.started != self.machine.started {
            self.machine.record_at = None;
        }
        if observation.note != self.traces.note {
            // Another gate wrote it, and may know of a later start.
            self.traces.note.clone_from(&observation.note);
            self.machine.record_at = None;
        }
        self.machine.console = match self.machine.console {
            _ if observation.activity == Activity::Other => Console::Present,
            Console::Missing => Console::MissingWithoutReboot,
            other => other,
        };
        if self.machine.first_observed.is_none() {
            self.machine.first_observed = Some(observation.at);
            self.machine.was_asked_off = observation.request.as_ref().is_some_and(|request| {
                let age = Duration::try_from(observation.at.duration_since(request.at)).unwrap_or_default();
                request.action == Action::Poweroff && age <= LONGEST_STOP
            });
        }
        self.repeat_lost_write(&observation, now);
        self.machine.observed = Some((observation, now));
        self.machine.is_outdated = false;
    }

    /// Posts again if the request or its note has vanished. Another gate's request is left until the usual repeat.
    fn repeat_lost_write(&mut self, observation: &Observation, now: Duration) {
        if !self.settings.loses_writes || self.contact == Contact::None {
            return;
        }
        let is_asking = matches!(self.phase, Phase::Asking { .. });
        let is_superseded = |id: &String| self.ids().contains(id) && self.ids().last() != Some(id);
        let lacks_request = observation.request.as_ref().is_none_or(|request| is_superseded(&request.id));
        let stages = [&observation.note, &self.note].map(|note| note.as_ref().map(|note| note.stage));
        let lacks_note = stages[0] < stages[1] && (is_asking || self.phase == Phase::PoweringOff);
        self.machine.has_lost_request = is_asking && lacks_request;
        if self.machine.has_lost_request || lacks_note {
            self.schedule.post_at = Some(now);
        }
    }

    /// Takes the record, or `None` if the read failed. In the end the gate goes on without it, and no note is proof.
    pub fn read_record(&mut self, record: Option<Record>, now: Duration) {
        self.schedule.failed_record_reads += 1;
        if record.is_none() && self.schedule.failed_record_reads < MOST_OPTIONAL_TRIES {
            return;
        }
        let is_bare_metal = self.is_bare_metal();
        let before =
            std::mem::replace(&mut self.traces.record, record.unwrap_or(Record { is_bare_metal, ..Record::default() }));
        if let Some(refutation) = self.traces.refutation() {
            refutation.keep_as_latest(&mut self.view.contradiction);
        }
        if self.traces.refutation().is_some() && before.receipt != self.traces.record.receipt {
            // A receipt has no date, so one that is new to this gate counts as later than all that it has read.
            let has_drained = self.action() == Some(Action::Poweroff)
                || self.report().is_some_and(|report| report.state == AnswerState::Drained);
            self.forget_earlier_boot(if has_drained { self.ids().len() } else { 0 }, now);
        }
        if let Some(start) = self.traces.record.started
            && self.machine.started.replace(start) != Some(start)
        {
            self.forget_earlier_boot(self.requests_before(start), now);
        }
        self.machine.requests_at_record = self.ids().len();
        self.machine.record_at = Some(now);
        self.schedule.failed_record_reads = 0;
    }

    /// How many requests may be from before a `start` that is news. A machine that is on can be asked again, so all of
    /// them count. Only for one that is off must the gate compare its clock with the cloud's.
    fn requests_before(&self, start: Timestamp) -> usize {
        match self.power() {
            Some(PowerState::Off) => self.requests.count_before(start).max(self.machine.requests_at_record),
            _ => self.ids().len(),
        }
    }

    /// The console, which this gate has read before, is missing in the way that it is for a guest that is off.
    pub fn found_no_console(&mut self, now: Duration) {
        self.read_nothing();
        if self.power() == Some(PowerState::Off) {
            self.view.read_at = Some(now);
        }
        match self.machine.console {
            Console::Present => self.machine.console = Console::Missing,
            Console::MissingWithoutReboot => {
                self.machine.console = Console::GuestIsOff;
                self.machine.record_at = None;
            }
            Console::Missing | Console::GuestIsOff => {}
        }
    }

    /// The console shows a boot after the agent's last answer. No cloud records a guest's own reboot.
    pub fn found_new_boot(&mut self, now: Duration) {
        self.traces.void_note();
        self.forget_earlier_boot(self.ids().len(), now);
    }

    /// Forgets what was read before a boot, and the reports for the `requests` that were made before it.
    fn forget_earlier_boot(&mut self, requests: usize, now: Duration) {
        (self.view.last, self.view.read_at) = (None, None);
        if requests <= self.view.first_since_start || self.settings.goal != Goal::Drain {
            return;
        }
        self.view.first_since_start = requests;
        self.view.first_valid = self.view.first_valid.max(requests);
        self.view.own.take_if(|(index, _)| *index < requests);
        if self.view.own.is_none() {
            self.start_afresh(false, now);
        }
    }

    pub(super) fn follow_shutdown(&mut self, now: Duration) {
        if self.is_stopping() {
            self.machine.stopping_since.get_or_insert(now);
        } else if self.seems_on() {
            self.machine.stopping_since = None;
        }
    }

    /// Whether the machine is shutting down, or has been told to. Its agent's silence then means nothing.
    pub fn is_stopping(&self) -> bool {
        let was_told = self.action() == Some(Action::Poweroff)
            || (self.machine.was_asked_off && self.contact != Contact::Answered)
            || self.traces.claim(self.occasion()).is_some();
        self.settings.sees_power && (was_told || self.has_begun_to_stop())
    }

    /// Whether the cloud or the agent says that a shutdown is under way.
    pub(super) fn has_begun_to_stop(&self) -> bool {
        let by_cloud = self.machine.observed.as_ref().is_some_and(|(it, _)| it.activity == Activity::Stopping);
        self.settings.sees_power && (by_cloud || self.view.last.as_ref().is_some_and(Answer::is_stopping))
    }

    /// When the gate gives up. A drain waits out a shutdown, whoever began it.
    pub(super) fn deadline(&self) -> Duration {
        match (self.settings.goal, self.machine.stopping_since) {
            (Goal::Drain, Some(since)) => self.schedule.deadline.max(since.saturating_add(self.settings.off_timeout)),
            _ => self.schedule.deadline,
        }
    }

    /// While the machine is on, a note ages only until this gate's start, so that it cannot expire during the wait.
    pub(super) fn occasion(&self) -> Occasion {
        let is_off = self.power() == Some(PowerState::Off);
        let last_observed = self.machine.observed.as_ref().map(|(observation, _)| observation.at);
        let now = if is_off { last_observed } else { self.machine.first_observed };
        Occasion { now: now.unwrap_or_default(), is_off, longest_stop: self.settings.off_timeout.max(LONGEST_STOP) }
    }

    pub(super) fn power(&self) -> Option<PowerState> {
        let (observation, _) = self.machine.observed.as_ref()?;
        (!self.machine.is_outdated).then_some(observation.power)
    }

    pub(super) fn powers_off(&self) -> bool {
        self.settings.powers_off && self.settings.sees_power && !self.is_bare_metal()
    }

    pub fn is_bare_metal(&self) -> bool {
        self.traces.record.is_bare_metal
    }

    /// Whether the machine is known to be running, or cannot be seen.
    pub fn seems_on(&self) -> bool {
        self.power() == Some(PowerState::On) || !self.settings.sees_power
    }
}
