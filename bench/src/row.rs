//! What is measured, and the lines of the table that it makes.

use anyhow::{Result, ensure};

use crate::report::Target;

/// The connections of each CPU row, and the calls in flight under load.
pub const CALLERS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// CPU time for each item, in µs, once with one call in flight and once with [`CALLERS`].
    Cpu,
    /// The same, with one call in flight only.
    SerialCpu,
    /// In ms.
    Wall,
    /// Wall time, in µs.
    Latency,
    /// Resident, in MiB.
    Memory,
    /// CPU time divided by wall time.
    Cores,
    /// Measured once, in ms.
    Millis,
    Count,
}

impl Kind {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Cpu | Self::SerialCpu | Self::Latency => " µs",
            Self::Wall | Self::Millis => " ms",
            Self::Memory => " MiB",
            Self::Cores => " cores",
            Self::Count => "",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Row {
    pub name: &'static str,
    pub label: &'static str,
    pub kind: Kind,
    pub target: Option<Target>,
}

impl Row {
    pub const fn new(name: &'static str, label: &'static str, kind: Kind) -> Self {
        Self { name, label, kind, target: None }
    }

    pub const fn aiming(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    pub const fn times_lower(self, times: f64) -> Self {
        self.aiming(Target::TimesLower(times))
    }

    pub const fn at_most_times(self, times: f64) -> Self {
        self.aiming(Target::AtMostTimes(times))
    }

    pub const fn under(self, limit: f64) -> Self {
        self.aiming(Target::Under(limit))
    }
}

/// A row at one concurrency.
#[derive(Debug, Clone, Copy)]
pub struct Line {
    pub row: &'static Row,
    pub in_flight: usize,
}

impl Line {
    pub fn name(self) -> String {
        match (self.row.kind, self.in_flight) {
            (Kind::Cpu, 1) => format!("{}/serial", self.row.name),
            (Kind::Cpu, _) => format!("{}/parallel", self.row.name),
            _ => self.row.name.into(),
        }
    }
}

/// The lines whose name contains one of the patterns; without a pattern, all.
pub fn choose(rows: impl IntoIterator<Item = &'static Row>, patterns: &[String]) -> Result<Vec<Line>> {
    let mut lines = Vec::new();
    for row in rows {
        lines.push(Line { row, in_flight: 1 });
        lines.extend((row.kind == Kind::Cpu).then_some(Line { row, in_flight: CALLERS }));
    }
    for pattern in patterns {
        let matches = lines.iter().any(|line| line.name().contains(pattern));
        ensure!(matches, "no row's name contains {pattern:?}; --list prints the names");
    }
    lines.retain(|line| patterns.is_empty() || patterns.iter().any(|pattern| line.name().contains(pattern)));
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(patterns: &[String]) -> Result<Vec<String>> {
        let rows = crate::section::Section::all_scenarios().flat_map(|(_, scenario)| scenario.rows);
        Ok(choose(rows, patterns)?.into_iter().map(Line::name).collect())
    }

    #[test]
    fn each_whole_name_chooses_its_line_alone() {
        for name in chosen(&[]).unwrap() {
            assert_eq!(chosen(std::slice::from_ref(&name)).unwrap(), [name]);
        }
    }

    #[test]
    fn a_mistyped_pattern_is_refused() {
        let error = chosen(&["sign".into(), "sgin".into()]).unwrap_err();
        assert!(error.to_string().contains("\"sgin\""), "{error}");
    }
}
