//! How a gate can end, and what each end means.

use std::time::Duration;

use super::{Goal, Options, Policy, Power};
use crate::protocol::{Answer, AnswerState};
use crate::text;

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    /// Drained, and left running.
    Drained,
    DrainedAndOff,
    Gone,
    Skipped,
    /// Off without a drain for this kind; with its last report.
    Off(Option<Answer>),
    /// The run failed, timed out or was cancelled, or the request was refused.
    Failed(Answer),
    /// The request was delivered, the mailbox was readable, and no agent ever answered.
    Silent,
    /// An agent answered, and then gave no verdict in time; with its last answer.
    Late(Option<Answer>),
    /// Drained, and still on after `--off-timeout`.
    StillOn,
    /// `--timeout` ran out.
    TimedOut,
    /// The mailbox could not be used.
    Unreachable,
    Interrupted,
    /// The probe was answered.
    Ready(Answer),
    Restored,
    Status(Option<Power>, Option<Answer>),
}

/// Exit 0, 1 and 3.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grade {
    Pass,
    /// Passes because a flag says so, which deserves a warning.
    Waived,
    Fail,
    NoVerdict,
}

/// A verdict, ready to be acted on and shown.
#[derive(Debug, Clone, PartialEq)]
pub struct Conclusion {
    pub verdict: Verdict,
    pub grade: Grade,
    /// One line that says what happened and what to do. It does not begin with the machine's name.
    pub message: String,
}

impl Grade {
    pub fn passes(self) -> bool {
        matches!(self, Self::Pass | Self::Waived)
    }
}

/// What a message needs besides the verdict.
#[derive(Default)]
pub(super) struct Circumstances<'a> {
    pub name: &'a str,
    pub place: String,
    pub causes_of_silence: &'a str,
    pub waiting_for: String,
    pub error: String,
    pub elapsed: Duration,
}

