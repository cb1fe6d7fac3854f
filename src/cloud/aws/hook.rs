//! Holds the lifecycle hook with heartbeats while the drain lasts, then completes it.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result};

use super::auto_scaling::AutoScaling;
use super::{LIFECYCLE, TRIGGER, Watcher};
use crate::cloud::sources::{Course, Due, Event};
use crate::drain::{Cause, Moment};
use crate::health::Health;
use crate::protocol::{Kind, RunState};
use crate::retry::Backoff;
use crate::runner::Snapshot;
use crate::{clock, retry};

/// Safe for the shortest hook there is, so it serves until the real one is known.
const CAUTIOUS_PERIOD: Duration = Duration::from_secs(10);
const LONGEST_PERIOD: Duration = Duration::from_secs(60);

/// What is known of the hook that holds the instance.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Hold {
    #[default]
    NotKnown,
    Until(Moment),
    /// The group has no hook of ours, and waits for nothing.
    Missing,
}

impl Hold {
    pub fn termination(self) -> Event {
        let (cause, due) = match self {
            Self::NotKnown => (Cause::Held, Due::Unknown),
            Self::Until(end) => (Cause::Held, Due::By(end)),
            Self::Missing => (Cause::Removal, Due::Unknown),
        };
        Event { id: "scale-in".to_owned(), cause, kind: Kind::Terminate, due, course: Course::Certain }
    }
}

/// What the run, as it stands, wants of the hook.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Wish {
    Nothing,
    Heartbeat,
    Complete(&'static str),
}

struct Keeper<'a> {
    watcher: &'a Watcher,
    health: Health,
    began: Moment,
    group: Option<(AutoScaling, String)>,
    period: Duration,
}

/// Runs beside the polls. Once the hook needs nothing more, only its last condition is kept, for `status`.
pub async fn keep(watcher: &Watcher) -> Result<()> {
    let runner = &watcher.link.runner;
    runner.until(|snapshot| wish(watcher, snapshot) != Wish::Nothing).await?;
    let health = watcher.link.health.part("aws hook");
    let mut keeper = Keeper { watcher, health, began: clock::now(), group: None, period: CAUTIOUS_PERIOD };
    let mut backoff = Backoff::default();
    loop {
        let wanted = wish(watcher, &runner.snapshot());
        let pause = match keeper.act(wanted).await {
            Ok(Next::Done) => return std::future::pending().await,
            Ok(Next::After(pause)) => {
                backoff.reset();
                pause
            }
            Err(error) => {
                keeper.health.failing(&error);
                backoff.next_pause().min(keeper.period / 2)
            }
        };
        if let Ok(changed) = tokio::time::timeout(pause, runner.until(|now| wish(watcher, now) != wanted)).await {
            changed?;
        }
    }
}

fn wish(watcher: &Watcher, snapshot: &Snapshot) -> Wish {
    if watcher.sources.in_run(LIFECYCLE, snapshot).next().is_none() {
        return Wish::Nothing;
    }
    match snapshot.verdict_for(TRIGGER).map(|report| report.state) {
        None => Wish::Heartbeat,
        Some(RunState::Drained) => Wish::Complete("CONTINUE"),
        Some(_) if watcher.settings.on_failure.releases(snapshot, TRIGGER) => Wish::Complete("ABANDON"),
        Some(_) => Wish::Nothing,
    }
}

enum Next {
    After(Duration),
    Done,
}

impl Keeper<'_> {
    async fn act(&mut self, wish: Wish) -> Result<Next> {
        if wish == Wish::Nothing {
            self.health.ok("left to time out, since the machine has not drained");
            return Ok(Next::After(LONGEST_PERIOD));
        }
        let Watcher { settings, hold, .. } = self.watcher;
        if self.group.is_none() {
            let client = AutoScaling::new(self.watcher.identity().await?, settings.access()).await?;
            let member = client.membership().await?.context("the instance is in no Auto Scaling group")?;
            self.group = Some((client, member.group));
        }
        let unread = if hold.get() == Hold::NotKnown { self.read_hook(hold).await.err() } else { None };
        let Some((client, group)) = self.group.as_ref().filter(|_| hold.get() != Hold::Missing) else {
            return Ok(Next::Done);
        };
        let hook = settings.hook.as_str();
        let Wish::Complete(result) = wish else {
            let held = client.heartbeat(group, hook).await?;
            match unread {
                Some(error) if !retry::is_transient(&error) => self.health.failing(&error),
                _ if held => self.health.ok(&format!("holding `{hook}` of {group}")),
                _ => self.health.ok(&format!("`{hook}` of {group} is not holding the instance")),
            }
            return Ok(Next::After(self.period));
        };
        if client.complete(group, hook, result).await? {
            tracing::info!("aws: completed the hook `{hook}` with {result}");
            self.health.ok(&format!("completed `{hook}` of {group} with {result}"));
            return Ok(Next::Done);
        }
        // The hook begins only after the load balancers have let go, so there may be nothing to complete yet.
        let state = client.membership().await?.map_or_else(|| "Terminated".to_owned(), |member| member.lifecycle_state);
        self.health.ok(&format!("`{hook}` of {group} has nothing to complete: the instance is {state}"));
        let over = ["Proceed", "Terminated", "Retained"].iter().any(|end| state.ends_with(end));
        Ok(if over { Next::Done } else { Next::After(retry::jitter(settings.interval.0 * 2)) })
    }

    /// Heartbeats need only the hook's name, so they go on even if this fails.
    async fn read_hook(&mut self, hold: &Cell<Hold>) -> Result<()> {
        let Some((client, group)) = &self.group else { return Ok(()) };
        match client.hook(group, &self.watcher.settings.hook).await? {
            Ok(hook) => {
                self.period = (hook.heartbeat_timeout() / 3).min(LONGEST_PERIOD);
                hold.set(Hold::Until(self.began + hook.limit()));
            }
            Err(missing) => {
                self.health.failing(&missing);
                hold.set(Hold::Missing);
            }
        }
        Ok(())
    }
}
