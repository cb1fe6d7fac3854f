//! Gets exactly one interrupt to Terraform, however the roll is stopped. At a second, it quits without saving its state.

use std::process::Stdio;
use std::time::Duration;

use tokio::process::{Child, ChildStdin, Command};

/// How long a signal to every process of a job takes to reach them all.
const SIGNAL_SPREAD: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Interrupt {
    CtrlC,
    Terminate,
    Hangup,
}

/// A shell that interrupts Terraform if the roll is killed, which ends the shell's input. Dropping it calls that off.
pub struct Lifeline {
    /// First, so that it is killed before its input closes.
    shell: Child,
    _input: ChildStdin,
}

impl Lifeline {
    /// `None` on Windows, where one process cannot interrupt just one other.
    pub fn to(terraform: &Child) -> Option<Self> {
        let id = terraform.id().filter(|_| cfg!(unix))?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"read -r line; kill -s INT "$0""#, &id.to_string()]);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        #[cfg(unix)]
        command.process_group(0);
        let mut shell = command.spawn().ok()?;
        Some(Self { _input: shell.stdin.take()?, shell })
    }

    /// Whether the signal that has just come ended the shell too. It then went to every process, as from `systemctl stop`.
    pub async fn was_signalled(mut self) -> bool {
        tokio::time::timeout(SIGNAL_SPREAD, self.shell.wait()).await.is_ok()
    }
}

#[cfg(unix)]
pub fn interrupt(terraform: &Child) {
    if let Some(id) = terraform.id() {
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(id.cast_signed()), nix::sys::signal::SIGINT);
    }
}

/// Windows gives Ctrl-C to every process of the console.
#[cfg(windows)]
pub fn interrupt(_: &Child) {}
