//! `import`. A second server of the same domain plays SPIRE, through SPIRE's API; interop/ has the real one.

use std::fs;

use bonafide_core::{Serial, jws};
use bonafide_proto::{
    convert::spire::bundle_message,
    denial::Reason,
    spire::{
        bundle::{AppendBundleRequest, BatchPutFederatedBundleRequest, bundle_client::BundleClient},
        types,
    },
    v1::{self, import_request::Finish, importer_client::ImporterClient},
};
use bonafide_testkit::*;
use bonafide_tls::{Identity, PrivateKey};
use prost::Message;
use rcgen::{CertifiedIssuer, KeyPair, KeyUsagePurpose, SanType};
use serde_json::{Value, json};
use tonic::Code;

use crate::simulated::*;

async fn pair(flags: &str) -> (Server, Server) {
    tokio::join!(Server::start("a.test", ""), Server::start("a.test", flags))
}

fn import(ours: &Server, spire: &Server, flags: &str) -> Command {
    ours.admin(format!("import spire {flags} --from")).arg(spire.admin_socket())
}

async fn hints(server: &Server) -> Value {
    let entries = server.admin("entry list").json().await;
    let hint = |entry: &Value| (entry["entry_id"].as_str().unwrap().to_owned(), entry["hint"].clone());
    Value::Object(entries.as_array().unwrap().iter().map(hint).collect())
}

fn subjects(remarks: &Value) -> Vec<&str> {
    remarks.as_array().unwrap().iter().map(|one| one["subject"].as_str().unwrap().split(' ').next().unwrap()).collect()
}

async fn revision(server: &Server) -> Value {
    server.admin("status").json().await["revision"].clone()
}

#[tokio::test]
async fn a_second_run_takes_what_changed_in_spire_and_undoes_nothing_here() {
    let (spire, ours) = pair("").await;
    let names = ["both", "deleted-here", "deleted-there", "edited-here", "edited-there"];
    let entry = |name| types::Entry { hint: "old".into(), ..wire_entry(name, "/node") };
    create_all(&spire, names.map(entry).into()).await;
    spire.invite("/never-joined").await;

    let before = (revision(&spire).await, revision(&ours).await);
    assert_eq!(import(&ours, &spire, "--dry-run").json().await["imported"]["entry"]["created"], 5);
    assert_eq!((revision(&spire).await, revision(&ours).await), before);
    let first = import(&ours, &spire, "").json().await;
    assert_eq!([&first["imported"]["entry"]["created"], &first["keys_given_to_spire"]], [5, 2]);
    assert!(first["left_behind"][0]["subject"].as_str().unwrap().ends_with("/never-joined"), "{first}");
    assert_eq!(subjects(&first["warnings"]), ["test"]);
    let before = (revision(&spire).await, revision(&ours).await);
    import(&ours, &spire, "--prune").ok().await;
    assert_eq!((revision(&spire).await, revision(&ours).await), before);

    for (server, side) in [(&ours, "here"), (&spire, "there")] {
        server.delete_entry(&format!("deleted-{side}")).await;
        server.admin(format!("entry update edited-{side} --hint {side}")).ok().await;
        server.admin(format!("entry update both --hint {side}")).ok().await;
    }
    ours.admin("entry update edited-there --attribute tenant=acme").ok().await;
    let second = import(&ours, &spire, "").json().await;
    assert!(
        subjects(&second["left_behind"]).contains(&"both") && subjects(&second["warnings"]).contains(&"deleted-there")
    );
    assert_eq!(hints(&ours).await["deleted-there"], "old");
    import(&ours, &spire, "--prune").ok().await;
    assert_eq!(hints(&ours).await, json!({ "both": "here", "edited-here": "here", "edited-there": "there" }));
    assert_eq!(ours.admin("entry show edited-there").json().await["attributes"]["tenant"], "acme");

    let other = Server::start("b.test", "").await;
    import(&other, &spire, "").run().await.fails(1, "SPIRE serves a.test, and this server b.test");
    import(&other, &other, "").run().await.fails(1, "no valid root of its own");
}

#[tokio::test]
async fn pruning_keeps_an_entry_that_spire_has_made_anew() {
    let (spire, ours) = pair("").await;
    create_all(&spire, vec![wire_entry("same", "/node"), wire_entry("changed", "/node")]).await;
    import(&ours, &spire, "").ok().await;
    for (name, hint) in [("same", ""), ("changed", "new")] {
        spire.delete_entry(name).await;
        let anew = types::Entry { id: format!("{name}-2"), hint: hint.into(), ..wire_entry(name, "/node") };
        create_all(&spire, vec![anew]).await;
    }
    import(&ours, &spire, "").ok().await;
    assert_eq!(import(&ours, &spire, "--prune").json().await["left_behind"], json!([]));
    assert_eq!(hints(&ours).await, hints(&spire).await);
}

