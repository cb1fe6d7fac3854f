//! The command line. Each command has a file with its arguments and its output.

mod exit;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
pub use exit::{Exit, Failure, Outcome, failed, no_verdict, usage};
use futures_util::FutureExt;

use crate::host::paths::DEFAULT_CONFIG;

/// Prints a line to standard output. Unlike `println!`, it does not panic when the reader has gone, as in `| head`.
macro_rules! say {
    ($($arguments:tt)*) => {{
        use std::io::Write as _;
        $crate::host::logging::Stderr::flush_briefly();
        let _ = writeln!(std::io::stdout(), $($arguments)*);
    }};
}

/// Prints a warning to standard error.
macro_rules! warn {
    ($($arguments:tt)*) => {{
        $crate::host::logging::Stderr::print(&format!("warning: {}\n", format_args!($($arguments)*)));
    }};
}

#[cfg(target_os = "linux")]
mod agent;
mod check;
#[cfg(target_os = "linux")]
mod demo;
#[cfg(target_os = "linux")]
mod doctor;
#[cfg(target_os = "linux")]
mod drain;
mod fleet;
#[cfg(target_os = "linux")]
mod follow;
#[cfg(target_os = "linux")]
mod foreground;
mod gate;
mod gate_worker;
mod generate;
#[cfg(target_os = "linux")]
mod guard;
#[cfg(target_os = "linux")]
mod history;
#[cfg(target_os = "linux")]
mod init;
#[cfg(target_os = "linux")]
mod install;
#[cfg(target_os = "linux")]
mod live;
#[cfg(target_os = "linux")]
mod load;
mod plan;
mod plan_check;
#[cfg(target_os = "linux")]
mod rehearse;
mod roll;
#[cfg(target_os = "linux")]
mod run;
mod signals;
#[cfg(target_os = "linux")]
mod status;
mod table;
mod timeline;
#[cfg(target_os = "linux")]
mod undrain;
#[cfg(target_os = "linux")]
mod uninstall;
mod user_data;

#[derive(Debug, Parser)]
#[command(name = "lameduck", version, about, after_help = exit::HELP)]
pub struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Args)]
pub struct Global {
    /// The config file; conf.d and steps.d lie beside it
    #[arg(short, long, global = true, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
    #[arg(skip)]
    config_is_named: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Stop a small local service under load, without a drain and with one, and count the lost requests
    #[cfg(target_os = "linux")]
    Demo(demo::Args),
    /// Look at this machine, and draft a config that drains what runs on it
    #[cfg(target_os = "linux")]
    Init(init::Args),
    /// Drain, undo and report, counting the requests that fail meanwhile
    #[cfg(target_os = "linux")]
    Rehearse(rehearse::Args),
    /// Run the drain in the foreground; needs no root, agent or systemd
    #[cfg(target_os = "linux")]
    Run(run::Args),
    /// Validate the config offline, warn of what cannot work, and print the plan
    Check(check::Args),
    /// Install the binary and its systemd units, and start them
    #[cfg(target_os = "linux")]
    Install(install::Args),
    /// Remove the binary and its units; config and history stay
    #[cfg(target_os = "linux")]
    Uninstall(uninstall::Args),
    /// Run the daemon, as lameduck.service does
    #[cfg(target_os = "linux")]
    Agent(agent::Args),
    /// Drain if the machine is shutting down, as lameduck-guard.service does when stopped
    #[command(hide = true)]
    #[cfg(target_os = "linux")]
    Guard(guard::Args),
    /// Ask the agent to drain, and follow the run
    #[cfg(target_os = "linux")]
    Drain(drain::Args),
    /// Cancel or undo the run, and put the machine back in service
    #[cfg(target_os = "linux")]
    Undrain(undrain::Args),
    /// Show whether the machine is protected, and the current run
    #[cfg(target_os = "linux")]
    Status(status::Args),
    /// Show earlier runs
    #[cfg(target_os = "linux")]
    History(history::Args),
    /// Check every time limit, endpoint and credential of this machine
    #[cfg(target_os = "linux")]
    Doctor(doctor::Args),
    /// Ask a machine to drain from outside, and wait for the verdict
    Gate(Box<gate::Args>),
    /// Show a group's members and past drains; pause, resume or cancel its roll
    Fleet(fleet::Args),
    /// Print user_data that installs lameduck with this config
    CloudInit(user_data::Args),
    /// Print the same as an Ignition config, for Flatcar and Fedora CoreOS
    Ignition(user_data::IgnitionArgs),
    /// Check a Terraform plan for servers that would go undrained
    PlanCheck(plan_check::Args),
    /// Replace a cluster's machines a few at a time, through Terraform or a scaling group
    Roll(roll::Args),
    /// Write man pages, shell completions or the config's JSON Schema
    Generate(generate::Args),
}

pub fn main() -> ExitCode {
    let Cli { global, command } = parse();
    #[cfg(target_os = "linux")]
    crate::host::process::raise_file_limit();
    #[cfg(target_os = "linux")]
    if matches!(command, Command::Agent(_) | Command::Guard(_)) {
        lameduck_remote::blocking::protect_this_thread();
    }
    let command = match command {
        #[cfg(target_os = "linux")]
        Command::Demo(args) => demo::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Init(args) => init::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Rehearse(args) => rehearse::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Run(args) => run::run(args, global).boxed_local(),
        Command::Check(args) => check::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Install(args) => install::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Uninstall(args) => uninstall::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Agent(args) => agent::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Guard(args) => guard::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Drain(args) => drain::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Undrain(args) => undrain::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Status(args) => status::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::History(args) => history::run(args, global).boxed_local(),
        #[cfg(target_os = "linux")]
        Command::Doctor(args) => doctor::run(args, global).boxed_local(),
        Command::Gate(args) => gate::run(*args, global).boxed_local(),
        Command::Fleet(args) => fleet::run(args, global).boxed_local(),
        Command::CloudInit(args) => user_data::cloud_init(args, global).boxed_local(),
        Command::Ignition(args) => user_data::ignition(args, global).boxed_local(),
        Command::PlanCheck(args) => plan_check::run(args, global).boxed_local(),
        Command::Roll(args) => roll::run(args, global).boxed_local(),
        Command::Generate(args) => generate::run(args, global).boxed_local(),
    };
    exit::report(block_on(command))
}

fn parse() -> Cli {
    let matches = without_empty_variables(Cli::command()).get_matches();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    cli.global.config_is_named = matches.value_source("config") == Some(ValueSource::CommandLine);
    cli
}

/// Makes clap ignore environment variables that are empty. Templates leave one empty when they have no value for it.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let is_empty = |flag: &clap::Arg| {
        let name = flag.get_env().filter(|name| *name != lameduck_remote::gate::Options::COUNTS_WHEN_EMPTY);
        name.and_then(std::env::var_os).is_some_and(|value| value.is_empty())
    };
    command
        .mut_args(|flag| if is_empty(&flag) { flag.env(None) } else { flag })
        .mut_subcommands(without_empty_variables)
}

fn print_json(value: &impl serde::Serialize) {
    say!("{}", serde_json::to_string(value).unwrap_or_default());
}

/// Runs a command. One thread runs everything, so tasks share state freely and start with `spawn_local`.
fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = lameduck_remote::blocking::runtime().map_err(failed)?;
    // Tasks are dropped inside the runtime, since some write a last file as they go.
    let entered = runtime.enter();
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, command);
    drop(entered);
    // A name lookup or a write that hangs must not delay the exit.
    runtime.shutdown_background();
    outcome
}
