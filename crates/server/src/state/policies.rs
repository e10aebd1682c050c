//! Policies in memory, and which of them each node needs.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use bonafide_core::{
    Entry,
    policy::{AudiencePolicy, PolicyText, PolicyTexts},
};
use serde::{Deserialize, Serialize};

use super::{State, migrations::Calling};

/// Which of an audience's versions are in use. It is never deleted, so that no number is given twice.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyHead {
    pub audience: String,
    pub active: Option<u64>,
    pub shadow: Option<u64>,
    /// The one that was active before.
    pub previous: Option<u64>,
    /// The versions that are kept, oldest first. The newest always is.
    pub kept: Vec<u64>,
}

impl PolicyHead {
    pub fn in_use(&self, shadow: bool) -> Option<u64> {
        if shadow { self.shadow } else { self.active }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PolicyVersion {
    pub audience: String,
    pub version: u64,
    pub created_at: i64,
    pub actor: Arc<str>,
    /// The version that a rollback took the text from.
    pub copy_of: Option<u64>,
    pub text: Arc<str>,
}

pub fn version_key(audience: &str, version: u64) -> String {
    format!("{version}/{audience}")
}

pub(super) fn audience_in(version_key: &str) -> &str {
    version_key.split_once('/').unwrap_or_default().1
}

impl State {
    /// Of the active and the shadow text.
    pub fn policy_bytes(&self, audience: &str) -> usize {
        [false, true]
            .into_iter()
            .filter_map(|shadow| self.policy_text(audience, shadow))
            .map(|one| one.text.len())
            .sum()
    }

    /// Makes a change to an audience's head or versions, which may come in any order.
    pub(super) fn recount_policy(&mut self, audience: &str, change: impl FnOnce(&mut Self)) {
        self.all_policy_bytes -= self.policy_bytes(audience);
        change(self);
        self.all_policy_bytes += self.policy_bytes(audience);
    }

    pub fn policy_version(&self, audience: &str, version: u64) -> Option<&Arc<PolicyVersion>> {
        self.policy_versions.get(version_key(audience, version).as_str())
    }

    pub fn policy_text(&self, audience: &str, shadow: bool) -> Option<PolicyText> {
        let version = self.policies.get(audience)?.in_use(shadow)?;
        Some(PolicyText { version, text: self.policy_version(audience, version)?.text.clone() })
    }

    pub fn policy_texts<'a>(&self, audiences: impl IntoIterator<Item = &'a String>) -> PolicyTexts {
        let of = |name| AudiencePolicy {
            active: self.policy_text(name, false),
            shadow: self.policy_text(name, true),
            migrations: Vec::new(),
        };
        audiences.into_iter().map(|name| (name.clone(), of(name))).collect()
    }
}

/// The audiences that one node's entries serve, kept up entry by entry.
#[derive(Default)]
pub struct Served {
    /// Only those that serve something.
    entries: HashMap<Arc<str>, Arc<Entry>>,
    /// How often those entries name each audience.
    counts: BTreeMap<String, usize>,
    calling: Calling,
    is_outdated: bool,
}

impl Served {
    /// Follows an update to the node's entries. Gives its policies if they may differ from those given last.
    pub fn update(
        &mut self,
        state: &State,
        replace: bool,
        entries: &[Arc<Entry>],
        deleted: &[String],
    ) -> Option<PolicyTexts> {
        if replace {
            *self = Self { is_outdated: true, ..Self::default() };
        }
        entries.iter().for_each(|entry| self.set(&entry.id, Some(entry)));
        deleted.iter().for_each(|id| self.set(id, None));
        self.is_outdated |= self.calling.update(state, entries, deleted);
        std::mem::take(&mut self.is_outdated)
            .then(|| self.calling.add_to(state.policy_texts(self.counts.keys()), state))
    }

    /// Notes that an audience's policy has changed. True if that concerns this node.
    pub fn note_change(&mut self, audience: &str) -> bool {
        let is_served = self.counts.contains_key(audience) || self.calling.calls(audience);
        self.is_outdated |= is_served;
        is_served
    }

    fn set(&mut self, id: &str, new: Option<&Arc<Entry>>) {
        let old = self.entries.remove(id);
        if let Some(new) = new.filter(|new| !new.serves.is_empty()) {
            self.entries.insert(new.id.clone(), new.clone());
            for audience in &new.serves {
                let count = self.counts.entry(audience.clone()).or_default();
                self.is_outdated |= *count == 0;
                *count += 1;
            }
        }
        for audience in old.iter().flat_map(|old| &old.serves) {
            match self.counts.get_mut(audience) {
                Some(count) if *count > 1 => *count -= 1,
                _ => self.is_outdated |= self.counts.remove(audience).is_some(),
            }
        }
    }
}
