//! What the SPIFFE standards ask of the things that we issue and serve, and the page that lists all such tests.

use std::{collections::HashSet, env, fs, path::Path};

use bonafide_core::{Bundle, Side, Trust, X509Authority, jws, verify_x509, x509};
use bonafide_proto::workload::{JwtBundlesRequest, JwtsvidRequest, SECURITY_HEADER};
use bonafide_testkit::*;
use bonafide_tls::{PrivateKey, clock};
use rcgen::{CertifiedIssuer, CustomExtension, KeyUsagePurpose, SanType};
use serde_json::{Value, json};
use tonic::{Code, Request};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

use crate::{
    federation::kit::{app_on, bundle_of},
    simulated::{Make, Node, create_all, named, new_key, new_root, wire_entry},
};

fn uris<'a>(certificate: &'a X509Certificate<'_>) -> Vec<&'a str> {
    let names = &certificate.subject_alternative_name().unwrap().unwrap().value.general_names;
    names.iter().filter_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None }).collect()
}

fn members(object: &Value) -> Vec<&str> {
    let mut names: Vec<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
    names.sort_unstable();
    names
}

#[tokio::test]
async fn our_roots_and_leaves_follow_the_x509_profile() {
    let server = Server::start("a.test", "").await;
    let svid = app_on(&server, "--dns app.a.test").await.wait_for_svid("spiffe://a.test/app").await;
    let (root, leaf) = (x509::parse(&svid.bundle).unwrap(), x509::parse(&svid.x509_svid).unwrap());
    // Bit 0 is digitalSignature, 5 is keyCertSign and 6 is cRLSign.
    for (certificate, id, is_ca, usages) in
        [(&root, "spiffe://a.test", true, 0b110_0000), (&leaf, &*svid.spiffe_id, false, 1)]
    {
        certificate.verify_signature(Some(root.public_key())).unwrap();
        assert_eq!(uris(certificate), [id]);
        assert!(certificate.subject().iter().next().is_some() && certificate.raw_serial()[0] < 0x80, "{id}");
        assert_eq!(certificate.basic_constraints().unwrap().unwrap().value.ca, is_ca);
        let usage = certificate.key_usage().unwrap().unwrap();
        assert_eq!((usage.critical, usage.value.flags), (true, usages), "{id}");
    }
    let purposes = leaf.extended_key_usage().unwrap().unwrap().value;
    assert!(purposes.server_auth && purposes.client_auth);
    assert_eq!(PrivateKey::from_pkcs8(&svid.x509_svid_key).unwrap().spki(), leaf.public_key().raw);
}

#[tokio::test]
async fn each_of_a_serials_last_64_bits_is_random() {
    let server = Server::start("a.test", "").await;
    create_all(&server, vec![wire_entry("web", "/node")]).await;
    let node = Node::join(&server, Make::Bonafide, "/node").await;
    let signed = node.remote.sign_x509(Make::Bonafide, &["web"; 64], &node.key.csr().unwrap()).await.unwrap();
    let (mut ever_set, mut ever_clear) = (0, 0);
    for der in signed {
        let bits =
            u64::from_be_bytes(*x509::Leaf::parse(&der.unwrap()).unwrap().serial.as_bytes().last_chunk().unwrap());
        (ever_set, ever_clear) = (ever_set | bits, ever_clear | !bits);
    }
    assert_eq!([ever_set, ever_clear], [u64::MAX; 2]);
}

