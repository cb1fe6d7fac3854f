//! `lameduck roll otc-scaling`: replaces a scaling group's machines, a few at a time.

use std::time::Duration;

use anyhow::anyhow;
use lameduck_core::text;
use lameduck_remote::clients::otc_scaling::access::Access;
use lameduck_remote::clients::otc_scaling::api::AutoScaling;
use lameduck_remote::retry;
use lameduck_remote::roll::otc_scaling::{Options, Roll, Stop};
use lameduck_remote::values::{Period, check_interval};
use lameduck_remote::variables::Variables;
use url::Url;

use crate::cli::{Exit, Outcome, failed, no_verdict, usage};

/// How long the first calls are retried. An address that never answers is more likely wrong than down.
const FIRST_REPLY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The group's name or id
    #[arg(long, env = "LAMEDUCK_GROUP", value_name = "NAME")]
    group: String,
    /// How many machines to add at a time
    #[arg(long, env = "LAMEDUCK_SURGE", value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    surge: u16,
    /// How long new machines must stay healthy before old ones go
    #[arg(long, env = "LAMEDUCK_SETTLE", value_name = "DURATION", default_value = "0s")]
    settle: Period,
    /// The longest wait for any one stage
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    timeout: Period,
    /// How often to look at the group
    #[arg(long, env = "LAMEDUCK_INTERVAL", value_name = "DURATION", default_value = "5s")]
    interval: Period,
    /// The removal hook that the agents answer [default: the only one, or else lameduck]
    #[arg(long, value_name = "NAME", conflicts_with = "without_hook")]
    hook: Option<String>,
    /// Roll a group that has no removal hook to show a failed drain, so that its machines may go undrained
    #[arg(long)]
    without_hook: bool,
    /// List the old machines, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The entry of clouds.yaml to use [default: OS_CLOUD, or else the OS_* variables alone]
    #[arg(long, env = "LAMEDUCK_CLOUD", value_name = "NAME")]
    cloud: Option<String>,
    /// The group's region [default: OS_REGION_NAME, or that of the entry]
    #[arg(long, env = "LAMEDUCK_REGION", value_name = "NAME")]
    region: Option<String>,
    /// The Auto Scaling service, without a path [default: the one in the catalog]
    #[arg(long, env = "LAMEDUCK_ENDPOINT_URL", value_name = "URL")]
    endpoint_url: Option<Url>,
}

pub async fn run(args: Args) -> Outcome {
    check_interval(args.interval).map_err(usage)?;
    if args.settle >= args.timeout {
        return Err(usage(anyhow!("--timeout must be longer than --settle")));
    }
    let options = Options {
        surge: args.surge.into(),
        settle: args.settle.0,
        timeout: args.timeout.0,
        interval: args.interval.0,
        hook: args.hook,
        without_hook: args.without_hook,
    };
    let show = |line: &str| say!("{}", text::one_line(line, 2000));
    let access =
        Access::of_the_operator(args.cloud.as_deref(), args.region.as_deref(), args.endpoint_url, Variables::process());
    let api = AutoScaling(access.map_err(usage)?);
    let prepare = async || {
        let mut roll = Roll::prepare(&api, &args.group, options.clone(), &show).await?;
        show(&roll.summary().await?);
        Ok(roll)
    };
    let prepared = retry::while_transient(prepare, |error| show(&format!("retrying: {error:#}")));
    let limit = options.timeout.min(FIRST_REPLY_TIMEOUT);
    let prepared = tokio::time::timeout(limit, prepared).await;
    let timed_out = |_| no_verdict(anyhow!("no answer in {}; check the network and the region", text::duration(limit)));
    let mut roll = prepared.map_err(timed_out)?.map_err(failed)?;
    if args.dry_run {
        return Ok(Exit::Success);
    }
    match roll.run().await {
        Ok(()) => show("no machine is on an old configuration"),
        Err(Stop::Failed(error)) => return Err(failed(error)),
        Err(Stop::TimedOut(error)) => return Err(no_verdict(error)),
    }
    Ok(Exit::Success)
}
