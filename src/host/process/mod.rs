//! Runs programs. Their output is read in bounded memory, and stopping one ends all its descendants too.

#[cfg(target_os = "linux")]
mod account;
#[cfg(not(target_os = "linux"))]
mod elsewhere;
#[cfg(target_os = "linux")]
mod launch;
#[cfg(target_os = "linux")]
mod orphans;
#[cfg(target_os = "linux")]
mod output;
mod program;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod table;
#[cfg(target_os = "linux")]
mod tree;

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

#[cfg(not(target_os = "linux"))]
pub use elsewhere::{Account, User, describe_exit, input, read_all};
pub use program::{find_program, interpreter_of, interpreter_on_path, is_executable, is_program, why_it_cannot_start};
#[cfg(target_os = "linux")]
pub use {
    account::{Account, User},
    launch::SERVICE_VARIABLES,
    orphans::end_orphans,
    run::{describe_exit, input, raise_file_limit, read_all},
};

/// Lines are cut to this many bytes.
pub const LINE_LIMIT: usize = 4096;

/// A line of a program's output.
pub struct Line<'a> {
    pub text: &'a str,
    /// Lines before this one may have been dropped.
    pub sampled: bool,
}

/// A program to run.
pub struct Process {
    /// Only its program, arguments, added variables and working folder are used.
    pub command: Command,
    /// The program's absolute path, if it has been found already.
    pub file: Option<PathBuf>,
    pub account: Option<Account>,
    /// The program's standard input, if it has any. A password belongs here, since every user can see arguments.
    pub stdin: Option<File>,
    /// Whether the program gets this process's variables beside its own.
    pub inherits_variables: bool,
    /// Where standard output goes. If this is set, only standard error is read as lines.
    pub stdout: Option<std::io::PipeWriter>,
}

impl Process {
    pub fn new(command: Command) -> Self {
        Self { command, file: None, account: None, stdin: None, inherits_variables: true, stdout: None }
    }
}
