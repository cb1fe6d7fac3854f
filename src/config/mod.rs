//! Reads the config files, merges them, and validates the result into a `Config`.

mod advice;
mod folders;
mod inputs;
mod lint;
mod merge;
mod ordering;
mod settings;
mod source;
mod step;

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
pub use inputs::{Candidate, Inputs};
use lameduck_core::drain::{Plan, SlotRules};
use lameduck_core::protocol::Kind;
use lameduck_remote::values;
pub use lint::Warning;
pub use settings::Settings;
use source::{Location, Source};
pub use step::StepTable;
use step::{Draft, Locations};

use crate::cloud::Clouds;
use crate::host::trust::Trust;
use crate::report::callback::Callback;
use crate::runner::{DrainConfig, Origin};
use crate::steps::Step;

pub const MAX_STEPS: usize = 2000;
const MAX_CALLBACKS: usize = 16;

/// A validated config.
#[derive(Debug)]
pub struct Config {
    pub path: PathBuf,
    /// Every config file and `steps.d` script that was read.
    pub files: Vec<PathBuf>,
    pub settings: Settings,
    pub clouds: Clouds,
    pub plan: Plan,
    /// What each step of `plan` does.
    pub steps: Arc<[Step]>,
    pub callbacks: Vec<Callback>,
    pub trust: Trust,
    /// The files as they were read, for the agent's last good copy.
    pub inputs: Inputs,
    pub origin: Origin,
    step_locations: Vec<Locations>,
    callback_locations: Vec<Location>,
}

/// A program, user or file that a config names, and that is not usable here.
#[derive(Debug)]
pub struct UnmetRequirement {
    pub error: anyhow::Error,
    /// A drain for `terminate` would fail because of it.
    pub stops_drain: bool,
}

impl Config {
    /// Reads and validates the config, and verifies the files that it names.
    pub fn load(path: &Path, trust: Trust) -> Result<Self> {
        let config = Self::read(path, trust)?;
        config.verify()?;
        Ok(config)
    }

    /// Reads and validates the config, without verifying the files that it names. Those may be another machine's.
    pub fn read(path: &Path, trust: Trust) -> Result<Self> {
        let inputs = Inputs::read(path, trust)?;
        inputs.log_warnings();
        Self::parse(inputs, trust, Origin::Files)
    }

    /// Validates what has been read, and reads no file itself.
    pub fn parse(inputs: Inputs, trust: Trust, origin: Origin) -> Result<Self> {
        let folder = &inputs.folder;
        let sources: Vec<Source> = inputs.files.iter().map(|file| Source::new(&file.path, &file.text)).collect();
        let mut merged = merge::Merged::default();
        let (settings, clouds) = values::relative_to(folder, || {
            sources.iter().try_for_each(|source| merged.add_file(source, folder))?;
            merged.settings()
        })?;
        for script in &inputs.scripts {
            merged.add_step(Draft::from_script(script, folder)?)?;
        }

        let plan = plan(&settings, &merged.steps)?;
        let (steps, step_locations): (Vec<_>, _) =
            merged.steps.into_iter().map(|draft| (draft.step, draft.locations)).unzip();
        let (callbacks, callback_locations) = merged.callbacks.into_iter().unzip();
        let config = Self {
            path: inputs.path.clone(),
            files: inputs.files.iter().map(|file| &file.path).chain(&inputs.scripts).cloned().collect(),
            settings,
            clouds,
            plan,
            steps: steps.into(),
            callbacks,
            trust,
            inputs,
            origin,
            step_locations,
            callback_locations,
        };
        config.validate()?;
        ordering::skipped_steps(&config.plan).for_each(|warning| tracing::warn!("{warning}"));
        Ok(config)
    }

    fn validate(&self) -> Result<()> {
        for (index, step) in self.steps.iter().enumerate() {
            step.validate().map_err(|(key, error)| self.step_error(index, key, error))?;
        }
        for (callback, location) in self.callbacks.iter().zip(&self.callback_locations) {
            callback.validate().map_err(|error| location.error(error))?;
        }
        self.settings.fleet.iter().try_for_each(|fleet| fleet.check_steps(&self.steps))
    }

    /// Checks that the scripts, users and secret files that the config names are usable here.
    pub fn verify(&self) -> Result<()> {
        self.unmet().next().map_or(Ok(()), |unmet| Err(unmet.error))
    }

