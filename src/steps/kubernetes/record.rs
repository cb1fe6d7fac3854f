//! What the step remembers from one attempt to the next, and for its undo.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::steps::Context;

pub const MANAGER_PREFIX: &str = "lameduck-";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The field manager of this step's cordons. It names the run, since another lameduck may drain the same node.
    pub manager: String,
    /// The nodes that were schedulable until this step came.
    pub cordoned: BTreeSet<String>,
    /// The nodes that this step took out of the cloud's balancers.
    pub excluded: BTreeSet<String>,
    /// The cluster and the selection that the fields below are about. 0.1.0 left it empty.
    pub subject: String,
    /// Every node that the selection has matched in the run `seen_in`.
    pub seen: BTreeSet<String>,
    pub seen_in: String,
    /// The volumes that were attached at some time in the drain, each as its node and its name. A node stops listing
    /// one before it is detached.
    pub volumes: BTreeSet<(String, String)>,
    /// The drain was over and the deletion had begun, so a missing node is not an error.
    pub deleting: bool,
    /// The run in which the step last succeeded. In that run, a missing node is not an error either.
    pub done_in: String,
    /// The `Pod::placement` of each pod that stayed because its controller puts back every one that is evicted.
    pub returning: BTreeSet<String>,
    /// The pods that the kubelet's own shutdown ended before they could be evicted.
    pub ended_by_kubelet: BTreeSet<String>,
}

impl Record {
    pub fn of(context: &Context) -> Result<Self> {
        let first = || Self { manager: format!("{MANAGER_PREFIX}{}", context.attempt.run), ..Self::default() };
        Ok(context.recall()?.unwrap_or_else(first))
    }

    /// Turns the record to `subject`. If the step has been corrected, only what it has to undo is kept.
    pub fn turn_to(&mut self, subject: String) {
        if !self.subject.is_empty() && self.subject != subject {
            let Self { manager, cordoned, excluded, .. } = std::mem::take(self);
            *self = Self { manager, cordoned, excluded, ..Self::default() };
        }
        self.subject = subject;
    }

    /// Applies `change` to the record, and saves that if it made a difference.
    pub async fn update(context: &Context, change: impl FnOnce(&mut Self)) -> Result<Self> {
        let before = Self::of(context)?;
        let mut record = before.clone();
        change(&mut record);
        if record != before {
            context.remember(&record).await?;
        }
        Ok(record)
    }
}
