//! Who holds tokens of which key, in memory and in a file that is appended to. It never holds a token.
//!
//! A line is written before its token is released, so a killed signer loses none. Waiting for the disk each time would
//! be slow, so only tokens that outlast [`UNSYNCED_SECONDS`] do. After a power cut, a [`Gap`] stands for the others.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, ensure};
use bonafide_proto::v1::KsaView;
use bonafide_runtime::files;
use serde::{Deserialize, Serialize};

use crate::claims::{Expiry, Grant};

const FORMAT: u32 = 1;
const UNSYNCED_SECONDS: i64 = 2 * 3600;
/// Twice the pods of the largest cluster that Kubernetes supports. Further tokens widen a gap instead.
const MAX_ENTRIES: usize = 300_000;
/// The file is written anew once it has this many lines more than twice what is needed.
const SPARE_LINES: usize = 10_000;

/// Tokens of one version that may be missing from the record.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// None was signed later.
    pub signed_by: i64,
    /// None expires later, but for those that a pod's specification tells of.
    pub until: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    /// `boot` tells whether the machine has gone down since, and `version` signed at the time.
    Head {
        format: u32,
        boot: String,
        version: u32,
    },
    Token(Arc<Grant>, Expiry),
    Gap(u32, Gap),
    /// All before it is on the disk.
    Closed,
}

#[derive(Clone, Default)]
pub struct Tokens {
    pub grants: HashMap<Arc<Grant>, Expiry>,
    pub gaps: BTreeMap<u32, Gap>,
}

pub struct Record {
    path: PathBuf,
    boot: String,
    /// Whether pods can be asked about their tokens.
    follows_pods: bool,
    /// `None` once it is closed, or if it could not be written anew.
    file: Option<Arc<File>>,
    lines: usize,
    pub tokens: Tokens,
    /// See `KsaReport`. It rises in steps, since each is a write to the server's store.
    pub latest_expiry: i64,
}

impl Tokens {
    fn note(&mut self, line: Line) {
        match line {
            Line::Token(grant, Expiry { nominal, actual }) => {
                let known = self.grants.entry(grant).or_default();
                *known = Expiry { nominal: nominal.max(known.nominal), actual: actual.max(known.actual) };
            }
            Line::Gap(version, Gap { signed_by, until }) => {
                let known = self.gaps.entry(version).or_default();
                *known = Gap { signed_by: signed_by.max(known.signed_by), until: until.max(known.until) };
            }
            Line::Head { .. } | Line::Closed => {}
        }
    }
}

/// The line break comes first, so that a write which was cut short spoils no later one.
fn encode(line: &Line, onto: &mut Vec<u8>) -> serde_json::Result<()> {
    onto.push(b'\n');
    serde_json::to_writer(onto, line)
}

impl Record {
    /// `has_signed` says that there should be a file.
    pub fn open(
        path: PathBuf,
        boot: String,
        follows_pods: bool,
        (view, has_signed): (&KsaView, bool),
        unix: i64,
    ) -> anyhow::Result<Self> {
        let tokens = Tokens::default();
        let mut record = Self { path, boot, follows_pods, file: None, lines: 0, tokens, latest_expiry: 0 };
        let doubtful = match record.path.exists() {
            true => record.load().with_context(|| format!("can't read {}", record.path.display()))?,
            false => has_signed.then_some(0),
        };
        if let Some(first) = doubtful {
            tracing::warn!("the record of tokens may have lost its end, so a rotation waits for what it may lack");
            let gap = Gap { signed_by: unix, until: unix + UNSYNCED_SECONDS };
            for version in view.published_versions.iter().filter(|one| (first..=view.signing_version).contains(one)) {
                record.tokens.note(Line::Gap(*version, gap));
            }
        }
        record.rewrite(view, unix)?;
        Ok(record)
    }

    /// The version from which lines may be missing, if any may.
    fn load(&mut self) -> anyhow::Result<Option<u32>> {
        let (mut first, mut is_whole, mut is_damaged) = (0, false, false);
        for text in BufReader::new(File::open(&self.path)?).split(b'\n') {
            match serde_json::from_slice(&text?) {
                Ok(Line::Head { format, boot, version }) => {
                    ensure!(format == FORMAT, "it has format {format}, and this release reads format {FORMAT}");
                    (first, is_whole) = (version, boot == self.boot);
                }
                Ok(Line::Closed) => is_whole = true,
                Ok(line) => self.tokens.note(line),
                // A blank line, or one that was cut short and whose token was therefore never released.
                Err(error) if error.is_eof() => {}
                Err(_) => is_damaged = true,
            }
        }
        Ok(if is_damaged { Some(0) } else { (!is_whole).then_some(first) })
    }

    /// When a token ends, if only this record can tell of it.
    fn unaided_end(&self, grant: &Grant, expiry: Expiry) -> i64 {
        if self.follows_pods && grant.pod.is_some() { 0 } else { expiry.actual }
    }

    /// Returns the file if it must be synced before the token is released.
    pub fn add(&mut self, grant: Grant, expiry: Expiry, unix: i64) -> anyhow::Result<Option<Arc<File>>> {
        let (file, end) = (self.file.clone().context("it is closed")?, self.unaided_end(&grant, expiry));
        let is_known = |known: &Expiry| known.nominal >= expiry.nominal && known.actual >= expiry.actual;
        let line = match self.tokens.grants.get(&grant) {
            Some(known) if is_known(known) => None,
            None if self.tokens.grants.len() >= MAX_ENTRIES => {
                Some(Line::Gap(grant.version, Gap { signed_by: unix, until: end }))
            }
            _ => Some(Line::Token(Arc::new(grant), expiry)),
        };
        if let Some(line) = line {
            let mut bytes = Vec::with_capacity(512);
            encode(&line, &mut bytes)?;
            (&*file).write_all(&bytes)?;
            self.tokens.note(line);
            self.lines += 1;
        }
        let left = end.saturating_sub(unix);
        if end > self.latest_expiry {
            self.latest_expiry = end.saturating_add(left.clamp(0, UNSYNCED_SECONDS) / 8);
        }
        Ok((left > UNSYNCED_SECONDS).then_some(file))
    }

