//! Files and HTTPS hooks that get a cluster's JWKS at each change.

use std::{collections::HashMap, fs, path::Path, sync::Arc, time::Duration};

use anyhow::{Context as _, ensure};
use bonafide_proto::{backoff::backoff, convert::Invalid, v1::KsaAddTargetRequest};
use bonafide_runtime::files;
use reqwest::{Method, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_blocking};
use tonic::Status;

use super::Cluster;
use crate::{
    Context,
    federation::https_url,
    log::{Actor, SERVER_ACTOR},
    replicas::Lease,
};

const MAX_TARGETS: usize = 16;
const MAX_PATH_BYTES: usize = 2048;
const MAX_ROOTS_BYTES: usize = 64 << 10;
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// How often the lease is looked at.
const TICK: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// An absolute path or an https URL, whose query may be a secret.
    destination: String,
    /// In PEM. Empty for the system's.
    roots: String,
    put: bool,
    /// Tells it from an earlier target of the same name.
    added_at: u64,
    /// Of the keys that it last took.
    pub keys_revision: u64,
    pub keys_taken_at: i64,
    pub error: String,
    /// As for a signer.
    #[serde(default)]
    pub is_passed_over: bool,
}

/// The server may write to more files than an administrator may, such as its own store and key.
fn check_replaceable(path: &Path) -> anyhow::Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    let is_key_set = |bytes: Vec<u8>| {
        let json = serde_json::from_slice::<serde_json::Value>(&bytes);
        json.is_ok_and(|json| json["keys"].as_array().is_some_and(|keys| keys.iter().all(|key| key["kty"].is_string())))
    };
    ensure!(found.is_file() && is_key_set(files::read(path)?), "{} is there already, and is no JWKS", path.display());
    Ok(())
}

impl Target {
    /// Safe to show.
    pub fn name(&self) -> String {
        let secret = self.destination.split_once('?').filter(|_| !self.is_file());
        secret.map_or(&*self.destination, |(name, _)| name).into()
    }

    fn is_file(&self) -> bool {
        self.destination.starts_with('/')
    }

    fn new(request: KsaAddTargetRequest) -> Result<Self, Invalid> {
        let KsaAddTargetRequest { destination, roots, put, .. } = request;
        let roots = bonafide_core::pem::encode("CERTIFICATE", roots);
        let target = Self { destination, roots, put, ..Self::default() };
        if !target.is_file() {
            https_url(&target.destination)?;
        } else if target.destination.len() > MAX_PATH_BYTES || put || !target.roots.is_empty() {
            return Err(Invalid::new(
                "target",
                format!("a file has a path of up to {MAX_PATH_BYTES} bytes, and no more"),
            ));
        }
        if target.roots.len() > MAX_ROOTS_BYTES {
            return Err(Invalid::new("target", format!("its roots are at most {} KiB", MAX_ROOTS_BYTES >> 10)));
        }
        Ok(target)
    }

    async fn deliver(&self, context: &Context, jwks: String) -> anyhow::Result<()> {
        if self.is_file() {
            let path = self.destination.clone();
            let write = move || {
                check_replaceable(path.as_ref())?;
                files::write_with_mode(path.as_ref(), jwks.as_bytes(), 0o644)
            };
            return spawn_blocking(write).await?;
        }
        let roots = Some(self.roots.as_bytes()).filter(|roots| !roots.is_empty());
        let client = bonafide_web::client_as(context.own_svid.source(), roots)?.https_only(true).build()?;
        let request = client.request(if self.put { Method::PUT } else { Method::POST }, &self.destination);
        let answer = request.header(CONTENT_TYPE, "application/json").body(jwks).send().await;
        let status = answer.map_err(reqwest::Error::without_url).context("can't reach it")?.status();
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}

impl Cluster {
    /// An empty set is never sent: it would make a verifier refuse a cluster that is about to be adopted.
    pub fn is_delivered(&self, target: &Target) -> bool {
        target.keys_revision >= self.keys_revision || !self.has_jwks()
    }
}

impl Context {
    pub async fn add_target(&self, actor: Actor, request: KsaAddTargetRequest) -> Result<(), Status> {
        let (name, mut target) = (request.cluster.clone(), Target::new(request)?);
        if target.is_file() {
            let (path, data_dir) = (target.destination.clone(), self.settings.data_dir.clone());
            let check = move || {
                let directory = Path::new(&path).parent().and_then(|parent| parent.canonicalize().ok());
                let directory = directory.context("its directory is not there, on the server")?;
                ensure!(!directory.starts_with(data_dir.canonicalize()?), "it lies in the server's data directory");
                check_replaceable(path.as_ref())
            };
            let checked =
                spawn_blocking(check).await.map_err(|_| Status::unavailable("the server is shutting down"))?;
            checked.map_err(|error| Invalid::new("target", format!("{error:#}")))?;
        }
        self.change_cluster(actor, &name, move |cluster, write, state| {
            let has_it = |one: &Cluster| one.targets.iter().any(|known| known.destination == target.destination);
            // Each would overwrite the other's keys.
            if let Some(other) = state.clusters.by_name.values().find(|one| one.name != cluster.name && has_it(one)) {
                return Err(Status::already_exists(format!("that is a target of the cluster {}", other.name)));
            }
            cluster.targets.retain(|known| known.name() != target.name());
            if cluster.targets.len() >= MAX_TARGETS {
                return Err(Status::resource_exhausted(format!("a cluster has at most {MAX_TARGETS} targets")));
            }
            write.audit("ksa.target.add", &cluster.name, target.name().into());
            target.added_at = write.revision;
            cluster.targets.push(target);
            Ok(())
        })
        .await
    }

