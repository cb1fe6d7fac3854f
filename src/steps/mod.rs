//! What steps do: one module for each kind of step, named for its key in a `[[step]]` table.

mod active_directory;
mod aws_target_group;
mod check;
mod chef;
mod command;
mod connections;
mod consul;
mod container;
mod context;
mod digitalocean_snapshot;
mod elasticsearch;
mod env_file;
mod environment;
mod etcd;
mod facts;
mod haproxy;
mod http;
mod kubernetes;
mod kubernetes_delete;
mod nomad;
mod only_if;
mod openstack_pool;
mod patroni;
mod quit_unit;
mod run;
mod service;
mod sleep;
mod stop_units;
#[cfg(target_os = "linux")]
mod units;
mod wait_for;

use anyhow::Result;
pub use command::CommandLine;
pub use context::{Attempt, Context, Progress};
pub use environment::Environment;
pub use facts::Facts;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use lameduck_core::drain::StepRules;
use lameduck_remote::values::Period;
pub use only_if::has_finished_work;
pub use run::Run;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::host::placeholders::{Place, Values};
use crate::host::trust::Trust;

/// The trigger of `lameduck rehearse`.
pub const REHEARSAL: &str = "rehearse";

/// A kind of step. Each implementation is also the type of its value in the config. Its futures are dropped when the
/// step's time is up.
trait StepKind {
    /// Describes the step in one line for the plan, without secrets.
    fn describe(&self) -> String;

    /// Refuses values that cannot work anywhere.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// Refuses files and programs that are not usable on this machine. Uses no network.
    fn verify(&self, _environment: &Environment, _trust: Trust) -> Result<()> {
        Ok(())
    }

    /// The values that take placeholders, such as `{{host}}`. All other methods but `describe` see them filled in.
    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        Vec::new()
    }

    /// The keys that hold a time to wait, which `check` compares with the time that the step has.
    fn waits(&self) -> Vec<(&'static str, Option<Period>)> {
        Vec::new()
    }

    /// The command that the step runs, if any. It is verified in the step's environment.
    fn command(&self) -> Option<CommandLine> {
        None
    }

    /// Whether the work can never be undone. Such a step runs only for `terminate`, unless its `when` says otherwise.
    fn irreversible(&self) -> bool {
        false
    }

    /// If part of the work is only for a `terminate`, returns the step without that part.
    fn without_terminate_work(&self) -> Option<Box<Self>> {
        None
    }

    /// Whether `undo` does anything.
    fn undoes(&self) -> bool {
        false
    }

    /// Whether `run` changes something that `undo` does not reverse.
    fn is_lasting(&self) -> bool {
        !self.undoes()
    }

    /// Whether `check` is implemented.
    fn checks(&self) -> bool {
        false
    }

    /// Does the step's work. It may be called again after it has succeeded, with the same record, and must then redo
    /// what has come undone.
    #[cfg(target_os = "linux")]
    async fn run(&self, context: &Context) -> Result<()>;

    #[cfg(not(target_os = "linux"))]
    async fn run(&self, _: &Context) -> Result<()> {
        anyhow::bail!("steps run only on Linux")
    }

    /// Returns a description of what has come undone since `run` succeeded, if anything has. Changes nothing.
    async fn check(&self, _context: &Context) -> Result<Option<String>> {
        Ok(None)
    }

    /// Reverses what `run` recorded with `Context::remember`, and nothing else.
    async fn undo(&self, _context: &Context) -> Result<()> {
        Ok(())
    }

    /// For `doctor`: contacts the step's server once with its credentials, changes nothing, and describes what it
    /// found.
    async fn probe(&self, _context: &Context) -> Result<Option<String>> {
        Ok(None)
    }
}

