use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Context, StepKind};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Consul {}

impl StepKind for Consul {
    fn describe(&self) -> String {
        String::new()
    }

    async fn run(&self, _context: &Context) -> Result<()> {
        bail!("not built yet")
    }
}
