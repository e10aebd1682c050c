//! `aws_iid`: the identity document that AWS signs for an EC2 instance.
//!
//! That document never changes, and SPIRE's agent sends nothing else. Ours also signs a call to STS over the server's
//! challenge, with the credentials that EC2 gives to that one instance.

pub(crate) mod inventory;
mod node;
mod server;
mod sts;

pub use node::Instance;
use serde::{Deserialize, Serialize};
pub use server::{Attestor, Options};

pub const NAME: &str = "aws_iid";

#[derive(Serialize, Deserialize)]
struct Payload {
    document: String,
    /// PKCS #7, in base64. The older `signature`, under a 1024-bit key, is not read.
    #[serde(default)]
    rsa2048: String,
    /// Not in SPIRE.
    #[serde(default)]
    asks_for_challenge: bool,
}

#[derive(Serialize, Deserialize)]
struct Challenge {
    nonce: String,
    /// The signature covers these two.
    sts_url: String,
    region: String,
}
