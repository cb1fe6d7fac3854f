//! Writes to a disk that may hang: in order, off the thread, and waited for only briefly.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::OptionFuture;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};
use tokio::time::timeout;

/// How long a drain waits for its disk.
pub const PATIENCE: Duration = Duration::from_secs(1);

pub struct WriteQueue {
    /// The file or folder to name in an error.
    place: PathBuf,
    last: Cell<Option<JoinHandle<()>>>,
}

impl WriteQueue {
    pub fn new(place: PathBuf) -> Self {
        Self { place, last: Cell::new(None) }
    }

    /// A write that is too slow still lands in its turn, if the machine lasts that long.
    pub async fn write(&self, write: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let stuck = self.last.take().filter(|earlier| !earlier.is_finished());
        let patience = if stuck.is_some() { Duration::ZERO } else { PATIENCE };
        let (tell, written) = oneshot::channel();
        self.last.set(Some(spawn_local(async move {
            OptionFuture::from(stuck).await;
            let _ = tell.send(spawn_blocking(write).await);
        })));
        timeout(patience, written).await.map_err(|_| anyhow!("{} is too slow", self.place.display()))???
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;
    use tokio::task::LocalSet;

    use super::*;

    #[tokio::test]
    async fn a_write_that_hangs_is_neither_waited_for_nor_overtaken_nor_lost() {
        let queue = WriteQueue::new("/state".into());
        let (release, hang) = std::sync::mpsc::channel();
        let (first, mut landed) = mpsc::unbounded_channel();
        let second = first.clone();
        let test = async {
            let hung = queue.write(move || Ok(first.send(hang.recv()?)?)).await;
            assert_eq!(hung.unwrap_err().to_string(), "/state is too slow");
            assert!(queue.write(move || Ok(second.send("second")?)).await.is_err());
            release.send("first").unwrap();
            assert_eq!([landed.recv().await, landed.recv().await], [Some("first"), Some("second")]);
        };
        LocalSet::new().run_until(test).await;
    }
}
