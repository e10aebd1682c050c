//! An edge as an operator sets it: whom it admits, and where the foreign domain's trust comes from.

use std::{sync::Arc, time::Duration};

use bonafide_core::{
    Bounds, Bundle, Edge, SpiffeId, TrustDomain, X509Authority, entry::check_audience, key::Fingerprint, time::millis,
};
use bonafide_proto::{
    convert::{Invalid, parse},
    v1::{self, edge_source},
};
use bonafide_runtime::config::LONGEST_SPAN;
use prost::Message;
use reqwest::Url;
use tonic::Status;

use super::{
    forget_partner,
    partner::{OWN_SHARE, check_room_for},
    set_by_hand,
};
use crate::{
    log::Write,
    options,
    state::{Partner, State},
};

const MAX_EDGES: usize = 1000;
const MAX_EDGE_BYTES: usize = 256 << 10;
/// Agents get all edges in one message. Each is sure of its own share, and they have this in common.
const SHARED_ROOM: usize = 16 << 20;
const MAX_URL_BYTES: usize = 2048;
const MAX_ACTION_BYTES: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Profile {
    /// With no roots of its own, the system's.
    Web {
        roots: Vec<X509Authority>,
    },
    Spiffe {
        endpoint_id: SpiffeId,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Source {
    pub url: Url,
    /// Controllers compare it with what they asked for, so it is shown without normalising.
    pub url_as_given: String,
    pub profile: Profile,
    /// The partner's continuity key. Once it is set, only statements under it count.
    pub pin: Option<Fingerprint>,
}

#[derive(Debug, Clone)]
pub struct EdgeRecord {
    pub domain: TrustDomain,
    /// `None` for a bundle that is set by hand.
    pub source: Option<Source>,
    pub limits: Arc<Edge>,
    /// Its own `revocation_bound`, `max_stale` and `max_svid_ttl`.
    pub own_bounds: [Option<Duration>; 3],
    pub expires_at: Option<i64>,
    pub revision: u64,
    /// The revision at which an operator last set the source. What an earlier one says is void.
    pub source_revision: u64,
    /// What [`Self::measure`] gave when it was stored or read.
    pub bytes: usize,
}

pub fn https_url(text: &str) -> Result<Url, Invalid> {
    let url = Url::parse(text).map_err(|error| Invalid::new("URL", error))?;
    if url.scheme() != "https" {
        Err(Invalid::new("URL", "it must start with https://"))
    } else if !url.username().is_empty() || url.password().is_some() || url.fragment().is_some() {
        Err(Invalid::new("URL", "it must hold no user, password or fragment"))
    } else if text.len() > MAX_URL_BYTES {
        Err(Invalid::new("URL", format!("it is at most {MAX_URL_BYTES} bytes long")))
    } else {
        Ok(url)
    }
}

impl Source {
    pub fn new(url: String, profile: Profile, pin: Option<Fingerprint>) -> Result<Self, Invalid> {
        Ok(Self { url: https_url(&url)?, url_as_given: url, profile, pin })
    }
}

impl EdgeRecord {
    /// What a bundle or relationship from SPIRE's API means.
    pub fn whole_domain(domain: TrustDomain) -> Self {
        let limits = Arc::new(Edge::whole_domain(&domain));
        Self {
            domain,
            source: None,
            limits,
            own_bounds: [None; 3],
            expires_at: None,
            revision: 0,
            source_revision: 0,
            bytes: 0,
        }
    }

    /// Its size without what the server adds, so that an edge which was taken is never too large later.
    fn measure(&self) -> usize {
        let mut message = v1::Edge { revision: 0, source_revision: 0, ..v1::Edge::from(self) };
        message.source.iter_mut().for_each(|source| source.pin.clear());
        message.encoded_len()
    }

    pub fn pin(&self) -> Option<Fingerprint> {
        self.source.as_ref()?.pin
    }

    /// The key that its statements must come from now, or hand over from.
    pub fn present_pin(&self, held: Option<&Partner>) -> Option<Fingerprint> {
        self.pin().map(|first| held.and_then(|held| held.continuity_key).unwrap_or(first))
    }

    /// Whether it has no way to get its first bundle by itself.
    pub fn needs_bundle(&self) -> bool {
        match &self.source {
            None => true,
            Some(Source { profile: Profile::Spiffe { endpoint_id }, pin: None, .. }) => endpoint_id.is_in(&self.domain),
            Some(_) => false,
        }
    }

    pub fn bounds(&self, defaults: Bounds) -> Bounds {
        // Whether they can work does not depend on the defaults, and was checked when the edge was set.
        options::bounds(defaults, self.own_bounds).unwrap_or(defaults)
    }

    fn check(&self, own_domain: &TrustDomain) -> Result<(), Invalid> {
        let refuse = |why: String| Err(Invalid::new("edge", why));
        let limits = &self.limits;
        let mut prefixes = limits.allow.iter().chain(limits.assigned_attributes.iter().map(|one| &one.prefix));
        if self.domain == *own_domain {
            return refuse(format!("{own_domain} is this server's own trust domain"));
        }
        if limits.allow.is_empty() {
            return refuse(format!("it admits nobody; allow {} for the whole domain", self.domain.id()));
        }
        if let Some(outside) = prefixes.find(|prefix| !prefix.as_id().is_in(&self.domain)) {
            return refuse(format!("the prefix {outside} is not in {}", self.domain));
        }
        for grant in &limits.grants {
            check_audience(&grant.audience).or_else(|error| refuse(error.0))?;
            if !(1..=MAX_ACTION_BYTES).contains(&grant.action.len()) {
                return refuse(format!("an action is 1 to {MAX_ACTION_BYTES} bytes long"));
            }
        }
        if self.expires_at.is_some() && self.source.is_some() {
            return refuse("only a bundle that is set by hand has a stated expiry".into());
        }
        if self.own_bounds.iter().flatten().any(|bound| *bound > LONGEST_SPAN) {
            return refuse("a bound is at most 18250d".into());
        }
        if self.bytes > MAX_EDGE_BYTES {
            return refuse("it is larger than 256 KiB".into());
        }
        options::bounds(Bounds::default(), self.own_bounds).map(drop).or_else(|error| refuse(error.0))
    }
}

fn check_room(write: &Write<'_>, state: &State, edge: &EdgeRecord, old: Option<&EdgeRecord>) -> Result<(), Status> {
    let all = || write.under::<EdgeRecord>("", |state| &state.edges);
    let may_be_full = state.edges.len() + write.changed::<EdgeRecord>() >= MAX_EDGES;
    if old.is_none() && may_be_full && all().len() >= MAX_EDGES {
        return Err(Status::resource_exhausted(format!("a domain has at most {MAX_EDGES} edges")));
    }
    let excess = |edge: &EdgeRecord| edge.bytes.saturating_sub(OWN_SHARE);
    let growth = excess(edge).saturating_sub(old.map_or(0, excess));
    if growth > 0 && growth + all().iter().map(|one| excess(one)).sum::<usize>() > SHARED_ROOM {
        return Err(Status::resource_exhausted("all edges together take at most 16 MiB, beyond 16 KiB each"));
    }
    Ok(())
}

/// Checks an edge and stores it. If its source is not the stored one's, it counts as new.
pub fn put_edge(
    write: &mut Write<'_>,
    state: &State,
    action: &'static str,
    edge: EdgeRecord,
) -> Result<Arc<EdgeRecord>, Status> {
    let edge = EdgeRecord { bytes: edge.measure(), ..edge };
    edge.check(write.domain())?;
    let old = write.get::<EdgeRecord>(edge.domain.as_str());
    check_room(write, state, &edge, old.as_deref())?;
    let source_revision = old.filter(|old| old.source == edge.source).map_or(write.revision, |old| old.source_revision);
    Ok(write.put_audited(action, edge.domain.clone(), EdgeRecord { revision: write.revision, source_revision, ..edge }))
}

/// Stores an edge with a new source, and the bundle to start from.
pub fn start_edge(
    write: &mut Write<'_>,
    state: &State,
    action: &'static str,
    edge: EdgeRecord,
    bundle: Option<Bundle>,
) -> Result<(), Status> {
    if edge.needs_bundle() && bundle.is_none() {
        return Err(Invalid::new("edge", format!("it needs a bundle of {} to start from", edge.domain)).into());
    }
    bundle.iter().try_for_each(|bundle| check_room_for(write, state, &edge.domain, bundle))?;
    let edge = put_edge(write, state, action, edge)?;
    bundle.map(|bundle| set_by_hand(write, state, &edge.domain, bundle)).transpose()?;
    Ok(())
}

/// Removes an edge, and with it all trust in its domain.
pub fn remove_edge(write: &mut Write<'_>, state: &State, domain: &TrustDomain) {
    write.delete::<EdgeRecord>(domain.as_str());
    forget_partner(write, state, domain);
    write.audit("edge.remove", domain, Vec::new());
}

impl From<&Source> for v1::EdgeSource {
    fn from(source: &Source) -> Self {
        let profile = match &source.profile {
            Profile::Web { roots } => edge_source::Profile::HttpsWeb(edge_source::Web {
                roots: roots.iter().map(|root| root.der().to_vec()).collect(),
            }),
            Profile::Spiffe { endpoint_id } => edge_source::Profile::HttpsSpiffe(endpoint_id.to_string()),
        };
        let pin = source.pin.map(|pin| pin.to_string()).unwrap_or_default();
        Self { url: source.url_as_given.clone(), profile: Some(profile), pin }
    }
}

impl TryFrom<v1::EdgeSource> for Source {
    type Error = Invalid;

    fn try_from(source: v1::EdgeSource) -> Result<Self, Invalid> {
        let profile = match source.profile.ok_or_else(|| Invalid::new("edge", "its endpoint has no profile"))? {
            edge_source::Profile::HttpsWeb(web) => {
                let roots = web.roots.into_iter().map(|der| X509Authority::new(der, false));
                Profile::Web {
                    roots: roots.collect::<Result<_, _>>().map_err(|error| Invalid::new("web root", error))?,
                }
            }
            edge_source::Profile::HttpsSpiffe(id) => Profile::Spiffe { endpoint_id: parse("endpoint ID", &id)? },
        };
        let pin = (!source.pin.is_empty()).then(|| parse("key pin", &source.pin)).transpose()?;
        Self::new(source.url, profile, pin)
    }
}

impl From<&EdgeRecord> for v1::Edge {
    fn from(edge: &EdgeRecord) -> Self {
        let [revocation_bound_ms, max_stale_ms, max_svid_ttl_ms] = edge.own_bounds.map(|bound| bound.map(millis));
        Self {
            trust_domain: edge.domain.to_string(),
            source: edge.source.as_ref().map(Into::into),
            limits: Some((&*edge.limits).into()),
            revocation_bound_ms,
            max_stale_ms,
            max_svid_ttl_ms,
            expires_at: edge.expires_at,
            revision: edge.revision,
            source_revision: edge.source_revision,
        }
    }
}

impl TryFrom<v1::Edge> for EdgeRecord {
    type Error = Invalid;

    fn try_from(edge: v1::Edge) -> Result<Self, Invalid> {
        let own_bounds = [edge.revocation_bound_ms, edge.max_stale_ms, edge.max_svid_ttl_ms];
        let record = Self {
            domain: parse("trust domain", &edge.trust_domain)?,
            source: edge.source.map(TryInto::try_into).transpose()?,
            limits: Arc::new(edge.limits.unwrap_or_default().try_into()?),
            own_bounds: own_bounds.map(|bound| bound.map(Duration::from_millis)),
            expires_at: edge.expires_at,
            revision: edge.revision,
            source_revision: edge.source_revision,
            bytes: 0,
        };
        Ok(Self { bytes: record.measure(), ..record })
    }
}
