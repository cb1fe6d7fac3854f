//! The agent's end of one mailbox: which of a gate's requests count, and which answers to publish.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::request::keep_newest;
use super::{Cause, Event, Moment, Notice, Now, Snapshot};
use crate::protocol::{Action, Answer, AnswerState, Facts, Report, Request, RunState};

const MOST_SEEN: usize = 32;
const MOST_REPLIES: usize = 3;
const LONGEST_CONCERN: usize = 400;
/// A reply to a single request is repeated for this long.
const REPLY_LIFETIME: Duration = Duration::from_secs(60);
/// After this many challenges in a row, a gate is believed even though reads of the mailbox keep failing.
const MOST_CHALLENGES: u32 = 2;

/// How slow a kind of mailbox is.
#[derive(Debug, Clone, Copy)]
pub struct MailboxTiming {
    /// How long a cache may go on serving the mailbox's earlier content.
    cache: Duration,
    /// A request that is older than this when it is read has waited somewhere.
    too_old: Duration,
    /// How long a gate gets to answer a challenge.
    confirm_within: Duration,
}

impl MailboxTiming {
    /// etcd or Consul.
    pub const STORE: Self =
        Self { cache: Duration::ZERO, too_old: Duration::from_secs(10), confirm_within: Duration::from_secs(10) };
    /// A cloud's metadata service. Nova's caches for 15 s.
    pub const METADATA: Self = Self {
        cache: Duration::from_secs(20),
        too_old: Duration::from_secs(60),
        confirm_within: Duration::from_secs(90),
    };
    /// Azure's, where a request and an answer can each take a minute or more to show.
    pub const SLOW_METADATA: Self = Self {
        cache: Duration::from_secs(60),
        too_old: Duration::from_secs(180),
        confirm_within: Duration::from_secs(300),
    };
}

/// The requests that a mailbox has shown. It is saved, so that none is acted on twice.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    seen: Vec<String>,
    newest: Option<Timestamp>,
}

/// What the agent is to do about a read of the mailbox.
#[derive(Debug, Clone, PartialEq)]
pub enum InboxAction {
    /// Reply with `probe_answer`.
    Probe,
    /// Send this to the controller, and reply only if it refuses or has no run to answer with.
    Send(Event),
    /// The request has had its reply, which gives this reason.
    Ignore(&'static str),
}

/// A problem of the agent's, which the answer to a probe names.
#[derive(Debug, Clone, PartialEq)]
pub struct Concern {
    pub text: String,
    /// A drain would fail because of it.
    pub stops_drain: bool,
}

impl Concern {
    pub fn new(text: &str, stops_drain: bool) -> Self {
        Self { text: crate::text::one_line(text, LONGEST_CONCERN), stops_drain }
    }
}

/// Whether the agent would have seen a request as soon as it was posted.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Watch {
    NotBegun,
    Unbroken,
    Broken,
    /// Reads succeed again, but a cache may still hide what was posted during the outage.
    Recovering {
        until: Moment,
    },
}

/// An `ignored` that asked a gate to post again.
#[derive(Debug, Clone, Copy)]
struct Challenge {
    at: Moment,
    /// How many challenges in a row have been for an outage.
    outages: u32,
}

/// What the agent knows of one mailbox.
#[derive(Debug)]
pub struct InboxState {
    timing: MailboxTiming,
    ledger: Ledger,
    watch: Watch,
    was_empty: bool,
    last_challenge: Option<Challenge>,
    /// Answers to single requests, with when each was made.
    replies: Vec<(Moment, Answer)>,
    seq: u64,
    /// The epoch of answers while there is no run.
    idle_epoch: Option<u64>,
}

