//! Backups, the journal, and restores. PostgreSQL and the runbooks are in interop/.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use bonafide_testkit::*;
use serde_json::Value;

use crate::{
    durability::{start_fails, store},
    federation::kit::*,
    ksa::kit as cluster,
};

fn restore(server: &Server, backup: &Path) -> Command {
    bonafide("restore --data-dir").arg(server.data_dir()).arg(backup)
}

fn lose_the_store(server: &Server) {
    server.kill();
    fs::remove_dir_all(server.data_dir().join("store")).unwrap();
}

fn number(status: &Value, name: &str) -> u64 {
    status[name].as_u64().unwrap()
}

#[tokio::test]
async fn a_restore_undoes_no_revocation_ban_or_rotation_and_nobody_joins_again() {
    let (mut server, partner) = tokio::join!(federating("a.test", ""), federating("b.test", ""));
    federate(&partner, &server, "").await;
    let (agent, theirs) = tokio::join!(app_on(&server, ""), app_on(&partner, "--federates-with a.test"));
    server.create_entry("/late-app", "/late", "").await;
    let (banned, spent, open) =
        (server.agent("/banned").await, server.invite("/late").await, server.invite("/x").await);
    let mut signer = cluster::join(&server, "one", "").await;
    let (retired, backup) = (cluster::token(&signer, 0).await, server.dir().join("backup"));
    assert!(server.admin("backup").arg(&backup).ok().await.contains("off that server's disk"));
    assert_eq!(backup.metadata().unwrap().mode() & 0o777, 0o600);

    server.admin("rotate x509 --emergency --wait --skip-prompt").ok().await;
    cluster::ksa(&server, "rotate --skip-prompt --notice 0s --wait").ok().await;
    let current = cluster::token(&signer, 0).await;
    let (stolen, late) = (mint(&server, "/stolen").await, Agent::join(&spent, "").await);
    server.admin("revoke id spiffe://a.test/stolen").ok().await;
    server.admin("node ban spiffe://a.test/banned").ok().await;
    server.create_entry("/lost", "/node", "--priority=-1").await;
    agent.wait_for_svid(&server.id("/lost")).await;
    wait_until_refused(&theirs, &stolen, "revoked").await;
    let before = server.admin("status").json().await;
    restore(&server, &backup).run().await.fails(1, "another process is using");
    server.kill();
    restore(&server, &backup).run().await.fails(1, "not empty");
    lose_the_store(&server);
    start_fails(&mut server, "bonafide restore").await;

    // The signer is away at first, so what the server knows of the cluster can only come from the journal.
    signer.kill();
    assert!(restore(&server, &backup).ok().await.contains("later ones are gone"));
    server.restart().await;
    assert_eq!(cluster::ksa(&server, "status").json().await["message"], cluster::versions(2, 2, &[2]));
    assert_eq!(cluster::key_ids(&cluster::jwks(&server).await), [cluster::key_id(&current)]);
    signer.restart().await;
    assert!(cluster::verifies(&signer, &current).await && !cluster::verifies(&signer, &retired).await);
    // Its invite is spent, and a rotation ends only once it has reported.
    assert!(cluster::ksa(&server, "rotate --skip-prompt --notice 0s --wait").ok().await.contains("[3]"));
    let after = server.admin("status").json().await;
    assert_eq!(after["keys"], before["keys"]);
    assert!(["revision", "bundle_sequence"].iter().all(|name| number(&after, name) > number(&before, name)));
    for (node, path) in [(&agent, "/app"), (&late, "/late-app")] {
        eventually("the agent signs again", async || node.fetch_jwt("new").await).await;
        let token = node.fetch_jwt(API).await.unwrap();
        assert_eq!(wait_until_accepted(&theirs, &token).await, server.id(path));
    }
    assert_refused(try_mint(&server, "/stolen").await, "revoked");
    wait_until_refused(&agent, &stolen, "revoked").await;
    assert_eq!(server.admin("node show spiffe://a.test/banned").json().await["banned"], true);
    assert_eq!(banned.exited().await, 1);
    for invite in [spent, open] {
        let intruder = Agent::spawn(&invite, "");
        assert_eq!(intruder.exited().await, 1);
    }
    // The partner takes the next statement, and still refuses what the last one revoked.
    let next = mint(&server, "/next").await;
    server.admin("revoke id spiffe://a.test/next").ok().await;
    wait_until_refused(&theirs, &next, "revoked").await;
    wait_until_refused(&theirs, &stolen, "revoked").await;
}

