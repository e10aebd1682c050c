"""A proxy under a cap that calls itself, in front of a listener that the test answers by hand."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from harness import receiver
from harness.bad_clients import Clients, Http1, Listener, any_server, capped
from harness.bonafide import Daemon
from harness.listeners import Deployment
from harness.sandbox import PATIENCE

_CONFIG = """socket = "unix://{socket}"
decision_log = "decisions.log"
id = "{id}"
{settings}

[[inbound]]
listen = "127.0.0.1:{port}"
upstream = "127.0.0.1:{service}"
route = [{{ path = "/tenants/{{tenant}}/**", audience = "reports-api", action = "ReportRead" }}]

[[outbound]]
listen = "127.0.0.1:{outbound}"
upstream = "127.0.0.1:{port}"
server_id = "{id}"

[[outbound]]
listen = "127.0.0.1:{stuck}"
upstream = "127.0.0.1:{service}"
server_id = "{id}"
"""
GET = Http1.get(receiver.REPORT)
NO_CONTENT = b"HTTP/1.1 204 No Content\r\n\r\n"


class Rig(Clients):
    """It takes three ports from `port` on. The sockets that it makes close with it."""

    def __init__(self, deployment: Deployment, settings: str = "", port: int = 7000, descriptors: int = 4096) -> None:
        sandbox, agent = deployment.sandbox, deployment.agent
        self.service = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.service.settimeout(PATIENCE)
        ports = {"port": port, "outbound": port + 1, "stuck": port + 2, "service": self.service.getsockname()[1]}
        text = _CONFIG.format(socket=agent.socket, id=deployment.id, settings=settings, **ports)
        self.config = sandbox.write(f"proxy-{port}.toml", text)
        self.proxy = Daemon(sandbox, "proxy", "--config", self.config, wrapper=capped(descriptors, 1024))
        self._files = receiver.svid_files(agent, f"caller-{port}")
        # The last one's upstream never finishes a handshake.
        self._ports = {"inbound": port, "outbound": port + 1, "stuck": port + 2}
        super().__init__(Listener(self.proxy.process, port, GET, lambda: None))
        self.enter_context(self.service)

    def connect(self, side: str, protocol: str = "http/1.1") -> socket.socket:
        client = self.enter_context(socket.create_connection(("127.0.0.1", self._ports[side]), PATIENCE))
        if side != "inbound":
            return client
        tls = any_server(protocol)
        tls.load_cert_chain(self._files / "svid.pem", self._files / "key.pem")
        return self.enter_context(tls.wrap_socket(client))

    def ask(self, side: str, request: bytes = GET.request) -> socket.socket:
        client = self.connect(side)
        client.sendall(request)
        return client

    def accept(self) -> socket.socket:
        """The proxy's next connection to the service, once a request has come on it."""
        connection = self.enter_context(self.service.accept()[0])
        connection.settimeout(PATIENCE)
        assert connection.recv(1 << 16)
        return connection

    @contextmanager
    def unreachable(self) -> Iterator[None]:
        """The service's backlog is full, so connecting to it hangs."""
        self.service.listen(0)
        with socket.create_connection(self.service.getsockname()):
            yield
