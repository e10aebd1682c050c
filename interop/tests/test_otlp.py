"""Decision logs, sent to a stand-in collector that decodes them with OpenTelemetry's own message definitions."""

import json
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as service
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, SEVERITY_NUMBER_WARN, LogRecord

from harness import pki
from harness.bonafide import Agent, Daemon, Server, binary
from harness.peers import peer
from harness.sandbox import PATIENCE, Sandbox, Word, eventually

COLLECTOR_PORT, PROXY_PORT, SERVICE_PORT, OUTBOUND_PORT = 4318, 8443, 8080, 9000


@dataclass
class Answer:
    status: int = 200
    retry_after: str | None = None
    rejected: int = 0


@dataclass
class Collector:
    answer: Answer = field(default_factory=Answer)
    # When each request came, and its status.
    requests: list[tuple[float, int]] = field(default_factory=list)
    accepted: list[LogRecord] = field(default_factory=list)
    seen: set[tuple[str, str | None, str]] = field(default_factory=set)

    def decisions(self, outcome: str) -> list[LogRecord]:
        return [record for record in self.accepted if attributes(record).get("outcome") == outcome]


def attributes(record: LogRecord) -> dict[str, object]:
    return {one.key: getattr(one.value, str(one.value.WhichOneof("value"))) for one in record.attributes}


def handler_for(collector: Collector) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def reply(self, status: int, body: bytes = b"", retry_after: str | None = None) -> None:
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self) -> None:
            """As the service behind the proxy."""
            self.reply(200)

        def do_POST(self) -> None:
            assert self.headers["Content-Type"] == "application/x-protobuf"
            request = service.ExportLogsServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            [logs], answer, response = request.resource_logs, collector.answer, service.ExportLogsServiceResponse()
            name = next(one.value.string_value for one in logs.resource.attributes if one.key == "service.name")
            collector.seen.add((self.path, self.headers["Authorization"], name))
            if answer.rejected:
                response.partial_success.rejected_log_records = answer.rejected
            elif answer.status == 200:
                collector.accepted.extend(logs.scope_logs[0].log_records)
            collector.requests.append((time.monotonic(), answer.status))
            self.reply(answer.status, response.SerializeToString(), answer.retry_after)

        def log_message(self, *_: object) -> None:
            pass

    return Handler


@dataclass
class Site:
    collector: Collector
    root: Path

    def settings(self) -> dict[str, Word]:
        return {
            "OTEL_EXPORTER_OTLP_CERTIFICATE": self.root,
            "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20sesame",
            "OTEL_SERVICE_NAME": "reports",
        }


@pytest.fixture
def site(sandbox: Sandbox) -> Iterator[Site]:
    """The collector has TLS on its own port, and none on the service's."""
    collector, root = Collector(), pki.issue(sandbox, "otlp-root", "p256")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*pki.issue(sandbox, "otlp", "p256", root, "-addext", "subjectAltName=IP:127.0.0.1"))
    servers = [
        ThreadingHTTPServer(("127.0.0.1", port), handler_for(collector)) for port in (COLLECTOR_PORT, SERVICE_PORT)
    ]
    servers[0].socket = tls.wrap_socket(servers[0].socket, server_side=True)
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield Site(collector, root[0])
    for server in servers:
        server.shutdown()
        server.server_close()


def permit_reading(agent: Agent) -> str:
    policy = agent.sandbox.write("api.cedar", 'permit (principal, action == Action::"Read", resource);')
    agent.server.admin("policy", "set", "--audience", "api", policy)
    return agent.register("proxy", "unix:uid:0", flags=["--serves", "api"])


def call(path: str) -> int:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{OUTBOUND_PORT}{path}", timeout=PATIENCE) as response:
            return int(response.status)
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def proxy(agent: Agent, site: Site) -> Daemon:
    """It calls itself."""
    own_id = permit_reading(agent)
    config = f"""socket = "unix://{agent.socket}"
        decision_log = "https://127.0.0.1:{COLLECTOR_PORT}"
        [[inbound]]
        listen = "127.0.0.1:{PROXY_PORT}"
        upstream = "127.0.0.1:{SERVICE_PORT}"
        route = [
            {{ path = "/read", audience = "api", action = "Read" }},
            {{ path = "/write", audience = "api", action = "Write" }},
        ]
        [[outbound]]
        listen = "127.0.0.1:{OUTBOUND_PORT}"
        upstream = "127.0.0.1:{PROXY_PORT}"
        server_id = "{own_id}"
        """
    return Daemon(agent.sandbox, "proxy", "--config", agent.sandbox.write("proxy.toml", config), env=site.settings())


