//! Installs and removes lameduck's files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use lameduck_remote::{blocking, files};
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::linkat;

use super::unit_files::{PACKAGED_BINARY, Prefix, UNITS, container_drop_ins, units};
use super::{AGENT_UNIT, limit, notify};
use crate::host::disk;
use crate::host::paths::DEFAULT_CONFIG;

const PRESET: (&str, &str) =
    ("/etc/systemd/system-preset/50-lameduck.preset", include_str!("../../systemd/50-lameduck.preset"));
const UNIT_FOLDER: &str = "/etc/systemd/system";
const WANTS_FOLDER: &str = "/etc/systemd/system/multi-user.target.wants";
const BINARY: &str = "/usr/local/bin/lameduck";
pub(super) const SELINUX_LABEL: &str = "security.selinux";
const PACKAGED_UNIT_FOLDERS: [&str; 2] = ["/usr/lib/systemd/system", "/lib/systemd/system"];
/// A copy of the binary, which the guard's unit runs if the installed one does not work.
const SPARE_BINARY: &str = "/var/lib/lameduck/spare";
const OWN_BINARY: &str = "/proc/self/exe";
const LARGEST_BINARY: u64 = 1 << 30;

/// The file system to install into: this machine's, or an image's.
pub struct Root(pub PathBuf);

impl Root {
    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The folder of the units, if a package has installed lameduck.
    pub fn package(&self) -> Option<&'static str> {
        let has_units = |folder: &&str| self.join(folder).join(AGENT_UNIT).exists();
        let folder = PACKAGED_UNIT_FOLDERS.into_iter().find(has_units)?;
        self.join(PACKAGED_BINARY).exists().then_some(folder)
    }

    /// The path of the binary that the units are to run. A package's binary is used in place, since its upgrades would
    /// not update a copy. Without a `prefix`, an earlier install's stays.
    pub fn binary(&self, prefix: Option<&Prefix>) -> Result<String> {
        if self.package().is_some() {
            ensure!(prefix.is_none(), "a package has installed {PACKAGED_BINARY}, so leave out --prefix");
            return Ok(PACKAGED_BINARY.to_owned());
        }
        Ok(prefix.map(Prefix::binary).or_else(|| self.installed_copy()).unwrap_or_else(|| BINARY.to_owned()))
    }

    /// The copy of the binary that an earlier install's unit runs.
    fn installed_copy(&self) -> Option<String> {
        let unit = files::read_text(&self.join(UNIT_FOLDER).join(AGENT_UNIT)).ok()?;
        let program = unit.lines().find_map(|line| line.strip_prefix("ExecStart="))?.split(' ').next()?;
        let is_packaged = program == PACKAGED_BINARY && self.package().is_some();
        (program.ends_with("/bin/lameduck") && !is_packaged).then(|| program.to_owned())
    }

    /// Writes and enables whatever is not in place yet, and returns the paths that changed.
    pub fn install(&self, binary: &str, config: &Path) -> Result<Vec<PathBuf>> {
        let command = command_line(binary, config)?;
        let mut changed = Vec::new();
        if self.package().is_none() {
            let bytes = files::read(Path::new(OWN_BINARY), LARGEST_BINARY)?;
            changed.extend(self.write(Path::new(binary), &bytes, 0o755).map_err(advise_prefix)?);
            changed.extend(self.write(Path::new(PRESET.0), PRESET.1.as_bytes(), 0o644)?);
            for (path, text) in container_drop_ins() {
                changed.extend(self.write(Path::new(&path), text.as_bytes(), 0o644)?);
            }
        }
        // A package's units serve as they are, unless the command line must name another config.
        let packaged = if command == PACKAGED_BINARY { self.package() } else { None };
        for (name, text) in units(&command) {
            let unit_file = Path::new(UNIT_FOLDER).join(name);
            changed.extend(match packaged {
                Some(_) => remove(self.join(&unit_file))?,
                None => self.write(&unit_file, text.as_bytes(), 0o644)?,
            });
            changed.extend(self.enable(name, &packaged.map_or(unit_file, |folder| Path::new(folder).join(name)))?);
        }
        Ok(changed)
    }

    /// Removes what `install` wrote, and returns the removed paths.
    pub fn uninstall(&self) -> Result<Vec<PathBuf>> {
        let units = [WANTS_FOLDER, UNIT_FOLDER].map(|folder| UNITS.map(|(name, _)| Path::new(folder).join(name)));
        let binary = self.installed_copy().unwrap_or_else(|| BINARY.to_owned());
        let files = [PRESET.0, &binary, SPARE_BINARY].into_iter().chain(limit::DROP_INS);
        let all = units.into_iter().flatten().chain(files.map(PathBuf::from));
        let all = all.chain(container_drop_ins().map(|(path, _)| path.into()));
        // Removing even a missing file fails on a read-only file system.
        let all = all.filter(|path| self.join(path).symlink_metadata().is_ok());
        let removed = all.filter_map(|path| remove(self.join(path)).transpose()).collect();
        for (path, _) in container_drop_ins() {
            // A folder with somebody else's drop-in stays.
            let _ = self.join(path).parent().map(std::fs::remove_dir);
        }
        removed
    }

    /// Writes a file unless it is already as wanted. Returns its path if it was written.
    fn write(&self, path: &Path, bytes: &[u8], mode: u32) -> Result<Option<PathBuf>> {
        let path = self.join(path);
        let is_alike = |file: std::fs::Metadata| file.len() == bytes.len() as u64 && file.mode() & 0o777 == mode;
        if path.symlink_metadata().is_ok_and(is_alike) && files::read(&path, LARGEST_BINARY)? == bytes {
            return Ok(None);
        }
        disk::write_atomically(&path, bytes, mode)?;
        self.label(&path)?;
        Ok(Some(path))
    }

    /// Does what `systemctl enable` does, since the builder of an image may have no systemctl.
    fn enable(&self, name: &str, unit: &Path) -> Result<Option<PathBuf>> {
        let folder = self.join(WANTS_FOLDER);
        let link = folder.join(name);
        if link.read_link().is_ok_and(|target| target == unit) {
            return Ok(None);
        }
        remove(link.clone())?;
        let create = || {
            std::fs::create_dir_all(&folder)?;
            std::os::unix::fs::symlink(unit, &link)?;
            std::fs::File::open(&folder)?.sync_all()
        };
        create().with_context(|| format!("cannot create {}", link.display()))?;
        self.label(&link)?;
        Ok(Some(link))
    }

    /// Gives a new file, and its new folders, the SELinux label of the folder above. A kernel that runs SELinux does that
    /// itself, but an image's builder may not, and the image's systemd may not read a file without a label.
    fn label(&self, path: &Path) -> Result<()> {
        let mut unlabelled = Vec::new();
        for place in path.ancestors().take_while(|place| place.starts_with(&self.0)) {
            let Some(label) = xattr::get(place, SELINUX_LABEL).ok().flatten() else {
                unlabelled.push(place);
                continue;
            };
            let set = |new: &&Path| {
                xattr::set(new, SELINUX_LABEL, &label).with_context(|| format!("cannot label {}", new.display()))
            };
            return unlabelled.iter().try_for_each(set);
        }
        Ok(())
    }
}

