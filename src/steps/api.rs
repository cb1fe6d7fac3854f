//! A product's JSON API at one address, with errors that say which setting to correct.

use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use url::Url;

use super::Environment;
use crate::config::ConfigPath;
use crate::http::{self, Reply, Tls};
use crate::{files, retry, text};

/// Lists of allocations or shards grow with the cluster.
const REPLY_LIMIT: usize = 16 << 20;

/// How errors speak of a product.
#[derive(Debug, Clone, Copy)]
pub struct Product {
    pub name: &'static str,
    /// Follows "cannot reach ADDRESS: CAUSE; ".
    pub if_unreachable: &'static str,
    /// Follows "ADDRESS refused the credentials (STATUS); ".
    pub if_refused: &'static str,
}

/// Where a product's usual variables are looked up. A key in the config comes before any of them.
#[derive(Debug, Clone, Copy)]
pub enum Variables<'a> {
    /// The step's `env` and `env_file`, then the process's own.
    Step(&'a Environment),
    Process,
}

impl Variables<'_> {
    pub fn get(self, name: &str) -> Result<Option<String>> {
        match self {
            Self::Step(environment) => environment.variable(name),
            Self::Process => Ok(std::env::var(name).ok().filter(|value| !value.is_empty())),
        }
    }

    /// `key`, or else the variable.
    pub fn or(self, key: Option<&str>, name: &str) -> Result<Option<String>> {
        key.map_or_else(|| self.get(name), |value| Ok(Some(value.to_owned())))
    }

    pub fn path(self, key: Option<&ConfigPath>, name: &str) -> Result<Option<ConfigPath>> {
        key.map_or_else(|| Ok(self.get(name)?.map(|path| ConfigPath(path.into()))), |path| Ok(Some(path.clone())))
    }

    /// The secret in `file`, or else in the first of the variables that is set.
    pub fn secret(self, file: Option<&ConfigPath>, names: &[&str]) -> Result<Option<String>> {
        if let Some(path) = file {
            return files::read_secret(path).map(Some);
        }
        let value = names.iter().find_map(|name| self.get(name).transpose()).transpose()?;
        Ok(value.map(|value| value.trim().to_owned()))
    }

    /// `keys`, completed from `PREFIX_CACERT`, `PREFIX_CLIENT_CERT` and `PREFIX_CLIENT_KEY`.
    pub fn tls(self, keys: &Tls, prefix: &str) -> Result<Tls> {
        let path = |key, suffix| self.path(key, &format!("{prefix}_{suffix}"));
        let ca_file = path(keys.ca_file.as_ref(), "CACERT")?;
        if keys.cert_file.is_some() {
            // A key from a variable would belong to another certificate.
            return Ok(Tls { ca_file, ..keys.clone() });
        }
        Ok(Tls {
            ca_file,
            cert_file: path(None, "CLIENT_CERT")?,
            key_file: path(keys.key_file.as_ref(), "CLIENT_KEY")?,
        })
    }
}

/// Where an API listens.
#[derive(Debug, Clone, PartialEq)]
pub struct Address {
    url: Url,
    socket: Option<PathBuf>,
    server_name: Option<String>,
}

impl Address {
    /// Takes a URL, `unix:///PATH`, or `HOST:PORT`, which means https if `secure`.
    pub fn parse(text: &str, secure: bool) -> Result<Self> {
        let text = text.trim();
        if let Some(path) = text.strip_prefix("unix://") {
            return Ok(Self { socket: Some(path.into()), ..Url::parse("http://localhost")?.into() });
        }
        let scheme = match (text.contains("://"), secure) {
            (true, _) => "",
            (false, true) => "https://",
            (false, false) => "http://",
        };
        let url = Url::parse(&format!("{scheme}{text}"))
            .map_err(|error| anyhow!("the address is not valid ({error}); write it as http://HOST:PORT"))?;
        http::check_scheme(&url)?;
        ensure!(url.password().is_none(), "the address holds a password; give it in a file or a variable");
        Ok(url.into())
    }

    /// Expects the server's certificate to be for `name` instead of the address's host.
    pub fn with_server_name(self, server_name: Option<String>) -> Self {
        Self { server_name: server_name.filter(|_| self.url.scheme() == "https"), ..self }
    }
}

impl From<Url> for Address {
    fn from(url: Url) -> Self {
        Self { url, socket: None, server_name: None }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.socket {
            Some(path) => write!(f, "unix://{}", path.display()),
            None => f.write_str(&http::origin(&self.url)),
        }
    }
}

/// Resolves every name as this host.
struct Alias(String);

