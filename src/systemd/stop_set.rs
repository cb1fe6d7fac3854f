//! Which units systemd stops along with one that it is told to stop.

use std::collections::HashSet;

use anyhow::Result;

use super::{Manager, Unit};

impl Manager {
    /// The units that depend on `name`, then that unit, then those with `StopWhenUnneeded=` that only these need.
    ///
    /// The others count because a target is down at once, while its services are still stopping.
    pub async fn units_stopped_with(&self, name: &str) -> Result<Vec<Unit>> {
        let (mut units, mut seen) = (Vec::new(), HashSet::new());
        self.add_with_dependents(name, &mut units, &mut seen).await?;
        let mut next = 0;
        while let Some(unit) = units.get(next) {
            next += 1;
            for needed in unit.needs().await? {
                if !seen.contains(&needed) && self.is_unneeded_without(&needed, &seen).await? {
                    self.add_with_dependents(&needed, &mut units, &mut seen).await?;
                }
            }
        }
        Ok(units)
    }

    async fn add_with_dependents(&self, name: &str, units: &mut Vec<Unit>, seen: &mut HashSet<String>) -> Result<()> {
        // A depth-first search. An entry with a unit is popped after all of that unit's dependents.
        let mut stack = vec![(name.to_owned(), None)];
        while let Some((name, visited)) = stack.pop() {
            if let Some(unit) = visited {
                units.push(unit);
            } else if seen.insert(name.clone()) {
                let unit = self.unit(&name).await?;
                // Other units name it by its id, and `name` may be an alias.
                seen.insert(unit.id().await?);
                let dependents = unit.dependents().await?;
                stack.push((name, Some(unit)));
                stack.extend(dependents.into_iter().map(|dependent| (dependent, None)));
            }
        }
        Ok(())
    }

    /// Whether it has `StopWhenUnneeded=`, and nothing that runs needs it.
    pub async fn is_unneeded(&self, name: &str) -> Result<bool> {
        self.is_unneeded_without(name, &HashSet::new()).await
    }

    async fn is_unneeded_without(&self, name: &str, stopped: &HashSet<String>) -> Result<bool> {
        let unit = self.unit(name).await?;
        if !unit.stops_when_unneeded().await? {
            return Ok(false);
        }
        for user in unit.needed_by().await?.iter().filter(|user| !stopped.contains(*user)) {
            if !self.unit(user).await?.is_down().await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
