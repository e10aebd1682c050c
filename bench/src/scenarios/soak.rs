//! Whether memory stays flat, with short lifetimes, churn and rotations.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::time::sleep;

use super::{Scenario, federation::origin};
use crate::{
    client::{Admin, Workload, X509Stream, entry, id},
    daemon::Daemon,
    deployment::{ADMIN_SOCKET, AGENT_SOCKET, DOMAIN, bonafide},
    load::unique,
    report::{Figure, Figures, Finding, Target},
    row::{Kind, Line, Row},
    run::{Run, percentile},
    system::{Programs, System},
};

const FLAT: Target = Target::AtMostTimes(1.1);
const MEMORY: [Row; 4] = [
    Row::new("soak-server", "The server's memory at the end", Kind::Memory).aiming(FLAT),
    Row::new("soak-partner", "The partner server's", Kind::Memory).aiming(FLAT),
    Row::new("soak-agent", "The agent's", Kind::Memory).aiming(FLAT),
    Row::new("soak-proxy", "The proxy's", Kind::Memory).aiming(FLAT),
];
const COUNTS: [Row; 3] = [
    Row::new("soak-minutes", "Minutes", Kind::Count),
    Row::new("soak-rounds", "Rounds of churn", Kind::Count),
    Row::new("soak-roots", "X.509 roots that came and went", Kind::Count),
];
const ROWS: [Row; 7] = [COUNTS[0], COUNTS[1], COUNTS[2], MEMORY[0], MEMORY[1], MEMORY[2], MEMORY[3]];
pub const SCENARIO: Scenario = Scenario { rows: &ROWS, measure: |run| Box::pin(measure(run)) };

const SHORT_LIVES: &str = "--x509-ttl 20s --jwt-ttl 10s --max-svid-ttl 20s --refresh-hint 1s --revocation-bound 30s \
                           --rotate-every 60s --rotate-continuity-every 90s --node-retention 30s --ledger-retention 1m";
const ROUND: Duration = Duration::from_millis(500);
const STANDING_ENTRIES: usize = 100;
const CALLS: usize = 10;
const AUDIENCE: &str = "reports-api";

fn early_name(line: Line) -> (String, System) {
    (format!("{}/early", line.name()), System::Bonafide)
}

pub fn finding(line: Line, figures: &Figures) -> Finding {
    Finding::of(line, figures).beside("after a third of the time", figures.get(&early_name(line)))
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

struct Domain<'a> {
    programs: &'a Programs,
    server: Daemon,
    admin: Admin,
    metrics: SocketAddr,
}

impl<'a> Domain<'a> {
    async fn start(programs: &'a Programs, name: &str) -> Result<Self> {
        let metrics = free_address()?;
        let mut server = Daemon::start(|directory| {
            let mut command = bonafide(programs, "server", directory);
            command.args(["--trust-domain", name, "--listen", "127.0.0.1:0", "--federation-listen", "127.0.0.1:0"]);
            command.args(["--metrics-listen", &metrics.to_string()]).args(SHORT_LIVES.split_whitespace());
            Ok(command)
        })?;
        let socket = server.file(ADMIN_SOCKET);
        let admin = server.wait_for(async || Admin::connect(&socket).await).await?;
        Ok(Self { programs, server, admin, metrics })
    }

    async fn command(&self, line: &str) -> Result<Value> {
        let mut command = tokio::process::Command::new(&self.programs.bonafide);
        command.args(line.split(' ')).args(["--output", "json", "--server"]).arg(self.server.file(ADMIN_SOCKET));
        let output = command.output().await?;
        ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    /// Returns once it has served an SVID.
    async fn join(&self, node: &str) -> Result<Daemon> {
        let invite = self.admin.invite(&id(node)?).await?;
        let mut agent = Daemon::start(|directory| {
            let mut command = bonafide(self.programs, "agent", directory);
            command.args(["--join", &invite, "--socket"]).arg(directory.join(AGENT_SOCKET));
            Ok(command)
        })?;
        let socket = agent.file(AGENT_SOCKET);
        agent.wait_for(async || X509Stream::open(&socket).await).await?;
        Ok(agent)
    }
}

struct World<'a> {
    ours: Domain<'a>,
    partner: Domain<'a>,
    agent: Daemon,
    proxy: Daemon,
    /// Leads through both sides of the proxy, to the server's `/live`.
    url: String,
    http: reqwest::Client,
}

