//! The broker exchanges JWT-SVIDs, beside the one verification and one signature that this takes.

use std::{fs, hint::black_box, net::TcpListener, time::Duration};

use anyhow::{Context, Result, ensure};
use bonafide_ca::{Form, KeyType, MemoryKey, SigningKey};
use bonafide_core::{Bundle, jws::Unverified};
use bonafide_proto::{
    channel::Channel,
    v1::{BrokerRule, broker_client::BrokerClient},
};
use rustix::{
    process::Signal,
    time::{ClockId, clock_gettime},
};
use serde_json::Value;

use crate::{
    client::{Admin, id},
    deployment::{ADMIN_SOCKET, DOMAIN, Deployment, Tuning, bonafide},
    load::Load,
    row::{CALLERS, Kind, Row},
    run::Run,
    scenarios::Scenario,
};

pub const EXCHANGE: Row =
    Row::new("broker-exchange", "Exchange an SVID, with its audit record", Kind::Cpu).at_most_times(1.5);
pub const CRYPTOGRAPHY: Row =
    Row::new("broker-cryptography", "Verify ES256 and sign RS256, and nothing else", Kind::SerialCpu);
pub const SCENARIO: Scenario = Scenario { rows: &[EXCHANGE, CRYPTOGRAPHY], measure: |run| Box::pin(measure(run)) };

const ROLE: &str = "arn:aws:iam::123456789012:role/bench";
const RULES: usize = 100;
const CRYPTOGRAPHY_ROUNDS: usize = 5;
const CRYPTOGRAPHY_CALLS: u32 = 400;

struct Exchange<'a> {
    admin: &'a Admin,
    issuer: String,
    /// Each keeps a connection of its own.
    clients: Vec<reqwest::Client>,
    keys: Bundle,
}

async fn measure(run: &Run<'_>) -> Result<()> {
    let mut deployment = Deployment::start(run, Tuning::Load).await?;
    let issuer = restart_with_broker(run, &mut deployment).await?;
    let mut broker = BrokerClient::new(Channel::unix(&deployment.server.file(ADMIN_SOCKET)).await?);
    for number in 0..RULES {
        let (name, role, ids) = (format!("rule-{number}"), format!("{ROLE}-{number}"), vec![id("caller")?.to_string()]);
        let (cloud, purpose) = ("aws".into(), "benchmark".into());
        broker.set_broker_rule(BrokerRule { name, role, ids, cloud, purpose, ttl: 300, ..Default::default() }).await?;
    }
    let client = |_| Ok(bonafide_web::client(Some(&deployment.server.file("web.pem")))?.no_proxy().build()?);
    let clients: Vec<_> = (0..CALLERS).map(client).collect::<Result<_>>()?;
    let mut keys = Bundle::default();
    for client in &clients {
        keys = Bundle::from_jwks(&client.get(format!("{issuer}/keys")).send().await?.bytes().await?)?;
    }

    let load = Exchange { admin: &deployment.admin, issuer, clients, keys };
    for line in run.lines(&EXCHANGE) {
        run.cpu(line, &deployment, &load).await?;
    }
    run.record_percentile(&CRYPTOGRAPHY, &cryptography()?, 50)
}

/// Returns the issuer.
async fn restart_with_broker(run: &Run<'_>, deployment: &mut Deployment<'_>) -> Result<String> {
    let (address, web) =
        (TcpListener::bind("127.0.0.1:0")?.local_addr()?, rcgen::generate_simple_self_signed(["127.0.0.1".into()])?);
    let (issuer, server) = (format!("https://{address}/broker"), &mut deployment.server);
    fs::write(server.file("web.pem"), bonafide_core::pem::encode("CERTIFICATE", [web.cert.der()]))?;
    fs::write(server.file("web.key"), bonafide_core::pem::encode("PRIVATE KEY", [web.signing_key.serialize_der()]))?;
    server.stop(Signal::TERM)?;
    server.start_again(|directory| {
        let mut command = bonafide(run.programs, "server", directory);
        command.args(["--trust-domain", DOMAIN, "--listen", "127.0.0.1:0", "--broker-issuer", &issuer]);
        command.args(["--broker-rate", "100000000"]);
        command.args(["--federation-listen", &address.to_string(), "--federation-cert"]).arg(directory.join("web.pem"));
        command.arg("--federation-key").arg(directory.join("web.key"));
        Ok(command)
    })?;
    let socket = server.file(ADMIN_SOCKET);
    deployment.admin = server.wait_for(async || Admin::connect(&socket).await).await?;
    Ok(issuer)
}

/// CPU time for each pair, in µs, in each round.
fn cryptography() -> Result<Vec<f64>> {
    let key = |kind| MemoryKey::from_der(&MemoryKey::generate(kind)?);
    let (of_svids, of_broker, message) = (key(KeyType::P256)?, key(KeyType::Rsa2048)?, [7; 400]);
    let signature = of_svids.sign(&message, Form::Jws)?;
    let cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let round = |_| {
        let before = cpu()?;
        for _ in 0..CRYPTOGRAPHY_CALLS {
            ensure!(of_svids.public_key().verifies("ES256", &message, &signature), "a good signature was refused");
            black_box(of_broker.sign(&message, Form::Jws)?);
        }
        Ok((cpu()? - before).as_secs_f64() * 1e6 / f64::from(CRYPTOGRAPHY_CALLS))
    };
    (0..CRYPTOGRAPHY_ROUNDS).map(round).collect()
}

impl Load for Exchange<'_> {
    type Input = String;
    type Output = Value;

    async fn prepare(&self) -> Result<String> {
        self.admin.mint_jwt(&id("caller")?, &self.issuer).await
    }

    async fn call(&self, caller: usize, svid: &String) -> Result<Value> {
        let form = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
            ("subject_token", svid),
            ("resource", &format!("{ROLE}-{caller}")),
        ];
        Ok(self.clients[caller].post(format!("{}/token", self.issuer)).form(&form).send().await?.json().await?)
    }

    fn check(&self, _: &String, answer: Value) -> Result<()> {
        let token = answer["access_token"].as_str().with_context(|| format!("the broker refused: {answer}"))?;
        let token = Unverified::parse(token).map_err(anyhow::Error::msg)?;
        let is_signed = self.keys.jwt_authorities.iter().any(|one| token.is_signed_by(&one.key));
        ensure!(is_signed && token.header.alg == "RS256", "the token is not signed by the broker's RSA key");
        Ok(())
    }
}
