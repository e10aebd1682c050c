//! The log, projected into indexed memory. Every read, authorization check and agent is served from here.

mod entries;
mod load;
mod migrations;
mod nodes;
mod policies;
mod reach;
mod records;
pub mod revocations;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use bonafide_core::{
    Bounds, Bundle, Confirmed, DomainTrust, Entry, Freshness, Now, Target, Trust, TrustDomain, Uptime,
};
pub use entries::{Likeness, likeness};
pub use policies::{PolicyHead, PolicyVersion, Served, version_key};
pub use reach::{TOKEN_ALIAS_SELECTOR, is_token_alias};
pub use records::*;

use crate::{
    federation::EdgeRecord,
    followers::{Followers, News},
    ksa,
    log::Lineage,
    rotation::{KeyRing, locks::Lock},
};

/// A record's new value, or its removal.
#[derive(Debug, Clone)]
pub struct Change {
    pub kind: u8,
    pub key: Arc<str>,
    pub record: Option<Record>,
}

pub struct State {
    pub revision: u64,
    pub domain: TrustDomain,
    pub meta: Option<Arc<Meta>>,
    pub lineage: Arc<Lineage>,
    pub bundle: Arc<Bundle>,
    pub keys: BTreeMap<Arc<str>, Arc<SealedKey>>,
    /// By purpose.
    pub rings: BTreeMap<Arc<str>, Arc<KeyRing>>,
    pub locks: BTreeMap<Arc<str>, Arc<Lock>>,
    pub entries: entries::Entries,
    pub nodes: nodes::Nodes,
    pub first_uses: BTreeMap<Arc<str>, Arc<crate::nodes::FirstUse>>,
    pub tokens: HashMap<Arc<str>, Arc<JoinToken>>,
    pub broker_rules: BTreeMap<Arc<str>, Arc<crate::broker::BrokerRule>>,
    pub grants: BTreeMap<Arc<str>, Arc<crate::roles::Grant>>,
    pub approvals: crate::approvals::Approvals,
    pub imports: crate::import::Imports,
    pub edges: BTreeMap<Arc<str>, Arc<EdgeRecord>>,
    pub partners: BTreeMap<Arc<str>, Arc<Partner>>,
    pub clusters: ksa::Clusters,
    pub revocations: revocations::RevocationIndex,
    pub migrations: migrations::Migrations,
    pub policies: BTreeMap<Arc<str>, Arc<PolicyHead>>,
    pub policy_versions: BTreeMap<Arc<str>, Arc<PolicyVersion>>,
    /// The sum of [`Self::policy_bytes`] over all audiences.
    pub all_policy_bytes: usize,

    bounds: Bounds,
    store_confirmed: Confirmed,
    /// When each partner's source last vouched for what we hold, with that source's revision.
    partner_confirmed: HashMap<Arc<str>, (u64, Confirmed)>,
    trust_is_outdated: bool,
    trust: Arc<Trust>,
    trust_for_callers: Arc<Trust>,
}

