//! The clients that drive every system, and the checks on what they get back.

mod admin;
mod federation;
mod node;
mod workload;

use anyhow::{Context, Result, ensure};
use bonafide_core::{Peer, Side, SpiffeId, Trust, verify_jwt, verify_x509, x509};
use bonafide_proto::{spire::types, workload::X509svid};
use bonafide_tls::{PrivateKey, clock};
use rustls::pki_types::CertificateDer;

pub use self::{
    admin::{Admin, check_created, entry},
    node::{Node, attest, connect},
    workload::{Workload, X509Stream},
};
use crate::deployment::DOMAIN;

pub fn id(path: &str) -> Result<SpiffeId> {
    Ok(SpiffeId::from_parts(DOMAIN, &format!("/{path}"))?)
}

/// A batch succeeds as a call even if its items fail.
pub fn check_status(status: Option<&types::Status>) -> Result<()> {
    let status = status.context("an item of a batch has no status")?;
    ensure!(status.code == 0, "an item of a batch failed with code {}: {}", status.code, status.message);
    Ok(())
}

pub fn check_x509(chain: &[CertificateDer<'_>], key: &PrivateKey, id: &SpiffeId, trust: &Trust) -> Result<()> {
    let peer = verify_x509(chain, Side::Client, trust, clock::now())?;
    ensure!(peer.public_key() == Some(&key.spki()), "the SVID of {id} is for another key");
    check_id(&peer, id)
}

/// Checks that a Workload API response holds a usable SVID for `id`.
pub fn check_fetched(svids: &[X509svid], id: &SpiffeId, trust: &Trust) -> Result<()> {
    let svid = svids.iter().find(|svid| svid.spiffe_id == id.as_str()).with_context(|| format!("{id} is missing"))?;
    ensure!(svid.bundle == trust.local.bundle.x509_der(), "the SVID of {id} came with another bundle");
    check_x509(&x509::split(&svid.x509_svid)?, &PrivateKey::from_pkcs8(&svid.x509_svid_key)?, id, trust)
}

pub fn check_jwt(token: &str, audience: &str, id: &SpiffeId, trust: &Trust) -> Result<()> {
    check_id(&verify_jwt(token, audience, trust, clock::now())?, id)
}

fn check_id(peer: &Peer, expected: &SpiffeId) -> Result<()> {
    ensure!(peer.id() == expected, "the SVID is for {} instead of {expected}", peer.id());
    Ok(())
}
