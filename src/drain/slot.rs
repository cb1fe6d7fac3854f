//! What a run and the fleet's store say to each other.

use serde::{Deserialize, Serialize};

/// What the store should hold for this machine. It is a state, not an order, so a crash loses nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub wish: SlotWish,
    /// Rises with each new wish, so that news of an earlier one is not mistaken for its answer.
    pub turn: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SlotWish {
    /// Nothing to do.
    #[default]
    None,
    /// Queue for a slot; one that this machine holds already will do.
    Wait,
    /// Count as down at once, even past the limit. The steps do not wait for this.
    Force,
    /// The slot was taken, and is left as it is.
    Held,
    /// Give up the slot, or the place in the queue.
    Release,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SlotNews {
    /// Why the wish is not met yet.
    Pending(String),
    Taken,
    /// It never will be, as when members disagree on the limit.
    Refused(String),
    Released,
}

impl Slot {
    pub(super) fn wish_for(&mut self, wish: SlotWish) {
        if self.wish != wish {
            *self = Self { wish, turn: self.turn.wrapping_add(1) };
        }
    }
}
