//! Which of a gate's requests count.

use jiff::Timestamp;

use super::world::{World, asked, chain, seconds};
use crate::drain::{Concern, InboxAction, InboxState, Ledger, MailboxTiming, Moment, Now, Snapshot, probe_answer};
use crate::protocol::{AnswerState, Facts, Kind, Request};

fn at(second: u64) -> Now {
    Now { moment: Moment::after_boot(seconds(second)), wall: Timestamp::UNIX_EPOCH + seconds(second) }
}

/// A request of a gate of 0.1.0 that is dated at second `posted`.
fn request(id: &str, posted: u64) -> Request {
    let (id, time) = (id.to_owned(), at(posted).wall);
    Request::decode(&format!(r#"{{"v":1,"id":"{id}","at":"{time}","do":"drain"}}"#)).unwrap()
}

fn is_taken(inbox: &mut InboxState, request: &Request, read: u64) -> bool {
    matches!(inbox.read(Some(request), &Snapshot::default(), at(read)), Some(InboxAction::Send(_)))
}

/// Whether such a request is acted on when it is read at second `read`.
fn counts(inbox: &mut InboxState, id: &str, posted: u64, read: u64) -> bool {
    is_taken(inbox, &request(id, posted), read)
}

fn watching(timing: MailboxTiming) -> InboxState {
    let mut inbox = InboxState::new(timing, Ledger::default());
    assert_eq!(inbox.read(None, &Snapshot::default(), at(0)), None);
    inbox
}

#[test]
fn only_a_new_request_that_arrives_while_the_agent_watches_counts() {
    let mut inbox = InboxState::new(MailboxTiming::STORE, Ledger::default());
    let counted = [("a", 10), ("a", 10), ("b", 9), ("c", 10), ("c", 11)].map(|(id, at)| counts(&mut inbox, id, at, 11));
    assert_eq!(counted, [false, false, false, true, false]);
    let replies = inbox.answers(&Snapshot::default(), true, at(11));
    let ignored = replies.iter().filter(|answer| answer.state == AnswerState::Ignored);
    assert_eq!(
        ignored.map(|answer| (&*answer.to[0], answer.after)).collect::<Vec<_>>(),
        [("a", Some(at(10).wall)), ("b", Some(at(10).wall))]
    );
}

#[test]
fn a_forgotten_id_is_still_too_old() {
    let mut inbox = watching(MailboxTiming::STORE);
    assert!((0..100).all(|second| counts(&mut inbox, &second.to_string(), second, second)));
    assert!(!counts(&mut inbox, "0", 0, 0));
}

#[test]
fn a_request_from_an_outage_or_a_cache_behind_it_is_challenged_but_not_for_ever() {
    let mut inbox = watching(MailboxTiming::METADATA);
    inbox.read_failed();
    inbox.read(None, &Snapshot::default(), at(10));
    assert_eq!([counts(&mut inbox, "a", 5, 20), counts(&mut inbox, "b", 21, 22)], [false, true]);
    let counted = ["c", "d", "e"].map(|id| {
        inbox.read_failed();
        counts(&mut inbox, id, 30, 30)
    });
    assert_eq!(counted, [false, false, true]);
}

#[test]
fn a_request_from_a_backup_is_challenged_and_a_gate_with_a_slow_clock_gets_through() {
    let mut inbox = watching(MailboxTiming::STORE);
    assert_eq!([counts(&mut inbox, "a", 100, 5000), counts(&mut inbox, "b", 101, 5001)], [false, true]);
    assert!(!counts(&mut inbox, "c", 102, 6000));
}

#[test]
fn a_post_whose_time_is_off_counts_only_if_its_gate_has_read_a_challenge() {
    for posted in [100, 9000] {
        let mut inbox = watching(MailboxTiming::STORE);
        let taken = [("a", true), ("b", false), ("c", true)]
            .map(|(id, again)| is_taken(&mut inbox, &Request { by: "a".into(), again, ..request(id, posted) }, 5000));
        assert_eq!(taken, [false, false, true]);
    }
}

#[test]
fn a_late_confirmation_counts_only_while_the_run_awaits_it_from_that_gate() {
    let taken = [("a", 126), ("a", 110), ("b", 126)].map(|(gate, limit)| {
        let mut run = Snapshot::default();
        run.challenges.push((gate.to_owned(), at(limit).moment));
        let confirmation = Request { by: "a".into(), again: true, ..request("2", 100) };
        matches!(watching(MailboxTiming::STORE).read(Some(&confirmation), &run, at(125)), Some(InboxAction::Send(_)))
    });
    assert_eq!(taken, [true, false, false]);
}

#[test]
fn the_ledger_that_the_first_release_saved_opens() {
    let ledger = serde_json::from_str(include_str!("../../../../tests/formats/requests-1.json")).unwrap();
    let mut inbox = InboxState::new(MailboxTiming::STORE, ledger);
    inbox.read(None, &Snapshot::default(), at(0));
    let later = 1 << 33;
    assert!(!counts(&mut inbox, "9f2c41d07be3a655", later, later), "it has been seen");
    assert!(!counts(&mut inbox, "older", 0, 0));
    assert!(counts(&mut inbox, "newer", later, later));
}

#[test]
fn a_probe_says_what_is_amiss_and_is_refused_if_a_drain_would_fail() {
    let mut world = World::new(chain());
    world.notice(asked(Kind::Stop));
    world.finish_all();
    let concerns = [Concern::new("not protected", false), Concern::new("no script", true)];
    let summaries = [1, 2].map(|count| probe_answer(Facts::default(), &concerns[..count], &world.snapshot()).summary());
    assert_eq!(summaries, ["ready: the machine is left drained for `stop`; not protected", "refused: no script"]);
}
