//! Filling an empty store from a backup and a journal.

use std::{
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use bonafide_runtime::{config::Usage, files};
use bonafide_store::{Store, Summary};

use super::{Journal, read_lineage, replay::replay};
use crate::{
    authority::Authority,
    custody::Custody,
    log::{Lineage, Log},
    options::{Options, Settings},
    replicas,
    state::{State, Stored},
};

pub struct Restore {
    pub file: PathBuf,
    /// Beside the one that the server's options name.
    pub other_journals: Vec<PathBuf>,
    pub without_journal: bool,
    /// As the server will be started.
    pub server: Options,
}

pub struct Restored {
    pub backup: Summary,
    /// The newest journal, and the time of its last change.
    pub journal: Option<(PathBuf, i64)>,
    pub revision: u64,
    pub entries: usize,
    pub nodes: usize,
    pub revocations: usize,
}

fn open_backup(file: &Path) -> anyhow::Result<BufReader<File>> {
    File::open(file).map(BufReader::new).with_context(|| format!("can't read {}", file.display()))
}

fn newest_journal(own: &Path, others: &[PathBuf], lineage: &Lineage) -> anyhow::Result<Option<(PathBuf, Journal)>> {
    let mut journals = Vec::new();
    for path in others.iter().map(PathBuf::as_path).chain(own.exists().then_some(own)) {
        let journal = Journal::read(path)?;
        ensure!(
            journal.lineage.id == lineage.id,
            "{} is the journal of another store than the backup's",
            path.display()
        );
        journals.push((path.into(), journal));
    }
    Ok(journals.into_iter().max_by_key(|(_, journal)| journal.mirror.revision))
}

/// The store stays marked as unfinished until it is up to date, so that no server starts on it and this can be repeated.
fn fill(store: &mut Store, file: &Path) -> anyhow::Result<()> {
    let mut is_unfinished = false;
    let position = store.load_except(&[bonafide_core::Entry::KIND], |kind, _, value| {
        is_unfinished |= kind == Lineage::KIND && read_lineage(value)?.is_unfinished;
        anyhow::Ok(())
    })?;
    ensure!(
        position.revision == 0 || is_unfinished,
        "the store is not empty, and a restore overwrites nothing. Move `store` in the data directory aside, \
         or name an empty database"
    );
    let value = Some(Arc::new(Lineage::unfinished()).into_record().encode());
    Ok(store.restore(
        position,
        open_backup(file)?,
        &bonafide_store::Change { kind: Lineage::KIND, key: "".into(), value },
    )?)
}

pub async fn restore(
    Restore { file, other_journals, without_journal, mut server }: Restore,
) -> anyhow::Result<Restored> {
    let mut lineage = None;
    let backup = bonafide_store::check_backup(open_backup(&file)?, |record| {
        lineage = lineage.take().or_else(|| record.value.filter(|_| record.kind == Lineage::KIND));
    });
    let backup = backup.with_context(|| format!("can't use {}", file.display()))?;
    let (lineage, domain) = (read_lineage(&lineage.unwrap_or_default())?, backup.trust_domain.parse()?);
    if let Some(given) = server.trust_domain.replace(domain).filter(|given| given.as_str() != backup.trust_domain) {
        bail!(Usage(format!("the backup is of trust domain {}, not {given}", backup.trust_domain)));
    }
    let settings = Settings::try_from(server)?;
    let journal = newest_journal(&settings.journal, &other_journals, &lineage)?;
    ensure!(
        journal.is_some() || without_journal,
        "there is no journal at {}, so revocations, bans and key changes since the backup would be undone, as would \
         changes to roles and approvals. Name a replica's with --other-journal, or accept that with --without-journal",
        settings.journal.display()
    );

    files::own_directory(&settings.data_dir, 0o700)?;
    let _lock = files::lock_directory(&settings.data_dir)?;
    let mut store = replicas::connect(&settings, Arc::default())?;
    fill(&mut store, &file)?;
    let log = Log::open(store, State::new(settings.domain.clone(), settings.bounds))?;
    let used = journal.as_ref().map(|(path, journal)| (path.clone(), journal.mirror.unix_millis));
    let newer = journal.map(|(_, journal)| journal).filter(|journal| journal.mirror.revision > backup.revision);
    let (mirror, lineage) = newer.map_or((None, lineage), |newer| (Some(newer.mirror), newer.lineage));
    let actor = format!("uid:{}", rustix::process::getuid().as_raw());
    ensure!(replay(&log, &actor, mirror.as_ref(), lineage).await?, "somebody else wrote to the store meanwhile");

    let keys_open =
        async { Authority::default().follow(&log, &Custody::open(&log, &settings, &settings.kek_file()).await?).await };
    keys_open.await.context("the store is restored, but a server can't start on it until it has its keys")?;
    let state = log.state();
    Ok(Restored {
        backup,
        journal: used,
        revision: state.revision,
        entries: state.entries.len(),
        nodes: state.nodes.listed("").count(),
        revocations: crate::revoke::own(&state, "").count(),
    })
}
