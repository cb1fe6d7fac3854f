//! Each request has its own kind, teardown, power action, deadline and verdict.

use super::world::{World, asked, chain, gate, plan, seconds, step};
use crate::drain::{Cause, Event, Notice, OnFailure, PowerAction, Refusal, StepRules};
use crate::protocol::AnswerState::{Drained, Draining, Ignored};
use crate::protocol::Kind::{Reboot, Stop, Terminate};
use crate::protocol::{Kind, RunState};

impl World {
    fn cloud_event(&mut self, id: &str, cause: Cause, kind: Kind, span: u64) {
        let (event, limit) = (format!("events/{id}"), Some(self.now + seconds(span)));
        self.notice(Notice { event, limit, ..Notice::new("cloud", cause, kind) });
    }

    fn released(&mut self, on_failure: OnFailure) -> Vec<String> {
        self.send(Event::Delivered);
        self.snapshot().released_events("cloud", "events", on_failure).map(|(id, _)| id.to_owned()).collect()
    }
}

fn teardown(by: &str, id: &str) -> Notice {
    Notice { teardown: true, ..gate(by, id, Terminate) }
}

fn hand_over(after: &[usize]) -> StepRules {
    StepRules { skip_on_teardown: true, ..step("hand-over", after) }
}

#[test]
fn a_time_that_has_passed_does_not_bind_a_later_notice() {
    let mut world = World::new(plan(vec![step("a", &[]), StepRules { when: vec![Terminate], ..step("b", &[0]) }]));
    world.cloud_event("reboot", Cause::Removal, Reboot, 100);
    world.finish_all();
    world.wait(seconds(200));
    world.cloud_event("spot", Cause::Removal, Terminate, 120);
    assert_eq!((world.report().seconds_left, world.started.len()), (115.0, 2));
}

#[test]
fn a_notice_that_another_cut_short_gets_its_own_time_if_the_machine_stays() {
    let mut world = World::new(chain());
    world.cloud_event("reboot", Cause::Removal, Reboot, 100);
    world.wait(seconds(94));
    world.cloud_event("delete", Cause::Held, Terminate, 600);
    world.wait(seconds(5));
    assert_eq!((world.state(), world.released(OnFailure::Release)), (RunState::TimedOut, vec!["reboot".into()]));
    world.wait(seconds(6));
    world.finish_all();
    assert_eq!((world.state(), world.released(OnFailure::Hold)), (RunState::Drained, vec!["delete".into()]));
}

#[test]
fn a_repair_releases_a_hook_with_all_of_its_steps() {
    let mut world = World::new(plan(vec![step("a", &[]), StepRules { when: vec![Terminate], ..step("b", &[0]) }]));
    world.cloud_event("delete", Cause::Held, Terminate, 600);
    world.finish(false);
    assert!(world.released(OnFailure::Hold).is_empty());
    world.notice(asked(Stop));
    world.finish_all();
    assert_eq!((world.released(OnFailure::Hold), world.started.len()), (vec!["delete".into()], 3));
}

#[test]
fn one_asker_runs_out_of_time_and_the_step_goes_on_for_another() {
    let mut world = World::new(chain());
    world.notice(gate("g", "1", Stop));
    world.wait(seconds(890));
    world.notice(gate("h", "2", Stop));
    world.wait(seconds(10));
    assert_eq!(world.answers(), [("1".into(), RunState::TimedOut.into()), ("2".into(), Draining)]);
    world.finish_all();
    assert_eq!((world.state(), world.started.len()), (RunState::Drained, 3));
}

#[test]
fn a_later_hold_takes_back_a_power_off() {
    let mut world = World::new(chain());
    world.notice(Notice { then: Some(PowerAction::Poweroff), ..asked(Stop) });
    world.notice(asked(Stop));
    world.finish_all();
    world.send(Event::Delivered);
    assert_eq!((world.state(), world.run().power()), (RunState::Drained, None));
}

#[test]
fn a_teardown_passes_on_its_own_steps_and_a_plain_gate_keeps_its_hand_over() {
    let mut world = World::new(plan(vec![step("a", &[]), hand_over(&[0])]));
    world.notice(gate("g", "1", Terminate));
    world.finish(true);
    world.notice(teardown("h", "2"));
    assert_eq!(world.answers(), [("1".into(), Draining), ("2".into(), Drained), ("1".into(), Ignored)]);
    world.notice(gate("g", "3", Terminate));
    world.send(Event::PowerOffFor(teardown("h", "4")));
    world.wait(seconds(100));
    assert_eq!((world.state(), world.run().power()), (RunState::Draining, None));
    world.finish(true);
    world.send(Event::Delivered);
    assert_eq!(
        (world.answers(), world.run().power()),
        (vec![("1 3 2 4".into(), Drained)], Some(PowerAction::Poweroff))
    );
}

#[test]
fn a_gate_that_posts_again_gets_the_last_answer() {
    for name in ["", "g"] {
        let mut world = World::new(plan(vec![hand_over(&[])]));
        world.notice(gate(name, "1", Terminate));
        world.notice(teardown("h", "2"));
        world.notice(gate(name, "3", Terminate));
        assert_eq!(world.answers(), [("2".into(), Drained), ("1 3".into(), Draining)]);
        world.notice(teardown("h", "4"));
        assert_eq!(world.answers(), [("1 3".into(), Draining), ("2 4".into(), Drained)]);
    }
}

#[test]
fn the_many_posts_of_one_gate_do_not_push_another_out_of_their_answer() {
    let mut world = World::new(chain());
    world.notice(gate("g", "g1", Stop));
    for post in 1..=7 {
        world.notice(gate("h", &post.to_string(), Stop));
    }
    assert_eq!(world.answers(), [("g1 3 4 5 6 7".into(), Draining)]);
}

