//! `lameduck gate`: runs a gate, prints its conclusion, and turns that into an exit code.

use std::path::Path;

use anyhow::{Context, anyhow};
use clap::builder::BoolishValueParser;
use lameduck_core::judge::{Goal, Grade};
use lameduck_core::text;
use lameduck_remote::gate::{Options, Session, Target};
use lameduck_remote::variables::Variables;

use super::{Exit, Global, Outcome, failed, gate_worker, no_verdict, signals, usage};
use crate::host::logging::Stderr;

#[derive(Debug, clap::Args)]
#[command(subcommand_value_name = "TARGET", subcommand_help_heading = "Targets")]
pub struct Args {
    #[command(subcommand)]
    target: Target,
    #[command(flatten)]
    options: Options,
    /// Print the verdict as JSON
    #[arg(long, global = true, env = "LAMEDUCK_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
    /// Take the request back, from a second process, even after SIGKILL of the gate or (except on Windows) of its parent
    #[arg(long, global = true, env = "LAMEDUCK_WITHDRAW_IF_KILLED", value_parser = BoolishValueParser::new())]
    withdraw_if_killed: bool,
}

pub async fn run(args: Args, _global: Global) -> Outcome {
    let stop = signals::stop_token().map_err(failed)?;
    if args.withdraw_if_killed {
        if !gate_worker::is_this_process() {
            return gate_worker::run(stop).await.map_err(no_verdict);
        }
        gate_worker::stop_with_first_process(stop.clone()).map_err(no_verdict)?;
    }
    let name = text::one_line(args.target.name(), 300);
    let log = |line: &str| Stderr::print(&format!("{name}: {line}\n"));
    let session = Session {
        options: &args.options,
        variables: Variables::process(),
        timeout_name: "--timeout",
        progress: &log,
        stop,
    };
    let conclusion = args.target.run(&session).await.map_err(usage)?;
    let (verdict, message) = (&conclusion.verdict, &conclusion.message);
    if (args.options.status || args.options.probe)
        && let (Some(file), Some(place)) = (&args.options.save_place, &conclusion.seen_in)
    {
        save_place(file, place).with_context(|| format!("cannot write {}", file.display())).map_err(failed)?;
    }
    if args.json {
        let passed = conclusion.grade.passes();
        let document = serde_json::json!({
            "machine": name, "verdict": verdict.name(), "passed": passed, "message": message, "answer": verdict.answer(),
            "warning": conclusion.warning, "place": conclusion.seen_in, "cloud_name": conclusion.cloud_name,
            "output": conclusion.failed_step().map(|answer| &answer.output),
        });
        say!("{document}");
    }
    if let Some(warning) = &conclusion.warning {
        log(&format!("WARNING: {warning}"));
    }
    Stderr::print(&conclusion.output_block());
    let next_steps = match args.options.goal() {
        Ok(Goal::Drain) => conclusion.next_steps(&args.target),
        _ => String::new(),
    };
    // The error comes last, where a script of 0.1.0 finds it.
    Stderr::print(&next_steps);
    let error = || anyhow!("{}: {message}", conclusion.label(&name));
    match conclusion.grade {
        Grade::Fail => return Err(failed(error())),
        Grade::NoVerdict => return Err(no_verdict(error())),
        Grade::Waived => log(&format!("WARNING: {message}")),
        Grade::Pass if args.json => {}
        Grade::Pass => say!("{name}: {message}"),
    }
    Ok(Exit::Success)
}

fn save_place(file: &Path, place: &str) -> std::io::Result<()> {
    file.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    std::fs::write(file, place)
}
