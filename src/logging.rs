//! Logs go to the journal under systemd, and to standard error elsewhere.

use std::os::fd::AsFd;

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// The target of lines that steps print.
pub const STEP_OUTPUT: &str = "lameduck::output";

/// Libraries log nothing: their messages may quote a URL or a header.
fn own_messages(level: impl Into<LevelFilter>) -> Targets {
    let level = std::env::var("LAMEDUCK_LOG").ok().and_then(|name| name.parse().ok()).unwrap_or(level.into());
    Targets::new().with_target("lameduck", level)
}

/// For the agent and the guard. In the journal, `run` and `step` become `LAMEDUCK_RUN` and `LAMEDUCK_STEP`.
pub fn for_service() {
    match tracing_journald::layer().ok().filter(|_| stderr_is_journal()) {
        Some(journal) => {
            use tracing_journald::{Priority, PriorityMappings};
            let priorities = PriorityMappings { info: Priority::Informational, ..PriorityMappings::new() };
            let journal = journal.with_field_prefix(Some("LAMEDUCK".into())).with_priority_mappings(priorities);
            let journal = journal.with_syslog_identifier("lameduck".into());
            let _ = tracing_subscriber::registry().with(journal.with_filter(own_messages(Level::INFO))).try_init();
        }
        None => for_command(Level::INFO),
    }
}

pub fn for_command(level: Level) {
    to_stderr(own_messages(level));
}

/// `lameduck run` shows its own progress, so it logs only the config's warnings and, at `output`, what steps print.
pub fn for_foreground_run(output: LevelFilter) {
    to_stderr(
        own_messages(LevelFilter::OFF).with_target("lameduck::config", Level::WARN).with_target(STEP_OUTPUT, output),
    );
}

fn to_stderr(filter: Targets) {
    use tracing_subscriber::fmt::format::debug_fn;
    let message_only = debug_fn(|writer, field, value| match field.name() {
        "message" => write!(writer, "{value:?}"),
        _ => Ok(()),
    });
    let lines = tracing_subscriber::fmt::layer().fmt_fields(message_only).without_time().with_target(false);
    let lines = lines.log_internal_errors(false).with_writer(std::io::stderr);
    let _ = tracing_subscriber::registry().with(lines.with_filter(filter)).try_init();
}

/// See `$JOURNAL_STREAM` in systemd.exec(5).
fn stderr_is_journal() -> bool {
    let stream =
        nix::sys::stat::fstat(std::io::stderr().as_fd()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}
