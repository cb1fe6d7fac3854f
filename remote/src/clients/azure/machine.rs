//! The Resource Manager's calls about one virtual machine, or one member of a uniform scale set.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use lameduck_core::text;
use reqwest::header::IF_MATCH;
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::credentials::Credentials;
use super::user_data;
use crate::net::http::{self, Reply, Tls};
use crate::retry;
use crate::variables::Variables;

const COMPUTE_VERSION: &str = "2024-07-01";
const GRAPH_VERSION: &str = "2021-03-01";
const TAGS_VERSION: &str = "2021-04-01";
/// The codes of a 404 that is about the machine, its scale set or its resource group. Any other is an error.
const MISSING: [&str; 4] = ["ResourceNotFound", "ResourceGroupNotFound", "ParentResourceNotFound", "NotFound"];

/// A machine's resource id, in its parts.
pub struct ResourceId {
    segments: Vec<String>,
}

impl ResourceId {
    pub fn parse(id: &str) -> Result<Self> {
        let lower = id.to_lowercase();
        match lower.split('/').collect::<Vec<_>>()[..] {
            ["", "subscriptions", _, "resourcegroups", _, "providers", "microsoft.compute", ref rest @ ..]
                if matches!(rest, ["virtualmachines", _] | ["virtualmachinescalesets", _, "virtualmachines", _]) => {}
            _ => bail!("{id:?} is not a machine's resource id, which ends in /virtualMachines/NAME"),
        }
        Ok(Self { segments: id.split('/').skip(1).map(str::to_owned).collect() })
    }

    pub fn subscription(&self) -> &str {
        &self.segments[1]
    }

    pub fn resource_group(&self) -> &str {
        &self.segments[3]
    }

    fn is_in_scale_set(&self) -> bool {
        self.segments.len() > 8
    }
}

/// A machine as the API describes it.
pub struct Description {
    document: Value,
    /// What gates have stored with it, by key.
    pub values: BTreeMap<String, String>,
}

impl Description {
    pub fn name(&self) -> Option<&str> {
        self.document["name"].as_str()
    }

    /// Unlike its resource id, this is never given to another machine.
    pub fn unique_id(&self) -> Option<&str> {
        self.document["properties"]["vmId"].as_str()
    }

    fn user_data(&self) -> &str {
        self.document["properties"]["userData"].as_str().unwrap_or_default()
    }
}

#[derive(Default, Deserialize)]
struct ErrorReply {
    error: Coded,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Coded {
    code: String,
    message: String,
}

pub struct Machine {
    pub id: ResourceId,
    credentials: Credentials,
    client: Client,
    token: RefCell<Option<String>>,
}

impl Machine {
    pub fn new(id: ResourceId, endpoint: Option<&Url>, login: Option<&Url>, variables: &Variables) -> Result<Self> {
        let credentials = Credentials::find(endpoint, login, variables)?;
        let client = http::client_with(&credentials.endpoint, &Tls::default(), variables)?;
        Ok(Self { id, credentials, client, token: RefCell::default() })
    }

    pub fn endpoint(&self) -> String {
        http::origin(&self.credentials.endpoint)
    }

