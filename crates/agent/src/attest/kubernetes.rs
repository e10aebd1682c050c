//! The `k8s` attestor, with SPIRE's selectors. The kernel names a pod and a container, and the kubelet describes them.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use bonafide_core::{Selector, pem};
use bonafide_kubernetes::Kubelet;
use bonafide_proto::invite::is_host_and_port;
use bonafide_runtime::{config::Usage, files, fill_from};
use serde::Deserialize;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{Caller, cgroup};

const PORT: u16 = 10250;
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// How long one list of pods answers for the containers that are in it.
const LIST_HOLDS: Duration = Duration::from_millis(500);
/// The shortest rest that the kubelet gets between two lists.
const REST: Duration = Duration::from_millis(10);
const LIST_PATIENCE: Duration = Duration::from_secs(4);
/// A container runs for a second or two before the kubelet lists it.
const UNLISTED_PATIENCE: Duration = Duration::from_secs(5);

/// The `[kubelet]` table of a configuration file, and its flags.
#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KubeletOptions {
    /// Attest pods through this node's kubelet [default port: 10250]
    #[arg(id = "kubelet", long = "kubelet", value_name = "HOST[:PORT]")]
    pub address: Option<String>,
    /// The name in the kubelet's certificate, which is usually the node's [default: HOST]
    #[arg(id = "kubelet_name", long = "kubelet-name", value_name = "NAME")]
    pub name: Option<String>,
    /// PEM roots of the kubelet's certificate [default: the cluster's CA, from the pod's service account]
    #[arg(id = "kubelet_ca", long = "kubelet-ca", value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// A token that may get nodes/pods [default: the pod's service account's]
    #[arg(id = "kubelet_token", long = "kubelet-token", value_name = "FILE")]
    pub token: Option<PathBuf>,
}

impl KubeletOptions {
    pub fn or(mut self, file: Self) -> Self {
        fill_from!(self, file: address, name, ca, token);
        self
    }
}

fn with_port(address: &str) -> Result<String, Usage> {
    let with_default =
        address.parse().map_or(format!("{address}:{PORT}"), |ip: IpAddr| SocketAddr::new(ip, PORT).to_string());
    let usable = [address.to_owned(), with_default].into_iter().find(|one| is_host_and_port(one));
    usable.ok_or_else(|| Usage("--kubelet reads HOST or HOST:PORT".into()))
}

pub struct Kubernetes {
    kubelet: Kubelet,
    token: PathBuf,
    /// Whoever holds it asks the kubelet, and those who wait share the answer.
    latest: Mutex<Option<Arc<Listing>>>,
}

struct Listing {
    began: Instant,
    ended: Instant,
    /// By UID.
    pods: Result<HashMap<String, Pod>, String>,
}

impl Kubernetes {
    /// `None` without a kubelet's address.
    pub fn new(KubeletOptions { address, name, ca, token }: &KubeletOptions) -> anyhow::Result<Option<Self>> {
        let Some(address) = address else {
            if name.is_some() || ca.is_some() || token.is_some() {
                bail!(Usage("--kubelet-name, --kubelet-ca and --kubelet-token need --kubelet".into()));
            }
            return Ok(None);
        };
        let address = with_port(address)?;
        let or_mounted =
            |given: &Option<PathBuf>, file| given.clone().unwrap_or([SERVICE_ACCOUNT, file].iter().collect());
        let (ca, token) = (or_mounted(ca, "ca.crt"), or_mounted(token, "token"));
        pem::certificates(&files::read(&ca).context("--kubelet-ca")?).with_context(|| ca.display().to_string())?;
        files::read_token(&token).context("--kubelet-token")?;
        let kubelet = Kubelet::new(&address, name.as_deref(), &ca).context("can't set up the kubelet's client")?;
        Ok(Some(Self { kubelet, token, latest: Mutex::new(None) }))
    }

    pub async fn selectors(&self, caller: &Caller) -> io::Result<Vec<Selector>> {
        let Some(cgroup::Container { id, pod_uid: Some(uid), delegate }) = cgroup::container_of(&caller.process)?
        else {
            return Ok(Vec::new());
        };
        if let Some(unit) = delegate {
            return Err(io::Error::other(format!("its cgroup is below {unit:?}, which could have made the name up")));
        }
        let start = Instant::now();
        let mut listing = self.listing(|held| held.pods.is_ok() && held.began.elapsed() < LIST_HOLDS).await;
        loop {
            let pods = listing.pods.as_ref().map_err(|problem| io::Error::other(problem.clone()))?;
            if let Some(found) = pods.get(&uid).and_then(|pod| pod.selectors(&id)) {
                return Ok(found);
            }
            if start.elapsed() > UNLISTED_PATIENCE {
                return Err(io::Error::other("the kubelet does not list its container in its pod"));
            }
            sleep(start.elapsed() / 100).await;
            let seen = listing.began;
            listing = self.listing(|held| held.began > seen).await;
        }
    }

