//! Keys, certificates and a `Trust`. The keys and the time are fixed, so that a saved input means the same next time.

use std::{
    fmt::{Debug, Display},
    fs,
    io::Write,
    str::FromStr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use bonafide_ca::{Form, MemoryKey, SigningKey};
use bonafide_core::{
    Bounds, Bundle, DomainTrust, Edge, JwtAuthority, Now, Revocation, Trust, TrustDomain, Uptime, X509Authority, jws,
    pem, revocation::Target, x509,
};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyUsagePurpose, PublicKeyData, SanType};
use tempfile::{NamedTempFile, TempDir};
use time::OffsetDateTime;

pub const START: i64 = 1_800_000_000;
pub const NOW: Now = Now { unix_millis: START * 1000, uptime: Uptime::from_millis(1000) };
pub const REVOKED: &str = "spiffe://a.test/wet";
pub const REVOKED_AT: u64 = 7;

pub static OWN: LazyLock<Signer> = LazyLock::new(|| Signer::new(1, "a.test"));
pub static PARTNER: LazyLock<Signer> = LazyLock::new(|| Signer::new(2, "b.test"));
/// In no bundle.
pub static STRANGER: LazyLock<Signer> = LazyLock::new(|| Signer::new(3, "c.test"));

/// Admits the partner's IDs below `/web`, and of their attributes only `tenant=acme`.
pub static TRUST: LazyLock<Trust> = LazyLock::new(|| {
    let of =
        |signer: &Signer| DomainTrust { bounds: Bounds::default(), ..DomainTrust::of_bundle(signer.bundle().into()) };
    let edge = Edge {
        allow: vec![parsed("spiffe://b.test/web")],
        any_audience: true,
        allowed_attributes: [("tenant".into(), "acme".into())].into(),
        ..Edge::default()
    };
    let revocations = [Revocation { target: Target::Id(parsed(REVOKED)), revision: REVOKED_AT }];
    Trust {
        domain: OWN.domain.clone(),
        local: DomainTrust { revocations: Arc::new(revocations.into_iter().collect()), ..of(&OWN) },
        foreign: [(PARTNER.domain.clone(), DomainTrust { edge: Some(edge.into()), ..of(&PARTNER) })].into(),
    }
});

pub fn parsed<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub fn text(data: &[u8]) -> Option<&str> {
    str::from_utf8(data).ok()
}

pub fn texts(all: &[&str]) -> Vec<Vec<u8>> {
    all.iter().map(|text| text.as_bytes().into()).collect()
}

/// For a parser that takes a path.
pub fn file(contents: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents).unwrap();
    file
}

/// A data directory with these files.
pub fn directory(files: &[(&str, &[u8])]) -> TempDir {
    let directory = TempDir::new().unwrap();
    files.iter().for_each(|(name, contents)| fs::write(directory.path().join(name), contents).unwrap());
    directory
}

/// As an editor on Windows would save it.
pub fn as_saved(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\n', "\r\n")).into()
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    RUNTIME.block_on(future)
}

/// For code that reads the real clock.
pub fn lasting(mut params: CertificateParams) -> CertificateParams {
    (params.not_before, params.not_after) = (rcgen::date_time_ymd(2020, 1, 1), rcgen::date_time_ymd(2120, 1, 1));
    params
}

/// Our own root as a PEM file, for as long as it takes to `read` it.
pub fn with_root_file<T>(read: impl FnOnce(&std::path::Path) -> T) -> T {
    static ROOT: LazyLock<String> =
        LazyLock::new(|| pem::encode("CERTIFICATE", [OWN.issue(&lasting(OWN.ca_params()), &OWN)]));
    read(file(ROOT.as_bytes()).path())
}

/// Parses, and checks that the value prints as something that reads the same.
pub fn round_trip<T: FromStr + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse::<T>().ok().as_ref(), Some(&value));
    Some(value)
}

