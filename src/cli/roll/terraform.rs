//! `lameduck roll terraform`: shows the order of a roll, asks, and drives it.

use std::io::{BufRead, IsTerminal};

use anyhow::anyhow;
use clap::builder::BoolishValueParser;
use lameduck_remote::roll::terraform::{Options, Roll};

use crate::cli::{Exit, Failure, Outcome, failed, no_verdict, signals, usage};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Start without asking
    #[arg(long, visible_alias = "auto-approve", short, env = "LAMEDUCK_YES", value_parser = BoolishValueParser::new())]
    yes: bool,
    /// Show the order, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: Args) -> Outcome {
    let show = |line: &str| say!("{line}");
    let mut roll = Roll::new(args.options, signals::interrupts().map_err(failed)?, &show).map_err(usage)?;
    let stopped = |roll: &Roll, error| if roll.is_interrupted() { no_verdict(error) } else { failed(error) };
    let Some(order) = roll.prepare().await.map_err(|error| stopped(&roll, error))? else {
        if !args.dry_run {
            roll.finish().await.map_err(|error| stopped(&roll, error))?;
        }
        say!("The plan is empty, so there is nothing to roll.");
        return Ok(Exit::Success);
    };
    say!("{order}");
    if args.dry_run {
        return Ok(Exit::Success);
    }
    if !args.yes {
        tokio::select! {
            approved = ask() => approved?,
            () = roll.until_interrupted() => return Err(no_verdict(anyhow!("interrupted; nothing was changed"))),
        }
    }
    roll.run(order).await.map_err(|error| stopped(&roll, error))?;
    say!("The roll is complete, and the plan is empty.");
    Ok(Exit::Success)
}

async fn ask() -> Result<(), Failure> {
    say!("Roll in this order? Only `yes` starts it.");
    let answer = tokio::task::spawn_blocking(|| std::io::stdin().lock().lines().next()).await.map_err(failed)?;
    match answer.transpose().map_err(failed)? {
        Some(answer) if answer.trim() == "yes" => Ok(()),
        None if !std::io::stdin().is_terminal() => Err(usage(anyhow!("there is nobody to ask; give --yes"))),
        _ => Err(failed(anyhow!("not approved; nothing was changed"))),
    }
}
