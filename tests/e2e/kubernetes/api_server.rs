//! An API server that holds what a test puts there, and that can fail in ways which a real one won't on request.

use std::{
    collections::BTreeMap,
    fs, io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bonafide_core::pem;
use bonafide_testkit::*;
use bonafide_tls::{IdentitySource, PrivateKey, server_config};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout_at},
};
use tokio_rustls::{TlsAcceptor, rustls::server::NoClientAuth};

use crate::{
    federation::stand_in::Keys,
    simulated::{Make, Remote},
};

const PAGE: usize = 2;

#[derive(Default)]
struct World {
    /// Each change: its collection, its type and the object. Its version is its place, from 1.
    history: Vec<(&'static str, &'static str, Value)>,
    /// A watch can't start from before this version.
    compacted: usize,
    is_down: bool,
    /// The names of the objects that were patched. A patch changes nothing.
    patched: std::sync::Mutex<Vec<String>>,
    /// It turns away each list of pods at its second page, and the watch that follows, for a second.
    is_busy: bool,
    /// When it last did so, by whether it was a watch.
    turned_away: std::sync::Mutex<BTreeMap<bool, Instant>>,
    came_early: AtomicBool,
}

impl World {
    fn turns_away(&self, is_watch: bool, is_first_page: bool) -> bool {
        let mut turned_away = self.turned_away.lock().unwrap();
        if is_first_page {
            turned_away.clear();
            return false;
        }
        let is_waited_for = turned_away.get(&is_watch).map(|at| at.elapsed() >= Duration::from_secs(1));
        self.came_early.fetch_or(is_waited_for == Some(false), Relaxed);
        turned_away.entry(is_watch).or_insert_with(Instant::now);
        is_waited_for != Some(true)
    }

    fn objects(&self, collection: &str) -> BTreeMap<&str, &Value> {
        let mut objects = BTreeMap::new();
        for (_, kind, object) in self.history.iter().filter(|change| change.0 == collection) {
            let name = object["metadata"]["name"].as_str().unwrap();
            if *kind == "DELETED" {
                objects.remove(name)
            } else {
                objects.insert(name, object)
            };
        }
        objects
    }
}

/// It starts with the nodes n1 and n2, and an agent's pod on each.
pub struct ApiServer {
    world: watch::Sender<World>,
    directory: TempDir,
    _serving: JoinSet<()>,
}

pub fn node(name: &str, uid: &str) -> Value {
    json!({"metadata": {"name": name, "uid": uid, "labels": {"zone": "z1", "secret": "no"}}})
}

/// Its UID is its name.
pub fn pod(name: &str, node: &str, namespace: &str, account: &str) -> Value {
    json!({
        "metadata": {"name": name, "uid": name, "namespace": namespace},
        "spec": {"nodeName": node, "serviceAccountName": account},
        "status": {"phase": "Running", "hostIP": "192.0.2.1"},
    })
}

/// What TokenReview says of the token of the agent on `node`. To this server, that text is the token itself.
pub fn review(node: &str) -> Value {
    let bound = |what| format!("authentication.kubernetes.io/{what}");
    let pod = [format!("agent-{node}")];
    let extra = json!({bound("pod-name"): pod, bound("pod-uid"): pod, bound("node-uid"): [format!("uid-{node}")]});
    let user = json!({"username": "system:serviceaccount:system:agent", "extra": extra});
    json!({"authenticated": true, "audiences": ["spire-server"], "user": user})
}

/// A connection that has become that node's own.
pub async fn attest(server: &Server, cluster: &str, review: &Value) -> Result<Remote, tonic::Status> {
    let (remote, key) = (Remote::connect(server, None).await, PrivateKey::generate().unwrap());
    let payload = json!({"cluster": cluster, "token": review.to_string()}).to_string();
    remote.attest(Make::Bonafide, &key, ("k8s_psat", payload.as_bytes()), |_| panic!("there is no challenge")).await?;
    Ok(remote)
}

