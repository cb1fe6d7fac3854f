//! `ready_url` and `ready_command`: whether a new machine can take an old one's place.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lameduck::http::{self, Tls};
use lameduck::process::Process;
use lameduck::{retry, text};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::gate::Gate;

const INTERVAL: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Repeats the checks until they pass. The error is their last one.
pub async fn wait(gate: &Gate, deadline: Instant) -> Result<()> {
    let mut last_error = None;
    let attempts = async {
        while let Err(error) = check(gate).await {
            crate::log(format_args!("{}: not ready: {error:#}", gate.server_id));
            last_error = Some(error);
            tokio::time::sleep(retry::jitter(INTERVAL)).await;
        }
    };
    let finished = timeout_at(deadline, attempts).await;
    finished.map_err(|_| last_error.unwrap_or_else(|| anyhow::anyhow!("`ready_url` or `ready_command` did not finish")))
}

async fn check(gate: &Gate) -> Result<()> {
    if let Some(url) = &gate.ready_url {
        get(url).await.context("`ready_url`")?;
    }
    if let Some([program, arguments @ ..]) = gate.ready_command.as_deref() {
        run(program, arguments).await.context("`ready_command`")?;
    }
    Ok(())
}

async fn get(url: &Url) -> Result<()> {
    let request = http::client(url, &Tls::default())?.get(url.clone());
    timeout(REQUEST_TIMEOUT, http::send(request)).await.context("no answer in time")??.success().map(drop)
}

async fn run(program: &str, arguments: &[String]) -> Result<()> {
    let mut command = std::process::Command::new(program);
    command.args(arguments);
    let mut last_line = String::new();
    let keep_last = |line: lameduck::process::Line| last_line = text::one_line(line.text, 300);
    let status = Process::new(command).run(&CancellationToken::new(), keep_last).await?;
    ensure!(status.success(), "{status}: {last_line}");
    Ok(())
}
