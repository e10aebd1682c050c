//! An agent's life: joining, restarting, outages, and being thrown out.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use bonafide_core::{Freshness, pem};
use bonafide_proto::{
    trust_stream::TrustReceiver,
    v1::{WatchTrustRequest, local_client::LocalClient},
};
use bonafide_testkit::*;
use bonafide_tls::clock;
use tonic::{Code, Streaming};

const WEB: &str = "spiffe://a.test/web";

/// A server on whose node `/node` this test is `/web`.
async fn server(flags: &str) -> Server {
    let server = Server::start("a.test", flags).await;
    server.create_entry("/web", "/node", "").await;
    server
}

async fn end_of<T>(stream: &mut Streaming<T>) -> Code {
    loop {
        if let Err(status) = next_message(stream).await {
            return status.code();
        }
    }
}

async fn fails_with(agent: &Agent, code: i32, message: &str) {
    assert_eq!(agent.exited().await, code);
    assert!(agent.logs().contains(message), "expected {message:?}");
}

async fn wait_until_connected(agent: &Agent, connected: bool) {
    let is_so = async || agent.metric("bonafide_agent_connected").await == f64::from(connected);
    eventually(&format!("connected is {connected}"), is_so).await;
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn a_caller_that_connects_at_once_gets_its_svid_and_nothing_secret_is_kept() {
    let server = server("").await;
    let invite = server.invite("/node").await;
    let agent = Agent::spawn(&invite, "--log-level debug --socket-mode 0660");
    agent.started().await;
    assert_eq!(agent.fetch_x509().await.unwrap().svids[0].spiffe_id, WEB);
    assert_eq!([agent.data_dir(), agent.data_dir().join("node.json"), agent.socket()].map(mode), [0o700, 0o600, 0o660]);

    let mut stream = agent.x509_stream().await.unwrap();
    assert_eq!(agent.terminate().await, 0);
    assert_eq!(end_of(&mut stream).await, Code::Unavailable);
    let mut files: Vec<_> = fs::read_dir(agent.data_dir()).unwrap().map(|file| file.unwrap().file_name()).collect();
    files.sort();
    assert_eq!(files, ["lock", "node.json"]);
    let token = invite.rsplit('/').next().unwrap();
    assert!(!fs::read_to_string(agent.data_dir().join("node.json")).unwrap().contains(token));
    assert!(!agent.logs().contains(token));
}

#[tokio::test]
async fn it_restarts_after_its_svid_has_expired_with_or_without_the_spent_invite() {
    let server = server("--x509-ttl 5s").await;
    let invite = server.invite("/node").await;
    let mut agent = Agent::join(&invite, "").await;
    agent.kill();
    let latest_end = clock::now().unix() + 6;
    eventually("the node's SVID has expired", async || clock::now().unix() > latest_end).await;
    agent.restart().await;
    assert_eq!(agent.fetch_x509().await.unwrap().svids[0].spiffe_id, WEB);
    agent.respawn(["--join", &invite]);
    agent.started().await;
    assert_eq!(agent.fetch_x509().await.unwrap().svids[0].spiffe_id, WEB);
    assert_eq!(server.admin("node list").json().await.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_bad_invite_ends_it_with_the_cause() {
    let (server, other) = tokio::join!(server(""), Server::start("a.test", ""));
    let invite = server.invite("/node").await;
    let mut joined = Agent::join(&invite, "").await;
    fails_with(&Agent::spawn(&invite, ""), 1, "get a new invite").await;

    let damaged = Agent::spawn("bonafide://nowhere/a.test/pin/s3cret", "");
    fails_with(&damaged, 2, "the invite has no HOST:PORT").await;
    assert!(!damaged.logs().contains("s3cret"));

    // The same domain's name under another key: the token must not be sent there, and so stays good.
    let fresh = server.invite("/second").await;
    let mut misled = Agent::spawn(&fresh.replace(&server.address().to_string(), &other.address().to_string()), "");
    fails_with(&misled, 1, "not the one in the invite").await;
    misled.respawn(["--join", &fresh]);
    eventually("it joins the right server", async || misled.is_ready().await).await;

    joined.respawn(["--join", &other.invite("/node").await]);
    fails_with(&joined, 1, "has joined trust domain a.test").await;
}

#[tokio::test]
async fn a_new_invite_moves_it_to_a_new_address() {
    let server = server("").await;
    let (mut agent, relay) = server.relayed_agent("/node").await;
    relay.reset();
    agent.respawn(["--join", &server.invite("/unused").await]);
    agent.started().await;
    agent.wait_for_svid(WEB).await;
    agent.restart().await;
    agent.wait_for_svid(WEB).await;
}

#[tokio::test]
async fn it_waits_for_a_server_that_is_not_there_yet() {
    let server = server("").await;
    let relay = Relay::to(server.address()).await;
    relay.reset();
    let agent = Agent::spawn(&server.invite_at("/node", relay.address()).await, "");
    agent.started().await;
    assert_eq!(agent.get("/ready").await.0, 503);
    assert_eq!(agent.fetch_x509().await.unwrap_err().code(), Code::Unavailable);
    relay.restore();
    agent.wait_for_svid(WEB).await;
}

#[tokio::test]
async fn eviction_withdraws_identities_and_a_new_invite_brings_a_new_key() {
    let server = server("").await;
    let mut agent = server.agent("/node").await;
    let kept = || fs::read(agent.data_dir().join("node.json")).unwrap();
    let (before, mut stream) = (kept(), agent.x509_stream().await.unwrap());
    server.admin("node evict spiffe://a.test/node").ok().await;
    assert_eq!(end_of(&mut stream).await, Code::PermissionDenied);
    fails_with(&agent, 1, "get a new invite").await;

    agent.respawn(["--join", &server.invite("/node").await]);
    agent.started().await;
    agent.wait_for_svid(WEB).await;
    assert!(fs::read(agent.data_dir().join("node.json")).unwrap() != before);
}

#[tokio::test]
async fn a_ban_withdraws_identities_and_outlasts_a_restart() {
    let server = server("").await;
    let mut agent = server.agent("/node").await;
    let mut stream = agent.x509_stream().await.unwrap();
    server.admin("node ban spiffe://a.test/node").ok().await;
    assert_eq!(end_of(&mut stream).await, Code::PermissionDenied);
    fails_with(&agent, 1, "banned").await;
    agent.respawn("");
    fails_with(&agent, 1, "banned").await;
}

#[tokio::test]
async fn an_x509pop_node_joins_with_each_kind_of_key_and_again_after_an_eviction() {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
    let directory = temp_dir();
    let write = |name: &str, label, der: &[u8]| {
        let path = directory.path().join(name);
        fs::write(&path, pem::encode(label, [der]).replace('\n', "\r\n")).unwrap();
        path.display().to_string()
    };
    let params = |name: &str, is_ca, usage| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        (params.is_ca, params.key_usages) = (is_ca, vec![usage]);
        params
    };
    let root = params("root", IsCa::Ca(BasicConstraints::Unconstrained), KeyUsagePurpose::KeyCertSign);
    let root =
        CertifiedIssuer::self_signed(root, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()).unwrap();
    let server = server(&format!("--x509pop-ca {}", write("root.pem", "CERTIFICATE", root.der()))).await;
    let alias = "--id spiffe://a.test/node --parent spiffe://a.test/spire/server --selector x509pop:subject:cn:host";
    server.admin("entry create").args(alias).ok().await;
    let invite = server.admin(format!("node invite --no-token --address {}", server.address())).ok().await;
    fails_with(&Agent::spawn(&invite, ""), 1, "--x509pop-cert").await;

    for algorithm in [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P521_SHA512, &rcgen::PKCS_RSA_SHA256] {
        let key = KeyPair::generate_for(algorithm).unwrap();
        let leaf = params("host", IsCa::NoCa, KeyUsagePurpose::DigitalSignature).signed_by(&key, &root).unwrap();
        let certificate = write("host.pem", "CERTIFICATE", leaf.der());
        let key = write("host.key", "PRIVATE KEY", key.serialized_der());
        let agent = Agent::join(&invite, ["--x509pop-cert", &certificate, "--x509pop-key", &key]).await;
        let before = leaf_of(&agent.wait_for_svid(WEB).await).serial;

        let nodes = server.admin("node list").json().await;
        let node = nodes.as_array().unwrap().iter().find(|node| node["connected"] == true).unwrap();
        let evict = || server.admin(["node", "evict", node["id"].as_str().unwrap()]).ok();
        evict().await;
        eventually("it has joined again", async || leaf_of(&agent.wait_for_svid(WEB).await).serial != before).await;
        agent.kill();
        evict().await;
    }
}

#[tokio::test]
async fn through_an_outage_it_serves_what_is_unexpired_and_then_recovers() {
    let mut server = server("--x509-ttl 8s --jwt-ttl 8s").await;
    let agent = server.agent("/node").await;
    let mut stream = agent.x509_stream().await.unwrap();
    agent.fetch_jwt("cached").await.unwrap();
    server.kill();
    wait_until_connected(&agent, false).await;

    let expires_at = leaf_of(&agent.fetch_x509().await.unwrap().svids[0]).not_after;
    agent.fetch_jwt("cached").await.unwrap();
    assert_eq!(agent.fetch_jwt("new").await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(end_of(&mut stream).await, Code::Unavailable);
    assert!(clock::now().unix() >= expires_at);
    assert_eq!(agent.fetch_x509().await.unwrap_err().code(), Code::Unavailable);
    eventually("the token runs out", async || agent.fetch_jwt("cached").await.is_err()).await;

    server.restart().await;
    assert!(leaf_of(&agent.wait_for_svid(WEB).await).not_after > expires_at);
    agent.fetch_jwt("cached").await.unwrap();
}

#[tokio::test]
async fn what_changed_during_an_outage_arrives_and_what_did_not_is_kept() {
    let server = server("").await;
    let doomed = server.create_entry("/doomed", "/node", "").await;
    let (agent, relay) = server.relayed_agent("/node").await;
    let mut stream = agent.x509_stream().await.unwrap();
    let before = next_message(&mut stream).await.unwrap().svids;
    relay.reset();
    server.delete_entry(&doomed).await;
    server.create_entry("/new", "/node", "").await;
    relay.restore();
    let after = next_message(&mut stream).await.unwrap().svids;
    assert_eq!(after.iter().map(|svid| &svid.spiffe_id).collect::<Vec<_>>(), [WEB, "spiffe://a.test/new"]);
    assert_eq!(after[0], before[0]);
}

#[tokio::test]
async fn a_hung_server_delays_no_cached_token() {
    let server = server("").await;
    let agent = server.agent("/node").await;
    let token = agent.fetch_jwt("api").await.unwrap();
    server.pause().await;
    tokio::select! {
        biased;
        answer = agent.fetch_jwt("new") => panic!("a hung server answered: {answer:?}"),
        () = async {
            for _ in 0..20 {
                assert_eq!(agent.fetch_jwt("api").await.unwrap(), token);
            }
        } => {}
    }
}

#[tokio::test]
async fn a_token_whose_refresh_hangs_is_served_meanwhile() {
    let server = server("--jwt-ttl 12s").await;
    let agent = server.agent("/node").await;
    let (token, fetched) = (agent.fetch_jwt("api").await.unwrap(), clock::now().unix());
    server.pause().await;
    // It is due after a third of its lifetime. A call that waited for the refresh would fail, or outlast the token.
    let is_past_due = async || {
        assert_eq!(agent.fetch_jwt("api").await.unwrap(), token);
        clock::now().unix() >= fetched + 6
    };
    eventually("its refresh is overdue", is_past_due).await;
    server.resume();
    eventually("the refresh ends", async || agent.fetch_jwt("api").await.is_ok_and(|new| new != token)).await;
}

#[tokio::test]
async fn trust_goes_stale_and_expires_behind_a_silent_link_and_recovers() {
    let server = server("--revocation-bound 2s --max-stale 6s").await;
    let (agent, relay) = server.relayed_agent("/node").await;
    let token = agent.fetch_jwt("api").await.unwrap();
    let mut receiver = TrustReceiver::new(clock::uptime());
    let mut updates = LocalClient::new(agent.channel_with_header().await)
        .watch_trust(WatchTrustRequest {})
        .await
        .unwrap()
        .into_inner();
    let mut receiver_sees = async |wanted| {
        // Without pauses: a message that waits to be read grows old.
        let read = async {
            let mut apply = |update| receiver.apply(update, clock::uptime()).unwrap();
            while apply(next_message(&mut updates).await.unwrap()).freshness("a.test", clock::now()) != wanted {}
        };
        in_time(&format!("a receiver's trust to be {wanted}"), read).await;
    };
    let refused_as = async |cause| {
        let is_so =
            async || agent.validate_jwt(&token, "api").await.is_err_and(|status| status.message().contains(cause));
        eventually(&format!("a token is refused because trust {cause}"), is_so).await;
    };
    receiver_sees(Freshness::Fresh).await;
    eventually("the token validates", async || agent.validate_jwt(&token, "api").await).await;

    relay.stall();
    refused_as("is stale").await;
    wait_until_connected(&agent, false).await;
    refused_as("has expired").await;
    receiver_sees(Freshness::Expired).await;
    assert_eq!(agent.metric(r#"bonafide_agent_trust_state{trust_domain="a.test",state="expired"}"#).await, 1.0);
    assert!(agent.metric("bonafide_agent_trust_age_seconds").await >= 6.0);
    assert_eq!(agent.get("/ready").await.0, 503);
    assert_eq!(agent.fetch_x509().await.unwrap().svids[0].spiffe_id, WEB);

    relay.restore();
    receiver_sees(Freshness::Fresh).await;
    eventually("the token validates again", async || agent.validate_jwt(&token, "api").await).await;
    eventually("the agent is ready", async || agent.is_ready().await).await;
}

#[tokio::test]
async fn it_prefetches_up_to_the_bound_and_signs_the_rest_on_demand() {
    let server = server("").await;
    for path in ["/second", "/third"] {
        server.create_entry(path, "/node", "").await;
    }
    let agent = Agent::join(&server.invite("/node").await, "--prefetch 2").await;
    eventually("two are prefetched", async || agent.metric("bonafide_agent_x509_svids").await == 2.0).await;
    assert_eq!(agent.fetch_x509().await.unwrap().svids.len(), 3);
    assert_eq!(agent.metric("bonafide_agent_signings_total").await, 3.0);
}

#[tokio::test]
async fn a_reissue_replaces_the_svid_and_the_cached_token_at_once() {
    let server = server("").await;
    let agent = server.agent("/node").await;
    let mut stream = agent.x509_stream().await.unwrap();
    let (before, token) = (next_message(&mut stream).await.unwrap(), agent.fetch_jwt("api").await.unwrap());
    agent.validate_jwt(&token, "api").await.unwrap();
    server.admin(["revoke", "id", WEB, "--reissue"]).ok().await;

    while next_message(&mut stream).await.unwrap().svids[0].x509_svid_key == before.svids[0].x509_svid_key {}
    assert!(agent.validate_jwt(&token, "api").await.unwrap_err().message().contains("revoked"));
    assert_eq!(agent.validate_jwt(&agent.fetch_jwt("api").await.unwrap(), "api").await.unwrap(), WEB);
    eventually("the CRL changes", async || agent.fetch_x509().await.unwrap().crl != before.crl).await;
}

#[tokio::test]
async fn a_revoked_node_serves_nothing_until_that_is_lifted() {
    let server = server("").await;
    let agent = server.agent("/node").await;
    let (mut stream, token) = (agent.x509_stream().await.unwrap(), agent.fetch_jwt("api").await.unwrap());
    server.admin("revoke node spiffe://a.test/node").ok().await;
    assert_eq!(end_of(&mut stream).await, Code::PermissionDenied);
    assert_eq!(agent.fetch_jwt("api").await.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(agent.get("/ready").await.0, 503);

    server.admin("revoke lift spiffe://a.test/node").ok().await;
    agent.wait_for_svid(WEB).await;
    assert!(agent.validate_jwt(&token, "api").await.unwrap_err().message().contains("revoked"));
    assert_eq!(agent.validate_jwt(&agent.fetch_jwt("api").await.unwrap(), "api").await.unwrap(), WEB);
}

#[tokio::test]
async fn no_request_fails_while_the_nodes_own_svid_is_renewed() {
    let server = server("--x509-ttl 6s").await;
    let agent = server.agent("/node").await;
    let serial = async || server.admin("node list").json().await[0]["serial"].clone();
    let renewed = async {
        let first = serial().await;
        eventually("the node has a new SVID", async || serial().await != first).await;
    };
    // No audience comes twice, so each token needs the server.
    let ask = async {
        for audience in 0_u32.. {
            agent.fetch_jwt(&audience.to_string()).await.unwrap();
        }
    };
    tokio::select! { () = renewed => {} () = ask => {} }
    agent.fetch_jwt("last").await.unwrap();
}
