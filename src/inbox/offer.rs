//! Receipts: the agent's part in a gate's offer, and in voiding a gate's note. The rules are the core's.

use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::{Event, Moment, Notice};
use lameduck_core::protocol::{Answer, Note, Offer, Request};
use lameduck_remote::retry;

use super::Inbox;
use crate::host::clock;

fn since_boot() -> Duration {
    clock::now().since(Moment::default())
}

impl Inbox {
    pub(super) fn keep_offer(&self, request: &Request, notice: &Notice) {
        self.offer.replace(Offer::of(request, since_boot()).map(|offer| (offer, notice.clone())));
    }

    pub(super) fn drop_lapsed_offer(&self, in_mailbox: Option<&Request>) {
        self.offer.borrow_mut().take_if(|(offer, _)| !offer.stands(in_mailbox, since_boot()));
    }

    /// Powers off if a gate has offered that and the drain is done. Call it straight after a read of the mailbox.
    pub async fn take_up_offer(&self, write_receipt: impl AsyncFnOnce(Answer) -> Result<()>) {
        let snapshot = self.agent.runner.snapshot();
        let Some((offer, notice)) = self.offer.borrow().clone() else { return };
        let Some(receipt) = offer.receipt(&snapshot.answers).filter(|_| !snapshot.is_going_down()) else { return };
        self.offer.take();
        if let Err(error) = write_receipt(receipt.clone()).await {
            tracing::info!("cannot leave a receipt, so the gate has to ask for the power-off: {error:#}");
            return;
        }
        match self.agent.runner.send(Event::PowerOffFor(notice)).await {
            Ok(_) => tracing::info!("the drain was short: powering off, as the gate has allowed"),
            Err(error) => tracing::warn!("not powering off after all: {error:#}"),
        }
        self.taken.send_modify(|count| *count += 1);
    }

    /// Voids a gate's `note` if it no longer holds. Returns whether nothing more can be done about it.
    pub async fn void_if_outdated(&self, note: &Note, write_receipt: impl AsyncFnOnce(Answer) -> Result<()>) -> bool {
        let snapshot = self.agent.runner.snapshot();
        let Some(mut refutation) = note.refutation(&snapshot.answers) else { return false };
        self.state.borrow_mut().stamp(&mut refutation, &snapshot, clock::both());
        let Err(error) = write_receipt(refutation).await else { return true };
        tracing::debug!("cannot void a gate's note: {error:#}");
        !retry::is_transient(&error)
    }
}
