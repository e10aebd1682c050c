//! The directory in memory that holds a command's files.
//!
//! Each set of files is a directory `.set-N`, and the link `current` leads to the newest. One rename swaps them all.

use std::{
    collections::VecDeque,
    env,
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use bonafide_runtime::files;

use super::{contents::Contents, linux};

const CURRENT: &str = "current";
const SET_PREFIX: &str = ".set-";
const TEMPORARY_PREFIX: &str = "bonafide-exec-";
/// How long a replaced set stays, for a reader that had already followed the link.
const READERS_GRACE: Duration = Duration::from_secs(2);
/// How long to wait for the guard of a killed predecessor to clear the directory.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it removes the files.
pub struct Directory {
    path: PathBuf,
    /// The directory itself, locked.
    lock: File,
    sets: u64,
    replaced: VecDeque<(u64, Instant)>,
}

impl Directory {
    /// A place that the user chose. It stays, empty, when we go.
    pub async fn fixed(path: &Path) -> anyhow::Result<Self> {
        let path = std::path::absolute(path).context("--dir is not a usable path")?;
        ensure!(
            path.ancestors().find(|above| above.exists()).is_some_and(linux::is_in_memory),
            "{} is not in memory, and keys stay off disks; choose a --dir on a tmpfs, such as /dev/shm/NAME",
            path.display()
        );
        files::own_directory(&path, 0o700)?;
        let started = Instant::now();
        let lock = loop {
            match try_lock(&path).with_context(|| format!("can't lock {}", path.display()))? {
                Some(lock) => break lock,
                None if started.elapsed() < LOCK_PATIENCE => tokio::time::sleep(LOCK_PATIENCE / 100).await,
                None => bail!("another `bonafide exec` is using {}; give each its own --dir", path.display()),
            }
        };
        let link = path.join(CURRENT);
        ensure!(link.symlink_metadata().is_err() || has_our_link(&path), "{} is in the way", link.display());
        clear(&path).with_context(|| format!("can't remove old files from {}", path.display()))?;
        Ok(Self::locked(path, lock))
    }

    /// A new directory, which goes with its files.
    pub fn temporary() -> anyhow::Result<Self> {
        let places = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).into_iter().chain(["/dev/shm".into()]);
        let create = |place: PathBuf| {
            sweep(&place);
            let mut builder = tempfile::Builder::new();
            builder.prefix(TEMPORARY_PREFIX).permissions(Permissions::from_mode(0o700));
            let path = builder.tempdir_in(place).ok()?.keep();
            fs::set_permissions(&path, Permissions::from_mode(0o700)).ok()?;
            try_lock(&path).ok()?.map(|lock| Self::locked(path, lock))
        };
        places.filter(|place| place.is_absolute() && linux::is_in_memory(place)).find_map(create).context(
            "neither XDG_RUNTIME_DIR nor /dev/shm is a writable directory in memory, and keys stay off disks; \
             mount a tmpfs and pass it as --dir",
        )
    }

    fn locked(path: PathBuf, lock: File) -> Self {
        Self { path, lock, sets: 0, replaced: VecDeque::new() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whoever holds a copy holds the lock too.
    pub fn share_lock(&self) -> io::Result<File> {
        self.lock.try_clone()
    }

    /// Where the newest files are, at all times.
    pub fn current(&self) -> PathBuf {
        self.path.join(CURRENT)
    }

    /// After an error, the former set is still in place.
    pub fn publish(&mut self, contents: &Contents) -> anyhow::Result<()> {
        let name = format!("{SET_PREFIX}{}", self.sets + 1);
        let (set, link) = (self.path.join(&name), self.path.join(format!("{SET_PREFIX}link")));
        let write = || {
            files::own_directory(&self.path, 0o700)?;
            files::own_directory(&set, 0o700)?;
            for (name, text) in contents.iter() {
                let path = set.join(name);
                files::own_directory(path.parent().unwrap_or(&set), 0o700)?;
                files::write_private(&path, text.as_bytes())?;
            }
            let swapped = symlink(&name, &link).and_then(|()| fs::rename(&link, self.current()));
            swapped.with_context(|| format!("can't replace {}", self.current().display()))
        };
        write().inspect_err(|_| drop((fs::remove_dir_all(&set), fs::remove_file(&link))))?;
        self.replaced.push_back((self.sets, Instant::now()));
        self.sets += 1;
        Ok(())
    }

    /// Removes the replaced sets that have had their grace, or with `at_once` all of them.
    pub fn prune(&mut self, at_once: bool) {
        while let Some((set, _)) = self.replaced.pop_front_if(|(_, since)| at_once || since.elapsed() >= READERS_GRACE)
        {
            // Whatever stays is tried again on exit.
            let _ = fs::remove_dir_all(self.path.join(format!("{SET_PREFIX}{set}")));
        }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// Removes our files, and the directory too if it is a temporary one. The caller holds the lock.
pub fn remove(path: &Path) {
    match clear(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            super::say(format_args!("can't remove the files in {}: {error}", path.display()));
        }
        _ if is_temporary(path) => drop(fs::remove_dir(path)),
        _ => {}
    }
}

/// Removes our files, and nothing else that may be there.
pub fn clear(path: &Path) -> io::Result<()> {
    if has_our_link(path) {
        fs::remove_file(path.join(CURRENT))?;
    }
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if starts_with(&entry.path(), SET_PREFIX) {
            // It removes a link without following it.
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}

/// Removes what was left where both an `exec` of this user and its guard were killed.
fn sweep(place: &Path) {
    for entry in fs::read_dir(place).into_iter().flatten().flatten() {
        let ours = entry.metadata().is_ok_and(|found| found.is_dir() && found.uid() == linux::own_uid());
        let path = entry.path();
        // One without the link may be new, and not yet locked.
        if ours
            && is_temporary(&path)
            && has_our_link(&path)
            && let Ok(Some(_lock)) = try_lock(&path)
        {
            remove(&path);
        }
    }
}

fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let directory = File::open(path)?;
    match directory.try_lock() {
        Ok(()) => Ok(Some(directory)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn has_our_link(path: &Path) -> bool {
    fs::read_link(path.join(CURRENT)).is_ok_and(|target| starts_with(&target, SET_PREFIX))
}

fn is_temporary(path: &Path) -> bool {
    starts_with(path, TEMPORARY_PREFIX)
}

fn starts_with(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}
