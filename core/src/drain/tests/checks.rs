//! Done is checked again when a new asker comes.

use super::world::{World, asked, chain, gate, seconds};
use crate::drain::CheckResult::{self, InEffect};
use crate::drain::{Cause, Event, Notice, Plan, PowerAction};
use crate::protocol::Kind::{Stop, Terminate, Unknown};
use crate::protocol::{AnswerState, RunState};

fn silent() -> CheckResult {
    CheckResult::Silent("connection refused".into())
}

fn undone() -> CheckResult {
    CheckResult::Undone("it is back".into())
}

/// Drained by `a`, `b` and `c`, of which `b` cannot check.
fn drained_with(change: impl FnOnce(&mut Plan)) -> World {
    let mut plan = chain();
    (plan.steps[0].can_check, plan.steps[2].can_check) = (true, true);
    change(&mut plan);
    let mut world = World::new(plan);
    world.notice(asked(Stop));
    world.finish_all();
    world.wait(seconds(3600));
    world.started.clear();
    world
}

#[test]
fn what_has_come_undone_runs_again_with_what_follows_it() {
    for (results, repeated) in [
        ([InEffect, InEffect], ""),
        ([InEffect, undone()], "c"),
        ([undone(), InEffect], "a b c"),
        // A later step has stopped the service.
        ([silent(), InEffect], ""),
        // None has.
        ([InEffect, silent()], "c"),
    ] {
        let mut world = drained_with(|_| {});
        world.notice(gate("g", "1", Stop));
        assert_eq!(world.state(), RunState::Draining);
        world.end_checks(&results);
        world.finish_all();
        assert_eq!((world.state(), world.started[2..].join(" ")), (RunState::Drained, repeated.into()), "{results:?}");
    }
}

#[test]
fn silence_is_not_excused_by_a_step_that_has_come_undone_or_only_waits() {
    let mut world = drained_with(|plan| plan.steps[1].has_undo = false);
    world.notice(asked(Stop));
    world.end_checks(&[silent(), undone()]);
    world.finish_all();
    assert_eq!(world.started[2..], ["a", "b", "c"]);
}

#[test]
fn a_step_past_its_age_runs_again() {
    for (age, started) in [(3601, "a? c?"), (3600, "a? c? b c")] {
        let mut world = drained_with(|plan| plan.steps[1].max_age = Some(seconds(age)));
        world.notice(asked(Stop));
        world.end_checks(&[InEffect, InEffect]);
        world.finish_all();
        assert_eq!(world.started.join(" "), started);
    }
}

#[test]
fn a_check_that_hangs_counts_as_undone_and_leaves_time_for_the_steps() {
    let mut world = drained_with(|_| {});
    world.notice_within("spot", Cause::Removal, Terminate, 30);
    world.wait(seconds(14));
    assert_eq!(world.started, ["a?", "c?", "a"]);
}

#[test]
fn an_asker_who_comes_during_a_check_gets_a_check_of_its_own() {
    let mut world = drained_with(|plan| plan.steps[2].can_check = false);
    world.notice(gate("g", "1", Stop));
    world.notice(gate("h", "2", Stop));
    world.end_checks(&[InEffect]);
    assert_eq!((world.state(), world.started.join(" ")), (RunState::Draining, "a? a?".into()));
}

#[test]
fn a_gates_own_power_off_and_the_shutdown_that_follows_check_nothing() {
    let mut world = drained_with(|_| {});
    world.notice(gate("g", "1", Stop));
    world.end_checks(&[InEffect, InEffect]);
    assert_eq!(world.snapshot().answers[0].age, Some(3600), "b has not been looked at since it ran");
    world.send(Event::Delivered);
    world.send(Event::PowerOffFor(gate("g", "2", Stop)));
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 1000);
    world.notice_within("guard", Cause::StopPhase, Stop, 1000);
    assert!(world.run().is_settled() && world.started.len() == 2);
}

#[test]
fn a_shutdown_does_not_wait_for_a_gate_whose_checks_were_slow() {
    let mut world = drained_with(|_| {});
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 60);
    world.end_checks(&[InEffect, InEffect]);
    world.notice(gate("late", "1", Terminate));
    world.wait(seconds(6));
    world.end_checks(&[InEffect, undone()]);
    world.wait(seconds(50));
    assert!(world.snapshot().has_settled_for("logind"));
}

#[test]
fn silence_is_not_excused_by_a_step_that_was_not_needed() {
    let mut world = drained_with(|plan| plan.steps[1].has_undo = false);
    world.notice(asked(Stop));
    world.end_checks(&[silent(), CheckResult::NotNeeded]);
    world.finish_all();
    assert_eq!(world.started[2..], ["a", "b", "c"]);
}

#[test]
fn no_step_starts_for_a_gate_that_left_during_the_checks() {
    let mut world = drained_with(|_| {});
    world.notice(gate("g", "1", Stop));
    world.send(Event::MailboxEmptied);
    world.end_checks(&[InEffect, undone()]);
    world.wait(seconds(600));
    assert_eq!(world.started, ["a?", "c?"]);
}

