//! A started program, until its exit status has been collected.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

/// One that is dropped early is still collected, so that it leaves no zombie.
pub struct Child {
    id: Pid,
    collected: bool,
}

impl Child {
    pub fn new(id: Pid) -> Self {
        Self { id, collected: false }
    }

    /// Safe to cancel.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = exit_of(self.id).await;
        self.collected = true;
        status
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.collected, tokio::runtime::Handle::try_current()) {
            runtime.spawn(exit_of(self.id));
        }
    }
}

async fn exit_of(id: Pid) -> io::Result<ExitStatus> {
    let mut exits = signal(SignalKind::child())?;
    let mut status = 0;
    // SAFETY: `status` is ours to write. nix's version would refuse the status of a real-time signal.
    while Errno::result(unsafe { libc::waitpid(id.as_raw(), &mut status, libc::WNOHANG) })? == 0 {
        exits.recv().await.ok_or(io::ErrorKind::Interrupted)?;
    }
    Ok(ExitStatus::from_raw(status))
}
