//! Ctrl-C, SIGTERM and SIGHUP, for the commands that run on any system.

use std::io;

use lameduck_remote::roll::terraform::Interrupt;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// Gets a message for each Ctrl-C, and for the first SIGTERM or closed terminal. From this call on, none of them ends the
/// process.
pub fn interrupts() -> io::Result<mpsc::UnboundedReceiver<Interrupt>> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        let mut signals = vec![
            (signal(SignalKind::interrupt())?, Interrupt::CtrlC),
            (signal(SignalKind::terminate())?, Interrupt::Terminate),
        ];
        if !runs_under_nohup() {
            signals.push((signal(SignalKind::hangup())?, Interrupt::Hangup));
        }
        signals
    };
    #[cfg(windows)]
    let signals = [(tokio::signal::windows::ctrl_c()?, Interrupt::CtrlC)];

    let (sender, receiver) = mpsc::unbounded_channel();
    for (mut signal, kind) in signals {
        let sender = sender.clone();
        // A shell or `timeout` sends the others twice, and a second interrupt would have Terraform drop its state.
        tokio::task::spawn_local(async move {
            while signal.recv().await.is_some() && sender.send(kind).is_ok() && kind == Interrupt::CtrlC {}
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
