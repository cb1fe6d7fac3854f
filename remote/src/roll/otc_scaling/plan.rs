//! What a roll does next: a pure function of the group's state, so that any run can take over from any other.

use std::cmp::Reverse;

use lameduck_core::text;

use crate::clients::otc_scaling::model::{Group, Instance, Size};

/// The most machines that the API removes in one call.
const LARGEST_REMOVAL: usize = 10;

/// A group and its members, as last read.
#[derive(Debug, Clone)]
pub struct State {
    pub group: Group,
    pub instances: Vec<Instance>,
    /// The group's size before the roll, which is kept on the group while a roll is unfinished.
    pub original: Option<Size>,
    /// The most machines that the roll asks for, which is kept beside it. 0.1.0 keeps none.
    pub peak: Option<usize>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// Record these on the group, as its original size and its peak.
    Begin(Size, usize),
    Resize(Size),
    Remove(Vec<Instance>),
    /// Delete the record of the original size.
    End,
    Wait(String),
    Fail(String),
    Done,
}

impl State {
    fn is_old(&self, instance: &Instance) -> bool {
        !instance.was_added_by_hand() && instance.configuration != self.group.configuration
    }

    fn is_new(&self, instance: &Instance) -> bool {
        !instance.was_added_by_hand() && !self.is_old(instance)
    }

