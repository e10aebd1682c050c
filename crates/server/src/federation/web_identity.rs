//! The certificate files of the `https_web` profile, read again when they change.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Context;
use bonafide_core::pem;
use bonafide_runtime::files;
use bonafide_tls::{Identity, IdentitySource};
use parking_lot::Mutex;

/// A handshake reads the files again if they were last read this long ago. That also sees a swapped symlink.
const REREAD_AFTER: Duration = Duration::from_secs(1);

fn load(certificate: &Path, key: &Path) -> anyhow::Result<Identity> {
    let chain = files::read_certificates(certificate)?;
    let private = pem::private_key(&files::read(key)?).with_context(|| format!("can't use {}", key.display()))?;
    Identity::new(chain, private).with_context(|| format!("can't use {} with {}", certificate.display(), key.display()))
}

/// Files that can't be used, such as a pair that is half replaced, leave the last good identity in place.
pub fn web_identity((certificate, key): (PathBuf, PathBuf)) -> anyhow::Result<IdentitySource> {
    let current = Mutex::new((load(&certificate, &key)?, Instant::now()));
    Ok(IdentitySource::new(move || {
        let (identity, read_at) = &mut *current.lock();
        if read_at.elapsed() >= REREAD_AFTER {
            *read_at = Instant::now();
            match load(&certificate, &key) {
                Ok(loaded) => *identity = loaded,
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "keeping the federation endpoint's last certificate")
                }
            }
        }
        Some(identity.clone())
    }))
}
