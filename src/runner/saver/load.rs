//! Finds the saved run at start, and sets aside one that must not be acted on. Everything here blocks.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use lameduck_core::drain::DesiredSlot;

use crate::host::disk;
use crate::host::identity::{HostIdentity, MachineMatch};
use crate::runner::{RunWithSteps, state_file};

/// The file extension under which a run is set aside if it is unclear whose it is.
const UNCLAIMED: &str = "unclaimed";
/// The same for a run that cannot be read.
const UNREADABLE: &str = "unreadable";
/// The operator renames such a file to this to confirm that the run is this machine's.
const CLAIMED: &str = "run.claimed";

/// A saved run, and the boot in which it was saved.
pub struct Saved {
    pub work: RunWithSteps,
    pub identity: HostIdentity,
}

/// Reads the run in `path`, if it is this machine's. Any other is set aside or removed.
pub fn own_run(path: &Path, state_dir: &Path, current: &HostIdentity) -> Result<Option<Saved>> {
    if !path.exists() {
        return Ok(None);
    }
    let (work, identity) = match state_file::read(path) {
        Ok(saved) => saved,
        Err(error) => {
            let aside = path.with_extension(UNREADABLE);
            let _ = std::fs::rename(path, &aside);
            bail!("{error:#}; kept as {}, and nothing of it is resumed or undone", aside.display())
        }
    };
    match identity.compare_machine(current) {
        MachineMatch::Same => return Ok(Some(Saved { work, identity })),
        MachineMatch::Unknown if needs_cleanup(&work) => {
            let aside = state_dir.join(format!("run-{}.{UNCLAIMED}", work.run.id()));
            state_file::create(&aside, &state_file::opening_line(&work, &identity)?)?;
        }
        _ => tracing::info!("the saved run is another machine's, as on a cloned disk; forgetting it"),
    }
    let _ = std::fs::remove_file(path);
    Ok(None)
}

/// Reads the run in the state folder. If that needs nothing more, a run that the operator has claimed takes its place.
pub fn from_disk(state_dir: &Path, current: &HostIdentity) -> Result<Option<Saved>> {
    let (path, claimed) = (state_dir.join(state_file::NAME), state_dir.join(CLAIMED));
    let own = own_run(&path, state_dir, current)?;
    if !claimed.exists() || own.as_ref().is_some_and(|own| needs_cleanup(&own.work) || own.work.is_draining()) {
        return Ok(own);
    }
    let (work, identity) = match state_file::read(&claimed) {
        Ok(saved) => saved,
        Err(error) => return own.map(Some).ok_or(error),
    };
    let identity = identity.into_earlier_boot_of(current);
    state_file::create(&claimed, &state_file::opening_line(&work, &identity)?)?;
    disk::rename(&claimed, &path)?;
    Ok(Some(Saved { work, identity }))
}

/// The warning that `status` shows for as long as a run is set aside.
pub fn warning(state_dir: &Path) -> Option<String> {
    if state_dir.join(CLAIMED).exists() {
        return Some(format!("{CLAIMED} is not undone yet; run `lameduck undrain`, then restart the agent"));
    }
    let path = state_dir.join(state_file::NAME).with_extension(UNREADABLE);
    if path.exists() {
        return Some(format!(
            "a saved run could not be read, so it is not undone, and keeps any fleet slot. \
             Once the machine is back in service, delete {} and restart the agent",
            path.display()
        ));
    }
    let is_unclaimed = |path: &PathBuf| path.extension().is_some_and(|ending| ending == UNCLAIMED);
    let path = state_dir.read_dir().ok()?.flatten().map(|entry| entry.path()).find(is_unclaimed)?;
    let holds_slot = state_file::read(&path).is_ok_and(|(work, _)| work.run.slot().desired != DesiredSlot::None);
    let slot = if holds_slot { " and free its slot with `lameduck fleet release NAME`" } else { "" };
    Some(format!(
        "a drain is not undone: the hypervisor's id changed, so this may be a clone. If it is, delete the file below. \
         If not, rename it to {CLAIMED}{slot}. Then restart the agent. The file: {}",
        path.display()
    ))
}

/// Whether forgetting the run would leave a step's work in place, or a slot held.
fn needs_cleanup(work: &RunWithSteps) -> bool {
    work.run.has_something_to_undo() || work.run.slot().desired != DesiredSlot::None
}
