//! The files of `examples/migration`, from the first stage to the last.

use std::{
    cell::{Cell, RefCell},
    fs,
    time::Duration,
};

use bonafide_testkit::*;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::net::TcpStream;

use super::*;
use crate::{
    proxy_rig::{self, PROXY, Rig},
    proxy_service::{Caller, Version, full},
};

const READ: &str = "GET /tenants/acme/reports/q3";
const WORKER: &str = "spiffe://dev.test/payments/worker";
const LEGACY: &str = "spiffe://dev.test/legacy/reports-key";
const PACE: Duration = Duration::from_millis(10);

/// Whom the service saw in each of the worker's calls, and whether it was given the key; and whether
/// anybody waits for more calls.
#[derive(Default)]
struct Seen(RefCell<Vec<(String, bool)>>, Cell<bool>);

impl Seen {
    /// Waits for a hundred calls in a row of which `with_svid` had the worker's SVID, and so many the key.
    async fn settles_at(&self, with_svid: usize, with_key: usize) {
        let start = self.0.borrow().len();
        let look = async || {
            let all = self.0.borrow();
            let last = all[start..].last_chunk::<100>().ok_or((0, 0))?;
            let found = (last.iter().filter(|one| one.0 == WORKER).count(), last.iter().filter(|one| one.1).count());
            if found == (with_svid, with_key) { Ok(()) } else { Err(found) }
        };
        self.1.set(true);
        eventually(&format!("{with_svid}% of calls have an SVID"), look).await;
        self.1.set(false);
    }
}