#[test]
fn a_teardown_does_not_wait_on_the_hand_over_of_a_gate_that_has_left() {
    let mut world = World::new(plan(vec![hand_over(&[]), step("stop", &[0])]));
    world.notice(gate("g", "1", Terminate));
    world.notice(teardown("h", "2"));
    world.wait(seconds(10));
    world.finish_all();
    let answer = world.snapshot().answers[0].clone();
    assert_eq!((answer.to.join(" "), answer.state), ("2".into(), Drained));
    assert!(answer.covers(Terminate, true, None) && !answer.covers(Terminate, false, None));
    assert_eq!(world.try_send(Event::PowerOffFor(gate("i", "3", Terminate))), Err(Refusal::NotDrainedFor(Terminate)));
}

#[test]
fn the_shutdown_that_follows_a_teardown_is_part_of_it_and_a_much_later_one_is_not() {
    for (pause, started) in [(60, 0), (3600, 1)] {
        let mut world = World::new(plan(vec![hand_over(&[])]));
        world.notice(teardown("g", "1"));
        world.wait(seconds(pause));
        world.notice_within("logind", Cause::ShutdownDelay, Stop, 1000);
        assert_eq!(world.started.len(), started);
    }
}

#[test]
fn a_terminate_does_not_vouch_for_a_step_that_is_only_for_a_stop() {
    let mut world = World::new(plan(vec![StepRules { when: vec![Stop], ..step("a", &[]) }]));
    world.notice(asked(Terminate));
    let answer = world.snapshot().answers[0].clone();
    assert!(
        answer.covers(Terminate, false, None)
            && answer.covers(Reboot, false, None)
            && !answer.covers(Stop, false, None)
    );
}

#[test]
fn a_fleets_cancel_leaves_a_machine_that_has_passed_or_is_being_removed() {
    let cancel = |world: &mut World| world.try_send(Event::CancelUnfinished { request: None });
    let mut world = World::new(plan(vec![step("a", &[]), StepRules { when: vec![Terminate], ..step("b", &[0]) }]));
    world.notice(gate("g", "1", Stop));
    world.finish_all();
    world.notice(gate("h", "2", Terminate));
    world.finish(false);
    assert_eq!((world.state(), cancel(&mut world)), (RunState::Failed, Err(Refusal::Leaving)));

    let mut world = World::new(chain());
    world.cloud_event("spot", Cause::Removal, Terminate, 120);
    assert_eq!(cancel(&mut world), Err(Refusal::Leaving));
}

#[test]
fn a_reboot_does_not_put_a_machine_back_to_work_behind_a_gate() {
    let mut world = World::new(chain());
    world.notice(Notice { then: Some(PowerAction::Reboot), ..asked(Reboot) });
    world.notice(gate("g", "1", Terminate));
    world.finish_all();
    world.send(Event::Delivered);
    assert_eq!((world.answers(), world.run().power()), (vec![("1".into(), Drained)], None));

    // A stop phase says what becomes of logind's shutdown, and calls off no reboot of a cloud.
    let unknown = crate::protocol::Kind::Unknown;
    let reboots =
        [(Cause::ShutdownDelay, Reboot, "1"), (Cause::Held, Reboot, ""), (Cause::ShutdownDelay, unknown, "1")];
    for (cause, kind, named) in reboots {
        for wanted in [Stop, Terminate] {
            let mut world = World::new(chain());
            world.notice_within("other", cause, kind, 1000);
            world.notice(gate("g", "1", wanted));
            world.finish_all();
            assert_eq!(world.answers(), [(String::new(), Drained)]);
            world.notice_within("guard", Cause::StopPhase, Stop, 1000);
            assert_eq!(world.answers(), [(named.into(), Drained)]);
        }
    }

    let mut world = World::new(chain());
    world.notice(Notice { then: Some(PowerAction::Reboot), ..asked(Reboot) });
    world.finish_all();
    world.send(Event::Delivered);
    world.notice_within("logind", Cause::ShutdownDelay, unknown, 1000);
    world.notice(gate("g", "1", Stop));
    world.finish_all();
    assert_eq!(world.answers(), [(String::new(), Drained)]);
}

#[test]
fn a_power_off_is_not_taken_for_the_agents_own_reboot() {
    let mut world = World::new(plan(vec![StepRules { when: vec![Stop], ..step("a", &[]) }]));
    world.notice(Notice { then: Some(PowerAction::Reboot), ..asked(Reboot) });
    world.send(Event::Delivered);
    assert_eq!(world.run().power(), Some(PowerAction::Reboot));
    world.notice_within("guard", Cause::StopPhase, Stop, 1000);
    assert_eq!(world.started.len(), 1);
}

#[test]
fn an_asker_whose_drain_was_cancelled_does_not_get_a_later_ones_verdict() {
    for later in [asked(Reboot), asked(Terminate), Notice { teardown: true, ..asked(Stop) }, gate("g", "1", Stop)] {
        let mut world = World::new(chain());
        world.notice(asked(Stop));
        let own = world.snapshot().as_admitted(asked(Stop));
        world.cancel().unwrap();
        world.notice(later);
        let (report, is_last) = world.snapshot().report_for(&own, world.clocks().moment);
        assert_eq!((report.unwrap().state, is_last), (RunState::Cancelled, true));
    }
}

#[test]
fn a_fleets_cancel_leaves_a_machine_that_passed_before_a_boot() {
    let mut world = World::new(chain());
    world.notice(gate("g", "1", Terminate));
    world.finish_all();
    world.boot();
    world.notice(gate("h", "2", Terminate));
    assert_eq!(world.try_send(Event::CancelUnfinished { request: None }), Err(Refusal::Leaving));
}
