//! The message for each verdict: what happened, and what the operator can do.

use std::time::Duration;

use lameduck_core::judge::{Goal, Grade, PowerState, Verdict};
use lameduck_core::protocol::{Answer, AnswerState};
use lameduck_core::text;

use super::{Options, Target, Then};

/// Work that is younger than this is taken to be fresh, and its age is not shown.
const FRESH: Duration = Duration::from_secs(60);

/// What the Terraform module gives as `--seen-in` if it could not find the machine.
const UNKNOWN_PLACE: &str = "unknown";

/// A verdict, ready to be acted on and shown.
#[derive(Debug, Clone, PartialEq)]
pub struct Conclusion {
    pub verdict: Verdict,
    pub grade: Grade,
    /// One line that says what happened and what to do. It does not begin with the machine's name.
    pub message: String,
    /// What is wrong with an agent that passed its probe, or what became of `--skip-step`.
    pub warning: Option<String>,
    /// Where a probe or a status found the machine, for a later gate's `Options::seen_in`.
    pub seen_in: Option<String>,
    /// What the cloud calls a machine that was asked for by its id.
    pub cloud_name: Option<String>,
    /// Whether the mailbox has taken a request, or may have.
    pub may_have_asked: bool,
    /// The last report that the gate read, whoever it was for.
    pub last_read: Option<Answer>,
}

/// What a message needs besides the verdict.
#[derive(Default)]
pub(super) struct Details<'a> {
    pub name: &'a str,
    pub place: String,
    pub causes_of_silence: &'a str,
    /// The state of the machine that keeps its agent from answering.
    pub obstacle: Option<String>,
    /// What the user calls `Options::timeout`.
    pub timeout_name: &'a str,
    pub waiting_for: &'a str,
    /// Whether a request was delivered and never answered.
    pub unanswered: bool,
    /// Whether its only posts were cut short or lost their reply.
    pub may_yet_arrive: bool,
    pub is_stopping: bool,
    pub doubts_pass: bool,
    /// Whether the gate has asked, and has read no verdict.
    pub was_draining: bool,
    pub is_bare_metal: bool,
    pub error: String,
    pub elapsed: Duration,
}

impl Conclusion {
    pub(super) fn of(verdict: Verdict, goal: Goal, options: &Options, details: &Details) -> Self {
        let grade = verdict.grade(goal, options.waivers());
        let mut message = describe(&verdict, goal, options, details);
        let skip = format!("LAMEDUCK_SKIP={}", options.skip_as(details.name));
        let advice = match (&verdict, grade) {
            _ if goal != Goal::Drain => String::new(),
            (_, Grade::Pass) | (Verdict::Skipped, _) => String::new(),
            (_, Grade::Waived) => "PROCEEDING WITHOUT A DRAIN, as asked".into(),
            (Verdict::Off(_), _) => {
                "Start it and try again, or let it go undrained with LAMEDUCK_IF_OFF=proceed".into()
            }
            (Verdict::Elsewhere(_), _) => {
                format!("Give the gate the right credentials and region. If the machine is really gone, set {skip}")
            }
            // Nothing that would let the machine go may be advised while its services are stopping.
            (Verdict::StillOn | Verdict::Stopping, _) => "Run again to go on waiting for the power-off".into(),
            _ if details.is_stopping && grade == Grade::NoVerdict => {
                "The machine may be shutting down: run again to wait for that".into()
            }
            (Verdict::Silent, _) => format!("To let it go undrained, set LAMEDUCK_IF_SILENT=proceed or {skip}"),
            (Verdict::Unreachable, _) => format!("To let it go undrained, set {skip}"),
            (Verdict::Failed(answer), _) if !matches!(answer.state, AnswerState::Failed | AnswerState::TimedOut) => {
                String::new()
            }
            _ if details.unanswered || details.may_yet_arrive => {
                "The request may still start a drain: run again to resume, or with --cancel to call it off".into()
            }
            _ => "The machine is left as it is: run again to resume, or with --cancel to put it back in service".into(),
        };
        if !advice.is_empty() {
            message = format!("{}. {advice}", message.trim_end_matches('.'));
        }
        let warning = match &verdict {
            Verdict::Ready(answer) if !answer.detail.is_empty() => Some(text::one_line(&answer.detail, 600)),
            Verdict::Drained(answer) | Verdict::DrainedAndOff(answer) => {
                options.step_to_skip(details.name).map(|step| match &answer.skipped {
                    Some(skipped) if skipped == step => format!("step `{step}` WAS LET GO, as --skip-step asked"),
                    _ => format!("--skip-step had no effect: the drain left out no step `{step}`"),
                })
            }
            Verdict::Gone if goal == Goal::Drain && details.was_draining && !details.is_stopping => {
                Some("something else DELETED THE MACHINE BEFORE IT HAD DRAINED".into())
            }
            Verdict::Failed(answer) if options.step_to_skip(details.name) == Some(&answer.step) => {
                Some("the step ran in spite of --skip-step: the agent is of 0.1.0, or another asker wants it".into())
            }
            _ => None,
        };
        Self {
            verdict,
            grade,
            message,
            warning,
            seen_in: None,
            cloud_name: None,
            may_have_asked: false,
            last_read: None,
        }
    }

