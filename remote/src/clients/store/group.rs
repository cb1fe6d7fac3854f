//! The layout of a group's keys in its store. Every release must agree on it: see `docs/development/protocols.md`.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Access, Change, Entry, Scope, Store};

const MAX_NAME_LENGTH: usize = 253;

#[derive(Debug, Clone, Copy)]
pub enum Folder {
    /// `NAME/MACHINE`: a `Holder`. It has no lease, and so outlives the machine.
    Slots,
    /// `NAME/MACHINE`: a ticket on a lease. The oldest is first in line.
    Queue,
    /// `NAME`: a `Member`.
    Members,
    /// `NAME/KEY`: a member's mailbox, with a gate's request, the answers, and the member's fence and receipts.
    Mail,
    /// `TIME-RUN`: how one drain ended. The keys sort by that time.
    History,
}

/// In a member's `Folder::Mail`, the key of a gate's request.
pub const REQUEST: &str = "request";
/// In the same folder, the key of the agent's answers.
pub const ANSWERS: &str = "answers";
/// In the same folder, a key for each machine that has answered under the name. It changes with each answer.
pub const MACHINES: &str = "machines";
/// In the same folder, a key for each server whose gate has probed. It holds the id of the machine that answered.
pub const SERVERS: &str = "servers";

pub struct Group {
    pub name: String,
    pub store: Store,
}

impl Group {
    /// Uses no network.
    pub fn new(access: Access, name: &str) -> Result<Self> {
        access.validate()?;
        check_name("group", name)?;
        Ok(Self { name: name.to_owned(), store: Store::new(access) })
    }

    /// Every group that has a key in the store.
    pub async fn all(access: Access) -> Result<Vec<Self>> {
        let mut names = Store::new(access.clone()).folders("lameduck/").await?;
        names.sort();
        Ok(names.iter().filter_map(|name| Self::new(access.clone(), name).ok()).collect())
    }

    /// Whether the store has any key of the group. Its first member writes the time of a sweep, and nobody deletes that.
    pub async fn exists(&self) -> Result<bool> {
        let has_swept = self.store.get(&self.swept_key()).await?.is_some();
        Ok(has_swept || !self.store.folders(&format!("lameduck/{}/", self.name)).await?.is_empty())
    }

    pub fn key(&self, folder: Folder, path: &[&str]) -> String {
        let folder = match folder {
            Folder::Slots => "slots",
            Folder::Queue => "queue",
            Folder::Members => "members",
            Folder::Mail => "mail",
            Folder::History => "history",
        };
        [&["lameduck", &self.name, folder], path].concat().join("/")
    }

    pub fn scope(&self, folder: Folder, path: &[&str]) -> Scope {
        Scope::Folder(self.key(folder, path) + "/")
    }

    /// The key that stores the time of the last sweep for silent members.
    pub fn swept_key(&self) -> String {
        format!("lameduck/{}/swept", self.name)
    }

    /// Fails unless the group may be read. Consul shows a folder as empty to a token that may not.
    pub async fn check_read_access(&self) -> Result<()> {
        self.store.get(&self.swept_key()).await.map(drop)
    }

    /// Fails unless the credentials allow what a waiter does. It leaves nothing behind.
    pub async fn check_write_access(&self) -> Result<()> {
        self.store.commit(&[], &[Change::Delete(&format!("lameduck/{}/never-written", self.name))]).await?;
        self.store.revoke(&self.store.grant(Duration::from_secs(15)).await?).await
    }
}

/// The member that an entry of any folder is about.
pub fn member_of(entry: &Entry) -> String {
    lameduck_core::text::one_line(entry.key.split('/').nth(3).unwrap_or_default(), MAX_NAME_LENGTH)
}

/// Checks that a name is safe to use as one part of a key or a URL.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-:@".contains(c));
    ensure!(
        plain && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.len() <= MAX_NAME_LENGTH,
        "{:?} is not a valid {what}; start with a letter or digit, and go on with those and . _ - : @",
        lameduck_core::text::one_line(name, 80)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_part_of_a_key() {
        for name in ["search-3", "ip-10-0-0-1.eu-west-1.compute.internal", "WEB_1", "7"] {
            assert!(check_name("name", name).is_ok(), "{name}");
        }
        for name in ["", "..", "a/b", "a b", "a?recurse", "-f", "é", &"x".repeat(254)] {
            assert!(check_name("name", name).is_err(), "{name}");
        }
    }
}
