//! An endpoint that lists events. One that cannot be read hides no other, and is not taken for called off.

use anyhow::Error;

use super::sources::{Course, Due, Event, Sources};
use crate::health::Health;

#[derive(Debug)]
pub struct Unreadable {
    /// As much of the start of its id as is known.
    pub id: String,
    pub error: Error,
}

pub type Item = Result<Event, Unreadable>;

pub struct Listing<'a> {
    sources: &'a Sources,
    earlier: Vec<Event>,
    health: Option<Health>,
}

impl<'a> Listing<'a> {
    /// Starts from the events that the run answers, which an earlier process may have announced.
    pub fn new(sources: &'a Sources, source: &str) -> Self {
        let snapshot = sources.link.runner.snapshot();
        let event = |id: &str| {
            let notice = snapshot.notices.iter().find(|it| it.is(sources.trigger, &format!("{source}/{id}")))?;
            let (cause, kind) = (notice.cause, notice.kind);
            Some(Event { id: id.to_owned(), cause, kind, due: Due::Unknown, course: Course::Imminent })
        };
        Self { sources, earlier: sources.in_run(source, &snapshot).filter_map(event).collect(), health: None }
    }

    /// The readable events, and the earlier ones that an unreadable one could be.
    pub fn sift(&mut self, items: Vec<Item>) -> Vec<Event> {
        let (mut events, mut unreadable) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                Ok(event) => events.push(event),
                Err(bad) => unreadable.push(bad),
            }
        }
        self.earlier.retain(|old| {
            events.iter().all(|new| new.id != old.id) && unreadable.iter().any(|bad| old.id.starts_with(&bad.id))
        });
        self.earlier.extend(events);
        let part = || self.sources.link.health.part(format!("{} unreadable event", self.sources.trigger));
        match unreadable.first() {
            Some(bad) => self.health.get_or_insert_with(part).failing(&bad.error),
            None => self.health = None,
        }
        self.earlier.clone()
    }
}
