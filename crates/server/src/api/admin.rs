//! `bonafide.v1.Admin`, for the command line.

use std::sync::Arc;

use bonafide_core::{
    Entry, SpiffeId, Target,
    key::Fingerprint,
    template::IdPattern,
    time::{millis, seconds},
};
use bonafide_proto::{
    convert::{Invalid, parse, parse_all, strings},
    v1::{self, admin_server::Admin, list_nodes_request::Only, server_status::Key},
};
use bonafide_runtime::config::Span;
use bonafide_tls::clock;
use tonic::{Request, Status};

use super::{Api, Reply, entry_bytes, node_bytes, reply, search::Search};
use crate::{
    access::Caller,
    entries::{self, Creation, Filter, Relation, SetMatch},
    options::MIN_TTL,
    replicas::Presence,
    rotation::PURPOSES,
    state::{Node, SealedKey, Standing, State},
};

fn optional_id<T: std::str::FromStr<Err: std::fmt::Display>>(what: &str, text: &str) -> Result<Option<T>, Invalid> {
    (!text.is_empty()).then(|| parse(what, text)).transpose()
}

impl Api {
    /// SPIRE's API takes any lifetime and we clamp it at issuance; here the operator can be told.
    fn entry_from(&self, message: v1::Entry) -> Result<Entry, Status> {
        let longest = self.settings.bounds.max_svid_ttl;
        let allowed = |ttl: u32| ttl == 0 || (seconds(MIN_TTL)..=seconds(longest)).contains(&ttl.into());
        // An update may leave a lifetime as it is, whoever set it.
        let held = self.log.state().entries.get(&message.id).map_or((0, 0), |held| (held.x509_ttl, held.jwt_ttl));
        if [(message.x509_ttl, held.0), (message.jwt_ttl, held.1)].iter().any(|(new, old)| new != old && !allowed(*new))
        {
            return Err(Invalid::new(
                "lifetime",
                format!("it is from 5s to the server's --max-svid-ttl, {}", Span(longest)),
            )
            .into());
        }
        if message.expires_at != 0 && message.expires_at <= clock::now().unix() {
            return Err(Invalid::new("expiry", "it has passed").into());
        }
        let entry = message.try_into()?;
        self.check_template(&entry).map(|()| entry)
    }

    fn node_info(&self, state: &State, node: &Node) -> v1::NodeInfo {
        let (Presence { connected, progress }, svid) = (self.presence(node), node.next_svid.unwrap_or(node.svid));
        v1::NodeInfo {
            id: node.id.to_string(),
            aliases: state.aliases_of(node).map(SpiffeId::to_string).collect(),
            number: node.number,
            attestation_type: node.attestation_type.clone(),
            selectors: strings(&node.selectors),
            serial: svid.serial.to_string(),
            expires_at: svid.expires_at,
            banned: node.standing == Standing::Banned,
            bonafide_agent: node.key.is_some(),
            agent_version: node.agent_version.clone(),
            connected,
            revision: progress.revision,
            skew_ms: progress.skew_ms,
            revoked: state.revocations.blocks(&Target::Node(node.number)),
            changes_behind: (progress.revision != 0).then(|| state.lineage.changes(progress.revision..state.revision)),
            has_latest_trust: progress.revision >= state.trust().local.version,
        }
    }

    fn is_among(&self, state: &State, node: &Node, only: Only) -> bool {
        let Presence { connected, progress } = self.presence(node);
        crate::revoke::is_serving(state, node)
            && match only {
                Only::Confirmed(revision) => progress.revision >= revision,
                Only::Unconfirmed(revision) => progress.revision < revision,
                Only::Lagging(wanted) => wanted == (!connected || progress.revision < state.trust().local.version),
            }
    }

    fn keys(&self, state: &State) -> Vec<Key> {
        let describe = |key: &Arc<SealedKey>| Key {
            purpose: key.purpose.name().into(),
            version: key.version,
            fingerprint: Fingerprint::of(if key.certificate.is_empty() { &key.spki } else { &key.certificate })
                .to_string(),
            expires_at: key.expires_at(),
        };
        PURPOSES.into_iter().filter_map(|purpose| state.signing_key(purpose).ok()).map(describe).collect()
    }
}

