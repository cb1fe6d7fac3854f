//! The documents that leave the agent or reach it: see `docs/formats.md` and `docs/gate.md`.

mod answer;
pub mod lines;
#[cfg(test)]
mod properties;
mod report;
mod request;

pub use answer::{Answer, AnswerState, Facts};
pub use report::{Kind, Report, RunState, StepReport, StepState};
pub use request::{Action, Request};

/// The `v` of reports and requests.
pub const VERSION: u32 = 1;

/// A fresh id for a run or a request.
pub fn random_id() -> String {
    // Guests restored from one memory image share any seed that was taken earlier.
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    hex::encode(bytes.map_or_else(|_| fastrand::u64(..).to_be_bytes(), |random| random.expose()))
}