fn advise_prefix(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::ReadOnlyFilesystem) => {
            anyhow!("{error:#}; choose another place, as with --prefix /opt")
        }
        _ => error,
    }
}

/// Saves a spare binary for the guard, in case the installed one is deleted or replaced by a broken one.
pub async fn keep_spare_binary() {
    if notify::is_supervised()
        && let Err(error) = blocking::run(SPARE_BINARY, write_spare_binary).await.flatten()
    {
        tracing::warn!("the guard has no spare binary: {error:#}");
    }
}

fn write_spare_binary() -> Result<()> {
    if file_identity(SPARE_BINARY) == file_identity(OWN_BINARY) {
        return Ok(());
    }
    // A hard link takes no space, but cannot cross file systems.
    let link = Path::new(SPARE_BINARY).with_extension("new");
    remove(link.clone())?;
    if linkat(AT_FDCWD, OWN_BINARY, AT_FDCWD, &link, AtFlags::AT_SYMLINK_FOLLOW).is_ok() {
        return Ok(std::fs::rename(link, SPARE_BINARY)?);
    }
    let binary = files::read(Path::new(OWN_BINARY), LARGEST_BINARY)?;
    Root("/".into()).write(Path::new(SPARE_BINARY), &binary, 0o755).map(drop)
}

pub(super) fn file_identity(path: &str) -> Option<(u64, u64)> {
    std::fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// Removes a file, and returns its path if it existed.
fn remove(path: PathBuf) -> Result<Option<PathBuf>> {
    Ok(disk::remove(&path)?.then_some(path))
}

/// Formats the program and its config for a unit's `Exec…=` line.
fn command_line(binary: &str, config: &Path) -> Result<String> {
    if config == Path::new(DEFAULT_CONFIG) {
        return Ok(binary.to_owned());
    }
    let path = config.to_str().filter(|path| !path.contains(char::is_control));
    let path = path.with_context(|| format!("a unit cannot name the config {config:?}; give it a plain name"))?;
    let quoted = path.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%").replace('$', "$$");
    Ok(format!("{binary} --config \"{quoted}\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_path_stays_text_in_a_unit() {
        let line = |path: &str| command_line(BINARY, Path::new(path));
        assert_eq!(line(DEFAULT_CONFIG).unwrap(), BINARY);
        assert_eq!(line(r#"/a b/%n$X"\.toml"#).unwrap(), format!(r#"{BINARY} --config "/a b/%%n$$X\"\\.toml""#));
        assert!(line("/a\nExecStart=/bin/x").is_err());
    }
}