fn set<T>(map: &mut BTreeMap<Arc<str>, Arc<T>>, key: Arc<str>, value: Option<Arc<T>>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

impl State {
    pub fn new(domain: TrustDomain, bounds: Bounds) -> Self {
        let trust = Arc::new(Trust::of_bundle(domain.clone(), Arc::default()));
        Self {
            revision: 0,
            domain,
            meta: None,
            lineage: Arc::default(),
            bundle: Arc::default(),
            keys: BTreeMap::new(),
            rings: BTreeMap::new(),
            locks: BTreeMap::new(),
            entries: Default::default(),
            nodes: Default::default(),
            first_uses: BTreeMap::new(),
            tokens: HashMap::new(),
            broker_rules: BTreeMap::new(),
            grants: BTreeMap::new(),
            approvals: Default::default(),
            imports: Default::default(),
            edges: BTreeMap::new(),
            partners: BTreeMap::new(),
            clusters: Default::default(),
            revocations: Default::default(),
            migrations: Default::default(),
            policies: BTreeMap::new(),
            policy_versions: BTreeMap::new(),
            all_policy_bytes: 0,
            bounds,
            store_confirmed: Confirmed::Never,
            partner_confirmed: HashMap::new(),
            trust_is_outdated: true,
            trust_for_callers: trust.clone(),
            trust,
        }
    }

    /// A state for the same domain, with no record in it.
    pub fn emptied(&self) -> Self {
        Self::new(self.domain.clone(), self.bounds)
    }

    /// What our agents and their receivers are told.
    pub fn trust(&self) -> &Arc<Trust> {
        &self.trust
    }

    /// The same without our own domain's age, since agents refresh trust over the connections that this admits.
    pub fn trust_for_callers(&self) -> &Arc<Trust> {
        &self.trust_for_callers
    }

    /// Whether the store has taken a write within the revocation bound.
    pub fn has_store(&self, now: Now) -> bool {
        self.store_confirmed.freshness(&self.bounds, now) == Freshness::Fresh
    }

    pub fn store_age(&self, now: Now) -> Duration {
        self.store_confirmed.age(now).unwrap_or(Duration::MAX)
    }

    /// Applies one change, and leaves news with the followers that it concerns. Call [`Self::settle`] after a run.
    pub fn apply(&mut self, Change { kind, key, record }: Change, followers: &Followers) {
        fn new<T: Stored>(record: &Option<Record>) -> Option<Arc<T>> {
            T::from_record(record.as_ref()?).cloned()
        }
        match kind {
            Entry::KIND => return self.set_entry(&key, new(&record), followers),
            Node::KIND => return self.set_node(&key, new(&record), followers),
            crate::nodes::FirstUse::KIND => return set(&mut self.first_uses, key, new(&record)),
            JoinToken::KIND => {
                self.tokens.remove(&key);
                return self.tokens.extend(new(&record).map(|token| (key, token)));
            }
            crate::migrations::MigrationRecord::KIND => return self.set_migration(key, new(&record), followers),
            crate::migrations::StoredSecret::KIND => return set(&mut self.migrations.secrets, key, new(&record)),
            crate::migrations::ReceiverRecord::KIND => return set(&mut self.migrations.receivers, key, new(&record)),
            crate::broker::BrokerRule::KIND => return set(&mut self.broker_rules, key, new(&record)),
            crate::roles::Grant::KIND => return set(&mut self.grants, key, new(&record)),
            crate::approvals::ApprovalRule::KIND => return self.approvals.rule = new(&record),
            crate::approvals::Proposal::KIND => return set(&mut self.approvals.proposals, key, new(&record)),
            crate::import::EntryOrigin::KIND => return set(&mut self.imports.entries, key, new(&record)),
            crate::import::Move::KIND => return self.imports.the_move = new(&record),
            crate::import::Origin::KIND => return set(&mut self.imports.origins, key, new(&record)),
            PolicyHead::KIND => {
                followers.tell_all(News::Policy(&key));
                return self.recount_policy(&key, |state| set(&mut state.policies, key.clone(), new(&record)));
            }
            PolicyVersion::KIND => {
                let audience = policies::audience_in(&key);
                return self
                    .recount_policy(audience, |state| set(&mut state.policy_versions, key.clone(), new(&record)));
            }
            KeyRing::KIND => return set(&mut self.rings, key, new(&record)),
            Lock::KIND => return set(&mut self.locks, key, new(&record)),
            Lineage::KIND => return self.lineage = new(&record).unwrap_or_default(),
            ksa::Cluster::KIND | ksa::Survey::KIND | ksa::Renewals::KIND => {
                return self.clusters.apply(kind, key, record.as_ref());
            }
            Meta::KIND => {
                let old = std::mem::replace(&mut self.meta, new(&record));
                // Each join counts a node here, which is no news for anybody else.
                if old.map(|meta| meta.trust_version) == self.meta.as_ref().map(|meta| meta.trust_version) {
                    return;
                }
            }
            Bundle::KIND => self.bundle = new(&record).unwrap_or_default(),
            SealedKey::KIND => set(&mut self.keys, key, new(&record)),
            EdgeRecord::KIND => set(&mut self.edges, key, new(&record)),
            Partner::KIND => set(&mut self.partners, key, new(&record)),
            _ => {
                if let Some(Target::Id(id)) = self.revocations.set(key, new(&record)) {
                    self.entries.naming(&id, None).for_each(|entry| self.announce(entry, false, followers));
                    // Any node may have it from a template.
                    followers.tell_all(News::Trust);
                }
            }
        }
        self.trust_is_outdated = true;
    }

    fn set_entry(&mut self, id: &str, new: Option<Arc<Entry>>, followers: &Followers) {
        let old = self.entries.get(id).cloned();
        let relinks = old
            .as_ref()
            .zip(new.as_ref())
            .is_none_or(|(old, new)| old.expires_at != new.expires_at || likeness(old) != likeness(new));
        if let Some(old) = old {
            self.announce(&old, relinks, followers);
            self.entries.remove(id);
        }
        if let Some(new) = new {
            self.entries.insert(new.clone());
            self.announce(&new, relinks, followers);
        }
    }

    fn announce(&self, entry: &Entry, relinks: bool, followers: &Followers) {
        if !followers.is_empty() {
            // An entry that others hang from can give or take any number of them.
            let everything = relinks && self.entries.has_children(&entry.spiffe_id);
            followers.tell(self.nodes_under(entry), if everything { News::Everything } else { News::Entry(&entry.id) });
        }
    }

    fn set_node(&mut self, id: &str, new: Option<Arc<Node>>, followers: &Followers) {
        let old = self.nodes.remove(id);
        match (&old, &new) {
            (Some(old), None) => followers.forget(&old.id),
            (Some(old), Some(new))
                if (old.standing, old.key, &old.selectors) != (new.standing, new.key, &new.selectors) =>
            {
                followers.tell([&old.id], News::Everything);
            }
            _ => {}
        }
        new.into_iter().for_each(|node| self.nodes.insert(node));
    }

    /// Notes that the store took a write that began at `then`.
    pub fn confirm_store(&mut self, then: Uptime) {
        self.store_confirmed = Confirmed::At(then);
        self.trust_is_outdated = true;
    }

    /// Notes that the edge's source vouched at `then` for what we hold, unless the source has changed since.
    pub fn confirm_partner(&mut self, edge: &EdgeRecord, then: Uptime, now: Now) {
        let held = self.partner_confirmed.get_mut(edge.domain.as_str());
        let Some((_, confirmed)) = held.filter(|(source, _)| *source == edge.source_revision) else { return };
        *confirmed = Confirmed::At(if let Confirmed::At(last) = *confirmed { then.max(last) } else { then });
        if self.trust.foreign.get(&edge.domain).is_none_or(|held| is_running_out(held, now)) {
            self.trust_is_outdated = true;
            return;
        }
        // A routine confirmation is no news, and must not cost a pass over every other edge.
        for trust in [&mut self.trust, &mut self.trust_for_callers] {
            if let Some(held) = Arc::make_mut(trust).foreign.get_mut(&edge.domain) {
                held.confirmed = *confirmed;
            }
        }
    }

    /// Brings `Trust` up to date. True if agents should hear of it now, and not with their next heartbeat.
    pub fn settle(&mut self, now: Now) -> bool {
        if !std::mem::take(&mut self.trust_is_outdated) {
            return false;
        }
        self.revocations.settle();
        let local = DomainTrust {
            bundle: self.bundle.clone(),
            revocations: self.revocations.carried(&self.domain),
            edge: None,
            bounds: self.bounds,
            version: self.meta.as_ref().map_or(0, |meta| meta.trust_version),
            confirmed: self.store_confirmed,
        };
        let (mut foreign, mut confirmations) = (BTreeMap::new(), HashMap::new());
        for (name, edge) in &self.edges {
            let Some(partner) = self.partners.get(name) else { continue };
            let confirmed = self.confirmation(edge, partner, now);
            confirmations.insert(name.clone(), (edge.source_revision, confirmed));
            let trust = DomainTrust {
                bundle: partner.bundle.clone(),
                revocations: self.revocations.carried(&edge.domain),
                edge: Some(edge.limits.clone()),
                bounds: edge.bounds(self.bounds),
                version: partner.version.max(edge.revision),
                confirmed,
            };
            foreign.insert(edge.domain.clone(), trust);
        }
        self.partner_confirmed = confirmations;

        let trust = Trust { domain: self.domain.clone(), local, foreign };
        let is_news = is_news(&self.trust, &trust, now);
        let mut for_callers = trust.clone();
        for_callers.local.confirmed = Confirmed::ByHand { until: None };
        (self.trust, self.trust_for_callers) = (Arc::new(trust), Arc::new(for_callers));
        is_news
    }

    fn confirmation(&self, edge: &EdgeRecord, partner: &Partner, now: Now) -> Confirmed {
        if edge.source.is_none() {
            return Confirmed::ByHand { until: edge.expires_at.into_iter().chain(partner.bundle.expires_at()).min() };
        }
        match self.partner_confirmed.get(edge.domain.as_str()) {
            Some((source, confirmed)) if *source == edge.source_revision => *confirmed,
            _ => {
                let age = now.unix().saturating_sub(partner.confirmed_at).try_into().unwrap_or(0);
                Confirmed::BeforeRestart(now.uptime - Duration::from_secs(age))
            }
        }
    }
}

/// Agents hold a confirmation that is up to a heartbeat older than ours, so one that comes late can't wait.
pub fn is_running_out(domain: &DomainTrust, now: Now) -> bool {
    let soon = Now { uptime: now.uptime + domain.bounds.revocation_bound / 2, ..now };
    domain.confirmed.freshness(&domain.bounds, soon) != Freshness::Fresh
}

/// Whether more has changed than a routine confirmation.
fn is_news(old: &Trust, new: &Trust, now: Now) -> bool {
    old.foreign.len() != new.foreign.len()
        || old.domains().zip(new.domains()).any(|((old_name, old), (new_name, new))| {
            old_name != new_name
                || old.version != new.version
                || (old.confirmed != new.confirmed && is_running_out(old, now))
        })
}
