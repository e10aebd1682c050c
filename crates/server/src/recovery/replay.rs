//! The one write that makes an older store fit to serve again.

use std::sync::Arc;

use bonafide_core::{Bundle, Entry};
use bonafide_store::Mirror;
use serde_json::json;
use tonic::Status;

use crate::{
    log::{Lineage, Log, Write},
    state::{Change, JoinToken, Meta, Node, Record, State, Stored, is_token_alias},
};

/// More than can have joined unrecorded, so that no node's number is given twice.
const LOST_NODE_NUMBERS: u32 = 1 << 20;

/// What turns the records of `held` into those of `wanted`, less the names of nodes that were only invited.
fn difference(held: &Mirror, wanted: &Mirror) -> anyhow::Result<Vec<Change>> {
    let gone = held.records.keys().filter(|name| !wanted.records.contains_key(name));
    let mut changes: Vec<_> = gone.map(|(kind, key)| Change { kind: *kind, key: key.clone(), record: None }).collect();
    for (name @ (kind, key), value) in wanted.records.iter().filter(|((kind, _), _)| *kind != Lineage::KIND) {
        let record = Record::decode(*kind, key, value)?;
        let has_no_node = |entry: &Arc<Entry>| {
            is_token_alias(entry) && !wanted.records.contains_key(&(Node::KIND, entry.parent.as_str().into()))
        };
        if Entry::from_record(&record).is_some_and(has_no_node) {
            changes.push(Change { kind: *kind, key: key.clone(), record: None });
        } else if held.records.get(name) != Some(value) {
            changes.push(Change { kind: *kind, key: key.clone(), record: Some(record) });
        }
    }
    Ok(changes)
}

/// Agents and partners refuse whatever looks older than what they hold, so every counter moves on.
fn move_counters_on(write: &mut Write<'_>) -> Result<(), Status> {
    let (meta, bundle) = (write.meta()?, write.get::<Bundle>("").unwrap_or_default());
    write.put(Meta { last_node_number: meta.last_node_number.saturating_add(LOST_NODE_NUMBERS), ..meta });
    write.put(Bundle { sequence: write.revision.max(bundle.sequence + 1), ..(*bundle).clone() });
    write.raise_trust_version(true)
}

/// Takes the journal's records, if there is one, and voids the open invites. False if somebody else wrote first.
pub(super) async fn replay(log: &Log, actor: &str, journal: Option<&Mirror>, lineage: Lineage) -> anyhow::Result<bool> {
    let held = log.mirror().await?;
    let wanted = journal.unwrap_or(&held);
    let (changes, stored, known) = (difference(&held, wanted)?, held.revision, wanted.revision);
    let bring_up_to_date = move |write: &mut Write<'_>, state: &State| {
        if state.revision != stored || known < stored {
            return Ok(false);
        }
        lineage.recover(write, known);
        let detail = json!({ "stored_revision": stored, "journal_revision": known, "records": changes.len() });
        write.audit("store.recover", write.domain(), detail.to_string().into());
        changes.into_iter().for_each(|change| write.change(change));
        state.tokens.keys().for_each(|hash| write.delete::<JoinToken>(hash));
        move_counters_on(write).map(|()| true)
    };
    Ok(log.write_alone(actor, bring_up_to_date).await?)
}
