//! Starts a program in a session of its own, as the step's user, and so that it dies if this process does.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::sys::stat::Mode;
use nix::unistd::{self, Pid};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::SignalKind;

use super::account::Account;
use super::orphans::Mark;

/// The variables that systemd sets for the agent. A child that kept them could notify systemd in the agent's name,
/// and Podman would leave the containers that it starts in the agent's unit.
pub const SERVICE_VARIABLES: [&str; 8] = [
    "INVOCATION_ID",
    "NOTIFY_SOCKET",
    "LISTEN_PID",
    "LISTEN_FDS",
    "LISTEN_FDNAMES",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
    "JOURNAL_STREAM",
];
/// The signals that this process catches or ignores. The child resets them, or our handler would swallow a signal that
/// is meant for the program.
const HANDLED_SIGNALS: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGPIPE, Signal::SIGTERM];

/// The file descriptors that our own parent passed on. Programs inherit them too.
static INHERITED: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let inherited = |entry: std::fs::DirEntry| {
        let info = std::fs::read_to_string(entry.path()).ok()?;
        let flags = i32::from_str_radix(info.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8).ok()?;
        let survives_exec = flags & libc::O_CLOEXEC == 0;
        if survives_exec { entry.file_name().to_str()?.parse().ok() } else { None }
    };
    std::fs::read_dir("/proc/self/fdinfo").into_iter().flatten().flatten().filter_map(inherited).collect()
});

/// A child process, which may not have reached its `exec` yet.
pub struct Child {
    process: tokio::process::Child,
    /// A pipe that the `exec` closes. A child that fails before that writes its `errno` to it.
    start_error: Option<pipe::Receiver>,
}

impl Child {
    /// The process id, or `None` once the child has been waited for.
    pub fn id(&self) -> Option<Pid> {
        self.process.id().map(|id| Pid::from_raw(id.cast_signed()))
    }

    /// Waits for the program to exit. An error means that it did not start. Safe to cancel.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let mut error = None;
        if let Some(pipe) = &mut self.start_error {
            let mut code = [0; size_of::<i32>()];
            error = (pipe.read(&mut code).await? > 0).then(|| io::Error::from_raw_os_error(i32::from_ne_bytes(code)));
        }
        self.start_error = None;
        match error {
            Some(error) => Err(error),
            None => self.process.wait().await,
        }
    }
}

/// What the child needs between its `fork` and its `exec`.
pub struct Launch {
    file: CString,
    dir: CString,
    arguments: Vec<CString>,
    variables: Vec<CString>,
    account: Option<Account>,
    mark: Option<Mark>,
    parent: Pid,
}

impl Launch {
    /// `file` is the path of the program that `command` names.
    pub fn new(
        command: &Command,
        inherits_variables: bool,
        file: &Path,
        account: Option<Account>,
        mark: Option<Mark>,
    ) -> io::Result<Self> {
        let is_inherited = |name: &OsStr| inherits_variables && command.get_envs().all(|(own, _)| own != name);
        let inherited = std::env::vars_os().filter(|(name, _)| is_inherited(name));
        let own = command.get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
        let variables = inherited.chain(own).filter(|(name, _)| !SERVICE_VARIABLES.iter().any(|other| name == other));
        let variables = variables.map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
        let arguments = std::iter::once(command.get_program()).chain(command.get_args());
        Ok(Self {
            file: CString::new(file.as_os_str().as_bytes())?,
            dir: CString::new(super::program::dir_of(command).as_os_str().as_bytes())?,
            arguments: arguments.map(|argument| CString::new(argument.as_bytes())).collect::<Result<_, _>>()?,
            variables: variables.collect::<Result<_, _>>()?,
            account,
            mark,
            parent: unistd::getpid(),
        })
    }

    /// Starts the child. Call it on the main thread: the program is killed when the thread that started it ends.
    ///
    /// `std` waits until a pipe of its own is closed, which is normally by the `exec`. That and the `chdir` may hang on
    /// a mount, so the child first closes our descriptors, and reports a failure through a pipe that we can await.
    /// Linux before 5.9 has no `close_range`, and there the wait remains.
    pub fn spawn(self, stdin: OwnedFd, stdout: OwnedFd, stderr: OwnedFd) -> io::Result<Child> {
        // Install a handler for SIGCHLD. If our own parent left it ignored, the exit status would be thrown away.
        drop(tokio::signal::unix::signal(SignalKind::child())?);
        let (reader, writer) = io::pipe()?;
        let start_error = Some(pipe::Receiver::from_owned_fd(reader.into())?);
        let to_close = descriptors_except(writer.as_raw_fd().cast_unsigned());
        let mut command = tokio::process::Command::new(OsStr::from_bytes(self.file.as_bytes()));
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        // SAFETY: the closure takes no lock but the allocator's, which libc resets in a fork. A signal's default action
        // runs no code. Once it has closed descriptors it never returns, so their owners do not use them again.
        unsafe {
            command.pre_exec(move || {
                for handled in HANDLED_SIGNALS {
                    signal::signal(handled, SigHandler::SigDfl)?;
                }
                self.detach()?;
                for &(first, last) in &to_close {
                    libc::syscall(libc::SYS_close_range, first, last, 0);
                }
                let Err(error) = self.exec();
                let _ = unistd::write(&writer, &(error as i32).to_ne_bytes());
                libc::_exit(1)
            })
        };
        Ok(Child { process: command.spawn()?, start_error })
    }

    /// Sets up the child's session, user and signals. It runs while the parent waits, so nothing here may hang.
    fn detach(&self) -> nix::Result<()> {
        unistd::setsid()?;
        // The program then adopts its orphaned descendants, so `Tree` can find them.
        prctl::set_child_subreaper(true)?;
        // The agent is shielded from the OOM killer; its steps are not.
        if let Ok(file) = open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY, Mode::empty()) {
            let _ = unistd::write(&file, b"0");
        }
        if let Some(mark) = self.mark {
            mark.put_on_this_process();
        }
        if let Some(account) = &self.account {
            account.switch_to()?;
        }
        // The program must not outlive a crash of ours. This comes after the change of user, which would clear it.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if unistd::getppid() != self.parent {
            return Err(Errno::ESRCH);
        }
        SigSet::empty().thread_set_mask()
    }

    /// Replaces the child with the program. It may hang on a mount.
    fn exec(&self) -> nix::Result<Infallible> {
        // This is done as the step's user, since a network mount may deny root.
        unistd::chdir(self.dir.as_c_str())?;
        // `std` would call `execvp`, which runs a binary that the kernel refuses as a script of /bin/sh.
        unistd::execve(&self.file, &self.arguments, &self.variables)
    }
}

/// The first and last number of each range of descriptors that a program does not inherit, leaving out `kept`.
fn descriptors_except(kept: u32) -> Vec<(u32, u32)> {
    let mut kept = [&[0, 1, 2, kept, u32::MAX], INHERITED.as_slice()].concat();
    kept.sort_unstable();
    kept.windows(2).filter(|pair| pair[1] - pair[0] > 1).map(|pair| (pair[0] + 1, pair[1] - 1)).collect()
}
