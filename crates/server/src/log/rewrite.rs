//! Writing the journal anew on a thread of its own, from the file itself, while the writer goes on appending to that.

use std::{
    fs::{self, File},
    io::{self, BufReader},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use anyhow::Context;
use bonafide_store::{Journal, StoreError};

/// Makes the names beside `path` durable.
pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}

/// The next journal. Its name is always the same, so that one left by a crash, with its secrets, is found and removed.
pub struct Draft(PathBuf);

impl Draft {
    pub fn create(journal: &Path) -> anyhow::Result<(Self, File)> {
        let path = journal.with_added_extension("being-written");
        let _usually_absent = fs::remove_file(&path);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        Ok((Self(path), file.with_context(|| format!("can't write {}", journal.display()))?))
    }

    /// Call it once the file is on disk.
    pub fn replace(&self, journal: &Path) -> io::Result<()> {
        fs::rename(&self.0, journal)?;
        sync_directory(journal)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _or_renamed = fs::remove_file(&self.0);
    }
}

pub struct Rewrite {
    draft: Draft,
    written: mpsc::Receiver<Result<Journal, StoreError>>,
}

impl Rewrite {
    /// `wake` is called once [`Self::finish`] has an outcome.
    pub fn begin(path: &Path, journal: &mut Journal, wake: impl FnOnce() + Send + 'static) -> anyhow::Result<Self> {
        let source = File::open(path).with_context(|| format!("can't read {}", path.display()))?;
        let ((draft, file), (sender, written)) = (Draft::create(path)?, mpsc::channel());
        let extent = journal.begin_copy();
        thread::Builder::new().name("journal".into()).spawn(move || {
            let _or_given_up = sender.send(Journal::copy(BufReader::new(source), &extent, file));
            wake();
        })?;
        Ok(Self { draft, written })
    }

    /// Puts the new file at `path`, with all that `old` has taken meanwhile. `None` while it is still being written.
    pub fn finish(&self, path: &Path, old: &mut Journal) -> anyhow::Result<Option<Journal>> {
        let mut new = match self.written.try_recv() {
            Err(mpsc::TryRecvError::Empty) => return Ok(None),
            outcome => outcome??,
        };
        old.finish_copy(&mut new)?;
        self.draft.replace(path)?;
        Ok(Some(new))
    }
}
