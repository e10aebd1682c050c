//! `TPM2_MakeCredential` (TPM 2.0 Library, part 1, "Credential Protection"), for an RSA endorsement key with SHA-256
//! and AES.

use aws_lc_rs::{
    cipher::{AES_128, AES_256, EncryptingKey, EncryptionContext, UnboundCipherKey},
    error::Unspecified,
    hmac,
    kdf::{KbkdfCtrHmacAlgorithmId, get_kbkdf_ctr_hmac_algorithm, kbkdf_ctr_hmac},
    rand,
    rsa::{OAEP_SHA256_MGF1SHA256, OaepPublicEncryptingKey, PublicEncryptingKey},
};
use bonafide_proto::x509pop::Base64;

use super::{Credential, keys::Key};

fn with_size(bytes: &[u8]) -> Result<Vec<u8>, Unspecified> {
    Ok([&u16::try_from(bytes.len()).or(Err(Unspecified))?.to_be_bytes(), bytes].concat())
}

/// The specification's KDFa. Its labels end with a zero byte.
fn derive<const N: usize>(seed: &[u8], label: &[u8], context: &[u8]) -> Result<[u8; N], Unspecified> {
    let (algorithm, mut key) = (get_kbkdf_ctr_hmac_algorithm(KbkdfCtrHmacAlgorithmId::Sha256), [0; N]);
    let bits = u32::try_from(N * 8).or(Err(Unspecified))?.to_be_bytes();
    kbkdf_ctr_hmac(algorithm.ok_or(Unspecified)?, seed, &[label, context, &bits].concat(), &mut key)?;
    Ok(key)
}

/// A new secret, and the credential that yields it only in a TPM that holds both the endorsement key and the key
/// called `name`.
pub fn make(endorsement_key: &Key, name: &[u8]) -> Result<([u8; 32], Credential), Unspecified> {
    let (mut secret, mut seed) = ([0; 32], [0; 32]);
    rand::fill(&mut secret)?;
    rand::fill(&mut seed)?;
    let key = OaepPublicEncryptingKey::new(PublicEncryptingKey::from_der(endorsement_key.public.spki())?)?;
    let mut sealed_seed = vec![0; key.ciphertext_size()];
    key.encrypt(&OAEP_SHA256_MGF1SHA256, &seed, &mut sealed_seed, Some(b"IDENTITY\0"))?;

    let mut encrypted = with_size(&secret)?;
    let cipher = EncryptingKey::cfb128(match endorsement_key.aes_bits {
        Some(128) => UnboundCipherKey::new(&AES_128, &derive::<16>(&seed, b"STORAGE\0", name)?)?,
        Some(256) => UnboundCipherKey::new(&AES_256, &derive::<32>(&seed, b"STORAGE\0", name)?)?,
        _ => return Err(Unspecified),
    })?;
    cipher.less_safe_encrypt(&mut encrypted, EncryptionContext::Iv128([0; 16].into()))?;
    let integrity_key = hmac::Key::new(hmac::HMAC_SHA256, &derive::<32>(&seed, b"INTEGRITY\0", &[])?);
    let integrity = hmac::sign(&integrity_key, &[&encrypted, name].concat());
    let credential = Base64([with_size(integrity.as_ref())?, encrypted].concat());
    Ok((secret, Credential { credential, secret: Base64(sealed_seed) }))
}
