//! `[gcp]`: graceful shutdown, preemption and host maintenance on Compute Engine.

mod events;
mod requests;

use std::time::Duration;

use anyhow::{Result, ensure};
use lameduck_core::drain::{OnFailure, Snapshot};
use lameduck_remote::clients::gcp::metadata::Metadata;
use lameduck_remote::net::http;
use lameduck_remote::retry::Backoff;
use lameduck_remote::values::{Period, check_interval};
use lameduck_remote::variables::Variables;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::sources::Sources;
use super::{Cloud, Limits, REJOIN_AFTER, StopLimit};
use crate::host::{paths, poll};
use crate::runner::AgentHandle;

const TRIGGER: &str = "gcp";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Gcp {
    /// Whether a failed drain ends a graceful shutdown by powering off, or lets its period run out.
    on_failure: OnFailure,
    /// The time from a preemption notice to the end of the machine. Set "150s" with the 120-second notice.
    preemption_notice: Period,
    /// The time from a maintenance notice to the stop. If set, the drain starts only when it has to.
    maintenance_notice: Option<Period>,
    /// Take a gate's requests from the instance's metadata, if guest attributes are enabled.
    gate: bool,
    /// How often to look for a notice that cannot be waited for.
    interval: Period,
    /// How long a machine stays drained if its event has passed and it is still running.
    rejoin_after: Period,
    /// The metadata server. Default: GCE_METADATA_HOST, or the usual address.
    metadata_url: Option<Url>,
}

impl Default for Gcp {
    fn default() -> Self {
        Self {
            on_failure: OnFailure::default(),
            preemption_notice: Period::seconds(30),
            maintenance_notice: None,
            gate: true,
            interval: poll::INTERVAL,
            rejoin_after: REJOIN_AFTER,
            metadata_url: None,
        }
    }
}

impl Cloud for Gcp {
    const DMI_NAMES: &[&str] = &["Google Compute Engine"];
    const LIMITS: Limits = Limits {
        user_data: &[(256 << 10, "GCP")],
        stop: Some(StopLimit {
            span: Duration::from_secs(120),
            cloud: "Compute Engine",
            product: "Google Compute Engine",
        }),
    };

    fn validate(&self) -> Result<()> {
        check_interval(self.interval)?;
        let mut notices = self.maintenance_notice.into_iter().chain([self.preemption_notice]);
        ensure!(notices.all(|notice| !notice.0.is_zero()), "a notice period must be more than zero");
        self.metadata_url.iter().try_for_each(http::check_scheme)
    }

    async fn probe(&self) -> Result<String> {
        let metadata = Metadata::new(self.metadata_url.as_ref(), Variables::process())?;
        let name = events::required_value(metadata.get("name").await?.as_ref())?;
        let maintenance = events::required_value(metadata.get("maintenance-event").await?.as_ref())?;
        Ok(format!("{name}; its maintenance event is {maintenance}"))
    }

    async fn serve(self, agent: AgentHandle) -> Result<()> {
        let metadata = Metadata::new(self.metadata_url.as_ref(), Variables::process())?;
        let sources = Sources::new(TRIGGER, agent.clone(), self.on_failure, self.rejoin_after.0);
        let interval = self.interval.0;
        let [mut shutdown, mut preempted, mut maintenance] =
            ["shutdown-details/", "preempted", "maintenance-event"].map(|key| metadata.follow(key, interval * 20));

        let shutdowns = sources.watch("shutdown", interval, async || shutdown.next(events::graceful_shutdown).await);
        let preemptions = sources.watch("preemption", interval, async || {
            preempted.next(|reply| events::preemption(reply, self.preemption_notice.0)).await
        });
        let mut host = events::Maintenance::new(self.maintenance_notice, paths::runtime_dir().join("gcp-maintenance"));
        let maintenance = sources.watch("maintenance", interval, async || {
            maintenance.next(|reply| host.read(reply)).await.inspect_err(|_| host.read_failed())
        });
        let requests = requests::serve(&metadata, &agent, interval, self.gate);
        let polls = async {
            tokio::join!(identify(&metadata, &agent), shutdowns, preemptions, maintenance, requests);
            Ok(())
        };
        tokio::try_join!(polls, end_graceful_shutdown(self.on_failure, &agent)).map(drop)
    }
}

/// Passes the machine's name to the runner. It retries silently, since the polls show any trouble with the server.
async fn identify(metadata: &Metadata, agent: &AgentHandle) {
    let mut backoff = Backoff::default();
    let set_instance =
        async || agent.runner.set_instance(&events::required_value(metadata.get("name").await?.as_ref())?).await;
    while let Err(error) = set_instance().await {
        backoff.pause_after(&error).await;
    }
}

/// Powers off once the run allows. There is no call to report readiness: the graceful period ends when the guest powers
/// off.
async fn end_graceful_shutdown(on_failure: OnFailure, agent: &AgentHandle) -> Result<()> {
    let is_due = |snapshot: &Snapshot| snapshot.owes_power_off(TRIGGER, on_failure);
    let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
    loop {
        agent.runner.until(is_due).await?;
        if let Err(error) = agent.runner.power_off(on_failure == OnFailure::Release).await {
            tracing::warn!("gcp: cannot end the graceful shutdown: {error:#}");
        }
        tokio::time::sleep(backoff.next_pause()).await;
    }
}