#[test]
fn a_command_that_began_for_a_teardown_runs_again_for_an_ordinary_request() {
    for has_ended in [false, true] {
        let mut plan = chain();
        (plan.steps[0].eased_by_teardown, plan.steps[0].repeats_after_teardown) = (true, true);
        let mut world = World::new(plan);
        world.notice(Notice { teardown: true, ..gate("t", "1", Stop) });
        if has_ended {
            world.finish_all();
        }
        world.notice(gate("g", "2", Stop));
        world.finish_all();
        let runs = world.started.iter().filter(|name| *name == "a").count();
        assert_eq!((world.state(), runs), (RunState::Drained, 2), "{has_ended}");
    }
}

#[test]
fn silence_is_not_excused_by_a_step_that_may_have_failed_in_its_only_if() {
    let mut plan = chain();
    (plan.steps[0].can_check, plan.steps[1].conditional) = (true, true);
    let mut world = World::new(plan);
    world.notice(asked(Stop));
    world.finish(true);
    world.finish(false);
    world.notice(asked(Stop));
    world.end_checks(&[silent()]);
    assert_eq!(world.started, ["a", "b", "a?", "a"]);
}

#[test]
fn steps_that_ran_ahead_of_a_late_one_run_again_unless_their_service_is_stopped() {
    for (result, late_succeeds, repeated) in
        [(InEffect, true, "a b c"), (InEffect, false, "a b c"), (silent(), true, "a c")]
    {
        let mut world = drained_with(|plan| {
            plan.steps[0].when = vec![Terminate];
            plan.steps[0].optional = true;
            plan.steps[1].can_check = true;
        });
        world.notice(asked(Terminate));
        world.end_checks(&[result, InEffect]);
        world.finish(late_succeeds);
        world.finish_all();
        assert_eq!((world.state(), world.started[2..].join(" ")), (RunState::Drained, repeated.into()));
    }
}

#[test]
fn a_step_that_ran_ahead_of_a_late_one_runs_again_once_it_is_wanted() {
    let mut world = drained_with(|plan| {
        plan.steps.iter_mut().for_each(|step| step.can_check = false);
        plan.steps[1].when = vec![Terminate];
        plan.steps[2].when = vec![Stop];
    });
    for kind in [Terminate, Stop] {
        world.notice(asked(kind));
        world.finish_all();
    }
    assert_eq!((world.state(), world.started.join(" ")), (RunState::Drained, "b c".into()));
}

#[test]
fn a_late_step_makes_way_for_an_essential_one_that_has_to_run_again() {
    let mut world = drained_with(|plan| {
        plan.steps.iter_mut().for_each(|step| step.can_check = false);
        plan.steps[1].when = vec![Terminate];
        (plan.steps[2].essential, plan.steps[2].timeout) = (true, Some(seconds(30)));
    });
    world.notice_within("cloud", Cause::Removal, Terminate, 100);
    world.wait(seconds(70));
    assert_eq!(world.started, ["b", "c"]);
}

#[test]
fn an_optional_step_that_failed_gets_another_try_after_a_late_one() {
    let mut plan = chain();
    (plan.steps[0].when, plan.steps[1].optional) = (vec![Terminate], true);
    plan.steps[0].name = "a (terminate)".into();
    let mut world = World::new(plan);
    world.notice(asked(Stop));
    world.finish(false);
    world.finish_all();
    world.notice(asked(Terminate));
    world.finish_all();
    assert_eq!(world.started, ["b", "c", "a (terminate)", "b", "c"]);
}

#[test]
fn a_step_is_not_retried_once_a_late_one_before_it_has_failed() {
    let mut plan = chain();
    (plan.steps[0].when, plan.steps[1].retries) = (vec![Terminate], 1);
    let mut world = World::new(plan);
    world.notice(asked(Stop));
    world.finish(false);
    world.notice(asked(Terminate));
    world.finish(false);
    world.wait(seconds(60));
    assert_eq!((world.state(), world.started.join(" ")), (RunState::Failed, "b a".into()));
}

#[test]
fn an_essential_step_cuts_its_pause_short_for_a_removal() {
    let mut plan = chain();
    (plan.steps[0].essential, plan.steps[0].timeout) = (true, Some(seconds(3)));
    (plan.steps[0].retries, plan.steps[0].retry_delay) = (1, seconds(50));
    let mut world = World::new(plan);
    world.notice(asked(Stop));
    world.finish(false);
    world.notice_within("cloud", Cause::Removal, Stop, 14);
    assert_eq!(world.started, ["a", "a"]);
}

