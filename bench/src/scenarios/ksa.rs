//! The token signer behind a real kube-apiserver, beside one with an RSA key file on the same etcd.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    process::Command,
    time::Instant,
};

use anyhow::{Result, ensure};
use aws_lc_rs::{
    encoding::AsDer,
    rsa::{KeyPair, KeySize},
};
use bonafide_core::{jws, pem};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde_json::{Value, json};

use super::Scenario;
use crate::{
    daemon::Daemon,
    deployment::{ADMIN_SOCKET, Deployment, Tuning},
    machine::first_line,
    report::{Figure, Figures, Finding},
    row::{CALLERS, Kind, Line, Row},
    run::{Run, millis, percentile},
    system::{System, install},
};

const ROWS: [Row; 3] = [
    Row::new("ksa-token-median", "A TokenRequest, p50, 1 in flight", Kind::Latency).times_lower(1.0),
    Row::new("ksa-token-load", "Wall time for each TokenRequest, 16 in flight", Kind::Latency).times_lower(1.0),
    Row::new("ksa-secrets", "A whole rotation with 5,000 legacy Secrets", Kind::Millis).at_most_times(1.25),
];
pub const SCENARIO: Scenario = Scenario { rows: &ROWS, measure: |run| Box::pin(measure(run)) };

const SERIAL_REQUESTS: usize = 1000;
const LOAD_ROUNDS: usize = 5;
const LOAD_REQUESTS: usize = 400;
const SECRETS: usize = 5000;
/// As many as the signer has in flight.
const WRITERS: usize = 32;
const NAMESPACE: &str = "/api/v1/namespaces/default";

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// What the API servers share.
struct ControlPlane {
    etcd: Daemon,
    etcd_url: String,
    admin_token: String,
    programs: std::path::PathBuf,
}

struct ApiServer {
    _daemon: Daemon,
    client: Api,
}

struct Api {
    http: reqwest::Client,
    url: String,
    token: String,
}

impl ControlPlane {
    fn start() -> Result<Self> {
        let (programs, etcd_url) = (install("kubernetes")?, format!("http://127.0.0.1:{}", free_port()?));
        let admin_token = jws::encode(bonafide_tls::PrivateKey::generate()?.pkcs8());
        let etcd = Daemon::start(|directory| {
            let serving = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
            let rsa = KeyPair::generate(KeySize::Rsa2048)?.as_der()?;
            fs::write(directory.join("tls.crt"), pem::encode("CERTIFICATE", [serving.cert.der()]))?;
            fs::write(directory.join("tls.key"), pem::encode("PRIVATE KEY", [serving.signing_key.serialize_der()]))?;
            fs::write(directory.join("sa.key"), pem::encode("PRIVATE KEY", [rsa.as_ref()]))?;
            fs::write(directory.join("tokens.csv"), format!("{admin_token},admin,admin,system:masters\n"))?;
            let mut command = Command::new(programs.join("etcd"));
            command.arg("--data-dir").arg(directory.join("etcd"));
            command.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
            command.args(["--listen-peer-urls", &format!("http://127.0.0.1:{}", free_port()?)]);
            Ok(command)
        })?;
        Ok(Self { etcd, etcd_url, admin_token, programs })
    }

