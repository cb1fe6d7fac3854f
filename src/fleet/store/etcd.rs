//! etcd's v3 JSON gateway, where numbers are strings and whatever is zero, false or empty is left out.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::servers::{PATIENCE, Servers};
use super::{Access, Change, Check, Entry, Scope, WATCH_SPAN, decode, encode};
use crate::steps::api::Api;
use crate::{http, retry};

/// More than a batch of events for values of the largest size that etcd takes by default.
const MESSAGE_LIMIT: usize = 4 << 20;

pub struct Etcd {
    pub(super) servers: Servers,
    token: RefCell<Option<HeaderValue>>,
}

impl Etcd {
    pub fn new(access: Access) -> Self {
        Self { servers: Servers::new(access), token: RefCell::default() }
    }

    pub async fn read(&self, scope: &Scope) -> Result<Vec<Entry>> {
        entries(&self.call(&["v3", "kv", "range"], &range(scope)).await?)
    }

    pub async fn before(&self, folder: &Scope, entry: &Entry) -> Result<(Option<Entry>, usize)> {
        let mut query = range(folder);
        query["max_create_revision"] = entry.created.saturating_sub(1).to_string().into();
        (query["sort_target"], query["sort_order"], query["limit"]) = ("CREATE".into(), "DESCEND".into(), "1".into());
        let found = self.call(&["v3", "kv", "range"], &query).await?;
        Ok((entries(&found)?.pop(), usize::try_from(number(&found["count"]))?))
    }

    pub async fn commit(&self, checks: &[Check<'_>], changes: &[Change<'_>]) -> Result<bool> {
        let (checks, changes): (Value, Value) =
            (checks.iter().map(check).collect(), changes.iter().map(change).collect());
        let done = self.call(&["v3", "kv", "txn"], &json!({ "compare": checks, "success": changes })).await?;
        Ok(done["succeeded"] == true)
    }

    pub async fn grant(&self, span: Duration) -> Result<String> {
        let lease = self.call(&["v3", "lease", "grant"], &json!({ "TTL": span.as_secs().to_string() })).await?;
        Ok(lease["ID"].as_str().context("etcd granted a lease without an ID")?.to_owned())
    }

    pub async fn revoke(&self, lease: &str) -> Result<()> {
        self.call(&["v3", "lease", "revoke"], &json!({ "ID": lease })).await.map(drop)
    }

    pub async fn renew(&self, lease: &str) -> Result<bool> {
        let renewed = self.call(&["v3", "lease", "keepalive"], &json!({ "ID": lease })).await?;
        Ok(number(&renewed["result"]["TTL"]) > 0)
    }

    /// The stream is opened before the read, since one that starts in the past lags by up to 100 ms.
    pub async fn watch(&self, scope: &Scope, open: &mut Option<Stream>) -> Result<Vec<Entry>> {
        let mut stream = open.take();
        if let Some(live) = &mut stream {
            match timeout_at(live.ends, live.message()).await {
                Ok(message) => message?,
                Err(_) => stream = None,
            }
        }
        if stream.is_none() {
            stream = Some(self.servers.call(async |api| self.open(api, scope).await).await?);
        }
        let entries = self.read(scope).await?;
        *open = stream;
        Ok(entries)
    }

    async fn open(&self, api: &Api, scope: &Scope) -> Result<Stream> {
        let open = async || {
            let request = self.request(api, &["v3", "watch"], &json!({ "create_request": range(scope) })).await?;
            let response = http::open(request.timeout(WATCH_SPAN * 2)).await?;
            let mut stream = Stream { response, unread: Vec::new(), ends: Instant::now() + WATCH_SPAN };
            stream.message().await.map(|()| stream)
        };
        let late = || retry::transient(anyhow!("{} did not answer in time", api.address()));
        if let Ok(stream) = timeout(PATIENCE, open()).await.map_err(|_| late())? {
            return Ok(stream);
        }
        // A refused watch does not say why. A read does, and replaces a token that has expired.
        self.call_at(api, &["v3", "kv", "range"], &range(scope)).await?;
        timeout(PATIENCE, open()).await.map_err(|_| late())?
    }

    async fn call(&self, path: &[&str], body: &Value) -> Result<Value> {
        self.servers.call(async |api| self.call_at(api, path, body).await).await
    }

    async fn call_at(&self, api: &Api, path: &[&str], body: &Value) -> Result<Value> {
        let mut reply = api.send_unchecked(self.request(api, path, body).await?).await?;
        // Tokens expire, and are void after any change to users or roles. For a JWT, etcd 3.4 says so with a 500.
        let may_be_void = reply.status.is_client_error() || reply.status == StatusCode::INTERNAL_SERVER_ERROR;
        if may_be_void && self.token.take().is_some() {
            reply = api.send_unchecked(self.request(api, path, body).await?).await?;
        }
        answer(api, reply)
    }

