//! The one HTTP client setup: verified TLS, no redirects, and a limit on every reply.
//!
//! Errors name a server by its origin alone, since a path or query may contain a secret.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lameduck_core::text;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, StatusCode};
use rustls::pki_types::CertificateDer;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use super::{proxy_and_roots, tls};
use crate::values::ConfigPath;
use crate::variables::Variables;
use crate::{blocking, files, retry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a connection is left silent before it is probed.
pub const TCP_KEEPALIVE: Duration = Duration::from_secs(15);
/// The default limit on a whole request. A long poll sets its own with `RequestBuilder::timeout`.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const REPLY_LIMIT: usize = 1 << 20;

/// A private certificate authority, and a client certificate.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// PEM certificates to trust instead of the system's.
    pub ca_file: Option<ConfigPath>,
    /// A PEM client certificate.
    pub cert_file: Option<ConfigPath>,
    /// Its private key, unless `cert_file` holds that too.
    pub key_file: Option<ConfigPath>,
}

impl Tls {
    /// These keys, completed from the variables that name the CA, the client certificate and its key.
    pub fn or_variables(&self, variables: &Variables, [ca, certificate, key]: [&str; 3]) -> Self {
        let ca_file = variables.path(self.ca_file.as_ref(), ca);
        if self.cert_file.is_some() {
            // A key from a variable would belong to another certificate.
            return Self { ca_file, ..self.clone() };
        }
        Self {
            ca_file,
            cert_file: variables.path(None, certificate),
            key_file: variables.path(self.key_file.as_ref(), key),
        }
    }

    /// Reads the files.
    pub fn load(&self) -> Result<tls::Settings> {
        Ok(tls::Settings { authorities: self.authorities()?, identity: self.identity()?, ..tls::Settings::default() })
    }

    fn authorities(&self) -> Result<Option<Vec<CertificateDer<'static>>>> {
        let Some(path) = &self.ca_file else { return Ok(None) };
        let certificates = tls::read_certificates(path)?;
        ensure!(!certificates.is_empty(), "{path} holds no PEM certificate");
        Ok(Some(certificates))
    }

    fn identity(&self) -> Result<Option<tls::Identity>> {
        let Some(certificate) = &self.cert_file else {
            ensure!(self.key_file.is_none(), "`key_file` needs a `cert_file`");
            return Ok(None);
        };
        let key = self.key_file.as_ref().unwrap_or(certificate);
        tls::Identity::from_pem(&files::read(certificate, files::SMALL)?, &files::read(key, files::SMALL)?)
            .map(Some)
            .with_context(|| format!("cannot use the client certificate {certificate} with the key in {key}"))
    }
}

/// The system's name resolver, run off the async thread.
pub(super) struct SystemResolver {
    /// The host to look up in place of the one in the URL.
    pub override_host: Option<String>,
}

impl Resolve for SystemResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let address = format!("{}:0", self.override_host.as_deref().unwrap_or(name.as_str()));
        Box::pin(async move { Ok(Box::new(blocking::look_up(&address).await?.into_iter()) as Addrs) })
    }
}

/// The settings for talking to `server`, for a caller that has more to add.
pub fn builder(server: &Url, tls: &Tls) -> Result<ClientBuilder> {
    builder_with(server, tls, Variables::process())
}

/// Like [`builder`], with the proxy and the certificates that `variables` name.
pub fn builder_with(server: &Url, tls: &Tls, variables: &Variables) -> Result<ClientBuilder> {
    builder_from(server, tls.load()?, variables)
}

pub(super) fn builder_from(server: &Url, tls: tls::Settings, variables: &Variables) -> Result<ClientBuilder> {
    check_scheme(server)?;
    let builder = Client::builder()
        .user_agent(concat!("lameduck/", env!("CARGO_PKG_VERSION")))
        // A redirect would carry tokens to a server that nobody chose.
        .redirect(reqwest::redirect::Policy::none())
        .dns_resolver(SystemResolver { override_host: None })
        .tls_backend_preconfigured(tls.into_config(variables)?)
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_keepalive(TCP_KEEPALIVE)
        .timeout(REQUEST_TIMEOUT);
    Ok(if is_local(server) { builder.no_proxy() } else { proxy_and_roots::with_proxies(builder, variables) })
}

pub fn client(server: &Url, tls: &Tls) -> Result<Client> {
    client_with(server, tls, Variables::process())
}

pub fn client_with(server: &Url, tls: &Tls, variables: &Variables) -> Result<Client> {
    builder_with(server, tls, variables)?
        .build()
        .with_context(|| format!("cannot set up a client for {}", origin(server)))
}

/// A client for a cloud's metadata service, which no proxy may see.
pub fn metadata_client(server: &Url) -> Result<Client> {
    Ok(builder(server, &Tls::default())?.no_proxy().timeout(CONNECT_TIMEOUT).build()?)
}

pub fn check_scheme(url: &Url) -> Result<()> {
    match url.scheme() {
        "http" | "https" => Ok(()),
        _ => bail!("a URL must start with http:// or https://"),
    }
}

/// Shows that a server answers, TLS included, without touching the path that `url` names.
pub async fn reach(url: &Url, tls: &Tls) -> Result<String> {
    let reply = send(client(url, tls)?.head(origin(url))).await?;
    Ok(format!("{} answers", reply.origin))
}

