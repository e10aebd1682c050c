//! Entries and node aliases.

use std::collections::{BTreeMap, HashSet};

use bonafide_core::{Entry, key::Fingerprint, time::seconds};
use bonafide_proto::{
    convert::{Invalid, spire},
    spire::types,
};
use prost::Message;
use tonic::Status;

use super::{CONFLICT, EntryOrigin, Importer, Merge, merge, respelled};
use crate::{
    entries,
    state::{Node, is_token_alias},
};

const KIND: &str = "entry";
/// What our own agent can find out about a workload.
const ATTESTED_SELECTOR_TYPES: [&str; 4] = ["docker", "k8s", "systemd", "unix"];

/// Read before the log's lock is taken.
pub struct Incoming {
    id: String,
    /// Without the parent's ID, which may hold a join token that is still good.
    subject: String,
    entry: Result<(Entry, Fingerprint), Invalid>,
}

/// Of the fields that SPIRE has and an operator sets.
fn digest(entry: &Entry) -> Fingerprint {
    let mut message =
        types::Entry { id: String::new(), revision_number: 0, created_at: 0, ..spire::entry_message(entry, None) };
    message.federates_with.sort_unstable();
    Fingerprint::of(&message.encode_to_vec())
}

/// Whether it has been given something that SPIRE has no field for, such as attributes or a limit on audiences.
fn has_own_fields(entry: &Entry) -> bool {
    let Entry { position, created_at, updates, revision, .. } = *entry;
    let plain = spire::new_entry(spire::entry_message(entry, None));
    !plain.is_ok_and(|plain| Entry { position, created_at, updates, revision, ..plain } == *entry)
}

impl Incoming {
    pub fn new(mut message: types::Entry) -> Self {
        message.selectors = respelled(&message.selectors);
        let (id, named) = (message.id.clone(), message.spiffe_id.clone().unwrap_or_default());
        let subject = format!("{id} spiffe://{}{}", named.trust_domain, named.path).trim_start().into();
        let entry = spire::new_entry(message).map(|entry| {
            let digest = digest(&entry);
            (entry, digest)
        });
        Self { id, subject, entry }
    }
}

impl Importer<'_, '_> {
    pub(super) fn entries(&mut self, mut incoming: Vec<Incoming>) {
        // SPIRE's agent gives a workload its SVIDs in order of entry ID, and ours oldest first.
        incoming.sort_by(|a, b| a.id.cmp(&b.id));
        // First, or an entry that SPIRE has made anew would pass for its predecessor, and be removed with it.
        if self.is_whole {
            self.prune_entries(&incoming.iter().map(|one| one.id.as_str()).collect());
        }
        let mut unattested = BTreeMap::<String, usize>::new();
        for Incoming { subject, entry, .. } in incoming {
            let outcome = entry.map_err(Status::from).and_then(|(entry, digest)| {
                self.entry(&entry, digest)?;
                Ok(entry)
            });
            match outcome {
                Ok(entry) => self.warn_of(&entry, &subject, &mut unattested),
                Err(status) => self.report.leave(KIND, &subject, status.message()),
            }
        }
        for (kind, count) in unattested {
            let reason = format!("our agent attests no selector of this type, which {count} entries have");
            self.report.warn("selector", &kind, &reason);
        }
    }

    fn prune_entries(&mut self, present: &HashSet<&str>) {
        for (id, origin) in self.state.imports.entries.iter().filter(|(id, _)| !present.contains(&***id)) {
            if let Some(held) = self.write.get::<Entry>(id) {
                let is_as_imported = digest(&held) == origin.digest && !has_own_fields(&held);
                if !self.may_remove(KIND, &format!("{id} {}", held.spiffe_id), is_as_imported) {
                    continue;
                }
                let _it_was_just_found = entries::delete(self.write, id, "entry.delete");
            }
            self.write.delete::<EntryOrigin>(id);
        }
    }

    fn entry(&mut self, entry: &Entry, theirs: Fingerprint) -> Result<(), Status> {
        entry.check(self.write.domain()).map_err(|error| Status::invalid_argument(error.0))?;
        let last = self.state.imports.entries.get(&entry.id).map(|origin| origin.digest).filter(|_| self.is_whole);
        let held = self.write.get::<Entry>(&entry.id).or_else(|| self.write.similar(entry).filter(|_| last.is_none()));
        match (merge(last, theirs, held.as_deref().map(digest)), &held) {
            (Merge::Conflict, _) => return Err(Status::already_exists(CONFLICT)),
            (Merge::Keep, _) => self.report.tally(KIND).unchanged += 1,
            (Merge::Take, Some(held)) => {
                let edit = |held: &mut Entry| Ok(spire::update_entry(held, spire::entry_message(entry, None), None)?);
                entries::update(self.write, &held.id, edit)?;
                self.report.took(KIND, true);
            }
            (Merge::Take, None) => {
                self.check_still_of_use(entry)?;
                entries::create(self.write, entry.clone())?;
                self.report.took(KIND, false);
            }
        }
        if self.is_whole && last != Some(theirs) && held.is_none_or(|held| held.id == entry.id) {
            self.write.put(EntryOrigin { id: entry.id.clone(), digest: theirs });
        }
        Ok(())
    }

    fn check_still_of_use(&self, entry: &Entry) -> Result<(), Status> {
        if entry.is_expired(self.write.now.unix()) {
            return Err(Status::failed_precondition("it has expired"));
        }
        if self.is_whole && is_token_alias(entry) && self.write.get::<Node>(entry.parent.as_str()).is_none() {
            return Err(Status::failed_precondition(
                "it names a join token that no agent has used, and SPIRE's API gives out none; invite that node here",
            ));
        }
        Ok(())
    }

    fn warn_of(&mut self, entry: &Entry, subject: &str, unattested: &mut BTreeMap<String, usize>) {
        let longest = seconds(self.context.settings.bounds.max_svid_ttl);
        let warnings = [
            (entry.downstream, "it is for a nested SPIRE server, and this server signs no CA for one"),
            (entry.store_svid, "only SPIRE's agent puts SVIDs into a store"),
            (i64::from(entry.x509_ttl.max(entry.jwt_ttl)) > longest, "its lifetime is cut to --max-svid-ttl"),
        ];
        for (_, reason) in warnings.into_iter().filter(|(applies, _)| *applies) {
            self.report.warn(KIND, subject, reason);
        }
        if !entry.is_node_alias() && !is_token_alias(entry) {
            let mut kinds: Vec<_> = entry.selectors.iter().map(|selector| selector.parts().0).collect();
            kinds.dedup();
            for kind in kinds.into_iter().filter(|kind| !ATTESTED_SELECTOR_TYPES.contains(kind)) {
                *unattested.entry(kind.into()).or_default() += 1;
            }
        }
    }
}
