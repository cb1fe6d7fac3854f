//! Gates that are killed at any moment and run again, against a model of Nova, whose console vanishes with the guest.

use std::time::Duration;

use jiff::Timestamp;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::tests::SETTINGS;
use super::{
    Activity, Closing, Goal, Judge, Next, Observation, PowerState, Receipt, Record, Settings, Verdict, Waivers,
};
use crate::protocol::{Action, Answer, AnswerState, Kind, Note, Offer, Request};

const NOVA: Settings =
    Settings { console_shows_power: true, loses_writes: true, ack_timeout: Duration::from_secs(60), ..SETTINGS };
const EVERY_WAIVER: Waivers = Waivers { off: true, silent: true };
/// Seconds for which the metadata is cached, and for which Nova does not notice a power-off.
const LAG: u64 = 15;
/// A shutdown pushes the agent's last answer out of the console after this many seconds.
const SCROLL: u64 = 20;

/// How one server behaves. Times are in seconds.
#[derive(Debug, Clone, Copy)]
struct Shape {
    drain: u64,
    stop: u64,
    has_receipts: bool,
    /// Its agent is 0.1.0: it takes no offer, voids no note, and does not say that it is stopping.
    is_released: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Guest {
    InService,
    Draining {
        until: u64,
    },
    Drained,
    Stopping {
        since: u64,
    },
    Off {
        since: u64,
    },
    /// The cloud is rebooting it, so it has no console.
    Rebooting {
        until: u64,
    },
}

struct Server {
    shape: Shape,
    time: u64,
    guest: Guest,
    started: u64,
    request: Option<Request>,
    note: Option<Note>,
    receipt: Option<Answer>,
    cached: (Option<Request>, Option<Note>),
    seen: Vec<String>,
    /// The requests of the current run.
    askers: Vec<String>,
    offer: Option<Offer>,
    last_answer: Answer,
    /// How many of the next posts are undone by another writer.
    lost_posts: u32,
}

fn wall(time: u64) -> Timestamp {
    Timestamp::UNIX_EPOCH + Duration::from_secs(time)
}

impl Server {
    fn new(shape: Shape) -> Self {
        Self {
            shape,
            time: 1,
            guest: Guest::InService,
            started: 0,
            request: None,
            note: None,
            receipt: None,
            cached: (None, None),
            seen: Vec::new(),
            askers: Vec::new(),
            offer: None,
            last_answer: Answer::new(AnswerState::Idle),
            lost_posts: 0,
        }
    }

