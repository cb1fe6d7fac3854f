use super::{Global, Outcome, usage};

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn run(_args: Args, _global: Global) -> Outcome {
    Err(usage(anyhow::anyhow!("not built yet")))
}
