//! `bonafide audit`, and what somebody who can write to the store gets away with. PostgreSQL and OTLP are in interop/.

use std::{fs, path::PathBuf};

use bonafide_proto::spire::entry::{BatchDeleteEntryRequest, entry_client::EntryClient};
use bonafide_server::checkpoint::AuditRow;
use bonafide_testkit::*;
use serde_json::{Value, json};

use crate::{
    durability::store,
    federation::kit::{app_on, write_file},
};

async fn records(server: &Server, filter: &str) -> Vec<Value> {
    let lines = server.admin(format!("audit --output json {filter}")).ok().await;
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn column(server: &Server, filter: &str, field: &str) -> Value {
    records(server, filter).await.iter().map(|record| record[field].clone()).collect()
}

async fn verify(server: &Server, flags: &str) -> Ran {
    server.admin(format!("audit verify {flags}")).run().await
}

async fn save(server: &Server, command: &str, name: &str) -> PathBuf {
    write_file(server, name, server.admin(format!("audit {command}")).ok().await + "\n")
}

fn count(server: &Server, query: &str) -> i64 {
    store(server).query_row(query, [], |row| row.get(0)).unwrap()
}

/// Checks that the trail is known to be broken, and returns the flag that accepts that.
async fn broken(server: &Server) -> String {
    let ran = verify(server, "").await;
    ran.fails(1, "has been cut or altered");
    format!("--accept-break {}", ran.stderr.split_whitespace().last().unwrap())
}

/// Has three entries, and has signed and stopped.
async fn stopped_server() -> Server {
    let server = Server::start("a.test", "").await;
    for path in ["/one", "/two", "/three"] {
        server.create_entry(path, "/node", "").await;
    }
    assert_eq!(server.terminate().await, 0);
    server
}

/// Blames somebody else for the entries, removes the checkpoints, and makes the chain whole again.
fn forge(server: &Server) {
    let store = store(server);
    store.execute_batch("UPDATE audit SET actor = 'uid:7' WHERE action = 'entry.create'").unwrap();
    store.execute_batch("UPDATE audit SET action = 'x', detail = x'' WHERE action = 'audit.checkpoint'").unwrap();
    hash_again(server);
}

fn hash_again(server: &Server) {
    let store = store(server);
    let read = |row: &rusqlite::Row<'_>| {
        let (sequence, revision, unix_millis, actor, action, subject, detail, hash, seal) = row.try_into()?;
        let (sequence, revision) = (i64::cast_unsigned(sequence), i64::cast_unsigned(revision));
        Ok(AuditRow { sequence, revision, unix_millis, actor, action, subject, detail, hash, seal })
    };
    let mut query = store.prepare("SELECT * FROM audit ORDER BY sequence").unwrap();
    let (rows, mut hash): (Vec<_>, _) = (query.query_map([], read).unwrap().map(Result::unwrap).collect(), Vec::new());
    for row in rows {
        hash = row.hash_after(&hash);
        store.execute("UPDATE audit SET hash = ? WHERE sequence = ?", (&hash, row.sequence.cast_signed())).unwrap();
    }
}

#[tokio::test]
async fn it_filters_and_follows_and_a_quiet_server_adds_no_checkpoint() {
    let server = Server::start("a.test", "--audit-checkpoint-every 100ms").await;
    for path in ["/web", "/web/a", "/web2"] {
        server.create_entry(path, "/node", "--attribute tenant=acme").await;
    }
    let ids = |paths: &[&str]| paths.iter().map(|path| server.id(path)).collect::<Value>();
    assert_eq!(column(&server, "--subject spiffe://a.test/web", "subject").await, ids(&["/web", "/web/a"]));
    assert_eq!(column(&server, "--action entry --last 2", "subject").await, ids(&["/web/a", "/web2"]));
    assert_eq!(column(&server, "--actor server --action domain --since 1h", "action").await, json!(["domain.create"]));
    for nothing in ["--action ent", "--until 2020-01-01", "--since 2999-01-01T00:00:00Z", "--actor uid"] {
        assert_eq!(server.admin(format!("audit {nothing}")).ok().await, "");
    }
    assert_eq!(records(&server, "--action entry.create").await[0]["detail"]["attributes"], json!({ "tenant": "acme" }));
    server.admin("audit --since yesterday").run().await.fails(2, "such as 2h");

    let follower = server.admin("audit --follow --last 1 --action entry").spawn();
    follower.wait_for_log("entry.create  spiffe://a.test/web2").await;
    server.create_entry("/late", "/node", "").await;
    follower.wait_for_log("entry.create  spiffe://a.test/late").await;
    assert_eq!(follower.logs().lines().count(), 2);

    let unsigned = "SELECT count(*) FROM audit WHERE action != 'audit.checkpoint' AND sequence > (
                        SELECT coalesce(max(CAST(subject AS INTEGER)), 0) FROM audit WHERE action = 'audit.checkpoint')";
    eventually("the trail is signed", async || count(&server, unsigned) == 0).await;
    let length = count(&server, "SELECT count(*) FROM audit");
    assert_eq!(server.admin("audit verify").json().await["last"], length);
    assert_eq!(server.terminate().await, 0);
    assert_eq!(count(&server, "SELECT count(*) FROM audit"), length);
    assert_eq!(follower.exited().await, 1);
    assert!(follower.logs().contains("go on with --after"));
}

