//! What a gate needs from a cloud or a store.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use lameduck_core::judge::{Observation, PowerState, Record};
use lameduck_core::protocol::{Answer, Note, Request, lines};

use super::CallBudget;

/// How a mailbox behaves.
#[derive(Debug, Clone, Copy)]
pub struct MailboxProperties {
    /// Without this, the gate ends at `drained`, and calls none of the methods that `Mailbox` has a default for.
    pub sees_power: bool,
    /// Whether `Mailbox::answers` may give `Reading::NoConsole`.
    pub console_shows_power: bool,
    /// Whether a write that succeeded can be lost to another writer's.
    pub loses_writes: bool,
    /// The longest that a request and its answer usually take. After that the gate posts again.
    pub round_trip: Duration,
    /// The default of `--ack-timeout`.
    pub ack_timeout: Duration,
    /// Why an agent may not answer here, as the end of "Likely causes: …".
    pub causes_of_silence: &'static str,
}

impl Default for MailboxProperties {
    fn default() -> Self {
        Self {
            sees_power: true,
            console_shows_power: false,
            loses_writes: false,
            round_trip: Duration::from_secs(25),
            ack_timeout: Duration::from_secs(120),
            causes_of_silence: "lameduck is not running on the machine",
        }
    }
}

/// The result of a read of the answers.
#[derive(Clone)]
pub enum Reading {
    /// All that can be read now, whoever they are for, in the order written: see `protocol::lines`.
    Answers(Vec<Answer>),
    /// The `current` answers, and `all` with those that may be from an earlier boot, which can void a pass but not give one.
    Sifted { current: Vec<Answer>, all: Vec<Answer> },
    /// The machine has booted since the answers that were read before: see `lines::BootWatch`.
    NewBoot,
    /// The console could be read before, and is now missing in the way that it is for a guest that is off. The
    /// cloud may still show the agent's last report in another place.
    NoConsole(Option<Box<Answer>>),
    /// The cloud does not show the answers at present, for this reason. That is not the agent's silence.
    Unavailable(&'static str),
}

impl Reading {
    /// The reading of answers that may all be from an earlier boot.
    pub(super) fn doubtful(answers: impl IntoIterator<Item = Answer>) -> Self {
        Self::Sifted { current: Vec::new(), all: answers.into_iter().collect() }
    }

    /// The reading of the part of a console that follows a boot, where there is no other way for answers.
    pub(super) fn of_console(this_boot: &str) -> Self {
        Self::Sifted { current: lines::decode_boot(this_boot, |_| false), all: lines::decode(this_boot) }
    }
}

/// Carries one machine's requests in and its answers out. It makes no decisions.
///
/// A method calls `CallBudget::spend` before each API call, and retries nothing. The gate repeats those whose error is
/// `retry::transient`, and gives up on any other error.
pub trait Mailbox {
    fn properties(&self) -> MailboxProperties;

    fn budget(&self) -> &CallBudget;

    /// Where the machine was looked for, to follow "in" in a message: `region eu-de, project 0a1b`.
    fn place(&self) -> String;

    /// Puts `request` in place of any earlier request. `note`, if there is one, must be written no later than that.
    async fn post(&mut self, request: &Request, note: Option<&Note>) -> Result<()>;

    /// Once `observe` has said `Off`, the last answer decides the verdict. So leave out any that are known to be from
    /// an earlier boot (`lines::BootWatch`), and give none rather than `Reading::Unavailable`.
    async fn answers(&mut self) -> Result<Reading>;

    /// Removes the request if its id is one of `ids`. Another gate's stays.
    async fn withdraw(&mut self, ids: &[String]) -> Result<()>;

    /// Reads the machine. This is the gate's first call.
    async fn observe(&mut self) -> Result<Observation> {
        Ok(Observation::new(PowerState::On, Timestamp::now()))
    }

    async fn record(&mut self) -> Result<Record> {
        Ok(Record::default())
    }

    async fn write_note(&mut self, _: &Note) -> Result<()> {
        Ok(())
    }

    /// Removes the note, and then the receipt. In the other order, a note that the receipt voids could count again.
    async fn erase(&mut self) -> Result<()> {
        Ok(())
    }

    /// The account, project and region in which the machine was looked for. Terraform's state keeps this text, and a
    /// later gate compares it with its own, so its form must never change.
    async fn scope(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether the agent has written anything besides answers since the gate began. Fails if the gate could not see that.
    async fn has_seen_agent(&self) -> Result<bool> {
        Ok(false)
    }

    /// What the cloud calls the machine, if it was asked for by an id and has been found.
    fn cloud_name(&self) -> Option<String> {
        None
    }

    /// Why the agent cannot answer, if the machine's state as last observed explains that. One or two sentences.
    fn obstacle(&self) -> Option<String> {
        None
    }
}