    fn kubeconfig(&self, port: u16) -> Value {
        let cluster = json!({ "server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.etcd.file("tls.crt") });
        json!({
            "current-context": "it",
            "contexts": [{ "name": "it", "context": { "cluster": "it", "user": "it" } }],
            "clusters": [{ "name": "it", "cluster": cluster }],
            "users": [{ "name": "it", "user": { "token": self.admin_token } }],
        })
    }

    async fn api_server(&self, port: u16, keys: &[(&str, &Path)]) -> Result<ApiServer> {
        let mut daemon = Daemon::start(|_| {
            let mut command = Command::new(self.programs.join("kube-apiserver"));
            command.args(["--etcd-servers", &self.etcd_url, "--secure-port", &port.to_string()]);
            command.args([
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
            ]);
            command.args(["--service-account-issuer=https://kubernetes.default.svc", "--authorization-mode=RBAC"]);
            for (flag, file) in [("tls-cert", "tls.crt"), ("tls-private-key", "tls.key"), ("token-auth", "tokens.csv")]
            {
                command.arg(format!("--{flag}-file")).arg(self.etcd.file(file));
            }
            for (flag, path) in keys {
                command.arg(format!("--service-account-{flag}")).arg(path);
            }
            Ok(command)
        })?;
        let http = bonafide_web::client(Some(&self.etcd.file("tls.crt")))?.no_proxy().build()?;
        let client = Api { http, url: format!("https://127.0.0.1:{port}"), token: self.admin_token.clone() };
        for path in ["/readyz", NAMESPACE] {
            daemon.wait_for(async || client.call(Method::GET, path, Value::Null).await).await?;
        }
        Ok(ApiServer { _daemon: daemon, client })
    }
}

impl Api {
    async fn call(&self, method: Method, path: &str, body: Value) -> Result<String> {
        let form = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = self.http.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        Ok(request.header("content-type", form).body(body).send().await?.error_for_status()?.text().await?)
    }

    async fn create(&self, kind: &str, object: Value) -> Result<String> {
        self.call(Method::POST, &format!("{NAMESPACE}/{kind}"), object).await
    }

    /// In µs.
    async fn request_tokens(&self, count: usize, in_flight: usize, algorithm: &str) -> Result<f64> {
        let start = Instant::now();
        let requests = stream::iter(0..count).map(|number| {
            // An audience of its own gives each a line in the signer's record.
            let audiences = [crate::load::unique(&number.to_string())];
            self.create("serviceaccounts/asker/token", json!({ "spec": { "audiences": audiences } }))
        });
        let answers: Vec<_> = requests.buffer_unordered(in_flight).try_collect().await?;
        let micros = millis(start.elapsed()) * 1e3 / count as f64;
        for answer in answers {
            let answer: Value = serde_json::from_str(&answer)?;
            let token = jws::Unverified::parse(answer["status"]["token"].as_str().unwrap_or_default());
            ensure!(token.is_ok_and(|token| token.header.alg == algorithm), "the answer holds no {algorithm} token");
        }
        Ok(micros)
    }
}

/// In ms.
async fn for_each_secret<F: Future<Output = Result<String>>>(call: impl Fn(String) -> F) -> Result<f64> {
    let (start, calls) = (Instant::now(), stream::iter(0..SECRETS).map(|number| call(format!("s{number}"))));
    calls.buffer_unordered(WRITERS).try_for_each(async |_| Ok(())).await?;
    Ok(millis(start.elapsed()))
}

fn record(run: &Run<'_>, row: &Row, [ours, theirs]: [Vec<f64>; 2]) -> Result<()> {
    for line in run.lines(row) {
        for (name, samples) in [(line.name(), &ours), (peers_name(line), &theirs)] {
            let figure = Figure { value: percentile(samples, 50)?, samples: samples.len() };
            run.record_as((name, System::Bonafide), row.kind, figure);
        }
    }
    Ok(())
}

fn peers_name(line: Line) -> String {
    format!("{}/peer", line.name())
}

async fn measure(run: &Run<'_>) -> Result<()> {
    let (deployment, plane, port) = (Deployment::start(run, Tuning::Load).await?, ControlPlane::start()?, free_port()?);
    let ksa = |words: &[&str]| {
        let mut command = Command::new(&run.programs.bonafide);
        command
            .arg("ksa")
            .args(words)
            .args(["--cluster", "bench", "--server"])
            .arg(deployment.server.file(ADMIN_SOCKET));
        command
    };
    let invite = first_line(&mut ksa(&["invite"]))?;
    let signer = Daemon::start(|directory| {
        fs::write(directory.join("kubeconfig"), plane.kubeconfig(port).to_string())?;
        let mut command = ksa(&["signer", "--name", "bench", "--join", &invite]);
        command.arg("--data-dir").arg(directory).arg("--socket").arg(directory.join("socket"));
        command.arg("--kubeconfig").arg(directory.join("kubeconfig"));
        Ok(command)
    })?;
    let ours = plane.api_server(port, &[("signing-endpoint", &signer.file("socket"))]).await?;
    let api = &ours.client;
    if ROWS[..2].iter().any(|row| run.lines(row).next().is_some()) {
        let key = plane.etcd.file("sa.key");
        let theirs = plane.api_server(free_port()?, &[("key-file", &key), ("signing-key-file", &key)]).await?;
        api.create("serviceaccounts", json!({ "metadata": { "name": "asker" } })).await?;
        let take_turns = async |rounds: usize, count: usize, in_flight: usize| {
            let mut samples = [Vec::new(), Vec::new()];
            for _ in 0..rounds {
                samples[0].push(api.request_tokens(count, in_flight, "ES256").await?);
                samples[1].push(theirs.client.request_tokens(count, in_flight, "RS256").await?);
            }
            anyhow::Ok(samples)
        };
        take_turns(1, LOAD_REQUESTS, CALLERS).await?;
        record(run, &ROWS[0], take_turns(SERIAL_REQUESTS, 1, 1).await?)?;
        record(run, &ROWS[1], take_turns(LOAD_ROUNDS, LOAD_REQUESTS, CALLERS).await?)?;
        // Its tokens would hold the rotation for an hour.
        api.call(Method::DELETE, &format!("{NAMESPACE}/serviceaccounts/asker"), Value::Null).await?;
    }
    if run.lines(&ROWS[2]).next().is_some() {
        let peer = rewrite_secrets(api).await?;
        let start = Instant::now();
        first_line(&mut ksa(&["rotate", "--skip-prompt", "--notice", "0s", "--wait"]))?;
        let rotation = millis(start.elapsed());
        let all = api.call(Method::GET, &format!("{NAMESPACE}/secrets"), Value::Null).await?;
        let all: Value = serde_json::from_str(&all)?;
        // A token begins with {" in base64url, and a Secret holds that in base64.
        let is_signed =
            |secret: &&Value| secret["data"]["token"].as_str().is_some_and(|token| token.starts_with("ZXlK"));
        let signed = all["items"].as_array().into_iter().flatten().filter(is_signed).count();
        ensure!(signed == SECRETS, "only {signed} Secrets were signed again");
        record(run, &ROWS[2], [vec![rotation], vec![peer]])?;
    }
    Ok(())
}

/// Makes the Secrets, and times a client that does nothing but replace each one's token.
async fn rewrite_secrets(api: &Api) -> Result<f64> {
    let data = |filler: &str| json!({ "namespace": "default", "token": filler.repeat(600) });
    api.create("serviceaccounts", json!({ "metadata": { "name": "legacy" } })).await?;
    for_each_secret(|name| {
        let metadata = json!({ "name": name, "annotations": { "kubernetes.io/service-account.name": "legacy" } });
        let kind = "kubernetes.io/service-account-token";
        api.create("secrets", json!({ "metadata": metadata, "type": kind, "stringData": data("a") }))
    })
    .await?;
    for_each_secret(async |name| {
        api.call(Method::PATCH, &format!("{NAMESPACE}/secrets/{name}"), json!({ "stringData": data("b") })).await
    })
    .await
}

pub fn finding(line: Line, figures: &Figures) -> Finding {
    let peer = if *line.row == ROWS[2] { "only patching them" } else { "an RSA key file" };
    Finding::of(line, figures).beside(peer, figures.get(&(peers_name(line), System::Bonafide)))
}
