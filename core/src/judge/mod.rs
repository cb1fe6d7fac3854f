//! Every rule of the gate: what was seen goes in, and the next call or the verdict comes out.
//!
//! Times are spans since the gate started. `calls` chooses the next call, `answers` follows the agent's answers,
//! `power` follows the machine on its way down, and `ending` gives the verdict.

mod answers;
mod calls;
mod ending;
mod facts;
#[cfg(test)]
mod killed;
mod power;
#[cfg(test)]
mod properties;
mod requests;
#[cfg(test)]
mod tests;
mod traces;
mod verdict;

use std::time::Duration;

pub use ending::Closing;
pub use facts::{Activity, Observation, PowerState, Receipt, Record};
use jiff::Timestamp;
use requests::Requests;
use traces::Traces;
pub use verdict::{Grade, Verdict, Waivers};

use crate::protocol::{Action, Answer, Kind, Note};

/// The gate mostly reads what it waits for, answers or power. One read in this many goes to the other.
const READ_CYCLE: u32 = 4;
/// How often a lost drain is asked for again. Without a limit, a step that crashes the machine would repeat for ever.
const MOST_FRESH_STARTS: u32 = 10;
/// How often the gate tries a call that it can do without: reading the record, or erasing a note.
const MOST_OPTIONAL_TRIES: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Drain,
    Probe,
    Cancel,
    Status,
    /// Find out only whether the machine exists.
    Locate,
}

#[derive(Debug, Clone)]
pub struct Settings {
    pub goal: Goal,
    pub kind: Kind,
    pub teardown: bool,
    /// A step that need not be done.
    pub skip_step: Option<String>,
    /// A cancel leaves a machine that somebody may be removing.
    pub only_unfinished: bool,
    /// Whether the mailbox shows that the machine is off. Such a mailbox also keeps a note.
    pub sees_power: bool,
    /// Whether the console may vanish with the guest, sooner than the cloud says that the machine is off.
    pub console_shows_power: bool,
    /// Whether a write that succeeded can be lost to another writer's.
    pub loses_writes: bool,
    /// The usual time between two calls.
    pub pace: Duration,
    /// The longest that a request and its answer usually take. After that the gate posts again.
    pub round_trip: Duration,
    /// The wait for the first answer.
    pub ack_timeout: Duration,
    /// Whether to ask for a power-off after the drain. It counts only with `sees_power`.
    pub powers_off: bool,
    /// The wait for a power-off, whoever began it.
    pub off_timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "one is made each second, and none is kept")]
pub enum Next {
    /// Post what `Judge::request` makes, together with `Judge::note`, then call `Judge::posted`.
    Post(Action),
    /// Call `Judge::read` or `Judge::found_no_console`, unless the read fails.
    ReadAnswers,
    /// Call `Judge::observe`, unless the read fails.
    ReadPower,
    /// Call `Judge::read_record`.
    ReadRecord,
    /// Remove the note and then the receipt, and call `Judge::erased`.
    Erase,
    Done(Verdict),
}

#[derive(Debug, Clone)]
pub struct Judge {
    settings: Settings,
    phase: Phase,
    requests: Requests,
    contact: Contact,
    view: View,
    machine: Machine,
    traces: Traces,
    /// The note that goes with the newest request.
    note: Option<Note>,
    schedule: Schedule,
    fresh_starts: FreshStarts,
}

#[derive(Debug, Clone, PartialEq)]
enum Phase {
    /// `--status`: nothing is asked.
    Reading,
    /// The agent has not yet taken `action`, which the requests from index `first` on ask for.
    Asking {
        action: Action,
        first: usize,
    },
    /// The drain is queued or running.
    Draining,
    Undoing,
    /// The agent has agreed to power off, and goes silent as the machine shuts down.
    PoweringOff,
    Done(Box<Verdict>),
}

/// How far any request has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Contact {
    None,
    /// The mailbox has taken one.
    Delivered,
    /// The agent has answered one.
    Answered,
}

/// What the gate knows from the agent's answers.
#[derive(Debug, Clone, Default)]
struct View {
    /// When the answers were last read; cleared when the power state changes.
    read_at: Option<Duration>,
    /// The newest report for this gate, with the index of the newest request that it names.
    own: Option<(usize, Answer)>,
    /// Reports for requests before this index are from before the machine's last start, and pass nothing.
    first_since_start: usize,
    /// Reports for requests before this index are from a run that has been lost.
    first_valid: usize,
    /// Of the last reports in the mailbox, the one for this gate, or else the very last.
    last: Option<Answer>,
    /// The latest answer or receipt that was no pass. A `drained` for others counts only after it.
    contradiction: Option<Answer>,
    /// The very last answer at the first read, whoever it was for.
    last_at_first_read: Option<Option<Answer>>,
    /// Another has followed it, so an agent is running.
    has_seen_agent: bool,
    /// When the mailbox last showed its answers, or else when the gate began. What is new in it is no older than that.
    in_touch_at: Duration,
    /// When the last new report for this gate was read, or else when the gate began.
    reported_at: Duration,
    /// Since the last doubt, the gate has been out of touch with the mailbox or the agent, or its computer has slept.
    has_had_gap: bool,
    /// How often a `drained` was too old to pass.
    doubts: u32,
    /// A `drained` for requests before this index may be as old as the last one that was doubted.
    first_since_doubt: usize,
}

