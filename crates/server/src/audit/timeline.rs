//! How far the trail is older than a given time, as far as searches have read it.
//!
//! Clocks differ and step, so the trail is not quite in order of time, and bisecting it could miss records. An index
//! would slow each write, and whoever can write to the store could hide records by it.

use std::ops::ControlFlow;

use bonafide_store::{AuditRow, LedgerReader, StoreError};
use parking_lot::Mutex;

const RECORDS_PER_MARK: u64 = 256;

#[derive(Default)]
struct Known {
    /// Sequence numbers, each with the latest time of any record up to it.
    marks: Vec<(u64, i64)>,
    end: (u64, i64),
    /// Of the record at `end`.
    hash: Vec<u8>,
}

#[derive(Default)]
pub struct Timeline(Mutex<Known>);

impl Timeline {
    /// Learns of `row`, which follows the sequence number `previous` in the trail.
    pub fn note(&self, previous: u64, row: &AuditRow) {
        let known = &mut *self.0.lock();
        if (previous..row.sequence).contains(&known.end.0) {
            known.end = (row.sequence, row.unix_millis.max(known.end.1));
            known.hash.clone_from(&row.hash);
            known.marks.extend(row.sequence.is_multiple_of(RECORDS_PER_MARK).then_some(known.end));
        }
    }

    /// A sequence number up to which all records are from before `since`. Ask before each read that is noted.
    pub fn older_through(&self, reader: &LedgerReader, since: i64) -> Result<u64, StoreError> {
        let (end, hash) = {
            let known = self.0.lock();
            (known.end.0, known.hash.clone())
        };
        let mut is_same = false;
        if end > 0 {
            reader.audit(end - 1, |row| {
                is_same = row.hash == hash;
                ControlFlow::Break(())
            })?;
        }
        let mut known = self.0.lock();
        // A trail that was cut gives its numbers again.
        if end > 0 && !is_same {
            *known = Known::default();
        }
        let older = known.marks.partition_point(|(_, latest)| *latest < since);
        Ok(known.marks[..older].last().map_or(0, |(sequence, _)| *sequence))
    }
}

#[cfg(test)]
mod tests {
    use bonafide_store::{AuditRecord, Revision, Store};

    use super::*;

    fn trail(directory: &tempfile::TempDir, name: &str, times: impl Iterator<Item = i64>) -> (Store, LedgerReader) {
        let mut store = Store::open(&directory.path().join(name)).unwrap();
        let record = AuditRecord { action: "test", subject: String::new(), detail: Vec::new() };
        let revision = |unix_millis| Revision { unix_millis, audit: vec![record.clone()], ..Revision::default() };
        let position = store.load(|_, _, _| Ok::<_, StoreError>(())).unwrap();
        store.lock(position).unwrap().0.commit(&times.map(revision).collect::<Vec<_>>(), &[]).unwrap();
        let reader = store.ledger_reader();
        (store, reader)
    }

    fn read(timeline: &Timeline, reader: &LedgerReader, after: u64) {
        let mut previous = after;
        let note = |row: AuditRow| {
            timeline.note(std::mem::replace(&mut previous, row.sequence), &row);
            ControlFlow::Continue(())
        };
        reader.audit(after, note).unwrap();
    }

    #[test]
    fn no_record_is_skipped_for_being_out_of_order_or_for_having_an_old_number() {
        let (directory, timeline) = (tempfile::tempdir().unwrap(), Timeline::default());
        // Record 600 is from a clock that was ahead.
        let (_store, reader) = trail(&directory, "a", (1..=1100).map(|time| if time == 600 { 1050 } else { time }));
        read(&timeline, &reader, 100);
        assert_eq!(timeline.older_through(&reader, 2000).unwrap(), 0, "the first records were never read");
        read(&timeline, &reader, 0);
        let skipped = [256, 257, 1050, 1051].map(|since| timeline.older_through(&reader, since).unwrap());
        assert_eq!(skipped, [0, 256, 512, 1024]);
        let (_store, regrown) = trail(&directory, "b", 5001..=6200);
        assert_eq!(timeline.older_through(&regrown, 5000).unwrap(), 0);
    }
}
