//! A runner inside the command's own process, for the commands that drain without the agent. It saves nothing.

use std::sync::Arc;
use std::time::Duration;

use lameduck_core::drain::{DesiredSlot, Snapshot};
use tokio::sync::watch;

use crate::agent::Parts;
use crate::config::Config;
use crate::host::health::HealthRegistry;
use crate::runner::{AgentHandle, DrainConfig, Handle, Runner};

pub struct Foreground {
    pub runner: Handle,
    pub health: HealthRegistry,
    /// The callbacks and the fleet's part.
    _parts: Parts,
    _config: watch::Sender<Arc<DrainConfig>>,
}

impl Foreground {
    pub async fn start(config: &Config) -> Self {
        let drain_config = watch::Sender::new(config.for_drain());
        let (runner, handle) = Runner::new(drain_config.borrow().clone(), None);
        let health = HealthRegistry::default();
        let agent = AgentHandle {
            runner: handle.clone(),
            health: health.clone(),
            config: drain_config.subscribe(),
            state_dir: None,
            has_history: false,
        };
        let mut parts = Parts::new(agent);
        parts.follow_config(config, false).await;
        tokio::task::spawn_local(runner.serve());
        Self { runner: handle, health, _parts: parts, _config: drain_config }
    }

    /// Waits up to `limit` for the last report to be out, and for a fleet slot or a place in its queue to be given back.
    pub async fn settle(&self, limit: Duration) {
        let is_settled = |snapshot: &Snapshot| snapshot.settled && snapshot.slot.desired != DesiredSlot::Release;
        let _ = tokio::time::timeout(limit, self.runner.until(is_settled)).await;
    }
}
