//! From files to a validated `Config`.

mod advice;
mod folders;
mod merge;
mod ordering;
mod settings;
mod source;
mod step;
mod trust;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

pub use settings::Settings;
pub use step::StepTable;
pub use trust::Trust;
pub use values::{ConfigPath, OneOrMore, Period, Text};

use crate::drain::{Plan, SlotRules};
use crate::report::callback::Callback;
use crate::steps::Step;
use source::{Place, Source};
use step::{Draft, Places};

pub const DEFAULT_PATH: &str = "/etc/lameduck/config.toml";
pub const MOST_STEPS: usize = 2000;
const MOST_CALLBACKS: usize = 16;

#[derive(Debug)]
pub struct Config {
    pub path: PathBuf,
    /// Every config file and `steps.d` script that was read.
    pub files: Vec<PathBuf>,
    pub settings: Settings,
    pub plan: Plan,
    /// What each step of `plan` does.
    pub steps: Arc<[Step]>,
    pub callbacks: Vec<Callback>,
    pub trust: Trust,
    step_places: Vec<Places>,
    callback_places: Vec<Place>,
}

impl Config {
    /// Reads and validates the config, and verifies the files that it names.
    pub fn load(path: &Path, trust: Trust) -> Result<Self> {
        let config = Self::read(path, trust)?;
        config.verify()?;
        Ok(config)
    }

    /// Reads and validates the config alone, as for a machine other than this one.
    pub fn read(path: &Path, trust: Trust) -> Result<Self> {
        let beside = path.parent().unwrap_or(path);
        let mut files = Vec::new();
        if path != Path::new(DEFAULT_PATH) || path.symlink_metadata().is_ok() {
            files.push(path.to_owned());
        }
        for file in folders::list(&beside.join("conf.d"), trust)? {
            if file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")) {
                files.push(file);
            } else {
                tracing::warn!("{} is not read, since its name does not end in .toml", file.display());
            }
        }
        let read = |file: &PathBuf| trust.check(file, None).and_then(|()| Source::read(file));
        let sources = files.iter().map(read).collect::<Result<Vec<_>>>()?;

        let path = std::path::absolute(path)?;
        let folder = path.parent().filter(|folder| folder.is_dir()).unwrap_or(Path::new("/"));
        let mut merged = merge::Merged::default();
        let settings = values::relative_to(folder, || {
            sources.iter().try_for_each(|source| merged.add_file(source, folder))?;
            merged.settings()
        })?;
        for script in folders::list(&beside.join("steps.d"), trust)? {
            merged.add_step(Draft::from_script(&script, folder)?)?;
            files.push(script);
        }

        let plan = plan(&settings, &merged.steps)?;
        ordering::warn_of_crowding(&plan);
        let (steps, step_places): (Vec<_>, _) =
            merged.steps.into_iter().map(|draft| (draft.step, draft.places)).unzip();
        let (callbacks, callback_places) = merged.callbacks.into_iter().unzip();
        let config =
            Self { path, files, settings, plan, steps: steps.into(), callbacks, trust, step_places, callback_places };
        config.check_each(Step::validate, Callback::validate)?;
        config.settings.fleet.iter().try_for_each(|fleet| fleet.check_steps(&config.steps))?;
        Ok(config)
    }

    /// Checks that the scripts, users and secret files that the config names are usable here.
    pub fn verify(&self) -> Result<()> {
        self.settings.fleet.iter().try_for_each(|fleet| fleet.verify().map_err(|error| error.context("[fleet]")))?;
        self.check_each(|step| step.verify(self.trust), Callback::verify)
    }

    fn check_each(
        &self,
        check_step: impl Fn(&Step) -> Result<(), (&'static str, anyhow::Error)>,
        check_callback: impl Fn(&Callback) -> Result<()>,
    ) -> Result<()> {
        for (step, places) in self.steps.iter().zip(&self.step_places) {
            check_step(step)
                .map_err(|(key, error)| places.of(key).error(error.context(format!("step `{}`", step.name))))?;
        }
        for (callback, place) in self.callbacks.iter().zip(&self.callback_places) {
            check_callback(callback).map_err(|error| place.error(error))?;
        }
        Ok(())
    }

    /// A short hash of what the config means; its layout, comments and folder play no part.
    pub fn digest(&self) -> String {
        let meaning =
            serde_json::to_string(&(&self.settings, &self.plan, &self.steps, &self.callbacks)).unwrap_or_default();
        let meaning = meaning.replace(&format!("\"{}", self.path.parent().unwrap_or(&self.path).display()), "\"");
        hex::encode(&ring::digest::digest(&ring::digest::SHA256, meaning.as_bytes()).as_ref()[..6])
    }
}

/// One of our own variables. Terraform gives one that it has no value for as empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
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
