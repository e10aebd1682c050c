//! The parts of the table, each of which can be measured and rewritten alone.

use clap::ValueEnum;

use crate::{
    report::{Figures, Finding},
    row::Line,
    scenarios::{
        self, Scenario, adoption, backup, decisions, federation, fleet, interfaces, ksa, kubernetes, proxy, soak,
    },
    system::System,
};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Section {
    Spire,
    Federation,
    Decisions,
    Adoption,
    Proxy,
    Kubernetes,
    Ksa,
    Fleet,
    Backup,
    Soak,
    Interfaces,
}

impl Section {
    /// With its section, in the order of the table.
    pub fn all_scenarios() -> impl Iterator<Item = (Self, &'static Scenario)> {
        Self::value_variants().iter().flat_map(|&section| section.scenarios().iter().map(move |one| (section, one)))
    }

    fn scenarios(self) -> &'static [Scenario] {
        match self {
            Self::Spire => scenarios::BESIDE_SPIRE,
            Self::Federation => {
                &[federation::PLAIN, federation::LONG_LIST, federation::CROWDED, federation::emergency::SCENARIO]
            }
            Self::Decisions => &[decisions::SCENARIO],
            Self::Adoption => &[adoption::import::SCENARIO, adoption::exchange::SCENARIO],
            Self::Proxy => &[proxy::BESIDE_OTHERS, proxy::CUT],
            Self::Kubernetes => &[kubernetes::FIRST_SVID, kubernetes::CROWD],
            Self::Ksa => &[ksa::SCENARIO],
            Self::Fleet => &[fleet::OWN, fleet::STOCK],
            Self::Backup => &[backup::SCENARIO],
            Self::Soak => &[soak::SCENARIO],
            Self::Interfaces => &[interfaces::SCENARIO],
        }
    }

    pub fn holds(self, line: &Line) -> bool {
        self.scenarios().iter().any(|scenario| scenario.rows.contains(line.row))
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Spire => "Beside SPIRE",
            Self::Federation => "Federation and revocation",
            Self::Decisions => "Decisions",
            Self::Adoption => "Import and broker",
            Self::Proxy => "The proxy",
            Self::Kubernetes => "Kubernetes",
            Self::Ksa => "The Kubernetes token signer",
            Self::Fleet => "A fleet",
            Self::Backup => "Backup and restore",
            Self::Soak => "A soak",
            Self::Interfaces => "Every interface",
        }
    }

    /// Bonafide first.
    pub fn systems(self) -> &'static [System] {
        match self {
            Self::Spire => &[System::Bonafide, System::SpireDefault, System::SpireTuned],
            Self::Kubernetes | Self::Fleet => &[System::Bonafide, System::SpireTuned],
            Self::Proxy => &[System::Bonafide, System::Envoy, System::Haproxy, System::Nginx],
            _ => &[System::Bonafide],
        }
    }

    pub fn findings(self, line: Line, figures: &Figures) -> Vec<Finding> {
        match self {
            Self::Federation => vec![federation::table::finding(line, figures)],
            Self::Adoption => vec![adoption::finding(line, figures)],
            Self::Proxy => proxy::table::findings(line, figures),
            Self::Ksa => vec![ksa::finding(line, figures)],
            Self::Fleet => fleet::table::findings(line, figures),
            Self::Backup => fleet::table::by_store(line, figures).map(|(_, finding)| finding).collect(),
            Self::Interfaces => interfaces::findings(line, figures),
            Self::Soak => vec![soak::finding(line, figures)],
            _ => vec![Finding::among(line, &self.systems()[1..], figures)],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_document_has_one_place_for_each_part() {
        for section in Section::value_variants() {
            let heading = format!("| **{}**", section.title());
            assert_eq!(include_str!("../../docs/performance.md").matches(&heading).count(), 1, "{section:?}");
        }
    }
}
