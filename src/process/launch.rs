//! Starts a program as `vfork` does.
//!
//! Each program needs calls of ours just before its `exec`. For those `std` copies the whole process, which was a
//! third of what a short step cost, and grew with the plan.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, c_char};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::libc;
use nix::sched::{CloneFlags, clone};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, signal};
use nix::sys::stat::Mode;
use nix::sys::wait::waitpid;
use nix::unistd::{self, Pid};

use super::account::Account;

/// systemd sets these for the agent. A child that kept them could speak in the agent's name.
const SERVICE_VARIABLES: [&str; 7] =
    ["NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", "WATCHDOG_PID", "WATCHDOG_USEC", "JOURNAL_STREAM"];
/// Those that we catch or ignore. A handler that ran in the child would act on our own memory.
const HANDLED_SIGNALS: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGPIPE, Signal::SIGTERM];
const STACK_SIZE: usize = 64 << 10;

pub struct Launch<'a> {
    /// The file that `command` names.
    pub file: &'a Path,
    pub command: &'a Command,
    pub account: Option<&'a Account>,
    pub stdin: BorrowedFd<'a>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
}

/// All that needs memory is made beforehand, since the child may not allocate.
struct Prepared {
    file: CString,
    dir: CString,
    arguments: Strings,
    variables: Strings,
    parent: Pid,
}

impl Launch<'_> {
    /// Returns once the program has replaced the child. The caller has to reap it.
    pub fn start(&self) -> io::Result<Pid> {
        let prepared = self.prepare()?;
        let (failure_reader, failure_writer) = unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let in_child = Box::new(|| {
            let Err(error) = self.enter(&prepared);
            let _ = unistd::write(&failure_writer, &(error as i32).to_ne_bytes());
            1
        });
        // A child that becomes another user gets a copy, so that the user has no way into our memory.
        let sharing = if self.account.is_some() { CloneFlags::empty() } else { CloneFlags::CLONE_VM };
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: this thread is suspended until the child is done with the stack and with all that it borrows, and
        // `enter` makes only system calls.
        let child = unsafe {
            clone(in_child, &mut vec![0; STACK_SIZE], sharing | CloneFlags::CLONE_VFORK, Some(libc::SIGCHLD))
        };
        mask.thread_set_mask()?;
        let child = child?;
        match failure(&failure_reader) {
            Some(error) => waitpid(child, None).map_err(io::Error::from).and(Err(error)),
            None => Ok(child),
        }
    }

    fn prepare(&self) -> io::Result<Prepared> {
        let command = self.command;
        let is_inherited = |name: &OsStr| command.get_envs().all(|(own, _)| own != name);
        let inherited = std::env::vars_os().filter(|(name, _)| is_inherited(name));
        let own = command.get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
        let variables = inherited.chain(own).filter(|(name, _)| !SERVICE_VARIABLES.iter().any(|other| name == other));
        Ok(Prepared {
            file: CString::new(self.file.as_os_str().as_bytes())?,
            dir: CString::new(super::program::dir_of(command).as_os_str().as_bytes())?,
            arguments: Strings::new(
                std::iter::once(command.get_program()).chain(command.get_args()).map(OsStr::as_bytes),
            )?,
            variables: Strings::new(variables.map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat()))?,
            parent: unistd::getpid(),
        })
    }

    /// Runs in the child.
    fn enter(&self, prepared: &Prepared) -> nix::Result<Infallible> {
        unistd::setsid()?;
        // Orphans then stay below the program, where `Tree` finds them.
        prctl::set_child_subreaper(true)?;
        // The agent is shielded from the OOM killer; its steps are not.
        if let Ok(file) = open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY, Mode::empty()) {
            let _ = unistd::write(&file, b"0");
        }
        self.account.map_or(Ok(()), Account::assume)?;
        // A restarted agent runs the step again, and must not find it still running. A change of user clears this.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if unistd::getppid() != prepared.parent {
            return Err(Errno::ESRCH);
        }
        unistd::chdir(prepared.dir.as_c_str())?;
        unistd::dup2_stdin(self.stdin)?;
        unistd::dup2_stdout(self.stdout)?;
        unistd::dup2_stderr(self.stderr)?;
        for handled in HANDLED_SIGNALS {
            // SAFETY: the default action runs no code.
            unsafe { signal(handled, SigHandler::SigDfl) }?;
        }
        SigSet::empty().thread_set_mask()?;
        // SAFETY: each string ends in NUL, and each list in a null pointer.
        unsafe {
            libc::execve(prepared.file.as_ptr(), prepared.arguments.list.as_ptr(), prepared.variables.list.as_ptr())
        };
        Err(Errno::last())
    }
}

fn failure(pipe: &OwnedFd) -> Option<io::Error> {
    let mut code = [0; size_of::<i32>()];
    (unistd::read(pipe, &mut code) == Ok(code.len())).then(|| io::Error::from_raw_os_error(i32::from_ne_bytes(code)))
}

/// Strings as `execve` takes them.
struct Strings {
    list: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Strings {
    fn new(strings: impl Iterator<Item = impl Into<Vec<u8>>>) -> io::Result<Self> {
        let owned = strings.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let list = owned.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { list, _owned: owned })
    }
}
