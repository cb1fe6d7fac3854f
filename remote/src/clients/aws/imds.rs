//! The instance metadata service, version 2.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use reqwest::header::HeaderValue;
use reqwest::{Client, StatusCode};
use serde::Deserialize;
use url::Url;

use super::access::Access;
use crate::net::http;
use crate::net::http::Reply;

const DEFAULT_URL: &str = "http://169.254.169.254";
pub(super) const IPV6_URL: &str = "http://[fd00:ec2::254]";
const REPLY_LIMIT: usize = 64 << 10;

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub instance_id: String,
    pub region: String,
    pub private_ip: Option<String>,
}

pub struct Imds {
    url: Url,
    client: Client,
    token: RefCell<Option<HeaderValue>>,
}

impl Imds {
    /// A client for `access.metadata_url`, or else for the address in the variables of the AWS SDKs.
    pub fn new(access: Access<'_>) -> Result<Self> {
        let is = |name, expected| access.variables.get(name).is_some_and(|value| value.eq_ignore_ascii_case(expected));
        let url = match (access.metadata_url, access.variables.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")) {
            (Some(url), _) => url.clone(),
            (None, Some(url)) => url.parse().context("AWS_EC2_METADATA_SERVICE_ENDPOINT is not a URL")?,
            (None, None) => {
                ensure!(
                    !is("AWS_EC2_METADATA_DISABLED", "true"),
                    "AWS_EC2_METADATA_DISABLED forbids asking the metadata service"
                );
                if is("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "ipv6") { IPV6_URL } else { DEFAULT_URL }.parse()?
            }
        };
        Ok(Self { client: http::metadata_client(&url)?, url, token: RefCell::default() })
    }

    pub async fn identity(&self) -> Result<Identity> {
        self.send(&["latest", "dynamic", "instance-identity", "document"]).await?.success()?.json()
    }

    /// The private IPv4 and the IPv6 addresses of all the instance's network interfaces.
    pub async fn addresses(&self) -> Result<Vec<String>> {
        let lines = async |path: &str| -> Result<Vec<String>> {
            let reply = self.get(&format!("network/interfaces/macs/{path}")).await?;
            Ok(reply.map(|reply| reply.text().split_whitespace().map(str::to_owned).collect()).unwrap_or_default())
        };
        let mut addresses = Vec::new();
        for interface in lines("").await? {
            for list in ["local-ipv4s", "ipv6s"] {
                addresses.extend(lines(&format!("{}/{list}", interface.trim_end_matches('/'))).await?);
            }
        }
        Ok(addresses)
    }

    /// An item under `meta-data`, or nothing if it is absent. A path that ends in a slash lists a folder.
    pub async fn get(&self, path: &str) -> Result<Option<Reply>> {
        let segments: Vec<&str> = ["latest", "meta-data"].into_iter().chain(path.split('/')).collect();
        let reply = self.send(&segments).await?;
        if reply.status == StatusCode::NOT_FOUND { Ok(None) } else { reply.success().map(Some) }
    }

    async fn send(&self, segments: &[&str]) -> Result<Reply> {
        let folder = segments.strip_suffix(&[""]);
        let mut url = http::join(&self.url, folder.unwrap_or(segments))?;
        if folder.is_some() {
            url.set_path(&format!("{}/", url.path()));
        }
        let get = async |token| {
            let request = self.client.get(url.clone()).header("X-aws-ec2-metadata-token", token);
            http::send_with_limit(request, REPLY_LIMIT).await
        };
        let token = self.token.borrow().clone();
        if let Some(token) = token {
            let reply = get(token).await?;
            if reply.status != StatusCode::UNAUTHORIZED {
                return Ok(reply);
            }
        }
        get(self.renew_token().await?).await
    }

    async fn renew_token(&self) -> Result<HeaderValue> {
        self.token.take();
        let request = self.client.put(http::join(&self.url, &["latest", "api", "token"])?);
        let request = request.header("X-aws-ec2-metadata-token-ttl-seconds", "21600").header("Content-Length", "0");
        let reply = http::send_with_limit(request, 1 << 10)
            .await
            .and_then(Reply::success)
            .context("no token from the metadata service (it must be enabled, with a hop limit of 2 for containers)")?;
        let text = reply.text();
        let is_html = text.contains('<');
        let token = HeaderValue::from_str(text.trim()).ok().filter(|token| !token.is_empty() && !is_html);
        let mut token = token.with_context(|| format!("{} sent something other than a token", reply.origin))?;
        token.set_sensitive(true);
        self.token.replace(Some(token.clone()));
        Ok(token)
    }
}
