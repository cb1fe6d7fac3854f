//! `lameduck uninstall`: removes lameduck from this machine or from an image.

use std::path::PathBuf;

use super::install::{connect_as_root, open_image, with_timeout};
use super::{Exit, Global, Outcome, failed};
use crate::agent;
use crate::agent::InstanceLock;
use crate::host::disk;
use crate::systemd::activation;
use crate::systemd::install::Root;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Remove it from the image mounted at DIR, and stop nothing
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

pub async fn run(args: Args, _global: Global) -> Outcome {
    let (root, manager) = match args.root {
        Some(root) => (open_image(&root)?, None),
        None => (Root("/".into()), Some(connect_as_root("uninstall").await?)),
    };
    if let Some(manager) = &manager {
        with_timeout(activation::stop(manager)).await?;
        disk::remove(&agent::variables::path()).map_err(failed)?;
        if let Some(lock) = InstanceLock::take().map_err(failed)?
            && agent::abandon_drain(lock).await.map_err(failed)?
        {
            warn!("the drain that was under way is called off; what it has done is not undone");
        }
    }
    let removed = root.uninstall().map_err(failed)?;
    removed.iter().for_each(|path| say!("removed {}", path.display()));
    if let Some(manager) = &manager {
        with_timeout(activation::reload_after_uninstall(manager)).await?;
    }
    match (root.package(), removed.is_empty()) {
        (Some(_), _) => say!("Disabled. The binary and its units belong to a package: remove that too."),
        (None, true) => say!("lameduck is not installed."),
        (None, false) => say!("Uninstalled: shutdowns are no longer held. The config and the history stay."),
    }
    Ok(Exit::Success)
}