#[tokio::test]
async fn a_legacy_service_goes_through_every_stage_and_a_rollback_without_a_failed_request() {
    let server = Server::start("dev.test", "").await;
    proxy_rig::register(&server).await;
    proxy_rig::set_policy(&server, include_str!("../../../examples/migration/reports.cedar")).await;
    server.create_entry("/payments/worker", "/far", "--attribute tenant=acme").await;
    let (near, far) = tokio::join!(server.agent("/node"), server.agent("/far"));
    let rig = Rig::on(near).await;
    create(&server, "reports-key", "--audience api --attribute tenant=acme").await;
    let migration = Migration(&server, "reports-key");

    let inbound = include_str!("../../../examples/migration/reports.toml").replace("reports-api", "api");
    let inbound = inbound.replace("0.0.0.0:8443", "{listen}").replace("127.0.0.1:8080", "{service}");
    let front = rig.proxy(&format!("hint = 'front'\n{inbound}")).await;
    let (port, file) = (Port::reserve(), server.dir().join("payments.toml"));
    let outbound = include_str!("../../../examples/migration/payments.toml")
        .replace("127.0.0.1:9000", &port.address().to_string())
        .replace("reports.internal:8443", &front.address().to_string())
        .replace("spiffe://prod.example/reports", PROXY);
    fs::write(&file, outbound).unwrap();
    let beside = far.workload("proxy --config").arg(&file).spawn();
    beside.wait_for_log("no group of this migration").await;
    migration.ok("group payments --member spiffe://dev.test/payments").await;
    migration.reported_by(2).await;

    let (seen, is_over, strays) = (Seen::default(), Cell::new(false), Cell::new(0));
    let worker = async {
        let stream = eventually("the proxy listens", async || TcpStream::connect(port.address()).await).await;
        let mut worker = Caller::over(stream, Version::Http1).await;
        while !is_over.get() {
            let response = worker.send(READ, &WITH_KEY, full("")).await.unwrap();
            assert_eq!(response.status(), 200, "call {}: {response:?}", seen.0.borrow().len());
            let call: Value = serde_json::from_slice(&response.collect().await.unwrap().to_bytes()).unwrap();
            let id = call["headers"]["bonafide-id"].as_str().unwrap();
            assert!([WORKER, LEGACY].contains(&id) && call["headers"]["bonafide-caller"].is_null(), "{call}");
            seen.0.borrow_mut().push((id.into(), call["headers"]["x-api-key"] == KEY));
            if !seen.1.get() {
                tokio::time::sleep(PACE).await;
            }
        }
    };
    let stranger = async {
        let mut refused = 0;
        while !is_over.get() {
            let mut stranger = rig.caller(None, &front, Version::Http1).await;
            let bad_token = [("authorization", "Bearer e30.e30.AA"), WITH_KEY[0]];
            for headers in [&[][..], &[("x-api-key", "guess")], &[("bonafide-caller", WORKER)], &bad_token] {
                assert!(stranger.outcome(READ, headers).await.starts_with("401 "), "{headers:?}");
                refused += 1;
            }
            tokio::time::sleep(20 * PACE).await;
        }
        refused
    };
    let stray = async || {
        let outcome = rig.caller(None, &front, Version::Http1).await.outcome(READ, &WITH_KEY).await;
        strays.set(strays.get() + usize::from(outcome == "200"));
        outcome
    };
    let operator = async {
        seen.settles_at(0, 100).await;
        assert_eq!(stray().await, "200");
        migration.until("both users show", |status| secret_users(status) == ["127.0.0.1", WORKER]).await;
        migration.run("canary --percent 5").await.fails(1, "a canary runs in the stage dual");
        migration.run("advance svid-only").await.fails(1, "the stage is observe");

        migration.ok("advance dual").await;
        migration.ok("canary --group payments --percent 30").await;
        seen.settles_at(30, 0).await;
        migration.run("advance svid-only --force").await.fails(1, "payments does not yet send only SVIDs");
        migration.ok("canary --group payments --percent 100").await;
        seen.settles_at(100, 0).await;
        migration.soon("advance svid-only").await;
        // A call that met the change midway would be allowed and then cut. The stage travels with the audience's policy.
        proxy_rig::set_policy(&server, concat!(include_str!("../../../examples/migration/reports.cedar"), "// 3\n"))
            .await;
        let has_it = async || front.get("/metrics").await.1.contains(r#"policy_version{audience="api"} 3"#);
        eventually("the proxy has the stage", has_it).await;
        assert_eq!(stray().await, "401 secret_withdrawn");

        assert_eq!(migration.ok("rollback --group payments").await["stage"], "dual");
        seen.settles_at(0, 0).await;
        migration.ok("resume --group payments").await;
        seen.settles_at(100, 0).await;

        migration.soon("advance svid-only").await;
        migration.run("retire").await.fails(1, "no revocation drill has passed");
        assert_eq!(migration.soon("drill").await["drill"]["receivers"], 2);
        assert_eq!(stored(&server, "SELECT key FROM records WHERE kind = 41"), ["reports-key"]);
        let hash = stored(&server, "SELECT CAST(value AS TEXT) FROM records WHERE kind = 41").remove(0);
        let journal = server.data_dir().join("journal");
        let is_journaled = || String::from_utf8_lossy(&fs::read(&journal).unwrap()).contains(&hash);
        assert!(is_journaled());
        let retired = migration.soon("retire").await;
        assert!(!is_journaled());
        assert_eq!((&retired["stage"], &retired["retirement"]["accounted_for"]), (&"retired".into(), &2.into()));
        seen.settles_at(100, 0).await;
        eventually("the key is unknown", async || stray().await == "401 no_credential").await;
        is_over.set(true);
        retired
    };
    let ((), refused, retired) = tokio::join!(worker, stranger, operator);

    let seen = seen.0.into_inner();
    assert!(refused >= 8);
    assert_eq!(rig.service.requests(), seen.len() + strays.get(), "only authenticated calls reach the service");
    let by_key = seen.iter().filter(|one| one.0 == LEGACY).count() as u64;
    assert_eq!(counts(&retired, "payments", "secret"), [by_key, 0, 0]);
    assert!(matches!(counts(&retired, "payments", "svid"), [allowed, 0, 0] if allowed >= 200), "{retired}");
    assert_eq!(counts(&retired, "", "secret")[0], strays.get() as u64);
    assert!(front.decisions().iter().any(|one| one["peer"] == LEGACY && one["secret_user"] == WORKER));

    for line in ["rollback", "resume", "advance dual", "canary --percent 0"] {
        migration.run(line).await.fails(1, "a retired secret never returns");
    }
    let again = "migration create reports-key --audience api --form bearer --rounds 1 --secret-file -";
    server.admin(again).stdin(KEY).run().await.fails(1, "no name is used twice");
    let renamed = server.admin(again.replace("reports-key", "anew")).stdin(KEY).run().await;
    renamed.fails(1, "the secret of reports-key, and a retired secret never returns");
    assert!(stored(&server, "SELECT key FROM records WHERE kind = 41").is_empty());
    let audited = stored(&server, "SELECT action FROM audit WHERE subject = 'reports-key'");
    assert!(
        ["rollback", "drill", "evidence", "retire"].iter().all(|one| audited.contains(&format!("migration.{one}")))
    );
    assert!(stored(&server, "SELECT action FROM audit WHERE instr(CAST(detail AS TEXT), '\"digest\"')").is_empty());
    let decisions = fs::read_to_string(front.files.path("decisions.log")).unwrap();
    for text in [server.all_logs(), rig.node.all_logs(), far.all_logs(), front.logs(), beside.logs(), decisions] {
        assert!(!text.contains(KEY));
    }
    for file in fs::read_dir(server.data_dir().join("store")).unwrap() {
        assert!(!String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).contains(KEY));
    }
    let text = server.admin("migration status reports-key").ok().await;
    assert!(text.contains("2 receivers accounted for") && text.contains(WORKER), "{text}");
    assert_eq!(server.admin("migration list").json().await[0]["stage"], "retired");
}
