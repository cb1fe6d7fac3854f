//! logind's config files, for what logind does not show on the bus.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lameduck_remote::files;

/// The folders of logind's config. Of two files with one name, the one in the later folder counts.
pub const FOLDERS: [&str; 4] = ["usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd"];

/// Lists every file under `root` that sets `key`, with its value. The last one takes effect.
pub fn values(root: &Path, key: &str) -> Vec<(PathBuf, String)> {
    let folders = FOLDERS.map(|folder| root.join(folder));
    let main = folders.iter().map(|folder| folder.join("logind.conf")).rfind(|file| file.exists());
    let entries = folders.iter().flat_map(|folder| std::fs::read_dir(folder.join("logind.conf.d"))).flatten().flatten();
    let by_name: BTreeMap<_, _> = entries.map(|entry| (entry.file_name(), entry.path())).collect();
    let drop_ins = by_name.into_values().filter(|file| file.extension().is_some_and(|ending| ending == "conf"));
    let read = |file: PathBuf| {
        let bytes = files::read(&file, files::SMALL).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let (_, value) = text.lines().filter_map(|line| line.split_once('=')).rfind(|(name, _)| name.trim() == key)?;
        Some((file, value.trim().to_owned()))
    };
    main.into_iter().chain(drop_ins).filter_map(read).collect()
}

/// Whether a boolean `key` is set to true, in one of systemd's spellings.
pub fn is_on(key: &str) -> bool {
    let is_true = |value: &str| ["1", "yes", "y", "true", "t", "on"].iter().any(|it| it.eq_ignore_ascii_case(value));
    values(Path::new("/"), key).last().is_some_and(|(_, value)| is_true(value))
}
