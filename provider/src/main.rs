//! `terraform-provider-lameduck`: the gate as a resource. See `docs/provider.md`.
//!
//! `plugin` speaks Terraform's protocol, `provider` answers its calls, and `lifecycle` is what Create and Delete do.

#![forbid(unsafe_code)]

mod flags;
mod gate;
mod groups;
mod lifecycle;
mod planned_gates;
mod plugin;
mod progress;
mod provider;
mod readiness;
mod settings;

use std::io::Write;
use std::process::ExitCode;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == "--version") {
        let _ = writeln!(std::io::stdout(), "{} {}", env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"));
        return ExitCode::SUCCESS;
    }
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// One thread runs everything, as in the agent.
fn run() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, plugin::serve(provider::Provider::default()));
    runtime.shutdown_background();
    result
}

/// A line for Terraform's log, which `TF_LOG_PROVIDER=INFO` shows.
fn log(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "[INFO] {line}");
}
