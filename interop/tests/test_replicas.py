"""Real servers as replicas on one PostgreSQL."""
# Each lambda is done with before its loop moves on.
# ruff: noqa: B023

import itertools
import json
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness import network, pki
from harness.bonafide import Agent, Server, binary
from harness.federation import PARTNER, Origin, accept_offer, edge
from harness.peers import CHECKOUT
from harness.postgres import PORT, Postgres, Replicas
from harness.relay import Relay
from harness.sandbox import Sandbox, eventually

ROOT = "unix:uid:0"


@pytest.fixture
def postgres(sandbox: Sandbox) -> Postgres:
    return Postgres(sandbox)


def workload(agent: Agent, *arguments: str) -> subprocess.CompletedProcess[str]:
    return agent.sandbox.attempt(binary(), "svid", *arguments, env={"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"})


def token(agent: Agent, audience: str, *flags: str) -> str:
    return eventually(lambda: workload(agent, "fetch", "jwt", "--audience", audience, *flags).stdout.strip(), "a token")


def refusal(agent: Agent, audience: str, jwt: str) -> str:
    env = {"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"}
    return agent.sandbox.attempt(binary(), "svid", "validate", "--audience", audience, env=env, stdin=jwt).stderr


def entry_ids(server: Server) -> set[str]:
    return {entry["id"] for entry in json.loads(server.admin("entry", "list", "--output", "json"))}


@contextmanager
def traffic(agents: list[Agent]) -> Iterator[list[str]]:
    """Asks each agent for tokens that only a server can give, and for its certificate. Yields the outcomes."""
    outcomes, done = [], threading.Event()

    def ask(agent: Agent) -> None:
        for number in itertools.takewhile(lambda _: not done.wait(0.02), itertools.count()):
            for request in (("jwt", "--audience", f"new-{number}"), ("x509",)):
                answer = workload(agent, "fetch", *request)
                outcomes.append(answer.stderr if answer.returncode else "")

    with ThreadPoolExecutor(len(agents)) as pool:
        askers = [pool.submit(ask, agent) for agent in agents]
        try:
            yield outcomes
        finally:
            done.set()
        for asker in askers:
            asker.result()


def test_the_store_suite_passes(postgres: Postgres) -> None:
    build = ["cargo", "test", "--locked", "--workspace", "--test", "suite", "--no-run", "--message-format", "json"]
    with network.with_registries():
        messages = map(json.loads, subprocess.check_output(build, cwd=CHECKOUT, text=True).splitlines())
    [suite] = [one["executable"] for one in messages if one.get("executable") and "/store/" in one["manifest_path"]]
    assert "test result: ok" in postgres.sandbox.run(suite, env={"BONAFIDE_TEST_STORE": postgres.url})
    assert int(postgres.sql("SELECT count(*) FROM pg_database WHERE datname LIKE 'suite%'")) >= 10


def test_any_replica_answers_for_the_whole_fleet(postgres: Postgres) -> None:
    with Replicas(postgres) as replicas:
        first, second, third = servers = replicas.servers
        assert len({server.admin("bundle", "show", "--format", "spiffe") for server in servers}) == 1
        assert len(first.json("status")["keys"]) == 4
        assert "single replica" not in first.admin("status")

        # The next heartbeat is 30 seconds away, so only notifications can carry all this.
        agent = Agent(first, address=second.address)
        web = third.create_entry("web", agent.id, [ROOT])["id"]
        assert web in entry_ids(third)
        third.create_entry("receiver", agent.id, [ROOT])
        jwt = token(agent, "api", "--id", web)
        eventually(lambda: all(server.nodes()[0]["connected"] for server in servers), "each replica to see the node")
        first.admin("revoke", "id", web)
        eventually(lambda: "revoked" in refusal(agent, "api", jwt), "the revocation")
        eventually(lambda: third.json("revoke", "status")["confirmed"] == 1, "the node's confirmation")
        third.admin("revoke", "drill", "--timeout", "10s")


def test_a_token_admits_one_node_however_many_replicas_are_asked(postgres: Postgres) -> None:
    with Replicas(postgres) as replicas:
        sandbox, first = postgres.sandbox, replicas.servers[0]
        invite = first.admin("node", "invite", "--id", first.id("node"), "--address", first.address).strip()
        agents = []
        for number, address in enumerate(replicas.addresses):
            home = sandbox.directory / f"agent-{number}"
            flags = ("--join", invite.replace(first.address, address), "--data-dir", home, "--socket", home / "s")
            agents.append(sandbox.start("agent", binary(), "agent", *flags))
        eventually(lambda: sum(agent.is_running() for agent in agents) == 1, "two agents to give up")
        assert sum("already been used" in agent.log.read_text() for agent in agents) == 2
        eventually(lambda: len(first.nodes()) == 1, "one node")


