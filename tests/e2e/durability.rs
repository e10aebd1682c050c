//! What the store promises: across a crash, a restart, and a time when it takes no writes.

use std::{cell::RefCell, collections::BTreeSet, fs, os::unix::fs::PermissionsExt};

use bonafide_core::x509::Leaf;
use bonafide_keys::KeyEncryptionKey;
use bonafide_testkit::*;
use bonafide_tls::PrivateKey;
use futures_util::future::join_all;
use rusqlite::{Connection, types::FromSql};
use serde_json::Value;
use tonic::Code;

use crate::simulated::*;

pub fn store(server: &Server) -> Connection {
    let connection = Connection::open(server.data_dir().join("store/bonafide.sqlite")).unwrap();
    connection.busy_timeout(DEADLINE).unwrap();
    connection
}

fn column<T: FromSql + Ord>(server: &Server, query: &str) -> BTreeSet<T> {
    store(server).prepare(query).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

pub async fn start_fails(server: &mut Server, message: &str) {
    server.respawn("");
    assert_eq!(server.exited().await, 1);
    assert!(server.logs().contains(message), "expected {message:?}");
}

#[tokio::test]
async fn a_kill_amid_writes_loses_nothing_that_was_acknowledged() {
    let mut server = Server::start("a.test", "").await;
    create_all(&server, vec![wire_entry("web", "/node")]).await;
    let (svid, csr) =
        (Node::join(&server, Make::Bonafide, "/node").await.svid, PrivateKey::generate().unwrap().csr().unwrap());
    let (created, released) = (RefCell::new(BTreeSet::new()), RefCell::new(BTreeSet::new()));
    for round in 1..=3 {
        let (admin, node) = (server.admin_channel().await, Remote::connect(&server, Some(&svid)).await);
        let released_before = released.borrow().len();
        let write = async |writer| {
            for index in 0.. {
                let name = format!("{round}-{writer}-{index}");
                let Ok(results) = create(&admin, vec![wire_entry(&name, "/other")]).await else { break };
                assert_eq!(codes(&results), [Code::Ok]);
                created.borrow_mut().insert(server.id(&format!("/{name}")));
                if index >= 10 && released.borrow().len() > released_before {
                    server.kill();
                }
            }
        };
        let sign = async {
            while let Ok(mut signed) = node.sign_x509(Make::Bonafide, &["web"], &csr).await {
                released
                    .borrow_mut()
                    .insert(Leaf::parse(&signed.remove(0).unwrap()).unwrap().serial.as_bytes().to_vec());
            }
        };
        in_time("the kill", async { tokio::join!(join_all((0..8).map(write)), sign) }).await;
        server.restart().await;
    }

    let listed = server.admin("entry list --parent spiffe://a.test/other").json().await;
    let kept: BTreeSet<_> =
        listed.as_array().unwrap().iter().map(|entry| entry["id"].as_str().unwrap().to_owned()).collect();
    assert!(created.borrow().len() >= 33 && created.borrow().is_subset(&kept));
    let audited =
        "SELECT subject FROM audit WHERE action = 'entry.create' AND actor LIKE 'uid:%' AND subject LIKE '%-%'";
    assert_eq!(column::<String>(&server, audited), kept, "a change and its audit record share one commit");
    assert!(released.borrow().is_subset(&column(&server, "SELECT serial FROM ledger")));
    let last = server.admin("status").json().await["revision"].as_i64().unwrap();
    let revisions = column::<i64>(&server, "SELECT revision FROM log");
    let jumps = revisions.iter().zip(revisions.iter().skip(1)).filter(|(before, after)| *after - *before > 100);
    let starts = column::<i64>(&server, "SELECT revision FROM log WHERE revision > 1 AND changed = '[[12,\"\"]]'");
    assert_eq!((starts.len(), starts), (3, jumps.map(|(_, after)| *after).collect()), "only a start may jump");
    assert_eq!(revisions.last(), Some(&last));
}

#[tokio::test]
async fn every_x509_svid_is_in_the_ledger_and_a_workloads_takes_no_revision() {
    let server = Server::start("a.test", "").await;
    create_all(&server, vec![wire_entry("web", "/node")]).await;
    let node = Node::join(&server, Make::Spire, "/node").await;
    let (before, csr) = (column::<i64>(&server, "SELECT revision FROM log"), node.key.csr().unwrap());
    let mut leaves = vec![leaf(&node.svid), leaf(&mint(&server, "spiffe://a.test/minted", 0).await.unwrap())];
    for make in [Make::Bonafide, Make::Spire] {
        let signed = node.remote.sign_x509(make, &["web"; 3], &csr).await.unwrap();
        leaves.extend(signed.into_iter().map(|der| Leaf::parse(&der.unwrap()).unwrap()));
    }
    let rows =
        column::<String>(&server, "SELECT concat_ws(' ', hex(serial), id, node, key_version, expires_at) FROM ledger");
    for Leaf { serial, id, not_after, .. } in &leaves {
        let row = format!("{} {id} {} 1 {not_after}", hex::encode_upper(serial.as_bytes()), serial.stamp().node);
        assert!(rows.contains(&row), "{row} is not in {rows:#?}");
    }
    assert_eq!(rows.len(), leaves.len() + 1, "and the server's own");
    assert_eq!(column::<i64>(&server, "SELECT revision FROM log"), before);
    let minted = column::<String>(&server, "SELECT subject FROM audit WHERE action = 'svid.mint_x509'");
    assert_eq!(minted, ["spiffe://a.test/minted".into()].into());
}

#[tokio::test]
async fn a_store_that_takes_no_writes_denies_evicts_nobody_and_recovers() {
    let server = Server::start("a.test", "--revocation-bound 3s").await;
    server.create_entry("/web", "/node", "--entry-id web").await;
    let agent = server.agent("/node").await;
    let (ours, spires) =
        (Node::join(&server, Make::Bonafide, "/node").await, Node::join(&server, Make::Spire, "/node").await);
    let (token, stranger) = (token_for(&server, "/late").await, Remote::connect(&server, None).await);
    let (admin, key) = (server.admin_channel().await, PrivateKey::generate().unwrap());

    let lock = store(&server);
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    let refusals = tokio::join!(
        async { code(create(&admin, vec![wire_entry("new", "/node")]).await) },
        async { code(ours.remote.renew_by_key(&ours.key, &ours.remote.binding).await.map(drop)) },
        async { code(spires.remote.renew_as_spire().await.map(drop)) },
        async { code(stranger.redeem(Make::Spire, &key, &token).await.map(drop)) },
        async {
            let signed = ours.remote.sign_x509(Make::Bonafide, &["web"], &key.csr().unwrap()).await;
            signed.map_or_else(|status| status.code(), |mut items| items.remove(0).unwrap_err())
        },
    );
    assert_eq!(<[Code; 5]>::from(refusals), [Code::Unavailable; 5]);
    eventually("the server is not ready", async || !server.is_ready().await).await;
    assert!(server.get("/ready").await.1.contains("store") && server.get("/live").await.0 == 200);
    assert_eq!(code(spires.remote.sign_jwt(Make::Spire, "web", &["api"]).await), Code::Unavailable);
    assert_eq!(spires.remote.authorized().await.unwrap(), ["/node", "/web"]);
    assert!(server.admin("status").ok().await.contains("nothing is signed"));

    drop(lock);
    eventually("the agent gets a token", async || agent.fetch_jwt("api").await).await;
    stranger.redeem(Make::Spire, &key, &token).await.unwrap();
    server.admin("entry show new").run().await.fails(1, "new");
    assert_eq!(server.admin("status").json().await["nodes"], 4);
    assert_eq!(server.logs().matches("the store takes no writes").count(), 1);
}

#[tokio::test]
async fn keys_survive_a_restart_and_no_secret_is_in_the_store_or_a_log() {
    let mut server = Server::start("a.test", "--log-level debug").await;
    create_all(&server, vec![wire_entry("web", "/node")]).await;
    let (token, unused) = (token_for(&server, "/node").await, token_for(&server, "/unused").await);
    let (remote, key) = (Remote::connect(&server, None).await, PrivateKey::generate().unwrap());
    let svid = remote.redeem(Make::Bonafide, &key, &token).await.unwrap();
    assert!(remote.redeem(Make::Bonafide, &key, &format!("{unused}x")).await.is_err());
    let jwt = remote.sign_jwt(Make::Bonafide, "web", &["api"]).await.unwrap();
    let (keys, bundle) = (server.admin("status").json().await["keys"].clone(), bundle_of(&server).await);
    server.restart().await;
    assert_eq!((&server.admin("status").json().await["keys"], bundle_of(&server).await), (&keys, bundle));
    Remote::connect(&server, Some(&svid)).await.sign_jwt(Make::Bonafide, "web", &["api"]).await.unwrap();

    let kek_text = fs::read_to_string(server.data_dir().join("kek")).unwrap();
    let kek = KeyEncryptionKey::from_file(&kek_text).unwrap();
    let mut secrets = [&token, &unused, jwt.rsplit('.').next().unwrap(), kek_text.trim()].map(Vec::from).to_vec();
    for record in column::<Vec<u8>>(&server, "SELECT value FROM records WHERE kind = 3") {
        let record: Value = serde_json::from_slice(&record).unwrap();
        let label = format!("a.test/{}/1", record["purpose"].as_str().unwrap());
        let pkcs8 = kek.unseal(&label, &hex::decode(record["sealed"].as_str().unwrap()).unwrap()).unwrap();
        // In PKCS#8, these bytes are the private scalar of a P-256 key.
        secrets.extend([pkcs8[36..68].to_vec(), hex::encode(&pkcs8[36..68]).into()]);
    }
    assert_eq!(secrets.len(), 4 + 2 * 4);
    let files: Vec<_> =
        fs::read_dir(server.data_dir().join("store")).unwrap().map(|file| file.unwrap().path()).collect();
    for bytes in files.iter().map(|file| fs::read(file).unwrap()).chain([server.all_logs().into()]) {
        assert!(!secrets.iter().any(|secret| contains(&bytes, secret)));
    }
    for path in files.into_iter().chain(["", "kek", "store", "admin.sock"].map(|name| server.data_dir().join(name))) {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    }
}

#[tokio::test]
async fn keys_that_cannot_be_unsealed_stop_the_server_and_are_never_replaced() {
    let mut server = Server::start("a.test", "").await;
    let (bundle, kek_file) = (bundle_of(&server).await, server.data_dir().join("kek"));
    let kek = fs::read_to_string(&kek_file).unwrap();
    fs::write(&kek_file, KeyEncryptionKey::generate_file().unwrap().as_bytes()).unwrap();
    start_fails(&mut server, "can't unseal").await;
    fs::remove_file(&kek_file).unwrap();
    start_fails(&mut server, "key-encryption key").await;
    assert!(!kek_file.exists());
    fs::write(&kek_file, format!("\u{feff}{}\r\n", kek.trim())).unwrap();

    let (store, moved) = (server.data_dir().join("store"), server.dir().join("moved"));
    fs::rename(&store, &moved).unwrap();
    start_fails(&mut server, "is gone").await;
    fs::rename(&moved, &store).unwrap();
    server.set_flag("--trust-domain", "b.test");
    start_fails(&mut server, "belongs to trust domain a.test").await;
    server.set_flag("--trust-domain", "a.test");
    server.restart().await;
    assert_eq!(bundle_of(&server).await, bundle);
}

#[tokio::test]
async fn after_an_older_copy_is_put_back_a_revocation_covers_what_was_issued_since() {
    let mut server = Server::start("a.test", "").await;
    server.create_entry("/web", "/node", "").await;
    let (mut agent, copy) = (server.agent("/node").await, server.dir().join("copy.sqlite"));
    store(&server).execute("VACUUM INTO ?", [copy.to_str()]).unwrap();
    for number in 0..20 {
        create_all(&server, vec![wire_entry(&format!("later-{number}"), "/other")]).await;
    }
    server.create_entry("/last", "/node", "").await;
    agent.wait_for_svid(&server.id("/last")).await;
    let token = agent.fetch_jwt("api").await.unwrap();

    server.kill();
    let directory = server.data_dir().join("store");
    fs::read_dir(&directory).unwrap().for_each(|file| fs::remove_file(file.unwrap().path()).unwrap());
    fs::copy(copy, directory.join("bonafide.sqlite")).unwrap();
    server.restart().await;
    eventually("the server says that it is behind", async || server.logs().contains("an older copy")).await;
    assert_eq!(server.admin("status").json().await["connected_nodes"], 0);

    server.admin("revoke id spiffe://a.test/web --reissue").ok().await;
    agent.restart().await;
    let renewed = eventually("the agent issues again", async || agent.fetch_jwt("api").await).await;
    agent.validate_jwt(&renewed, "api").await.unwrap();
    assert!(agent.validate_jwt(&token, "api").await.unwrap_err().message().contains("revoked"));
}

#[tokio::test]
async fn a_node_that_stays_away_is_evicted_but_no_live_or_banned_one() {
    let server = Server::start("a.test", "--x509-ttl 5s --node-retention 1s").await;
    let (_live, dead, _banned) = tokio::join!(server.agent("/live"), server.agent("/dead"), server.agent("/banned"));
    server.admin("node ban spiffe://a.test/banned").ok().await;
    dead.kill();
    let names = async || {
        let nodes = server.admin("node list").json().await;
        let mut names: Vec<_> = nodes.as_array().unwrap().iter().map(|node| node["aliases"][0].to_string()).collect();
        names.sort();
        names.join(" ")
    };
    eventually("the dead node is gone", async || !names().await.contains("dead")).await;
    assert_eq!(names().await, r#""spiffe://a.test/banned" "spiffe://a.test/live""#);
}
