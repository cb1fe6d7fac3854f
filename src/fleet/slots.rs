//! Taking a slot and giving it back. Any call may be dropped part-way or repeated.
//!
//! Each waiter watches only the ticket just ahead of its own, and the first watches the holders, so a hand-over
//! wakes two machines however long the queue is.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Settings;
use super::group::{Folder, Group, member_of};
use super::reason::Reason;
use super::rules::{self, Holder, Verdict};
use super::store::{Change, Check, Entry, Scope, Store, Watch};
use crate::drain::SlotNews;
use crate::protocol::random_id;
use crate::{clock, retry, text};

/// A waiter that dies blocks the queue for this long, or on Consul for up to twice that.
const TICKET_SPAN: Duration = Duration::from_secs(15);
const RENEWAL: Duration = Duration::from_secs(4);

/// One machine's way to its group's slots.
pub struct Claimant<'a> {
    group: &'a Group,
    store: &'a Store,
    settings: &'a Settings,
    name: &'a str,
    slot_key: String,
    ticket_key: String,
    /// A forced write has no ticket, so it requires that this key has not changed.
    fence_key: String,
    /// One may still be on its way, to land after the release and hold the slot for ever.
    has_forced: Cell<bool>,
}

impl<'a> Claimant<'a> {
    /// `machine` tells apart two that were given the same name, which must count as two.
    pub fn new(group: &'a Group, settings: &'a Settings, name: &'a str, machine: &str) -> Self {
        let key = |folder| group.key(folder, &[name, machine]);
        Self {
            group,
            store: &group.store,
            settings,
            name,
            slot_key: key(Folder::Slots),
            ticket_key: key(Folder::Queue),
            fence_key: group.key(Folder::Mail, &[name, "fence"]),
            has_forced: Cell::new(false),
        }
    }

    /// Queues until the slot is taken or refused, and meanwhile tells why it waits.
    pub async fn take(&self, reason: &Reason<'_>) -> Result<SlotNews> {
        loop {
            if let Some(held) = self.store.get(&self.slot_key).await?
                && !read_holder(&held)?.has_expired(Timestamp::now())
            {
                // The write makes a release that is still on its way miss.
                if self.hold(Some(&held), false, &[Check::Unchanged(&held)]).await? {
                    return Ok(SlotNews::Taken);
                }
                continue;
            }
            let ticket = self.ticket().await?;
            let news = tokio::select! {
                news = self.queue(&ticket, reason) => news?,
                () = self.keep_alive(&ticket, reason) => None,
            };
            if let Some(news) = news {
                return Ok(news);
            }
        }
    }

    pub async fn force(&self) -> Result<SlotNews> {
        loop {
            let (held, fence) = tokio::try_join!(self.store.get(&self.slot_key), self.store.get(&self.fence_key))?;
            let not_released = fence.as_ref().map_or(Check::Absent(&self.fence_key), Check::Unchanged);
            self.has_forced.set(true);
            if self.hold(held.as_ref(), true, &[not_released]).await? {
                return Ok(SlotNews::Taken);
            }
        }
    }

    pub async fn release(&self) -> Result<SlotNews> {
        if self.has_forced.get() {
            self.store.commit(&[], &[Change::put(&self.fence_key, &random_id())?]).await?;
            self.has_forced.set(false);
        }
        // The ticket goes first: without it, a take that is still on its way misses.
        for key in [&self.ticket_key, &self.slot_key] {
            while let Some(entry) = self.store.get(key).await?
                && !self.store.remove(&entry).await?
            {}
        }
        Ok(SlotNews::Released)
    }

