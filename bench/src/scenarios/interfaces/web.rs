//! Each HTTP endpoint, and each view of the console, on a connection that is already open.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use reqwest::RequestBuilder;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::{
    CONSOLE, HTTP,
    world::{AUDIENCE, World},
};
use crate::{
    daemon::{Daemon, LOG},
    deployment::{ADMIN_SOCKET, AGENT_SOCKET, DOMAIN},
    row::Row,
};

/// A label, a path on the federation listener, and what the answer must hold.
const ENDPOINTS: [(&str, &str, &str); 10] = [
    ("the bundle", "/", "x509-svid"),
    ("the statement", "/?nonce=00112233445566778899aabbccddeeff", "statement"),
    ("`/crl`", "/crl", DOMAIN),
    ("`/crl.pem`", "/crl.pem", "X509 CRL"),
    ("OIDC discovery", "/.well-known/openid-configuration", "jwks_uri"),
    ("OIDC keys", "/keys", "kid"),
    ("the broker's discovery", "/broker/.well-known/openid-configuration", "jwks_uri"),
    ("the broker's keys", "/broker/keys", "kid"),
    ("a cluster's discovery", "/ksa/main/.well-known/openid-configuration", "jwks_uri"),
    ("a cluster's keys", "/ksa/main/openid/v1/jwks", "kid"),
];

/// A label, a path, and what the answer must hold. No item has the word that is searched for.
const VIEWS: [(&str, &str, &str); 18] = [
    ("the page", "/", "<html"),
    ("status", "/api/status", DOMAIN),
    ("edges", "/api/edges", "partner-0.test"),
    ("keys", "/api/keys", "continuity"),
    ("nodes", "/api/nodes", "join_token"),
    ("nodes, searched in vain", "/api/nodes?search=nowhere", r#""items":[]"#),
    ("lagging nodes", "/api/nodes?lagging", "join_token"),
    ("entries", "/api/entries", "/ns/"),
    ("entries, searched in vain", "/api/entries?search=nowhere", r#""items":[]"#),
    ("revocations", "/api/revocations", "/gone/"),
    ("revocations, searched in vain", "/api/revocations?search=nowhere", r#""items":[]"#),
    ("clusters", "/api/clusters", "cluster-0"),
    ("a cluster", "/api/cluster?name=main", "first"),
    ("migrations", "/api/migrations", "key-0"),
    ("a migration", "/api/migration?name=key-0", "api-0"),
    ("proposals", "/api/proposals", "/proposed-"),
    ("the audit trail", "/api/audit", "node."),
    ("the audit trail, searched in vain", "/api/audit?search=nowhere", r#""items":[]"#),
];

async fn holds(request: RequestBuilder, wanted: &str) -> Result<bool> {
    let body = request.send().await?.error_for_status()?.bytes().await?;
    let text = String::from_utf8_lossy(&body);
    ensure!(text.contains(wanted), "the answer lacks {wanted:?}: {text:.500}");
    Ok(true)
}

impl World<'_> {
    async fn get(&self, row: &Row, label: &str, request: impl Fn() -> RequestBuilder, wanted: &str) -> Result<()> {
        self.time(row, label, async |_| holds(request(), wanted).await).await
    }

    pub async fn time_endpoints(&self) -> Result<()> {
        let http = bonafide_web::client(Some(&self.file("web.pem")))?.no_proxy().build()?;
        for (label, path, wanted) in ENDPOINTS {
            self.get(&HTTP, label, || http.get(format!("{}{path}", self.web)), wanted).await?;
        }
        for (daemon, address) in ["server", "agent"].into_iter().zip(self.metrics) {
            for (path, wanted) in [("/live", "live"), ("/ready", "ready"), ("/metrics", "bonafide_ready 1")] {
                let label = format!("the {daemon}'s `{path}`");
                self.get(&HTTP, &label, || http.get(format!("http://{address}{path}")), wanted).await?;
            }
        }
        let request = format!(
            "GET /v1/forward-auth?audience={AUDIENCE}&action=ReportRead HTTP/1.1\r\nHost: bonafide\r\n\
             Connection: close\r\nX-Forwarded-Method: GET\r\nX-Forwarded-Uri: /\r\nAuthorization: Bearer {}\r\n\r\n",
            self.token().await?
        );
        let ask = async |_: usize| -> Result<bool> {
            let (mut stream, mut answer) = (UnixStream::connect(self.agent.file(AGENT_SOCKET)).await?, String::new());
            stream.write_all(request.as_bytes()).await?;
            stream.read_to_string(&mut answer).await?;
            Ok(answer.starts_with("HTTP/1.1 200") && answer.contains(self.caller.as_str()))
        };
        self.time(&HTTP, "forward-auth, on a new connection", ask).await
    }

    pub async fn time_console(&self) -> Result<()> {
        let mut console = Daemon::start(|_| {
            let mut command = Command::new(&self.programs.bonafide);
            command.args(["console", "--no-open", "--server"]).arg(self.file(ADMIN_SOCKET));
            Ok(command)
        })?;
        let log = console.file(LOG);
        let link = async || -> Result<String> {
            Ok(fs::read_to_string(&log)?.split_once('\n').context("there is no link yet")?.0.to_string())
        };
        let link = console.wait_for(link).await?;
        let (url, token) = link.split_once("/#token=").with_context(|| format!("the console printed {link}"))?;
        let http = bonafide_web::client(None)?.no_proxy().build()?;
        let opened: Value = http.get(format!("{url}/api/session")).bearer_auth(token).send().await?.json().await?;
        let session = opened["session"].as_str().context("the console opened no session")?;
        let proposal = format!("/api/proposal?name={}", self.held.proposals[0]);
        let mut views: Vec<(&str, &str, &str)> = VIEWS.into();
        views.push(("a proposal", &proposal, "/proposed-"));
        for (label, path, wanted) in views {
            self.get(&CONSOLE, label, || http.get(format!("{url}{path}")).bearer_auth(session), wanted).await?;
        }
        Ok(())
    }
}
