//! Moving a trust domain here from SPIRE.
//!
//! An import may be repeated while both servers are in use. It remembers what SPIRE had the last time, takes over only
//! what has changed there, and so undoes nothing that was done here.

mod domains;
mod entries;
mod keys;
mod nodes;
mod report;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use bonafide_attest::azure;
use bonafide_core::key::Fingerprint;
use bonafide_proto::{
    convert::Invalid,
    spire::types,
    v1::{self, import_request::Finish},
};
pub use nodes::{admit_serial, awaits_import, vouches_for};
use prost::Message;
use report::Report;
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{
    Context,
    log::Write,
    state::{Standing, State},
};

/// The move as a whole. There is at most one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Move {
    started_at: i64,
    ended_at: Option<i64>,
    /// SPIRE's roots and JWT keys in our bundle.
    external: BTreeSet<Fingerprint>,
    /// Every key of ours that SPIRE may have been given. It keeps them after we withdraw them, and none may come back.
    ours: BTreeSet<Fingerprint>,
    /// Since when SPIRE's bundle is known to hold each of its keys.
    in_spire: BTreeMap<Fingerprint, i64>,
}

/// What SPIRE had of one node or domain when that was last imported.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Origin {
    /// `KIND/NAME`.
    pub name: Arc<str>,
    digest: Fingerprint,
}

/// The same for an entry. A restore sets it back together with its entry, so that the next import brings that again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EntryOrigin {
    pub id: Arc<str>,
    digest: Fingerprint,
}

#[derive(Default)]
pub struct Imports {
    pub the_move: Option<Arc<Move>>,
    pub origins: BTreeMap<Arc<str>, Arc<Origin>>,
    pub entries: BTreeMap<Arc<str>, Arc<EntryOrigin>>,
}

impl Imports {
    fn under_way(&self) -> Option<&Move> {
        self.the_move.as_deref().filter(|one| one.ended_at.is_none())
    }

    fn digest(&self, kind: &str, name: &str) -> Option<Fingerprint> {
        self.origins.get(format!("{kind}/{name}").as_str()).map(|origin| origin.digest)
    }

    /// What was imported of this kind and is not among `present`.
    fn gone<'a>(&'a self, kind: &'a str, present: &'a HashSet<String>) -> impl Iterator<Item = (&'a str, &'a Origin)> {
        let of_kind =
            move |origin: &'a Arc<Origin>| Some((origin.name.strip_prefix(kind)?.strip_prefix('/')?, &**origin));
        self.origins.values().filter_map(of_kind).filter(|(name, _)| !present.contains(*name))
    }
}

