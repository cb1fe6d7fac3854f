use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Callback {}

impl Callback {
    pub fn validate(&self) -> Result<()> {
        bail!("not built yet")
    }

    pub fn verify(&self) -> Result<()> {
        bail!("not built yet")
    }
}
