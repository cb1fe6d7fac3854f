//! The random events of a schedule: askers who come and go, and faults.

use std::time::Duration;

use super::agent::{LONGEST_QUEUE, config};
use super::evidence::{Step, TIMEOUT};
use super::gate::Gate;
use super::machine::{Listed, Machine, REJOIN_AFTER};
use super::world::{Shared, World, seconds};
use crate::drain::{self, Cause, CloudEvent, Due, Event, Notice, Urgency};
use crate::judge::PowerState;
use crate::protocol::Kind;

const KINDS: [Kind; 3] = [Kind::Reboot, Kind::Stop, Kind::Terminate];

impl World {
    /// Makes one random thing happen.
    pub fn inject_fault(&mut self) {
        let shared = &mut self.shared;
        // One machine gets most of it, since faults show where things meet.
        let index = shared.rng.usize(..2 * self.machines.len()).saturating_sub(self.machines.len());
        let machine = &mut self.machines[index];
        let (kind, later) = (KINDS[shared.rng.usize(..3)], shared.now + seconds(shared.rng.u64(1..50)));
        match shared.rng.u32(..32) {
            0..7 => self.gates.push(Gate::drain(machine, kind.max(Kind::Stop), shared.one_in(5), shared)),
            7 => self.gates.push(Gate::cancel(machine, kind, shared)),
            8..12 => {
                if let Some(gate) = self.gates.pop() {
                    gate.leave(shared.rng.bool(), &mut self.machines[gate.machine], shared);
                }
            }
            12 => {
                shared.note(index, format_args!("the store is down until {later:?}"));
                shared.store.down_until = later;
                self.machines.iter_mut().for_each(|machine| machine.mailbox.outages += 1);
            }
            13 => {
                shared.note(index, "the store is backed up");
                let requests = self.machines.iter().map(|machine| machine.mailbox.request.clone()).collect();
                shared.store.backup = (shared.store.slots.clone(), requests);
            }
            14 => self.restore_backup(),
            _ if machine.power == PowerState::Gone => {}
            _ if machine.power == PowerState::Off => machine.boot(shared),
            choice => machine.inject_fault(choice, kind, later, shared),
        }
    }

    fn restore_backup(&mut self) {
        let (slots, requests) = self.shared.store.backup.clone();
        self.shared.note(0, "the store is restored");
        self.shared.store.slots = slots;
        for (machine, request) in self.machines.iter_mut().zip(requests).filter(|(it, _)| !it.mailbox.is_metadata) {
            machine.mailbox.request = request;
        }
    }

    /// Ends every fault.
    pub fn heal(&mut self) {
        let shared = &mut self.shared;
        shared.note(0, "faults stop");
        shared.is_healed = true;
        shared.store.down_until = shared.now;
        for machine in &mut self.machines {
            machine.mailbox.cut_off_until = shared.now;
            if machine.power == PowerState::On {
                machine.restarts_at = shared.now;
            }
        }
    }
}

impl Machine {
    fn inject_fault(&mut self, choice: u32, kind: Kind, later: Duration, shared: &mut Shared) {
        match choice {
            15..18 => self.ask_by_hand(kind, shared),
            18 => {
                shared.note(self.index, "undrain");
                self.disturb();
                self.send(Event::Cancel { request: None }, shared);
            }
            19..22 => {
                let step = [Step::LeavePool, Step::HandOver, Step::Stop][shared.rng.usize(..3)];
                // A service that is stopped takes nothing back.
                if step != Step::HandOver || !self.evidence.is_in_effect(Step::Stop) {
                    shared.note(self.index, format_args!("{step:?} comes back by hand"));
                    self.evidence.come_back(step, shared.now);
                }
            }
            22..25 => self.list_event(kind, shared),
            25 => drop(self.cloud.pop_if(|listed| listed.event.urgency != Urgency::Certain)),
            26 if self.shutdown.is_none() => {
                shared.note(self.index, format_args!("the agent is dead until {later:?}"));
                self.kill_agent(later);
            }
            27 | 28 => {
                shared.note(self.index, format_args!("is cut off until {later:?}"));
                self.mailbox.cut_off_until = later;
                self.mailbox.outages += 1;
            }
            29 => self.begin_shutdown(kind.min(Kind::Stop), shared),
            30 => self.crash(shared),
            31 => self.reload(shared),
            _ => {}
        }
    }

    fn ask_by_hand(&mut self, kind: Kind, shared: &mut Shared) {
        if self.agent.is_none() {
            return;
        }
        let then = shared.one_in(3).then_some(drain::PowerAction::Poweroff);
        shared.note(self.index, format_args!("drain --kind {kind} --then {then:?}"));
        let longest_wait = if shared.store.limit.is_some() { LONGEST_QUEUE } else { Duration::ZERO };
        let asker = self.evidence.ask(kind, false, false, shared.now, shared.now + longest_wait + 3 * TIMEOUT);
        self.evidence.askers[asker].is_person = true;
        self.person_wants_off = then.is_some();
        self.send(Event::Notice(Notice { then, ..Notice::new("drain", Cause::Asked, kind) }), shared);
    }

    fn list_event(&mut self, kind: Kind, shared: &mut Shared) {
        let span = seconds(shared.rng.u64(25..90));
        let (cause, urgency) = match kind {
            Kind::Terminate if shared.rng.bool() => (Cause::Held, Urgency::Imminent),
            Kind::Terminate => (Cause::Removal, Urgency::Certain),
            _ => (Cause::Removal, Urgency::Planned),
        };
        let (id, due) = (shared.rng.u16(..).to_string(), Due::At(shared.wall_clock() + span));
        shared.note(self.index, format_args!("event {id}: {cause:?} {kind} in {span:?}"));
        // An agent that was dead gives an event whose time has passed a last chance.
        let asker = self.evidence.ask(kind, false, true, shared.now, shared.now + span + 2 * REJOIN_AFTER);
        self.cloud.push(Listed {
            event: CloudEvent { id, about: crate::drain::NoticeType::Maintenance, cause, kind, due, urgency },
            asker,
            due: shared.now + span,
            happens: kind == Kind::Terminate || shared.rng.bool(),
            undisturbed: self.agent.is_some() && self.shutdown.is_none(),
        });
    }

    fn crash(&mut self, shared: &mut Shared) {
        if shared.rng.bool() {
            return self.switch_off(PowerState::Off, shared);
        }
        self.boot(shared);
        if shared.one_in(3) {
            shared.note(self.index, "its saved state is lost");
            self.disk = Default::default();
            self.evidence.repair_by_hand(shared.now);
        }
    }

    fn reload(&mut self, shared: &mut Shared) {
        self.dropped_step = [None, Some(Step::LeavePool), Some(Step::HandOver)][shared.rng.usize(..3)];
        shared.note(self.index, format_args!("reloads without {:?}", self.dropped_step));
        self.dropped_step.iter().for_each(|step| self.evidence.drop_from_config(*step));
        if let Some(agent) = &mut self.agent {
            let (plan, steps) = config(self.dropped_step, shared.store.limit.is_some());
            agent.controller.configure(plan, steps);
        }
    }
}
