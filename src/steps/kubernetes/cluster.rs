//! Calls an API server, and turns its error replies into errors that name a fix.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use lameduck_core::text;
use lameduck_remote::net::api::Api;
use lameduck_remote::net::http;
use lameduck_remote::net::http::Reply;
use lameduck_remote::retry;
use reqwest::header::{CONTENT_TYPE, DATE};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::access::Access;
use crate::steps::Context;

/// The number of objects in a page of a list, unless such a page is past the size limit of a reply.
const PAGE_SIZE: usize = 250;
/// The most objects in all pages of a list. It is as many pods as Kubernetes supports in a whole cluster.
const LIST_LIMIT: usize = 150_000;

/// A connection to one cluster's API server.
pub struct Cluster<'a> {
    pub context: &'a Context,
    pub address: String,
    /// The namespace that the kubeconfig's context names.
    pub namespace: String,
    access: Access<'a>,
    api: Mutex<Rc<Api>>,
    page_size: Cell<usize>,
    last_date: Cell<Option<Timestamp>>,
}

/// The body of an error reply.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ErrorBody {
    pub message: String,
    details: Details,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Details {
    causes: Vec<Cause>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
    message: String,
}

impl ErrorBody {
    pub fn of(reply: &Reply) -> Self {
        reply.json().unwrap_or_else(|_| Self { message: reply.text().into_owned(), ..Self::default() })
    }

    pub fn cause(&self, reason: &str) -> Option<&str> {
        self.details.causes.iter().find(|cause| cause.reason == reason).map(|cause| cause.message.as_str())
    }
}

/// One page of a list. `kind` is required, so that no other server's JSON can pass for an empty list.
#[derive(Deserialize)]
struct Page<T> {
    #[serde(rename = "kind")]
    _kind: String,
    metadata: PageMetadata,
    items: Vec<T>,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(default, rename = "continue")]
    next: String,
}

impl<'a> Cluster<'a> {
    pub async fn connect(access: Access<'a>, context: &'a Context) -> Result<Self> {
        let session = access.connect(context).await?;
        let address = session.api.address().to_string();
        context.detail(format!("waiting for {address} to answer"));
        let (namespace, api) = (session.namespace, Mutex::new(Rc::new(session.api)));
        Ok(Self {
            context,
            address,
            namespace,
            access,
            api,
            page_size: Cell::new(PAGE_SIZE),
            last_date: Cell::new(None),
        })
    }

    /// The time of the last reply by the server's clock, which dates the objects and may differ from this machine's.
    pub fn server_time(&self) -> Timestamp {
        self.last_date.get().unwrap_or_else(Timestamp::now)
    }

    /// Sends a request, and returns the reply whatever its status. Tokens and certificates expire during a long drain,
    /// so a 401 renews them once.
    pub async fn call(&self, method: Method, path: &[&str], query: &[(&str, &str)], body: &Value) -> Result<Reply> {
        let send = async |api: &Api| {
            let mut request = api.request(method.clone(), path)?.query(query);
            if method == Method::PATCH {
                request = request.header(CONTENT_TYPE, "application/merge-patch+json");
            }
            api.send_unchecked(if body.is_null() { request } else { request.json(body) }).await
        };
        let used = self.api.lock().await.clone();
        let reply = send(&used).await?;
        let date = reply.header(DATE.as_str()).and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
        self.last_date.set(date.or(self.last_date.get()));
        if reply.status != StatusCode::UNAUTHORIZED {
            return Ok(reply);
        }
        let mut current = self.api.lock().await;
        if Rc::ptr_eq(&current, &used) {
            let renewed = self.access.connect(self.context).await?.api;
            // Someone may have switched the file's current context meanwhile.
            if renewed.address() != used.address() {
                return Ok(reply);
            }
            *current = Rc::new(renewed);
        }
        let renewed = current.clone();
        drop(current);
        send(&renewed).await
    }

    pub async fn read(&self, path: &[&str]) -> Result<Reply> {
        self.call(Method::GET, path, &[], &Value::Null).await
    }

    /// Reads an object. Returns `None` if there is no such object.
    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<Option<T>> {
        self.found(self.read(path).await?)?.map(|reply| reply.json()).transpose()
    }

