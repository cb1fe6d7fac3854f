//! `gate gcp`: requests go into an instance's metadata, and answers come from a guest attribute.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use lameduck_core::judge::{Activity, Observation, PowerState, Record};
use lameduck_core::protocol::{Answer, Note, Request, lines, written};
use lameduck_core::text;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until};
use url::Url;

use super::GateTarget;
use crate::clients::gcp::compute::{Compute, Readiness};
use crate::clients::gcp::{REPORT_KEY, REQUEST_KEY};
use crate::gate::{CallBudget, Mailbox, MailboxProperties, Options, Reading};
use crate::retry;
use crate::values::Period;
use crate::variables::Variables;

/// An instance's guest attributes may be queried ten times a minute, so a read waits this many paces.
const PACES_PER_READ: u32 = 7;
/// The metadata key of the note. A key cannot have a dot here.
const NOTE_KEY: &str = "lameduck-note";

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[group(id = "gcp")]
pub struct Gcp {
    /// The instance's name
    #[arg(long, env = "LAMEDUCK_INSTANCE", value_name = "NAME")]
    pub instance: String,
    /// Its zone
    #[arg(long, env = "LAMEDUCK_ZONE")]
    pub zone: String,
    /// Its project's id
    #[arg(long, env = "LAMEDUCK_PROJECT")]
    pub project: String,
    /// The Compute Engine API [default: GOOGLE_COMPUTE_CUSTOM_ENDPOINT, or https://compute.googleapis.com]
    #[arg(long, env = "LAMEDUCK_ENDPOINT_URL", value_name = "URL")]
    pub endpoint_url: Option<Url>,
    /// The average time between two API calls [default: 1s]
    #[arg(long, env = "LAMEDUCK_PACE", value_name = "DURATION")]
    pub pace: Option<Period>,
}

impl GateTarget for Gcp {
    fn name(&self) -> &str {
        &self.instance
    }

    fn address(&self) -> (&'static str, Vec<(&'static str, Option<String>)>) {
        let Self { instance, zone, project, endpoint_url, .. } = self.clone();
        let place = [("instance", instance), ("zone", zone), ("project", project)].map(|(flag, it)| (flag, Some(it)));
        ("gcp", place.into_iter().chain([("endpoint-url", endpoint_url.map(String::from))]).collect())
    }

    async fn open(&self, options: &Options, variables: &Variables) -> Result<impl Mailbox> {
        // Terraform's `id` of an instance is a path, which the API would call an instance that does not exist.
        for (flag, name) in [("--instance", &self.instance), ("--zone", &self.zone), ("--project", &self.project)] {
            ensure!(!name.is_empty() && !name.contains('/'), "{flag} takes a plain name, not {name:?}");
        }
        let compute = Compute::new(self.endpoint_url.as_ref(), &self.project, &self.zone, variables)?;
        // A `server_id` that is no number, such as a path or a name, cannot tell instances apart.
        let id = options.server_id.as_ref().and_then(|id| id.parse().ok());
        let budget = CallBudget::new(self.pace.map_or(Duration::from_secs(1), |pace| pace.0));
        Ok(Instance {
            target: self,
            id,
            compute,
            budget,
            next_read: Instant::now(),
            is_off: false,
            posted: Vec::new(),
            unfinished: RefCell::default(),
            record: Record::default(),
        })
    }
}

struct Instance<'a> {
    target: &'a Gcp,
    /// A replacement may have the same name, but never the same id.
    id: Option<u64>,
    compute: Compute,
    next_read: Instant,
    budget: CallBudget,
    /// This and `record` are from the last read of the instance.
    is_off: bool,
    posted: Vec<String>,
    /// A change of the metadata that was not seen to end. It may yet put the request there.
    unfinished: RefCell<Option<String>>,
    record: Record,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Description {
    #[serde(default)]
    id: String,
    #[serde(default)]
    name: String,
    status: String,
    last_start_timestamp: Option<Timestamp>,
    last_stop_timestamp: Option<Timestamp>,
    metadata: Items,
}

#[derive(Serialize, Deserialize)]
struct Items {
    /// The API refuses a change that was made from an older copy.
    fingerprint: String,
    #[serde(default)]
    items: Vec<Item>,
}

