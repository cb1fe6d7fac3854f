//! How a run takes up a changed config.

use super::world::{World, asked, chain, plan, seconds, step};
use crate::drain::{Cause, CheckResult, Event, Notice, PowerAction, StepRules};
use crate::protocol::Kind::{Reboot, Stop};
use crate::protocol::RunState;

fn drained_then(steps: &[&str]) -> World {
    let mut world = World::new(chain());
    world.notice(asked(Stop));
    world.finish_all();
    world.started.clear();
    world.reconfigure(plan(steps.iter().map(|name| step(name, &[])).collect()));
    world
}

#[test]
fn a_step_added_since_is_run_and_one_dropped_is_still_undone() {
    let mut world = drained_then(&["new", "c", "a"]);
    world.notice(asked(Stop));
    assert_eq!(world.state(), RunState::Draining);
    world.finish_all();
    world.crash();
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.started, ["new", "-new", "-c", "-b", "-a"]);
}

#[test]
fn dropping_a_step_ends_an_undo_that_cannot_work() {
    let mut world = drained_then(&["a", "b"]);
    world.cancel().unwrap();
    world.wait(seconds(100));
    assert_eq!(world.state(), RunState::Failed);
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.started, ["-c", "-b", "-a"]);
    assert_eq!(world.state(), RunState::Restored);
}

/// A run whose power-off waits for apt, and whose config has gained a step meanwhile.
fn blocked_with_a_new_step() -> World {
    let mut world = World::new(chain());
    world.notice(Notice { then: Some(PowerAction::Poweroff), ..asked(Stop) });
    world.finish_all();
    world.send(Event::Delivered);
    world.send(Event::PowerDelayed("apt".into()));
    world.reconfigure(plan(vec![step("new", &[])]));
    world
}

#[test]
fn a_waiting_power_off_that_its_asker_replaces_is_not_asked_for_again() {
    let mut world = blocked_with_a_new_step();
    world.reconfigure(plan(vec![StepRules { when: vec![Stop], ..step("new", &[]) }]));
    world.notice(Notice { then: Some(PowerAction::Reboot), ..asked(Reboot) });
    world.send(Event::Delivered);
    assert_eq!((world.run().power(), world.started.len()), (Some(PowerAction::Reboot), 3));
}

#[test]
fn a_waiting_power_off_outlasts_the_failed_check_of_another_asker() {
    let mut world = World::new(plan(vec![StepRules { can_check: true, ..step("a", &[]) }]));
    world.notice(Notice { then: Some(PowerAction::Poweroff), ..asked(Stop) });
    world.finish_all();
    world.send(Event::Delivered);
    world.send(Event::PowerDelayed("apt".into()));
    world.notice(Notice { event: "second".into(), ..asked(Stop) });
    let job = world.run().steps[0].job().unwrap();
    world.send(Event::Checked { job, result: CheckResult::Undone("restarted".into()) });
    world.finish_all();
    world.send(Event::Delivered);
    assert_eq!((world.run().power(), world.started.join(" ")), (Some(PowerAction::Poweroff), "a a? a".to_owned()));
}

#[test]
fn a_power_off_that_has_waited_comes_after_a_step_added_meanwhile() {
    let ends = [Event::PowerAllowed, Event::Notice(Notice { event: "second".into(), ..asked(Stop) })];
    for (succeeds, end) in [true, false].into_iter().flat_map(|it| ends.clone().map(|end| (it, end))) {
        let mut world = blocked_with_a_new_step();
        world.send(end);
        assert_eq!((world.run().power(), world.started[3..].join(" ")), (None, "new".to_owned()));
        world.finish(succeeds);
        world.send(Event::Delivered);
        assert_eq!(world.run().power().is_some(), succeeds);
    }
}

#[test]
fn the_agents_own_power_off_takes_up_no_new_step() {
    let mut world = World::new(chain());
    world.notice(Notice { then: Some(PowerAction::Poweroff), ..asked(Stop) });
    world.finish_all();
    world.send(Event::Delivered);
    world.reconfigure(plan(vec![step("new", &[])]));
    world.send(Event::PowerAllowed);
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 1000);
    assert_eq!((world.state(), world.started.len()), (RunState::Drained, 3));
}

