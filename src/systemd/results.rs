//! Records how units ended, from PID 1's signals.
//!
//! A unit with `CollectMode=inactive-or-failed` is unloaded as it ends, and then reads as a success. `Ref` would keep
//! it, but only for a client with a name on the bus. Its last signal goes out on the private socket too.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use anyhow::Result;
use lameduck_remote::retry;
use zbus::{Message, Variant};

use super::unit::{KILLED, is_kill};
use super::{Manager, Unit};

const SUCCESS: &str = "success";

/// What is known of units, by their object paths.
#[derive(Default)]
pub struct UnitResults {
    /// The result that each was seen to end with.
    seen: RefCell<HashMap<String, String>>,
    /// When each was last seen to leave the active state, and when its main process ended.
    stop_times: RefCell<HashMap<String, [u64; 2]>>,
    /// Those whose `KillSignal` is SIGKILL, so that a kill is their ordinary stop.
    stopped_by_kill: RefCell<HashSet<String>>,
}

impl UnitResults {
    /// Runs `work`, and records results for as long as it takes.
    pub async fn during(manager: &Manager, work: impl AsyncFnOnce(&Self) -> Result<()>) -> Result<()> {
        let (results, mut changes) = (Self::default(), manager.changes("").await?);
        let listen = async {
            loop {
                results.record(&changes.next().await.map_err(retry::transient)?);
            }
        };
        tokio::select! {
            // Signals go first, so that `work` never acts on a reply before the signals ahead of it are recorded.
            biased;
            error = listen => error,
            done = work(&results) => done,
        }
    }

    /// Reads what it takes to judge the end of `unit`, before systemd unloads it.
    pub async fn expect(&self, unit: &Unit) -> Result<()> {
        if unit.is_stopped_by_kill().await? {
            self.stopped_by_kill.borrow_mut().insert(unit.object.path.clone());
        }
        Ok(())
    }

    /// The result of a unit that is down. Returns `None` if the unit shows no failure and no signal gave its result.
    pub async fn of(&self, unit: &Unit) -> Result<Option<String>> {
        let failure = unit.stop_result().await?.filter(|result| result != SUCCESS);
        Ok(failure.or_else(|| self.seen.borrow().get(&unit.object.path).cloned()))
    }

    /// Whether systemd began to stop the service before its main process ended, which then did not end by itself.
    pub async fn was_stopped(&self, unit: &Unit) -> Result<bool> {
        let shown = [unit.began_to_stop_at().await?, unit.main_ended_at().await?];
        let seen = self.stop_times.borrow().get(&unit.object.path).copied().unwrap_or_default();
        Ok([shown, seen].iter().any(|[began, ended]| (1..*ended).contains(began)))
    }

    fn record(&self, signal: &Message) {
        let (header, body) = (signal.header(), signal.body());
        let Ok((_, changed, _)) = body.deserialize::<(&str, HashMap<&str, Variant<'_>>, Vec<&str>)>() else { return };
        let Some(path) = header.path() else { return };
        for (index, name) in ["ActiveExitTimestampMonotonic", "ExecMainExitTimestampMonotonic"].iter().enumerate() {
            if let Some(Variant::U64(time @ 1..)) = changed.get(name) {
                self.stop_times.borrow_mut().entry(path.to_string()).or_default()[index] = *time;
            }
        }
        if let Some(Variant::Str(result)) = changed.get("Result") {
            let result = match (result.as_str(), changed.get("ExecMainCode"), changed.get("ExecMainStatus")) {
                ("exit-code" | "signal", Some(Variant::I32(code)), Some(Variant::I32(status)))
                    if is_kill(*code, *status) && !self.stopped_by_kill.borrow().contains(path.as_str()) =>
                {
                    KILLED
                }
                (result, ..) => result,
            };
            let mut results = self.seen.borrow_mut();
            // A query about an unloaded unit loads a blank one, whose success must not replace a failure.
            if result == KILLED || results.get(path.as_str()).is_none_or(|known| known == SUCCESS) {
                results.insert(path.to_string(), result.to_string());
            }
        }
    }
}
