//! The members of a load balancer's pool, in Octavia or in OTC's Elastic Load Balancing.

use std::net::IpAddr;

use anyhow::{Result, anyhow, bail, ensure};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::{Client, Profile};
use crate::net::http;
use crate::net::http::Reply;
use crate::retry;
use crate::variables::Variables;

pub struct Pool {
    client: Client,
    id: String,
    is_otc: bool,
}

#[derive(Debug, Deserialize)]
pub struct Member {
    pub id: String,
    pub address: IpAddr,
    pub protocol_port: u16,
    pub weight: u32,
    /// `ACTIVE` once the balancer has taken a change. OTC has no such field.
    pub provisioning_status: Option<String>,
}

impl Pool {
    pub fn new(id: &str, profile: Profile, variables: &Variables) -> Result<Self> {
        Ok(Self { id: id.to_owned(), is_otc: profile.is_otc(), client: Client::new(profile, variables)? })
    }

    async fn members_url(&self) -> Result<Url> {
        self.url(&["pools", &self.id, "members"]).await
    }

    async fn url(&self, path: &[&str]) -> Result<Url> {
        let (kind, prefix) =
            if self.is_otc { ("elbv3", &["elb"][..]) } else { ("load-balancer", &["v2", "lbaas"][..]) };
        let endpoint = self.client.endpoint(kind).await?;
        let has_version = ["/v2", "/v2.0"].iter().any(|end| endpoint.path().trim_end_matches('/').ends_with(end));
        let prefix = &prefix[usize::from(has_version && !self.is_otc)..];
        http::join(&endpoint, &[prefix, path].concat())
    }

    /// Fails if a member with weight 0 still gets new connections. With `sticky_ok`, those of sticky clients do not count.
    pub async fn require_weights(&self, sticky_ok: bool) -> Result<()> {
        let get = async |path: &[&str]| self.send(Method::GET, self.url(path).await?, None).await?.json::<Value>();
        let pool = &get(&["pools", &self.id]).await?["pool"];
        // No other provider has this algorithm.
        let mut is_ovn = pool["lb_algorithm"] == "SOURCE_IP_PORT";
        if let (false, Some(balancer)) = (is_ovn || self.is_otc, pool["loadbalancers"][0]["id"].as_str()) {
            is_ovn = get(&["loadbalancers", balancer]).await?["loadbalancer"]["provider"] == "ovn";
        }
        ensure!(!is_ovn, "pool {} is OVN's, which ignores weights; fail its health monitor instead", self.id);
        ensure!(
            sticky_ok || pool["session_persistence"]["type"].is_null(),
            "pool {} has session persistence, so its clients come back whatever the weight; fail its health monitor \
             instead, or set `sticky_ok`",
            self.id
        );
        Ok(())
    }

    /// Lists the members that have `address`, or all of them.
    pub async fn members(&self, address: Option<IpAddr>) -> Result<Vec<Member>> {
        #[derive(Deserialize)]
        struct List {
            members: Vec<Member>,
            #[serde(default)]
            members_links: Vec<Value>,
        }
        let mut url = self.members_url().await?;
        // The filter compares text, and an IPv6 address has many spellings.
        if let Some(IpAddr::V4(address)) = address {
            url.query_pairs_mut().append_pair("address", &address.to_string());
        }
        let (mut found, mut page) = (Vec::new(), url.clone());
        loop {
            let List { members, members_links } = self.send(Method::GET, page, None).await?.json()?;
            let has_more = members_links.iter().any(|link| link["rel"] == "next");
            let marker = members.last().filter(|_| has_more).map(|last| last.id.clone());
            found.extend(members.into_iter().filter(|member| address.is_none_or(|address| member.address == address)));
            let Some(marker) = marker else { return Ok(found) };
            // Not the link itself, which lacks the filter and may name the address behind a proxy.
            page = url.clone();
            page.query_pairs_mut().append_pair("marker", &marker);
        }
    }

    pub async fn set_weight(&self, member: &str, weight: u32) -> Result<()> {
        let url = http::join(&self.members_url().await?, &[member])?;
        self.send(Method::PUT, url, Some(&json!({ "member": { "weight": weight } }))).await.map(drop)
    }

    async fn send(&self, method: Method, url: Url, body: Option<&Value>) -> Result<Reply> {
        let reply = self.client.send(method, url, body).await?;
        match reply.status {
            StatusCode::CONFLICT => Err(retry::transient(anyhow!("the balancer is busy with another change"))),
            StatusCode::NOT_FOUND => {
                bail!("{} has no pool {} in {}; correct `pool`", reply.origin, self.id, self.client.place())
            }
            _ => reply.success(),
        }
    }
}
