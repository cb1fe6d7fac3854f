//! The notices that a run answers, and what they add up to.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cause, Moment, Notice, StepRules, margin};
use crate::protocol::Kind;

/// A time limit, and the earlier moment at which steps end so that a last report still fits.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bound {
    pub deadline: Moment,
    pub limit: Moment,
}

impl Bound {
    pub fn new(known_since: Moment, limit: Moment) -> Self {
        Self { deadline: limit - margin(limit.since(known_since)), limit }
    }

    pub fn earliest(self, other: Self) -> Self {
        Self { deadline: self.deadline.min(other.deadline), limit: self.limit.min(other.limit) }
    }

    /// The first half of the margin is for ending steps.
    pub fn last_kill(self) -> Moment {
        self.deadline + self.limit.since(self.deadline) / 2
    }

    /// Letting go takes a moment too.
    pub fn last_release(self) -> Moment {
        self.limit - self.limit.since(self.deadline) / 10
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Claim {
    notice: Notice,
    since: Moment,
    /// It only echoes what the run knew already, so its kind adds nothing.
    echo: bool,
    /// A shutdown that the agent began, which has no hypervisor behind it.
    own: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Claims(Vec<Claim>);

impl Claims {
    /// Records a notice, and says whether it is news.
    pub fn add(&mut self, notice: Notice, going_down: bool, now: Moment) -> bool {
        let own = notice.cause.is_shutdown() && if self.shutting_down() { self.is_own_shutdown() } else { going_down };
        if notice.cause == Cause::Asked {
            // The latest request decides: a teardown that was abandoned must not excuse a later drain.
            self.0.iter_mut().for_each(|claim| claim.notice.teardown = notice.teardown);
        }
        let mut known = false;
        for claim in self.0.iter_mut().filter(|claim| claim.notice.is(&notice.trigger, &notice.event)) {
            claim.notice.limit = notice.limit;
            known |= (claim.notice.kind, claim.notice.cause) == (notice.kind, notice.cause);
        }
        // The shutdown that ends a known removal is that removal, not a possible reboot.
        let explained = notice.kind == Kind::Unknown && self.any(|other| other.cause != Cause::Asked);
        if !known {
            let echo = own || (notice.cause.is_shutdown() && explained);
            self.0.push(Claim { notice, since: now, echo, own });
        }
        !known
    }

    /// Drops a notice, and says whether that changed anything.
    ///
    /// An event that vanishes during a shutdown has begun rather than been called off, so then
    /// only the shutdown itself can be withdrawn, and only during logind's delay.
    pub fn withdraw(&mut self, trigger: &str, event: &str) -> bool {
        let (before, shutting_down) = (self.0.len(), self.shutting_down());
        if !self.in_stop_phase() {
            self.0.retain(|Claim { notice, .. }| {
                !notice.is(trigger, event) || (shutting_down && !notice.cause.is_shutdown())
            });
        }
        self.0.len() < before
    }

    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.0.iter().map(|claim| &claim.notice)
    }

    pub fn knows(&self, notice: &Notice) -> bool {
        self.any(|other| other.is(&notice.trigger, &notice.event))
    }

    fn any(&self, test: impl FnMut(&Notice) -> bool) -> bool {
        self.notices().any(test)
    }

    fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.0.iter().filter(|claim| !claim.echo).map(|claim| claim.notice.kind)
    }

    pub fn kind(&self) -> Option<Kind> {
        self.kinds().max()
    }

    pub fn teardown(&self) -> bool {
        self.any(|notice| notice.teardown)
    }

    pub fn want(&self, step: &StepRules) -> bool {
        self.kinds().any(|kind| step.runs_for(kind)) && !(step.skip_on_teardown && self.teardown())
    }

    pub fn goes_regardless(&self) -> bool {
        self.any(|notice| notice.cause != Cause::Asked)
    }

    pub fn shutting_down(&self) -> bool {
        self.any(|notice| notice.cause.is_shutdown())
    }

    fn in_stop_phase(&self) -> bool {
        self.any(|notice| notice.cause == Cause::StopPhase)
    }

    fn is_own_shutdown(&self) -> bool {
        self.0.iter().any(|claim| claim.own)
    }

    /// Whether the run may spend time on the fleet's store.
    pub fn can_wait(&self) -> bool {
        !self.any(|notice| notice.teardown || !matches!(notice.cause, Cause::Asked | Cause::Held))
    }

    /// The tightest of the notices' own limits, and of `stop_limit` from when a shutdown began.
    pub fn bound(&self, stop_limit: Option<Duration>) -> Option<Bound> {
        let delay_is_over = self.in_stop_phase();
        let bounds = self.0.iter().flat_map(|Claim { notice, since, own, .. }| {
            let limit = notice.limit.filter(|_| !(notice.cause == Cause::ShutdownDelay && delay_is_over));
            let cut = stop_limit.filter(|_| notice.cause.is_shutdown() && !own).map(|span| *since + span);
            limit.into_iter().chain(cut).map(|limit| Bound::new(*since, limit))
        });
        bounds.reduce(Bound::earliest)
    }
}
