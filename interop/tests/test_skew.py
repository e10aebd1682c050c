"""Under libfaketime: a wall clock that jumps changes no age, and skew is measured and shown."""

import re
import time
from collections.abc import Callable
from datetime import datetime

import pytest

from harness.bonafide import Agent, Daemon, Server, binary
from harness.clients import Client, ids
from harness.clock import FakeClock
from harness.federation import PARTNER, Origin, accept_offer, edge
from harness.sandbox import Sandbox, Word, eventually

HOUR = 3600
# Heartbeats come at a tenth of it.
SHORT_BOUND = ("--revocation-bound", "5s")


def metric(daemon: Daemon, ending: str) -> float:
    [value] = re.findall(rf"^\w+_{ending}(?:{{.*}})? (\S+)$", daemon.get("/metrics"), re.MULTILINE)
    return float(value)


def wait_for_skew(seconds: int, reading: Callable[[], float | None], unit: int = 1) -> None:
    # A reading includes the message's time on its way.
    eventually(lambda: (value := reading()) is not None and abs(value / unit - seconds) < 2, f"a skew of {seconds} s")


def last_poll(server: Server) -> float:
    return datetime.fromisoformat(edge(server, PARTNER)["last_poll"]).timestamp()


def test_an_agents_skew_is_shown_on_both_sides(sandbox: Sandbox) -> None:
    server, clock = Server(sandbox, *SHORT_BOUND), FakeClock(sandbox, "agent")
    agent = Agent(server, env=clock.env)
    for ahead in (90, -120, 0):
        clock.set(ahead)
        wait_for_skew(ahead, lambda: server.nodes()[0]["skew_ms"], unit=1000)
        wait_for_skew(abs(ahead), lambda: metric(server, "node_skew_seconds"))
        wait_for_skew(-ahead, lambda: metric(agent, "clock_skew_seconds"))
        assert ("A node's clock is" in server.admin("status")) == (ahead != 0)


def test_a_partners_skew_is_shown_and_adds_no_age(sandbox: Sandbox, server: Server) -> None:
    clock = FakeClock(sandbox, "partner")
    accept_offer(server, Origin(sandbox, domain=PARTNER, env=clock.env), *SHORT_BOUND)
    for ahead in (90, -120, 0):
        clock.set(ahead)
        wait_for_skew(ahead, lambda: edge(server, PARTNER)["skew_ms"], unit=1000)
        wait_for_skew(ahead, lambda: metric(server, "edge_skew_seconds"))
        shown = edge(server, PARTNER)
        assert (shown["state"], shown["last_error"]) == ("fresh", None)


@pytest.mark.parametrize("jump", [2 * HOUR, -2 * HOUR])
def test_a_jump_on_the_server_changes_no_edges_age(sandbox: Sandbox, jump: int) -> None:
    clock = FakeClock(sandbox, "server")
    server, origin = Server(sandbox, env=clock.env), Origin(sandbox, domain=PARTNER)
    accept_offer(server, origin)
    origin.process.kill()
    eventually(lambda: edge(server, PARTNER)["last_error"], "a failed poll")

    start, before = time.monotonic(), edge(server, PARTNER)
    clock.set(jump)
    eventually(lambda: abs(last_poll(server) - time.time() - jump) < 60, "a poll under the new time")
    after = edge(server, PARTNER)
    assert after["state"] == "fresh"
    assert 0 < after["age_ms"] - before["age_ms"] <= (time.monotonic() - start) * 1000 + 1


def cut_off_agent(sandbox: Sandbox, server: Server) -> tuple[FakeClock, Client, str]:
    """An agent whose server has just stopped, and a token that outlives the test's jumps."""
    clock = FakeClock(sandbox, "agent")
    agent = Agent(server, env=clock.env)
    client = Client.of("go", sandbox, agent.socket)
    client.wait_for(agent.register("web", "unix:uid:0", ttl=4 * HOUR))
    token = client.call("jwt", "reports")["token"]
    client.call("validate", "reports", token)
    assert server.process.stop() == 0
    return clock, client, token


def test_a_jump_forward_does_not_make_an_agents_trust_stale(sandbox: Sandbox, server: Server) -> None:
    clock, client, token = cut_off_agent(sandbox, server)
    # Beyond both the default revocation_bound and max_stale.
    clock.set(2 * HOUR)
    assert client.call("validate", "reports", token) == {"id": server.id("web")}
    # Which shows that the agent does read this clock.
    clock.set(5 * HOUR)
    assert "expired" in client.attempt("validate", "reports", token)["error"]


def test_a_jump_back_does_not_keep_an_agents_trust_fresh(sandbox: Sandbox) -> None:
    clock, client, token = cut_off_agent(sandbox, Server(sandbox, *SHORT_BOUND))
    # Longer than this test waits.
    clock.set(-240)
    assert "stale" in eventually(lambda: client.attempt("validate", "reports", token).get("error"), "a refusal")


def test_a_jump_back_on_the_server_changes_the_order_of_no_entry_or_revocation(sandbox: Sandbox) -> None:
    clock = FakeClock(sandbox, "server")
    server = Server(sandbox, env=clock.env)
    agent = Agent(server)
    client, older = Client.of("go", sandbox, agent.socket), agent.register("older", "unix:uid:0")
    client.wait_for(older)
    token = client.call("jwt", "reports")["token"]

    clock.set(-120)
    newer = agent.register("newer", "unix:uid:0")
    assert ids(client.wait_for(newer)) == [older, newer]
    # By the server's clock, the token was issued after this.
    server.admin("revoke", "id", older, "--reissue")
    assert "revoked" in eventually(lambda: client.attempt("validate", "reports", token).get("error"), "a refusal")
    client.call("validate", "reports", client.call("jwt", "reports")["token"])


def test_a_node_key_renews_for_90_days_after_its_svid_has_ended_and_no_longer(sandbox: Sandbox) -> None:
    clock, day = FakeClock(sandbox, "both"), 24 * HOUR
    server = Server(sandbox, "--rotate-every", "2years", env=clock.env)
    agent = Agent(server, env=clock.env)
    flags: list[Word] = ["--data-dir", sandbox.directory / "a.test-node", "--socket", agent.socket]
    agent.process.stop()
    [before] = server.nodes()

    clock.set(90 * day - HOUR)
    Daemon(sandbox, "agent", *flags, env=clock.env).process.stop()
    assert server.nodes()[0]["serial"] != before["serial"]

    clock.set(180 * day + HOUR)
    late = sandbox.start("agent", binary(), "agent", *flags, env=clock.env)
    assert late.wait() == 1
    assert "get a new invite" in late.log.read_text()
