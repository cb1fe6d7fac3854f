//! One config file's text, and errors that point into it.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::{files, text};

/// Where something was written.
#[derive(Debug, Clone, PartialEq)]
pub struct Place {
    pub file: PathBuf,
    /// A script in `steps.d` is a whole file.
    pub line: Option<usize>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.display().fmt(f)?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

impl Place {
    pub fn error(&self, message: impl fmt::Display) -> anyhow::Error {
        anyhow!("{self}: {message:#}")
    }
}

pub struct Source {
    path: PathBuf,
    text: String,
    line_starts: Vec<usize>,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        // A carriage return inside a multi-line string would reach the shell.
        let text = files::read_text(path)?.replace("\r\n", "\n");
        let line_starts = text.match_indices('\n').map(|(index, _)| index + 1).collect();
        Ok(Self { path: path.to_owned(), text, line_starts })
    }

    pub fn place(&self, span: Range<usize>) -> Place {
        Place {
            file: self.path.clone(),
            line: Some(self.line_starts.partition_point(|start| *start <= span.start) + 1),
        }
    }

    pub fn parse(&self) -> Result<DeTable<'_>> {
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let place = self.place(error.span().unwrap_or_default());
            let line = place.line.and_then(|line| self.text.split('\n').nth(line - 1)).unwrap_or_default();
            place.error(format!("{}{}", error.message(), syntax_hint(line)))
        })
    }

    /// `other_keys` are valid beside those of `T`, and were taken out before.
    pub fn decode<T: DeserializeOwned>(&self, value: Spanned<DeValue<'_>>, other_keys: &[&str]) -> Result<T> {
        let whole = value.span();
        T::deserialize(ValueDeserializer::from(value)).map_err(|error| {
            let message =
                suggestion(error.message(), other_keys).unwrap_or_else(|| error.message().replace("field", "key"));
            self.place(error.span().unwrap_or(whole)).error(message)
        })
    }
}

/// The line itself is never quoted: it may hold a secret.
fn syntax_hint(line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’', '„']) {
        "; the line has typographic quotes, so retype them as \""
    } else if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
        "; the line has a no-break or invisible space, so retype it"
    } else if line.contains('\0') {
        "; the file looks like UTF-16, so save it as UTF-8"
    } else if line.contains('\r') {
        "; its lines end in CR alone, so save the file with LF or CRLF endings"
    } else if line.contains(':') && !line.contains('=') {
        "; this is TOML, so write `key = value`"
    } else {
        ""
    }
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`" to name the nearest.
fn suggestion(message: &str, other_keys: &[&str]) -> Option<String> {
    let what = if message.starts_with("unknown field") {
        "key"
    } else {
        message.starts_with("unknown variant").then_some("value")?
    };
    let mut quoted = message.split('`').skip(1).step_by(2);
    let unknown = quoted.next()?;
    let mut valid: Vec<&str> = quoted.collect();
    // The error may come from a table further in, whose keys are its own.
    if valid.contains(&"after") || valid.contains(&"stop_limit") {
        valid.extend(other_keys);
    }
    let unknown_shown = text::one_line(unknown, 80);
    Some(match text::nearest(unknown, valid.iter().copied()) {
        Some(nearest) => format!("unknown {what} `{unknown_shown}`; did you mean `{nearest}`?"),
        None => format!("unknown {what} `{unknown_shown}`; write one of: {}", valid.join(", ")),
    })
}
