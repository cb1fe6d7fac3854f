//! A `[[step]]` table: the keys that every kind shares, and exactly one action.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use lameduck_core::drain::StepRules;
use lameduck_core::protocol::Kind;
use lameduck_remote::values::{ConfigPath, Period, Text};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::source::{Location, Source};
use crate::steps::{CommandLine, Environment, Run, Step, StepAction};

const MAX_RETRIES: u32 = 1000;
const LONGEST_NAME: usize = 100;
/// The most time that an essential step reserves if it was split off for `terminate`. It normally finds the drain done.
const TERMINATE_STEP_RESERVE: Duration = Duration::from_secs(15);

/// One thing to do before the machine goes.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StepTable {
    /// Names the step in reports, logs and `after`.
    name: String,
    /// The steps that must end first. `[]` starts at once, so steps can run side by side. Default: the one before it.
    after: Option<Vec<String>>,
    /// The kinds that it runs for. Steps after a left-out step still wait for those before it. Default: all, or
    /// `terminate` for work that cannot be undone.
    when: Option<Vec<Kind>>,
    /// The limit for each attempt. Default: what is left of the run.
    timeout: Option<Period>,
    /// Further attempts after a failure.
    #[serde(default)]
    retries: u32,
    /// The first pause between attempts, which then doubles up to 30s. Default: 1s.
    retry_delay: Option<Period>,
    /// With `"continue"`, the run goes on after a failure and can still be `drained`.
    #[serde(default)]
    on_failure: OnFailure,
    /// When a shutdown or a cloud takes the machine anyway, this step's `timeout` is set aside, and it runs even after
    /// a failure.
    #[serde(default)]
    essential: bool,
    /// Left out when the whole cluster goes.
    #[serde(default)]
    skip_on_teardown: bool,
    /// Keeps the output of its commands out of reports and logs.
    #[serde(default)]
    private: bool,
    /// A command that reverses the step. It runs if the step began, even if it then failed. Default: the action's own.
    undo: Option<CommandLine>,
    /// A command that exits 0 if the step's work still holds, or 69 if the service does not answer. Default: the
    /// action's own.
    check: Option<CommandLine>,
    /// A command that says whether the step is needed. Exit 1, or 3 to 125, says no: the step counts as done,
    /// and is not undone.
    only_if: Option<CommandLine>,
    /// Work that is older than this is done again for a new request. "0s" means always. Default: no limit.
    max_age: Option<Period>,
    /// The pause between checks of a step that waits. Default: 1s.
    interval: Option<Period>,
    /// The name or uid that its commands run as.
    user: Option<String>,
    /// Variables for its commands.
    #[serde(default)]
    env: BTreeMap<String, Text>,
    /// A file of `NAME=value` lines, quoted as for systemd's `EnvironmentFile=`. Values of six bytes or more are masked
    /// in output.
    env_file: Option<ConfigPath>,
    /// Where its commands run. Default: the config file's folder.
    dir: Option<ConfigPath>,
}

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OnFailure {
    /// The run fails, and later steps are skipped.
    #[default]
    Fail,
    /// The run goes on, and can still be drained.
    Continue,
}

/// A step as written, before its `after` is resolved.
#[derive(Clone)]
pub struct Draft {
    pub step: Step,
    pub rules: StepRules,
    pub after: Option<Vec<String>>,
    pub locations: Locations,
    /// The next draft was split off this one and finishes its work, so whatever follows this step follows that one.
    pub has_terminate_step: bool,
}

/// Where a step and each of its keys were written.
#[derive(Debug, Clone, PartialEq)]
pub struct Locations {
    pub step: Location,
    keys: BTreeMap<String, Location>,
}

impl Locations {
    pub fn of(&self, key: &str) -> &Location {
        self.keys.get(key).unwrap_or(&self.step)
    }
}

impl Draft {
    pub fn from_table(source: &Source, value: Spanned<DeValue<'_>>, folder: &Path) -> Result<Self> {
        let span = value.span();
        let location = source.locate(span.clone());
        let DeValue::Table(table) = value.into_inner() else {
            return Err(location.error("a step is a table; write `[[step]]`"));
        };
        let keys = table.keys().map(|key| (key.get_ref().to_string(), source.locate(key.span()))).collect();
        let locations = Locations { step: location, keys };
        let (actions, shared): (DeTable, DeTable) =
            table.into_iter().partition(|(key, _)| StepAction::KEYS.contains(&key.get_ref().as_ref()));
        let shared: StepTable = source.decode(Spanned::new(span.clone(), DeValue::Table(shared)), StepAction::KEYS)?;
        let name = &shared.name;
        match actions.keys().map(|key| key.get_ref().as_ref()).collect::<Vec<_>>()[..] {
            [] => {
                return Err(locations
                    .step
                    .error(format!("step `{name}` does nothing; add one of: {}", StepAction::KEYS.join(", "))));
            }
            [first, second, ..] => {
                let message = format!("step `{name}` has both `{first}` and `{second}`; give each its own [[step]]");
                return Err(locations.of(second).error(message));
            }
            [_] => {}
        }
        let span = actions.keys().next().map_or(span, Spanned::span);
        Self::new(shared, source.decode(Spanned::new(span, DeValue::Table(actions)), &[])?, locations, folder)
    }

