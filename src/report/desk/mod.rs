//! The agent's side of any mailbox: takes requests, drives the runner, and says what to publish.
//!
//! A cloud supplies only the fetching and the publishing:
//!
//! ```text
//! let desk = Desk::open("aws", &link);
//! tokio::select! {
//!     never = desk.poll("aws requests", interval, async || fetch_the_tag().await) => never,
//!     never = desk.publish("aws console", async |answers| console::write(device, answers).await) => never,
//! }
//! ```

mod ledger;
mod publish;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::watch;

use crate::cloud::poll;
use crate::drain::{Cause, Moment, Notice};
use crate::json_file::JsonFile;
use crate::protocol::{Action, Answer, AnswerState, Facts, Report, Request, RunState};
use crate::retry::Backoff;
use crate::runner::{Link, Snapshot};
use crate::{clock, text};
use ledger::{Admission, Ledger};

/// How long polls come faster after a drain. Neutron's rate limit, where it is on, allows no more.
const EAGER: Duration = Duration::from_secs(4);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const MOST_REPLIES: usize = 3;

pub struct Desk {
    link: Link,
    /// If it is lost, a gate asks again.
    file: Option<JsonFile<Ledger>>,
    ledger: RefCell<Ledger>,
    polled: Cell<bool>,
    /// The last text that was not a request, so that it is logged once.
    malformed: RefCell<String>,
    /// Answers to single requests, with when each was made. Also tells publishers that a request was taken.
    replies: watch::Sender<Vec<(Moment, Answer)>>,
    seq: Cell<u64>,
}

impl Desk {
    /// `name` tells this mailbox's file from another's: `openstack`, `aws`, `fleet`.
    pub fn open(name: &str, link: &Link) -> Self {
        let file = link.state_dir.as_ref().map(|folder| JsonFile::new(folder.join(format!("requests-{name}.json"))));
        let saved = file.as_ref().and_then(JsonFile::load);
        Self {
            link: link.clone(),
            file,
            ledger: RefCell::new(saved.unwrap_or_default()),
            polled: Cell::new(false),
            malformed: RefCell::default(),
            replies: watch::Sender::default(),
            seq: Cell::new(0),
        }
    }

    /// Calls `fetch` every `interval`, with backoff after errors, and takes what it finds. Never returns.
    ///
    /// `part` names it in `status`. Under `lameduck run` nothing is fetched.
    pub async fn poll<T>(
        &self,
        part: &str,
        interval: Duration,
        mut fetch: impl AsyncFnMut() -> Result<Option<String>>,
    ) -> T {
        if self.file.is_none() {
            return std::future::pending().await;
        }
        let backoff = Backoff::new(interval, LONGEST_BACKOFF.max(interval));
        let pace = || if self.expects_poweroff() { interval / 3 } else { interval };
        poll::at_pace(&self.link.health.part(part), backoff, pace, async || {
            self.take(fetch().await?.as_deref()).await;
            Ok("watching for a gate's request".to_owned())
        })
        .await
    }

    /// A gate that has just read `drained` is about to ask again.
    fn expects_poweroff(&self) -> bool {
        let snapshot = self.link.runner.snapshot();
        let drained = |report: &Report| report.state == RunState::Drained && report.request.is_some();
        current(&snapshot).is_some_and(drained) && clock::now().since(snapshot.reported_at) < EAGER
    }

    /// Takes what the mailbox holds, for a cloud that has a loop or a watch of its own.
    ///
    /// Call it after every read that succeeded, with `None` for an empty mailbox, and never after one that failed:
    /// whatever the first call brings is ignored.
    pub async fn take(&self, text: Option<&str>) {
        let first_poll = !self.polled.replace(true);
        let Some(file) = &self.file else { return };
        let Some(request) = text.and_then(|text| self.read(text)) else { return };
        let admission = self.ledger.borrow_mut().admit(&request, first_poll);
        let reply = match admission {
            Admission::Seen => return,
            Admission::FoundAtStart => Some(self.ignore(&request, "it was there before the agent started")),
            Admission::Older => Some(self.ignore(&request, "it is older than an earlier request")),
            Admission::Act => self.act(&request).await.unwrap_or_else(|error| {
                tracing::warn!("refused request {}: {error:#}", request.id);
                Some(Answer { detail: format!("{error:#}"), ..Answer::new(AnswerState::Refused) })
            }),
        };
        let ledger = self.ledger.borrow().clone();
        if let Err(error) = file.save(&ledger).await {
            tracing::warn!("{error:#}");
        }
        self.replies.send_modify(|replies| {
            replies.extend(reply.map(|reply| (clock::now(), Answer { to: vec![request.id], ..reply })));
            replies.drain(..replies.len().saturating_sub(MOST_REPLIES));
        });
    }

    fn read(&self, text: &str) -> Option<Request> {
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

    fn ignore(&self, request: &Request, reason: &str) -> Answer {
        tracing::info!("ignored request {}: {reason}", request.id);
        Answer { detail: reason.into(), after: self.ledger.borrow().newest, ..Answer::new(AnswerState::Ignored) }
    }

    /// Returns a reply, unless the state of the run is the answer.
    async fn act(&self, request: &Request) -> Result<Option<Answer>> {
        let (runner, id) = (&self.link.runner, Some(request.id.clone()));
        tracing::info!("a gate asks: {}", request.encode());
        let snapshot = match request.action {
            Action::Probe => return Ok(Some(self.facts())),
            Action::Drain => {
                let notice = Notice::new("gate", Cause::Asked, request.kind);
                runner.notice(Notice { request: id, teardown: request.teardown, ..notice }).await?
            }
            Action::Poweroff => {
                let drained =
                    current(&runner.snapshot()).is_some_and(|run| Answer::of(run).is_drained_for(request.kind));
                ensure!(drained, "the machine is not drained for `{}`", request.kind);
                runner.power_off(false).await?
            }
            Action::Cancel => runner.cancel(id).await?,
        };
        match current(&snapshot) {
            Some(report) => self.ledger.borrow_mut().join(&request.id, report),
            None if request.action == Action::Cancel => return Ok(Some(self.facts())),
            None => anyhow::bail!("no run was started"),
        }
        Ok(None)
    }

    fn facts(&self) -> Answer {
        let config = self.link.config.borrow();
        let facts = Facts {
            version: env!("CARGO_PKG_VERSION").into(),
            config: config.digest(),
            steps: config.plan.steps.len(),
            worst_case: config.plan.worst_case().as_secs(),
        };
        Answer { facts: Some(facts), ..Answer::new(AnswerState::Ready) }
    }
}

/// The run that describes the machine, which the verdict of an earlier boot does not.
fn current(snapshot: &Snapshot) -> Option<&Report> {
    snapshot.report.as_deref().filter(|report| !report.earlier_boot)
}
