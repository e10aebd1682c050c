"""The chart's server and agent on a real cluster, which all these tests share."""

import base64
import json
import shlex
import subprocess
from collections.abc import Iterator

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from harness.bonafide import DOMAIN, binary, repeated
from harness.chart import CHART, CLIENT_IMAGE, NAMESPACE, REQUIRED, Release, helm, install, server_directory
from harness.clients import PERMISSION_DENIED, UNAVAILABLE, Client, certificate, ids, leaf
from harness.kubernetes import Cluster, container_id
from harness.peers import CHECKOUT, peer
from harness.postgres import Postgres
from harness.sandbox import Json, Process, Word, eventually, sandboxed
from harness.spire import needs_spire

pytestmark = pytest.mark.slow("it installs and starts Kubernetes")

ROOT = f"spiffe://{DOMAIN}"
TEMPLATE = ROOT + "/ns/{k8s.ns}/sa/{k8s.sa}"


@pytest.fixture(scope="module")
def release() -> Iterator[Release]:
    with sandboxed() as sandbox, Cluster(sandbox) as cluster:
        cluster.start_api_server()
        cluster.start_scheduler()
        cluster.start_controller_manager()
        cluster.start_node()
        release = Release(cluster)
        for line in release.notes.splitlines():
            if line.startswith("  bonafide entry create"):
                release.admin(*shlex.split(line)[1:])
        release.admin("entry", "update", TEMPLATE, "--attribute", "tenant={k8s.ns-label:tenant}", "--x509-ttl", "6s")
        cluster.create_namespace("payments", {"tenant": "acme"})
        # Without a tenant, the template gives its pods nothing.
        cluster.create_namespace("plain")
        yield release


def register(release: Release, path: str, *selectors: str) -> str:
    flags = ["--parent", f"{ROOT}/cluster/k1", "--x509-ttl", "6s", *repeated("--selector", selectors)]
    return str(release.json("entry", "create", "--id", f"{ROOT}/{path}", *flags)["id"])


def ending(stream: Process) -> int:
    return int(eventually(lambda: stream.read().get("status"), "the stream to end"))


def test_a_new_pod_gets_its_own_identity_at_its_first_call_and_nothing_is_written(release: Release) -> None:
    entries = release.admin("entry", "list")
    # The call comes before the kubelet lists the container.
    worker = release.run_pod("payments", "worker", "worker", "client x509")
    first = json.loads(eventually(lambda: release.cluster.kubectl("logs", "-n", "payments", "worker"), "its output"))
    assert ids(first) == [f"{ROOT}/ns/payments/sa/worker"]
    assert "tenant=acme" in [part.value for part in leaf(first).subject]
    token = release.client(worker).call("jwt", "reports")["token"]

    other = release.client(release.run_pod("payments", "other", "other"))
    assert ids(other.call("x509")) == [f"{ROOT}/ns/payments/sa/other"]
    assert other.call("validate", "reports", token)["id"] == f"{ROOT}/ns/payments/sa/worker"
    assert release.admin("entry", "list") == entries


def test_a_pod_that_the_template_has_no_values_for_gets_nothing_and_explain_says_why(release: Release) -> None:
    pod = release.run_pod("plain", "nobody", "nobody")
    assert release.client(pod).attempt("x509")["status"] == PERMISSION_DENIED
    explain = ["bonafide", "explain", "--output", "json", "--pid", str(release.node.pid_of(pod))]
    explained = json.loads(release.sandbox.run(*release.inside(release.agent), *explain))
    assert {"k8s:ns:plain", "k8s:sa:nobody"} <= set(explained["selectors"])
    assert [one["id"] for one in explained["nearest"] if "has not filled" in one["note"]] == [TEMPLATE]


