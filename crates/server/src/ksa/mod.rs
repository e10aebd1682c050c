//! The keys of Kubernetes clusters' service-account tokens. Signers make and keep them; the server only coordinates
//! their versions and public halves.

mod cluster;
mod oidc;
mod report;
mod rotate;
mod status;
mod targets;

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

use bonafide_core::{SpiffeId, key::Fingerprint};
use bonafide_proto::{
    convert::Invalid,
    ksa::{ALGORITHMS, check_name},
    v1,
};
pub use cluster::{Cluster, Renewals, Survey};
pub use status::register_gauges;
pub use targets::Target;
use tokio::sync::watch;
use tonic::Status;

use crate::{
    Context,
    federation::https_url,
    log::{Actor, Write},
    nodes,
    rotation::{locks, moment},
    state::{JoinToken, Node, Record, State, Stored},
};

/// A signer's node ID goes on with `CLUSTER/SIGNER`.
const SIGNER_PATH: &str = "/spire/agent/ksa_signer/";
const MAX_CLUSTERS: usize = 1000;

type Records<T> = BTreeMap<Arc<str>, Arc<T>>;

/// The clusters' part of the state. Surveys and renewals have keys that begin with `CLUSTER/`.
#[derive(Default)]
pub struct Clusters {
    pub by_name: Records<Cluster>,
    pub surveys: Records<Survey>,
    pub renewals: Records<Renewals>,
    changes: watch::Sender<()>,
}

impl Clusters {
    pub fn apply(&mut self, kind: u8, key: Arc<str>, record: Option<&Record>) {
        fn set<T: Stored>(records: &mut Records<T>, key: Arc<str>, record: Option<&Record>) {
            match record.and_then(T::from_record) {
                Some(value) => records.insert(key, value.clone()),
                None => records.remove(&key),
            };
        }
        match kind {
            Cluster::KIND => set(&mut self.by_name, key, record),
            Survey::KIND => set(&mut self.surveys, key, record),
            _ => set(&mut self.renewals, key, record),
        }
        self.changes.send_replace(());
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn get(&self, name: &str) -> Result<&Arc<Cluster>, Status> {
        let unknown =
            || Status::not_found(format!("no cluster is named {name:?}; `bonafide ksa invite` registers one"));
        self.by_name.get(name).ok_or_else(unknown)
    }

    /// A cluster's renewals that were written after `revision`, oldest first.
    pub fn renewals_after<'a>(&'a self, name: &'a str, revision: u64) -> impl Iterator<Item = &'a Arc<Renewals>> {
        let after = Renewals::key_of(name, revision);
        let later = self.renewals.range::<str, _>((Bound::Excluded(&*after), Bound::Unbounded));
        later.map(|(_, renewals)| renewals).take_while(move |renewals| renewals.cluster == name)
    }
}

/// The cluster that a node signs for, and its ID there. Only `ksa invite` makes a token for such a node.
pub fn signer_of(node: &Node) -> Result<(&str, &str), Status> {
    let place = node.id.path().strip_prefix(SIGNER_PATH).and_then(|rest| rest.split_once('/'));
    place.filter(|_| node.attestation_type == "join_token").ok_or_else(|| {
        Status::permission_denied("this node is no token signer: that takes an invite from `bonafide ksa invite`")
    })
}

fn signer_node(state: &State, cluster: &str, signer: &str) -> Result<SpiffeId, Status> {
    SpiffeId::from_parts(state.domain.as_str(), &format!("{SIGNER_PATH}{cluster}/{signer}"))
        .map_err(|error| Invalid::new("cluster", error).into())
}

fn set_algorithm(cluster: &mut Cluster, algorithm: &str) -> Result<(), Status> {
    if ALGORITHMS.contains(&algorithm) {
        cluster.algorithm = algorithm.into();
    } else if !algorithm.is_empty() {
        return Err(Invalid::new("algorithm", format!("it is {}", ALGORITHMS.join(" or "))).into());
    }
    Ok(())
}

fn forget_renewals(write: &mut Write<'_>, state: &State, name: &str) {
    state.clusters.renewals_after(name, 0).for_each(|renewals| write.delete::<Renewals>(&renewals.key()));
}

impl Context {
    /// Every change to a cluster goes through here, so that what follows from it is never forgotten.
    async fn change_cluster(
        &self,
        actor: impl Into<Actor>,
        name: &str,
        change: impl FnOnce(&mut Cluster, &mut Write<'_>, &State) -> Result<(), Status> + Send + 'static,
    ) -> Result<(), Status> {
        let name = name.to_owned();
        let make = move |write: &mut Write<'_>, state: &State| {
            let before = state.clusters.get(&name)?;
            let mut cluster = (**before).clone();
            change(&mut cluster, write, state)?;
            cluster.settle(before, write.revision);
            if cluster != **before {
                write.put(Cluster { revision: write.revision, ..cluster });
            }
            Ok(())
        };
        self.log.write_alone(actor, make).await
    }