#[tokio::test]
async fn since_gives_the_same_once_it_skips_and_misses_no_record_from_a_clock_that_was_ahead() {
    let server = Server::start("a.test", "").await;
    let entry = |n| {
        format!("[[entry]]\nid = 'spiffe://a.test/{n}'\nparent = 'spiffe://a.test/node'\nselectors = ['unix:uid:1']\n")
    };
    let file = write_file(&server, "many.toml", (0..600).map(entry).collect::<String>());
    server.admin("apply -f").arg(file).ok().await;
    store(&server).execute_batch("UPDATE audit SET unix_ms = 99000000000000 WHERE sequence IN (300, 590)").unwrap();
    for flags in ["", "", "--last 5"] {
        assert_eq!(column(&server, &format!("--since 2999-01-01 {flags}"), "sequence").await, json!([300, 590]));
    }
}

#[tokio::test]
async fn an_altered_removed_or_missing_record_is_named() {
    let mut server = stopped_server().await;
    server.restart().await;
    store(&server).execute_batch("CREATE TABLE kept AS SELECT * FROM audit").unwrap();
    for (tampering, finding) in [
        ("UPDATE audit SET actor = 'uid:7' WHERE sequence = 4", "record 4 has been altered"),
        ("DELETE FROM audit WHERE sequence = 3", "record 3 is missing"),
        ("DELETE FROM audit WHERE sequence <= 2", "record 1 is missing"),
    ] {
        store(&server).execute_batch(tampering).unwrap();
        verify(&server, "").await.fails(1, finding);
        assert!(verify(&server, "--after 5").await.ok().starts_with("Records 6 to"));
        store(&server).execute_batch("REPLACE INTO audit SELECT * FROM kept").unwrap();
        verify(&server, "").await.ok();
    }
}

#[tokio::test]
async fn a_trail_that_was_cut_with_its_checkpoints_stays_broken() {
    let mut server = stopped_server().await;
    store(&server).execute_batch("DELETE FROM audit WHERE sequence > 3").unwrap();
    server.restart().await;
    let accepted = broken(&server).await;
    assert!(server.logs().contains("the audit trail is broken"));
    assert_eq!(records(&server, "--action audit.break").await.len(), 1);
    verify(&server, &accepted).await.ok();
    assert!(server.metric("bonafide_server_audit_break_timestamp_seconds").await > 0.0);

    // Removing the record of the break is another.
    store(&server).execute_batch("DELETE FROM audit WHERE sequence > 4").unwrap();
    verify(&server, &accepted).await.fails(1, "has been cut or altered");
    server.restart().await;
    broken(&server).await;
}

#[tokio::test]
async fn a_forged_chain_is_found_by_the_server_or_else_by_what_was_kept_elsewhere() {
    let mut server = stopped_server().await;
    let (anchor, logs) = (server.data_dir().join("audit-checkpoint"), server.logs());
    let logged = logs.lines().rfind(|line| line.contains("signed the audit trail")).unwrap();
    let is_point = |word: &&str| word.len() > 64 && word.contains(':');
    let logged = logged.split(['"', ' ', '=']).find(is_point).unwrap();
    let saved = write_file(&server, "saved", fs::read(&anchor).unwrap());
    forge(&server);
    server.restart().await;
    broken(&server).await;

    // The forger has reached the data directory too.
    server.kill();
    forge(&server);
    fs::remove_file(&anchor).unwrap();
    server.restart().await;
    verify(&server, "").await.fails(1, "was not written by a server");
    for kept in [format!("--checkpoint {}", saved.display()), format!("--holds {logged}")] {
        verify(&server, &kept).await.fails(1, "is not the one that was signed");
    }
}