#[tokio::test]
async fn pruning_spares_what_was_given_fields_that_spire_lacks() {
    let ((spire, ours), partner) = tokio::join!(pair(""), Server::start("b.test", ""));
    create_all(&spire, vec![wire_entry("web", "/node")]).await;
    let mut bundles = BundleClient::new(spire.admin_channel().await);
    let keys = bundle_of(&partner).await;
    let bundle = ["b.test", "c.test"].map(|name| bundle_message(&name.parse().unwrap(), &keys, None)).into();
    bundles.batch_create_federated_bundle(BatchPutFederatedBundleRequest { bundle, output_mask: None }).await.unwrap();
    import(&ours, &spire, "").ok().await;
    ours.admin("entry update web --audience reports").ok().await;
    ours.admin("federation update b.test --grant api:Read").ok().await;

    spire.delete_entry("web").await;
    for name in ["b.test", "c.test"] {
        spire.admin(["federation", "remove", name]).ok().await;
    }
    let report = import(&ours, &spire, "--prune").json().await;
    assert_eq!(subjects(&report["warnings"]), ["b.test", "web"]);
    assert_eq!(report["imported"]["domain"]["removed"], 1);
    assert_eq!(hints(&ours).await, json!({ "web": "" }));
}

#[tokio::test]
async fn entries_that_a_restore_has_lost_are_imported_again() {
    let (spire, mut ours) = pair("").await;
    create_all(&spire, vec![wire_entry("web", "/node")]).await;
    let backup = ours.dir().join("backup");
    ours.admin("backup").arg(&backup).ok().await;
    import(&ours, &spire, "").ok().await;
    ours.kill();
    fs::remove_dir_all(ours.data_dir().join("store")).unwrap();
    bonafide("restore --data-dir").arg(ours.data_dir()).arg(&backup).ok().await;
    ours.restart().await;
    assert_eq!(import(&ours, &spire, "").json().await["imported"]["entry"]["created"], 1);
}

#[tokio::test]
async fn a_file_gives_its_good_entries_and_names_the_others() {
    let server = Server::start("a.test", "").await;
    let entry = |id: &str| json!({ "spiffe_id": id, "parent_id": "spiffe://a.test/node", "selectors": [{ "type": "unix", "value": "uid:1" }] });
    let [mut nested, mut misspelt] = ["nested", "misspelt"].map(|name| entry(&server.id(&format!("/{name}"))));
    (nested["downstream"], misspelt["ttl"]) = (true.into(), 60.into());
    let entries =
        json!({ "entries": [entry("spiffe://a.test/web"), entry("spiffe://b.test/web"), 7, nested, misspelt] });
    let path = server.dir().join("entries.json");
    fs::write(&path, format!("\u{feff}{entries:#}\n\n").replace('\n', "\r\n")).unwrap();

    let report = server.admin("import spire --file").arg(&path).json().await;
    assert_eq!(report["imported"]["entry"]["created"], 3);
    assert_eq!(subjects(&report["left_behind"]), ["spiffe://b.test/web", "number", "ttl"]);
    assert_eq!(subjects(&report["warnings"]), ["spiffe://a.test/nested"]);
    assert_eq!(server.admin("import spire --file").arg(&path).json().await["imported"]["entry"]["unchanged"], 3);
    assert_eq!(server.admin("import status").json().await["move"], "not begun");

    let azure =
        ["resource-group:Shop", "vm-tag:Team:Shop"].map(|value| json!({ "type": "azure_imds", "value": value }));
    let alias = json!({ "spiffe_id": server.id("/shop"), "parent_id": server.id("/spire/server"), "selectors": azure });
    fs::write(&path, json!({ "entries": [alias] }).to_string()).unwrap();
    for outcome in ["created", "unchanged"] {
        assert_eq!(server.admin("import spire --file").arg(&path).json().await["imported"]["entry"][outcome], 1);
    }
    let listed = server.admin("entry list").json().await.to_string();
    assert!(listed.contains("resource-group:shop") && listed.contains("vm-tag:Team:Shop"), "{listed}");
    fs::write(&path, "{\"entries\": [").unwrap();
    server.admin("import spire --file").arg(&path).run().await.fails(1, "line 1 column 13");
}

