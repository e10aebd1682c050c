//! Receivers' counts, and the gates that rest on them.

use bonafide_proto::v1::{CountsReport, local_client::LocalClient};
use bonafide_testkit::*;

use super::*;
use crate::{
    proxy_rig::{self, ALICE, Proxy, Rig, inbound},
    proxy_service::Version,
};

const USE: &str = "GET /t/a/x";

#[tokio::test]
async fn counts_add_up_across_restarts_and_a_lost_receiver_holds_the_gate_until_it_is_written_off() {
    let mut server = Server::start("dev.test", "").await;
    proxy_rig::register(&server).await;
    // This node is away before the migration begins, so its agent never reports.
    server.create_entry("/twin", "/away", "--serves api").await;
    let (agent, away) = tokio::join!(server.agent("/node"), server.agent("/away"));
    away.kill();
    let rig = Rig::on(agent).await;
    create(&server, "key", "--audience api --attribute tenant=a").await;
    Migration(&server, "key").ok(&format!("group alice --member {ALICE}")).await;
    let config = inbound("", "accept_secret = true");
    let (stopped, paused) = tokio::join!(rig.proxy(&config), rig.proxy(&config));
    Migration(&server, "key").reported_by(3).await;

    let call = async |proxy: &Proxy| {
        let (mut legacy, mut alice) =
            tokio::join!(rig.caller(None, proxy, Version::Http2), rig.caller(Some(ALICE), proxy, Version::Http2));
        for _ in 0..10 {
            assert_eq!(legacy.outcome(USE, &WITH_KEY).await, "200");
            assert_eq!(alice.outcome(USE, &[]).await, "200");
        }
        assert_eq!(alice.outcome("GET /t/b/x", &[]).await, "403 not_permitted");
    };
    let add_up_to = |rounds: u64| {
        move |status: &Value| {
            (counts(status, "", "secret"), counts(status, "alice", "svid"))
                == ([10 * rounds, 0, 0], [10 * rounds, rounds, 0])
        }
    };
    call(&stopped).await;
    assert_eq!(stopped.terminate().await, 0);
    Migration(&server, "key").until("one has counted", add_up_to(1)).await;
    server.kill();
    // As if it had stopped long ago.
    let aged = "UPDATE records SET value = CAST(json_set(CAST(value AS TEXT), '$.reported_at_ms', 1) AS BLOB) \
        WHERE kind = 42 AND instr(CAST(value AS TEXT), '\"stopped\"') RETURNING key";
    assert_eq!(stored(&server, aged).len(), 1);
    call(&paused).await;
    server.restart().await;
    let migration = Migration(&server, "key");
    let status = migration.until("what was counted in the outage arrives", add_up_to(2)).await;
    assert_eq!(receivers(&status, "stopped").len(), 1);

    // The next new receiver takes it off the list, and its counts stay.
    let crashed = rig.proxy(&config).await;
    call(&crashed).await;
    let status = migration.until("three have counted", add_up_to(3)).await;
    assert!(receivers(&status, "stopped").is_empty(), "{status}");

    migration.ok("advance dual").await;
    migration.ok("canary --percent 100").await;
    let missing = receivers(&status, "missing")[0];
    migration.run("drill").await.fails(1, missing);
    migration.run("advance svid-only").await.fails(1, missing);
    migration.run("write-off 9-agent --reason gone").await.fails(1, "waits for no receiver");
    migration.ok(&format!("write-off {missing} --reason scrapped")).await;

    // A receiver that has only just hung is not yet silent, and neither a drill nor a gate passes without it.
    paused.pause().await;
    migration.run("drill --timeout 50ms").await.fails(1, "");
    migration.run("advance svid-only --timeout 50ms").await.fails(1, "not accounted for");
    migration.ok("advance svid-only --force").await;
    let rollback = migration.run("rollback --timeout 50ms").await;
    assert!(rollback.code == 0 && rollback.stderr.contains("may still refuse the secret"), "{rollback:?}");
    paused.resume();
    migration.ok("resume").await;
    migration.soon("drill").await;
    migration.soon("advance svid-only").await;

    // A refused use of the secret starts the quiet period again.
    crashed.kill();
    let mut late = rig.caller(None, &paused, Version::Http2).await;
    eventually("it is refused", async || late.outcome(USE, &WITH_KEY).await == "401 secret_withdrawn").await;
    let insist = async {
        loop {
            assert_eq!(late.outcome(USE, &WITH_KEY).await, "401 secret_withdrawn");
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    let refused = async {
        migration.until("the use shows", |status| status["obstacles"].to_string().contains("still uses")).await;
        migration.run("retire").await.fails(1, "127.0.0.1 still uses the secret");
    };
    tokio::select! { () = refused => {}, () = insist => unreachable!() }
    let status = migration.until("one is silent", |status| receivers(status, "silent").len() == 1).await;
    let lost = receivers(&status, "silent")[0].to_owned();
    migration.until("only the crash is left", |status| status["obstacles"].as_array().unwrap().len() == 1).await;
    migration.run("retire").await.fails(1, &lost);
    migration.ok(&format!("write-off {lost} --reason crashed")).await;

    // An agent that stops in order is accounted for.
    assert_eq!(paused.terminate().await, 0);
    assert_eq!(rig.node.terminate().await, 0);
    let retired = migration.ok("retire").await;
    let evidence = ["accounted_for", "written_off"].map(|name| retired["retirement"][name].as_u64().unwrap());
    assert_eq!((evidence, counts(&retired, "alice", "svid")), ([2, 2], [30, 3, 0]));
    assert_eq!(stored(&server, "SELECT subject FROM audit WHERE action = 'migration.write_off'").len(), 2);
}

#[tokio::test]
async fn bad_input_is_named_and_only_a_receiver_of_the_audience_may_report() {
    let dev = Dev::start("").await;
    let attempt = async |flags: &str, secret: &str| {
        dev.admin(format!("migration create {flags} --audience api --secret-file -")).stdin(secret).run().await
    };
    attempt("a --form bearer --rounds 1000", "hunter2").await.fails(2, "needs at least 600000 rounds");
    attempt("a --form cookie", KEY).await.fails(2, "bearer, basic or header:NAME");
    for (flags, message) in [
        ("a/b --form bearer", "invalid name"),
        ("a --form header:Bonafide-Id", "has another job"),
        ("a --form bearer --principal spiffe://dev.test/dev", "an entry has the ID"),
        ("a --form bearer --principal spiffe://other.test/a", "a workload's ID in dev.test"),
        ("a --form bearer --principal spiffe://dev.test/spire/server", "a workload's ID in dev.test"),
    ] {
        attempt(&format!("{flags} --rounds 1"), KEY).await.fails(1, message);
    }
    let pasted = dev.admin(format!("migration create a --audience api --form bearer --secret-file {KEY}")).run().await;
    assert!(pasted.code == 1 && !pasted.stderr.contains(KEY), "{pasted:?}");

    create(&dev, "key", "--audience api").await;
    attempt("twin --form header:x-api-key --rounds 1", KEY).await.fails(1, "key already has that secret");
    assert_eq!(attempt("twin --form bearer --rounds 1", KEY).await.code, 0);
    assert_eq!(attempt("next --form bearer --rounds 1", &KEY.replace('k', "j")).await.code, 0);
    let migration = Migration(&dev, "key");
    migration.ok(&format!("group all --member {}", Dev::ID)).await;
    migration.run(&format!("group twice --member {}", Dev::ID)).await.fails(1, "listed twice");
    migration.run("drill").await.fails(1, "no receiver serves api");
    migration.run("rollback --group none").await.fails(1, "has no group none");

    let mut local = LocalClient::new(dev.channel_with_header().await);
    for last in [false, true] {
        let report = CountsReport { migration: "key".into(), sequence: 1, last, ..CountsReport::default() };
        assert_eq!(local.report_counts(report).await.is_ok(), last);
    }
    assert_eq!(migration.ok("group all --remove").await["receivers"], serde_json::json!([]));
}
