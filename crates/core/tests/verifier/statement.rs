//! The signed statement.

use bonafide_core::{
    Bundle, CredentialName, Revocation, Target, jws,
    key::Fingerprint,
    statement::{Envelope, Statement, StatementError, TYPE, VERSION, stamping_keys},
    succession::{self, Handover},
};
use serde_json::json;

use crate::issuers::*;

const NONCE: &str = "a poller's nonce";

/// A server of a.test, with one stamping key of each kind and one of each that isn't.
pub struct Origin {
    continuity: Signer,
    pub bundle: Bundle,
    pub statement: Statement,
}

impl Origin {
    pub fn new() -> Self {
        let mut bundle = Domain::new("a.test").bundle();
        bundle.x509_authorities.push(Ca::root("imported").authority(false));
        bundle.jwt_authorities.push(Signer::new("ES256").authority("imported", false));
        let targets = [
            Target::Id(id(WEB)),
            Target::Node(7),
            Target::Credential(CredentialName::Serial("01ab".parse().unwrap())),
            Target::Credential(CredentialName::Token(Fingerprint::of(b"token"))),
        ];
        let statement = Statement {
            version: VERSION,
            domain: "a.test".parse().unwrap(),
            sequence: u64::MAX,
            bundle_hash: Fingerprint::of(bundle.to_json().as_bytes()),
            stamping: stamping_keys(&bundle),
            upstream: None,
            since: None,
            revocations: targets.map(|target| Revocation { target, revision: 9 }).into(),
            nonce: NONCE.into(),
            held_ms: 0,
            age_ms: 0,
            issued_at_ms: START * 1000,
            expires_at: START + 60,
        };
        Self { continuity: Signer::new("ES256"), bundle, statement }
    }

    pub fn envelope(&self) -> Envelope {
        Envelope {
            key: jws::encode(self.continuity.key().spki()),
            statement: self.continuity.sign(&json!({ "alg": "ES256", "typ": TYPE }), &json!(self.statement)),
            bundle: self.bundle.to_json(),
            handovers: Vec::new(),
        }
    }

    /// As a poller that has pinned this origin's key.
    pub fn verify(&self, envelope: &Envelope, seconds: i64) -> Result<(Statement, Bundle), StatementError> {
        envelope.verify(&"a.test".parse().unwrap(), self.continuity.key().fingerprint(), NONCE, at(seconds))
    }
}

#[test]
fn a_statement_brings_its_revocations_and_marks_exactly_the_keys_that_stamp() {
    let origin = Origin::new();
    let envelope = Envelope::parse(json!(origin.envelope()).to_string().as_bytes()).unwrap();
    assert_eq!(origin.verify(&envelope, 0), Ok((origin.statement, origin.bundle)));
}

#[test]
fn only_the_pinned_key_speaks_for_a_domain() {
    let (origin, hijacker) = (Origin::new(), Origin::new());
    assert!(matches!(origin.verify(&hijacker.envelope(), 0), Err(StatementError::WrongKey { .. })));
    let under_our_key = Envelope { key: origin.envelope().key, ..hijacker.envelope() };
    assert_eq!(origin.verify(&under_our_key, 0), Err(StatementError::Signature));
    let other_roots = Envelope { bundle: hijacker.envelope().bundle, ..origin.envelope() };
    assert_eq!(origin.verify(&other_roots, 0), Err(StatementError::WrongBundle));
}

#[test]
fn a_replay_another_domain_and_another_version_are_refused() {
    let cases: [(Edit<Statement>, _); 4] = [
        (|statement| statement.nonce = "an earlier nonce".into(), StatementError::Replayed),
        (|statement| statement.nonce.clear(), StatementError::Replayed),
        (
            |statement| statement.domain = "b.test".parse().unwrap(),
            StatementError::WrongDomain("b.test".parse().unwrap()),
        ),
        (|statement| statement.version = VERSION + 1, StatementError::Version(VERSION + 1)),
    ];
    for (edit, expected) in cases {
        let mut origin = Origin::new();
        edit(&mut origin.statement);
        assert_eq!(origin.verify(&origin.envelope(), 0), Err(expected));
    }
}

