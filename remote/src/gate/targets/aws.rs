//! `gate aws`: requests go into an instance's tag, and answers come from its console or from another tag.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use lameduck_core::judge::{Activity, Observation, PowerState, Record};
use lameduck_core::protocol::{Answer, Note, Request, lines, written};
use serde::Deserialize;
use url::Url;

use super::GateTarget;
use crate::clients::aws::access::{Access, EC2, STS};
use crate::clients::aws::api::{Api, Members, Refusal};
use crate::gate::{CallBudget, Mailbox, MailboxProperties, Options, Reading};
use crate::retry;
use crate::values::Period;
use crate::variables::Variables;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Reports {
    /// The serial console, which needs a Nitro instance
    #[default]
    Console,
    /// A tag, which needs `report_tag = true` on the machine
    Tag,
}

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[group(id = "aws")]
pub struct Aws {
    /// The instance's id
    #[arg(long, env = "LAMEDUCK_INSTANCE", value_name = "ID")]
    pub instance: String,
    /// Its region [default: AWS_REGION, or the profile's]
    #[arg(long, env = "LAMEDUCK_REGION")]
    pub region: Option<String>,
    /// A profile in the AWS config files [default: the usual credential chain]
    #[arg(long, env = "LAMEDUCK_PROFILE")]
    pub profile: Option<String>,
    /// Where the agent's reports are read
    #[arg(long, env = "LAMEDUCK_REPORTS", value_enum, default_value_t = Reports::Console)]
    pub reports: Reports,
    /// The EC2 API [default: AWS_ENDPOINT_URL, or that of the region]
    #[arg(long, env = "LAMEDUCK_ENDPOINT_URL", value_name = "URL")]
    pub endpoint_url: Option<Url>,
    /// The average time between two API calls [default: 1s]
    #[arg(long, env = "LAMEDUCK_PACE", value_name = "DURATION")]
    pub pace: Option<Period>,
}

impl Aws {
    fn access<'a>(&'a self, variables: &'a Variables) -> Access<'a> {
        // Terraform gives a variable that it has no value for as an empty one.
        let profile = self.profile.as_deref().filter(|profile| !profile.is_empty());
        Access { endpoint_url: self.endpoint_url.as_ref(), metadata_url: None, profile, variables }
    }
}

impl GateTarget for Aws {
    fn name(&self) -> &str {
        &self.instance
    }

    fn address(&self) -> (&'static str, Vec<(&'static str, Option<String>)>) {
        let Self { instance, region, profile, reports, endpoint_url, .. } = self.clone();
        let reports = (reports == Reports::Tag).then(|| "tag".to_owned());
        let place = [("region", region), ("profile", profile), ("endpoint-url", endpoint_url.map(String::from))];
        ("aws", [("instance", Some(instance)), ("reports", reports)].into_iter().chain(place).collect())
    }

    async fn open(&self, _: &Options, variables: &Variables) -> Result<impl Mailbox> {
        let id =
            self.instance.strip_prefix("i-").filter(|id| !id.is_empty() && id.bytes().all(|b| b.is_ascii_hexdigit()));
        ensure!(id.is_some(), "{:?} is not an instance id such as i-0123456789abcdef0", self.instance);
        let access = self.access(variables);
        let region = match self.region.clone().filter(|region| !region.is_empty()) {
            Some(region) => region,
            None => access.region().await?.context("no region: give --region, or set AWS_REGION")?,
        };
        Ok(Instance {
            target: self,
            api: Api::new(&EC2, &region, access).await?,
            region,
            variables: variables.clone(),
            budget: CallBudget::new(self.pace.map_or(Duration::from_secs(1), |pace| pace.0)),
            account: None,
            started: None,
            name_tag: None,
            posted: Vec::new(),
            boots: lines::BootWatch::default(),
        })
    }
}

