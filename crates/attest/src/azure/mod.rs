//! `azure_imds`: the attested document that Azure signs for a virtual machine, over the server's nonce.

pub(crate) mod inventory;
mod node;
pub(crate) mod server;
pub(crate) mod signer;

pub use node::Machine;
use serde::{Deserialize, Serialize};
pub use server::{Attestor, Options};

use crate::Joining;

pub const NAME: &str = "azure_imds";

/// A selector's value as a node always has it. Azure gives a resource's name in any case, and not in the same each time.
pub fn spelled(value: &str) -> String {
    if value.starts_with("vm-tag:") { value.into() } else { value.to_lowercase() }
}

/// The answer to the challenge, as in SPIRE.
#[derive(Serialize, Deserialize)]
struct Answer {
    document: Wrapped,
    #[serde(default)]
    metadata: Hints,
}

#[derive(Serialize, Deserialize)]
struct Wrapped {
    encoding: String,
    signature: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Hints {
    /// The tenant's name. Our own agents leave it to the server.
    agent_domain: String,
}

/// What our own agents have signed in place of the challenge itself. Azure's API allows 32 letters and digits.
/// Its guide speaks of 10 digits, which would be few enough to collect documents for in advance.
fn bound_nonce(joining: &Joining, challenge: &[u8]) -> String {
    joining.bind(challenge).chars().take(32).collect()
}
