//! The fleet's slots, as a store keeps them. The real rules decide what each agent writes.

use std::time::Duration;

use jiff::Timestamp;

use super::world::{MACHINES, World};
use crate::drain::{DesiredSlot, Event, Slot, SlotUpdate};
use crate::fleet::reconcile::{Decision, Owner, Record, admit, reconcile};
use crate::fleet::rules::{self, Holder, Verdict};
use crate::protocol::{Action, Kind, Request, VERSION};

#[derive(Debug, Clone, Default)]
pub struct Slots {
    pub records: [Record; MACHINES],
    queue: Vec<usize>,
}

pub struct Store {
    /// How many machines may be down; `None` if they are in no fleet.
    pub limit: Option<u32>,
    pub slots: Slots,
    pub down_until: Duration,
    /// The slots, and the request in each machine's mailbox.
    pub backup: (Slots, Vec<Option<Request>>),
}

impl Store {
    pub fn new(limit: Option<u32>) -> Self {
        // Until another is made, the backup is from a destroy of earlier machines that had the same names.
        let request = Request {
            v: VERSION,
            id: "earlier".to_owned(),
            at: Timestamp::UNIX_EPOCH,
            action: Action::Drain,
            kind: Kind::Terminate,
            teardown: false,
            off_within: None,
            skip_step: None,
            again: false,
            only_unfinished: false,
            machine: None,
            by: "earlier".to_owned(),
        };
        let backup = (Slots::default(), vec![Some(request); MACHINES]);
        Self { limit, slots: Slots::default(), down_until: Duration::ZERO, backup }
    }
}

impl World {
    /// Lets every agent that can reach the store reconcile its slot, and serves the queue.
    pub fn serve_slots(&mut self) {
        let now = self.shared.now;
        let Some(slots) = self.shared.store.limit.filter(|_| now >= self.shared.store.down_until) else { return };
        let owner = Owner { name: String::new(), slots, expire_after: None, has_history: true };
        for index in 0..MACHINES {
            if let Some(slot) = self.machines[index].slot(now) {
                let stored = &self.shared.store.slots.records[index];
                self.apply(index, slot, reconcile(slot, &owner, stored, self.shared.wall_clock()));
            }
            // A place in the queue is on a lease, so it goes with its agent.
            let is_waiting = self.machines[index].slot(now).is_some_and(|slot| slot.desired == DesiredSlot::Wait);
            let queue = &mut self.shared.store.slots.queue;
            if !is_waiting {
                queue.retain(|other| *other != index);
            } else if !queue.contains(&index) {
                queue.push(index);
            }
        }
        for (place, index) in self.shared.store.slots.queue.clone().into_iter().enumerate() {
            self.serve_waiter(index, place == 0, &owner);
        }
    }

    fn serve_waiter(&mut self, index: usize, is_first: bool, owner: &Owner) {
        let Some(slot) = self.machines[index].slot(self.shared.now) else { return };
        let now = self.shared.wall_clock();
        let holders: Vec<Holder> = self.shared.store.slots.records.iter().filter_map(|it| it.holder.clone()).collect();
        if rules::judge(owner.slots, &holders, is_first, now) == Verdict::Take {
            self.expect_room_for(index, owner.slots);
            self.shared.store.slots.queue.remove(0);
            self.apply(index, slot, Decision { write: Some(admit(slot, owner, now)), update: Some(SlotUpdate::Taken) });
        } else if self.machines[index].pending_generation.replace(slot.generation) != Some(slot.generation) {
            let update = Some(SlotUpdate::Pending("no slot is free".to_owned()));
            self.apply(index, slot, Decision { write: None, update });
        }
    }

    fn apply(&mut self, index: usize, slot: Slot, Decision { write, update }: Decision) {
        if let Some(record) = write {
            self.shared.note(index, if record.holder.is_some() { "writes its slot" } else { "frees its slot" });
            self.machines[index].evidence.note_slot(record.holder.as_ref());
            self.shared.store.slots.records[index] = record;
        }
        if let Some(update) = update {
            self.machines[index].send(Event::Slot { generation: slot.generation, update }, &mut self.shared);
        }
    }

    /// At most N down. A machine that cannot reach the store cannot be counted there, so it is left out.
    fn expect_room_for(&self, taker: usize, limit: u32) {
        let others = self.machines.iter().filter(|other| other.index != taker && other.slot(self.shared.now).is_some());
        let down = others.filter(|other| other.evidence.counts_as_down()).count();
        assert!(down < limit as usize, "a slot was taken with {down} machines down already");
    }
}