struct Instance<'a> {
    target: &'a Aws,
    region: String,
    api: Api,
    variables: Variables,
    budget: CallBudget,
    /// The account that owns the instance, and its last start, once it has been found.
    account: Option<String>,
    started: Option<Timestamp>,
    name_tag: Option<String>,
    /// The ids and texts of the requests that may be in the tag now.
    posted: Vec<(String, String)>,
    boots: lines::BootWatch,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    owner_id: Option<String>,
    instances_set: Members<Description>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Description {
    instance_state: State,
    /// The latest start, not the first.
    launch_time: Option<Timestamp>,
    tag_set: Option<Members<Tag>>,
}

#[derive(Deserialize)]
struct State {
    name: String,
}

#[derive(Deserialize)]
struct Tag {
    key: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
struct ConsoleOutput {
    #[serde(default)]
    output: String,
}

impl Description {
    fn tag(&self, key: &str) -> Option<&str> {
        self.tag_set.as_ref()?.member.iter().find(|tag| tag.key == key).map(|tag| tag.value.as_str())
    }

    /// The answer in the tag. `posted` has this gate's requests.
    fn reading(&self, posted: &[(String, String)]) -> Option<Reading> {
        let (answer, written_at) = (Answer::decode(self.tag(Answer::KEY)?)?, self.tag(written::KEY));
        let is_stale = if self.instance_state.name == "stopped" {
            !written::is_since(written_at, self.launch_time)
        } else {
            let is_ours = posted.iter().any(|(id, _)| answer.to.contains(id));
            !is_ours && written::may_be_old_pass(&answer, written_at, self.launch_time)
        };
        Some(match is_stale {
            true => Reading::doubtful([answer]),
            false => Reading::Answers(vec![written::without_old_shutdown(answer, written_at, Timestamp::now())]),
        })
    }
}

fn has_code<T>(result: &Result<T>, code: &str) -> bool {
    result.as_ref().err().and_then(Refusal::of).is_some_and(|refusal| refusal.code == code)
}

const NOT_FOUND: &str = "InvalidInstanceID.NotFound";

impl Instance<'_> {
    async fn describe(&mut self) -> Result<Option<Description>> {
        self.budget.spend().await;
        let parameters = [("InstanceId.1", self.target.instance.as_str())];
        let found = self.api.read::<Members<Reservation>>("DescribeInstances", &parameters, "reservationSet").await;
        let reservation = if has_code(&found, NOT_FOUND) { None } else { found?.member.into_iter().next() };
        let Some(reservation) = reservation else {
            // EC2 lists a terminated instance for about an hour, and may fail to find one that is new.
            return match self.started {
                Some(_) => Err(retry::transient(anyhow!("EC2 does not find the instance, which it has just listed"))),
                None => Ok(None),
            };
        };
        self.account = reservation.owner_id;
        Ok(reservation.instances_set.member.into_iter().next())
    }

    async fn console(&self) -> Result<String> {
        self.budget.spend().await;
        let parameters = [("InstanceId", self.target.instance.as_str()), ("Latest", "true")];
        let read = self.api.read::<ConsoleOutput>("GetConsoleOutput", &parameters, "GetConsoleOutputResponse").await;
        if has_code(&read, NOT_FOUND) {
            return Ok(String::new());
        }
        ensure!(
            !has_code(&read, "UnsupportedOperation"),
            "only a Nitro instance has a live console; set `report_tag = true` on the machine, and give --reports tag"
        );
        let encoded: String = read?.output.split_whitespace().collect();
        let bytes = BASE64_STANDARD.decode(encoded).context("the console output is not base64")?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    async fn tag(&self, action: &str, key: &str, value: Option<&str>) -> Result<()> {
        let mut parameters = vec![("ResourceId.1", self.target.instance.as_str()), ("Tag.1.Key", key)];
        parameters.extend(value.map(|value| ("Tag.1.Value", value)));
        self.budget.spend().await;
        self.api.perform(action, &parameters).await
    }
}

impl Mailbox for Instance<'_> {
    fn properties(&self) -> MailboxProperties {
        MailboxProperties {
            round_trip: Duration::from_secs(45),
            ack_timeout: Duration::from_secs(180),
            causes_of_silence: "lameduck is not running on the machine, or has no [aws] table; the instance's tags are \
                                not allowed in its metadata; `report_tag` there does not match --reports",
            ..MailboxProperties::default()
        }
    }

