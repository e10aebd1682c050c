//! Rotating the domain's keys. Long runs under traffic, and SPIRE, are in interop/.

use std::{fs, sync::Arc};

use bonafide_ca::{Claims, ContinuityKey, JwtIssuer, MemoryKey, SubjectKey, Svid, X509Issuer};
use bonafide_core::{
    Bundle, Side, Stamp,
    key::Fingerprint,
    statement::{Envelope, StatementError},
    verify_x509, x509,
};
use bonafide_keys::KeyEncryptionKey;
use bonafide_proto::{
    spire::{
        bundle::{GetBundleRequest, bundle_client::BundleClient},
        localauthority::{Named, Nothing, local_authority_client::LocalAuthorityClient},
        svid::{MintJwtsvidRequest, svid_client::SvidClient},
        types::Spiffeid,
    },
    v1,
};
use bonafide_testkit::*;
use bonafide_tls::{Authorizer, IdentitySource, PrivateKey, UnknownServer, clock};
use bonafide_workload::Connector;
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    durability::store,
    federation::kit::*,
    receiver::kit::{Party, Site, Ticks},
};

const OLD_KEY: &str = "not signed by a current key";

async fn key(server: &Server, purpose: &str) -> Value {
    let status = server.admin("rotate status").json().await;
    status["keys"].as_array().unwrap().iter().find(|key| key["purpose"] == purpose).unwrap().clone()
}

fn versions(key: &Value) -> Value {
    json!([key["tokenVersion"], key["privateKeyVersion"], key["publicKeyVersions"]])
}

async fn emergency(server: &Server, purpose: &str) -> Value {
    server.admin(format!("rotate {purpose} --emergency --wait --skip-prompt")).json().await
}

async fn bundle(server: &Server) -> Bundle {
    Bundle::from_json(bundle_of(server).await.as_bytes()).unwrap()
}

async fn pin(server: &Server) -> Value {
    server.admin("status").json().await["keys"][2]["fingerprint"].clone()
}