#[test]
fn a_shutdown_of_unknown_kind_keeps_time_for_an_essential_step_of_a_stop() {
    let mut plan = chain();
    (plan.steps[2].essential, plan.steps[2].timeout, plan.steps[2].when) = (true, Some(seconds(30)), vec![Stop]);
    let mut world = World::new(plan);
    world.notice_within("logind", Cause::ShutdownDelay, Unknown, 100);
    world.wait(seconds(70));
    assert_eq!(world.state(), RunState::TimedOut);
    world.notice(Notice::new("guard", Cause::StopPhase, Stop));
    assert_eq!(world.started.last().unwrap(), "c");
}

fn passed_for_a_gate() -> World {
    let mut plan = chain();
    plan.steps[0].can_check = true;
    let mut world = World::new(plan);
    world.notice(gate("g", "1", Stop));
    world.finish_all();
    world
}

/// Drained for a gate whose power-off has had to wait.
fn kept_waiting() -> World {
    let mut world = drained_with(|_| {});
    world.notice(gate("g", "1", Stop));
    world.end_checks(&[InEffect, InEffect]);
    world.send(Event::PowerOffFor(gate("g", "2", Stop)));
    world.send(Event::Delivered);
    world.send(Event::PowerDelayed("apt".into()));
    world.started.clear();
    world
}

#[test]
fn a_power_off_that_has_waited_comes_after_checks_and_any_repair() {
    for (result, succeeds, repeated) in [(InEffect, true, ""), (undone(), true, "c"), (undone(), false, "c")] {
        let mut world = kept_waiting();
        world.send(Event::PowerAllowed);
        assert_eq!(world.run().power(), None);
        world.end_checks(&[InEffect, result]);
        if !repeated.is_empty() {
            assert!(world.answers().iter().all(|(_, state)| *state != AnswerState::Drained));
            world.finish(succeeds);
        }
        world.send(Event::Delivered);
        world.send(Event::PowerAllowed);
        assert_eq!((world.started[2..].join(" "), world.run().power().is_some()), (repeated.to_owned(), succeeds));
    }
}

#[test]
fn a_restarted_agent_takes_up_that_wait_only_within_the_timeout() {
    for is_late in [false, true] {
        let mut world = kept_waiting();
        let timeout = world.run().plan.timeout;
        world.wait(if is_late { timeout + seconds(1) } else { timeout - seconds(1) });
        world.crash();
        assert_eq!(world.run().power().is_none(), is_late);
    }
}

#[test]
fn that_wait_ends_at_the_timeout_whichever_agent_began_it() {
    let mut world = kept_waiting();
    world.wait(world.run().plan.timeout + seconds(1));
    world.send(Event::PowerDelayed("apt".into()));
    assert_eq!(world.run().power(), None);
}

#[test]
fn a_cancelled_shutdown_does_not_bring_back_a_power_off_that_is_overdue() {
    let mut world = kept_waiting();
    world.notice(Notice::new("logind", Cause::ShutdownDelay, Stop));
    world.end_checks(&[InEffect, InEffect]);
    world.send(Event::Delivered);
    world.wait(world.run().plan.timeout + seconds(1));
    world.withdraw("logind");
    assert_eq!(world.run().power(), None);
}

#[test]
fn a_gate_that_asks_again_and_leaves_in_the_checks_leaves_its_pass() {
    let mut world = passed_for_a_gate();
    world.wait(seconds(16));
    world.notice(gate("g", "2", Stop));
    assert_eq!(world.state(), RunState::Draining);
    world.send(Event::MailboxEmptied);
    world.wait(seconds(20));
    assert_eq!(world.state(), RunState::Drained);
}

#[test]
fn a_power_off_that_is_asked_for_a_minute_after_the_pass_comes_after_checks() {
    for (delay, state) in [(59, RunState::Drained), (61, RunState::Draining)] {
        let mut world = passed_for_a_gate();
        world.wait(seconds(delay));
        world.send(Event::PowerOffFor(gate("g", "2", Stop)));
        assert_eq!(world.state(), state);
    }
}

#[test]
fn a_shutdown_during_that_wait_is_not_the_agents_own() {
    let mut world = kept_waiting();
    world.notice(Notice::new("logind", Cause::ShutdownDelay, Stop));
    world.end_checks(&[InEffect, undone()]);
    assert_eq!(world.started, ["a?", "c?", "c"]);
}

#[test]
fn a_reboot_that_systemd_is_being_asked_for_withholds_a_pass_and_refuses_a_cancel() {
    let mut world = drained_with(|_| {});
    world.notice(Notice { then: Some(PowerAction::Reboot), ..asked(Stop) });
    world.end_checks(&[InEffect, InEffect]);
    world.send(Event::Delivered);
    world.send(Event::PowerAllowed);
    world.notice(gate("g", "1", Stop));
    world.end_checks(&[InEffect, InEffect]);
    let passed = |ids: &str| vec![(ids.to_owned(), AnswerState::Drained)];
    assert_eq!((world.answers(), world.run().power()), (passed(""), Some(PowerAction::Reboot)));
    assert!(world.run().is_past_recall());

    world.send(Event::PowerDelayed("logind refused".into()));
    assert_eq!((world.answers(), world.run().power()), (passed("1"), None));
}
