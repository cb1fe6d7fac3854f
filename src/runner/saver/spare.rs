//! Empty files with room reserved, in which a run is saved once the disk is full. Everything here blocks.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::host::disk;
use crate::runner::state_file;

/// A spare takes the place of the state file, whose room then makes the next spare. So the first has to have a second.
const NAMES: [&str; 2] = ["spare-1", "spare-2"];
/// The bytes for each: enough for a long plan, and the changes that are appended before the file is written afresh.
#[cfg(target_os = "linux")]
const ROOM: u32 = 512 << 10;

/// Makes the spares that the state file at `path` lacks, as far as the file system can.
pub fn reserve(path: &Path) {
    for spare in spares(path).filter(|spare| !is_ready(spare)) {
        if let Err(error) = make(&spare) {
            tracing::debug!("cannot reserve room in {}: {error}", spare.display());
        }
    }
}

/// Replaces the state file at `path` with a spare that holds `contents`. Returns false if there is none.
pub fn save_in_spare(path: &Path, contents: &[u8]) -> Result<bool> {
    let Some(spare) = spares(path).find(|spare| is_ready(spare)) else { return Ok(false) };
    state_file::append(&spare, contents)?;
    disk::rename(&spare, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()?;
    Ok(true)
}

fn spares(path: &Path) -> impl Iterator<Item = PathBuf> {
    NAMES.into_iter().map(|name| path.with_extension(name))
}

/// Whether the spare is empty and has its room. A full XFS refuses to reserve even room that a file has already.
#[cfg(target_os = "linux")]
fn is_ready(spare: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    spare.metadata().is_ok_and(|file| file.len() == 0 && file.blocks() * 512 >= ROOM.into())
}

#[cfg(target_os = "linux")]
fn make(spare: &Path) -> std::io::Result<()> {
    use std::os::unix::fs::OpenOptionsExt;

    use nix::fcntl::{FallocateFlags, fallocate};

    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(spare)?;
    // A part of the room would be of no use, and the disk needs it.
    fallocate(&file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, ROOM.into()).or_else(|error| {
        file.set_len(0)?;
        Err(error.into())
    })
}

#[cfg(not(target_os = "linux"))]
fn is_ready(_: &Path) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
fn make(_: &Path) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
