//! Follows the agent's answers.

use std::time::Duration;

use super::{Console, Contact, Goal, Judge, MOST_FRESH_STARTS, Phase, PowerState, Record, Verdict};
use crate::protocol::{Action, Answer, AnswerState};

/// The longest that a read of a healthy mailbox takes.
const SLOWEST_READ: Duration = Duration::from_secs(2);
/// The longest between two reports in a store, where an agent that is at work writes every 10 s.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);

impl Judge {
    /// Takes all that the mailbox shows, in the order written.
    pub fn read(&mut self, answers: &[Answer], now: Duration) {
        if matches!(self.phase, Phase::Done(_)) {
            return;
        }
        let own: Vec<_> =
            answers.iter().filter_map(|answer| Some((self.requests.newest_in(answer)?, answer))).collect();
        if !own.is_empty() {
            self.contact = Contact::Answered;
        }
        let at_first = self.view.last_at_first_read.get_or_insert_with(|| answers.last().cloned());
        self.view.has_seen_agent |= answers.last().is_some_and(|last| Some(last) != at_first.as_ref());
        let last_set = last_set(answers);
        self.note_contradiction(&last_set, answers.last(), now);
        let naming = last_set.iter().find(|report| self.is_named_in(report));
        self.view.read_at = Some(now);
        let gap = now.saturating_sub(std::mem::replace(&mut self.view.in_touch_at, now));
        self.note_gap(gap, SLOWEST_READ + 10 * self.settings.pace);
        self.machine.console = Console::Present;
        match naming.or(last_set.first()) {
            Some(last) => self.view.last = Some((*last).clone()),
            None => self.read_nothing(),
        }
        if !last_set.is_empty() {
            self.traces.compare_with(&last_set, self.occasion());
        }
        if !last_set.is_empty() && last_set.iter().all(|report| report.state != AnswerState::Drained) {
            self.machine.was_asked_off = false;
        }

        let newer = self.newer_report(&own);
        let left_out = self.settings.goal == Goal::Drain && naming.is_none();
        match (last_set.first(), newer) {
            (Some(last), _) if left_out && (newer.is_some() || self.view.own.is_some()) => {
                let latest = newer.map(|(_, report)| report).or(self.report());
                let was_queued = latest.is_some_and(|report| report.state == AnswerState::Waiting);
                self.view.own = None;
                self.view.first_valid = self.ids().len();
                if last.of > Some(last_set.len() as u64) {
                    // This gate's report may be one of those that the mailbox does not show. Asking makes it the last.
                    self.schedule.post_at = Some(now);
                } else {
                    // The machine has started again, the request was dropped, or another run has begun.
                    self.start_afresh(was_queued, now);
                }
            }
            (_, Some((index, report))) => {
                self.view.own = Some((index, report.clone()));
                let silence = now.saturating_sub(std::mem::replace(&mut self.view.reported_at, now));
                if !self.settings.sees_power {
                    self.note_gap(silence, LONGEST_SILENCE);
                }
                match self.settings.goal {
                    Goal::Drain if index < self.view.first_since_doubt && report.state == AnswerState::Drained => {}
                    Goal::Drain if self.may_be_outdated(report) => {
                        self.view.doubts += 1;
                        (self.view.has_had_gap, self.view.first_since_doubt) = (false, self.ids().len());
                        self.ask(Action::Drain, now, self.settings.ack_timeout);
                    }
                    Goal::Drain => self.follow_drain(index, report, now),
                    Goal::Cancel => self.follow_cancel(report, now),
                    Goal::Probe | Goal::Status | Goal::Locate => {}
                }
            }
            (_, None) => {}
        }
        for (index, reply) in own.into_iter().filter(|(_, answer)| answer.state.is_reply()) {
            self.take_reply(index, reply, now);
        }
    }

    /// Takes answers that cannot give a pass, since they may be from an earlier boot or lag behind. Unless they are
    /// known to be older, the last of them still void a note or a report that they contradict.
    pub fn read_doubtful(&mut self, answers: &[Answer], now: Duration) {
        let last_set = last_set(answers);
        let Some(last) = last_set.first().copied().or(answers.last()) else { return };
        let known = self.report().or(self.view.last.as_ref()).cloned();
        if known.as_ref().is_some_and(|known| !last.is_later_than(known) && !answers.contains(known)) {
            return;
        }
        self.note_contradiction(&last_set, answers.last(), now);
        if last_set.is_empty() {
            return;
        }
        self.traces.compare_with(&last_set, self.occasion());
        let Some(known) = known else { return };
        let upholds = |it: &&Answer| match (self.is_named_in(&known), known.state) {
            (true, AnswerState::Drained) => self.is_named_in(it) && it.state == AnswerState::Drained,
            (true, _) => self.is_named_in(it),
            (false, _) => !self.is_pass(&known) || self.is_pass(it),
        };
        if !last_set.iter().any(upholds) {
            self.found_new_boot(now);
        }
    }

