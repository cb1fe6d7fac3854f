//! Every rule of the gate, with no I/O and no clock: what was seen goes in, the next call or the verdict comes out.
//!
//! Times are spans since the gate started.

use std::time::Duration;

use jiff::Timestamp;

use super::{Goal, Options, Power, Then, Traits, Verdict};
use crate::protocol::{Action, Answer, AnswerState, Kind};

/// A probe follows the machine's creation, so it has to outwait the first boot.
const PROBE_ACK_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// Of this many reads, one goes to whichever of power and answers is not being waited for.
const TURNS: u32 = 4;
/// A step that crashes the machine would otherwise be asked for without end.
const MOST_FRESH_STARTS: u32 = 10;

#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "one is made each second, and none is kept")]
pub enum Next {
    Post(Action),
    ReadAnswers,
    ReadPower,
    Done(Verdict),
}

pub struct Judge {
    goal: Goal,
    kind: Kind,
    traits: Traits,
    /// `None` if the gate ends at `drained`.
    off_timeout: Option<Duration>,
    ack_timeout: Duration,
    /// Every id that was posted, oldest first.
    pub ids: Vec<String>,
    /// The agent ignores a request that is older than this.
    pub earliest_at: Option<Timestamp>,
    round: Round,
    /// The newest report that answers one of `ids`, after the index of the newest id that it names.
    best: Option<(usize, Answer)>,
    /// Answers to ids before this index are from a run that is no more.
    first_valid: usize,
    fresh_starts: u32,
    /// The last report in the mailbox, whoever it is for.
    last: Option<Answer>,
    power: Option<Power>,
    /// When the answers were last read; forgotten at news of the power.
    read: Option<Duration>,
    delivered: bool,
    heard: bool,
    deadline: Duration,
    turn: u32,
    verdict: Option<Verdict>,
}

/// The asking for one action, under as many ids as it takes.
struct Round {
    action: Action,
    first_id: usize,
    post_at: Option<Duration>,
    answered: bool,
}

impl Judge {
    pub fn new(goal: Goal, options: &Options, traits: Traits) -> Self {
        let usual_ack = if goal == Goal::Probe { PROBE_ACK_TIMEOUT } else { traits.ack_timeout };
        let ack_timeout = options.ack_timeout.map_or(usual_ack, |period| period.0);
        let action = match goal {
            Goal::Drain => Action::Drain,
            Goal::Cancel => Action::Cancel,
            Goal::Probe | Goal::Status => Action::Probe,
        };
        let post_at = (goal != Goal::Status).then_some(Duration::ZERO);
        Self {
            goal,
            kind: options.kind,
            traits,
            off_timeout: (traits.sees_power && options.then == Then::Poweroff).then_some(options.off_timeout.0),
            ack_timeout,
            ids: Vec::new(),
            earliest_at: None,
            round: Round { action, first_id: 0, post_at, answered: false },
            best: None,
            first_valid: 0,
            fresh_starts: 0,
            last: None,
            power: None,
            read: None,
            delivered: false,
            heard: false,
            deadline: ack_timeout,
            turn: 0,
            verdict: None,
        }
    }

    pub fn next(&mut self, now: Duration) -> Next {
        if let Some(verdict) = self.verdict.clone().or_else(|| self.by_power()).or_else(|| self.by_time(now)) {
            return Next::Done(verdict);
        }
        self.turn = self.turn.wrapping_add(1);
        let post_due = self.round.post_at.is_some_and(|at| at <= now);
        let powering_off = self.round.action == Action::Poweroff;
        // A machine that took the request is most likely on, and the power can wait for its usual turn.
        let awaits_first_answer = self.round.post_at > Some(now) && self.turn < TURNS && now < self.deadline;
        match self.power {
            _ if post_due && self.ids.is_empty() => Next::Post(self.round.action),
            _ if self.has_power_to_read() && !awaits_first_answer => Next::ReadPower,
            Some(Power::Off) => Next::ReadAnswers,
            _ if now >= self.deadline && self.delivered => Next::ReadAnswers,
            _ if post_due => Next::Post(self.round.action),
            _ if self.traits.sees_power && self.turn.is_multiple_of(TURNS) != powering_off => Next::ReadPower,
            _ => Next::ReadAnswers,
        }
    }

