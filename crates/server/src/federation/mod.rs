//! Federation: the edges to foreign domains, fetching their trust, and serving ours.

mod connection;
mod edge;
mod endpoint;
mod fetch;
mod partner;
mod poller;
mod statement;
mod web_identity;

use std::sync::Arc;

use bonafide_core::{
    Confirmed,
    time::{millis, seconds},
};
use bonafide_proto::v1;
use bonafide_tls::clock;
pub use edge::{EdgeRecord, Profile, Source, https_url, put_edge, remove_edge, start_edge};
pub use endpoint::serve;
pub use fetch::{PollError, unauthenticated_client};
pub use partner::{check_room_for, forget_partner, set_by_hand};
pub use poller::{PollStatus, Pollers};
pub use web_identity::web_identity;

use crate::{Context, state::Partner};

impl Context {
    /// Where others reach the federation listener, if there is one.
    pub fn federation_url(&self) -> Option<String> {
        let default = || Some(format!("https://{}/", crate::reachable(self.addresses.federation?)));
        self.settings.federation_url.clone().or_else(default)
    }

    /// The state of the edge to `domain`, or of every edge if that is empty.
    pub fn edge_statuses(&self, domain: &str) -> Vec<v1::EdgeStatus> {
        let (now, trust, edges) = {
            let state = self.log.state();
            let edges = state.edges.iter().filter(|(name, _)| domain.is_empty() || ***name == *domain);
            let edges: Vec<_> = edges.map(|(name, edge)| (edge.clone(), state.partners.get(name).cloned())).collect();
            (clock::now(), state.trust().clone(), edges)
        };
        let describe = |(edge, partner): &(Arc<EdgeRecord>, Option<Arc<Partner>>)| {
            let (name, bounds) = (edge.domain.as_str(), edge.bounds(self.settings.bounds));
            let (held, poll) = (trust.foreign.get(name), self.poll_status(name, edge.source_revision));
            let age = held.and_then(|held| held.confirmed.age(now));
            let expires_at = match held.map(|held| held.confirmed) {
                Some(Confirmed::ByHand { until }) => until,
                _ => age.map(|age| now.unix() - seconds(age) + seconds(bounds.max_stale)),
            };
            let no_keys = held.filter(|held| held.bundle.encoded_bytes() == 0);
            let no_keys = no_keys.map(|_| "the bundle has no usable key, so the whole domain is distrusted".into());
            let source =
                edge.source.clone().map(|source| Source { pin: edge.present_pin(partner.as_deref()), ..source });
            v1::EdgeStatus {
                edge: Some((&EdgeRecord { source, ..(**edge).clone() }).into()),
                state: trust.freshness(name, now).to_string(),
                age_ms: age.map(millis),
                bounds: Some(bounds.into()),
                bundle: held.map(|held| (&*held.bundle).into()),
                version: held.map_or(edge.revision, |held| held.version),
                expires_at,
                last_poll_at: poll.at,
                etag: partner.as_ref().map(|partner| partner.etag.clone()).unwrap_or_default(),
                last_error: poll.error.map(|error| error.message).or(no_keys).unwrap_or_default(),
                statement_sequence: partner.as_ref().and_then(|partner| partner.statement_sequence),
                revocations: held.map_or(0, |held| held.revocations.len() as u64),
                skew_ms: poll.skew_ms,
            }
        };
        edges.iter().map(describe).collect()
    }
}
