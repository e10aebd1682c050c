//! Printing: for people by default, and as JSON on request.

use std::{
    io::Write,
    time::{Duration, UNIX_EPOCH},
};

use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(long, short = 'o', global = true, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
}

impl Output {
    /// Prints a list as a JSON array, or as what `text` makes.
    pub fn print_list<T>(
        self,
        items: &[T],
        json: impl Fn(&T) -> Value,
        text: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        let wanted = if self.output == Format::Json { items } else { &[] };
        self.print(&wanted.iter().map(json).collect(), text)
    }

    /// Prints `json`, or what `text` makes.
    pub fn print(self, json: &Value, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let printed = match self.output {
            Format::Json => serde_json::to_string_pretty(json)?,
            Format::Text => text(),
        };
        print_text(&printed)
    }
}

pub fn print_text(text: &str) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end_matches('\n')) {
        // The reader, such as `head`, has seen enough.
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Users' text, with whatever could steer a terminal, or reorder what it shows, escaped.
pub fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The same for a text of several lines, which keeps its line ends and tabs.
pub fn printable_lines(text: &str) -> String {
    text.split('\n')
        .map(|line| line.split('\t').map(printable).collect::<Vec<_>>().join("\t"))
        .collect::<Vec<_>>()
        .join("\n")
}

/// A longer cell pushes its own row out, and doesn't pad all the others.
const WIDEST_COLUMN: usize = 500;

/// Aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count().min(WIDEST_COLUMN)).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn headed<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    table([head.map(String::from)].into_iter().chain(rows))
}

/// A name and a value on each line. An empty value is left out.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    table(fields.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| [name.into(), value]))
}

/// Seconds since 1970, in RFC 3339.
pub fn moment(unix: i64) -> String {
    const END_OF_9999: i64 = 253_402_300_799;
    let since_1970 = Duration::from_secs(unix.clamp(0, END_OF_9999).unsigned_abs());
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_1970).to_string()
}
