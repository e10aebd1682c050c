//! Files that only their owner may read, and reading files that users hand us.

use std::{
    fmt::Display,
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, anyhow, bail, ensure};
use bonafide_core::pem;
use rustls_pki_types::CertificateDer;

/// The largest configuration, certificate, key or bundle file.
pub const MAX_FILE_BYTES: u64 = 4 << 20;

const UTF8_MARK: &[u8] = "\u{feff}".as_bytes();
const UTF16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

/// Without the byte-order mark that some editors put first. No binary format of ours begins like one.
pub fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    read_up_to(File::open(path), &path.display(), MAX_FILE_BYTES >> 20)
}

/// The same for standard input.
pub fn read_stdin() -> anyhow::Result<Vec<u8>> {
    read_up_to(Ok(io::stdin()), &"standard input", MAX_FILE_BYTES >> 20)
}

fn read_up_to(source: io::Result<impl Read>, name: &dyn Display, max_mib: u64) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take((max_mib << 20) + 1).read_to_end(&mut bytes))
        .with_context(|| format!("can't read {name}"))?;
    ensure!(bytes.len() as u64 <= max_mib << 20, "{name} is larger than the limit of {max_mib} MiB");
    ensure!(
        !UTF16_MARKS.iter().any(|mark| bytes.starts_with(mark)),
        "{name} is in UTF-16, which Windows PowerShell writes by default; save it as UTF-8"
    );
    if bytes.starts_with(UTF8_MARK) {
        bytes.drain(..UTF8_MARK.len());
    }
    Ok(bytes)
}

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    read_long_text(path, MAX_FILE_BYTES >> 20)
}

/// At least one certificate, from a PEM file.
pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    pem::certificates(&read(path)?).with_context(|| format!("can't use {}", path.display()))
}

/// A file that holds one token, without the white space around it.
pub fn read_token(path: &Path) -> anyhow::Result<String> {
    let text = read_text(path)?;
    ensure!(!text.trim().is_empty(), "{} holds no token", path.display());
    Ok(text.trim().into())
}

pub fn read_long_text(path: &Path, max_mib: u64) -> anyhow::Result<String> {
    String::from_utf8(read_up_to(File::open(path), &path.display(), max_mib)?).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
        anyhow!("{} is not UTF-8 text, at line {line}; save it as UTF-8", path.display())
    })
}

/// Replaces a file whole and durably, readable by its owner alone whatever the umask.
pub fn write_private(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    write_with_mode(path, contents, 0o600)
}

pub fn write_with_mode(path: &Path, contents: &[u8], mode: u32) -> anyhow::Result<()> {
    replace(path, mode, |mut file| Ok(file.write_all(contents)?))
}

/// The same with what `fill` writes. If that fails, the old file stays.
pub fn replace<T>(path: &Path, mode: u32, fill: impl FnOnce(&File) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let write = || {
        let directory = parent(path);
        let file = tempfile::NamedTempFile::new_in(directory)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        let filled = fill(file.as_file())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(directory)?.sync_all()?;
        anyhow::Ok(filled)
    };
    write().with_context(|| format!("can't write {}", path.display()))
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Creates a directory with `mode` if it is missing, and refuses one that another user could put files in.
pub fn own_directory(path: &Path, mode: u32) -> anyhow::Result<()> {
    let user = rustix::process::geteuid().as_raw();
    check_directory(path, user)?;
    if !path.exists() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(parent(path))
            .and_then(|()| DirBuilder::new().recursive(true).mode(mode).create(path))
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
            .with_context(|| format!("can't create directory {}", path.display()))?;
    }
    check_directory(path, user)
}

/// Refuses a directory that anybody but `user` and root could put files in. One that is missing passes.
pub fn check_directory(path: &Path, user: u32) -> anyhow::Result<()> {
    ensure!(!path.starts_with("~"), "{} begins with ~, which only a shell expands; write the path out", path.display());
    if !path.exists() {
        return Ok(());
    }
    let found = fs::metadata(path).with_context(|| format!("can't read {}", path.display()))?;
    ensure!(found.is_dir(), "{} is not a directory", path.display());
    ensure!(
        [0, user].contains(&found.uid()) && found.mode() & 0o022 == 0,
        "other users can write to {}, so they could replace what is kept there; \
         use a directory of its own that only this user can write",
        path.display()
    );
    Ok(())
}

/// Keeps a second process out of a data directory for as long as it lives.
#[derive(Debug)]
pub struct DirectoryLock(#[expect(dead_code, reason = "closing the file releases the lock")] File);

pub fn lock_directory(directory: &Path) -> anyhow::Result<DirectoryLock> {
    let path = directory.join("lock");
    let file = std::os::unix::fs::OpenOptionsExt::mode(File::options().create(true).append(true), 0o600)
        .open(&path)
        .with_context(|| format!("can't write {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => Ok(DirectoryLock(file)),
        Err(TryLockError::WouldBlock) => bail!("another process is using the data directory {}", directory.display()),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("can't lock {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_is_dropped_and_another_encoding_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = |bytes: &[u8]| {
            fs::write(&file, bytes).unwrap();
            read_text(file.path()).unwrap_or_else(|error| error.to_string())
        };
        assert_eq!(text(b"\xef\xbb\xbfpin"), "pin");
        assert!(text(b"\xff\xfep\0").contains("UTF-16") && text(b"\xfe\xff\0p").contains("UTF-16"));
        assert!(text(b"a = 1\n# caf\xe9\n").contains("not UTF-8 text, at line 2"));
    }

    #[test]
    fn a_private_file_replaces_a_public_one_as_owner_only() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("key");
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
        write_private(&path, b"new").unwrap();
        assert_eq!(read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_file_is_replaced_whole_or_not_at_all() {
        let directory = tempfile::tempdir().unwrap();
        let (path, reader) = (directory.path().join("key"), directory.path().join("reader"));
        write_private(&path, b"old").unwrap();
        let failed: anyhow::Result<()> = replace(&path, 0o600, |_| anyhow::bail!("the disk is full"));
        assert!(failed.is_err() && read(&path).unwrap() == b"old");

        // The link shows what a reader has that opened the file before.
        fs::hard_link(&path, &reader).unwrap();
        write_private(&path, b"new").unwrap();
        assert_eq!([read(&reader).unwrap(), read(&path).unwrap()], [b"old", b"new"]);
    }

    #[test]
    fn a_directory_that_others_can_write_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o1777)).unwrap();
        assert!(own_directory(directory.path(), 0o700).unwrap_err().to_string().contains("other users can write"));
    }

    #[test]
    fn a_directory_is_locked_once() {
        let directory = tempfile::tempdir().unwrap();
        let _held = lock_directory(directory.path()).unwrap();
        assert!(lock_directory(directory.path()).unwrap_err().to_string().contains("another process"));
    }
}
