//! A trust domain's public keys, and the standard JSON document that carries them.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use rustls_pki_types::{CertificateDer, TrustAnchor};
use serde::{Deserialize, Serialize};

use crate::{
    PublicKey,
    key::{Fingerprint, Jwk, KeyError},
    x509,
};

pub const MAX_AUTHORITIES: usize = 256;
pub const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const MAX_CERTIFICATE_BYTES: usize = 8 << 10;
const MAX_KEY_ID_BYTES: usize = 1024;
const X509_USE: &str = "x509-svid";
const JWT_USE: &str = "jwt-svid";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BundleError {
    #[error("the bundle is not a SPIFFE bundle in JSON: {0}")]
    Json(String),
    #[error("a bundle is at most {MAX_DOCUMENT_BYTES} bytes long")]
    TooLarge,
    #[error("a bundle holds at most {MAX_AUTHORITIES} keys of each kind")]
    TooManyKeys,
    #[error("an X.509 authority is not a valid certificate of at most {MAX_CERTIFICATE_BYTES} bytes")]
    Certificate,
    #[error("each JWT authority needs a key ID of its own, of at most {MAX_KEY_ID_BYTES} bytes")]
    KeyId,
    #[error("an authority's key is unusable: {0}")]
    Key(KeyError),
}

// Not `#[from]`, under which a chain of errors would print the cause twice.
impl From<KeyError> for BundleError {
    fn from(error: KeyError) -> Self {
        Self::Key(error)
    }
}

/// Who takes a certificate of the bundle for a root.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Everyone.
    Root,
    /// Other people's verifiers only. It is an upstream CA's root, which also signs what the domain never issued.
    Upstream,
    /// Our verifier only. It is the domain's intermediate under an upstream CA, and no standard bundle shows it.
    Issuer,
}

/// A certificate at which chains end.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct X509Authority {
    der: CertificateDer<'static>,
    anchor: TrustAnchor<'static>,
    key: PublicKey,
    fingerprint: Fingerprint,
    not_after: i64,
    /// Whether stamps and attributes under this root mean anything.
    pub stamping: bool,
    pub role: Role,
}

impl X509Authority {
    pub fn new(der: Vec<u8>, stamping: bool) -> Result<Self, BundleError> {
        if der.len() > MAX_CERTIFICATE_BYTES {
            return Err(BundleError::Certificate);
        }
        let certificate = x509::parse(&der).or(Err(BundleError::Certificate))?;
        let key = PublicKey::from_spki(certificate.public_key().raw)?;
        let not_after = certificate.validity().not_after.timestamp();
        let der = CertificateDer::from(der);
        let anchor = webpki::anchor_from_trusted_cert(&der).or(Err(BundleError::Certificate))?.to_owned();
        Ok(Self { fingerprint: Fingerprint::of(&der), der, anchor, key, not_after, stamping, role: Role::Root })
    }

    pub fn in_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }

    pub fn anchor(&self) -> &TrustAnchor<'static> {
        &self.anchor
    }

    /// Of the whole certificate, as `openssl x509 -fingerprint -sha256` computes it.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub fn not_after(&self) -> i64 {
        self.not_after
    }
}

/// A key that signs JWT-SVIDs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JwtAuthority {
    pub key_id: String,
    pub key: PublicKey,
    pub expires_at: Option<i64>,
    /// Whether stamps and attributes under this key mean anything.
    pub stamping: bool,
}

/// A bundle with no keys distrusts its whole domain.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bundle {
    pub x509_authorities: Vec<X509Authority>,
    pub jwt_authorities: Vec<JwtAuthority>,
    /// Zero when the origin states none.
    pub sequence: u64,
    pub refresh_hint: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
struct Document<K> {
    keys: Vec<K>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    spiffe_sequence: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    spiffe_refresh_hint: Option<i64>,
}