    fn enter(&mut self, guest: Guest) {
        self.guest = guest;
        let (state, left) = match guest {
            Guest::InService => (AnswerState::Idle, None),
            Guest::Draining { .. } => (AnswerState::Draining, Some(600)),
            Guest::Drained | Guest::Stopping { .. } => (AnswerState::Drained, None),
            Guest::Off { .. } | Guest::Rebooting { .. } => return,
        };
        if guest == Guest::InService {
            self.askers.clear();
            self.offer = None;
        }
        self.last_answer = Answer {
            to: self.askers.clone(),
            seq: self.last_answer.seq + 1,
            kind: Some(Kind::Terminate),
            left,
            stopping: matches!(guest, Guest::Stopping { .. }) && !self.shape.is_released,
            ..Answer::new(state)
        };
    }

    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.time += 1;
            if self.time.is_multiple_of(LAG) {
                self.cached = (self.request.clone(), self.note.clone());
            }
            match self.guest {
                Guest::Stopping { since } if self.time >= since + self.shape.stop => {
                    self.enter(Guest::Off { since: self.time });
                }
                Guest::Rebooting { until } if self.time >= until => self.enter(Guest::InService),
                Guest::Draining { until } if self.time >= until => self.enter(Guest::Drained),
                _ => {}
            }
            if matches!(self.guest, Guest::InService | Guest::Draining { .. } | Guest::Drained) {
                self.poll();
            }
        }
    }

    fn poll(&mut self) {
        let ((request, note), now) = (self.cached.clone(), Duration::from_secs(self.time));
        self.offer.take_if(|offer| !offer.stands(request.as_ref(), now));
        if let Some(request) = request.filter(|request| !self.seen.contains(&request.id)) {
            self.seen.push(request.id.clone());
            let next = match (request.action, self.guest) {
                (Action::Poweroff, Guest::Drained) => Guest::Stopping { since: self.time },
                (Action::Drain, Guest::InService) => Guest::Draining { until: self.time + self.shape.drain },
                (Action::Drain, guest) => guest,
                _ => return,
            };
            self.askers.push(request.id.clone());
            self.offer = Offer::of(&request, now);
            self.enter(next);
        }
        if self.shape.is_released || !self.shape.has_receipts || self.receipt.is_some() {
            return;
        }
        let answers = [self.last_answer.clone()];
        if let Some(receipt) = self.offer.as_ref().and_then(|offer| offer.receipt(&answers)) {
            self.receipt = Some(receipt.clone());
            self.enter(Guest::Stopping { since: self.time });
        } else {
            self.receipt = note.and_then(|note| note.refutation(&answers));
        }
    }

    fn noticed_off(&self) -> Option<u64> {
        let Guest::Off { since } = self.guest else { return None };
        (self.time >= since + LAG).then_some(since + LAG)
    }

    fn observation(&self) -> Observation {
        Observation {
            started: None,
            power: if self.noticed_off().is_some() { PowerState::Off } else { PowerState::On },
            activity: if matches!(self.guest, Guest::Rebooting { .. }) { Activity::Other } else { Activity::Running },
            request: self.request.clone(),
            note: self.note.clone(),
            at: wall(self.time),
        }
    }

    fn record(&self) -> Record {
        let receipt = match &self.receipt {
            _ if !self.shape.has_receipts => Receipt::Unavailable,
            Some(answer) => Receipt::Written(answer.clone()),
            None => Receipt::Empty,
        };
        Record {
            started: Some(wall(self.started)),
            stopped: self.noticed_off().map(wall),
            receipt,
            is_bare_metal: false,
        }
    }

    fn erase(&mut self) {
        self.note = None;
        self.receipt = None;
    }

    /// Runs a gate, one call a second, until its verdict or until `kill` says so.
    fn gate(&mut self, settings: Settings, mut kill: impl FnMut(&mut Self, u64) -> bool) -> Option<Verdict> {
        let mut judge = Judge::new(settings);
        for calls in 0..5000 {
            if kill(self, calls) {
                return None;
            }
            let now = Duration::from_secs(calls);
            match judge.next(now) {
                Next::Done(verdict) => {
                    match judge.closing(&verdict, wall(self.time)) {
                        Closing::Leave => {}
                        Closing::Write(note) => self.note = Some(note),
                        Closing::Erase => self.erase(),
                    }
                    self.request = None;
                    return Some(verdict);
                }
                Next::Post(action) => {
                    let request = judge.request(action, self.time.to_string(), wall(self.time));
                    if self.lost_posts > 0 {
                        self.lost_posts -= 1;
                    } else {
                        self.request = Some(request);
                        self.note = judge.note().cloned().or(self.note.take());
                    }
                    judge.posted(true, now);
                }
                Next::ReadPower => judge.observe(self.observation(), now),
                Next::ReadRecord => judge.read_record(Some(self.record()), now),
                Next::Erase => {
                    self.erase();
                    judge.erased(true);
                }
                Next::ReadAnswers => match self.guest {
                    Guest::Off { .. } | Guest::Rebooting { .. } => judge.found_no_console(now),
                    Guest::Stopping { since } if self.time > since + SCROLL => judge.read(&[], now),
                    _ => judge.read(std::slice::from_ref(&self.last_answer), now),
                },
            }
            self.pass(1);
        }
        panic!("the gate never ended");
    }

    fn whole_gate(&mut self, settings: Settings) -> Verdict {
        self.gate(settings, |_, _| false).unwrap()
    }

    fn is_off(&self) -> bool {
        matches!(self.guest, Guest::Off { .. })
    }
}

const SHORT: Shape = Shape { drain: 2, stop: 100, has_receipts: true, is_released: false };
const LONG: Shape = Shape { drain: 40, ..SHORT };

fn shape() -> impl Strategy<Value = Shape> {
    (select(vec![0, 3, 9, 12, 40]), select(vec![1, 5, 200]), any::<bool>(), any::<bool>())
        .prop_map(|(drain, stop, has_receipts, is_released)| Shape { drain, stop, has_receipts, is_released })
}

