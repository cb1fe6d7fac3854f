//! The agent's environment, kept for a guard that drains alone. It may hold credentials that only the agent's unit has.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lameduck_remote::variables::Variables;
use serde::{Deserialize, Serialize};

use crate::host::json_file::JsonFile;
use crate::host::paths;
use crate::host::process::SERVICE_VARIABLES;

#[derive(Serialize, Deserialize)]
struct Saved {
    variables: BTreeMap<String, String>,
}

pub fn path() -> PathBuf {
    paths::runtime_dir().join("variables.json")
}

fn file() -> JsonFile<Saved> {
    JsonFile::new(path())
}

pub async fn save() {
    let mut variables = Variables::process().all();
    variables.retain(|name, _| !SERVICE_VARIABLES.contains(&name.as_str()));
    if let Err(error) = file().save(&Saved { variables }).await {
        tracing::warn!("the guard will lack the agent's variables: {error:#}");
    }
}

/// The agent's variables that this process lacks. Every unit has a `PATH`, so the two are joined if they differ.
pub fn lacking() -> BTreeMap<String, String> {
    let own = Variables::process().all();
    let adopt = |(name, value): (String, String)| match own.get(&name) {
        None => Some((name, value)),
        Some(path) if name == "PATH" && *path != value => Some((name, format!("{value}:{path}"))),
        Some(_) => None,
    };
    file().load().into_iter().flat_map(|saved| saved.variables).filter_map(adopt).collect()
}