#[tokio::test]
async fn an_imported_node_carries_on_and_then_hands_over_to_our_agent() {
    let (spire, mut ours) = pair("").await;
    let (node, banned) =
        (Node::join(&spire, Make::Spire, "/node").await, Node::join(&spire, Make::Spire, "/bad").await);
    spire.create_entry("/web", node.id.path(), "").await;
    import(&ours, &spire, "").ok().await;
    let late = Node::join(&spire, Make::Spire, "/late").await;
    spire.admin(["node", "ban", banned.id.as_str()]).ok().await;
    ours.restart().await;
    let as_node = async |svid: &Identity| Remote::connect(&ours, Some(svid)).await.authorized().await;
    assert_eq!(as_node(&node.svid).await.unwrap(), ["/node", "/web"]);
    // It is not told to give up its SVID.
    assert_eq!(code(as_node(&late.svid).await), Code::Unavailable);

    let renewed = late.remote.renew_as_spire().await.unwrap();
    import(&ours, &spire, "").ok().await;
    assert_eq!(reason(as_node(&banned.svid).await), Reason::AgentBanned);
    assert_eq!(as_node(&late.svid).await.unwrap(), ["/late"]);
    let (refusal, serial) = (as_node(&renewed).await.unwrap_err(), leaf(&renewed).serial.to_string());
    assert!(refusal.message().contains(&serial), "{refusal}");
    ours.admin(["import", "admit", late.id.as_str(), "--serial", &serial]).ok().await;
    import(&ours, &spire, "").ok().await;
    let from_us = Remote::connect(&ours, Some(&renewed)).await.renew_as_spire().await.unwrap();
    as_node(&from_us).await.unwrap();
    let under_spire = async || ours.admin("import status").json().await["nodes_under_spire"] == json!([node.id]);
    eventually("the renewed SVID has taken over", under_spire).await;
    assert_eq!(reason(as_node(&renewed).await), Reason::AgentNotActive);

    ours.admin("import finish").run().await.fails(1, node.id.as_str());
    // An invite that runs out must not take the node's alias with it.
    ours.admin(format!("node invite --replace {} --ttl 1s", node.id)).ok().await;
    ours.admin("node invite --id spiffe://a.test/lapsed --ttl 1s").ok().await;
    eventually("both invites have been removed", async || !ours.admin("entry list").ok().await.contains("/lapsed"))
        .await;
    let agent = Agent::join(&ours.admin("node invite --replace spiffe://a.test/node").ok().await, "").await;
    agent.wait_for_svid("spiffe://a.test/web").await;
    assert_eq!(reason(as_node(&node.svid).await), Reason::AgentNotActive);
    assert_eq!(ours.admin("status").json().await["nodes_without_revocation"], json!([late.id]));
    ours.admin("node invite --replace spiffe://a.test/node").run().await.fails(1, "SPIRE's agent");

    assert_eq!(ours.admin("import finish").json().await["move"], "ended");
    let bundle = bundle_of(&ours).await;
    assert_eq!((bundle.x509_authorities.len(), bundle.jwt_authorities.len()), (1, 1));
    as_node(&from_us).await.unwrap();
    import(&ours, &spire, "").run().await.fails(1, "--restart");
}

fn agent_svid(root: &CertifiedIssuer<'static, KeyPair>, path: &str, serial: Serial) -> Identity {
    let (mut params, key, now) =
        (named("agent", KeyUsagePurpose::DigitalSignature), new_key(), std::time::SystemTime::now());
    params.subject_alt_names.push(SanType::URI(format!("spiffe://a.test{path}").try_into().unwrap()));
    params.serial_number = Some(serial.as_bytes().to_vec().into());
    (params.not_before, params.not_after) = (now.into(), (now + DEADLINE * 10).into());
    let certificate = params.signed_by(&key, root).unwrap();
    identity(&PrivateKey::from_pkcs8(key.serialized_der()).unwrap(), vec![certificate.der().to_vec()])
}

