//! What a Bonafide authority signs: certificates, CRLs, tokens and statements. No I/O and no clock.

mod key;
mod request;
pub mod rotation;
mod token;
pub mod upstream;
mod x509;

pub use key::{Form, KeyType, MemoryKey, SigningKey};
pub use request::{Request, RequestError, SubjectKey};
pub use token::{Claims, ContinuityKey, JwtIssuer, key_id};
pub use x509::{Certificate, ORGANIZATION, Svid, X509Issuer};

#[derive(Debug, thiserror::Error)]
pub enum SignError {
    #[error("the signing key is not usable")]
    Key,
    #[error("the device that holds the signing key does not sign")]
    Device,
    #[error("the signing certificate is not valid")]
    Certificate,
    #[error("the signing certificate's subject has a \"?\" in a PrintableString, or an attribute of an unusable type")]
    Subject,
    #[error("the signing certificate has expired")]
    Expired,
    #[error("a time lies outside the years that a certificate can state")]
    Time,
    #[error("can't encode what is to be signed: {0}")]
    Encode(String),
}

impl From<rcgen::Error> for SignError {
    fn from(error: rcgen::Error) -> Self {
        if error == rcgen::Error::RemoteKeyError { Self::Device } else { Self::Encode(error.to_string()) }
    }
}

impl From<serde_json::Error> for SignError {
    fn from(error: serde_json::Error) -> Self {
        Self::Encode(error.to_string())
    }
}

fn random<const N: usize>() -> Result<[u8; N], SignError> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).or(Err(SignError::Key))?;
    Ok(bytes)
}
