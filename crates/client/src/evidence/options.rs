//! Which evidence a node brings in place of a token.

use std::{path::PathBuf, sync::Arc};

use anyhow::bail;
use bonafide_attest::{Metadata, Source, aws, azure, gcp, tpm};
use bonafide_runtime::{
    config::{Usage, required},
    fill_from,
};
use serde::Deserialize;

use super::x509pop::X509Pop;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Attestor {
    AwsIid,
    GcpIit,
    AzureImds,
    Tpm,
    TpmDevid,
    X509pop,
    K8sPsat,
}

/// The `[node]` table of a configuration file, and its flags.
#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EvidenceOptions {
    /// Join by this attestor's evidence, with an invite that holds no token
    #[arg(long = "node-attestor", value_name = "NAME")]
    pub attestor: Option<Attestor>,
    /// The cloud's metadata service [default: http://169.254.169.254]
    #[arg(long, value_name = "URL")]
    pub metadata_url: Option<String>,
    /// The TPM's device, or an emulator's Unix socket [default: /dev/tpmrm0]
    #[arg(long, value_name = "PATH")]
    pub tpm_device: Option<PathBuf>,
    /// The PEM chain for tpm_devid
    #[arg(long, value_name = "FILE")]
    pub tpm_devid_cert: Option<PathBuf>,
    /// The public part of that certificate's TPM key
    #[arg(long, value_name = "FILE")]
    pub tpm_devid_pub: Option<PathBuf>,
    /// The private part of that key, as the TPM wrapped it
    #[arg(long, value_name = "FILE")]
    pub tpm_devid_priv: Option<PathBuf>,
    /// The password of the DevID key
    #[arg(skip)]
    pub tpm_devid_password_file: Option<PathBuf>,
    /// The password of the TPM's owner hierarchy
    #[arg(skip)]
    pub tpm_owner_password_file: Option<PathBuf>,
    /// The password of the TPM's endorsement hierarchy
    #[arg(skip)]
    pub tpm_endorsement_password_file: Option<PathBuf>,
    /// Join by proving this PEM certificate chain, in place of a token
    #[arg(long, value_name = "FILE")]
    pub x509pop_cert: Option<PathBuf>,
    /// The PEM key of --x509pop-cert
    #[arg(long, value_name = "FILE")]
    pub x509pop_key: Option<PathBuf>,
    /// For k8s_psat: this cluster's name in the server's configuration
    #[arg(long, value_name = "NAME")]
    pub k8s_cluster: Option<String>,
    /// For k8s_psat: the pod's projected token [default: /var/run/secrets/tokens/bonafide-agent]
    #[arg(long, value_name = "FILE")]
    pub k8s_token: Option<PathBuf>,
}

impl EvidenceOptions {
    pub fn or(mut self, file: Self) -> Self {
        fill_from!(self, file: attestor, x509pop_cert, x509pop_key);
        fill_from!(self, file: metadata_url, tpm_device, tpm_devid_cert, tpm_devid_pub, tpm_devid_priv);
        fill_from!(self, file: tpm_devid_password_file, tpm_owner_password_file, tpm_endorsement_password_file);
        fill_from!(self, file: k8s_cluster, k8s_token);
        self
    }

    fn tpm(&self, devid: Option<tpm::DevIdFiles>) -> tpm::Tpm {
        let device = self.tpm_device.clone().unwrap_or_else(|| "/dev/tpmrm0".into());
        tpm::Tpm { device, endorsement_password_file: self.tpm_endorsement_password_file.clone(), devid }
    }

    fn devid(&self) -> anyhow::Result<tpm::DevIdFiles> {
        Ok(tpm::DevIdFiles {
            certificate: required(self.tpm_devid_cert.clone(), "tpm-devid-cert")?,
            public: required(self.tpm_devid_pub.clone(), "tpm-devid-pub")?,
            private: required(self.tpm_devid_priv.clone(), "tpm-devid-priv")?,
            password_file: self.tpm_devid_password_file.clone(),
            owner_password_file: self.tpm_owner_password_file.clone(),
        })
    }

    pub fn source(&self) -> anyhow::Result<Option<Arc<dyn Source>>> {
        let has_x509pop_file = self.x509pop_cert.is_some() || self.x509pop_key.is_some();
        let Some(attestor) = self.attestor.or(has_x509pop_file.then_some(Attestor::X509pop)) else { return Ok(None) };
        if has_x509pop_file && attestor != Attestor::X509pop {
            bail!(Usage("--x509pop-cert and --x509pop-key don't go with another --node-attestor".into()));
        }
        let metadata = || Metadata::at(self.metadata_url.as_deref());
        Ok(Some(match attestor {
            Attestor::AwsIid => Arc::new(aws::Instance(metadata()?)),
            Attestor::GcpIit => Arc::new(gcp::Instance(metadata()?)),
            Attestor::AzureImds => Arc::new(azure::Machine(metadata()?)),
            Attestor::Tpm => Arc::new(self.tpm(None)),
            Attestor::TpmDevid => Arc::new(self.tpm(Some(self.devid()?))),
            Attestor::K8sPsat => Arc::new(super::psat::Psat {
                cluster: bonafide_runtime::config::required(self.k8s_cluster.clone(), "k8s-cluster")?,
                token: self.k8s_token.clone().unwrap_or(super::psat::DEFAULT_TOKEN.into()),
            }),
            Attestor::X509pop => match (self.x509pop_cert.clone(), self.x509pop_key.clone()) {
                (Some(certificate), Some(key)) => Arc::new(X509Pop { certificate, key }),
                _ => bail!(Usage("--x509pop-cert and --x509pop-key go together".into())),
            },
        }))
    }
}
