"""Slow, stalled, flooding and vanishing clients on each listener, beside one that behaves."""

import time
from collections.abc import Iterator
from socket import create_connection

import pytest

from harness import receiver
from harness.bad_clients import (
    Clients,
    Listener,
    beside,
    descriptors,
    flooding,
    is_closed,
    memory_mib,
    slow,
    stalled,
    vanishing,
)
from harness.listeners import DESCRIPTORS, Deployment
from harness.sandbox import Sandbox, eventually

# Seconds. Under the 10 after which daemons drop a silent client, so that waiting those out doesn't pass.
PROMPTLY = 8
# The first rounds fill the allocator's pools. Within this many, one must add less than this.
MOST_ROUNDS, LEAK_MIB = 16, 1
# Upstream connections that a proxy keeps for reuse.
POOLED = 8


def thorough(name: str) -> object:
    return pytest.param(name, marks=pytest.mark.slow("a few seconds for each listener"))


LISTENERS = [
    *("api", "federation", "metrics", "workload_api", "inbound"),
    *map(
        thorough,
        ("admin", "broker", "sds", "ext_authz", "forward_auth", "signer", "console", "inbound_http2", "outbound"),
    ),
]


@pytest.fixture
def deployment(sandbox: Sandbox) -> Iterator[Deployment]:
    with receiver.service():
        yield Deployment(sandbox)


def assert_served(listener: Listener) -> None:
    began = time.monotonic()
    listener.serve()
    assert time.monotonic() - began < PROMPTLY


@pytest.mark.parametrize("name", LISTENERS)
def test_a_good_client_is_served_and_the_bad_ones_leave_nothing_behind(deployment: Deployment, name: str) -> None:
    listener: Listener = getattr(deployment, name)()
    listener.serve()
    daemon, memory = listener.daemon, [0.0]
    usual = descriptors(daemon) + (POOLED if "bound" in name else 0)

    def has_let_go() -> bool:
        return descriptors(daemon) <= usual

    while len(memory) < 3 or memory[-1] - memory[-2] >= LEAK_MIB:
        assert len(memory) <= MOST_ROUNDS, f"its memory keeps growing: {memory}"
        with Clients(listener) as clients:
            for misbehave in (slow, stalled, flooding, vanishing):
                misbehave(clients)
            assert_served(listener)
        daemon.until(has_let_go, "its descriptors to come back")
        memory.append(memory_mib(daemon))

    count = 2 * DESCRIPTORS if listener.is_public else DESCRIPTORS // 4
    with beside(listener, lambda clients: clients.crowd(count, hosts=16)):
        assert_served(listener)
        assert deployment.server.is_ready()
    daemon.until(has_let_go, "its descriptors to come back")
    assert "can't accept" not in daemon.log.read_text()
    assert daemon.stop() == 0


def test_a_crowd_pushes_out_no_caller_that_has_shown_the_proxy_a_credential(deployment: Deployment) -> None:
    listener, roots = deployment.inbound(), deployment.server.admin("bundle", "show")
    token = {"authorization": f"Bearer {deployment.token(receiver.AUDIENCE)}"}
    certified = receiver.Caller(roots, receiver.svid_files(deployment.agent, "caller"))
    with Clients(listener) as clients:
        callers = [(certified.connect(), {}), (receiver.Caller(roots).connect(), token)]
        for connection, headers in callers:
            clients.callback(connection.close)
            assert connection.ask(headers=headers).status == 200
        # From their address, so that they would be its oldest strangers.
        crowd = [clients.enter_context(create_connection(("127.0.0.1", receiver.PORT))) for _ in range(DESCRIPTORS)]
        eventually(lambda: is_closed(crowd[-1]), "the room to be full")
        clients.crowd(2, hosts=2)
        eventually(lambda: is_closed(crowd[1]), "two to make way")
        assert not is_closed(crowd[2])
        assert [connection.ask(headers=headers).status for connection, headers in callers] == [200, 200]


@pytest.mark.slow("waits out a minute")
def test_each_listener_drops_a_stalled_client_at_its_stated_time(deployment: Deployment) -> None:
    api, federation, broker = deployment.api(), deployment.federation(), deployment.broker()
    metrics, inbound, console = deployment.metrics(), deployment.inbound(), deployment.console()
    cases = [
        ("the API's handshake", api, None, 10),
        ("the API without a credential", api, api.speaks.calls(1), 60),
        ("the federation handshake", federation, None, 10),
        ("a federation request's head", federation, federation.speaks.calls(1)[:-3], 20),
        ("the broker's form", broker, broker.speaks.calls(1)[:-3], 10),
        ("the console's head", console, console.speaks.calls(1)[:-3], 5),
        ("a scrape", metrics, metrics.speaks.calls(1)[:-3], 10),
        ("the proxy's handshake", inbound, None, 10),
        ("the proxy's first head", inbound, inbound.speaks.calls(1)[:-3], 10),
    ]
    with Clients(api) as every:
        waiting = {}
        for what, listener, payload, seconds in cases:
            clients, began = every.enter_context(Clients(listener)), time.monotonic()
            waiting[what] = (clients.silent() if payload is None else clients.sending(payload), began + seconds)
        while waiting:
            for what, (client, due) in list(waiting.items()):
                assert time.monotonic() < due + PROMPTLY, f"{what} was not timed out"
                if is_closed(client):
                    assert time.monotonic() > due - 2, f"{what} was timed out early"
                    del waiting[what]
            time.sleep(0.1)


@pytest.mark.slow("thousands of connections")
@pytest.mark.parametrize(("name", "share"), [("api", 2048), ("federation", 2048)])
def test_one_address_has_its_share_of_connections_and_no_more(sandbox: Sandbox, name: str, share: int) -> None:
    listener: Listener = getattr(Deployment(sandbox, descriptors=16_384), name)()
    with Clients(listener) as clients:
        crowd = clients.crowd(share + 1, hosts=1)
        eventually(lambda: is_closed(crowd[-1]), "the last one to be refused")
        assert not any(map(is_closed, crowd[:-1]))
        assert_served(listener)
