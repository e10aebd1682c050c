//! A token signer's work on token Secrets.

use bonafide_testkit::*;
use serde_json::{Value, json};

use super::api_server::ApiServer;
use crate::ksa::kit::{held_at, join, ksa, server, token};

/// In base64. It is under no key of the cluster's.
const OLD_TOKEN: &str = "b2xk";

fn secret(name: &str, token: &str) -> Value {
    let annotations = json!({ "kubernetes.io/service-account.name": "builder" });
    json!({ "metadata": { "namespace": "ci", "name": name, "annotations": annotations }, "data": { "token": token } })
}

#[tokio::test]
async fn a_signer_that_is_cut_off_fills_new_secrets_and_replaces_no_token() {
    let (api, mut server) = tokio::join!(ApiServer::start(), server());
    api.put("serviceaccounts", json!({ "metadata": { "namespace": "ci", "name": "builder", "uid": "1" } }));
    let mut frozen = secret("frozen", OLD_TOKEN);
    frozen["immutable"] = true.into();
    api.put("secrets", frozen);
    let signer = join(&server, "one", &format!("--kubeconfig {}", api.file("kubeconfig").display())).await;
    token(&signer, 0).await;
    ksa(&server, "rotate --skip-prompt --notice 0s").ok().await;
    held_at(&server, "reissue", &["secret ci/frozen"]).await;

    server.kill();
    signer.wait_for_log("can't follow the cluster's keys").await;
    api.put("secrets", secret("empty", ""));
    eventually("the new Secret is filled", async || api.was_patched("empty")).await;
    api.put("secrets", secret("old", OLD_TOKEN));
    signer.wait_for_log("no token is replaced").await;
    assert!(!api.was_patched("old"));

    server.restart().await;
    eventually("the old token is replaced", async || api.was_patched("old")).await;
}
