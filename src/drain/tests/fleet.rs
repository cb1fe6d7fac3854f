use super::world::{World, asked, chain, seconds};
use crate::drain::{Cause, Event, Plan, SlotNews, SlotRules, SlotWish};
use crate::protocol::Kind::{Reboot, Stop, Terminate};
use crate::protocol::RunState;

impl World {
    fn in_fleet() -> Self {
        Self::new(Plan {
            fleet: Some(SlotRules { longest_wait: seconds(3600), release_when_drained: false }),
            ..chain()
        })
    }

    fn slot_news(&mut self, news: SlotNews) {
        self.send(Event::Slot { turn: self.run().slot().turn, news });
    }

    fn standing(&self) -> (RunState, SlotWish) {
        (self.state(), self.run().slot().wish)
    }
}

#[test]
fn waiting_has_its_own_limit_and_leaves_the_timeout_whole() {
    let mut world = World::in_fleet();
    world.notice(asked(Stop));
    world.wait(seconds(3000));
    world.slot_news(SlotNews::Taken);
    assert_eq!(world.report().seconds_left, 895.0);

    let mut world = World::in_fleet();
    world.notice(asked(Stop));
    world.slot_news(SlotNews::Pending("held by web-2".into()));
    world.wait(seconds(3600));
    assert_eq!(world.standing(), (RunState::TimedOut, SlotWish::Release));
    assert!(world.started.is_empty() && world.report().detail.ends_with("held by web-2"));
}

#[test]
fn a_machine_that_goes_regardless_stops_waiting_and_counts_as_down() {
    let mut world = World::in_fleet();
    world.notice_within("hook", Cause::Held, Terminate, 2000);
    world.wait(seconds(1000));
    assert_eq!(world.standing(), (RunState::Waiting, SlotWish::Wait));
    world.wait(seconds(100));
    assert_eq!(world.standing(), (RunState::Draining, SlotWish::Force));
    assert!(world.report().detail.starts_with("regardless of the fleet's limit"));
}

#[test]
fn a_slot_is_held_through_a_failure_and_a_reboot() {
    let mut world = World::in_fleet();
    world.notice(asked(Reboot));
    world.slot_news(SlotNews::Taken);
    world.finish(false);
    assert_eq!(world.standing(), (RunState::Failed, SlotWish::Held));
    world.boot();
    assert_eq!(world.standing(), (RunState::Cancelled, SlotWish::Held));
    world.finish_all();
    assert_eq!(world.standing(), (RunState::Restored, SlotWish::Release));
}

#[test]
fn a_terminate_gives_its_slot_back_before_it_says_drained() {
    let mut world = World::in_fleet();
    world.notice(asked(Terminate));
    world.slot_news(SlotNews::Taken);
    world.finish_all();
    assert_eq!(world.standing(), (RunState::Draining, SlotWish::Release));
    world.slot_news(SlotNews::Released);
    assert_eq!(world.standing(), (RunState::Drained, SlotWish::None));
}