    /// Lists what `verify` would refuse: the first fault of the fleet's table, of each step and of each callback.
    pub fn unmet(&self) -> impl Iterator<Item = UnmetRequirement> {
        let of_fleet = self.settings.fleet.iter().filter_map(|fleet| fleet.verify().err());
        let of_fleet = of_fleet.map(|error| UnmetRequirement { error: error.context("[fleet]"), stops_drain: true });
        let of_steps = self.steps.iter().zip(&self.plan.steps).enumerate().filter_map(|(index, (step, rules))| {
            let (key, error) = step.verify(self.trust).err()?;
            let is_needed = !rules.optional && rules.runs_for(Kind::Terminate) && !["undo", "check"].contains(&key);
            Some(UnmetRequirement { error: self.step_error(index, key, error), stops_drain: is_needed })
        });
        let of_callbacks = self.callbacks.iter().zip(&self.callback_locations).filter_map(|(callback, location)| {
            Some(UnmetRequirement { error: location.error(callback.verify().err()?), stops_drain: false })
        });
        of_fleet.chain(of_steps).chain(of_callbacks)
    }

    fn step_error(&self, index: usize, key: &str, error: anyhow::Error) -> anyhow::Error {
        self.step_locations[index].of(key).error(error.context(format!("step `{}`", self.steps[index].name)))
    }

    pub fn for_drain(&self) -> Arc<DrainConfig> {
        let (plan, steps) = (self.plan.clone(), self.steps.clone());
        Arc::new(DrainConfig { plan, steps, trust: self.trust, origin: self.origin, digest: self.digest() })
    }

    /// Whether a gate or a cloud's notice can start the drain before the machine's stop begins.
    pub fn has_early_trigger(&self) -> bool {
        self.settings.fleet.is_some() || !self.clouds.tables().is_empty()
    }

    /// Whether there is no step to run and nowhere to report. A cloud's table alone counts, since a gate can use it.
    pub fn does_nothing(&self) -> bool {
        self.steps.is_empty() && self.callbacks.is_empty() && !self.has_early_trigger()
    }

    /// A short hash of what the config means; its layout, comments and folder play no part.
    pub fn digest(&self) -> String {
        let mut plan = self.plan.clone();
        // A step's own digest covers its folder.
        plan.steps.iter_mut().for_each(|rules| rules.digest.clear());
        let json = serde_json::to_string(&(&self.settings, &self.clouds, &plan, &self.steps, &self.callbacks))
            .unwrap_or_default();
        let json = without_folder(&json, self.path.parent().unwrap_or(&self.path));
        hex::encode(&ring::digest::digest(&ring::digest::SHA256, json.as_bytes()).as_ref()[..6])
    }
}

/// `json` with its paths relative to `folder`, and written as on Linux, so that a digest is the same on any system.
fn without_folder(json: &str, folder: &Path) -> String {
    let quoted = serde_json::Value::from(folder.to_string_lossy()).to_string();
    let mut parts = json.split(quoted.strip_suffix('"').unwrap_or(&quoted));
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (path, rest) = part.split_at(part.find('"').unwrap_or_default());
        plain.extend(["\"", &if cfg!(windows) { path.replace(r"\\", "/") } else { path.to_owned() }, rest]);
    }
    match folder.components().next() {
        // Windows has put the folder's drive before each absolute path.
        Some(Component::Prefix(drive)) => plain.replace(&format!("\"{}/", drive.as_os_str().display()), "\"/"),
        _ => plain,
    }
}

fn plan(settings: &Settings, drafts: &[Draft]) -> Result<Plan> {
    let (steps, order) = ordering::resolve(drafts)?;
    ordering::check_reserved(drafts, settings.timeout.0)?;
    Ok(Plan {
        timeout: settings.timeout.0,
        undo_timeout: settings.undo_timeout.0,
        stop_limit: settings.stop_limit.map(|limit| limit.0),
        poweroff_is_final: settings.poweroff_is_final,
        fleet: settings
            .fleet
            .as_ref()
            .map(|fleet| SlotRules { longest_wait: fleet.longest_wait(), release_when_drained: false }),
        steps,
        order,
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::host::disk;
    use crate::systemd::limit;

    #[test]
    fn the_wait_for_a_slot_does_not_raise_loginds_limit() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.toml");
        let text = "timeout = '20s'\n[fleet]\ngroup = 'web'\netcd = 'http://etcd.example:2379'";
        disk::write_atomically(&path, text.as_bytes(), 0o644).unwrap();
        assert_eq!(limit::needed(&Config::read(&path, Trust::Person).unwrap().plan), Duration::from_secs(50));
    }
}
