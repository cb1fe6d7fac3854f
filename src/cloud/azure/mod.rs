//! `[azure]`: Scheduled Events, approved once the machine has drained, and a gate's requests.

mod events;
mod requests;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use events::EventReader;
use lameduck_core::drain::{CloudEvent, OnFailure};
use lameduck_core::text;
use lameduck_remote::clients::azure::imds::Imds;
use lameduck_remote::net::http;
use lameduck_remote::retry::Backoff;
use lameduck_remote::values::{Period, check_interval};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use url::Url;

use super::sources::Sources;
use super::{Cloud, Limits, REJOIN_AFTER};
use crate::host::poll;
use crate::runner::AgentHandle;

const TRIGGER: &str = "azure";
const EVENTS: &str = "events";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Azure {
    /// Whether a failed drain approves the event, or leaves it to start at its own time.
    on_failure: OnFailure,
    /// How often to look for an event.
    interval: Period,
    /// How long a machine stays drained if its event has passed and it is still running.
    rejoin_after: Period,
    /// Whether a gate may ask this machine to drain, through a tag or its user data.
    gate: bool,
    /// Where answers to a gate go. Default: the first serial port.
    console: Option<PathBuf>,
    /// The instance metadata service.
    metadata_url: Option<Url>,
}

impl Default for Azure {
    fn default() -> Self {
        Self {
            on_failure: OnFailure::default(),
            interval: poll::INTERVAL,
            rejoin_after: REJOIN_AFTER,
            gate: true,
            console: None,
            metadata_url: None,
        }
    }
}

impl Azure {
    fn imds(&self) -> Result<Imds> {
        Imds::new(self.metadata_url.clone().map_or_else(|| "http://169.254.169.254".parse(), Ok)?)
    }
}

impl Cloud for Azure {
    const DMI_NAMES: &[&str] = &["7783-7084-3265-9085-8269-3286-77"];
    const LIMITS: Limits = Limits { user_data: &[(65_535, "Azure")], stop: None };

    fn validate(&self) -> Result<()> {
        check_interval(self.interval)?;
        self.metadata_url.iter().try_for_each(http::check_scheme)
    }

    async fn probe(&self) -> Result<String> {
        let imds = self.imds()?;
        let machine = imds.machine().await?;
        let listed = events::listed(&imds.events().await?);
        let entries = EventReader::default().read(listed, &machine, &[]);
        let events = entries.into_iter().collect::<Result<Vec<_>, _>>().map_err(|bad| bad.error)?;
        Ok(format!("{} has {}", machine.name, text::count(events.len(), "scheduled event")))
    }

    async fn serve(self, agent: AgentHandle) -> Result<()> {
        let imds = self.imds()?;
        let sources = Sources::new(TRIGGER, agent.clone(), self.on_failure, self.rejoin_after.0);
        let approvable = watch::Sender::new(Vec::new());
        let (mut machine, mut reader) = (None, EventReader::default());
        let polls = sources.watch_list(EVENTS, self.interval.0, async || {
            let machine = match &mut machine {
                Some(machine) => machine,
                unknown => {
                    let machine = imds.machine().await?;
                    agent.runner.set_instance(&machine.name).await?;
                    unknown.insert(machine)
                }
            };
            let listed = events::listed(&imds.events().await?);
            let ids = listed.iter().flatten().filter(|event| event.may_be_approved_by(machine));
            let ids: Vec<String> = ids.map(|event| event.event_id.clone()).collect();
            let entries = reader.read(listed, machine, &sources.in_run(EVENTS));
            let own: Vec<_> = entries.iter().flatten().filter(|event| ids.contains(&event.id)).cloned().collect();
            approvable.send_if_modified(|current| std::mem::replace(current, own) != *current);
            Ok(entries)
        });
        tokio::select! {
            () = polls => Ok(()),
            () = requests::serve(&self, &imds, &agent) => Ok(()),
            result = approve(&imds, &sources, approvable.subscribe()) => result,
        }
    }
}

/// Approves each event that the run is draining for and that names no other machine, as soon as the run allows.
///
/// An event that has changed, as by no longer naming another machine, is a new request, and needs a verdict of its own.
async fn approve(imds: &Imds, sources: &Sources, mut approvable: watch::Receiver<Vec<CloudEvent>>) -> Result<()> {
    let agent = &sources.agent;
    let mut snapshots = agent.runner.watch();
    let mut approved = BTreeSet::new();
    loop {
        snapshots.mark_unchanged();
        approved.retain(|id| approvable.borrow().iter().any(|event| event.id == *id));
        approvable.mark_unchanged();
        let approve_due = async || {
            let snapshot = agent.runner.snapshot();
            let released: Vec<_> = snapshot.released_events(TRIGGER, EVENTS, sources.policy.on_failure).collect();
            let is_released = |event: &&CloudEvent| {
                released.iter().any(|(id, it)| *id == event.id && it.cause == event.cause && it.kind >= event.kind)
            };
            let mut ids: Vec<String> = approvable.borrow().iter().filter(is_released).map(|it| it.id.clone()).collect();
            ids.retain(|id| !approved.contains(id));
            if !ids.is_empty() {
                imds.approve(&ids).await?;
                tracing::info!("azure: approved {}", text::one_line(&ids.join(", "), 200));
            }
            Ok(ids)
        };
        let backoff = Backoff::default().never_longer();
        let ids = agent.health.part("azure approval").keep_trying(backoff, approve_due).await;
        approved.extend(ids);
        tokio::select! {
            changed = snapshots.changed() => changed?,
            changed = approvable.changed() => changed?,
        }
    }
}
