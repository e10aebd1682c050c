//! A copy of some of the store's records in a file of its own: all of them as of one revision, then each change.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::BufRead,
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use prost::Message;

use crate::{
    Change, FORMAT_VERSION, StoreError,
    backend::Result,
    frames::{ChangeMessage, FrameReader, FrameWriter, Next, Place},
};

const WHAT: &str = "journal";
/// A journal is worth writing anew once its changes outweigh its beginning by this much.
const SLACK_BYTES: u64 = 4 << 20;

#[derive(Message)]
struct Step {
    #[prost(uint32, tag = "1")]
    format: u32,
    #[prost(uint64, tag = "2")]
    revision: u64,
    #[prost(int64, tag = "3")]
    unix_millis: i64,
    #[prost(message, repeated, tag = "4")]
    changes: Vec<ChangeMessage>,
}

/// What a journal adds up to.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Mirror {
    pub revision: u64,
    /// A later revision that its replica had applied when the store went back, or zero.
    pub reached: u64,
    pub unix_millis: i64,
    pub records: BTreeMap<(u8, Arc<str>), Vec<u8>>,
}

/// How a journal's file stands, apart from what it adds up to.
#[derive(Debug, Default)]
pub struct Extent {
    /// `None` if its last change was cut short.
    end: Option<Place>,
    first_bytes: u64,
    /// The kinds of which it still has a value that was replaced or removed since.
    pub outdated: BTreeSet<u8>,
}

impl Mirror {
    /// A last change that was cut short is left out: it was never acknowledged.
    pub fn read(input: impl BufRead) -> Result<Self> {
        Ok(Self::read_with_extent(input)?.0)
    }

    pub fn read_with_extent(input: impl BufRead) -> Result<(Self, Extent)> {
        let (mut frames, mut mirror, mut extent) = (FrameReader::begin(input, WHAT)?, None::<Self>, Extent::default());
        extent.end = loop {
            let Step { format, revision, unix_millis, changes } = match frames.next::<Step>()? {
                Next::Message(step) => step,
                Next::End => break Some(frames.place),
                Next::Torn => break None,
            };
            if format > FORMAT_VERSION {
                return Err(StoreError::Newer(format));
            }
            if mirror.is_none() {
                extent.first_bytes = frames.place.bytes;
            }
            let is_mark = mirror.is_some() && changes.is_empty();
            let mirror = mirror.get_or_insert_default();
            if is_mark {
                mirror.reached = revision;
                continue;
            }
            (mirror.revision, mirror.unix_millis) = (revision, unix_millis);
            for change in changes {
                let Change { kind, key, value } = change.try_into()?;
                let old = match value {
                    Some(value) => mirror.records.insert((kind, key), value),
                    None => mirror.records.remove(&(kind, key)),
                };
                extent.outdated.extend(old.map(|_| kind));
            }
        };
        Ok((mirror.ok_or(StoreError::File(WHAT, "it ends early"))?, extent))
    }

    /// What turns its records into those of `wanted`. Removals come first.
    pub fn changes_to(&self, wanted: &Self) -> Vec<Change> {
        let gone = self.records.keys().filter(|name| !wanted.records.contains_key(*name)).map(|name| (name, None));
        let new = wanted.records.iter().filter(|(name, value)| self.records.get(*name) != Some(*value));
        let all = gone.chain(new.map(|(name, value)| (name, Some(value.clone()))));
        all.map(|((kind, key), value)| Change { kind: *kind, key: key.clone(), value }).collect()
    }
}

pub struct Journal {
    frames: FrameWriter<File>,
    first_bytes: u64,
    /// While a copy is being written, the steps that it will lack.
    uncopied: Option<Vec<Step>>,
}

impl Journal {
    /// Begins a journal in an empty file.
    pub fn begin(file: File, Mirror { revision, unix_millis, records, .. }: &Mirror) -> Result<Self> {
        let _only_to_keep_others_from_resuming_it = file.try_lock();
        let mut journal = Self { frames: FrameWriter::begin(file, WHAT)?, first_bytes: 0, uncopied: None };
        let records = records.iter().map(|((kind, key), value)| ChangeMessage::new(*kind, key, Some(value)));
        journal.write(*revision, *unix_millis, records.collect())?;
        Ok(Self { first_bytes: journal.frames.place.bytes, ..journal })
    }

    /// Goes on with a file that is open for appending, unless it is torn, has grown since it was read, or has a writer.
    pub fn resume(file: File, extent: &Extent) -> Option<Self> {
        file.try_lock().ok()?;
        let place = extent.end.filter(|end| file.metadata().is_ok_and(|found| found.len() == end.bytes))?;
        Some(Self { frames: FrameWriter { out: file, place }, first_bytes: extent.first_bytes, uncopied: None })
    }

    /// Returns once the changes are on disk. After a failure, begin a new journal.
    pub fn append(&mut self, revision: u64, unix_millis: i64, changes: &[Change]) -> Result<()> {
        let message = |change: &Change| ChangeMessage::new(change.kind, &change.key, change.value.as_deref());
        self.write(revision, unix_millis, changes.iter().map(message).collect())
    }

    /// Notes a revision that nothing in the journal has changed with.
    pub fn mark(&mut self, reached: u64) -> Result<()> {
        self.write(reached, 0, Vec::new())
    }

    fn write(&mut self, revision: u64, unix_millis: i64, changes: Vec<ChangeMessage>) -> Result<()> {
        let step = Step { format: FORMAT_VERSION, revision, unix_millis, changes };
        self.frames.write(&step)?;
        if let Some(uncopied) = &mut self.uncopied {
            uncopied.push(step);
        }
        self.sync()
    }