    pub fn needs_rewrite(&self) -> bool {
        self.file.is_none() || self.lines > 2 * self.tokens.grants.len() + SPARE_LINES
    }

    /// Drops what has expired or was retired, and leaves the rest on the disk.
    pub fn rewrite(&mut self, view: &KsaView, unix: i64) -> anyhow::Result<()> {
        let Tokens { grants, gaps } = &mut self.tokens;
        grants.retain(|grant, expiry| expiry.actual > unix && !view.has_retired(grant.version));
        gaps.retain(|version, _| !view.has_retired(*version));
        let head = Line::Head { format: FORMAT, boot: self.boot.clone(), version: view.signing_version };
        let tokens = grants.iter().map(|(grant, expiry)| Line::Token(grant.clone(), *expiry));
        let mut bytes = Vec::new();
        for line in [head].into_iter().chain(gaps.iter().map(|(version, gap)| Line::Gap(*version, *gap))).chain(tokens)
        {
            encode(&line, &mut bytes)?;
        }
        let ends = self.tokens.grants.iter().map(|(grant, expiry)| self.unaided_end(grant, *expiry));
        self.latest_expiry = ends.chain(self.tokens.gaps.values().map(|gap| gap.until)).max().unwrap_or(0);
        let written = files::write_private(&self.path, &bytes);
        // Whichever file is there now is whole.
        self.file = None;
        self.file = Some(Arc::new(File::options().append(true).open(&self.path)?));
        self.lines = self.tokens.grants.len();
        written
    }

    pub fn close(&mut self) -> anyhow::Result<()> {
        let Some(file) = self.file.take() else { return Ok(()) };
        let mut bytes = Vec::new();
        encode(&Line::Closed, &mut bytes)?;
        let closed = file.sync_data().and_then(|()| (&*file).write_all(&bytes)).and_then(|()| file.sync_data());
        closed.with_context(|| format!("can't write {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::Named;

    fn view() -> KsaView {
        KsaView { published_versions: vec![1], signing_version: 1, ..KsaView::default() }
    }

    fn open(directory: &tempfile::TempDir, boot: &str) -> Record {
        Record::open(directory.path().join("tokens"), boot.into(), true, (&view(), false), 100).unwrap()
    }

    fn until(end: i64) -> Expiry {
        Expiry { nominal: end, actual: end }
    }

    fn grant(audience: &str) -> Grant {
        Grant { version: 1, audience: audience.into(), ..Grant::default() }
    }

    #[test]
    fn only_a_power_cut_or_damage_leaves_a_gap() {
        let directory = tempfile::tempdir().unwrap();
        let mut record = open(&directory, "first");
        assert!(record.add(grant("short"), until(3700), 100).unwrap().is_none());
        (&*record.file.clone().unwrap())
            .write_all(
                br#"
{"token":[{"vers"#,
            )
            .unwrap();
        assert!(record.add(grant("long"), until(90_000), 100).unwrap().is_some(), "a gap would not cover it");

        let mut killed = open(&directory, "first");
        assert_eq!((killed.tokens.grants.len(), killed.tokens.gaps.len()), (2, 0));
        killed.close().unwrap();
        assert!(killed.add(grant("late"), until(3700), 100).is_err());
        assert!(open(&directory, "second").tokens.gaps.is_empty());

        let gap = Gap { signed_by: 100, until: 100 + UNSYNCED_SECONDS };
        assert_eq!(open(&directory, "third").tokens.gaps[&1], gap);
        assert_eq!(open(&directory, "third").tokens.gaps[&1], gap, "it outlasts restarts");
        std::fs::write(directory.path().join("tokens"), "nonsense").unwrap();
        assert_eq!(open(&directory, "third").tokens.gaps[&1], gap);
    }

    #[test]
    fn the_record_is_bounded_and_what_does_not_fit_still_counts() {
        let directory = tempfile::tempdir().unwrap();
        let mut record = open(&directory, "boot");
        for second in 0..SPARE_LINES as i64 + 3 {
            record.add(grant("same"), until(200 + second), 100).unwrap();
        }
        assert!(record.tokens.grants.len() == 1 && record.needs_rewrite());
        record.rewrite(&view(), 100).unwrap();
        assert!(std::fs::metadata(&record.path).unwrap().len() < 500);

        let filler = |lifetime| (Arc::new(Grant { lifetime, ..Grant::default() }), until(200));
        record.tokens.grants.reserve(MAX_ENTRIES);
        record.tokens.grants.extend((2..300_000).map(filler));
        record.add(grant("last"), until(5000), 110).unwrap();
        assert!(record.tokens.grants.len() == 300_000 && record.tokens.gaps.is_empty());
        record.add(Grant { pod: Some(Named::default()), ..grant("pod's") }, until(9000), 150).unwrap();
        record.add(grant("unbound"), until(5000), 120).unwrap();
        assert_eq!(record.tokens.grants.len(), MAX_ENTRIES);
        assert_eq!(open(&directory, "boot").tokens.gaps[&1], Gap { signed_by: 150, until: 5000 });
    }
}
