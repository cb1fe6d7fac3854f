//! `digitalocean_snapshot`: takes one snapshot of a droplet, however many attempts that needs, and waits for it.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use lameduck_core::drain::Moment;
use lameduck_remote::net::address::Address;
use lameduck_remote::net::api::{Api, Product};
use lameduck_remote::net::http;
use lameduck_remote::net::http::Tls;
use lameduck_remote::retry;
use lameduck_remote::retry::Backoff;
use lameduck_remote::values::{ConfigPath, Text};
use reqwest::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::Url;

use super::service::{self, require_filled};
use super::{Context, Environment, StepKind};
use crate::host::clock;
use crate::host::placeholders::Place;
use crate::host::process;
use crate::host::process::Process;
use crate::host::trust::Trust;

const API_URL: &str = "https://api.digitalocean.com";
const METADATA_URL: &str = "http://169.254.169.254";
const TOKEN_VARIABLES: [&str; 2] = ["DIGITALOCEAN_TOKEN", "DIGITALOCEAN_ACCESS_TOKEN"];
const PAGE_SIZE: usize = 200;
const MAX_PAGES: usize = 50;
/// The longest pause between polls. A snapshot takes minutes, and a whole fleet shares the token's hourly limit.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const DIGITALOCEAN: Product = Product {
    name: "DigitalOcean",
    if_unreachable: "check the network and `api_url`",
    if_refused: "use a token with the scopes droplet:update and image:create, and the read scopes that they need",
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DigitaloceanSnapshot {
    /// The droplet's id. Default: this machine's.
    droplet: Option<Text>,
    /// The start of the snapshot's name, which the time follows. Default: the droplet's name.
    name: Option<String>,
    /// Holds a token with `droplet:update`, `image:create` and their read scopes. Default: DIGITALOCEAN_TOKEN or
    /// DIGITALOCEAN_ACCESS_TOKEN.
    token_file: Option<ConfigPath>,
    /// The API. Default: DIGITALOCEAN_API_URL, or DigitalOcean's own.
    api_url: Option<Url>,
    /// The metadata service.
    metadata_url: Option<Url>,
    /// The files for TLS: `ca_file`, `cert_file` and `key_file`.
    #[serde(default)]
    tls: Tls,
}

/// The step's record of the snapshot that this run takes. Its name is chosen first, so that it can be found if a reply
/// is lost.
#[derive(Serialize, Deserialize)]
struct SnapshotRecord {
    #[serde(default)]
    run: String,
    /// The step may be corrected to another droplet. 0.1.0 did not record it.
    droplet: Option<String>,
    name: String,
    /// When its name was chosen. 0.1.0 did not record that either.
    began: Option<Moment>,
    /// The snapshot has not been seen complete yet. Once it has, a step that runs again takes another.
    #[serde(default)]
    pending: bool,
}

impl SnapshotRecord {
    fn is_fresh(&self, context: &Context) -> bool {
        self.began.is_none() || self.began >= context.attempt.work_counts_from
    }
}

#[derive(Deserialize)]
struct DropletAction {
    id: u64,
    status: String,
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Deserialize)]
struct ActionReply {
    action: DropletAction,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

struct Droplet {
    api: Api,
    id: String,
}

impl DigitaloceanSnapshot {
    fn api(&self, environment: &Environment) -> Result<Api> {
        let variables = environment.variables()?;
        let url = variables.key_or(self.api_url.as_ref().map(Url::as_str), "DIGITALOCEAN_API_URL");
        let token = variables.secret(self.token_file.as_ref(), &TOKEN_VARIABLES)?;
        let token = token.context("there is no DigitalOcean token; set `token_file` or DIGITALOCEAN_TOKEN")?;
        Api::new(DIGITALOCEAN, Address::parse(url.as_deref().unwrap_or(API_URL), true)?, &self.tls)?
            .with_credential("authorization", Some(format!("Bearer {token}")))
    }

    async fn droplet(&self, context: &Context) -> Result<Droplet> {
        let api = self.api(&context.step.environment)?;
        if let Some(id) = &self.droplet {
            return Ok(Droplet { api, id: id.0.clone() });
        }
        let base = self.metadata_url.clone().map_or_else(|| METADATA_URL.parse(), Ok)?;
        let request = http::metadata_client(&base)?.get(http::join(&base, &["metadata", "v1", "id"])?);
        let identify = async {
            let id: u64 = http::send(request).await?.success()?.json()?;
            anyhow::Ok(Droplet { api, id: id.to_string() })
        };
        identify.await.context("cannot learn which droplet this is (on any other machine, set `droplet`)")
    }
}

impl Droplet {
    async fn name(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct DropletReply {
            droplet: Named,
        }
        let reply = self.api.send(self.api.request(Method::GET, &["v2", "droplets", &self.id])?).await?;
        ensure!(
            reply.status != StatusCode::NOT_FOUND,
            "DigitalOcean at {} has no droplet {}; correct `droplet`, or use a token of the team that owns it",
            reply.origin,
            self.id
        );
        Ok(reply.success()?.json::<DropletReply>()?.droplet.name)
    }

    async fn list<T: serde::de::DeserializeOwned>(&self, what: &str) -> Result<Vec<T>> {
        let mut items = Vec::new();
        for page in 1..=MAX_PAGES {
            let request = self.api.request(Method::GET, &["v2", "droplets", &self.id, what])?;
            let reply = self.api.send(request.query(&[("per_page", PAGE_SIZE), ("page", page)])).await?.success()?;
            let body: serde_json::Value = reply.json()?;
            let listed = body.get(what).and_then(|list| Vec::<T>::deserialize(list).ok());
            items.extend(listed.with_context(|| format!("{} sent no list of {what}", reply.origin))?);
            if !body["links"]["pages"]["next"].is_string() {
                return Ok(items);
            }
        }
        bail!("droplet {} has more than {} {what}", self.id, MAX_PAGES * PAGE_SIZE)
    }

