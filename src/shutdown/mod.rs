//! Holds the machine's shutdown, turns it into a notice, and powers the machine off when a run asks for that.
//!
//! Two hooks can hold a shutdown: logind's delay lock (`delay`), and the guard unit, whose stop runs the drain
//! (`stop_phase`).

mod delay;
mod power;
mod protection;
mod status;
pub mod stop_phase;

use anyhow::Result;
pub use protection::Protection;
use tokio::sync::watch;

use crate::runner::AgentHandle;
use crate::systemd::lock::DelayLock;
use crate::systemd::{Inherited, notify};

/// Holds shutdowns, carries out `Snapshot::power`, and keeps systemd's status line current. Returns only if the runner
/// has stopped.
pub async fn serve(inherited: Inherited, agent: AgentHandle, protection: watch::Sender<Protection>) -> Result<()> {
    let lock = DelayLock::from(inherited);
    let hooks = watch::Sender::new(protection::HookStates::default());
    tokio::select! {
        ended = delay::release_when_settled(&lock, &agent.runner) => ended,
        ended = delay::serve(&lock, &agent, &hooks) => ended,
        ended = stop_phase::follow(&agent.runner) => ended,
        ended = power::serve(&agent) => ended,
        ended = protection::watch_guard(&hooks) => ended,
        ended = status::publish(hooks.subscribe(), &agent, protection) => ended,
        ended = notify::feed_watchdog() => ended,
    }
}