    pub async fn remove_target(&self, actor: Actor, cluster: &str, name: String) -> Result<(), Status> {
        self.change_cluster(actor, cluster, move |cluster, write, _| {
            let found = cluster.targets.iter().position(|one| one.name() == name || one.destination == name);
            let target =
                cluster.targets.remove(found.ok_or_else(|| Status::not_found("the cluster has no such target"))?);
            write.audit("ksa.target.remove", &cluster.name, target.name().into());
            Ok(())
        })
        .await
    }

    /// Gives each target a task of its own, so that a slow one delays no other.
    pub async fn keep_targets(self: Arc<Self>) {
        let mut changes = self.log.state().clusters.changes();
        let mut tasks = HashMap::<u64, JoinHandle<()>>::new();
        loop {
            let mut wanted = HashMap::new();
            for cluster in self.log.state().clusters.by_name.values() {
                wanted.extend(cluster.targets.iter().map(|target| (target.added_at, cluster.name.clone())));
            }
            let has_targets = !wanted.is_empty();
            if !self.holds(Lease::Rotate) {
                wanted.clear();
            }
            tasks.extract_if(|added_at, _| !wanted.contains_key(added_at)).for_each(|(_, task)| task.abort());
            for (added_at, name) in wanted {
                tasks.entry(added_at).or_insert_with(|| tokio::spawn(self.clone().keep_target(name, added_at)));
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = tokio::time::sleep(TICK), if has_targets => {}
            }
        }
    }

    /// It begins with a delivery in any case, since a file may have been written on another replica.
    async fn keep_target(self: Arc<Self>, name: String, added_at: u64) {
        let mut changes = self.log.state().clusters.changes();
        let (mut sent, mut failures) = (0, 0u32);
        loop {
            let cluster = self.log.state().clusters.by_name.get(&*name).cloned();
            let due = cluster.as_ref().filter(|cluster| cluster.keys_revision != sent && cluster.has_jwks());
            let Some((cluster, target)) =
                due.and_then(|cluster| Some((cluster, cluster.targets.iter().find(|one| one.added_at == added_at)?)))
            else {
                let _the_state_holds_the_sender = changes.changed().await;
                continue;
            };
            let (outcome, keys_revision) = (target.deliver(&self, cluster.jwks()).await, cluster.keys_revision);
            let error = outcome.err().map(|error| bonafide_web::excerpt(&format!("{error:#}")));
            if let Some(error) = error.as_ref().filter(|error| **error != target.error) {
                tracing::warn!(cluster = name, target = target.name(), error, "can't publish a cluster's keys");
            }
            let is_delivered = error.is_none();
            let noted = self.change_cluster(SERVER_ACTOR, &name, move |cluster, write, _| {
                if let Some(target) = cluster.targets.iter_mut().find(|one| one.added_at == added_at) {
                    if is_delivered && target.keys_revision != keys_revision {
                        (target.keys_revision, target.keys_taken_at) = (keys_revision, write.now.unix());
                    }
                    target.error = error.unwrap_or_default();
                }
                Ok(())
            });
            if noted.await.is_ok() && is_delivered {
                (sent, failures) = (keys_revision, 0);
            } else {
                tokio::time::sleep(backoff(failures, LONGEST_BACKOFF)).await;
                failures = failures.saturating_add(1);
            }
        }
    }
}
