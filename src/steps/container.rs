//! `container`: stops Docker or Podman containers one after another, and fails if one had to be killed.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::{OptionFuture, TryFutureExt, ready};
use jiff::Timestamp;
use lameduck_remote::retry;
use lameduck_remote::values::{OneOrMore, Period};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{CommandLine, Context, StepKind, service};
use crate::host::containers::{Engine, Inspected};
use crate::host::placeholders::Place;

/// The exit code of a process that SIGKILL ended.
const KILLED: i32 = 137;
/// The length of an id as `ps` shows it.
const SHORT_ID: usize = 12;
/// What Docker's client says if nothing listens, before and since version 29.
const DAEMON_IS_DOWN: [&str; 2] = ["Is the docker daemon running?", "if the daemon is running"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Container {
    /// The container's name, or several.
    name: OneOrMore<String>,
    /// `"docker"` or `"podman"`. Default: docker.
    engine: Option<Engine>,
    /// How long each may take before the engine kills it. Default: all the time that the step has.
    kill_after: Option<Period>,
}

/// A container that the step has told to stop. The undo record is a list of these.
#[derive(Clone, Serialize, Deserialize)]
struct Stopped {
    name: String,
    /// Unset until it has been seen to end.
    was_killed: Option<bool>,
    /// It has been started since it was killed, and has not been seen to end again.
    #[serde(default)]
    is_stopping_again: bool,
    /// When the stop that has not been seen to end may kill it.
    kill_at: Option<Timestamp>,
}

impl Container {
    fn engine(&self) -> Engine {
        self.engine.unwrap_or(Engine::Docker)
    }

    /// Runs one of the engine's commands. Returns what it printed, or `None` if there is no such container.
    async fn call(&self, context: &Context, verb: &[&str], name: &str) -> Result<Option<Vec<u8>>> {
        let mut program = CommandLine::Argv(vec![self.engine().to_string()]).prepare(context).await?;
        program.process.command.arg("container").args(verb).arg(name);
        match context.capture(program).await? {
            (status, _, output) if status.success() => Ok(Some(output)),
            (_, message, _) if message.to_lowercase().contains("no such container") => Ok(None),
            (_, message, _) => {
                let error = anyhow!("{} cannot {} {name}: {message}", self.engine(), verb[0]);
                let is_down = DAEMON_IS_DOWN.iter().any(|sign| message.contains(sign));
                Err(if is_down { retry::failed_connection(error, Some(&ErrorKind::NotFound.into())) } else { error })
            }
        }
    }

    async fn inspect(&self, context: &Context, name: &str) -> Result<Option<Inspected>> {
        let found = self.call(context, &["inspect"], name).await?.as_deref().map(Inspected::parse).transpose()?;
        // The engine takes a name that it lacks, such as `db`, for the start of an id.
        Ok(found.filter(|container| container.name() == name || name.len() >= SHORT_ID))
    }

    fn missing(&self, name: &str) -> anyhow::Error {
        anyhow!("there is no container {name}; `{} ps --all` shows the names", self.engine())
    }

    fn grace_or(&self, default: Duration) -> Duration {
        self.kill_after.map_or(default, |period| period.0)
    }

    /// Stops a container, and returns whether that has taken all of `grace`.
    async fn stop(&self, context: &Context, name: &str, grace: Duration) -> Result<bool> {
        context.detail(format!("stopping {name}"));
        let seconds = grace.as_secs().max(1);
        let began = Instant::now();
        self.call(context, &["stop", "-t", &seconds.to_string()], name).await?;
        Ok(began.elapsed() >= Duration::from_secs(seconds))
    }

    /// Stops a running container, and returns whether it was killed.
    async fn stop_and_judge(&self, context: &Context, name: &str, container: &Inspected) -> Result<bool> {
        // One that was started with --rm takes its exit code along. `wait` misses that only if it ends at once.
        let exit_code = async {
            let wait = container.goes_when_stopped().then(|| self.call(context, &["wait"], name));
            let printed = OptionFuture::from(wait).await.and_then(Result::ok).flatten();
            Ok(printed.and_then(|text| String::from_utf8_lossy(&text).trim().parse::<u8>().ok().map(i32::from)))
        };
        let stop = self.stop(context, name, self.grace_or(context.time_left()));
        let (exit_code, ran_out) = tokio::try_join!(exit_code, stop)?;
        let exit_code = match exit_code {
            None => self.inspect(context, name).await?.map(|ended| ended.state.exit_code),
            known => known,
        };
        Ok(exit_code.map_or(ran_out, |code| code == KILLED))
    }

    /// Sees an interrupted stop to its end, since a start would do nothing meanwhile. It never kills sooner than that
    /// stop would have.
    async fn finish_stop(&self, context: &Context, stopped: &Stopped) -> Result<()> {
        let is_unfinished = stopped.was_killed.is_none() || stopped.is_stopping_again;
        if is_unfinished && self.inspect(context, &stopped.name).await?.is_some_and(|it| !it.is_paused()) {
            let promised = stopped.kill_at.and_then(|at| Timestamp::now().duration_until(at).try_into().ok());
            let grace = self.grace_or(context.time_left() / 3).max(promised.unwrap_or_default());
            self.stop(context, &stopped.name, grace).await?;
        }
        Ok(())
    }

    /// Starts a container that has ended. Returns what the operator should know of it.
    async fn start_again(&self, context: &Context, stopped: &Stopped) -> Result<Option<String>> {
        let name = &stopped.name;
        context.detail(format!("starting {name}"));
        let gone = Some(format!("no longer there: {name}"));
        // Docker's `start` does not end with the reason when the container is gone.
        let Some(ended) = self.inspect(context, name).await? else { return Ok(gone) };
        // Podman has refused to stop one that is paused.
        if !ended.is_paused() && self.call(context, &["start"], name).await?.is_none() {
            return Ok(gone);
        }
        let is_news = stopped.was_killed.is_none() && ended.state.exit_code == KILLED;
        Ok(is_news.then(|| format!("{name} had been killed")))
    }

    /// Stops one container, unless an earlier attempt has, and records how it ended.
    async fn take_down(&self, context: &Context, name: &str) -> Result<()> {
        let mut record: Vec<Stopped> = context.recall()?.unwrap_or_default();
        let earlier = record.iter().position(|stopped| stopped.name == name).map(|index| record.remove(index));
        let was_killed = match (self.inspect(context, name).await?, earlier) {
            (Some(container), earlier) if container.is_running() => {
                require_unscheduled(&container)?;
                let is_lost = context.attempt.is_rehearsal && container.goes_when_stopped();
                ensure!(!is_lost, "{name} has --rm, so a rehearsal would lose it");
                let earlier_kill = earlier.and_then(|stopped| stopped.was_killed).filter(|was_killed| *was_killed);
                let is_stopping_again = earlier_kill.is_some();
                let kill_at = Timestamp::now().checked_add(self.grace_or(context.time_left())).ok();
                record.push(Stopped { name: name.to_owned(), was_killed: earlier_kill, is_stopping_again, kill_at });
                context.remember(&record).await?;
                record.pop();
                self.stop_and_judge(context, name, &container).await? || earlier_kill.is_some()
            }
            (Some(ended), Some(earlier)) => earlier.was_killed == Some(true) || ended.state.exit_code == KILLED,
            (None, Some(Stopped { was_killed: Some(was_killed), .. })) => was_killed,
            (None, Some(_)) => bail!("{name} ended unseen, and may have been killed; `lameduck undrain` clears this"),
            // An earlier step, or the end of another container, has stopped it.
            (Some(ended), None) => {
                let was_in_the_drain = ended.state.finished_at >= Some(context.attempt.run_started);
                ensure!(!was_in_the_drain || ended.state.exit_code != KILLED, "{name} was killed during the drain");
                return Ok(());
            }
            (None, None) => return Err(self.missing(name)),
        };
        record.push(Stopped {
            name: name.to_owned(),
            was_killed: Some(was_killed),
            is_stopping_again: false,
            kill_at: None,
        });
        context.remember(&record).await?;
        ensure!(!was_killed, "{name} had to be killed; make it exit on its stop signal, or give it more time");
        Ok(())
    }
}

fn require_unscheduled(container: &Inspected) -> Result<()> {
    let Some(scheduler) = container.scheduler() else { return Ok(()) };
    bail!("{scheduler} runs {}, and would start another in its place; drain the node there", container.name())
}

impl StepKind for Container {
    fn describe(&self) -> String {
        format!("stop {} with {}", self.name.join(", "), self.engine())
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(self.name.iter_mut())
    }

    fn waits(&self) -> Vec<(&'static str, Option<Period>)> {
        vec![("kill_after", self.kill_after)]
    }

    fn validate(&self) -> Result<()> {
        ensure!(!self.name.is_empty(), "`name` names no container");
        // Anything else could be an option.
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        match self.name.iter().find(|name| !is_name(name)) {
            Some(name) => bail!("{name:?} is not a container's name"),
            None => Ok(()),
        }
    }

    fn command(&self) -> Option<CommandLine> {
        Some(CommandLine::Argv(vec![self.engine().to_string()]))
    }

    fn undoes(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let mut outcome = Ok(());
        for name in self.name.iter() {
            outcome = outcome.and(self.take_down(context, name).await);
            if outcome.is_err() && !context.goes_regardless() {
                break;
            }
        }
        outcome?;
        if let Some(running) = self.check(context).await? {
            bail!("{running} again; if a unit runs it, stop that with `stop_units`");
        }
        let stopped: Vec<Stopped> = context.recall()?.unwrap_or_default();
        let names: Vec<String> = stopped.into_iter().map(|stopped| stopped.name).collect();
        context.detail(if names.is_empty() {
            "nothing was running".into()
        } else {
            format!("stopped {}", names.join(", "))
        });
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        for name in self.name.iter() {
            if self.inspect(context, name).await?.is_some_and(|container| container.is_running()) {
                return Ok(Some(format!("{name} is running")));
            }
        }
        Ok(None)
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let mut record: Vec<Stopped> = context.recall()?.unwrap_or_default();
        let (mut remarks, mut outcome) = (Vec::new(), Ok(()));
        let mut queue: VecDeque<Stopped> = record.iter().rev().cloned().collect();
        // One that is slow to stop, or fails to start, must not keep the others down.
        while let Some(stopped) = queue.pop_front() {
            let patience = if queue.is_empty() { Duration::MAX } else { context.time_left() / 2 };
            let Ok(ended) = timeout(patience, self.finish_stop(context, &stopped)).await else {
                queue.push_back(stopped);
                continue;
            };
            match ready(ended).and_then(|()| self.start_again(context, &stopped)).await {
                Ok(remark) => {
                    remarks.extend(remark);
                    record.retain(|it| it.name != stopped.name);
                    context.remember(&record).await?;
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome?;
        context.detail(remarks.join("; "));
        Ok(())
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let mut states = Vec::new();
        for name in self.name.iter() {
            let container = self.inspect(context, name).await?.ok_or_else(|| self.missing(name))?;
            require_unscheduled(&container)?;
            states.push(format!("{name} is {}", if container.is_running() { "running" } else { "stopped" }));
        }
        Ok(Some(states.join(", ")))
    }
}
