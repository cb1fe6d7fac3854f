//! A program and all its descendants, those that left its session or lost their parent included.

use std::cell::Cell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

const POLL: Duration = Duration::from_millis(25);
/// Each round catches what was forked during the one before.
const KILL_ROUNDS: usize = 8;
/// With more processes than this, a scan is slow.
const CROWD: usize = 500;

/// Kills every member when dropped.
pub struct Tree {
    leader: Option<i32>,
    /// Process ids with their start times, so that a reused id is not mistaken for a member.
    known: HashSet<(i32, u64)>,
}

impl Tree {
    pub fn of(leader: Pid) -> Self {
        Self { leader: Some(leader.as_raw()), known: HashSet::new() }
    }

    /// The program ended by itself. What it left running, it meant to.
    pub fn let_go(&mut self) {
        self.leader = None;
    }

    /// Sends SIGTERM to every member and waits until none is left.
    pub async fn terminate(&mut self) {
        for member in self.members() {
            let _ = kill(member, Signal::SIGTERM);
            let _ = kill(member, Signal::SIGCONT);
        }
        while !self.members().is_empty() {
            tokio::time::sleep(POLL).await;
        }
        self.let_go();
    }

    /// Oldest first, so that a script has its signal before it sees its child end, and does not go on.
    fn members(&mut self) -> Vec<Pid> {
        let Some(leader) = self.leader else { return Vec::new() };
        let processes = living_processes();
        let mut others: Vec<&Stat> = processes.iter().collect();
        let mut members = HashSet::new();
        loop {
            let before = members.len();
            others.retain(|process| {
                let key = (process.id, process.started);
                let belongs =
                    process.session == leader || members.contains(&process.parent) || self.known.contains(&key);
                if belongs {
                    members.insert(process.id);
                    self.known.insert(key);
                }
                !belongs
            });
            if members.len() == before {
                let mut found: Vec<&Stat> = processes.iter().filter(|process| members.contains(&process.id)).collect();
                found.sort_by_key(|process| (process.started, process.id));
                return found.into_iter().map(|process| Pid::from_raw(process.id)).collect();
            }
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let Some(leader) = self.leader else { return };
        // Frozen, the group cannot fork while it is listed.
        let _ = killpg(Pid::from_raw(leader), Signal::SIGSTOP);
        let mut killed = HashSet::new();
        for _ in 0..KILL_ROUNDS {
            let before = killed.len();
            for member in self.members().into_iter().filter(|member| killed.insert(*member)) {
                let _ = kill(member, Signal::SIGKILL);
            }
            if killed.len() == before {
                break;
            }
        }
        let _ = killpg(Pid::from_raw(leader), Signal::SIGKILL);
    }
}

struct Stat {
    id: i32,
    parent: i32,
    session: i32,
    started: u64,
}

/// A slow scan is shared for as long as it took, or ending a thousand steps would mean a thousand scans.
fn living_processes() -> Rc<[Stat]> {
    thread_local!(static SHARED: Cell<Option<(Instant, Rc<[Stat]>)>> = const { Cell::new(None) });
    let began = Instant::now();
    let (until, processes) = SHARED.take().filter(|(until, _)| began < *until).unwrap_or_else(|| {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let processes = entries.filter_map(|entry| stat(entry.file_name().to_str()?.parse().ok()?)).collect();
        (Instant::now() + began.elapsed(), processes)
    });
    if processes.len() > CROWD {
        SHARED.set(Some((until, processes.clone())));
    }
    processes
}

/// See proc_pid_stat(5). The name, which may hold anything, ends at the last parenthesis.
fn stat(id: i32) -> Option<Stat> {
    let bytes = std::fs::read(format!("/proc/{id}/stat")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let fields: Vec<&str> = text.rsplit_once(')')?.1.split_whitespace().collect();
    if matches!(*fields.first()?, "Z" | "X") {
        return None;
    }
    Some(Stat {
        id,
        parent: fields.get(1)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        started: fields.get(19)?.parse().ok()?,
    })
}