#[tokio::test]
async fn under_an_external_root_only_the_imported_certificate_is_the_node() {
    const CLOUD: &str = "/spire/agent/aws_iid/1/r/i-1";
    let (server, spire, other) = (Server::start("a.test", "").await, new_root("spire"), new_root("other"));
    let roots = |root: &CertifiedIssuer<'_, KeyPair>| {
        vec![types::X509Certificate { asn1: root.der().to_vec(), tainted: false }]
    };
    let append = AppendBundleRequest { x509_authorities: roots(&other), ..Default::default() };
    BundleClient::new(server.admin_channel().await).append_bundle(append).await.unwrap();
    let agent = types::Agent {
        id: wire_id(CLOUD),
        attestation_type: "aws_iid".into(),
        x509svid_serial_number: "255".into(),
        x509svid_expires_at: i64::MAX,
        selectors: wire_selectors(&["x"]),
        ..Default::default()
    };
    let bundle = types::Bundle { trust_domain: "a.test".into(), x509_authorities: roots(&spire), ..Default::default() };
    let finish = Some(Finish { bundle: Some(bundle.encode_to_vec()), is_whole: true, ..Default::default() });
    let entries =
        [wire_entry("alias", "/spire/server"), wire_entry("web", "/alias")].map(|one| one.encode_to_vec()).into();
    let request = v1::ImportRequest { agents: vec![agent.encode_to_vec()], entries, finish, ..Default::default() };
    ImporterClient::new(server.admin_channel().await).import(tokio_stream::once(request)).await.unwrap();

    let (serial, native) = ("ff".parse().unwrap(), Node::join(&server, Make::Spire, "/native").await);
    let as_node = async |svid: Identity| Remote::connect(&server, Some(&svid)).await.authorized().await;
    assert_eq!(as_node(agent_svid(&spire, CLOUD, serial)).await.unwrap(), ["/web"]);
    assert_eq!(code(as_node(agent_svid(&spire, CLOUD, "fe".parse().unwrap())).await), Code::Unavailable);
    assert_eq!(reason(as_node(agent_svid(&other, CLOUD, serial)).await), Reason::AgentNotActive);
    for copied in [serial, leaf(&native.svid).serial] {
        assert_eq!(reason(as_node(agent_svid(&spire, native.id.path(), copied)).await), Reason::AgentNotActive);
    }

    // The node's selectors, and so its alias, outlast the change of agent.
    let invite = server.admin(["node", "invite", "--replace", &server.id(CLOUD)]).ok().await;
    let (token, remote) = (
        invite.parse::<bonafide_proto::invite::Invite>().unwrap().token.unwrap(),
        Remote::connect(&server, None).await,
    );
    remote.redeem(Make::Bonafide, &PrivateKey::generate().unwrap(), &token).await.unwrap();
    assert_eq!(remote.authorized().await.unwrap(), ["/web"]);
    // Only evidence that is held as used can be reopened.
    server.admin(["node", "evict", &server.id(CLOUD)]).ok().await;
    server.admin(["node", "reopen", &server.id(CLOUD)]).ok().await;
    server.admin("import finish").ok().await;
    assert_eq!(bundle_of(&server).await.x509_authorities.len(), 2);
}

#[tokio::test]
async fn a_rotation_waits_for_spire_and_a_withdrawn_key_never_comes_back() {
    let (spire, ours) = pair("--refresh-hint 1s").await;
    let spires = bundle_of(&spire).await;
    import(&ours, &spire, "").ok().await;
    let key = async || ours.admin("rotate status").json().await["keys"][0].clone();
    ours.admin("rotate x509 --skip-prompt").ok().await;
    let waits_only_for_spire = async || {
        let status = ours.admin("rotate status").ok().await;
        status.contains("SPIRE to be given the new key") && !status.contains("verifiers to")
    };
    eventually("the notice is over", waits_only_for_spire).await;
    assert_eq!(key().await["privateKeyVersion"], 1);
    assert_eq!(import(&ours, &spire, "").json().await["keys_given_to_spire"], 1);
    eventually("the new key signs", async || key().await["privateKeyVersion"] == 2).await;

    let token = crate::federation::kit::mint(&ours, "/web").await;
    let withdrawn = jws::Unverified::parse(&token).unwrap().header.kid.unwrap();
    ours.admin("rotate jwt --emergency --skip-prompt --wait").ok().await;
    ours.admin("rotate x509 --emergency --skip-prompt --wait").ok().await;
    import(&ours, &spire, "").ok().await;
    let bundle = bundle_of(&ours).await;
    assert!(bundle_of(&spire).await.jwt_authority(&withdrawn).is_some() && bundle.jwt_authority(&withdrawn).is_none());
    assert_eq!((bundle.x509_authorities.len(), bundle.jwt_authorities.len()), (2, 2));
    assert!(spires.fingerprints().all(|key| bundle.fingerprints().any(|held| held == key)));
}
