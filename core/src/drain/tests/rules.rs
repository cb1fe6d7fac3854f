//! The order, deadlines, retries and failures of steps.

use super::world::{World, asked, chain, gate, plan, seconds, step};
use crate::drain::{Cause, Event, Notice, Plan, PowerAction, StepRules};
use crate::protocol::Kind::{Reboot, Stop, Terminate, Unknown};
use crate::protocol::RunState;
use crate::protocol::StepState::{Done, Failed, Pending, Running, Skipped, TimedOut};

fn chain_with(index: usize, change: impl FnOnce(&mut StepRules)) -> Plan {
    let mut plan = chain();
    change(&mut plan.steps[index]);
    plan
}

#[test]
fn steps_run_side_by_side_where_after_allows() {
    let mut world = World::new(plan(vec![step("a", &[]), step("b", &[]), step("c", &[0, 1])]));
    world.notice(asked(Stop));
    assert_eq!(world.steps(), [Running, Running, Pending]);
    world.finish(true);
    assert_eq!(world.steps(), [Done, Running, Pending]);
    world.finish_all();
    assert_eq!(world.state(), RunState::Drained);
}

#[test]
fn an_unknown_shutdown_runs_only_what_a_reboot_would() {
    let mut plan = chain();
    (plan.steps[0].when, plan.steps[1].when, plan.steps[2].when) = (vec![Stop], vec![Terminate], vec![Reboot]);
    plan.poweroff_is_final = true;
    let mut world = World::new(plan);
    world.notice_within("logind", Cause::ShutdownDelay, Unknown, 1000);
    world.finish_all();
    assert_eq!(world.started, ["c"]);
}

#[test]
fn a_known_stop_can_be_final() {
    let mut world = World::new(Plan { poweroff_is_final: true, ..chain_with(1, |step| step.when = vec![Terminate]) });
    world.notice(asked(Stop));
    world.finish_all();
    assert_eq!((world.report().kind, world.steps()), (Terminate, vec![Done; 3]));
}

#[test]
fn a_step_left_out_passes_on_its_ordering() {
    let mut world = World::new(chain_with(1, |step| step.when = vec![Terminate]));
    world.notice(asked(Stop));
    assert_eq!(world.steps(), [Running, Skipped, Pending]);
}

#[test]
fn a_second_notice_reopens_the_run_for_the_steps_that_it_adds() {
    let mut world = World::new(chain_with(1, |step| step.when = vec![Terminate]));
    world.notice(asked(Stop));
    world.finish_all();
    let first = world.report().run;
    world.wait(seconds(5000));
    world.notice(asked(Terminate));
    assert_eq!((world.state(), world.report().run), (RunState::Draining, first));
    world.finish_all();
    assert_eq!((world.state(), world.started.join(" ")), (RunState::Drained, "a c b c".into()));
}

#[test]
fn a_step_that_was_ended_for_a_withdrawn_notice_is_owed_to_the_next() {
    let mut world = World::new(chain_with(0, |step| step.when = vec![Terminate]));
    world.notice_within("spot", Cause::Removal, Terminate, 100);
    world.notice(asked(Stop));
    world.wait(seconds(50));
    world.withdraw("spot");
    world.finish_all();
    assert_eq!((world.state(), world.steps()[0]), (RunState::Drained, Skipped));
    world.notice(asked(Terminate));
    assert_eq!((world.state(), world.steps()[0]), (RunState::Draining, Running));
}

#[test]
fn the_deadline_is_the_earliest_limit_less_a_margin() {
    let mut world = World::new(chain());
    world.notice(asked(Stop));
    assert_eq!(world.report().seconds_left, 895.0);
    world.notice_within("spot", Cause::Removal, Terminate, 120);
    assert_eq!(world.report().seconds_left, 115.0);
    world.notice_within("hook", Cause::Held, Terminate, 600);
    assert_eq!(world.report().seconds_left, 115.0);
}

#[test]
fn loginds_limit_ends_with_its_delay_and_stop_limit_does_not() {
    let mut world = World::new(Plan { stop_limit: Some(seconds(300)), ..chain() });
    world.notice(asked(Stop));
    world.wait(seconds(100));
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 60);
    assert_eq!(world.report().seconds_left, 55.0);
    world.wait(seconds(10));
    world.notice_within("guard", Cause::StopPhase, Stop, 1800);
    assert_eq!(world.report().seconds_left, 285.0);
}

#[test]
fn a_failure_skips_what_follows_and_asking_again_resumes_there() {
    let mut world = World::new(chain());
    world.notice(Notice { then: Some(PowerAction::Poweroff), ..asked(Stop) });
    world.finish(true);
    world.finish(false);
    world.wait(seconds(5000));
    assert_eq!((world.state(), world.steps()), (RunState::Failed, vec![Done, Failed, Skipped]));
    world.notice(asked(Stop));
    assert_eq!(world.report().seconds_left, 895.0);
    world.finish_all();
    world.send(Event::Delivered);
    assert_eq!(world.started, ["a", "b", "b", "c"]);
    assert_eq!(world.run().power(), None, "the first request's power-off died with its failure");
}

#[test]
fn the_guard_does_not_retry_what_failed_in_the_delay() {
    let mut world = World::new(chain());
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 1000);
    world.finish(false);
    world.send(Event::Delivered);
    let reported = world.report();
    world.notice_within("guard", Cause::StopPhase, Stop, 1800);
    assert!(world.run().is_settled());
    assert_eq!(world.report(), reported, "there is nothing to report again");
    assert_eq!(world.started, ["a"]);
}

