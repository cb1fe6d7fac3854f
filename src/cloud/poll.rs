//! The loop of every watcher: it keeps its pace, backs off while a service fails, and never ends.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::Instant;

use crate::config::Period;
use crate::health::Health;
use crate::retry::Backoff;

/// The default of each watcher's `interval`.
pub const INTERVAL: Period = Period::seconds(1);
/// Some notices last only 30 s, so a service that has come back must be found soon.
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

pub fn check_interval(interval: Period) -> Result<()> {
    ensure!(!interval.0.is_zero(), "`interval` must be more than zero");
    Ok(())
}

/// Calls `poll` at least once in each `interval`, and shows what it returns as `health`.
pub async fn forever(health: &Health, interval: Duration, mut poll: impl AsyncFnMut() -> Result<String>) -> ! {
    let mut backoff = Backoff::new(interval, interval.max(LONGEST_PAUSE));
    loop {
        let began = Instant::now();
        match poll().await {
            Ok(detail) => {
                health.ok(&detail);
                backoff.reset();
                // Jitter only ever shortens the pause, so `interval` bounds how late a notice is heard.
                tokio::time::sleep_until(began + interval.mul_f64(1.0 - fastrand::f64() / 20.0)).await;
            }
            Err(error) => {
                health.failing(&error);
                backoff.pause_after(&error).await;
            }
        }
    }
}