    /// The resource id of the machine whose `vmId` is the UUID `unique_id`, if it has moved to another group or
    /// subscription. Resource Graph lags behind, so what it finds counts unless a lookup disproves it.
    pub async fn moved_to(&self, unique_id: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Rows {
            data: Vec<BTreeMap<String, String>>,
        }
        let query = format!(
            "Resources | where type =~ 'microsoft.compute/virtualmachines' and properties.vmId =~ '{unique_id}' | project id"
        );
        let url = http::join(&self.credentials.endpoint, &["providers", "Microsoft.ResourceGraph", "resources"])?;
        let request = self.client.post(url).query(&[("api-version", GRAPH_VERSION)]);
        let reply =
            self.send(request.json(&json!({ "query": query, "options": { "resultFormat": "objectArray" } }))).await?;
        for id in accepted(reply)?.json::<Rows>()?.data.into_iter().filter_map(|mut row| row.remove("id")) {
            let other = ResourceId::parse(&id)?;
            if self.id.segments.iter().zip(&other.segments).all(|(ours, its)| ours.eq_ignore_ascii_case(its)) {
                continue;
            }
            let reply = match self.find(self.request_about(&other, Method::GET, &[], COMPUTE_VERSION)?).await {
                Ok(Some(reply)) => reply,
                Ok(None) => continue,
                Err(error) if retry::is_transient(&error) => return Err(error),
                Err(_) => return Ok(Some(id)),
            };
            let machine = Description { document: reply.json()?, values: BTreeMap::new() };
            if machine.unique_id().is_some_and(|its| its.eq_ignore_ascii_case(unique_id)) {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    pub async fn describe(&self) -> Result<Option<Description>> {
        let mut request = self.request(Method::GET, &[], COMPUTE_VERSION)?;
        if self.id.is_in_scale_set() {
            request = request.query(&[("$expand", "userData")]);
        }
        let Some(reply) = self.find(request).await? else { return Ok(None) };
        let mut machine = Description { document: reply.json()?, values: BTreeMap::new() };
        machine.values = match self.id.is_in_scale_set() {
            true => user_data::values(machine.user_data()),
            false => BTreeMap::deserialize(&machine.document["tags"]).unwrap_or_default(),
        };
        Ok(Some(machine))
    }

    /// The word after `PowerState/`. It is empty while Azure shows none, and `None` if the machine does not exist.
    pub async fn power_state(&self) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct InstanceView {
            #[serde(default)]
            statuses: Vec<Coded>,
        }
        let request = self.request(Method::GET, &["instanceView"], COMPUTE_VERSION)?;
        let Some(reply) = self.find(request).await? else { return Ok(None) };
        let InstanceView { statuses } = reply.json()?;
        Ok(Some(statuses.iter().find_map(|it| it.code.strip_prefix("PowerState/")).unwrap_or_default().to_owned()))
    }

    /// A signed address of the serial console's log, which lasts for two hours.
    pub async fn serial_log_url(&self) -> Result<Url> {
        let request = self.request(Method::POST, &["retrieveBootDiagnosticsData"], COMPUTE_VERSION)?;
        let reply = self.send(request.header("Content-Length", "0")).await?;
        let advice = "cannot find the serial log; the machine needs boot diagnostics";
        let found: Value = accepted(reply).context(advice)?.json()?;
        found["serialConsoleLogBlobUri"].as_str().and_then(|url| url.parse().ok()).context(advice)
    }

    /// Stores `values`, or with `remove` deletes those that are still the same. `seen` must be fresh.
    pub async fn change(&self, seen: Description, values: BTreeMap<String, String>, remove: bool) -> Result<()> {
        if !self.id.is_in_scale_set() {
            let path = ["providers", "Microsoft.Resources", "tags", "default"];
            let body =
                json!({ "operation": if remove { "Delete" } else { "Merge" }, "properties": { "tags": values } });
            return accepted(self.send(self.request(Method::PATCH, &path, TAGS_VERSION)?.json(&body)).await?).map(drop);
        }
        let mut all = seen.values.clone();
        if remove {
            all.retain(|key, value| values.get(key) != Some(value));
        } else {
            all.extend(values);
        }
        let user_data = user_data::with_values(seen.user_data(), &all)?;
        let Value::Object(mut model) = seen.document else { bail!("Azure's description of the machine is no object") };
        // Its extensions are resources of their own.
        model.remove("resources");
        let properties = model.get_mut("properties").and_then(Value::as_object_mut);
        properties.context("Azure's description of the machine is empty")?.insert("userData".into(), user_data.into());
        let mut request = self.request(Method::PUT, &[], COMPUTE_VERSION)?.json(&model);
        if let Some(version) = model.get("etag").and_then(Value::as_str) {
            request = request.header(IF_MATCH, version);
        }
        accepted(self.send(request).await?).map(drop)
    }

    fn request(&self, method: Method, path: &[&str], version: &str) -> Result<RequestBuilder> {
        self.request_about(&self.id, method, path, version)
    }

    fn request_about(&self, id: &ResourceId, method: Method, path: &[&str], version: &str) -> Result<RequestBuilder> {
        let segments: Vec<&str> = id.segments.iter().map(String::as_str).chain(path.iter().copied()).collect();
        let url = http::join(&self.credentials.endpoint, &segments)?;
        Ok(self.client.request(method, url).query(&[("api-version", version)]))
    }

    async fn find(&self, request: RequestBuilder) -> Result<Option<Reply>> {
        let reply = self.send(request).await?;
        let code = reply.json::<ErrorReply>().unwrap_or_default().error.code;
        let is_missing = reply.status == StatusCode::NOT_FOUND && MISSING.contains(&code.as_str());
        if is_missing { Ok(None) } else { accepted(reply).map(Some) }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Reply> {
        let cached = self.token.take();
        let was_cached = cached.is_some();
        let token = match cached {
            Some(token) => token,
            None => self.credentials.token().await?,
        };
        self.token.replace(Some(token.clone()));
        let reply = http::send(request.bearer_auth(&token)).await?.masking(&token);
        if reply.status == StatusCode::UNAUTHORIZED && was_cached {
            self.token.take();
            return Err(retry::transient(anyhow!("the Azure token has expired")));
        }
        Ok(reply)
    }
}

fn accepted(reply: Reply) -> Result<Reply> {
    let Some(ErrorReply { error }) = reply.json().ok().filter(|_| !reply.status.is_success()) else {
        return reply.success();
    };
    let cause = text::one_line(&format!("{}: {}", error.code, error.message), 400);
    let described = anyhow!("{} answered {}: {cause}", reply.origin, reply.status);
    // Another operation on the machine is under way, or has changed it since it was read.
    let is_busy = reply.status == StatusCode::PRECONDITION_FAILED
        || ["Conflict", "OperationPreempted", "AnotherOperationInProgress"].contains(&error.code.as_str());
    Err(if is_busy { retry::transient(described) } else { retry::reworded(&reply.error(), described) })
}