/// What the gate knows from the cloud.
#[derive(Debug, Clone, Default)]
struct Machine {
    /// The last observation, and when it was made.
    observed: Option<(Observation, Duration)>,
    /// A post has failed since, which a change of power would explain.
    is_outdated: bool,
    /// The time of the first observation, by the gate's clock.
    first_observed: Option<Timestamp>,
    /// When the record was last read; cleared when it may have changed.
    record_at: Option<Duration>,
    /// How many requests had been made by the last read of the record.
    requests_at_record: usize,
    /// The last start that any record has shown.
    started: Option<Timestamp>,
    console: Console,
    /// An earlier gate's request for a power-off lay in the mailbox, and nothing has contradicted it.
    was_asked_off: bool,
    /// Since when it is known to be shutting down.
    stopping_since: Option<Duration>,
    /// At the last observation, another writer had undone this gate's post.
    has_lost_request: bool,
}

/// The steps from a missing console to a guest that is off. A reboot by the cloud also takes the console away for a
/// moment, so the cloud must be doing no such thing between two reads that both miss it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Console {
    #[default]
    Present,
    Missing,
    MissingWithoutReboot,
    GuestIsOff,
}

#[derive(Debug, Clone, Default)]
struct Schedule {
    post_at: Option<Duration>,
    /// When the gate gives up, if nothing changes.
    deadline: Duration,
    calls_since_post: u32,
    /// Whether the last call that `next` gave should be made without a pause.
    is_urgent: bool,
    failed_record_reads: u32,
    failed_erases: u32,
}

/// How often a drain had to be asked for anew.
#[derive(Debug, Clone, Default)]
struct FreshStarts {
    count: u32,
    /// The deadline of the first wait in a queue. Until then, losing a place in the queue is not counted.
    queue_deadline: Option<Duration>,
}

impl Judge {
    pub fn new(settings: Settings) -> Self {
        let asking = |action| Phase::Asking { action, first: 0 };
        let phase = match settings.goal {
            Goal::Drain => asking(Action::Drain),
            Goal::Cancel => asking(Action::Cancel),
            Goal::Probe => asking(Action::Probe),
            Goal::Status | Goal::Locate => Phase::Reading,
        };
        Self {
            phase,
            requests: Requests::default(),
            contact: Contact::None,
            view: View::default(),
            machine: Machine::default(),
            traces: Traces::default(),
            note: None,
            schedule: Schedule { post_at: Some(Duration::ZERO), deadline: settings.ack_timeout, ..Schedule::default() },
            fresh_starts: FreshStarts::default(),
            settings,
        }
    }

    /// What a post would ask for now.
    fn action(&self) -> Option<Action> {
        match self.phase {
            Phase::Asking { action, .. } => Some(action),
            Phase::Draining => Some(Action::Drain),
            Phase::Undoing => Some(Action::Cancel),
            Phase::PoweringOff => Some(Action::Poweroff),
            Phase::Reading | Phase::Done(_) => None,
        }
    }

    fn is_named_in(&self, answer: &Answer) -> bool {
        self.requests.newest_in(answer).is_some()
    }

    /// The id of every request so far, oldest first.
    pub fn ids(&self) -> &[String] {
        self.requests.ids()
    }

    /// The newest report that answers this gate.
    pub fn report(&self) -> Option<&Answer> {
        self.view.own.as_ref().map(|(_, report)| report)
    }

    /// The last report in the mailbox, whoever it was for.
    pub fn last_read(&self) -> Option<&Answer> {
        self.view.last.as_ref()
    }

    /// Whether a request was delivered, and none has been answered.
    pub fn is_unanswered(&self) -> bool {
        self.contact == Contact::Delivered
    }

    /// Whether the mailbox has taken a request.
    pub fn has_asked(&self) -> bool {
        self.contact != Contact::None
    }

    /// Whether a request is out, and there is no verdict yet.
    pub fn is_under_way(&self) -> bool {
        match self.contact {
            _ if matches!(self.phase, Phase::Done(_)) => false,
            Contact::None => false,
            Contact::Delivered => self.seems_on(),
            Contact::Answered => self.seems_on() || self.power().is_none(),
        }
    }

    /// What the gate is doing, to follow "while".
    pub fn waiting_for(&self) -> &'static str {
        match self.phase {
            Phase::Reading => "reading the last report",
            Phase::Done(_) => "finishing",
            _ if self.is_stopping() => "waiting for the machine to stop its services and power off",
            Phase::Asking { .. } if self.contact == Contact::None => "posting the request",
            Phase::Asking { action: Action::Drain, .. } if self.may_be_withheld() => {
                "waiting for the agent to answer, which it does only after a reboot that is under way or announced"
            }
            Phase::Asking { .. } | Phase::PoweringOff => "waiting for the agent to answer",
            Phase::Draining => "waiting for the drain",
            Phase::Undoing => "waiting for the undo",
        }
    }

    /// Whether the agent has answered this gate before, and now says `drained` without naming it.
    fn may_be_withheld(&self) -> bool {
        let is_for_others = |last: &Answer| last.is_drained_for(self.settings.kind) && !self.is_named_in(last);
        self.contact == Contact::Answered && self.view.last.as_ref().is_some_and(is_for_others)
    }

    /// How much longer the gate will wait if nothing changes.
    pub fn time_left(&self, now: Duration) -> Duration {
        self.deadline().saturating_sub(now)
    }
}