def test_the_proxy_loses_nothing_to_a_busy_collector_and_denies_meanwhile(agent: Agent, site: Site) -> None:
    collector, daemon = site.collector, proxy(agent, site)
    assert (call("/read"), call("/write")) == (200, 403)
    [denied], [allowed] = eventually(lambda: collector.decisions("deny"), "two records"), collector.decisions("allow")
    assert (allowed.severity_number, denied.severity_number) == (SEVERITY_NUMBER_INFO, SEVERITY_NUMBER_WARN)
    assert allowed.event_name == "bonafide.decision"
    assert abs(allowed.time_unix_nano / 1e9 - time.time()) < PATIENCE
    assert "permits" in allowed.body.string_value
    wanted = {"peer": agent.server.id("proxy"), "audience": "api", "action": "Read", "policy_version": 1}
    assert wanted.items() <= attributes(allowed).items()
    assert collector.seen == {("/v1/logs", "Bearer sesame", "reports")}

    collector.answer, statuses = Answer(429, retry_after="1"), [200]

    def is_denied() -> bool:
        statuses.append(call("/read"))
        return statuses[-1] == 503

    eventually(is_denied, "a denial")
    assert not daemon.is_ready()
    collector.answer = Answer()
    eventually(lambda: len(collector.decisions("allow")) >= statuses.count(200), "the records that were held")
    assert len(collector.decisions("allow")) == statuses.count(200)
    busy = next(index for index, (_, status) in enumerate(collector.requests) if status == 429)
    assert collector.requests[busy + 1][0] - collector.requests[busy][0] >= 1
    eventually(lambda: call("/read") == 200, "calls to go ahead again")
    assert "sesame" not in daemon.process.log.read_text()


@pytest.mark.parametrize("answer", [Answer(500), Answer(rejected=1)], ids=["failure", "partial"])
def test_what_a_collector_refuses_is_not_sent_again_and_is_owned_up_to(
    agent: Agent, site: Site, answer: Answer
) -> None:
    collector, daemon = site.collector, proxy(agent, site)
    collector.answer = answer
    assert call("/read") == 200
    eventually(lambda: len(collector.requests) >= 2, "a second try")
    assert call("/read") == 503
    collector.answer = Answer()
    [loss] = eventually(lambda: collector.accepted, "word of the loss")
    assert (loss.event_name, attributes(loss)) == ("bonafide.decisions_lost", {"records": 1})
    eventually(lambda: call("/read") == 200, "calls to go ahead again")
    assert any("dropped" in line and line.endswith(" 1") for line in daemon.get("/metrics").splitlines())


def test_the_agents_doors_send_theirs_too(sandbox: Sandbox, site: Site) -> None:
    agent = Agent(Server(sandbox), flags=["--decision-log", f"http://127.0.0.1:{SERVICE_PORT}/otlp"])
    permit_reading(agent)
    fetch: list[Word] = [binary(), "svid", "fetch", "jwt", "--audience", "api", "--socket", agent.socket]
    token = eventually(lambda: sandbox.attempt(*fetch).stdout.strip(), "a token")
    request = json.dumps({"token": token, "audience": "api", "action": "Read"})
    door = ("-H", "workload.spiffe.io: true", f"unix://{agent.socket}", "bonafide.v1.Authorizer/Authorize")
    answer = sandbox.run(peer("grpcurl") / "grpcurl", "-plaintext", "-d", "@", *door, stdin=request)
    assert json.loads(answer)["allowed"]
    [allowed] = eventually(lambda: site.collector.decisions("allow"), "a record")
    assert attributes(allowed)["peer"] == agent.server.id("proxy")
    assert site.collector.seen == {("/otlp", None, "bonafide")}
