//! `bonafide revoke`, as our own nodes and a partner's see it.

use bonafide_core::{Serial, pem, x509};
use bonafide_proto::workload::X509svid;
use bonafide_testkit::*;
use bonafide_workload::{LiveTrust, Refusal, Side};
use serde_json::{Value, json};
use tonic::Code;
use x509_parser::{prelude::FromDer, revocation_list::CertificateRevocationList};

use crate::federation::{kit::*, stand_in::get};

const APP: &str = "spiffe://a.test/app";

/// `a.test`, whose node `/node` serves [`APP`], and a receiver in the partner domain `b.test`.
struct Pair {
    server: Server,
    agent: Agent,
    partner: Server,
    receiver: Agent,
    trust: LiveTrust,
}

struct Credentials {
    svid: X509svid,
    token: String,
}

impl Pair {
    async fn start() -> Self {
        let (server, partner) = tokio::join!(federating("a.test", ""), Server::start("b.test", ""));
        federate(&partner, &server, "").await;
        let (agent, receiver) = tokio::join!(app_on(&server, ""), app_on(&partner, "--federates-with a.test"));
        let trust = live_trust(&receiver).await;
        Self { server, agent, partner, receiver, trust }
    }

    fn verify(&self, svid: &X509svid) -> Result<(), Refusal> {
        self.trust.verify_x509(&x509::split(&svid.x509_svid).unwrap(), Side::Client).map(drop)
    }

    /// Waits until the workload holds credentials that the partner accepts.
    async fn good_credentials(&self) -> Credentials {
        let fetch = async || {
            let (svid, token) = (self.agent.wait_for_svid(APP).await, self.agent.fetch_jwt(API).await?);
            self.receiver.validate_jwt(&token, API).await?;
            self.verify(&svid)?;
            anyhow::Ok(Credentials { svid, token })
        };
        eventually("the partner accepts the workload", fetch).await
    }

    async fn wait_until_revoked(&self, Credentials { svid, token }: &Credentials) {
        wait_until_refused(&self.receiver, token, "is revoked").await;
        eventually("the partner refuses the SVID", async || matches!(self.verify(svid), Err(Refusal::Revoked(_))))
            .await;
    }

    async fn wait_until_denied(&self) {
        eventually("the workload has no identity", async || self.agent.fetch_x509().await.is_err()).await;
        assert!(self.agent.fetch_jwt(API).await.is_err());
    }
}

