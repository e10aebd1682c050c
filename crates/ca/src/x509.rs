//! The profiles of our root certificates, X.509-SVIDs and CRLs.

use std::sync::Arc;

use bonafide_core::{
    Attributes, Serial, SpiffeId, Stamp, TrustDomain, attributes,
    key::KeyKind,
    time::CLOCK_SKEW_SECONDS,
    x509::{self, DESCRIPTION_OID},
};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyIdMethod, KeyUsagePurpose, PublicKeyData, RevokedCertParams, SanType,
    SerialNumber,
};
use time::OffsetDateTime;
use x509_parser::{
    asn1_rs::Tag,
    prelude::{AttributeTypeAndValue, GeneralName, ParsedExtension, X509Certificate},
};

use crate::{SignError, SigningKey, SubjectKey, key::CertificateKey, random};

pub const ORGANIZATION: &str = "Bonafide";
/// RFC 5280's bound on a common name.
const MAX_COMMON_NAME: usize = 64;

/// Everything that an X.509-SVID says, beside its key.
#[derive(Debug, Clone, Copy)]
pub struct Svid<'a> {
    pub id: &'a SpiffeId,
    pub dns_names: &'a [String],
    pub attributes: &'a Attributes,
    pub stamp: Stamp,
    pub issued_at: i64,
    pub expires_at: i64,
}

#[derive(Debug, Clone)]
pub struct Certificate {
    pub der: Vec<u8>,
    pub serial: Serial,
    pub expires_at: i64,
    intermediates: Arc<[Vec<u8>]>,
}

impl Certificate {
    /// The leaf, and the intermediates that lead from it to a root.
    pub fn chain(&self) -> Vec<Vec<u8>> {
        [&self.der].into_iter().chain(&*self.intermediates).cloned().collect()
    }
}

pub struct X509Issuer {
    issuer: Issuer<'static, CertificateKey>,
    intermediates: Arc<[Vec<u8>]>,
    key_identifier: Vec<u8>,
    expires_at: i64,
}

fn moment(unix: i64) -> Result<OffsetDateTime, SignError> {
    OffsetDateTime::from_unix_timestamp(unix).or(Err(SignError::Time))
}

fn backdated(unix: i64) -> Result<OffsetDateTime, SignError> {
    moment(unix.saturating_sub(CLOCK_SKEW_SECONDS))
}

/// What roots and SVIDs have in common.
fn base_params(id: &SpiffeId, serial: Serial, issued_at: i64, expires_at: i64) -> Result<CertificateParams, SignError> {
    let mut params = CertificateParams::default();
    params.serial_number = Some(SerialNumber::from_slice(serial.as_bytes()));
    params.not_before = backdated(issued_at)?;
    params.not_after = moment(expires_at)?;
    params.subject_alt_names = vec![SanType::URI(id.as_str().try_into()?)];
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, ORGANIZATION);
    Ok(params)
}

/// What our roots and intermediates have in common.
pub(crate) fn ca_params(
    id: &SpiffeId,
    name: String,
    now: i64,
    expires_at: i64,
) -> Result<CertificateParams, SignError> {
    let serial = Serial::from_bytes(&random::<16>()?).or(Err(SignError::Key))?;
    let mut params = base_params(id, serial, now, expires_at)?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

/// Verifiers try every CA with a matching subject, and give up after a hundred: each key gets its own.
pub(crate) fn ca_name(domain: &TrustDomain, kind: &str, key: &SubjectKey) -> String {
    format!("{domain:.40} {kind} {:.16}", key.fingerprint())
}

pub(crate) fn key_identifier(certificate: &X509Certificate<'_>) -> Option<Vec<u8>> {
    certificate.iter_extensions().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::SubjectKeyIdentifier(identifier) => Some(identifier.0.to_vec()),
        _ => None,
    })
}

impl X509Issuer {
    /// A self-signed root certificate for the key.
    pub fn create_root(
        domain: &TrustDomain,
        key: Arc<dyn SigningKey>,
        now: i64,
        expires_at: i64,
    ) -> Result<Vec<u8>, SignError> {
        let key = CertificateKey::new(key)?;
        let params = ca_params(&domain.id(), ca_name(domain, "root", &key.public), now, expires_at)?;
        Ok(params.self_signed(&key)?.der().to_vec())
    }

