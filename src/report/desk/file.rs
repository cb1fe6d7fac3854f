//! Where the ledger outlives a crash. Without it a gate asks again, so a full or hung disk stops nothing.

use std::path::PathBuf;

use anyhow::Result;

use super::ledger::Ledger;
use crate::files;
use crate::write_queue::WriteQueue;

pub struct LedgerFile {
    path: PathBuf,
    queue: WriteQueue,
}

impl LedgerFile {
    pub fn new(path: PathBuf) -> Self {
        Self { queue: WriteQueue::new(path.clone()), path }
    }

    pub fn load(&self) -> Option<Ledger> {
        serde_json::from_slice(&files::read(&self.path, files::SMALL).ok()?).ok()
    }

    pub async fn save(&self, ledger: Ledger) -> Result<()> {
        let path = self.path.clone();
        self.queue.write(move || files::write_atomically(&path, &serde_json::to_vec(&ledger)?, 0o600)).await
    }
}