#[derive(Serialize, Deserialize)]
struct Item {
    key: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
struct Operation {
    name: String,
    status: String,
    error: Option<Failures>,
}

#[derive(Deserialize)]
struct Failures {
    errors: Vec<Failure>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    code: String,
    message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GuestAttribute {
    #[serde(default)]
    variable_value: String,
}

impl Items {
    fn get(&self, key: &str) -> Option<&str> {
        self.items.iter().find(|item| item.key == key).map(|item| item.value.as_str())
    }

    fn request(&self) -> Option<Request> {
        Request::decode(self.get(REQUEST_KEY)?).ok()
    }

    /// Sets `key`, or with `None` removes it.
    fn set(&mut self, key: &str, value: Option<String>) {
        self.items.retain(|item| item.key != key);
        self.items.extend(value.map(|value| Item { key: key.to_owned(), value }));
    }
}

impl Instance<'_> {
    /// Sets or removes some keys, and leaves the others as they are.
    async fn change_metadata(&self, changes: Vec<(&str, Option<String>)>) -> Result<()> {
        let mut metadata = self.describe().await?.context("the instance does not exist")?.metadata;
        for (key, value) in changes {
            metadata.set(key, value);
        }
        self.set_metadata(&metadata).await
    }

    async fn describe(&self) -> Result<Option<Description>> {
        self.budget.spend().await;
        let request = self.compute.request(Method::GET, &["instances", &self.target.instance])?;
        let found = self.compute.find::<Description>(request, &format!("/instances/{}", self.target.instance)).await?;
        let is_replacement =
            |found: &Description| matches!((self.id, found.id.parse::<u64>()), (Some(ours), Ok(its)) if ours != its);
        let found = found.filter(|found| !is_replacement(found));
        if found.is_none() {
            self.require_not_renamed().await?;
        }
        Ok(found)
    }

    /// Fails if the instance is found by its id, which a new name does not change.
    async fn require_not_renamed(&self) -> Result<()> {
        let Some(id) = self.id else { return Ok(()) };
        self.budget.spend().await;
        let request = self.compute.request(Method::GET, &["instances", &id.to_string()])?;
        match self.compute.find::<Description>(request, "").await? {
            Some(found) => bail!("the instance with id {id} is now named {}; give the gate that name", found.name),
            None => Ok(()),
        }
    }

    async fn follow(&self, operation: &str) -> Result<Operation> {
        sleep(self.budget.pace()).await;
        self.budget.spend().await;
        self.compute.call(self.compute.request(Method::GET, &["operations", operation])?).await
    }

    /// Waits for the operation, since that is where a missing permission shows.
    async fn set_metadata(&self, metadata: &Items) -> Result<()> {
        let request = self.compute.request(Method::POST, &["instances", &self.target.instance, "setMetadata"])?;
        self.budget.spend().await;
        let mut operation: Operation = self.compute.call(request.json(metadata)).await?;
        while operation.status != "DONE" {
            self.unfinished.replace(Some(operation.name.clone()));
            operation = self.follow(&operation.name).await?;
        }
        self.unfinished.take();
        let Some(failures) = operation.error else { return Ok(()) };
        let Failure { code, message } = failures.errors.into_iter().next().unwrap_or_default();
        let error =
            anyhow!("cannot set the instance's metadata: {}", text::one_line(&format!("{code}: {message}"), 300));
        let passes = matches!(code.as_str(), "CONDITION_NOT_MET" | "RESOURCE_NOT_READY" | "INTERNAL_ERROR");
        Err(if passes { retry::transient(error) } else { error })
    }
}

impl Mailbox for Instance<'_> {
    fn properties(&self) -> MailboxProperties {
        MailboxProperties {
            // An agent that has used up its writes is silent for up to a minute.
            round_trip: Duration::from_secs(70),
            ack_timeout: Duration::from_secs(180),
            causes_of_silence: "lameduck is not running on the machine, or has no [gcp] table; the instance's \
                                metadata lacks enable-guest-attributes=TRUE",
            ..MailboxProperties::default()
        }
    }

    fn budget(&self) -> &CallBudget {
        &self.budget
    }

