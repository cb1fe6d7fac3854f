//! Where reports go.

pub mod callback;
pub mod console;
pub mod desk;
mod ledger;
pub mod metrics;
