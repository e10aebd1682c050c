//! Finding the store, and this replica's name in it.

use std::{
    convert::Infallible,
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use anyhow::{Context, ensure};
use bonafide_runtime::files;
use bonafide_store::{LedgerReader, Notice, Store};
use serde::Deserialize;
use tokio::sync::Notify;

use crate::{log::Log, options::Settings, recovery, state::State};

const ID_FILE: &str = "replica";
/// Beside an embedded store whose server has since run on PostgreSQL.
const SUPERSEDED_FILE: &str = "store/superseded";
const ID_PREFIX: &str = "bonafide-replica-1:";

/// `--store` as it was given. It is checked later, since a parser's error would quote it, password and all.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct StoreUrl(pub String);

impl FromStr for StoreUrl {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("StoreUrl")
    }
}

/// The store's notices. Those that arrive while nobody listens count as one.
#[derive(Default)]
pub struct Notices {
    pub(super) log: Notify,
    pub(super) roll: Notify,
    pub(super) disconnected: Notify,
}

pub struct Opened {
    pub log: Log,
    pub ledger: LedgerReader,
    pub notices: Arc<Notices>,
}

pub fn embedded(settings: &Settings) -> PathBuf {
    settings.data_dir.join("store/bonafide.sqlite")
}

pub fn name(settings: &Settings) -> String {
    settings.store.as_ref().map_or_else(|| embedded(settings).display().to_string(), ToString::to_string)
}

/// Makes an empty store if there is none.
pub fn connect(settings: &Settings, notices: Arc<Notices>) -> anyhow::Result<Store> {
    let store = match &settings.store {
        Some(address) => Store::connect(address, move |notice| match notice {
            Notice::Log => notices.log.notify_one(),
            Notice::Roll => notices.roll.notify_one(),
            Notice::Audit => {}
            Notice::Disconnected => notices.disconnected.notify_one(),
        }),
        None => {
            files::own_directory(&settings.data_dir.join("store"), 0o700)?;
            Store::open(&embedded(settings))
        }
    };
    store.with_context(|| format!("can't open the store {}", name(settings)))
}

fn has_run(settings: &Settings) -> bool {
    settings.data_dir.join(ID_FILE).exists()
}

fn lost(settings: &Settings) -> String {
    format!(
        "this server has run before, but the store {} is gone or empty. Check --store, or bring it back with \
             `bonafide restore`. A new trust domain, which no node or partner knows, needs a new data directory",
        name(settings)
    )
}

/// Refuses an embedded store that is gone, or that the server has moved away from.
pub fn check_place(settings: &Settings) -> anyhow::Result<()> {
    ensure!(!has_run(settings) || settings.store.is_some() || embedded(settings).exists(), lost(settings));
    let superseded = settings.data_dir.join(SUPERSEDED_FILE);
    ensure!(
        settings.store.is_some() || !superseded.exists(),
        "this server has moved to PostgreSQL, and {} knows of no change since. Give --store. To move back, remove that \
         directory and use `bonafide restore`",
        settings.data_dir.join("store").display()
    );
    Ok(())
}

/// Refuses a store that holds another domain, or has lost ours.
pub fn check_domain(settings: &Settings, state: &State) -> anyhow::Result<()> {
    match state.meta.as_ref().map(|meta| &meta.domain) {
        Some(stored) => {
            ensure!(*stored == settings.domain, "the store belongs to trust domain {stored}, not {}", settings.domain);
        }
        None => ensure!(!has_run(settings), lost(settings)),
    }
    Ok(())
}

/// Opens the store, reads it into memory, and begins the journal.
pub async fn open(settings: &Settings) -> anyhow::Result<Opened> {
    check_place(settings)?;
    let superseded = settings.data_dir.join(SUPERSEDED_FILE);
    let notices = Arc::<Notices>::default();
    let journal = settings.journal.clone();
    let beside_the_store = tokio::task::spawn_blocking(move || recovery::read_journal(&journal));
    let store = connect(settings, notices.clone())?;
    let ledger = store.ledger_reader();
    let log = Log::open(store, State::new(settings.domain.clone(), settings.bounds))
        .with_context(|| format!("can't read the store {}", name(settings)))?;
    check_domain(settings, &log.state())?;
    recovery::start(&log, &settings.journal, beside_the_store.await?).await?;
    if settings.store.is_some() && embedded(settings).exists() && !superseded.exists() {
        files::write_private(&superseded, format!("{}\n", name(settings)).as_bytes())?;
    }
    Ok(Opened { log, ledger, notices })
}

/// Call it once the store has its domain: the file also tells a later start that an empty store is a lost one.
pub fn own_id(data_dir: &Path) -> anyhow::Result<Arc<str>> {
    let file = data_dir.join(ID_FILE);
    if !file.exists() {
        files::write_private(&file, format!("{ID_PREFIX}{}\n", hex::encode(crate::random::<8>()?)).as_bytes())?;
    }
    let text = files::read_text(&file)?;
    let id = text.trim().strip_prefix(ID_PREFIX).filter(|id| id.len() == 16 && hex::decode(id).is_ok());
    Ok(id.with_context(|| format!("{} is damaged; remove it", file.display()))?.into())
}
