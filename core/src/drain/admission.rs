//! How a notice becomes a request, or counts as a repeat of one.

use std::time::Duration;

use super::checks::FRESH;
use super::header::{Outcome, Phase};
use super::progress::{Activity, Interruption};
use super::request::{Request, Stage, Verdict};
use super::{Cause, MARGIN, Moment, Notice, PowerAction, Refusal, Run};
use crate::protocol::{Kind, RunState, StepState};

const MOST_REQUESTS: usize = 16;
/// For this long after a request's verdict, further posts of its gate and a shutdown count as part of that request.
const FOLLOW_UP: Duration = Duration::from_secs(5 * 60);
/// How long a gate has from its pass to ask for the power-off without new checks. Clouds are slow both ways.
const POWER_OFF_TRIP: Duration = Duration::from_secs(60);
/// A removal that is nearer than this is not tried again, as it would only cut a newer request short.
pub(super) const SHORTEST_RETRY: Duration = MARGIN.saturating_mul(2);

impl Run {
    /// Whether a notice can join this run. It cannot if the run is from before a boot, or has left nothing behind.
    pub(super) fn can_be_joined(&self) -> bool {
        let left_nothing = match self.header.phase.outcome() {
            Some(Outcome::Restored) => true,
            Some(Outcome::Verdict(_)) => {
                !self.has_begun() && !self.header.requests.iter().any(Request::keeps_machine_out)
            }
            _ => false,
        };
        !self.header.origin.in_earlier_boot && !left_nothing
    }

    pub(super) fn admit(&mut self, notice: Notice, now: Moment) {
        let replaces_shutdown = self.header.requests.iter().any(|earlier| notice.replaces_shutdown(&earlier.notice));
        if replaces_shutdown {
            let kind = self.plan.kind_for(notice.kind);
            self.remove_requests(|request| request.is_shutdown() && request.notice.kind != kind);
        }
        let request = self.request_for(notice, now);
        if let Some(id) = &request.notice.request {
            self.header.summary.request = Some(id.clone());
        }
        self.header.unconfirmed.retain(|old| !old.is(&request.notice.trigger, &request.notice.event));
        self.supersede(&request.notice);
        self.header.power_begun.take_if(|_| request.is_shutdown());
        match self.repeated_request(&request.notice, now) {
            Some(index) => self.repeat(index, &request, now),
            None if request.own_shutdown => self.record_own_shutdown(request, now),
            None if request.is_shutdown() => self.open(request, now),
            None => {
                // The new request's checks may revoke the verdict of a power action that waits.
                self.end_power_delay(now);
                self.open(request, now);
            }
        }
        if replaces_shutdown {
            self.take_back_slot();
        }
    }

    /// Whether `notice` would be a request of its own, and so should meet the current config.
    pub(super) fn is_new_request(&self, notice: &Notice, now: Moment) -> bool {
        self.repeated_request(&self.request_for(notice.clone(), now).notice, now).is_none()
    }

    fn request_for(&self, mut notice: Notice, now: Moment) -> Request {
        notice.kind = self.plan.kind_for(notice.kind);
        let mut request = Request::new(notice, now);
        if request.is_shutdown() {
            self.attribute_shutdown(&mut request, now);
        }
        request
    }

    /// Links a shutdown to what led to it: a cloud's removal, a gate that wanted less, or the agent's own power-off.
    fn attribute_shutdown(&self, shutdown: &mut Request, now: Moment) {
        let requests = &self.header.requests;
        if shutdown.notice.kind == Kind::Unknown {
            // logind's delay comes before the stop phase, so one that follows it is for another shutdown.
            let is_replaced =
                |it: &Notice| (it.cause, shutdown.notice.cause) == (Cause::StopPhase, Cause::ShutdownDelay);
            let removals = requests.iter().filter(|request| request.goes_regardless() && !is_replaced(&request.notice));
            shutdown.notice.kind = removals.map(|request| request.notice.kind).max().unwrap_or(Kind::Unknown);
        }
        if let Some(earlier) = requests.iter().find(|request| request.is_shutdown()) {
            // logind's delay and the guard are two stages of one shutdown, on one clock.
            shutdown.arrived = earlier.arrived;
            shutdown.clock_from = earlier.clock_from;
            shutdown.own_shutdown = earlier.own_shutdown;
            shutdown.notice.teardown = earlier.notice.teardown;
            shutdown.notice.skip_step.clone_from(&earlier.notice.skip_step);
            return;
        }
        shutdown.own_shutdown = self.has_begun_shutdown(shutdown.notice.kind);
        if shutdown.own_shutdown && self.due_power() == Some(PowerAction::Reboot) {
            shutdown.notice.kind = Kind::Reboot;
        }
        let is_fresh = |request: &Request| request.ending().is_none_or(|it| it.served && now < it.at + FOLLOW_UP);
        let follows_teardown = requests.last().is_some_and(|last| last.notice.teardown && is_fresh(last));
        shutdown.notice.teardown = follows_teardown && shutdown.notice.kind != Kind::Reboot;
        let is_reboot = shutdown.notice.kind == Kind::Reboot;
        let followed = requests.last().filter(|last| is_fresh(last) && last.stage != Stage::Queued && !is_reboot);
        shutdown.notice.skip_step = followed.and_then(|last| last.notice.skip_step.clone());
    }

