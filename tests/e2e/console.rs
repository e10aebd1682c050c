//! `bonafide console` over plain HTTP. `interop/tests/test_console.py` drives its page in a browser.

use std::{fs, net::SocketAddr, os::unix::fs::PermissionsExt};

use bonafide_proto::v1::{self, admin_client::AdminClient, revocation_subject::Subject, revoker_client::RevokerClient};
use bonafide_testkit::*;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

struct Console {
    process: Process,
    address: SocketAddr,
    token: String,
    session: String,
}

struct Answer {
    status: u16,
    head: String,
    json: Value,
}

impl Console {
    async fn start(command: Command) -> Self {
        let process = command.spawn();
        process.wait_for_log("The link works once").await;
        let logs = process.logs();
        let (address, token) = logs.lines().next().unwrap()["http://".len()..].split_once("/#token=").unwrap();
        Self { process, address: address.parse().unwrap(), token: token.into(), session: String::new() }
    }

    async fn open(command: Command) -> Self {
        let mut console = Self::start(command.args("--no-open")).await;
        console.session = console.bearing("session", &console.token).await.json["session"].as_str().unwrap().into();
        console
    }

    async fn send(&self, line: &str, headers: &str) -> Answer {
        let (mut stream, mut text) = (TcpStream::connect(self.address).await.unwrap(), String::new());
        stream.write_all(format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).await.unwrap();
        in_time(line, stream.read_to_string(&mut text)).await.unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Answer { status: head[9..12].parse().unwrap(), head: head.into(), json: body.parse().unwrap_or_default() }
    }

    async fn bearing(&self, view: &str, secret: &str) -> Answer {
        self.send(&format!("GET /api/{view}"), &format!("Host: {}\r\nAuthorization: Bearer {secret}", self.address))
            .await
    }

    async fn get(&self, view: &str) -> Answer {
        self.bearing(view, &self.session).await
    }

    /// The text at `pointer` in each item, for each page.
    async fn pages(&self, view: &str, pointer: &str) -> Vec<Vec<String>> {
        let (mut pages, mut next) = (Vec::new(), String::new());
        while pages.is_empty() || !next.is_empty() {
            let json = self.get(&format!("{view}&page={next}")).await.json;
            let items = json["items"].as_array().unwrap_or_else(|| panic!("{view}: {json}"));
            pages.push(items.iter().map(|item| item.pointer(pointer).unwrap().as_str().unwrap().to_owned()).collect());
            next = json["next"].as_str().unwrap().into();
        }
        pages
    }
}

