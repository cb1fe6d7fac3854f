//! One look at an etcd cluster: which member is this machine's, and which others could carry on without it.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::join_all;
use lameduck_remote::blocking;
use lameduck_remote::net::address::Address;
use tokio::time::timeout;

use super::Etcd;
use super::client::{Client, Member, Status};
use crate::host::identity::is_own_address;

/// How many entries a member's log may lack and still count as healthy. etcd keeps 5,000 for a slow one to catch up from.
const LONGEST_LAG: u64 = 5000;
/// A peer's address that takes longer to answer counts as down. It is short, since a removal may leave only seconds.
const PEER_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Cluster {
    pub client: Client,
    pub status: Status,
    pub own: Member,
    pub others: Vec<Member>,
    /// The other voting members that are healthy, with the most complete log first.
    pub healthy: Vec<Peer>,
}

pub struct Peer {
    pub name: String,
    pub status: Status,
    pub client: Client,
}

impl Cluster {
    pub async fn read(settings: &Etcd) -> Result<Self> {
        let address = settings.address()?;
        let client = Client::connect(settings, address.clone()).await?;
        let status = client.status().await?;
        ensure!(
            !status.is_learner,
            "the etcd at {address} is a learner, which does not list its cluster; promote it, or remove it with \
             etcdctl and skip this step"
        );
        let (own, others): (Vec<_>, Vec<_>) = client.members().await?.into_iter().partition(|it| it.id == status.id());
        let own = own.into_iter().next().with_context(|| format!("the etcd at {address} is no longer a member"))?;
        require_own_member(&address, &own, &others).await?;

        let voters = others.iter().filter(|member| !member.is_learner);
        let mut healthy: Vec<Peer> =
            join_all(voters.map(|it| reach(settings, it))).await.into_iter().flatten().collect();
        healthy.retain(|peer| peer.status.index().saturating_add(LONGEST_LAG) >= status.index());
        healthy.sort_by_key(|peer| std::cmp::Reverse(peer.status.index()));
        Ok(Self { client, status, own, others, healthy })
    }

    /// Describes why the member may not go, if the healthy ones that are not `leaving` would be too few for a quorum.
    /// The quorum of a cluster that the member `is_removed` from can be smaller.
    pub fn shortfall(&self, leaving: &[String], is_removed: bool) -> Option<String> {
        let voters = || self.others.iter().filter(|member| !member.is_learner);
        let needed = (voters().count() + usize::from(!is_removed)) / 2 + 1;
        let staying = self.staying(leaving).count();
        if staying >= needed {
            return None;
        }
        let problem = |member: &Member| {
            let name = if member.name.is_empty() { "a new member" } else { &member.name };
            let is_healthy = self.healthy.iter().any(|peer| peer.status.id() == member.id);
            match (is_healthy, leaving.contains(&member.id)) {
                (false, _) => Some(format!("; {name} is not healthy")),
                (true, true) => Some(format!("; {name} is draining")),
                (true, false) => None,
            }
        };
        let problems: String = voters().filter_map(problem).collect();
        Some(format!("without {}, the quorum needs {needed} members and would have {staying}{problems}", self.own.name))
    }

    pub fn staying<'a>(&'a self, leaving: &[String]) -> impl Iterator<Item = &'a Peer> {
        self.healthy.iter().filter(|peer| !leaving.iter().any(|id| id == peer.status.id()))
    }
}

/// Connects to a member. Returns `None` unless it answers as itself, follows a leader and has no alarm.
async fn reach(settings: &Etcd, member: &Member) -> Option<Peer> {
    for url in &member.client_urls {
        let Ok(address) = Address::parse(url, false) else { continue };
        let ask = async {
            let client = Client::connect(settings, address).await?;
            anyhow::Ok((client.status().await?, client))
        };
        let Ok(Ok((status, client))) = timeout(PEER_TIMEOUT, ask).await else { continue };
        if status.id() == member.id && status.leader.is_some() && status.errors.is_empty() {
            return Some(Peer { name: member.name.clone(), status, client });
        }
    }
    None
}

/// Refuses the member that answered at `address`, unless that address is its alone, or it runs on this machine. Even a
/// local address may be a proxy's.
async fn require_own_member(address: &Address, own: &Member, others: &[Member]) -> Result<()> {
    let has_address = |member: &Member| {
        member
            .client_urls
            .iter()
            .any(|url| Address::parse(url, false).is_ok_and(|it| it.to_string() == address.to_string()))
    };
    let mut is_proven = has_address(own) && !others.iter().any(has_address);
    for peer in own.peer_urls.iter().filter_map(|url| Address::parse(url, false).ok()) {
        if !is_proven {
            let found = blocking::look_up(&format!("{}:0", peer.host())).await.unwrap_or_default();
            is_proven = found.iter().any(|it| is_own_address(it.ip()));
        }
    }
    ensure!(
        is_proven,
        "{address} may be a proxy, which led to `{}` by chance; set `address` to the member's own client URL",
        own.name
    );
    Ok(())
}