def test_a_rolling_restart_fails_no_workload_request(postgres: Postgres) -> None:
    with Replicas(postgres, "--x509-ttl", "15s") as replicas:
        agents = [replicas.agent(f"node-{number}") for number in range(2)]
        for agent in agents:
            agent.register("web", ROOT)
            token(agent, "first")
        with traffic(agents) as outcomes:
            for number in range(3):
                assert replicas.servers[number].process.stop() == 0
                goal = len(outcomes) + 10
                eventually(lambda: len(outcomes) > goal, "calls while a replica is down")
                assert replicas.holder("prune") not in (None, number), "a replica that stops hands its leases over"
                replicas.start(number)
        assert not any(outcomes), set(outcomes)
        eventually(lambda: replicas.servers[0].json("status")["connected_nodes"] == 2, "both nodes")


def test_without_the_store_trust_goes_stale_then_expires_and_recovers(postgres: Postgres) -> None:
    with Replicas(postgres, "--revocation-bound", "4s", "--max-stale", "8s") as replicas:
        agent = replicas.agent("node")
        agent.register("web", ROOT)
        jwt = token(agent, "api")
        postgres.crash()
        for server in replicas.servers:
            eventually(lambda: "has lost its store" in server.admin("status"), "the replica to say so")
        for state in ("stale", "expired"):
            eventually(lambda: state in refusal(agent, "api", jwt), f"{state} trust")
        assert not any(server.is_ready() for server in replicas.servers)
        assert workload(agent, "fetch", "jwt", "--audience", "new").returncode == 1

        postgres.start()
        eventually(lambda: not refusal(agent, "api", jwt), "fresh trust")
        assert not refusal(agent, "new", token(agent, "new"))
        eventually(lambda: all(server.is_ready() for server in replicas.servers), "every replica")
        assert "evicted" not in agent.process.log.read_text()
        assert len(replicas.servers[0].nodes()) == 1


def test_a_revocation_holds_against_a_credential_from_a_lagging_replica(postgres: Postgres) -> None:
    with Replicas(postgres, count=2) as replicas:
        current, lagging = replicas.agent("current", 0), replicas.agent("lagging", 1)
        current.register("receiver", ROOT)
        web = lagging.register("web", ROOT)
        assert not refusal(current, "before", token(lagging, "before"))
        token(current, "own")

        replicas.lag(1)
        replicas.servers[0].admin("revoke", "id", web, "--reissue")
        signed_since = token(lagging, "after")
        eventually(lambda: "revoked" in refusal(current, "after", signed_since), "the refusal")
        replicas.links[1].mend()
        eventually(lambda: not refusal(current, "after", token(lagging, "after")), "a new token")
        assert "revoked" in refusal(lagging, "after", signed_since)


def test_an_agent_leaves_a_replica_that_has_lost_the_store(postgres: Postgres) -> None:
    with Replicas(postgres, "--revocation-bound", "10s", count=2) as replicas:
        agent = replicas.agent("node")
        agent.register("web", ROOT)
        token(agent, "api")
        own = [server.json("status")["replicas"][0]["connected_nodes"] for server in replicas.servers]
        replicas.links[own.index(1)].cut()
        other = replicas.servers[own.index(0)]
        later = other.create_entry("later", agent.id, [ROOT])["id"]
        eventually(lambda: later in workload(agent, "fetch", "x509").stdout, "an entry from the other replica")