    async fn has_snapshot(&self, name: &str) -> Result<bool> {
        Ok(self.list::<Named>("snapshots").await?.iter().any(|snapshot| snapshot.name == name))
    }

    /// Takes the next step towards the snapshot. Returns what there is to wait for, or `None` once the snapshot exists.
    ///
    /// `started` is the id of this attempt's action. That of an earlier one says nothing of what is there now.
    async fn advance(&self, name: &str, started: &mut Option<u64>) -> Result<Option<String>> {
        let action = match *started {
            Some(id) => self.api.get::<ActionReply>(&["v2", "actions", &id.to_string()]).await?.action,
            None => {
                // Actions are read before snapshots, since a snapshot is listed only once its action is over.
                let actions: Vec<DropletAction> = self.list("actions").await?;
                if let Some(DropletAction { id, kind, .. }) =
                    actions.iter().find(|action| action.status == "in-progress")
                {
                    return Ok(Some(format!("droplet {} is busy with {kind} (action {id})", self.id)));
                }
                if self.has_snapshot(name).await? {
                    return Ok(None);
                }
                let action = self.start(name).await?;
                *started = Some(action.id);
                action
            }
        };
        match action.status.as_str() {
            "completed" => Ok(None),
            "errored" => {
                bail!(
                    "the snapshot of droplet {} failed (action {}); see its history at DigitalOcean",
                    self.id,
                    action.id
                )
            }
            status => Ok(Some(format!("snapshot {name} of droplet {} is {status}", self.id))),
        }
    }

    async fn start(&self, name: &str) -> Result<DropletAction> {
        let request = self.api.request(Method::POST, &["v2", "droplets", &self.id, "actions"])?;
        let reply = self.api.send(request.json(&json!({ "type": "snapshot", "name": name }))).await?;
        if reply.status == StatusCode::UNPROCESSABLE_ENTITY && reply.text().contains("pending event") {
            return Err(retry::transient(anyhow!("droplet {} is busy with another action", self.id)));
        }
        Ok(reply.success()?.json::<ActionReply>()?.action)
    }
}

impl StepKind for DigitaloceanSnapshot {
    fn describe(&self) -> String {
        self.droplet.as_ref().map_or_else(|| "snapshot this droplet".into(), |id| format!("snapshot droplet {}", id.0))
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(&mut self.name)
    }

    fn validate(&self) -> Result<()> {
        let is_id = self.droplet.as_ref().is_none_or(|id| id.0.parse::<u64>().is_ok());
        ensure!(is_id, "`droplet` is the droplet's id, a number; `doctl compute droplet list` shows it");
        require_filled("name", self.name.as_deref())?;
        self.api_url.iter().chain(&self.metadata_url).try_for_each(http::check_scheme)
    }

    /// Checks only a `token_file`. A token in a variable is left to `probe`, since whoever runs `check` has other
    /// variables than the agent.
    fn verify(&self, environment: &Environment, _: Trust) -> Result<()> {
        if self.token_file.is_some() {
            self.api(environment)?;
        }
        Ok(())
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        context.detail("asking DigitalOcean for the droplet");
        let droplet = context.retry(async || self.droplet(context).await).await?;
        // Only this run's record counts. One can survive a boot, and what was written since is in no earlier snapshot.
        let run = context.attempt.run.clone();
        let is_of_droplet = |record: &SnapshotRecord| record.droplet.as_ref().is_none_or(|id| *id == droplet.id);
        let mut record = match context.recall::<SnapshotRecord>()? {
            Some(record)
                if record.run == run && record.pending && is_of_droplet(&record) && record.is_fresh(context) =>
            {
                record
            }
            earlier => {
                if earlier.is_some() {
                    // Names differ by whole seconds, and the earlier snapshot must not pass for this one.
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                let own_name = context.retry(async || droplet.name().await).await?;
                let time = Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
                SnapshotRecord {
                    run,
                    droplet: Some(droplet.id.clone()),
                    name: format!("{}-{time}", self.name.as_ref().unwrap_or(&own_name)),
                    began: Some(clock::now()),
                    pending: true,
                }
            }
        };
        context.remember(&record).await?;
        // A snapshot contains only what has reached the disk.
        context.detail("writing cached data to disk");
        let sync = std::process::Command::new("sync");
        let status = Process::new(sync).run(&context.stop, |_| {}).await?;
        ensure!(status.success(), "`sync` failed: {}", process::describe_exit(status));
        let interval = context.step.interval.0;
        let mut backoff = Backoff::new(interval, interval.max(LONGEST_PAUSE));
        let mut started = None;
        while let Some(waiting_for) = context.retry(async || droplet.advance(&record.name, &mut started).await).await? {
            context.detail(waiting_for);
            tokio::time::sleep(backoff.next_pause()).await;
        }
        record.pending = false;
        context.remember(&record).await?;
        context.detail(format!("took snapshot {}", record.name));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let record: SnapshotRecord = context.recall()?.context("no snapshot is on record")?;
        if !record.is_fresh(context) {
            return Ok(Some(format!("snapshot {} was begun too long ago", record.name)));
        }
        let exists = self.droplet(context).await?.has_snapshot(&record.name).await?;
        Ok((!exists).then(|| format!("snapshot {} is gone", record.name)))
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let droplet = self.droplet(context).await?;
        Ok(Some(format!("droplet {} is {}", droplet.id, droplet.name().await?)))
    }
}