    pub fn old(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| self.is_old(instance))
    }

    /// The machines that name no configuration. One whose configuration was deleted may be among them.
    pub fn added_by_hand(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| instance.was_added_by_hand())
    }

    /// Whether the group has a size that is neither its original one nor one that a roll gives it.
    pub fn was_resized(&self, surge: usize) -> bool {
        let (Some(original), Size { min, desired, max }) = (self.original, self.group.size) else { return false };
        let largest = self.peak.unwrap_or(original.desired + surge);
        let untouched = (min, max) == (original.min, original.max) && desired <= original.desired;
        let raised = min == original.desired && (original.max..=original.max.max(largest)).contains(&max);
        !(untouched || raised) || desired > largest
    }

    /// The next action toward a group with no old machine.
    pub fn forward(&self, surge: usize) -> Action {
        let (size, old) = (self.group.size, self.old().count());
        if old == 0 && self.original.is_none() {
            return Action::Done;
        }
        if let Some(obstacle) = self.obstacle() {
            return Action::Fail(obstacle);
        }
        let not_yet_healthy = self.instances.iter().find(|instance| self.is_new(instance) && !instance.is_healthy());
        let waiting = self.busy().or_else(|| Some(format!("{} to be healthy", not_yet_healthy?.label())));
        if let Some(waiting) = waiting {
            return Action::Wait(waiting);
        }
        if self.instances.len() != size.desired {
            return Action::Wait(format!("the group to have {}", text::count(size.desired, "machine")));
        }
        let Some(original) = self.original else { return Action::Begin(size, size.desired + surge.min(old)) };
        if old == 0 {
            return self.restore(original);
        }
        let (capacity, desired) = (original.desired, original.desired + surge.min(old));
        if self.peak.is_some_and(|peak| peak < desired) {
            return Action::Begin(original, desired);
        }
        // The raised minimum keeps scaling policies from going below the capacity either.
        let wanted = Size { min: capacity, desired: desired.max(size.desired), max: desired.max(size.max) };
        if size != wanted {
            return Action::Resize(wanted);
        }
        self.removal(capacity, surge, |instance| self.is_old(instance))
    }

    /// The next action toward the original size, after a failure. It removes no old machine.
    pub fn back(&self) -> Action {
        let Some(original) = self.original else { return Action::Done };
        match self.busy() {
            Some(waiting) => Action::Wait(waiting),
            // A lower `desired` would make the group drop an old machine and keep the faulty one.
            None if self.instances.len() > original.desired => {
                self.removal(original.desired, LARGEST_REMOVAL, |instance| self.is_new(instance))
            }
            None => self.restore(original),
        }
    }

    fn restore(&self, original: Size) -> Action {
        if self.group.size == original { Action::End } else { Action::Resize(original) }
    }

    /// Why the roll cannot go on, if it cannot.
    fn obstacle(&self) -> Option<String> {
        if self.group.status != "INSERVICE" {
            return Some(format!("the group is {}, so it would not scale; enable it", self.group.status));
        }
        if let Some(instance) = self.old().find(|instance| instance.protected) {
            return Some(format!("{} is protected from removal; lift its instance protection", instance.label()));
        }
        let faulty = self.instances.iter().find(|instance| self.is_new(instance) && instance.is_faulty())?;
        Some(format!("the new machine {} is unhealthy; correct the configuration", faulty.label()))
    }

    /// What the group is doing, during which it refuses changes.
    fn busy(&self) -> Option<String> {
        match self.instances.iter().find(|instance| !instance.is_in_service()) {
            Some(instance) if instance.is_leaving() => Some(format!("{} to drain and go", instance.label())),
            Some(instance) => Some(format!("{} to come into service", instance.label())),
            None => self.group.is_scaling.then(|| "the group's scaling action to end".to_owned()),
        }
    }

    /// Removes up to `limit` machines, unhealthy ones first, and no healthy one that `capacity` needs.
    fn removal(&self, capacity: usize, limit: usize, may_go: impl Fn(&Instance) -> bool) -> Action {
        let mut candidates: Vec<&Instance> = self.instances.iter().filter(|it| may_go(it) && !it.protected).collect();
        // The youngest is the one that a roll has added. The id decides a tie, in case a request is sent twice.
        candidates.sort_by_key(|instance| (Reverse(&instance.added_at), &instance.id));
        let (healthy, unhealthy): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|it| it.is_healthy());
        let spare = self.instances.iter().filter(|instance| instance.is_healthy()).count().saturating_sub(capacity);
        let count = self.instances.len().saturating_sub(capacity).min(limit).min(LARGEST_REMOVAL);
        let chosen: Vec<Instance> =
            unhealthy.into_iter().chain(healthy.into_iter().take(spare)).take(count).cloned().collect();
        if chosen.is_empty() {
            return Action::Wait(format!("more than {} to be healthy", text::count(capacity, "machine")));
        }
        Action::Remove(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter a machine: `o`ld, `n`ew or added by `h`and; a capital is unhealthy.
    fn state(machines: &str, original: Option<Size>) -> State {
        let instances: Vec<Instance> = machines.chars().enumerate().map(machine).collect();
        let count = instances.len();
        let size = Size { min: original.map_or(0, |size| size.desired), desired: count, max: count };
        let (id, name, status) = ("id".into(), "web".into(), "INSERVICE".into());
        let group = Group { id, name, status, configuration: Some("n".into()), size, is_scaling: false };
        State { group, instances, original, peak: None }
    }

    fn machine((number, letter): (usize, char)) -> Instance {
        Instance {
            id: Some(format!("{number:03}")),
            name: None,
            state: "INSERVICE".into(),
            health: Some(if letter.is_lowercase() { "NORMAL" } else { "ERROR" }.into()),
            configuration: Some(letter.to_lowercase().to_string()).filter(|letter| letter != "h"),
            protected: false,
            added_at: None,
        }
    }

    const THREE: Option<Size> = Some(Size { min: 0, desired: 3, max: 3 });

    #[test]
    fn an_unhealthy_machine_goes_first_and_counts_for_nothing() {
        assert_eq!(state("ooOn", THREE).forward(1), Action::Remove(vec![machine((2, 'O'))]));
        assert!(matches!(state("ooHn", THREE).forward(1), Action::Wait(_)));
        assert!(matches!(state("oooN", THREE).forward(1), Action::Fail(_)));
        assert_eq!(state("onoN", THREE).back(), Action::Remove(vec![machine((3, 'N'))]));
    }

    #[test]
    fn a_size_that_no_roll_set_is_noticed() {
        let resized = |(min, desired, max)| {
            let mut state = state("ooo", Some(Size { min: 1, desired: 3, max: 10 }));
            state.group.size = Size { min, desired, max };
            state.was_resized(1)
        };
        assert_eq!([(1, 3, 10), (3, 4, 10), (3, 3, 10)].map(resized), [false; 3]);
        assert_eq!([(6, 6, 10), (3, 4, 20), (3, 4, 5), (0, 3, 10), (3, 8, 10), (1, 4, 10)].map(resized), [true; 6]);
    }

    #[test]
    fn every_roll_ends_at_the_original_size_and_never_dips_below_it() {
        for (count, surge, removal_lowers_desired) in
            (1..14).flat_map(|count| [1, 2, 12].map(|surge| [(count, surge, true), (count, surge, false)])).flatten()
        {
            let mut state = state(&format!("h{}", "o".repeat(count)), None);
            let before = state.group.size;
            for round in 1.. {
                assert!(round < 200 && !state.was_resized(surge), "{state:?}");
                match state.forward(surge) {
                    Action::Begin(size, peak) => (state.original, state.peak) = (Some(size), Some(peak)),
                    Action::Resize(size) => state.group.size = size,
                    Action::Remove(gone) => {
                        state.instances.retain(|instance| !gone.contains(instance));
                        state.group.size.desired -= gone.len() * usize::from(removal_lowers_desired);
                    }
                    Action::End => state.original = None,
                    Action::Wait(_) if state.instances.len() > state.group.size.desired => drop(state.instances.pop()),
                    Action::Wait(_) => state.instances.push(machine((100 + round, 'n'))),
                    Action::Fail(why) => panic!("{why}"),
                    Action::Done => break,
                }
                assert!((before.desired..=before.desired + surge).contains(&state.instances.len()), "{state:?}");
            }
            assert_eq!((state.old().count(), state.group.size, state.original), (0, before, None));
            assert!(state.instances[0].was_added_by_hand());
        }
    }
}
