//! What was asked of one machine and what its steps really did, and the promises that follow from those alone.

use std::time::Duration;

use super::world::seconds;
use crate::fleet::rules::Holder;
use crate::protocol::Kind;

/// The services that every config is made of, in the order of their steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    LeavePool,
    /// Not for a reboot or a teardown. Its service is silent once `Stop` is done.
    HandOver,
    /// Essential.
    Stop,
    /// Only for a `terminate`. It has no check and no undo.
    Deregister,
}

pub const STEPS: [Step; 4] = [Step::LeavePool, Step::HandOver, Step::Stop, Step::Deregister];
pub const TIMEOUT: Duration = Duration::from_secs(40);

impl Step {
    pub fn is_for(self, kind: Kind, teardown: bool) -> bool {
        match self {
            Self::LeavePool | Self::Stop => true,
            Self::HandOver => kind >= Kind::Stop && !teardown,
            Self::Deregister => kind == Kind::Terminate,
        }
    }
}

/// One asker: a gate, a person, a cloud's event or a shutdown.
#[derive(Debug, Clone)]
pub struct Asker {
    pub kind: Kind,
    pub teardown: bool,
    /// The step that it lets go.
    pub skips: Option<Step>,
    /// The machine goes whatever the fleet says.
    pub jumps_queue: bool,
    /// It is a person, who waits for the verdict for as long as gates hold that up.
    pub is_person: bool,
    pub came: Duration,
    /// The last time at which the agent could fairly believe that it is still there.
    pub believed_until: Duration,
    /// The last time that steps were at work while it was believed to be there.
    served_at: Option<Duration>,
}