/// Gates that each live for some calls, are killed or interrupted, and are followed by a pause.
fn killed_gates() -> impl Strategy<Value = Vec<(u64, bool, u64)>> {
    vec((0..100_u64, any::<bool>(), select(vec![0, 3, 20, 300, 5000])), 1..4)
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn after_any_kills_a_gate_passes_and_no_waiver_passes_a_machine_that_is_on(shape in shape(), gates in killed_gates()) {
        let mut server = Server::new(shape);
        for (life, withdraws, pause) in gates {
            if let Some(verdict) = server.gate(NOVA, |_, calls| calls == life) {
                prop_assert!(verdict.name() == "drained_and_off" && server.is_off(), "{:?}", verdict);
            }
            server.request.take_if(|_| withdraws);
            server.pass(pause);
        }
        prop_assert_eq!(server.whole_gate(NOVA).name(), "drained_and_off");
        prop_assert!(server.is_off());
        server.pass(3000);
        prop_assert_eq!(server.whole_gate(NOVA).name(), "drained_and_off");
    }

    #[test]
    fn whatever_killed_gates_left_is_void_after_a_start(shape in shape(), gates in killed_gates()) {
        let mut server = Server::new(shape);
        for (life, _, pause) in gates {
            server.gate(NOVA, |_, calls| calls == life);
            server.pass(pause);
        }
        server.started = server.time;
        server.enter(Guest::Off { since: server.time });
        prop_assert_eq!(server.whole_gate(NOVA).name(), "off");
    }
}

fn has_asked_off(server: &Server) -> bool {
    server.request.as_ref().is_some_and(|request| request.action == Action::Poweroff)
}

#[test]
fn a_short_drain_takes_one_trip_and_ends_before_the_cloud_notices() {
    let mut server = Server::new(Shape { stop: 3, ..SHORT });
    assert_eq!(server.whole_gate(NOVA).name(), "drained_and_off");
    assert!(server.time < 2 * LAG && server.noticed_off().is_none(), "{}", server.time);
}

#[test]
fn a_gate_that_is_killed_during_a_long_drain_leaves_the_machine_on() {
    let mut server = Server::new(LONG);
    server.gate(NOVA, |server, _| matches!(server.guest, Guest::Draining { .. }));
    server.pass(1000);
    assert_eq!(server.guest, Guest::Drained);
}

#[test]
fn a_stop_that_outlasts_the_wait_is_never_waived_or_held() {
    for settings in [NOVA, Settings { powers_off: false, ..NOVA }] {
        let mut server = Server::new(Shape { stop: 3000, ..SHORT });
        server.gate(NOVA, |server, _| matches!(server.guest, Guest::Stopping { .. }));
        server.pass(2 * SCROLL);
        let verdict = server.whole_gate(settings);
        assert_eq!(verdict, Verdict::Stopping);
        assert!(!verdict.grade(Goal::Drain, EVERY_WAIVER).passes());
    }
}

#[test]
fn a_note_is_void_after_an_undrain_on_the_machine() {
    // The agent says so in a receipt. Where it cannot, the note expires.
    for (shape, in_service_for) in [(LONG, 30), (Shape { is_released: true, ..LONG }, 3000)] {
        let mut server = Server::new(shape);
        server.gate(NOVA, |server, _| has_asked_off(server));
        server.request = None;
        server.enter(Guest::InService);
        server.pass(in_service_for);
        server.enter(Guest::Off { since: server.time });
        server.pass(LAG);
        assert_eq!(server.whole_gate(NOVA).name(), "off");
    }
}

#[test]
fn a_reboot_by_the_cloud_is_not_a_power_off() {
    for length in 1..12 {
        let mut server = Server::new(LONG);
        let mut has_rebooted = false;
        let verdict = server.gate(NOVA, |server, _| {
            if has_asked_off(server) && !std::mem::replace(&mut has_rebooted, true) {
                server.started = server.time;
                server.enter(Guest::Rebooting { until: server.time + length });
            }
            false
        });
        assert_eq!(verdict.unwrap().name(), "drained_and_off");
        assert!(has_rebooted && server.is_off());
    }
}

#[test]
fn a_lost_post_is_repeated_at_once_and_is_not_silence() {
    let mut server = Server { lost_posts: 1, ..Server::new(SHORT) };
    server.gate(NOVA, |server, _| server.request.is_some());
    assert!(server.time < LAG);

    let mut server = Server { lost_posts: u32::MAX, ..Server::new(SHORT) };
    assert_eq!(server.whole_gate(NOVA), Verdict::Unreachable);
}
