//! Consul's key/value store, with sessions as leases and blocking queries as watches.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lameduck_core::text;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::servers::{CALL_TIMEOUT, Servers};
use super::{Access, Change, Check, Entry, Scope, WATCH_DURATION, decode, encode};
use crate::net::api::Api;
use crate::net::http::Reply;
use crate::retry;

pub struct Consul {
    pub(super) servers: Servers,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Pair {
    key: String,
    value: Option<String>,
    create_index: u64,
    modify_index: u64,
    session: Option<String>,
}

impl Pair {
    fn into_entry(self) -> Result<Entry> {
        let value = decode(&self.value.unwrap_or_default())?;
        Ok(Entry { key: self.key, value, created: self.create_index, modified: self.modify_index, lease: self.session })
    }
}

/// The reply to a transaction that went through. It is parsed, since a proxy's own page can have status 200 too.
#[derive(Deserialize)]
struct Committed {
    #[serde(rename = "Results")]
    _results: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RolledBack {
    errors: Vec<OperationError>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct OperationError {
    op_index: usize,
    what: String,
}

#[derive(Deserialize)]
struct Session {
    #[serde(rename = "ID")]
    id: String,
}

impl Consul {
    pub fn new(access: Access) -> Self {
        Self { servers: Servers::new(access) }
    }

    pub async fn read(&self, scope: &Scope) -> Result<Vec<Entry>> {
        self.watch(scope, &mut None).await
    }

    pub async fn watch(&self, scope: &Scope, index: &mut Option<u64>) -> Result<Vec<Entry>> {
        // Only the first server is waited on, since the next may be frozen too.
        let after = Cell::new(index.take());
        let read = async |api: &Api| query(api, scope, after.take()).await;
        let (entries, latest) = match after.get() {
            Some(_) => self.servers.call_without_failback(read).await?,
            None => self.servers.call(read).await?,
        };
        // A query with index 0 does not block.
        *index = Some(latest.max(1));
        Ok(entries)
    }

    pub async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let list = async |api: &Api| {
            let request = api.request(Method::GET, &kv_path(folder))?.query(&[("keys", ""), ("separator", "/")]);
            match api.send(as_folder(request.timeout(CALL_TIMEOUT))?).await? {
                reply if reply.status == StatusCode::NOT_FOUND => Ok(Vec::new()),
                reply => reply.success()?.json::<Vec<String>>(),
            }
        };
        let name = |key: &String| Some(key.strip_prefix(folder)?.strip_suffix('/')?.to_owned());
        Ok(self.servers.call(list).await?.iter().filter_map(name).collect())
    }

    pub async fn before(&self, folder: &Scope, entry: &Entry) -> Result<(Option<Entry>, usize)> {
        let entries = self.read(folder).await?;
        let count = entries.len();
        Ok((entries.into_iter().filter(|other| other.created < entry.created).max_by_key(|other| other.created), count))
    }

    pub async fn commit(&self, checks: &[Check<'_>], changes: &[Change<'_>]) -> Result<bool> {
        let operations = checks.iter().map(check).chain(changes.iter().map(change));
        let operations: Value = operations.map(|operation| json!({ "KV": operation })).collect();
        let commit = async |api: &Api| {
            let reply = put(api, &["v1", "txn"], &operations).await?;
            if reply.status != StatusCode::CONFLICT {
                return reply.success()?.json().map(|Committed { .. }| true);
            }
            let RolledBack { errors } = reply.json()?;
            // A token that may not write gets this status too.
            let mut change_indexes = errors.iter().filter_map(|error| error.op_index.checked_sub(checks.len()));
            if let Some(refused) = change_indexes.find_map(|index| changes.get(index)) {
                ensure_writable(api, refused).await?;
            }
            match errors.first().filter(|error| error.op_index >= checks.len()) {
                Some(error) => Err(retry::transient(anyhow!("Consul refused: {}", text::one_line(&error.what, 200)))),
                None => Ok(false),
            }
        };
        self.servers.call(commit).await
    }

    pub async fn grant(&self, lifetime: Duration) -> Result<String> {
        let ttl = format!("{}s", lifetime.as_secs());
        let session = json!({ "Name": "lameduck", "TTL": ttl, "Behavior": "delete", "LockDelay": "0s" });
        let create = async |api: &Api| put(api, &["v1", "session", "create"], &session).await?.success()?.json();
        let created: Session = self.servers.call(create).await.context("cannot create a session")?;
        Ok(created.id)
    }

    pub async fn revoke(&self, session: &str) -> Result<()> {
        let path = ["v1", "session", "destroy", session];
        let destroy = async |api: &Api| put(api, &path, &json!({})).await?.success()?.json::<bool>();
        self.servers.call(destroy).await.map(drop)
    }

    pub async fn renew(&self, session: &str) -> Result<bool> {
        let renew = async |api: &Api| match put(api, &["v1", "session", "renew", session], &json!({})).await? {
            reply if reply.status == StatusCode::NOT_FOUND => Ok(false),
            reply => reply.success()?.json::<Vec<Session>>().map(|_| true),
        };
        self.servers.call(renew).await
    }
}

async fn put(api: &Api, path: &[&str], body: &Value) -> Result<Reply> {
    api.send(api.request(Method::PUT, path)?.json(body).timeout(CALL_TIMEOUT)).await
}

/// Fails if the token may not make `change`. A delete with `cas=0` needs the same right, and deletes nothing.
async fn ensure_writable(api: &Api, change: &Change<'_>) -> Result<()> {
    let (Change::Put { key, .. } | Change::Delete(key)) = change;
    let request = api.request(Method::DELETE, &kv_path(key))?.query(&[("cas", "0")]);
    api.send(request.timeout(CALL_TIMEOUT)).await.map(drop)
}

fn kv_path(key: &str) -> Vec<&str> {
    ["v1", "kv"].into_iter().chain(key.split_terminator('/')).collect()
}

/// Ends the request's path with a slash. Without it, `web-1` would take in `web-10`.
fn as_folder(request: RequestBuilder) -> Result<RequestBuilder> {
    let (client, built) = request.build_split();
    let mut built = built.map_err(reqwest::Error::without_url)?;
    let folder = format!("{}/", built.url().path());
    built.url_mut().set_path(&folder);
    Ok(RequestBuilder::from_parts(client, built))
}

/// Reads the entries, and the index to wait on for their next change.
async fn query(api: &Api, scope: &Scope, after: Option<u64>) -> Result<(Vec<Entry>, u64)> {
    let (Scope::Key(path) | Scope::Folder(path)) = scope;
    let mut request = api.request(Method::GET, &kv_path(path))?.query(&[("consistent", "")]).timeout(CALL_TIMEOUT);
    if let Some(index) = after {
        let wait = [("index", index.to_string()), ("wait", format!("{}s", WATCH_DURATION.as_secs()))];
        // Consul lengthens the wait by up to a sixteenth.
        request = request.query(&wait).timeout(WATCH_DURATION + WATCH_DURATION / 16 + CALL_TIMEOUT);
    }
    if let Scope::Folder(_) = scope {
        request = as_folder(request.query(&[("recurse", "")]))?;
    }
    let reply = api.send(request).await?;
    // Holders that the token may not see would pass for free slots. Consul says so from 1.11.
    ensure!(
        reply.header("X-Consul-Results-Filtered-By-ACLs") != Some("true"),
        "Consul at {} hides part of {path} from this token; let it read and write the whole group",
        api.address()
    );
    let index = reply.header("X-Consul-Index").and_then(|index| index.parse().ok());
    let pairs: Vec<Pair> = if reply.status == StatusCode::NOT_FOUND { Vec::new() } else { reply.success()?.json()? };
    let Some(index) = index else { bail!("{} does not answer as Consul does; check the address", api.address()) };
    // Consul's web interface makes a folder as a key of its own.
    let pairs = pairs.into_iter().filter(|pair| !pair.key.ends_with('/'));
    Ok((pairs.map(Pair::into_entry).collect::<Result<_>>()?, index))
}

fn check(check: &Check<'_>) -> Value {
    match check {
        Check::Absent(key) => json!({ "Verb": "check-not-exists", "Key": key }),
        Check::Unchanged(entry) => json!({ "Verb": "check-index", "Key": entry.key, "Index": entry.modified }),
    }
}

fn change(change: &Change<'_>) -> Value {
    match change {
        Change::Put { key, value, lease: None } => json!({ "Verb": "set", "Key": key, "Value": encode(value) }),
        Change::Put { key, value, lease: Some(session) } => {
            json!({ "Verb": "lock", "Key": key, "Value": encode(value), "Session": session })
        }
        Change::Delete(key) => json!({ "Verb": "delete", "Key": key }),
    }
}
