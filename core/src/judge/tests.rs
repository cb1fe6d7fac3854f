//! The judge's rules, one example each.

use AnswerState::{Cancelled, Drained, Draining, Failed, Idle, Ignored, Ready, Refused, Restored, Waiting};

use super::*;
use crate::protocol::{AnswerState, Request};

pub const SETTINGS: Settings = Settings {
    goal: Goal::Drain,
    kind: Kind::Terminate,
    teardown: false,
    skip_step: None,
    only_unfinished: false,
    sees_power: true,
    console_shows_power: false,
    loses_writes: false,
    pace: Duration::from_secs(1),
    round_trip: Duration::from_secs(25),
    ack_timeout: Duration::from_secs(120),
    powers_off: true,
    off_timeout: Duration::from_secs(600),
};

/// A judge whose calls each take a second and succeed.
struct Gate {
    judge: Judge,
    now: Duration,
    seq: u64,
    power: PowerState,
}

impl Gate {
    /// Its first request has been posted.
    fn new(settings: Settings) -> Self {
        let mut gate = Self { judge: Judge::new(settings), now: Duration::ZERO, seq: 0, power: PowerState::On };
        assert!(matches!(gate.show(&[]), Next::Post(_)));
        gate
    }

    /// An answer to the newest request.
    fn answer(&mut self, state: AnswerState) -> Answer {
        Answer { to: vec![self.judge.ids().last().unwrap().clone()], ..self.for_another(state) }
    }

    fn for_another(&mut self, state: AnswerState) -> Answer {
        self.seq += 1;
        let left = matches!(state, Waiting | Draining | Cancelled).then_some(3600);
        Answer { to: vec!["other".into()], seq: self.seq, kind: Some(Kind::Terminate), left, ..Answer::new(state) }
    }

    /// Shows `answers` for a few calls. Gives the first post or verdict, or else `ReadAnswers`.
    fn show(&mut self, answers: &[Answer]) -> Next {
        for _ in 0..3 * READ_CYCLE {
            self.now += SETTINGS.pace;
            match self.judge.next(self.now) {
                Next::ReadPower => self.judge.observe(Observation::new(self.power, Timestamp::UNIX_EPOCH), self.now),
                Next::ReadRecord => self.judge.read_record(Some(Record::default()), self.now),
                Next::Erase => self.judge.erased(true),
                Next::ReadAnswers => self.judge.read(answers, self.now),
                Next::Post(action) => {
                    self.judge.request(action, format!("id{}", self.now.as_secs()), Timestamp::UNIX_EPOCH);
                    self.judge.posted(true, self.now);
                    return Next::Post(action);
                }
                done => return done,
            }
        }
        Next::ReadAnswers
    }

    fn answer_with(&mut self, states: &[AnswerState]) -> Next {
        let answers: Vec<_> = states.iter().map(|state| self.answer(*state)).collect();
        self.show(&answers)
    }

    fn disown(&mut self) -> Next {
        let idle = self.for_another(Idle);
        self.show(&[idle])
    }

    /// Repeats `round` until it gives a verdict. Gives the number of rounds too.
    fn verdict_after(&mut self, mut round: impl FnMut(&mut Self) -> Next) -> (u32, Verdict) {
        let verdict = |rounds| if let Next::Done(verdict) = round(self) { Some((rounds, verdict)) } else { None };
        (1..10_000).find_map(verdict).expect("the gate never ended")
    }
}

fn of_two(answer: Answer) -> Answer {
    Answer { of: Some(2), ..answer }
}

