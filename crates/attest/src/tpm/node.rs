//! Gathers a TPM's evidence, and has it answer the challenge.

use std::path::PathBuf;

use anyhow::Context;
use bonafide_proto::x509pop::Base64;
use bonafide_runtime::files;
use tokio::task::spawn_blocking;
use tpm2_protocol::data::{Tpm2bPrivate, Tpm2bPublic, TpmtPublic};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{
    Challenge, DEVID_NAME, NAME, Request, Response, bound_secret,
    device::{Device, Loaded},
    keys::{self, decode},
};
use crate::{Evidence, Joining, Prover, Source};

#[derive(Clone)]
pub struct Tpm {
    pub device: PathBuf,
    pub endorsement_password_file: Option<PathBuf>,
    /// With these it is `tpm_devid`.
    pub devid: Option<DevIdFiles>,
}

#[derive(Clone)]
pub struct DevIdFiles {
    pub certificate: PathBuf,
    pub public: PathBuf,
    pub private: PathBuf,
    pub password_file: Option<PathBuf>,
    pub owner_password_file: Option<PathBuf>,
}

struct Session {
    device: Device,
    endorsement_key: Loaded,
    attestation_key: Loaded,
    /// With its password.
    devid: Option<(Loaded, Vec<u8>)>,
    joining: Joining,
}

fn password(file: &Option<PathBuf>) -> anyhow::Result<Vec<u8>> {
    let text = file.as_deref().map(files::read_text).transpose()?.unwrap_or_default();
    Ok(text.trim_end_matches(['\r', '\n']).into())
}

/// Whatever follows the last one is padding.
fn certificates(mut stored: &[u8]) -> Vec<Base64> {
    let mut found = Vec::new();
    while let Ok((rest, _)) = X509Certificate::from_der(stored) {
        found.push(Base64(stored[..stored.len() - rest.len()].into()));
        stored = rest;
    }
    found
}

impl DevIdFiles {
    /// SPIRE's key files are bare, and those of tpm2-tools begin with their size.
    fn read(&self) -> anyhow::Result<(Vec<Base64>, TpmtPublic, Vec<u8>)> {
        let chain = files::read_certificates(&self.certificate)?;
        let (public, private) = (files::read(&self.public)?, files::read(&self.private)?);
        let public = decode(&public).or_else(|| decode::<Tpm2bPublic>(&public).map(|sized| sized.inner));
        let public = public.with_context(|| format!("{} is not a TPM key's public area", self.public.display()))?;
        let private = decode::<Tpm2bPrivate>(&private).map_or(private, |sized| sized.to_vec());
        Ok((chain.iter().map(|der| Base64(der.to_vec())).collect(), public, private))
    }
}

impl Tpm {
    fn open(&self, joining: Joining) -> anyhow::Result<Evidence> {
        let (mut device, mut request) = (Device::open(&self.device)?, Request::default());
        device.endorsement_password = password(&self.endorsement_password_file)?;
        let certificate = certificates(&device.endorsement_certificate()?).into_iter().next();
        request.endorsement_certificate = certificate.context("the endorsement certificate is malformed")?;
        request.endorsement_issuers = certificates(&device.endorsement_issuers());

        let attestation_key = device.attestation_key()?;
        let mut devid = None;
        if let Some(files) = &self.devid {
            let ((chain, public, private), secret) = (files.read()?, password(&files.password_file)?);
            let key = device.load(public, &private, &password(&files.owner_password_file)?)?;
            (request.certification.0, request.certification_signature.0) =
                device.certify(&key, &secret, &attestation_key)?;
            (request.devid_chain, request.devid_key.0) = (chain, key.area.clone());
            devid = Some((key, secret));
        }
        let endorsement_key = device.endorsement_key()?;
        request.endorsement_key.0 = endorsement_key.area.clone();
        request.attestation_key.0 = attestation_key.area.clone();
        let session = Session { device, endorsement_key, attestation_key, devid, joining };
        Ok(Evidence { payload: serde_json::to_vec(&request)?, prover: Some(Box::new(Some(session))) })
    }
}

impl Session {
    fn answer(mut self, challenge: &Challenge) -> anyhow::Result<Response> {
        let secret = self.device.activate(&self.attestation_key, &self.endorsement_key, &challenge.to_activate)?;
        let Some((key, password)) = &self.devid else {
            return Ok(Response {
                signature: Base64::default(),
                activated: Base64(bound_secret(&self.joining, &secret)),
            });
        };
        let signature = keys::plain(&self.device.sign(key, password, &challenge.to_sign.0)?);
        let signature = signature.context("a DevID key signs with RSASSA or ECDSA")?;
        Ok(Response { signature: Base64(signature), activated: Base64(secret) })
    }
}

#[tonic::async_trait]
impl Source for Tpm {
    fn name(&self) -> &'static str {
        if self.devid.is_some() { DEVID_NAME } else { NAME }
    }

    fn check(&self) -> anyhow::Result<()> {
        self.devid.as_ref().map(DevIdFiles::read).transpose()?;
        Device::open(&self.device).map(drop)
    }

    /// Trying a wrong password again and again would lock the TPM.
    fn is_worth_retrying(&self) -> bool {
        false
    }

    async fn gather(&self, joining: Joining) -> anyhow::Result<Evidence> {
        let tpm = self.clone();
        spawn_blocking(move || tpm.open(joining)).await?
    }
}

#[tonic::async_trait]
impl Prover for Option<Session> {
    async fn answer(&mut self, challenge: &[u8]) -> anyhow::Result<Vec<u8>> {
        let challenge = serde_json::from_slice(challenge).context("the server's challenge is malformed")?;
        let session = self.take().context("the server sent a second challenge")?;
        Ok(serde_json::to_vec(&spawn_blocking(move || session.answer(&challenge)).await??)?)
    }
}
