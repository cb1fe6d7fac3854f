//! Who performs a rehearsal's drain: the agent if it runs, or else this process.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lameduck_core::drain::{Cause, Notice};
use lameduck_core::protocol::{Kind, Report};

use crate::agent::control::{self, Connection, ControlRequest, Update};
use crate::cli::foreground::Foreground;
use crate::config::Config;
use crate::host::clock;
use crate::runner;
use crate::steps::REHEARSAL;

/// How long an agent that has crashed has to come back.
const RESTART_LIMIT: Duration = Duration::from_secs(30);

pub enum Drainer {
    /// The agent undoes the drain when this connection closes, even if this process is killed.
    Agent(Option<Connection>),
    Local(Foreground),
}

impl Drainer {
    /// Chooses, and starts nothing yet.
    pub async fn choose(config: &Config) -> Result<Self> {
        let Ok(status) = control::status().await else {
            ensure!(
                !runner::has_saved_drain(),
                "the agent is not running, and has left the machine drained; start it, and run `lameduck undrain` first"
            );
            return Ok(Self::Local(Foreground::start(config).await));
        };
        ensure!(
            !status.is_out_of_service(),
            "the machine is drained or draining already; run `lameduck undrain` first"
        );
        // Beside the agent, a rehearsal's undo could reverse a real drain.
        ensure!(
            status.expect_config(&config.path).is_ok(),
            "the agent's config is {}; put this one there and reload, so that the agent can rehearse it",
            status.config_file
        );
        ensure!(
            status.config_digest == config.digest(),
            "the agent runs an earlier config or is an earlier version; run `systemctl restart lameduck` first"
        );
        Ok(Self::Agent(None))
    }

    pub async fn begin(&mut self, kind: Kind) -> Result<()> {
        let notice = Notice::new(REHEARSAL, Cause::Asked, kind);
        match self {
            Self::Agent(lease) => lease
                .insert(Connection::open(&ControlRequest::Rehearse(notice)).await?)
                .reply::<Update>()
                .await
                .map(drop),
            Self::Local(local) => local.runner.notice(notice).await.map(drop),
        }
    }

    /// Takes the request back. That undoes the drain, unless a real request has joined it.
    pub async fn end(&mut self) -> Result<()> {
        match self {
            Self::Agent(lease) => {
                // An agent that was restarted meanwhile has taken the request back by itself.
                if let Some(connection) = lease.take() {
                    let _ = connection.finish::<Update>().await;
                }
                Ok(())
            }
            // An agent that has started meanwhile may count on the same work.
            Self::Local(_) if control::status().await.is_ok_and(|status| status.is_out_of_service()) => Ok(()),
            Self::Local(local) => local.runner.withdraw(REHEARSAL, "").await.map(drop),
        }
    }

    /// Waits for the callbacks to have the last report, and for a fleet slot to be given back.
    pub async fn settle(&self) {
        if let Self::Local(local) = self {
            local.settle(Duration::from_secs(5)).await;
        }
    }

    pub async fn report(&self) -> Result<Arc<Report>> {
        let report = match self {
            Self::Local(local) => local.runner.snapshot().report_at(clock::now()),
            Self::Agent(_) => {
                let give_up = clock::now() + RESTART_LIMIT;
                loop {
                    match control::status().await {
                        Err(_) if clock::now() < give_up => tokio::time::sleep(Duration::from_millis(200)).await,
                        status => break status?.run,
                    }
                }
            }
        };
        report.context("the run left no report")
    }
}
