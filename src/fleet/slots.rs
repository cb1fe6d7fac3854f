//! Takes a slot and gives it back. Any call may be dropped part-way, or repeated.
//!
//! A machine that waits has a ticket, a key that marks its place in the queue. Each waiter watches only the ticket just
//! ahead of its own, and the first watches the holders, so a hand-over wakes two machines however long the queue is.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use lameduck_core::drain::{DesiredSlot, Slot, SlotUpdate};
use lameduck_core::fleet::reconcile::{Decision, Owner, Record, admit, reconcile};
use lameduck_core::fleet::rules;
use lameduck_core::fleet::rules::{Holder, Verdict};
use lameduck_core::text;
use lameduck_remote::clients::store::group::{Folder, Group, member_of};
use lameduck_remote::clients::store::{Change, Check, Entry, Scope, Store, Watch};
use lameduck_remote::random::random_id;
use lameduck_remote::retry;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::wait_status::WaitStatus;
use crate::host::clock;

/// How long a ticket lasts without renewal. A waiter that dies blocks the queue for this long, or on Consul for up to
/// twice that.
const TICKET_TTL: Duration = Duration::from_secs(15);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(4);

/// Reads and writes one machine's slot and ticket.
pub struct SlotClient<'a> {
    group: &'a Group,
    store: &'a Store,
    owner: Owner,
    slot_key: String,
    receipt_key: String,
    ticket_key: String,
    /// The key that guards writes of a slot without a ticket. They succeed only if it has not changed, so changing it
    /// cancels any that are delayed.
    fence_key: String,
    /// Such a write may still be on its way, and must not arrive after the release.
    needs_fence: Cell<bool>,
    /// It has been waiting, so a missing ticket may mean that the store has been restored.
    is_queued: Cell<bool>,
}

impl<'a> SlotClient<'a> {
    /// `machine` distinguishes two machines that were given the same name, since they must count as two.
    /// `is_queued` means that the run was waiting before a restart or a reload.
    pub fn new(group: &'a Group, owner: Owner, machine: &str, is_queued: bool) -> Self {
        let name = owner.name.as_str();
        Self {
            group,
            store: &group.store,
            slot_key: group.key(Folder::Slots, &[name, machine]),
            receipt_key: group.key(Folder::Mail, &[name, "receipts", machine]),
            ticket_key: group.key(Folder::Queue, &[name, machine]),
            fence_key: group.key(Folder::Mail, &[name, "fence"]),
            needs_fence: Cell::new(false),
            is_queued: Cell::new(is_queued),
            owner,
        }
    }

    /// Queues until the slot is taken or refused, and meanwhile shows why it waits.
    pub async fn take(&self, slot: Slot, status: &WaitStatus<'_>) -> Result<SlotUpdate> {
        let update = self.queue(slot, status).await;
        self.is_queued.set(!matches!(update, Ok(SlotUpdate::Taken)));
        update
    }

    async fn queue(&self, slot: Slot, status: &WaitStatus<'_>) -> Result<SlotUpdate> {
        loop {
            if let Some(update) = self.reconcile(slot).await? {
                return Ok(update);
            }
            let ticket = self.ticket(status).await?;
            let update = tokio::select! {
                update = self.wait_in_queue(slot, &ticket, status) => update?,
                () = self.keep_alive(&ticket, status) => None,
            };
            if let Some(update) = update {
                return Ok(update);
            }
        }
    }

    /// Gives up the slot, or the place in the queue.
    pub async fn release(&self, slot: Slot) -> Result<Option<SlotUpdate>> {
        if self.needs_fence.get() {
            self.store.commit(&[], &[Change::put(&self.fence_key, &random_id())?]).await?;
            self.needs_fence.set(false);
        }
        // The ticket goes first, so that a delayed write that would take the slot fails.
        self.remove_ticket().await?;
        self.reconcile(slot).await
    }

    /// Gives up the place in the queue, if it has been waiting, and leaves any slot as it is.
    pub async fn leave_queue(&self) -> Result<()> {
        if self.is_queued.get() { self.remove_ticket().await } else { Ok(()) }
    }

    async fn remove_ticket(&self) -> Result<()> {
        while let Some(ticket) = self.store.get(&self.ticket_key).await?
            && !self.store.remove(&ticket).await?
        {}
        self.is_queued.set(false);
        Ok(())
    }