/// SPIRE keeps the case of Azure's names, so its entries would lose a node once Azure spells one otherwise.
fn respelled(selectors: &[types::Selector]) -> Vec<types::Selector> {
    let mut selectors = selectors.to_vec();
    selectors.iter_mut().filter(|one| one.r#type == azure::NAME).for_each(|one| one.value = azure::spelled(&one.value));
    selectors
}

fn remember(write: &mut Write<'_>, kind: &str, name: &str, digest: Fingerprint) {
    let name: Arc<str> = format!("{kind}/{name}").into();
    if write.get::<Origin>(&name).is_none_or(|origin| origin.digest != digest) {
        write.put(Origin { name, digest });
    }
}

enum Merge {
    Keep,
    Take,
    Conflict,
}

const CONFLICT: &str = "it differs from what this server has, which was not imported or has been changed here since";

/// Compares SPIRE's version at the last import with its version now and with ours.
fn merge(last: Option<Fingerprint>, theirs: Fingerprint, ours: Option<Fingerprint>) -> Merge {
    if [last, ours].contains(&Some(theirs)) {
        Merge::Keep
    } else if ours == last {
        Merge::Take
    } else {
        Merge::Conflict
    }
}

/// All that one import brings.
#[derive(Default)]
pub struct Cargo {
    entries: Vec<entries::Incoming>,
    agents: Vec<types::Agent>,
    bundles: Vec<types::Bundle>,
    relationships: Vec<types::FederationRelationship>,
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T, Invalid> {
    T::decode(bytes).map_err(|error| Invalid::new("import", error))
}

impl Cargo {
    pub fn add(&mut self, part: &v1::ImportRequest) -> Result<(), Invalid> {
        fn all<T: Message + Default>(items: &[Vec<u8>]) -> Result<Vec<T>, Invalid> {
            items.iter().map(|bytes| decode(bytes)).collect()
        }
        self.entries.extend(all(&part.entries)?.into_iter().map(entries::Incoming::new));
        self.agents.extend(all(&part.agents)?);
        self.bundles.extend(all(&part.federated_bundles)?);
        self.relationships.extend(all(&part.relationships)?);
        Ok(())
    }
}

/// One import in the making.
struct Importer<'a, 'w> {
    context: &'a Context,
    write: &'a mut Write<'w>,
    state: &'a State,
    /// All of a running SPIRE, as opposed to some entries from a file.
    is_whole: bool,
    prune: bool,
    report: Report,
}

impl Importer<'_, '_> {
    /// Whether to remove something that SPIRE has no more. If not, the report says why.
    fn may_remove(&mut self, kind: &'static str, subject: &str, is_as_imported: bool) -> bool {
        match (self.prune, is_as_imported) {
            (true, true) => self.report.tally(kind).removed += 1,
            (false, true) => self.report.warn(kind, subject, "SPIRE has it no more; --prune removes it here"),
            (_, false) => {
                self.report.warn(kind, subject, "SPIRE has it no more, but it has been changed here, and stays")
            }
        }
        self.prune && is_as_imported
    }
}

impl Context {
    pub fn import(
        &self,
        write: &mut Write<'_>,
        state: &State,
        cargo: Cargo,
        finish: &Finish,
    ) -> Result<v1::ImportReport, Status> {
        let is_whole = finish.is_whole && finish.bundle.is_some();
        let mut importer =
            Importer { context: self, write, state, is_whole, prune: finish.prune, report: Report::default() };
        let missing =
            finish.bundle.as_ref().map(|bundle| importer.keys(decode(bundle)?, finish.restart)).transpose()?;
        if is_whole {
            importer.domains(cargo.relationships, cargo.bundles);
            importer.nodes(cargo.agents)?;
        }
        importer.entries(cargo.entries);
        let report = importer.report.finish(missing.unwrap_or_default());
        if finish.dry_run {
            write.make_dry_run();
        }
        Ok(report)
    }
}

pub fn status(state: &State, unix: i64) -> v1::MoveStatus {
    let (the_move, under_way) = (state.imports.the_move.as_deref(), state.imports.under_way());
    let count = |keys: usize| keys.try_into().unwrap_or(u32::MAX);
    let missing =
        |one: &Move| keys::published(&state.bundle, one).filter(|key| !one.in_spire.contains_key(key)).count();
    let agents = || state.nodes.listed("").filter(|node| node.standing == Standing::Active && node.key.is_none());
    let under_spire = agents().filter(|node| unix < node.svid.expires_at && nodes::holds_spire_svid(state, node));
    v1::MoveStatus {
        started_at: the_move.map(|one| one.started_at),
        ended_at: the_move.and_then(|one| one.ended_at),
        external_keys: count(under_way.map_or(0, |one| one.external.len())),
        keys_missing_in_spire: count(under_way.map_or(0, missing)),
        nodes_under_spire: under_spire.map(|node| node.id.to_string()).collect(),
        spire_agents: agents().map(|node| node.id.to_string()).collect(),
    }
}

/// Withdraws SPIRE's keys, and forgets what came from where.
pub fn end(write: &mut Write<'_>, state: &State, force: bool) -> Result<(), Status> {
    let the_move = state.imports.under_way().ok_or_else(|| Status::failed_precondition("no move is under way"))?;
    let waiting = status(state, write.now.unix()).nodes_under_spire;
    if let Some(first) = waiting.first().filter(|_| !force) {
        return Err(Status::failed_precondition(format!(
            "{} nodes, such as {first}, still have their SVID from SPIRE, and would be shut out. \
             Wait until they have renewed it here, replace or evict them, or pass --force",
            waiting.len()
        )));
    }
    keys::publish(write, state, keys::without_external(&state.bundle, the_move))?;
    state.imports.origins.keys().for_each(|name| write.delete::<Origin>(name));
    state.imports.entries.keys().for_each(|id| write.delete::<EntryOrigin>(id));
    let (ended_at, ours) = (Some(write.now.unix()), the_move.ours.clone());
    write.put_audited(
        "import.end",
        write.domain(),
        Move { started_at: the_move.started_at, ended_at, ours, ..Move::default() },
    );
    Ok(())
}
