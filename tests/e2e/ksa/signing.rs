//! What kube-apiserver relies on, and adopting its keys.

use std::{fs, os::linux::net::SocketAddrExt, os::unix::net};

use aws_lc_rs::{
    encoding::AsDer,
    rsa::{KeyPair, KeySize},
    signature::KeyPair as _,
};
use bonafide_core::{jws, pem, sha256};
use bonafide_proto::{
    channel::Channel,
    kubernetes::{FetchKeysRequest, MetadataRequest, external_jwt_signer_client::ExternalJwtSignerClient},
};
use bonafide_testkit::*;
use serde_json::{Value, json};
use tonic::Code;

use super::kit::*;
use crate::federation::{kit::write_file, stand_in};

#[tokio::test]
async fn an_adopted_key_keeps_its_id_and_signs_with_the_server_down() {
    let server = server().await;
    let rsa = KeyPair::generate(KeySize::Rsa2048).unwrap();
    let file = write_file(&server, "sa.key", pem::encode("PRIVATE KEY", [rsa.as_der().unwrap().as_ref()]));
    let (legacy_file, legacy) = key_file(&server, "legacy.key");
    let flags = format!("--import-key {} --import-legacy-key {}", file.display(), legacy_file.display());
    let mut signer = join(&server, "one", &flags).await;

    // Neither spacing nor order is ours to change.
    let claims = jws::encode(r#"{ "z":1,  "exp": 5, "aud":"é" }"#);
    let token = try_sign(&signer, &claims).await.unwrap();
    let id = jws::encode(sha256(rsa.public_key().as_der().unwrap().as_ref()));
    let header: Value = serde_json::from_slice(&jws::decode(token.split('.').next().unwrap()).unwrap()).unwrap();
    assert_eq!(header, json!({ "alg": "RS256", "kid": id, "typ": "JWT" }));
    assert!(verifies(&signer, &token).await && !token.contains('='));
    for bad in ["e30=".into(), jws::encode("[]"), "a.b".into()] {
        assert_eq!(try_sign(&signer, &bad).await.unwrap_err().code(), Code::InvalidArgument);
    }

    let fetched = api(&signer).await.fetch_keys(FetchKeysRequest {}).await.unwrap().into_inner();
    assert!(fetched.refresh_hint_seconds == 5 && fetched.data_timestamp.is_some());
    let excluded: Vec<_> = fetched.keys.iter().filter(|key| key.exclude_from_oidc_discovery).collect();
    assert_eq!((fetched.keys.len(), excluded.len(), &excluded[0].key), (2, 1, &legacy));
    let longest = api(&signer).await.metadata(MetadataRequest {}).await.unwrap().into_inner();
    assert!(longest.max_token_expiration_seconds > 365 * 86_400);
    let mut older = tonic::client::Grpc::new(Channel::unix(&signer.socket()).await.unwrap());
    older.ready().await.unwrap();
    let path = http::uri::PathAndQuery::from_static("/v1alpha1.ExternalJWTSigner/Metadata");
    let answer = older.unary(tonic::Request::new(MetadataRequest {}), path, tonic_prost::ProstCodec::default()).await;
    assert_eq!(answer.map(tonic::Response::into_inner).ok(), Some(longest));

    assert_eq!(key_ids(&jwks(&server).await), std::slice::from_ref(&id));
    assert!(!server.admin("bundle show --format spiffe").ok().await.contains(&id));
    let address = server.federation_address();
    let discovery = stand_in::get(address, "/ksa/c/.well-known/openid-configuration").await.json();
    assert_eq!(discovery["issuer"], format!("https://{address}/ksa/c"));
    assert_eq!(discovery["jwks_uri"], format!("https://{address}/ksa/c/openid/v1/jwks"));
    assert!(discovery["authorization_endpoint"].is_string() && discovery["claims_supported"].is_array());
    assert_eq!(stand_in::get(address, "/ksa/other/openid/v1/jwks").await.status, 404);

    server.kill();
    [file, legacy_file].iter().for_each(|file| fs::remove_file(file).unwrap());
    signer.restart().await;
    let later = super::kit::token(&signer, 600).await;
    assert!(key_id(&later) == id && verifies(&signer, &token).await);

    let kept =
        ["keys.json", "tokens.jsonl"].map(|name| fs::read_to_string(signer.data_dir().join(name)).unwrap()).concat();
    assert!(kept.contains("builder") && kept.contains("vault"));
    assert!(later.split('.').all(|part| !kept.contains(part) && !signer.all_logs().contains(part)));
    assert!(!kept.contains(&hex::encode(&rsa.as_der().unwrap().as_ref()[400..440])));
    fs::write(signer.data_dir().join("kek"), format!("bonafide-kek-1:{}", "0".repeat(64))).unwrap();
    signer.respawn("");
    assert_eq!(signer.exited().await, 1);
    assert!(signer.logs().contains("sealed under another key-encryption key"));
}

#[tokio::test]
async fn a_legacy_key_signs_nothing_even_if_it_is_the_only_one_imported() {
    let server = server().await;
    let (file, legacy) = key_file(&server, "legacy.key");
    let signer = join(&server, "one", &format!("--import-legacy-key {}", file.display())).await;
    let (signed_by, keys) = (key_id(&token(&signer, 600).await), keys(&signer).await);
    assert!(keys.iter().any(|key| key.key == legacy && key.exclude_from_oidc_discovery));
    assert!(keys.iter().any(|key| key.key_id == signed_by && key.key != legacy && !key.exclude_from_oidc_discovery));
}

#[tokio::test]
async fn a_first_start_needs_no_server_if_it_imports_a_key() {
    let mut server = server().await;
    let (invite, (file, spki)) = (ksa(&server, "invite").ok().await, key_file(&server, "sa.key"));
    server.kill();
    let signer = Signer::spawn("c", "one", &invite, format!("--import-key {}", file.display()));
    signer.started().await;
    assert_eq!(keys(&signer).await[0].key, spki);
    let token = token(&signer, 600).await;
    server.restart().await;
    let is_listed = async || ksa(&server, "status").json().await["keys"][0]["kid"] == key_id(&token);
    eventually("the server has the key", is_listed).await;
}

#[tokio::test]
async fn only_the_api_servers_user_may_call() {
    let (server, own) = (server().await, rustix::process::geteuid().as_raw());
    for (uid, mark) in [(own, "@"), (own + 1, "@"), (own + 1, "")] {
        let (name, is_served) = (format!("{}/{uid}", server.dir().display()), uid == own);
        let flags = format!("--socket {mark}{name} --api-server-uid {uid}");
        let signer = spawn(&server, &format!("u{uid}-{}", mark.len()), &flags).await;
        let address = if mark.is_empty() {
            net::SocketAddr::from_pathname(&name)
        } else {
            net::SocketAddr::from_abstract_name(&name)
        };
        let address = address.unwrap();
        let stream = eventually("it listens", async || net::UnixStream::connect_addr(&address)).await;
        stream.set_nonblocking(true).unwrap();
        let call = async {
            let channel = Channel::over(tokio::net::UnixStream::from_std(stream)?, None).await?;
            anyhow::Ok(ExternalJwtSignerClient::new(channel).metadata(MetadataRequest {}).await?)
        };
        assert_eq!(in_time("Metadata", call).await.is_ok(), is_served);
        assert_eq!(signer.metric("bonafide_ksa_refused_callers_total").await, f64::from(!is_served));
    }
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause() {
    let server = server().await;
    server.admin("ksa invite --cluster ../c").run().await.fails(2, "a name is up to");
    ksa(&server, "status").run().await.fails(1, "no cluster is named");
    let (junk, invite) = (write_file(&server, "junk", "not a key"), ksa(&server, "invite").ok().await);
    ksa(&server, "rotate --skip-prompt").run().await.fails(1, "no signer has joined");
    for (flags, code, cause) in [
        (format!("--import-key {}", junk.display()), 1, "it holds no PEM key"),
        ("--max-token-ttl 5m".into(), 2, "at least 10m"),
    ] {
        let signer = Signer::spawn("c", "one", &invite, flags);
        assert!(signer.exited().await == code && signer.logs().contains(cause));
    }
    let add = async |flags: String| ksa(&server, &format!("target add {flags}")).run().await;
    add(format!("--file {}", junk.display())).await.fails(1, "is no JWKS");
    add(format!("--file {}/jwks", server.data_dir().display())).await.fails(1, "data directory");
    add("--file jwks".into()).await.fails(2, "begins with /");
    add("--url http://127.0.0.1:1/".into()).await.fails(1, "https://");
    assert_eq!(fs::read_to_string(junk).unwrap(), "not a key");
}
