//! Slots and a mailbox on etcd or Consul, so that only so many machines of a group are down at once.

mod group;
mod keeper;
mod mailbox;
mod members;
mod overview;
mod reason;
mod rules;
mod settings;
mod slots;
mod store;

use anyhow::Result;
use ring::digest::{SHA256, digest};

pub use group::Group;
pub use mailbox::Target;
pub use members::Member;
pub use overview::Overview;
pub use settings::Settings;
pub use store::{Access, Backend, Credentials};

use crate::runner::{Identity, Link};
use keeper::Keeper;
use slots::Claimant;

/// Runs for as long as the table is configured. After an error it is started again, with backoff.
pub async fn serve(settings: Settings, link: Link) -> Result<()> {
    let feed = link.runner.subscribe();
    let (group, name) = (settings.group()?, settings.name()?);
    let claimant = Claimant::new(&group, &settings, &name, &machine(&link));
    let keeper = Keeper { group: &group, settings: &settings, name: &name, link: &link };
    let mail = async {
        let takes_requests = settings.requests && link.state_dir.is_some();
        if takes_requests { mailbox::attend(&group, &name, &link).await } else { Ok(()) }
    };
    tokio::try_join!(keeper.keep_slot(&claimant), keeper.publish(feed), keeper.sweep(), mail).map(drop)
}

/// Stays the same for as long as the saved run is this machine's own, and so for as long as it owes a release.
fn machine(link: &Link) -> String {
    let Some(state_dir) = &link.state_dir else {
        // A failed `lameduck run` is repeated from wherever its operator is.
        return "run".to_owned();
    };
    let identity = format!("{} {}", Identity::current(None).machine(), state_dir.display());
    hex::encode(&digest(&SHA256, identity.as_bytes()).as_ref()[..6])
}
