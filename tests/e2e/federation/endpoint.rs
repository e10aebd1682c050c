//! What our own federation listener serves.

use std::fs;

use bonafide_core::{Bundle, Trust, jws, pem, verify_jwt, x509::Leaf};
use bonafide_testkit::*;
use bonafide_tls::clock;
use serde_json::{Value, json};

use super::{
    kit::*,
    stand_in::{Keys, get, request},
};

#[tokio::test]
async fn the_bundle_is_served_to_anyone_under_the_servers_own_svid_with_an_etag() {
    let server = federating("a.test", "--refresh-hint 7s").await;
    let address = server.federation_address();
    let (response, certificate) = request(address, "GET /", "").await.unwrap();
    assert_eq!(Leaf::parse(&certificate).unwrap().id.as_str(), "spiffe://a.test/spire/server");
    assert_eq!(response.json(), serde_json::from_str::<Value>(&bundle_of(&server).await).unwrap());
    assert_eq!([&response.json()["spiffe_refresh_hint"], &response.json()["spiffe_sequence"]], [7, 1]);
    assert_eq!(response.header("content-type"), Some("application/json"));

    let tag = response.header("etag").unwrap();
    for (known, status) in [(tag.to_owned(), 304), (format!("\"other\", W/{tag}"), 304), ("\"other\"".into(), 200)] {
        let (again, _) = request(address, "GET /", &format!("if-none-match: {known}\r\n")).await.unwrap();
        assert_eq!((again.status, again.body.is_empty(), again.header("etag")), (status, status == 304, Some(tag)));
    }
    let too_long = format!("GET /?nonce={}", "n".repeat(129));
    for (line, status) in [
        ("HEAD /", 200),
        ("POST /", 405),
        ("GET /elsewhere", 404),
        ("GET /.well-known/openid-configuration", 404),
        ("GET /?nonce=", 400),
        ("GET /?nonce=n&after=-1", 400),
        ("GET /?nonce=n&after=18446744073709551615&wait_ms=18446744073709551615", 200),
        (&too_long, 400),
    ] {
        assert_eq!(request(address, line, "").await.unwrap().0.status, status, "{line}");
    }
}

#[tokio::test]
async fn the_web_profile_takes_up_new_certificate_files_and_outlasts_bad_ones() {
    let (directory, ca) = (temp_dir(), Keys::new());
    let [certificate, key] = ["cert.pem", "key.pem"].map(|name| directory.path().join(name));
    let (first, second) = (ca.server_files(None), ca.server_files(None));
    fs::write(&certificate, &first.0).and_then(|()| fs::write(&key, &first.1)).unwrap();
    let flags = format!("--federation-cert {} --federation-key {}", certificate.display(), key.display());
    let (theirs, ours) = tokio::join!(federating("b.test", &flags), Server::start("a.test", ""));
    let presented =
        async || pem::encode("CERTIFICATE", [request(theirs.federation_address(), "GET /", "").await.unwrap().1]);

    fs::write(&certificate, &second.0).unwrap();
    let keeps_the_first = async || {
        assert_eq!(presented().await, first.0);
        theirs.logs().contains("keeping the federation endpoint's last certificate")
    };
    eventually("it notices half a pair", keeps_the_first).await;
    assert!(theirs.logs().contains("key.pem: the certificate is for another key\""), "{}", theirs.logs());
    fs::write(&key, &second.1).unwrap();
    eventually("it presents the new pair", async || presented().await == second.0).await;

    let add = "federation add --trust-domain b.test --allow spiffe://b.test --profile https_web";
    let add = ours.admin(format!("{add} --url https://{}/ --web-ca", theirs.federation_address()));
    add.arg(write_file(&ours, "ca.pem", ca.root_pem())).ok().await;
    wait_for_state(&ours, "b.test", "fresh").await;
    ours.admin("federation remove b.test").ok().await;
    assert_eq!(federate(&ours, &theirs, "").await["profile"], "https_web");
}

#[tokio::test]
async fn oidc_discovery_leads_to_the_keys_that_sign_tokens() {
    const ISSUER: &str = "https://issuer.test/tenant";
    let server = federating("a.test", &format!("--jwt-issuer {ISSUER}")).await;
    let address = server.federation_address();
    let discovery = get(address, "/tenant/.well-known/openid-configuration").await.json();
    assert_eq!([&discovery["issuer"], &discovery["jwks_uri"]], [ISSUER, "https://issuer.test/tenant/keys"]);
    assert_eq!(discovery["id_token_signing_alg_values_supported"], json!(["ES256"]));
    // For a proxy in front that strips the issuer's path.
    assert_eq!(get(address, "/.well-known/openid-configuration").await.json(), discovery);

    let (keys, token) = (get(address, "/tenant/keys").await, mint(&server, "/app").await);
    assert_eq!(keys.json()["keys"].as_array().unwrap().len(), 1);
    assert_eq!([&keys.json()["keys"][0]["use"], &keys.json()["keys"][0]["alg"]], ["sig", "ES256"]);
    let trust = Trust::of_bundle("a.test".parse().unwrap(), Bundle::from_jwks(&keys.body).unwrap().into());
    verify_jwt(&token, API, &trust, clock::now()).unwrap();
    let claims: Value = serde_json::from_slice(&jws::Unverified::parse(&token).unwrap().payload).unwrap();
    assert_eq!(claims["iss"], ISSUER);
    for name in discovery["claims_supported"].as_array().unwrap() {
        assert!(claims.get(name.as_str().unwrap()).is_some(), "{name}");
    }
}

#[tokio::test]
async fn the_endpoint_outlasts_the_removal_of_its_own_key() {
    let server = federating("a.test", "").await;
    let served = async || {
        let (response, certificate) = request(server.federation_address(), "GET /", "").await.unwrap();
        (Bundle::from_json(&response.body).unwrap(), bonafide_core::x509::split(&certificate).unwrap())
    };
    let (before, old_chain) = served().await;
    server.admin("rotate x509 --emergency --wait --skip-prompt").ok().await;
    let (after, chain) = served().await;
    assert!(after.sequence > before.sequence);
    let trust = Trust::of_bundle("a.test".parse().unwrap(), after.into());
    let verify = |chain| bonafide_core::verify_x509(chain, bonafide_core::Side::Server, &trust, clock::now());
    assert!(verify(&chain[..]).unwrap().id().is_server() && verify(&old_chain[..]).is_err());
}