#[test]
fn a_shutdown_in_its_stop_phase_is_called_off_only_for_the_guard() {
    let mut world = World::new(chain());
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 1000);
    world.notice_within("guard", Cause::StopPhase, Stop, 1800);
    for (trigger, left) in [("logind", 2), ("guard", 0)] {
        world.send(Event::Withdraw { trigger: trigger.into(), event: String::new() });
        assert_eq!(world.snapshot().notices().count(), left);
    }
}

#[test]
fn a_withdrawal_during_a_shutdown_counts_once_that_is_cancelled() {
    let mut world = World::new(chain());
    world.notice_within("cloud", Cause::Removal, Stop, 1000);
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 1000);
    for (trigger, left) in [("cloud", 2), ("logind", 0)] {
        let event = world.snapshot().notices().find(|it| it.trigger == trigger).unwrap().event.clone();
        world.send(Event::Withdraw { trigger: trigger.into(), event });
        assert_eq!(world.snapshot().notices().count(), left);
    }
}

#[test]
fn a_reboot_in_place_of_a_final_power_off_is_undone_at_the_boot() {
    let mut world = World::new(Plan { poweroff_is_final: true, ..chain() });
    world.notice_within("guard", Cause::StopPhase, Stop, 1800);
    world.notice_within("guard", Cause::StopPhase, Reboot, 1800);
    assert_eq!(Vec::from_iter(world.snapshot().notices().map(|it| it.kind)), [Reboot]);
    assert!(!world.run().header.retired);
}

#[test]
fn retries_back_off() {
    let mut world = World::new(chain_with(0, |step| step.retries = 2));
    world.notice(asked(Stop));
    world.finish(false);
    world.wait(seconds(1));
    world.finish(false);
    world.wait(seconds(1));
    assert_eq!(world.started, ["a", "a"]);
    world.wait(seconds(1));
    world.finish(false);
    assert_eq!((world.state(), world.report().steps[0].attempts), (RunState::Failed, 3));
}

#[test]
fn a_step_that_exits_0_on_sigterm_has_timed_out() {
    let mut world = World::new(chain_with(0, |step| step.timeout = Some(seconds(10))));
    world.notice(asked(Stop));
    world.wait(seconds(11));
    world.finish(true);
    assert_eq!((world.state(), world.steps()), (RunState::TimedOut, vec![TimedOut, Skipped, Skipped]));
}

#[test]
fn an_essential_step_gets_its_time_only_if_the_machine_goes_regardless() {
    let essential = || chain_with(2, |step| (step.essential, step.timeout) = (true, Some(seconds(10))));
    let mut world = World::new(essential());
    world.notice_within("spot", Cause::Removal, Terminate, 120);
    world.wait(seconds(105));
    assert_eq!((world.steps(), world.report().seconds_left), (vec![TimedOut, Skipped, Running], 10.0));
    world.finish(true);
    assert_eq!(world.state(), RunState::TimedOut);

    let mut world = World::new(essential());
    world.notice(asked(Terminate));
    world.finish(false);
    assert_eq!(world.steps(), [Failed, Skipped, Skipped]);
}

#[test]
fn a_teardown_frees_a_run_that_waits_for_peers() {
    let mut world = World::new(chain_with(0, |step| step.skip_on_teardown = true));
    world.notice(asked(Terminate));
    world.notice(Notice { teardown: true, ..gate("g", "1", Terminate) });
    world.finish_all();
    assert_eq!((world.state(), world.steps()), (RunState::Drained, vec![Skipped, Done, Done]));
}

#[test]
fn an_abandoned_teardown_excuses_no_later_request() {
    let mut world = World::new(chain_with(1, |step| step.skip_on_teardown = true));
    world.notice(Notice { teardown: true, ..Notice::new("gate", Cause::Asked, Terminate) });
    world.finish(false);
    world.notice(asked(Terminate));
    world.finish_all();
    assert_eq!(world.steps(), [Done, Done, Done]);
}

#[test]
fn a_new_event_gets_a_try_of_its_own_and_its_shutdown_does_not() {
    let mut world = World::new(chain());
    world.notice_within("maintenance", Cause::Removal, Stop, 900);
    world.finish(false);
    world.notice_within("hook", Cause::Held, Terminate, 900);
    world.finish(false);
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 900);
    assert_eq!(world.started, ["a", "a"]);
}

#[test]
fn essential_steps_can_crowd_out_another() {
    let plan = chain_with(1, |step| (step.essential, step.timeout) = (true, Some(seconds(25))));
    let skipped = |limit| plan.crowded_out(seconds(limit)).map(|step| step.name.as_str());
    assert_eq!([skipped(30), skipped(31)], [Some("a"), None]);
    for (limit, first) in [(30, "b"), (31, "a")] {
        let mut world = World::new(plan.clone());
        world.notice_within("logind", Cause::ShutdownDelay, Stop, limit);
        assert_eq!(world.started, [first]);
    }
}

#[test]
fn the_agents_own_power_off_waits_for_the_last_report_and_adds_nothing() {
    let mut world = World::new(chain_with(1, |step| step.when = vec![Stop]));
    world.notice(Notice { then: Some(PowerAction::Poweroff), ..asked(Terminate) });
    world.finish_all();
    assert_eq!(world.run().power(), None);
    world.send(Event::Delivered);
    assert_eq!(world.run().power(), Some(PowerAction::Poweroff));
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 1000);
    assert!(world.run().is_settled());
    assert_eq!(world.started, ["a", "c"]);
}

#[test]
fn a_crash_repeats_only_the_interrupted_step() {
    let mut world = World::new(chain());
    world.notice(asked(Stop));
    world.finish(true);
    world.wait(seconds(95));
    world.crash();
    assert_eq!(world.report().seconds_left, 800.0);
    world.finish_all();
    assert_eq!(world.started, ["a", "b", "b", "c"]);
}