def test_every_selector_and_a_stream_that_is_attested_again(release: Release) -> None:
    owner = release.cluster.get("configmap", "kube-root-ca.crt", "-n", "plain")["metadata"]["uid"]
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "kube-root-ca.crt", "uid": owner}
    pod = release.run_pod("plain", "web", "web", metadata={"labels": {"app": "web"}, "ownerReferences": [reference]})
    digest = pod["status"]["containerStatuses"][0]["imageID"]
    assert "sha256:" in digest
    facts = [
        *("ns:plain", "sa:web", "node-name:n1", "pod-name:web", f"pod-uid:{pod['metadata']['uid']}"),
        *("pod-label:app:web", "pod-owner:ConfigMap:kube-root-ca.crt", f"pod-owner-uid:ConfigMap:{owner}"),
        *("container-name:main", f"container-image:{digest}", f"container-image:{CLIENT_IMAGE}"),
        *(f"pod-image:{digest}", "pod-image-count:1", "pod-init-image-count:0"),
    ]
    register(release, "another-image", "k8s:sa:web", "k8s:container-image:sha256:0")
    web = register(release, "web", "unix:uid:1000", *(f"k8s:{fact}" for fact in facts))
    assert ids(release.client(pod).wait_for(web)) == [web]

    stream = release.client(pod).start("watch")
    assert leaf(stream.read()) != leaf(stream.read())
    release.cluster.kubectl("label", "pod", "web", "-n", "plain", "app-")
    assert ending(stream) == PERMISSION_DENIED


def test_a_cgroup_counts_only_where_the_kubelet_made_it(release: Release) -> None:
    own, other = (release.run_pod("payments", name, name) for name in ("inner", "neighbour"))
    host, pod = release.node.host, f"kubepods/besteffort/pod{own['metadata']['uid']}"

    def call_from(cgroup: str) -> Json:
        client = Client.of("go", release.sandbox, release.sockets / "agent.sock")
        return client.under([*host.inside, *host.in_cgroup(cgroup)]).attempt("x509")

    below = f"{pod}/{container_id(own)}/pod{other['metadata']['uid']}/{container_id(other)}"
    assert ids(call_from(below)) == [f"{ROOT}/ns/payments/sa/inner"]
    assert "does not list its container in its pod" in call_from(f"{pod}/{container_id(other)}")["error"]
    assert "could have made the name up" in call_from(f"user@7.service/{pod}/{container_id(own)}")["error"]
    assert call_from("elsewhere")["status"] == PERMISSION_DENIED


def test_a_deleted_pod_stops_renewing_and_a_dead_kubelet_gives_no_partial_identity(release: Release) -> None:
    doomed, other = (release.run_pod("payments", name, name) for name in ("doomed", "bystander"))
    by_uid = register(release, "by-uid", "unix:uid:1000")
    assert ids(release.client(other).wait_for(by_uid)) == [f"{ROOT}/ns/payments/sa/bystander", by_uid]
    stream = release.client(other).start("watch")
    ids(stream.read())
    release.node.kubelet.kill()
    try:
        assert ending(stream) == UNAVAILABLE
        assert "can't ask the kubelet" in release.client(other).attempt("x509")["error"]
    finally:
        release.node.start_kubelet()
    release.client(other).wait_for(by_uid)
    eventually(lambda: release.cluster.api.attempt("logs", "-n", "payments", "doomed").returncode == 0, "the kubelet")
    release.admin("entry", "delete", by_uid)

    # Its process goes on running for some seconds, since it ignores SIGTERM.
    stream = release.client(doomed).start("watch")
    ids(stream.read())
    release.cluster.kubectl("delete", "pod", "doomed", "-n", "payments", "--force", "--grace-period=0")
    assert ending(stream) == PERMISSION_DENIED