@pytest.mark.slow("waits out two bounds")
def test_one_replica_polls_a_partner_for_all_until_it_dies(postgres: Postgres) -> None:
    origin = Origin(postgres.sandbox, domain=PARTNER)
    with Replicas(postgres, "--revocation-bound", "6s") as replicas:
        poller = eventually(lambda: [holder] if (holder := replicas.holder("poll")) is not None else [], "a holder")[0]
        others = [server for number, server in enumerate(replicas.servers) if number != poller]
        accept_offer(others[0], origin)

        def stays_fresh() -> None:
            eventually(lambda: all(edge(server, PARTNER)["state"] == "fresh" for server in others), "a fresh edge")
            polls: set[str] = set()
            while len(polls) < 8:
                shown = [edge(server, PARTNER) for server in others]
                assert [one["state"] for one in shown] == ["fresh", "fresh"]
                polls.add(shown[0]["last_poll"])

        stays_fresh()
        connections = postgres.sandbox.run("ss", "-Htnp", "state", "established", "dport", "8443")
        assert str(replicas.servers[poller].process.pid) in connections
        replicas.servers[poller].process.kill()
        stays_fresh()
        assert replicas.holder("poll") not in (None, poller)
        assert "silent for" in others[0].admin("status")


def test_a_replica_that_was_away_catches_up_also_past_the_pruned_log(postgres: Postgres) -> None:
    with Replicas(postgres, count=2) as replicas:
        (writer, away), agent = replicas.servers, replicas.agent("node", 1)
        for prunes in (False, True):
            gone = writer.create_entry(f"gone-{prunes}", agent.id, [ROOT])
            eventually(lambda: gone["id"] in workload(agent, "fetch", "x509").stdout, "the first entry")
            replicas.links[1].cut()
            writer.admin("entry", "delete", gone["entry_id"])
            new = writer.create_entry(f"new-{prunes}", agent.id, [ROOT])["id"]
            if prunes:
                postgres.sql("DELETE FROM bonafide_log WHERE revision < (SELECT max(revision) FROM bonafide_log)")
            replicas.links[1].mend()
            eventually(lambda: new in workload(agent, "fetch", "x509").stdout, "the second entry")
            assert gone["id"] not in workload(agent, "fetch", "x509").stdout
            assert entry_ids(away) == entry_ids(writer)
            assert ("read the whole store again" in away.process.log.read_text()) == prunes


def test_a_store_that_went_back_or_is_from_a_newer_release_is_refused(postgres: Postgres) -> None:
    with Replicas(postgres, "--revocation-bound", "2s", count=1) as replicas:
        [server] = replicas.servers
        server.create_entry("web", server.id("node"), [ROOT])
        postgres.sql("DELETE FROM bonafide_log WHERE revision = (SELECT max(revision) FROM bonafide_log)")
        eventually(lambda: "has lost revision" in server.admin("status") and not server.is_ready(), "the refusal")
        server.process.stop()
        server = replicas.start(0)

        postgres.sql("UPDATE bonafide_format SET version = 99")
        eventually(lambda: "newer release" in server.admin("status"), "the refusal")
        server.process.stop()
        everything = "SELECT (SELECT max(revision) FROM bonafide_log), (SELECT count(*) FROM bonafide_replicas)"
        before = postgres.sql(everything)
        with pytest.raises(AssertionError):
            replicas.start(0)
        assert "format 99, from a newer release" in postgres.sandbox.processes[-1].log.read_text()
        assert postgres.sql(everything) == before

        postgres.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        with pytest.raises(AssertionError):
            replicas.start(0)
        assert "gone or empty" in postgres.sandbox.processes[-1].log.read_text()


