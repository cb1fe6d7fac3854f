//! logind, PID 1, notifications and installation.

use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::runner::Link;

/// How a shutdown would be held right now.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Protection {
    /// The agent holds logind's delay lock.
    pub lock: bool,
    /// The guard unit is active.
    pub guard: bool,
    /// logind's effective limit, as read back.
    pub logind_limit_seconds: Option<f64>,
    /// What is missing, and what follows from that. Empty when all is well.
    pub detail: String,
}

/// What systemd handed to this process.
pub struct Inherited {}

/// Takes over the fd store. Must be called before anything is spawned.
pub fn inherit() -> Inherited {
    Inherited {}
}

/// Tells this start of userspace from others under the same kernel. `None` if PID 1 cannot be asked.
pub async fn userspace_id() -> Option<String> {
    None
}

/// Holds shutdowns, carries out `Snapshot::power`, and keeps systemd informed. Never returns.
pub async fn serve(_inherited: Inherited, _link: Link, _protection: watch::Sender<Protection>) -> Result<()> {
    tokio::time::sleep(Duration::MAX).await;
    bail!("not built yet")
}
