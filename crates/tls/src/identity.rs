//! Our own side of a connection: a private key, and the certificates for it.

use std::{fmt, sync::Arc};

use rcgen::{CertificateParams, DistinguishedName, KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData};
use rustls::{
    InconsistentKeys, SignatureScheme,
    client::ResolvesClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("the private key can't be used: {0}")]
    Key(rcgen::Error),
    #[error("the certificate is for another key")]
    Mismatch,
    #[error("the certificate and its key can't be used together: {0}")]
    Pair(rustls::Error),
}

/// Not `#[from]`, which would make the cause a source too, and so print it twice.
impl From<rcgen::Error> for KeyError {
    fn from(error: rcgen::Error) -> Self {
        Self::Key(error)
    }
}

/// The key of a workload, a node or a server.
pub struct PrivateKey(KeyPair);

impl PrivateKey {
    /// A new P-256 key.
    pub fn generate() -> Result<Self, KeyError> {
        Ok(Self(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?))
    }

    pub fn from_pkcs8(der: &[u8]) -> Result<Self, KeyError> {
        Ok(Self(KeyPair::try_from(&PrivatePkcs8KeyDer::from(der))?))
    }

    pub fn pkcs8(&self) -> &[u8] {
        self.0.serialized_der()
    }

    pub fn spki(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }

    /// A request that names nothing: the server takes only the key from it.
    pub fn csr(&self) -> Result<Vec<u8>, KeyError> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        Ok(params.serialize_request(&self.0)?.der().to_vec())
    }

    pub fn identity(&self, chain: Vec<CertificateDer<'static>>) -> Result<Identity, KeyError> {
        Identity::new(chain, PrivatePkcs8KeyDer::from(self.pkcs8().to_vec()).into())
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(..)")
    }
}

/// A chain and its key, ready for TLS.
#[derive(Clone, Debug)]
pub struct Identity(Arc<CertifiedKey>);

impl Identity {
    /// Fails if the key is not the leaf's.
    pub fn new(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<Self, KeyError> {
        match CertifiedKey::from_der(chain, key, &crate::provider()) {
            Ok(pair) => Ok(Self(Arc::new(pair))),
            Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => Err(KeyError::Mismatch),
            Err(error) => Err(KeyError::Pair(error)),
        }
    }

    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.0.cert
    }
}

/// Asked at each handshake, so that a new connection uses a renewed SVID at once.
#[derive(Clone)]
pub struct IdentitySource(Arc<dyn Fn() -> Option<Identity> + Send + Sync>);

impl IdentitySource {
    pub fn new(current: impl Fn() -> Option<Identity> + Send + Sync + 'static) -> Self {
        Self(Arc::new(current))
    }

    /// Always this identity, or for a client none at all.
    pub fn fixed(identity: Option<Identity>) -> Self {
        Self::new(move || identity.clone())
    }
}

impl fmt::Debug for IdentitySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("IdentitySource")
    }
}

impl ResolvesServerCert for IdentitySource {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0().map(|identity| identity.0)
    }
}

impl ResolvesClientCert for IdentitySource {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0().map(|identity| identity.0)
    }

    fn has_certs(&self) -> bool {
        self.0().is_some()
    }
}
