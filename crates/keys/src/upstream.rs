//! The CA above ours.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use bonafide_ca::{
    MemoryKey, SigningKey,
    upstream::{Chain, Request},
};
use bonafide_core::{pem, x509};
use bonafide_runtime::files;
use zeroize::Zeroizing;

use crate::vault::{Route, Vault};

/// Its files are read at each use, so that they can be replaced while the server runs.
pub struct Upstream {
    signer: Signer,
    roots: Option<PathBuf>,
}

enum Signer {
    Files { certificates: PathBuf, key: PathBuf },
    Vault { vault: Arc<Vault>, issuer: Route },
}

fn certificates_in(path: &Path) -> anyhow::Result<Vec<Vec<u8>>> {
    let found = files::read_certificates(path)?;
    Ok(found.iter().map(|der| der.to_vec()).collect())
}

/// The key, and the certificates with its own first.
fn read_pair(certificates: &Path, key_file: &Path) -> anyhow::Result<(Arc<MemoryKey>, Vec<Vec<u8>>)> {
    let (mut chain, unusable) = (certificates_in(certificates)?, || format!("can't use {}", key_file.display()));
    let der = pem::private_key(&Zeroizing::new(files::read(key_file)?)).with_context(unusable)?;
    let key = MemoryKey::from_der(der.secret_der()).ok();
    let key = key.context("the key must be P-256, P-384, or RSA of 2048 to 8192 bits").with_context(unusable)?;
    let is_own = |der: &Vec<u8>| x509::parse(der).is_ok_and(|one| one.public_key().raw == key.public_key().spki());
    chain.sort_by_key(|der| !is_own(der));
    ensure!(is_own(&chain[0]), "{} holds no certificate for the key {}", certificates.display(), key_file.display());
    Ok((key, chain))
}

impl Upstream {
    pub fn files(certificates: PathBuf, key: PathBuf, roots: Option<PathBuf>) -> anyhow::Result<Self> {
        read_pair(&certificates, &key)?;
        Self::new(Signer::Files { certificates, key }, roots)
    }

    pub fn vault(vault: Arc<Vault>, issuer: Route, roots: Option<PathBuf>) -> anyhow::Result<Self> {
        Self::new(Signer::Vault { vault, issuer }, roots)
    }

    fn new(signer: Signer, roots: Option<PathBuf>) -> anyhow::Result<Self> {
        roots.as_deref().map(certificates_in).transpose()?;
        Ok(Self { signer, roots })
    }

    /// An intermediate that lasts until `not_after` at most, with its way to a root.
    pub async fn certify(&self, request: &Request, now: i64, not_after: i64) -> anyhow::Result<Chain> {
        let certificates = match &self.signer {
            Signer::Files { certificates, key } => {
                let (key, above) = read_pair(certificates, key)?;
                [vec![request.sign(&above[0], key, now, not_after)?], above].concat()
            }
            Signer::Vault { vault, issuer } => vault.sign_intermediate(issuer, request, not_after - now).await?,
        };
        let roots = self.roots.as_deref().map(certificates_in).transpose()?;
        Ok(request.accept(&certificates, roots.as_deref(), now)?)
    }
}
