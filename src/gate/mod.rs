//! The operator's side: asks a machine to drain, and waits for the verdict. See `docs/gate.md`.
//!
//! `Target::run` is the way in. `judge` holds every rule, and `session` makes the calls that it asks for.

mod judge;
mod mailbox;
mod options;
mod session;
#[cfg(test)]
mod simulation;
mod target;
mod verdict;

pub use mailbox::{Mailbox, Power, Traits};
pub use options::{Goal, Options, Policy, Then};
pub use session::Session;
pub use target::Target;
pub use verdict::{Conclusion, Grade, Verdict};