fn stored_keys(server: &Server) -> Vec<String> {
    let connection = store(server);
    let mut names = connection.prepare("SELECT key FROM records WHERE kind = 3 ORDER BY key").unwrap();
    names.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// The first key of a test's own server and its certificate, as a copy of the data directory would give them away.
fn copy_of_key(server: &Server, purpose: &str) -> (Arc<MemoryKey>, Vec<u8>) {
    let kek = KeyEncryptionKey::from_file(&fs::read_to_string(server.data_dir().join("kek")).unwrap()).unwrap();
    let query = "SELECT value FROM records WHERE kind = 3 AND key = ?";
    let record: Vec<u8> = store(server).query_row(query, [format!("{purpose}/1")], |row| row.get(0)).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    let bytes = |field: &str| hex::decode(record[field].as_str().unwrap()).unwrap();
    let pkcs8 = kek.unseal(&format!("{}/{purpose}/1", server.domain()), &bytes("sealed")).unwrap();
    (MemoryKey::from_der(&pkcs8).unwrap(), bytes("certificate"))
}

/// Makes the store fail the write that would end `step`, and no other.
fn hold_at(server: &Server, step: &str) {
    let steps = ["publish", "sign", "reissue", "retire"];
    let next = steps.iter().skip_while(|one| **one != step).nth(1);
    let text = next.map_or(r#""rotation":null"#.into(), |next| format!(r#""step":"{next}""#));
    let trigger = format!(
        "BEGIN IMMEDIATE; DROP TRIGGER IF EXISTS hold; CREATE TRIGGER hold BEFORE INSERT ON audit
         WHEN instr(CAST(NEW.detail AS TEXT), '{text}') BEGIN SELECT RAISE(ABORT, 'held'); END; COMMIT"
    );
    store(server).execute_batch(&trigger).unwrap();
}

#[tokio::test]
async fn a_planned_rotation_outlasts_a_failed_write_and_a_kill_at_every_step() {
    let mut server = Server::start("a.test", "--refresh-hint 1s --x509-ttl 6s").await;
    let agent = app_on(&server, "").await;
    let old_root = bundle(&server).await.x509_authorities[0].der().to_vec();
    server.admin("ksa invite --cluster k1").ok().await;
    hold_at(&server, "publish");
    let waiting = server.admin("rotate x509 --wait --skip-prompt").spawn();
    waiting.wait_for_log("x509: publish, waiting for outside verifiers").await;
    for refused in ["rotate x509 --skip-prompt", "rotate jwt --skip-prompt", "maintenance --cluster k1 -- true"] {
        server
            .admin(refused)
            .run()
            .await
            .fails(1, "the planned rotation of the x509 key to version 2 is still running");
    }

    let steps = [
        ("publish", json!([1, 1, [1, 2]])),
        ("sign", json!([1, 1, [1, 2]])),
        ("reissue", json!([1, 2, [1, 2]])),
        ("retire", json!([2, 2, [1, 2]])),
    ];
    for (step, expected) in steps {
        server.kill();
        hold_at(&server, step);
        server.restart().await;
        eventually(step, async || key(&server, "x509").await["rotation"]["step"] == step).await;
        assert_eq!(versions(&key(&server, "x509").await), expected, "{step}");
        let gauge = format!(r#"bonafide_server_rotation_step{{purpose="x509",step="{step}"}}"#);
        assert_eq!(server.metric(&gauge).await, 1.0);
        let crls = server.get("/crl.pem").await.1;
        assert_eq!(crls.matches("BEGIN X509 CRL").count(), 2);
    }
    let svid = agent.wait_for_svid(&server.id("/app")).await;
    let old_subject = x509::parse(&old_root).unwrap().subject().to_string();
    assert_ne!(x509::parse(&svid.x509_svid).unwrap().issuer().to_string(), old_subject);

    server.kill();
    store(&server).execute_batch("DROP TRIGGER hold").unwrap();
    server.restart().await;
    assert_eq!(waiting.exited().await, 0);
    let query = "SELECT max(expires_at) FROM ledger WHERE key_version = 1";
    assert!(store(&server).query_row(query, [], |row| row.get::<_, i64>(0)).unwrap() <= clock::now().unix());
    assert_eq!(versions(&key(&server, "x509").await), json!([2, 2, [2]]));
    eventually("the old key is destroyed", async || {
        stored_keys(&server) == ["audit/1", "continuity/1", "jwt/1", "x509/2"]
    })
    .await;
    let holds_one_root = async || {
        let served = agent.fetch_x509().await.ok()?;
        (x509::split(&served.svids[0].bundle).unwrap().len() == 1 && served.crl.len() == 1).then_some(())
    };
    eventually("the agent drops the old root and its CRL", holds_one_root).await;
}

#[tokio::test]
async fn after_an_emergency_both_domains_refuse_the_old_keys_and_cut_their_connections() {
    let (site, origin) = tokio::join!(Site::start("", "--federates-with b.test"), federating("b.test", ""));
    federate(&site.server, &origin, "").await;
    let (agent, listening) = (origin.agent("/node").await, site.listen().await);
    let caller = Party::new(&origin, (&agent, "/node"), "/app", "").await;
    let at_home = Party::new(&site.server, (&site.agent, "/node"), "/caller", "").await;

    let (id, now) = (origin.id("/app").parse().unwrap(), clock::now().unix());
    let (stamp, attributes) = (Stamp { revision: u64::MAX >> 1, node: 1 }, &Default::default());
    let claims = Claims { sub: &id, aud: &[API.into()], iat: now, exp: now + 300, iss: None, stamp, attributes };
    let forged_token = JwtIssuer::new(copy_of_key(&origin, "jwt").0).sign(claims).unwrap();
    let ((root_key, root), leaf_key) = (copy_of_key(&origin, "x509"), PrivateKey::generate().unwrap());
    let svid = Svid { id: &id, dns_names: &[], attributes, stamp, issued_at: now, expires_at: now + 300 };
    let subject_key = SubjectKey::from_spki(&leaf_key.spki()).unwrap();
    let old_issuer = X509Issuer::new(&root, root_key).unwrap();
    let forged = [old_issuer.sign(svid, &subject_key).unwrap().der.into()];
    let verdicts = || {
        [&caller, &at_home]
            .map(|party| verify_x509(&forged, Side::Client, &party.trust.current(), clock::now()).is_ok())
    };
    eventually("the forgery passes in both domains", async || verdicts() == [true; 2]).await;
    for verifier in [&agent, &site.agent] {
        wait_until_accepted(verifier, &forged_token).await;
    }

    // The caller checks the server with the site's own trust, which saves an edge back.
    let anyone = Connector::without_certificate(&at_home.trust, Authorizer::any());
    let cached = caller.token(API).await;
    let by_token = Ticks::open(&listening.channel(anyone), "/read", Some(&cached)).await;
    let by_certificate = listening.channel(Connector::new(&caller.identity, &at_home.trust, Authorizer::any()));
    let mut under_old_root = Ticks::open(&by_certificate, "/read", None).await;

    assert_eq!(versions(&emergency(&origin, "jwt").await), json!([2, 2, [2]]));
    let fresh = agent.fetch_jwt(API).await.unwrap();
    for verifier in [&agent, &site.agent] {
        wait_until_refused(verifier, &forged_token, OLD_KEY).await;
        wait_until_accepted(verifier, &fresh).await;
    }
    by_token.until_cut().await;
    under_old_root.assert_flowing().await;

    let node_svid = async || origin.admin("node list").json().await[0]["serial"].clone();
    let (before, node_before) = (agent.wait_for_svid(id.as_str()).await, node_svid().await);
    emergency(&origin, "x509").await;
    assert_ne!(agent.fetch_x509().await.unwrap().svids[0].x509_svid, before.x509_svid);
    assert_ne!(node_svid().await, node_before);
    under_old_root.until_cut().await;
    eventually("the forgery fails in both domains", async || verdicts() == [false; 2]).await;
    Ticks::open(&by_certificate, "/read", None).await.assert_flowing().await;
    assert!(origin.is_ready().await);

    // A certificate under the old root, with the node's own name and number, does not make its holder the node.
    let node = origin.admin("node list").json().await[0]["id"].as_str().unwrap().parse().unwrap();
    let as_node = old_issuer.sign(Svid { id: &node, ..svid }, &subject_key).unwrap();
    let identity = IdentitySource::fixed(Some(leaf_key.identity(vec![as_node.der.into()]).unwrap()));
    assert!(statement_for(&origin, identity).await.is_none());
}

#[tokio::test]
async fn a_destroyed_key_is_in_none_of_the_stores_files() {
    // An RSA key's record overflows into pages of its own, which are then free.
    let server = Server::start("a.test", "--jwt-key-type rsa2048").await;
    for purpose in ["x509", "jwt", "continuity"] {
        let query = "SELECT CAST(value AS TEXT) ->> 'sealed' FROM records WHERE kind = 3 AND key = ?";
        let sealed: String = store(&server).query_row(query, [format!("{purpose}/1")], |row| row.get(0)).unwrap();
        let is_on_disk = || {
            let files = fs::read_dir(server.data_dir().join("store")).unwrap();
            files.map(|file| fs::read(file.unwrap().path()).unwrap()).any(|bytes| {
                let text = String::from_utf8_lossy(&bytes);
                text.contains(&sealed[..64]) || text.contains(&sealed[sealed.len() - 64..])
            })
        };
        assert!(is_on_disk());
        emergency(&server, purpose).await;
        eventually("the sealed key is overwritten", async || !is_on_disk()).await;
    }
}

/// `None` if the server hangs up on this client.
async fn statement_for(server: &Server, identity: IdentitySource) -> Option<Envelope> {
    let config = bonafide_tls::client_config(Arc::new(UnknownServer), identity, false).unwrap();
    let channel = bonafide_client::dial(&server.address().to_string(), config).await.ok()?;
    let request = v1::GetStatementRequest { nonce: "nonce".into() };
    let answer = v1::node_client::NodeClient::new(channel).get_statement(request).await.ok()?;
    Some(Envelope::parse(&answer.get_ref().envelope).unwrap())
}

fn saved_pin(agent: &Agent) -> Value {
    serde_json::from_slice::<Value>(&fs::read(agent.data_dir().join("node.json")).unwrap()).unwrap()["pin"].clone()
}

#[tokio::test]
async fn whoever_was_away_across_many_rotations_catches_up_and_leaves_the_old_pin_behind() {
    let (origin, mut partner, late) =
        tokio::join!(federating("b.test", ""), Server::start("a.test", ""), Server::start("c.test", ""));
    let (mut away, mut reinvited, present) =
        tokio::join!(app_on(&origin, ""), origin.agent("/two"), origin.agent("/three"));
    federate(&partner, &origin, "").await;
    let (invite, offer) = (origin.invite("/node").await, fs::read(offer_of(&origin).await).unwrap());
    let (first_pin, first_key) = (pin(&origin).await, ContinuityKey::new(copy_of_key(&origin, "continuity").0));
    let declared = write_file(&partner, "edges.toml", partner.admin("export").ok().await);
    [&*away, &*reinvited, &*partner].iter().for_each(|daemon| daemon.kill());

    origin.admin("rotate continuity --wait --skip-prompt").ok().await;
    assert_eq!(saved_pin(&present), pin(&origin).await);
    present.kill();
    for purpose in ["continuity", "jwt", "continuity"].into_iter().chain(["x509"; 5]) {
        emergency(&origin, purpose).await;
    }
    let last_pin = pin(&origin).await;
    assert_eq!(origin.metric(r#"bonafide_server_key_version{purpose="continuity",of="private"}"#).await, 4.0);

    away.restart().await;
    reinvited.respawn(["--join", &origin.invite("/two").await]);
    let newcomer = Agent::join(&invite, "").await;
    for agent in [&away, &newcomer] {
        agent.wait_for_svid(&origin.id("/app")).await;
        assert_eq!(saved_pin(agent), last_pin);
    }
    eventually("a new invite moves the pin", async || saved_pin(&reinvited) == last_pin).await;

    partner.restart().await;
    let add = late.admin("federation add --allow spiffe://b.test --offer");
    add.arg(write_file(&late, "offer.json", offer)).ok().await;
    for server in [&partner, &late] {
        eventually("the pin moves", async || edge(server, "b.test").await["continuity_key"] == last_pin).await;
        wait_for_state(server, "b.test", "fresh").await;
        assert_eq!(
            server.admin("bundle show --format spiffe --trust-domain b.test").ok().await,
            bundle_of(&origin).await
        );
    }
    partner.admin("apply -f").arg(declared).ok().await;
    assert_eq!(edge(&partner, "b.test").await["continuity_key"], last_pin);

    let (domain, envelope) =
        ("b.test".parse().unwrap(), statement_for(&origin, IdentitySource::fixed(None)).await.unwrap());
    let verify = |envelope: &Envelope, pin: &Value| {
        envelope.verify(&domain, pin.as_str().unwrap().parse::<Fingerprint>().unwrap(), "nonce", clock::now())
    };
    let (said, _) = verify(&envelope, &first_pin).unwrap();
    let under_the_first_key = first_key.sign(&said, envelope.bundle, envelope.handovers).unwrap();
    assert!(matches!(verify(&under_the_first_key, &last_pin), Err(StatementError::WrongKey { .. })));
}

#[tokio::test]
async fn rotate_asks_first_and_maintenance_holds_it_off_until_its_process_is_gone() {
    let server = Server::start("a.test", "--jwt-issuer https://a.test").await;
    let declined = server.admin("rotate jwt").stdin("n\n").run().await;
    declined.fails(1, "nothing was changed");
    assert!(declined.stderr.contains("a.test's jwt key, from version 1 to 2"), "{declined:?}");
    server.admin("rotate x509 --emergency").run().await.fails(1, "--skip-prompt");
    assert_eq!(stored_keys(&server), ["audit/1", "continuity/1", "jwt/1", "x509/1"]);

    assert_eq!(server.admin(["maintenance", "--", "sh", "-c", "exit 7"]).run().await.code, 7);
    for cluster in ["k1", "k2"] {
        server.admin(["ksa", "invite", "--cluster", cluster]).ok().await;
    }
    let mistyped = server.admin(["maintenance", "--cluster", "kl", "--", "sh", "-c", "exit 7"]);
    mistyped.run().await.fails(1, r#"no cluster is named "kl""#);
    let until_orphaned = "echo began >&2; while kill -0 $PPID; do sleep 0.1; done";
    let update =
        server.admin(["maintenance", "--cluster", "k1", "--lease", "3s", "--", "sh", "-c", until_orphaned]).spawn();
    update.wait_for_log("began").await;
    server.admin("maintenance --cluster k2 -- true").ok().await;
    for refused in ["rotate jwt", "maintenance -- true", "maintenance --cluster k1 -- true"] {
        server.admin(refused).run().await.fails(1, r#"the maintenance of cluster k1 ("sh", by uid:"#);
    }
    emergency(&server, "x509").await;
    update.kill();

    eventually("the lease runs out", async || server.admin("rotate jwt").stdin("Yes\r\n").run().await).await;
    let publishing = key(&server, "jwt").await["rotation"].clone();
    let moment = |text: &Value| humantime::parse_rfc3339(text.as_str().unwrap()).unwrap();
    let notice = moment(&publishing["waits_for"][0]["until"]).duration_since(moment(&publishing["started_at"]));
    assert_eq!(notice.unwrap().as_secs() / 3600, 24);
    assert!(server.admin("status").ok().await.contains("The jwt key is rotating to version 2, at its publish step"));

    assert_eq!(versions(&emergency(&server, "jwt").await), json!([3, 3, [3]]));
    assert_eq!(bundle(&server).await.jwt_authorities.len(), 1);
    eventually("the other keys are destroyed", async || {
        stored_keys(&server) == ["audit/1", "continuity/1", "jwt/3", "x509/2"]
    })
    .await;
}

#[tokio::test]
async fn lifetimes_that_cannot_work_together_are_refused_at_the_start() {
    let directory = temp_dir();
    for (flags, message) in [
        ("--rotate-every 12h", "--rotate-every (12h) is at least --publish-ahead (3h) plus --max-svid-ttl"),
        ("--max-svid-ttl 60d", "so that one rotation ends before the next begins"),
        ("--ca-ttl 31d", "so that no SVID is cut short"),
        ("--publish-ahead 2m", "--publish-ahead is at least three times --refresh-hint"),
        ("--rotate-continuity-every 0s", "at least 5s"),
        ("--rotate-audit-every 0s", "at least 5s"),
    ] {
        let start = bonafide(format!("server --trust-domain a.test --listen 127.0.0.1:0 {flags} --data-dir"));
        start.arg(directory.path()).run().await.fails(2, message);
    }
}

#[tokio::test]
async fn local_authority_calls_drive_the_same_rotation() {
    let server = Server::start("a.test", "").await;
    let agent = app_on(&server, "").await;
    let (cached, channel) = (agent.fetch_jwt(API).await.unwrap(), server.admin_channel().await);
    let id = Some(Spiffeid { trust_domain: "a.test".into(), path: "/long".into() });
    let long_lived = MintJwtsvidRequest { id, audience: vec![API.into()], ttl: 7200 };
    SvidClient::new(channel.clone()).mint_jwtsvid(long_lived).await.unwrap();

    let (mut client, named) =
        (LocalAuthorityClient::new(channel.clone()), |id: &str| Named { authority_id: id.into() });
    let old = client.get_jwt_authority_state(Nothing {}).await.unwrap().into_inner().active.unwrap().authority_id;
    let new = client.prepare_jwt_authority(Nothing {}).await.unwrap().into_inner().authority.unwrap().authority_id;
    assert_eq!(versions(&key(&server, "jwt").await), json!([1, 1, [1, 2]]));
    for id in [&old, &new, ""] {
        assert_eq!(client.taint_jwt_authority(named(id)).await.unwrap_err().code(), Code::InvalidArgument);
        assert_eq!(client.revoke_jwt_authority(named(id)).await.unwrap_err().code(), Code::InvalidArgument);
    }

    let mut second = client.clone();
    let hurry = eventually("the old key is tainted", async || second.taint_jwt_authority(named(&old)).await);
    tokio::join!(client.activate_jwt_authority(named(&new)), hurry).0.unwrap();
    eventually("the retire step", async || key(&server, "jwt").await["rotation"]["step"] == "retire").await;
    assert_ne!(agent.fetch_jwt(API).await.unwrap(), cached);
    agent.validate_jwt(&cached, API).await.unwrap();
    let until = key(&server, "jwt").await["rotation"]["waits_for"][0]["until"].clone();
    let left = humantime::parse_rfc3339(until.as_str().unwrap()).unwrap().duration_since(std::time::SystemTime::now());
    assert!(left.unwrap().as_secs() > 7000, "the minted token holds the old key in place");
    let shown = BundleClient::new(channel).get_bundle(GetBundleRequest::default()).await.unwrap().into_inner();
    let taints: Vec<_> = shown.jwt_authorities.iter().map(|key| (&key.key_id, key.tainted)).collect();
    assert_eq!(taints, [(&old, true), (&new, false)]);

    assert_eq!(client.revoke_jwt_authority(named(&new)).await.unwrap_err().code(), Code::InvalidArgument);
    client.revoke_jwt_authority(named(&old)).await.unwrap();
    wait_until_refused(&agent, &cached, OLD_KEY).await;
    server.admin("rotate status --wait").ok().await;
    assert_eq!(versions(&key(&server, "jwt").await), json!([2, 2, [2]]));
}

#[tokio::test]
async fn a_node_that_hangs_holds_a_step_until_its_deadline_and_a_lease_is_renewed_meanwhile() {
    let server = Server::start("a.test", "--revocation-bound 3s").await;
    let agent = app_on(&server, "").await;
    server.admin("ksa invite --cluster k1").ok().await;
    let mut rotator = v1::rotator_client::RotatorClient::new(server.admin_channel().await);
    let lease = v1::Maintenance { id: "one".into(), cluster: "k1".into(), command: "update".into(), ttl: 600 };
    rotator.hold_maintenance(lease.clone()).await.unwrap();

    agent.pause().await;
    rotator.rotate(v1::RotateRequest { purpose: "x509".into(), emergency: true, dry_run: false }).await.unwrap();
    rotator.hold_maintenance(lease).await.unwrap();
    let names_the_node = async || {
        let status = rotator.get_rotations(v1::GetRotationsRequest {}).await.unwrap().into_inner();
        let rotation = status.keys[0].rotation.clone().unwrap();
        rotation.step == "reissue" && rotation.waits.iter().any(|wait| wait.what.starts_with("the node spiffe://"))
    };
    eventually("the reissue step names the node", names_the_node).await;
    server.admin("rotate status --wait").ok().await;
    assert_eq!(versions(&key(&server, "x509").await), json!([2, 2, [2]]));

    agent.resume();
    let root = bundle(&server).await.x509_der();
    eventually("it catches up", async || agent.wait_for_svid(&server.id("/app")).await.bundle == root).await;
}

#[tokio::test]
async fn a_new_key_waits_three_refresh_hints_and_both_issuers_have_a_crl_that_outlasts_any_svid() {
    use x509_parser::{pem::Pem, prelude::FromDer, revocation_list::CertificateRevocationList};

    let server = Server::start("a.test", "--refresh-hint 100s --max-svid-ttl 72h").await;
    let (before, began) = (bundle(&server).await, std::time::SystemTime::now());
    server.admin("rotate x509 --skip-prompt").ok().await;
    let (publishing, published) = (key(&server, "x509").await, bundle(&server).await);
    assert_eq!((versions(&publishing), published.sequence), (json!([1, 1, [1, 2]]), before.sequence + 1));
    let waits = publishing["rotation"]["waits_for"].as_array().unwrap();
    let notice = waits.iter().find(|wait| wait["what"].as_str().unwrap().contains("outside verifiers")).unwrap();
    let until = humantime::parse_rfc3339(notice["until"].as_str().unwrap()).unwrap();
    // Times are stated in whole seconds.
    assert!(until.duration_since(began).unwrap().as_secs() >= 299, "{notice}");

    let has_both = async || Some(server.get("/crl.pem").await.1).filter(|text| text.matches("BEGIN").count() == 2);
    let text = eventually("the new issuer has a CRL", has_both).await;
    let lists: Vec<_> = Pem::iter_from_buffer(text.as_bytes()).map(|block| block.unwrap().contents).collect();
    assert_eq!(published.x509_authorities.len(), 2);
    for root in &published.x509_authorities {
        let root = x509::parse(root.der()).unwrap();
        let mut parsed = lists.iter().map(|der| CertificateRevocationList::from_der(der).unwrap().1);
        let own = parsed.find(|list| list.verify_signature(root.public_key()).is_ok()).unwrap();
        assert!(own.next_update().unwrap().timestamp() > clock::now().unix() + 72 * 3600);
    }
}