def add_node(release: Release, name: str) -> tuple[str, str]:
    """A node with no kubelet. Gives its SPIFFE ID, and the name of the agent's pod that is scheduled there."""
    metadata = {"name": name, "labels": {"kubernetes.io/os": "linux"}}
    made = release.cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    room = {"status": {"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "9"}}}
    release.cluster.kubectl("patch", "node", name, "--subresource=status", "--patch", json.dumps(room))
    return f"{ROOT}/spire/agent/k8s_psat/k1/{made['metadata']['uid']}", release.agent_pod(name)


class SecondNode:
    """A node that joins with its agent's token and then asks for what it likes, through grpcurl."""

    def __init__(self, release: Release) -> None:
        self.release, sandbox = release, release.sandbox
        self.id, self.pod = add_node(release, "n2")
        self.key = sandbox.directory / "n2.key"
        self.credentials: list[Word] = []
        key: list[Word] = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", self.key]
        self.csr = "".join(sandbox.run("openssl", "req", "-new", "-subj", "/CN=n2", *key).splitlines()[1:-1])

    def call(self, file: str, method: str, request: Json) -> subprocess.CompletedProcess[str]:
        # grpcurl can't check a SPIFFE ID in place of a host's name.
        grpcurl: list[Word] = [peer("grpcurl") / "grpcurl", "-insecure", *self.credentials, "-d", "@"]
        protos: list[Word] = ["-import-path", CHECKOUT / "crates/proto/proto", "-proto", file]
        return self.release.sandbox.attempt(*grpcurl, *protos, self.release.address, method, stdin=json.dumps(request))

    def attest(self, token: str) -> subprocess.CompletedProcess[str]:
        payload = base64.b64encode(json.dumps({"cluster": "k1", "token": token}).encode()).decode()
        request = {"params": {"data": {"type": "k8s_psat", "payload": payload}, "params": {"csr": self.csr}}}
        return self.call("spire/agent.proto", "spire.api.server.agent.v1.Agent/AttestAgent", request)

    def join(self) -> None:
        done = self.attest(self.release.token_of(self.pod))
        assert done.returncode == 0, done.stderr
        svid = certificate(json.loads(done.stdout)["result"]["svid"]["certChain"][0])
        chain = self.release.sandbox.write("n2.pem", svid.public_bytes(Encoding.PEM).decode())
        self.credentials = ["-cert", chain, "-key", self.key]

    def claim(self, pod: Json) -> subprocess.CompletedProcess[str]:
        instance = f"{self.release.json('entry', 'show', TEMPLATE)['entry_id']}/{pod['metadata']['uid']}"
        request = {"entry_id": instance, "audience": ["reports"]}
        return self.call("spire/svid.proto", "spire.api.server.svid.v1.SVID/NewJWTSVID", request)


def test_a_node_is_signed_for_its_own_live_pods_alone_and_goes_with_its_node_object(release: Release) -> None:
    cluster, node = release.cluster, SecondNode(release)
    assert "does not accept the token" in node.attest(release.token_of(node.pod, "another-audience")).stderr
    eventually(lambda: "another-audience" in cluster.kubectl("logs", "-n", NAMESPACE, "bonafide-server-0"), "the cause")
    unbound = cluster.kubectl("create", "token", "bonafide-agent", "-n", NAMESPACE, f"--audience={ROOT}/spire/server")
    assert "not bound to a pod" in node.attest(unbound.strip()).stderr
    node.join()

    def place(name: str, **metadata: object) -> Json:
        spec = {"nodeName": "n2", "containers": [{"name": "main", "image": CLIENT_IMAGE}]}
        metadata |= {"name": name, "namespace": "payments"}
        return cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    elsewhere = release.run_pod("payments", "elsewhere", "default")
    mirror, own = place("mirror", annotations={"kubernetes.io/config.mirror": "hash"}), place("own")
    assert "/ns/payments/sa/default" in eventually(lambda: node.claim(own).stdout, "a token for its own pod")
    for pod in (elsewhere, mirror):
        assert "no such pod is running on this node" in node.claim(pod).stderr
    cluster.kubectl("delete", "pod", "own", "-n", "payments", "--force", "--grace-period=0")
    eventually(lambda: "no such pod" in node.claim(own).stderr, "the deleted pod to be refused")

    assert node.id in release.admin("node", "list")
    cluster.kubectl("delete", "node", "n2")
    eventually(lambda: node.id not in release.admin("node", "list"), "the node's eviction")


def test_the_spiffe_csi_driver_mounts_the_socket(release: Release) -> None:
    node, programs = release.node, peer("spiffe-csi")
    socket = node.directory / "csi.sock"
    driver: list[Word] = [
        "-node-id",
        node.name,
        "-csi-socket-path",
        socket,
        "-workload-api-socket-dir",
        release.sockets,
    ]
    release.sandbox.start("csi", *node.inside, programs / "spiffe-csi-driver", *driver).until(socket.exists, "a socket")
    paths = [f"--csi-address={socket}", f"--kubelet-registration-path={socket}"]
    registry = f"--plugin-registration-path={node.root}/plugins_registry"
    release.sandbox.start("registrar", *node.inside, programs / "csi-node-driver-registrar", *paths, registry)
    spec = {"attachRequired": False, "podInfoOnMount": True, "volumeLifecycleModes": ["Ephemeral"]}
    name = "csi.spiffe.io"
    release.cluster.create(
        {"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": name}, "spec": spec}
    )
    pod = release.run_pod("payments", "csi", "csi", volume={"csi": {"driver": name, "readOnly": True}})
    assert ids(release.client(pod).call("x509")) == [f"{ROOT}/ns/payments/sa/csi"]


def test_the_config_map_follows_a_rotation_and_a_new_agent_pod_rejoins(release: Release) -> None:
    def published() -> Json:
        return dict(release.cluster.get("configmap", "bonafide-bundle", "-n", NAMESPACE)["data"])

    pod, before = release.run_pod("payments", "steady", "steady"), published()
    assert before["bundle.crt"].strip() == release.admin("bundle", "show").strip()
    assert before["invite"] == release.admin("node", "invite", "--no-token").strip()
    release.admin("rotate", "x509", "--skip-prompt")
    eventually(lambda: published()["bundle.crt"].count("BEGIN") == 2, "the new root")

    release.cluster.kubectl("delete", "pod", release.agent["metadata"]["name"], "-n", NAMESPACE)
    release.agent = release.cluster.wait_until_ready("pod", release.agent_pod("n1"), "-n", NAMESPACE)
    release.client(pod).wait_for(f"{ROOT}/ns/payments/sa/steady")


@needs_spire
def test_spires_agent_joins_with_the_same_token_and_finds_the_same_selectors(release: Release) -> None:
    sandbox, node = release.sandbox, release.node
    pod = release.run_pod("plain", "both", "both", metadata={"labels": {"app": "both"}})
    explain = ["bonafide", "explain", "--output", "json", "--pid", str(node.pid_of(pod))]
    ours = json.loads(sandbox.run(*release.inside(release.agent), *explain))["selectors"]
    both = register(release, "both", *(selector for selector in ours if selector.startswith("k8s:")))

    bundle = release.cluster.get("configmap", "bonafide-bundle", "-n", NAMESPACE)["data"]["bundle.crt"]
    socket, token = release.sockets / "spire.sock", sandbox.write("psat", release.token_of(add_node(release, "n3")[1]))
    config = f"""
        agent {{
            trust_domain = "{DOMAIN}" server_address = "{node.address}" server_port = 8081 log_file = "/dev/stderr"
            socket_path = "{socket}" data_dir = "{sandbox.directory}/spire"
            trust_bundle_path = "{sandbox.write("bundle.crt", bundle)}"
        }}
        plugins {{
            KeyManager "memory" {{ plugin_data {{}} }}
            NodeAttestor "k8s_psat" {{ plugin_data {{ cluster = "k1" token_path = "{token}" }} }}
            WorkloadAttestor "k8s" {{ plugin_data {{
                node_name = "{node.address}" skip_kubelet_verification = true
                token_path = "{sandbox.write("kubelet-token", release.cluster.admin_token)}"
            }} }}
        }}"""
    agent = sandbox.start(
        "spire-agent", peer("spire") / "spire-agent", "run", "-config", sandbox.write("spire.conf", config)
    )
    agent.until(socket.exists, "its socket")
    client = release.client(pod, "spire.sock")
    assert both in ids(client.wait_for(both))
    agent.kill()
    release.cluster.kubectl("delete", "node", "n3")


def test_a_server_on_postgresql_refuses_a_lost_store_and_is_restored_with_its_journal(release: Release) -> None:
    cluster, postgres, pod = release.cluster, Postgres(release.sandbox), ["stored-bonafide-server-0", "-n", NAMESPACE]
    kek, backup = release.sandbox.directory / "kek", "/var/lib/bonafide/prod.backup"
    release.sandbox.run(binary(), "kek", "generate", kek)
    postgres.sql("CREATE DATABASE empty")
    secret = ["create", "secret", "generic", "-n", NAMESPACE]
    cluster.kubectl(*secret, "kek", f"--from-file={kek}")
    cluster.kubectl(*secret, "first", f"--from-literal=url={postgres.url}")
    cluster.kubectl(*secret, "empty", f"--from-literal=url={postgres.url.removesuffix('postgres')}empty")
    volume = {"hostPath": str(server_directory(cluster, "stored"))}

    def upgrade(store: str, **more: object) -> None:
        server = {"port": 8082, "metricsPort": 9092, "persistence": volume, "kek": {"secretName": "kek"}}
        install(cluster, "stored", {**server, "store": {"secretName": store}, **more}, {"enabled": False})

    def admin(*arguments: Word) -> str:
        cluster.wait_until_ready("pod", *pod)
        return cluster.kubectl("exec", *pod, "--", "bonafide", *arguments)

    upgrade("first")
    roots = admin("bundle", "show")
    admin("backup", backup)
    admin("revoke", "id", f"{ROOT}/stolen")

    upgrade("empty")
    eventually(lambda: "has run before" in cluster.api.attempt("logs", *pod).stdout, "the empty store's refusal")
    upgrade("empty", existingDomain=True, restore={"file": backup})
    job = ["job", "stored-bonafide-restore-3", "-n", NAMESPACE]
    eventually(lambda: cluster.get(*job).get("status", {}).get("succeeded"), "the restore")
    upgrade("empty", existingDomain=True)
    assert admin("bundle", "show") == roots
    assert f"{ROOT}/stolen" in admin("revoke", "list")


def test_neither_role_may_do_more_than_it_needs(release: Release) -> None:
    def may(role: str, *action: str) -> bool:
        account = f"--as=system:serviceaccount:{NAMESPACE}:bonafide-{role}"
        return release.cluster.api.attempt("auth", "can-i", *action, "-n", NAMESPACE, account).returncode == 0

    assert may("agent", "get", "nodes", "--subresource=pods")
    assert not may("agent", "get", "nodes", "--subresource=proxy")
    assert not may("agent", "list", "pods")
    assert may("server", "patch", "configmap/bonafide-bundle")
    assert not may("server", "patch", "configmap/bonafide-server")
    assert not may("server", "get", "secrets")


@pytest.mark.parametrize(
    ("server", "parts"),
    [
        ({"existingDomain": True}, ["volumeClaimTemplates", "--existing-domain"]),
        (
            {"replicas": 3, "store": {"secretName": "db"}, "kek": {"wrapper": "vault:t/k"}, "federationPort": 8443},
            ["volumeClaimTemplates", "--kek-wrapper=vault:t/k"],
        ),
        ({"restore": {"file": "/b", "replica": 2}}, ["kind: Job", "claimName: data-other-bonafide-server-2"]),
    ],
    ids=["a-claim", "replicas", "a-restore"],
)
def test_the_api_server_accepts_the_other_shapes_of_the_chart(release: Release, server: Json, parts: list[str]) -> None:
    rendered = helm(release.sandbox, "template", "other", CHART, values={**REQUIRED, "server": server})
    assert rendered.returncode == 0, rendered.stderr
    release.cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", stdin=rendered.stdout)
    assert [part for part in parts if part not in rendered.stdout] == []
    assert ("kind: StatefulSet" in rendered.stdout) != ("restore" in server)


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"trustDomain": ""}, "set trustDomain"),
        ({"server": {"existingdomain": True}}, "existingdomain"),
        ({"server": {"namespaceLabels": "tenant"}}, "array"),
        ({"server": {"replicas": 2}}, "set server.store.secretName"),
        ({"server": {"store": {"secretName": "db"}}}, "set server.kek.secretName"),
        ({"server": {"kek": {"secretName": "kek", "wrapper": "vault:t/k"}}}, "not both"),
        ({"server": {"enabled": False}}, "set agent.invite"),
    ],
)
def test_values_that_can_not_work_are_refused(release: Release, values: Json, advice: str) -> None:
    assert advice in helm(release.sandbox, "template", CHART, values=REQUIRED | values).stderr
