//! The copies of a saved run: in memory, on disk, and in the fallback folder while the disk is behind.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::spare;
use crate::host::disk;
use crate::runner::state_file;

/// What the state file should contain. It is kept in memory, so that a failed write can be repeated at any time.
#[derive(Clone, Default)]
pub struct Contents(Arc<Mutex<Text>>);

#[derive(Default)]
struct Text {
    /// How often the contents have been replaced as a whole.
    generation: u64,
    bytes: Vec<u8>,
}

impl Contents {
    pub fn replace(&self, opening_line: Vec<u8>) {
        let mut text = lock(&self.0);
        *text = Text { generation: text.generation + 1, bytes: opening_line };
    }

    pub fn append(&self, line: &[u8]) {
        lock(&self.0).bytes.extend_from_slice(line);
    }

    pub fn size(&self) -> usize {
        lock(&self.0).bytes.len()
    }
}

/// A file that is kept equal to `Contents`.
pub struct FileCopy {
    pub path: PathBuf,
    state: Mutex<State>,
}

/// What is known of the file.
#[derive(Clone, Copy)]
enum State {
    /// The file may be missing, old or torn.
    Unknown,
    /// The file may contain a run that could not be read, which must not be overwritten.
    Unread,
    /// The file has the first `length` bytes of this generation of the contents.
    Written { generation: u64, length: usize },
}

impl FileCopy {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join(state_file::NAME), state: Mutex::new(State::Unknown) }
    }

    pub fn mark_unread(&self) {
        *lock(&self.state) = State::Unread;
    }

    /// Appends what the file lacks, or else writes it whole. This blocks.
    pub fn update(&self, contents: &Contents) -> Result<()> {
        let mut state = lock(&self.state);
        if matches!(*state, State::Unread) && self.path.try_exists()? {
            disk::rename(&self.path, &self.path.with_extension("unreadable"))?;
        }
        let before = std::mem::replace(&mut *state, State::Unknown);
        let text = lock(&contents.0);
        let start = match before {
            State::Written { generation, length } if generation == text.generation => length,
            _ => 0,
        };
        let after = State::Written { generation: text.generation, length: text.bytes.len() };
        let missing = text.bytes[start..].to_vec();
        drop(text);
        if start == 0 {
            if let Err(error) = state_file::create(&self.path, &missing)
                && !spare::save_in_spare(&self.path, &missing).unwrap_or(false)
            {
                return Err(error);
            }
        } else if state_file::append(&self.path, &missing).is_err() {
            drop(state);
            return self.update(contents);
        }
        *state = after;
        Ok(())
    }

    pub fn remove(&self) {
        *lock(&self.state) = State::Unknown;
        let _ = std::fs::remove_file(&self.path);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
