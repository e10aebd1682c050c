//! Sparing a token that comes back its signature check.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use bonafide_core::{Now, Peer, Refusal, Trust, verify_jwt};
use hashlink::LruCache;
use parking_lot::Mutex;

const MAX_CACHED_TOKENS: usize = 10_000;
/// A longer token is still accepted, but verified again on each connection.
const MAX_CACHED_TOKEN_BYTES: usize = 4 << 10;

/// A bearer token as it was sent.
#[derive(Clone, Copy)]
pub(super) struct Bearer<'a> {
    /// A keyed hash. It is compared first, so that the time a comparison takes tells nothing of another's token.
    mark: u64,
    text: &'a [u8],
}

/// A token whose signature was good. Each decision judges the rest again.
pub(super) struct Token {
    mark: u64,
    text: Box<[u8]>,
    pub(super) peer: Peer,
}

impl Token {
    pub(super) fn is(&self, sent: Bearer<'_>) -> bool {
        self.mark == sent.mark && *self.text == *sent.text
    }
}

pub(super) struct Tokens {
    hasher: RandomState,
    known: Mutex<LruCache<u64, Arc<Token>>>,
}

impl Default for Tokens {
    fn default() -> Self {
        Self { hasher: RandomState::new(), known: Mutex::new(LruCache::new(MAX_CACHED_TOKENS)) }
    }
}

impl Tokens {
    pub(super) fn bearer<'a>(&self, text: &'a [u8]) -> Bearer<'a> {
        Bearer { mark: self.hasher.hash_one(text), text }
    }

    pub(super) fn verify(
        &self,
        sent: Bearer<'_>,
        audience: &str,
        trust: &Trust,
        now: Now,
    ) -> Result<Arc<Token>, Refusal> {
        let key = self.hasher.hash_one((sent.mark, audience));
        let known = self.known.lock().get(&key).cloned();
        if let Some(token) = known.filter(|token| token.is(sent) && token.peer.audience() == Some(audience)) {
            return Ok(token);
        }
        let text = str::from_utf8(sent.text).or(Err(Refusal::Malformed("a token is ASCII")))?;
        let peer = verify_jwt(text, audience, trust, now)?;
        let token = Arc::new(Token { mark: sent.mark, text: sent.text.into(), peer });
        if text.len() <= MAX_CACHED_TOKEN_BYTES {
            self.known.lock().insert(key, token.clone());
        }
        Ok(token)
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::{
        encoding::AsDer,
        rand::SystemRandom,
        signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
    };
    use bonafide_core::{Bundle, JwtAuthority, PublicKey, jws};
    use bonafide_tls::clock;

    use super::*;

    #[test]
    fn ten_thousand_tokens_of_up_to_4_kib_are_kept() {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        let public = PublicKey::from_spki(key.public_key().as_der().unwrap().as_ref()).unwrap();
        let authority = JwtAuthority { key_id: "k".into(), key: public, expires_at: None, stamping: false };
        let bundle = Arc::new(Bundle { jwt_authorities: vec![authority], ..Bundle::default() });
        let (trust, now) = (Trust::of_bundle("a.test".parse().unwrap(), bundle), clock::now());
        let claims = format!(r#"{{"sub":"spiffe://a.test/web","aud":"api","exp":{}}}"#, now.unix() + 60);
        let padded = |width: usize| {
            let header = jws::encode(r#"{"alg":"ES256","kid":"k"}"#);
            let signed = format!("{header}.{}", jws::encode(format!("{claims:width$}")));
            format!("{signed}.{}", jws::encode(key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
        };
        let (at, past, tokens) = (padded(2980), padded(2981), Tokens::default());
        assert_eq!([at.len(), past.len()], [4096, 4097]);
        let verify = |text: &str| tokens.verify(tokens.bearer(text.as_bytes()), "api", &trust, now).unwrap();
        assert!(!Arc::ptr_eq(&verify(&past), &verify(&past)));

        let first = verify(&at);
        for (others, is_kept) in [(9_999, true), (10_000, false)] {
            for number in 0..others {
                tokens.known.lock().insert(number, first.clone());
            }
            assert_eq!(Arc::ptr_eq(&first, &verify(&at)), is_kept, "{others}");
        }
    }
}
