//! Ctrl-C, SIGTERM and SIGHUP, for the commands that run on any system.

use std::io;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// Gets a message for each Ctrl-C, SIGTERM or closed terminal. From this call on, none of them ends the process.
pub fn interrupts() -> io::Result<mpsc::UnboundedReceiver<()>> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        let hangup = (!runs_under_nohup()).then(SignalKind::hangup);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
        kinds.map(signal).collect::<io::Result<Vec<_>>>()?
    };
    #[cfg(windows)]
    let signals = [tokio::signal::windows::ctrl_c()?];

    let (sender, receiver) = mpsc::unbounded_channel();
    for mut signal in signals {
        let sender = sender.clone();
        tokio::task::spawn_local(async move { while signal.recv().await.is_some() && sender.send(()).is_ok() {} });
    }
    Ok(receiver)
}

/// Whether SIGHUP was ignored when the process began. Asking makes it so, until the caller catches it.
#[cfg(unix)]
pub fn runs_under_nohup() -> bool {
    use nix::sys::signal::{SigHandler, Signal, signal};
    // SAFETY: ignoring a signal runs no code.
    matches!(unsafe { signal(Signal::SIGHUP, SigHandler::SigIgn) }, Ok(SigHandler::SigIgn))
}

/// A token that the first of the [`interrupts`] cancels.
pub fn stop_token() -> io::Result<CancellationToken> {
    let (mut interrupts, stop) = (interrupts()?, CancellationToken::new());
    let cancelled = stop.clone();
    tokio::task::spawn_local(async move {
        interrupts.recv().await;
        cancelled.cancel();
    });
    Ok(stop)
}
