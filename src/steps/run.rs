//! `run`: a command that must exit 0.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommandLine, Context, Environment, StepKind};
use crate::config::Trust;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Run(pub CommandLine);

impl StepKind for Run {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn validate(&self) -> Result<()> {
        self.0.validate()
    }

    fn verify(&self, environment: &Environment, trust: Trust) -> Result<()> {
        self.0.verify(environment, trust)
    }

    async fn run(&self, context: &Context) -> Result<()> {
        self.0.succeed(context).await
    }
}
