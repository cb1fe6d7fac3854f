//! `gate azure`: requests go into a machine's tag, or a scale-set member's user data. Answers come from the serial log
//! of its boot diagnostics.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use lameduck_core::judge::{Activity, Observation, PowerState};
use lameduck_core::protocol::{Note, Request, lines};
use reqwest::StatusCode;
use reqwest::header::{ETAG, IF_NONE_MATCH};
use url::Url;

use super::GateTarget;
use crate::clients::azure::machine::{Description, Machine, ResourceId};
use crate::gate::{CallBudget, Mailbox, MailboxProperties, Options, Reading};
use crate::net::http::{self, Tls};
use crate::retry;
use crate::values::Period;
use crate::variables::Variables;

const LARGEST_LOG: usize = 32 << 20;
/// Azure allows 36 reads of one machine at once, and 12 more each minute.
const PACE: Duration = Duration::from_secs(3);
/// Resource Manager is replicated between regions, and one that lags says "not found" of a machine that exists.
const MISSES_TO_BE_GONE: u32 = 3;

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[group(id = "azure")]
pub struct Azure {
    /// The resource id of a virtual machine, or of a scale set's member
    #[arg(long, env = "LAMEDUCK_INSTANCE", value_name = "ID")]
    pub instance: String,
    /// The Resource Manager [default: that of ARM_ENVIRONMENT]
    #[arg(long, env = "LAMEDUCK_ENDPOINT_URL", value_name = "URL")]
    pub endpoint_url: Option<Url>,
    /// The login service [default: that of ARM_ENVIRONMENT]
    #[arg(long, env = "LAMEDUCK_LOGIN_URL", value_name = "URL")]
    pub login_url: Option<Url>,
    /// The average time between two API calls [default: 3s]
    #[arg(long, env = "LAMEDUCK_PACE", value_name = "DURATION")]
    pub pace: Option<Period>,
}

impl GateTarget for Azure {
    fn name(&self) -> &str {
        &self.instance
    }

    fn address(&self) -> (&'static str, Vec<(&'static str, Option<String>)>) {
        let Self { instance, endpoint_url, login_url, .. } = self.clone();
        let [endpoint, login] = [endpoint_url, login_url].map(|url| url.map(String::from));
        ("azure", vec![("instance", Some(instance)), ("endpoint-url", endpoint), ("login-url", login)])
    }

    async fn open(&self, options: &Options, variables: &Variables) -> Result<impl Mailbox> {
        let id = ResourceId::parse(&self.instance)?;
        let is_uuid = |id: &String| {
            id.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                && id.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit())
        };
        Ok(MachineMailbox {
            machine: Machine::new(id, self.endpoint_url.as_ref(), self.login_url.as_ref(), variables)?,
            unique_id: options.server_id.clone().filter(is_uuid),
            variables: variables.clone(),
            budget: CallBudget::new(self.pace.map_or(PACE, |pace| pace.0)),
            name: None,
            is_off: false,
            misses: 0,
            may_have_moved: false,
            has_posted: false,
            boots: lines::BootWatch::default(),
            log_url: None,
            log: None,
        })
    }
}

struct MachineMailbox {
    machine: Machine,
    /// A replacement may have the same resource id, but never this.
    unique_id: Option<String>,
    variables: Variables,
    budget: CallBudget,
    name: Option<String>,
    is_off: bool,
    /// How many observations in a row have not found it.
    misses: u32,
    /// It is missing, and Azure has refused to say whether it is elsewhere.
    may_have_moved: bool,
    has_posted: bool,
    boots: lines::BootWatch,
    log_url: Option<Url>,
    /// The version of the serial log that was last read, and its answers.
    log: Option<(String, Reading)>,
}

impl MachineMailbox {
    async fn describe(&self) -> Result<Option<Description>> {
        self.budget.spend().await;
        let is_replacement = |found: &Description| match (&self.unique_id, found.unique_id()) {
            (Some(ours), Some(its)) => !ours.eq_ignore_ascii_case(its),
            _ => false,
        };
        Ok(self.machine.describe().await?.filter(|found| !is_replacement(found)))
    }

    /// What is known of a machine that is not under its resource id. One that has moved is not followed, since Terraform
    /// may only have lost sight of it.
    async fn observe_missing(&mut self) -> Result<Observation> {
        self.misses += 1;
        if self.misses < MISSES_TO_BE_GONE {
            return Err(not_found());
        }
        if let Some(unique_id) = &self.unique_id {
            self.budget.spend().await;
            match self.machine.moved_to(unique_id).await {
                Ok(None) => {}
                Ok(Some(id)) => bail!("the machine has moved to {id}; give the gate that id"),
                Err(error) if retry::is_transient(&error) => return Err(error),
                // An operator who may read nothing that is left is refused, and not every cloud has Resource Graph.
                Err(_) => self.may_have_moved = true,
            }
        }
        Ok(Observation::new(PowerState::Gone, Timestamp::now()))
    }

    async fn store(&self, values: impl IntoIterator<Item = (&str, String)>) -> Result<()> {
        let seen = self.describe().await?.ok_or_else(not_found)?;
        self.budget.spend().await;
        self.machine.change(seen, values.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(), false).await
    }