    pub fn new(certificate: &[u8], key: Arc<dyn SigningKey>) -> Result<Self, SignError> {
        let (key, parsed) = (CertificateKey::new(key)?, x509::parse(certificate).or(Err(SignError::Certificate))?);
        if parsed.public_key().raw != key.subject_public_key_info() {
            return Err(SignError::Certificate);
        }
        if !parsed.subject().iter_attributes().all(can_be_written) {
            return Err(SignError::Subject);
        }
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&certificate.into(), key)?,
            intermediates: Arc::default(),
            key_identifier: key_identifier(&parsed).ok_or(SignError::Certificate)?,
            expires_at: parsed.validity().not_after.timestamp(),
        })
    }

    /// For an issuer that is no root: what SVIDs carry after the leaf, and when the first certificate above them ends.
    pub fn under(self, intermediates: Vec<Vec<u8>>, expires_at: i64) -> Self {
        Self { intermediates: intermediates.into(), expires_at: self.expires_at.min(expires_at), ..self }
    }

    /// Certifies another root of ours, so that its SVIDs verify for those who know only this one.
    pub fn cross_sign(&self, root: &[u8], now: i64, expires_at: i64) -> Result<Vec<u8>, SignError> {
        let root = x509::parse(root).or(Err(SignError::Certificate))?;
        let names = root.subject_alternative_name().ok().flatten().map(|names| &names.value.general_names);
        let id = names.into_iter().flatten().find_map(|name| match name {
            GeneralName::URI(uri) => uri.parse().ok(),
            _ => None,
        });
        let name = root.subject().iter_common_name().find_map(|name| name.as_str().ok());
        let (Some(id), Some(name), Some(identifier)) = (id, name, key_identifier(&root)) else {
            return Err(SignError::Certificate);
        };
        let mut params = ca_params(&id, name.into(), now, expires_at.min(self.expires_at))?;
        params.key_identifier_method = KeyIdMethod::PreSpecified(identifier);
        params.use_authority_key_identifier_extension = true;
        let key = SubjectKey::from_spki(root.public_key().raw).or(Err(SignError::Certificate))?;
        Ok(params.signed_by(&key, &self.issuer)?.der().to_vec())
    }

    /// The certificate ends with its issuer, if that comes first.
    pub fn sign(&self, svid: Svid<'_>, key: &SubjectKey) -> Result<Certificate, SignError> {
        if self.expires_at <= svid.issued_at {
            return Err(SignError::Expired);
        }
        let (serial, expires_at) = (Serial::new(svid.stamp, random()?), svid.expires_at.min(self.expires_at));
        let mut params = base_params(svid.id, serial, svid.issued_at, expires_at)?;
        for name in svid.dns_names {
            params.subject_alt_names.push(SanType::DnsName(name.as_str().try_into()?));
        }
        // As in SPIRE; PostgreSQL and others take a client's name from here.
        if let Some(name) = svid.dns_names.first().filter(|name| name.len() <= MAX_COMMON_NAME) {
            params.distinguished_name.push(DnType::CommonName, name);
        }
        if !svid.attributes.is_empty() {
            params.distinguished_name.push(DnType::from_oid(&DESCRIPTION_OID), attributes::encode(svid.attributes));
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        if key.kind == KeyKind::Rsa {
            params.key_usages.push(KeyUsagePurpose::KeyEncipherment);
        }
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let der = params.signed_by(key, &self.issuer)?.der().to_vec();
        Ok(Certificate { der, serial, expires_at, intermediates: self.intermediates.clone() })
    }

    /// `revoked` has each serial with the time of its revocation. The CRL's number rises with `revision` and `now`.
    pub fn sign_crl(
        &self,
        revoked: impl IntoIterator<Item = (Serial, i64)>,
        revision: u64,
        now: i64,
        next_update: i64,
    ) -> Result<Vec<u8>, SignError> {
        let item = |(serial, at): (Serial, i64)| {
            Ok(RevokedCertParams {
                serial_number: SerialNumber::from_slice(serial.as_bytes()),
                revocation_time: backdated(at.min(now))?,
                reason_code: None,
                invalidity_date: None,
            })
        };
        let params = CertificateRevocationListParams {
            this_update: backdated(now)?,
            next_update: moment(next_update)?,
            crl_number: SerialNumber::from_slice(&[revision.to_be_bytes(), now.to_be_bytes()].concat()),
            issuing_distribution_point: None,
            revoked_certs: revoked.into_iter().map(item).collect::<Result<_, SignError>>()?,
            key_identifier_method: KeyIdMethod::PreSpecified(self.key_identifier.clone()),
        };
        Ok(params.signed_by(&self.issuer)?.der().to_vec())
    }
}

/// rcgen writes an issuer's name anew into all that it signs, and panics on the others.
fn can_be_written(attribute: &AttributeTypeAndValue<'_>) -> bool {
    let arcs: Vec<_> = attribute.attr_type().iter().into_iter().flatten().collect();
    let value = attribute.attr_value();
    matches!(arcs[..], [0..=2, _, ..]) && !(value.tag() == Tag::PrintableString && value.data.contains(&b'?'))
}

#[cfg(test)]
mod tests {
    use bonafide_core::{Bundle, Now, Side, Trust, Uptime, X509Authority, verify_x509};
    use rcgen::KeyPair;

