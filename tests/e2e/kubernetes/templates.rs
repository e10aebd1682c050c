//! Entries that the server fills in.

use std::collections::BTreeMap;

use bonafide_core::{Side, Trust, verify_x509};
use bonafide_proto::{
    envoy::secret::{DiscoveryRequest, SECRET_TYPE, secret_discovery_service_client::SecretDiscoveryServiceClient},
    spire::entry::{self, entry_client::EntryClient},
    v1,
};
use bonafide_testkit::*;
use bonafide_tls::{PrivateKey, clock};
use serde_json::{Value, json};
use tonic::{Code, Streaming};

use super::api_server::{ApiServer, attest, pod, review};
use crate::{
    federation::kit::write_file,
    policy::{permitting, set},
    simulated::{Make, Remote, bundle_of, code, wire_entry},
};

const TEMPLATE: &str = "spiffe://a.test/ns/{k8s.ns}/sa/{k8s.sa}";
const WORKER: &str = "spiffe://a.test/ns/payments/sa/worker";

fn create(server: &Server, id: &str, flags: &str) -> Command {
    server.admin(format!("entry create --parent spiffe://a.test/k1 --id {id} {flags}"))
}

/// With the alias `/k1` for the cluster's nodes.
async fn start(api: &ApiServer, more: &str) -> Server {
    let config = api.config(&format!("allowed_namespace_label_keys = ['tenant']\n{more}"));
    // No heartbeat comes within a test, so a change arrives only if it is pushed.
    let server = Server::start("a.test", format!("{config} --revocation-bound 1h")).await;
    let alias = "--id spiffe://a.test/k1 --parent spiffe://a.test/spire/server --selector k8s_psat:cluster:k1";
    server.admin(format!("entry create {alias}")).ok().await;
    server
}

fn namespace(name: &str, tenant: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"tenant": tenant}}})
}

/// The ID and tenant of the SVID that the node gets for that entry.
async fn sign(server: &Server, node: &Remote, entry_id: &str) -> Result<(String, Option<String>), Code> {
    let csr = PrivateKey::generate().unwrap().csr().unwrap();
    let der = node.sign_x509(Make::Bonafide, &[entry_id], &csr).await.unwrap().remove(0)?;
    let mut bundle = bundle_of(server).await;
    bundle.x509_authorities.iter_mut().for_each(|root| root.stamping = true);
    let trust = Trust::of_bundle("a.test".parse().unwrap(), bundle.into());
    let peer = verify_x509(&[der.into()], Side::Client, &trust, clock::now()).unwrap();
    Ok((peer.id().to_string(), peer.attributes().get("tenant").cloned()))
}

/// What a node has been pushed.
struct Pushed {
    updates: Streaming<v1::Update>,
    entries: BTreeMap<String, v1::Entry>,
}

impl Pushed {
    async fn until(&mut self, holds: impl Fn(&BTreeMap<String, v1::Entry>) -> bool) {
        while !holds(&self.entries) {
            let update = next_message(&mut self.updates).await.unwrap();
            self.entries.retain(|id, _| !update.deleted_entries.contains(id));
            self.entries.extend(update.entries.into_iter().map(|entry| (entry.id.clone(), entry)));
        }
    }
}

#[tokio::test]
async fn a_busy_api_server_is_waited_for_and_a_list_goes_on_from_its_page() {
    let api = ApiServer::start().await;
    api.put("pods", pod("listed", "n1", "payments", "worker"));
    api.be_busy();
    let server = start(&api, "").await;
    create(&server, TEMPLATE, "--entry-id t --selector k8s:ns:payments").ok().await;
    let node = attest(&server, "k1", &review("n1")).await.unwrap();
    let mut pushed = Pushed { updates: node.follow(0).await.unwrap(), entries: BTreeMap::new() };
    pushed.until(|entries| entries.contains_key("t/listed")).await;
    api.put("pods", pod("watched", "n1", "payments", "worker"));
    pushed.until(|entries| entries.contains_key("t/watched")).await;
    assert!(!api.was_asked_early());
}

