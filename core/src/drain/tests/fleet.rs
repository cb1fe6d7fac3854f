//! When a run takes, keeps and gives back a fleet slot.

use super::world::{World, asked, chain, gate, plan, seconds, step};
use crate::drain::{
    Cause, CheckResult, DesiredSlot, Event, Notice, Plan, SlotRules, SlotUpdate, StepRules, probe_answer,
};
use crate::protocol::Kind::{Reboot, Stop, Terminate};
use crate::protocol::{AnswerState, Facts, RunState};

impl World {
    fn in_fleet() -> Self {
        Self::new(Plan {
            fleet: Some(SlotRules { longest_wait: seconds(3600), release_when_drained: false }),
            ..chain()
        })
    }

    fn slot_update(&mut self, update: SlotUpdate) {
        self.send(Event::Slot { generation: self.run().slot().generation, update });
    }

    fn state_and_slot(&self) -> (RunState, DesiredSlot) {
        (self.state(), self.run().slot().desired)
    }
}

#[test]
fn waiting_has_its_own_limit_and_leaves_the_timeout_whole() {
    let mut world = World::in_fleet();
    world.notice(asked(Stop));
    world.wait(seconds(3000));
    world.slot_update(SlotUpdate::Taken);
    assert_eq!(world.report().seconds_left, 895.0);

    let mut world = World::in_fleet();
    world.notice(asked(Stop));
    world.slot_update(SlotUpdate::Pending("held by web-2".into()));
    world.wait(seconds(3600));
    assert_eq!(world.state_and_slot(), (RunState::TimedOut, DesiredSlot::Release));
    assert!(world.started.is_empty() && world.report().detail.ends_with("held by web-2"));
}

#[test]
fn a_machine_that_goes_regardless_stops_waiting_and_counts_as_down() {
    let mut world = World::in_fleet();
    world.notice_within("hook", Cause::Held, Terminate, 2000);
    world.wait(seconds(1000));
    assert_eq!(world.state_and_slot(), (RunState::Waiting, DesiredSlot::Wait));
    world.wait(seconds(100));
    assert_eq!(world.state_and_slot(), (RunState::Draining, DesiredSlot::Force));
    assert!(world.report().detail.starts_with("regardless of the fleet's limit"));
}

#[test]
fn a_slot_is_held_through_a_failure_and_a_reboot() {
    let mut world = World::in_fleet();
    world.notice(asked(Reboot));
    world.slot_update(SlotUpdate::Taken);
    world.finish(false);
    assert_eq!(world.state_and_slot(), (RunState::Failed, DesiredSlot::Held));
    world.boot();
    assert_eq!(world.state_and_slot(), (RunState::Cancelled, DesiredSlot::Held));
    world.finish_all();
    assert_eq!(world.state_and_slot(), (RunState::Restored, DesiredSlot::Release));
}

#[test]
fn a_terminate_gives_its_slot_back_before_it_says_drained() {
    let mut world = World::in_fleet();
    world.notice(asked(Terminate));
    world.slot_update(SlotUpdate::Taken);
    world.finish_all();
    assert_eq!(world.state_and_slot(), (RunState::Draining, DesiredSlot::Release));
    world.slot_update(SlotUpdate::Released);
    assert_eq!(world.state_and_slot(), (RunState::Drained, DesiredSlot::None));
}

fn queued_gate() -> World {
    let mut world = World::in_fleet();
    world.config.steps[1].when = vec![Terminate];
    world.reconfigure(world.config.clone());
    world.notice(gate("g", "1", Terminate));
    world.slot_update(SlotUpdate::Pending("held by web-2".into()));
    world
}

#[test]
fn a_gate_that_has_queued_confirms_before_the_first_step() {
    let mut world = queued_gate();
    world.slot_update(SlotUpdate::Taken);
    assert_eq!(world.answers(), [("1".into(), AnswerState::Waiting), ("1".into(), AnswerState::Ignored)]);
    assert!(world.started.is_empty());
    world.notice(gate("g", "2", Terminate));
    assert_eq!((world.answers(), world.started), (vec![("1 2".into(), AnswerState::Draining)], vec!["a".into()]));
}

