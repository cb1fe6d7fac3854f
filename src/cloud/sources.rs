//! One cloud's events, gathered from endpoints that are polled apart, so that a broken one hides no other.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use jiff::Timestamp;
use nix::time::ClockId;

use super::announcer::Announcer;
use super::{OnFailure, poll};
use crate::drain::{Cause, Moment, Notice};
use crate::protocol::Kind;
use crate::runner::{Link, Snapshot};
use crate::{clock, text};

/// The time that a drain gets when the event's own has passed and the machine is still here.
pub const LAST_CHANCE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    /// Unique within its source.
    pub id: String,
    pub cause: Cause,
    pub kind: Kind,
    pub due: Due,
    pub course: Course,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Due {
    At(Timestamp),
    /// No later than this, nor than any limit that the event had before.
    By(Moment),
    /// Any limit that the event had before stands.
    Unknown,
    /// The event can be put off for as long as the drain needs.
    Never,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Course {
    /// The drain starts when it has to. The event may be called off.
    Planned,
    /// The drain starts at once. The event may be called off.
    Imminent,
    /// The drain starts at once, and stands even if the event vanishes.
    Certain,
}

impl Due {
    pub fn within(span: Duration) -> Self {
        Self::By(clock::now() + span)
    }

    fn limit(self, known: Option<Moment>) -> Option<Moment> {
        match self {
            Self::At(time) if time > Timestamp::now() => Some(clock::moment_of(time)),
            Self::At(_) => Self::within(LAST_CHANCE).limit(known),
            Self::By(moment) => Some(known.map_or(moment, |known| known.min(moment))),
            Self::Unknown => known,
            Self::Never => None,
        }
    }
}

/// Whether the machine has started since `time`: an event that was due then is over, though it may still be listed.
pub fn before_boot(time: Timestamp) -> bool {
    let uptime = ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default();
    Timestamp::now().checked_sub(uptime).is_ok_and(|boot| time < boot)
}

pub struct Sources {
    pub trigger: &'static str,
    pub link: Link,
    on_failure: OnFailure,
    announcer: RefCell<Announcer>,
    /// What each source said last; nothing until it has answered once.
    seen: RefCell<BTreeMap<&'static str, Option<Vec<Notice>>>>,
    /// What the runner was told last. Nearly every poll finds the same, and need not wake it.
    told: RefCell<Option<Vec<Notice>>>,
}

impl Sources {
    pub fn new(trigger: &'static str, link: Link, on_failure: OnFailure, rejoin_after: Duration) -> Self {
        let announcer = RefCell::new(Announcer::new(trigger, on_failure, rejoin_after));
        Self { trigger, link, on_failure, announcer, seen: RefCell::default(), told: RefCell::default() }
    }

    /// Polls `source` for ever. Make the futures of all sources before awaiting any.
    pub fn watch(
        &self,
        source: &'static str,
        interval: Duration,
        mut read: impl AsyncFnMut() -> Result<Vec<Event>>,
    ) -> impl Future<Output = ()> {
        self.seen.borrow_mut().insert(source, None);
        async move {
            let health = self.link.health.part(format!("{} {source}", self.trigger));
            poll::forever(&health, interval, async || {
                let events = read().await?;
                self.tell(source, &events).await?;
                Ok(describe(&events))
            })
            .await
        }
    }

    /// The ids of the events of `source` that the run answers.
    pub fn in_run<'a>(&self, source: &'a str, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a str> + use<'a> {
        let trigger = self.trigger;
        let ours = snapshot.notices.iter().filter(move |notice| notice.trigger == trigger);
        ours.filter_map(move |notice| id_within(source, notice))
    }

    /// Whether the run has ended in a way that lets the cloud have the machine.
    pub fn releases(&self, snapshot: &Snapshot) -> bool {
        self.on_failure.releases(snapshot, self.trigger)
    }

    /// The events of `source` that the run answers already will not be called off.
    pub fn mark_certain(&self, source: &str) {
        for id in self.in_run(source, &self.link.runner.snapshot()) {
            self.announcer.borrow_mut().mark_certain(&format!("{source}/{id}"));
        }
    }

    async fn tell(&self, source: &'static str, events: &[Event]) -> Result<()> {
        let snapshot = self.link.runner.snapshot();
        let notices = events.iter().map(|event| self.notice(source, event, &snapshot)).collect();
        self.seen.borrow_mut().insert(source, Some(notices));
        let all = self.announcer.borrow_mut().reconcile(self.all(&snapshot), &snapshot, clock::now());
        if self.told.borrow().as_ref() != Some(&all) {
            self.told.replace(Some(all.clone()));
            self.link.runner.announce(self.trigger, all).await?;
        }
        Ok(())
    }

    fn notice(&self, source: &str, event: &Event, snapshot: &Snapshot) -> Notice {
        let mut announcer = self.announcer.borrow_mut();
        let name = format!("{source}/{}", event.id);
        let known = announcer.known(&name, snapshot);
        if known.is_none() {
            tracing::info!("{} {source}: {}", self.trigger, describe(std::slice::from_ref(event)));
        }
        let limit = event.due.limit(known.and_then(|known| known.limit));
        if event.course == Course::Certain {
            announcer.mark_certain(&name);
        }
        let planned = event.course == Course::Planned;
        Notice { event: name, limit, planned, ..Notice::new(self.trigger, event.cause, event.kind) }
    }

    fn all(&self, snapshot: &Snapshot) -> Vec<Notice> {
        let mut all = Vec::new();
        for (source, seen) in self.seen.borrow().iter() {
            // After a restart, what a silent source said before still stands.
            let earlier = |notice: &&Notice| notice.trigger == self.trigger && id_within(source, notice).is_some();
            match seen {
                Some(notices) => all.extend_from_slice(notices),
                None => all.extend(snapshot.notices.iter().filter(earlier).cloned()),
            }
        }
        all
    }
}

/// A table that is taken out of the config must not leave a drain behind that starts days later.
impl Drop for Sources {
    fn drop(&mut self) {
        let (snapshot, mut told) = (self.link.runner.snapshot(), self.told.take().unwrap_or_default());
        let is_ahead = |notice: &mut Notice| {
            notice.planned && !snapshot.notices.iter().any(|old| old.is(self.trigger, &notice.event))
        };
        if told.extract_if(.., is_ahead).count() > 0 {
            // The first poll sends the call, and its answer is not needed.
            let _ = self.link.runner.announce(self.trigger, told).now_or_never();
        }
    }
}

fn id_within<'a>(source: &str, notice: &'a Notice) -> Option<&'a str> {
    notice.event.strip_prefix(source)?.strip_prefix('/')
}

fn describe(events: &[Event]) -> String {
    let one = |event: &Event| match event.due {
        Due::At(time) => format!("{} at {time:.0} ({})", event.kind, event.id),
        Due::By(_) | Due::Unknown | Due::Never => format!("{} ({})", event.kind, event.id),
    };
    match events {
        [] => "no notice".to_owned(),
        _ => text::one_line(&events.iter().map(one).collect::<Vec<_>>().join(", "), 300),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_that_has_passed_gives_one_last_chance() {
        let past = Due::At(Timestamp::UNIX_EPOCH);
        let first = past.limit(None).unwrap();
        assert!(first > clock::now() && first <= clock::now() + LAST_CHANCE);
        assert_eq!(past.limit(Some(Moment::default())), Some(Moment::default()));
    }

    #[test]
    fn only_times_before_this_boot_are_over() {
        assert!(before_boot(Timestamp::UNIX_EPOCH));
        assert!(!before_boot(Timestamp::now()));
    }
}
