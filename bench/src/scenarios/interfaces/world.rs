//! A server with all its endpoints, an agent and a token signer, and the times that were taken on them.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::PathBuf,
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use bonafide_core::{SpiffeId, pem};
use bonafide_proto::{
    channel::Channel,
    kubernetes::{FetchKeysRequest, external_jwt_signer_client::ExternalJwtSignerClient},
    v1::{KsaInviteRequest, ksa_client::KsaClient},
};
use rustix::process::Signal;

use super::{
    ROUNDS,
    fill::{self, Held, Size},
};
use crate::{
    client::{Admin, X509Stream, id},
    daemon::Daemon,
    deployment::{ADMIN_SOCKET, AGENT_SOCKET, DOMAIN, Deployment, Tuning, bonafide},
    machine,
    row::Row,
    run::{Run, millis},
    scenarios::federation::origin::Origin,
    system::Programs,
};

pub const AUDIENCE: &str = "reports-api";
pub const AWS_ROLE: &str = "arn:aws:iam::123456789012:role/reports";
pub const GCP_ROLE: &str = "reports@bench.iam.gserviceaccount.com";
pub const AZURE_ROLE: &str = "5b1f0c52-8a57-4c0e-9d5e-3f6a1c7e2b90";
pub const SIGNER_SOCKET: &str = "signer.sock";

