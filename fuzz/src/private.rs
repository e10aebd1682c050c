//! Source files that their crates keep private, compiled once more, and the little that they need around them.

#![allow(dead_code)]

#[path = "../../src/commands/apply/file.rs"]
pub mod apply_file;
#[path = "../../src/commands/audit/export.rs"]
pub mod audit_export;
#[path = "../../crates/agent/src/attest/cgroup.rs"]
pub mod cgroup;
#[path = "../../src/commands/console/gate.rs"]
pub mod console_gate;
#[path = "../../crates/proxy/src/failure.rs"]
pub mod failure;
#[path = "../../crates/ksa/src/claims.rs"]
pub mod ksa_claims;
#[path = "../../crates/agent/src/linux.rs"]
pub mod linux;
#[path = "../../crates/agent/src/api/doors/mapping.rs"]
pub mod mapping;
#[path = "../../src/output.rs"]
pub mod output;
#[path = "../../crates/attest/src/pkcs7.rs"]
pub mod pkcs7;
#[path = "../../crates/proxy/src/rewrite.rs"]
pub mod rewrite;
#[path = "../../src/commands/federation/source.rs"]
pub mod source;
#[path = "../../crates/attest/src/tpm/keys.rs"]
pub mod tpm_keys;
#[path = "../../crates/proxy/src/wire.rs"]
pub mod wire;

pub mod commands {
    pub mod entry {
        #[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "lowercase")]
        pub enum Profile {
            X509,
            Jwt,
        }
    }

    pub mod federation {
        pub use crate::private::source;
    }
}

// For the half of `audit_export` that writes, and isn't fuzzed.
type Client = bonafide_proto::v1::audit_client::AuditClient<bonafide_proto::channel::Channel>;

fn precise_moment(_: i64) -> String {
    unreachable!()
}

async fn present_checkpoint(_: &mut Client) -> anyhow::Result<bonafide_server::checkpoint::Opened> {
    unreachable!()
}