#[test]
fn a_gate_that_has_left_starts_nothing_and_frees_the_slot_or_the_queue() {
    for (gets_slot, wait) in [(true, 10), (false, 70)] {
        let mut world = queued_gate();
        if gets_slot {
            world.slot_update(SlotUpdate::Taken);
        }
        world.wait(seconds(wait));
        assert_eq!(world.state_and_slot(), (RunState::Restored, DesiredSlot::Release));
        assert_eq!((world.answers(), world.started), (vec![(String::new(), AnswerState::Restored)], vec![]));
    }
}

#[test]
fn a_terminate_that_never_got_a_slot_lends_nothing_to_a_reboot() {
    let mut world = queued_gate();
    world.notice(asked(Reboot));
    world.slot_update(SlotUpdate::Taken);
    world.wait(seconds(10));
    world.finish_all();
    world.boot();
    world.finish_all();
    assert_eq!((world.state(), world.started), (RunState::Restored, ["a", "c", "-c", "-a"].map(String::from).into()));
}

#[test]
fn a_probe_names_steps_that_a_run_from_before_a_boot_left_to_undo() {
    let mut world = World::in_fleet();
    world.notice(asked(Stop));
    world.slot_update(SlotUpdate::Taken);
    world.finish_all();
    world.boot();
    world.notice(asked(Stop));
    world.slot_update(SlotUpdate::Refused("no".into()));
    let probe = probe_answer(Facts::default(), &[], &world.snapshot());
    assert_eq!(probe.detail, "the machine is left part-way drained (failed: no)");
}

#[test]
fn asking_a_terminated_machine_again_takes_no_slot() {
    let mut world = World::in_fleet();
    world.notice(asked(Terminate));
    world.slot_update(SlotUpdate::Taken);
    world.finish_all();
    world.slot_update(SlotUpdate::Released);
    world.notice(gate("g", "1", Terminate));
    assert_eq!(world.state_and_slot(), (RunState::Drained, DesiredSlot::None));
}

#[test]
fn a_teardown_that_leaves_before_the_first_step_takes_no_other_gate_past_the_queue() {
    for is_written in [false, true] {
        let mut world = World::new(Plan {
            fleet: Some(SlotRules { longest_wait: seconds(3600), release_when_drained: false }),
            ..plan(vec![StepRules { skip_on_teardown: true, ..step("hand-over", &[]) }, step("stop", &[0])])
        });
        world.notice(gate("g", "1", Stop));
        world.notice(Notice { teardown: true, ..gate("h", "2", Stop) });
        assert_eq!(world.state_and_slot(), (RunState::Waiting, DesiredSlot::Force));
        if is_written {
            world.slot_update(SlotUpdate::Taken);
        }
        world.send(Event::MailboxEmptied);
        world.notice(gate("g", "3", Stop));
        world.wait(seconds(10));
        assert_eq!(world.state_and_slot(), (RunState::Waiting, DesiredSlot::Wait));
        assert!(world.started.is_empty() && !world.run().slot().was_held);
    }
}

#[test]
fn a_gate_that_answers_a_challenge_as_its_wait_ends_is_told_so() {
    let mut world = World::new(Plan {
        fleet: Some(SlotRules { longest_wait: seconds(62), release_when_drained: false }),
        ..chain()
    });
    world.notice(gate("", "1", Stop));
    world.wait(seconds(65));
    world.notice(gate("", "2", Stop));
    assert_eq!(world.answers(), [("1 2".into(), AnswerState::TimedOut)]);
}

#[test]
fn a_reboot_in_place_of_a_final_power_off_counts_as_down() {
    let fleet = Some(SlotRules { longest_wait: seconds(3600), release_when_drained: false });
    let mut world = World::new(Plan { fleet, poweroff_is_final: true, ..plan(vec![step("a", &[])]) });
    world.notice(Notice::new("guard", Cause::StopPhase, Stop));
    world.slot_update(SlotUpdate::Taken);
    world.finish(true);
    world.slot_update(SlotUpdate::Released);
    assert_eq!(world.state_and_slot(), (RunState::Drained, DesiredSlot::None));
    world.notice(Notice::new("guard", Cause::StopPhase, Reboot));
    assert_eq!(world.state_and_slot(), (RunState::Drained, DesiredSlot::Force));
}