#[test]
fn a_dropped_step_is_still_undone_after_a_boot_and_a_new_notice() {
    let mut world = drained_then(&["a", "c"]);
    world.boot();
    world.notice(asked(Stop));
    world.finish_all();
    world.started.clear();
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.started, ["-c", "-b", "-a"]);
}

#[test]
fn a_request_that_interrupts_an_undo_gets_the_current_config() {
    let mut world = World::new(chain());
    world.notice(asked(Stop));
    world.finish_all();
    world.cancel().unwrap();
    // The step whose undo is under way moves from the last place to the first.
    world.reconfigure(plan(vec![step("c", &[]), step("new", &[0])]));
    world.started.clear();
    world.notice(asked(Stop));
    world.finish_all();
    assert_eq!((world.state(), &world.started[..]), (RunState::Drained, &["c".to_owned(), "new".to_owned()][..]));
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.started[2..], ["-new", "-c", "-b", "-a"]);
}

#[test]
fn a_step_that_is_dropped_and_put_back_is_checked_again() {
    let checked =
        |names: &[&str]| plan(names.iter().map(|name| StepRules { can_check: true, ..step(name, &[]) }).collect());
    let mut world = World::new(checked(&["a", "b"]));
    world.notice(asked(Stop));
    world.finish_all();
    for (names, checks) in [(&["a"][..], 1), (&["a", "b"], 2)] {
        world.reconfigure(checked(names));
        world.notice(asked(Stop));
        let jobs: Vec<_> = world.run().steps.iter().filter_map(|step| step.job()).collect();
        assert_eq!(jobs.len(), checks);
        jobs.into_iter().for_each(|job| world.send(Event::Checked { job, result: CheckResult::InEffect }));
    }
}

#[test]
fn a_failed_step_passes_on_its_record_to_its_new_name_and_is_still_undone() {
    let named = |name: &str| plan(vec![StepRules { digest: "same".into(), ..step(name, &[]) }]);
    let mut world = World::new(named("old"));
    world.notice(asked(Stop));
    world.finish(false);
    world.reconfigure(named("new"));
    world.notice(asked(Stop));
    assert_eq!(Vec::from_iter(world.run().steps.iter().map(|step| step.attempts)), [2, 1]);
    world.finish_all();
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.started[2..], ["-old", "-new"]);
}

#[test]
fn a_renamed_step_passes_on_its_record_after_a_skip_and_not_for_a_cancel() {
    let named = |name: &str| plan(vec![StepRules { digest: "same".into(), when: vec![Stop], ..step(name, &[]) }]);
    for is_cancelled in [false, true] {
        let mut world = World::new(named("old"));
        world.notice(asked(Stop));
        world.finish(false);
        world.notice(asked(Reboot));
        world.reconfigure(named("new"));
        if is_cancelled {
            world.cancel().unwrap();
            world.finish_all();
            assert_eq!(world.started, ["old", "-old"]);
        } else {
            world.notice(asked(Stop));
            assert_eq!(world.run().steps[0].attempts, 2);
        }
    }
}

#[test]
fn an_asker_who_comes_while_a_power_off_is_blocked_gets_a_new_step() {
    for notice in [asked(Stop), Notice::new("logind", Cause::ShutdownDelay, Stop)] {
        let mut world = blocked_with_a_new_step();
        world.notice(notice);
        assert!(world.started.contains(&"new".to_owned()));
    }
}

#[test]
fn renaming_a_step_is_no_way_past_its_undo() {
    let named = |name: &str| plan(vec![StepRules { digest: "same".into(), ..step(name, &[]) }]);
    let mut world = World::new(named("old"));
    world.notice(asked(Stop));
    world.finish_all();
    world.cancel().unwrap();
    world.wait(seconds(100));
    assert_eq!(world.state(), RunState::Failed);
    world.reconfigure(named("new"));
    world.started.clear();
    world.cancel().unwrap();
    assert_eq!(world.started, ["-old"]);
}
