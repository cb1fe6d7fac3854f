//! The agent's side of any mailbox: carries requests to the core's `InboxState` and the runner, and publishes the answers.
//!
//! A cloud supplies only the fetching and the publishing:
//!
//! ```text
//! let inbox = Inbox::open("aws", &agent, MailboxTiming::METADATA);
//! tokio::select! {
//!     never = inbox.poll("aws requests", interval, async || fetch_the_tag().await) => never,
//!     never = inbox.publish("aws console", async |answers| console.write(answers).await) => never,
//! }
//! ```

mod offer;
mod poll;
mod publish;

use std::cell::RefCell;
use std::time::Duration;

use lameduck_core::drain::{Concern, Event, InboxAction, InboxState, Ledger, MailboxTiming, Notice, probe_answer};
use lameduck_core::protocol::{Action, Answer, AnswerState, Facts, Offer, Request};
use lameduck_core::text;
use tokio::sync::watch;

use crate::host::clock;
use crate::host::json_file::JsonFile;
use crate::runner::AgentHandle;

const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

pub struct Inbox {
    agent: AgentHandle,
    /// This machine's id, in a mailbox that a namesake may share.
    machine: Option<String>,
    /// If it is lost, a gate asks again.
    file: Option<JsonFile<Ledger>>,
    state: RefCell<InboxState>,
    /// The last text that was not a request, so that it is logged once.
    malformed: RefCell<String>,
    /// How many requests have been taken. Publishers watch it.
    taken: watch::Sender<u64>,
    /// The offer in the request that lies in the mailbox, with the notice that the request became.
    offer: RefCell<Option<(Offer, Notice)>>,
}

impl Inbox {
    /// `name` tells this mailbox's file from another's: `openstack`, `aws`, `fleet`.
    pub fn open(name: &str, agent: &AgentHandle, timing: MailboxTiming) -> Self {
        let file = agent.state_dir.as_ref().map(|folder| JsonFile::new(folder.join(format!("requests-{name}.json"))));
        let saved = file.as_ref().and_then(JsonFile::load);
        let state = RefCell::new(InboxState::new(timing, saved.unwrap_or_default()));
        Self {
            agent: agent.clone(),
            machine: None,
            file,
            state,
            malformed: RefCell::default(),
            taken: watch::Sender::default(),
            offer: RefCell::default(),
        }
    }

    /// Refuses requests that name another machine than `id`.
    pub fn only_for(self, id: &str) -> Self {
        Self { machine: Some(id.to_owned()), ..self }
    }

    /// For a mailbox with a loop of its own: call this after every read that failed.
    pub fn read_failed(&self) {
        self.state.borrow_mut().read_failed();
    }

    /// For a mailbox with a loop of its own: call this after every read that succeeded, with `None` if it is empty.
    ///
    /// `try_mailbox` is called for a probe, and returns what is amiss with the mailbox itself.
    pub async fn take(&self, text: Option<&str>, try_mailbox: impl AsyncFnOnce() -> Option<Concern>) {
        let Some(file) = &self.file else { return };
        let request = text.and_then(|text| self.decode(text));
        self.drop_lapsed_offer(request.as_ref());
        let action = self.state.borrow_mut().read(request.as_ref(), &self.agent.runner.snapshot(), clock::both());
        let Some(action) = action else { return };
        let Some(request) = request else {
            if let InboxAction::Send(event) = action {
                // The runner refuses this only when it is stopping.
                let _ = self.agent.runner.send(event).await;
            }
            return;
        };
        if let Some(reply) = self.carry_out(action, &request, try_mailbox).await {
            self.state.borrow_mut().reply(&request.id, reply, clock::now());
        }
        let ledger = self.state.borrow().ledger().clone();
        if let Err(error) = file.save(&ledger).await {
            tracing::warn!("{error:#}");
        }
        self.taken.send_modify(|count| *count += 1);
    }

    /// Waits until the mailbox has shown a request, in this boot or an earlier one.
    pub async fn until_asked(&self) {
        let _ = self.taken.subscribe().wait_for(|_| *self.state.borrow().ledger() != Ledger::default()).await;
    }

    fn decode(&self, text: &str) -> Option<Request> {
        let error = match Request::decode(text) {
            Ok(request) => return Some(request),
            Err(_) if text.trim().is_empty() => return None,
            Err(error) => text::one_line(&format!("{error:#}"), 200),
        };
        if self.malformed.replace(error.clone()) != error {
            tracing::warn!("ignored a malformed request: {error}");
        }
        None
    }

    /// Returns a reply, unless the request has had one or the state of the run is the answer.
    async fn carry_out(
        &self,
        action: InboxAction,
        request: &Request,
        try_mailbox: impl AsyncFnOnce() -> Option<Concern>,
    ) -> Option<Answer> {
        if let InboxAction::Ignore(reason) = action {
            tracing::info!("ignored request {}: {reason}", request.id);
            return None;
        }
        tracing::info!("a gate asks: {}", request.encode());
        if request.machine.is_some() && request.machine != self.machine {
            let detail = "the request is for another machine of this name".to_owned();
            tracing::warn!("refused request {}: {detail}", request.id);
            return Some(Answer { detail, ..Answer::new(AnswerState::Refused) });
        }
        let InboxAction::Send(event) = action else {
            self.agent.health.refresh().await;
            let concerns: Vec<_> = try_mailbox().await.into_iter().chain(self.agent.health.concerns()).collect();
            return Some(probe_answer(self.facts(), &concerns, &self.agent.runner.snapshot()));
        };
        if let Event::Notice(notice) = &event {
            self.keep_offer(request, notice);
        }
        match self.agent.runner.send(event).await {
            Ok(snapshot) => {
                let nothing_to_cancel = request.action == Action::Cancel && snapshot.current_report().is_none();
                nothing_to_cancel.then(|| Answer { facts: Some(self.facts()), ..Answer::new(AnswerState::Ready) })
            }
            Err(error) => {
                tracing::warn!("refused request {}: {error:#}", request.id);
                Some(Answer { detail: format!("{error:#}"), ..Answer::new(AnswerState::Refused) })
            }
        }
    }

    fn facts(&self) -> Facts {
        let config = self.agent.config.borrow();
        Facts {
            version: env!("CARGO_PKG_VERSION").into(),
            config: config.digest.clone(),
            steps: config.plan.steps.len(),
            worst_case: config.plan.worst_case().as_secs(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::json_file::tests::both_formats_open_whole;

    #[tokio::test]
    async fn the_ledger_opens_in_every_format() {
        let first = include_str!("../../tests/formats/requests-1.json");
        both_formats_open_whole::<Ledger>(first, include_str!("../../tests/formats/requests-2.json")).await;
    }
}
