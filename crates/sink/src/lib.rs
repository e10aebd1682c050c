//! Where a decision log goes: a file, standard output, or an OpenTelemetry collector.

mod otlp;

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::Path,
};

use otlp::Exporter;

/// An open destination, for a [`bonafide_policy::DecisionLog`] to write to.
pub struct Sink(Box<dyn Write + Send>);

impl Sink {
    /// `-` is standard output, and an `http://` or `https://` URL is a collector that takes OTLP. Anything else is a
    /// file to append to, which only its owner can read.
    pub fn open(destination: impl AsRef<Path>) -> io::Result<Self> {
        let destination = destination.as_ref();
        let named = |name: &dyn std::fmt::Display, error: io::Error| {
            io::Error::new(error.kind(), format!("can't open the decision log {name}: {error}"))
        };
        Ok(Self(match destination.to_str() {
            Some("-") => Box::new(File::from(io::stdout().as_fd().try_clone_to_owned()?)),
            // A URL may hold a secret.
            Some(url) if url.contains("://") => Box::new(
                Exporter::new(url, |name| std::env::var(name).ok()).map_err(|error| named(&"at its URL", error))?,
            ),
            _ => {
                let file = File::options().create(true).append(true).mode(0o600).open(destination);
                Box::new(file.map_err(|error| named(&destination.display(), error))?)
            }
        }))
    }

    /// Refuses what `open` would, but gives a file's path instead of making it.
    pub fn check(destination: &Path) -> io::Result<Option<&Path>> {
        match destination.to_str() {
            Some(text) if text == "-" || text.contains("://") => Self::open(destination).map(|_| None),
            _ => Ok(Some(destination)),
        }
    }
}

impl Write for Sink {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.0.write(lines)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
