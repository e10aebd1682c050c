//! Wrapping a key-encryption key with AES-GCM, under a key that never leaves the token.

use anyhow::{Context, anyhow};
use cryptoki::{
    mechanism::{Mechanism, aead::GcmParams},
    object::{Attribute, KeyType, ObjectClass},
};
use zeroize::Zeroizing;

use super::Token;

const NONCE_BYTES: usize = 12;
const TAG_BITS: std::ffi::c_ulong = 128;

fn named(label: &str) -> Vec<Attribute> {
    vec![Attribute::Class(ObjectClass::SECRET_KEY), Attribute::KeyType(KeyType::AES), Attribute::Label(label.into())]
}

/// The nonce, and then what `encrypt` made with it. Some modules write their own nonce over ours, and CloudHSM's does
/// so only over zeros.
fn with_nonce(encrypt: impl Fn(&mut [u8]) -> anyhow::Result<Vec<u8>>) -> anyhow::Result<Vec<u8>> {
    let mut nonce = bonafide_runtime::random::<NONCE_BYTES>()?;
    let encrypted = encrypt(&mut nonce[..]).or_else(|refusal| {
        nonce = [0; NONCE_BYTES];
        // A module that left the zeros would use them each time.
        encrypt(&mut nonce[..]).ok().filter(|_| nonce != [0; NONCE_BYTES]).ok_or(refusal)
    })?;
    Ok([&nonce[..], &encrypted].concat())
}

impl Token {
    /// Makes the AES key if there is none with this label.
    pub(crate) fn wrap(&self, label: String, domain: String, plain: Zeroizing<String>) -> anyhow::Result<Vec<u8>> {
        self.call_anew(move |session| {
            let key = match session.find_objects(&named(&label))?.first() {
                Some(key) => *key,
                None => {
                    let guarded = [
                        Attribute::Token,
                        Attribute::Private,
                        Attribute::Sensitive,
                        Attribute::Encrypt,
                        Attribute::Decrypt,
                    ];
                    let mut template = named(&label);
                    template.extend(guarded.map(|attribute| attribute(true)));
                    // Tokens may allow these by default, and a key that both wraps and decrypts exposes other keys.
                    let denied = [Attribute::Extractable, Attribute::Wrap, Attribute::Unwrap];
                    template.extend(denied.map(|attribute| attribute(false)));
                    template.push(Attribute::ValueLen(32.into()));
                    session.generate_key(&Mechanism::AesKeyGen, &template)?
                }
            };
            with_nonce(|nonce| {
                let mechanism = Mechanism::AesGcm(GcmParams::new(nonce, domain.as_bytes(), TAG_BITS.into())?);
                Ok(session.encrypt(&mechanism, key, plain.as_bytes())?)
            })
        })
    }

    pub(crate) fn unwrap(&self, label: String, domain: String, wrapped: Vec<u8>) -> anyhow::Result<Zeroizing<Vec<u8>>> {
        self.call_anew(move |session| {
            let (nonce, encrypted) = wrapped.split_first_chunk::<NONCE_BYTES>().context("it is damaged")?;
            let mut failure = anyhow!("the token has no AES key labelled {label:?}");
            // Replicas that first started together may each have made one.
            for key in session.find_objects(&named(&label))? {
                let mut nonce = *nonce;
                let mechanism = Mechanism::AesGcm(GcmParams::new(&mut nonce, domain.as_bytes(), TAG_BITS.into())?);
                match session.decrypt(&mechanism, key, encrypted) {
                    Ok(plain) => return Ok(Zeroizing::new(plain)),
                    Err(error) => failure = anyhow!(error).context("that key does not open it"),
                }
            }
            Err(failure)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_may_insist_on_its_own_nonce_but_never_on_zeros() {
        let wrapped = |chosen: u8| {
            with_nonce(|nonce| {
                anyhow::ensure!(nonce.iter().all(|byte| *byte == 0), "the nonce is not blank");
                nonce.fill(chosen);
                Ok(vec![chosen])
            })
        };
        assert_eq!(wrapped(7).unwrap(), [7; NONCE_BYTES + 1]);
        assert_eq!(wrapped(0).unwrap_err().to_string(), "the nonce is not blank");
    }
}