#[tokio::test]
async fn the_token_opens_the_console_once_and_only_for_its_own_page() {
    let server = Server::start("a.test", "").await;
    let console = Console::start(server.admin("console --no-open")).await;
    let (token, port) = (&console.token, console.address.port());
    assert!(console.address.ip().is_loopback());
    for (view, secret) in [("entries", ""), ("entries", token.as_str()), ("session", ""), ("session", &token[1..])] {
        assert_eq!(console.bearing(view, secret).await.status, 401);
    }
    let own = format!("Host: localhost:{port}");
    let strangers = [
        (format!("Host: rebound.test:{port}"), 421),
        (format!("Host: localhost.rebound.test:{port}"), 421),
        (format!("{own}\r\nOrigin: http://localhost:1"), 403),
        (format!("{own}\r\nOrigin: null"), 403),
        (format!("{own}\r\nSec-Fetch-Site: same-site"), 403),
    ];
    let refuses_strangers = async |view: &str, secret: &str| {
        for (headers, status) in &strangers {
            let headers = format!("{headers}\r\nAuthorization: Bearer {secret}");
            assert_eq!(console.send(&format!("GET /api/{view}"), &headers).await.status, *status, "{headers}");
        }
    };
    refuses_strangers("session", token).await;

    let opened = console.bearing("session", token).await;
    let session = opened.json["session"].as_str().unwrap();
    assert!(opened.json["trust_domain"] == "a.test" && !opened.head.contains("cookie"));
    assert_eq!(console.bearing("session", token).await.status, 401);
    assert_eq!(console.bearing("session", session).await.status, 401);
    assert_eq!(console.bearing("entries", token).await.status, 401);
    assert_eq!(console.bearing("entries", session).await.status, 200);
    refuses_strangers("entries", session).await;

    let tunnelled = format!("Host: [::1]:1\r\nAuthorization: Bearer {session}");
    assert_eq!(console.send("GET /api/entries", &tunnelled).await.status, 200);
    assert_eq!(console.send("DELETE /api/entries", &tunnelled).await.status, 405);
    assert_eq!(console.send("GET /../mod.rs", &tunnelled).await.status, 404);
    for (view, status) in [("entries?size=x", 400), ("entries?page=x", 400), ("edges?x=1", 400), ("x", 404)] {
        assert_eq!(console.bearing(view, session).await.status, status, "{view}");
    }
    let many_words = console.bearing(&format!("entries?search={}", "a+".repeat(17)), session).await;
    assert!(many_words.status == 400 && many_words.json["error"].as_str().unwrap().contains("at most 16 words"));
    let page = console.send("GET /", &own).await;
    assert!(page.status == 200 && page.head.contains("content-security-policy: default-src 'none';"));

    assert_eq!(console.process.terminate().await, 0);
    let logs = console.process.logs() + &server.logs();
    assert!(logs.matches(token.as_str()).count() == 1 && !logs.contains(session), "{logs}");
}

#[tokio::test]
async fn it_stays_on_loopback_and_ends_when_its_link_has_run_out() {
    let server = Server::start("a.test", "").await;
    server.admin("console --listen 0.0.0.0:0").run().await.fails(2, "only on loopback");
    server.admin("console --no-open --link-ttl 100ms").run().await.fails(1, "nobody opened the link");
    let nowhere = format!("console --server unix://{}/none.sock", server.dir().display());
    bonafide(nowhere).run().await.fails(1, "can't reach the server");
}

#[tokio::test]
async fn a_desktops_browser_gets_the_link_in_a_private_file() {
    let server = Server::start("a.test", "").await;
    std::os::unix::fs::symlink("/bin/true", server.dir().join("xdg-open")).unwrap();
    let temporary = temp_dir();
    let desktop = server.admin("console").env("DISPLAY", ":9").env("PATH", server.dir());
    let console = Console::start(desktop.env("TMPDIR", temporary.path())).await;
    // It answers only once it has started the browser.
    assert_eq!(console.get("entries").await.status, 401);
    let file = fs::read_dir(temporary.path()).unwrap().next().unwrap().unwrap().path();
    assert!(fs::read_to_string(&file).unwrap().contains(&console.token));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o077, 0);
    assert_eq!(console.process.terminate().await, 0);
    assert!(!file.exists() && !console.process.logs().contains("note:"));
}

#[tokio::test]
async fn a_search_goes_through_a_long_list_in_steps_and_misses_nothing() {
    let server = Server::start("a.test", "").await;
    let entry = |number: usize| {
        let hint = format!("{}{}", if number % 500 == 499 { "Needle" } else { "" }, "x".repeat(1000));
        format!(
            "[[entry]]\nid = 'spiffe://a.test/w/{number}'\nparent = 'spiffe://a.test/n'\nselectors = ['a:b']\nhint = '{hint}'\n"
        )
    };
    let file = server.dir().join("entries.toml");
    fs::write(&file, (0..2600).map(entry).collect::<String>()).unwrap();
    server.admin("apply -f").arg(&file).ok().await;

    let browse = Some(v1::Browse { search: "absent".into(), page_size: 0 });
    let request = v1::ListEntriesRequest { browse, ..Default::default() };
    let step = AdminClient::new(server.admin_channel().await).list_entries(request).await.unwrap().into_inner();
    assert!(step.entries.is_empty() && !step.next_page_token.is_empty());

    let console = Console::open(server.admin("console")).await;
    let ids = |numbers: &[usize]| numbers.iter().map(|number| server.id(&format!("/w/{number}"))).collect::<Vec<_>>();
    let found = console.pages("entries?search=nEEDLE&size=2", "/id").await;
    assert_eq!(found, [ids(&[499, 999]), ids(&[1499, 1999]), ids(&[2499])]);
    assert_eq!(console.pages("entries?search=needle+w%2F1", "/id").await, [ids(&[1499, 1999])]);
    assert_eq!(console.pages("entries?search=absent", "/id").await, [ids(&[])]);
    let first = console.get("entries?size=100000").await.json;
    assert_eq!(first["items"].as_array().unwrap().len(), 200);
    assert_eq!(first["items"][0], server.admin("entry show spiffe://a.test/w/0").json().await);
}

