//! Each cluster's OIDC discovery and JWKS, under `/ksa/NAME` on the federation listener.

use std::collections::BTreeSet;

use bonafide_core::PublicKey;
use bonafide_proto::{ksa::key_id, v1::ksa_key::Origin};
use serde_json::{Value, json};
use tonic::Status;

use super::Cluster;
use crate::Context;

const DISCOVERY: &str = ".well-known/openid-configuration";
/// As on an API server.
const KEYS: &str = "openid/v1/jwks";

impl Cluster {
    fn discoverable(&self) -> impl Iterator<Item = PublicKey> {
        self.keys.iter().filter(|key| !key.is(Origin::Legacy)).filter_map(|key| PublicKey::from_spki(&key.spki).ok())
    }

    pub fn has_jwks(&self) -> bool {
        self.keys.iter().any(|key| !key.is(Origin::Legacy))
    }

    pub fn jwks(&self) -> String {
        let described = |key: PublicKey| {
            let mut jwk = json!(key.jwk());
            for (member, value) in [("use", "sig"), ("alg", key.algorithm()), ("kid", &key_id(key.spki()))] {
                jwk[member] = value.into();
            }
            jwk
        };
        json!({ "keys": self.discoverable().map(described).collect::<Value>() }).to_string()
    }
}

impl Context {
    fn url_of(&self, cluster: &Cluster) -> Option<String> {
        Some(format!("{}/ksa/{}", self.federation_url()?.trim_end_matches('/'), cluster.name))
    }

    /// Empty if it has none, and there is no federation listener.
    pub fn issuer_of(&self, cluster: &Cluster) -> String {
        cluster.issuer.clone().or_else(|| self.url_of(cluster)).unwrap_or_default()
    }

    /// `path` is what follows `/ksa/`.
    pub fn cluster_document(&self, path: &str) -> Result<String, Status> {
        let unknown = || Status::not_found("there is no such cluster or document");
        let (name, document) = path.split_once('/').ok_or_else(unknown)?;
        let (cluster, has_store) = {
            let state = self.log.state();
            (
                state.clusters.by_name.get(name).cloned().ok_or_else(unknown)?,
                state.has_store(bonafide_tls::clock::now()),
            )
        };
        match document {
            // Either would be cached, and tokens refused or accepted by it.
            KEYS | DISCOVERY if !has_store => Err(Status::unavailable("the server has lost its store")),
            KEYS | DISCOVERY if !cluster.has_jwks() => Err(Status::unavailable("no signer has joined the cluster yet")),
            KEYS => Ok(cluster.jwks()),
            DISCOVERY => Ok(json!({
                "issuer": self.issuer_of(&cluster),
                "jwks_uri": format!("{}/{KEYS}", self.url_of(&cluster).unwrap_or_default()),
                // An API server leaves these two out, and AWS's guide for a cluster's issuer has both.
                "authorization_endpoint": "urn:kubernetes:programmatic_authorization",
                "claims_supported": ["iss", "sub", "aud", "iat", "exp"],
                "response_types_supported": ["id_token"],
                "subject_types_supported": ["public"],
                // Verifiers read this once, so it names what a later key may use too.
                "id_token_signing_alg_values_supported": cluster
                    .discoverable()
                    .map(|key| key.algorithm())
                    .chain(bonafide_proto::ksa::ALGORITHMS)
                    .collect::<BTreeSet<_>>(),
            })
            .to_string()),
            _ => Err(unknown()),
        }
    }
}
