//! The requests of one gate.

use jiff::{SignedDuration, Timestamp};

use super::Settings;
use crate::protocol::{Action, Answer, Request, VERSION};

#[derive(Debug, Clone, Default)]
pub struct Requests {
    /// Oldest first. The first also names the gate, as `by`.
    ids: Vec<String>,
    /// When each was made, by the gate's clock.
    made_at: Vec<Timestamp>,
    /// The agent ignores a request that is older than this.
    newest_at: Option<Timestamp>,
    /// The agent has ignored the newest request.
    is_challenged: bool,
}

impl Requests {
    pub fn make(&mut self, action: Action, id: String, wall_clock: Timestamp, settings: &Settings) -> Request {
        let now = Timestamp::from_millisecond(wall_clock.as_millisecond()).unwrap_or(wall_clock);
        let earliest = self.newest_at.map(|at| at.checked_add(SignedDuration::from_millis(1)).unwrap_or(at));
        let at = earliest.map_or(now, |earliest| earliest.max(now));
        self.newest_at = Some(at);
        let by = self.ids.first().unwrap_or(&id).clone();
        self.ids.push(id.clone());
        self.made_at.push(now);
        let Settings { kind, teardown, skip_step, only_unfinished, .. } = settings.clone();
        Request {
            v: VERSION,
            id,
            at,
            action,
            kind,
            teardown,
            skip_step,
            by,
            again: std::mem::take(&mut self.is_challenged),
            off_within: None,
            only_unfinished,
            machine: None,
        }
    }

    /// Takes an `ignored` for the newest request. Every later one is dated after `at`.
    pub fn challenged(&mut self, at: Option<Timestamp>) {
        self.is_challenged = true;
        self.newest_at = self.newest_at.max(at);
    }

    pub fn ids(&self) -> &[String] {
        &self.ids
    }

    /// How many requests were made before `time`.
    pub fn count_before(&self, time: Timestamp) -> usize {
        self.made_at.iter().rposition(|at| *at < time).map_or(0, |index| index + 1)
    }

    /// The index of the newest request that `answer` names.
    pub fn newest_in(&self, answer: &Answer) -> Option<usize> {
        self.ids.iter().rposition(|id| answer.to.contains(id))
    }
}