#[derive(Default, Serialize, Deserialize)]
struct DocumentKey {
    #[serde(rename = "use", default, skip_serializing_if = "Option::is_none")]
    usage: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kid: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    alg: Option<String>,
    #[serde(flatten)]
    key: Jwk,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    x5c: Vec<String>,
}

impl Bundle {
    /// Reads a SPIFFE bundle document. Keys of an unknown type or use are skipped, as the standard asks.
    pub fn from_json(json: &[u8]) -> Result<Self, BundleError> {
        Self::read(json, None)
    }

    /// Reads a plain JWK set in which every key signs JWT-SVIDs, as the Workload API sends it.
    pub fn from_jwks(json: &[u8]) -> Result<Self, BundleError> {
        Self::read(json, Some(JWT_USE))
    }

    fn read(json: &[u8], every_use: Option<&str>) -> Result<Self, BundleError> {
        if json.len() > MAX_DOCUMENT_BYTES {
            return Err(BundleError::TooLarge);
        }
        let malformed = |error: serde_json::Error| BundleError::Json(error.to_string().chars().take(200).collect());
        let json = crate::pem::without_bom(json);
        // serde would also fill a struct from an array, and `[[]]` would distrust a whole domain.
        if !json.trim_ascii_start().starts_with(b"{") {
            return Err(BundleError::Json("it is not an object".into()));
        }
        let document: Document<serde_json::Value> = serde_json::from_slice(json).map_err(malformed)?;
        if document.keys.len() > 2 * MAX_AUTHORITIES {
            return Err(BundleError::TooManyKeys);
        }
        let hint = document.spiffe_refresh_hint.and_then(|seconds| u64::try_from(seconds).ok());
        let mut bundle = Self {
            sequence: document.spiffe_sequence.unwrap_or(0),
            refresh_hint: hint.filter(|seconds| *seconds > 0).map(Duration::from_secs),
            ..Self::default()
        };
        for mut member in document.keys {
            let for_x509 = match (every_use.or(member["use"].as_str()), member["kty"].as_str()) {
                (Some(X509_USE), Some("EC" | "RSA")) => true,
                (Some(JWT_USE), Some("EC" | "RSA")) => false,
                _ => continue,
            };
            // Only the first certificate counts, whatever follows it, and a null is no certificate.
            match &mut member["x5c"] {
                serde_json::Value::Array(chain) => chain.truncate(1),
                unset @ serde_json::Value::Null => *unset = serde_json::Value::Array(Vec::new()),
                _ => {}
            }
            match bundle.add(serde_json::from_value(member).map_err(malformed)?, for_x509) {
                Ok(()) | Err(BundleError::Key(KeyError::Unsupported)) => {}
                Err(error) => return Err(error),
            }
        }
        bundle.check()?;
        Ok(bundle)
    }

    fn add(&mut self, member: DocumentKey, for_x509: bool) -> Result<(), BundleError> {
        if !for_x509 {
            let (key_id, key) = (member.kid.unwrap_or_default(), PublicKey::from_jwk(&member.key)?);
            self.jwt_authorities.push(JwtAuthority { key_id, key, expires_at: None, stamping: false });
        } else if let Some(first) = member.x5c.first() {
            let der = STANDARD.decode(first).or(Err(BundleError::Certificate))?;
            self.x509_authorities.push(X509Authority::new(der, false)?);
        }
        Ok(())
    }

    pub fn check(&self) -> Result<(), BundleError> {
        if self.x509_authorities.len().max(self.jwt_authorities.len()) > MAX_AUTHORITIES {
            return Err(BundleError::TooManyKeys);
        }
        let mut seen = std::collections::HashSet::new();
        let mut key_ids = self.jwt_authorities.iter().map(|authority| &authority.key_id);
        if key_ids.all(|id| (1..=MAX_KEY_ID_BYTES).contains(&id.len()) && seen.insert(id)) {
            Ok(())
        } else {
            Err(BundleError::KeyId)
        }
    }

