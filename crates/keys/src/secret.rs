//! PINs and tokens. They never come from a flag, which every user of the machine can read.

use std::{fmt, path::PathBuf};

use anyhow::{Context, ensure};
use bonafide_runtime::files;
use zeroize::Zeroizing;

/// Where a secret is. A file is read at each use, so that it can be replaced while the server runs.
#[derive(Debug, Clone)]
pub enum Secret {
    File(PathBuf),
    Variable(&'static str),
}

impl Secret {
    /// The file if one is given, or else the environment variable if it is set.
    pub fn find(file: Option<PathBuf>, variable: &'static str) -> Option<Self> {
        let is_set = std::env::var_os(variable).is_some_and(|value| !value.is_empty());
        file.map(Self::File).or(is_set.then_some(Self::Variable(variable)))
    }

    /// Without a byte-order mark, or white space around it.
    pub fn read(&self) -> anyhow::Result<Zeroizing<String>> {
        let text = Zeroizing::new(match self {
            Self::File(path) => files::read_text(path)?,
            Self::Variable(name) => std::env::var(name).ok().with_context(|| format!("{name} is not UTF-8 text"))?,
        });
        let secret = text.trim();
        ensure!(!secret.is_empty(), "{self} is empty");
        ensure!(!secret.contains(char::is_control), "{self} must hold one line of text");
        Ok(Zeroizing::new(secret.into()))
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Variable(name) => f.write_str(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_reads_the_same_however_it_was_saved_and_no_error_shows_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |text: &str| {
            std::fs::write(&file, text).unwrap();
            Secret::File(file.path().into()).read().map(|secret| secret.to_string()).map_err(|error| error.to_string())
        };
        assert_eq!(read("\u{feff}\r\ns3 cret\r\n").unwrap(), "s3 cret");
        assert!(read(" \n").unwrap_err().ends_with("is empty"));
        assert!(!read("s3cret\nmore").unwrap_err().contains("s3cret"));
    }
}
