//! The table, and its place in the document.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::{
    row::{Kind, Line},
    system::System,
};

pub const HEADER: &str =
    "| Cost | Bonafide | Beside | Ratio | Target | Result |\n| --- | ---: | --- | --- | --- | --- |";
const HEADING: &str = "| **";
const MACHINE: &str = "The machine: ";
const NOTHING: &str = "–";

/// By the line's name and the system.
pub type Figures = BTreeMap<(String, System), Figure>;

#[derive(Debug, Clone, Copy)]
pub struct Figure {
    /// In the unit of its row's kind.
    pub value: f64,
    pub samples: usize,
}

impl Figure {
    pub fn once(value: f64) -> Self {
        Self { value, samples: 1 }
    }

    pub fn text(self, kind: Kind) -> String {
        let decimals = [100.0, 10.0].iter().filter(|&&bound| self.value < bound).count();
        let decimals = match kind {
            Kind::Cores => 3,
            Kind::Count => 0,
            _ => decimals,
        };
        let samples = if kind == Kind::Wall { format!(" (n={})", self.samples) } else { String::new() };
        format!("{:.decimals$}{}{samples}", self.value, kind.unit())
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target {
    /// Than the lowest figure beside it.
    TimesLower(f64),
    AtMostTimes(f64),
    /// In the row's unit.
    Under(f64),
}

/// One line of the table: our figure, what it is compared with, and what it should be.
pub struct Finding {
    pub label: String,
    pub kind: Kind,
    pub ours: Option<Figure>,
    pub beside: Vec<(String, Figure)>,
    pub target: Option<Target>,
}

impl Finding {
    pub fn of(line: Line, figures: &Figures) -> Self {
        let Line { row, in_flight } = line;
        let label =
            if row.kind == Kind::Cpu { format!("{}, {in_flight} in flight", row.label) } else { row.label.into() };
        let ours = figures.get(&(line.name(), System::Bonafide)).copied();
        Self { label, kind: row.kind, ours, beside: Vec::new(), target: row.target }
    }

    pub fn beside(mut self, name: impl ToString, figure: Option<&Figure>) -> Self {
        self.beside.extend(figure.map(|figure| (name.to_string(), *figure)));
        self
    }

    /// Beside the same line's figures for those systems.
    pub fn among(line: Line, peers: &[System], figures: &Figures) -> Self {
        peers.iter().fold(Self::of(line, figures), |one, &peer| one.beside(peer, figures.get(&(line.name(), peer))))
    }

    fn cells(&self) -> [String; 6] {
        let ours = self.ours.map(|figure| figure.value);
        let lowest = self.beside.iter().map(|(_, figure)| figure.value).reduce(f64::min);
        let both = ours.zip(lowest).filter(|&(ours, lowest)| ours > 0.0 && lowest > 0.0);
        // Rounded against us, so that a near miss never reads as its target.
        let ratio = both.map(|(ours, lowest)| match ours <= lowest {
            true => format!("{:.2} times lower", (lowest * 100.0 / ours).floor() / 100.0),
            false => format!("{:.2} times as much", (ours * 100.0 / lowest).ceil() / 100.0),
        });
        let judged = self.target.map(|target| match target {
            Target::TimesLower(1.0) => ("lower".into(), both.map(|(ours, lowest)| ours <= lowest)),
            Target::TimesLower(times) => {
                (format!("{times} times lower"), both.map(|(ours, lowest)| ours * times <= lowest))
            }
            Target::AtMostTimes(times) => {
                (format!("at most {times} times"), both.map(|(ours, lowest)| ours <= lowest * times))
            }
            Target::Under(limit) => (format!("under {limit}{}", self.kind.unit()), ours.map(|ours| ours < limit)),
        });
        let (target, is_met) = judged.unzip();
        let beside = self.beside.iter().map(|(name, figure)| format!("{name} {}", figure.text(self.kind)));
        [
            Some(self.label.clone()),
            self.ours.map(|figure| figure.text(self.kind)),
            beside.reduce(|all, one| format!("{all}; {one}")),
            ratio,
            target,
            is_met.flatten().map(|is_met| if is_met { "met" } else { "**missed**" }.into()),
        ]
        .map(|cell| cell.unwrap_or_else(|| NOTHING.into()))
    }
}

/// A part of the table, under a line with its title.
pub fn part(title: &str, conditions: &str, findings: &[Finding]) -> String {
    let measured = findings.iter().filter(|finding| finding.ours.is_some() || !finding.beside.is_empty());
    let rows: String = measured.map(|finding| format!("| {} |\n", finding.cells().join(" | "))).collect();
    format!("{HEADING}{title}** | | {conditions} | | | |\n{rows}")
}

/// The old part ends at the next title, or with the table.
pub fn replace_part(document: &str, title: &str, part: &str) -> Result<String> {
    let start = document.find(&format!("{HEADING}{title}**")).with_context(|| format!("it lacks the part {title}"))?;
    let mut lines = document[start..].split_inclusive('\n');
    let heading = lines.next().map_or(0, str::len);
    let rows: usize = lines.take_while(|line| line.starts_with('|') && !line.starts_with(HEADING)).map(str::len).sum();
    Ok(format!("{}{part}{}", &document[..start], &document[start + heading + rows..]))
}

pub fn replace_machine(document: &str, machine: &str) -> Result<String> {
    let (before, rest) = document.split_once(MACHINE).context("it lacks the line on the machine")?;
    Ok(format!("{before}{MACHINE}{machine}.\n{}", rest.split_once('\n').unwrap_or_default().1))
}

#[cfg(test)]
mod tests {
    use super::{Target::*, *};

    fn cells(ours: f64, beside: &[f64], target: Target) -> String {
        let beside = beside.iter().map(|&value| ("peer".into(), Figure::once(value))).collect();
        let (ours, target) = (Some(Figure::once(ours)), Some(target));
        Finding { label: "A".into(), kind: Kind::Cpu, ours, beside, target }.cells()[3..].join("|")
    }

    #[test]
    fn the_verdict_compares_with_the_best_peer_and_rounds_against_us() {
        assert_eq!(cells(100.0, &[699.9, 900.0], TimesLower(7.0)), "6.99 times lower|7 times lower|**missed**");
        assert_eq!(cells(5.0, &[50.0, 35.0], TimesLower(7.0)), "7.00 times lower|7 times lower|met");
        assert_eq!(cells(20.0, &[30.0, 19.99], TimesLower(1.0)), "1.01 times as much|lower|**missed**");
        assert_eq!(cells(120.0, &[100.0], AtMostTimes(1.2)), "1.20 times as much|at most 1.2 times|met");
        assert_eq!(cells(120.1, &[100.0], AtMostTimes(1.2)), "1.21 times as much|at most 1.2 times|**missed**");
        assert_eq!(cells(100.0, &[], Under(100.0)), "–|under 100 µs|**missed**");
    }

    #[test]
    fn a_peer_that_was_not_measured_is_not_beaten() {
        assert_eq!(cells(5.0, &[], TimesLower(7.0)), "–|7 times lower|–");
    }

    #[test]
    fn only_the_named_part_changes() {
        let document = "a\n| **One** |\n| old |\n| **Two** |\n| old |\n\nThe machine: old.\nz\n";
        assert_eq!(
            replace_part(document, "One", "new\n").unwrap(),
            document.replacen("| **One** |\n| old |", "new", 1)
        );
        assert_eq!(
            replace_part(document, "Two", "new\n").unwrap(),
            document.replacen("| **Two** |\n| old |", "new", 1)
        );
        assert_eq!(replace_machine(document, "new").unwrap(), document.replace("old.", "new."));
        assert!(replace_part(document, "Three", "new\n").is_err());
    }
}
