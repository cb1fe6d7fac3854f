//! Environment variables, as a value that a client is given.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::Command;
use clap::builder::{FalseyValueParser, TypedValueParser};

use crate::files;
use crate::values::ConfigPath;

/// The variables of this process, and those that a step or the provider block adds. An added one takes precedence.
#[derive(Clone, Default, PartialEq)]
pub struct Variables {
    added: BTreeMap<String, String>,
}

/// Shows names only, since a value may be a secret.
impl std::fmt::Debug for Variables {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.added.keys()).finish()
    }
}

impl Variables {
    /// The variables of this process, with none added.
    pub fn process() -> &'static Self {
        static PROCESS: Variables = Variables { added: BTreeMap::new() };
        &PROCESS
    }

    /// The variables of this process, with `added` on top.
    pub fn with(added: BTreeMap<String, String>) -> Self {
        Self { added }
    }

    /// The variables to pass to a program, which inherits the rest.
    pub fn added(&self) -> &BTreeMap<String, String> {
        &self.added
    }

    /// A variable's value. An empty one counts as unset, since that is how Terraform and templates pass on no value.
    pub fn get(&self, name: &str) -> Option<String> {
        self.added.get(name).cloned().or_else(|| std::env::var(name).ok()).filter(|value| !value.is_empty())
    }

    /// Every variable whose name and value are UTF-8.
    pub fn all(&self) -> BTreeMap<String, String> {
        let as_text = |(name, value): (OsString, OsString)| Some((name.into_string().ok()?, value.into_string().ok()?));
        std::env::vars_os().filter_map(as_text).chain(self.added.clone()).collect()
    }

    pub(crate) fn home_dir(&self) -> Option<PathBuf> {
        self.get("HOME").map(PathBuf::from).or_else(std::env::home_dir)
    }

    /// `path`, with the home directory in place of a leading `~/`.
    pub(crate) fn expand_home(&self, path: &str) -> PathBuf {
        match (path.strip_prefix("~/"), self.home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => path.into(),
        }
    }

    /// The first of the variables that is set.
    pub fn first(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.get(name))
    }

    /// The value of a config key, or else of the variable `name`.
    pub fn key_or(&self, key: Option<&str>, name: &str) -> Option<String> {
        key.map(str::to_owned).or_else(|| self.get(name))
    }

    /// The path in a config key, or else in the variable `name`.
    pub fn path(&self, key: Option<&ConfigPath>, name: &str) -> Option<ConfigPath> {
        key.cloned().or_else(|| self.get(name).map(|path| ConfigPath(path.into())))
    }

    /// The secret in `file`, or else in the first of the variables that is set.
    pub fn secret(&self, file: Option<&ConfigPath>, names: &[&str]) -> Result<Option<String>> {
        match file {
            Some(path) => files::read_secret(path).map(Some),
            None => Ok(self.first(names).map(|value| value.trim().to_owned())),
        }
    }
}

/// Whether a flag's variable with this value leaves the flag off.
pub fn is_off(value: &str) -> bool {
    FalseyValueParser::new().parse_ref(&Command::new(""), None, value.as_ref()).is_ok_and(|is_on| !is_on)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_added_variable_hides_the_processs_own_even_if_it_is_empty() {
        let with_path = |value: &str| Variables::with([("PATH".to_owned(), value.to_owned())].into());
        assert!(Variables::process().get("PATH").is_some());
        assert_eq!(with_path("/opt").get("PATH").as_deref(), Some("/opt"));
        assert_eq!(with_path("/opt").all()["PATH"], "/opt");
        assert_eq!(with_path("").get("PATH"), None);
    }
}
