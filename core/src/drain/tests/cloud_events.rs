//! Which of a cloud's events start, change or withdraw a request.

use jiff::Timestamp;

use super::world::{chain, next_run_id, seconds};
use crate::drain::{
    Cause, CloudEvent, Controller, Due, Event, Input, Moment, Notice, Now, OnFailure, Plan, Poll, SlotRules, Snapshot,
    Urgency, WatchPolicy,
};
use crate::protocol::Kind::{self, Reboot, Stop, Terminate};
use crate::protocol::RunState::{self, Cancelled, Draining, Restored, Waiting};

struct Machine(Controller<()>);

fn at(second: u64) -> Now {
    Now { moment: Moment::after_boot(seconds(second)), wall: Timestamp::UNIX_EPOCH + seconds(second) }
}

fn event(kind: Kind, urgency: Urgency, due: u64) -> CloudEvent {
    CloudEvent {
        id: "e".into(),
        about: crate::drain::NoticeType::Maintenance,
        cause: Cause::Removal,
        kind,
        due: Due::At(at(due).wall),
        urgency,
    }
}

fn poll_of(events: &[CloudEvent], unreadable: &[&str]) -> Poll {
    Poll {
        trigger: "cloud".into(),
        source: "events".into(),
        events: events.to_vec(),
        unreadable: unreadable.iter().map(|id| id.to_string()).collect(),
        policy: WatchPolicy { on_failure: OnFailure::Release, rejoin_after: seconds(600) },
    }
}

impl Machine {
    fn new() -> Self {
        Self(Controller::new(chain(), [(); 3].into(), next_run_id))
    }

    fn in_a_fleet() -> Self {
        let fleet = Some(SlotRules { longest_wait: seconds(3600), release_when_drained: false });
        Self(Controller::new(Plan { fleet, ..chain() }, [(); 3].into(), next_run_id))
    }

    fn list(&mut self, events: &[CloudEvent], unreadable: &[&str], second: u64) -> Option<RunState> {
        self.send(Input::Poll(poll_of(events, unreadable)), second)
    }

    fn send(&mut self, input: Input, second: u64) -> Option<RunState> {
        self.0.handle(input, at(second)).unwrap();
        self.0.run().map(|run| run.state())
    }

    fn restart(&mut self, second: u64) {
        let current = self.0.current().cloned().unwrap();
        let plan = current.run.plan().clone();
        self.0 = Controller::new(plan, [(); 3].into(), next_run_id);
        self.0.resume(current, Event::Restarted, at(second));
    }

    fn limit(&self) -> Option<Moment> {
        self.0.run()?.notices().next()?.limit
    }
}

#[test]
fn a_planned_event_waits_until_the_drain_must_start_and_is_forgotten_with_its_watcher() {
    let mut machine = Machine::new();
    assert_eq!(machine.list(&[event(Stop, Urgency::Planned, 86_400)], &[], 0), None);
    assert_eq!(machine.0.next_wake(), Some(at(86_400 - 910).moment));
    machine.send(Input::StopWatching { trigger: "cloud".into() }, 1);
    assert_eq!(machine.0.next_wake(), None);
    machine.list(&[event(Stop, Urgency::Planned, 86_400)], &[], 2);
    assert_eq!(machine.send(Input::Event(Event::Tick), 86_400 - 910), Some(Draining));
}

#[test]
fn an_event_that_goes_early_was_called_off_unless_it_is_certain_or_unreadable() {
    for (urgency, unreadable, state) in [
        (Urgency::Imminent, "other", Cancelled),
        (Urgency::Imminent, "", Draining),
        (Urgency::Certain, "other", Draining),
    ] {
        let mut machine = Machine::new();
        machine.list(&[event(Stop, urgency, 100)], &[], 0);
        machine.restart(1);
        assert_eq!(machine.list(&[], &[unreadable], 50), Some(state));
    }
}

#[test]
fn an_event_that_goes_at_its_time_stands_until_it_plainly_has_not_happened() {
    for (kind, stands_at_last) in [(Reboot, false), (Terminate, true)] {
        let mut machine = Machine::new();
        machine.list(&[event(kind, Urgency::Imminent, 100)], &[], 0);
        let stands = [100, 699, 700].map(|second| {
            machine.list(&[], &[], second);
            machine.limit().is_some()
        });
        assert_eq!(stands, [true, true, stands_at_last]);
    }
}

#[test]
fn a_limit_moves_only_when_it_really_has_and_a_time_that_has_passed_gives_one_last_chance() {
    let mut machine = Machine::new();
    let limits = [100, 101, 90].map(|due| {
        machine.list(&[event(Stop, Urgency::Imminent, due)], &[], 1);
        machine.limit()
    });
    assert_eq!(limits, [100, 100, 90].map(|second| Some(at(second).moment)));

    let mut machine = Machine::new();
    for second in [200, 220] {
        machine.list(&[event(Stop, Urgency::Imminent, 100)], &[], second);
        assert_eq!(machine.limit(), Some(at(230).moment));
    }
}

#[test]
fn a_cancel_overrules_an_event_through_a_restart_until_it_changes() {
    let mut machine = Machine::new();
    machine.list(&[event(Stop, Urgency::Imminent, 100)], &[], 0);
    machine.send(Input::Event(Event::Cancel { request: None }), 1);
    assert_eq!(machine.list(&[event(Stop, Urgency::Imminent, 100)], &[], 2), Some(Cancelled));
    machine.restart(3);
    assert_eq!(machine.list(&[event(Stop, Urgency::Imminent, 100)], &[], 4), Some(Cancelled));
    assert_eq!(machine.list(&[event(Stop, Urgency::Imminent, 80)], &[], 5), Some(Draining));
}

