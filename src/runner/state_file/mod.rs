//! A saved run: a line with everything, then a line for each change.
//!
//! Appending keeps the cost of a save from growing with the plan. A line torn by a power cut is
//! ignored, which is right: nothing is done until its line is on disk.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Identity, Work};
use crate::drain::{Changes, Plan, Run};
use crate::files;
use crate::steps::Step;

pub const NAME: &str = "run.jsonl";
const FORMAT: u32 = 1;
const SIZE_LIMIT: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Format {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Opening {
    format: u32,
    identity: Identity,
    plan: Plan,
    actions: Arc<[Step]>,
    run: Changes,
}

pub fn opening_line(work: &Work, identity: &Identity) -> Result<Vec<u8>> {
    let (plan, actions) = (work.run.plan().clone(), work.steps.clone());
    line(&Opening { format: FORMAT, identity: identity.clone(), plan, actions, run: work.run.everything() })
}

pub fn line(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// Steps may hold secrets, so only root reads the file.
pub fn create(path: &Path, opening_line: &[u8]) -> Result<()> {
    files::write_atomically(path, opening_line, 0o600)
}

pub fn append(path: &Path, line: &[u8]) -> Result<()> {
    let append = || {
        let mut file = File::options().append(true).open(path)?;
        file.write_all(line)?;
        file.sync_data()
    };
    append().with_context(|| format!("cannot write {}", path.display()))
}

pub fn read(path: &Path) -> Result<(Work, Identity)> {
    parse(&files::read(path, SIZE_LIMIT)?).with_context(|| format!("cannot use {}", path.display()))
}

pub fn parse(bytes: &[u8]) -> Result<(Work, Identity)> {
    let mut lines = bytes.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
    let first = lines.next().context("it is cut short")?;
    let Format { format } = serde_json::from_slice(first)?;
    ensure!(format == FORMAT, "it has format {format}, which a newer lameduck wrote");
    let Opening { identity, plan, actions, run, .. } = serde_json::from_slice(first)?;
    let mut saved = vec![run];
    let mut lines = lines.peekable();
    while let Some(line) = lines.next() {
        match serde_json::from_slice(line) {
            Ok(changes) => saved.push(changes),
            // Its blocks may reach the disk in any order.
            Err(_) if lines.peek().is_none() => {}
            Err(error) => return Err(error.into()),
        }
    }
    let fits = plan.steps.len() == actions.len();
    let run = Run::restore(Arc::new(plan), saved).filter(|_| fits).context("its steps do not fit its plan")?;
    Ok((Work { run, steps: actions }, identity))
}

#[cfg(test)]
mod tests;
