//! Keeps this machine's slot in the store as its run wants it.

use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::{DesiredSlot, Slot};
use lameduck_remote::clients::store::group::Group;
use lameduck_remote::retry;
use lameduck_remote::retry::Backoff;
use tokio::time::{sleep, timeout};

use super::slots::SlotClient;
use super::wait_status::WaitStatus;
use super::{Settings, members};
use crate::runner::AgentHandle;

/// The longest pause between retries. Every member retries, so a store that is down or slow must not be called often.
pub const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// The longest pause for a member that holds a slot. Holders are few, and after the store is restored each must write
/// its slot again before a waiter takes it.
const HOLDER_BACKOFF: Duration = Duration::from_secs(1);

/// The loops that write this member's slot to the store.
pub struct StoreSync<'a> {
    pub group: &'a Group,
    pub settings: &'a Settings,
    pub agent: &'a AgentHandle,
}

impl StoreSync<'_> {
    /// Applies each desired state of the slot, until the runner stops.
    pub async fn sync_slot(&self, slots: &SlotClient<'_>) -> Result<()> {
        let runner = &self.agent.runner;
        loop {
            let slot = runner.snapshot().slot;
            tokio::select! {
                biased;
                changed = runner.until(|snapshot| snapshot.slot != slot) => changed.map(drop)?,
                () = self.apply(slots, slot) => {}
            }
        }
    }

    /// Makes the store agree with `slot`, and reports the result to the runner. Never returns: the caller drops it when
    /// `slot` changes.
    async fn apply(&self, slots: &SlotClient<'_>, slot: Slot) {
        let status = WaitStatus::new(&self.agent.runner, slot);
        if matches!(slot.desired, DesiredSlot::None | DesiredSlot::Held) {
            self.retry_comparison(HOLDER_BACKOFF, async || slots.leave_queue().await).await;
        }
        let update = match slot.desired {
            DesiredSlot::None => return self.stay_free(slots, slot).await,
            DesiredSlot::Held => return self.stay_held(slots, slot).await,
            DesiredSlot::Wait => Some(status.retry(async || slots.take(slot, &status).await).await),
            DesiredSlot::Force => status.retry(async || slots.reconcile(slot).await).await,
            DesiredSlot::Release => status.retry(async || slots.release(slot).await).await,
        };
        if let Some(update) = update {
            // The runner refuses an update only when it is stopping, which `sync_slot` sees too.
            let _ = self.agent.runner.slot_update(slot, update).await;
        }
        std::future::pending().await
    }

    /// Checks that the store shows no slot, at once and on each heartbeat. Idle members are many, so they keep no
    /// watch.
    async fn stay_free(&self, slots: &SlotClient<'_>, slot: Slot) {
        loop {
            self.retry_comparison(LONGEST_BACKOFF, async || slots.reconcile(slot).await.map(drop)).await;
            sleep(retry::jitter(members::comparison_period(self.settings))).await;
        }
    }

    /// Checks that the store shows the slot: at once, at each change of its key, after an outage, and on each
    /// heartbeat.
    async fn stay_held(&self, slots: &SlotClient<'_>, slot: Slot) {
        let mut watch = slots.watch();
        loop {
            let compare = async || {
                let heartbeat = retry::jitter(members::comparison_period(self.settings));
                if let Ok(change) = timeout(heartbeat, watch.next(&self.group.store)).await {
                    change?;
                }
                // After a failure the watch is replaced. A new one returns at once, so the retry does not wait for a
                // change.
                slots.reconcile(slot).await.map(drop).inspect_err(|_| watch = slots.watch())
            };
            self.retry_comparison(HOLDER_BACKOFF, compare).await;
        }
    }

    /// Repeats a comparison with the store until it succeeds. Errors are only logged, since the member's record shows
    /// the store's health.
    async fn retry_comparison(&self, longest_pause: Duration, mut compare: impl AsyncFnMut() -> Result<()>) {
        let mut backoff = Backoff::new(Duration::from_millis(250), longest_pause);
        while let Err(error) = compare().await {
            tracing::debug!("cannot compare the fleet slot with the store: {error:#}");
            backoff.pause_after(&error).await;
        }
    }
}