    async fn request(&self, api: &Api, path: &[&str], body: &Value) -> Result<RequestBuilder> {
        let known = self.token.borrow().clone();
        let token = match known {
            None => self.log_in(api).await?,
            known => known,
        };
        Ok(token.into_iter().fold(post(api, path, body)?, |request, token| request.header(AUTHORIZATION, token)))
    }

    async fn log_in(&self, api: &Api) -> Result<Option<HeaderValue>> {
        let Some((name, password)) = self.servers.access.login()? else { return Ok(None) };
        let login = post(api, &["v3", "auth", "authenticate"], &json!({ "name": name, "password": password }))?;
        let reply = api.send_unchecked(login).await?;
        // As with etcdctl, so that members can be given their password before authentication is turned on.
        if reply.text().contains("authentication is not enabled") {
            return Ok(None);
        }
        let granted = answer(api, reply.masking(&password))?;
        let mut token = HeaderValue::try_from(granted["token"].as_str().context("etcd gave no token")?)?;
        token.set_sensitive(true);
        self.token.replace(Some(token.clone()));
        Ok(Some(token))
    }
}

fn post(api: &Api, path: &[&str], body: &Value) -> Result<RequestBuilder> {
    // A member that is cut off from the leader then says so, where it would have kept quiet.
    Ok(api.request(Method::POST, path)?.header("Grpc-Metadata-Hasleader", "true").json(body).timeout(PATIENCE))
}

fn answer(api: &Api, mut reply: http::Reply) -> Result<Value> {
    let body: Value = reply.json().unwrap_or_default();
    if let Some(message) = body["message"].as_str().or(body["error"]["message"].as_str()) {
        reply.body = message.into();
        if ["user name is empty", "authentication failed"].iter().any(|denial| message.contains(denial)) {
            reply.status = StatusCode::UNAUTHORIZED;
        } else if reply.status.is_success() || message.contains("lease not found") {
            return Err(retry::transient(reply.error()));
        }
        return Err(api.unless_refused(reply)?.error());
    }
    let reply = api.unless_refused(reply)?;
    if reply.status != StatusCode::NOT_FOUND {
        reply.success()?;
    }
    let from_etcd = body["header"].is_object() || body["result"].is_object();
    let fix = "check the address, and that etcd has `enable-grpc-gateway: true`";
    ensure!(from_etcd, "{} does not answer as etcd 3.4 or later does; {fix}", api.address());
    Ok(body)
}

/// An open watch.
pub struct Stream {
    response: Response,
    unread: Vec<u8>,
    ends: Instant,
}

impl Stream {
    /// Waits for the next line, which must be word that the watch has begun or has seen a change.
    async fn message(&mut self) -> Result<()> {
        let origin = http::origin(self.response.url());
        let ended = || retry::transient(anyhow!("etcd at {origin} ended a watch"));
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line: Value = serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap_or_default();
                let alive = line["result"].is_object() && line["result"]["canceled"] != true;
                return if alive { Ok(()) } else { Err(ended()) };
            }
            let chunk = self.response.chunk().await.map_err(|error| http::transport_error(&origin, error))?;
            self.unread.extend(chunk.filter(|_| self.unread.len() < MESSAGE_LIMIT).ok_or_else(ended)?);
        }
    }
}

fn range(scope: &Scope) -> Value {
    match scope {
        Scope::Key(key) => json!({ "key": encode(key) }),
        // `0` is the character after `/`.
        Scope::Folder(folder) => {
            json!({ "key": encode(folder), "range_end": encode(format!("{}0", folder.trim_end_matches('/'))) })
        }
    }
}

fn number(value: &Value) -> u64 {
    value.as_str().and_then(|digits| digits.parse().ok()).unwrap_or_default()
}

fn entries(found: &Value) -> Result<Vec<Entry>> {
    let entry = |pair: &Value| {
        let bytes = |field: &str| decode(pair[field].as_str().unwrap_or_default());
        Ok(Entry {
            key: String::from_utf8_lossy(&bytes("key")?).into_owned(),
            value: bytes("value")?,
            created: number(&pair["create_revision"]),
            modified: number(&pair["mod_revision"]),
            lease: pair["lease"].as_str().map(str::to_owned),
        })
    };
    found["kvs"].as_array().into_iter().flatten().map(entry).collect()
}

fn check(check: &Check<'_>) -> Value {
    // A key that does not exist has revision 0.
    let (key, revision) = match check {
        Check::Absent(key) => (*key, 0),
        Check::Unchanged(entry) => (entry.key.as_str(), entry.modified),
    };
    json!({ "key": encode(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision.to_string() })
}

fn change(change: &Change<'_>) -> Value {
    match change {
        Change::Put { key, value, lease } => {
            json!({ "request_put": { "key": encode(key), "value": encode(value), "lease": lease.unwrap_or("0") } })
        }
        Change::Delete(key) => json!({ "request_delete_range": { "key": encode(key) } }),
    }
}
