use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::runner::Link;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Aws")]
pub struct Settings {}

impl Settings {
    /// Refuses values that cannot work anywhere.
    pub fn validate(&self) -> Result<()> {
        bail!("not built yet")
    }

    /// Reaches every endpoint with its credentials, once, changing nothing. Says what it found.
    pub async fn probe(&self) -> Result<String> {
        bail!("not built yet")
    }
}

/// Runs for as long as the table is configured. After an error it is started again, with backoff.
pub async fn serve(_settings: Settings, _link: Link) -> Result<()> {
    bail!("not built yet")
}