    /// The latest list if it will do, or came while we waited for our turn. Otherwise a new one.
    async fn listing(&self, will_do: impl Fn(&Listing) -> bool) -> Arc<Listing> {
        let asked = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some(held) = &*latest {
            if will_do(held) || held.ended > asked {
                return held.clone();
            }
            // However many callers wait, the kubelet spends at most half of its time on us.
            sleep_until(held.ended + (held.ended - held.began).clamp(REST, LIST_HOLDS)).await;
        }
        let began = Instant::now();
        let list = async { self.kubelet.pods::<Pod>(&files::read_token(&self.token)?).await };
        let pods = match timeout(LIST_PATIENCE, list).await {
            Ok(Ok(pods)) => Ok(pods.into_iter().map(|pod| (pod.metadata.uid.clone(), pod)).collect()),
            Ok(Err(error)) => Err(format!("can't ask the kubelet: {error:#}")),
            Err(_) => Err("the kubelet is too slow".into()),
        };
        match (&pods, latest.as_ref().and_then(|held| held.pods.as_ref().err())) {
            (Err(problem), before) if Some(problem) != before => {
                tracing::warn!(reason = problem.as_str(), "pods can't be attested");
            }
            (Ok(_), Some(_)) => tracing::info!("the kubelet answers again"),
            _ => {}
        }
        latest.insert(Arc::new(Listing { began, ended: Instant::now(), pods })).clone()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Pod {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    labels: BTreeMap<String, String>,
    owner_references: Vec<OwnerReference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnerReference {
    kind: String,
    name: String,
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    service_account_name: String,
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    container_statuses: Vec<Container>,
    init_container_statuses: Vec<Container>,
    ephemeral_container_statuses: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    image: String,
    /// With the digest.
    #[serde(rename = "imageID")]
    image_id: String,
    /// `RUNTIME://ID`.
    #[serde(rename = "containerID")]
    container_id: String,
}

impl Container {
    fn images(&self, selector: &str) -> impl Iterator<Item = String> {
        [&self.image, &self.image_id]
            .into_iter()
            .filter(|one| !one.is_empty())
            .map(move |one| format!("{selector}:{one}"))
    }
}

impl Pod {
    /// `None` if it has no such container.
    pub(crate) fn selectors(&self, container_id: &str) -> Option<Vec<Selector>> {
        let Self { metadata, spec, status } = self;
        let is_it = |one: &&Container| one.container_id.split_once("://").is_some_and(|(_, id)| id == container_id);
        // Leave to debug a pod is not leave to speak as it.
        if status.ephemeral_container_statuses.iter().any(|one| is_it(&one)) {
            return Some(Vec::new());
        }
        let container = status.container_statuses.iter().chain(&status.init_container_statuses).find(is_it)?;
        let mut values = vec![
            format!("ns:{}", metadata.namespace),
            format!("sa:{}", spec.service_account_name),
            format!("node-name:{}", spec.node_name),
            format!("pod-uid:{}", metadata.uid),
            format!("pod-name:{}", metadata.name),
            format!("pod-image-count:{}", status.container_statuses.len()),
            format!("pod-init-image-count:{}", status.init_container_statuses.len()),
            format!("container-name:{}", container.name),
        ];
        values.extend(container.images("container-image"));
        values.extend(status.container_statuses.iter().flat_map(|one| one.images("pod-image")));
        values.extend(status.init_container_statuses.iter().flat_map(|one| one.images("pod-init-image")));
        values.extend(metadata.labels.iter().map(|(key, value)| format!("pod-label:{key}:{value}")));
        for OwnerReference { kind, name, uid } in &metadata.owner_references {
            values.extend([format!("pod-owner:{kind}:{name}"), format!("pod-owner-uid:{kind}:{uid}")]);
        }
        // A value that is too long for a selector is one that no entry can ask for.
        Some(values.iter().filter_map(|value| Selector::new("k8s", value).ok()).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_container_gets_its_own_selectors_and_a_debugger_gets_none() {
        let container = |name: &str| json!([{"name": name, "image": format!("r:5000/{name}"), "containerID": format!("cri-o://{name}")}]);
        let status = json!({
            "containerStatuses": container("app"),
            "initContainerStatuses": container("init"),
            "ephemeralContainerStatuses": container("debug"),
        });
        let pod: Pod = serde_json::from_value(json!({"status": status})).unwrap();
        let has = |id, text: &str| pod.selectors(id).unwrap().contains(&text.parse().unwrap());
        assert!(has("app", "k8s:container-image:r:5000/app") && has("app", "k8s:pod-init-image:r:5000/init"));
        assert!(has("init", "k8s:container-name:init") && !has("init", "k8s:container-image:r:5000/app"));
        assert_eq!((pod.selectors("debug"), pod.selectors("other"), pod.selectors("")), (Some(vec![]), None, None));
    }

    #[test]
    fn the_port_may_be_left_out() {
        let read = ["n1", "n1:1", "10.0.0.1", "fd00::1", "[fd00::1]:1"].map(|address| with_port(address).unwrap());
        assert_eq!(read, ["n1:10250", "n1:1", "10.0.0.1:10250", "[fd00::1]:10250", "[fd00::1]:1"]);
        assert!(with_port("https://n1").is_err());
    }
}
