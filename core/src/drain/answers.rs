//! A run's answers to gates: one for each verdict that its askers have.

use super::progress::Progress;
use super::request::{MOST_IDS, Request};
use super::{Moment, Run, StepRules};
use crate::protocol::{Answer, AnswerState, Kind, Report, RunState, StepState};

impl Run {
    /// The answer for whoever asked last comes last, followed by a challenge to each gate that has to confirm.
    ///
    /// Askers with the same verdict share an answer. A gate asks again if the last one does not name it and it is of
    /// 0.1.0, or its mailbox has room for only one. So every post, a repeat too, has to move its answer to the end.
    pub(super) fn answers(&self, report: &Report, now: Moment) -> Vec<Answer> {
        if report.earlier_boot {
            return Vec::new();
        }
        let summary = &self.header.summary;
        let of_run = Answer { to: [&summary.called_off[..], &summary.cancels].concat(), ..Answer::of(report) };
        let mut answers = vec![of_run];
        for request in self.requests_by_last_post() {
            let verdict = request.ending().map(|ending| &ending.verdict).filter(|it| it.state != report.state);
            if verdict.is_some() && request.ids().is_empty() {
                continue;
            }
            let state = AnswerState::from(verdict.map_or(report.state, |verdict| verdict.state));
            let shared = answers.iter().position(|answer| answer.state == state).map(|index| answers.remove(index));
            let mut answer = shared.unwrap_or_else(|| Answer {
                trigger: report.trigger.clone(),
                step: verdict.map(|verdict| verdict.step.clone()).unwrap_or_default(),
                detail: verdict.map(|verdict| verdict.detail.clone()).unwrap_or_default(),
                ..Answer::new(state)
            });
            answer.kind = answer.kind.max(request.kind());
            if !self.header.withholds_pass_from(request) {
                answer.to.extend_from_slice(request.ids());
            }
            answers.push(answer);
        }
        let count = answers.len() as u64;
        for answer in &mut answers {
            self.trim_ids(&mut answer.to);
            answer.of = (count > 1).then_some(count);
            if answer.state == AnswerState::from(RunState::Drained) {
                self.describe_work(answer, now);
            } else if matches!(answer.state, AnswerState::Failed | AnswerState::TimedOut) {
                let blamed = report.steps.iter().find(|step| step.name == answer.step);
                answer.output = blamed.map(|step| step.output.clone()).unwrap_or_default();
            }
        }
        answers.extend(self.header.requests.iter().filter_map(challenge));
        answers
    }

    fn requests_by_last_post(&self) -> Vec<&Request> {
        let latest_id = self.header.summary.request.as_ref();
        let mut requests: Vec<&Request> = self.header.requests.iter().collect();
        requests.sort_by_key(|request| {
            let posted_at = request.gate.as_ref().map_or(request.arrived, |gate| gate.last_post_at);
            (posted_at, latest_id.is_some_and(|id| request.ids().contains(id)))
        });
        requests
    }

    /// Cuts `ids` to `MOST_IDS`. Each request's newest id goes last, so that one gate's posts cannot hide another's.
    fn trim_ids(&self, ids: &mut Vec<String>) {
        let is_newest = |id: &String| self.header.requests.iter().any(|request| request.ids().last() == Some(id));
        while ids.len() > MOST_IDS {
            let index = ids.iter().position(|id| !is_newest(id));
            ids.remove(index.unwrap_or_default());
        }
    }

    /// Adds to a `drained` what it does not cover and how old its work is, for a gate that finds the machine off.
    fn describe_work(&self, answer: &mut Answer, now: Moment) {
        let kind = answer.kind.unwrap_or(Kind::Unknown);
        let steps = || self.plan.steps.iter().zip(&self.steps);
        let is_lacking = |rules: &StepRules, step: &Progress| !rules.optional && step.state != StepState::Done;
        let lets_go = |request: &&Request| {
            let is_wanted = |rules: &StepRules| rules.is_wanted(kind, request.notice.teardown);
            steps().any(|(rules, step)| is_wanted(rules) && is_lacking(rules, step) && request.notice.skips(rules))
        };
        answer.skipped = self.header.requests.iter().find(lets_go).and_then(|it| it.notice.skip_step.clone());
        let others = || steps().filter(|(rules, _)| !answer.skipped.as_ref().is_some_and(|it| rules.is_named(it)));
        let teardown = others().any(|(rules, step)| {
            rules.runs_for(kind) && if rules.skip_on_teardown { is_lacking(rules, step) } else { step.eased }
        });
        let lacks =
            |lower: &Kind| others().any(|(rules, step)| rules.is_wanted(*lower, teardown) && is_lacking(rules, step));
        let lower_kinds = [Kind::Unknown, Kind::Reboot, Kind::Stop].into_iter().filter(|lower| *lower < kind);
        answer.lacks = lower_kinds.filter(lacks).collect();
        answer.teardown = teardown;
        let done = steps().filter(|(rules, step)| rules.runs_for(kind) && step.state == StepState::Done);
        answer.age = done.map(|(_, step)| now.since(step.confirmed_at).as_secs()).max();
    }
}

fn challenge(request: &Request) -> Option<Answer> {
    let newest = request.ids().last().filter(|_| request.awaits_confirmation())?;
    let detail = "ask again, to show that you are still there".to_owned();
    Some(Answer { to: vec![newest.clone()], detail, ..Answer::new(AnswerState::Ignored) })
}
