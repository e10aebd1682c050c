"""A server whose PostgreSQL has a streaming standby, which is promoted."""

from contextlib import closing

import pytest
from test_replicas import ROOT, entry_ids, refusal, token

from harness.bonafide import Agent, Server, binary
from harness.postgres import PORT, STANDBY_PORT, Postgres, Standby
from harness.relay import Relay
from harness.sandbox import Sandbox, Word, eventually

BOTH = f"postgres://postgres@127.0.0.1:{STANDBY_PORT},127.0.0.1:{PORT}/postgres"
FLAGS: list[Word] = ["--store", BOTH, "--revocation-bound", "10s"]


def test_a_standby_is_used_only_once_it_is_promoted(sandbox: Sandbox) -> None:
    primary = Postgres(sandbox)
    standby, server = Standby(primary), Server(sandbox, *FLAGS)
    agent = Agent(server)
    web = agent.register("web", ROOT)
    before = token(agent, "api")
    standby.catch_up()
    primary.crash()

    eventually(lambda: "does not allow writes" in server.admin("status"), "the store to count as lost")
    env = {"BONAFIDE_SERVER": f"unix://{server.socket}"}
    assert sandbox.attempt(binary(), "revoke", "id", web, env=env).returncode == 1
    flags = ("--trust-domain", "a.test", "--data-dir", "second", "--listen", "127.0.0.1:0", "--store", standby.url)
    second = sandbox.attempt(binary(), "server", *flags)
    assert (second.returncode, "does not allow writes" in second.stderr) == (1, True)

    standby.promote()
    eventually(lambda: "does not allow writes" not in server.admin("status"), "the store to be back")
    server.admin("revoke", "id", web, "--reissue")
    eventually(lambda: "revoked" in refusal(agent, "api", before), "the revocation")
    assert not refusal(agent, "api", token(agent, "api"))
    assert entry_ids(server) == {agent.id, web}


@pytest.mark.slow("other tests have the same failover, with tables that are put back")
def test_a_standby_that_lagged_is_noticed_and_the_journal_brings_its_revocation_back(sandbox: Sandbox) -> None:
    primary = Postgres(sandbox)
    with closing(Relay(PORT)) as replication:
        standby, server = Standby(primary, replication.port), Server(sandbox, *FLAGS)
        agent = Agent(server)
        web = agent.register("web", ROOT)
        stolen = token(agent, "api")
        standby.catch_up()
        replication.cut()
        server.admin("revoke", "id", web, "--reissue")
        primary.crash()
        standby.promote()

    eventually(lambda: "has lost revision" in server.admin("status"), "the refusal")
    server.process.stop()
    agent.server = server = Server(sandbox, *FLAGS, listen=server.address)
    assert web in server.admin("revoke", "list")
    later = agent.register("later", ROOT)
    assert not refusal(agent, "api", token(agent, "api", "--id", later))
    assert "revoked" in refusal(agent, "api", stolen)