    pub async fn list<T: DeserializeOwned>(&self, path: &[&str], selectors: &[(&str, &str)]) -> Result<Vec<T>> {
        let (mut items, mut next) = (Vec::new(), String::new());
        loop {
            let size = self.page_size.get();
            let limit = size.to_string();
            let query = [selectors, &[("limit", &limit), ("continue", &next)]].concat();
            let page: Page<T> = match self.call(Method::GET, path, &query, &Value::Null).await {
                Err(error) if error.is::<http::TooLarge>() && size > 1 => {
                    self.page_size.set(size.div_ceil(5));
                    continue;
                }
                reply => self.success(reply?)?.json()?,
            };
            items.extend(page.items);
            ensure!(items.len() <= LIST_LIMIT, "{} lists more than the limit of {LIST_LIMIT} objects", self.address);
            next = page.metadata.next;
            if next.is_empty() {
                return Ok(items);
            }
        }
    }

    /// Whether the credentials may do this. `resource` is `pods`, `pods/eviction` or `deployments.apps`.
    pub async fn may(&self, verb: &str, resource: &str, namespace: &str, name: &str) -> Result<bool> {
        let (plural, group) = resource.split_once('.').unwrap_or((resource, ""));
        let (plural, part) = plural.split_once('/').unwrap_or((plural, ""));
        let body = json!({ "spec": { "resourceAttributes": {
            "verb": verb, "group": group, "resource": plural, "subresource": part, "namespace": namespace, "name": name,
        }}});
        let path = ["apis", "authorization.k8s.io", "v1", "selfsubjectaccessreviews"];
        let review: Value = self.success(self.call(Method::POST, &path, &[], &body).await?)?.json()?;
        is_allowed(&review["status"])
    }

    /// Fails unless the credentials [`may`](Self::may) do this.
    pub async fn require(&self, verb: &str, resource: &str, namespace: &str, name: &str) -> Result<()> {
        ensure!(
            self.may(verb, resource, namespace, name).await?,
            "at {} these credentials may not {verb} {resource}; grant that with RBAC, or set `kubeconfig`",
            self.address
        );
        Ok(())
    }

    /// Returns the reply if it is a success, and `None` if the API server reports that there is no such object.
    pub fn found(&self, reply: Reply) -> Result<Option<Reply>> {
        // Only the API server's own 404 counts, not a proxy's.
        let absent = reply.status == StatusCode::NOT_FOUND
            && reply.json::<Value>().is_ok_and(|status| status["reason"] == "NotFound");
        if absent { Ok(None) } else { self.success(reply).map(Some) }
    }

    pub fn success(&self, reply: Reply) -> Result<Reply> {
        if reply.status.is_success() { Ok(reply) } else { Err(self.error(&reply)) }
    }

    pub fn error(&self, reply: &Reply) -> anyhow::Error {
        let (address, message) = (&self.address, text::one_line(&ErrorBody::of(reply).message, 170));
        match reply.status {
            StatusCode::UNAUTHORIZED => {
                anyhow!("{address} refused the credentials (401); renew those in the kubeconfig, or set `kubeconfig`")
            }
            StatusCode::FORBIDDEN => anyhow!("{address} refused: {message}; grant that with RBAC, or set `kubeconfig`"),
            // The object changed since it was read, or a list's next page has expired.
            StatusCode::CONFLICT | StatusCode::GONE => retry::transient(anyhow!("{address} answered: {message}")),
            status if http::is_transient_status(status) => reply.error(),
            status => anyhow!("{address} answered {status}: {message}"),
        }
    }
}

/// Reads the status of an access review. An authorizer that is down has refused nothing.
fn is_allowed(status: &Value) -> Result<bool> {
    let is_decided = status["allowed"] == true || status["denied"] == true;
    match status["evaluationError"].as_str().filter(|error| !error.is_empty() && !is_decided) {
        Some(error) => Err(retry::transient(anyhow!("the cluster cannot check the credentials' rights: {error}"))),
        None => Ok(status["allowed"] == true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authorizer_that_is_down_gives_no_answer() {
        let read = |status| is_allowed(&status).ok();
        assert_eq!(read(json!({ "allowed": false })), Some(false));
        assert_eq!(read(json!({ "allowed": false, "evaluationError": "connection refused" })), None);
        assert_eq!(read(json!({ "allowed": true, "evaluationError": "connection refused" })), Some(true));
    }
}