impl<'a> World<'a> {
    async fn start(programs: &'a Programs) -> Result<Self> {
        let (ours, partner) = (Domain::start(programs, DOMAIN).await?, Domain::start(programs, origin::DOMAIN).await?);
        ours.admin.add_edge(partner.admin.offer().await?).await?;
        let (node, caller, uid) = (id("node")?, id("caller")?, rustix::process::geteuid().as_raw());
        let policy = ours.server.file("reports.cedar");
        fs::write(&policy, include_str!("proxy/config/reports.cedar"))?;
        ours.command(&format!("policy set --audience {AUDIENCE} {}", policy.display())).await?;
        let more = format!("--serves {AUDIENCE} --federates-with {}", origin::DOMAIN);
        ours.command(&format!("entry create --id {caller} --parent {node} --selector unix:uid:{uid} {more}")).await?;
        ours.admin.create(vec![entry(&id("visitor")?, &id("passing")?)]).await?;
        let standing = (0..STANDING_ENTRIES).map(|_| Ok(entry(&id(&unique("standing"))?, &id("busy")?)));
        ours.admin.create(standing.collect::<Result<_>>()?).await?;

        let (agent, inbound, outbound) = (ours.join("node").await?, free_address()?, free_address()?);
        let config = format!(
            "socket = 'unix://{socket}'\nid = '{caller}'\ndecision_log = 'decisions.log'\n\
             [[inbound]]\nlisten = '{inbound}'\nupstream = '{upstream}'\n\
             [[inbound.route]]\nmethods = ['GET']\npath = '/live'\naudience = '{AUDIENCE}'\naction = 'ReportRead'\n\
             [[outbound]]\nlisten = '{outbound}'\nupstream = '{inbound}'\nserver_id = '{caller}'\n",
            socket = agent.file(AGENT_SOCKET).display(),
            upstream = ours.metrics,
        );
        let mut proxy = Daemon::start(|directory| {
            fs::write(directory.join("proxy.toml"), config)?;
            let mut command = Command::new(std::path::absolute(&programs.bonafide)?);
            command.current_dir(directory).args(["proxy", "--config", "proxy.toml"]);
            Ok(command)
        })?;
        let http = bonafide_web::client(None)?.no_proxy().pool_max_idle_per_host(0).build()?;
        let url = format!("http://{outbound}/live");
        proxy.wait_for(async || Ok(http.get(&url).send().await?.error_for_status()?)).await?;
        Ok(Self { ours, partner, agent, proxy, url, http })
    }

    async fn churn(&self, round: usize) -> Result<()> {
        let (admin, socket) = (&self.ours.admin, self.agent.file(AGENT_SOCKET));
        let workload = Workload::connect(&socket).await?;
        for _ in 0..CALLS {
            let audience = unique("audience");
            workload.validate_jwt(&workload.fetch_jwt(&audience).await?, &audience).await.context("our own token")?;
            let foreign = self.partner.admin.mint_jwt(&origin::id(&unique("guest"))?, &audience).await?;
            workload.validate_jwt(&foreign, &audience).await.context("the partner's token")?;
            self.http.get(&self.url).send().await?.error_for_status()?;
        }

        let passing = (0..CALLS).map(|_| id(&unique("passing"))).collect::<Result<Vec<_>>>()?;
        let (node, (mut stream, mut svids)) = (id("node")?, X509Stream::open(&socket).await?);
        let made = admin.create(passing.iter().map(|passing| entry(passing, &node)).collect()).await?;
        while !passing.iter().all(|id| svids.iter().any(|svid| svid.spiffe_id == id.as_str())) {
            svids = stream.next().await?;
        }
        admin.delete(made).await?;
        // The next round must not be handed a token for one of them.
        while svids.len() > 1 {
            svids = stream.next().await?;
        }

        if round.is_multiple_of(4) {
            self.ours.command(&format!("revoke id {} --reissue", passing[0])).await?;
            self.partner.command(&format!("revoke id {} --reissue", origin::id(&unique("gone"))?)).await?;
            drop(self.ours.join("passing").await?);
            self.http.get(format!("http://{}/metrics", self.ours.metrics)).send().await?.error_for_status()?;
        }
        Ok(())
    }
}

async fn measure(run: &Run<'_>) -> Result<()> {
    let (world, length) = (World::start(run.programs).await?, run.fleet.soak);
    let busy = world.ours.join("busy").await?;
    let (mut stream, _) = X509Stream::open(&busy.file(AGENT_SOCKET)).await?;
    let daemons = [&world.ours.server, &world.partner.server, &world.agent, &world.proxy];

    let (start, mut readings, mut roots) = (Instant::now(), Vec::new(), std::collections::BTreeSet::new());
    let rounds = async {
        while start.elapsed() < length {
            let (churned, ()) = tokio::join!(world.churn(readings.len()), sleep(ROUND));
            churned.with_context(|| format!("after {:?}", start.elapsed()))?;
            readings.push(daemons.iter().map(|daemon| daemon.resident_mebibytes()).collect::<Result<Vec<_>>>()?);
            let bundle = world.ours.admin.trust().await?.local.bundle;
            roots.extend(bundle.x509_authorities.iter().map(|root| root.der().to_vec()));
        }
        anyhow::Ok(())
    };
    let renewals = async {
        while stream.next().await?.len() == STANDING_ENTRIES {}
        anyhow::bail!("a standing identity was withdrawn")
    };
    tokio::select! {
        done = rounds => done?,
        lost = renewals => return lost,
    }

    for (row, count) in COUNTS.iter().zip([length.as_secs_f64() / 60.0, readings.len() as f64, roots.len() as f64]) {
        run.record_percentile(row, &[count], 50)?;
    }
    let (third, tenth) = (readings.len() / 3, readings.len().div_ceil(10));
    for (index, row) in MEMORY.iter().enumerate() {
        let own: Vec<_> = readings.iter().map(|reading| reading[index]).collect();
        run.record_percentile(row, &own[own.len() - tenth..], 50)?;
        let early = Figure::once(percentile(&own[third.saturating_sub(tenth)..third], 50)?);
        run.lines(row).for_each(|line| run.record_as(early_name(line), row.kind, early));
    }
    Ok(())
}