#[test]
fn requests_share_one_by_and_their_time_never_goes_back() {
    let mut judge = Judge::new(SETTINGS);
    let at = |second| Timestamp::from_second(second).unwrap();
    let first = judge.request(Action::Drain, "a".repeat(36), at(100));
    let second = judge.request(Action::Poweroff, "b".repeat(36), at(50));
    assert!(!first.by.is_empty() && first.by == second.by && second.at > first.at);
    assert!(second.encode().len() < Answer::SHORT);
    assert_eq!(Request::decode(&second.encode()).unwrap(), second);

    judge.read(&[Answer { to: vec![second.id], after: Some(at(900)), ..Answer::new(Ignored) }], Duration::ZERO);
    assert!(judge.request(Action::Drain, "c".into(), at(101)).at > at(900));
}

#[test]
fn a_request_is_confirmed_in_every_phase_as_often_as_asked() {
    let mut gate = Gate::new(SETTINGS);
    assert_eq!(gate.answer_with(&[Ignored]), Next::Post(Action::Drain));
    for _ in 0..50 {
        assert_eq!(gate.answer_with(&[Waiting]), Next::ReadAnswers);
        assert_eq!(gate.answer_with(&[Waiting, Ignored]), Next::Post(Action::Drain));
    }
    assert_eq!(gate.answer_with(&[Drained]), Next::Post(Action::Poweroff));
    assert_eq!(gate.answer_with(&[Ignored]), Next::Post(Action::Poweroff));
    assert_eq!(gate.answer_with(&[Drained, Ignored]), Next::Post(Action::Poweroff));
    assert_eq!(gate.answer_with(&[Drained]), Next::ReadAnswers);

    let mut gate = Gate::new(Settings { goal: Goal::Cancel, ..SETTINGS });
    assert_eq!(gate.answer_with(&[Ignored]), Next::Post(Action::Cancel));
    assert_eq!(gate.answer_with(&[Cancelled, Ignored]), Next::Post(Action::Cancel));
    assert!(matches!(gate.answer_with(&[Restored]), Next::Done(Verdict::Restored(Some(_)))));
}

#[test]
fn a_drained_that_is_read_after_an_outage_passes_only_once_the_agent_says_it_again() {
    let settings = Settings { sees_power: false, ..SETTINGS };
    let read_after_outage = |gate: &mut Gate| {
        gate.now += Duration::from_secs(40);
        let drained = [gate.answer(Drained)];
        gate.judge.read(&drained, gate.now);
        (gate.show(&drained), drained)
    };
    let mut gate = Gate::new(settings.clone());
    let (next, drained) = read_after_outage(&mut gate);
    assert_eq!(next, Next::Post(Action::Drain));
    let repeat = [Answer { seq: drained[0].seq + 1, ..drained[0].clone() }];
    assert!(matches!(gate.verdict_after(|gate| gate.show(&repeat)).1, Verdict::Late(_)) && gate.judge.doubts_pass());

    let mut gate = Gate::new(settings.clone());
    read_after_outage(&mut gate);
    assert!(matches!(gate.answer_with(&[Drained]), Next::Done(Verdict::Drained(_))));

    let mut gate = Gate::new(settings.clone());
    gate.judge.note_sleep(Duration::from_secs(30));
    assert_eq!(gate.answer_with(&[Draining]), Next::ReadAnswers);
    assert_eq!(gate.answer_with(&[Drained]), Next::Post(Action::Drain));
    assert!(matches!(gate.answer_with(&[Drained]), Next::Done(Verdict::Drained(_))));

    let always_slow = Gate::new(settings).verdict_after(|gate| read_after_outage(gate).0);
    assert!(matches!(always_slow, (3, Verdict::Drained(_))), "{always_slow:?}");
}

#[test]
fn so_does_one_behind_an_old_report_whichever_side_was_cut_off() {
    for is_gate_cut_off in [true, false] {
        let mut gate = Gate::new(Settings { sees_power: false, ..SETTINGS });
        let first = [gate.answer(Draining)];
        for _ in 0..25 {
            gate.now += SETTINGS.pace;
            if !is_gate_cut_off {
                gate.judge.read(&first, gate.now);
            }
        }
        for state in [Draining, Drained] {
            let late = [gate.answer(state)];
            gate.judge.read(&late, gate.now);
        }
        assert!(gate.judge.doubts_pass());
    }
}

