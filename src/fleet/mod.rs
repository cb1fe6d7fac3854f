//! Limits how many machines of a group are down at once, with slots in etcd or Consul. The store is also a mailbox for
//! gates.
//!
//! A machine takes one of its group's slots before it drains, and gives it back when it is in service again.

mod active_settings;
pub mod history;
mod members;
mod overview;
pub mod pause;
mod record;
mod requests;
mod settings;
mod slots;
mod store_sync;
mod wait_status;

use active_settings::ActiveSettings;
use anyhow::Result;
use futures_util::future::OptionFuture;
use lameduck_core::drain::DesiredSlot;
use lameduck_core::fleet::reconcile::Owner;
pub use members::Member;
pub use overview::Overview;
use record::RecordWriter;
use ring::digest::{SHA256, digest};
pub use settings::Settings;
use slots::SlotClient;
pub use slots::release_by_name;
use store_sync::StoreSync;
use tokio::sync::watch;

use crate::host::identity::HostIdentity;
use crate::runner::AgentHandle;

/// Acts as a member of the configured group, if there is one. It follows the config itself, since a table may have to
/// stay in use after a reload. After an error it is started again.
pub async fn serve(configured: watch::Receiver<Option<Settings>>, agent: AgentHandle) -> Result<()> {
    let mut active = ActiveSettings::open(configured, agent.clone())?;
    let mut in_use = active.choose(None);
    loop {
        in_use = tokio::select! {
            Some(Err(error)) = OptionFuture::from(in_use.as_ref().map(|table| run_member(table, &agent))) => {
                return Err(error);
            }
            next = active.next_change(in_use.as_ref()) => next?,
        };
    }
}

async fn run_member(settings: &Settings, agent: &AgentHandle) -> Result<()> {
    let feed = agent.runner.subscribe();
    let (group, name, machine) = (settings.group()?, settings.name()?, machine_id(agent));
    let owner = Owner {
        name: name.clone(),
        slots: settings.slots,
        expire_after: settings.expire_after.map(|span| span.0),
        has_history: agent.has_history,
    };
    let is_queued = agent.state_dir.is_some() && agent.runner.snapshot().slot.desired == DesiredSlot::Wait;
    let slot_client = SlotClient::new(&group, owner, &machine, is_queued);
    let sync = StoreSync { group: &group, settings, agent };
    let record = RecordWriter { group: &group, settings, name: &name, agent };
    let mailbox = async {
        let takes_requests = settings.requests && agent.state_dir.is_some();
        if takes_requests { requests::serve(&group, &name, &machine, agent).await } else { Ok(()) }
    };
    tokio::try_join!(
        sync.sync_slot(&slot_client),
        record.publish(feed),
        record.sweep(),
        record.prune_history(),
        mailbox
    )
    .map(drop)
}

/// Identifies this machine in the store's keys. The id stays the same for as long as the saved run is this machine's
/// own, and so until its slot is released.
fn machine_id(agent: &AgentHandle) -> String {
    let Some(state_dir) = &agent.state_dir else {
        // A failed `lameduck run` may be repeated from another machine, which must find the same slot.
        return "run".to_owned();
    };
    let identity = format!("{} {}", HostIdentity::current(None).machine(), state_dir.display());
    hex::encode(&digest(&SHA256, identity.as_bytes()).as_ref()[..6])
}