    /// Remembers how late the machine was seen not to be drained for this gate.
    fn note_contradiction(&mut self, last_set: &[&Answer], last_answer: Option<&Answer>, now: Duration) {
        let against = match (last_set.first(), last_answer) {
            (Some(last), _) if last.of > Some(last_set.len() as u64) => None,
            (Some(last), _) => last_set.iter().all(|it| !self.is_pass(it)).then_some(*last),
            // In a mailbox with room for one answer, a reply hides the report.
            (None, reply) => reply.filter(|it| !self.is_covered_by(&it.shown_work())),
        };
        let Some(against) = against else { return };
        if against.state.is_reply() && self.last_pass().is_some() {
            self.found_new_boot(now);
        }
        against.keep_as_latest(&mut self.view.contradiction);
    }

    /// The mailbox shows no report. The last one stands only if a shutdown has pushed it out or taken the console away.
    pub(super) fn read_nothing(&mut self) {
        if self.machine.stopping_since.is_none() {
            self.view.last = None;
        }
    }

    /// The newest report among `own`, if it is newer than the one that is known.
    fn newer_report<'a>(&self, own: &[(usize, &'a Answer)]) -> Option<(usize, &'a Answer)> {
        // `seq` starts again if the agent loses its state, but an answer to a later id is always the later answer.
        let known = self.view.own.as_ref().map(|(index, report)| (*index, report.seq));
        own.iter()
            .copied()
            .filter(|(index, answer)| !answer.state.is_reply() && *index >= self.view.first_valid)
            .max_by_key(|(index, report)| (*index, report.seq))
            .filter(|(index, report)| Some((*index, report.seq)) > known)
    }

    /// Whether `report` would end the gate, though it follows a gap in which an agent that is cut off may have undone its
    /// drain. What was held up on its way arrives in order, so reports in between prove nothing.
    fn may_be_outdated(&self, report: &Answer) -> bool {
        self.view.has_had_gap && report.is_drained_for(self.settings.kind) && !self.powers_off() && self.seems_on()
    }

    /// The `limit` doubles with each doubt, so that a mailbox that is only slow still gives a pass.
    fn note_gap(&mut self, gap: Duration, limit: Duration) {
        self.view.has_had_gap |= gap > limit.saturating_mul(2u32.saturating_pow(self.view.doubts));
    }

    /// Takes the time by which the wall clock has run ahead of the gate's since the last call, as in a suspend.
    pub fn note_sleep(&mut self, slept: Duration) {
        self.view.has_had_gap |= slept > SLOWEST_READ;
    }

    /// Whether the gate waits for the agent to confirm a `drained` that may be outdated.
    pub fn doubts_pass(&self) -> bool {
        let is_asking = matches!(self.phase, Phase::Asking { action: Action::Drain, .. });
        is_asking && self.report().is_some_and(|report| report.is_drained_for(self.settings.kind))
    }

    fn follow_drain(&mut self, index: usize, report: &Answer, now: Duration) {
        use AnswerState::{Cancelled, Failed, Restored, TimedOut};
        if matches!(report.state, Failed | TimedOut | Cancelled | Restored) {
            return self.finish(Verdict::Failed(report.clone()));
        }
        if report.is_drained_for(self.settings.kind) {
            return self.follow_drained(index, report, now);
        }
        // An agent that is stuck past its deadline cannot put the end off by saying so.
        if self.phase != Phase::Draining || report.left > Some(0) {
            self.schedule.deadline = self.deadline_of(report, now);
        }
        if report.state == AnswerState::Waiting {
            self.fresh_starts.queue_deadline.get_or_insert(self.schedule.deadline);
        }
        let reopened = self.action() == Some(Action::Poweroff);
        self.phase = Phase::Draining;
        // Two gates that confirm at once overwrite each other, so the repeat of an unanswered confirmation stays due.
        let is_unconfirmed = report.state == AnswerState::Waiting && index + 1 < self.ids().len();
        if !is_unconfirmed || self.schedule.post_at.is_none() {
            self.schedule.post_at = Some(now + 3 * self.settings.round_trip);
        }
        if reopened {
            self.count_fresh_start();
        }
    }

    fn follow_drained(&mut self, index: usize, report: &Answer, now: Duration) {
        match (self.powers_off(), &self.phase) {
            // `by_power` has the verdict, now or once the shutdown is over.
            (false, _) if self.power() == Some(PowerState::Off) || self.has_begun_to_stop() => {}
            (false, _) => self.finish(Verdict::Drained(report.clone())),
            (true, Phase::Asking { action: Action::Poweroff, first }) if index < *first => {}
            (true, Phase::Asking { action: Action::Poweroff, .. } | Phase::PoweringOff) => {
                self.phase = Phase::PoweringOff;
                if index + 1 == self.ids().len() {
                    self.schedule.post_at = None;
                }
            }
            (true, _) => {
                self.ask(Action::Poweroff, now, self.settings.off_timeout);
                // A receipt that the gate has missed is best found while the agent can still be asked again.
                let may_have_missed = self.fresh_starts.count > 0 || self.traces.record == Record::default();
                self.machine.record_at.take_if(|_| may_have_missed);
            }
        }
    }

    fn follow_cancel(&mut self, report: &Answer, now: Duration) {
        match report.state {
            AnswerState::Restored => self.finish(Verdict::Restored(Some(report.clone()))),
            AnswerState::Cancelled | AnswerState::Unknown if report.left.is_some() => {
                if self.phase != Phase::Undoing || report.left > Some(0) {
                    self.schedule.deadline = self.deadline_of(report, now);
                }
                self.phase = Phase::Undoing;
                // Asking again could cancel somebody else's drain.
                self.schedule.post_at = None;
            }
            _ => self.finish(Verdict::Failed(report.clone())),
        }
    }

    fn take_reply(&mut self, index: usize, reply: &Answer, now: Duration) {
        let is_awaited = matches!(self.phase, Phase::Asking { first, .. } if index >= first);
        match (reply.state, self.settings.goal) {
            // The agent wants to know that the gate is still there. The deadline stays, so this cannot go on for ever.
            (AnswerState::Ignored, _) if index + 1 == self.ids().len() => {
                self.requests.challenged(reply.after);
                self.schedule.post_at = Some(now);
            }
            _ if !is_awaited => {}
            (AnswerState::Ready, Goal::Probe) => self.finish(Verdict::Ready(reply.clone())),
            // There was no run to cancel.
            (AnswerState::Ready, Goal::Cancel) => self.finish(Verdict::Restored(None)),
            (AnswerState::Refused, _) => self.finish(Verdict::Failed(reply.clone())),
            _ => {}
        }
    }

    fn ask(&mut self, action: Action, now: Duration, limit: Duration) {
        self.phase = Phase::Asking { action, first: self.ids().len() };
        self.schedule.post_at = Some(now);
        self.schedule.deadline = now.saturating_add(limit);
    }

    pub(super) fn start_afresh(&mut self, was_queued: bool, now: Duration) {
        self.ask(Action::Drain, now, self.settings.ack_timeout);
        self.machine.record_at = None;
        let is_free = was_queued && now < *self.fresh_starts.queue_deadline.get_or_insert(self.schedule.deadline);
        if !is_free {
            self.count_fresh_start();
        }
    }

    fn count_fresh_start(&mut self) {
        self.fresh_starts.count += 1;
        if self.fresh_starts.count > MOST_FRESH_STARTS {
            self.finish(Verdict::Late(self.view.last.clone()));
        }
    }

    fn finish(&mut self, verdict: Verdict) {
        self.phase = Phase::Done(Box::new(verdict));
    }

    /// The agent's own deadline, and time for its last answer to arrive.
    fn deadline_of(&self, report: &Answer, now: Duration) -> Duration {
        let left = Duration::from_secs(report.left.unwrap_or_default());
        now.saturating_add(left).saturating_add(self.settings.round_trip)
    }
}

/// The reports that the agent last sent together, as far as the mailbox shows them, the last one first.
fn last_set(answers: &[Answer]) -> Vec<&Answer> {
    let mut reports = answers.iter().rev().filter(|answer| !answer.state.is_reply());
    let Some(last) = reports.next() else { return Vec::new() };
    let mut set = vec![last];
    let mut previous = last.seq;
    for report in reports {
        if report.of != last.of || report.seq >= previous || last.seq - report.seq >= last.of.unwrap_or(1) {
            break;
        }
        previous = report.seq;
        set.push(report);
    }
    set
}
