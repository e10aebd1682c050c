"""A daemon of each role under a cap, and every listener that they have."""

import http.client
import socket
import urllib.parse
from contextlib import closing
from pathlib import Path

import grpc

from harness import receiver
from harness.bad_clients import Grpc, Http1, Listener, any_server, capped
from harness.bonafide import Agent, Daemon, Server, binary
from harness.sandbox import PATIENCE, Process, Sandbox, Word, eventually

DESCRIPTORS, MEMORY_MIB = 512, 512
FEDERATION_PORT, OUTBOUND_PORT = 8443, 9000
ISSUER = f"https://127.0.0.1:{FEDERATION_PORT}"
_FORM = "application/x-www-form-urlencoded"
_PROXY = """socket = "unix://{socket}"
decision_log = "decisions.log"
id = "{id}"

[[inbound]]
listen = "127.0.0.1:{inbound}"
upstream = "127.0.0.1:{service}"
accept_jwt = true
route = [{{ path = "/tenants/{{tenant}}/**", audience = "reports-api", action = "ReportRead" }}]

[[outbound]]
listen = "127.0.0.1:{outbound}"
upstream = "127.0.0.1:{inbound}"
server_id = "{id}"
"""


def fetch(port: int, path: str, form: str | None = None, tls: bool = True) -> bytes:
    """The body of a 200, on a new connection."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    if tls:
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE, context=any_server("http/1.1"))
    with closing(connection):
        connection.request("POST" if form else "GET", path, form, {"content-type": _FORM})
        response = connection.getresponse()
        body = response.read()
    assert response.status == 200, body
    return body


def channel(path: Path) -> grpc.Channel:
    options = [("grpc.default_authority", "localhost"), ("grpc.max_receive_message_length", -1)]
    return grpc.insecure_channel(f"unix://{path}", [*options, ("grpc.use_local_subchannel_pool", 1)])


def call(to: grpc.Channel, method: str, request: bytes = b"") -> bytes:
    stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = to.unary_unary(method)
    return stub(request, timeout=PATIENCE, metadata=(("workload.spiffe.io", "true"),))


def port_of(address: str) -> int:
    return int(address.rsplit(":", 1)[1])


class Deployment:
    def __init__(self, sandbox: Sandbox, descriptors: int = DESCRIPTORS) -> None:
        self.sandbox, self.cap = sandbox, capped(descriptors, MEMORY_MIB)
        issuers = ["--jwt-issuer", ISSUER, "--broker-issuer", f"{ISSUER}/broker"]
        self.server = Server(sandbox, "--federation-listen", f"127.0.0.1:{FEDERATION_PORT}", *issuers, wrapper=self.cap)
        self.agent = Agent(self.server, wrapper=self.cap)
        self.id = self.agent.register(
            "reports", "unix:uid:0", flags=["--serves", receiver.AUDIENCE, "--attribute", "tenant=acme"]
        )
        receiver.set_policy(self.agent)
        eventually(lambda: sandbox.attempt(*self._svid("x509")).returncode == 0, "the SVID")

    def _svid(self, *words: Word) -> list[Word]:
        return [binary(), "svid", "fetch", *words, "--socket", self.agent.socket]

    def token(self, audience: str) -> str:
        return self.sandbox.run(*self._svid("jwt", "--audience", audience)).strip()

    def _join(self) -> None:
        Agent(self.server, f"node-{len(self.sandbox.processes)}").process.kill()

    def api(self) -> Listener:
        speaks = Grpc("/spire.api.server.bundle.v1.Bundle/GetBundle", 4 << 20)
        return Listener(self.server.process, port_of(self.server.address), speaks, self._join, any_server("h2"))

    def admin(self) -> Listener:
        speaks = Grpc("/spire.api.server.entry.v1.Entry/ListEntries", 16 << 10)
        return Listener(self.server.process, self.server.socket, speaks, self.server.nodes, is_public=False)

    def federation(self) -> Listener:
        def serve() -> None:
            for path in ("/", "/?nonce=n", "/keys", "/.well-known/openid-configuration", "/crl", "/crl.pem"):
                fetch(FEDERATION_PORT, path)

        return Listener(self.server.process, FEDERATION_PORT, Http1.get("/?nonce=n"), serve, any_server("http/1.1"))

    def broker(self) -> Listener:
        rule = ["--cloud", "other", "--role", "r", "--audience", "a", "--id", self.id, "--purpose", "p"]
        self.server.admin("credentials", "rule", "set", "r", *rule)
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token": self.token(f"{ISSUER}/broker"),
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "resource": "r",
        }
        request = f"POST /broker/token HTTP/1.1\r\nhost: a\r\ncontent-type: {_FORM}\r\ncontent-length: 5\r\n\r\na=bcd"

        def serve() -> None:
            assert b"access_token" in fetch(FEDERATION_PORT, "/broker/token", urllib.parse.urlencode(form))

        return Listener(self.server.process, FEDERATION_PORT, Http1(request.encode()), serve, any_server("http/1.1"))

    def metrics(self) -> Listener:
        port = port_of(self.server.metrics_address)
        return Listener(self.server.process, port, Http1.get("/metrics"), lambda: self.server.get("/live"))

    def workload_api(self) -> Listener:
        speaks = Grpc("/SpiffeWorkloadAPI/FetchX509SVID", 16 << 10)
        return Listener(self.agent.process, self.agent.socket, speaks, lambda: self.sandbox.run(*self._svid("x509")))

    def sds(self) -> Listener:
        speaks = Grpc("/envoy.service.secret.v3.SecretDiscoveryService/FetchSecrets", 256 << 10)
        return Listener(self.agent.process, self.agent.socket, speaks, lambda: self.token("new"))

    def ext_authz(self) -> Listener:
        speaks = Grpc("/envoy.service.auth.v3.Authorization/Check", 256 << 10)
        return Listener(self.agent.process, self.agent.socket, speaks, self.forward_auth().serve)

    def forward_auth(self) -> Listener:
        path = f"/v1/forward-auth?audience={receiver.AUDIENCE}&action=ReportRead&tenant=acme"
        headers = ["X-Forwarded-Method: GET", "X-Forwarded-Uri: /"]
        headers += [f"Authorization: Bearer {self.token(receiver.AUDIENCE)}"]
        ask: list[Word] = ["curl", "-fsS", "--unix-socket", self.agent.socket, f"http://localhost{path}"]
        ask += [word for header in headers for word in ("-H", header)]
        eventually(lambda: self.sandbox.attempt(*ask).returncode == 0, "the policy")
        return Listener(self.agent.process, self.agent.socket, Http1.get(path), lambda: self.sandbox.run(*ask))

    def signer(self) -> Listener:
        invite, directory = self.server.admin("ksa", "invite", "--cluster", "c"), self.sandbox.directory / "signer"
        flags: list[Word] = ["--cluster", "c", "--name", "s", "--data-dir", directory, "--socket", directory / "s"]
        signer = Daemon(self.sandbox, "ksa signer", "--join", invite, *flags, wrapper=self.cap)
        speaks = Grpc("/v1.ExternalJWTSigner/FetchKeys", 1 << 20)

        def serve() -> None:
            with channel(directory / "s") as to:
                assert call(to, speaks.method)

        return Listener(signer.process, directory / "s", speaks, serve, is_public=False)

    def console(self) -> Listener:
        words: list[Word] = ["console", "--output", "json", "--server", f"unix://{self.server.socket}"]
        console = self.sandbox.start("console", *self.cap, binary(), *words)
        port = urllib.parse.urlsplit(console.read()["url"]).port
        assert port
        return Listener(console, port, Http1.get("/main.js"), lambda: fetch(port, "/", tls=False))

    def _proxy(self) -> Process:
        ports = {"inbound": receiver.PORT, "service": receiver.SERVICE_PORT, "outbound": OUTBOUND_PORT}
        config = self.sandbox.write("proxy.toml", _PROXY.format(socket=self.agent.socket, id=self.id, **ports))
        return Daemon(self.sandbox, "proxy", "--config", config, wrapper=self.cap).process

    def inbound(self) -> Listener:
        caller = receiver.Caller(self.server.admin("bundle", "show"))
        headers = {"authorization": f"Bearer {self.token(receiver.AUDIENCE)}"}

        def serve() -> None:
            assert caller.ask(headers=headers).status == 200

        return Listener(self._proxy(), receiver.PORT, Http1.get(receiver.REPORT), serve, any_server("http/1.1"))

    def inbound_http2(self) -> Listener:
        listener = self.inbound()
        listener.speaks, listener.tls = Grpc(receiver.REPORT, 1 << 20), any_server("h2")
        return listener

    def outbound(self) -> Listener:
        def serve() -> None:
            fetch(OUTBOUND_PORT, receiver.REPORT, tls=False)

        return Listener(self._proxy(), OUTBOUND_PORT, Http1.get(receiver.REPORT), serve, is_public=False)


def status_line(client: socket.socket) -> bytes:
    client.settimeout(PATIENCE)
    return client.recv(12)
