//! `chef`: deletes the node and then the client. The client goes last, since its key may be the one that signs.

mod ruby;
mod settings;
mod signing;

use anyhow::{Context as _, Result, bail, ensure};
use lameduck_core::text;
use lameduck_remote::net::api::{Api, Product};
use lameduck_remote::net::http;
use lameduck_remote::net::http::{Reply, Tls};
use lameduck_remote::values::ConfigPath;
use reqwest::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use settings::Settings;
use signing::Signer;
use url::Url;

use super::{Context, Environment, StepKind, service};
use crate::host::identity::{host_name, short_name};
use crate::host::placeholders::Place;
use crate::host::trust::Trust;

const CHEF: Product = Product {
    name: "Chef",
    if_unreachable: "check `server_url`, or `chef_server_url` in Chef's own config",
    if_refused: "check `node`, `user`, `key_file` and this machine's clock; a client that is deleted cannot sign",
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Chef {
    /// Where the other defaults come from. Default: /etc/chef/client.rb, /etc/cinc/client.rb, or CHEF_PROFILE in
    /// ~/.chef/credentials.
    config_file: Option<ConfigPath>,
    /// The organization's URL. Default: `chef_server_url`.
    server_url: Option<Url>,
    /// The node and client to delete. Default: `node_name` in client.rb, or this machine's full name.
    node: Option<String>,
    /// The user or client that signs. Default: the one in `config_file`, or the node's own client.
    user: Option<String>,
    /// Its private key. Default: `client_key`.
    key_file: Option<ConfigPath>,
    /// Succeeds if the server has neither the node nor the client, which otherwise counts as a wrong name. It needs
    /// another `user`, since a deleted client cannot ask.
    #[serde(default)]
    missing_ok: bool,
    /// The files for TLS: `ca_file`, `cert_file` and `key_file`. Chef's `trusted_certs` folder is trusted too.
    #[serde(default)]
    tls: Tls,
}

/// The step's record of how far an earlier attempt came.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    Found,
    NodeDeleted,
}

struct Session {
    api: Api,
    signer: Signer,
    node: String,
    source: NameSource,
}

/// Where the node's name came from.
#[derive(Clone, Copy, PartialEq)]
enum NameSource {
    /// The step's `node`.
    Given,
    /// `node_name` in client.rb, which an image may have brought from another machine.
    ChefConfig,
    /// The host name, which Chef takes if its config has no name.
    Guessed,
}

impl Chef {
    async fn connect(&self, context: &Context) -> Result<Session> {
        let settings = self.settings(&context.step.environment)?;
        let roots = settings.trusted_certificates()?;
        let url = self.url(settings.server_url)?;
        let source = match (&self.node, &settings.identity) {
            (Some(_), _) => NameSource::Given,
            (None, Some(_)) => NameSource::ChefConfig,
            (None, None) => NameSource::Guessed,
        };
        let identity = match settings.identity {
            // The step's own keys stand in for a name that only Ruby could work out.
            Some(Err(_)) if self.node.is_some() && (settings.is_a_node || self.user.is_some()) => None,
            None if settings.is_a_node && self.node.is_none() => {
                let name = service::full_host_name(context).await;
                Some(name.context("`hostname --fqdn` gives no name for this node; set `node`")?)
            }
            identity => identity.transpose()?,
        };
        let default_node = if settings.is_a_node { identity.clone() } else { None };
        let node = self.node.clone().or(default_node);
        let node = node.context("there is no client.rb to say which node this is; set `node`")?;
        check_name(&node)?;
        let user = self.user.clone().or(identity).unwrap_or_else(|| node.clone());
        let signer = Signer::new(user, &self.key(settings.key_file)?)?;
        Ok(Session { api: Api::trusting(CHEF, url, &self.tls, roots)?, signer, node, source })
    }

