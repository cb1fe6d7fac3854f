//! Shows in the run's report why it is still waiting for its fleet slot.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::{Slot, SlotUpdate};
use lameduck_core::text;
use lameduck_remote::retry::Backoff;

use crate::runner::Handle;

/// Reports the state of the queue to the runner, or an error for as long as that lasts.
pub struct WaitStatus<'a> {
    runner: &'a Handle,
    slot: Slot,
    /// The last description of the queue.
    queue: RefCell<String>,
    queue_length: Cell<usize>,
}

impl<'a> WaitStatus<'a> {
    pub fn new(runner: &'a Handle, slot: Slot) -> Self {
        Self { runner, slot, queue: RefCell::default(), queue_length: Cell::new(0) }
    }

    /// Shows a new description of the queue. `queue_length` is 0 for the machine at its head.
    pub async fn set_queue(&self, description: String, queue_length: usize) {
        self.queue_length.set(queue_length);
        self.queue.replace(description.clone());
        self.show(&description).await;
    }

    /// Repeats `call` until it succeeds, even after refused credentials: those can be corrected, and giving up could
    /// let the machine go uncounted. Pauses grow with the queue, or its retries would keep a slow store down.
    pub async fn retry<T>(&self, mut call: impl AsyncFnMut() -> Result<T>) -> T {
        let per_waiter = Duration::from_millis(self.queue_length.get() as u64);
        let first = per_waiter.clamp(Duration::from_millis(100), Duration::from_secs(2));
        let mut backoff = Backoff::new(first, first * 20);
        let mut failed = false;
        loop {
            match call().await {
                Ok(value) => {
                    let description = self.queue.borrow().clone();
                    if failed && !description.is_empty() {
                        self.show(&description).await;
                    }
                    return value;
                }
                Err(error) => {
                    failed = true;
                    self.show(&format!("{error:#}")).await;
                    backoff.pause_after(&error).await;
                }
            }
        }
    }

    async fn show(&self, why: &str) {
        // The runner refuses an update only when it is stopping.
        let _ = self.runner.slot_update(self.slot, SlotUpdate::Pending(text::one_line(why, 600))).await;
    }
}