#[tokio::test]
async fn what_is_not_yet_signed_cannot_be_added_to_altered_or_removed() {
    let mut server = Server::start("a.test", "--audit-checkpoint-every 1h").await;
    let last = "sequence = (SELECT max(sequence) FROM audit)";
    let add = format!(
        "INSERT INTO audit SELECT sequence + 1, revision, unix_ms, 'uid:7', action, subject, detail, hash, seal
         FROM audit WHERE {last}"
    );
    let alter = format!("UPDATE audit SET actor = 'uid:7' WHERE {last}");
    let remove = format!("DELETE FROM audit WHERE {last}");
    let (forged, cut, mut accepted) = ("was not written by a server", "has been cut or altered", String::new());
    let cases = [(&add, false, forged), (&remove, false, cut), (&alter, false, cut), (&alter, true, forged)];
    for (index, (tampering, crashes, finding)) in cases.into_iter().enumerate() {
        server.create_entry(&format!("/before{index}"), "/node", "").await;
        if crashes {
            server.kill();
        }
        store(&server).execute_batch(tampering).unwrap();
        hash_again(&server);
        if crashes {
            server.restart().await;
        }
        server.create_entry(&format!("/after{index}"), "/node", "").await;
        let ran = verify(&server, &accepted).await;
        ran.fails(1, finding);
        accepted = format!("--accept-break {}", ran.stderr.split_whitespace().last().unwrap());
        verify(&server, &accepted).await.ok();
    }

    // Neither a crash nor a key that is gone is a break, and the next key seals too.
    for command in ["node invite --id spiffe://a.test/node", "rotate audit --emergency --wait --skip-prompt"] {
        server.admin(command).ok().await;
        server.kill();
        server.restart().await;
        verify(&server, &accepted).await.ok();
    }
    store(&server).execute_batch(&add).unwrap();
    hash_again(&server);
    verify(&server, &accepted).await.fails(1, forged);
}

#[tokio::test]
async fn an_export_verifies_offline_across_rotations_and_no_change_to_it_does() {
    let (server, other) = tokio::join!(Server::start("a.test", ""), Server::start("a.test", ""));
    server.create_entry("/one", "/node", "").await;
    let status = server.admin("status").json().await;
    let key = status["keys"].as_array().unwrap().iter().find(|key| key["purpose"] == "audit").unwrap();
    let key = key["fingerprint"].as_str().unwrap();
    let offline = async |text: &str, flags: &str| bonafide(format!("audit verify - {flags}")).stdin(text).run().await;
    let (first, pinned) = (save(&server, "export", "first").await, format!("--key {key}"));
    let end = offline(&fs::read_to_string(&first).unwrap(), &format!("{pinned} -o json")).await.json()["last"].clone();
    server.admin("rotate audit --wait --skip-prompt").ok().await;
    server.admin("rotate audit --emergency --wait --skip-prompt").ok().await;

    let whole = server.admin("audit export").ok().await;
    assert!(!offline(&whole, &pinned).await.ok().contains(key));
    offline(&format!("\u{feff}{}\r\n\r\n", whole.replace('\n', "\r\n")), &pinned).await.ok();
    offline(&whole, "").await.fails(2, "give --key or --checkpoint");
    let lines: Vec<_> = whole.lines().collect();
    for (changed, finding) in [
        (whole.replace("a.test/one", "a.test/two"), "record 4 has been altered"),
        (lines[..lines.len() - 1].join("\n"), "but was signed up to"),
        ([&lines[..2], &lines[3..]].concat().join("\n"), "record 2 is missing"),
        (format!("{whole}\n{}", lines[1]), "goes on after its signed end"),
        (whole.replacen("{\"sequence\":2,", "{\"note\":1,\"sequence\":2,", 1), "line 3 is no audit record"),
        (lines[0].to_owned(), "a checkpoint and no records"),
        (lines[1..].join("\n"), "does not begin with a checkpoint"),
        (other.admin("audit export").ok().await, "nor its successor"),
    ] {
        offline(&changed, &pinned).await.fails(1, finding);
    }
    // Another's checkpoint, under our key.
    let header = |export: &str| serde_json::from_str::<Value>(export.lines().next().unwrap()).unwrap();
    let mut swapped = header(&other.admin("audit checkpoint").ok().await);
    swapped["key"] = header(&whole)["key"].clone();
    offline(&swapped.to_string(), &pinned).await.fails(1, "signature is not valid");

    let rest = server.admin(format!("audit export --after {end}")).ok().await;
    offline(&rest, &pinned).await.fails(1, &format!("leaves out the records up to {end}"));
    offline(&rest, &format!("--checkpoint {}", first.display())).await.ok();
    let indented = write_file(&server, "indented", format!("{:#}", header(&whole)));
    offline(&whole, &format!("--checkpoint {}", indented.display())).await.ok();
}