    pub fn from_script(path: &Path, folder: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path)?;
        let (Some(name), Some(program)) = (path.file_name().and_then(|name| name.to_str()), absolute.to_str()) else {
            bail!("the name of {} is not UTF-8; rename it", path.display());
        };
        let table = StepTable { name: name.to_owned(), ..StepTable::default() };
        let locations = Locations { step: Location { file: path.to_owned(), line: None }, keys: BTreeMap::new() };
        Self::new(table, StepAction::Run(Run(CommandLine::Argv(vec![program.to_owned()])).into()), locations, folder)
    }

    fn new(table: StepTable, action: StepAction, locations: Locations, folder: &Path) -> Result<Self> {
        if let Some((key, problem)) = table.problem() {
            bail!(locations.of(key).error(problem));
        }
        let default_kinds = || {
            if action.irreversible() { vec![Kind::Terminate] } else { vec![Kind::Reboot, Kind::Stop, Kind::Terminate] }
        };
        let mut rules = StepRules {
            name: table.name.clone(),
            after: Vec::new(),
            when: table.when.unwrap_or_else(default_kinds),
            timeout: table.timeout.map(|period| period.0),
            retries: table.retries,
            retry_delay: table.retry_delay.map_or(Duration::from_secs(1), |period| period.0),
            optional: table.on_failure == OnFailure::Continue,
            essential: table.essential,
            skip_on_teardown: table.skip_on_teardown,
            has_undo: table.undo.is_some() || action.undoes(),
            lasting: false,
            eased_by_teardown: false,
            repeats_after_teardown: false,
            conditional: false,
            can_check: false,
            max_age: table.max_age.map(|period| period.0),
            digest: String::new(),
        };
        let environment = Environment {
            user: table.user,
            env: table.env,
            env_file: table.env_file,
            dir: table.dir.map_or_else(|| folder.to_owned(), |dir| dir.0),
        };
        let interval = table.interval.unwrap_or(Period::seconds(1));
        let step = Step {
            name: table.name,
            action,
            undo: table.undo,
            check: table.check,
            only_if: table.only_if,
            environment,
            interval,
            private: table.private,
        };
        step.derive_rules(&mut rules);
        Ok(Self { step, rules, after: table.after, locations, has_terminate_step: false })
    }

    /// Moves work that is only for a `terminate` to a step of its own, which a later notice can still add to the run.
    pub fn split_off_terminate_step(&mut self) -> Option<Self> {
        if self.rules.when == [Kind::Terminate] {
            return None;
        }
        let rest = self.step.action.without_terminate_work()?;
        let mut terminate_step = Self { after: None, ..self.clone() };
        self.step.action = rest;
        self.rules.has_undo |= self.step.action.undoes();
        self.step.derive_rules(&mut self.rules);
        self.has_terminate_step = self.rules.runs_for(Kind::Terminate);
        let Self { step, rules, .. } = &mut terminate_step;
        step.name += StepRules::TERMINATE_SUFFIX;
        rules.name.clone_from(&step.name);
        rules.when = vec![Kind::Terminate];
        // An `undo` command reverses both steps, so only the first one keeps it.
        if step.undo.take().is_some() {
            rules.has_undo = false;
        }
        step.derive_rules(rules);
        if rules.essential {
            rules.timeout = rules.timeout.min(Some(TERMINATE_STEP_RESERVE));
        }
        self.has_terminate_step.then_some(terminate_step)
    }
}

impl StepTable {
    /// The first key whose value cannot work, and what to write instead.
    fn problem(&self) -> Option<(&'static str, String)> {
        let is_zero = |period: Option<Period>| period.is_some_and(|period| period.0.is_zero());
        let bad_variable = self
            .env
            .iter()
            .any(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.0.contains('\0'));
        let bad_name =
            self.name.trim().is_empty() || self.name.len() > LONGEST_NAME || self.name.contains(char::is_control);
        Some(if bad_name {
            ("name", format!("a step's name is 1 to {LONGEST_NAME} bytes of printable text"))
        } else if self.when.as_ref().is_some_and(Vec::is_empty) {
            ("when", "with an empty `when` the step never runs; remove `when` to run it always".into())
        } else if is_zero(self.timeout) {
            ("timeout", "a `timeout` of zero leaves no time; remove it to use what is left of the run".into())
        } else if is_zero(self.interval) {
            ("interval", "`interval` must be more than zero".into())
        } else if self.retries > MAX_RETRIES {
            ("retries", format!("`retries` is limited to {MAX_RETRIES}; to wait for something, use `wait_for`"))
        } else if self.essential && self.timeout.is_none() {
            ("essential", "an essential step needs a `timeout`, which is the time reserved for it".into())
        } else if bad_variable {
            ("env", "a variable needs a name without `=`, and cannot hold a NUL character".into())
        } else {
            return None;
        })
    }
}
