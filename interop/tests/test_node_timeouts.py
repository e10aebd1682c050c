"""The default time-outs of the agent, its clients, the proxy, the console and `doctor`, waited out side by side."""

import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from harness import receiver
from harness.bad_clients import Clients
from harness.bonafide import Agent, Server, binary
from harness.console import Console
from harness.http2 import GRPC, OK, Http2, fields
from harness.listeners import Deployment, status_line
from harness.proxy_rig import NO_CONTENT, Rig
from harness.sandbox import Sandbox, Word

# Seconds by which a loaded machine may be late, and a wait may have begun before it is timed.
LATE, EARLY = 5, 1


def rest_of(connection: socket.socket) -> bytes:
    connection.settimeout(90)
    try:
        return connection.recv(1 << 16)
    except OSError as error:
        return b"still open" if isinstance(error, TimeoutError) else b""


@pytest.mark.slow("waits out 75 seconds")
def test_each_wait_ends_at_its_stated_time(sandbox: Sandbox) -> None:
    deployment, hung = Deployment(sandbox), Server(sandbox, domain="hung.test")
    hung_agent, console = Agent(hung), Console(sandbox, f"unix://{hung.socket}")
    session = console.ask("session", console.token)[1]["session"]
    of_server, of_agent = ["--server", f"unix://{hung.socket}"], f"unix://{hung_agent.socket}"
    invite = hung.admin("node", "invite", "--id", hung.id("new"), "--address", hung.address).strip()

    def output(*words: Word, **env: Word) -> str:
        done = sandbox.attempt(binary(), *words, env=env)
        return done.stdout + done.stderr

    with (
        Clients(deployment.workload_api()) as clients,
        Rig(deployment) as rig,
        Rig(deployment, "timeouts.idle = '8s'", port=7010) as hasty,
        hung_agent.process.paused(),
        hung.process.paused(),
        ThreadPoolExecutor(16) as pool,
    ):
        waits = {}

        def expect(what: str, earliest: float, latest: float, wait: Callable[[], object], outcome: str) -> None:
            began = time.monotonic()
            waits[what] = earliest, latest, outcome, pool.submit(lambda: (repr(wait()), time.monotonic() - began))

        kept_alive = rig.ask("inbound")
        pooled = rig.accept()
        unanswered = rig.ask("inbound")
        rig.accept()
        expect("timeouts.response", 60, 60, partial(rest_of, unanswered), " 504 ")
        pooled.sendall(NO_CONTENT)
        assert b" 204 " in rest_of(kept_alive)
        expect("timeouts.keep_alive", 75, 77, partial(rest_of, kept_alive), "b''")
        expect("timeouts.pool", 22.5, 30, partial(rest_of, pooled), "b''")
        expect("timeouts.connect", 5, 5, partial(status_line, rig.ask("stuck")), " 502")
        expect(
            "timeouts.idle", 8, 10, partial(rest_of, hasty.ask("outbound", b"GET " + receiver.REPORT.encode())), "b''"
        )

        idle, caller = Http2(clients.silent()), Http2(clients.silent())
        caller.open(fields("POST", "/SpiffeWorkloadAPI/FetchJWTSVID") | GRPC, (16).to_bytes(5), ends=False)
        expect("the agent's call", 60, 60, partial(caller.until, lambda: caller.ended, 90), "None")
        fetch = partial(output, "svid", "fetch", "x509", "--socket", of_agent)
        expect("the library's call", 30, 30, fetch, "didn't answer within 30s")

        expect("the console's call", 30, 30, partial(console.ask, "entries", session), "(503")
        link = ["console", "--link-ttl", "6s", "--server", f"unix://{deployment.server.socket}"]
        expect("the console's link", 6, 6, partial(output, *link), "nobody opened the link")

        expect("doctor at a server", 10, 10, partial(output, "doctor", *of_server), "did not answer in time")
        as_workload = partial(output, "doctor", SPIFFE_ENDPOINT_SOCKET=of_agent)
        expect("doctor at an agent", 10, 10, as_workload, "did not answer in time")
        node: list[Word] = ["--join", invite, "--data-dir", "new", "--socket", sandbox.directory / "new/socket"]
        expect("doctor at a node's server", 5, 5, partial(output, "doctor", "agent", *node), "timed out")

        wrong = {}
        for what, (earliest, latest, outcome, wait) in waits.items():
            result, seconds = wait.result()
            if outcome not in result or not earliest - EARLY < seconds < latest + LATE:
                wrong[what] = seconds, result
        assert wrong == {}
        assert 'method="FetchJWTSVID",code="DeadlineExceeded"} 1' in deployment.agent.get("/metrics")
        bundles = fields("POST", "/SpiffeWorkloadAPI/FetchJWTBundles") | GRPC
        assert idle.head(idle.open(bundles, bytes(5))).startswith(OK)
