//! The forms in which a domain's keys go out, and who is shown which of them.

use bonafide_core::{
    Bundle, PublicKey, X509Authority,
    bundle::{BundleError, Role},
    key::{Fingerprint, KeyError},
    pem,
    statement::{StatementError, Upstream},
    x509,
};
use serde_json::{Value, json};

use crate::{issuers::*, statement::Origin};

fn of_roots(x509_authorities: Vec<X509Authority>) -> Bundle {
    Bundle { x509_authorities, ..Bundle::default() }
}

fn in_role(role: Role) -> X509Authority {
    Ca::root("ca").authority(false).in_role(role)
}

#[test]
fn others_are_shown_the_upstream_root_and_our_chains_end_at_the_issuer() {
    let [root, upstream, issuer] = [Role::Root, Role::Upstream, Role::Issuer].map(in_role);
    let bundle = of_roots(vec![root.clone(), upstream.clone(), issuer.clone()]);
    let shown = [root.der().clone(), upstream.der().clone()];
    assert_eq!(x509::split(&bundle.x509_der()).unwrap(), shown);
    assert_eq!(pem::certificates(bundle.x509_pem().as_bytes()).unwrap(), shown);
    assert_eq!(bundle.anchors().collect::<Vec<_>>(), [&root, &issuer]);
}

/// The bundle that a poller makes of a statement about `bundle`.
fn polled(bundle: &Bundle) -> Result<Bundle, StatementError> {
    let mut origin = Origin::new();
    origin.statement.bundle_hash = Fingerprint::of(bundle.to_json().as_bytes());
    (origin.statement.upstream, origin.bundle) = (Upstream::of(bundle), bundle.clone());
    origin.verify(&origin.envelope(), 0).map(|(_, bundle)| bundle)
}

#[test]
fn a_statement_brings_each_certificates_role() {
    use Role::{Issuer, Root, Upstream as Above};
    for roles in [&[Root][..], &[Root, Above], &[Root, Issuer], &[Root, Above, Issuer]] {
        let bundle = of_roots(roles.iter().copied().map(in_role).collect());
        assert_eq!(Upstream::of(&bundle).is_some(), roles != [Root]);
        assert_eq!(polled(&bundle), Ok(bundle));
    }
}

#[test]
fn a_statement_names_at_most_256_upstream_roots_and_issuers() {
    let (upstream, issuer) = (in_role(Role::Upstream), in_role(Role::Issuer));
    let with = |issuers| polled(&of_roots([vec![upstream.clone(); 2], vec![issuer.clone(); issuers]].concat())).err();
    assert_eq!([254, 255].map(with), [None, Some(BundleError::TooManyKeys.into())]);

    // Roots that the document lacks count too, since each is compared with every root that it has.
    let mut origin = Origin::new();
    origin.statement.upstream = Some(Upstream { roots: vec![upstream.fingerprint(); 257], issuers: Vec::new() });
    assert_eq!(origin.verify(&origin.envelope(), 0), Err(BundleError::TooManyKeys.into()));
}

#[test]
fn a_document_has_at_most_512_members_even_if_they_are_skipped() {
    let read =
        |count| Bundle::from_json(json!({ "keys": vec![json!({ "kty": "OKP" }); count] }).to_string().as_bytes());
    assert_eq!([512, 513].map(read), [Ok(Bundle::default()), Err(BundleError::TooManyKeys)]);
}

#[test]
fn a_bundle_without_a_sequence_states_none() {
    assert_eq!(Bundle::default().to_json(), r#"{"keys":[]}"#);
}

#[test]
fn oidc_verifiers_get_each_jwt_key_with_its_algorithm() {
    let algorithms = ["ES256", "ES384", "ES512", "RS256"];
    let jwt_authorities = algorithms.map(|algorithm| Signer::new(algorithm).authority(algorithm, false)).into();
    let bundle = Bundle { jwt_authorities, ..Domain::new("a.test").bundle() };
    let document: Value = serde_json::from_str(&bundle.to_oidc_jwks()).unwrap();
    for (key, algorithm) in document["keys"].as_array().unwrap().iter().zip(algorithms) {
        assert_eq!([&key["use"], &key["alg"]], ["sig", algorithm]);
    }
    assert_eq!(Bundle::from_jwks(document.to_string().as_bytes()).unwrap().jwt_authorities, bundle.jwt_authorities);
}

#[test]
fn a_key_on_another_curve_is_unsupported() {
    let mut spki = Signer::new("ES384").key().spki().to_vec();
    // The last arc of the curve's OID: 34 is P-384, and 10 is secp256k1.
    assert_eq!(std::mem::replace(&mut spki[19], 10), 34);
    assert_eq!(PublicKey::from_spki(&spki), Err(KeyError::Unsupported));
}

#[test]
fn a_bundle_lasts_as_long_as_its_last_key() {
    let (mut bundle, root_end) = (Domain::new("a.test").bundle(), START + 30 * 86_400);
    for (key_end, expected) in [(None, None), (Some(START), Some(root_end)), (Some(i64::MAX), Some(i64::MAX))] {
        bundle.jwt_authorities[0].expires_at = key_end;
        assert_eq!(bundle.expires_at(), expected);
    }
    assert_eq!(Bundle::default().expires_at(), None);
}

#[test]
fn a_bundles_size_and_fingerprints_cover_both_kinds_of_key() {
    let mut bundle = Domain::new("a.test").bundle();
    bundle.jwt_authorities[0].key_id = "k".repeat(200);
    let (root, key) = (bundle.x509_authorities[0].der(), bundle.jwt_authorities[0].key.spki());
    let content = root.len() + key.len() + 200;
    assert!((content + 1..content + 100).contains(&bundle.encoded_bytes()));
    assert_eq!(Bundle::default().encoded_bytes(), 0);
    assert_eq!(bundle.fingerprints().collect::<Vec<_>>(), [Fingerprint::of(root), Fingerprint::of(key)]);
}
