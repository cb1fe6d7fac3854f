//! Performs the core's actions and saves its state, for the agent, the guard and `lameduck run`.
#![allow(dead_code)]

mod feed;
mod handle;
mod link;

pub use feed::Feed;
pub use handle::{Handle, Snapshot};
pub use link::Link;