    fn has_power_to_read(&self) -> bool {
        self.traits.sees_power && self.power.is_none()
    }

    fn by_power(&self) -> Option<Verdict> {
        match self.power {
            Some(Power::Gone) => Some(Verdict::Gone),
            _ if self.goal == Goal::Status => self.read.map(|_| Verdict::Status(self.power, self.last.clone())),
            Some(Power::Off) => self.read.map(|_| {
                // What the agent told this gate outranks whatever else lies in the mailbox.
                match self.report().or(self.last.as_ref()) {
                    Some(last) if self.goal == Goal::Drain && last.is_drained_for(self.kind) => Verdict::DrainedAndOff,
                    last => Verdict::Off(last.cloned()),
                }
            }),
            _ => None,
        }
    }

    /// Time alone decides nothing until the mailbox has been read once more, or has stayed unreadable.
    fn by_time(&self, now: Duration) -> Option<Verdict> {
        let looked = self.read >= Some(self.deadline) && !self.has_power_to_read();
        let patience =
            if self.delivered || self.goal == Goal::Status { self.traits.round_trip } else { self.traits.pace };
        if !looked && now < self.deadline.saturating_add(patience) {
            return None;
        }
        Some(match (self.heard, self.round.action) {
            (true, Action::Poweroff) => Verdict::StillOn,
            (true, _) => Verdict::Late(self.report().cloned()),
            (false, _) if looked && self.delivered => Verdict::Silent,
            (false, _) => Verdict::Unreachable,
        })
    }

    /// The newest of `ids` was sent. One that was not `delivered` may have arrived all the same, so it counts too.
    pub fn posted(&mut self, delivered: bool, now: Duration) {
        self.turn = 0;
        if !delivered {
            // The machine may have gone, which would explain it.
            self.power = None;
            return;
        }
        if !std::mem::replace(&mut self.delivered, true) && !self.heard {
            self.deadline = now.saturating_add(self.ack_timeout);
        }
        self.round.post_at = Some(now + self.traits.round_trip);
    }

    /// News of the power has the answers read once more, unless they said `drained` a moment ago.
    pub fn saw(&mut self, power: Power, now: Duration) {
        let fresh = self.read.is_some_and(|read| now.saturating_sub(read) < TURNS * self.traits.pace);
        let expected = self.round.action == Action::Poweroff && fresh;
        if self.power.replace(power) != Some(power) && !expected {
            self.read = None;
        }
    }

    pub fn read(&mut self, answers: &[Answer], now: Duration) {
        self.read = Some(now);
        self.last = answers.iter().rfind(|answer| !answer.state.is_reply()).cloned();
        let own: Vec<_> = answers.iter().filter_map(|answer| Some((self.newest_id_in(answer)?, answer))).collect();
        self.heard |= !own.is_empty();

        // `seq` starts again if the agent loses its state, but an answer to a later id is always the later answer.
        let reports = own.iter().filter(|(index, answer)| !answer.state.is_reply() && *index >= self.first_valid);
        let newest = reports.max_by_key(|(index, answer)| (*index, answer.seq));
        let known = self.best.as_ref().map(|(index, answer)| (*index, answer.seq));
        let news = newest.filter(|(index, answer)| Some((*index, answer.seq)) > known);
        let disowned = self.last.as_ref().is_some_and(|last| self.newest_id_in(last).is_none());
        if self.goal == Goal::Drain && disowned && (self.best.is_some() || news.is_some()) {
            // The machine has started again, or another run has begun: what was said before is void.
            (self.best, self.first_valid) = (None, self.ids.len());
            self.begin(Action::Drain, now, self.ack_timeout);
            self.fresh_starts += 1;
            self.verdict = (self.fresh_starts > MOST_FRESH_STARTS).then(|| Verdict::Late(self.last.clone()));
        } else if let Some((index, answer)) = news {
            self.best = Some((*index, (*answer).clone()));
            self.follow(*index, answer, now);
        }
        for (index, reply) in own.into_iter().filter(|(_, answer)| answer.state.is_reply()) {
            self.take_reply(index, reply, now);
        }
    }

    fn newest_id_in(&self, answer: &Answer) -> Option<usize> {
        self.ids.iter().rposition(|id| answer.to.contains(id))
    }

