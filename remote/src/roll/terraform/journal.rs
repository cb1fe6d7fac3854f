//! Remembers what a later plan would not show: some replacements, and which machines were draining.
//!
//! `-replace` is not kept anywhere, and `replace_triggered_by` fires only in the plan that changes its trigger, which the
//! first wave applies.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::files;
use crate::plan_check::{Plan, Resource};
use crate::variables::Variables;

const FORMAT: u32 = 1;

pub struct Journal {
    path: PathBuf,
    /// The id of each object to replace, by its address.
    replace: BTreeMap<String, String>,
    /// The machines whose wave has not ended. They may be out of service, so the cluster is not ready without them.
    begun: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    replace: BTreeMap<String, String>,
    #[serde(default)]
    begun: Vec<String>,
}

impl Journal {
    pub fn load(data_folder: &Path) -> Result<Self> {
        let selected = || std::fs::read_to_string(data_folder.join("environment")).ok();
        let workspace = Variables::process().get("TF_WORKSPACE").or_else(selected).unwrap_or_else(|| "default".into());
        let path = data_folder.join(format!("lameduck-roll-{}.json", workspace.trim()));
        if !path.exists() {
            return Ok(Self { path, replace: BTreeMap::new(), begun: Vec::new() });
        }
        let advice = || format!("cannot read {}; delete it to forget the unfinished roll", path.display());
        let stored: Stored = serde_json::from_str(&files::read_text(&path)?).with_context(advice)?;
        ensure!(stored.format == FORMAT, "{} is from a newer release", path.display());
        Ok(Self { path, replace: stored.replace, begun: stored.begun })
    }

    pub fn has_entries(&self) -> bool {
        !self.replace.is_empty() || !self.begun.is_empty()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn begun(&self) -> &[String] {
        &self.begun
    }

    pub fn begin(&mut self, machines: Vec<String>) -> Result<()> {
        self.begun.retain(|address| !machines.contains(address));
        self.begun.extend(machines);
        self.save()
    }

    pub fn finish(&mut self, is_finished: impl Fn(&str) -> bool) -> Result<()> {
        self.begun.retain(|address| !is_finished(address));
        self.save()
    }

    /// The addresses whose old object is still in `current`'s state, and those of `asked` that are not on record.
    pub fn still_to_replace(&self, asked: &[String], current: &Plan) -> Vec<String> {
        let ids = current.current_ids();
        let left =
            self.replace.iter().filter(|(address, id)| ids.get(*address) == Some(id)).map(|(address, _)| address);
        left.chain(asked.iter().filter(|address| !self.replace.contains_key(*address))).cloned().collect()
    }

    pub fn add(&mut self, resources: &[Resource]) -> Result<()> {
        self.replace.extend(resources.iter().filter_map(|it| Some((it.address.clone(), it.forced.clone()?))));
        self.save()
    }

    pub fn remove(&mut self) -> Result<()> {
        self.replace.clear();
        self.finish(|_| true)
    }

    /// With no entries there is no file.
    fn save(&self) -> Result<()> {
        let write = || -> Result<()> {
            if !self.has_entries() {
                return if self.path.exists() { Ok(std::fs::remove_file(&self.path)?) } else { Ok(()) };
            }
            let folder = self.path.parent().unwrap_or(&self.path);
            std::fs::create_dir_all(folder)?;
            let file = tempfile::NamedTempFile::new_in(folder)?;
            let (replace, begun) = (self.replace.clone(), self.begun.clone());
            serde_json::to_writer(&file, &Stored { format: FORMAT, replace, begun })?;
            Ok(file.persist(&self.path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
