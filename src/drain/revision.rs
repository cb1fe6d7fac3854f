//! A run that has ended takes up a changed config when it is asked again, so that a correction counts.

use std::collections::HashMap;
use std::sync::Arc;

use super::head::Phase;
use super::progress::Progress;
use super::{Cause, Event, Plan, Run, SlotWish, StepRules, order};
use crate::protocol::StepState;

/// Where a step of a revised plan is defined, by its index there.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Run(usize),
    Config(usize),
}

impl Run {
    /// To be called before each event. Steps are matched by name.
    ///
    /// One that is done keeps its definition, so that its undo matches what it did. One that the config has dropped
    /// stays for its undo alone, unless that has been given up: dropping it is the way out of an undo that cannot work.
    pub fn revise_for(&mut self, event: &Event, config: &Plan) -> Option<Vec<Origin>> {
        if !self.is_asked_again(event) {
            return None;
        }
        let mut earlier: HashMap<&str, usize> = self.plan.steps.iter().map(|rules| &*rules.name).zip(0..).collect();
        let (mut rules, mut steps, mut origins) = (Vec::new(), Vec::new(), Vec::new());
        for (index, new) in config.steps.iter().enumerate() {
            let old = earlier.remove(&*new.name);
            let done = old.filter(|&old| self.steps[old].state == StepState::Done);
            let unstarted = Progress { state: StepState::Skipped, ..Progress::default() };
            rules.push(StepRules { has_undo: done.map_or(new, |old| &self.plan.steps[old]).has_undo, ..new.clone() });
            steps.push(old.map_or(unstarted, |old| self.steps[old].clone()));
            origins.push(done.map_or(Origin::Config(index), Origin::Run));
        }
        for (index, (old, step)) in self.plan.steps.iter().zip(&self.steps).enumerate() {
            if earlier.contains_key(&*old.name) && old.has_undo && step.began.is_some() && step.undo_until.is_none() {
                rules.push(StepRules { after: Vec::new(), when: Vec::new(), optional: false, ..old.clone() });
                steps.push(step.clone());
                origins.push(Origin::Run(index));
            }
        }
        let has_slot = matches!(self.head.slot.wish, SlotWish::Held | SlotWish::Force);
        let fleet = config.fleet.or(self.plan.fleet.filter(|_| has_slot));
        let plan = Plan { order: order(&rules).ok()?, steps: rules, fleet, ..*config };
        if plan != *self.plan {
            self.replace_steps(Arc::new(plan), steps);
        }
        Some(origins)
    }

    fn is_asked_again(&self, event: &Event) -> bool {
        let head = &self.head;
        let is_at_rest = head.phase.has_ended() && head.phase != Phase::Restored;
        let asks = match event {
            Event::Notice(notice) => notice.cause == Cause::Asked || !head.claims.knows(notice),
            Event::Cancel { .. } => true,
            _ => false,
        };
        asks && is_at_rest && !head.claims.shutting_down() && !self.is_going_down()
    }
}