#[tokio::test]
async fn a_follower_goes_on_after_a_restart_and_is_told_of_a_restore() {
    let mut server = Server::start("a.test", "").await;
    let backup = server.dir().join("backup");
    server.admin("backup").arg(&backup).ok().await;
    server.create_entry("/lost", "/node", "").await;
    let follower = server.admin("audit --follow --action entry").spawn();
    follower.wait_for_log("a.test/lost").await;
    server.create_entry("/streamed", "/node", "").await;
    follower.wait_for_log("a.test/streamed").await;
    server.kill();
    assert_eq!(follower.exited().await, 1);
    let logs = follower.logs();
    let place = logs.split_once("go on with --after ").unwrap().1.split_once(": ").unwrap().0;
    let sequence: u64 = place.split_once(':').unwrap().0.parse().unwrap();

    server.restart().await;
    server.create_entry("/next", "/node", "").await;
    for more in ["", "--since 1h"] {
        let filter = format!("--after {place} --action entry {more}");
        assert_eq!(column(&server, &filter, "subject").await, json!(["spiffe://a.test/next"]));
    }
    let replaced = "or has another in its place";
    server.admin("audit --follow --after 1000").run().await.fails(1, replaced);
    server.admin("audit --after 1:zz").run().await.fails(2, "SEQUENCE:HASH");

    server.kill();
    fs::remove_dir_all(server.data_dir().join("store")).unwrap();
    bonafide("restore --data-dir").arg(server.data_dir()).arg(&backup).ok().await;
    server.restart().await;
    for path in ["/a", "/b", "/c", "/d"] {
        server.create_entry(path, "/node", "").await;
    }
    assert!(!records(&server, &format!("--after {sequence}")).await.is_empty());
    for more in ["", "--since 1h", "--follow"] {
        let ran = server.admin(format!("audit --after {place} {more}")).run().await;
        ran.fails(1, replaced);
        assert!(ran.stdout.is_empty() && !ran.stderr.contains("go on with"));
    }
}

#[tokio::test]
async fn a_restore_says_that_records_were_lost() {
    let mut server = Server::start("a.test", "").await;
    let backup = server.dir().join("backup");
    server.admin("backup").arg(&backup).ok().await;
    server.admin("rotate audit --wait --skip-prompt").ok().await;
    let saved = save(&server, "checkpoint", "saved").await;
    server.kill();
    fs::remove_dir_all(server.data_dir().join("store")).unwrap();
    bonafide("restore --data-dir").arg(server.data_dir()).arg(&backup).ok().await;
    server.restart().await;
    let accepted = broken(&server).await;
    verify(&server, &accepted).await.ok();
    verify(&server, &format!("{accepted} --checkpoint {}", saved.display())).await.fails(1, "was signed");
    assert_eq!(records(&server, "--action store.recover").await.len(), 1);
}

