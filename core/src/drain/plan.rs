//! The rules of a drain: what runs after what, for which kinds, and for how long.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::Kind;

/// Time kept back from a limit for ending steps and sending the last report.
pub const MARGIN: Duration = Duration::from_secs(5);
/// Time between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// The margin for a limit that was `span` away when it became known.
pub fn margin(span: Duration) -> Duration {
    MARGIN.min(span / 10)
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub timeout: Duration,
    /// How long each step's undo is retried.
    pub undo_timeout: Duration,
    pub stop_limit: Option<Duration>,
    pub poweroff_is_final: bool,
    pub fleet: Option<SlotRules>,
    pub steps: Vec<StepRules>,
    /// Indexes of `steps`, each after all that it follows.
    pub order: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SlotRules {
    pub longest_wait: Duration,
    /// Whether success gives the slot back, as it must if nobody will be there to undo the run.
    pub release_when_drained: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepRules {
    pub name: String,
    pub after: Vec<usize>,
    pub when: Vec<Kind>,
    pub timeout: Option<Duration>,
    pub retries: u32,
    pub retry_delay: Duration,
    pub optional: bool,
    pub essential: bool,
    pub skip_on_teardown: bool,
    pub has_undo: bool,
    /// It changes something that no undo reverses, so a cancel leaves it done.
    #[serde(default)]
    pub lasting: bool,
    /// In a teardown the step does less, or overrides safeguards, so that work does not count for an ordinary request.
    #[serde(default)]
    pub eased_by_teardown: bool,
    /// No check can tell such work from the whole, so an ordinary request runs the step again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeats_after_teardown: bool,
    /// It has an `only_if`, so an attempt may have done nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub conditional: bool,
    /// It can check whether its work is still in effect.
    #[serde(default)]
    pub can_check: bool,
    /// Work that is older than this is done again for a new asker.
    #[serde(default)]
    pub max_age: Option<Duration>,
    /// A digest of what the step does, by which it is known under a new name. Empty if there is none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub digest: String,
}

impl StepRules {
    /// Ends the name of the part of a step that is only for a `terminate`.
    pub const TERMINATE_SUFFIX: &str = " (terminate)";

    /// The name of the step that this one was split off from.
    pub(super) fn main_step(&self) -> Option<&str> {
        self.name.strip_suffix(Self::TERMINATE_SUFFIX)
    }

    /// Whether it is the step that the config calls `name`, or a part of that.
    pub(super) fn is_named(&self, name: &str) -> bool {
        self.name == name || self.main_step() == Some(name)
    }

    /// Whether the config no longer has the step, which a run keeps for its undo.
    pub(super) fn is_dropped(&self) -> bool {
        self.when.is_empty()
    }

    pub fn runs_for(&self, kind: Kind) -> bool {
        self.when.contains(&kind) || (kind == Kind::Unknown && self.when.contains(&Kind::Reboot))
    }

    pub(super) fn is_wanted(&self, kind: Kind, teardown: bool) -> bool {
        self.runs_for(kind) && !(teardown && self.skip_on_teardown)
    }

    /// Whether the step has an effect. One that only waits has none.
    pub(super) fn changes_something(&self) -> bool {
        self.has_undo || self.lasting
    }

    /// Whether an attempt shows that the machine is out of service. With an `only_if`, it may have done nothing.
    pub(super) fn always_changes_something(&self) -> bool {
        self.changes_something() && !self.conditional
    }

    /// The time that is kept for the step when the machine goes regardless.
    fn reserved_time(&self) -> Duration {
        if self.essential { self.timeout.unwrap_or_default() } else { Duration::ZERO }
    }

    /// The pause that follows failure number `failures`, counted from 1.
    pub fn pause_after(&self, failures: u32) -> Duration {
        let doubled = self.retry_delay.saturating_mul(1 << failures.saturating_sub(1).min(16));
        doubled.min(LONGEST_BACKOFF.max(self.retry_delay))
    }

    /// The time for every attempt and pause; `None` if only the run's deadline bounds it.
    fn worst_case(&self) -> Option<Duration> {
        let attempts = self.timeout?.saturating_mul(self.retries.saturating_add(1));
        Some((1..=self.retries).map(|failures| self.pause_after(failures)).fold(attempts, Duration::saturating_add))
    }
}

impl Plan {
    /// The kind that a notice of `kind` counts as.
    pub fn kind_for(&self, kind: Kind) -> Kind {
        if kind == Kind::Stop && self.poweroff_is_final { Kind::Terminate } else { kind }
    }

    /// Whether a step was split off from another. It only removes what is empty, so it makes no later step run again.
    pub(super) fn is_terminate_part(&self, index: usize) -> bool {
        self.steps[index].main_step().is_some_and(|main| self.steps.iter().any(|rules| rules.name == main))
    }

    /// The longest that a run can take, not counting the wait for a fleet slot.
    pub fn worst_case(&self) -> Duration {
        let mut ends = vec![Duration::ZERO; self.steps.len()];
        for &index in &self.order {
            let step = &self.steps[index];
            let start = step.after.iter().map(|&before| ends[before]).max().unwrap_or_default();
            ends[index] = start.saturating_add(step.worst_case().unwrap_or(self.timeout));
        }
        ends.into_iter().max().unwrap_or_default().min(self.timeout)
    }

    /// For each step, the longest chain of essential steps behind it that still wait, and the time to kill it.
    pub(super) fn reserved_after_each(&self, waits: impl Fn(usize) -> bool) -> Vec<Duration> {
        let mut reserved = vec![Duration::ZERO; self.steps.len()];
        for &index in self.order.iter().rev() {
            let rules = &self.steps[index];
            let own = if waits(index) { rules.reserved_time() } else { Duration::ZERO };
            let chain = reserved[index].saturating_add(own);
            rules.after.iter().for_each(|&before| reserved[before] = reserved[before].max(chain));
        }
        reserved.into_iter().map(|span| if span.is_zero() { span } else { span.saturating_add(GRACE) }).collect()
    }

    /// The longest chain of essential steps that still wait.
    pub(super) fn essential_time(&self, waits: impl Fn(usize) -> bool) -> Duration {
        let own = |index: usize| if waits(index) { self.steps[index].reserved_time() } else { Duration::ZERO };
        let reserved = self.reserved_after_each(&waits).into_iter().enumerate();
        reserved.map(|(index, after)| after.saturating_add(own(index))).max().unwrap_or_default()
    }

    /// For each step, the greatest `value` among all the steps that come after it, directly or not.
    pub(super) fn max_after_each<T: Copy + Ord>(&self, value: impl Fn(usize) -> Option<T>) -> Vec<Option<T>> {
        let mut greatest = vec![None; self.steps.len()];
        for &index in self.order.iter().rev() {
            let passed_on = greatest[index].max(value(index));
            for &before in &self.steps[index].after {
                greatest[before] = greatest[before].max(passed_on);
            }
        }
        greatest
    }

    /// A step that essential ones would leave no time at all, in a shutdown that has `limit`.
    pub fn crowded_out(&self, limit: Duration) -> Option<&StepRules> {
        [Kind::Reboot, Kind::Stop, Kind::Terminate].into_iter().find_map(|kind| {
            let reserved = self.reserved_after_each(|index| self.steps[index].runs_for(kind));
            let mut ordinary =
                self.steps.iter().zip(reserved).filter(|(step, _)| !step.essential && step.runs_for(kind));
            ordinary
                .find(|(_, reserved)| !reserved.is_zero() && *reserved >= limit - margin(limit))
                .map(|(step, _)| step)
        })
    }

    /// How long before the machine goes a drain has to start.
    pub fn lead_time(&self) -> Duration {
        self.worst_case() + 2 * MARGIN
    }

    /// Whether the indexes are consistent. A plan read from disk is used only if they are.
    pub fn is_sound(&self) -> bool {
        order(&self.steps).is_ok_and(|order| order == self.order)
    }
}

/// Sorts steps so that each comes after all that it follows, or returns the steps of a circle.
pub fn order(steps: &[StepRules]) -> Result<Vec<usize>, Vec<usize>> {
    let mut placed = vec![false; steps.len()];
    let mut order = Vec::with_capacity(steps.len());
    for root in 0..steps.len() {
        let mut path = vec![root];
        while let Some(&current) = path.last() {
            let step = steps.get(current).ok_or_else(Vec::new)?;
            match step.after.iter().find(|&&before| placed.get(before) != Some(&true)) {
                Some(before) => match path.iter().position(|index| index == before) {
                    Some(start) => return Err(path.split_off(start)),
                    None => path.push(*before),
                },
                None => {
                    if !std::mem::replace(&mut placed[current], true) {
                        order.push(current);
                    }
                    path.pop();
                }
            }
        }
    }
    Ok(order)
}
