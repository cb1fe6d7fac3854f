//! What a member writes to make the store agree with the slot that it should hold.
//!
//! A slot is written together with a receipt, and only the member itself deletes both. `fleet release` and an expiry
//! leave the receipt behind, which distinguishes them from a restore of the store.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::rules::Holder;
use crate::drain::{DesiredSlot, Slot, SlotUpdate};

/// The member whose slot it is.
#[derive(Debug, Clone, PartialEq)]
pub struct Owner {
    pub name: String,
    /// The group's limit.
    pub slots: u32,
    pub expire_after: Option<Duration>,
    /// Whether it knows its earlier runs. A `lameduck run` does not, so a slot that it finds may still be needed.
    pub has_history: bool,
}

/// Records which of a member's successive slots was written last.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// The `Slot::generation` in which that slot is `Held`.
    pub generation: u64,
    /// The slot was taken over from a run that has been lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inherited: bool,
}

/// What the store has under one member's own keys. A namesake has other keys.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    pub holder: Option<Holder>,
    /// Release 0.1.0 writes none.
    pub receipt: Option<Receipt>,
}

impl Record {
    /// Whether it has the slot of an earlier run that `owner` does not know.
    fn is_of_lost_run(&self, slot: Slot, owner: &Owner) -> bool {
        // A slot without a receipt is from the first generations of release 0.1.0.
        let Receipt { generation, inherited } = self.receipt.unwrap_or(Receipt { generation: 1, inherited: false });
        let is_own = slot.remembers(generation) || (slot.desired != DesiredSlot::None && generation == held_in(slot));
        !owner.has_history && self.holder.is_some() && (inherited || !is_own)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Decision {
    /// Replaces the record, provided that has not changed since it was read.
    pub write: Option<Record>,
    /// For the run, once the write is made. A `Wait` that gets none joins the queue, until `admit`.
    pub update: Option<SlotUpdate>,
}

/// Compares the slot that `owner` should hold with what is `stored`.
pub fn reconcile(slot: Slot, owner: &Owner, stored: &Record, now: Timestamp) -> Decision {
    let is_of_lost_run = stored.is_of_lost_run(slot, owner);
    let cleared = (*stored != Record::default()).then(Record::default);
    let taken = |forced| Decision {
        write: Some(held_record(slot, owner, stored, forced, now)),
        update: Some(SlotUpdate::Taken),
    };
    let is_live = stored.holder.as_ref().is_some_and(|holder| !holder.has_expired(now));
    let write = match (slot.desired, freshness(slot, stored)) {
        (DesiredSlot::Release, _) => {
            let write = cleared.filter(|_| !(is_of_lost_run && slot.keeps_inherited));
            return Decision { write, update: Some(SlotUpdate::Released) };
        }
        (DesiredSlot::Force, _) => return taken(true),
        (DesiredSlot::Wait, Freshness::Outdated) if slot.was_held => return taken(true),
        // A restore brought back a slot that was given up, and another machine may be down in its place.
        (DesiredSlot::Wait, Freshness::Outdated) if !is_of_lost_run => cleared,
        // The write makes a release that is still on its way miss.
        (DesiredSlot::Wait, _) if is_live => return taken(false),
        (DesiredSlot::Held, Freshness::Outdated) => Some(held_record(slot, owner, stored, true, now)),
        (DesiredSlot::Held, Freshness::Unknown) => {
            Some(Record { receipt: Some(receipt_for(slot, owner, stored)), ..stored.clone() })
        }
        (DesiredSlot::None, _) if !is_of_lost_run => cleared,
        _ => None,
    };
    Decision { write, update: None }
}

/// What a waiter writes when `rules::judge` lets it take a slot.
pub fn admit(slot: Slot, owner: &Owner, now: Timestamp) -> Record {
    held_record(slot, owner, &Record::default(), false, now)
}

/// How a record compares with the slot that its member holds or asks for.
#[derive(Debug, Clone, Copy)]
enum Freshness {
    /// It was written for this slot. If the holder is gone or has expired, that is meant.
    Current,
    /// It is empty, or was written for an earlier slot.
    Outdated,
    /// It has a holder and no receipt.
    Unknown,
}

fn freshness(slot: Slot, stored: &Record) -> Freshness {
    let held_until_now = slot.desired == DesiredSlot::Wait && slot.was_held;
    match stored.receipt {
        Some(receipt) if receipt.generation == held_in(slot) => Freshness::Current,
        Some(receipt) if held_until_now && receipt.generation == slot.generation.wrapping_sub(1) => Freshness::Current,
        None if stored.holder.is_some() => Freshness::Unknown,
        _ => Freshness::Outdated,
    }
}

/// The generation in which `slot` is `Held`. A `Wait` or a `Force` that succeeds becomes so in the next.
fn held_in(slot: Slot) -> u64 {
    if slot.desired == DesiredSlot::Held { slot.generation } else { slot.generation.wrapping_add(1) }
}

fn receipt_for(slot: Slot, owner: &Owner, stored: &Record) -> Receipt {
    Receipt { generation: held_in(slot), inherited: stored.is_of_lost_run(slot, owner) }
}

/// The record of a held slot. A holder that is there already keeps its `since` and `forced`.
fn held_record(slot: Slot, owner: &Owner, stored: &Record, forced: bool, now: Timestamp) -> Record {
    let before = stored.holder.as_ref();
    let holder = Holder {
        name: owner.name.clone(),
        slots: owner.slots,
        since: before.map_or(now, |before| before.since),
        expires: owner.expire_after.and_then(|span| now.checked_add(span).ok()),
        forced: before.map_or(forced, |before| before.forced),
        write: String::new(),
    };
    Record { holder: Some(holder), receipt: Some(receipt_for(slot, owner, stored)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAIT: Slot = Slot {
        desired: DesiredSlot::Wait,
        generation: 5,
        was_held: false,
        was_forced: false,
        keeps_inherited: false,
        first_generation: 0,
    };
    const HELD: Slot = Slot { desired: DesiredSlot::Held, generation: 6, ..WAIT };
    const RETRY: Slot = Slot { desired: DesiredSlot::Wait, generation: 7, was_held: true, ..WAIT };
    const FORCE: Slot = Slot { desired: DesiredSlot::Force, generation: 7, was_held: true, ..WAIT };
    const RELEASE: Slot = Slot { desired: DesiredSlot::Release, generation: 7, was_held: true, ..WAIT };
    const IDLE: Slot = Slot { desired: DesiredSlot::None, generation: 8, ..WAIT };
    const NEXT_WAIT: Slot = Slot { generation: 9, ..WAIT };
    const NEXT_HELD: Slot = Slot { generation: 10, ..HELD };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn agent() -> Owner {
        Owner { name: "a".into(), slots: 1, expire_after: Some(Duration::from_secs(60)), has_history: true }
    }

    /// The record of `HELD`, which expires at second 60.
    fn taken() -> Record {
        admit(WAIT, &agent(), at(0))
    }

    fn released() -> Record {
        Record { holder: None, ..taken() }
    }

    /// Whether a slot that has not expired is in the store afterwards, and the update.
    fn outcome(slot: Slot, stored: &Record, second: i64) -> (bool, Option<SlotUpdate>) {
        let Decision { write, update } = reconcile(slot, &agent(), stored, at(second));
        (write.as_ref().unwrap_or(stored).holder.as_ref().is_some_and(|it| !it.has_expired(at(second))), update)
    }

    #[test]
    fn a_store_that_agrees_is_not_written() {
        for (slot, stored) in [(HELD, taken()), (IDLE, Record::default()), (WAIT, Record::default())] {
            assert_eq!(reconcile(slot, &agent(), &stored, at(1)), Decision::default(), "{slot:?}");
        }
    }

    #[test]
    fn a_machine_that_is_down_writes_a_lost_slot_again() {
        assert_eq!(outcome(HELD, &Record::default(), 1), (true, None));
        for slot in [RETRY, FORCE] {
            assert_eq!(outcome(slot, &Record::default(), 1), (true, Some(SlotUpdate::Taken)), "{slot:?}");
        }
    }

    #[test]
    fn the_end_of_an_earlier_slot_does_not_count_for_this_one() {
        assert_eq!(outcome(NEXT_HELD, &released(), 1), (true, None));
        assert_eq!(outcome(NEXT_HELD, &taken(), 60), (true, None));
    }

    #[test]
    fn a_slot_that_was_released_or_has_expired_stays_free_and_a_retry_queues() {
        for slot in [HELD, RETRY] {
            assert_eq!(reconcile(slot, &agent(), &released(), at(1)), Decision::default(), "{slot:?}");
            assert_eq!(reconcile(slot, &agent(), &taken(), at(60)), Decision::default(), "{slot:?}");
        }
        assert_eq!(outcome(FORCE, &released(), 1), (true, Some(SlotUpdate::Taken)));
    }

    #[test]
    fn a_retry_and_a_waiter_that_missed_its_answer_go_on_with_their_slot() {
        for slot in [WAIT, RETRY] {
            let Decision { write, update } = reconcile(slot, &agent(), &taken(), at(1));
            let holder = write.unwrap().holder.unwrap();
            assert_eq!((holder.since, holder.forced, update), (at(0), false, Some(SlotUpdate::Taken)));
        }
    }

    #[test]
    fn a_slot_that_was_given_back_is_freed_again_and_is_no_way_past_the_queue() {
        for slot in [IDLE, Slot::default(), NEXT_WAIT] {
            assert_eq!(reconcile(slot, &agent(), &taken(), at(1)).write, Some(Record::default()), "{slot:?}");
            assert_eq!(outcome(slot, &taken(), 1), (false, None), "{slot:?}");
        }
        assert_eq!(outcome(RELEASE, &taken(), 1), (false, Some(SlotUpdate::Released)));
    }

    #[test]
    fn the_slot_of_a_lost_run_stays_unless_the_machine_leaves_for_good() {
        let owner = Owner { has_history: false, ..agent() };
        let decide = |slot, stored: &Record| reconcile(Slot { first_generation: 8, ..slot }, &owner, stored, at(1));
        assert_eq!(reconcile(Slot::default(), &owner, &taken(), at(1)), Decision::default());
        let Decision { write, update } = decide(NEXT_WAIT, &taken());
        assert_eq!(update, Some(SlotUpdate::Taken));
        let release = Slot { generation: 11, ..RELEASE };
        let undone = Slot { keeps_inherited: true, ..release };
        for stored in [taken(), write.unwrap()] {
            assert_eq!(decide(undone, &stored), Decision { write: None, update: Some(SlotUpdate::Released) });
            assert_eq!(decide(Slot { generation: 12, ..IDLE }, &stored).write, None);
            assert_eq!(decide(release, &stored).write, Some(Record::default()));
        }
        assert_eq!(decide(undone, &admit(NEXT_WAIT, &owner, at(0))).write, Some(Record::default()));
    }

    #[test]
    fn a_slot_from_the_first_release_gets_a_receipt_and_keeps_its_expiry() {
        let old = Record { receipt: None, ..taken() };
        assert_eq!(reconcile(HELD, &agent(), &old, at(90)).write, Some(taken()));
        assert_eq!(outcome(RETRY, &old, 1), (true, Some(SlotUpdate::Taken)));
        assert_eq!(outcome(RETRY, &old, 60), (false, None));
        assert_eq!(outcome(IDLE, &old, 1), (false, None));
    }
}