#[tonic::async_trait]
impl Admin for Api {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Reply<v1::ServerStatus> {
        let (replicas, (last_backup_at, backup_error)) =
            (self.replica_statuses(), self.backups.scheduled.lock().clone());
        let (state, now, settings) = (self.log.state(), clock::now(), &self.settings);
        let rights = Caller::of(&request)?.rights();
        let nodes = || state.nodes.listed("").filter(|node| rights.sees_node(&state, node));
        let presences = nodes().map(|node| self.presence(node));
        let connected: Vec<_> = presences.filter(|presence| presence.connected).collect();
        let skews = connected.iter().filter_map(|presence| presence.progress.skew_ms);
        let (x509_ttl, jwt_ttl) = (self.lifetime(0, settings.x509_ttl), self.lifetime(0, settings.jwt_ttl));
        let [longest_x509, longest_jwt] = state.entries.longest_lifetimes();
        let entries = match rights.sees_every_entry(&state) {
            true => state.entries.len(),
            false => state.entries.all(None).filter(|entry| rights.sees_entry(&state, entry)).count(),
        };
        reply(v1::ServerStatus {
            trust_domain: state.domain.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            uptime: now.uptime.since(self.started).as_secs(),
            revision: state.revision,
            store: settings.store.as_ref().map_or("sqlite".into(), ToString::to_string),
            store_error: self.log.store_error().unwrap_or_default(),
            store_age_ms: millis(state.store_age(now)),
            replicas,
            twin: self.replicas.twin.name().unwrap_or_default(),
            journal_error: self.log.journal_error().unwrap_or_default(),
            last_backup_at,
            backup_error: backup_error.unwrap_or_default(),
            listen_address: self.addresses.listen.to_string(),
            entries: entries as u64,
            nodes: nodes().count() as u64,
            connected_nodes: connected.len() as u64,
            spire_nodes: nodes().filter(|node| node.key.is_none()).count() as u64,
            bundle_sequence: state.bundle.sequence,
            keys: self.keys(&state),
            bounds: Some(settings.bounds.into()),
            x509_ttl: x509_ttl.unsigned_abs(),
            jwt_ttl: jwt_ttl.unsigned_abs(),
            longest_x509_ttl: self.lifetime(longest_x509, settings.x509_ttl).max(x509_ttl).unsigned_abs(),
            longest_jwt_ttl: self.lifetime(longest_jwt, settings.jwt_ttl).max(jwt_ttl).unsigned_abs(),
            federation_address: self.addresses.federation.map(|address| address.to_string()).unwrap_or_default(),
            metrics_address: self.addresses.metrics.to_string(),
            worst_skew_ms: skews.map(i64::unsigned_abs).max().unwrap_or(0),
            revocations: state.trust().local.revocations.len() as u64,
            crl_too_large: self.crl.get().is_too_large_to_push(),
        })
    }

