//! Source files that their crates keep private, compiled once more, and the little that they need around them.

#![allow(dead_code)]

#[path = "../../crates/agent/src/options.rs"]
pub mod agent_options;
#[path = "../../src/commands/apply/file.rs"]
pub mod apply_file;
#[path = "../../src/commands/audit/export.rs"]
pub mod audit_export;
#[path = "../../crates/agent/src/attest/cgroup.rs"]
pub mod cgroup;
#[path = "../../crates/workload/src/choice.rs"]
pub mod choice;
#[path = "../../src/commands/console/gate.rs"]
pub mod console_gate;
#[path = "../../src/commands/console/query.rs"]
pub mod console_query;
#[path = "../../crates/agent/src/attest/docker.rs"]
pub mod docker;
#[path = "../../crates/workload/src/error.rs"]
pub mod error;
#[path = "../../crates/proxy/src/failure.rs"]
pub mod failure;
#[path = "../../crates/agent/src/api/doors/chain.rs"]
pub mod forwarded;
#[path = "../../crates/client/src/home.rs"]
pub mod home;
#[path = "../../crates/ksa/src/import.rs"]
pub mod import;
#[path = "../../crates/ksa/src/key.rs"]
pub mod key;
#[path = "../../crates/ksa/src/keyring.rs"]
pub mod keyring;
#[path = "../../crates/ksa/src/claims.rs"]
pub mod ksa_claims;
#[path = "../../crates/agent/src/attest/kubernetes.rs"]
pub mod kubelet;
#[path = "../../crates/agent/src/linux.rs"]
pub mod linux;
#[path = "../../crates/agent/src/api/doors/mapping.rs"]
pub mod mapping;
#[path = "../../crates/sink/src/otlp/mod.rs"]
pub mod otlp;
#[path = "../../src/output.rs"]
pub mod output;
#[path = "../../crates/attest/src/pkcs7.rs"]
pub mod pkcs7;
#[path = "../../crates/proxy/src/linux.rs"]
pub mod proxy_linux;
#[path = "../../crates/proxy/src/rewrite.rs"]
pub mod rewrite;
#[path = "../../crates/ksa/src/options.rs"]
pub mod signer_options;
#[path = "../../src/commands/federation/source.rs"]
pub mod source;
#[path = "../../src/commands/import/file.rs"]
pub mod spire_file;
#[path = "../../crates/ksa/src/cluster/stale.rs"]
pub mod stale;
#[path = "../../crates/ksa/src/record.rs"]
pub mod token_record;
#[path = "../../crates/attest/src/tpm/keys.rs"]
pub mod tpm_keys;
#[path = "../../crates/proxy/src/wire.rs"]
pub mod wire;
#[path = "../../crates/workload/src/jwt.rs"]
pub mod workload_jwt;
#[path = "../../crates/workload/src/x509.rs"]
pub mod workload_x509;

pub mod attest {
    pub use super::kubelet::KubeletOptions;
}

pub struct Caller {
    process: linux::Process,
}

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
