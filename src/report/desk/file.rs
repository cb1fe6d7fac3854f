//! Where the ledger outlives a crash. Without it a gate asks again, so a full or hung disk stops nothing.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::Mutex;

use super::ledger::Ledger;
use crate::files;

/// How long a request waits for the disk.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct LedgerFile {
    path: PathBuf,
    /// Held until a write ends, so that the next cannot overtake one that outlasted our patience.
    writing: Arc<Mutex<()>>,
}

impl LedgerFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, writing: Arc::default() }
    }

    pub fn load(&self) -> Option<Ledger> {
        serde_json::from_slice(&files::read(&self.path, files::SMALL).ok()?).ok()
    }

    pub async fn save(&self, ledger: Ledger) -> Result<()> {
        let write = async {
            let (turn, path) = (self.writing.clone().lock_owned().await, self.path.clone());
            let write = move || {
                let _turn = turn;
                files::write_atomically(&path, &serde_json::to_vec(&ledger)?, 0o600)
            };
            tokio::task::spawn_blocking(write).await?
        };
        tokio::time::timeout(PATIENCE, write).await.with_context(|| format!("{} is too slow", self.path.display()))?
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[tokio::test]
    async fn a_write_that_hangs_is_neither_waited_for_nor_overtaken() {
        let folder = tempfile::tempdir().unwrap();
        let file = LedgerFile::new(folder.path().join("requests.json"));
        let mut ledger = Ledger::default();
        ledger.newest = Some(Timestamp::UNIX_EPOCH);

        let hung = file.writing.lock().await;
        assert!(file.save(ledger.clone()).await.is_err());
        assert!(file.load().is_none());
        drop(hung);

        // On a busy disk this write too may outlast the call.
        let _ = file.save(ledger).await;
        let _ended = file.writing.lock().await;
        assert_eq!(file.load().unwrap().newest, Some(Timestamp::UNIX_EPOCH));
    }
}
