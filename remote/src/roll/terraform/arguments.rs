//! The user's arguments for Terraform.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::variables::{self, Variables};

/// The flags of `plan` that would take the choice of machines, or the plan's file, out of the roll's hands.
const REFUSED: [&str; 9] =
    ["target", "target-file", "exclude", "exclude-file", "destroy", "refresh-only", "out", "json", "auto-approve"];
/// The flags of `plan` that `apply` needs too, when it is given a saved plan.
const ALSO_FOR_APPLY: [&str; 5] = ["lock", "lock-timeout", "no-color", "parallelism", "state"];
/// The flags whose value may be the next argument.
const WITH_VALUE: [&str; 7] = ["var", "var-file", "replace", "chdir", "lock-timeout", "parallelism", "state"];

#[derive(Debug, Default)]
pub struct Arguments {
    pub folder: PathBuf,
    pub plan: Vec<String>,
    pub apply: Vec<String>,
    pub replace: Vec<String>,
    data_folder: Option<String>,
}

impl Arguments {
    pub fn parse(words: &[String], variables: &Variables) -> Result<Self> {
        for name in ["TF_CLI_ARGS", "TF_CLI_ARGS_plan"] {
            let text = variables.get(name).unwrap_or_default();
            let is_refused = |word: &&str| REFUSED.iter().chain(&["replace"]).any(|flag| *flag == name_of(word));
            if let Some(word) = text.split_whitespace().filter(|word| word.starts_with('-')).find(is_refused) {
                bail!("{name} has -{}, which would apply to every plan of the roll; take it out", name_of(word));
            }
        }
        ensure!(
            variables.get("LAMEDUCK_TEARDOWN").is_none_or(|value| variables::is_off(&value)),
            "LAMEDUCK_TEARDOWN is set, so no machine would hand its work over; unset it for a roll"
        );
        let mut parsed = Self { folder: ".".into(), data_folder: variables.get("TF_DATA_DIR"), ..Self::default() };
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let name = name_of(word);
            match name {
                // People write the command that they would have run.
                "plan" | "apply" if !word.starts_with('-') => continue,
                _ if !word.starts_with('-') => bail!("{word:?} is not a flag; a roll makes its own plans"),
                "auto-approve" => bail!("give --yes before `--`, in place of -auto-approve"),
                _ if REFUSED.contains(&name) => bail!("a roll cannot take -{name}"),
                _ => {}
            }
            let value = match word.split_once('=') {
                Some((_, value)) => Some(value),
                None if WITH_VALUE.contains(&name) => {
                    Some(&**words.next().with_context(|| format!("{word} needs a value"))?)
                }
                None => None,
            };
            let flag = value.map_or_else(|| format!("-{name}"), |value| format!("-{name}={value}"));
            match (name, value) {
                ("chdir", Some(folder)) => parsed.folder = folder.into(),
                ("replace", Some(address)) => parsed.replace.push(address.to_owned()),
                _ => {
                    parsed.apply.extend(ALSO_FOR_APPLY.contains(&name).then(|| flag.clone()));
                    parsed.plan.push(flag);
                }
            }
        }
        Ok(parsed)
    }

    /// The folder that `terraform init` has filled.
    pub fn data_folder(&self) -> PathBuf {
        self.folder.join(self.data_folder.as_deref().unwrap_or(".terraform"))
    }
}

fn name_of(word: &str) -> &str {
    word.trim_start_matches('-').split('=').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(words: &str, variable: &str) -> Result<Arguments> {
        let variables = Variables::with([("TF_CLI_ARGS_plan".to_owned(), variable.to_owned())].into());
        Arguments::parse(&Vec::from_iter(words.split(' ').map(str::to_owned)), &variables)
    }

    #[test]
    fn each_flag_goes_where_terraform_takes_it() {
        let parsed = parse("apply -chdir=prod -var a=-target --replace x.y[0] -parallelism 3", "-no-color").unwrap();
        assert_eq!((parsed.folder, parsed.replace), ("prod".into(), vec!["x.y[0]".to_owned()]));
        assert_eq!(parsed.plan, ["-var=a=-target", "-parallelism=3"]);
        assert_eq!(parsed.apply, ["-parallelism=3"]);
    }

    #[test]
    fn a_teardown_that_was_left_in_the_environment_is_refused() {
        for (value, is_refused) in [("1", true), ("True", true), ("0", false), ("No", false), ("", false)] {
            let variables = Variables::with([("LAMEDUCK_TEARDOWN".to_owned(), value.to_owned())].into());
            assert_eq!(Arguments::parse(&[], &variables).is_err(), is_refused, "{value}");
        }
    }

    #[test]
    fn what_would_choose_other_machines_is_refused() {
        for (words, variable) in [("-target=a.b", ""), ("destroy", ""), ("--destroy", ""), ("apply", "-replace=a.b")] {
            assert!(parse(words, variable).is_err(), "{words} {variable}");
        }
    }
}
