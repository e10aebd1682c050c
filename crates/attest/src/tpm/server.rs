//! Checks a TPM's evidence.

use std::{collections::HashSet, path::PathBuf};

use anyhow::ensure;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use bonafide_core::{PublicKey, key::Fingerprint, x509};
use bonafide_proto::x509pop::Base64;
use bonafide_tls::clock;
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use tonic::Status;
use tpm2_protocol::data::{TpmsAttest, TpmuAttest};

use super::{
    Challenge, DEVID_NAME, NAME, Request, Response, bound_secret, credential,
    keys::{self, Key, decode},
};
use crate::{
    Attempt, Attested, Proof, Verifier,
    chain::{AnyUsage, Roots, common_name, fingerprint, unverified},
    verifier::{challenge, from_json, unusable},
};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// PEM or DER files of the CAs that directly issued the endorsement certificates
    manufacturer_roots: Vec<PathBuf>,
    /// SHA-256 of the only endorsement keys to admit [default: any of those manufacturers']
    key_hashes: Option<HashSet<Fingerprint>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DevIdOptions {
    /// PEM or DER files of the CAs that directly issued the endorsement certificates
    manufacturer_roots: Vec<PathBuf>,
    /// The roots of the DevID certificates
    devid_roots: Vec<PathBuf>,
}

pub struct Attestor {
    name: &'static str,
    manufacturers: Roots,
    key_hashes: Option<HashSet<Fingerprint>>,
    devid_roots: Option<Roots>,
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(Status::permission_denied(otherwise)) }
}

fn certifies(certificate: &[u8], key: &Key) -> bool {
    let certified = x509::parse(certificate).ok().and_then(|one| PublicKey::from_spki(one.public_key().raw).ok());
    certified.is_some_and(|certified| certified.jwk() == key.public.jwk())
}

impl Attestor {
    pub fn by_endorsement_key(options: &Options) -> anyhow::Result<Self> {
        ensure!(options.key_hashes.as_ref().is_none_or(|hashes| !hashes.is_empty()), "key_hashes is empty");
        let manufacturers = Roots::load(&options.manufacturer_roots, "manufacturer_roots")?;
        Ok(Self { name: NAME, manufacturers, key_hashes: options.key_hashes.clone(), devid_roots: None })
    }

    pub fn by_devid(options: &DevIdOptions) -> anyhow::Result<Self> {
        let manufacturers = Roots::load(&options.manufacturer_roots, "manufacturer_roots")?;
        let devid_roots = Some(Roots::load(&options.devid_roots, "devid_roots")?);
        Ok(Self { name: DEVID_NAME, manufacturers, key_hashes: None, devid_roots })
    }

    fn key(&self, area: &Base64) -> Result<Key, Status> {
        Key::parse(&area.0).ok_or_else(|| unusable(self.name, "a key is RSA or P-256, and is named by SHA-256"))
    }

    fn endorsement_key(&self, request: &Request) -> Result<Key, Status> {
        let (certificate, key) = (&request.endorsement_certificate.0[..], self.key(&request.endorsement_key)?);
        let mut chain = vec![CertificateDer::from(certificate)];
        chain.extend(request.endorsement_issuers.iter().map(|der| CertificateDer::from(der.0.as_slice())));
        // What else a TPM holds is no reason to refuse a certificate that is good by itself.
        let alone = self.manufacturers.verify(&chain[..1], AnyUsage, clock::now());
        alone.or_else(|_| self.manufacturers.verify(&chain, AnyUsage, clock::now())).map_err(|status| {
            Status::new(status.code(), format!("the TPM is not of an allowed manufacturer: {}", status.message()))
        })?;
        require(certifies(certificate, &key), "the endorsement certificate is for another key")?;
        let hash = key.public.fingerprint();
        if self.key_hashes.as_ref().is_some_and(|allowed| !allowed.contains(&hash)) {
            return Err(Status::permission_denied(format!("the endorsement key {hash} is not in the allow-list")));
        }
        Ok(key)
    }

    /// The DevID's key, once it is known to be beside the attestation key, and the selector values of its certificate.
    fn devid(&self, roots: &Roots, request: &Request, attestation_key: &Key) -> Result<(Key, Vec<String>), Status> {
        let chain: Vec<CertificateDer<'_>> = request.devid_chain.iter().map(|der| der.0.as_slice().into()).collect();
        let (issuers, key) = (roots.verify(&chain, AnyUsage, clock::now())?, self.key(&request.devid_key)?);
        require(certifies(&chain[0], &key), "the DevID certificate is for another key than the TPM has certified")?;
        require(key.is_resident(), "the DevID key can exist outside its TPM")?;
        let signature = decode(&request.certification_signature.0).as_ref().and_then(keys::plain).unwrap_or_default();
        let is_signed = attestation_key.verifies(&request.certification.0, &signature);
        require(is_signed, "the certification is not signed by the attestation key")?;
        let statement = decode::<TpmsAttest>(&request.certification.0).map(|statement| statement.attested);
        let is_of_key = matches!(statement, Some(TpmuAttest::Certify(certified)) if certified.name[..] == key.name[..]);
        require(is_of_key, "the certification is not of the DevID key")?;

        let leaf = x509::parse(&chain[0]).map_err(unverified)?;
        let mut values: Vec<_> = issuers.iter().map(|issuer| format!("ca:fingerprint:{issuer}")).collect();
        values.extend(common_name(leaf.subject()).map(|name| format!("subject:cn:{name}")));
        values.extend(common_name(leaf.issuer()).map(|name| format!("issuer:cn:{name}")));
        Ok((key, values))
    }
}

#[tonic::async_trait]
impl Verifier for Attestor {
    async fn verify(&self, attempt: Attempt<'_>) -> Result<Attested, Status> {
        let request: Request = from_json(self.name, attempt.payload)?;
        let (endorsement_key, attestation_key) = (self.endorsement_key(&request)?, self.key(&request.attestation_key)?);
        require(attestation_key.can_attest(), "the attestation key is not a restricted signing key of its TPM")?;
        let devid = self.devid_roots.as_ref().map(|roots| self.devid(roots, &request, &attestation_key)).transpose()?;

        let (secret, to_activate) = credential::make(&endorsement_key, &attestation_key.name)
            .map_err(|_| unusable(self.name, "the endorsement key is not an RSA key with AES-128 or AES-256"))?;
        let to_sign = challenge()?.into_bytes();
        let asked = serde_json::to_vec(&Challenge { to_sign: Base64(to_sign.clone()), to_activate });
        let answer = attempt.node.ask(asked.map_err(|error| Status::internal(error.to_string()))?).await?;
        let Response { signature, activated } = from_json(self.name, &answer)?;
        let expected = if devid.is_some() { secret.to_vec() } else { bound_secret(&attempt.joining, &secret) };
        require(verify_slices_are_equal(&activated.0, &expected).is_ok(), "credential activation failed")?;

        let (segment, values) = match devid {
            Some((key, values)) => {
                require(key.verifies(&to_sign, &signature.0), "the DevID key's signature is wrong")?;
                (fingerprint(&request.devid_chain[0].0), values)
            }
            // Anybody can buy a TPM, so no selector names just its manufacturer.
            None => {
                let hash = endorsement_key.public.fingerprint();
                (hash.to_string(), vec![format!("pub_hash:{hash}")])
            }
        };
        Attested::new(self.name, &attempt.joining.domain, &[&segment], values, Proof::Fresh)
    }
}
