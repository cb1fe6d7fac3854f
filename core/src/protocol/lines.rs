//! Answers as lines of text: `lameduck:LENGTH:CHECKSUM JSON`.
//!
//! The form is made for a serial console, which the kernel and systemd write to as well. It serves as well for any
//! mailbox with room for a few kilobytes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::answer::ascii_json;
use super::{Answer, AnswerState, OUTPUT_LINES};

const MARK: &str = "lameduck:";
const LONGEST_JSON: usize = 600;
/// How many lines of other output may come between the two halves of a torn line.
const LONGEST_TEAR: usize = 8;
/// Printed only when a machine starts: by firmware, GRUB, the kernel, or cloud-init's first stages.
const EARLY_SIGNS_OF_BOOT: [&str; 5] = ["SeaBIOS", "BdsDxe: ", "Booting `", "Linux version ", " running 'init"];
/// Printed by cloud-init or getty, which may be after the agent's first answers.
const LATE_SIGNS_OF_BOOT: [&str; 2] = ["Cloud-init v. ", " login:"];

/// Part of a failed step's output. A gate of 0.1.0 takes it for a damaged answer, and passes over it.
#[derive(Serialize, Deserialize)]
struct OutputPart {
    /// The newest id that the failure's answer names.
    output_for: String,
    /// The number of its first line, from 0.
    from: usize,
    lines: Vec<String>,
}

/// One line for each answer. Each starts with a newline, which ends any unfinished line of other output.
pub fn encode(answers: &[Answer]) -> String {
    answers.iter().map(|answer| frame(&answer.encode(LONGEST_JSON))).collect()
}

/// The output of each failure that a gate waits for. It belongs before the answers, so that a gate that reads one has it.
pub fn encode_output(answers: &[Answer]) -> String {
    let mut text = String::new();
    for answer in answers.iter().filter(|answer| !answer.output.is_empty()) {
        let Some(id) = answer.to.last() else { continue };
        let mut part = OutputPart { output_for: id.clone(), from: 0, lines: Vec::new() };
        for (number, line) in answer.output.iter().enumerate() {
            part.lines.push(line.clone());
            if part.lines.len() > 1 && ascii_json(&part).len() > LONGEST_JSON {
                let next = part.lines.split_off(part.lines.len() - 1);
                text += &frame(&ascii_json(&part));
                (part.from, part.lines) = (number, next);
            }
            // An escaped character takes up to 12 places.
            while let (excess @ 1.., [only]) = (ascii_json(&part).len().saturating_sub(LONGEST_JSON), &mut *part.lines)
                && only.chars().count() > 1
            {
                *only = crate::text::one_line(only, only.chars().count().saturating_sub(excess.div_ceil(12)));
            }
        }
        text += &frame(&ascii_json(&part));
    }
    text
}

fn frame(json: &str) -> String {
    format!("\n{MARK}{}:{} {json}\n", json.len(), checksum(json))
}

/// Every whole answer in `text`, in the order written.
///
/// An answer counts only at the very start of a line. A step's output never gets there: the journal puts a prefix
/// before it, and in our own lines it is a JSON string.
pub fn decode(text: &str) -> Vec<Answer> {
    let mut answers: Vec<Answer> = documents(text).iter().filter_map(|json| Answer::decode(json)).collect();
    attach_output(&mut answers, text);
    answers
}

/// Gives each failure among `answers` the last output that `text` has for it. A part that was damaged is left out.
pub fn attach_output(answers: &mut [Answer], text: &str) {
    let mut failures: Vec<&mut Answer> =
        answers.iter_mut().filter(|it| matches!(it.state, AnswerState::Failed | AnswerState::TimedOut)).collect();
    if failures.is_empty() {
        return;
    }
    let mut outputs = BTreeMap::<String, (usize, Vec<String>)>::new();
    for part in documents(text).iter().filter_map(|json| serde_json::from_str::<OutputPart>(json).ok()) {
        let (last_from, lines) = outputs.entry(part.output_for).or_default();
        if part.from <= std::mem::replace(last_from, part.from) {
            lines.clear();
        }
        lines.extend(part.lines.into_iter().take(OUTPUT_LINES.saturating_sub(lines.len())));
    }
    for failure in &mut failures {
        let newest = failure.to.last().and_then(|id| outputs.get(id));
        failure.output = newest.map(|(_, lines)| lines.clone()).unwrap_or_default();
    }
}