/// The part of a certificate that its signature covers.
pub fn signed_part(certificate: &[u8]) -> Vec<u8> {
    x509::parse(certificate).unwrap().tbs_certificate.as_ref().into()
}

pub struct Signer {
    pub domain: TrustDomain,
    pub key: Arc<MemoryKey>,
    pub sec1: Vec<u8>,
    point: Vec<u8>,
}

impl Signer {
    fn new(scalar: u8, domain: &str) -> Self {
        let sec1 = yasna::construct_der(|writer| {
            writer.write_sequence(|fields| {
                fields.next().write_u8(1);
                fields.next().write_bytes(&[scalar; 32]);
                let p256 = vec![1, 2, 840, 10045, 3, 1, 7].into();
                fields.next().write_tagged(yasna::Tag::context(0), |curve| curve.write_oid(&p256));
            });
        });
        let key = MemoryKey::from_der(&sec1).unwrap();
        let point = key.public_key().spki().last_chunk::<65>().unwrap().into();
        Self { domain: parsed(domain), key, sec1, point }
    }

    pub fn params(id: &str) -> CertificateParams {
        let (mut params, at) =
            (CertificateParams::default(), |unix| OffsetDateTime::from_unix_timestamp(unix).unwrap());
        (params.not_before, params.not_after) = (at(START - 300), at(START + 900));
        params.subject_alt_names = vec![SanType::URI(id.try_into().unwrap())];
        params
    }

    pub fn ca_params(&self) -> CertificateParams {
        let mut params = Self::params(self.domain.id().as_str());
        params.distinguished_name.push(DnType::CommonName, self.domain.as_str());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params
    }

    pub fn issue(&self, params: &CertificateParams, subject: &Self) -> Vec<u8> {
        params.signed_by(subject, &Issuer::new(self.ca_params(), self)).unwrap().der().to_vec()
    }

    pub fn root(&self) -> Vec<u8> {
        self.issue(&self.ca_params(), self)
    }

    pub fn bundle(&self) -> Bundle {
        let key = self.key.public_key().clone();
        Bundle {
            x509_authorities: vec![X509Authority::new(self.root(), true).unwrap()],
            jwt_authorities: vec![JwtAuthority { key_id: "key".into(), key, expires_at: None, stamping: true }],
            sequence: 1,
            refresh_hint: Some(Duration::from_mins(1)),
        }
    }

    /// Signs any bytes as the body of a certificate or of a request for one.
    pub fn sign_der(&self, body: &[u8]) -> Vec<u8> {
        let signature = self.key.sign(body, Form::X509).unwrap();
        yasna::construct_der(|writer| {
            writer.write_sequence(|fields| {
                fields.next().write_der(body);
                let ecdsa_with_sha256 = vec![1, 2, 840, 10045, 4, 3, 2].into();
                fields.next().write_sequence(|algorithm| algorithm.next().write_oid(&ecdsa_with_sha256));
                fields.next().write_bitvec_bytes(&signature, signature.len() * 8);
            });
        })
    }

    pub fn sign_token(&self, header: &[u8], claims: &[u8]) -> String {
        let signed = format!("{}.{}", jws::encode(header), jws::encode(claims));
        format!("{signed}.{}", jws::encode(self.key.sign(signed.as_bytes(), Form::Jws).unwrap()))
    }

    pub fn sign_as(&self, typ: &str, claims: &[u8]) -> String {
        self.sign_token(format!(r#"{{"alg":"ES256","typ":"{typ}"}}"#).as_bytes(), claims)
    }

    pub fn pkcs8(&self) -> Vec<u8> {
        let pair = EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_FIXED_SIGNING, &self.sec1).unwrap();
        pair.to_pkcs8v1().unwrap().as_ref().into()
    }

    pub fn encoded_key(&self) -> String {
        jws::encode(self.key.public_key().spki())
    }
}

impl PublicKeyData for Signer {
    fn der_bytes(&self) -> &[u8] {
        &self.point
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Signer {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(self.key.sign(message, Form::X509).unwrap())
    }
}
