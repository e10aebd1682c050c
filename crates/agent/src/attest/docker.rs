//! The `docker` attestor: what Docker or Podman says of the container that a process is in.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use bonafide_core::Selector;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, StatusCode, client::conn::http1};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::net::UnixStream;

use super::cgroup::{self, Container};
use crate::linux::Process;

const USUAL_SOCKETS: [&str; 2] = ["/var/run/docker.sock", "/run/podman/podman.sock"];
const MAX_ANSWER_BYTES: usize = 4 << 20;

pub struct Docker {
    /// `None` for whichever of the usual ones exist.
    sockets: Option<Vec<PathBuf>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Inspected {
    id: String,
    /// The digest of the image's configuration, or in containerd's image store of its index or manifest.
    image: String,
    state: State,
    config: Config,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    pid: i32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    /// As it was named when the container was made.
    image: String,
    labels: Option<BTreeMap<String, String>>,
    env: Option<Vec<String>>,
}

impl Inspected {
    pub(crate) fn selectors(self) -> Vec<Selector> {
        let Config { image, labels, env } = self.config;
        let digest = self.image.trim_start_matches("sha256:");
        let values = [format!("image_id:{image}"), format!("image_config_digest:sha256:{digest}")]
            .into_iter()
            .chain(labels.into_iter().flatten().map(|(key, value)| format!("label:{key}:{value}")))
            .chain(env.into_iter().flatten().map(|variable| format!("env:{variable}")));
        // No entry can hold one that is too long.
        values.filter_map(|value| Selector::new("docker", &value).ok()).collect()
    }
}

impl Docker {
    pub fn new(sockets: Option<Vec<PathBuf>>) -> Self {
        Self { sockets }
    }

    pub async fn selectors(&self, process: &Process) -> io::Result<Vec<Selector>> {
        let Some(container) = cgroup::container_of(process)? else { return Ok(Vec::new()) };
        let usual = || USUAL_SOCKETS.iter().map(PathBuf::from).filter(|path| path.exists()).collect();
        let sockets = self.sockets.clone().unwrap_or_else(usual);
        let mut failure =
            sockets.is_empty().then(|| "there is no socket of Docker or Podman; set --docker-socket".into());
        for socket in &sockets {
            match inspect(socket, &container).await {
                Ok(Some(inspected)) => return confirm(inspected, &container),
                Ok(None) => {}
                Err(error) => failure = Some(format!("{}: {error}", socket.display())),
            }
        }
        // Pods are usually run by something else.
        let applies = container.pod_uid.is_none() || !sockets.is_empty();
        failure.filter(|_| applies).map_or(Ok(Vec::new()), |failure: String| Err(io::Error::other(failure)))
    }
}

/// A unit with cgroups of its own can name one after any container, so there the container must really be.
fn confirm(inspected: Inspected, container: &Container) -> io::Result<Vec<Selector>> {
    if container.delegate.is_some() {
        let real = Process::open(inspected.state.pid).and_then(|first| cgroup::container_of(&first));
        if real.ok().flatten().as_ref() != Some(container) {
            return Err(io::Error::other("its cgroup is named after a container that does not run there"));
        }
    }
    Ok(inspected.selectors())
}

/// `None` if the container is not this daemon's.
async fn inspect(socket: &Path, container: &Container) -> io::Result<Option<Inspected>> {
    let stream = UnixStream::connect(socket).await?;
    // A rootless daemon speaks only for its own user's containers.
    let uid = stream.peer_cred()?.uid();
    if uid != 0 && container.delegate != Some(format!("user@{uid}.service")) {
        return Ok(None);
    }
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    let ask = async move {
        // Without a version in the path, each daemon answers in its newest.
        let request = Request::get(format!("/containers/{}/json", container.id)).header("host", "docker");
        let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
        let (head, body) = sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(io::Error::other)?;
        io::Result::Ok((head.status, body.to_bytes()))
    };
    match tokio::join!(ask, connection).0? {
        (StatusCode::OK, body) => {
            // serde's own message may quote the container's environment.
            let inspected = serde_json::from_slice::<Inspected>(&body);
            let inspected = inspected.map_err(|_| io::Error::other("its answer is not a container's description"))?;
            // The daemon would also find a container that has this ID as its name.
            Ok(Some(inspected).filter(|inspected| inspected.id == container.id))
        }
        (StatusCode::NOT_FOUND, _) => Ok(None),
        (status, _) => Err(io::Error::other(format!("it answered {status}"))),
    }
}