impl Verdict {
    /// A stable word for programs.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Drained => "drained",
            Self::DrainedAndOff => "drained_and_off",
            Self::Gone => "gone",
            Self::Skipped => "skipped",
            Self::Off(_) => "off",
            Self::Failed(_) => "failed",
            Self::Silent => "silent",
            Self::Late(_) => "late",
            Self::StillOn => "still_on",
            Self::TimedOut => "timeout",
            Self::Unreachable => "unreachable",
            Self::Interrupted => "interrupted",
            Self::Ready(_) => "ready",
            Self::Restored => "restored",
            Self::Status(..) => "status",
        }
    }

    pub fn answer(&self) -> Option<&Answer> {
        match self {
            Self::Failed(answer) | Self::Ready(answer) => Some(answer),
            Self::Off(answer) | Self::Late(answer) | Self::Status(_, answer) => answer.as_ref(),
            _ => None,
        }
    }

    /// Only a drain can be waived: a probe that passed without an answer would prove nothing.
    pub fn grade(&self, goal: Goal, options: &Options) -> Grade {
        let drain = goal == Goal::Drain;
        match self {
            Self::Drained | Self::DrainedAndOff | Self::Ready(_) | Self::Restored | Self::Status(..) => Grade::Pass,
            Self::Gone if drain => Grade::Pass,
            Self::Skipped => Grade::Waived,
            Self::Off(_) if drain && options.if_off == Policy::Proceed => Grade::Waived,
            Self::Silent if drain && options.if_silent == Policy::Proceed => Grade::Waived,
            Self::Failed(_) => Grade::Fail,
            _ => Grade::NoVerdict,
        }
    }

    pub(super) fn conclude(self, goal: Goal, options: &Options, around: &Circumstances) -> Conclusion {
        let grade = self.grade(goal, options);
        let mut message = self.describe(goal, options, around);
        let skip = format!("LAMEDUCK_SKIP={}", around.name);
        let advice = match (&self, grade) {
            _ if goal != Goal::Drain => String::new(),
            (_, Grade::Pass) | (Self::Skipped, _) => String::new(),
            (_, Grade::Waived) => "PROCEEDING WITHOUT A DRAIN, as asked".into(),
            (Self::Off(_), _) => "Start it and try again, or let it go undrained with LAMEDUCK_IF_OFF=proceed".into(),
            (Self::Silent, _) => format!("To let it go undrained, set LAMEDUCK_IF_SILENT=proceed or {skip}"),
            (Self::Unreachable, _) => format!("To let it go undrained, set {skip}"),
            (Self::StillOn, _) => "Run again with a longer --off-timeout, or with --then hold".into(),
            (Self::Failed(answer), _) if !matches!(answer.state, AnswerState::Failed | AnswerState::TimedOut) => {
                String::new()
            }
            _ => "The machine is left as it is: run again to resume, or with --cancel to put it back in service".into(),
        };
        if !advice.is_empty() {
            message = format!("{}. {advice}", message.trim_end_matches('.'));
        }
        Conclusion { verdict: self, grade, message }
    }

    fn describe(&self, goal: Goal, options: &Options, around: &Circumstances) -> String {
        let Circumstances { place, causes_of_silence, waiting_for, error, .. } = around;
        let elapsed = text::duration(around.elapsed);
        let last = |answer: &Option<Answer>| match answer {
            None => "there is no report".to_owned(),
            Some(answer) => match answer.kind {
                Some(kind) => format!("its last report, for `{kind}`, is {}", answer.summary()),
                None => format!("its last report is {}", answer.summary()),
            },
        };
        let trouble = if error.is_empty() { String::new() } else { format!(" (last error: {error})") };
        match self {
            Self::Drained => format!("drained after {elapsed}, and left running"),
            Self::DrainedAndOff => format!("drained and off after {elapsed}"),
            Self::Gone => format!("there is no such machine in {place}"),
            Self::Skipped => "SKIPPED WITHOUT A DRAIN OR A CHECK, since LAMEDUCK_SKIP or --skip names it".into(),
            Self::Off(answer) => format!("the machine is off, not drained for `{}`: {}", options.kind, last(answer)),
            Self::Failed(answer) => describe_failure(goal, answer),
            Self::Silent => format!("no agent answered in {elapsed}. Likely causes: {causes_of_silence}"),
            Self::Late(answer) => format!("the agent answered, but gave no verdict in time: {}{trouble}", last(answer)),
            Self::StillOn => format!("drained, but not off after {}{trouble}", options.off_timeout),
            Self::TimedOut => format!("--timeout ran out after {elapsed}, while {waiting_for}{trouble}"),
            Self::Unreachable => format!("no verdict: {error}"),
            Self::Interrupted => format!("interrupted while {waiting_for}"),
            Self::Ready(answer) => {
                let facts = answer.facts.clone().unwrap_or_default();
                let (steps, worst) = (text::count(facts.steps, "step"), Duration::from_secs(facts.worst_case));
                let agent = text::one_line(&format!("lameduck {}, config {}", facts.version, facts.config), 80);
                format!("ready: {agent}, {steps}, worst case {}", text::duration(worst))
            }
            Self::Restored => "in service".into(),
            Self::Status(None, answer) => last(answer),
            Self::Status(Some(Power::On), answer) => format!("on; {}", last(answer)),
            Self::Status(Some(_), answer) => format!("off; {}", last(answer)),
        }
    }
}

fn describe_failure(goal: Goal, answer: &Answer) -> String {
    let what = match answer.state {
        AnswerState::Failed if goal == Goal::Cancel => "the undo failed",
        AnswerState::Failed => "the drain failed",
        AnswerState::TimedOut => "the drain timed out",
        AnswerState::Refused => "the agent refused",
        AnswerState::Cancelled | AnswerState::Restored => "the drain was cancelled",
        _ => "another drain has begun",
    };
    let step = if answer.step.is_empty() { String::new() } else { format!(" at step `{}`", answer.step) };
    let separator = if answer.detail.is_empty() { "" } else { ": " };
    text::one_line(&format!("{what}{step}{separator}{}", answer.detail), 600)
}