    /// Drops the power actions and limits of earlier notices that `notice` makes obsolete.
    pub(super) fn supersede(&mut self, notice: &Notice) {
        for earlier in &mut self.header.requests {
            let same_sender = earlier.notice.is(&notice.trigger, &notice.event);
            if same_sender && notice.request.is_none() {
                earlier.notice.then = None;
            }
            if earlier.notice.cause == Cause::ShutdownDelay && notice.cause == Cause::StopPhase {
                // logind's limit ends with its delay.
                earlier.notice.limit = None;
            }
        }
    }

    /// The request that `notice` only repeats or updates.
    fn repeated_request(&self, notice: &Notice, now: Moment) -> Option<usize> {
        let index = self.header.requests.iter().position(|request| request.notice.repeats(notice))?;
        let request = &self.header.requests[index];
        let Some(ending) = request.ending() else { return Some(index) };
        let verdict_stands = if notice.request.is_some() {
            let may_be_undone = request.is_drained() && request.notice.then.is_none() && !self.header.shutting_down();
            // A gate of 0.1.0 does not name itself, so its post may come from a new asker.
            !notice.event.is_empty() && now < ending.at + if may_be_undone { FRESH } else { FOLLOW_UP }
        } else if notice.is_from_cloud() {
            let has_more_time = notice.limit.is_none_or(|new| Some(new) > request.notice.limit);
            !(ending.verdict.state == RunState::TimedOut && request.notice.limit.is_some() && has_more_time)
        } else {
            notice.cause.is_shutdown()
        };
        verdict_stands.then_some(index)
    }

    /// Merges `repeat` into the request at `index`.
    fn repeat(&mut self, index: usize, repeat: &Request, now: Moment) {
        let request = &mut self.header.requests[index];
        request.record_posts(repeat.ids(), now);
        request.is_withdrawn = false;
        (request.notice.limit, request.notice.due_at) = (repeat.notice.limit, repeat.notice.due_at);
        request.notice.certain |= repeat.notice.certain;
        request.notice.then = repeat.notice.then.or(request.notice.then);
        let may_be_new_asker = repeat.notice.event.is_empty() && !repeat.is_shutdown();
        if may_be_new_asker && request.is_open() {
            self.schedule_checks(now);
        }
    }

    fn record_own_shutdown(&mut self, request: Request, now: Moment) {
        let verdict = Verdict::new(self.header.phase.verdict().unwrap_or(RunState::Drained), "");
        self.header.requests.push(request);
        self.end_request(self.header.requests.len() - 1, verdict, now);
    }

    /// Adds a new request, and sets the run to work for it.
    pub(super) fn open(&mut self, mut request: Request, now: Moment) {
        let already_going = self.header.shutting_down() || self.is_going_down();
        // If a drain fails, a new asker or cloud event retries it. The shutdown that follows a cloud's event does not.
        let removal_failed = |other: &Request| other.is_removal_ahead(Duration::ZERO, now) && !other.is_drained();
        let keeps_failures =
            already_going || (request.is_shutdown() && self.header.requests.iter().any(removal_failed));
        // Once a shutdown has been let go, the services are stopping and a check would prove nothing.
        let needs_checks = !self.header.shutting_down() || !(request.is_shutdown() || self.is_settled());
        self.make_room_for(&mut request, now);
        if !request.is_shutdown() {
            self.make_way_for(&request.notice, now);
        }
        self.reconsider_retirement(&request.notice);
        if !keeps_failures && !self.lets_go_of_a_failure(&request.notice) {
            self.reopen_removals(now);
        }
        self.queue(&mut request, now);
        self.header.requests.push(request);
        self.resume_work(!keeps_failures, now);
        if needs_checks {
            self.schedule_checks(now);
        }
    }