/// Whether the server is this machine or on its link, so that no proxy could reach it.
pub fn is_local(server: &Url) -> bool {
    match server.host() {
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_link_local(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => name == "localhost",
        None => false,
    }
}

pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// `base` with more path segments, each of which stays one segment whatever it holds.
pub fn join(base: &Url, segments: &[&str]) -> Result<Url> {
    if let Some(segment) = segments.iter().find(|segment| matches!(**segment, "" | "." | "..")) {
        bail!("{segment:?} is not a valid name");
    }
    let mut url = base.clone();
    url.path_segments_mut()
        .map_err(|()| anyhow!("a URL must start with http:// or https://"))?
        .pop_if_empty()
        .extend(segments);
    Ok(url)
}

/// A whole reply, of any status.
#[derive(Debug)]
pub struct Reply {
    pub origin: String,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    /// The reply if its status is 2xx.
    pub fn success(self) -> Result<Self> {
        if self.status.is_success() { Ok(self) } else { Err(self.error()) }
    }

    /// The status as an error that quotes the start of the body.
    pub fn error(&self) -> anyhow::Error {
        let excerpt = text::one_line(&self.text(), 200);
        let separator = if excerpt.is_empty() { "" } else { ": " };
        self.classify(anyhow!("{} answered {}{separator}{excerpt}", self.origin, self.status))
    }

    /// The status alone, for a server that may echo a secret.
    pub fn error_without_body(&self) -> anyhow::Error {
        self.classify(anyhow!("{} answered {}", self.origin, self.status))
    }

    /// Takes `secret` out of an error reply, since a server may echo the request that it refuses.
    pub fn masking(mut self, secret: &str) -> Self {
        if !self.status.is_success() && !secret.is_empty() {
            self.body = self.text().replace(secret, "[secret]").into_bytes();
        }
        self
    }

    /// Marks `error` as transient if the status is, with the delay that `Retry-After` asks for.
    fn classify(&self, error: anyhow::Error) -> anyhow::Error {
        if !is_transient_status(self.status) {
            return error;
        }
        let seconds = self.header(RETRY_AFTER.as_str()).and_then(|value| value.parse().ok());
        retry::transient_for(error, seconds.map(Duration::from_secs))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).with_context(|| format!("{} sent an unexpected reply", self.origin))
    }
}

/// The error for a reply that is past its limit. A caller may ask for less at a time.
#[derive(Debug)]
pub struct TooLarge {
    origin: String,
    limit: usize,
}

impl std::fmt::Display for TooLarge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} sent a reply larger than the limit of {} KiB", self.origin, self.limit >> 10)
    }
}

impl std::error::Error for TooLarge {}

pub fn is_transient_status(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 425 | 429 | 500 | 502..=504)
}

/// Sends a request and reads a reply of up to 1 MiB.
pub async fn send(request: RequestBuilder) -> Result<Reply> {
    send_with_limit(request, REPLY_LIMIT).await
}

pub async fn send_with_limit(request: RequestBuilder, limit: usize) -> Result<Reply> {
    let mut response = open(request).await?;
    let origin = origin(response.url());
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| transport_error(&origin, error))? {
        if body.len() + chunk.len() > limit {
            bail!(TooLarge { origin, limit });
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Reply { origin, status: response.status(), headers: std::mem::take(response.headers_mut()), body })
}

/// Sends a request and leaves the body, and its limit, to the caller.
pub async fn open(request: RequestBuilder) -> Result<Response> {
    let (client, request) = request.build_split();
    let request = request.map_err(reqwest::Error::without_url).context("cannot build the request")?;
    let origin = origin(request.url());
    client.execute(request).await.map_err(|error| transport_error(&origin, error))
}

/// Describes a request that got no reply. The error is transient, unless TLS refused the connection.
pub fn transport_error(origin: &str, error: reqwest::Error) -> anyhow::Error {
    if error.is_timeout() {
        return retry::transient(anyhow!("{origin} did not answer in time"));
    }
    let error = anyhow::Error::new(error.without_url());
    match error.chain().find_map(tls_cause) {
        Some(cause) => anyhow!("TLS with {origin} failed: {cause}; check the CA and the client certificate"),
        None => {
            let cause = error.root_cause();
            retry::failed_connection(anyhow!("cannot reach {origin}: {cause}"), cause.downcast_ref())
        }
    }
}

/// The TLS error in `error`, if any. `io::Error` leaves the error it wraps out of the chain of sources.
fn tls_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => tls_cause(wrapper.get_ref()?),
        None => error.downcast_ref(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_path_segment() {
        let base = Url::parse("http://127.0.0.1/v1/").unwrap();
        let url = join(&base, &["nodes", "a/b?c#d"]).unwrap();
        assert_eq!(url.as_str(), "http://127.0.0.1/v1/nodes/a%2Fb%3Fc%23d");
        assert!(join(&base, &["nodes", ".."]).is_err());
    }

    #[test]
    fn an_origin_holds_no_secret() {
        let url = Url::parse("https://user:secret@hooks.example:8443/secret?secret").unwrap();
        assert_eq!(origin(&url), "https://hooks.example:8443");
    }
}
