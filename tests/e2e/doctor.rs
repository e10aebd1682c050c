//! `bonafide doctor`. Each finding is caused for real. Clocks, other users and key managers are in interop/.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use bonafide_testkit::*;
use serde_json::Value;

use crate::{
    federation::{
        kit::{federate, federating, wait_for_state, write_file},
        stand_in::Keys,
    },
    ksa::kit::join,
    proxy_rig::{PROXY, Rig, inbound},
};

#[derive(Debug)]
struct Report(Vec<Value>);

impl Report {
    /// Also holds each report to what all promise: advice for each trouble, and an exit code that fits.
    async fn of(command: Command) -> Self {
        let ran = command.args("--output json").run().await;
        let json: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:#?}"));
        let findings = json["findings"].as_array().unwrap().clone();
        assert!(findings.iter().all(|one| (one["level"] == "ok") == one["advice"].is_null()), "{ran:#?}");
        assert_eq!(ran.code, i32::from(findings.iter().any(|one| one["level"] == "failure")), "{ran:#?}");
        Self(findings)
    }

    fn finds(&self, level: &str, check: &str, words: &str) -> bool {
        let has_words = |one: &Value| one["message"].as_str().unwrap().contains(words);
        self.0.iter().any(|one| one["level"] == level && one["check"] == check && has_words(one))
    }

    #[track_caller]
    fn has(&self, level: &str, check: &str, words: &str) -> &Self {
        assert!(self.finds(level, check, words), "no {level} of {check} with {words:?}: {self:#?}");
        self
    }

    #[track_caller]
    fn is_clean(&self) -> &Self {
        assert!(self.0.iter().all(|one| one["level"] == "ok"), "{self:#?}");
        self
    }
}

fn doctor_of(server: &Server) -> Command {
    let (listen, metrics) = (server.address(), server.metrics_address());
    let flags = format!("--trust-domain {} --listen {listen} --metrics-listen {metrics}", server.domain());
    bonafide("doctor server").args(flags).args("--data-dir").arg(server.data_dir())
}

fn agent_doctor(agent: &Agent) -> Command {
    let doctor = bonafide(format!("doctor agent --metrics-listen {}", agent.metrics_address()));
    doctor.args("--data-dir").arg(agent.data_dir()).args("--socket").arg(agent.socket())
}

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn contents(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            all.extend(contents(&path));
        }
        all.insert(path.clone(), fs::read(path).unwrap_or_default());
    }
    all
}

