//! A started program, until its exit status has been collected.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::Result;
use nix::errno::Errno;
use nix::libc;
use nix::unistd::Pid;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// One that is dropped early is still collected, so that it leaves no zombie.
pub struct Child {
    pub id: Pid,
    /// `None` once the status is collected.
    exits: Option<Signal>,
}

impl Child {
    pub fn of(start: impl FnOnce() -> Result<Pid>) -> Result<Self> {
        // First: had our own parent left SIGCHLD ignored, an early exit status would be thrown away.
        let exits = Some(signal(SignalKind::child())?);
        Ok(Self { id: start()?, exits })
    }

    /// Safe to cancel.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = exit_of(self.id, self.exits.as_mut().ok_or(Errno::ECHILD)?).await;
        self.exits = None;
        status
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let (Some(mut exits), Ok(runtime)) = (self.exits.take(), tokio::runtime::Handle::try_current()) {
            let id = self.id;
            runtime.spawn(async move { exit_of(id, &mut exits).await });
        }
    }
}

async fn exit_of(id: Pid, exits: &mut Signal) -> io::Result<ExitStatus> {
    let mut status = 0;
    // SAFETY: `status` is ours to write. nix's version would refuse the status of a real-time signal.
    while Errno::result(unsafe { libc::waitpid(id.as_raw(), &mut status, libc::WNOHANG) })? == 0 {
        exits.recv().await.ok_or(io::ErrorKind::Interrupted)?;
    }
    Ok(ExitStatus::from_raw(status))
}