impl InboxState {
    pub fn new(timing: MailboxTiming, ledger: Ledger) -> Self {
        Self {
            timing,
            ledger,
            watch: Watch::NotBegun,
            was_empty: true,
            last_challenge: None,
            replies: Vec::new(),
            seq: 0,
            idle_epoch: None,
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn read_failed(&mut self) {
        if self.watch != Watch::NotBegun {
            self.watch = Watch::Broken;
        }
    }

    /// Takes what a successful read found. `None` if there is nothing to do.
    pub fn read(&mut self, request: Option<&Request>, run: &Snapshot, now: Now) -> Option<InboxAction> {
        let watch = self.watch;
        self.watch = match watch {
            Watch::Broken => Watch::Recovering { until: now.moment + self.timing.cache },
            Watch::Recovering { until } if now.moment < until => watch,
            _ => Watch::Unbroken,
        };
        let was_empty = std::mem::replace(&mut self.was_empty, request.is_none());
        let Some(request) = request else { return (!was_empty).then_some(InboxAction::Send(Event::MailboxEmptied)) };
        if self.ledger.seen.contains(&request.id) {
            return None;
        }
        let reason = if watch == Watch::NotBegun {
            Some("it was there before the agent started")
        } else if Some(request.at) < self.ledger.newest {
            Some("it is older than an earlier request")
        } else {
            self.reason_to_challenge(request, run, now)
        };
        self.ledger.seen.push(request.id.clone());
        keep_newest(&mut self.ledger.seen, MOST_SEEN);
        self.ledger.newest = self.ledger.newest.max(Some(request.at));
        let Some(reason) = reason else { return Some(self.action_for(request)) };
        self.reply(&request.id, Answer { detail: reason.into(), ..Answer::new(AnswerState::Ignored) }, now.moment);
        Some(InboxAction::Ignore(reason))
    }

    /// Why `request` may have waited, so that its gate may be gone.
    ///
    /// Clocks can differ, so a request that seems old, or is dated ahead, costs its gate a second post and no more.
    fn reason_to_challenge(&mut self, request: &Request, run: &Snapshot, now: Now) -> Option<&'static str> {
        if request.action == Action::Probe {
            return None;
        }
        let recent = self.last_challenge.take().filter(|last| now.moment < last.at + self.timing.confirm_within);
        let outages = recent.map_or(0, |last| last.outages);
        let follows_outage = std::mem::replace(&mut self.watch, Watch::Unbroken) != Watch::Unbroken;
        if follows_outage && outages < MOST_CHALLENGES {
            self.last_challenge = Some(Challenge { at: now.moment, outages: outages + 1 });
            return Some("the agent could not read the mailbox when it was posted");
        }
        // After a stall of the agent, the snapshot can show a challenge that has run out.
        let is_expected =
            recent.is_some() || run.challenges.iter().any(|(gate, limit)| *gate == request.by && now.moment < *limit);
        // A gate of 0.1.0 has no name, and does not say that it has read a challenge.
        let confirms = is_expected && (request.again || request.by.is_empty());
        if now.wall.duration_since(request.at).unsigned_abs() > self.timing.too_old && !confirms {
            self.last_challenge = Some(Challenge { at: now.moment, outages: 0 });
            return Some("its time is not that of the machine's clock");
        }
        None
    }

    fn action_for(&self, request: &Request) -> InboxAction {
        let notice = Notice {
            event: request.by.clone(),
            request: Some(request.id.clone()),
            confirm_within: self.timing.confirm_within,
            teardown: request.teardown,
            skip_step: request.skip_step.clone(),
            ..Notice::new("gate", Cause::Asked, request.kind)
        };
        match request.action {
            Action::Probe => InboxAction::Probe,
            Action::Drain => InboxAction::Send(Event::Notice(notice)),
            Action::Poweroff => InboxAction::Send(Event::PowerOffFor(notice)),
            Action::Cancel if request.only_unfinished => {
                InboxAction::Send(Event::CancelUnfinished { request: notice.request })
            }
            Action::Cancel => InboxAction::Send(Event::Cancel { request: notice.request }),
        }
    }

    pub fn reply(&mut self, id: &str, answer: Answer, now: Moment) {
        self.replies.push((now, Answer { to: vec![id.to_owned()], ..answer }));
        keep_newest(&mut self.replies, MOST_REPLIES);
    }

    /// What to publish now: the state of the run for each asker, and then, `with_replies`, those to single requests.
    pub fn answers(&mut self, run: &Snapshot, with_replies: bool, now: Now) -> Vec<Answer> {
        let (challenges, mut answers): (Vec<Answer>, Vec<Answer>) =
            run.answers.iter().cloned().partition(|answer| answer.state.is_reply());
        if answers.is_empty() {
            answers.push(Answer::new(AnswerState::Idle));
        }
        let drained = answers.iter().find(|it| it.state == AnswerState::Drained).cloned().unwrap_or_default();
        if with_replies || answers.iter().all(|answer| answer.to.is_empty()) {
            let fresh = self.replies.iter().filter(|(made, _)| now.moment.since(*made) < REPLY_LIFETIME);
            let replies = fresh.map(|(_, reply)| reply.clone()).chain(challenges);
            answers.extend(replies.map(|reply| reply.with_work_of(&drained)));
        }
        let elapsed = now.moment.since(run.reported_at).as_secs();
        for answer in &mut answers {
            self.stamp(answer, run, now);
            answer.stopping = run.is_going_down() && !answer.state.is_reply();
            answer.out = Some(run.is_out()).filter(|out| *out != answer.is_out() && !answer.state.is_reply());
            answer.left = answer.left.map(|left| left.saturating_sub(elapsed));
            answer.age = answer.age.map(|age| age.saturating_add(elapsed));
            answer.after = if answer.state == AnswerState::Ignored { self.ledger.newest } else { None };
        }
        answers
    }

    /// Gives an answer that is sent now its place in the order. The report's `seq` keeps rising through a boot, the time
    /// since boot through a crash, and the epoch through the loss of the saved run.
    pub fn stamp(&mut self, answer: &mut Answer, run: &Snapshot, now: Now) {
        let (epoch, changes) = match &run.report {
            Some(report) => (run.slot.first_generation, report.seq),
            None => (*self.idle_epoch.get_or_insert(now.wall.as_millisecond().unsigned_abs()), 0),
        };
        let tenths = now.moment.since(Moment::default()).as_millis() as u64 / 100;
        self.seq = changes.saturating_mul(1_000_000_000).saturating_add(tenths).max(self.seq.saturating_add(1));
        (answer.epoch, answer.seq) = (Some(epoch), self.seq);
    }
}

/// The answer to a probe: `ready`, with any concerns as its detail, or `refused` if a destroy would not drain.
pub fn probe_answer(facts: Facts, concerns: &[Concern], run: &Snapshot) -> Answer {
    let texts =
        |stops_drain: bool| concerns.iter().filter(move |it| it.stops_drain == stops_drain).map(|it| it.text.clone());
    let obstacles: Vec<String> = texts(true).collect();
    if !obstacles.is_empty() {
        return Answer { detail: obstacles.join("; "), ..Answer::new(AnswerState::Refused) };
    }
    let is_of_note = |report: &&Report| run.is_out() || (report.ended.is_none() && report.state != RunState::Restored);
    let out_of_service = run.report.as_deref().filter(is_of_note).map(|report| match report.state {
        RunState::Drained => format!("the machine is left drained for `{}`", report.kind),
        _ if report.ended.is_some() => format!("the machine is left part-way drained ({})", report.summary()),
        _ => format!("a run is under way ({})", report.summary()),
    });
    let remarks: Vec<String> = out_of_service.into_iter().chain(texts(false)).collect();
    Answer { facts: Some(facts), detail: remarks.join("; "), ..Answer::new(AnswerState::Ready) }
}
