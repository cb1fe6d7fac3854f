//! Ctrl-C, SIGTERM and SIGHUP, for the commands that run on any system.

use std::io;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// Gets a message for each Ctrl-C, SIGTERM or closed terminal. From this call on, none of them ends the process.
pub fn interrupts() -> io::Result<mpsc::UnboundedReceiver<()>> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        let mut signals = vec![(signal(SignalKind::interrupt())?, true), (signal(SignalKind::terminate())?, true)];
        if !runs_under_nohup() {
            // Both the shell and the kernel send it, and a second interrupt would have Terraform drop its state.
            signals.push((signal(SignalKind::hangup())?, false));
        }
        signals
    };
    #[cfg(windows)]
    let signals = [(tokio::signal::windows::ctrl_c()?, true)];

    let (sender, receiver) = mpsc::unbounded_channel();
    for (mut signal, may_repeat) in signals {
        let sender = sender.clone();
        tokio::task::spawn_local(async move {
            while signal.recv().await.is_some() && sender.send(()).is_ok() && may_repeat {}
        });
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
