//! Signing keys, and the tokens that they sign.

use bonafide_ca::{Claims, ContinuityKey, JwtIssuer, KeyType, key_id};
use bonafide_core::{Bundle, JwtAuthority, Stamp, jws::Unverified, verify_jwt};
use serde_json::{Value, json};

use crate::{CLOCKS, NOW, new_key, trusting};

#[test]
fn a_key_type_is_read_as_we_the_standards_and_spire_write_it() {
    for (key_type, names) in [
        (KeyType::P256, ["p256", "P-256", "ec-p256"]),
        (KeyType::P384, ["p384", "P-384", "ec-p384"]),
        (KeyType::Rsa2048, ["rsa2048", "RSA2048", "rsa-2048"]),
    ] {
        assert_eq!(key_type.to_string(), names[0]);
        assert_eq!(names.map(|name| serde_json::from_value::<KeyType>(json!(name)).unwrap()), [key_type; 3]);
    }
    assert!("rsa1024".parse::<KeyType>().is_err());
}

#[test]
fn each_type_of_key_signs_svids_that_verify_under_its_key_id() {
    let (id, audiences) = ("spiffe://a.test/web".parse().unwrap(), ["reports".to_owned()]);
    let (attributes, stamp) = ([("tenant".into(), "acme".into())].into(), Stamp { revision: 9, node: 2 });
    let claims =
        Claims { sub: &id, aud: &audiences, iat: NOW, exp: NOW + 60, iss: None, stamp, attributes: &attributes };
    let issuers = KeyType::ALL.map(|key_type| JwtIssuer::new(new_key(key_type)));
    let authority = |issuer: &JwtIssuer| JwtAuthority {
        key_id: issuer.key_id().into(),
        key: issuer.public_key().clone(),
        expires_at: None,
        stamping: true,
    };
    let trust = trusting(Bundle { jwt_authorities: issuers.iter().map(authority).collect(), ..Bundle::default() });
    for (issuer, key_type) in issuers.iter().zip(KeyType::ALL) {
        assert_eq!(KeyType::of(issuer.public_key()), Some(key_type));
        assert_eq!(issuer.key_id(), key_id(issuer.public_key()));
        let tokens = [issuer.sign(claims), issuer.sign_unique(claims), issuer.sign_unique(claims)];
        let [plain, first, second] = tokens.map(|token| {
            let peer = verify_jwt(&token.unwrap(), "reports", &trust, CLOCKS).unwrap();
            assert_eq!((peer.id(), peer.stamp(), peer.attributes()), (&id, stamp, &attributes));
            serde_json::from_slice::<Value>(peer.claims().unwrap()).unwrap()["jti"].take()
        });
        assert!(plain.is_null() && first.is_string() && first != second);
    }
}

#[test]
fn other_tokens_carry_their_own_type_and_claims() {
    let (key, claims) = (new_key(KeyType::P256), json!({ "n": 1 }));
    let (issuer, continuity) = (JwtIssuer::new(key.clone()), ContinuityKey::new(key));
    for (token, typ) in [(issuer.sign_other(&claims), "JWT"), (continuity.sign_as("offer+jwt", &claims), "offer+jwt")] {
        let token = token.unwrap();
        let token = Unverified::parse(&token).unwrap();
        assert!(token.is_signed_by(issuer.public_key()));
        assert_eq!((token.header.typ.as_deref(), token.payload), (Some(typ), claims.to_string().into_bytes()));
    }
}