#[tokio::test]
async fn a_revoked_id_gets_nothing_until_it_is_lifted_and_lifting_revives_nothing() {
    let pair = Pair::start().await;
    let (old, bystander) = (pair.good_credentials().await, mint(&pair.server, "/app/bystander").await);
    let (mut stream, peer) = (pair.agent.x509_stream().await.unwrap(), pair.trust.verify_jwt(&old.token, API).unwrap());
    pair.server.admin(["revoke", "id", APP, "--reason", "key on a laptop"]).ok().await;
    pair.wait_until_revoked(&old).await;
    assert!(matches!(pair.trust.recheck(&peer), Err(Refusal::Revoked(_))));
    pair.receiver.validate_jwt(&bystander, API).await.unwrap();
    let ended = eventually("the open stream ends", async || next_message(&mut stream).await.err()).await;
    assert_eq!(ended.code(), Code::PermissionDenied);
    pair.wait_until_denied().await;
    assert_refused(try_mint(&pair.server, "/app").await, "is revoked");
    pair.server.admin(["revoke", "id", APP, "--reissue"]).run().await.fails(1, "lift it first");

    let listed = &pair.server.admin("revoke list").json().await[0];
    assert_eq!([&listed["kind"], &listed["subject"], &listed["reason"]], ["id", APP, "key on a laptop"]);
    assert_eq!(listed["blocking"], true);
    assert_eq!(pair.server.metric("bonafide_server_revocations").await, 1.0);

    pair.server.admin(["revoke", "lift", APP]).ok().await;
    pair.good_credentials().await;
    pair.wait_until_revoked(&old).await;
    assert_refused(pair.agent.validate_jwt(&old.token, API).await, "is revoked");
    assert_eq!(pair.agent.metric(r#"bonafide_agent_refused_tokens_total{reason="revoked"}"#).await, 1.0);
    pair.server.admin(["revoke", "lift", APP]).run().await.fails(1, "nothing to lift");
}

#[tokio::test]
async fn reissuing_an_id_or_a_node_replaces_its_credentials() {
    let pair = Pair::start().await;
    for subject in ["id spiffe://a.test/app", "node spiffe://a.test/node"] {
        let old = pair.good_credentials().await;
        pair.server.admin(format!("revoke {subject} --reissue")).ok().await;
        pair.wait_until_revoked(&old).await;
        assert_ne!(pair.good_credentials().await.svid.x509_svid_key, old.svid.x509_svid_key);
    }
}

#[tokio::test]
async fn one_credential_is_revoked_by_its_file_or_its_serial() {
    let pair = Pair::start().await;
    let first = pair.good_credentials().await;
    let chain = pem::encode("CERTIFICATE", x509::split(&first.svid.x509_svid).unwrap());
    let chain = write_file(&pair.server, "svid.pem", chain);
    pair.partner.admin("revoke svid").arg(&chain).run().await.fails(1, "only a.test can revoke");
    pair.server.admin("revoke svid").arg(&chain).ok().await;
    eventually("the SVID is refused", async || pair.verify(&first.svid).is_err()).await;
    pair.receiver.validate_jwt(&first.token, API).await.unwrap();

    let second = pair.good_credentials().await;
    let token = write_file(&pair.server, "token", format!("\u{feff}{}\r\n", second.token));
    pair.server.admin("revoke svid").arg(token).ok().await;
    wait_until_refused(&pair.receiver, &second.token, "is revoked").await;
    pair.verify(&second.svid).unwrap();
    let as_openssl_prints_it = format!("serial={}", leaf_of(&second.svid).serial.to_string().to_uppercase());
    pair.server.admin(["revoke", "svid", &as_openssl_prints_it]).ok().await;
    pair.wait_until_revoked(&second).await;
    pair.good_credentials().await;

    let mistyped = pair.server.admin("revoke id spiffe://a.test/wbe").run().await;
    assert!(mistyped.code == 0 && mistyped.stderr.contains("no entry has the ID"), "{mistyped:?}");
    pair.server.admin("revoke id spiffe://a.test/node").run().await.fails(1, "names a node");
    pair.server.admin("revoke svid 0123abcd").run().await.fails(1, "no unexpired certificate");
    let pasted = pair.server.admin(["revoke", "svid", &first.token]).run().await;
    pasted.fails(1, "no such file");
    assert!(!pasted.stderr.contains(&first.token) && !pair.server.logs().contains(&second.token));
}

#[tokio::test]
async fn a_revoked_node_returns_when_it_is_lifted_and_a_ban_revokes_all_that_it_was_issued() {
    let pair = Pair::start().await;
    let (old, same_id_elsewhere) = (pair.good_credentials().await, mint(&pair.server, "/app").await);
    pair.server.admin("revoke node spiffe://a.test/node").ok().await;
    pair.wait_until_revoked(&old).await;
    pair.wait_until_denied().await;

    pair.server.admin("revoke lift spiffe://a.test/node").ok().await;
    let new = pair.good_credentials().await;
    pair.server.admin("node ban spiffe://a.test/node").ok().await;
    pair.wait_until_revoked(&new).await;
    pair.wait_until_revoked(&old).await;
    pair.receiver.validate_jwt(&same_id_elsewhere, API).await.unwrap();
}

#[tokio::test]
async fn a_block_on_a_foreign_id_holds_whatever_its_issuer_does() {
    let mut pair = Pair::start().await;
    let old = pair.good_credentials().await;
    pair.partner.admin(["revoke", "id", APP, "--reissue"]).run().await.fails(1, "only its own domain");
    assert_eq!(pair.partner.admin(["revoke", "id", APP]).json().await["kind"], "block");
    wait_until_refused(&pair.receiver, &old.token, "is blocked").await;
    eventually("the SVID is blocked", async || matches!(pair.verify(&old.svid), Err(Refusal::Blocked(_)))).await;
    pair.agent.validate_jwt(&old.token, API).await.unwrap();

    pair.partner.admin("federation remove a.test").ok().await;
    pair.partner.restart().await;
    federate(&pair.partner, &pair.server, "").await;
    pair.receiver.restart().await;
    wait_until_accepted(&pair.receiver, &mint(&pair.server, "/other").await).await;
    assert_refused(pair.receiver.validate_jwt(&mint(&pair.server, "/app").await, API).await, "is blocked");
    pair.partner.admin(["revoke", "lift", APP]).ok().await;
    wait_until_accepted(&pair.receiver, &old.token).await;
}

#[tokio::test]
async fn revocations_outlast_restarts_on_both_sides_and_reach_a_partner_that_was_away() {
    let mut pair = Pair::start().await;
    let (old, missed, good) =
        tokio::join!(pair.good_credentials(), mint(&pair.server, "/missed"), mint(&pair.server, "/good"));
    pair.server.admin(["revoke", "id", APP]).ok().await;
    pair.wait_until_revoked(&old).await;
    pair.partner.kill();
    pair.server.admin("revoke id spiffe://a.test/missed").ok().await;
    pair.server.kill();

    // What comes from disk is stale however young it is, and still holds the revocation.
    pair.partner.restart().await;
    pair.receiver.restart().await;
    assert_eq!(edge(&pair.partner, "a.test").await["state"], "stale");
    wait_until_refused(&pair.receiver, &good, "is stale").await;
    assert_refused(pair.receiver.validate_jwt(&old.token, API).await, "is revoked");

    pair.server.restart().await;
    wait_until_accepted(&pair.receiver, &good).await;
    assert_refused(pair.receiver.validate_jwt(&missed, API).await, "is revoked");
    assert_refused(try_mint(&pair.server, "/app").await, "is revoked");
}

#[tokio::test]
async fn status_and_the_drill_name_the_nodes_that_have_not_confirmed() {
    let server = Server::start("a.test", "").await;
    let (_near, (_far, link)) = tokio::join!(server.agent("/near"), server.relayed_agent("/far"));
    server.admin("revoke status").run().await.fails(1, "nothing is revoked");
    for (subject, error) in [
        ("id spiffe://a.test", "no path"),
        ("id spiffe://a.test/spire/server", "not a workload's"),
        ("node spiffe://a.test/no", "no node"),
    ] {
        server.admin(format!("revoke {subject}")).run().await.fails(1, error);
    }
    let drill = server.admin("revoke drill --timeout 40s").json().await;
    let times = drill["nodes"].as_array().unwrap().iter().filter_map(|node| node["confirmed_ms"].as_f64());
    assert!(times.count() == 2 && drill["id"].as_str().unwrap().starts_with("spiffe://a.test/spire/drill/"), "{drill}");
    assert_eq!(server.admin("revoke list").json().await[0]["subject"], drill["id"]);

    link.stall();
    server.admin(["revoke", "id", APP]).ok().await;
    let confirmed_by = async |count: u32| {
        let status = async || Some(server.admin(["revoke", "status", APP]).json().await);
        eventually("the nodes confirm", async || status().await.filter(|status| status["confirmed"] == count)).await
    };
    assert_eq!(confirmed_by(1).await["unconfirmed"][0]["aliases"], json!(["spiffe://a.test/far"]));
    let failed = server.admin("revoke drill --timeout 200ms").run().await;
    failed.fails(1, "of 2 nodes did not confirm");
    assert!(failed.stdout.lines().any(|line| line.contains("/far") && line.contains("no: ")), "{failed:?}");
    link.restore();
    assert_eq!(confirmed_by(2).await["unconfirmed"], json!([]));
}

/// The serials in a CRL, which must be the root's and outlast every SVID.
fn serials(crl: &[u8], root: &[u8]) -> Vec<Serial> {
    let (_, crl) = CertificateRevocationList::from_der(crl).unwrap();
    crl.verify_signature(x509::parse(root).unwrap().public_key()).unwrap();
    let now = bonafide_tls::clock::now().unix();
    assert!(crl.last_update().timestamp() < now - 60 && crl.next_update().unwrap().timestamp() > now + 86_400);
    crl.iter_revoked_certificates().map(|one| Serial::from_bytes(one.raw_serial()).unwrap()).collect()
}

#[tokio::test]
async fn the_crl_lists_what_was_revoked_wherever_it_is_served() {
    let mut server = federating("a.test", "").await;
    server.create_entry("/kept", "/node", "").await;
    let agent = app_on(&server, "").await;
    let revoked = agent.wait_for_svid(APP).await;
    let (serial, root) = (leaf_of(&revoked).serial, &revoked.bundle);
    assert_eq!(serials(&agent.fetch_x509().await.unwrap().crl[0], root), []);

    server.admin(["revoke", "id", APP, "--reissue"]).ok().await;
    let lists_it = async || agent.fetch_x509().await.ok()?.crl.pop().filter(|crl| !serials(crl, root).is_empty());
    let crl = eventually("the Workload API's CRL lists it", lists_it).await;
    assert_eq!(serials(&crl, root), [serial]);
    let as_pem = pem::encode("X509 CRL", [&crl]);
    assert_eq!(get(server.federation_address(), "/crl").await.body, crl);
    assert_eq!(get(server.federation_address(), "/crl.pem").await.body, as_pem.as_bytes());
    for daemon in [&*server, &*agent] {
        assert_eq!(daemon.get("/crl.pem").await, (200, as_pem.clone()));
    }
    server.restart().await;
    assert_eq!(serials(&get(server.federation_address(), "/crl").await.body, root), [serial]);
}

#[tokio::test]
async fn each_revocation_adds_to_the_crl_and_is_found_and_lifted_by_its_subject() {
    let server = federating("a.test", "").await;
    for path in ["/second", "/third"] {
        server.create_entry(path, "/node", "").await;
    }
    let (agent, mut held) = (app_on(&server, "").await, Vec::new());
    for path in ["/app", "/second", "/third"] {
        held.push(agent.wait_for_svid(&server.id(path)).await);
    }
    let all: Vec<_> = held.iter().map(|svid| leaf_of(svid).serial).collect();
    let subjects = [format!("id {APP}"), format!("svid {}", all[1]), format!("id {}", server.id("/third"))];
    for (last, subject) in subjects.iter().enumerate() {
        server.admin(format!("revoke {subject}")).ok().await;
        let lists_them = async || {
            let listed = serials(&get(server.federation_address(), "/crl").await.body, &held[0].bundle);
            listed.len() == last + 1 && all[..=last].iter().all(|serial| listed.contains(serial))
        };
        eventually("the CRL lists all so far", lists_them).await;
    }

    server.admin(["revoke", "id", APP, "--reason", "once-more"]).ok().await;
    assert!(server.admin(["revoke", "status", APP]).json().await.to_string().contains("once-more"));
    server.admin(["revoke", "lift", APP]).ok().await;
    try_mint(&server, "/app").await.unwrap();
    assert_refused(try_mint(&server, "/third").await, "revoked");
}

#[tokio::test]
async fn status_prints_the_bound_for_each_kind_of_receiver_and_each_edge() {
    let flags = "--revocation-bound 2m --max-stale 20m --x509-ttl 10m --jwt-ttl 1m";
    let (server, partner) = tokio::join!(Server::start("a.test", flags), federating("b.test", ""));
    federate(&server, &partner, "--revocation-bound 1m --max-svid-ttl 2h").await;
    let add = "federation add --trust-domain c.test --allow spiffe://c.test --max-svid-ttl 1h --bundle";
    server.admin(add).arg(write_file(&server, "c.json", bundle_of(&partner).await)).ok().await;
    server.create_entry("/long", "/node", "--x509-ttl 30m").await;

    let status = server.admin("status").json().await;
    let minutes = |domain: &str| -> Vec<_> {
        let rows = status["bounds"].as_array().unwrap().iter().filter(|row| row["trust_domain"] == domain);
        rows.map(|row: &Value| row["within_ms"].as_u64().unwrap() / 60_000).collect()
    };
    assert_eq!(["a.test", "b.test", "c.test"].map(minutes), [vec![2, 20, 30, 1], vec![1, 20, 120], vec![65, 2, 60]]);
    assert!(server.admin("status").ok().await.contains("single replica"));
}

#[tokio::test]
async fn the_longest_ids_work_and_a_revocation_tells_them_apart_by_case() {
    let server = Server::start("a.test", "").await;
    let [lower, upper] = ["x", "X"].map(|letter| format!("/{}", letter.repeat(2048 - "spiffe://a.test/".len())));
    for path in [&lower, &upper] {
        server.create_entry(path, "/node", "").await;
    }
    let agent = server.agent("/node").await;
    let (revoked, kept) =
        (agent.wait_for_svid(&server.id(&lower)).await, agent.wait_for_svid(&server.id(&upper)).await);
    server.admin(["revoke", "id", &server.id(&lower)]).ok().await;
    let listed = async || {
        let served = agent.fetch_x509().await.ok()?;
        Some((serials(&served.crl[0], &kept.bundle), served.svids)).filter(|(serials, _)| !serials.is_empty())
    };
    assert_eq!(eventually("the CRL lists it", listed).await, (vec![leaf_of(&revoked).serial], vec![kept]));
    let token = agent.fetch_jwt(API).await.unwrap();
    assert_eq!(agent.validate_jwt(&token, API).await.unwrap(), server.id(&upper));
}