#[tokio::test]
async fn a_node_gets_the_identities_of_its_own_live_pods_and_no_others() {
    let api = ApiServer::start().await;
    let server = start(&api, "").await;
    let flags = "--entry-id t --selector k8s:cluster:k1 --attribute tenant={k8s.ns-label:tenant}";
    create(&server, TEMPLATE, flags).ok().await;
    create(&server, "spiffe://a.test/other/{k8s.sa}", "--entry-id other --selector k8s:ns:other").ok().await;
    let node = attest(&server, "k1", &review("n1")).await.unwrap();
    let mut pushed = Pushed { updates: node.follow(0).await.unwrap(), entries: BTreeMap::new() };
    let revision = server.admin("status").json().await["revision"].clone();

    let mut mirror = pod("mirror", "n1", "payments", "worker");
    mirror["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "hash"});
    api.put("namespaces", namespace("payments", "acme"));
    let (far, unlabelled) = (pod("far", "n2", "payments", "worker"), pod("unlabelled", "n1", "plain", "worker"));
    [mirror, far, unlabelled, pod("p", "n1", "payments", "worker")].into_iter().for_each(|one| api.put("pods", one));
    pushed.until(|entries| entries.contains_key("t/p")).await;
    assert_eq!(pushed.entries.keys().collect::<Vec<_>>(), ["other", "t", "t/p"]);
    assert_eq!(pushed.entries["t/p"].selectors, ["k8s:pod-uid:p"]);
    assert_eq!(sign(&server, &node, "t/p").await, Ok((WORKER.into(), Some("acme".into()))));
    assert_eq!(server.admin("status").json().await["revision"], revision);
    for id in ["t/far", "t/mirror", "t/node", "t/"] {
        assert_eq!(sign(&server, &node, id).await, Err(Code::PermissionDenied), "{id}");
        assert_eq!(code(node.sign_jwt(Make::Spire, id, &["api"]).await), Code::PermissionDenied, "{id}");
    }
    for id in ["t", "t/unlabelled", "other/p"] {
        assert_eq!(sign(&server, &node, id).await, Err(Code::NotFound), "{id}");
    }

    api.put("namespaces", namespace("payments", "zenith"));
    pushed.until(|entries| entries.get("t/p").is_some_and(|entry| entry.attributes["tenant"] == "zenith")).await;

    let revoked = server.admin(["revoke", "id", WORKER]).run().await;
    assert!(revoked.code == 0 && !revoked.stderr.contains("spelling"), "{}", revoked.stderr);
    pushed.until(|entries| !entries.contains_key("t/p")).await;
    assert_eq!(sign(&server, &node, "t/p").await, Err(Code::NotFound));
    server.admin(["revoke", "lift", WORKER]).ok().await;
    pushed.until(|entries| entries.contains_key("t/p")).await;

    // Its node never confirms the deletion, so it stays in the API.
    let mut deleted = pod("p", "n1", "payments", "worker");
    deleted["metadata"]["deletionTimestamp"] = "2099-01-01T00:00:00Z".into();
    api.put("pods", deleted.clone());
    pushed.until(|entries| entries["t/p"].expires_at == 4_070_908_800).await;
    assert!(sign(&server, &node, "t/p").await.is_ok());
    deleted["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z".into();
    api.put("pods", deleted);
    pushed.until(|entries| !entries.contains_key("t/p")).await;
    assert_eq!(sign(&server, &node, "t/p").await, Err(Code::NotFound));
}

#[tokio::test]
async fn without_the_api_server_nothing_is_signed_and_nothing_is_taken_away() {
    let api = ApiServer::start().await;
    let mut server = start(&api, "max_watch_age = '3s'").await;
    ["p", "q"].into_iter().for_each(|name| api.put("pods", pod(name, "n1", "payments", "worker")));
    api.put("pods", pod("far", "n2", "payments", "worker"));
    create(&server, TEMPLATE, "--entry-id t --selector k8s:ns:payments").ok().await;
    let (agent, n2) = (api.agent(&server).await, attest(&server, "k1", &review("n2")).await.unwrap());
    let svids = async || agent.metric("bonafide_agent_x509_svids").await;
    eventually("both pods have an SVID", async || svids().await == 2.0).await;

    api.stop();
    eventually("signing stops", async || sign(&server, &n2, "t/far").await == Err(Code::Unavailable)).await;
    server.restart().await;
    server.create_entry("/plain", "/k1", "").await;
    agent.wait_for_svid("spiffe://a.test/plain").await;
    assert_eq!(svids().await, 3.0);

    api.delete("pods", "q");
    api.resume();
    eventually("the deleted pod's SVID goes", async || svids().await == 2.0).await;
    // This time the server has a version to go on from, which the API server has forgotten.
    api.stop();
    api.delete("pods", "p");
    api.resume();
    eventually("the server lists again", async || svids().await == 1.0).await;
    assert_eq!(server.metric("bonafide_server_cluster_pods").await, 3.0);
}

#[tokio::test]
async fn an_identity_from_node_evidence_is_served_like_any_other() {
    const ID: &str = "spiffe://a.test/k1/n1";
    let api = ApiServer::start().await;
    let server = start(&api, "").await;
    let flags = format!("--entry-id t --selector {} --serves api", own_uid_selector());
    create(&server, "spiffe://a.test/{k8s.cluster}/{node.k8s_psat:agent_node_name}", &flags).ok().await;
    set(&server, "api", &permitting("Read")).ok().await;
    let agent = api.agent(&server).await;
    agent.wait_for_svid(ID).await;
    let token = agent.fetch_jwt("api").await.unwrap();
    assert_eq!(agent.validate_jwt(&token, "api").await.unwrap(), ID);
    let by_id =
        DiscoveryRequest { resource_names: vec![ID.into()], type_url: SECRET_TYPE.into(), ..Default::default() };
    let secrets = SecretDiscoveryServiceClient::new(agent.channel().await).fetch_secrets(by_id).await.unwrap();
    assert_eq!(secrets.get_ref().resources.len(), 1);
    let mut local = v1::local_client::LocalClient::new(agent.channel_with_header().await);
    let mut rules = local.watch_rules(v1::WatchTrustRequest {}).await.unwrap().into_inner();
    assert_eq!(next_message(&mut rules).await.unwrap().policies.unwrap().audiences.len(), 1);
    let explain = async || agent.workload(format!("explain --pid {}", agent.pid())).json().await;
    let explained = explain().await;
    assert_eq!((&explained["matches"][0]["id"], &explained["nearest"]), (&json!(ID), &json!([])));

    server.admin(["revoke", "id", ID]).ok().await;
    eventually("the token leaves the cache", async || agent.fetch_jwt("api").await.is_err()).await;
    assert!(explain().await["nearest"][0]["note"].as_str().unwrap().contains("has not filled this template in"));
}

#[tokio::test]
async fn templates_are_checked_exported_and_applied_and_spire_sees_none() {
    let api = ApiServer::start().await;
    let server = start(&api, "").await;
    for (id, flags, code, why) in [
        ("/{k8s.pod-name}", "--selector k8s:ns:a", 2, "can't be filled in"),
        ("/web", "--selector k8s:ns:a --attribute app={k8s.pod-label:app}", 1, "can't be filled in"),
        ("/{k8s.ns-label:team}", "--selector k8s:ns:a", 1, "allowed_namespace_label_keys"),
        ("/{node.x509pop:subject:cn}", "--selector unix:uid:1", 1, "x509pop"),
        ("/{k8s.ns}", "--selector k8s:ns:a --admin", 1, "a template can't"),
        ("/web", "--selector k8s:pod-label:app:web k8s:container-name:web", 1, "add one that they can't choose"),
        ("/web", "--selector docker:label:app:web docker:env:A=b", 1, "add one that they can't choose"),
    ] {
        create(&server, &server.id(id), flags).run().await.fails(code, why);
    }
    create(&server, TEMPLATE, "--entry-id t --selector k8s:cluster:k1").ok().await;
    create(&server, WORKER, "--entry-id u --selector k8s:ns:a --attribute tenant={k8s.ns-label:tenant}").ok().await;

    let mut spire = EntryClient::new(server.admin_channel().await);
    assert_eq!(spire.count_entries(entry::CountEntriesRequest::default()).await.unwrap().get_ref().count, 1);
    assert_eq!(
        code(spire.get_entry(entry::GetEntryRequest { id: "u".into(), output_mask: None }).await),
        Code::NotFound
    );
    let update = entry::BatchUpdateEntryRequest { entries: vec![wire_entry("t", "/k1")], ..Default::default() };
    let results = spire.batch_update_entry(update).await.unwrap().into_inner().results;
    assert_eq!(crate::simulated::codes(&results), [Code::NotFound]);
    assert_eq!(attest(&server, "k1", &review("n1")).await.unwrap().authorized().await.unwrap(), [""; 0]);

    let exported = server.admin("export").ok().await;
    server.admin(["entry", "delete", TEMPLATE, "u"]).ok().await;
    let apply = |server: &Server| server.admin("apply -f").arg(write_file(server, "all.toml", &exported));
    apply(&server).ok().await;
    assert_eq!(server.admin("export").ok().await, exported);
    assert_eq!(server.admin(["entry", "list", "--id", TEMPLATE]).json().await[0]["entry_id"], "t");
    apply(&Server::start("a.test", "").await).run().await.fails(1, "watches no cluster");
}
