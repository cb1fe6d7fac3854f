//! Empty files with room reserved, in which a run is saved once the disk is full. Everything here blocks.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::host::disk;
use crate::runner::state_file;

/// A spare takes the place of the state file, whose room then makes the next spare. So the first has to have a second.
const NAMES: [&str; 2] = ["spare-1", "spare-2"];

/// Makes the spares for the state file at `path`, as far as the file system can.
pub fn reserve(path: &Path) {
    for spare in spares(path) {
        if let Err(error) = make(&spare) {
            tracing::debug!("cannot reserve room in {}: {error}", spare.display());
            let _ = std::fs::remove_file(&spare);
        }
    }
}

/// Replaces the state file at `path` with a spare that holds `contents`. Returns false if there is none.
pub fn save_in_spare(path: &Path, contents: &[u8]) -> Result<bool> {
    let is_unused = |spare: &PathBuf| spare.metadata().is_ok_and(|file| file.len() == 0);
    let Some(spare) = spares(path).find(is_unused) else { return Ok(false) };
    let saved = state_file::append(&spare, contents).and_then(|()| disk::rename(&spare, path));
    reserve(path);
    saved?;
    File::open(path.parent().unwrap_or(path))?.sync_all()?;
    Ok(true)
}

fn spares(path: &Path) -> impl Iterator<Item = PathBuf> {
    NAMES.into_iter().map(|name| path.with_extension(name))
}

#[cfg(target_os = "linux")]
fn make(spare: &Path) -> std::io::Result<()> {
    use std::os::unix::fs::OpenOptionsExt;

    use nix::fcntl::{FallocateFlags, fallocate};

    /// Enough for a long plan, and the changes that are appended before the file is written afresh.
    const ROOM: i64 = 512 << 10;

    let file = File::options().append(true).create(true).mode(0o600).open(spare)?;
    // Emptying a file gives up its room, even if it is empty already.
    if file.metadata()?.len() > 0 {
        file.set_len(0)?;
    }
    Ok(fallocate(&file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, ROOM)?)
}

#[cfg(not(target_os = "linux"))]
fn make(_: &Path) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
