//! The one way to run a program: bounded output, and an end to all its descendants on request.

mod output;
mod program;
mod tree;

use std::io::{PipeWriter, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ExitStatus, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use nix::fcntl::{OFlag, open};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::unistd::{self, Gid, Pid, User};
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

pub use output::{LINE_LIMIT, Line};
pub use program::{find_program, why_it_cannot_start};

/// systemd sets these for the agent. A child that kept them could speak in the agent's name.
const SERVICE_VARIABLES: [&str; 7] =
    ["NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", "WATCHDOG_PID", "WATCHDOG_USEC", "JOURNAL_STREAM"];
/// Input is written before the program starts, so it must fit the smallest pipe.
const INPUT_LIMIT: usize = 4096;
const FILE_LIMIT: u64 = 8192;
const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// The agent's unit shields it from the OOM killer. Its steps must not inherit that.
static IS_SHIELDED: LazyLock<bool> =
    LazyLock::new(|| std::fs::read(OOM_SCORE).is_ok_and(|score| score.starts_with(b"-")));

pub struct Process {
    pub command: std::process::Command,
    pub user: Option<User>,
    /// Standard input: the place for a password, which arguments would show to every user.
    pub input: Vec<u8>,
}

impl Process {
    pub fn new(command: std::process::Command) -> Self {
        Self { command, user: None, input: Vec::new() }
    }

    /// Runs the program until it exits, whatever its children do with its output.
    ///
    /// `stop` sends SIGTERM to it and its descendants and waits for them. Dropping the future sends SIGKILL.
    pub async fn run(self, stop: &CancellationToken, mut on_line: impl FnMut(Line<'_>)) -> Result<ExitStatus> {
        let (reader, writer) = std::io::pipe()?;
        let mut child = self.spawn(writer)?;
        let mut tree = tree::Tree::of(child.id());
        let mut output = output::Output::new(pipe::Receiver::from_owned_fd(reader.into())?);
        let exited = async {
            tokio::select! {
                status = child.wait() => {
                    tree.let_go();
                    Ok(status?)
                }
                () = stop.cancelled() => {
                    tree.terminate().await;
                    Ok(child.wait().await?)
                }
            }
        };
        let status = tokio::select! {
            status = exited => status,
            never = output.follow(&mut on_line) => match never {},
        };
        output.finish(&mut on_line);
        status
    }

    fn spawn(self, output: PipeWriter) -> Result<tokio::process::Child> {
        let Self { mut command, user, input } = self;
        command.stdin(standard_input(&input)?).stdout(output.try_clone()?).stderr(output);
        for name in SERVICE_VARIABLES {
            command.env_remove(name);
        }
        let account = user.filter(|user| user.uid != unistd::geteuid()).map(Account::of).transpose()?;
        let (parent, shielded) = (unistd::getpid(), *IS_SHIELDED);
        // SAFETY: `enter` makes system calls only, on values that were prepared before the fork.
        unsafe { command.pre_exec(move || enter(account.as_ref(), parent, shielded)) };
        let mut command = tokio::process::Command::from(command);
        command.spawn().map_err(|error| program::explain(command.as_std(), error))
    }
}

/// Each running program takes two descriptors, and the usual limit of 1024 is below the limit on steps.
pub fn raise_file_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(FILE_LIMIT.min(hard)), hard);
    }
}

fn standard_input(input: &[u8]) -> Result<Stdio> {
    if input.is_empty() {
        return Ok(Stdio::null());
    }
    if input.len() > INPUT_LIMIT {
        bail!("a program's input is limited to {INPUT_LIMIT} bytes");
    }
    let (reader, mut writer) = std::io::pipe()?;
    writer.write_all(input)?;
    Ok(reader.into())
}

struct Account {
    user: User,
    groups: Vec<Gid>,
}

impl Account {
    fn of(user: User) -> Result<Self> {
        if !unistd::geteuid().is_root() {
            bail!("only root can run a command as {}", user.name);
        }
        let groups = unistd::getgrouplist(&std::ffi::CString::new(user.name.as_str())?, user.gid)
            .with_context(|| format!("cannot list the groups of {}", user.name))?;
        Ok(Self { user, groups })
    }
}

/// Runs in the child, between fork and exec.
fn enter(account: Option<&Account>, parent: Pid, shielded: bool) -> std::io::Result<()> {
    unistd::setsid()?;
    // Orphans then stay below the program, where `Tree` finds them.
    prctl::set_child_subreaper(true)?;
    if shielded && let Ok(file) = open(OOM_SCORE, OFlag::O_WRONLY, Mode::empty()) {
        let _ = unistd::write(&file, b"0");
    }
    if let Some(Account { user, groups }) = account {
        unistd::setgroups(groups)?;
        unistd::setgid(user.gid)?;
        unistd::setuid(user.uid)?;
    }
    // A restarted agent runs the step again, and must not find it still running. `setuid` clears this.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if unistd::getppid() == parent { Ok(()) } else { Err(std::io::ErrorKind::Interrupted.into()) }
}

/// `exit status 3`, `killed by SIGKILL`.
pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal().and_then(|signal| Signal::try_from(signal).ok())) {
        (Some(code), _) => format!("exit status {code}"),
        (None, Some(signal)) => format!("killed by {signal}"),
        (None, None) => status.to_string(),
    }
}
