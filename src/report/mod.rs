//! Where reports go.

pub mod callback;
pub mod metrics;
