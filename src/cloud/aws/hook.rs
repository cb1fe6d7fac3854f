//! Extends the lifecycle hook with heartbeats while the drain lasts, and then completes it.

use std::time::Duration;

use anyhow::{Context, Result};
use lameduck_core::drain::{Cause, CloudEvent, Due, HookAction, Moment, NoticeType, Urgency};
use lameduck_core::protocol::Kind;
use lameduck_remote::clients::aws::auto_scaling::AutoScaling;
use lameduck_remote::retry;

use super::{LIFECYCLE, TRIGGER, Watcher};
use crate::cloud::hook;
use crate::cloud::hook::NextCall;
use crate::host::clock;
use crate::host::health::Health;

/// The time between heartbeats until the hook's own timeout is known. It suits the shortest timeout that AWS allows.
const INITIAL_PERIOD: Duration = Duration::from_secs(10);
const LONGEST_PERIOD: Duration = Duration::from_secs(60);
/// How the name of a lifecycle state ends once the hook is over. The last three are a warm pool's.
const ENDINGS: [&str; 6] = ["Proceed", "Terminated", "Retained", "Stopped", "Running", "Hibernated"];

/// Until when the lifecycle hook can delay the scale-in.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum HookDeadline {
    #[default]
    NotKnown,
    Until(Moment),
    /// The group has no hook of the configured name, so it does not wait.
    Missing,
}

impl HookDeadline {
    /// The event for a scale-in with this deadline.
    pub fn scale_in(self, id: String, kind: Kind) -> CloudEvent {
        let (cause, due) = match self {
            Self::NotKnown => (Cause::Held, Due::Unknown),
            Self::Until(end) => (Cause::Held, Due::By(end)),
            Self::Missing => (Cause::Removal, Due::Unknown),
        };
        CloudEvent { id, about: NoticeType::ScaleIn, cause, kind, due, urgency: Urgency::Certain }
    }
}

/// Makes the hook's calls during one scale-in.
struct HookClient<'a> {
    watcher: &'a Watcher,
    began: Moment,
    /// The API client and the name of the instance's group, once they are known.
    group: Option<(AutoScaling, String)>,
    /// The time between heartbeats.
    period: Duration,
}

pub async fn serve(watcher: &Watcher) -> Result<()> {
    let mut hook_client: Option<HookClient<'_>> = None;
    hook::serve(&watcher.sources, LIFECYCLE, "aws hook", async |action, is_first, health| {
        hook_client.take_if(|_| is_first);
        let new = || HookClient { watcher, began: clock::now(), group: None, period: INITIAL_PERIOD };
        hook_client.get_or_insert_with(new).act(action, health).await
    })
    .await
}

impl HookClient<'_> {
    async fn act(&mut self, action: HookAction, health: &Health) -> Result<NextCall> {
        let Watcher { settings, hook_deadline, .. } = self.watcher;
        if self.group.is_none() {
            let client = AutoScaling::new(self.watcher.identity().await?, settings.access()).await?;
            let member = client.membership().await?.context("the instance is in no Auto Scaling group")?;
            self.group = Some((client, member.group));
        }
        let read_error =
            if hook_deadline.get() == HookDeadline::NotKnown { self.read_hook(health).await.err() } else { None };
        if hook_deadline.get() == HookDeadline::Missing {
            return Ok(NextCall::Done);
        }
        let Some((client, group)) = &self.group else { return Ok(NextCall::Done) };
        let hook = settings.hook.as_str();
        let HookAction::Complete(result) = action else {
            let is_pending = client.heartbeat(group, hook).await?;
            match read_error {
                Some(error) if !retry::is_transient(&error) => health.failing(&error),
                _ if is_pending => health.ok(&format!("holding `{hook}` of {group}")),
                _ => health.ok(&format!("`{hook}` of {group} is not holding the instance")),
            }
            return Ok(NextCall::After(self.period));
        };
        // A completion does not name its event, and the group may have gone on to terminate the instance.
        if self.is_for_warm_pool()
            && client.membership().await?.is_some_and(|it| it.lifecycle_state.contains("Terminating"))
        {
            health.ok(&format!("`{hook}` of {group} now holds a termination, which has yet to drain"));
            return Ok(NextCall::After(settings.interval.0 * 2));
        }
        if client.complete(group, hook, result).await? {
            tracing::info!("aws: completed the hook `{hook}` with {result}");
            health.ok(&format!("completed `{hook}` of {group} with {result}"));
            return Ok(NextCall::Done);
        }
        // The hook begins only after the load balancers have deregistered the instance, so there may be nothing to
        // complete yet.
        let state = client.membership().await?.map_or_else(|| "Terminated".to_owned(), |member| member.lifecycle_state);
        health.ok(&format!("`{hook}` of {group} has nothing to complete: the instance is {state}"));
        let is_over = ENDINGS.iter().any(|end| state.ends_with(end));
        Ok(if is_over { NextCall::Done } else { NextCall::After(retry::jitter(settings.interval.0 * 2)) })
    }

    fn is_for_warm_pool(&self) -> bool {
        let snapshot = self.watcher.sources.agent.runner.snapshot();
        snapshot.hook_request(TRIGGER, LIFECYCLE).is_some_and(|(notice, _)| notice.kind != Kind::Terminate)
    }

    /// Reads the hook's time limits. Heartbeats need only the hook's name, so they go on even if this fails.
    async fn read_hook(&mut self, health: &Health) -> Result<()> {
        let hook_deadline = &self.watcher.hook_deadline;
        let Some((client, group)) = &self.group else { return Ok(()) };
        match client.hook(group, &self.watcher.settings.hook).await? {
            Ok(hook) => {
                self.period = (hook.heartbeat_timeout() / 3).min(LONGEST_PERIOD);
                hook_deadline.set(HookDeadline::Until(self.began + hook.limit()));
            }
            Err(missing) => {
                health.failing(&missing);
                hook_deadline.set(HookDeadline::Missing);
            }
        }
        Ok(())
    }
}