impl Asker {
    fn wants(&self, step: Step) -> bool {
        step.is_for(self.kind, self.teardown) && self.skips != Some(step)
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Service {
    /// Its step has begun, and has not been undone.
    began: bool,
    in_effect: bool,
    /// When it was last in effect, if it is not now.
    lapsed_at: Option<Duration>,
    has_completed: bool,
    attempted_at: Option<Duration>,
    /// Some config of this machine has lacked its step.
    was_dropped: bool,
    undo_has_failed: bool,
}

#[derive(Debug, Default)]
pub struct Evidence {
    pub askers: Vec<Asker>,
    services: [Service; 4],
    /// It holds a slot that it waited for, or that it forced because it was down already.
    has_had_slot: bool,
    /// It has done all that a `terminate` asked for, and so has left its fleet.
    has_left_fleet: bool,
    /// It went out of service for an asker that does not queue, and has not been back since.
    has_jumped_queue: bool,
}

impl Evidence {
    /// Returns the asker's index.
    pub fn ask(&mut self, kind: Kind, teardown: bool, jumps_queue: bool, now: Duration, until: Duration) -> usize {
        self.askers.push(Asker {
            kind,
            teardown,
            skips: None,
            jumps_queue,
            is_person: false,
            came: now,
            believed_until: until,
            served_at: None,
        });
        self.askers.len() - 1
    }

    fn service(&mut self, step: Step) -> &mut Service {
        &mut self.services[step as usize]
    }

    pub fn is_in_effect(&self, step: Step) -> bool {
        self.services[step as usize].in_effect
    }

    pub fn drop_from_config(&mut self, step: Step) {
        self.service(step).was_dropped = true;
    }

    pub fn note_slot(&mut self, holder: Option<&Holder>) {
        self.has_had_slot = holder.is_some_and(|it| !it.forced || self.has_had_slot || self.is_out_of_service());
    }

    /// Steps are at work, so whoever is there now has a drain that goes on without them.
    pub fn note_work(&mut self, now: Duration) {
        for asker in self.askers.iter_mut().filter(|asker| now <= asker.believed_until) {
            asker.served_at = Some(now);
        }
    }

    /// A gate is alive. The steps may wait for it to confirm its request, and so may a person who still lacks a step.
    pub fn note_gate(&mut self, now: Duration) {
        for index in 0..self.askers.len() {
            let asker = &self.askers[index];
            if asker.is_person && now <= asker.believed_until && self.missing(asker, now).is_some() {
                self.askers[index].believed_until = asker.believed_until.max(now + 3 * TIMEOUT);
            }
        }
    }

    /// The machine says that it is waiting, so a person who has just asked is still looking at `lameduck drain`.
    pub fn note_wait(&mut self, now: Duration) {
        for asker in self.askers.iter_mut().filter(|asker| asker.is_person && now <= asker.believed_until) {
            asker.believed_until = asker.believed_until.max(now + TIMEOUT);
        }
    }

    /// No step without a live reason, and none without a slot.
    pub fn start(&mut self, step: Step, in_fleet: bool, now: Duration) {
        self.note_work(now);
        let is_live = |asker: &&Asker| asker.served_at.is_some_and(|at| now <= at + TIMEOUT);
        let live = || self.askers.iter().filter(is_live);
        assert!(live().any(|asker| asker.wants(step)), "{step:?} began with no live reason");
        self.has_jumped_queue |= live().any(|asker| asker.jumps_queue);
        let may_go = self.has_had_slot || self.has_left_fleet || self.has_jumped_queue;
        assert!(!in_fleet || may_go, "{step:?} began without a slot");
        let service = self.service(step);
        service.began = true;
        service.undo_has_failed = false;
        service.attempted_at = Some(now);
    }

    pub fn complete(&mut self, step: Step) {
        let service = self.service(step);
        service.in_effect = true;
        service.has_completed = true;
        // Nobody can see what a service took back just before it was stopped.
        let hand_over = self.service(Step::HandOver);
        hand_over.in_effect |= step == Step::Stop && hand_over.has_completed;
    }

    pub fn come_back(&mut self, step: Step, now: Duration) {
        let service = self.service(step);
        if std::mem::take(&mut service.in_effect) {
            service.lapsed_at = Some(now);
        }
    }

    /// A service must be running again before it is put back to work.
    pub fn start_undo(&mut self, step: Step, now: Duration) {
        assert!(self.service(step).began, "{step:?} was undone, and had not begun");
        let is_later = |other: &&Step| **other > step && **other != Step::Deregister;
        let is_ordered = |other: Step| !self.services[other as usize].was_dropped;
        let waiting = STEPS.iter().filter(is_later).find(|it| self.services[**it as usize].began && is_ordered(**it));
        assert!(waiting.is_none() || !is_ordered(step), "{step:?} was undone before {waiting:?}");
        self.come_back(step, now);
        self.service(step).has_completed = false;
    }

    pub fn fail_undo(&mut self, step: Step) {
        self.service(step).undo_has_failed = true;
    }

    pub fn complete_undo(&mut self, step: Step) {
        self.service(step).began = false;
        self.has_left_fleet &= self.is_out_of_service();
        self.has_jumped_queue &= self.is_out_of_service();
    }

    /// The disk was lost with the record of what to undo, and an operator has put the services back.
    pub fn repair_by_hand(&mut self, now: Duration) {
        for step in STEPS {
            self.come_back(step, now);
            self.service(step).has_completed = false;
            self.complete_undo(step);
        }
    }

    pub fn is_out_of_service(&self) -> bool {
        // Dropping a step is the operator's way out of an undo that fails.
        let is_owed = |service: &Service| service.began && !(service.was_dropped && service.undo_has_failed);
        self.services[..Step::Deregister as usize].iter().any(is_owed)
    }

    /// In a shutdown the services stop anyway, so a step that has once been in effect counts.
    pub fn note_terminate(&mut self, is_shutting_down: bool) {
        let since = |asker: &Asker| if is_shutting_down { Duration::ZERO } else { asker.came };
        let is_done = |asker: &Asker| asker.kind == Kind::Terminate && self.missing(asker, since(asker)).is_none();
        self.has_left_fleet |= self.is_out_of_service() && self.askers.iter().any(is_done);
    }

    pub fn counts_as_down(&self) -> bool {
        self.is_out_of_service() && !self.has_left_fleet
    }

    /// A step of `asker` that has not been in effect at any time from `since` on.
    fn missing(&self, asker: &Asker, since: Duration) -> Option<Step> {
        let was_in_effect =
            |service: &Service| service.was_dropped || service.in_effect || service.lapsed_at >= Some(since);
        let mut wanted = STEPS.into_iter().filter(|step| asker.wants(*step));
        wanted.find(|step| !was_in_effect(&self.services[*step as usize]))
    }

    /// A pass means that the asker's own steps have been in effect since `since`.
    pub fn expect_pass_is_true(&self, asker: usize, since: Duration) {
        let missing = self.missing(&self.askers[asker], since);
        assert!(missing.is_none(), "{:?} passed, though {missing:?} is not in effect", self.askers[asker]);
    }

    /// A notice with time left gets its essential step.
    pub fn expect_essential_step(&self, asker: usize) {
        let (since, stop) = (self.askers[asker].came, &self.services[Step::Stop as usize]);
        let was_tried =
            stop.in_effect || stop.lapsed_at.max(stop.attempted_at) >= Some(since.saturating_sub(seconds(5)));
        assert!(was_tried, "{:?} did not get its essential step", self.askers[asker]);
    }
}
