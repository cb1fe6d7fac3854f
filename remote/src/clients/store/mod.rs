//! What etcd and Consul have in common: keys with revisions, transactions, leases and watches.

mod access;
mod consul;
mod etcd;
pub mod group;
mod servers;

use std::time::Duration;

pub use access::{Access, Backend, Credentials};
use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
pub use group::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A watch is renewed this often, which is just inside the idle limit of most proxies.
const WATCH_DURATION: Duration = Duration::from_secs(50);
/// The most operations that Consul takes in one transaction.
const MOST_CHANGES: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// The store's revision when the key was made. Revisions only rise.
    pub created: u64,
    pub modified: u64,
    pub lease: Option<String>,
}

impl Entry {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.value).with_context(|| format!("the value of {} is not valid", self.key))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Scope {
    Key(String),
    /// Every key that starts with this, which ends in `/`.
    Folder(String),
}

/// A condition of a transaction.
#[derive(Debug, Clone, Copy)]
pub enum Check<'a> {
    Absent(&'a str),
    Unchanged(&'a Entry),
}

impl<'a> Check<'a> {
    /// A check that `key` has not changed since a read returned `found`.
    pub fn as_read(key: &'a str, found: &'a Option<Entry>) -> Self {
        found.as_ref().map_or(Self::Absent(key), Self::Unchanged)
    }
}

#[derive(Debug, Clone)]
pub enum Change<'a> {
    Put { key: &'a str, value: Vec<u8>, lease: Option<&'a str> },
    Delete(&'a str),
}

impl<'a> Change<'a> {
    pub fn put(key: &'a str, value: &impl Serialize) -> Result<Self> {
        Ok(Self::Put { key, value: serde_json::to_vec(value)?, lease: None })
    }
}

pub enum Store {
    Etcd(etcd::Etcd),
    Consul(consul::Consul),
}

macro_rules! on_either {
    ($store:expr, $client:ident => $call:expr) => {
        match $store {
            Self::Etcd($client) => $call,
            Self::Consul($client) => $call,
        }
    };
}

impl Store {
    /// Makes a client, without reading any file or using the network.
    pub fn new(access: Access) -> Self {
        match access.backend {
            Backend::Etcd => Self::Etcd(etcd::Etcd::new(access)),
            Backend::Consul => Self::Consul(consul::Consul::new(access)),
        }
    }

    /// How long a client like this one can take to reach the store again, once that is back.
    pub fn longest_reconnect(&self) -> Duration {
        on_either!(self, client => client.servers.longest_reconnect())
    }

    /// How much longer that can take, after the last outage that this client saw.
    pub fn reconnect_left(&self) -> Duration {
        on_either!(self, client => client.servers.reconnect_left())
    }

    /// Names the product and the server in use.
    pub fn describe(&self) -> String {
        on_either!(self, client => client.servers.describe())
    }

    /// Reads the entries in `scope`. Every read sees all the writes that ended before it began.
    pub async fn read(&self, scope: &Scope) -> Result<Vec<Entry>> {
        on_either!(self, client => client.read(scope).await)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>> {
        Ok(self.read(&Scope::Key(key.to_owned())).await?.pop())
    }

    /// The names of the folders just below `folder`, which ends in `/`.
    pub async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        on_either!(self, client => client.folders(folder).await)
    }

    /// The newest key in `folder` that is older than `entry`, and how many keys the folder has.
    pub async fn before(&self, folder: &Scope, entry: &Entry) -> Result<(Option<Entry>, usize)> {
        on_either!(self, client => client.before(folder, entry).await)
    }

    /// Makes all the changes, or none if a check fails. After an error, they may or may not have been made.
    pub async fn commit(&self, checks: &[Check<'_>], changes: &[Change<'_>]) -> Result<bool> {
        on_either!(self, client => client.commit(checks, changes).await)
    }

    /// Makes any number of changes, in as many transactions as that takes.
    pub async fn commit_in_parts(&self, changes: &[Change<'_>]) -> Result<()> {
        for part in changes.chunks(MOST_CHANGES) {
            self.commit(&[], part).await?;
        }
        Ok(())
    }

    /// Deletes `entry` unless it has changed since it was read.
    pub async fn remove(&self, entry: &Entry) -> Result<bool> {
        self.commit(&[Check::Unchanged(entry)], &[Change::Delete(&entry.key)]).await
    }

    /// Creates a lease, whose keys are deleted unless it is renewed within `lifetime`.
    pub async fn grant(&self, lifetime: Duration) -> Result<String> {
        on_either!(self, client => client.grant(lifetime).await)
    }

    pub async fn revoke(&self, lease: &str) -> Result<()> {
        on_either!(self, client => client.revoke(lease).await)
    }

    /// Renews a lease. Returns whether it was still alive.
    pub async fn renew(&self, lease: &str) -> Result<bool> {
        on_either!(self, client => client.renew(lease).await)
    }
}

/// Follows a scope without polling it.
pub struct Watch {
    scope: Scope,
    stream: Option<etcd::Stream>,
    index: Option<u64>,
}

impl Watch {
    pub fn new(scope: Scope) -> Self {
        Self { scope, stream: None, index: None }
    }

    /// Returns the scope's entries once they may have changed, or within a minute.
    ///
    /// The first call returns at once, as does one after an error or a cancelled call.
    pub async fn next(&mut self, store: &Store) -> Result<Vec<Entry>> {
        match store {
            Store::Etcd(etcd) => etcd.watch(&self.scope, &mut self.stream).await,
            Store::Consul(consul) => consul.watch(&self.scope, &mut self.index).await,
        }
    }
}

/// Whether a server has refused the call, though another may be down.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    !crate::retry::is_transient(error) || error.is::<servers::RefusedElsewhere>()
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

fn decode(text: &str) -> Result<Vec<u8>> {
    STANDARD.decode(text).context("the store sent a key or value that is not base64")
}
