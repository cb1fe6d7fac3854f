//! `patroni`: if this member leads its PostgreSQL cluster, hands the lead to a replica, and waits until that serves.

use std::cmp::Reverse;

use anyhow::{Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lameduck_core::text;
use lameduck_remote::net::address::Address;
use lameduck_remote::net::api::{Api, Product};
use lameduck_remote::net::http::Tls;
use lameduck_remote::values::ConfigPath;
use lameduck_remote::{files, retry};
use reqwest::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Context, Environment, StepKind};
use crate::host::placeholders::Place;
use crate::host::trust::Trust;

const DEFAULT_ADDRESS: &str = "127.0.0.1:8008";
/// The roles of a PostgreSQL that leads. Patroni 4 renamed the first to the second.
const LEADING_ROLES: [&str; 3] = ["master", "primary", "standby_leader"];
const NO_SUCCESSOR: &str = "no replica that may be promoted is streaming from this member";
const PATRONI: Product = Product {
    name: "Patroni",
    if_unreachable: "start it, or set `address` to its `restapi.listen`",
    if_refused: "set `user` and `password_file` to its `restapi.authentication`, and check its `allowlist`",
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Patroni {
    /// The member's own REST API. Default: port 8008 of this machine.
    address: Option<String>,
    /// The API's user.
    user: Option<String>,
    /// That user's password.
    password_file: Option<ConfigPath>,
    /// The files for TLS: `ca_file`, `cert_file` and `key_file`.
    #[serde(default)]
    tls: Tls,
}

#[derive(Deserialize)]
struct Cluster {
    members: Vec<Member>,
}

#[derive(Deserialize)]
struct Member {
    name: String,
    role: String,
    #[serde(default)]
    api_url: String,
    #[serde(default)]
    tags: Value,
    /// In bytes, or `unknown`.
    #[serde(default)]
    lag: Value,
}

impl Member {
    fn priority(&self) -> i64 {
        let priority = &self.tags["failover_priority"];
        priority.as_i64().or_else(|| priority.as_str()?.parse().ok()).unwrap_or(1)
    }
}

/// Who leads the cluster.
enum Lead {
    Ours {
        name: String,
        /// The members that may take over, the best first.
        successors: Vec<String>,
    },
    /// Another member leads, and its PostgreSQL serves.
    Theirs(String),
    /// It is changing hands, as described.
    Unsettled(String),
}

impl Patroni {
    fn address(&self) -> Result<Address> {
        Address::parse(self.address.as_deref().unwrap_or(DEFAULT_ADDRESS), self.tls != Tls::default())
    }

    fn api(&self) -> Result<Api> {
        let password = self.password_file.as_deref().map(files::read_secret).transpose()?;
        let login = self.user.as_ref().zip(password).map(|(user, password)| format!("{user}:{password}"));
        Api::new(PATRONI, self.address()?, &self.tls)?
            .with_credential("Authorization", login.map(|login| format!("Basic {}", STANDARD.encode(login))))
    }

    async fn lead(&self, api: &Api) -> Result<Lead> {
        let own = status(api).await?;
        let cluster: Cluster = api.get(&["cluster"]).await?;
        let has_address = |member: &Member| origin(member).is_ok_and(|it| it.to_string() == api.address().to_string());
        ensure!(
            api.address().is_local() || cluster.members.iter().filter(|member| has_address(member)).count() == 1,
            "{} may be a balancer; set `address` to the member's own `restapi.connect_address`",
            api.address()
        );
        let Some(leader) = cluster.members.iter().find(|member| member.role.ends_with("leader")) else {
            return Ok(Lead::Unsettled("the cluster has no leader".to_owned()));
        };
        // The leader in the list may be this member just after its demotion, or another before its promotion.
        if is_leading(&own) && is_leading(&status(api).await?) {
            let mut fit: Vec<&Member> = cluster.members.iter().filter(|member| can_succeed(member, &own)).collect();
            fit.sort_by_key(|member| (Reverse(member.priority()), member.lag.as_u64().unwrap_or(u64::MAX)));
            let successors = fit.into_iter().map(|member| member.name.clone()).collect();
            return Ok(Lead::Ours { name: leader.name.clone(), successors });
        }
        let theirs = status(&Api::new(PATRONI, origin(leader)?, &self.tls)?).await;
        Ok(match theirs.map_err(|error| retry::transient(anyhow!("{error:#}")))? {
            theirs if is_leading(&theirs) && !has_address(leader) && follows(&status(api).await?, leader) => {
                Lead::Theirs(leader.name.clone())
            }
            _ => Lead::Unsettled(format!("{} has the lead, and does not serve yet", leader.name)),
        })
    }

    /// Asks for a switchover to the first of `successors` that Patroni accepts. Left to itself, it may choose another.
    ///
    /// Whether it happened is read from the cluster, since Patroni may say that it does not know.
    async fn switch_over(&self, api: &Api, name: &str, successors: &[String]) -> Result<String> {
        let mut message = NO_SUCCESSOR.to_owned();
        for candidate in successors {
            let body = json!({ "leader": name, "candidate": candidate });
            let reply = api.send(api.request(Method::POST, &["switchover"])?.json(&body)).await?;
            message = text::one_line(&reply.text(), 200);
            match reply.status {
                // Among these is that the candidate is not fit yet.
                StatusCode::PRECONDITION_FAILED => {}
                StatusCode::OK | StatusCode::SERVICE_UNAVAILABLE => break,
                status => bail!("Patroni at {} refused the switchover ({status}): {message}", api.address()),
            }
        }
        Ok(message)
    }
}

fn origin(member: &Member) -> Result<Address> {
    Address::parse(member.api_url.trim_end_matches("/patroni"), false)
}

/// A member's account of itself. It comes with 503 while PostgreSQL is not running.
async fn status(api: &Api) -> Result<Value> {
    let reply = api.send(api.request(Method::GET, &["patroni"])?).await?;
    match reply.json::<Value>() {
        Ok(status) if status["patroni"].is_object() => Ok(status),
        _ => reply.success().and_then(|_| bail!("{} is not Patroni; set `address`", api.address())),
    }
}

/// Whether `member` may be promoted, and streams from the leader whose status is `leader`.
///
/// Patroni also accepts a replica that is only a little behind and does not stream, as when it has just joined. That one
/// never gets the leader's last writes.
fn can_succeed(member: &Member, leader: &Value) -> bool {
    let mut senders = leader["replication"].as_array().into_iter().flatten();
    member.tags["nofailover"] != true
        && member.priority() > 0
        && senders.any(|sender| sender["application_name"] == *member.name && sender["state"] == "streaming")
}

fn is_leading(status: &Value) -> bool {
    status["state"] == "running" && LEADING_ROLES.iter().any(|role| status["role"] == *role)
}

/// Whether `status` is surely that of another member than `leader`. Patroni 3.0 gives no name there, and says
/// `unknown` if PostgreSQL runs and does not answer.
fn follows(status: &Value, leader: &Member) -> bool {
    let name = status["patroni"]["name"].as_str();
    !is_leading(status) && name.map_or(status["state"] != "unknown", |name| name != leader.name)
}

impl StepKind for Patroni {
    fn describe(&self) -> String {
        "hand over the lead, if this member has it".to_owned()
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        self.address.iter_mut().map(|address| (address, Place::Url)).collect()
    }

    fn validate(&self) -> Result<()> {
        ensure!(self.user.is_some() == self.password_file.is_some(), "`user` and `password_file` go together");
        self.address().map(drop)
    }

    fn verify(&self, _: &Environment, _: Trust) -> Result<()> {
        self.password_file.iter().try_for_each(|file| files::read_secret(file).map(drop))?;
        self.tls.load().map(drop)
    }

    /// A replica is in service too, so a switchover needs no undo.
    fn is_lasting(&self) -> bool {
        false
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let api = self.api()?;
        let advance = async || {
            if context.teardown() {
                context.detail("the whole cluster is going");
                return Ok(None);
            }
            Ok(match self.lead(&api).await? {
                Lead::Ours { successors, .. } if successors.is_empty() => Some(NO_SUCCESSOR.to_owned()),
                Lead::Ours { name, successors } => {
                    context.detail(format!("{name} is handing over the lead"));
                    Some(self.switch_over(&api, &name, &successors).await?)
                }
                Lead::Theirs(name) => {
                    context.detail(format!("{name} has the lead"));
                    None
                }
                Lead::Unsettled(why) => Some(why),
            })
        };
        context.wait_while(advance).await
    }

    async fn check(&self, _: &Context) -> Result<Option<String>> {
        Ok(match self.lead(&self.api()?).await? {
            Lead::Ours { name, .. } => Some(format!("{name} has the lead again")),
            Lead::Theirs(_) => None,
            Lead::Unsettled(why) => Some(why),
        })
    }

    async fn probe(&self, _: &Context) -> Result<Option<String>> {
        let api = self.api()?;
        ensure!(api.get::<Cluster>(&["cluster"]).await?.members.len() > 1, "there is no other member to hand over to");
        match self.lead(&api).await? {
            Lead::Ours { successors, .. } if successors.is_empty() => bail!(NO_SUCCESSOR),
            Lead::Ours { name, .. } => Ok(Some(format!("this member, {name}, has the lead"))),
            Lead::Theirs(name) => Ok(Some(format!("another member, {name}, has the lead"))),
            Lead::Unsettled(why) => bail!(why),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_tag_keeps_a_streaming_replica_from_the_lead() {
        let leader = json!({ "replication": [{ "application_name": "db-1", "state": "streaming" }] });
        for (tags, expected) in [
            (json!({}), true),
            (json!({ "failover_priority": 2 }), true),
            (json!({ "failover_priority": 0 }), false),
            (json!({ "nofailover": true }), false),
        ] {
            let member = serde_json::from_value(json!({ "name": "db-1", "role": "replica", "tags": tags })).unwrap();
            assert_eq!(can_succeed(&member, &leader), expected, "{tags}");
        }
    }
}
