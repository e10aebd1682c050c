"""Answers from other services are read up to their limits. Each comes from a stand-in that pads it."""

import json
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from harness import pki
from harness.bad_clients import capped
from harness.bonafide import Agent, Server, binary
from harness.clouds.common import Request
from harness.clouds.gcp import KEYS, PROJECT, Gcp
from harness.evidence import Machine, server_with
from harness.host import Host
from harness.limits import KIB, MIB, field, padding, refusal
from harness.listeners import channel
from harness.sandbox import Json, Sandbox, Word, eventually

PORT, CONTAINER, POD = 7443, "f" * 64, "2c48913c-b29f-11e7-9350-020968147796"
Service = Callable[[str], tuple[Json | str | bytes, int]]


@contextmanager
def serving(sandbox: Sandbox, answer: Service, socket: Path | None = None, tls: bool = True) -> Iterator[Path]:
    """`answer` gives a path's content and the size to pad it to. No length is announced. Yields the TLS root."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.rfile.read(int(self.headers.get("content-length", 0)))
            content, size = answer(self.path)
            content = json.dumps(content) if isinstance(content, dict) else content
            text = content.encode() if isinstance(content, str) else content
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n")
                for piece in (text, *(b" " * min(MIB, size - at) for at in range(len(text), size, MIB)), b""):
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))

        do_POST = do_PUT = do_GET

    root = pki.issue(sandbox, "root", "p256")
    server: socketserver.ThreadingTCPServer | socketserver.ThreadingUnixStreamServer
    if socket:
        server = socketserver.ThreadingUnixStreamServer(str(socket), Handler)
    else:
        server = socketserver.ThreadingTCPServer(("127.0.0.1", PORT), Handler)
    if tls and not socket:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*pki.issue(sandbox, "service", "p256", root, "-addext", "subjectAltName=IP:127.0.0.1"))
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.daemon_threads = True
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield root[0]
        finally:
            server.shutdown()


@pytest.mark.slow("each is tried three times")
@pytest.mark.parametrize(("wrapper", "limit"), [("vault:transit/k", MIB), ("aws-kms:k", 4 * MIB)])
def test_a_key_managers_answer(sandbox: Sandbox, wrapper: str, limit: int) -> None:
    url, sizes = f"http://127.0.0.1:{PORT}", [limit]
    env = {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "eu-west-1"}
    env |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    flags: list[Word] = ["--trust-domain", "a.test", "--listen", "127.0.0.1:0", "--kek-wrapper", wrapper]
    if "vault" in wrapper:
        flags += ["--vault-addr", url, "--vault-token-file", sandbox.write("token", "t")]
    content = {"data": {"ciphertext": "c", "plaintext": "AAAA"}, "CiphertextBlob": "AAAA", "Plaintext": "AAAA"}
    with serving(sandbox, lambda _: (content, sizes[0]), tls=False):
        for sizes[0], cause in [(limit, "does not give back"), (limit + 1, f"larger than {limit} bytes")]:
            start: list[Word] = [*capped(256, 256), binary(), "server", "--data-dir", f"data-{sizes[0]}", *flags]
            assert cause in sandbox.attempt(*start, env=env).stderr


@pytest.mark.slow("two servers")
@pytest.mark.parametrize("size", [2 * MIB, 2 * MIB + 1])
def test_a_clouds_answer(sandbox: Sandbox, size: int) -> None:
    config = f"[attestors.gcp_iit]\nprojects = ['{PROJECT}']\nkeys_url = 'http://127.0.0.1:{PORT}'"
    with Gcp() as gcp:
        keys = gcp.answer(Request("GET", KEYS, {}, Message(), ""))[1]
        with serving(sandbox, lambda _: (keys, size), tls=False):
            server = server_with(sandbox, config)
            machine = Machine(server, "--node-attestor", "gcp_iit", "--metadata-url", gcp.url)
            if size == 2 * MIB:
                machine.join()
            else:
                machine.kept_waiting("no usable answer")
                assert f"larger than {2 * MIB} bytes" in server.process.log.read_text()


def test_the_brokers_answer(agent: Agent) -> None:
    sandbox, sizes = agent.sandbox, [64 * KIB]
    agent.register("web", "unix:uid:0")
    with serving(sandbox, lambda _: ({"access_token": "granted", "expires_in": 60}, sizes[0])) as root:
        ask: list[Word] = [binary(), "credentials", "token", "--role", "r", "--socket", agent.socket]
        ask += ["--broker", f"https://127.0.0.1:{PORT}", "--ca-file", root]
        eventually(lambda: "granted" in sandbox.attempt(*ask).stdout, "the token")
        sizes[0] += 1
        assert "larger than 65536 bytes" in sandbox.attempt(*ask).stderr


@pytest.mark.parametrize(("size", "is_read"), [(MIB, True), (MIB + 1, False)])
def test_a_collectors_answer(server: Server, size: int, is_read: bool) -> None:
    rejection, asked = field(1, field(1, 1) + field(2, "unwanted")), []

    def answer(path: str) -> tuple[bytes, int]:
        asked.append(path)
        return (rejection + padding(size - len(rejection)) if len(asked) == 1 else b""), 0

    with serving(server.sandbox, answer, tls=False):
        agent = Agent(server, flags=["--decision-log", f"http://127.0.0.1:{PORT}"])
        agent.register("web", "unix:uid:0")
        with channel(agent.socket) as to:

            def has_sent_again() -> bool:
                refusal(to, "/bonafide.v1.Authorizer/Authorize", field(3, "api") + field(4, "Read"))
                return len(asked) > 2

            eventually(has_sent_again, "further records")
        assert agent.process.stop() == 0
        assert ("unwanted" in agent.process.log.read_text()) == is_read


@pytest.mark.slow("large answers")
@pytest.mark.parametrize(("selector", "limit"), [("docker:image_id:web", 4 * MIB), ("k8s:ns:web", 64 * MIB)])
def test_the_answer_of_docker_or_a_kubelet(server: Server, selector: str, limit: int) -> None:
    sandbox, sizes, is_docker = server.sandbox, [limit], "docker" in selector
    status = {"containerStatuses": [{"containerID": f"containerd://{CONTAINER}"}]}
    pod = {"metadata": {"uid": POD, "namespace": "web"}, "status": status}
    content = {"Id": CONTAINER, "Image": "i", "State": {"Pid": 1}, "Config": {"Image": "web"}, "items": [pod]}
    # One long string is parsed far sooner than as many spaces.
    content["padding"] = "x" * (limit - KIB)
    text, socket = json.dumps(content), sandbox.directory / "docker.sock" if is_docker else None
    with Host(sandbox) as host, serving(sandbox, lambda _: (text, sizes[0]), socket) as root:
        kubelet: list[Word] = ["--kubelet", f"127.0.0.1:{PORT}", "--kubelet-ca", root]
        kubelet += ["--kubelet-token", sandbox.write("token", "t")]
        agent = Agent(server, wrapper=capped(256, 512), flags=["--docker-socket", socket] if socket else kubelet)
        agent.register("web", selector)
        fetch: list[Word] = [*host.in_cgroup(f"kubepods/pod{POD}/{CONTAINER}"), binary(), "svid", "fetch", "x509"]
        fetch += ["--socket", agent.socket]
        eventually(lambda: sandbox.attempt(*fetch).returncode == 0, "the SVID")
        sizes[0] += 1
        eventually(lambda: "length limit exceeded" in sandbox.attempt(*fetch).stderr, "the refusal")


@pytest.mark.slow("answers of half a gigabyte")
@pytest.mark.parametrize(("size", "cause"), [(512 * MIB, "expected value"), (512 * MIB + 1, "length limit exceeded")])
def test_an_api_servers_answer(sandbox: Sandbox, size: int, cause: str) -> None:
    sizes = iter([size])
    with serving(sandbox, lambda path: ("?", next(sizes, 0)) if "/pods" in path else ("{}", 0)) as root:
        cluster = {"server": f"https://127.0.0.1:{PORT}", "certificate-authority": str(root)}
        kubeconfig = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": "t"}}],
        }
        config = f"""[attestors.k8s_psat.k1]
            kube_config_file = "{sandbox.write("kubeconfig", json.dumps(kubeconfig))}"
            service_account_allow_list = ["system:agent"]"""
        server = Server(sandbox, "--config", sandbox.write("server.toml", config), wrapper=capped(256, 2048))

        def first_failure() -> str | None:
            return next((line for line in server.process.log.read_text().splitlines() if "v1/pods" in line), None)

        assert cause in server.process.until(first_failure, "the list to fail")
        server.json("status")