    /// Writes the slot and leaves the queue, in one step.
    async fn hold(&self, held: Option<&Entry>, forced: bool, checks: &[Check<'_>]) -> Result<bool> {
        let now = Timestamp::now();
        let before = held.and_then(|held| read_holder(held).ok());
        let holder = Holder {
            name: self.name.to_owned(),
            slots: self.settings.slots,
            since: before.as_ref().map_or(now, |before| before.since),
            expires: self.settings.expire_after.and_then(|span| now.checked_add(span.0).ok()),
            forced: before.map_or(forced, |before| before.forced),
            write: random_id(),
        };
        self.store.commit(checks, &[Change::put(&self.slot_key, &holder)?, Change::Delete(&self.ticket_key)]).await
    }

    /// This machine's ticket. One from before a crash or an outage keeps its place.
    async fn ticket(&self) -> Result<Entry> {
        loop {
            if let Some(ticket) = self.store.get(&self.ticket_key).await? {
                if self.renew(&ticket).await? {
                    return Ok(ticket);
                }
                self.store.remove(&ticket).await?;
            }
            let lease = self.store.grant(TICKET_SPAN).await?;
            let value = json!({ "since": Timestamp::now() }).to_string().into_bytes();
            let put = Change::Put { key: &self.ticket_key, value, lease: Some(&lease) };
            self.store.commit(&[Check::Absent(&self.ticket_key)], &[put]).await?;
        }
    }

    async fn renew(&self, ticket: &Entry) -> Result<bool> {
        match &ticket.lease {
            Some(lease) => self.store.renew(lease).await,
            None => Ok(false),
        }
    }

    /// Returns once the ticket has lapsed.
    async fn keep_alive(&self, ticket: &Entry, reason: &Reason<'_>) {
        loop {
            sleep(retry::jitter(RENEWAL)).await;
            if !reason.persist(async || self.renew(ticket).await).await {
                return;
            }
        }
    }

    /// `None` means that the ticket is gone.
    ///
    /// Further back, a call that fails is repeated by itself: a fresh start by every waiter would swamp a slow store.
    async fn queue(&self, ticket: &Entry, reason: &Reason<'_>) -> Result<Option<SlotNews>> {
        let (queue, slots) = (self.group.scope(Folder::Queue, &[]), self.group.scope(Folder::Slots, &[]));
        while let (Some(ahead), waiting) = reason.persist(async || self.store.before(&queue, ticket).await).await {
            let holders = reason.persist(async || read_holders(&self.store.read(&slots).await?)).await;
            if let Verdict::Refuse(why) = rules::judge(self.settings.slots, &holders, false, Timestamp::now()) {
                return Ok(Some(SlotNews::Refused(why)));
            }
            reason.queued(rules::describe_wait(&holders, Some((&member_of(&ahead), waiting))), waiting).await;
            let _ = timeout(retry::jitter(rules::refresh_period(waiting)), self.until_gone(&ahead, reason)).await;
        }
        self.lead(ticket, Watch::new(slots), reason).await
    }

    async fn until_gone(&self, ticket: &Entry, reason: &Reason<'_>) {
        let mut watch = Watch::new(Scope::Key(ticket.key.clone()));
        let is_there = |entries: Vec<Entry>| entries.iter().any(|entry| entry.created == ticket.created);
        while is_there(reason.persist(async || watch.next(self.store).await).await) {}
    }

    /// Waits at the head of the queue.
    async fn lead(&self, ticket: &Entry, mut slots: Watch, reason: &Reason<'_>) -> Result<Option<SlotNews>> {
        let mut wake = None;
        loop {
            let entries = tokio::select! {
                entries = reason.persist(async || slots.next(self.store).await) => entries,
                () = clock::sleep_until(wake.take()) => continue,
            };
            let holders = read_holders(&entries)?;
            match rules::judge(self.settings.slots, &holders, true, Timestamp::now()) {
                Verdict::Take => {
                    let taken = self.hold(None, false, &[Check::Unchanged(ticket)]).await?;
                    return Ok(taken.then_some(SlotNews::Taken));
                }
                Verdict::Evict(index) => {
                    if self.store.remove(&entries[index]).await? {
                        tracing::warn!("the fleet slot of {} has expired", holders[index].name);
                    }
                }
                Verdict::Wait { until } => {
                    wake = until.map(clock::moment_of);
                    reason.queued(rules::describe_wait(&holders, None), 0).await;
                }
                Verdict::Refuse(why) => return Ok(Some(SlotNews::Refused(why))),
            }
        }
    }
}

impl Group {
    /// Frees every slot held under `name`, and says since when each was held.
    pub async fn release(&self, name: &str) -> Result<Vec<Option<Timestamp>>> {
        let mut freed = Vec::new();
        for entry in self.store.read(&self.scope(Folder::Slots, &[])).await? {
            if member_of(&entry) == name {
                // A repeat after a lost answer finds the slot gone.
                let gone = self.store.remove(&entry).await? || self.store.get(&entry.key).await?.is_none();
                ensure!(gone, "{name} has just taken its slot again; see `lameduck fleet status`");
                freed.push(read_holder(&entry).ok().map(|holder| holder.since));
            }
        }
        Ok(freed)
    }
}

/// A slot that cannot be read is not taken for free.
fn read_holder(entry: &Entry) -> Result<Holder> {
    let name = member_of(entry);
    let fix = || format!("cannot read a slot; free it with `lameduck fleet release {}`", text::one_line(&name, 80));
    let holder = entry.json().with_context(fix)?;
    Ok(Holder { name, ..holder })
}

pub(super) fn read_holders(entries: &[Entry]) -> Result<Vec<Holder>> {
    entries.iter().map(read_holder).collect()
}