    fn begin(&mut self, action: Action, now: Duration, limit: Duration) {
        self.round = Round { action, first_id: self.ids.len(), post_at: Some(now), answered: false };
        self.deadline = now.saturating_add(limit);
    }

    fn follow(&mut self, index: usize, report: &Answer, now: Duration) {
        use AnswerState::{Cancelled, Failed, Restored, TimedOut, Unknown};
        match (self.goal, report.state) {
            (Goal::Probe | Goal::Status, _) => {}
            (Goal::Cancel, Restored) => self.verdict = Some(Verdict::Restored),
            (Goal::Cancel, Cancelled | Unknown) if report.left.is_some() => {
                // Asking again could cancel somebody else's drain.
                self.round.post_at = None;
                self.round.answered = true;
                let left = Duration::from_secs(report.left.unwrap_or_default());
                self.deadline = now.saturating_add(left).saturating_add(self.traits.round_trip);
            }
            (Goal::Cancel, _) | (Goal::Drain, Failed | TimedOut | Cancelled | Restored) => {
                self.verdict = Some(Verdict::Failed(report.clone()));
            }
            (Goal::Drain, _) if report.is_drained_for(self.kind) => match self.off_timeout {
                None if self.power == Some(Power::Off) => {}
                None => self.verdict = Some(Verdict::Drained),
                Some(limit) if self.round.action != Action::Poweroff => self.begin(Action::Poweroff, now, limit),
                // The agent goes silent from here on, as the machine shuts down.
                Some(_) if index >= self.round.first_id => (self.round.answered, self.round.post_at) = (true, None),
                Some(_) => {}
            },
            (Goal::Drain, _) => {
                if self.round.action == Action::Poweroff {
                    // Another notice has reopened the run.
                    self.begin(Action::Drain, now, Duration::ZERO);
                }
                let left = Duration::from_secs(report.left.unwrap_or_default());
                // An agent that is stuck past its deadline cannot put the end off by saying so.
                if !std::mem::replace(&mut self.round.answered, true) || !left.is_zero() {
                    self.deadline = now.saturating_add(left).saturating_add(self.traits.round_trip);
                }
                self.round.post_at = Some(now + 3 * self.traits.round_trip);
            }
        }
    }

    fn take_reply(&mut self, index: usize, reply: &Answer, now: Duration) {
        if index < self.round.first_id || self.verdict.is_some() {
            return;
        }
        match (reply.state, self.goal) {
            (AnswerState::Ready, Goal::Probe) => self.verdict = Some(Verdict::Ready(reply.clone())),
            // There was no run to cancel.
            (AnswerState::Ready, Goal::Cancel) => self.verdict = Some(Verdict::Restored),
            (AnswerState::Refused, _) if !self.round.answered => self.verdict = Some(Verdict::Failed(reply.clone())),
            (AnswerState::Ignored, _) if index + 1 == self.ids.len() && self.round.post_at.is_some() => {
                self.earliest_at = self.earliest_at.max(reply.after);
                self.round.post_at = Some(now);
            }
            _ => {}
        }
    }

    /// The newest report that answers this gate.
    pub fn report(&self) -> Option<&Answer> {
        self.best.as_ref().map(|(_, answer)| answer)
    }

    /// A request is out, and there is no verdict yet.
    pub fn is_under_way(&self) -> bool {
        self.delivered && self.verdict.is_none() && (self.seems_on() || (self.heard && self.has_power_to_read()))
    }

    /// Whether the machine is known to be running, or cannot be seen.
    pub fn seems_on(&self) -> bool {
        self.power == Some(Power::On) || !self.traits.sees_power
    }

    /// What the gate is doing, to follow "while".
    pub fn waiting_for(&self) -> &'static str {
        match (self.round.action, self.round.answered) {
            _ if self.goal == Goal::Status => "reading the last report",
            (Action::Poweroff, _) => "waiting for the machine to stop its services and power off",
            (Action::Cancel, true) => "waiting for the undo",
            (_, true) => "waiting for the drain",
            (_, false) if self.delivered => "waiting for the agent to answer",
            (_, false) => "posting the request",
        }
    }

    /// How much longer the gate will wait if nothing changes.
    pub fn time_left(&self, now: Duration) -> Duration {
        self.deadline.saturating_sub(now)
    }
}