#[test]
fn a_chain_with_a_uri_name_constraint_is_refused_whether_or_not_the_leaf_is_within_it() {
    let root = new_root("root");
    let x509_authorities = vec![X509Authority::new(root.der().to_vec(), false).unwrap()];
    let trust = Trust::of_bundle("a.test".parse().unwrap(), Bundle { x509_authorities, ..Bundle::default() }.into());
    let verdict = |permitted: Option<&[u8; 6]>| {
        let mut params = named("intermediate", KeyUsagePurpose::KeyCertSign);
        // One permitted subtree, of the URI type.
        let subtree = |host: &[u8; 6]| [&[0x30, 12, 0xa0, 10, 0x30, 8, 0x86, 6][..], host].concat();
        params
            .custom_extensions
            .extend(permitted.map(|host| CustomExtension::from_oid_content(&[2, 5, 29, 30], subtree(host))));
        let intermediate = CertifiedIssuer::signed_by(params, new_key(), &root).unwrap();
        let mut params = named("web", KeyUsagePurpose::DigitalSignature);
        params.subject_alt_names = vec![SanType::URI("spiffe://a.test/web".try_into().unwrap())];
        let chain = [params.signed_by(&new_key(), &intermediate).unwrap().der().clone(), intermediate.der().clone()];
        verify_x509(&chain, Side::Client, &trust, clock::now()).map(drop).map_err(|refusal| refusal.label())
    };
    assert_eq!([None, Some(b"a.test"), Some(b"b.test")].map(verdict), [Ok(()), Err("chain"), Err("chain")]);
}

#[tokio::test]
async fn a_caller_gets_a_token_in_the_jwt_profile_for_each_identity_and_no_hint_twice() {
    let server = Server::start("a.test", "").await;
    for (path, flags) in [("/a", "--hint one"), ("/b", "--hint one"), ("/c", ""), ("/d", "--unique-jwt")] {
        server.create_entry(path, "/node", flags).await;
    }
    let too_long = format!("entry update {} --hint {}", server.id("/c"), "h".repeat(1025));
    server.admin(too_long).run().await.fails(1, "1024 bytes");
    let agent = server.agent("/node").await;
    let request = JwtsvidRequest { audience: "api db".words(), spiffe_id: String::new() };
    let svids = agent.client().await.fetch_jwtsvid(request).await.unwrap().into_inner().svids;
    let served: Vec<_> = svids.iter().map(|one| (&one.spiffe_id["spiffe://a.test".len()..], &*one.hint)).collect();
    assert_eq!(served, [("/a", "one"), ("/c", ""), ("/d", "")]);
    for svid in svids {
        let part = |text| serde_json::from_slice::<Value>(&jws::decode(text).unwrap()).unwrap();
        let [header, claims, _signature] = svid.svid.split('.').collect::<Vec<_>>()[..] else { panic!("not compact") };
        let (header, claims) = (part(header), part(claims));
        assert_eq!(members(&header), ["alg", "kid", "typ"]);
        assert_eq!([&header["alg"], &header["typ"]], ["ES256", "JWT"]);
        assert_eq!([&claims["sub"], &claims["aud"]], [&json!(svid.spiffe_id), &json!(["api", "db"])]);
        assert!(claims["exp"].as_i64().unwrap() > claims["iat"].as_i64().unwrap());
        assert_eq!(claims["jti"].is_string(), svid.spiffe_id.ends_with("/d"));
    }
}

#[tokio::test]
async fn bundles_hold_the_members_that_the_standards_name_and_no_others() {
    let server = Server::start("a.test", "").await;
    let agent = app_on(&server, "").await;
    let document: Value = serde_json::from_str(&bundle_of(&server).await).unwrap();
    assert_eq!(members(&document), ["keys", "spiffe_refresh_hint", "spiffe_sequence"]);
    assert!(document["spiffe_refresh_hint"].is_u64() && document["spiffe_sequence"].is_u64());
    let [root, key] = &document["keys"].as_array().unwrap()[..] else { panic!("{document}") };
    assert_eq!(members(root), ["crv", "kty", "use", "x", "x5c", "y"]);
    assert_eq!(members(key), ["crv", "kid", "kty", "use", "x", "y"]);
    assert_eq!([&root["use"], &key["use"]], ["x509-svid", "jwt-svid"]);
    assert_eq!(root["x5c"].as_array().unwrap().len(), 1);

    let mut stream = agent.client().await.fetch_jwt_bundles(JwtBundlesRequest {}).await.unwrap().into_inner();
    let sent = &next_message(&mut stream).await.unwrap().bundles["spiffe://a.test"];
    let mut without_use = key.clone();
    without_use.as_object_mut().unwrap().remove("use");
    assert_eq!(serde_json::from_slice::<Value>(sent).unwrap(), json!({ "keys": [without_use] }));
}