    use super::*;
    use crate::{MemoryKey, Request, RequestError};

    const NOW: i64 = 1_800_000_000;

    fn new_key() -> KeyPair {
        KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
    }

    fn authority(expires_at: i64) -> (X509Issuer, Vec<u8>) {
        let key = MemoryKey::from_der(new_key().serialized_der()).unwrap();
        let root = X509Issuer::create_root(&"a.test".parse().unwrap(), key.clone(), NOW, expires_at).unwrap();
        (X509Issuer::new(&root, key).unwrap(), root)
    }

    fn greedy_request() -> Vec<u8> {
        let mut params = CertificateParams::new(["evil.example".into()]).unwrap();
        params.subject_alt_names.push(SanType::URI("spiffe://a.test/admin".try_into().unwrap()));
        params.distinguished_name.push(DnType::from_oid(&DESCRIPTION_OID), "tenant=other");
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.serialize_request(&new_key()).unwrap().der().to_vec()
    }

    fn sign(issuer: &X509Issuer, issued_at: i64) -> Result<Certificate, SignError> {
        let svid = Svid {
            id: &"spiffe://a.test/web".parse().unwrap(),
            dns_names: &[],
            attributes: &[("tenant".into(), "acme & co".into())].into(),
            stamp: Stamp { revision: 200, node: 7 },
            issued_at,
            expires_at: issued_at + 900,
        };
        issuer.sign(svid, &Request::verify(&greedy_request()).unwrap().into_key())
    }

    #[test]
    fn a_request_contributes_only_its_key() {
        let (issuer, root) = authority(NOW + 9000);
        let certificate = sign(&issuer, NOW).unwrap();
        assert!(!certificate.der.windows(4).any(|window| window == b"evil"));

        let bundle = Bundle { x509_authorities: vec![X509Authority::new(root, true).unwrap()], ..Bundle::default() };
        let trust = Trust::of_bundle("a.test".parse().unwrap(), Arc::new(bundle));
        let slow_clock = Now { unix_millis: (NOW - CLOCK_SKEW_SECONDS) * 1000, uptime: Uptime::default() };
        let peer = verify_x509(&[certificate.der.into()], Side::Client, &trust, slow_clock).unwrap();
        assert_eq!(peer.id().as_str(), "spiffe://a.test/web");
        assert_eq!(peer.attributes()["tenant"], "acme & co");
        assert_eq!(peer.stamp(), Stamp { revision: 200, node: 7 });
    }

    #[test]
    fn an_issuer_whose_name_cannot_be_written_is_refused() {
        let pair = new_key();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "a?");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let good = params.self_signed(&pair).unwrap().der().to_vec();
        let subject = good.windows(7).rposition(|bytes| bytes == b"\x55\x04\x03\x0c\x02a?").unwrap();
        let issuer = |der: &[u8]| X509Issuer::new(der, MemoryKey::from_der(pair.serialized_der()).unwrap());
        sign(&issuer(&good).unwrap(), NOW).unwrap();
        // The type 2.999.3; and the same name as a PrintableString.
        for type_and_tag in [b"\x88\x37\x03\x0c", b"\x55\x04\x03\x13"] {
            let mut odd = good.clone();
            odd[subject..][..4].copy_from_slice(type_and_tag);
            assert!(matches!(issuer(&odd), Err(SignError::Subject)));
        }
    }

    #[test]
    fn no_svid_outlives_its_root() {
        let (issuer, _) = authority(NOW + 60);
        assert_eq!(sign(&issuer, NOW).unwrap().expires_at, NOW + 60);
        assert!(matches!(sign(&issuer, NOW + 60), Err(SignError::Expired)));
    }

    #[test]
    fn serials_and_roots_are_distinct() {
        let ((first, first_root), (second, second_root)) = (authority(NOW + 900), authority(NOW + 900));
        assert_ne!(sign(&first, NOW).unwrap().serial, sign(&first, NOW).unwrap().serial);
        assert_ne!(first.key_identifier, second.key_identifier);
        assert_ne!(x509::parse(&first_root).unwrap().subject(), x509::parse(&second_root).unwrap().subject());
    }

    #[test]
    fn no_damaged_request_yields_another_key() {
        let (request, mut rng) = (greedy_request(), fastrand::Rng::with_seed(7));
        let key = Request::verify(&request).unwrap().into_key().fingerprint();
        let mut bad_signatures = 0;
        for _ in 0..2000 {
            let mut damaged = request.clone();
            damaged[rng.usize(..request.len())] ^= rng.u8(1..);
            match Request::verify(&damaged) {
                Ok(request) => assert_eq!(request.into_key().fingerprint(), key),
                Err(error) => bad_signatures += usize::from(error == RequestError::Signature),
            }
        }
        assert!(bad_signatures > 500);
    }
}