    /// Whether `notice` does without a step that has failed. Retried for a cloud's removal, that step would block it.
    fn lets_go_of_a_failure(&self, notice: &Notice) -> bool {
        let mut steps = self.plan.steps.iter().zip(&self.steps);
        steps.any(|(rules, step)| {
            let is_let_go = notice.skips(rules) || (notice.teardown && rules.skip_on_teardown);
            is_let_go && step.began.is_some() && step.state != StepState::Done && !rules.optional
        })
    }

    /// Drops what the new request replaces, and keeps the list within its limit.
    fn make_room_for(&mut self, new: &mut Request, now: Moment) {
        let is_updated_event =
            |old: &Request| new.notice.is_from_cloud() && old.notice.is(&new.notice.trigger, &new.notice.event);
        let is_replaced = |old: &mut Request| {
            // A shutdown does not wait for a gate that may have left.
            is_updated_event(old) || old.notice.repeats(&new.notice) || (new.is_shutdown() && old.awaits_confirmation())
        };
        let replaced: Vec<Request> = self.header.requests.extract_if(.., is_replaced).collect();
        if let Some(mut old) = replaced.into_iter().find(|old| old.gate.is_some() && old.notice.repeats(&new.notice)) {
            old.record_posts(new.ids(), now);
            new.gate = old.gate.take();
            new.notice.then = new.notice.then.or(old.notice.then.take());
            // Its pass keeps the machine out, should the gate leave before the new request has begun.
            if old.is_drained() && !old.notice.event.is_empty() {
                old.notice = Notice { event: format!("{} passed", old.notice.event), request: None, ..old.notice };
                self.header.requests.retain(|it| !it.notice.is(&old.notice.trigger, &old.notice.event));
                self.header.requests.push(old);
            }
        }
        let was_at_rest = self.header.phase.outcome().is_some();
        for old in &mut self.header.requests {
            let is_outdated =
                old.ending().is_some_and(|it| now >= it.at + FOLLOW_UP || (was_at_rest && !it.verdict.is_drained()));
            if is_outdated {
                old.stop_answering_gate();
            }
        }
        self.header.summary.called_off.clear();
        let requests = &mut self.header.requests;
        if requests.len() >= MOST_REQUESTS {
            let priority =
                |it: &Request| (it.is_shutdown(), it.is_open(), it.goes_regardless(), it.is_drained(), it.kind());
            let least = (0..requests.len()).min_by_key(|&index| priority(&requests[index]));
            requests.remove(least.unwrap_or_default());
        }
    }

    /// Keeps a teardown, or a gate that skips a step, from waiting on a step whose asker may have left.
    ///
    /// A gate that wants such a step has to confirm its request, and a `lameduck drain` fails.
    fn make_way_for(&mut self, notice: &Notice, now: Moment) {
        for index in 0..self.header.requests.len() {
            let other = &self.header.requests[index];
            let is_only_teardown = notice.teardown && !other.notice.teardown;
            let mut steps = self.plan.steps.iter().zip(&self.steps);
            let is_in_the_way = steps.any(|(rules, step)| {
                let is_let_go = is_only_teardown && (rules.skip_on_teardown || rules.eased_by_teardown);
                (is_let_go || notice.skips(rules)) && step.state != StepState::Done && other.wants(rules)
            });
            if !other.is_open() || !is_in_the_way {
                continue;
            }
            if other.gate.is_some() {
                self.challenge(index, now);
            } else if !other.goes_regardless() && !other.notice.is_from_cloud() {
                let taker = if notice.teardown { "a teardown" } else { "a gate that skips a step" };
                self.end_request(
                    index,
                    Verdict::new(RunState::Failed, format!("{taker} has taken over the drain")),
                    now,
                );
            }
        }
    }

    /// Clears `retired` when a reboot or a stop follows a `terminate` that did nothing final.
    ///
    /// Whoever asks for those expects the machine back in service.
    fn reconsider_retirement(&mut self, notice: &Notice) {
        let is_live = |it: &Request| it.kind() == Some(Kind::Terminate) && (it.is_open() || it.goes_regardless());
        let still_wanted = self.header.is_drained_for_good() || self.header.requests.iter().any(is_live);
        let mut steps = self.plan.steps.iter().zip(&self.steps);
        let went_past_return = steps.any(|(rules, step)| step.began.is_some() && rules.when == [Kind::Terminate]);
        let is_asked = notice.cause == Cause::Asked && !notice.is_from_cloud();
        if is_asked && notice.kind != Kind::Terminate && !still_wanted && !went_past_return {
            self.header.end_retirement();
        }
    }

