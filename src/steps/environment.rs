//! The user, variables and folder that a step's commands run with.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

use super::KeyError;
use crate::config::{ConfigPath, Text, Trust};
use crate::files;
use crate::process::Process;

/// Shorter values, such as `1` or `true`, would mask half of any output.
const SHORTEST_SECRET: usize = 6;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    pub user: Option<String>,
    pub env: BTreeMap<String, Text>,
    pub env_file: Option<ConfigPath>,
    pub dir: PathBuf,
}

/// An `Environment` with its user looked up and its file read.
pub(super) struct Resolved<'a> {
    pub user: Option<User>,
    pub variables: BTreeMap<String, String>,
    pub dir: &'a Path,
    /// The values to mask in output, longest first, since one may contain another.
    secrets: Vec<String>,
}

impl Environment {
    pub(super) fn verify(&self, trust: Trust) -> Result<(), KeyError> {
        self.user().map_err(|error| ("user", error))?;
        self.resolve(trust).map_err(|error| ("env_file", error))?;
        if !self.dir.is_dir() {
            return Err(("dir", anyhow!("{} is not a folder", self.dir.display())));
        }
        Ok(())
    }

    /// A variable as the step's commands would see it, for built-in steps that honour a product's own.
    pub fn variable(&self, name: &str) -> Result<Option<String>> {
        let value = self.resolve(Trust::Person)?.variables.remove(name).or_else(|| std::env::var(name).ok());
        Ok(value.filter(|value| !value.is_empty()))
    }

    pub(super) fn resolve(&self, trust: Trust) -> Result<Resolved<'_>> {
        let (user, mut variables) = (self.user()?, BTreeMap::new());
        if let Some(path) = &self.env_file {
            trust.check(path, user.as_ref().map(|user| user.uid))?;
            variables = parse_variables(&files::read_text(path)?)
                .map_err(|line| anyhow!("{path}:{line}: write NAME=value, on one line"))?;
        }
        let mut secrets: Vec<String> =
            variables.values().filter(|value| value.len() >= SHORTEST_SECRET).cloned().collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        variables.extend(self.env.iter().map(|(name, value)| (name.clone(), value.0.clone())));
        Ok(Resolved { user, variables, dir: &self.dir, secrets })
    }

    fn user(&self) -> Result<Option<User>> {
        let Some(name) = &self.user else { return Ok(None) };
        let user = match name.parse() {
            Ok(id) => User::from_uid(Uid::from_raw(id)),
            Err(_) => User::from_name(name),
        };
        user.ok().flatten().map(Some).with_context(|| format!("there is no user `{name}` on this machine"))
    }
}

impl Resolved<'_> {
    pub fn apply(&self, process: &mut Process) {
        process.user.clone_from(&self.user);
        if let Some(user) = &self.user {
            process.command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        process.command.current_dir(self.dir).envs(&self.variables);
    }

    pub fn mask(&self, output: &str) -> String {
        self.secrets.iter().fold(output.to_owned(), |text, secret| text.replace(secret, "[secret]"))
    }
}

/// Values are taken as written, as systemd takes them: a `$` in a password is no variable.
fn parse_variables(text: &str) -> Result<BTreeMap<String, String>, usize> {
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let parse = |line: &str| {
        let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
        let (name, value) = (name.trim(), value.trim());
        let value = match value.chars().next() {
            Some(quote @ ('"' | '\'')) => value[1..].strip_suffix(quote)?,
            _ => value,
        };
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        (is_name && !value.contains('\0')).then(|| (name.to_owned(), value.to_owned()))
    };
    lines.map(|(number, line)| parse(line).ok_or(number)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_in_a_file_stay_text() {
        let variables = parse_variables("# note\r\nexport A=pa$$ word\r\n\r\nB = \"x y\"\r\nC=''\r\n").unwrap();
        assert_eq!(variables.values().collect::<Vec<_>>(), ["pa$$ word", "x y", ""]);
        assert_eq!(parse_variables("A=1\nB=\"open\n"), Err(2));
    }
}
