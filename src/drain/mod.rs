//! Every rule of a run, with no I/O and no clock: events and the time go in, actions come out.

mod moment;
mod notice;
mod plan;
mod slot;

pub use moment::Moment;
pub use notice::{Cause, Notice, Power};
pub use plan::{GRACE, MARGIN, Plan, SlotRules, StepRules, margin, order};
pub use slot::{Slot, SlotNews, SlotWish};
