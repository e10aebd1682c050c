//! What an import did, and what it could not do.

use std::collections::BTreeMap;

use bonafide_proto::{
    spire::types,
    v1::{
        ImportReport,
        import_report::{Remark, Tally},
    },
};
use prost::Message;

/// So that a report on a million bad items still fits one message.
const MAX_REMARKS: usize = 100_000;
const MAX_TEXT_BYTES: usize = 400;

#[derive(Default)]
pub struct Report {
    tallies: BTreeMap<&'static str, Tally>,
    left_behind: Vec<Remark>,
    warnings: Vec<Remark>,
}

fn add(remarks: &mut Vec<Remark>, kind: &str, subject: &str, reason: &str) {
    let short = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
    let (subject, reason) = match remarks.len() {
        ..MAX_REMARKS => (subject, reason),
        MAX_REMARKS => ("and more", "a report lists 100,000 items"),
        _ => return,
    };
    remarks.push(Remark { kind: kind.into(), subject: short(subject), reason: short(reason) });
}

impl Report {
    pub fn tally(&mut self, kind: &'static str) -> &mut Tally {
        self.tallies.entry(kind).or_insert_with(|| Tally { kind: kind.into(), ..Tally::default() })
    }

    pub fn took(&mut self, kind: &'static str, existed: bool) {
        let tally = self.tally(kind);
        *(if existed { &mut tally.updated } else { &mut tally.created }) += 1;
    }

    pub fn leave(&mut self, kind: &str, subject: &str, reason: &str) {
        add(&mut self.left_behind, kind, subject, reason);
    }

    pub fn warn(&mut self, kind: &str, subject: &str, reason: &str) {
        add(&mut self.warnings, kind, subject, reason);
    }

    pub fn finish(self, missing_in_spire: types::Bundle) -> ImportReport {
        let Self { tallies, left_behind, warnings } = self;
        let (tallies, missing_in_spire) = (tallies.into_values().collect(), missing_in_spire.encode_to_vec());
        ImportReport { tallies, left_behind, warnings, missing_in_spire }
    }
}