#[tokio::test]
async fn revocations_come_newest_first_with_the_nodes_that_have_confirmed_them() {
    let mut server = Server::start("a.test", "").await;
    let (_present, absent) = tokio::join!(server.agent("/present"), server.agent("/absent"));
    let console = Console::open(server.admin("console")).await;
    let subject = |number| v1::RevocationSubject { subject: Some(Subject::Id(server.id(&format!("/old/{number}")))) };
    let request = v1::RevokeRequest { subjects: (0..120).map(subject).collect(), ..Default::default() };
    RevokerClient::new(server.admin_channel().await).revoke(request).await.unwrap();
    let newest = async || console.get("revocations?size=1").await.json["items"][0].clone();
    eventually("both nodes confirm", async || newest().await["confirmed"] == 2).await;
    absent.kill();
    server.admin("revoke id spiffe://a.test/new --reason Stolen").ok().await;
    eventually("one node confirms", async || newest().await["confirmed"] == 1).await;

    let pages = console.pages("revocations?size=50", "/revocation/subject").await;
    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [50, 50, 21]);
    let oldest_first = server.admin("revoke list").json().await;
    assert!(
        oldest_first.as_array().unwrap().iter().rev().zip(pages.concat()).all(|(one, shown)| one["subject"] == shown)
    );
    assert_eq!(console.pages("revocations?search=stolen", "/revocation/subject").await, [["spiffe://a.test/new"]]);

    let item = newest().await;
    assert_eq!(item["nodes"], 2);
    let revision = &item["revocation"]["revision"];
    for (filter, alias) in [
        (format!("confirmed={revision}"), "/present"),
        (format!("unconfirmed={revision}"), "/absent"),
        ("lagging".into(), "/absent"),
        ("search=PRESENT".into(), "/present"),
    ] {
        assert_eq!(console.pages(&format!("nodes?{filter}"), "/aliases/0").await, [[server.id(alias)]], "{filter}");
    }
    let behind = console.get("nodes?lagging").await.json["items"][0].clone();
    assert!(behind["has_latest_trust"] == false && behind["changes_behind"].as_u64() >= Some(1), "{behind}");

    server.kill();
    let lost = console.get("nodes").await;
    assert!(lost.status == 503 && lost.json["error"].as_str().unwrap().contains("can't reach the server"));
    server.restart().await;
    assert_eq!(console.get("nodes").await.status, 200);
}

#[tokio::test]
async fn over_https_it_has_its_callers_rights_and_outlasts_an_svid() {
    let server = Server::start("a.test", "").await;
    server.create_entry("/operator", "/node", "--entry-id operator --admin").await;
    let agent = server.agent("/node").await;
    let console = Console::open(agent.workload(format!("console --server https://{}", server.address()))).await;
    assert_eq!(console.get("entries").await.status, 200);
    server.admin("revoke id spiffe://a.test/operator --reissue").ok().await;
    eventually("it goes on with its new SVID", async || console.get("entries").await.status == 200).await;
    server.admin("entry update operator --clear admin").ok().await;
    for view in ["status", "edges", "nodes", "entries", "keys", "clusters", "revocations", "migrations", "audit"] {
        assert_eq!(console.get(view).await.status, 403, "{view}");
    }
}
