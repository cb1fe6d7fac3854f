//! How a run meets the current config: when it begins, and when it is asked again after it has ended or was called off.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::header::{Delivery, Header, Origin, Outcome, Phase, Summary};
use super::progress::Progress;
use super::{DesiredSlot, Event, Moment, Notice, Now, Plan, Run, Slot, StepRules, order};
use crate::protocol::StepState;

pub(super) const GAINED_A_STEP: &str = "the config has gained a step since";

/// Where a step of a revised plan is defined, by its index there.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Run(usize),
    Config(usize),
}

/// Why a run meets the config.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    NewRun,
    Request,
    Cancel,
}

/// A config's steps, joined with what a run has done.
struct Revision {
    plan: Plan,
    steps: Vec<Progress>,
    sources: Vec<Source>,
}

impl Run {
    /// A run for `notice`, which must be its first event.
    pub(super) fn new(id: String, plan: Arc<Plan>, notice: &Notice, now: Now) -> Self {
        let anchor = (now.moment, Duration::ZERO);
        let header = Header {
            origin: Origin { id, trigger: notice.trigger.clone(), started: now.wall, anchor, in_earlier_boot: false },
            // The phase in which a notice finds nothing done, and nothing under way.
            phase: Phase::Ended { outcome: Outcome::Aborted, age: Duration::ZERO, delivery: Delivery::Done },
            requests: Vec::new(),
            summary: Summary::new(notice.kind),
            slot: Slot::starting_at(now.wall),
            retired: false,
            retired_earlier: false,
            power_begun: None,
            dismissed: Vec::new(),
            cancelled_gates: Vec::new(),
            unconfirmed: Vec::new(),
            seq: 0,
            jobs: 0,
        };
        let steps = vec![Progress::default(); plan.steps.len()];
        Self::with(plan, header, steps)
    }

    /// Takes over what `previous` left to undo, and trusts none of it as done.
    pub(super) fn inherit(&mut self, previous: &Self) -> Option<Vec<Source>> {
        let Revision { plan, steps, sources } = previous.revision(&self.plan, Purpose::NewRun)?;
        let owed = |step: Progress| Progress { began: step.began, memo: step.memo, ..Progress::default() };
        self.replace_steps(Arc::new(plan), steps.into_iter().map(owed).collect());
        let (header, earlier) = (&mut self.header, &previous.header);
        header.slot = earlier.slot;
        (header.retired, header.retired_earlier) = (earlier.retired, earlier.retired);
        header.summary.has_passed = earlier.summary.has_passed;
        header.dismissed.clone_from(&earlier.dismissed);
        header.cancelled_gates.clone_from(&earlier.cancelled_gates);
        header.unconfirmed.clone_from(&earlier.unconfirmed);
        header.seq = earlier.seq;
        header.jobs = earlier.jobs;
        Some(sources)
    }

    /// Takes up `config` if `event` asks something new of a run that has ended or is being called off, or ends the wait
    /// of its power action. To be called before each event.
    pub(super) fn revise_for(&mut self, event: &Event, config: &Plan, now: Moment) -> Option<Vec<Source>> {
        let is_at_rest = self.header.phase.outcome().is_some_and(|outcome| outcome != Outcome::Restored);
        let is_called_off = matches!(self.header.phase, Phase::Undoing | Phase::Aborting);
        let asks = match event {
            Event::Notice(notice) => is_called_off || (is_at_rest && self.is_new_request(notice, now)),
            Event::Cancel { .. } => is_at_rest,
            Event::PowerAllowed => self.power().is_some(),
            _ => false,
        };
        if !asks || self.is_past_recall() {
            return None;
        }
        let purpose = if matches!(event, Event::Cancel { .. }) { Purpose::Cancel } else { Purpose::Request };
        let Revision { plan, steps, sources } = self.revision(config, purpose)?;
        if plan != *self.plan {
            self.replace_steps(Arc::new(plan), steps);
            // A revoked verdict loses its power action, so `end_power_delay` revokes them once it has taken that over.
            if let Event::Notice(notice) = event {
                self.supersede(notice);
                self.end_power_delay(now);
            }
            if *event != Event::PowerAllowed {
                self.revoke_verdicts(GAINED_A_STEP);
            }
        }
        Some(sources)
    }