#[tokio::test]
async fn a_restore_checks_its_files_and_goes_without_the_journal_only_when_told_to() {
    let (mut server, stranger) = tokio::join!(Server::start("a.test", ""), Server::start("a.test", ""));
    let agent = app_on(&server, "").await;
    let (backup, journal, copy) =
        (server.dir().join("b"), server.data_dir().join("journal"), server.dir().join("copy"));
    server.admin("backup").arg(server.data_dir().join("kek")).run().await.fails(1, "is not a backup");
    for _ in 0..2 {
        server.admin("backup").arg(&backup).ok().await;
    }
    server.admin("revoke id spiffe://a.test/stolen").ok().await;
    lose_the_store(&server);
    fs::rename(&journal, &copy).unwrap();

    let whole = fs::read(&backup).unwrap();
    restore(&server, &write_file(&server, "cut", &whole[..whole.len() - 1])).run().await.fails(1, "ends early");
    restore(&server, &copy).run().await.fails(1, "other kind of file");
    restore(&server, &backup).args("--trust-domain b.test").run().await.fails(2, "is of trust domain a.test");
    restore(&server, &backup).run().await.fails(1, "--without-journal");
    let foreign = stranger.data_dir().join("journal");
    restore(&server, &backup).arg("--other-journal").arg(foreign).run().await.fails(1, "another store");
    assert!(!server.data_dir().join("store").exists());

    let elsewhere = bonafide("restore --other-journal").arg(&copy).arg("--data-dir").arg(server.dir().join("new"));
    elsewhere.arg(&backup).run().await.fails(1, "until it has its keys");

    let restored = restore(&server, &backup).arg("--without-journal").json().await;
    assert!(restored["notes"].to_string().contains("Every revocation") && restored["revocations"] == 0);
    // The journal turns up after all, and shows that the store lacks a revocation.
    fs::rename(&copy, &journal).unwrap();
    start_fails(&mut server, "gone on without them. It lacks the revocation of spiffe://a.test/stolen").await;
    fs::remove_file(&journal).unwrap();
    server.restart().await;
    eventually("the agent carries on", async || agent.fetch_jwt("new").await).await;
}

#[tokio::test]
async fn a_start_on_an_older_copy_of_the_store_replays_the_journal() {
    let mut server = Server::start("a.test", "").await;
    let (agent, copy) = (app_on(&server, "").await, server.dir().join("copy"));
    store(&server).execute("VACUUM INTO ?", [copy.to_str()]).unwrap();
    let stolen = mint(&server, "/stolen").await;
    server.admin("revoke id spiffe://a.test/stolen").ok().await;
    lose_the_store(&server);
    fs::create_dir(server.data_dir().join("store")).unwrap();
    fs::copy(copy, server.data_dir().join("store/bonafide.sqlite")).unwrap();
    server.restart().await;
    assert!(server.logs().contains("up to date from the journal"));
    eventually("the agent carries on", async || agent.fetch_jwt("new").await).await;
    wait_until_refused(&agent, &stolen, "revoked").await;
}

#[tokio::test]
async fn the_journal_of_a_rehearsed_restore_undoes_nothing_in_the_real_store() {
    let mut server = Server::start("a.test", "").await;
    let (backup, store, real) = (server.dir().join("b"), server.data_dir().join("store"), server.dir().join("real"));
    server.admin("backup").arg(&backup).ok().await;
    server.admin("revoke id spiffe://a.test/stolen").ok().await;
    server.kill();
    fs::rename(&store, &real).unwrap();
    fs::remove_file(server.data_dir().join("journal")).unwrap();
    restore(&server, &backup).arg("--without-journal").ok().await;
    server.restart().await;

    lose_the_store(&server);
    fs::rename(&real, &store).unwrap();
    start_fails(&mut server, "has gone its own way").await;
    fs::remove_file(server.data_dir().join("journal")).unwrap();
    server.restart().await;
    assert_refused(try_mint(&server, "/stolen").await, "revoked");
}

