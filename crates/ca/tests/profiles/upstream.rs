//! Which chains of an upstream CA may stand above our intermediate.

use bonafide_ca::{
    KeyType, MemoryKey, SigningKey,
    upstream::{Request, UpstreamError},
};
use rcgen::{
    BasicConstraints, CertificateParams, DnType,
    ExtendedKeyUsagePurpose::{Any, ClientAuth, ServerAuth},
    IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use time::OffsetDateTime;
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::{NOW, domain, new_key};

fn moment(seconds: i64) -> OffsetDateTime {
    OffsetDateTime::from_unix_timestamp(NOW + seconds).unwrap()
}

/// A request, and the answer to it: our intermediate, and `cas` certificates up to the root, the top one last.
/// `edit` gets each certificate with its height above ours.
fn answered(cas: usize, edit: impl Fn(usize, &mut CertificateParams)) -> (Request, Vec<Vec<u8>>) {
    let (mut given, mut above) = (Vec::new(), None::<Issuer<'static, KeyPair>>);
    for height in (0..=cas).rev() {
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
        params.distinguished_name.push(DnType::CommonName, format!("CA {height}"));
        (params.not_before, params.not_after) = (moment(-900), moment(900));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        edit(height, &mut params);
        let signed = above.as_ref().map_or_else(|| params.self_signed(&key), |above| params.signed_by(&key, above));
        given.insert(0, signed.unwrap().der().to_vec());
        above = Some(Issuer::new(params, key));
    }
    let ours = MemoryKey::from_der(above.unwrap().key().serialized_der()).unwrap();
    (Request::new(domain(), ours).unwrap(), given)
}

/// Empty if the answer is accepted.
fn refusal((request, given): (Request, Vec<Vec<u8>>)) -> String {
    request.accept(&given, None, NOW).err().map(|error| error.to_string()).unwrap_or_default()
}

#[test]
fn a_ca_that_other_verifiers_would_refuse_is_refused_by_name_at_any_height() {
    type Edit = fn(&mut CertificateParams);
    let cases: [(Edit, Edit, &str); 6] = [
        (|_| {}, |ca| ca.is_ca = IsCa::ExplicitNoCa, "is not a CA's"),
        (
            |ca| ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature],
            |ca| ca.key_usages = vec![KeyUsagePurpose::CrlSign],
            "lacks the key usage",
        ),
        (|ca| ca.extended_key_usages = vec![Any], |ca| ca.extended_key_usages = vec![ServerAuth], "has an extended"),
        (
            |ca| ca.extended_key_usages = vec![ServerAuth, ClientAuth],
            |ca| ca.extended_key_usages = vec![ClientAuth],
            "has an extended",
        ),
        (|ca| ca.not_after = moment(1), |ca| ca.not_after = moment(0), "has expired"),
        (|ca| ca.not_before = moment(300), |ca| ca.not_before = moment(301), "is not valid yet"),
    ];
    for (good, bad, why) in cases {
        for height in 0..=2 {
            let with = |edit: Edit| {
                refusal(answered(2, |at, ca| {
                    if at == height {
                        edit(ca)
                    }
                }))
            };
            assert_eq!(with(good), "", "{why} at {height}");
            assert!(with(bad).contains(&format!("CA {height}\" {why}")), "{why} at {height}");
        }
    }
}

#[test]
fn a_path_length_must_leave_room_for_every_ca_below() {
    for height in 1..=3 {
        let with = |most: usize| {
            let limited = IsCa::Ca(BasicConstraints::Constrained(most as u8));
            refusal(answered(3, |at, ca| {
                if at == height {
                    ca.is_ca = limited
                }
            }))
        };
        assert_eq!(with(height), "");
        assert!(with(height - 1).contains("leaves no room"), "{height}");
    }
}

#[test]
fn an_svid_with_our_intermediate_and_those_above_is_at_most_seven_certificates() {
    let (request, given) = answered(6, |_, _| {});
    let chain = request.accept(&given, None, NOW).unwrap();
    assert_eq!((&chain.intermediates[..], &chain.root), (&given[1..6], &given[6]));
    assert_eq!(refusal(answered(7, |_, _| {})), UpstreamError::TooLong.to_string());
}

#[test]
fn the_way_up_is_sought_among_at_most_1024_certificates() {
    let (request, given) = answered(1, |_, _| {});
    let mut roots = vec![Vec::new(); 1021];
    roots.push(given[1].clone());
    assert!(request.accept(&given, Some(&roots), NOW).is_ok());
    roots.push(Vec::new());
    assert!(matches!(request.accept(&given, Some(&roots), NOW), Err(UpstreamError::TooLong)));
}

#[test]
fn our_request_proves_its_key_and_has_a_name_of_its_own() {
    let names = [new_key(KeyType::P256), new_key(KeyType::P256)].map(|key| {
        let request = Request::new(domain(), key.clone()).unwrap();
        let der = request.csr().unwrap();
        let (_, csr) = X509CertificationRequest::from_der(&der).unwrap();
        csr.verify_signature().unwrap();
        let asked = &csr.certification_request_info;
        assert_eq!(asked.subject_pki.raw, key.public_key().spki());
        assert_eq!(asked.subject.iter_common_name().next().unwrap().as_str().unwrap(), request.common_name());
        request.common_name()
    });
    assert!(names[0].starts_with("a.test CA ") && names[0] != names[1]);
}