    /// The machine as a person knows it: `web-1 (9f2c…)`, or else `name` alone.
    pub fn label(&self, name: &str) -> String {
        let name = text::one_line(name, 300);
        match &self.cloud_name {
            Some(known_as) if *known_as != name => format!("{} ({name})", text::one_line(known_as, 100)),
            _ => name,
        }
    }

    /// The answer that blames a step, if one has failed.
    pub fn failed_step(&self) -> Option<&Answer> {
        let is_failure = |it: &&Answer| matches!(it.state, AnswerState::Failed | AnswerState::TimedOut);
        self.verdict.answer().filter(is_failure).filter(|answer| !answer.step.is_empty())
    }

    /// The failed step's last lines, under a heading. Empty if there are none.
    pub fn output_block(&self) -> String {
        self.failed_step().map(|answer| text::output_block(&answer.step, &answer.output)).unwrap_or_default()
    }

    /// What can be done after a drain of `target` that did not pass, as lines with commands to paste.
    pub fn next_steps(&self, target: &Target) -> String {
        if !matches!(self.verdict, Verdict::Failed(_) | Verdict::Late(_) | Verdict::TimedOut | Verdict::Interrupted) {
            return String::new();
        }
        let gate = target.command();
        let mut lines =
            format!("To see its last report:\n  {gate} --status\nTo put it back in service:\n  {gate} --cancel\n");
        if let Some(answer) = self.failed_step() {
            let (step, machine) = (text::shell_word(&answer.step), text::shell_word(target.name()));
            lines += "To let that step go on this machine, run the same command again after:\n";
            lines += &if cfg!(windows) {
                let [step, machine] =
                    [&answer.step, target.name()].map(|it| text::one_line(it, 300).replace('\'', "''"));
                format!("  $env:LAMEDUCK_SKIP_STEP='{step}'; $env:LAMEDUCK_SKIP_STEP_ON='{machine}'\n")
            } else {
                format!("  export LAMEDUCK_SKIP_STEP={step} LAMEDUCK_SKIP_STEP_ON={machine}\n")
            };
        }
        lines
    }
}

fn describe(verdict: &Verdict, goal: Goal, options: &Options, details: &Details) -> String {
    let Details { place, causes_of_silence, timeout_name, waiting_for, error, .. } = details;
    let elapsed = text::duration(details.elapsed);
    let last = |answer: &Option<Answer>| match answer {
        None => "there is no report".to_owned(),
        Some(answer) => match answer.kind {
            Some(kind) => format!("its last report, for `{kind}`, is {}{}", answer.summary(), age(answer)),
            None => format!("its last report is {}", answer.summary()),
        },
    };
    let last_error = match &details.obstacle {
        Some(obstacle) => format!(" ({obstacle})"),
        None if error.is_empty() => String::new(),
        None => format!(" (last error: {error})"),
    };
    let why_silent =
        details.obstacle.as_ref().map_or(format!(". Likely causes: {causes_of_silence}"), |it| format!(": {it}"));
    match verdict {
        Verdict::Drained(answer) if details.is_bare_metal && options.then == Then::Poweroff => {
            format!(
                "drained after {elapsed}, and left running, since bare metal must not power itself off{}",
                age(answer)
            )
        }
        Verdict::Drained(answer) => format!("drained after {elapsed}, and left running{}", age(answer)),
        Verdict::DrainedAndOff(answer) => format!("drained and off after {elapsed}{}", age(answer)),
        Verdict::Gone => format!("there is no such machine in {place}"),
        Verdict::Elsewhere(asked_in) => match options.seen_in.as_deref().unwrap_or_default() {
            UNKNOWN_PLACE => format!("not found in {asked_in}, and it has never been seen there"),
            seen_in => format!("not found in {asked_in}, but it was last seen in {}", text::one_line(seen_in, 200)),
        },
        Verdict::Skipped => "SKIPPED WITHOUT A DRAIN OR A CHECK, since LAMEDUCK_SKIP or --skip names it".into(),
        Verdict::Off(answer) => {
            let gap = answer.as_ref().map(|answer| gap(answer, options)).unwrap_or_default();
            format!("the machine is off, not drained for `{}`: {}{gap}", options.kind, last(answer))
        }
        Verdict::Failed(answer) => describe_failure(goal, answer),
        Verdict::Silent => format!("no agent answered in {elapsed}{why_silent}"),
        Verdict::Late(_) if details.doubts_pass => {
            format!("the agent said `drained` around an outage, and has not answered since{last_error}")
        }
        Verdict::Late(answer) => {
            format!("the agent answered, but gave no verdict in time: {}{last_error}", last(answer))
        }
        Verdict::StillOn => format!("drained, but not off after {}{last_error}", options.off_timeout),
        Verdict::TimedOut if details.unanswered && error.is_empty() && !details.is_stopping => {
            format!("no agent answered before {timeout_name} ran out{why_silent}")
        }
        Verdict::TimedOut => format!("{timeout_name} ran out after {elapsed}, while {waiting_for}{last_error}"),
        Verdict::Stopping => format!("it was shutting down, and is not off after {elapsed}{last_error}"),
        Verdict::Unreachable => match &details.obstacle {
            Some(obstacle) => format!("no verdict: {obstacle}"),
            None if error.is_empty() => "no verdict: another writer keeps removing the request".into(),
            None => format!("no verdict: {error}"),
        },
        Verdict::Interrupted => format!("interrupted while {waiting_for}"),
        Verdict::Ready(answer) => {
            let facts = answer.facts.clone().unwrap_or_default();
            let (steps, worst) = (text::count(facts.steps, "step"), Duration::from_secs(facts.worst_case));
            let agent = text::one_line(&format!("lameduck {}, config {}", facts.version, facts.config), 80);
            format!("ready: {agent}, {steps}, worst case {}", text::duration(worst))
        }
        Verdict::Restored(Some(answer)) if !answer.detail.is_empty() => {
            format!("restored as far as it can be: {}", text::one_line(&answer.detail, 600))
        }
        Verdict::Restored(_) => "in service".into(),
        Verdict::Status(..) if goal == Goal::Locate => format!("found in {place}"),
        Verdict::Status(None, answer) => last(answer),
        Verdict::Status(Some(PowerState::On), answer) => format!("on{last_error}; {}", last(answer)),
        Verdict::Status(Some(_), answer) => format!("off; {}", last(answer)),
    }
}

