//! X.509-SVIDs, cross-signed roots, CRLs, and the requests that administrators send.

use std::sync::Arc;

use bonafide_ca::{
    Certificate, Form, KeyType, Request, RequestError, SignError, SigningKey, SubjectKey, Svid, X509Issuer,
};
use bonafide_core::{
    Attributes, Bundle, PublicKey, Serial, Side, Stamp, X509Authority, key::KeyError, verify_x509, x509,
};
use rcgen::{CertificateParams, KeyPair, PublicKeyData, SanType};
use x509_parser::prelude::{CertificateRevocationList, FromDer};

use crate::{CLOCKS, NOW, domain, new_key, trusting};

const WEB: &str = "spiffe://a.test/web";

fn authority() -> (X509Issuer, Vec<u8>) {
    let key = new_key(KeyType::P256);
    let root = X509Issuer::create_root(&domain(), key.clone(), NOW, NOW + 9000).unwrap();
    (X509Issuer::new(&root, key).unwrap(), root)
}

fn sign(issuer: &X509Issuer, dns_names: &[String], key_type: KeyType) -> Certificate {
    let (id, attributes) = (&WEB.parse().unwrap(), &Attributes::new());
    let svid = Svid { id, dns_names, attributes, stamp: Stamp::default(), issued_at: NOW, expires_at: NOW + 900 };
    issuer.sign(svid, &SubjectKey::from_spki(new_key(key_type).public_key().spki()).unwrap()).unwrap()
}

#[test]
fn the_first_dns_name_is_the_common_name_if_it_fits_in_64_bytes() {
    let (issuer, _) = authority();
    for (bytes, fits) in [(64, true), (65, false)] {
        let names = [format!("{}.test", "a".repeat(bytes - 5)), "second.test".into()];
        let der = sign(&issuer, &names, KeyType::P256).der;
        let leaf = x509::parse(&der).unwrap();
        let common_name = leaf.subject().iter_common_name().next().map(|name| name.as_str().unwrap());
        assert_eq!(common_name, fits.then_some(names[0].as_str()));
    }
}

#[test]
fn only_an_rsa_svid_may_encipher_keys() {
    for (key_type, expected) in [(KeyType::P256, false), (KeyType::Rsa2048, true)] {
        let der = sign(&authority().0, &[], key_type).der;
        assert_eq!(x509::parse(&der).unwrap().key_usage().unwrap().unwrap().value.key_encipherment(), expected);
    }
}

#[test]
fn svids_of_a_cross_signed_root_verify_under_the_old_root_and_end_with_the_link() {
    let ((old, old_root), (new, new_root)) = (authority(), authority());
    let link = old.cross_sign(&new_root, NOW, NOW + 60).unwrap();
    let svid = sign(&new.under(vec![link], NOW + 60), &[], KeyType::P256);
    assert_eq!(svid.expires_at, NOW + 60);
    let chain: Vec<_> = svid.chain().into_iter().map(Into::into).collect();
    for root in [old_root, new_root] {
        let bundle = Bundle { x509_authorities: vec![X509Authority::new(root, true).unwrap()], ..Bundle::default() };
        assert_eq!(verify_x509(&chain, Side::Client, &trusting(bundle), CLOCKS).unwrap().id().as_str(), WEB);
    }
}

#[test]
fn a_crl_lists_its_serials_under_the_roots_signature_and_a_rising_number() {
    let ((issuer, root), serial) = (authority(), "01ab".parse::<Serial>().unwrap());
    let numbers = [(1, NOW), (1, NOW + 1), (2, NOW)].map(|(revision, now)| {
        let der = issuer.sign_crl([(serial, NOW)], revision, now, NOW + 60).unwrap();
        let (_, crl) = CertificateRevocationList::from_der(&der).unwrap();
        crl.verify_signature(x509::parse(&root).unwrap().public_key()).unwrap();
        let listed: Vec<_> = crl.iter_revoked_certificates().map(|one| one.raw_serial()).collect();
        assert_eq!(listed, [serial.as_bytes()]);
        assert_eq!(crl.next_update().unwrap().timestamp(), NOW + 60);
        crl.crl_number().unwrap().clone()
    });
    assert!(numbers[0] < numbers[1] && numbers[1] < numbers[2]);
}

#[test]
fn a_device_that_does_not_sign_is_named_as_the_cause() {
    struct Unplugged(PublicKey);
    impl SigningKey for Unplugged {
        fn public_key(&self) -> &PublicKey {
            &self.0
        }

        fn sign(&self, _: &[u8], _: Form) -> Result<Vec<u8>, SignError> {
            Err(SignError::Device)
        }
    }
    let key = Arc::new(Unplugged(new_key(KeyType::P256).public_key().clone()));
    assert!(matches!(X509Issuer::create_root(&domain(), key, NOW, NOW + 60), Err(SignError::Device)));
}

#[test]
fn a_request_names_one_id_and_at_most_256_hosts() {
    for (count, is_good) in [(0, true), (256, true), (257, false)] {
        let hosts: Vec<_> = (0..count).map(|n| format!("n{n}.test")).collect();
        let mut params = CertificateParams::new(hosts.clone()).unwrap();
        params.subject_alt_names.push(SanType::URI(WEB.try_into().unwrap()));
        let request = params.serialize_request(&KeyPair::generate().unwrap()).unwrap();
        let too_many = RequestError::Names("an SVID has at most 256 DNS names".into());
        let expected = if is_good { Ok((WEB.parse().unwrap(), hosts)) } else { Err(too_many) };
        assert_eq!(Request::verify(request.der()).unwrap().names(), expected);
    }
}

#[test]
fn a_key_is_certified_only_as_an_uncompressed_point() {
    struct Spelled<'a>(&'a KeyPair, Vec<u8>);
    impl PublicKeyData for Spelled<'_> {
        fn der_bytes(&self) -> &[u8] {
            &self.1
        }
        fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
            self.0.algorithm()
        }
    }
    impl rcgen::SigningKey for Spelled<'_> {
        fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
            rcgen::SigningKey::sign(self.0, message)
        }
    }
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let outcome = |material: Vec<u8>| {
        let request = CertificateParams::default().serialize_request(&Spelled(&key, material)).unwrap();
        Request::verify(request.der()).err()
    };
    let (point, parity) = (key.der_bytes(), key.der_bytes()[64] & 1);
    assert_eq!(outcome(point.into()), None);
    let (compressed, hybrid) = ([&[2 + parity], &point[1..33]].concat(), [&[6 + parity], &point[1..]].concat());
    for material in [compressed, hybrid, key.subject_public_key_info()] {
        assert_eq!(outcome(material), Some(RequestError::Key(KeyError::Malformed)));
    }
}
