//! The machine's running programs, and the sockets that they hold. Only root sees those of other users.

use std::collections::BTreeSet;
use std::path::Path;

#[derive(Debug, Clone)]
pub struct Program {
    /// The first 15 bytes of its name.
    pub name: String,
    pub pid: u32,
    /// The system service that it belongs to, if any.
    pub unit: Option<String>,
    /// Whether it shares this process's network, which one in a container rarely does.
    pub is_in_our_network: bool,
    /// The inodes of its sockets.
    pub sockets: BTreeSet<u32>,
}

impl Program {
    /// Whether it is the process `ancestor`, or descends from it.
    pub fn is_under(&self, ancestor: u32) -> bool {
        let parent = |pid: &u32| {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.lines().find_map(|line| line.strip_prefix("PPid:\t"))?.parse().ok().filter(|parent| *parent > 1)
        };
        std::iter::successors(Some(self.pid), parent).any(|pid| pid == ancestor)
    }

    /// Its command line, or nothing if it has ended.
    pub fn arguments(&self) -> Vec<String> {
        let line = std::fs::read_to_string(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        line.split('\0').map(str::to_owned).collect()
    }
}

/// Lists every process. This blocks.
pub fn all() -> Vec<Program> {
    let our_network = std::fs::read_link("/proc/self/ns/net").ok();
    let folders = std::fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let read = |folder: &Path| {
        let pid = folder.file_name()?.to_str()?.parse().ok()?;
        let descriptors = std::fs::read_dir(folder.join("fd")).into_iter().flatten().flatten();
        Some(Program {
            pid,
            name: std::fs::read_to_string(folder.join("comm")).ok()?.trim_end().to_owned(),
            unit: service_in(&std::fs::read_to_string(folder.join("cgroup")).unwrap_or_default()),
            is_in_our_network: std::fs::read_link(folder.join("ns/net")).ok().is_none_or(|it| Some(it) == our_network),
            sockets: descriptors.filter_map(|entry| socket_inode(&entry.path())).collect(),
        })
    };
    folders.filter_map(|folder| read(&folder)).collect()
}

fn socket_inode(descriptor: &Path) -> Option<u32> {
    descriptor.read_link().ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn service_in(cgroups: &str) -> Option<String> {
    let path = cgroups.lines().find_map(|line| line.split_once(":/system.slice/"))?.1;
    path.split('/').find(|part| part.ends_with(".service")).map(str::to_owned)
}
