//! Records how units ended, from PID 1's signals.
//!
//! A unit with `CollectMode=inactive-or-failed` is unloaded as it ends, and then reads as a success. `Ref` would keep
//! it, but only for a client with a name on the bus. Its last signal goes out on the private socket too.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use lameduck_remote::retry;
use zbus::{Message, Variant};

use super::unit::{KILLED, is_kill};
use super::{Manager, Unit};

const SUCCESS: &str = "success";

/// The result that each unit was seen to end with, by the unit's object path.
#[derive(Default)]
pub struct UnitResults(RefCell<HashMap<String, String>>);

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

    /// The result of a unit that is down. Returns `None` if the unit shows no failure and no signal gave its result.
    pub async fn of(&self, unit: &Unit) -> Result<Option<String>> {
        let failure = unit.stop_result().await?.filter(|result| result != SUCCESS);
        let result = failure.or_else(|| self.0.borrow().get(&unit.object.path).cloned());
        let is_meant = result.as_deref() == Some(KILLED) && unit.is_stopped_by_kill().await?;
        Ok(if is_meant { Some("signal".to_owned()) } else { result })
    }

    fn record(&self, signal: &Message) {
        let (header, body) = (signal.header(), signal.body());
        if let Ok((_, changed, _)) = body.deserialize::<(&str, HashMap<&str, Variant<'_>>, Vec<&str>)>()
            && let (Some(path), Some(Variant::Str(result))) = (header.path(), changed.get("Result"))
        {
            let result = match (result.as_str(), changed.get("ExecMainCode"), changed.get("ExecMainStatus")) {
                ("exit-code" | "signal", Some(Variant::I32(code)), Some(Variant::I32(status)))
                    if is_kill(*code, *status) =>
                {
                    KILLED
                }
                (result, ..) => result,
            };
            let mut results = self.0.borrow_mut();
            // A query about an unloaded unit loads a blank one, whose success must not replace a failure.
            if result == KILLED || results.get(path.as_str()).is_none_or(|known| known == SUCCESS) {
                results.insert(path.to_string(), result.to_string());
            }
        }
    }
}