#[test]
fn so_does_one_for_a_first_request_that_arrived_though_its_post_failed() {
    let judge = Judge::new(Settings { sees_power: false, ..SETTINGS });
    let mut gate = Gate { judge, now: Duration::ZERO, seq: 0, power: PowerState::On };
    gate.judge.request(Action::Drain, "first".into(), Timestamp::UNIX_EPOCH);
    gate.judge.posted(false, gate.now);
    let drained = [gate.answer(Drained)];
    gate.now += Duration::from_secs(40);
    assert_eq!(gate.show(&[]), Next::Post(Action::Drain));
    assert_eq!(gate.show(&drained), Next::Post(Action::Drain));
    assert!(matches!(gate.answer_with(&[Drained]), Next::Done(Verdict::Drained(_))));
}

#[test]
fn a_gate_that_is_only_ever_ignored_ends_at_its_ack_timeout() {
    let mut gate = Gate::new(SETTINGS);
    assert_eq!(gate.verdict_after(|gate| gate.answer_with(&[Ignored])).1, Verdict::Late(None));
    assert!(gate.now < SETTINGS.ack_timeout + SETTINGS.round_trip);
}

#[test]
fn an_agent_that_answers_only_others_is_not_silent() {
    let mut gate = Gate::new(SETTINGS);
    let old = [gate.for_another(Draining)];
    assert_eq!(gate.verdict_after(|gate| gate.show(&old)).1, Verdict::Silent);
    let mut gate = Gate::new(SETTINGS);
    assert_eq!(gate.verdict_after(Gate::disown).1, Verdict::Late(None));
}

#[test]
fn a_lost_drain_is_counted_and_a_lost_place_in_the_queue_only_after_its_deadline() {
    let lose = |state| {
        let mut gate = Gate::new(SETTINGS);
        let (rounds, verdict) = gate.verdict_after(|gate| {
            gate.answer_with(&[state]);
            gate.disown()
        });
        assert!(matches!(verdict, Verdict::Late(_)), "{verdict:?}");
        (rounds, gate.now.as_secs())
    };
    assert_eq!(lose(Draining).0, MOST_FRESH_STARTS + 1);
    assert!((3600..4000).contains(&lose(Waiting).1));
}

#[test]
fn a_gate_follows_its_own_report_of_a_set() {
    let mut gate = Gate::new(SETTINGS);
    let set = [of_two(gate.answer(Draining)), of_two(gate.for_another(Drained))];
    assert_eq!(gate.show(&set), Next::ReadAnswers);
    let set = [of_two(gate.answer(Drained)), of_two(gate.for_another(Failed))];
    assert_eq!(gate.show(&set), Next::Post(Action::Poweroff));
}

#[test]
fn an_earlier_set_does_not_speak_for_a_gate_that_the_last_leaves_out() {
    let mut gate = Gate::new(SETTINGS);
    let console = [gate.answer(Drained), gate.for_another(Draining), gate.for_another(Drained)].map(of_two);
    assert_eq!(gate.show(&console), Next::Post(Action::Drain));
}

#[test]
fn a_gate_that_another_hides_in_a_small_mailbox_asks_again_without_limit() {
    let mut gate = Gate::new(SETTINGS);
    for _ in 0..3 * MOST_FRESH_STARTS {
        gate.answer_with(&[Draining]);
        let last = of_two(gate.for_another(Drained));
        assert_eq!(gate.show(&[last]), Next::Post(Action::Drain));
    }
    assert_eq!(gate.answer_with(&[Drained]), Next::Post(Action::Poweroff));
}

