//! logind's delay lock. It lasts until every copy is closed, and systemd's fd store keeps one through a crash.

use std::cell::RefCell;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use sd_notify::NotifyState::{Custom, FdName, FdStore, FdStoreRemove};

const STORED_AS: &str = "delay-lock";

/// What systemd handed to this process.
pub struct Inherited(Vec<OwnedFd>);

/// Takes over the fd store. Must be called once, before anything is spawned: a child would hold the lock too.
pub fn inherit() -> Inherited {
    let stored = sd_notify::listen_fds_with_names().into_iter().flatten().filter(|(_, name)| name == STORED_AS);
    // SAFETY: systemd opened these for this very process, and nothing else in it takes them.
    Inherited(stored.map(|(fd, _)| unsafe { OwnedFd::from_raw_fd(fd) }).collect())
}

pub struct Lock(RefCell<Vec<OwnedFd>>);

impl From<Inherited> for Lock {
    fn from(inherited: Inherited) -> Self {
        Self(RefCell::new(inherited.0))
    }
}

impl Lock {
    pub fn is_held(&self) -> bool {
        !self.0.borrow().is_empty()
    }

    /// Holds `new` in place of any earlier lock.
    pub fn hold(&self, new: OwnedFd) {
        self.release();
        // With polling on, systemd would drop its copy when logind restarts.
        if let Err(error) =
            sd_notify::notify_with_fds(&[FdStore, FdName(STORED_AS), Custom("FDPOLL=0")], &[new.as_fd()])
        {
            tracing::warn!("cannot store the lock with systemd, so it would not outlast a crash: {error}");
        }
        self.0.borrow_mut().push(new);
    }

    pub fn release(&self) {
        if self.is_held() {
            if let Err(error) = sd_notify::notify(&[FdStoreRemove, FdName(STORED_AS)]) {
                tracing::warn!("cannot take the lock from systemd, so a shutdown waits for logind's limit: {error}");
            }
            self.0.take();
        }
    }
}
