//! `server`, `dev` and the admin commands, as an operator meets them.

use std::fs;

use bonafide_core::{Bundle, pem};
use bonafide_proto::spire::types;
use bonafide_testkit::*;
use serde_json::{Value, json};
use tonic::Code;

use crate::simulated::*;

#[tokio::test]
async fn entries_are_created_listed_changed_and_deleted() {
    let server = Server::start("a.test", "").await;
    let id = server
        .create_entry("/web", "/node", ["--hint", "a\u{1b}[2J\nb", "--dns", "web.test", "--jwt-ttl", "90s"])
        .await;
    server.create_entry("/db", "/other", "--entry-id db --selector test:x").await;
    let listed = async |flags| {
        let entries = server.admin("entry list").args(flags).json().await;
        entries
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["entry_id"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(listed("").await, [&id, "db"]);
    for flags in ["--parent spiffe://a.test/other", "--id spiffe://a.test/db", "--selector test:x"] {
        assert_eq!(listed(flags).await, ["db"]);
    }
    let shown = server.admin("entry show spiffe://a.test/web").ok().await;
    assert!(shown.contains("web.test") && !shown.contains('\u{1b}') && !shown.contains("\nb"), "{shown}");

    let changed = server.admin(["entry", "update", &id, "--priority", "-2", "--clear", "dns"]).json().await;
    assert_eq!(json!([changed["priority"], changed["dns_names"], changed["jwt_ttl"]]), json!([-2, [], "1m30s"]));
    server.admin("entry delete db missing").run().await.fails(1, "no entry has the ID missing");
    server.admin("entry delete db spiffe://a.test/web").ok().await;
    assert!(listed("").await.is_empty());
}

#[tokio::test]
async fn an_update_is_not_refused_for_a_lifetime_that_it_leaves_alone() {
    let server = Server::start("a.test", "").await;
    create_all(&server, vec![types::Entry { x509_svid_ttl: 48 * 3600, ..wire_entry("web", "/node") }]).await;
    assert_eq!(server.admin("entry update web --hint new").json().await["x509_ttl"], "2days");
    server.admin("entry update web --x509-ttl 47h").run().await.fails(1, "--max-svid-ttl");
}

#[tokio::test]
async fn bad_usage_exits_with_2_and_a_refusal_with_1() {
    let server = Server::start("a.test", "").await;
    let create = "entry create --parent spiffe://a.test/node --selector test:x --id";
    server.admin(format!("{create} spiffe://a.test/web")).ok().await;
    for (line, code, message) in [
        (format!("{create} spiffe://a.test/web"), 1, "the same ID, parent and selectors"),
        (format!("{create} spiffe://a.test/spire/server"), 1, "reserved"),
        (format!("{create} spiffe://b.test/web"), 1, "not a member"),
        (format!("{create} spiffe://a.test/db --x509-ttl 25h"), 1, "--max-svid-ttl"),
        (format!("{create} spiffe://a.test/db --dns a..b"), 1, "invalid DNS name"),
        (format!("{create} spiffe://a.test/db/"), 2, "--id"),
        (format!("{create} spiffe://a.test/db --jwt-ttl 15"), 2, "90s, 15m or 1h"),
        (format!("{create} spiffe://a.test/db --attribute tenant"), 2, "NAME=VALUE"),
        ("entry create --id spiffe://a.test/db".into(), 2, "--selector"),
        ("node invite".into(), 2, "--id"),
        ("node invite --id spiffe://a.test/spire/server".into(), 1, "reserved"),
        ("node invite --no-token --address nowhere".into(), 1, "HOST:PORT"),
        ("node ban spiffe://a.test/nobody".into(), 1, "no node has"),
        ("bundle show --trust-domain b.test".into(), 1, "not found"),
        ("status --server ftp://localhost".into(), 2, "unix://"),
        (format!("status --server unix://{}/none.sock", server.dir().display()), 1, "can't reach the server"),
    ] {
        server.admin(line).run().await.fails(code, message);
    }
    bonafide("status").run().await.fails(2, "BONAFIDE_SERVER");
    let second = bonafide("server --trust-domain a.test --listen 127.0.0.1:0 --data-dir").arg(server.data_dir());
    second.run().await.fails(1, &server.data_dir().display().to_string());
    assert_eq!(server.admin("status").json().await["entries"], 1);
}

#[tokio::test]
async fn the_config_file_is_read_under_the_flags_and_its_errors_name_their_line() {
    let directory = temp_dir();
    let (path, data) = (directory.path().join("server.toml"), directory.path().join("data"));
    let with_file = |text: &str| {
        fs::write(&path, text).unwrap();
        bonafide("server --listen 127.0.0.1:0 --config").arg(&path)
    };
    let head = format!("trust_domain = 'a.test'\ndata_dir = '{}'\n", data.display());
    for (text, code, message) in [
        (format!("{head}x509_tll = '1h'"), 1, "line 3: unknown field `x509_tll`"),
        (format!("{head}\njwt_ttl = 'soon'"), 1, "line 4"),
        (format!("{head}[observe]\nlevel = 'info'"), 1, "line 4"),
        (format!("{head}x509_ttl = '1s'"), 2, "--x509-ttl is from 5s"),
        (format!("{head}revocation_bound = '2h'\nmax_stale = '1h'"), 2, "--max-stale"),
        (format!("{head}x509pop_ca = ['{}']", path.display()), 1, "--x509pop-ca"),
        ("trust_domain = 'a.test'".into(), 2, "--data-dir is required"),
    ] {
        with_file(&text).run().await.fails(code, message);
    }
    assert!(!data.exists());

    let text = format!(
        "\u{feff}{head}x509_ttl = '1h'\njwt_ttl = '1m'\nadvertise = 'ca.test:1'\n[observe]\nlog_format = 'json'\n"
    );
    let server = with_file(&text.replace('\n', "\r\n")).args("--jwt-ttl 2m").spawn();
    server.wait_for_log("the server is ready").await;
    let admin = |line| bonafide(line).arg("--server").arg(data.join("admin.sock"));
    let status = admin("status").json().await;
    assert_eq!([&status["x509_ttl"], &status["jwt_ttl"]], ["1h", "2m"]);
    assert!(admin("node invite --no-token").ok().await.starts_with("bonafide://ca.test:1/a.test/"));
    assert!(server.logs().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
}

#[tokio::test]
async fn it_reports_its_state_and_shuts_down_cleanly() {
    let server = Server::start("a.test", "").await;
    eventually("the server is ready", async || server.is_ready().await).await;
    create_all(&server, vec![wire_entry("web", "/node")]).await;
    let node = Node::join(&server, Make::Bonafide, "/node").await;
    let mut stream = node.remote.follow(0).await.unwrap();
    next_message(&mut stream).await.unwrap();
    node.remote.sign_jwt(Make::Bonafide, "web", &["api"]).await.unwrap();
    assert_eq!(server.get("/live").await.0, 200);
    for (name, value) in [("entries", 2), ("nodes", 1), ("connected_nodes", 1), ("jwt_svids_issued_total", 1)] {
        assert_eq!(server.metric(&format!("bonafide_server_{name}")).await, f64::from(value), "{name}");
    }
    let signed = r#"bonafide_server_calls_total{service="bonafide.v1.Node",method="SignJwt",code="OK"}"#;
    assert_eq!(server.metric(signed).await, 1.0);
    let status = server.admin("status").json().await;
    assert_eq!(json!([status["listen_address"], status["connected_nodes"]]), json!([server.address(), 1]));
    assert!(server.admin("status").ok().await.contains("single replica"));
    assert!(server.admin("node list").ok().await.contains(" connected"));

    let roots = pem::certificates(server.admin("bundle show").ok().await.as_bytes()).unwrap();
    let document = Bundle::from_json(server.admin("bundle show --format spiffe").ok().await.as_bytes()).unwrap();
    assert_eq!(document, bundle_of(&server).await);
    assert_eq!(roots, [document.x509_authorities[0].der().clone()]);

    assert_eq!(server.terminate().await, 0);
    let ended = eventually("the stream ends", async || next_message(&mut stream).await.err()).await;
    assert_eq!((ended.code(), ended.message()), (Code::Unavailable, "the server is shutting down"));
    assert!(!server.admin_socket().exists());
    assert!(!server.logs().contains("ERROR") && !server.logs().contains("WARN"));
}

#[tokio::test]
async fn a_workload_administers_over_https_while_its_entry_says_so() {
    let server = Server::start("a.test", "").await;
    server.create_entry("/operator", "/node", "--entry-id operator --admin").await;
    server.create_entry("/web", "/node", "").await;
    let agent = server.agent("/node").await;
    let remote = |line: &str| agent.workload(line).args(format!("--server https://{}", server.address()));
    remote("status").run().await.fails(1, "--as");
    remote("status --as spiffe://a.test/web").run().await.fails(1, "admin SVID");
    remote("status --as spiffe://a.test/operator --server-domain b.test").run().await.fails(1, "does not federate");
    remote("entry update operator --clear admin --as spiffe://a.test/operator").ok().await;
    remote("entry list --as spiffe://a.test/operator").run().await.fails(1, "admin SVID");
    assert_eq!(agent.workload("bundle show").ok().await, server.admin("bundle show").ok().await);
}

#[tokio::test]
async fn dev_restarts_on_its_directory_whatever_became_of_its_node() {
    let mut dev = Dev::start("").await;
    let roots = dev.wait_for_svid(Dev::ID).await.bundle;
    let serves_again = async |dev: &mut Dev| {
        dev.restart().await;
        assert_eq!(dev.wait_for_svid(Dev::ID).await.bundle, roots);
        let nodes = dev.admin("node list").json().await;
        let nodes = nodes.as_array().unwrap();
        (nodes.iter().find(|node| node["connected"] == true).unwrap()["id"].as_str().unwrap().to_owned(), nodes.len())
    };
    // The agent stops when it is evicted, and may take the server with it before this has its answer.
    dev.admin("node evict spiffe://dev.test/node").run().await;
    assert_eq!(dev.exited().await, 1);
    let (second, count) = serves_again(&mut dev).await;
    assert_eq!(count, 1);
    assert_eq!(dev.terminate().await, 0);
    assert_eq!(serves_again(&mut dev).await, (second.clone(), 1));

    dev.kill();
    fs::remove_file(dev.data_dir().join("agent/node.json")).unwrap();
    assert_ne!(serves_again(&mut dev).await.0, second);
}

#[tokio::test]
async fn dev_recovers_from_a_kill_at_each_step_of_its_first_start() {
    for step in ["store", "kek", "admin.sock", "agent", "agent/node.json"] {
        let directory = temp_dir();
        let start = || bonafide("dev --data-dir").arg(directory.path()).spawn();
        let first = start();
        eventually(step, async || directory.path().join(step).exists()).await;
        first.kill();
        let second = start();
        let fetch = async || {
            second.assert_running();
            bonafide("svid fetch x509 --socket").arg(directory.path().join("agent.sock")).run().await
        };
        assert!(eventually("it serves", fetch).await.stdout.contains(Dev::ID), "{step}");
    }
}

#[tokio::test]
async fn slips_of_the_hand_are_pointed_out_and_no_invite_is_repeated() {
    let server = Server::start("a.test", "").await;
    let create = || server.admin("entry create --id spiffe://a.test/web --parent spiffe://a.test/nod --selector");
    for selector in ["unix:uid:root", "unix:uid:00", "Unix:uid:0", "uid:0", "unix:usr:root", "unix:uid:0,unix:gid:0"] {
        create().arg(selector).run().await.fails(2, "no process can have it");
    }
    let created = create().arg("unix:uid:0").run().await;
    assert!(created.code == 0 && created.stderr.contains("no node, invite or alias is named"), "{created:?}");

    let invite = server.invite("/node").await;
    let misplaced = bonafide(["agent", &invite]).run().await;
    misplaced.fails(2, "--join");
    assert!(!misplaced.stderr.contains(invite.rsplit('/').next().unwrap()));
    bonafide("dev --data-dir ~/state").run().await.fails(1, "only a shell expands");
}