impl ApiServer {
    pub async fn start() -> Self {
        let (keys, listener) = (Keys::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (chain, key) = keys.server_files(None);
        let key = PrivateKey::from_pkcs8(pem::private_key(key.as_bytes()).unwrap().secret_der()).unwrap();
        let identity = key.identity(pem::certificates(chain.as_bytes()).unwrap()).unwrap();
        let mut tls = server_config(Arc::new(NoClientAuth), IdentitySource::fixed(Some(identity)), true).unwrap();
        tls.alpn_protocols.clear();

        let (world, directory, mut serving) = (watch::Sender::default(), temp_dir(), JoinSet::new());
        let cluster =
            json!({"server": format!("https://{}", listener.local_addr().unwrap()), "certificate-authority": "ca"});
        let kubeconfig = json!({
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": "s3cret"}}],
        });
        fs::write(directory.path().join("ca"), keys.root_pem()).unwrap();
        fs::write(directory.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        let (acceptor, view) = (TlsAcceptor::from(Arc::new(tls)), world.subscribe());
        serving.spawn(async move {
            let mut calls = JoinSet::new();
            loop {
                calls.spawn(answer(acceptor.clone(), listener.accept().await.unwrap().0, view.clone()));
            }
        });
        let api = Self { world, directory, _serving: serving };
        for name in ["n1", "n2"] {
            api.put("nodes", node(name, &format!("uid-{name}")));
            api.put("pods", pod(&format!("agent-{name}"), name, "system", "agent"));
        }
        api
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A configuration file with this cluster as `k1`, and `more` in its table.
    pub fn config(&self, more: &str) -> String {
        let (path, kubeconfig) = (self.file("server.toml"), self.file("kubeconfig"));
        let accounts = "service_account_allow_list = ['system:agent']";
        fs::write(&path, format!("[attestors.k8s_psat.k1]\nkube_config_file = {kubeconfig:?}\n{accounts}\n{more}"))
            .unwrap();
        format!("--config {}", path.display())
    }

    /// A real agent on n1.
    pub async fn agent(&self, server: &Server) -> Agent {
        fs::write(self.file("token"), format!("{}\r\n", review("n1"))).unwrap();
        let invite = server.admin("node invite --no-token").ok().await;
        let flags = format!("--node-attestor k8s_psat --k8s-cluster k1 --k8s-token {}", self.file("token").display());
        Agent::join(&invite, flags).await
    }

    fn record(&self, collection: &'static str, kind: &'static str, mut object: Value) {
        self.world.send_modify(|world| {
            object["metadata"]["resourceVersion"] = (world.history.len() + 1).to_string().into();
            world.history.push((collection, kind, object));
        });
    }

    pub fn put(&self, collection: &'static str, object: Value) {
        self.record(collection, "MODIFIED", object);
    }

    pub fn delete(&self, collection: &'static str, name: &str) {
        let object = self.world.borrow().objects(collection)[name].clone();
        self.record(collection, "DELETED", object);
    }

    pub fn was_patched(&self, name: &str) -> bool {
        self.world.borrow().patched.lock().unwrap().iter().any(|patched| patched == name)
    }

    pub fn be_busy(&self) {
        self.world.send_modify(|world| world.is_busy = true);
    }

    pub fn was_asked_early(&self) -> bool {
        self.world.borrow().came_early.load(Relaxed)
    }

    pub fn stop(&self) {
        self.world.send_modify(|world| world.is_down = true);
    }

    /// It no longer has the changes from while it was down.
    pub fn resume(&self) {
        self.world.send_modify(|world| (world.is_down, world.compacted) = (false, world.history.len()));
    }
}

fn failure(code: u16) -> Value {
    let reason = if code == 404 { "NotFound" } else { "" };
    json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": "as the test says"})
}

fn head(status: u64) -> String {
    format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Type: application/json\r\n\r\n")
}

async fn answer(acceptor: TlsAcceptor, stream: TcpStream, mut world: watch::Receiver<World>) -> io::Result<()> {
    let (mut stream, mut request) = (BufReader::new(acceptor.accept(stream).await?), String::new());
    while stream.read_line(&mut request).await? > 2 {}
    let words: Vec<_> = request.split([' ', '\r', '\n', '?', '&', '=']).collect();
    let number = |name| words.iter().skip_while(|word| **word != name).nth(1).and_then(|word| word.parse().ok());
    let mut body = vec![0; number("content-length:").unwrap_or(0)];
    stream.read_exact(&mut body).await?;
    let path: Vec<_> = words[1].split('/').collect();

    let (is_watch, page) = (number("resourceVersion").is_some(), number("continue"));
    let is_concerned = world.borrow().is_busy && words[1] == "/api/v1/pods";
    if is_concerned && world.borrow().turns_away(is_watch, !is_watch && page.is_none()) {
        stream.write_all(b"HTTP/1.1 429 -\r\nConnection: close\r\nRetry-After: 1\r\n\r\nToo many requests\n").await?;
        return stream.shutdown().await;
    }
    if let Some(mut version) = number("resourceVersion").filter(|_| !world.borrow().is_down) {
        let end = Instant::now() + Duration::from_secs(number("timeoutSeconds").unwrap() as u64);
        stream.write_all(head(200).as_bytes()).await?;
        if version < world.borrow().compacted {
            stream.write_all(format!("{}\n", json!({"type": "ERROR", "object": failure(410)})).as_bytes()).await?;
            return stream.shutdown().await;
        }
        while !world.borrow().is_down {
            let changes = world.borrow_and_update().history[version..].to_vec();
            version += changes.len();
            for (_, kind, object) in changes.into_iter().filter(|change| Some(&change.0) == path.last()) {
                stream.write_all(format!("{}\n", json!({"type": kind, "object": object})).as_bytes()).await?;
            }
            stream.flush().await?;
            if !matches!(timeout_at(end, world.changed()).await, Ok(Ok(()))) {
                break;
            }
        }
        return stream.shutdown().await;
    }
    if let ("PATCH", Some(name)) = (words[0], path.last()) {
        world.borrow().patched.lock().unwrap().push((*name).to_owned());
    }
    let answer = match (&*world.borrow(), &path[..]) {
        (world, _) if world.is_down => failure(503),
        (_, [.., "tokenreviews"]) => {
            let asked: Value = serde_json::from_slice(&body)?;
            json!({"spec": {}, "status": serde_json::from_str::<Value>(asked["spec"]["token"].as_str().unwrap())?})
        }
        (world, [_, _, _, collection] | [_, _, _, "namespaces", _, collection]) => {
            let (objects, start) = (world.objects(collection), number("continue").unwrap_or(0));
            let next = if start + PAGE < objects.len() { (start + PAGE).to_string() } else { String::new() };
            let items: Vec<_> = objects.values().skip(start).take(PAGE).collect();
            json!({"metadata": {"resourceVersion": world.history.len().to_string(), "continue": next}, "items": items})
        }
        (world, [.., collection, name]) => world.objects(collection).get(name).map_or(failure(404), |it| (*it).clone()),
        _ => failure(404),
    };
    stream.write_all(format!("{}{answer}", head(answer["code"].as_u64().unwrap_or(200))).as_bytes()).await?;
    stream.shutdown().await
}
