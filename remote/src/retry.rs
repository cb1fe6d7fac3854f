//! The one retry policy: which errors are transient, and how long to pause before the next attempt.

use std::fmt;
use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::Result;

/// A server's `Retry-After` is followed up to this long.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Wraps an error that may go away if the call is repeated.
#[derive(Debug)]
struct Transient {
    error: anyhow::Error,
    pause: Option<Duration>,
    nothing_listens: bool,
}

impl fmt::Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.error)
    }
}

impl std::error::Error for Transient {}

/// Marks `error` as worth a retry.
pub fn transient(error: impl Into<anyhow::Error>) -> anyhow::Error {
    transient_for(error, None)
}

/// Like [`transient`], with the pause that the server asked for in `Retry-After`.
pub(crate) fn transient_for(error: impl Into<anyhow::Error>, pause: Option<Duration>) -> anyhow::Error {
    Transient { error: error.into(), pause, nothing_listens: false }.into()
}

/// The transient error of a connection that failed with `cause`.
pub fn failed_connection(error: anyhow::Error, cause: Option<&io::Error>) -> anyhow::Error {
    let nothing_listens =
        cause.is_some_and(|cause| matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound));
    Transient { error, pause: None, nothing_listens }.into()
}

/// Whether the connection was refused, or its socket is missing.
pub fn nothing_listens(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Transient>().is_some_and(|transient| transient.nothing_listens)
}

/// Replaces the error `old` by `new`. If `old` is transient, so is the result, with the same details.
pub(crate) fn reworded(old: &anyhow::Error, new: anyhow::Error) -> anyhow::Error {
    match old.downcast_ref::<Transient>() {
        Some(&Transient { pause, nothing_listens, .. }) => Transient { error: new, pause, nothing_listens }.into(),
        None => new,
    }
}

/// `error` without the pause that its server asked for.
pub(crate) fn without_pause(mut error: anyhow::Error) -> anyhow::Error {
    if let Some(transient) = error.downcast_mut::<Transient>() {
        transient.pause = None;
    }
    error
}

pub fn is_transient(error: &anyhow::Error) -> bool {
    error.is::<Transient>()
}

/// Pauses that double up to a cap, with jitter so that the machines of a fleet do not all retry at once.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
    max_retry_after: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(250), Duration::from_secs(5))
    }
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first, max_retry_after: MAX_RETRY_AFTER }
    }

    /// Follows a server's `Retry-After` only up to the longest pause, for a call that others wait for.
    pub fn never_longer(self) -> Self {
        Self { max_retry_after: self.longest, ..self }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = jitter(self.next);
        self.next = self.next.saturating_mul(2).min(self.longest);
        pause
    }

    /// Sleeps for the next pause, or longer if the server behind `error` asked for that.
    pub async fn pause_after(&mut self, error: &anyhow::Error) {
        let requested = error.downcast_ref::<Transient>().and_then(|transient| transient.pause);
        let requested = requested.unwrap_or_default().min(self.max_retry_after);
        tokio::time::sleep(self.next_pause().max(requested)).await;
    }
}

/// `pause`, lengthened by up to a quarter.
pub fn jitter(pause: Duration) -> Duration {
    pause.mul_f64(1.0 + fastrand::f64() / 4.0)
}

/// Repeats `call` until it succeeds or fails with an error that is not transient. The caller bounds the time.
pub async fn while_transient<T>(
    mut call: impl AsyncFnMut() -> Result<T>,
    mut on_error: impl FnMut(&anyhow::Error),
) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match call().await {
            Err(error) if is_transient(&error) => {
                on_error(&error);
                backoff.pause_after(&error).await;
            }
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn context_keeps_an_error_transient() {
        let error = transient(anyhow!("refused")).context("cannot list pods");
        assert!(is_transient(&error));
        assert_eq!(format!("{error:#}"), "cannot list pods: refused");
        assert!(!is_transient(&anyhow!("forbidden")));
    }

    #[test]
    fn pauses_double_up_to_the_cap() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(3));
        let seconds: Vec<u64> = (0..4).map(|_| backoff.next_pause().as_secs()).collect();
        assert_eq!(seconds, [1, 2, 3, 3]);
    }
}
