//! The node's half of `x509pop`.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use aws_lc_rs::{
    rand::SystemRandom,
    signature::{self, EcdsaKeyPair, RsaKeyPair},
};
use bonafide_attest::{Evidence, Joining, Prover, Source};
use bonafide_core::pem;
use bonafide_proto::x509pop::{self, Base64, Challenge, EcdsaResponse, Payload, Response, RsaResponse};
use bonafide_runtime::files;

use crate::connect::nonce;

/// PEM files with a certificate that the node already has, leaf first, and its key.
#[derive(Debug, Clone)]
pub struct X509Pop {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

enum ProofKey {
    Rsa(RsaKeyPair),
    Ecdsa(EcdsaKeyPair),
}

impl X509Pop {
    /// The files are read each time, since something else renews them.
    fn read(&self) -> anyhow::Result<Evidence> {
        let chain = files::read_certificates(&self.certificate)?;
        let unusable = || format!("can't use {}", self.key.display());
        let der = pem::private_key(&files::read(&self.key)?).with_context(unusable)?;
        let key = ProofKey::parse(der.secret_der()).with_context(unusable)?;
        let payload = Payload { certificates: chain.iter().map(|der| Base64(der.to_vec())).collect() };
        Ok(Evidence { payload: serde_json::to_vec(&payload)?, prover: Some(Box::new(key)) })
    }
}

impl ProofKey {
    fn parse(der: &[u8]) -> anyhow::Result<Self> {
        let curves = [&signature::ECDSA_P256_SHA256_FIXED_SIGNING, &signature::ECDSA_P521_SHA256_FIXED_SIGNING];
        let ecdsa = curves.into_iter().find_map(|curve| EcdsaKeyPair::from_private_key_der(curve, der).ok());
        let rsa = || RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der)).ok();
        ecdsa.map(Self::Ecdsa).or_else(|| rsa().map(Self::Rsa)).context(
            "x509pop signs with SHA-256, which takes an ECDSA key on P-256 or P-521 (not P-384), \
             or an RSA key of 2048 to 8192 bits",
        )
    }

    fn sign(&self, challenge: &[u8]) -> anyhow::Result<Vec<u8>> {
        let challenge: Challenge = serde_json::from_slice(challenge).context("the server's challenge is malformed")?;
        let (ours, random) = (nonce()?, SystemRandom::new());
        let message = |theirs: x509pop::Nonce| {
            x509pop::signed_message(&theirs.nonce.0, &ours).context("the server's nonce has the wrong length")
        };
        let (nonce, failed) = (Base64(ours.into()), |_| anyhow!("the x509pop key failed to sign"));
        let mut response = Response::default();
        match (self, challenge) {
            (Self::Rsa(key), Challenge { rsa_signature: Some(theirs), .. }) => {
                let mut signed = vec![0; key.public_modulus_len()];
                key.sign(&signature::RSA_PSS_SHA256, &random, &message(theirs)?, &mut signed).map_err(failed)?;
                response.rsa_signature = Some(RsaResponse { nonce, signature: Base64(signed) });
            }
            (Self::Ecdsa(key), Challenge { ecdsa_signature: Some(theirs), .. }) => {
                let signed = key.sign(&random, &message(theirs)?).map_err(failed)?;
                let (r, s) = signed.as_ref().split_at(signed.as_ref().len() / 2);
                response.ecdsa_signature = Some(EcdsaResponse { nonce, r: Base64(r.into()), s: Base64(s.into()) });
            }
            _ => bail!("the x509pop key is not the certificate's key"),
        }
        Ok(serde_json::to_vec(&response)?)
    }
}

#[tonic::async_trait]
impl Source for X509Pop {
    fn name(&self) -> &'static str {
        x509pop::TYPE
    }

    fn check(&self) -> anyhow::Result<()> {
        self.read().map(drop)
    }

    fn is_worth_retrying(&self) -> bool {
        false
    }

    async fn gather(&self, _: Joining) -> anyhow::Result<Evidence> {
        self.read()
    }
}

#[tonic::async_trait]
impl Prover for ProofKey {
    async fn answer(&mut self, challenge: &[u8]) -> anyhow::Result<Vec<u8>> {
        self.sign(challenge)
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::{encoding::AsDer, signature::KeyPair};

    use super::*;

    #[test]
    fn an_ecdsa_proof_covers_both_nonces_whatever_form_the_key_has() {
        let pair = EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        let sec1 = pair.private_key().as_der().unwrap();
        let theirs = x509pop::Nonce { nonce: Base64(vec![7; 32]) };
        let challenge = serde_json::to_vec(&Challenge { ecdsa_signature: Some(theirs), rsa_signature: None }).unwrap();
        for der in [pair.to_pkcs8v1().unwrap().as_ref(), sec1.as_ref()] {
            let answer = ProofKey::parse(der).unwrap().sign(&challenge).unwrap();
            let proof = serde_json::from_slice::<Response>(&answer).unwrap().ecdsa_signature.unwrap();
            let message = x509pop::signed_message(&[7; 32], &proof.nonce.0).unwrap();
            let key = signature::UnparsedPublicKey::new(&signature::ECDSA_P256_SHA256_FIXED, pair.public_key());
            assert_eq!(key.verify(&message, &[proof.r.0, proof.s.0].concat()), Ok(()));
        }
    }

    #[test]
    fn a_curve_that_cannot_sign_with_sha256_is_named() {
        let pair = EcdsaKeyPair::generate(&signature::ECDSA_P384_SHA384_FIXED_SIGNING).unwrap();
        let error = ProofKey::parse(pair.to_pkcs8v1().unwrap().as_ref()).err().unwrap();
        assert!(error.to_string().contains("not P-384"));
    }
}
