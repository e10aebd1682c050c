//! The key files that a cluster has before it is adopted.

use std::path::Path;

use anyhow::{Context, ensure};
use bonafide_core::{
    PublicKey,
    pem::{PemError, private_key, tidy},
};
use bonafide_keys::Zeroizing;
use bonafide_runtime::files;

use crate::key::TokenKey;

pub struct Imported {
    pub public: PublicKey,
    pub private: Option<Zeroizing<Vec<u8>>>,
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Imported>> {
    parse(&Zeroizing::new(files::read(path)?)).with_context(|| format!("can't import {}", path.display()))
}

/// Takes what `--service-account-key-file` takes: any number of private keys, public keys and certificates.
fn parse(text: &[u8]) -> anyhow::Result<Vec<Imported>> {
    ensure!(private_key(text).err() != Some(PemError::Encrypted), PemError::Encrypted);
    let text = Zeroizing::new(tidy(text)?);
    let blocks = pem::parse_many(&*text).ok().context("a PEM block in it is damaged")?;
    let keys = blocks.into_iter().filter(|block| block.tag() != "EC PARAMETERS").map(|block| {
        from_der(Zeroizing::new(block.into_contents())).context(
            "each PEM block must be an unencrypted key or a certificate: RSA of 2048 to 8192 bits, \
             or ECDSA on P-256, P-384 or P-521",
        )
    });
    let keys = keys.collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(!keys.is_empty(), "it holds no PEM key");
    Ok(keys)
}

fn from_der(der: Zeroizing<Vec<u8>>) -> Option<Imported> {
    if let Some(key) = TokenKey::parse(&der) {
        return Some(Imported { public: key.public, private: Some(der) });
    }
    let certified = || PublicKey::from_spki(x509_parser::parse_x509_certificate(&der).ok()?.1.public_key().raw).ok();
    Some(Imported { public: PublicKey::from_spki(&der).ok().or_else(certified)?, private: None })
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::{
        encoding::AsDer,
        signature::{self, EcdsaKeyPair},
    };
    use bonafide_core::{jws, pem::encode};

    use super::*;

    #[test]
    fn every_curve_signs_at_a_fixed_width_however_its_file_was_saved() {
        for (curve, algorithm, width) in [
            (&signature::ECDSA_P256_SHA256_FIXED_SIGNING, "ES256", 64),
            (&signature::ECDSA_P384_SHA384_FIXED_SIGNING, "ES384", 96),
            (&signature::ECDSA_P521_SHA512_FIXED_SIGNING, "ES512", 132),
        ] {
            let sec1 = EcdsaKeyPair::generate(curve).unwrap().private_key().as_der().unwrap();
            let clean = encode("EC PARAMETERS", [[6, 0]]) + &encode("EC PRIVATE KEY", [sec1.as_ref()]);
            let saved = format!("\u{feff}the key\r\n{}\r\n", clean.replace('\n', "\r\n"));
            let [imported] = &parse(saved.as_bytes()).unwrap()[..] else { panic!("not one key") };
            let key = TokenKey::parse(imported.private.as_ref().unwrap()).unwrap();
            let token = format!("{}.e30.{}", key.header, key.sign("e30").unwrap());
            let parsed = jws::Unverified::parse(&token).unwrap();
            assert!(parsed.header.alg == algorithm && parsed.is_signed_by(&imported.public));
            assert_eq!(jws::decode(token.rsplit('.').next().unwrap()).unwrap().len(), width);
        }
    }

    #[test]
    fn a_damaged_file_is_refused_without_being_quoted() {
        let clean = encode("PRIVATE KEY", [TokenKey::generate("ES256").unwrap()]).into_bytes();
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..300 {
            let mut text = clean.clone();
            text[random.usize(..clean.len())] = random.u8(..);
            text.truncate(random.usize(clean.len() / 2..clean.len() * 2));
            let error = parse(&text).err().map(|error| format!("{error:#}")).unwrap_or_default();
            assert!(!error.contains("MIG"), "{error}");
        }
        assert!(parse(b"nothing").err().unwrap().to_string().contains("no PEM key"));
    }
}
