//! `container`: stops Docker or Podman containers one after another, and fails if one had to be killed.

mod record;
mod stop;
mod undo;

use std::io::ErrorKind;

use anyhow::{Result, anyhow, bail, ensure};
use lameduck_remote::retry;
use lameduck_remote::values::{OneOrMore, Period};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommandLine, Context, StepKind, service};
use crate::host::containers::{Engine, Inspected};
use crate::host::placeholders::Place;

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
        let names: Vec<String> = record::all(context)?.into_iter().map(|stopped| stopped.name).collect();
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
        self.start_all_again(context).await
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
