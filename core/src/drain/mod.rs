//! Every rule of a drain, with no I/O and no clock: events and the time go in, actions come out.
//!
//! `Controller` is the entry point. It has at most one `Run`: the steps' progress, and the requests that want them.

mod admission;
mod answers;
mod checks;
mod cloud_events;
mod confirmation;
mod controller;
mod demand;
mod event;
pub mod format_1;
mod header;
mod inbox;
mod jobs;
mod lifecycle;
mod moment;
mod notice;
mod plan;
mod power;
mod progress;
mod report;
mod request;
mod revision;
mod run;
mod schedule;
mod slot;
mod snapshot;
#[cfg(test)]
mod tests;
mod time_limit;
mod undo;
mod verdict;

pub use cloud_events::{CloudEvent, Due, LAST_CHANCE, OnFailure, Poll, Urgency, WatchPolicy};
pub use controller::{Controller, Input, RunWithSteps};
pub use event::{CheckResult, Event, Job, JobAction, Refusal, Start};
pub use inbox::{Concern, InboxAction, InboxState, Ledger, MailboxTiming, probe_answer};
pub use moment::{Moment, Now};
pub use notice::{Cause, Notice, NoticeType, PowerAction};
pub use plan::{GRACE, MARGIN, Plan, SlotRules, StepRules, margin, order};
pub use run::{Changes, Run};
pub use slot::{DesiredSlot, Slot, SlotUpdate};
pub use snapshot::{HookAction, Snapshot};
