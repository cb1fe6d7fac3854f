//! A gate's process: the real judge, making one call a second.

use std::time::Duration;

use super::evidence::Step;
use super::machine::Machine;
use super::world::{Shared, seconds};
use crate::judge::{Goal, Judge, Next, Observation, PowerState, Record, Settings, Verdict};
use crate::protocol::{Action, Kind, Request};

/// How long after a request's arrival the agent may take its gate to be there, without asking.
const GRACE: Duration = Duration::from_secs(11);

pub struct Gate {
    pub machine: usize,
    pub must_pass: bool,
    judge: Judge,
    started: Duration,
    /// When its machine had last booted, at that time.
    machine_booted: Duration,
    /// Its entry in the machine's evidence, if it asks for a drain.
    asker: Option<usize>,
    clock_behind_by: Duration,
    /// A gate of 0.1.0 does not name itself.
    is_nameless: bool,
}

impl Gate {
    pub fn drain(machine: &mut Machine, kind: Kind, teardown: bool, shared: &mut Shared) -> Self {
        let asker = machine.evidence.ask(kind, teardown, teardown, shared.now, Duration::MAX);
        let may_skip = shared.gates_skip_steps && !shared.is_healed;
        let skips = (may_skip && shared.one_in(3)).then(|| [Step::LeavePool, Step::HandOver][shared.rng.usize(..2)]);
        machine.evidence.askers[asker].skips = skips;
        Self { asker: Some(asker), ..Self::new(Goal::Drain, machine, kind, teardown, skips, shared) }
    }

    pub fn cancel(machine: &Machine, kind: Kind, shared: &mut Shared) -> Self {
        Self::new(Goal::Cancel, machine, kind, false, None, shared)
    }

    fn new(
        goal: Goal,
        machine: &Machine,
        kind: Kind,
        teardown: bool,
        skips: Option<Step>,
        shared: &mut Shared,
    ) -> Self {
        let settings = Settings {
            goal,
            kind,
            teardown,
            skip_step: skips.map(|step| format!("{step:?}")),
            only_unfinished: false,
            sees_power: machine.mailbox.is_metadata,
            console_shows_power: false,
            loses_writes: false,
            pace: seconds(1),
            round_trip: seconds(25),
            ack_timeout: seconds(120),
            powers_off: shared.rng.bool(),
            off_timeout: seconds(200),
        };
        shared.note(
            machine.index,
            format_args!(
                "gate for {goal:?} {kind}, teardown: {teardown}, skips: {skips:?}, powers off: {}",
                settings.powers_off
            ),
        );
        Self {
            machine: machine.index,
            must_pass: false,
            judge: Judge::new(settings),
            started: shared.now,
            machine_booted: machine.booted_at,
            asker: None,
            clock_behind_by: seconds(if shared.one_in(6) { 3600 } else { 0 }),
            is_nameless: shared.one_in(4) && skips.is_none(),
        }
    }

    /// Makes one call, or returns the verdict.
    pub fn step(&mut self, machine: &mut Machine, shared: &mut Shared) -> Option<Verdict> {
        let now = shared.now - self.started;
        let is_reachable = machine.mailbox.is_metadata || shared.now >= shared.store.down_until;
        match self.judge.next(now) {
            Next::Done(verdict) => return Some(verdict),
            Next::Post(action) => {
                let id = shared.rng.u32(..).to_string();
                let request = self.judge.request(action, id, shared.wall_clock() - self.clock_behind_by);
                if is_reachable {
                    shared.note(
                        machine.index,
                        format_args!("gate of {:?} posts {action:?} {}", self.started, request.id),
                    );
                    machine.gate_wants_off |= action == Action::Poweroff;
                    let by = if self.is_nameless { String::new() } else { request.by.clone() };
                    machine.mailbox.request = Some(Request { by, ..request });
                    if let Some(note) = self.judge.note() {
                        machine.mailbox.note = Some(note.clone());
                    }
                }
                self.judge.posted(is_reachable, now);
            }
            Next::ReadPower => {
                let observation = Observation::new(machine.power, shared.wall_clock() - self.clock_behind_by);
                let (request, note) = (machine.mailbox.request.clone(), machine.mailbox.note.clone());
                self.judge.observe(Observation { request, note, ..observation }, now);
            }
            Next::ReadRecord => {
                let started = Some(jiff::Timestamp::UNIX_EPOCH + machine.booted_at);
                self.judge.read_record(Some(Record { started, ..Record::default() }), now);
            }
            Next::Erase => {
                machine.mailbox.note = None;
                self.judge.erased(true);
            }
            Next::ReadAnswers if is_reachable => self.judge.read(&machine.mailbox.answers, now),
            Next::ReadAnswers => {}
        }
        None
    }

    /// A gate that is killed leaves its request in the mailbox.
    pub fn leave(&self, withdraws: bool, machine: &mut Machine, shared: &mut Shared) {
        shared.note(machine.index, format_args!("gate of {:?} leaves", self.started));
        // A mailbox that keeps failing is believed in the end, or no gate could get through it.
        let grace = if machine.mailbox.outages > 2 { seconds(120) } else { machine.mailbox.lag() + GRACE };
        if let Some(asker) = self.asker {
            machine.evidence.askers[asker].believed_until = shared.now + grace;
        }
        if withdraws {
            machine.mailbox.request.take_if(|request| self.judge.ids().contains(&request.id));
        }
    }

    pub fn finish(&self, verdict: &Verdict, machine: &mut Machine, shared: &mut Shared) {
        shared.note(machine.index, format_args!("gate of {:?} says {}", self.started, verdict.name()));
        self.leave(true, machine, shared);
        let (Some(asker), Verdict::Drained(answer) | Verdict::DrainedAndOff(answer)) = (self.asker, verdict) else {
            return;
        };
        // A machine that is off cannot be asked. Its last answer vouches for that boot, and no later.
        let was_asked = self.judge.ids().iter().any(|id| answer.to.contains(id));
        machine.evidence.expect_pass_is_true(asker, if was_asked { self.started } else { self.machine_booted });
        if answer.kind == Some(Kind::Terminate) && shared.rng.bool() {
            machine.switch_off(PowerState::Gone, shared);
        }
    }
}