#[test]
fn a_queued_event_counts_after_a_restart_or_a_reload_only_once_it_is_listed_again() {
    let held = [CloudEvent { cause: Cause::Held, ..event(Terminate, Urgency::Imminent, 3000) }];
    for restarts in [true, false] {
        let mut machine = Machine::in_a_fleet();
        assert_eq!(machine.list(&held, &[], 0), Some(Waiting));
        if restarts {
            machine.restart(10);
        } else {
            machine.send(Input::StopWatching { trigger: "cloud".into() }, 10);
        }
        assert_eq!(machine.send(Input::Event(Event::Tick), 2500), Some(Restored));
        assert_eq!(machine.list(&held, &[], 2501), Some(Draining));
    }
}

#[test]
fn a_cancel_of_an_event_that_has_gone_does_not_hide_the_next_one_after_a_restart() {
    let within = |span| [CloudEvent { due: Due::Within(seconds(span)), ..event(Stop, Urgency::Imminent, 0) }];
    let mut machine = Machine::new();
    machine.list(&within(60), &[], 0);
    machine.send(Input::Event(Event::Cancel { request: None }), 1);
    machine.list(&[], &[], 2);
    machine.restart(1000);
    assert_eq!(machine.list(&within(60), &[], 1001), Some(Draining));
}

#[test]
fn a_cancel_overrules_a_queued_event_that_has_yet_to_be_listed_again() {
    let held = [CloudEvent { cause: Cause::Held, ..event(Reboot, Urgency::Imminent, 3000) }];
    let mut machine = Machine::in_a_fleet();
    machine.list(&held, &[], 0);
    machine.send(Input::StopWatching { trigger: "cloud".into() }, 1);
    machine.restart(2);
    machine.send(Input::Event(Event::Cancel { request: None }), 3);
    assert_eq!(machine.list(&held, &[], 4), Some(Restored));
    machine.restart(5);
    assert_eq!(machine.list(&held, &[], 6), Some(Restored));
}

/// A machine whose drain has failed for `in_a_minute`, which its cloud has since stopped listing.
fn after_an_event() -> Machine {
    let mut machine = Machine::new();
    machine.list(&[in_a_minute()], &[], 0);
    let job = machine.0.run().unwrap().steps[0].job().unwrap();
    machine.send(Input::Event(Event::Ended { job, succeeded: false, detail: String::new() }), 1);
    machine.send(Input::Event(Event::Delivered), 2);
    assert_eq!(machine.list(&[], &[], 100), Some(RunState::Failed));
    machine
}

fn in_a_minute() -> CloudEvent {
    CloudEvent { due: Due::Within(seconds(60)), ..event(Stop, Urgency::Imminent, 0) }
}

#[test]
fn an_event_with_the_name_of_a_past_one_is_a_new_request() {
    let meanwhile: [fn(&mut Machine); 4] = [
        |_| {},
        |machine| machine.restart(150),
        |machine| _ = machine.send(Input::Event(Event::Cancel { request: None }), 150),
        |machine| _ = machine.send(Input::Event(Event::Notice(Notice::new("drain", Cause::Asked, Stop))), 150),
    ];
    for happen in meanwhile {
        let mut machine = after_an_event();
        happen(&mut machine);
        assert_eq!(machine.list(&[in_a_minute()], &[], 200), Some(Draining));
        assert_eq!(machine.0.run().unwrap().notices().filter_map(|it| it.limit).collect::<Vec<_>>(), [at(260).moment]);
    }
}

#[test]
fn a_past_event_ends_though_another_of_its_name_is_planned_and_called_off() {
    let mut machine = after_an_event();
    machine.list(&[event(Stop, Urgency::Planned, 90_000)], &[], 200);
    machine.list(&[], &[], 300);
    assert_eq!(machine.list(&[], &[], 701), Some(Cancelled));
}

#[test]
fn setting_the_clock_does_not_change_an_event_that_a_cancel_has_overruled() {
    let mut machine = Machine::new();
    machine.list(&[event(Stop, Urgency::Imminent, 100)], &[], 0);
    machine.send(Input::Event(Event::Cancel { request: None }), 1);
    machine.restart(2);
    let poll = Input::Poll(poll_of(&[event(Stop, Urgency::Imminent, 100)], &[]));
    machine.0.handle(poll, Now { wall: at(30).wall, ..at(3) }).unwrap();
    assert_eq!(machine.0.run().unwrap().state(), Cancelled);
}

#[test]
fn a_past_event_releases_nothing() {
    let mut snapshot = Snapshot::default();
    snapshot.follow(after_an_event().0.run().unwrap());
    assert!(snapshot.settled);
    assert_eq!(snapshot.released_events("cloud", "events", OnFailure::Release).count(), 0);
    assert_eq!(snapshot.hook_action("cloud", "events", OnFailure::Release), None);
}

#[test]
fn an_overruled_event_with_no_set_time_counts_after_a_restart_once_its_time_has_passed() {
    let mut machine = Machine::new();
    machine.list(&[in_a_minute()], &[], 0);
    machine.send(Input::Event(Event::Cancel { request: None }), 1);
    for (second, drains) in [(30, false), (90, true)] {
        machine.restart(second);
        assert_eq!(machine.list(&[in_a_minute()], &[], second) == Some(Draining), drains);
    }
}

#[test]
fn a_stop_that_counts_as_a_terminate_is_not_undone() {
    let mut machine =
        Machine(Controller::new(Plan { poweroff_is_final: true, ..chain() }, [(); 3].into(), next_run_id));
    machine.list(&[event(Stop, Urgency::Certain, 9000)], &[], 0);
    machine.list(&[], &[], 1);
    machine.list(&[], &[], 700);
    assert_eq!(machine.0.run().unwrap().notices().count(), 1);
}