    fn sync(&self) -> Result<()> {
        self.frames.out.sync_data()?;
        // Writing to a file that somebody has removed succeeds, and keeps nothing.
        if self.frames.out.metadata()?.nlink() == 0 {
            return Err(StoreError::File(WHAT, "it has been removed"));
        }
        Ok(())
    }

    pub fn has_grown(&self) -> bool {
        self.frames.place.bytes > 2 * self.first_bytes + SLACK_BYTES
    }

    /// Gives the part that is for [`Self::copy`], and keeps what follows it for [`Self::finish_copy`].
    pub fn begin_copy(&mut self) -> Extent {
        self.uncopied = Some(Vec::new());
        Extent { end: Some(self.frames.place), ..Extent::default() }
    }

    /// Begins a journal in an empty file with what that part of `source` adds up to, and so without outdated values.
    pub fn copy(source: impl BufRead, part: &Extent, file: File) -> Result<Self> {
        let (mirror, read) = Mirror::read_with_extent(source.take(part.end.map_or(0, |end| end.bytes)))?;
        if read.end != part.end {
            return Err(StoreError::File(WHAT, "somebody else has written to it"));
        }
        let mut copy = Self::begin(file, &mirror)?;
        if mirror.reached > 0 {
            copy.mark(mirror.reached)?;
        }
        Ok(copy)
    }

    /// Returns once the copy has on disk all that this one has taken meanwhile.
    pub fn finish_copy(&mut self, copy: &mut Self) -> Result<()> {
        self.uncopied.take().iter().flatten().try_for_each(|step| copy.frames.write(step))?;
        copy.sync()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_that_is_cut_anywhere_gives_a_whole_earlier_state_and_a_damaged_one_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let first = Mirror { revision: 1, records: [((1, "a".into()), b"1".into())].into(), ..Mirror::default() };
        let (mut journal, mut states) = (Journal::begin(file.reopen().unwrap(), &first).unwrap(), vec![first]);
        for (revision, key, value) in [(2, "b", Some(vec![])), (3, "a", None)] {
            journal.append(revision, 0, &[Change { kind: 1, key: key.into(), value }]).unwrap();
            states.push(Mirror::read(&std::fs::read(&file).unwrap()[..]).unwrap());
        }
        assert_eq!((states[2].revision, &states[2].records), (3, &[((1, "b".into()), vec![])].into()));

        let (bytes, mut seen) = (std::fs::read(&file).unwrap(), Vec::new());
        for index in 0..bytes.len() {
            seen.extend(Mirror::read(&bytes[..index]).ok());
            let mut damaged = bytes.clone();
            damaged[index] ^= 0x40;
            assert!(Mirror::read(&damaged[..]).is_err(), "byte {index}");
        }
        seen.dedup();
        assert_eq!(seen, states[..2]);
        assert_eq!(Mirror::read(&[&bytes[..], &[0; 50]].concat()[..]).unwrap(), states[2]);
    }

    fn change(key: &str, value: Option<&str>) -> [Change; 1] {
        [Change { kind: 1, key: key.into(), value: value.map(Into::into) }]
    }

    fn read(file: &tempfile::NamedTempFile) -> (Mirror, Extent) {
        Mirror::read_with_extent(&std::fs::read(file).unwrap()[..]).unwrap()
    }

    #[test]
    fn a_copy_adds_up_to_the_same_with_what_came_meanwhile_and_is_only_made_of_our_own_bytes() {
        let [old, new, other] = [(); 3].map(|()| tempfile::NamedTempFile::new().unwrap());
        let mut journal = Journal::begin(old.reopen().unwrap(), &Mirror::default()).unwrap();
        journal.append(1, 10, &change("a", Some("secret"))).unwrap();
        journal.append(2, 20, &change("a", None)).unwrap();
        journal.mark(9).unwrap();
        let part = journal.begin_copy();
        journal.append(3, 30, &change("b", Some("before"))).unwrap();
        let mut copy = Journal::copy(&std::fs::read(&old).unwrap()[..], &part, new.reopen().unwrap()).unwrap();
        journal.append(4, 40, &change("c", Some("after"))).unwrap();
        journal.finish_copy(&mut copy).unwrap();
        let ((was, old_extent), (is, new_extent)) = (read(&old), read(&new));
        assert_eq!((&was, is.reached, is.records.len()), (&is, 9, 2));
        assert!(old_extent.outdated == BTreeSet::from([1]) && new_extent.outdated.is_empty());
        assert!(Journal::copy(&std::fs::read(&new).unwrap()[..], &part, other.reopen().unwrap()).is_err());
    }

    #[test]
    fn only_a_whole_journal_that_nobody_else_writes_is_resumed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let open = || File::options().append(true).open(&file).unwrap();
        let first = Journal::begin(open(), &Mirror::default()).unwrap();
        let (empty, extent) = read(&file);
        assert!(Journal::resume(open(), &extent).is_none());
        drop(first);
        Journal::resume(open(), &extent).unwrap().append(1, 0, &change("a", Some("1"))).unwrap();
        assert_eq!(empty.changes_to(&read(&file).0), change("a", Some("1")));
        assert_eq!(read(&file).0.changes_to(&empty), change("a", None));
        assert!(Journal::resume(open(), &extent).is_none());
        open().set_len(open().metadata().unwrap().len() - 1).unwrap();
        assert!(Journal::resume(open(), &read(&file).1).is_none());
    }
}