    async fn remove(&self, key: &str, should: impl Fn(&str) -> bool) -> Result<()> {
        let seen = self.describe().await?.ok_or_else(not_found)?;
        let Some(value) = seen.values.get(key).filter(|value| should(value)).cloned() else { return Ok(()) };
        self.budget.spend().await;
        self.machine.change(seen, BTreeMap::from([(key.to_owned(), value)]), true).await
    }
}

/// The error for a miss, which only several observations in a row make final.
fn not_found() -> anyhow::Error {
    retry::transient(anyhow!("Azure does not find the machine"))
}

impl Mailbox for MachineMailbox {
    fn properties(&self) -> MailboxProperties {
        MailboxProperties {
            round_trip: Duration::from_secs(150),
            ack_timeout: Duration::from_secs(360),
            causes_of_silence: "lameduck is not running on the machine, has no [azure] table or `gate = false` in it, \
                                or is of release 0.1.0",
            ..MailboxProperties::default()
        }
    }

    fn budget(&self) -> &CallBudget {
        &self.budget
    }

    fn place(&self) -> String {
        let id = self.unique_id.as_ref().map(|id| format!(", with the machine id {id}")).unwrap_or_default();
        let doubt = if self.may_have_moved { " (Azure refused to say whether it has moved)" } else { "" };
        format!(
            "subscription {}, resource group {}{id}{doubt}",
            self.machine.id.subscription(),
            self.machine.id.resource_group()
        )
    }

    async fn post(&mut self, request: &Request, note: Option<&Note>) -> Result<()> {
        self.has_posted = true;
        let note = note.map(|note| (Note::KEY, note.encode()));
        self.store([(Request::KEY, request.encode())].into_iter().chain(note)).await
    }

    async fn answers(&mut self) -> Result<Reading> {
        self.budget.spend().await;
        let (url, is_new) = match self.log_url.clone() {
            Some(url) => (url, false),
            None => (self.log_url.insert(self.machine.serial_log_url().await?).clone(), true),
        };
        let mut request = http::client_with(&url, &Tls::default(), &self.variables)?.get(url);
        if let Some((version, _)) = self.log.as_ref().filter(|(version, _)| !version.is_empty()) {
            request = request.header(IF_NONE_MATCH, version);
        }
        let reply = http::send_with_limit(request, LARGEST_LOG).await.context("cannot read the serial log")?;
        match reply.status {
            StatusCode::NOT_MODIFIED => {}
            StatusCode::NOT_FOUND if self.is_off || !self.has_posted => self.log = None,
            StatusCode::NOT_FOUND => return Ok(Reading::Unavailable("the machine has no serial log yet")),
            StatusCode::FORBIDDEN if !is_new => {
                self.log_url = None;
                return Err(retry::transient(anyhow!("the address of the serial log has expired")));
            }
            status if status.is_success() => {
                // The log is written in pages, which are filled up with zeros.
                let text = reply.text().replace('\0', "");
                let answers = self.boots.this_boot(&text, true).map(Reading::of_console);
                self.log = answers.map(|it| (reply.header(ETAG.as_str()).unwrap_or_default().to_owned(), it));
                if self.log.is_none() {
                    return Ok(Reading::NewBoot);
                }
            }
            // The body would quote the address's signature.
            _ => return Err(reply.error_without_body().context("cannot read the serial log")),
        }
        Ok(self.log.as_ref().map_or(Reading::Answers(Vec::new()), |(_, answers)| answers.clone()))
    }

    async fn withdraw(&mut self, ids: &[String]) -> Result<()> {
        self.remove(Request::KEY, |text| Request::decode(text).is_ok_and(|request| ids.contains(&request.id))).await
    }

    async fn observe(&mut self) -> Result<Observation> {
        let Some(seen) = self.describe().await? else { return self.observe_missing().await };
        self.budget.spend().await;
        let Some(state) = self.machine.power_state().await? else { return self.observe_missing().await };
        let (power, activity) = match state.as_str() {
            "stopped" | "deallocated" => (PowerState::Off, Activity::Other),
            "stopping" | "deallocating" => (PowerState::On, Activity::Stopping),
            "running" => (PowerState::On, Activity::Running),
            _ => (PowerState::On, Activity::Other),
        };
        (self.is_off, self.misses) = (power == PowerState::Off, 0);
        self.name = seen.name().map(str::to_owned);
        let request = seen.values.get(Request::KEY).and_then(|text| Request::decode(text).ok());
        let note = seen.values.get(Note::KEY).and_then(|text| Note::decode(text));
        Ok(Observation { power, activity, request, note, started: None, at: Timestamp::now() })
    }

    async fn write_note(&mut self, note: &Note) -> Result<()> {
        self.store([(Note::KEY, note.encode())]).await
    }

    async fn erase(&mut self) -> Result<()> {
        self.remove(Note::KEY, |_| true).await
    }

    async fn scope(&mut self) -> Result<Option<String>> {
        Ok(Some(format!("{}, subscription {}", self.machine.endpoint(), self.machine.id.subscription().to_lowercase())))
    }

    fn cloud_name(&self) -> Option<String> {
        self.name.clone()
    }
}
