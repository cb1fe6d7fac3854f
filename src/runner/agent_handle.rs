//! How a part of the agent, such as a cloud's watcher, reaches the rest of it.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

use super::{DrainConfig, Handle};
use crate::host::health::HealthRegistry;

/// The shared services that each watcher and reporter is given. A part is dropped and started again when its config
/// table changes.
#[derive(Clone)]
pub struct AgentHandle {
    pub runner: Handle,
    pub health: HealthRegistry,
    /// The current config, which changes on a reload.
    pub config: watch::Receiver<Arc<DrainConfig>>,
    /// The folder for what must survive a crash. It is `None` under `lameduck run`, which then takes no requests from
    /// gates.
    pub state_dir: Option<PathBuf>,
    /// Whether the runner knows the machine's earlier runs, so that a fleet slot that none of them holds is a leftover.
    pub has_history: bool,
}