impl Resolve for Alias {
    fn resolve(&self, _: Name) -> Resolving {
        let target = format!("{}:0", self.0);
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host(target).await?) as Addrs) })
    }
}

#[derive(Clone)]
pub struct Api {
    product: Product,
    address: Address,
    base: Url,
    client: Client,
    credential: Option<(&'static str, HeaderValue)>,
}

impl Api {
    pub fn new(product: Product, address: impl Into<Address>, tls: &Tls) -> Result<Self> {
        let address: Address = address.into();
        let mut base = address.url.clone();
        let mut builder = http::builder(&base, tls)?;
        if let Some(path) = &address.socket {
            builder = builder.unix_socket(path.clone());
        }
        if let Some(name) = &address.server_name {
            builder = builder.no_proxy().dns_resolver(Alias(base.host_str().unwrap_or_default().to_owned()));
            base.set_host(Some(name)).with_context(|| format!("the TLS server name {name:?} is not a host name"))?;
        }
        let client = builder.build().with_context(|| format!("cannot set up a client for {address}"))?;
        Ok(Self { product, address, base, client, credential: None })
    }

    /// Sends `value`, if there is one, as this header of every request.
    pub fn with_credential(mut self, header: &'static str, value: Option<String>) -> Result<Self> {
        let Some(value) = value else { return Ok(self) };
        let mut value = HeaderValue::try_from(value)
            .map_err(|_| anyhow!("the {} credential must be one line of text", self.product.name))?;
        value.set_sensitive(true);
        self.credential = Some((header, value));
        Ok(self)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The URL of a path below the address. Each segment stays one segment.
    pub fn url(&self, segments: &[&str]) -> Result<Url> {
        http::join(&self.base, segments)
    }

    /// A request with the credential, for `send`.
    pub fn request(&self, method: Method, segments: &[&str]) -> Result<RequestBuilder> {
        let request = self.client.request(method, self.url(segments)?);
        Ok(match &self.credential {
            Some((header, value)) => request.header(*header, value.clone()),
            None => request,
        })
    }

    /// The reply, unless its status is 401 or 403.
    pub async fn send(&self, request: RequestBuilder) -> Result<Reply> {
        self.unless_refused(self.send_unchecked(request).await?)
    }

    /// The reply, of any status.
    pub async fn send_unchecked(&self, request: RequestBuilder) -> Result<Reply> {
        let mut reply = http::send_with_limit(request, REPLY_LIMIT).await.map_err(|error| {
            let said = format!("{error:#}").replace(&http::origin(&self.base), &self.address.to_string());
            if retry::is_transient(&error) {
                retry::transient(anyhow!("{said}; {}", self.product.if_unreachable))
            } else {
                anyhow!(said)
            }
        })?;
        reply.origin = self.address.to_string();
        if let Some(secret) = self.secret().filter(|_| !reply.status.is_success()) {
            reply.body = reply.text().replace(secret, "[secret]").into_bytes();
        }
        Ok(reply)
    }

    pub fn unless_refused(&self, reply: Reply) -> Result<Reply> {
        if !matches!(reply.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Ok(reply);
        }
        let (Product { name, if_refused, .. }, said) = (self.product, text::one_line(&reply.text(), 100));
        bail!("{name} at {} refused the credentials ({}: {said}); {if_refused}", self.address, reply.status.as_u16())
    }

    /// The JSON of a GET that must succeed.
    pub async fn get<T: DeserializeOwned>(&self, segments: &[&str]) -> Result<T> {
        self.send(self.request(Method::GET, segments)?).await?.success()?.json()
    }

    /// The credential without a scheme such as `Bearer`.
    fn secret(&self) -> Option<&str> {
        self.credential.as_ref()?.1.to_str().ok()?.split_whitespace().next_back()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_as_the_products_take_them() {
        let shown = |text, secure| Address::parse(text, secure).unwrap().to_string();
        assert_eq!(shown("localhost:8500", false), "http://localhost:8500");
        assert_eq!(shown("[::1]:8501", true), "https://[::1]:8501");
        assert_eq!(shown(" http://10.0.0.1:4646/ ", true), "http://10.0.0.1:4646");
        assert_eq!(shown("unix:///run/consul.sock", false), "unix:///run/consul.sock");
    }

    #[test]
    fn a_bad_address_is_not_quoted() {
        for text in ["", "ftp://host", "https://elastic:hunter2@host", "http://a:hunter2@host:port"] {
            let error = Address::parse(text, false).unwrap_err();
            assert!(!format!("{error:#}").contains("hunter2"), "{text}");
        }
    }
}