    fn settings(&self, environment: &Environment) -> Result<Settings> {
        let is_complete = self.server_url.is_some() && self.node.is_some() && self.key_file.is_some();
        match Settings::load(self.config_file.as_deref(), environment) {
            // A workstation that is itself a node has a client.rb that only root can read.
            Err(_) if is_complete && self.config_file.is_none() => Ok(Settings::default()),
            settings => settings,
        }
    }

    fn url(&self, default: Option<Result<String>>) -> Result<Url> {
        if let Some(url) = &self.server_url {
            return Ok(url.clone());
        }
        let url = default.context("no Chef config names a server; set `server_url` or `config_file`")??;
        url.parse().context("`chef_server_url` is not a URL; correct it or set `server_url`")
    }

    fn key(&self, default: Option<Result<std::path::PathBuf>>) -> Result<std::path::PathBuf> {
        let key = self.key_file.as_ref().map(|path| Ok(path.0.clone())).or(default);
        key.context("no Chef config names a key; set `key_file` or `config_file`")?
    }

    /// Returns whether the node or the client exists. That neither does is an error unless `missing_ok` is set.
    async fn find(&self, session: &Session) -> Result<bool> {
        if session.exists("nodes").await? || session.exists("clients").await? {
            session.require_own_node().await?;
            return Ok(true);
        }
        ensure!(
            self.missing_ok,
            "Chef at {} has no node or client {:?}; correct `node` and the organization in the URL, \
             or set `missing_ok = true` if they may be gone already",
            session.api.address(),
            session.node
        );
        Ok(false)
    }
}

impl Session {
    /// Whether `collection` has an entry for the node.
    async fn exists(&self, collection: &str) -> Result<bool> {
        self.existed(collection, self.send(Method::GET, collection).await?)
    }

    /// Like `exists`, for when the step may have deleted the client that signs.
    async fn still_exists(&self, collection: &str) -> Result<bool> {
        let reply = self.send(Method::GET, collection).await?;
        if self.refuses_own_key(&reply) { Ok(false) } else { self.existed(collection, reply) }
    }

    /// Refuses a node that the step does not name, unless it is this machine's. Chef records the host at each run.
    async fn require_own_node(&self) -> Result<()> {
        if self.source == NameSource::Given {
            return Ok(());
        }
        let reply = self.send(Method::GET, "nodes").await?;
        let saved: serde_json::Value = reply.json().unwrap_or_default();
        self.existed("nodes", reply)?;
        let node = &self.node;
        match saved["automatic"]["hostname"].as_str() {
            Some(host) => ensure!(
                short_name(host).eq_ignore_ascii_case(short_name(&host_name())),
                "Chef last ran for {node} on {}, which is not this machine; set `node`",
                text::one_line(host, 80)
            ),
            // The server has accepted the key, so this machine holds that client's.
            None => ensure!(
                self.source == NameSource::ChefConfig || self.signer.user == *node,
                "only the host name says that {node} is this machine, which is too little to delete it; set `node`"
            ),
        }
        Ok(())
    }

    /// Deletes the node's entry in `collection`. With `client_may_be_gone`, a refusal of the client's own key counts as
    /// success: an earlier call, whose reply was lost, has deleted it.
    async fn delete(&self, collection: &str, client_may_be_gone: bool) -> Result<()> {
        let reply = self.send(Method::DELETE, collection).await?;
        if client_may_be_gone && self.refuses_own_key(&reply) {
            return Ok(());
        }
        self.existed(collection, reply).map(drop)
    }

    /// Whether the node's own client signed, and the server does not know its key.
    fn refuses_own_key(&self, reply: &Reply) -> bool {
        // A wrong clock gets the same status, and a proxy may send it too.
        let is_from_chef = reply.json::<serde_json::Value>().is_ok_and(|body| !body["error"].is_null());
        let is_refusal = reply.status == StatusCode::UNAUTHORIZED && is_from_chef && !reply.text().contains("clock");
        is_refusal && self.signer.user == self.node
    }

