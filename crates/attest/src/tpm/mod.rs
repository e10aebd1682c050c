//! TPM 2.0. `tpm` names a node by its endorsement key. `tpm_devid`, as in SPIRE, names it by a certificate whose key
//! is in that TPM.

mod credential;
mod device;
mod keys;
mod node;
mod server;

use bonafide_proto::x509pop::Base64;
pub use node::{DevIdFiles, Tpm};
use serde::{Deserialize, Serialize};
pub use server::{Attestor, DevIdOptions, Options};

use crate::Joining;

pub const NAME: &str = "tpm";
pub const DEVID_NAME: &str = "tpm_devid";

/// SPIRE's messages. `tpm` leaves out what concerns the DevID.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Request {
    #[serde(rename = "EKCert")]
    endorsement_certificate: Base64,
    /// Our addition. Intel's TPMs have CAs on the chip, which are published nowhere.
    #[serde(rename = "EKIssuers", skip_serializing_if = "Vec::is_empty")]
    endorsement_issuers: Vec<Base64>,
    #[serde(rename = "EKPub")]
    endorsement_key: Base64,
    #[serde(rename = "AKPub")]
    attestation_key: Base64,
    #[serde(rename = "DevIDCert")]
    devid_chain: Vec<Base64>,
    #[serde(rename = "DevIDPub")]
    devid_key: Base64,
    #[serde(rename = "CertifiedDevID")]
    certification: Base64,
    #[serde(rename = "CertificationSignature")]
    certification_signature: Base64,
}

#[derive(Serialize, Deserialize)]
struct Challenge {
    #[serde(rename = "DevID")]
    to_sign: Base64,
    #[serde(rename = "CredActivation")]
    to_activate: Credential,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Credential {
    credential: Base64,
    secret: Base64,
}

#[derive(Serialize, Deserialize)]
struct Response {
    #[serde(rename = "DevID")]
    signature: Base64,
    #[serde(rename = "CredActivation")]
    activated: Base64,
}

/// What `tpm` answers in place of the activated secret itself.
fn bound_secret(joining: &Joining, secret: &[u8]) -> Vec<u8> {
    joining.bind(secret).into()
}
