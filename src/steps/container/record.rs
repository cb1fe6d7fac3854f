//! The step's undo record: the containers that it has told to stop, in that order.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::host::containers::Inspected;
use crate::steps::Context;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Stopped {
    pub name: String,
    /// Unset until it has been seen to end.
    pub was_killed: Option<bool>,
    /// It has been started since it was killed, and has not been seen to end again.
    pub is_stopping_again: bool,
    /// Which of its starts is being stopped.
    pub started_at: Option<Timestamp>,
    /// When that stop began, and when it may kill.
    pub asked_at: Option<Timestamp>,
    pub kill_at: Option<Timestamp>,
    /// Docker has had the time to send it its stop signal.
    pub is_signalled: bool,
}

impl Stopped {
    /// Whether `container` is still running from the start that the step set out to stop.
    pub fn is_unfinished(&self, container: &Inspected) -> bool {
        let is_same_start = self.started_at.is_none() || self.started_at == container.state.started_at;
        (self.was_killed.is_none() || self.is_stopping_again) && is_same_start && container.is_running()
    }

    /// Whether it has had its signal too. Many workers take a second one as the order to drop their work.
    pub fn is_under_way(&self, container: &Inspected) -> bool {
        self.is_unfinished(container) && (self.is_signalled || container.is_stopping())
    }
}

pub fn all(context: &Context) -> Result<Vec<Stopped>> {
    Ok(context.recall()?.unwrap_or_default())
}

pub fn find(context: &Context, name: &str) -> Result<Option<Stopped>> {
    Ok(all(context)?.into_iter().find(|it| it.name == name))
}

/// Replaces the entry for `name`, or removes it.
pub async fn set(context: &Context, name: &str, entry: Option<Stopped>) -> Result<()> {
    let mut record = all(context)?;
    record.retain(|it| it.name != name);
    record.extend(entry);
    context.remember(&record).await
}
