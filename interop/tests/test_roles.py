"""Roles and approvals on replicas of one PostgreSQL, and beside SPIRE's command line."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from subprocess import CompletedProcess

import pytest

from harness.bonafide import Agent, Server, binary
from harness.postgres import Postgres, Replicas
from harness.sandbox import Sandbox, eventually
from harness.spire import SpireCli, needs_spire

pytestmark = pytest.mark.slow("needs PostgreSQL")


class Admins:
    """`alice`, `bob` and `carol`, who are admins, and whose agent follows the first replica."""

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.first, self.second = replicas.servers
        self.agent: Agent = replicas.agent("office", 0)
        for name in ("alice", "bob", "carol"):
            self.first.admin("role", "grant", "admin", "--id", self.agent.register(name, "unix:uid:0"), "--unlimited")
        for server in replicas.servers:
            self.wait_for_role(server, "carol")

    def wait_for_role(self, server: Server, name: str) -> None:
        eventually(lambda: self.attempt(server, name, "role", "mine").returncode == 0, f"the role of {name}")

    def attempt(self, server: Server, name: str, *words: str) -> CompletedProcess[str]:
        env = {
            "BONAFIDE_SERVER": f"https://{server.address}",
            "BONAFIDE_AS": server.id(name),
            "SPIFFE_ENDPOINT_SOCKET": f"unix://{self.agent.socket}",
        }
        return server.sandbox.attempt(binary(), *words, env=env)

    def create(self, path: str) -> list[str]:
        return ["entry", "create", "--id", self.first.id(path), "--parent", self.first.id("n"), "--selector", "a:b"]

    def on_both(self, name: str, *words: str) -> list[CompletedProcess[str]]:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda server: self.attempt(server, name, *words), self.replicas.servers))


@pytest.fixture
def admins(sandbox: Sandbox) -> Iterator[Admins]:
    with Replicas(Postgres(sandbox), count=2) as replicas:
        yield Admins(replicas)


def proposal_in(outcome: CompletedProcess[str]) -> str:
    found = re.search(r"waits as proposal (\S+)", outcome.stderr)
    assert found, outcome
    return found[1]


def test_a_lagging_replica_judges_a_write_by_the_store(admins: Admins) -> None:
    first, second, link = admins.first, admins.second, admins.replicas.links[1]

    def before_it_hears_of(change: list[str], name: str) -> CompletedProcess[str]:
        admins.replicas.lag(1)
        first.admin(*change)
        with ThreadPoolExecutor(1) as pool:
            write = pool.submit(admins.attempt, second, name, *admins.create(f"by-{name}"))
            # It still admits the caller.
            assert admins.attempt(second, name, "role", "mine").returncode == 0
            link.mend()
            return write.result()

    withdrawal = ["role", "withdraw", "admin", "--id", first.id("carol")]
    assert "holds no role" in before_it_hears_of(withdrawal, "carol").stderr
    proposal_in(before_it_hears_of(["approvals", "require"], "alice"))
    assert "/by-" not in second.admin("entry", "list")


def test_replicas_share_a_proposal_and_use_an_approval_once(admins: Admins) -> None:
    first, second = admins.first, admins.second
    first.admin("approvals", "require")
    (proposal,) = {proposal_in(outcome) for outcome in admins.on_both("alice", *admins.create("web"))}
    assert "another identity" in admins.attempt(second, "alice", "proposal", "approve", proposal).stderr
    assert sorted(outcome.returncode for outcome in admins.on_both("bob", "proposal", "approve", proposal)) == [0, 1]
    eventually(lambda: first.id("web") in second.admin("entry", "list"), "the entry")

    invite = ["node", "invite", "--id", first.id("new")]
    proposal = proposal_in(admins.attempt(first, "alice", *invite))
    assert admins.attempt(second, "bob", "proposal", "approve", proposal).returncode == 0
    granted, waiting = sorted(admins.on_both("alice", *invite), key=lambda outcome: outcome.returncode)
    assert granted.returncode == 0
    assert proposal_in(waiting) != proposal

    assert admins.attempt(second, "bob", "revoke", "id", first.id("alice")).returncode == 0
    assert "revoked" in admins.attempt(first, "bob", "proposal", "approve", proposal_in(waiting)).stderr


@needs_spire
def test_spires_command_line_is_audited_as_a_bypass(sandbox: Sandbox, server: Server) -> None:
    server.admin("approvals", "require")
    cli = SpireCli(sandbox, server.socket)
    cli.text("entry", "create", "-spiffeID", server.id("web"), "-parentID", server.id("n"), "-selector", "unix:uid:7")
    token = cli.join_token(server.id("n"))
    assert server.json("status")["entries"] == 2
    trail = server.admin("audit", "--output", "json")
    assert [json.loads(line)["action"] for line in trail.splitlines()].count("approval.bypass") == 2
    assert token not in trail