/// By the row's name and the label: the wall time and the server's CPU time, in ms.
type Samples = BTreeMap<(&'static str, String), Vec<(f64, f64)>>;

pub struct World<'a> {
    pub programs: &'a Programs,
    pub deployment: Deployment<'a>,
    /// To the admin socket.
    pub channel: Channel,
    pub agent: Daemon,
    pub signer: Daemon,
    /// The federation listener's URL.
    pub web: String,
    /// The server's and the agent's.
    pub metrics: [SocketAddr; 2],
    /// One of this process's identities.
    pub caller: SpiffeId,
    pub size: Size,
    pub held: Held,
    pub samples: RefCell<Samples>,
    _origin: Origin,
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

/// Returns the federation listener's URL.
async fn restart_with_endpoints(run: &Run<'_>, deployment: &mut Deployment<'_>, metrics: SocketAddr) -> Result<String> {
    let (address, identity) = (free_address()?, rcgen::generate_simple_self_signed(["127.0.0.1".into()])?);
    let (web, listen, server) = (format!("https://{address}"), deployment.address, &mut deployment.server);
    fs::write(server.file("web.pem"), pem::encode("CERTIFICATE", [identity.cert.der()]))?;
    fs::write(server.file("web.key"), pem::encode("PRIVATE KEY", [identity.signing_key.serialize_der()]))?;
    let flags = format!(
        "--trust-domain {DOMAIN} --listen {listen} --metrics-listen {metrics} --federation-listen {address} \
         --jwt-issuer {web} --broker-issuer {web}/broker"
    );
    server.stop(Signal::TERM)?;
    server.start_again(|directory| {
        let mut command = bonafide(run.programs, "server", directory);
        command.args(flags.split(' ')).arg("--federation-cert").arg(directory.join("web.pem"));
        command.arg("--federation-key").arg(directory.join("web.key"));
        Ok(command)
    })?;
    let socket = server.file(ADMIN_SOCKET);
    deployment.admin = server.wait_for(async || Admin::connect(&socket).await).await?;
    Ok(web)
}

async fn start_signer(programs: &Programs, channel: &Channel) -> Result<Daemon> {
    let request = KsaInviteRequest { cluster: "main".into(), ttl: 600, ..Default::default() };
    let invite = KsaClient::new(channel.clone()).invite_signer(request).await?.into_inner().line;
    let mut signer = Daemon::start(|directory| {
        let mut command = Command::new(&programs.bonafide);
        command.args(["ksa", "signer", "--cluster", "main", "--name", "first", "--join", &invite]);
        command.arg("--data-dir").arg(directory).arg("--socket").arg(directory.join(SIGNER_SOCKET));
        Ok(command)
    })?;
    let socket = signer.file(SIGNER_SOCKET);
    let channel = signer.wait_for(async || Ok(Channel::unix(&socket).await?)).await?;
    ExternalJwtSignerClient::new(channel).fetch_keys(FetchKeysRequest {}).await?;
    Ok(signer)
}

impl<'a> World<'a> {
    pub async fn start(run: &Run<'a>, size: Size) -> Result<Self> {
        let (programs, metrics, caller) = (run.programs, [free_address()?, free_address()?], id("caller")?);
        let mut deployment = Deployment::start(run, Tuning::Load).await?;
        let web = restart_with_endpoints(run, &mut deployment, metrics[0]).await?;
        let channel = Channel::unix(&deployment.server.file(ADMIN_SOCKET)).await?;
        let held = fill::fill(&deployment, &channel, &caller, size).await.context("filling the server")?;

        let invite = deployment.admin.invite(&id("node")?).await?;
        let mut agent = Daemon::start(|directory| {
            let mut command = bonafide(programs, "agent", directory);
            command.args(["--join", &invite, "--metrics-listen", &metrics[1].to_string()]);
            command.arg("--socket").arg(directory.join(AGENT_SOCKET));
            Ok(command)
        })?;
        let socket = agent.file(AGENT_SOCKET);
        agent.wait_for(async || X509Stream::open(&socket).await).await?;
        let (signer, origin) = (start_signer(programs, &channel).await?, Origin::start(programs).await?);

        let (partner, samples) = (origin.server.file(ADMIN_SOCKET), RefCell::default());
        let world = Self {
            programs,
            deployment,
            channel,
            agent,
            signer,
            web,
            metrics,
            caller,
            size,
            held,
            samples,
            _origin: origin,
        };
        world.write_files(world.command(&format!("federation offer --server {}", partner.display())).await?)?;
        Ok(world)
    }

    /// What the commands read.
    fn write_files(&self, offer: String) -> Result<()> {
        let (caller, node) = (&self.caller, id("node")?);
        let proxy = format!(
            "id = '{caller}'\n[[outbound]]\nlisten = '{}'\nupstream = '{}'\nserver_id = '{caller}'\n",
            free_address()?,
            self.metrics[0],
        );
        let entry = format!(
            "[[entry]]\nentry_id = 'applied'\nid = '{caller}/a'\nparent = '{node}'\nselectors = ['k8s:sa:a']\n"
        );
        let files = [
            ("offer", offer),
            ("proxy.toml", proxy),
            ("secret", "c1b9e7a04f6d4e2f8a35d07b6c92e418\n".into()),
            ("one.toml", entry),
            ("one.cedar", fill::policy(caller, 1)),
            ("many.cedar", fill::policy(caller, self.size.rules)),
        ];
        files.iter().try_for_each(|(name, text)| Ok(fs::write(self.file(name), text)?))
    }

    /// In the server's directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.deployment.server.file(name)
    }

    pub async fn token(&self) -> Result<String> {
        self.deployment.admin.mint_jwt(&self.caller, AUDIENCE).await
    }

    pub async fn sample<T>(&self, row: &Row, label: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
        let cpu = || machine::cpu_time(self.deployment.server.pid());
        let (before, start) = (cpu()?, Instant::now());
        let answer = call.await.with_context(|| format!("{}: {label}", row.label))?;
        let taken = (millis(start.elapsed()), millis(cpu()? - before));
        self.samples.borrow_mut().entry((row.name, label.into())).or_default().push(taken);
        Ok(answer)
    }

    /// `call` is given the round, and says whether its answer was right.
    pub async fn time(&self, row: &Row, label: &str, call: impl AsyncFn(usize) -> Result<bool>) -> Result<()> {
        for round in 0..ROUNDS {
            ensure!(self.sample(row, label, call(round)).await?, "{}: {label} gave a wrong answer", row.label);
        }
        Ok(())
    }
}
