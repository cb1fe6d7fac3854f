//! `connections`: waits until local TCP ports have no connections, and have had no traffic for a while.

#[cfg(target_os = "linux")]
mod networks;
#[cfg(target_os = "linux")]
mod watch;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use lameduck_remote::values::{OneOrMore, Period};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
#[cfg(target_os = "linux")]
use watch::Watch;

use super::{Context, StepKind};

const DEFAULT_QUIET: Period = Period::seconds(1);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connections {
    /// The local TCP port, or several.
    port: OneOrMore<u16>,
    /// Peers whose connections do not count, such as a monitor that never hangs up.
    #[serde(default)]
    ignore: Vec<IpAddr>,
    /// How many connections may remain. Default: 0.
    #[serde(default)]
    at_most: usize,
    /// A connection that has closed still counts for this long after its last data. Default: 1s.
    quiet: Option<Period>,
    /// An open connection stops counting this long after the server last sent anything. Default: never.
    idle_after: Option<Period>,
}

impl Connections {
    fn quiet(&self) -> Duration {
        self.quiet.unwrap_or(DEFAULT_QUIET).0
    }
}

impl StepKind for Connections {
    fn describe(&self) -> String {
        let limit = if self.at_most == 0 { "no".to_owned() } else { format!("at most {}", self.at_most) };
        format!("wait for {limit} connections on {}", ports(&self.port))
    }

    fn waits(&self) -> Vec<(&'static str, Option<Period>)> {
        vec![("quiet", self.quiet), ("idle_after", self.idle_after)]
    }

    fn validate(&self) -> Result<()> {
        ensure!(!self.port.is_empty() && !self.port.contains(&0), "`port` takes one or more ports from 1 to 65535");
        Ok(())
    }

    fn is_lasting(&self) -> bool {
        false
    }

    fn checks(&self) -> bool {
        true
    }

    #[cfg(target_os = "linux")]
    async fn run(&self, context: &Context) -> Result<()> {
        let start = async || context.retry(async || Watch::start(self).await).await;
        let mut watch = start().await?;
        loop {
            let usage = watch.usage().await?;
            // A container that has been started again has a new network.
            if watch.has_lost_a_container() {
                watch = start().await?;
                continue;
            }
            let unwatched = self.quiet().saturating_sub(watch.age());
            if usage.is_busy() || unwatched.is_zero() {
                context.detail(usage.to_string());
            }
            match (usage.is_busy(), unwatched) {
                (false, Duration::ZERO) => return Ok(()),
                (false, rest) => watch.follow_for(rest.min(context.step.interval.0)).await?,
                (true, _) => watch.follow_for(context.step.interval.0).await?,
            }
        }
    }

    #[cfg(target_os = "linux")]
    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let mut watch = Watch::start(self).await?;
        let mut usage = watch.usage().await?;
        // No new client can come once the service has stopped.
        if usage.not_listening.len() < self.port.len() {
            ensure!(self.quiet() < context.time_left(), "`quiet` is longer than a check may take");
            watch.follow_for(self.quiet()).await?;
            usage = watch.usage().await?;
            ensure!(watch.age() >= self.quiet(), "the kernel has dropped its notices of some closed connections");
        }
        Ok(usage.is_busy().then(|| usage.to_string()))
    }

    /// Fails if nothing listens on a port. That is normal during a drain, but beforehand it means a wrong port.
    #[cfg(target_os = "linux")]
    async fn probe(&self, _: &Context) -> Result<Option<String>> {
        let usage = Watch::start(self).await?.usage().await?;
        ensure!(
            usage.not_listening.is_empty(),
            "nothing listens on {}, so the step would not wait; start the service or correct `port`",
            ports(&usage.not_listening)
        );
        Ok(Some(usage.to_string()))
    }
}

fn ports(numbers: &[u16]) -> String {
    let list: Vec<String> = numbers.iter().map(u16::to_string).collect();
    format!("port{} {}", if list.len() == 1 { "" } else { "s" }, list.join(", "))
}