    pub async fn invite_signer(&self, actor: Actor, request: v1::KsaInviteRequest) -> Result<v1::KsaInvite, Status> {
        let name = check_name(&request.cluster).map_err(|why| Invalid::new("cluster", why))?;
        if !request.issuer.is_empty() && https_url(&request.issuer)?.query().is_some() {
            return Err(Invalid::new("issuer", "it must hold no query").into());
        }
        let (token, invite) = self.invite_with_token(&request.address)?;
        let (hash, signer) = (Fingerprint::of(token.as_bytes()), hex::encode(crate::random::<8>()?));
        let make = move |write: &mut Write<'_>, state: &State| {
            let known = state.clusters.by_name.get(&*name);
            if known.is_none() && state.clusters.by_name.len() >= MAX_CLUSTERS {
                return Err(Status::resource_exhausted(format!("a server keeps at most {MAX_CLUSTERS} clusters")));
            }
            let mut cluster = known.map_or_else(|| Cluster::new(name.clone(), moment(write)), |one| (**one).clone());
            set_algorithm(&mut cluster, &request.algorithm)?;
            cluster.issuer = Some(request.issuer).filter(|issuer| !issuer.is_empty()).or(cluster.issuer);
            let node_id = signer_node(state, &name, &signer)?;
            let detail = serde_json::json!({ "issuer": cluster.issuer, "algorithm": cluster.algorithm });
            write.audit("ksa.invite", &node_id, detail.to_string().into());
            write.put(Cluster { revision: write.revision, ..cluster });
            Ok(write.put(JoinToken {
                hash,
                node_id,
                expires_at: write.now.unix() + i64::from(request.ttl),
                replaces: false,
            }))
        };
        let record = self.log.write_alone(actor, make).await?;
        Ok(v1::KsaInvite { line: invite.reveal(), node_id: record.node_id.to_string(), expires_at: record.expires_at })
    }

    /// Its public keys stay until their version retires, so the tokens that it signed go on working.
    pub async fn remove_signer(&self, actor: Actor, cluster: &str, name: String) -> Result<(), Status> {
        self.change_cluster(actor, cluster, move |cluster, write, state| {
            let mut named = cluster.signers.iter().filter(|(id, signer)| **id == name || signer.name == name);
            let (id, signer) = match (named.next(), named.next()) {
                (Some((id, signer)), None) => (id.clone(), signer.clone()),
                (None, _) => return Err(Status::not_found(format!("the cluster has no signer {name:?}"))),
                _ => return Err(Status::failed_precondition("several signers have that name; give the ID of one")),
            };
            cluster.signers.remove(&id);
            // Its record of tokens goes with it.
            if signer.in_use_since != 0 {
                cluster.note_unrecorded(write.now.unix(), write.revision);
                // Unless an emergency has withdrawn the key that signed them.
                if cluster.ring.published().contains(&signer.signing_version) {
                    cluster.lost_until = cluster.lost_until.max(signer.latest_expiry);
                }
            }
            write.delete::<Survey>(&Survey::key_of(&cluster.name, &id));
            let node = signer_node(state, &cluster.name, &id)?;
            if nodes::listed(state, &node).is_ok() {
                nodes::evict(write, state, &node)?;
            }
            write.audit("ksa.signer.remove", node, signer.name.into());
            Ok(())
        })
        .await
    }

    pub async fn remove_cluster(&self, actor: Actor, name: String) -> Result<(), Status> {
        let make = move |write: &mut Write<'_>, state: &State| {
            let cluster = state.clusters.get(&name)?;
            if !cluster.signers.is_empty() {
                return Err(Status::failed_precondition("the cluster has signers; `ksa remove-signer` them first"));
            }
            // Neither an open invite nor a node that never reported may get into a later cluster of this name.
            let prefix = format!("{SIGNER_PATH}{name}/");
            for (key, _) in state.tokens.iter().filter(|(_, token)| token.node_id.path().starts_with(&prefix)) {
                write.delete::<JoinToken>(key);
            }
            for node in state.nodes.listed("").filter(|node| node.id.path().starts_with(&prefix)) {
                nodes::evict(write, state, &node.id)?;
            }
            forget_renewals(write, state, &name);
            locks::release(write, &cluster.lock().id);
            write.delete::<Cluster>(&name);
            write.audit("ksa.cluster.remove", &name, Vec::new());
            Ok(())
        };
        self.log.write_alone(actor, make).await
    }
}
