//! Generated gRPC code, conversions to and from `bonafide-core`, and the channel that clients call through.
//!
//! Each API is a feature: `workload`, `spire`, `envoy`, `kubernetes` and `bonafide`.

pub mod backoff;
pub mod busy;
pub mod channel;
pub mod codec;
pub mod convert;
#[cfg(feature = "spire")]
pub mod denial;
#[cfg(feature = "bonafide")]
pub mod digest;
#[cfg(feature = "spire")]
pub mod entry_page;
pub mod gather;
pub mod invite;
#[cfg(feature = "bonafide")]
pub mod ksa;
#[cfg(feature = "bonafide")]
pub mod policy_stream;
pub mod search;
mod sliced;
pub mod strangers;
#[cfg(feature = "bonafide")]
pub mod trust_stream;
pub mod x509pop;

/// The SPIFFE Workload API.
#[cfg(feature = "workload")]
pub mod workload {
    include!(concat!(env!("OUT_DIR"), "/_.rs"));

    /// Every call carries this header with the value `true`, which a forged browser request can't.
    pub const SECURITY_HEADER: &str = "workload.spiffe.io";
    /// For gRPC reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/spiffe.bin"));

    macro_rules! debug_without_secrets {
        ($($message:ident),*) => {$(
            impl std::fmt::Debug for $message {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.debug_struct(stringify!($message)).finish_non_exhaustive()
                }
            }
        )*};
    }
    debug_without_secrets!(X509svid, Jwtsvid, ValidateJwtsvidRequest);
}

/// `bonafide.v1`: what SPIRE's APIs lack.
#[cfg(feature = "bonafide")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/bonafide.v1.rs"));

    /// On `AttestAgent`, marks the caller as one of our agents and carries its version.
    pub const NODE_HEADER: &str = "bonafide-node";
    /// The most items in one `SignX509` or `BatchNewX509SVID` call.
    pub const MAX_SIGN_BATCH: usize = 500;
    /// For gRPC reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bonafide.bin"));
}

/// As much of Envoy's APIs as an agent serves.
#[cfg(feature = "envoy")]
pub mod envoy {
    pub mod auth {
        include!(concat!(env!("OUT_DIR"), "/envoy.service.auth.v3.rs"));
    }

    #[expect(clippy::module_inception, reason = "prost names a module after the message Secret")]
    pub mod secret {
        include!(concat!(env!("OUT_DIR"), "/envoy.service.secret.v3.rs"));

        pub const SECRET_TYPE: &str = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret";
        pub const SPIFFE_VALIDATOR_TYPE: &str =
            "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.SPIFFECertValidatorConfig";
    }
}

/// What kube-apiserver asks of an external token signer.
#[cfg(feature = "kubernetes")]
pub mod kubernetes {
    include!(concat!(env!("OUT_DIR"), "/v1.rs"));
}

/// SPIRE's server API.
#[cfg(feature = "spire")]
pub mod spire {
    pub use api::{
        server::{
            agent::v1 as agent, bundle::v1 as bundle, debug::v1 as debug, entry::v1 as entry,
            localauthority::v1 as localauthority, svid::v1 as svid, trustdomain::v1 as trustdomain,
        },
        types,
    };

    mod api {
        pub mod types {
            include!(concat!(env!("OUT_DIR"), "/spire.api.types.rs"));
        }

        pub mod server {
            macro_rules! services {
                ($($name:ident),*) => {$(
                    pub mod $name {
                        pub mod v1 {
                            include!(concat!(env!("OUT_DIR"), "/spire.api.server.", stringify!($name), ".v1.rs"));
                        }
                    }
                )*};
            }
            services!(agent, bundle, debug, entry, localauthority, svid, trustdomain);
        }
    }
}

/// The largest message that a client takes from one of our daemons. A node's first update is the largest: it has our
/// revocations (40 MiB), partners' bundles and revocations (64), edges (32), policies (64) and migrations' members (16).
pub const MAX_RESPONSE_BYTES: usize = 256 << 20;