/// The status with which a call begins. Its request is empty.
async fn status_of(agent: &Agent, path: &str, header: Option<&str>) -> tonic::Status {
    let (mut client, mut request) = (tonic::client::Grpc::new(agent.channel().await), Request::new(()));
    if let Some(value) = header {
        request.metadata_mut().insert(SECURITY_HEADER, value.parse().unwrap());
    }
    client.ready().await.unwrap();
    let call = client.server_streaming(request, path.parse().unwrap(), tonic_prost::ProstCodec::<(), ()>::default());
    in_time(path, call).await.err().unwrap_or_else(|| tonic::Status::ok(""))
}

#[tokio::test]
async fn only_the_exact_security_header_opens_a_call_and_the_wit_profile_is_unimplemented() {
    let server = Server::start("a.test", "").await;
    let agent = app_on(&server, "").await;
    for (service, methods) in [
        ("SpiffeWorkloadAPI", "FetchX509SVID FetchX509Bundles FetchJWTSVID FetchJWTBundles ValidateJWTSVID"),
        ("bonafide.v1.Local", "WatchTrust WatchRules WatchCanaries Explain ReportCounts"),
        ("bonafide.v1.Authorizer", "Authorize"),
    ] {
        for path in methods.split(' ').map(|method| format!("/{service}/{method}")) {
            for header in [None, Some("True"), Some("false"), Some("true")] {
                let status = status_of(&agent, &path, header).await;
                let is_refused = status.code() == Code::InvalidArgument && status.message().contains(SECURITY_HEADER);
                assert_eq!(is_refused, header != Some("true"), "{path} with {header:?}: {status:?}");
            }
        }
    }
    for path in ["/SpiffeWorkloadAPI/FetchWITSVID", "/SpiffeWorkloadAPI/FetchWITBundles"] {
        assert_eq!(status_of(&agent, path, Some("true")).await.code(), Code::Unimplemented);
    }
}

/// Adds the names of the Rust and Python tests below `directory`.
fn find_tests(directory: &Path, names: &mut HashSet<String>) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            find_tests(&path, names);
        } else if path.extension().is_some_and(|end| end == "rs" || end == "py") {
            let text = fs::read_to_string(path).unwrap();
            let rust = text.split("test]\n").skip(1).filter_map(|rest| Some(rest.split_once("fn ")?.1));
            let python =
                text.lines().filter_map(|line| line.strip_prefix("def ")).filter(|rest| rest.starts_with("test_"));
            names.extend(rust.chain(python).filter_map(|rest| Some(rest.split_once('(')?.0.to_owned())));
        }
    }
}

#[test]
fn every_test_that_the_conformance_page_names_exists() {
    let (root, mut tests) = (env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| ".".into()), HashSet::new());
    for directory in ["crates", "src", "tests", "interop/tests"] {
        find_tests(&Path::new(&root).join(directory), &mut tests);
    }
    let page = fs::read_to_string(Path::new(&root).join("docs/conformance.md")).unwrap();
    // A section's row begins with its number, and ends with its tests.
    let is_section =
        |line: &&str| line.strip_prefix("| ").is_some_and(|row| row.starts_with(|c: char| c.is_ascii_digit()));
    let rows: Vec<_> = page.lines().filter(is_section).collect();
    assert!(rows.len() > 40, "the page has lost its tables");
    for row in rows {
        let named: Vec<_> = row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect();
        let missing: Vec<_> = named.iter().filter(|name| !tests.contains(**name)).collect();
        assert!(!named.is_empty() && missing.is_empty(), "{missing:?} in {row}");
    }
}
