//! The server signs for simulated agents.

use anyhow::{Context, Result, ensure};
use bonafide_core::{SpiffeId, Trust};
use bonafide_proto::spire::svid::{NewX509svidParams, batch_new_x509svid_response};
use bonafide_tls::PrivateKey;

use super::Scenario;
use crate::{
    client::{Node, check_jwt, check_status, check_x509, entry, id},
    deployment::{Deployment, Tuning},
    load::{Load, unique},
    row::{CALLERS, Kind, Row},
    run::Run,
};

const X509: Row = Row::new("sign-x509", "Sign an X.509-SVID for an agent, singly", Kind::Cpu).times_lower(7.0);
const X509_BATCH: Row =
    Row::new("sign-x509-batch", "Sign an X.509-SVID for an agent, in batches of 50", Kind::Cpu).times_lower(6.0);
const JWT: Row = Row::new("sign-jwt", "Sign a JWT-SVID for an agent", Kind::Cpu).times_lower(12.0);
pub const SCENARIO: Scenario = Scenario { rows: &[X509, X509_BATCH, JWT], measure: |run| Box::pin(measure(run)) };

const BATCH: usize = 50;

/// Simulated agents, each with an entry of its own for each of the same workloads.
struct Fleet<'a> {
    workloads: Vec<SpiffeId>,
    /// With their entries' IDs, in the order of `workloads`.
    nodes: Vec<(Node, Vec<String>)>,
    trust: &'a Trust,
}

async fn measure(run: &Run<'_>) -> Result<()> {
    let deployment = Deployment::start(run, Tuning::Load).await?;
    let workloads = (0..BATCH).map(|_| id(&unique("workload"))).collect::<Result<Vec<_>>>()?;
    let mut fleet = Fleet { workloads, nodes: Vec::new(), trust: &deployment.trust };
    for number in 1..=CALLERS {
        let node = Node::join(&deployment, number.try_into()?).await?;
        let entries = deployment.admin.create(fleet.workloads.iter().map(|id| entry(id, &node.id)).collect()).await?;
        fleet.nodes.push((node, entries));
    }
    deployment.let_entries_load().await;

    for (row, batch) in [(&X509, 1), (&X509_BATCH, BATCH)] {
        for line in run.lines(row) {
            run.cpu(line, &deployment, &SignX509 { fleet: &fleet, batch }).await?;
        }
    }
    for line in run.lines(&JWT) {
        run.cpu(line, &deployment, &SignJwt(&fleet)).await?;
    }
    Ok(())
}

struct SignX509<'a> {
    fleet: &'a Fleet<'a>,
    batch: usize,
}

impl Load for SignX509<'_> {
    /// New keys, and their requests.
    type Input = Vec<(PrivateKey, Vec<u8>)>;
    type Output = Vec<batch_new_x509svid_response::Result>;

    fn items(&self) -> usize {
        self.batch
    }

    async fn prepare(&self) -> Result<Self::Input> {
        let request = |_| {
            let key = PrivateKey::generate()?;
            let csr = key.csr()?;
            Ok((key, csr))
        };
        (0..self.batch).map(request).collect()
    }

    async fn call(&self, caller: usize, keys: &Self::Input) -> Result<Self::Output> {
        let (node, entries) = &self.fleet.nodes[caller];
        let params = keys.iter().zip(entries);
        let params = params.map(|((_, csr), entry)| NewX509svidParams { entry_id: entry.clone(), csr: csr.clone() });
        node.sign_x509(params.collect()).await
    }

    fn check(&self, keys: &Self::Input, results: Self::Output) -> Result<()> {
        ensure!(results.len() == keys.len(), "{} requests got {} results", keys.len(), results.len());
        for ((result, (key, _)), id) in results.into_iter().zip(keys).zip(&self.fleet.workloads) {
            check_status(result.status.as_ref())?;
            let chain = result.svid.context("a result holds no SVID")?.cert_chain;
            check_x509(&chain.into_iter().map(Into::into).collect::<Vec<_>>(), key, id, self.fleet.trust)?;
        }
        Ok(())
    }
}

struct SignJwt<'a>(&'a Fleet<'a>);

impl Load for SignJwt<'_> {
    type Input = String;
    type Output = String;

    async fn prepare(&self) -> Result<String> {
        Ok(unique("audience"))
    }

    async fn call(&self, caller: usize, audience: &String) -> Result<String> {
        let (node, entries) = &self.0.nodes[caller];
        node.sign_jwt(&entries[0], audience).await
    }

    fn check(&self, audience: &String, token: String) -> Result<()> {
        check_jwt(&token, audience, &self.0.workloads[0], self.0.trust)
    }
}