#[tokio::test]
async fn a_configuration_is_judged_as_the_daemon_judges_it_and_nothing_is_made() {
    let (directory, taken) = (temp_dir(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (file, data) = (directory.path().join("daemon.toml"), directory.path().join("data"));
    let base = format!("trust_domain = 'a.test'\ndata_dir = {data:?}\nlisten = '127.0.0.1:0'\n");
    for (daemon, doctor, text, words) in [
        ("server", "server", format!("{base}x509_tll = '1m'"), "line 4"),
        ("server", "server", format!("{base}x509_ttl = '1s'"), "from 5s"),
        ("server", "server", format!("{base}x509pop_ca = [{data:?}]"), "can't read"),
        ("agent", "agent", format!("data_dir = {data:?}"), "--socket is required"),
        ("proxy", "proxy", "threads = 0".into(), "threads is from"),
        ("ksa signer", "signer", "max_token_ttl = '1s'".into(), "at least 10m"),
    ] {
        fs::write(&file, text).unwrap();
        let report = Report::of(bonafide(["doctor", doctor, "--config"]).arg(&file)).await;
        report.has("failure", "configuration", words);
        let refused = bonafide(daemon).args("--config").arg(&file).run().await;
        assert!(refused.stderr.contains(report.0[0]["message"].as_str().unwrap()), "{refused:#?} {report:#?}");
    }

    fs::write(&file, base).unwrap();
    let doctor = || bonafide("doctor server --config").arg(&file);
    let report = Report::of(doctor()).await;
    report.has("ok", "store", "nothing yet").has("ok", "key manager", "will be made");
    report.has("warning", "socket", "not running");
    assert!(doctor().ok().await.contains("-> Mend any failure"));
    assert_eq!(doctor().args("--strict").run().await.code, 1);
    let report = Report::of(doctor().args(format!("--listen {} --existing-domain", taken.local_addr().unwrap()))).await;
    report.has("failure", "port", "in use").has("failure", "store", "--existing-domain");
    let report = Report::of(doctor().args("--backup-dir").arg(file.join("below")).args("--kek-file").arg(&file)).await;
    report.has("failure", "backups", "not a directory").has("failure", "key manager", "64 hexadecimal");
    Report::of(doctor().args("--data-dir").arg(data.join("x".repeat(100)))).await.has("failure", "socket", "107 bytes");
    assert!(!data.exists());
    bonafide("doctor").run().await.fails(2, "name a daemon");
}

#[tokio::test]
async fn a_server_that_will_not_start_is_examined_without_being_changed() {
    let server = Server::start("a.test", "").await;
    let (data, doctor) = (server.data_dir(), async || Report::of(doctor_of(&server)).await);
    doctor().await.is_clean().has("ok", "key manager", "keys open").has("ok", "ready", "is ready");
    chmod(server.admin_socket(), 0o666);
    doctor().await.has("failure", "socket", "wider than 0600");

    // After a crash, part of the store is in its write-ahead log. Only the log's index may change.
    server.kill();
    let lasting = || contents(&data).into_iter().filter(|(path, _)| !path.to_str().unwrap().ends_with("-shm"));
    let before: Vec<_> = lasting().collect();
    doctor().await.has("ok", "store", "holds a.test").has("ok", "key manager", "keys open").has("ok", "port", "free");
    assert!(lasting().eq(before));
    Report::of(server.admin("doctor")).await.has("failure", "server", "can't reach");
    let other = bonafide("doctor server --trust-domain b.test --listen 127.0.0.1:0 --data-dir").arg(&data);
    Report::of(other).await.has("failure", "store", "belongs to trust domain a.test");

    chmod(&data, 0o777);
    chmod(data.join("kek"), 0o644);
    fs::write(data.join("journal"), "garbage").unwrap();
    fs::remove_file(server.admin_socket()).unwrap();
    fs::write(server.admin_socket(), "").unwrap();
    let report = doctor().await;
    report.has("failure", "data directory", "other users can write").has("warning", "key manager", "every user");
    report.has("failure", "journal", "not whole").has("failure", "socket", "is not a socket");

    fs::write(data.join("kek"), format!("bonafide-kek-1:{}", "0".repeat(64))).unwrap();
    doctor().await.has("failure", "key manager", "another key-encryption key");
    fs::remove_file(data.join("kek")).unwrap();
    doctor().await.has("failure", "key manager", "can't read");

    fs::remove_dir_all(data.join("store")).unwrap();
    doctor().await.has("failure", "store", "gone or empty").has("warning", "key manager", "none was tried");
    fs::create_dir(data.join("store")).unwrap();
    fs::write(data.join("store/bonafide.sqlite"), [7; 8192]).unwrap();
    let before = contents(&data);
    doctor().await.has("failure", "store", "not a database");
    assert!(contents(&data) == before);
}

#[tokio::test]
async fn partners_the_journal_and_backups_are_reported() {
    let disk = temp_dir();
    let flags = format!("--backup-every 1s --backup-dir {0}/kept --journal {0}/journal", disk.path().display());
    let (ours, theirs) = tokio::join!(Server::start("a.test", flags), federating("b.test", ""));
    federate(&ours, &theirs, "").await;
    let doctor = async || Report::of(ours.admin("doctor")).await;
    doctor().await.is_clean().has("ok", "partner", "b.test is fresh").has("ok", "clock", "b.test");

    let add = ours.admin("federation add --trust-domain c.test --allow spiffe://c.test --expires-in 1h --bundle");
    add.arg(write_file(&ours, "c.pem", Keys::new().root_pem())).ok().await;
    theirs.kill();
    eventually("a poll fails", async || doctor().await.finds("warning", "partner", "last poll failed")).await;
    ours.admin("federation update b.test --revocation-bound 1s").ok().await;
    wait_for_state(&ours, "b.test", "stale").await;
    doctor().await.has("failure", "partner", "b.test is stale").has("warning", "partner", "runs out at");

    // A file in the directory's place, so that it can't be made again.
    let gone = ours.dir().join("gone");
    fs::rename(disk.path(), &gone).unwrap();
    fs::write(disk.path(), "").unwrap();
    eventually("the journal is gone", async || fs::remove_dir_all(&gone)).await;
    ours.admin("revoke id spiffe://a.test/one").run().await.fails(1, "journal");
    eventually("a backup fails", async || doctor().await.finds("failure", "backups", "failed")).await;
    doctor().await.has("failure", "journal", "");
    fs::remove_file(disk.path()).unwrap();

    ours.terminate().await;
    Report::of(doctor_of(&ours)).await.has("warning", "partner", "the endpoint of b.test fails");
}

#[tokio::test]
async fn an_agent_is_examined_before_it_joins_while_it_runs_and_without_its_server() {
    let (server, other) = tokio::join!(Server::start("a.test", "--revocation-bound 2s"), Server::start("a.test", ""));
    let (invite, unused) = (server.invite("/node").await, server.dir().join("unused"));
    let new = || bonafide("doctor agent --data-dir").arg(&unused).args("--socket").arg(unused.join("agent.sock"));
    Report::of(new()).await.has("failure", "node", "pass --join");
    let report = Report::of(new().args(["--join", &invite])).await;
    report.has("ok", "node", "yet to join").has("ok", "server", "pinned key").has("ok", "clock", "within 5s");
    let logging_to = async |log: &str| Report::of(new().args(["--decision-log", log])).await;
    logging_to(unused.join("log").to_str().unwrap()).await.has("failure", "decision log", "can't write");
    logging_to("ftp://127.0.0.1:1").await.has("failure", "decision log", "at its URL");
    assert!(!unused.exists());

    // The invite is still good.
    let agent = Agent::join(&invite, "").await;
    Report::of(agent_doctor(&agent)).await.is_clean().has("ok", "agent", "no identity");
    let report = Report::of(agent_doctor(&agent).args(format!("--servers {}", other.address()))).await;
    report.has("failure", "server", "not by the pinned key");
    let closed = Port::reserve();
    let servers = format!("--servers {},{} --socket-mode 0777", server.address(), closed.address());
    let report = Report::of(agent_doctor(&agent).args(servers)).await;
    report.has("warning", "server", "can't reach").has("warning", "socket", "not 0777");
    let report = Report::of(agent_doctor(&agent).args("--socket-mode 0666 --socket-group 54321")).await;
    report.has("failure", "socket", "not 54321");

    server.create_entry("/app", "/node", "").await;
    agent.wait_for_svid(&server.id("/app")).await;
    server.kill();
    let as_workload = async || Report::of(agent.workload("doctor")).await;
    eventually("trust is stale", async || as_workload().await.finds("failure", "trust", "a.test is stale")).await;
    Report::of(agent_doctor(&agent)).await.has("failure", "server", "can't reach");

    agent.kill();
    as_workload().await.has("failure", "agent", "can't reach");
    fs::write(agent.data_dir().join("node.json"), "{").unwrap();
    chmod(agent.data_dir(), 0o777);
    let report = Report::of(agent_doctor(&agent)).await;
    report.has("failure", "node", "damaged").has("failure", "socket", "other users can write");
}

#[tokio::test]
async fn a_proxy_is_checked_for_its_identity_and_its_upstreams() {
    let (rig, closed) = (Rig::start("").await, Port::reserve());
    let proxy = rig.proxy(&inbound("", "")).await;
    let file = proxy.files.path("proxy.toml");
    let doctor = || rig.node.workload("doctor proxy --config").arg(&file);
    let report = Report::of(doctor()).await;
    report.has("ok", "identity", PROXY).has("ok", "upstream", "accepts").has("warning", "ready", "metrics address");

    proxy.kill();
    proxy.files.write(&inbound("", "").replace("front", "back").replace("{service}", &closed.address().to_string()));
    let report = Report::of(doctor().args(format!("--metrics-listen {}", closed.address()))).await;
    report.has("failure", "identity", "back").has("failure", "upstream", "can't reach");
    report.has("warning", "ready", "not running").has("ok", "port", &proxy.address().to_string());
}

#[tokio::test]
async fn a_signer_is_checked_for_its_keys_and_its_readiness() {
    let server = crate::ksa::kit::server().await;
    let signer = join(&server, "one", "").await;
    let doctor = |cluster: &str| {
        let flags = format!("--cluster {cluster} --name one --metrics-listen {}", signer.metrics_address());
        bonafide("doctor signer")
            .args(flags)
            .args("--data-dir")
            .arg(signer.data_dir())
            .args("--socket")
            .arg(signer.socket())
    };
    Report::of(doctor("c")).await.is_clean().has("ok", "keys", "version 1 signs").has("ok", "server", "pinned key");
    Report::of(doctor("d")).await.has("failure", "keys", "belongs to the cluster c");

    let (closed, at_server) = (Port::reserve(), async || Report::of(server.admin("doctor")).await);
    server.admin(format!("ksa target add --cluster c --url https://{}/", closed.address())).ok().await;
    eventually("the target fails", async || at_server().await.finds("warning", "token keys", "don't reach")).await;
    at_server().await.has("warning", "token keys", "its API server has not called yet");

    let node = server.admin("node list").json().await[0]["id"].as_str().unwrap().to_owned();
    server.admin(["revoke", "node", &node]).ok().await;
    eventually("it is shut out", async || !signer.is_ready().await).await;
    Report::of(doctor("c")).await.has("failure", "ready", "removed or revoked");

    signer.kill();
    fs::remove_file(signer.data_dir().join("kek")).unwrap();
    let before = contents(&signer.data_dir());
    Report::of(doctor("c")).await.has("failure", "keys", "can't read");
    assert!(contents(&signer.data_dir()) == before);
}