/// The JSON of every whole line.
fn documents(text: &str) -> Vec<String> {
    let lines: Vec<&str> = text.split('\n').map(|line| line.trim_end_matches('\r')).collect();
    (0..lines.len()).filter_map(|index| first_document(&lines[index..])).collect()
}

/// The answers in the part of a console that follows a boot.
///
/// A late sign of a boot may be only a login prompt. So it ends an earlier answer that would let the machine go or make
/// a gate wait, unless that `is_vouched_for`. What has contradicted such an answer stands.
pub fn decode_boot(this_boot: &str, is_vouched_for: impl Fn(&Answer) -> bool) -> Vec<Answer> {
    let latest = since_last_of(&LATE_SIGNS_OF_BOOT, this_boot);
    let mut answers = decode(&this_boot[..this_boot.len() - latest.len()]);
    let is_ended = |it: &Answer| (it.state == AnswerState::Drained || it.is_stopping()) && !is_vouched_for(it);
    answers.drain(..answers.iter().rposition(is_ended).map_or(0, |last| last + 1));
    answers.extend(decode(latest));
    answers
}

/// Notices that a machine has started again since its agent's last answer on the console.
#[derive(Debug, Default)]
pub struct BootWatch {
    /// The last answer of any read, which a long boot may push out of the later ones.
    last_answer: Option<String>,
    has_told_boot: bool,
}

impl BootWatch {
    /// The part of `console` that follows the last boot. Returns `None`, once, for a boot that has followed the last
    /// answer of this read or of an earlier one.
    ///
    /// If the console `is_only_way` for answers, any drain has left one there, so a boot counts even if none is in sight.
    pub fn this_boot<'a>(&mut self, console: &'a str, is_only_way: bool) -> Option<&'a str> {
        let this_boot = since_last_of(&EARLY_SIGNS_OF_BOOT, console);
        let shows_boot = this_boot.len() < console.len();
        let has_followed_last_read =
            shows_boot && !self.has_told_boot && self.last_answer.as_ref().is_some_and(|it| !this_boot.contains(it));
        if let Some(last) = last_answer(console).filter(|last| Some(*last) != self.last_answer.as_deref()) {
            (self.last_answer, self.has_told_boot) = (Some(last.to_owned()), false);
        }
        if last_answer(this_boot).is_some() {
            self.has_told_boot = false;
            return (!has_followed_last_read).then_some(this_boot);
        }
        if shows_boot && (is_only_way || self.last_answer.is_some()) && !self.has_told_boot {
            self.has_told_boot = true;
            return None;
        }
        Some(this_boot)
    }
}

/// Whether other output fills the last `count` lines of `console`.
pub fn has_none_in_last(count: usize, console: &str) -> bool {
    console.split('\n').rev().take(count).take_while(|line| !line.starts_with(MARK)).count() == count
}

fn last_answer(console: &str) -> Option<&str> {
    console.lines().rfind(|line| line.starts_with(MARK))
}

fn since_last_of<'a>(signs: &[&str], console: &'a str) -> &'a str {
    let is_boot = |line: &&str| !line.starts_with(MARK) && signs.iter().any(|sign| line.contains(sign));
    let length: usize = console.split_inclusive('\n').rev().take_while(|line| !is_boot(line)).map(str::len).sum();
    &console[console.len() - length..]
}

fn first_document(lines: &[&str]) -> Option<String> {
    let (first, later) = lines.split_first()?;
    let (header, start) = first.strip_prefix(MARK)?.split_once(' ')?;
    let (length, sum) = header.split_once(':')?;
    let length = length.parse().ok().filter(|length| *length <= LONGEST_JSON)?;
    // Other output that lands in a line ends with a newline, so the rest of ours is a later line by itself.
    let joined = |rest: &str| Some(format!("{}{rest}", start.get(..usize::checked_sub(length, rest.len())?)?));
    let rests = std::iter::once("").chain(later.iter().copied().take(LONGEST_TEAR));
    rests.filter_map(joined).find(|json| checksum(json) == sum)
}

