//! Node evidence: a [`Source`] gathers it on the node, and a [`Verifier`] checks it on the server.

mod access_token;
mod allowance;
pub mod aws;
pub mod azure;
pub mod chain;
pub mod gcp;
mod pkcs7;
mod quota;
mod source;
pub mod tpm;
mod verifier;
mod web;

pub use allowance::Allowance;
pub use source::{Evidence, Joining, Prover, Source};
pub use verifier::{Attempt, Attested, Challenger, Proof, Verifier};
pub use web::Metadata;

/// Private parsers, for `fuzz/`.
#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use crate::{
        aws::inventory::instance_in,
        azure::{inventory::network_facts, server::unix_time, signer::Signers},
        quota::pause_after,
        web::{Endpoint, cause_in},
    };
}
