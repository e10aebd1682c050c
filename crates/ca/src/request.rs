//! Certificate signing requests, and the public keys that come out of them.

use bonafide_core::{
    SpiffeId,
    entry::{MAX_LIST_ITEMS, check_dns_name},
    key::{Fingerprint, KeyError, KeyKind},
    x509::only_spiffe_id,
};
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, SubjectPublicKeyInfo, X509CertificationRequest};

const MAX_REQUEST_BYTES: usize = 64 << 10;
const UNCOMPRESSED_POINT: u8 = 4;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("missing CSR")]
    Missing,
    #[error("malformed CSR: it must be DER of at most 64 KiB")]
    Malformed,
    #[error("the CSR's signature is not valid")]
    Signature,
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error("the CSR's names are not valid: {0}")]
    Names(String),
}

/// A public key that we are willing to certify.
#[derive(Debug, Clone)]
pub struct SubjectKey {
    pub(crate) kind: KeyKind,
    material: Vec<u8>,
}

impl SubjectKey {
    /// For a key whose holder has proved it in some other way than by a request.
    pub fn from_spki(der: &[u8]) -> Result<Self, KeyError> {
        Self::of(&SubjectPublicKeyInfo::from_der(der).or(Err(KeyError::Malformed))?.1)
    }

    fn of(spki: &SubjectPublicKeyInfo<'_>) -> Result<Self, KeyError> {
        let (kind, material) = (KeyKind::of(spki)?, spki.subject_public_key.data.to_vec());
        // aws-lc takes a point in other forms too. Each would give the key another fingerprint, and Go reads none.
        if kind != KeyKind::Rsa && material.first() != Some(&UNCOMPRESSED_POINT) {
            return Err(KeyError::Malformed);
        }
        Ok(Self { kind, material })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&rcgen::PublicKeyData::subject_public_key_info(self))
    }
}

impl rcgen::PublicKeyData for SubjectKey {
    fn der_bytes(&self) -> &[u8] {
        &self.material
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        match self.kind {
            KeyKind::P256 => &rcgen::PKCS_ECDSA_P256_SHA256,
            KeyKind::P384 => &rcgen::PKCS_ECDSA_P384_SHA384,
            KeyKind::P521 => &rcgen::PKCS_ECDSA_P521_SHA512,
            KeyKind::Rsa => &rcgen::PKCS_RSA_SHA256,
        }
    }
}

/// A request whose signature is good.
pub struct Request<'a> {
    parsed: X509CertificationRequest<'a>,
    key: SubjectKey,
}

impl<'a> Request<'a> {
    pub fn verify(der: &'a [u8]) -> Result<Self, RequestError> {
        if der.is_empty() {
            return Err(RequestError::Missing);
        }
        let Some(Ok(([], parsed))) = (der.len() <= MAX_REQUEST_BYTES).then(|| X509CertificationRequest::from_der(der))
        else {
            return Err(RequestError::Malformed);
        };
        // The key's size is bounded before any work is done with it.
        let key = SubjectKey::of(&parsed.certification_request_info.subject_pki)?;
        parsed.verify_signature().or(Err(RequestError::Signature))?;
        Ok(Self { parsed, key })
    }

    /// All that an agent's request contributes to a certificate.
    pub fn into_key(self) -> SubjectKey {
        self.key
    }

    /// The ID and DNS names that it asks for. Only an administrator may choose them this way.
    pub fn names(&self) -> Result<(SpiffeId, Vec<String>), RequestError> {
        let names = self.parsed.requested_extensions().into_iter().flatten().find_map(|extension| match extension {
            ParsedExtension::SubjectAlternativeName(names) => Some(names.general_names.as_slice()),
            _ => None,
        });
        let names = names.unwrap_or_default();
        if names.len() > MAX_LIST_ITEMS + 1 {
            return Err(RequestError::Names(format!("an SVID has at most {MAX_LIST_ITEMS} DNS names")));
        }
        let id = only_spiffe_id(names).map_err(|error| RequestError::Names(error.to_string()))?;
        let hosts =
            names.iter().filter_map(|name| if let GeneralName::DNSName(host) = name { Some(*host) } else { None });
        let checked = |host: &str| check_dns_name(host).map(|()| host.to_owned());
        Ok((id, hosts.map(checked).collect::<Result<_, _>>().map_err(|error| RequestError::Names(error.0))?))
    }
}