    async fn create_invite(&self, request: Request<v1::CreateInviteRequest>) -> Reply<v1::Invite> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let Some(alias) = optional_id("node name", &request.id)? else {
            return reply(v1::Invite { line: self.open_invite(&request.address)?.reveal(), ..v1::Invite::default() });
        };
        if request.ttl == 0 {
            return Err(Invalid::new("lifetime", "an invite lasts at least 1s").into());
        }
        let (invite, token) = self.invite(actor, alias, request.ttl, &request.address).await?;
        reply(v1::Invite { line: invite.reveal(), node_id: token.node_id.to_string(), expires_at: token.expires_at })
    }

    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Reply<v1::ListNodesResponse> {
        let rights = Caller::of(&request)?.rights().clone();
        let (v1::ListNodesRequest { id, page_token, browse, only }, state) = (request.into_inner(), self.log.state());
        let name = optional_id("node ID", &id)?;
        let nodes: Box<dyn Iterator<Item = &Arc<Node>>> = match &name {
            Some(name) => Box::new(
                state.nodes_named(name).into_iter().filter(|node| node.is_listed() && *node.id.as_str() > *page_token),
            ),
            None => Box::new(state.nodes.listed(&page_token)),
        };
        let (nodes, next_page_token) = Search::new(browse.as_ref())?.page(
            nodes.filter(|node| {
                rights.sees_node(&state, node) && only.is_none_or(|only| self.is_among(&state, node, only))
            }),
            |node, text| {
                text.add([node.id.as_str(), node.attestation_type.as_str(), node.agent_version.as_str()]);
                text.add(state.aliases_of(node).map(SpiffeId::as_str));
                text.add(node.selectors.iter().map(|selector| selector.as_str()));
            },
            |node| node_bytes(node),
            |node| node.id.to_string(),
        );
        reply(v1::ListNodesResponse {
            nodes: nodes.into_iter().map(|node| self.node_info(&state, node)).collect(),
            next_page_token,
        })
    }

    async fn reopen_node(&self, request: Request<v1::ReopenNodeRequest>) -> Reply<v1::ReopenNodeResponse> {
        let id: SpiffeId = parse("node ID", &request.get_ref().id)?;
        self.log.write(Caller::of(&request)?.admin()?, move |write| crate::nodes::reopen(write, &id)).await?;
        reply(v1::ReopenNodeResponse {})
    }

    async fn create_entry(&self, request: Request<v1::Entry>) -> Reply<v1::Entry> {
        let (actor, entry) = (Caller::of(&request)?.admin()?, self.entry_from(request.into_inner())?);
        match self.log.write(actor, |write| entries::create(write, entry)).await? {
            Creation::New(entry) => reply((&*entry).into()),
            Creation::Similar(entry) => {
                Err(Status::already_exists(format!("entry {} has the same ID, parent and selectors", entry.id)))
            }
        }
    }

    async fn update_entry(&self, request: Request<v1::Entry>) -> Reply<v1::Entry> {
        let (actor, new) = (Caller::of(&request)?.admin()?, self.entry_from(request.into_inner())?);
        let id = new.id.clone();
        let replace = move |entry: &mut Entry| {
            if entry.revision != new.revision {
                return Err(Status::aborted("somebody else changed the entry meanwhile; try again"));
            }
            *entry = new;
            Ok(())
        };
        reply((&*self.log.write(actor, move |write| entries::update(write, &id, replace)).await?).into())
    }

    async fn list_entries(&self, request: Request<v1::ListEntriesRequest>) -> Reply<v1::ListEntriesResponse> {
        let (rights, request) = (Caller::of(&request)?.rights().clone(), request.into_inner());
        let selectors = parse_all("selector", &request.selectors)?;
        let filter = Filter {
            spiffe_id: optional_id::<IdPattern>("SPIFFE ID", &request.spiffe_id)?.map(Into::into),
            parent: optional_id("parent ID", &request.parent)?,
            selectors: SetMatch::new("selectors", Relation::Superset, selectors).ok(),
            ..Filter::default()
        };
        let (start_after, state) = (entries::parse_page_token(&request.page_token)?, self.log.state());
        let (found, next_page_token) = if request.entry_id.is_empty() {
            let matching = filter.apply(&state, start_after).filter(|entry| rights.sees_entry(&state, entry)).cloned();
            Search::new(request.browse.as_ref())?.page(
                matching,
                |entry, text| text.add_entry(entry),
                |entry| entry_bytes(entry),
                |entry| entries::page_token(entry),
            )
        } else {
            let found = state.entries.get(&request.entry_id).filter(|entry| rights.sees_entry(&state, entry));
            (vec![entries::find(&request.entry_id, found.cloned())?], String::new())
        };
        drop(state);
        reply(v1::ListEntriesResponse {
            entries: found.iter().map(|entry| (&**entry).into()).collect(),
            next_page_token,
        })
    }
}