#[tokio::test]
async fn the_retention_removes_only_what_a_checkpoint_accounts_for() {
    let mut server = stopped_server().await;
    store(&server).execute_batch("UPDATE audit SET unix_ms = unix_ms - 1 WHERE sequence = 2").unwrap();
    server.set_flag("--audit-retention", "1s");
    server.restart().await;
    server.wait_for_log("since that would remove evidence").await;
    assert_eq!(count(&server, "SELECT min(sequence) FROM audit"), 1);

    store(&server).execute_batch("UPDATE audit SET unix_ms = unix_ms + 1 WHERE sequence = 2").unwrap();
    eventually("it prunes", async || count(&server, "SELECT count(*) FROM audit WHERE action NOT LIKE 'audit.%'") == 0)
        .await;
    assert!(!records(&server, "--action audit.prune").await.is_empty());
    let verified = server.admin("audit verify").json().await;
    assert!(verified["pruned"].as_u64().unwrap() >= 5);
    let export = save(&server, "export", "export").await;
    bonafide("audit verify").arg(&export).args(["--key", verified["key"].as_str().unwrap()]).ok().await;
    store(&server).execute_batch("DELETE FROM audit WHERE sequence = (SELECT min(sequence) FROM audit)").unwrap();
    verify(&server, "").await.fails(1, "is missing");
}

#[tokio::test]
async fn known_callers_refusals_are_named_once_and_strangers_only_counted() {
    let mut server = Server::start("a.test", "").await;
    let invite = server.invite("/node").await;
    server.create_entry("/app", "/node", "").await;
    let agent = Agent::join(&invite, "").await;
    agent.wait_for_svid(&server.id("/app")).await;
    for _ in 0..3 {
        let remote = agent.workload("entry list").args(format!("--server https://{}", server.address()));
        assert_eq!(remote.run().await.code, 1);
    }
    let ids = vec!["none".to_owned(); 500];
    EntryClient::new(server.admin_channel().await).batch_delete_entry(BatchDeleteEntryRequest { ids }).await.unwrap();
    assert_eq!(Agent::spawn(&invite, "").exited().await, 1);

    assert_eq!(server.terminate().await, 0);
    server.restart().await;
    let denied = records(&server, "--action call.refuse --actor spiffe://a.test/app").await;
    assert_eq!(denied.len(), 2, "{denied:?}");
    assert_eq!([&denied[0]["subject"], &denied[0]["detail"]["code"]], ["ListEntries", "PermissionDenied"]);
    assert!(denied[0]["detail"]["from"].as_str().unwrap().starts_with("127.0.0.1:"));
    assert_eq!(denied[1]["detail"]["repeats"], 2);
    let items = column(&server, "--subject BatchDeleteEntry", "detail").await;
    assert_eq!([&items[0]["code"], &items[1]["repeats"], &items[2]], [&json!("NotFound"), &json!(499), &Value::Null]);
    assert_eq!(column(&server, "--action refusals.count", "detail").await, json!([{ "AttestAgent invalid": 1 }]));
    assert_eq!(records(&server, "--action node.attest").await.len(), 1);
}

#[tokio::test]
async fn a_banned_node_that_proves_its_key_is_refused_by_name() {
    let server = Server::start("a.test", "").await;
    let mut agent = server.agent("/node").await;
    let node = records(&server, "--action node.attest").await[0]["subject"].clone();
    server.admin("node ban spiffe://a.test/node").ok().await;
    agent.respawn("");
    let refusal = eventually("it is refused", async || records(&server, "--action node.refuse").await.pop()).await;
    assert_eq!([&refusal["actor"], &refusal["detail"]["reason"]], [&node, &json!("the node is banned")]);
}

#[tokio::test]
async fn holders_names_the_node_even_once_it_is_evicted() {
    let server = Server::start("a.test", "").await;
    let _agent = app_on(&server, "").await;
    let node = records(&server, "--action node.attest").await[0]["subject"].as_str().unwrap().to_owned();
    let holdings =
        async |question: &str| server.admin(format!("audit holders {question}")).json().await["holdings"].clone();
    let held = holdings("spiffe://a.test/app --node spiffe://a.test/node --since 1m").await;
    assert_eq!([&held[0]["id"], &held[0]["node"], &held[1]], [&json!(server.id("/app")), &json!(node), &Value::Null]);
    assert!(held[0]["from"].as_str() < held[0]["until"].as_str());
    for nobody in ["--until 2020-01-01", "--since 2999-01-01", "--node spiffe://a.test/other"] {
        assert_eq!(holdings(&format!("spiffe://a.test/app {nobody}")).await, json!([]));
    }
    server.admin(["node", "evict", &node]).ok().await;
    assert_eq!(holdings("spiffe://a.test/app").await[0]["node"], json!(node));
    assert!(holdings(&format!("--node {node}")).await.as_array().unwrap().iter().any(|one| one["id"] == held[0]["id"]));
}
