//! Configuration files, and the settings that all daemons share.
//!
//! A daemon's options are one struct of optional fields that clap and serde both fill. Flags win over the file.

use std::{fmt, net::SocketAddr, path::Path, str::FromStr, time::Duration};

use anyhow::Context;
use serde::{Deserialize, de::DeserializeOwned};

use crate::{files, logs};

/// Reads a TOML file. An error, an unknown key among them, points at its line.
pub fn load<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    Document::new(path, files::read_text(path)?).parse()
}

/// A TOML file's text, for a reader that names lines in its own errors too.
pub struct Document<'a> {
    path: &'a Path,
    text: String,
    line_ends: Vec<usize>,
}

impl<'a> Document<'a> {
    pub fn new(path: &'a Path, text: String) -> Self {
        Self { path, line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect(), text }
    }

    pub fn line_at(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    pub fn place(&self, line: usize) -> String {
        format!("{}, line {line}", self.path.display())
    }

    pub fn parse<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            // toml's own message quotes the line, which may hold an invite.
            let line = self.line_at(error.span().map_or(0, |span| span.start));
            let opens_block = self.text.lines().nth(line - 1).and_then(|text| text.split_once('{'));
            let message = match opens_block.map(|(name, _)| name.trim()) {
                Some("server" | "agent" | "plugins") => "this is SPIRE's format, and the file must be TOML",
                _ => error.message(),
            };
            anyhow::anyhow!("{}: {message}", self.place(line))
        })
    }
}

/// Fills each listed field of `$flags` that is `None` from `$file`.
#[macro_export]
macro_rules! fill_from {
    ($flags:ident, $file:ident: $($field:ident),* $(,)?) => {
        $($flags.$field = $flags.$field.take().or($file.$field);)*
    };
}

/// A duration as people write it: `90s`, `15m`, `1h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

/// Far beyond any lifetime, and small enough that no sum of them overflows.
pub const LONGEST_SPAN: Duration = Duration::from_hours(18_250 * 24);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= LONGEST_SPAN => Ok(Self(duration)),
            Ok(_) => Err("a duration is at most 18250d".into()),
            Err(error) => Err(format!("{error}; a duration reads like 90s, 15m or 1h")),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&humantime::format_duration(self.0).to_string().replace(' ', ""))
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// The `[observe]` table of a configuration file, and its flags.
#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ObserveOptions {
    /// Address for /live, /ready and /metrics [default: a free loopback port, which is logged]
    #[arg(long, value_name = "ADDR")]
    pub metrics_listen: Option<SocketAddr>,
    /// The least severe messages to log [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<logs::Level>,
    /// How to write logs to standard error [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub log_format: Option<logs::Format>,
}

impl ObserveOptions {
    pub fn or(mut self, file: Self) -> Self {
        fill_from!(self, file: metrics_listen, log_level, log_format);
        self
    }
}

/// The value of a setting that has no default.
pub fn required<T>(value: Option<T>, flag: &str) -> anyhow::Result<T> {
    value.with_context(|| Usage(format!("--{flag} is required, or {} in the --config file", flag.replace('-', "_"))))
}

/// An error in how a command was called, which exits with code 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_text(text: &str) -> anyhow::Result<ObserveOptions> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        load(file.path())
    }

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let options = load_text("\u{feff}# comment\r\n\r\nlog_level = \"warn\"\r\n").unwrap();
        assert_eq!(options.log_level, Some(logs::Level::Warn));
    }

    #[test]
    fn an_unknown_key_is_named_with_its_line_and_without_its_value() {
        let error = load_text("log_level = \"warn\"\n\njoim = \"s3cret\"\n").unwrap_err().to_string();
        assert!(error.contains("line 3") && error.contains("joim") && !error.contains("s3cret"), "{error}");
    }

    #[test]
    fn durations_are_bounded_and_need_a_unit() {
        assert_eq!("1h30m".parse(), Ok(Span(Duration::from_mins(90))));
        for bad in ["15", "-1s", "99999999999999999999h", "100years"] {
            assert!(bad.parse::<Span>().is_err(), "{bad}");
        }
        // A year is 365.25 days here, so the limit that the refusal names must be one that is taken.
        let refusal = "50y".parse::<Span>().unwrap_err();
        assert_eq!(refusal.rsplit(' ').next().unwrap().parse(), Ok(Span(LONGEST_SPAN)));
    }
}
