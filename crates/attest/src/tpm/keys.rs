//! A TPM's keys and signatures, as it writes them.

use aws_lc_rs::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use bonafide_core::{PublicKey, jws, key::Jwk};
use tpm2_protocol::{
    TpmMarshal, TpmResult, TpmUnmarshal, TpmWriter,
    data::{
        TpmAlgId, TpmEccCurve, TpmaObject, TpmtPublic, TpmtSignature, TpmuPublicId, TpmuPublicParms, TpmuSignature,
        TpmuSymKeyBits,
    },
};

/// No command, answer or structure is larger.
pub const MAX_BYTES: usize = 4096;

pub fn encode(value: &impl TpmMarshal) -> TpmResult<Vec<u8>> {
    let mut buffer = [0; MAX_BYTES];
    let mut writer = TpmWriter::new(&mut buffer);
    value.marshal(&mut writer)?;
    Ok(writer.as_bytes().into())
}

pub fn decode<T: TpmUnmarshal>(bytes: &[u8]) -> Option<T> {
    T::unmarshal(bytes).ok().filter(|(_, rest)| rest.is_empty()).map(|(value, _)| value)
}

pub struct Key {
    pub public: PublicKey,
    pub attributes: TpmaObject,
    /// A digest of everything about the key, by which the TPM refers to it.
    pub name: Vec<u8>,
    /// Of the AES key with which an RSA storage key protects what it holds.
    pub aes_bits: Option<u16>,
}

impl Key {
    /// Takes RSA and P-256 keys that are named by SHA-256.
    pub fn parse(area: &[u8]) -> Option<Self> {
        let parsed = decode::<TpmtPublic>(area).filter(|parsed| parsed.name_alg == TpmAlgId::Sha256)?;
        let jwk = match (&parsed.parameters, &parsed.unique) {
            (TpmuPublicParms::Rsa(parameters), TpmuPublicId::Rsa(modulus)) => {
                let exponent = Some(parameters.exponent.value()).filter(|given| *given != 0).unwrap_or(65_537);
                let exponent: Vec<_> = exponent.to_be_bytes().into_iter().skip_while(|byte| *byte == 0).collect();
                Jwk { kty: "RSA".into(), n: jws::encode(modulus), e: jws::encode(exponent), ..Jwk::default() }
            }
            (TpmuPublicParms::Ecc(parameters), TpmuPublicId::Ecc(point))
                if parameters.curve_id == TpmEccCurve::NistP256 =>
            {
                let [x, y] = [&point.x, &point.y]
                    .map(|number| jws::encode([&vec![0; 32usize.saturating_sub(number.len())], &number[..]].concat()));
                Jwk { kty: "EC".into(), crv: "P-256".into(), x, y, ..Jwk::default() }
            }
            _ => return None,
        };
        let name = [&TpmAlgId::Sha256.value().to_be_bytes()[..], &bonafide_core::sha256(area)].concat();
        let aes_bits = match &parsed.parameters {
            TpmuPublicParms::Rsa(parameters) => match &parameters.symmetric.key_bits {
                TpmuSymKeyBits::Aes(bits) => Some(bits.value()),
                _ => None,
            },
            _ => None,
        };
        Some(Self { public: PublicKey::from_jwk(&jwk).ok()?, attributes: parsed.object_attributes, name, aes_bits })
    }

    /// Whether it was made in its TPM, and can never leave it.
    pub fn is_resident(&self) -> bool {
        self.attributes.contains(TpmaObject::FIXED_TPM | TpmaObject::FIXED_PARENT | TpmaObject::SENSITIVE_DATA_ORIGIN)
    }

    /// Whether the TPM lets it sign only such statements about keys as the TPM itself has made.
    pub fn can_attest(&self) -> bool {
        self.is_resident() && self.attributes.contains(TpmaObject::RESTRICTED | TpmaObject::SIGN_ENCRYPT)
    }

    /// `signature` is over SHA-256, in the form that [`plain`] gives.
    pub fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        let algorithm: &'static dyn VerificationAlgorithm = match self.public.algorithm() {
            "RS256" => &signature::RSA_PKCS1_2048_8192_SHA256,
            _ => &signature::ECDSA_P256_SHA256_ASN1,
        };
        UnparsedPublicKey::new(algorithm, self.public.spki()).verify(message, signature).is_ok()
    }
}

/// The signature as a certificate would hold it.
pub fn plain(signature: &TpmtSignature) -> Option<Vec<u8>> {
    match &signature.signature {
        TpmuSignature::Rsassa(rsa) => Some(rsa.sig.to_vec()),
        TpmuSignature::Ecdsa(ecdsa) => Some(yasna::construct_der(|writer| {
            writer.write_sequence(|writer| {
                writer.next().write_bigint_bytes(&ecdsa.signature_r, true);
                writer.next().write_bigint_bytes(&ecdsa.signature_s, true);
            });
        })),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_key_has_another_name_or_is_refused() {
        let mut area = crate::tpm::device::endorsement_template().unwrap();
        area.unique = TpmuPublicId::Rsa([0xc5; 256][..].try_into().unwrap());
        let (good, mut rng) = (encode(&area).unwrap(), fastrand::Rng::with_seed(3));
        let key = Key::parse(&good).unwrap();
        assert!(key.is_resident() && !key.can_attest());
        for _ in 0..1000 {
            let mut bad = good.clone();
            bad[rng.usize(..64)] ^= rng.u8(1..);
            assert!(Key::parse(&bad).is_none_or(|other| other.name != key.name));
            assert!(Key::parse(&good[..rng.usize(..good.len())]).is_none());
        }
    }
}
