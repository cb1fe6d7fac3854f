//! One folder for each cloud: its client, its notices and its mailbox. The files here are what watchers share.

mod announcer;
pub mod aws;
pub mod azure;
pub mod gcp;
mod hook;
mod listing;
mod on_failure;
pub mod openstack;
pub mod otc_scaling;
pub mod poll;
mod signing;
mod sources;
mod written;

use announcer::REJOIN_AFTER;
pub use on_failure::OnFailure;