    async fn send(&self, method: Method, collection: &str) -> Result<Reply> {
        let segments = [collection, &self.node];
        let headers = self.signer.headers(method.as_str(), self.api.url(&segments)?.path())?;
        let request = self.api.request(method, &segments)?;
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        self.api.send_unchecked(request).await
    }

    /// Whether a 404 is about this node. Any web server can send a 404, and so does Chef for an unknown organization.
    fn names_the_node(&self, reply: &Reply) -> bool {
        let message = reply.json::<serde_json::Value>().unwrap_or_default()["error"].to_string();
        message.split([' ', '\'', '"']).any(|word| word == self.node) && !message.contains("organization '")
    }

    /// Whether `reply` shows that the node's entry in `collection` existed.
    fn existed(&self, collection: &str, reply: Reply) -> Result<bool> {
        match reply.status {
            StatusCode::NOT_FOUND if self.names_the_node(&reply) => Ok(false),
            StatusCode::FORBIDDEN => bail!(
                "Chef at {} forbids {} access to {collection}/{} ({}); grant it read and delete, or set `user` and \
                 `key_file` to an admin's",
                reply.origin,
                self.signer.user,
                self.node,
                text::one_line(&reply.text(), 80)
            ),
            _ => self.api.unless_refused(reply)?.success()?.json::<serde_json::Value>().map(|_| true),
        }
    }
}

fn check_name(name: &str) -> Result<()> {
    let is_valid = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
    ensure!(is_valid, "{name:?} is not a Chef name, which has only letters, digits and -_.:");
    Ok(())
}

impl StepKind for Chef {
    fn describe(&self) -> String {
        format!("delete the node and client of {}", self.node.as_deref().unwrap_or("this machine"))
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(self.node.iter_mut().chain(&mut self.user))
    }

    fn validate(&self) -> Result<()> {
        self.server_url.iter().try_for_each(http::check_scheme)?;
        self.node.iter().chain(&self.user).try_for_each(|name| check_name(name))
    }

    /// Checks only a `key_file`. Chef's own files are left to `probe`, since a node gets them from its first Chef run,
    /// which may come later.
    fn verify(&self, _: &Environment, _: Trust) -> Result<()> {
        self.key_file.iter().try_for_each(|path| Signer::new(String::new(), path).map(drop))
    }

    fn irreversible(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let session = self.connect(context).await?;
        let (node, address) = (&session.node, session.api.address());
        context.detail(format!("deleting {node} from Chef at {address}"));
        let subject = format!("{node} at {address}");
        let earlier = context.recall_about::<Stage>(&subject)?;
        if earlier.is_none() {
            if !context.retry(async || self.find(&session).await).await? {
                context.detail(format!("Chef at {address} has no {node}"));
                return Ok(());
            }
            context.remember_about(&subject, &Stage::Found).await?;
        } else if context.retry(async || session.still_exists("nodes").await).await? {
            // Another machine may have taken the name since.
            context.retry(async || session.require_own_node().await).await?;
        }
        // Delete the node even if an earlier attempt did: Chef may have run since, and saved it again.
        let node_deleted = earlier == Some(Stage::NodeDeleted);
        context.retry(async || session.delete("nodes", node_deleted).await).await?;
        context.remember_about(&subject, &Stage::NodeDeleted).await?;
        let mut may_have_asked = node_deleted;
        context.retry(async || session.delete("clients", std::mem::replace(&mut may_have_asked, true)).await).await?;
        context.detail(format!("deleted the node and client {node}"));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let session = self.connect(context).await?;
        for collection in ["nodes", "clients"] {
            if session.still_exists(collection).await? {
                return Ok(Some(format!("Chef at {} has {collection}/{} again", session.api.address(), session.node)));
            }
        }
        Ok(None)
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let session = self.connect(context).await?;
        let verb = if self.find(&session).await? { "has" } else { "has no" };
        Ok(Some(format!(
            "Chef at {} accepts {} and {verb} {}",
            session.api.address(),
            session.signer.user,
            session.node
        )))
    }
}