/// How old the work behind a `drained` is, as the end of a message.
fn age(answer: &Answer) -> String {
    match answer.age.map(Duration::from_secs) {
        Some(age) if age > FRESH => format!(" (the work was {} old when reported)", text::duration(age)),
        _ => String::new(),
    }
}

/// Why a `drained` for another asker does not cover this one, as the end of a message.
fn gap(answer: &Answer, options: &Options) -> String {
    if !answer.is_drained_for(options.kind) {
        String::new()
    } else if answer.teardown && !options.teardown {
        ", but that was a teardown, which left out a `skip_on_teardown` step".into()
    } else if let Some(step) = &answer.skipped {
        format!(", but step `{}` was let go with --skip-step", text::one_line(step, 100))
    } else if answer.lacks.contains(&options.kind) {
        format!(", but a step for `{}` was not run", options.kind)
    } else {
        String::new()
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

#[cfg(test)]
mod tests {
    use lameduck_core::protocol::Kind;

    use super::*;

    fn conclude(verdict: Verdict, goal: Goal) -> Conclusion {
        Conclusion::of(verdict, goal, &Options::default(), &Details::default())
    }

    fn drained() -> Answer {
        Answer { kind: Some(Kind::Terminate), ..Answer::new(AnswerState::Drained) }
    }

    #[test]
    fn only_old_work_has_its_age_shown() {
        let aged = |age| Answer { age: Some(age), ..drained() };
        assert_eq!(conclude(Verdict::DrainedAndOff(aged(5)), Goal::Drain).message, "drained and off after 0s");
        assert!(conclude(Verdict::Drained(aged(7200)), Goal::Drain).message.contains("2h old"));
        assert!(conclude(Verdict::Status(None, Some(aged(7200))), Goal::Status).message.contains("2h old"));
    }

    #[test]
    fn no_advice_would_let_a_machine_go_while_it_stops() {
        let details = Details { is_stopping: true, unanswered: true, ..Details::default() };
        for verdict in
            [Verdict::StillOn, Verdict::Stopping, Verdict::Unreachable, Verdict::TimedOut, Verdict::Interrupted]
        {
            let message = Conclusion::of(verdict, Goal::Drain, &Options::default(), &details).message;
            assert!(!["LAMEDUCK_", "hold", "no agent"].iter().any(|advice| message.contains(advice)), "{message}");
        }
    }

    #[test]
    fn an_abandoned_teardown_is_named_as_the_reason() {
        let conclusion = conclude(Verdict::Off(Some(Answer { teardown: true, ..drained() })), Goal::Drain);
        assert_eq!(conclusion.grade, Grade::NoVerdict);
        assert!(conclusion.message.contains("that was a teardown"), "{}", conclusion.message);
    }
}
