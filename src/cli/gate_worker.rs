//! Runs a gate in a second process, which takes the request back if the first, or whoever started that, is killed.
//!
//! On Ctrl-C, Terraform kills a provisioner's process at once. The request would stay, and drain a machine whose
//! destroy was called off. The worker's input is a pipe from the first process, so it ends when that does.

use std::io::Read;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tokio_util::sync::CancellationToken;

use super::Exit;

/// Set in the worker's environment.
const MARK: &str = "LAMEDUCK_GATE_WORKER";

pub fn is_this_process() -> bool {
    std::env::var_os(MARK).is_some()
}

/// Runs this command again as the worker, and returns how that ended. Cancelling `stop` stops the worker too.
pub async fn run(stop: CancellationToken) -> Result<Exit> {
    let orphaned = until_orphaned();
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(MARK, "1").stdin(Stdio::piped());
    // In a group of its own, it outlives a kill of this process's whole group too.
    #[cfg(unix)]
    command.process_group(0);
    let mut worker = command.spawn().context("cannot start the gate's second process")?;
    let lifeline = worker.stdin.take();
    tokio::select! {
        _ = worker.wait() => {}
        () = stop.cancelled() => {}
        () = orphaned => {}
    }
    drop(lifeline);
    let status = worker.wait().await?;
    let exits = [Exit::Success, Exit::Failed, Exit::Usage, Exit::NoVerdict];
    match exits.into_iter().find(|exit| status.code() == Some(*exit as i32)) {
        Some(exit) => Ok(exit),
        None => bail!("the gate's second process ended with {status}"),
    }
}

/// Returns once the process that started this one has gone. Linux's signal for that follows a thread, not a process.
#[cfg(unix)]
fn until_orphaned() -> impl Future<Output = ()> {
    let parent = std::os::unix::process::parent_id();
    async move {
        while std::os::unix::process::parent_id() == parent {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    }
}

/// Windows gives an orphan no new parent.
#[cfg(windows)]
async fn until_orphaned() {
    std::future::pending().await
}

/// In the worker: cancels `stop` once the first process has gone.
pub fn stop_with_first_process(stop: CancellationToken) -> Result<()> {
    let wait = move || {
        let _ = std::io::stdin().read_to_end(&mut Vec::new());
        stop.cancel();
    };
    Ok(std::thread::Builder::new().spawn(wait).map(drop)?)
}