/// Defines `StepAction`, an enum of all kinds of step, whose methods call those of `StepKind`.
macro_rules! step_kinds {
    ($($(#[$doc:meta])* $key:ident => $variant:ident,)*) => {
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum StepAction {
            $($(#[$doc])* $variant(Box<$key::$variant>),)*
        }

        impl StepAction {
            pub const KEYS: &[&str] = &[$(stringify!($key)),*];

            pub fn key(&self) -> &'static str {
                match self { $(Self::$variant(_) => stringify!($key),)* }
            }

            pub fn describe(&self) -> String {
                match self { $(Self::$variant(kind) => kind.describe(),)* }
            }

            pub fn irreversible(&self) -> bool {
                match self { $(Self::$variant(kind) => kind.irreversible(),)* }
            }

            pub fn without_terminate_work(&self) -> Option<Self> {
                match self { $(Self::$variant(kind) => kind.without_terminate_work().map(Self::$variant),)* }
            }

            pub fn undoes(&self) -> bool {
                match self { $(Self::$variant(kind) => kind.undoes(),)* }
            }

            fn is_lasting(&self) -> bool {
                match self { $(Self::$variant(kind) => kind.is_lasting(),)* }
            }

            fn checks(&self) -> bool {
                match self { $(Self::$variant(kind) => kind.checks(),)* }
            }

            fn validate(&self) -> Result<()> {
                match self { $(Self::$variant(kind) => kind.validate(),)* }
            }

            fn templates(&mut self) -> Vec<(&mut String, Place)> {
                match self { $(Self::$variant(kind) => kind.templates(),)* }
            }

            pub fn waits(&self) -> Vec<(&'static str, Option<Period>)> {
                match self { $(Self::$variant(kind) => kind.waits(),)* }
            }

            fn command(&self) -> Option<CommandLine> {
                match self { $(Self::$variant(kind) => kind.command(),)* }
            }

            fn verify(&self, environment: &Environment, trust: Trust) -> Result<()> {
                match self { $(Self::$variant(kind) => kind.verify(environment, trust),)* }
            }

            fn run<'a>(&'a self, context: &'a Context) -> LocalBoxFuture<'a, Result<()>> {
                match self { $(Self::$variant(kind) => kind.run(context).boxed_local(),)* }
            }

            fn check<'a>(&'a self, context: &'a Context) -> LocalBoxFuture<'a, Result<Option<String>>> {
                match self { $(Self::$variant(kind) => kind.check(context).boxed_local(),)* }
            }

            fn undo<'a>(&'a self, context: &'a Context) -> LocalBoxFuture<'a, Result<()>> {
                match self { $(Self::$variant(kind) => kind.undo(context).boxed_local(),)* }
            }

            fn probe<'a>(&'a self, context: &'a Context) -> LocalBoxFuture<'a, Result<Option<String>>> {
                match self { $(Self::$variant(kind) => kind.probe(context).boxed_local(),)* }
            }
        }
    };
}

step_kinds! {
    /// Runs a command: a string goes to /bin/sh, an array is the program and its arguments.
    run => Run,
    /// Repeats a command every `interval` until it exits 0.
    wait_for => WaitFor,
    /// Stops systemd units, and fails if one had to be killed.
    stop_units => StopUnits,
    /// Signals a service to finish its work, and waits until it has exited.
    quit_unit => QuitUnit,
    /// Waits for this long.
    sleep => Sleep,
    /// Stops Docker or Podman containers, and fails if one had to be killed.
    container => Container,
    /// Sends an HTTP request, once or until the reply is the right one.
    http => Http,
    /// Cordons a Kubernetes node and evicts its pods.
    kubernetes => Kubernetes,
    /// Deletes Kubernetes objects in order, each until it is gone.
    kubernetes_delete => KubernetesDelete,
    /// Takes a node or service out of Consul.
    consul => Consul,
    /// Drains a Nomad client.
    nomad => Nomad,
    /// Moves the shards off an Elasticsearch or OpenSearch node.
    elasticsearch => Elasticsearch,
    /// Hands over an etcd member, and never breaks the quorum.
    etcd => Etcd,
    /// Hands over the lead of a Patroni cluster.
    patroni => Patroni,
    /// Deletes the node and client from a Chef server.
    chef => Chef,
    /// Deletes a computer account from Active Directory.
    active_directory => ActiveDirectory,
    /// Drains a server on each HAProxy.
    haproxy => Haproxy,
    /// Waits until a local port has no connections.
    connections => Connections,
    /// Deregisters from an AWS target group and waits out the draining.
    aws_target_group => AwsTargetGroup,
    /// Sets the machine's weight in a pool of Octavia or of OTC's ELB to 0.
    openstack_pool => OpenstackPool,
    /// Takes a snapshot of a DigitalOcean droplet.
    digitalocean_snapshot => DigitaloceanSnapshot,
}

/// The definition of one step. It is saved with the run, so a later release must still be able to read it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub action: StepAction,
    pub undo: Option<CommandLine>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<CommandLine>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only_if: Option<CommandLine>,
    pub environment: Environment,
    pub interval: Period,
    pub private: bool,
}

/// An error with the config key that it is about.
type KeyError = (&'static str, anyhow::Error);

impl Step {
    /// Refuses values that cannot work anywhere.
    pub fn validate(&self) -> Result<(), KeyError> {
        let sample = self.action.filled_with(Values::sample);
        sample.and_then(|action| action.validate()).map_err(|error| (self.action.key(), error))?;
        self.commands().try_for_each(|(key, command)| command.validate().map_err(|error| (key, error)))
    }

    /// Refuses files, users and programs that are not usable on this machine.
    pub fn verify(&self, trust: Trust) -> Result<(), KeyError> {
        let environment = self.environment.resolve(trust)?;
        let sample = self.action.filled_with(Values::sample);
        sample
            .and_then(|action| action.verify(&self.environment, trust))
            .map_err(|error| (self.action.key(), error))?;
        self.all_commands()
            .try_for_each(|(key, command)| command.verify(&environment, trust).map_err(|error| (key, error)))
    }

    /// The action's command and the others, each with its key.
    pub fn all_commands(&self) -> impl Iterator<Item = (&'static str, CommandLine)> {
        let of_action = self.action.command().map(|command| (self.action.key(), command));
        of_action.into_iter().chain(self.commands().map(|(key, command)| (key, command.clone())))
    }

    /// The commands that any kind of step can have, each with its key.
    fn commands(&self) -> impl Iterator<Item = (&'static str, &CommandLine)> {
        [("undo", &self.undo), ("check", &self.check), ("only_if", &self.only_if)]
            .into_iter()
            .filter_map(|(key, command)| Some((key, command.as_ref()?)))
    }

    /// Whether the step changes something that its undo does not reverse.
    fn is_lasting(&self) -> bool {
        self.undo.is_none() && self.action.is_lasting()
    }

    /// Sets the rules that follow from what the step does. A run saved by 0.1.0 lacks them.
    pub fn derive_rules(&self, rules: &mut StepRules) {
        // A step that was split off for `terminate` has no undo of its own if the main step's `undo` command reverses
        // both.
        let is_undone_by_main_step = self.action.undoes() && !rules.has_undo;
        rules.lasting = self.is_lasting() && !is_undone_by_main_step;
        rules.can_check = self.can_check();
        let is_eased_action = matches!(
            self.action,
            StepAction::Kubernetes(_) | StepAction::Nomad(_) | StepAction::Etcd(_) | StepAction::Patroni(_)
        );
        let reads_teardown = self.all_commands().any(|(_, command)| command.text().contains("LAMEDUCK_TEARDOWN"));
        rules.eased_by_teardown = is_eased_action || reads_teardown;
        rules.repeats_after_teardown = reads_teardown || (is_eased_action && self.check.is_some());
        rules.conditional = self.only_if.is_some();
        let nameless = serde_json::to_vec(&Self { name: String::new(), ..self.clone() }).unwrap_or_default();
        rules.digest = hex::encode(&ring::digest::digest(&ring::digest::SHA256, &nameless).as_ref()[..8]);
    }

    pub async fn run(&self, context: &Context) -> Result<()> {
        match &self.only_if {
            Some(condition) => self.run_if(condition, context).await,
            None => self.action.filled(context).await?.run(context).await,
        }
    }

    pub async fn undo(&self, context: &Context) -> Result<()> {
        match &self.undo {
            _ if self.has_done_nothing(context) => {
                context.detail("nothing to undo");
                Ok(())
            }
            Some(command) => command.run_checked(context).await,
            None => self.action.filled(context).await?.undo(context).await,
        }
    }

    pub async fn probe(&self, context: &Context) -> Result<Option<String>> {
        if let Some(condition) = &self.only_if
            && let Some(why) = only_if::refusal(condition, context).await?
        {
            return Ok(Some(format!("not needed now, by its `only_if`: {why}")));
        }
        self.action.filled(context).await?.probe(context).await
    }
}
