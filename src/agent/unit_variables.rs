//! The variables that a user has given the agent's unit. A guard that drains alone needs them too, as for credentials.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use lameduck_remote::files;

use crate::steps::env_file;
use crate::systemd::{AGENT_UNIT, GUARD_UNIT, Manager, Unit};

type Variables = BTreeMap<String, String>;

/// The variables that the agent's unit sets and the guard's does not.
pub async fn lacking_in_guard() -> Result<Variables> {
    let manager = Manager::connect().await?;
    let own = of_unit(&manager.unit(GUARD_UNIT).await?).await?;
    let mut variables = of_unit(&manager.unit(AGENT_UNIT).await?).await?;
    variables.retain(|name, _| !own.contains_key(name));
    Ok(variables)
}

/// `Environment=`, and over that each `EnvironmentFile=` that can be read.
async fn of_unit(unit: &Unit) -> Result<Variables> {
    let split = |assignment: &String| assignment.split_once('=').map(|(name, value)| (name.into(), value.into()));
    let mut variables: Variables = unit.environment().await?.iter().filter_map(split).collect();
    for file in unit.environment_files().await? {
        match read(&file) {
            Ok(of_file) => variables.extend(of_file),
            Err(error) => tracing::warn!("leaving out an EnvironmentFile= of {}: {error:#}", unit.name),
        }
    }
    Ok(variables)
}

fn read(file: &Path) -> Result<Variables> {
    env_file::parse(&files::read_text(file)?).map_err(|line| anyhow!("{}:{line} is not NAME=value", file.display()))
}
