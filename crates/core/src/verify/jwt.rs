//! The JWT-SVID profile.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::{Credential, Peer, Profile, Refusal, admit, domain_of};
use crate::{
    Attributes, CredentialName, JwtAuthority, Now, SpiffeId, Stamp, Trust, attributes,
    jws::{self, Unverified},
    time::CLOCK_SKEW_SECONDS,
};

pub const MAX_TOKEN_BYTES: usize = 128 << 10;
pub const ATTRIBUTES_CLAIM: &str = "attributes";
/// Anyone can send a token without `kid`, and each key tried costs a signature check.
const MAX_KEYS_TRIED: usize = 4;

#[derive(Deserialize)]
struct Claims {
    sub: Option<String>,
    aud: Option<Value>,
    exp: Option<f64>,
    nbf: Option<f64>,
    iat: Option<f64>,
    // Another issuer may use these two names for anything, so their shape matters only under a stamping key.
    stamp: Option<Value>,
    attributes: Option<Value>,
}

/// Verifies a compact JWT-SVID for one audience.
pub fn verify_jwt(token: &str, audience: &str, trust: &Trust, now: Now) -> Result<Peer, Refusal> {
    if token.len() > MAX_TOKEN_BYTES {
        return Err(Refusal::Malformed("a token is at most 128 KiB long"));
    }
    let token = Unverified::parse(token).map_err(Refusal::Malformed)?;
    if !matches!(token.header.typ.as_deref(), None | Some("JWT" | "JOSE")) {
        return Err(Refusal::Malformed("a JWT-SVID's typ is JWT or JOSE"));
    }
    let claims: Claims = jws::parse_object(&token.payload).ok_or(Refusal::Malformed("its claims are not valid"))?;
    let id = claims.sub.and_then(|sub| sub.parse::<SpiffeId>().ok()).filter(|id| !id.path().is_empty());
    let id = id.ok_or(Refusal::Malformed("its sub claim is not a workload's SPIFFE ID"))?;
    let expires_at = claims.exp.ok_or(Refusal::Malformed("it has no exp claim"))? as i64;
    let for_audience = match &claims.aud {
        Some(Value::String(only)) => only == audience,
        Some(Value::Array(all)) if !all.is_empty() && all.iter().all(Value::is_string) => {
            all.iter().any(|one| one == audience)
        }
        _ => return Err(Refusal::Malformed("it has no aud claim")),
    };

    let authority = signer_of(&token, &id, trust)?;
    if !for_audience {
        return Err(Refusal::WrongAudience);
    }

    let (stamp, asserted) = if authority.stamping {
        (read_claim::<Stamp>(claims.stamp)?, read_claim::<Attributes>(claims.attributes)?)
    } else {
        Default::default()
    };
    if asserted.iter().any(|(name, value)| attributes::check_pair(name, value).is_err()) {
        return Err(Refusal::Malformed("its attributes are not valid"));
    }
    let starts = [claims.iat, claims.nbf].into_iter().flatten().map(|start| start as i64);
    let credential = Credential {
        id,
        name: CredentialName::Token(token.fingerprint()),
        stamp,
        asserted,
        not_before: starts.max().map_or(i64::MIN, |start| start.saturating_sub(CLOCK_SKEW_SECONDS)),
        expires_at,
        lifetime: expires_at.saturating_sub(claims.iat.map_or(now.unix(), |issued| issued as i64)),
        profile: Profile::Jwt {
            key_id: authority.key_id.clone(),
            key: authority.key.clone(),
            audience: audience.into(),
            claims: token.payload,
        },
    };
    admit(Arc::new(credential), trust, now)
}

/// The key that signed the token: the one that its `kid` names or, since `kid` is optional, any of its domain's.
fn signer_of<'a>(token: &Unverified<'_>, id: &SpiffeId, trust: &'a Trust) -> Result<&'a JwtAuthority, Refusal> {
    let bundle = &domain_of(id, trust)?.bundle;
    let candidates = match &token.header.kid {
        Some(key_id) => bundle.jwt_authority(key_id).map(std::slice::from_ref).unwrap_or_default(),
        None => bundle.jwt_authorities.as_slice(),
    };
    if candidates.is_empty() {
        return Err(Refusal::UnknownKey(id.trust_domain()));
    }
    if candidates.len() > MAX_KEYS_TRIED {
        return Err(Refusal::Malformed("its header needs a kid, since its domain has more than 4 keys"));
    }
    candidates.iter().find(|one| token.is_signed_by(&one.key)).ok_or(Refusal::Signature)
}

fn read_claim<T: Default + serde::de::DeserializeOwned>(claim: Option<Value>) -> Result<T, Refusal> {
    claim
        .map_or(Ok(T::default()), serde_json::from_value)
        .or(Err(Refusal::Malformed("its stamp or attributes are not valid")))
}
