//! When the agent takes the machine down itself.

use super::event::Refusal;
use super::header::Phase;
use super::moment::Moment;
use super::notice::{Notice, PowerAction};
use super::request::Request;
use super::revision::GAINED_A_STEP;
use super::run::Run;
use crate::protocol::{Kind, RunState};

impl Run {
    pub(super) fn power_off(&mut self, even_if_failed: bool) -> Result<(), Refusal> {
        let allowed = self.header.phase.verdict().is_some_and(|state| even_if_failed || state == RunState::Drained);
        if !allowed {
            return Err(Refusal::NotDrained);
        }
        let shutting_down = self.header.shutting_down();
        let last = self.header.requests.last_mut().ok_or(Refusal::NotDrained)?;
        if !shutting_down {
            last.notice.then = Some(PowerAction::Poweroff);
        }
        Ok(())
    }

    /// The newest power action among the requests, once the run has ended and its final report is out.
    pub(super) fn due_power(&self) -> Option<PowerAction> {
        if !self.is_settled() {
            return None;
        }
        self.header.requests.iter().rev().find_map(|request| request.notice.then)
    }

    pub(super) fn is_going_down(&self) -> bool {
        self.due_power().is_some()
    }

    /// Whether a shutdown has begun, or is about to with nothing in its way.
    pub(super) fn is_past_recall(&self) -> bool {
        let has_begun = self.header.shutting_down() || self.header.power_begun.is_some();
        has_begun || (self.is_going_down() && !self.header.summary.power_delayed)
    }

    pub(super) fn clear_power_actions(&mut self) {
        let is_failure = self.header.phase.verdict() != Some(RunState::Drained);
        for request in &mut self.header.requests {
            // Its gate would wait for a power-off that never comes.
            if request.notice.then.take().is_some() && is_failure {
                request.stop_answering_gate();
            }
        }
    }

    /// Whether a shutdown of `kind` is the agent's own. It is not while that has to wait.
    pub(super) fn has_begun_shutdown(&self, kind: Kind) -> bool {
        !self.header.summary.power_delayed && self.due_power().is_some_and(|action| action.may_look_like(kind))
    }

    pub(super) fn delay_power(&mut self, why: &str, now: Moment) {
        self.header.power_begun = None;
        if self.is_power_overdue(now) {
            self.fail_power(why);
        } else if self.power().is_some() {
            self.header.summary.power_delayed = true;
            self.header.summary.detail = format!("waiting to take the machine down: {why}");
        }
    }

    pub(super) fn fail_power(&mut self, why: &str) {
        self.header.power_begun = None;
        self.clear_power_actions();
        self.header.summary.detail = format!("cannot take the machine down: {why}");
    }

    /// Whether an action has been due for longer than `timeout`. The machine may be back at work by then.
    pub(super) fn is_power_overdue(&self, now: Moment) -> bool {
        let Phase::Ended { age, .. } = self.header.phase else { return false };
        let askers = self.header.requests.iter().filter(|request| request.notice.then.is_some());
        let asked_at = askers.map(|it| it.gate.as_ref().map_or(it.arrived, |gate| gate.last_post_at)).max();
        let waited = asked_at.map(|asked_at| self.age(now).saturating_sub(age).min(now.since(asked_at)));
        waited > Some(self.plan.timeout) && !self.header.shutting_down()
    }

    /// Whether a request wants the machine taken down once it has drained.
    pub fn wants_power(&self) -> bool {
        self.notices().any(|notice| notice.then.is_some())
    }

    /// Commits to the action that is due, unless the steps have to be checked first.
    pub(super) fn allow_power(&mut self, now: Moment) {
        self.end_power_delay(now);
        self.header.power_begun = self.power();
    }

    /// Asks for the drain again before a power action that has had to wait, as an upgrade may have restarted a service or
    /// added a step.
    pub(super) fn end_power_delay(&mut self, now: Moment) {
        if self.power().is_none() || !std::mem::take(&mut self.header.summary.power_delayed) {
            return;
        }
        let asker = self.header.requests.iter().rfind(|request| request.notice.then.is_some());
        let notice = asker.filter(|it| it.is_drained()).map(|it| it.notice.clone());
        self.revoke_verdicts(GAINED_A_STEP);
        let Some(mut notice) = notice else { return };
        if notice.request.take().is_some() {
            // The gate keeps its verdict unless a check fails, and need not be there any more.
            notice = Notice { trigger: "power".to_owned(), event: String::new(), ..notice };
        }
        self.open(Request::new(notice, now), now);
    }
}
