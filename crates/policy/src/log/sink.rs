//! Where a decision log goes: a file, standard output, or an OpenTelemetry collector.

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;

use super::otlp::Exporter;

pub struct Sink(pub(super) Box<dyn Write + Send>);

impl Sink {
    /// `-` is standard output, and an `http://` or `https://` URL is a collector that takes OTLP. Anything else is a
    /// file to append to, which only its owner can read.
    pub fn open(destination: &Path) -> io::Result<Self> {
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

/// Leaves the next sink for a log's writer to take, so that rotating a file never waits for a write.
#[derive(Clone, Default)]
pub struct NextSink(Arc<Mutex<Option<Sink>>>);

impl NextSink {
    pub fn set(&self, sink: Sink) {
        *self.0.lock() = Some(sink);
    }

    pub(super) fn take(&self) -> Option<Sink> {
        self.0.lock().take()
    }
}

/// In a sink's error: the first lines were refused for good, and must not be offered again.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub(super) struct Lost {
    pub bytes: usize,
    pub records: u64,
    pub reason: String,
}