    fn place(&self) -> String {
        let id = self.id.map(|id| format!(", with the instance id {id}")).unwrap_or_default();
        format!("zone {}, project {}{id}", self.target.zone, self.target.project)
    }

    async fn post(&mut self, request: &Request, note: Option<&Note>) -> Result<()> {
        self.posted.push(request.id.clone());
        let mut changes = vec![(REQUEST_KEY, Some(request.encode()))];
        changes.extend(note.map(|note| (NOTE_KEY, Some(note.encode()))));
        self.change_metadata(changes).await
    }

    async fn answers(&mut self) -> Result<Reading> {
        sleep_until(self.next_read).await;
        self.budget.spend().await;
        self.next_read = Instant::now() + self.budget.pace() * PACES_PER_READ;
        let request = self.compute.request(Method::GET, &["instances", &self.target.instance, "getGuestAttributes"])?;
        let request = request.query(&[("variableKey", REPORT_KEY)]);
        // Whether it is the attribute or the instance that is missing, there is no answer.
        let text = match self.compute.find_if_ready::<GuestAttribute>(request).await? {
            Readiness::Ready(found) => found.map(|attribute| attribute.variable_value).unwrap_or_default(),
            Readiness::NotReady if self.is_off => String::new(),
            Readiness::NotReady => return Ok(Reading::Unavailable("the instance is not running")),
        };
        let written_at = text.lines().next();
        if self.is_off && !written::is_since(written_at, self.record.started) {
            return Ok(Reading::doubtful(lines::decode(&text)));
        }
        let is_ours = |answer: &Answer| answer.to.iter().any(|id| self.posted.contains(id));
        let is_current = |it: &Answer| is_ours(it) || !written::may_be_old_pass(it, written_at, self.record.started);
        let answers = lines::decode(&text).into_iter().filter(is_current);
        Ok(Reading::Answers(
            answers.map(|it| written::without_old_shutdown(it, written_at, Timestamp::now())).collect(),
        ))
    }

    async fn withdraw(&mut self, ids: &[String]) -> Result<()> {
        if let Some(operation) = self.unfinished.get_mut().clone() {
            while self.follow(&operation).await?.status != "DONE" {}
            self.unfinished.take();
        }
        let Some(Description { mut metadata, .. }) = self.describe().await? else { return Ok(()) };
        if !metadata.request().is_some_and(|request| ids.contains(&request.id)) {
            return Ok(());
        }
        metadata.set(REQUEST_KEY, None);
        self.set_metadata(&metadata).await
    }

    async fn observe(&mut self) -> Result<Observation> {
        let Some(instance) = self.describe().await? else {
            return Ok(Observation::new(PowerState::Gone, Timestamp::now()));
        };
        let (power, activity) = match instance.status.as_str() {
            // Compute Engine calls a machine that has stopped TERMINATED.
            "TERMINATED" | "STOPPED" => (PowerState::Off, Activity::Other),
            "STOPPING" | "PENDING_STOP" => (PowerState::On, Activity::Stopping),
            "RUNNING" => (PowerState::On, Activity::Running),
            _ => (PowerState::On, Activity::Other),
        };
        let started = instance.last_start_timestamp;
        let stopped = instance.last_stop_timestamp.filter(|stopped| Some(*stopped) > started);
        self.is_off = power == PowerState::Off;
        self.record = Record { started, stopped, ..Record::default() };
        let note = instance.metadata.get(NOTE_KEY).and_then(Note::decode);
        Ok(Observation { power, activity, request: instance.metadata.request(), note, started, at: Timestamp::now() })
    }

    async fn record(&mut self) -> Result<Record> {
        Ok(self.record.clone())
    }

    async fn write_note(&mut self, note: &Note) -> Result<()> {
        self.change_metadata(vec![(NOTE_KEY, Some(note.encode()))]).await
    }

    async fn erase(&mut self) -> Result<()> {
        self.change_metadata(vec![(NOTE_KEY, None)]).await
    }

    async fn scope(&mut self) -> Result<Option<String>> {
        Ok(Some(format!("zone {}, project {}", self.target.zone, self.target.project)))
    }
}
