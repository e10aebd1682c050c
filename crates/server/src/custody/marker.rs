//! Telling a first start from a lost store when the data directory is lost with it. A new domain would strand every
//! node and partner.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use bonafide_runtime::files;

use crate::{log::Log, options::Settings};

/// Beside a key file that is kept elsewhere.
fn path(settings: &Settings) -> Option<PathBuf> {
    Some(settings.kek_file.as_ref()?.with_added_extension(format!("{}.used", settings.domain)))
}

pub async fn refuse_lost_store(log: &Log, settings: &Settings) -> anyhow::Result<()> {
    if log.state().meta.is_some() {
        return Ok(());
    }
    let Err(refusal) = check_new_domain(settings) else { return Ok(()) };
    // Another replica may have made the domain, and then the marker, since we read the store.
    log.follow().await?;
    if log.state().meta.is_some() { Ok(()) } else { Err(refusal) }
}

/// Whether a new domain may begin in an empty store.
pub fn check_new_domain(settings: &Settings) -> anyhow::Result<()> {
    if let Some(marker) = path(settings).filter(|path| path.exists()) {
        bail!(
            "the key-encryption key has sealed this domain's keys before, but the store is gone or empty. Put the \
             store back; or, to start a new trust domain that no node or partner knows, remove {}",
            marker.display()
        );
    }
    ensure!(
        settings.keys.existing_domain != Some(true),
        "the store is empty, and --existing-domain forbids a new domain"
    );
    Ok(())
}

/// Call it once the store has its domain.
pub fn mark_domain(settings: &Settings) {
    let Some(marker) = path(settings).filter(|path| !path.exists()) else { return };
    let text = format!("{} has a store. While this file is here, no server makes a new one.\n", settings.domain);
    // A mounted secret's directory is read-only.
    if let Err(error) = files::write_private(&marker, text.as_bytes()) {
        tracing::debug!(error = format!("{error:#}"), "can't leave a marker beside the key-encryption key");
    }
}