    /// Retries each failed cloud removal that is still ahead, so that a repair releases its hook.
    pub(super) fn reopen_removals(&mut self, now: Moment) {
        for index in 0..self.header.requests.len() {
            let request = &self.header.requests[index];
            if request.ending().is_some() && !request.is_drained() && request.is_removal_ahead(SHORTEST_RETRY, now) {
                self.requeue_request(index, now);
            }
        }
    }

    /// Resumes each request that another's limit cut short, once that limit has passed with the machine still up.
    pub(super) fn resume_deferred_requests(&mut self, now: Moment) {
        for index in 0..self.header.requests.len() {
            if let Stage::Deferred { until } = self.header.requests[index].stage
                && !self.header.shutting_down()
                && self.is_due(until, now)
            {
                self.requeue_request(index, now);
                self.resume_work(true, now);
                self.schedule_checks(now);
            }
        }
    }

    /// Sets the run to work for its open requests, from whatever phase it is in.
    fn resume_work(&mut self, retry_failed: bool, now: Moment) {
        let phase = self.header.phase;
        let was_called_off = !phase.is_under_way() && phase.verdict().is_none();
        if was_called_off {
            self.interrupt_jobs(now);
        }
        self.requeue_steps(retry_failed || was_called_off, now);
        if was_called_off {
            self.seek_slot(now);
        } else if !phase.is_under_way() {
            self.enter(Phase::Rechecking, "");
        }
    }

    /// Makes pending each step that an open request wants and does not have.
    pub(super) fn requeue_steps(&mut self, retry_failed: bool, now: Moment) {
        for index in 0..self.steps.len() {
            let (step, rules) = (&self.steps[index], &self.plan.steps[index]);
            let wanting = || self.header.open_requests().filter(|request| request.wants(rules));
            let is_timing_out = matches!(step.activity, Activity::Stopping { why: Interruption::OutOfTime, .. });
            let state = if is_timing_out { StepState::TimedOut } else { step.state };
            let is_owed = match state {
                _ if step.undo_until.is_some() => true,
                StepState::Skipped => wanting().next().is_some(),
                StepState::Failed | StepState::TimedOut if rules.optional => {
                    retry_failed && rules.essential && wanting().any(Request::goes_regardless)
                }
                StepState::Failed | StepState::TimedOut => retry_failed,
                StepState::Undone => true,
                // It has no undo, and a cancel has undone what followed it.
                StepState::Done => step.began.is_none(),
                StepState::Pending | StepState::Running => false,
            };
            if is_owed && step.is_idle() {
                self.step_mut(index).requeue(now);
            } else if is_owed && is_timing_out {
                self.interrupt(index, Interruption::Superseded, now);
            }
        }
    }

    /// Takes a gate's request to power off.
    ///
    /// If that gate has just passed, this only sets its power action. Any other gate is a new asker, and gets checks.
    pub(super) fn power_off_for(&mut self, notice: Notice, now: Moment) -> Result<(), Refusal> {
        let refusal = Refusal::NotDrainedFor(notice.kind);
        let request = self.request_for(Notice { then: Some(PowerAction::Poweroff), ..notice }, now);
        let is_own = |other: &Request| other.notice.repeats(&request.notice);
        let is_rechecking = |other: &Request| is_own(other) && other.is_open() && other.notice.then.is_some();
        let covers = |other: &Request| other.is_drained() && other.kind() >= request.kind();
        let requests = &self.header.requests;
        if !requests.iter().any(|other| covers(other) || is_rechecking(other)) || !self.judge(&request).is_drained() {
            return Err(refusal);
        }
        let is_fresh =
            |other: &Request| other.is_drained() && other.ending().is_some_and(|it| now < it.at + POWER_OFF_TRIP);
        let own = requests.iter().position(|other| is_own(other) && (other.is_open() || is_fresh(other)));
        self.header.summary.request.clone_from(&request.notice.request);
        match own {
            Some(index) => self.repeat(index, &request, now),
            None => self.open(request, now),
        }
        Ok(())
    }
}