    fn budget(&self) -> &CallBudget {
        &self.budget
    }

    fn place(&self) -> String {
        format!("region {}", self.region)
    }

    async fn post(&mut self, request: &Request, note: Option<&Note>) -> Result<()> {
        if let Some(note) = note {
            self.write_note(note).await?;
        }
        let text = request.encode();
        self.posted.push((request.id.clone(), text.clone()));
        self.tag("CreateTags", Request::KEY, Some(&text)).await?;
        self.posted.retain(|(id, _)| *id == request.id);
        Ok(())
    }

    async fn answers(&mut self) -> Result<Reading> {
        Ok(match self.target.reports {
            Reports::Console => {
                let text = self.console().await?;
                let Some(this_boot) = self.boots.this_boot(&text, true) else { return Ok(Reading::NewBoot) };
                Reading::of_console(this_boot)
            }
            Reports::Tag => {
                let reading = self.describe().await?.and_then(|instance| instance.reading(&self.posted));
                reading.unwrap_or(Reading::Answers(Vec::new()))
            }
        })
    }

    async fn observe(&mut self) -> Result<Observation> {
        let Some(instance) = self.describe().await? else {
            return Ok(Observation::new(PowerState::Gone, Timestamp::now()));
        };
        self.started = instance.launch_time;
        self.name_tag = instance.tag("Name").map(str::to_owned);
        let (power, activity) = match instance.instance_state.name.as_str() {
            "terminated" => (PowerState::Gone, Activity::Other),
            "stopped" => (PowerState::Off, Activity::Other),
            "stopping" | "shutting-down" => (PowerState::On, Activity::Stopping),
            "running" => (PowerState::On, Activity::Running),
            _ => (PowerState::On, Activity::Other),
        };
        let request = instance.tag(Request::KEY).and_then(|text| Request::decode(text).ok());
        let note = instance.tag(Note::KEY).and_then(Note::decode);
        Ok(Observation { power, activity, request, note, started: self.started, at: Timestamp::now() })
    }

    fn cloud_name(&self) -> Option<String> {
        self.name_tag.clone()
    }

    async fn record(&mut self) -> Result<Record> {
        Ok(Record { started: self.started, ..Record::default() })
    }

    /// An IAM policy that was written for 0.1.0 allows only the request's tag. The gate then goes on without a note.
    async fn write_note(&mut self, note: &Note) -> Result<()> {
        match self.tag("CreateTags", Note::KEY, Some(&note.encode())).await {
            Err(error) if retry::is_transient(&error) => Err(error),
            _ => Ok(()),
        }
    }

    async fn erase(&mut self) -> Result<()> {
        self.tag("DeleteTags", Note::KEY, None).await
    }

    /// For an instance that was not found, STS names the account. That needs no permission.
    async fn scope(&mut self) -> Result<Option<String>> {
        let account = match &self.account {
            Some(account) => account.clone(),
            None => {
                let access = Access { endpoint_url: None, ..self.target.access(&self.variables) };
                let sts = Api::new(&STS, &self.region, access).await?;
                sts.read::<String>("GetCallerIdentity", &[], "Account").await?
            }
        };
        Ok(Some(format!("region {}, account {account}", self.region)))
    }

    /// Given a value, EC2 deletes a tag only if it still has that value.
    async fn withdraw(&mut self, ids: &[String]) -> Result<()> {
        for (_, text) in self.posted.iter().filter(|(id, _)| ids.contains(id)) {
            self.tag("DeleteTags", Request::KEY, Some(text)).await?;
        }
        Ok(())
    }
}
