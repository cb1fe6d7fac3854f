//! Reads and raises `InhibitDelayMaxSec`, the longest time for which logind delays a shutdown.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lameduck_core::drain::Plan;
use lameduck_core::text;
use lameduck_remote::files;
use lameduck_remote::values::Period;

use super::install::SELINUX_LABEL;
use super::logind::{Logind, NO_LIMIT};
use super::{Manager, logind_config};
use crate::host::disk;

/// The file in which the agent sets the limit. Its name sorts first, so that it hides no higher limit that is set later:
/// the kubelet reads its own back at once. It is in /run so that it leaves no trace in an image.
const FIRST_DROP_IN: &str = "/run/systemd/logind.conf.d/00-lameduck.conf";
/// The file that it uses instead to override a lower limit. Its name sorts last, even after `unattended-upgrades-…`.
pub const LAST_DROP_IN: &str = "/run/systemd/logind.conf.d/zz-lameduck.conf";
pub const DROP_INS: [&str; 2] = [FIRST_DROP_IN, LAST_DROP_IN];
/// The time after a run's deadline for ending steps and sending the last report.
const MARGIN: Duration = Duration::from_secs(30);
const RELOAD_TIMEOUT: Duration = Duration::from_secs(10);

/// A file that sets the limit, and the value that it sets.
#[derive(Debug, PartialEq)]
pub struct Setting {
    pub file: PathBuf,
    pub limit: Duration,
}

impl Setting {
    pub fn is_ours(&self) -> bool {
        DROP_INS.map(Path::new).contains(&self.file.as_path())
    }

    fn is_drop_in(&self) -> bool {
        self.file.parent().is_some_and(|folder| folder.ends_with("logind.conf.d"))
    }
}

/// The lowest limit that cuts no run short. It leaves out the wait for a fleet slot, which a shutdown skips.
pub fn needed(plan: &Plan) -> Duration {
    Duration::from_secs(plan.timeout.saturating_add(MARGIN).as_secs())
}

/// Lists every file under `root` that sets the limit. The last one takes effect.
pub fn settings(root: &Path) -> Vec<Setting> {
    let values = logind_config::values(root, "InhibitDelayMaxSec");
    values.into_iter().map(|(file, value)| Setting { file, limit: parse_limit(&value) }).collect()
}

/// A value that the agent cannot read counts as zero, so that it is overridden: logind may well accept it.
fn parse_limit(value: &str) -> Duration {
    match value {
        "infinity" => NO_LIMIT,
        value => value.parse::<Period>().map_or(Duration::ZERO, |period| period.0),
    }
}

/// Makes logind's limit at least `needed`, and never less than it would be without lameduck.
pub async fn raise(logind: &Logind, needed: Duration) -> Result<()> {
    let other = settings(Path::new("/")).into_iter().rfind(|setting| !setting.is_ours());
    let must_override = other.as_ref().is_some_and(|other| other.is_drop_in() && other.limit < needed);
    let [ours, unused] =
        if must_override { [LAST_DROP_IN, FIRST_DROP_IN] } else { [FIRST_DROP_IN, LAST_DROP_IN] }.map(Path::new);
    let wanted = other.map_or(needed, |setting| setting.limit.max(needed));
    let text = format!("# Written by the lameduck agent.\n[Login]\nInhibitDelayMaxSec={}\n", wanted.as_secs());
    if files::read_text(ours).ok().as_ref() != Some(&text) {
        disk::write_atomically(ours, text.as_bytes(), 0o644)?;
    }
    if let Err(error) = label_as_config(ours) {
        tracing::warn!("cannot give {} the SELinux label of /etc/systemd: {error}", ours.display());
    }
    disk::remove(unused)?;
    let last = settings(Path::new("/")).pop().context("a file of the same name hides the agent's")?;
    if logind.limit().await? != last.limit {
        reload_logind(&Manager::connect().await?).await?;
        let read_back = async {
            while logind.limit().await? < last.limit.min(needed) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(RELOAD_TIMEOUT, read_back).await.ok().context("logind did not take the new limit")??;
    }
    if last.limit < needed {
        bail!("{} sets it to {}", last.file.display(), text::duration(last.limit));
    }
    Ok(())
}

/// Gives `file` the SELinux label of systemd's config, since a policy may keep logind from reading files in /run.
fn label_as_config(file: &Path) -> std::io::Result<()> {
    let label = |path: &Path| xattr::get(path, SELINUX_LABEL).ok().flatten();
    match (label(file), label(Path::new("/etc/systemd"))) {
        (Some(current), Some(wanted)) if current != wanted => xattr::set(file, SELINUX_LABEL, &wanted),
        _ => Ok(()),
    }
}

/// Makes logind read its config again. `systemctl reload` cannot do that before systemd 253.
pub async fn reload_logind(manager: &Manager) -> Result<()> {
    manager.unit("systemd-logind.service").await?.signal_main(nix::libc::SIGHUP).await.context("cannot reload logind")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drop_ins_count_in_name_order_across_folders() {
        let root = tempfile::tempdir().unwrap();
        for (file, value) in [
            ("etc/systemd/logind.conf", "1"),
            ("usr/lib/systemd/logind.conf.d/unattended.conf", "30"),
            ("etc/systemd/logind.conf.d/99-kubelet.conf", "2min 5s"),
            ("usr/lib/systemd/logind.conf.d/99-kubelet.conf", "7"),
            ("etc/systemd/logind.conf.d/zzz.conf.bak", "8"),
            ("run/systemd/logind.conf.d/zz.conf", "soon"),
        ] {
            let text = format!("[Login]\r\nInhibitDelayMaxSec = {value}\r\n#InhibitDelayMaxSec=5\r\n");
            disk::write_atomically(&root.path().join(file), &[b"# gr\xf6\xdfer\n", text.as_bytes()].concat(), 0o644)
                .unwrap();
        }
        let seconds: Vec<u64> = settings(root.path()).iter().map(|setting| setting.limit.as_secs()).collect();
        assert_eq!(seconds, [1, 125, 30, 0]);
    }
}
