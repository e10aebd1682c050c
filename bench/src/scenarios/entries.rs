//! An operator creates and lists entries.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use bonafide_proto::spire::{entry::EntryResult, types::Entry};
use futures_util::future::try_join_all;

use super::Scenario;
use crate::{
    client::{Admin, check_created, entry, id},
    deployment::{ADMIN_SOCKET, Deployment, Tuning},
    load::{Load, unique},
    row::{CALLERS, Kind, Row},
    run::Run,
};

const CREATE: Row = Row::new("create", "Create an entry, singly", Kind::Cpu).times_lower(15.0);
const CREATE_BATCH: Row = Row::new("create-batch", "Create an entry, in batches of 50", Kind::Cpu).times_lower(100.0);
const LIST: Row = Row::new("list", "List 1,000 entries, each", Kind::Cpu).times_lower(20.0);
pub const SCENARIO: Scenario = Scenario { rows: &[CREATE, CREATE_BATCH, LIST], measure: |run| Box::pin(measure(run)) };

pub const BATCH: usize = 50;
const LISTED: usize = 1000;
const PARENTS: usize = 100;

async fn measure(run: &Run<'_>) -> Result<()> {
    for (row, batch) in [(&CREATE, 1), (&CREATE_BATCH, BATCH)] {
        for line in run.lines(row) {
            // Each line starts from an empty store, whatever ran before it.
            let deployment = Deployment::start(run, Tuning::Load).await?;
            run.cpu(line, &deployment, &Create { admins: &admins(&deployment).await?, batch }).await?;
        }
    }
    if run.lines(&LIST).next().is_some() {
        let deployment = Deployment::start(run, Tuning::Load).await?;
        let list = List { admins: &admins(&deployment).await?, stored: fill(&deployment, LISTED).await? };
        for line in run.lines(&LIST) {
            run.cpu(line, &deployment, &list).await?;
        }
    }
    Ok(())
}

pub async fn admins(deployment: &Deployment<'_>) -> Result<Vec<Admin>> {
    let socket = deployment.server.file(ADMIN_SOCKET);
    try_join_all((0..CALLERS).map(|_| Admin::connect(&socket))).await
}

/// Returns the entries' IDs.
pub async fn fill(deployment: &Deployment<'_>, count: usize) -> Result<HashSet<String>> {
    let mut ids = HashSet::new();
    for done in (0..count).step_by(BATCH) {
        ids.extend(deployment.admin.create(new_entries(BATCH.min(count - done))?).await?);
    }
    ensure!(ids.len() == count, "{count} entries got {} different IDs", ids.len());
    Ok(ids)
}

fn new_entries(count: usize) -> Result<Vec<Entry>> {
    let new = |_| Ok(entry(&id(&unique("workload"))?, &id(&format!("parent-{}", fastrand::usize(..PARENTS)))?));
    (0..count).map(new).collect()
}

pub struct Create<'a> {
    pub admins: &'a [Admin],
    pub batch: usize,
}

impl Load for Create<'_> {
    type Input = Vec<Entry>;
    type Output = Vec<EntryResult>;

    fn items(&self) -> usize {
        self.batch
    }

    async fn prepare(&self) -> Result<Self::Input> {
        new_entries(self.batch)
    }

    async fn call(&self, caller: usize, entries: &Self::Input) -> Result<Self::Output> {
        self.admins[caller].create_unchecked(entries.clone()).await
    }

    fn check(&self, entries: &Self::Input, results: Self::Output) -> Result<()> {
        check_created(entries, results).map(drop)
    }
}

/// One call is a whole listing, page after page.
pub struct List<'a> {
    pub admins: &'a [Admin],
    pub stored: HashSet<String>,
}

impl Load for List<'_> {
    type Input = ();
    type Output = Vec<Entry>;

    fn items(&self) -> usize {
        self.stored.len()
    }

    async fn prepare(&self) -> Result<()> {
        Ok(())
    }

    async fn call(&self, caller: usize, (): &()) -> Result<Self::Output> {
        self.admins[caller].list(self.stored.len()).await
    }

    fn check(&self, (): &(), entries: Self::Output) -> Result<()> {
        let is_whole = |entry: &Entry| entry.spiffe_id.is_some() && !entry.selectors.is_empty();
        let listed: HashSet<_> = entries.into_iter().filter(is_whole).map(|entry| entry.id).collect();
        ensure!(listed == self.stored, "the {} whole entries listed are not those stored", listed.len());
        Ok(())
    }
}