#[test]
fn a_machine_that_is_found_off_passes_only_if_its_report_covers_this_gate() {
    let passes = |settings, teardown, lacks: &[Kind]| {
        let mut gate = Gate::new(settings);
        gate.power = PowerState::Off;
        let last = Answer { teardown, lacks: lacks.to_vec(), ..gate.for_another(Drained) };
        match gate.show(&[last]) {
            Next::Done(Verdict::DrainedAndOff(_)) => true,
            Next::Done(Verdict::Off(_)) => false,
            other => panic!("{other:?}"),
        }
    };
    assert!(passes(SETTINGS, false, &[Kind::Stop]));
    assert!(!passes(SETTINGS, true, &[]));
    assert!(passes(Settings { teardown: true, ..SETTINGS }, true, &[]));
    assert!(!passes(Settings { kind: Kind::Stop, ..SETTINGS }, false, &[Kind::Stop]));
}

#[test]
fn work_that_comes_undone_takes_drained_back() {
    let mut gate = Gate::new(SETTINGS);
    assert_eq!(gate.answer_with(&[Drained]), Next::Post(Action::Poweroff));
    assert_eq!(gate.answer_with(&[Draining, Refused]), Next::ReadAnswers);
    let mut cut_off = Gate { judge: gate.judge.clone(), power: PowerState::Off, ..gate };
    assert!(matches!(cut_off.answer_with(&[Draining]), Next::Done(Verdict::Off(_))));
    assert_eq!(gate.answer_with(&[Drained]), Next::Post(Action::Poweroff));
    assert!(matches!(gate.answer_with(&[Failed]), Next::Done(Verdict::Failed(_))));
}

#[test]
fn work_that_always_comes_undone_is_not_waited_for_for_ever() {
    let (_, verdict) = Gate::new(SETTINGS).verdict_after(|gate| {
        gate.answer_with(&[Drained]);
        gate.answer_with(&[Draining])
    });
    assert!(matches!(verdict, Verdict::Late(_)), "{verdict:?}");
}

#[test]
fn a_probe_passes_on_ready_and_fails_on_refused() {
    let probe = |state| Gate::new(Settings { goal: Goal::Probe, ..SETTINGS }).answer_with(&[state]);
    assert!(matches!(probe(Ready), Next::Done(Verdict::Ready(_))));
    assert!(matches!(probe(Refused), Next::Done(Verdict::Failed(_))));
}

#[test]
fn a_confirmation_that_is_not_answered_is_repeated_despite_other_reports() {
    let mut gate = Gate::new(SETTINGS);
    let (waiting, challenge) = (gate.answer(Waiting), gate.answer(Ignored));
    assert_eq!(gate.show(&[waiting.clone(), challenge]), Next::Post(Action::Drain));
    // Another gate has overwritten that post, so the agent's heartbeats name only the first.
    let posted_at = gate.now;
    for seq in 10.. {
        if gate.show(&[Answer { seq, ..waiting.clone() }]) == Next::Post(Action::Drain) {
            break;
        }
        assert!(gate.now < posted_at + 2 * SETTINGS.round_trip);
    }
}

#[test]
fn a_teardowns_note_counts_for_others_only_if_the_agent_says_that_nothing_was_left_out() {
    let gate = Gate::new(Settings { teardown: true, ..SETTINGS });
    let is_only_for_teardowns = |age| {
        let report = Answer { age, ..Answer::new(Drained) };
        gate.judge.make_note(crate::protocol::NoteStage::Off, &report, jiff::Timestamp::UNIX_EPOCH).teardown
    };
    assert!(is_only_for_teardowns(None) && !is_only_for_teardowns(Some(0)));
}

#[test]
fn a_gate_whose_pass_is_withheld_says_why_it_may_be_waiting() {
    let mut gate = Gate::new(SETTINGS);
    gate.answer_with(&[Draining]);
    let withheld = gate.for_another(Drained);
    assert_eq!(gate.show(&[withheld]), Next::Post(Action::Drain));
    assert!(gate.judge.waiting_for().contains("after a reboot"));
}
