//! A fleet of our own agents: at rest, renewing, hearing of changes, and through a restart.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use bonafide_core::SpiffeId;
use bonafide_tls::PrivateKey;
use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Store,
    agent::{Agent, Fleet, Tally},
    stage::{Stage, pod, service},
    table::{self, Column, rows::*},
};
use crate::{
    row::Row,
    run::{Run, millis, percentile},
    system::System,
};

const STARTING_AT_ONCE: usize = 16;
/// One heartbeat of each stream.
const IDLE_TIME: Duration = Duration::from_secs(30);
const LOAD_TIME: Duration = Duration::from_secs(10);
const ARRIVAL_SAMPLES: usize = 300;
const REVOCATIONS: usize = 3;
/// For the CRL to follow a revocation.
const AFTER_REVOCATION: Duration = Duration::from_millis(1500);
const PATIENCE: Duration = Duration::from_mins(2);

struct Trial<'a> {
    run: &'a Run<'a>,
    column: Column,
    fleet: Arc<Fleet>,
    nodes: Vec<SpiffeId>,
    _agents: JoinSet<()>,
    stage: Stage<'a>,
}

pub async fn measure<'a>(run: &'a Run<'a>) -> Result<()> {
    let size = usize::try_from(run.fleet.fleet_size)?;
    for &store in run.fleet.stores.iter().filter(|_| run.system == System::Bonafide) {
        let tenth = Trial::start(run, store, size / 10, Column::Tenth(store)).await?;
        let full = Trial::start(run, store, size, Column::Full(store)).await?;
        // At rest they don't disturb each other, and waiting for heartbeats takes long.
        if run.lines(&IDLE).chain(run.lines(&IDLE_STORE)).next().is_some() {
            tokio::try_join!(tenth.rest(), full.rest())?;
        }
        tenth.work().await?;
        full.work().await?;
    }
    Ok(())
}

impl<'a> Trial<'a> {
    /// Returns once every agent follows, and holds an SVID for each of its entries.
    async fn start(run: &'a Run<'a>, store: Store, size: usize, column: Column) -> Result<Self> {
        let (stage, each) = (Stage::start(run, store).await?, usize::try_from(run.fleet.fleet_entries)?);
        let members = stage.join(stage.tokens(size).await?, true).await?;
        stage.fill(&members, each).await?;
        let (csr, tally, renewing) =
            (PrivateKey::generate()?.csr()?, watch::Sender::default(), watch::Sender::default());
        let fleet = Arc::new(Fleet { server: stage.address(), size, csr, tally, renewing });
        let (nodes, places) =
            (members.iter().map(|member| member.id.clone()).collect(), Arc::new(Semaphore::new(STARTING_AT_ONCE)));
        let mut agents = JoinSet::new();
        for member in members {
            let Ok(place) = timeout(PATIENCE, places.clone().acquire_owned()).await else {
                bail!("the agents don't get their SVIDs: {}", fleet.tally.borrow().last_failure);
            };
            agents.spawn(Agent::run(fleet.clone(), member, place?));
        }
        let trial = Self { run, column, fleet, nodes, _agents: agents, stage };
        trial.until("every SVID is signed", |tally| tally.signed == size * each).await?;
        trial.record(&AGENTS, size as f64);
        trial.record(&ENTRIES, (size * each) as f64);
        Ok(trial)
    }

    fn record(&self, row: &Row, value: f64) {
        table::record(self.run, row, self.column, value);
    }

    fn seen<T>(&self, read: impl Fn(&Tally) -> T) -> T {
        read(&self.fleet.tally.borrow())
    }

    async fn until(&self, what: &str, is_so: impl Fn(&Tally) -> bool) -> Result<()> {
        let came = timeout(PATIENCE, self.fleet.tally.subscribe().wait_for(is_so)).await.is_ok();
        ensure!(
            came,
            "waited in vain until {what}; the last failure: {}",
            self.seen(|tally| tally.last_failure.clone())
        );
        Ok(())
    }

    async fn rest(&self) -> Result<()> {
        let transactions = || self.stage.metric("bonafide_server_store_transactions_total");
        sleep(Duration::from_secs(1)).await;
        let before = transactions().await?;
        let rest = async {
            sleep(IDLE_TIME).await;
            Ok(())
        };
        let cores = self.stage.cores(rest).await?.1;
        self.record(&IDLE, cores.total());
        self.record(&IDLE_DATABASE, cores.database);
        self.record(&IDLE_STORE, transactions().await? - before);
        Ok(())
    }

    async fn work(mut self) -> Result<()> {
        self.fleet.renewing.send_replace(Some(Instant::now()));
        self.renew().await?;
        self.add_entries().await?;
        self.record(&MEMORY, self.stage.server.resident_mebibytes()?);
        self.revoke().await?;
        self.record(&SLOWEST, millis(self.seen(|tally| tally.slowest_renewal)));
        let (streams, failure) = self.seen(|tally| (tally.streams, tally.last_failure.clone()));
        ensure!(streams == self.fleet.size, "an agent lost its connection: {failure}");
        self.restart().await
    }

    async fn renew(&self) -> Result<()> {
        let before = self.seen(|tally| tally.signed);
        let rounds = async {
            for _ in self.run.rounds_on(&[&self.stage.server], 1, Duration::MAX) {
                sleep(LOAD_TIME).await;
            }
            Ok(())
        };
        let ((), cores, wall) = self.stage.cores(rounds).await?;
        self.record(&RATE, (self.seen(|tally| tally.signed) - before) as f64 / wall.as_secs_f64());
        self.record(&LOAD, cores.total());
        self.record(&LOAD_DATABASE, cores.database);
        Ok(())
    }

    async fn add_entries(&self) -> Result<()> {
        let mut samples = Vec::new();
        for sample in 0..ARRIVAL_SAMPLES {
            sleep(Duration::from_millis(fastrand::u64(..10))).await;
            let entry = pod(usize::MAX - sample, &self.nodes[fastrand::usize(..self.nodes.len())])?;
            let began = Instant::now();
            let arrival = async {
                self.until("a new entry arrives", |tally| tally.new_entries > sample).await?;
                Ok(began.elapsed())
            };
            samples.push(millis(tokio::try_join!(arrival, self.stage.admin.create_quietly(vec![entry]))?.0));
        }
        self.record(&ARRIVAL, percentile(&samples, 99)?);
        Ok(())
    }

    async fn revoke(&self) -> Result<()> {
        let mut samples = Vec::new();
        for round in 1..=REVOCATIONS {
            let began = Instant::now();
            self.stage.admin.revoke(&[service(round)?]).await?;
            self.until("every agent has the revocation", |tally| tally.revocations >= round * self.fleet.size).await?;
            samples.push(millis(began.elapsed()));
            sleep(AFTER_REVOCATION).await;
        }
        self.record(&REVOCATION, percentile(&samples, 50)?);
        Ok(())
    }

    async fn restart(&mut self) -> Result<()> {
        let (streams, lists) = self.seen(|tally| (tally.streams, tally.lists));
        let serving = self.stage.restart().await?;
        self.record(&SERVING, millis(serving));
        self.until("every agent is back", |tally| tally.streams >= streams + self.fleet.size).await?;
        self.record(&BACK, millis(self.stage.server.started.elapsed()));
        self.record(&RESTARTED_MEMORY, self.stage.server.resident_mebibytes()?);
        let lists = self.seen(|tally| tally.lists) - lists;
        ensure!(lists == 0, "{lists} agents were sent all their entries again");
        Ok(())
    }
}
