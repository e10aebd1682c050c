"""A kubelet that is late to list a container. It is a stand-in, since a real one's delay can't be chosen."""

import ssl
from collections.abc import Iterator

import pytest

from harness import pki
from harness.bonafide import Agent, Server
from harness.clients import Client, ids
from harness.clouds.common import Answer, Request, StandIn
from harness.host import Host
from harness.sandbox import Json, Sandbox, Word

POD, OTHER_POD = (f"{digit * 8}-0000-0000-0000-000000000000" for digit in "ab")
CONTAINER = "c" * 64


class Kubelet(StandIn):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        root = pki.issue(sandbox, "cluster", "p256")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*pki.issue(sandbox, "n1", "p256", root, "-addext", "subjectAltName=IP:127.0.0.1"))
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.flags: list[Word] = ["--kubelet", self.host, "--kubelet-ca", root[0]]
        self.flags += ["--kubelet-token", sandbox.write("token", "agent")]
        # One for each request, and the last for all that follow. Go writes an empty one as null.
        self.lists: list[list[Json] | None] = [None]

    def answer(self, request: Request) -> Answer:
        if (request.path, request.headers["authorization"]) != ("/pods", "Bearer agent"):
            return 401, "Unauthorized"
        pods = self.lists.pop(0) if self.lists[1:] else self.lists[0]
        return 200, {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": pods}


@pytest.fixture
def kubelet(sandbox: Sandbox) -> Iterator[Kubelet]:
    with Kubelet(sandbox) as kubelet:
        yield kubelet


def pod(uid: str, account: str, container: str | None) -> Json:
    status = {"name": "main", "image": "web:1", "imageID": ""}
    status |= {"containerID": f"containerd://{container}"} if container else {}
    metadata = {"name": account, "namespace": "shop", "uid": uid, "creationTimestamp": None}
    return {"metadata": metadata, "spec": {"serviceAccountName": account}, "status": {"containerStatuses": [status]}}


def test_one_call_waits_until_its_container_is_listed_in_its_own_pod(server: Server, kubelet: Kubelet) -> None:
    agent = Agent(server, flags=kubelet.flags)
    agent.register("other", "k8s:sa:other")
    web, anybody = agent.register("web", "k8s:sa:web"), agent.register("anybody", "unix:uid:0")
    client = Client.of("go", server.sandbox, agent.socket)
    client.wait_for(anybody)

    kubelet.lists = [
        None,
        [pod(POD, "web", None) | {"status": {"phase": "Pending"}}],
        [pod(POD, "web", None)],
        [pod(POD, "web", "d" * 64), pod(OTHER_POD, "other", CONTAINER)],
        [pod(POD, "web", CONTAINER)],
    ]
    with Host(server.sandbox) as host:
        inside = client.under([*host.inside, *host.in_cgroup(f"kubepods/pod{POD}/{CONTAINER}")])
        assert ids(inside.call("x509")) == [web, anybody]
    assert kubelet.count("/pods") >= 5
