//! The one way to run a program: bounded output, and an end to all its descendants on request.

mod account;
mod census;
mod child;
mod launch;
mod output;
mod program;
mod tree;

use std::io::{PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use anyhow::{Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

pub use account::Account;
pub use output::{LINE_LIMIT, Line};
pub use program::{find_program, is_program, why_it_cannot_start};

use launch::Launch;

/// Input is written before the program starts, so it must fit the smallest pipe.
const INPUT_LIMIT: usize = 4096;
const FILE_LIMIT: u64 = 8192;

pub struct Process {
    /// Only its program, arguments, added variables and folder count.
    pub command: Command,
    /// The program's absolute path, if it has been found already.
    pub file: Option<PathBuf>,
    pub account: Option<Account>,
    /// Standard input: the place for a password, which arguments would show to every user.
    pub input: Vec<u8>,
    /// Takes standard output, so that only standard error is read as lines.
    pub stdout: Option<OwnedFd>,
}

impl Process {
    pub fn new(command: Command) -> Self {
        Self { command, file: None, account: None, input: Vec::new(), stdout: None }
    }

    /// Runs the program until it exits, whatever its children do with its output.
    ///
    /// `stop` sends SIGTERM to it and its descendants and waits for them. Dropping the future sends SIGKILL.
    pub async fn run(self, stop: &CancellationToken, mut on_line: impl FnMut(Line<'_>)) -> Result<ExitStatus> {
        let (reader, writer) = std::io::pipe()?;
        let mut child = child::Child::of(|| self.start(writer))?;
        let mut tree = tree::Tree::of(child.id);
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

    fn start(self, output: PipeWriter) -> Result<Pid> {
        let Self { command, file, account, input, stdout } = self;
        let (file, stdin) = (file.map_or_else(|| program::file_of(&command), Ok)?, standard_input(&input)?);
        let stdout = stdout.as_ref().map_or(output.as_fd(), OwnedFd::as_fd);
        Launch {
            file: &file,
            command: &command,
            account: account.as_ref(),
            stdin: stdin.as_fd(),
            stdout,
            stderr: output.as_fd(),
        }
        .start()
        .map_err(|error| program::explain(&command, &file, error))
    }
}

/// Each running program takes a descriptor, and the usual limit of 1024 is below the limit on steps.
pub fn raise_file_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(FILE_LIMIT.min(hard)), hard);
    }
}

fn standard_input(input: &[u8]) -> Result<OwnedFd> {
    if input.is_empty() {
        return Ok(std::fs::File::open("/dev/null")?.into());
    }
    ensure!(input.len() <= INPUT_LIMIT, "a program's input is limited to {INPUT_LIMIT} bytes");
    let (reader, mut writer) = std::io::pipe()?;
    writer.write_all(input)?;
    Ok(reader.into())
}

/// `exit status 3`, `killed by SIGKILL`.
pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal().and_then(|signal| Signal::try_from(signal).ok())) {
        (Some(code), _) => format!("exit status {code}"),
        (None, Some(signal)) => format!("killed by {signal}"),
        (None, None) => status.to_string(),
    }
}