    /// Joins `config` with the run's progress, matching steps by name. An unfinished step that is only renamed
    /// passes on its record, which may be all that shows a failure. It stays for its undo too, which may use its name.
    ///
    /// Within a run, a finished step keeps its definition until a cancel reaches it, so that its undo and its
    /// check match what it did.
    ///
    /// A step that the config has dropped stays for its undo alone, unless that has failed: dropping it is the way
    /// out of an undo that cannot work. Within a run, it also stays while it has a job to end.
    fn revision(&self, config: &Plan, purpose: Purpose) -> Option<Revision> {
        let keep_done = purpose != Purpose::NewRun;
        // Distinct ranks keep the order of the undo when the order of the plan changes.
        let mut progress = self.steps.clone();
        for (rank, index) in (1..).zip(self.undo_stack()) {
            progress[index].began = Some(rank);
        }
        let is_in_effect = |step: &Progress| step.state == StepState::Done && step.began.is_some();
        let mut earlier: HashMap<&str, usize> = self.plan.steps.iter().map(|rules| &*rules.name).zip(0..).collect();
        let (mut rules, mut steps, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        let namesakes: Vec<Option<usize>> = config.steps.iter().map(|new| earlier.remove(&*new.name)).collect();
        let is_unfinished = |old: &usize| {
            let step = &progress[*old];
            purpose != Purpose::Cancel && step.began.is_some() && step.is_idle() && !is_in_effect(step)
        };
        let mut unfinished: Vec<usize> = earlier.values().copied().filter(is_unfinished).collect();
        unfinished.sort_unstable();
        for (index, (new, namesake)) in config.steps.iter().zip(namesakes).enumerate() {
            let old = namesake.or_else(|| {
                let is_same = |old: &usize| !new.digest.is_empty() && self.plan.steps[*old].digest == new.digest;
                Some(unfinished.remove(unfinished.iter().position(is_same)?))
            });
            let done = old.filter(|&old| keep_done && is_in_effect(&progress[old]));
            let &StepRules {
                has_undo, lasting, eased_by_teardown, repeats_after_teardown, conditional, can_check, ..
            } = done.map_or(new, |old| &self.plan.steps[old]);
            let kept = StepRules { has_undo, lasting, conditional, can_check, ..new.clone() };
            rules.push(StepRules { eased_by_teardown, repeats_after_teardown, ..kept });
            let unstarted = Progress { state: StepState::Skipped, ..Progress::default() };
            steps.push(old.map_or(unstarted, |old| progress[old].clone()));
            sources.push(done.map_or(Source::Config(index), Source::Run));
        }
        for (index, (old, step)) in self.plan.steps.iter().zip(progress).enumerate() {
            let undo_has_failed = step.undo_until.is_some() && step.is_idle();
            let is_only_renamed = || !old.digest.is_empty() && config.steps.iter().any(|new| new.digest == old.digest);
            let is_owed = old.has_undo && step.began.is_some() && (!undo_has_failed || is_only_renamed());
            if earlier.contains_key(&*old.name) && (is_owed || (keep_done && step.job().is_some())) {
                let (after, when) = (Vec::new(), Vec::new());
                rules.push(StepRules { after, when, optional: false, max_age: None, ..old.clone() });
                steps.push(step);
                sources.push(Source::Run(index));
            }
        }
        let has_slot = matches!(self.header.slot.desired, DesiredSlot::Held | DesiredSlot::Force);
        let fleet = if has_slot { config.fleet.or(self.plan.fleet) } else { config.fleet };
        let plan = Plan { order: order(&rules).ok()?, steps: rules, fleet, ..*config };
        Some(Revision { plan, steps, sources })
    }
}