    /// A watch on this machine's slot.
    pub fn watch(&self) -> Watch {
        Watch::new(Scope::Key(self.slot_key.clone()))
    }

    /// Compares the store with `slot`, and writes whatever makes it agree.
    pub async fn reconcile(&self, slot: Slot) -> Result<Option<SlotUpdate>> {
        loop {
            let (held, receipt) = tokio::try_join!(self.store.get(&self.slot_key), self.store.get(&self.receipt_key))?;
            let now = Timestamp::now();
            // A slot that cannot be read still counts as held.
            let holder = |entry| read_holder(entry).unwrap_or_else(|_| Holder { since: now, ..Holder::default() });
            let stored = Record {
                holder: held.as_ref().map(holder),
                receipt: receipt.as_ref().and_then(|entry| entry.json().ok()),
            };
            let Decision { write, update } = reconcile(slot, &self.owner, &stored, now);
            let Some(record) = write else { return Ok(update) };

            let mut checks = vec![Check::as_read(&self.slot_key, &held), Check::as_read(&self.receipt_key, &receipt)];
            let fence;
            if record.holder.is_some() && held.is_none() {
                fence = self.store.get(&self.fence_key).await?;
                checks.push(Check::as_read(&self.fence_key, &fence));
                self.needs_fence.set(true);
            }
            if self.write(&record, &checks).await? {
                match (slot.desired, &held, &record.holder) {
                    (DesiredSlot::Held, None, _) => tracing::warn!("wrote the fleet slot again: the store had lost it"),
                    (DesiredSlot::None | DesiredSlot::Wait, Some(_), None) => {
                        tracing::warn!("freed a fleet slot that was left from an earlier run");
                    }
                    _ => {}
                }
                return Ok(update);
            }
        }
    }

