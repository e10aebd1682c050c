//! The node attestors that this server has, by name.

use std::collections::BTreeMap;

use anyhow::Context;
use bonafide_attest::{Verifier, aws, azure, gcp, tpm};
use bonafide_proto::x509pop::TYPE as X509POP;
use serde::Deserialize;
use tonic::Status;

use super::x509pop;
use crate::options::Settings;

/// The `[attestors]` table. An attestor without a table of its own admits nobody.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttestorOptions {
    /// Admits EC2 instances
    aws_iid: Option<aws::Options>,
    /// Admits Compute Engine instances
    gcp_iit: Option<gcp::Options>,
    /// Admits Azure virtual machines
    azure_imds: Option<azure::Options>,
    /// Admits machines by their TPM's endorsement key
    tpm: Option<tpm::Options>,
    /// Admits machines by a DevID certificate whose key is in their TPM
    tpm_devid: Option<tpm::DevIdOptions>,
    /// Admits the nodes of the Kubernetes cluster of this name, by their agents' projected tokens
    #[serde(default)]
    pub k8s_psat: BTreeMap<String, crate::kubernetes::ClusterOptions>,
}

#[derive(Default)]
pub struct Attestors(BTreeMap<&'static str, Box<dyn Verifier>>);

impl Attestors {
    pub async fn load(settings: &Settings) -> anyhow::Result<Self> {
        let mut attestors = Self::default();
        if let Some(attestor) = x509pop::Attestor::load(&settings.x509pop_ca)? {
            attestors.add(X509POP, attestor);
        }
        let tables = &settings.attestors;
        if let Some(options) = &tables.aws_iid {
            attestors.add(aws::NAME, aws::Attestor::new(options).await.context("[attestors.aws_iid]")?);
        }
        if let Some(options) = &tables.gcp_iit {
            attestors.add(gcp::NAME, gcp::Attestor::new(options).context("[attestors.gcp_iit]")?);
        }
        if let Some(options) = &tables.azure_imds {
            attestors.add(azure::NAME, azure::Attestor::new(options).context("[attestors.azure_imds]")?);
        }
        if let Some(options) = &tables.tpm {
            attestors.add(tpm::NAME, tpm::Attestor::by_endorsement_key(options).context("[attestors.tpm]")?);
        }
        if let Some(options) = &tables.tpm_devid {
            attestors.add(tpm::DEVID_NAME, tpm::Attestor::by_devid(options).context("[attestors.tpm_devid]")?);
        }
        Ok(attestors)
    }

    pub fn add(&mut self, name: &'static str, verifier: impl Verifier + 'static) {
        self.0.insert(name, Box::new(verifier));
    }

    pub fn named(&self, name: &str) -> Result<&dyn Verifier, Status> {
        self.0.get(name).map(Box::as_ref).ok_or_else(|| {
            Status::failed_precondition(if name == X509POP {
                "the server has no --x509pop-ca, so it admits no node by x509pop".into()
            } else {
                format!("could not find node attestor type {:?} in the server's configuration", format!("{name:.64}"))
            })
        })
    }
}
