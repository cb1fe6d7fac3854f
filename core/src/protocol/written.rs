//! When an answer was written. A tag or a metadata key outlives the boot that it describes, and a console does not.

use jiff::Timestamp;

use super::{Answer, AnswerState, LONGEST_STOP};

/// The key that has this time, beside `Answer::KEY`.
pub const KEY: &str = "lameduck.written";

/// The value for `KEY`. `now` is by the machine's clock.
pub fn encode(now: Timestamp) -> String {
    format!("{now:.0}")
}

/// Whether the machine has not started again since `written`. If either time is unknown, it may have.
pub fn is_since(written: Option<&str>, start: Option<Timestamp>) -> bool {
    let written = written.and_then(|time| time.parse::<Timestamp>().ok());
    matches!((written, start), (Some(written), Some(start)) if written >= start)
}

/// Whether `answer` is a `drained` that may be from before the machine's last start. A gate that kept it could pass on it
/// later.
pub fn may_be_old_pass(answer: &Answer, written: Option<&str>, start: Option<Timestamp>) -> bool {
    answer.state == AnswerState::Drained && !is_since(written, start)
}

/// `answer`, without any sign of a shutdown that must be over by `now`. The cloud does not see a guest's own reboot.
pub fn without_old_shutdown(answer: Answer, written: Option<&str>, now: Timestamp) -> Answer {
    let is_recent = is_since(written, now.checked_sub(LONGEST_STOP).ok());
    if is_recent || !answer.is_stopping() {
        answer
    } else {
        Answer { stopping: false, trigger: String::new(), ..answer }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_known_times_in_order_vouch_for_an_answer() {
        let (written, epoch) = (encode(Timestamp::constant(1_900_000_000, 0)), Some(Timestamp::UNIX_EPOCH));
        assert!(is_since(Some(&written), epoch));
        assert!(!is_since(Some(&written), Some(Timestamp::MAX)));
        assert!(!is_since(Some(&written), None));
        assert!(!is_since(Some("soon"), epoch));
    }
}