#[test]
fn a_machine_takes_its_slot_back_if_its_terminate_is_called_off_during_a_check() {
    let fleet = Some(SlotRules { longest_wait: seconds(3600), release_when_drained: false });
    let mut world = World::new(Plan { fleet, ..plan(vec![StepRules { can_check: true, ..step("a", &[]) }]) });
    world.notice(Notice::new("cloud", Cause::Removal, Terminate));
    world.slot_update(SlotUpdate::Taken);
    world.finish(true);
    world.slot_update(SlotUpdate::Released);
    world.wait(seconds(60));
    world.notice(asked(Stop));
    world.withdraw("cloud");
    world.end_checks(&[CheckResult::InEffect]);
    assert_eq!(world.state_and_slot(), (RunState::Drained, DesiredSlot::Force));
}

#[test]
fn a_machine_that_joins_after_a_failure_queues_on_every_retry() {
    let mut world = World::new(chain());
    world.notice(asked(Stop));
    world.finish(false);
    world.reconfigure(Plan {
        fleet: Some(SlotRules { longest_wait: seconds(10), release_when_drained: false }),
        ..chain()
    });
    for _ in 0..2 {
        world.notice(asked(Stop));
        assert_eq!(
            (world.state_and_slot(), world.run().slot().was_held),
            ((RunState::Waiting, DesiredSlot::Wait), false)
        );
        world.wait(seconds(10));
        assert_eq!(world.state_and_slot(), (RunState::TimedOut, DesiredSlot::Release));
        world.slot_update(SlotUpdate::Released);
    }
}

#[test]
fn a_machine_that_no_step_has_taken_out_needs_its_slot_for_every_pass() {
    let fleet = Some(SlotRules { longest_wait: seconds(10), release_when_drained: false });
    let steps = vec![
        StepRules { when: vec![Terminate], ..step("a", &[]) },
        StepRules { has_undo: false, ..step("wait", &[]) },
        StepRules { conditional: true, ..step("maybe", &[]) },
    ];
    let mut world = World::new(Plan { fleet, ..plan(steps) });
    for _ in 0..2 {
        world.notice(asked(Reboot));
        assert_eq!(world.state_and_slot(), (RunState::Waiting, DesiredSlot::Wait));
        world.slot_update(SlotUpdate::Taken);
        world.finish_all();
        assert_eq!(world.state_and_slot(), (RunState::Drained, DesiredSlot::Held));
    }
}

#[test]
fn a_retired_machine_that_has_booted_queues_on_every_try() {
    let fleet = Some(SlotRules { longest_wait: seconds(10), release_when_drained: false });
    let mut world = World::new(Plan { fleet, ..plan(vec![StepRules { when: vec![Terminate], ..step("a", &[]) }]) });
    world.notice(asked(Terminate));
    world.slot_update(SlotUpdate::Taken);
    world.finish_all();
    world.slot_update(SlotUpdate::Released);
    world.boot();
    for _ in 0..2 {
        world.notice(asked(Reboot));
        world.wait(seconds(10));
        assert_eq!(world.state_and_slot(), (RunState::TimedOut, DesiredSlot::Release));
    }
}

#[test]
fn a_shutdown_waits_out_a_failover_for_its_slot_to_be_written_and_no_longer() {
    for is_written in [true, false] {
        let mut world = World::in_fleet();
        world.notice(Notice::new("logind", Cause::ShutdownDelay, Stop));
        world.finish_all();
        world.wait(seconds(12));
        assert!(!world.run().is_settled());
        if is_written {
            world.slot_update(SlotUpdate::Taken)
        } else {
            world.wait(seconds(8))
        }
        assert!(world.run().is_settled());
    }
}