def standby(postgres: Postgres) -> Callable[[], str]:
    """Stops replicating now. Returns its promotion, which ends every connection."""
    tables = [f"bonafide_{name}" for name in ("records", "log", "audit")]
    copy = "".join(f"CREATE TABLE old_{table} AS TABLE {table};" for table in tables)
    postgres.sql(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {copy} COMMIT")
    put_back = "".join(f"DELETE FROM {table}; INSERT INTO {table} TABLE old_{table};" for table in tables)
    end = "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = 'bonafide'"
    return lambda: postgres.sql(put_back + end)


@pytest.mark.parametrize("later_writes", [1, pytest.param(8, marks=pytest.mark.slow("the same, past the journal"))])
def test_a_failover_that_one_replica_misses_loses_no_revocation_unnoticed(
    postgres: Postgres, later_writes: int
) -> None:
    with Replicas(postgres, count=2) as replicas:
        informed, unaware = replicas.servers
        replicas.links[1].cut()
        promote = standby(postgres)
        for name in ("one", "two", "three"):
            informed.admin("revoke", "id", informed.id(name))
        informed.process.kill()
        promote()
        replicas.links[1].mend()
        for number in range(later_writes):
            unaware.admin("revoke", "id", unaware.id(f"later-{number}"))

        with pytest.raises(AssertionError):
            replicas.start(0)
        assert f"the revocation of {informed.id('three')}" in postgres.sandbox.processes[-1].log.read_text()
        (postgres.sandbox.directory / "replica-0/journal").unlink()
        assert "later-0" in replicas.start(0).admin("revoke", "list")


def test_a_full_reload_takes_no_store_that_lacks_what_the_journal_has(postgres: Postgres) -> None:
    with Replicas(postgres, "--revocation-bound", "10s", count=2) as replicas:
        informed, unaware = replicas.servers
        replicas.links[1].cut()
        promote = standby(postgres)
        for name in ("one", "two", "three"):
            informed.admin("revoke", "id", informed.id(name))
        replicas.links[0].cut()
        promote()
        replicas.links[1].mend()
        unaware.admin("revoke", "id", unaware.id("later"))
        postgres.sql("DELETE FROM bonafide_log WHERE revision < (SELECT max(revision) FROM bonafide_log)")

        replicas.links[0].mend()
        eventually(lambda: "has lost revision" in informed.admin("status"), "the refusal")
        assert informed.id("three") in informed.admin("revoke", "list")
        assert informed.id("three").encode() in (postgres.sandbox.directory / "replica-0/journal").read_bytes()


def test_a_database_that_takes_no_writes_is_not_even_read(sandbox: Sandbox) -> None:
    # A standby says the same of itself.
    postgres = Postgres(sandbox, default_transaction_read_only="on")
    flags = ("--trust-domain", "a.test", "--data-dir", sandbox.directory / "server", "--store", postgres.url)
    refused = sandbox.attempt(binary(), "server", "--listen", "127.0.0.1:0", *flags)
    assert refused.returncode == 1
    assert "does not allow writes" in refused.stderr


def test_agents_carry_on_after_a_failover_that_lost_only_entries(postgres: Postgres) -> None:
    with Replicas(postgres, count=1) as replicas:
        [server], agent = replicas.servers, replicas.agent("node")
        agent.register("web", ROOT)
        token(agent, "first")
        promote = standby(postgres)
        lost = agent.register("lost", ROOT)
        eventually(lambda: lost in workload(agent, "fetch", "x509").stdout, "the entry")
        promote()
        eventually(lambda: "has lost revision" in server.admin("status"), "the refusal")
        server.process.stop()
        later = replicas.start(0).create_entry("later", agent.id, [ROOT])["id"]
        eventually(lambda: later in workload(agent, "fetch", "x509").stdout, "the agent to follow again")


@pytest.mark.slow("waits for a silent host")
def test_a_database_host_that_hangs_is_passed_over(postgres: Postgres) -> None:
    hung = Relay(PORT)
    hung.hold()
    try:
        hosts = f"127.0.0.1:{hung.port},127.0.0.1:{PORT}"
        server = Server(postgres.sandbox, "--store", f"postgres://postgres@{hosts}/postgres")
        server.create_entry("web", server.id("node"), [ROOT])
        assert hung.accepted == 1
    finally:
        hung.close()


def test_serving_an_agent_reads_nothing_from_the_database(postgres: Postgres) -> None:
    with Replicas(postgres, "--revocation-bound", "1h", count=1) as replicas:
        agent = replicas.agent("node")
        agent.register("web", ROOT)
        eventually(lambda: workload(agent, "fetch", "x509").returncode == 0, "a certificate")
        before = replicas.links[0].bytes_sent
        for number in range(10):
            token(agent, f"audience-{number}")
        assert replicas.servers[0].nodes()
        assert entry_ids(replicas.servers[0])
        assert replicas.links[0].bytes_sent == before


def test_tls_checks_the_database_and_no_password_is_shown(sandbox: Sandbox) -> None:
    root, stranger = pki.issue(sandbox, "root", "p256"), pki.issue(sandbox, "stranger", "p256")
    certificate, key = pki.issue(sandbox, "database", "p256", root, "-addext", "subjectAltName=DNS:localhost")
    client = pki.issue(sandbox, "bonafide", "p256", root)
    os.chmod(key, 0o600)
    postgres = Postgres(sandbox, ssl="on", ssl_cert_file=certificate, ssl_key_file=key, ssl_ca_file=root[0])
    postgres.sql("CREATE ROLE bonafide LOGIN PASSWORD 'p@ss/word'")
    postgres.sql("CREATE DATABASE identity OWNER bonafide")
    rules = "host postgres postgres all trust\nhostssl identity bonafide all scram-sha-256 clientcert=verify-full\n"
    (postgres.directory / "pg_hba.conf").write_text(rules)
    postgres.crash()
    postgres.start()

    def url(host: str = "localhost", roots: object = root[0], password: str = ":p%40ss%2Fword") -> str:
        files = f"sslrootcert={roots}&sslcert={client[0]}&sslkey={client[1]}"
        return f"postgres://bonafide{password}@{host}:{PORT}/identity?sslmode=require&{files}"

    for bad, cause in [
        (url(roots=stranger[0]), "UnknownIssuer"),
        (url(host="127.0.0.1"), "not valid for name"),
        (url(password=":wrong-word"), "password authentication failed"),
        (url(password=":p@ss/word"), "percent-encode"),
        (url().split("?")[0], "no encryption"),
    ]:
        flags = ("--trust-domain", "a.test", "--data-dir", sandbox.directory / "refused", "--store", bad)
        refused = sandbox.attempt(binary(), "server", "--listen", "127.0.0.1:0", *flags)
        assert refused.returncode
        assert cause in refused.stderr, refused.stderr
        assert not re.search(r"ss(/|%2F)word|wrong-word", refused.stderr)

    server = Server(sandbox, env={"BONAFIDE_STORE": url(password=""), "PGPASSWORD": "p@ss/word\r\n"})
    assert server.json("status")["store"] == "postgres://localhost/identity"
    assert (
        postgres.sql("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'bonafide'") == "t"
    )


def test_replicas_go_through_rotations_on_one_key_set(postgres: Postgres) -> None:
    with Replicas(postgres, "--refresh-hint", "1s", "--max-svid-ttl", "6s", "--revocation-bound", "20s") as replicas:
        agents = [replicas.agent(f"node-{number}", number) for number in range(3)]
        for agent in agents:
            agent.register("web", ROOT)
            token(agent, "first")
        with traffic(agents) as outcomes:
            replicas.servers[1].admin("rotate", "x509", "--wait", "--skip-prompt")
        assert not any(outcomes), set(outcomes)
        old = token(agents[0], "api")
        replicas.servers[2].admin("rotate", "jwt", "--emergency", "--wait", "--skip-prompt")
        for agent in agents:
            assert refusal(agent, "api", old)
            assert not refusal(agents[0], "api", token(agent, "api"))
        eventually(lambda: len({str(server.json("status")["keys"]) for server in replicas.servers}) == 1, "one key set")
        assert [key["version"] for key in replicas.servers[0].json("status")["keys"]] == [2, 2, 1, 1]


def test_a_domain_moves_to_postgres_and_back_with_what_any_replica_has_journaled(postgres: Postgres) -> None:
    sandbox, backup = postgres.sandbox, postgres.sandbox.directory / "backup"
    with Replicas(postgres, count=2) as replicas:
        agent, (first, second) = replicas.agent("node"), replicas.servers
        agent.register("web", ROOT)
        first.admin("backup", backup)
        first.admin("revoke", "id", first.id("stolen"))
        eventually(lambda: "stolen" in second.admin("revoke", "list"), "the second replica to follow")
        first.process.kill()
        second.process.kill()
        restore = (binary(), "restore", backup, "--kek-file", replicas.kek, "--data-dir")
        journal = sandbox.directory / "replica-1/journal"
        sandbox.run(*restore, sandbox.directory / "embedded", "--other-journal", journal)
        alone = Server(sandbox, "--kek-file", replicas.kek, name="embedded", listen=replicas.addresses[0])
        assert "stolen" in alone.admin("revoke", "list")
        assert token(agent, "embedded")

        alone.admin("backup", backup)
        alone.process.stop()
        to_postgres = (*restore, sandbox.directory / "embedded", "--store", postgres.url)
        assert "not empty" in sandbox.attempt(*to_postgres).stderr
        postgres.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        sandbox.run(*to_postgres)
        assert all("stolen" in replicas.start(number).admin("revoke", "list") for number in range(2))
        assert token(agent, "shared")

        # The embedded store is still there, and a slip in the options must not bring it back to life.
        again = ("--kek-file", replicas.kek)
        Server(sandbox, *again, "--store", postgres.url, name="embedded").process.stop()
        with pytest.raises(AssertionError):
            Server(sandbox, *again, name="embedded")
        assert "has moved to PostgreSQL" in sandbox.processes[-1].log.read_text()
