//! What a cancel, a withdrawal or a boot undoes, and in which order.

use super::world::{World, asked, chain, gate, seconds};
use crate::drain::{Cause, Event, Refusal};
use crate::protocol::Kind::{Reboot, Stop, Terminate};
use crate::protocol::RunState;
use crate::protocol::StepState::{Done, Failed, Skipped, Undone};

fn drained(kind: crate::protocol::Kind) -> World {
    let mut world = World::new(chain());
    world.notice(asked(kind));
    world.finish_all();
    world.started.clear();
    world
}

#[test]
fn cancel_ends_the_running_step_and_undoes_what_began() {
    let mut world = World::new(chain());
    world.notice(asked(Stop));
    world.finish(true);
    world.cancel().unwrap();
    assert_eq!((world.state(), world.started.len()), (RunState::Cancelled, 2));
    world.finish_all();
    assert_eq!(world.started, ["a", "b", "-b", "-a"]);
    assert_eq!((world.state(), world.steps()), (RunState::Restored, vec![Undone, Undone, Skipped]));
}

#[test]
fn cancel_is_refused_once_shutdown_has_begun() {
    let mut world = World::new(chain());
    world.notice_within("logind", Cause::ShutdownDelay, Stop, 1000);
    assert_eq!(world.cancel(), Err(Refusal::ShuttingDown));
}

#[test]
fn a_run_is_undone_when_its_last_notice_is_withdrawn() {
    let mut world = World::new(chain());
    world.notice_within("azure", Cause::Held, Reboot, 900);
    world.notice_within("logind", Cause::ShutdownDelay, Reboot, 1000);
    world.withdraw("logind");
    assert_eq!(world.state(), RunState::Draining);
    world.withdraw("azure");
    world.finish_all();
    assert_eq!(world.state(), RunState::Restored);
}

#[test]
fn a_notice_interrupts_an_undo_and_reruns_what_it_touched() {
    let mut world = drained(Stop);
    world.cancel().unwrap();
    world.finish(true);
    world.notice(asked(Stop));
    world.finish_all();
    assert_eq!(world.started, ["-c", "-b", "b", "c"]);
    assert_eq!(world.state(), RunState::Drained);
}

#[test]
fn a_boot_undoes_in_reverse_and_retries_while_services_come_up() {
    let mut world = drained(Reboot);
    world.boot();
    world.finish(false);
    world.wait(seconds(1));
    world.finish_all();
    assert_eq!(world.started, ["-c", "-c", "-b", "-a"]);
    assert_eq!(world.state(), RunState::Restored);
}

#[test]
fn an_undo_that_keeps_failing_stops_there_until_asked_again() {
    let mut world = drained(Stop);
    world.cancel().unwrap();
    while world.state() == RunState::Cancelled {
        world.finish(false);
        while world.jobs.is_empty() && world.state() == RunState::Cancelled {
            world.wait(seconds(1));
        }
    }
    assert_eq!((world.state(), world.steps()), (RunState::Failed, vec![Done, Done, Failed]));
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.state(), RunState::Restored);
}

#[test]
fn after_a_boot_a_terminate_run_is_neither_undone_nor_trusted() {
    let mut world = drained(Terminate);
    world.boot();
    assert!(world.started.is_empty() && world.report().earlier_boot);
    world.notice(asked(Terminate));
    world.finish(true);
    world.finish(false);
    assert_eq!(world.started, ["a", "b"]);
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.started[2..], ["-c", "-b", "-a"], "what the earlier run did is undone too");
}

#[test]
fn a_step_that_starts_late_waits_for_its_follower_and_is_undone_after_it() {
    let mut plan = chain();
    plan.steps[1].when = vec![Stop];
    let mut world = World::new(plan);
    world.notice(asked(Reboot));
    world.finish(true);
    world.notice(asked(Stop));
    assert_eq!(world.started, ["a", "c"]);
    world.finish_all();
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.started, ["a", "c", "b", "c", "-c", "-b", "-a"]);
}

#[test]
fn a_cancel_says_what_has_no_undo_and_a_later_drain_repeats_that() {
    let mut plan = chain();
    (plan.steps[1].has_undo, plan.steps[1].lasting, plan.steps[2].has_undo) = (false, true, false);
    let mut world = World::new(plan);
    world.notice(asked(Stop));
    world.finish_all();
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!((world.state(), world.steps()), (RunState::Restored, vec![Undone, Done, Undone]));
    assert_eq!(world.report().detail, "b has no undo, and stays done");
    world.notice(asked(Stop));
    world.finish_all();
    assert_eq!(world.started[3..], ["-a", "a", "b", "c"]);
}

#[test]
fn an_undo_keeps_why_the_drain_failed() {
    let mut world = World::new(chain());
    world.notice(asked(Stop));
    world.send(Event::Ended { job: world.jobs[0], succeeded: false, detail: "no quorum".into() });
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.report().summary(), "restored (the drain had failed: a: no quorum)");
}

#[test]
fn a_terminate_that_came_to_nothing_does_not_keep_a_rebooted_machine_out() {
    let mut world = World::new(chain());
    world.notice(gate("g", "1", Terminate));
    world.finish(false);
    world.notice(asked(Reboot));
    world.finish_all();
    world.boot();
    world.finish_all();
    assert_eq!(world.state(), RunState::Restored);
}

#[test]
fn a_gate_whose_drain_was_cancelled_cannot_begin_another() {
    let mut world = World::new(chain());
    world.notice(gate("g", "1", Stop));
    world.cancel().unwrap();
    world.finish_all();
    assert_eq!(world.try_send(Event::Notice(gate("g", "2", Stop))), Err(Refusal::Cancelled));
    world.notice(gate("h", "3", Stop));
    assert_eq!(world.state(), RunState::Draining);
    assert_eq!(world.try_send(Event::Notice(gate("g", "4", Stop))), Err(Refusal::Cancelled));
}
