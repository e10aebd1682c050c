"""An agent whose wall clock jumps, under libfaketime, or that is suspended."""

from contextlib import closing

import pytest

from harness.bonafide import Agent, Server
from harness.clients import UNAVAILABLE, Client
from harness.clock import FakeClock, Suspend
from harness.relay import Relay
from harness.sandbox import Sandbox, eventually


@pytest.mark.parametrize("server_state", ["up", "down"])
def test_expired_svids_are_withheld_after_a_jump(sandbox: Sandbox, server: Server, server_state: str) -> None:
    clock = FakeClock(sandbox, "agent")
    agent = Agent(server, env=clock.env)
    client = Client.of("go", sandbox, agent.socket)
    spiffe_id = agent.register("web", "unix:uid:0", ttl=600)
    client.wait_for(spiffe_id)
    token = client.call("jwt", "reports")["token"]
    client.call("validate", "reports", token)
    if server_state == "down":
        assert server.process.stop() == 0
        client.call("x509")

    # The client keeps the true time, so it would accept whatever the agent handed out.
    clock.set(2 * 3600)
    assert client.attempt("x509").get("status") == UNAVAILABLE
    assert client.attempt("jwt", "reports").get("status") == UNAVAILABLE
    assert "expired" in client.attempt("validate", "reports", token)["error"]

    if server_state == "up":
        clock.set(0)
        client.wait_for(spiffe_id)
        client.call("validate", "reports", client.call("jwt", "reports")["token"])
    assert agent.process.stop() == 0


@pytest.mark.slow("it sleeps for an SVID's lifetime")
def test_a_suspend_ages_svids_and_trust_though_no_other_clock_has_counted_it(sandbox: Sandbox) -> None:
    server, suspend = Server(sandbox, "--revocation-bound", "10s", listen="127.0.0.1:8081"), Suspend(sandbox)
    with closing(Relay(8081)) as network:
        agent = Agent(server, env=suspend.env, address=f"127.0.0.1:{network.port}")
        client = Client.of("go", sandbox, agent.socket)
        web = agent.register("web", "unix:uid:0", flags=["--x509-ttl", "12s"])
        client.wait_for(web)
        token = client.call("jwt", "reports")["token"]
        client.call("validate", "reports", token)

        with suspend.of(agent.process, 13):
            # The heartbeat that it then finds on waking must not count as new.
            received = network.bytes_received
            eventually(lambda: network.bytes_received > received, "a heartbeat")
            network.cut()
        assert "stale" in client.attempt("validate", "reports", token).get("error", "")
        # The client keeps the true time, and would give an error of its own for an expired SVID.
        assert client.attempt("x509").get("status") == UNAVAILABLE
        eventually(lambda: "wall clock has jumped" in agent.process.log.read_text(), "the agent's clocks to differ")

        network.mend()
        client.wait_for(web)
        eventually(lambda: client.attempt("validate", "reports", token) == {"id": web}, "trust to be fresh")