    /// The certificates that a standard bundle shows.
    pub fn published_roots(&self) -> impl Iterator<Item = &X509Authority> {
        self.x509_authorities.iter().filter(|authority| authority.role != Role::Issuer)
    }

    /// The certificates at which our verifier lets a chain end.
    pub fn anchors(&self) -> impl Iterator<Item = &X509Authority> {
        self.x509_authorities.iter().filter(|authority| authority.role != Role::Upstream)
    }

    /// The SPIFFE bundle document. It says nothing of stamping.
    pub fn to_json(&self) -> String {
        let roots = self.published_roots().map(|authority| DocumentKey {
            usage: Some(X509_USE.into()),
            key: authority.key.jwk().clone(),
            x5c: vec![STANDARD.encode(&authority.der)],
            ..DocumentKey::default()
        });
        to_json(&Document {
            keys: roots.chain(self.jwt_keys(Some(JWT_USE))).collect(),
            spiffe_sequence: (self.sequence > 0).then_some(self.sequence),
            spiffe_refresh_hint: self.refresh_hint.map(crate::time::seconds),
        })
    }

    /// The JWT keys as the Workload API sends them: without `use`, on which some clients choke.
    pub fn to_jwks(&self) -> String {
        to_json(&Document { keys: self.jwt_keys(None).collect(), spiffe_sequence: None, spiffe_refresh_hint: None })
    }

    /// The JWT keys as OIDC verifiers expect them.
    pub fn to_oidc_jwks(&self) -> String {
        let keys = self.jwt_keys(Some("sig")).zip(&self.jwt_authorities);
        let keys = keys.map(|(key, authority)| DocumentKey { alg: Some(authority.key.algorithm().into()), ..key });
        to_json(&Document { keys: keys.collect(), spiffe_sequence: None, spiffe_refresh_hint: None })
    }

    fn jwt_keys(&self, usage: Option<&'static str>) -> impl Iterator<Item = DocumentKey> {
        self.jwt_authorities.iter().map(move |authority| DocumentKey {
            usage: usage.map(String::from),
            kid: Some(authority.key_id.clone()),
            key: authority.key.jwk().clone(),
            ..DocumentKey::default()
        })
    }

    /// The root certificates one after another, as the Workload API sends them.
    pub fn x509_der(&self) -> Vec<u8> {
        self.published_roots().flat_map(|authority| authority.der.iter().copied()).collect()
    }

    pub fn x509_pem(&self) -> String {
        crate::pem::encode("CERTIFICATE", self.published_roots().map(X509Authority::der))
    }

    pub fn jwt_authority(&self, key_id: &str) -> Option<&JwtAuthority> {
        self.jwt_authorities.iter().find(|authority| authority.key_id == key_id)
    }

    /// An upper bound on its size in a message.
    pub fn encoded_bytes(&self) -> usize {
        let roots = self.x509_authorities.iter().map(|root| root.der.len());
        let keys = self.jwt_authorities.iter().map(|one| one.key_id.len() + one.key.spki().len());
        roots.chain(keys).map(|bytes| bytes + 32).sum()
    }

    /// The fingerprint of each root certificate and JWT key.
    pub fn fingerprints(&self) -> impl Iterator<Item = Fingerprint> {
        let roots = self.x509_authorities.iter().map(X509Authority::fingerprint);
        roots.chain(self.jwt_authorities.iter().map(|one| one.key.fingerprint()))
    }

    /// When the last key runs out, if all of them do.
    pub fn expires_at(&self) -> Option<i64> {
        let roots = self.x509_authorities.iter().map(|authority| Some(authority.not_after));
        let ends = roots.chain(self.jwt_authorities.iter().map(|authority| authority.expires_at));
        ends.collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}

fn to_json(document: &Document<DocumentKey>) -> String {
    // Strings and numbers always serialise.
    serde_json::to_string(document).unwrap_or_default()
}