pub(super) fn checksum(json: &str) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, json.as_bytes()).as_ref()[..8])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(state: AnswerState, detail: &str) -> Answer {
        Answer { to: vec!["a1".into()], detail: detail.into(), ..Answer::new(state) }
    }

    #[test]
    fn a_line_is_found_after_a_prompt_and_with_carriage_returns() {
        let sent = [answer(AnswerState::Draining, "größe"), answer(AnswerState::Drained, "")];
        assert_eq!(decode(&format!("web-1 login: {}", encode(&sent).replace('\n', "\r\n"))), sent);
    }

    #[test]
    fn a_line_is_put_together_again_wherever_its_json_was_torn() {
        let sent = [answer(AnswerState::Drained, "all done")];
        let line = encode(&sent);
        for place in line.find('{').unwrap()..line.len() {
            let torn = format!("{}[ 12.5] eth0: link up\n[ 12.6] é\n{}", &line[..place], &line[place..]);
            assert_eq!(decode(&torn), sent, "{torn}");
        }
    }

    #[test]
    fn the_newest_output_reaches_its_failure_and_cannot_pass_for_an_answer_or_a_boot() {
        let mut output: Vec<String> = (0..48).map(|number| format!("{number}: {}", "x".repeat(number * 4))).collect();
        output.extend([encode(&[answer(AnswerState::Drained, "")]), "web-1 login: größe".into()]);
        let sent = [Answer { output, ..answer(AnswerState::Failed, "") }];
        let earlier = encode_output(&[Answer { output: vec!["🦆".repeat(200)], ..sent[0].clone() }]);
        assert!(decode(&(earlier.clone() + &encode(&sent)))[0].output[0].ends_with("🦆…"));

        let console = earlier + &encode_output(&sent) + &encode(&sent);
        assert_eq!(decode_boot(&console, |_| false), sent);
    }

    #[test]
    fn a_step_cannot_forge_a_line() {
        let forged = encode(&[answer(AnswerState::Drained, "")]);
        let quoted = decode(&encode(&[answer(AnswerState::Failed, &forged)]));
        assert_eq!(quoted.iter().map(|answer| answer.state).collect::<Vec<_>>(), [AnswerState::Failed]);
        assert_eq!(decode(&format!("[ 9.1] lameduck[312]: {}", forged.trim())), []);
        assert_eq!(decode(&format!("[ 9.1] lameduck[312]: \r{}", forged.trim())), []);
    }

    #[test]
    fn a_boot_ends_what_the_console_said_before() {
        let drained = encode(&[answer(AnswerState::Drained, "last login: never")]);
        assert_eq!(decode_boot(&format!("web-1 login: {drained}Power down\n"), |_| false).len(), 1);
        let (draining, idle) = (encode(&[answer(AnswerState::Draining, "")]), [answer(AnswerState::Idle, "")]);
        assert_eq!(decode_boot(&format!("{draining}{drained}web-1 login: "), |_| false), []);
        assert_eq!(decode_boot(&format!("{drained}{}web-1 login: ", encode(&idle)), |_| false), idle);
        assert_eq!(BootWatch::default().this_boot("SeaBIOS\n", true), None);
        for sign in ["[ 0.0] Linux version 6.1", "  Booting `Linux'", "Cloud-init v. 24.1 running 'init-local' at"] {
            let (mut watch, console) = (BootWatch::default(), format!("{drained}{sign}\nPower down"));
            assert_eq!(
                [watch.this_boot(&console, false), watch.this_boot(&console, false)],
                [None, Some("Power down")]
            );
        }
    }

    #[test]
    fn each_boot_is_told_once_even_if_the_answers_before_it_are_out_of_sight() {
        let [first, second] = ["1", "2"].map(|detail| encode(&[answer(AnswerState::Drained, detail)]));
        let (mut watch, boot) = (BootWatch::default(), "SeaBIOS\n");
        let reads = [boot, &first, "noise\n", boot, boot, &format!("{boot}{second}{boot}")];
        assert_eq!(reads.map(|it| watch.this_boot(it, false).is_none()), [false, false, false, true, false, true]);

        let (mut watch, answered) = (BootWatch::default(), format!("{first}{boot}{second}"));
        let reads = [&first, &answered, &answered];
        assert_eq!(reads.map(|it| watch.this_boot(it, true).is_none()), [false, true, false]);
    }
}