#[tokio::test]
async fn a_start_adds_what_a_whole_journal_lacks_and_replaces_a_torn_or_readable_one() {
    let mut server = Server::start("a.test", "").await;
    let journal = server.data_dir().join("journal");
    let before = fs::read(&journal).unwrap();
    server.admin("revoke id spiffe://a.test/stolen").ok().await;
    for (cut, mode, goes_on) in [(0, 0o600, true), (1, 0o600, false), (0, 0o644, false)] {
        server.kill();
        fs::write(&journal, [&before[..], &before[before.len() - cut..]].concat()).unwrap();
        fs::set_permissions(&journal, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
        server.restart().await;
        let after = fs::read(&journal).unwrap();
        assert!(String::from_utf8_lossy(&after).contains("a.test/stolen"));
        assert_eq!((after.starts_with(&before), journal.metadata().unwrap().mode() & 0o777), (goes_on, 0o600));
    }
}

#[tokio::test]
async fn a_journal_that_is_linked_to_another_disk_stays_there() {
    let mut server = Server::start("a.test", "").await;
    let (link, elsewhere) = (server.data_dir().join("journal"), server.dir().join("elsewhere"));
    server.kill();
    fs::rename(&link, &elsewhere).unwrap();
    std::os::unix::fs::symlink(&elsewhere, &link).unwrap();
    server.restart().await;
    server.admin("revoke id spiffe://a.test/stolen").ok().await;
    assert!(String::from_utf8_lossy(&fs::read(elsewhere).unwrap()).contains("a.test/stolen"));
}

#[tokio::test]
async fn backups_are_written_after_each_change_of_keys_and_no_destroyed_key_stays_in_the_journal() {
    let directory = temp_dir();
    let kept = directory.path().join("kept");
    let server = Server::start("a.test", ["--backup-dir", kept.to_str().unwrap(), "--backup-keep", "1"]).await;
    let sealed = || {
        let value: Vec<u8> = store(&server)
            .query_row("SELECT value FROM records WHERE kind = 3 AND key LIKE 'jwt/%' ORDER BY key DESC", [], |row| {
                row.get(0)
            })
            .unwrap();
        serde_json::from_slice::<Value>(&value).unwrap()["sealed"].as_str().unwrap().to_owned()
    };
    let holds = |file: &Path, key: &str| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).contains(key);
    let only_backup_holds = async |key: &str| {
        let files: Vec<_> = fs::read_dir(&kept).unwrap().map(|file| file.unwrap().path()).collect();
        matches!(&files[..], [only] if only.extension().is_some_and(|end| end == "backup") && holds(only, key))
    };
    let (old, journal) = (sealed(), server.data_dir().join("journal"));
    eventually("the first backup", async || only_backup_holds(&old).await).await;
    assert!(holds(&journal, &old));
    server.admin("rotate jwt --emergency --wait --skip-prompt").ok().await;
    let new = sealed();
    eventually("a backup of the new key", async || only_backup_holds(&new).await).await;
    eventually("the old key leaves the journal", async || holds(&journal, &new) && !holds(&journal, &old)).await;
    assert!(server.admin("status").json().await["last_backup_at"].is_string());
}

#[tokio::test]
async fn backups_follow_their_schedule_and_a_journal_that_cannot_be_written_is_reported() {
    let directory = temp_dir();
    let (kept, disk) = (directory.path().join("kept"), directory.path().join("disk"));
    fs::create_dir(&disk).unwrap();
    let flags = format!("--backup-every 1s --backup-dir {} --journal {}/journal", kept.display(), disk.display());
    let server = Server::start("a.test", flags).await;
    eventually("a second backup", async || server.logs().matches("wrote a backup").count() >= 2).await;

    fs::remove_dir_all(&disk).unwrap();
    server.admin("revoke id spiffe://a.test/one").run().await.fails(1, "the journal can't be written");
    assert!(server.admin("status").ok().await.contains("A restore would undo"));
    assert_refused(try_mint(&server, "/one").await, "revoked");
    fs::create_dir(&disk).unwrap();
    server.admin("revoke id spiffe://a.test/two").ok().await;
    assert!(String::from_utf8_lossy(&fs::read(disk.join("journal")).unwrap()).contains("a.test/one"));
}

#[tokio::test]
async fn a_running_server_writes_a_lost_key_encryption_key_again_and_replaces_no_file() {
    let server = Server::start("a.test", "").await;
    let file = server.data_dir().join("kek");
    let before = fs::read(&file).unwrap();
    fs::write(&file, "damaged").unwrap();
    server.admin("kek rescue").run().await.fails(1, "move it away first");
    fs::remove_file(&file).unwrap();
    server.admin("kek rescue").ok().await;
    assert!(fs::read(&file).unwrap() == before && file.metadata().unwrap().mode() & 0o777 == 0o600);
}
