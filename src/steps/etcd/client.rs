//! The calls that the step makes to the members of an etcd cluster, through their JSON gateway.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lameduck_remote::net::address::Address;
use lameduck_remote::net::api::{Api, Product};
use lameduck_remote::{files, retry};
use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Etcd;

const ETCD: Product = Product {
    name: "etcd",
    if_unreachable: "start the member, or correct `address`",
    if_refused: "set `tls`, or `user` and `password_file`, for a user with the role root",
};
/// A member that takes longer to answer counts as down.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// Where members that are about to stop say so, each under its ID.
const MARKS: &str = "/lameduck/leaving-members/";
/// The gRPC code with which etcd refuses a call that the cluster is not ready for.
const FAILED_PRECONDITION: u64 = 9;

/// A connection to one member. The gateway gives IDs and other large numbers as strings, and leaves out what is zero.
pub struct Client(Api);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    header: Header,
    pub leader: Option<String>,
    #[serde(default)]
    raft_index: String,
    #[serde(default)]
    pub errors: Vec<String>,
    #[serde(default)]
    pub is_learner: bool,
}

#[derive(Deserialize)]
struct Header {
    member_id: String,
}

impl Status {
    pub fn id(&self) -> &str {
        &self.header.member_id
    }

    pub fn leads(&self) -> bool {
        self.leader.as_deref() == Some(self.id())
    }

    /// How many entries its log has.
    pub fn index(&self) -> u64 {
        self.raft_index.parse().unwrap_or_default()
    }
}

#[derive(Deserialize)]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: String,
    /// Empty until it has started.
    #[serde(default)]
    pub name: String,
    #[serde(default, rename = "clientURLs")]
    pub client_urls: Vec<String>,
    #[serde(default, rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(default, rename = "isLearner")]
    pub is_learner: bool,
}

impl Client {
    pub async fn connect(settings: &Etcd, address: Address) -> Result<Self> {
        let client = Self(Api::new(ETCD, address, &settings.tls)?);
        let (Some(user), Some(file)) = (&settings.user, &settings.password_file) else { return Ok(client) };
        let login = json!({ "name": user, "password": files::read_secret(file)? });
        let reply: Value = client.call("auth/authenticate", login).await?;
        let token = reply["token"].as_str().context("etcd sent no token")?;
        client.0.with_credential("Authorization", Some(token.to_owned())).map(Self)
    }

    async fn call<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T> {
        let segments: Vec<&str> = ["v3"].into_iter().chain(path.split('/')).collect();
        let reply = self.0.send(self.0.request(Method::POST, &segments)?.json(&body).timeout(CALL_TIMEOUT)).await?;
        if !reply.status.is_success() && reply.json::<Value>().is_ok_and(|error| error["code"] == FAILED_PRECONDITION) {
            return Err(retry::transient(anyhow!("{:#}", reply.error())));
        }
        reply.success()?.json()
    }

    pub async fn status(&self) -> Result<Status> {
        self.call("maintenance/status", json!({})).await
    }

    pub async fn members(&self) -> Result<Vec<Member>> {
        #[derive(Deserialize)]
        struct List {
            members: Vec<Member>,
        }
        Ok(self.call::<List>("cluster/member/list", json!({})).await?.members)
    }

    pub async fn hand_lead_to(&self, id: &str) -> Result<()> {
        self.call::<Value>("maintenance/transfer-leadership", json!({ "targetID": id })).await.map(drop)
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        self.call::<Value>("cluster/member/remove", json!({ "ID": id })).await.map(drop)
    }

    /// The members that are marked as leaving, in the order in which they said so. Only a cluster with a quorum answers.
    pub async fn leaving(&self) -> Result<Vec<String>> {
        let end = STANDARD.encode(MARKS.trim_end_matches('/').to_owned() + "0");
        let range = json!({ "key": mark(""), "range_end": end, "sort_target": "CREATE", "sort_order": "ASCEND" });
        let found: Value = self.call("kv/range", range).await?;
        ensure!(found["header"].is_object(), retry::transient(anyhow!("{} did not answer as etcd", self.0.address())));
        let id = |entry: &Value| {
            let key = String::from_utf8(STANDARD.decode(entry["key"].as_str()?).ok()?).ok()?;
            key.strip_prefix(MARKS).map(str::to_owned)
        };
        Ok(found["kvs"].as_array().into_iter().flatten().filter_map(id).collect())
    }

    /// Marks a member as leaving for `lifetime`. One that is marked already keeps its place in the order.
    pub async fn mark_leaving(&self, id: &str, lifetime: Duration) -> Result<()> {
        let lease: Value = self.call("lease/grant", json!({ "TTL": lifetime.as_secs().to_string() })).await?;
        self.call::<Value>("kv/put", json!({ "key": mark(id), "lease": lease["ID"] })).await.map(drop)
    }

    pub async fn unmark(&self, id: &str) -> Result<()> {
        self.call::<Value>("kv/deleterange", json!({ "key": mark(id) })).await.map(drop)
    }
}

fn mark(id: &str) -> String {
    STANDARD.encode(format!("{MARKS}{id}"))
}