#[test]
fn nothing_else_that_the_key_signed_is_a_statement() {
    let origin = Origin::new();
    let unsigned = format!("{}.", signed_part(&json!({ "alg": "none", "typ": TYPE }), &json!(origin.statement)));
    let headers = [json!({ "alg": "ES256" }), json!({ "alg": "ES256", "typ": "JWT" })];
    for statement in
        headers.iter().map(|header| origin.continuity.sign(header, &json!(origin.statement))).chain([unsigned])
    {
        assert_eq!(origin.verify(&Envelope { statement, ..origin.envelope() }, 0), Err(StatementError::Signature));
    }
}

#[test]
fn a_revocation_of_an_unknown_kind_refuses_the_statement_and_is_never_dropped() {
    let origin = Origin::new();
    let mut claims = json!(origin.statement);
    claims["revocations"][0]["target"] = json!({ "prefix": "spiffe://a.test" });
    let statement = origin.continuity.sign(&json!({ "alg": "ES256", "typ": TYPE }), &claims);
    assert!(matches!(
        origin.verify(&Envelope { statement, ..origin.envelope() }, 0),
        Err(StatementError::Malformed(_))
    ));
}

#[test]
fn a_statement_expires_five_minutes_of_skew_after_its_end() {
    let mut origin = Origin::new();
    assert!(origin.verify(&origin.envelope(), 359).is_ok());
    assert_eq!(origin.verify(&origin.envelope(), 360), Err(StatementError::Expired));
    origin.statement.expires_at = i64::MIN;
    assert_eq!(origin.verify(&origin.envelope(), 0), Err(StatementError::Expired));
}

fn handover(from: &Origin, to: &Origin, domain: &str, typ: &str) -> Handover {
    let claims = json!({ "domain": domain, "successor": to.continuity.key().fingerprint() });
    Handover { key: from.envelope().key, token: from.continuity.sign(&json!({ "alg": "ES256", "typ": typ }), &claims) }
}

#[test]
fn a_pin_leads_forward_along_unbroken_handovers_and_never_back() {
    let [first, second, third, thief] = std::array::from_fn(|_| Origin::new());
    let link = |from, to| handover(from, to, "a.test", succession::TYPE);
    let signed_by =
        |origin: &Origin, handovers: &[Handover]| Envelope { handovers: handovers.into(), ..origin.envelope() };
    let chain = [link(&first, &second), link(&second, &third)];
    for poller in [&first, &second, &third] {
        assert!(poller.verify(&signed_by(&third, &chain), 0).is_ok());
    }

    let forged = Handover { key: first.envelope().key, ..link(&thief, &thief) };
    let refused = [
        (&second, signed_by(&first, &chain)),
        (&second, signed_by(&thief, &[link(&first, &thief)])),
        (&first, signed_by(&third, &chain[1..])),
        (&first, signed_by(&thief, &[forged])),
        (&first, signed_by(&thief, &[link(&first, &second), link(&third, &thief)])),
        (&first, signed_by(&second, &[handover(&first, &second, "b.test", succession::TYPE)])),
        (&first, signed_by(&second, &[handover(&first, &second, "a.test", TYPE)])),
    ];
    for (poller, envelope) in refused {
        assert!(matches!(poller.verify(&envelope, 0), Err(StatementError::WrongKey { .. })));
    }
}

#[test]
fn a_statement_has_at_most_64_mib_and_1024_handovers() {
    let of_size = |bytes: usize| Envelope::parse(&vec![0; bytes]);
    assert!(matches!(of_size(64 << 20), Err(StatementError::Malformed(_))));
    assert_eq!(of_size((64 << 20) + 1), Err(StatementError::TooLarge));

    let [pinned, origin] = std::array::from_fn(|_| Origin::new());
    let ending_in_ours = |count: usize| {
        let mut handovers = vec![Handover { key: String::new(), token: String::new() }; count - 1];
        handovers.push(handover(&pinned, &origin, "a.test", succession::TYPE));
        Envelope::parse(json!(Envelope { handovers, ..origin.envelope() }).to_string().as_bytes())
    };
    assert!(pinned.verify(&ending_in_ours(1024).unwrap(), 0).is_ok());
    for count in [1025, 1027] {
        assert_eq!(ending_in_ours(count), Err(StatementError::TooLarge));
    }
}
