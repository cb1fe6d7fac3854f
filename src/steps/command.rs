//! A command from the config, and the surroundings that it runs in.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use nix::unistd::{Uid, User};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Context, KeyError};
use crate::config::{ConfigPath, Text, Trust};
use crate::process::{self, Process};
use crate::{files, text};

/// Shorter values, such as `1` or `true`, would mask half of any output.
const SHORTEST_SECRET: usize = 6;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "a command is a string for /bin/sh, or an array of strings: the program and its arguments"
)]
pub enum CommandLine {
    Shell(String),
    Argv(Vec<String>),
}

impl CommandLine {
    pub fn text(&self) -> String {
        match self {
            Self::Shell(script) => script.clone(),
            Self::Argv(words) => words.join(" "),
        }
    }

    pub fn describe(&self) -> String {
        text::one_line(&self.text(), 60)
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(!self.text().trim().is_empty(), "the command is empty");
        ensure!(!self.text().contains('\0'), "a command cannot hold a NUL character");
        Ok(())
    }

    /// Checks the program, where it can be told without running a shell.
    pub fn verify(&self, environment: &Environment, trust: Trust) -> Result<()> {
        let (program, through_shell) = match self {
            Self::Argv(words) => (words.first().map(String::as_str), false),
            Self::Shell(script) => (leading_path(script), true),
        };
        let Some(program) = program else { return Ok(()) };
        let variables = environment.variables(trust)?;
        let search_path = variables.get("PATH").map(OsStr::new);
        let Some(path) = process::find_program(program.as_ref(), &environment.dir, search_path) else {
            let hint = if program.contains(' ') {
                "give each argument as its own string"
            } else {
                "install it or give its full path"
            };
            bail!("`{program}` is not on the PATH; {hint}");
        };
        if let Some(cause) = process::why_it_cannot_start(&path, through_shell) {
            bail!(cause);
        }
        trust.check(&path, environment.user()?.map(|user| user.uid))
    }

    /// Runs the command, and returns its status and last line.
    pub async fn execute(&self, context: &Context) -> Result<(ExitStatus, String)> {
        // The file may have changed since the config was loaded.
        self.verify(&context.step.environment, context.attempt.trust)?;
        let words = match self {
            Self::Shell(script) => &["/bin/sh".to_owned(), "-c".to_owned(), script.clone()][..],
            Self::Argv(words) => words,
        };
        let (program, arguments) = words.split_first().context("the command is empty")?;
        let mut command = Command::new(program);
        command.args(arguments);
        context.execute(Process::new(command)).await
    }

    pub async fn succeed(&self, context: &Context) -> Result<()> {
        match self.execute(context).await? {
            (status, _) if status.success() => Ok(()),
            (status, last_line) if last_line.is_empty() => bail!(process::describe_exit(status)),
            (_, last_line) => bail!(last_line),
        }
    }
}

/// The first word of a script, if it is plainly a path that has to exist.
fn leading_path(script: &str) -> Option<&str> {
    let word = script.split(|c: char| c.is_whitespace() || c == ';').find(|word| !word.is_empty())?;
    let word = word.strip_prefix('"').and_then(|word| word.strip_suffix('"')).unwrap_or(word);
    let is_plain = word.chars().all(|c| c.is_alphanumeric() || "/._-+@:,".contains(c));
    (is_plain && word.contains('/') && !script.contains("||")).then_some(word)
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    pub user: Option<String>,
    pub env: BTreeMap<String, Text>,
    pub env_file: Option<ConfigPath>,
    pub dir: PathBuf,
}

impl Environment {
    pub(super) fn verify(&self, trust: Trust) -> Result<(), KeyError> {
        self.user().map_err(|error| ("user", error))?;
        self.file_variables(trust).map_err(|error| ("env_file", error))?;
        if !self.dir.is_dir() {
            return Err(("dir", anyhow!("{} is not a folder", self.dir.display())));
        }
        Ok(())
    }

    /// A variable as the step's commands would see it, for built-in steps that honour a product's own.
    pub fn variable(&self, name: &str) -> Result<Option<String>> {
        let value = self.variables(Trust::Person)?.remove(name).or_else(|| std::env::var(name).ok());
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// Sets up `process`, and returns the values to mask in its output.
    pub(super) fn apply(&self, process: &mut Process, trust: Trust) -> Result<Vec<String>> {
        process.user = self.user()?;
        if let Some(user) = &process.user {
            process.command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        process.command.current_dir(&self.dir).envs(self.variables(trust)?);
        let from_file = self.file_variables(trust)?;
        let lines = from_file.values().flat_map(|value| value.lines());
        let mut secrets: Vec<String> = lines.filter(|line| line.len() >= SHORTEST_SECRET).map(str::to_owned).collect();
        // One secret may contain another.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Ok(secrets)
    }

    fn user(&self) -> Result<Option<User>> {
        let Some(name) = &self.user else { return Ok(None) };
        let user = match name.parse() {
            Ok(id) => User::from_uid(Uid::from_raw(id)),
            Err(_) => User::from_name(name),
        };
        user.ok().flatten().map(Some).with_context(|| format!("there is no user `{name}` on this machine"))
    }

    fn variables(&self, trust: Trust) -> Result<BTreeMap<String, String>> {
        let mut variables = self.file_variables(trust)?;
        variables.extend(self.env.iter().map(|(name, value)| (name.clone(), value.0.clone())));
        Ok(variables)
    }

    fn file_variables(&self, trust: Trust) -> Result<BTreeMap<String, String>> {
        let Some(path) = &self.env_file else { return Ok(BTreeMap::new()) };
        trust.check(path, self.user()?.map(|user| user.uid))?;
        parse_variables(&files::read_text(path)?)
            .map_err(|line| anyhow!("{path}:{line}: write NAME=value, on one line"))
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
    fn only_a_plain_leading_path_is_checked() {
        assert_eq!(leading_path("/opt/pool remove"), Some("/opt/pool"));
        assert_eq!(leading_path("\n  ./flush; sync"), Some("./flush"));
        for script in
            ["echo /x", "$HOME/x", "A=/b c", "~/x", "/opt/*/stop", "/opt/maybe || true", "#!/bin/sh\ntrue", ">/x echo"]
        {
            assert_eq!(leading_path(script), None, "{script}");
        }
    }

    #[test]
    fn values_in_a_file_stay_text() {
        let variables = parse_variables("# note\r\nexport A=pa$$ word\r\n\r\nB = \"x y\"\r\nC=''\r\n").unwrap();
        assert_eq!(variables.values().collect::<Vec<_>>(), ["pa$$ word", "x y", ""]);
        assert_eq!(parse_variables("A=1\nB=\"open\n"), Err(2));
    }
}
