//! The operator's side: asks a machine to drain, and waits for the verdict. See `docs/gate.md`.
//!
//! `Target::run` is the way in. The core's `Judge` holds every rule, and `Session` makes the calls that it asks for.

mod budget;
mod conclusion;
mod mailbox;
mod options;
mod session;
mod targets;

use budget::CallBudget;
pub use conclusion::Conclusion;
pub use lameduck_core::judge::{Grade, Verdict};
pub use lameduck_core::protocol::{Answer, AnswerState};
use mailbox::{Mailbox, MailboxProperties, Reading};
pub use options::{Options, Policy, Then};
pub use session::Session;
pub use targets::Target;
