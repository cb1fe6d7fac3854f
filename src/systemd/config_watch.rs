//! Notices changes to logind's config. A limit that is set later may undercut the agent's, or be hidden by it.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::Result;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::logind_config::FOLDERS;
use crate::host::async_fd;

pub struct ConfigWatch {
    inotify: Inotify,
    readiness: AsyncFd<OwnedFd>,
}

impl ConfigWatch {
    pub fn start() -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let watch = Self { readiness: async_fd::register(inotify.as_fd().try_clone_to_owned()?)?, inotify };
        watch.watch_folders();
        Ok(watch)
    }

    /// A folder that does not exist is skipped. The watch on its parent shows when it is made.
    fn watch_folders(&self) {
        let changes = AddWatchFlags::IN_CLOSE_WRITE
            | AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_DELETE;
        for folder in FOLDERS.map(|folder| Path::new("/").join(folder)) {
            for folder in [folder.join("logind.conf.d"), folder] {
                let _ = self.inotify.add_watch(&folder, changes);
            }
        }
    }

    /// Waits until a file that may set the limit has changed. Safe to cancel.
    pub async fn changed(&self) -> Result<()> {
        let is_config =
            |name: &Path| name.ends_with("logind.conf.d") || name.extension().is_some_and(|end| end == "conf");
        loop {
            let events = self.readiness.async_io(Interest::READABLE, |_| Ok(self.inotify.read_events()?)).await?;
            if events.iter().filter_map(|event| event.name.as_ref()).any(|name| is_config(name.as_ref())) {
                self.watch_folders();
                return Ok(());
            }
        }
    }
}