    /// Writes `record` in one step. A machine that gets a slot leaves the queue in the same step.
    async fn write(&self, record: &Record, checks: &[Check<'_>]) -> Result<bool> {
        let mut changes = match &record.holder {
            Some(holder) => {
                let holder = Holder { write: random_id(), ..holder.clone() };
                vec![Change::put(&self.slot_key, &holder)?, Change::Delete(&self.ticket_key)]
            }
            None => vec![Change::Delete(&self.slot_key)],
        };
        changes.push(match &record.receipt {
            Some(receipt) => Change::put(&self.receipt_key, receipt)?,
            None => Change::Delete(&self.receipt_key),
        });
        self.store.commit(checks, &changes).await
    }

    /// Returns this machine's ticket, creating one if need be. One from before a crash or an outage keeps its place.
    async fn ticket(&self, status: &WaitStatus<'_>) -> Result<Entry> {
        loop {
            if let Some(ticket) = self.store.get(&self.ticket_key).await? {
                if self.renew(&ticket).await? {
                    self.is_queued.set(true);
                    return Ok(ticket);
                }
                self.store.remove(&ticket).await?;
            }
            // A restored store has lost the slots too, so their holders get time to find it and write them again.
            let store = self.store;
            let pause = if self.is_queued.get() { store.longest_reconnect() } else { store.reconnect_left() };
            if !pause.is_zero() {
                status.set_queue("giving holders time to write their slots again after an outage".to_owned(), 0).await;
                sleep(pause).await;
            }
            let lease = self.store.grant(TICKET_TTL).await?;
            let value = json!({ "since": Timestamp::now() }).to_string().into_bytes();
            let put = Change::Put { key: &self.ticket_key, value, lease: Some(&lease) };
            self.store.commit(&[Check::Absent(&self.ticket_key)], &[put]).await?;
            self.is_queued.set(true);
        }
    }

    async fn renew(&self, ticket: &Entry) -> Result<bool> {
        match &ticket.lease {
            Some(lease) => self.store.renew(lease).await,
            None => Ok(false),
        }
    }

    /// Renews the ticket, and returns once it has expired.
    async fn keep_alive(&self, ticket: &Entry, status: &WaitStatus<'_>) {
        loop {
            sleep(retry::jitter(RENEWAL_INTERVAL)).await;
            if !status.retry(async || self.renew(ticket).await).await {
                return;
            }
        }
    }

    /// Waits until this machine is first in the queue, and then for a slot. Returns `None` if the ticket is gone.
    ///
    /// Behind the head, a call that fails is retried by itself, since a fresh start by every waiter would swamp a slow
    /// store.
    async fn wait_in_queue(&self, slot: Slot, ticket: &Entry, status: &WaitStatus<'_>) -> Result<Option<SlotUpdate>> {
        let (queue, slots) = (self.group.scope(Folder::Queue, &[]), self.group.scope(Folder::Slots, &[]));
        while let (Some(ahead), waiting) = status.retry(async || self.store.before(&queue, ticket).await).await {
            let holders = status.retry(async || read_holders(&self.store.read(&slots).await?)).await;
            if let Verdict::Refuse(why) = rules::judge(self.owner.slots, &holders, false, Timestamp::now()) {
                return Ok(Some(SlotUpdate::Refused(why)));
            }
            status.set_queue(rules::describe_wait(&holders, Some((&member_of(&ahead), waiting))), waiting).await;
            let _ = timeout(retry::jitter(rules::refresh_period(waiting)), self.until_gone(&ahead, status)).await;
        }
        self.wait_at_head(slot, ticket, status).await
    }

    async fn until_gone(&self, ticket: &Entry, status: &WaitStatus<'_>) {
        let mut watch = Watch::new(Scope::Key(ticket.key.clone()));
        let is_there = |entries: Vec<Entry>| entries.iter().any(|entry| entry.created == ticket.created);
        while is_there(status.retry(async || watch.next(self.store).await).await) {}
    }

    /// Waits for a free slot and takes it. Returns `None` if the ticket is gone, or a pause has come in between.
    async fn wait_at_head(&self, slot: Slot, ticket: &Entry, status: &WaitStatus<'_>) -> Result<Option<SlotUpdate>> {
        let mut slots = Watch::new(self.group.scope(Folder::Slots, &[]));
        let mut wake = None;
        loop {
            let entries = tokio::select! {
                entries = status.retry(async || slots.next(self.store).await) => entries,
                () = clock::sleep_until(wake.take()) => continue,
            };
            let holders = read_holders(&entries)?;
            match rules::judge(self.owner.slots, &holders, true, Timestamp::now()) {
                Verdict::Take => {
                    let record = admit(slot, &self.owner, Timestamp::now());
                    let pause = self.group.key(Folder::Slots, &[rules::PAUSE, "0"]);
                    let taken = self.write(&record, &[Check::Unchanged(ticket), Check::Absent(&pause)]).await?;
                    return Ok(taken.then_some(SlotUpdate::Taken));
                }
                Verdict::Evict(index) => {
                    if self.store.remove(&entries[index]).await? {
                        tracing::warn!("the fleet slot of {} has expired", holders[index].name);
                    }
                }
                Verdict::Wait { until } => {
                    wake = until.map(clock::moment_of);
                    status.set_queue(rules::describe_wait(&holders, None), 0).await;
                }
                Verdict::Refuse(why) => return Ok(Some(SlotUpdate::Refused(why))),
            }
        }
    }
}

/// Frees every slot that is held under `name`, and returns since when each was held.
pub async fn release_by_name(group: &Group, name: &str) -> Result<Vec<Option<Timestamp>>> {
    let mut freed = Vec::new();
    for entry in group.store.read(&group.scope(Folder::Slots, &[])).await? {
        if member_of(&entry) == name {
            // If the call was repeated after a lost reply, the slot is already gone.
            let gone = group.store.remove(&entry).await? || group.store.get(&entry.key).await?.is_none();
            ensure!(gone, "{name} has just taken its slot again; see `lameduck fleet status`");
            freed.push(read_holder(&entry).ok().map(|holder| holder.since));
        }
    }
    Ok(freed)
}

/// Parses a slot. One that cannot be read is an error, so that it never counts as free.
fn read_holder(entry: &Entry) -> Result<Holder> {
    let name = member_of(entry);
    let fix = || format!("cannot read a slot; free it with `lameduck fleet release {}`", text::one_line(&name, 80));
    let holder = entry.json().with_context(fix)?;
    Ok(Holder { name, ..holder })
}

pub(super) fn read_holders(entries: &[Entry]) -> Result<Vec<Holder>> {
    entries.iter().map(read_holder).collect()
}
