//! Which files of `conf.d` and `steps.d` count.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{MOST_STEPS, Trust};

/// What editors, patch tools and package managers leave behind, and notes kept beside scripts.
const IGNORED_ENDINGS: [&str; 17] = [
    "~",
    "#",
    ",v",
    ".bak",
    ".old",
    ".orig",
    ".rej",
    ".save",
    ".swp",
    ".swo",
    ".tmp",
    ".disabled",
    ".rpmnew",
    ".rpmsave",
    ".rpmorig",
    ".pacnew",
    ".md",
];
const IGNORED_PARTS: [&str; 4] = [".dpkg-", ".ucf-", ".save.", ":zone.identifier"];
const IGNORED_NAMES: [&str; 4] = ["readme", "readme.txt", "thumbs.db", "desktop.ini"];

fn is_leftover(name: &str) -> bool {
    let name = name.to_lowercase();
    name.starts_with(['.', '#'])
        || IGNORED_NAMES.contains(&name.as_str())
        || IGNORED_ENDINGS.iter().any(|ending| name.ends_with(ending))
        || IGNORED_PARTS.iter().any(|part| name.contains(part))
}

/// The files of `folder` in name order, or none if it does not exist.
pub fn list(folder: &Path, trust: Trust) -> Result<Vec<PathBuf>> {
    let look = || format!("cannot list {}", folder.display());
    let entries = match folder.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(look)?,
    };
    trust.check(folder, None)?;
    let mut files = Vec::new();
    for entry in entries {
        let entry = entry.with_context(look)?;
        if !is_leftover(&entry.file_name().to_string_lossy()) && !entry.path().is_dir() {
            files.push(entry.path());
            ensure!(files.len() <= MOST_STEPS, "{} holds more than the limit of {MOST_STEPS} files", folder.display());
        }
    }
    files.sort();
    Ok(files)
}
