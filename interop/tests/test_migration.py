"""A static secret's migration behind Envoy, and with its receivers on different replicas."""

import json

import pytest

from harness.bonafide import Agent, Server, binary
from harness.peers import peer
from harness.postgres import Postgres, Replicas
from harness.receiver import AUDIENCE, Caller, example, service, set_policy
from harness.sandbox import Json, Sandbox, eventually

KEY = "k-7f3a9c1e5b8d42069a7c3e1f5d9b8a24"
WITH_KEY = {"X-Api-Key": KEY}


def create(server: Server) -> None:
    secret = ("--form", "header:X-Api-Key", "--secret-file", server.sandbox.write("key.txt", KEY), "--rounds", 1000)
    rest = ("--attribute", "tenant=acme", "--quiet-period", "2s")
    server.admin("migration", "create", "key", "--audience", AUDIENCE, *secret, *rest)


def status(server: Server) -> Json:
    return server.json("migration", "status", "key")


def allowed(server: Server) -> int:
    return sum(row["allowed"] for row in status(server)["counts"] if row["path"] == "secret")


def succeeds(server: Server, *arguments: str) -> bool:
    env = {"BONAFIDE_SERVER": f"unix://{server.socket}"}
    return server.sandbox.attempt(binary(), "migration", *arguments, env=env).returncode == 0


def test_envoy_admits_a_secret_until_the_stage_is_svid_only(agent: Agent) -> None:
    server, sandbox = agent.server, agent.sandbox
    set_policy(agent)
    agent.register("reports", "unix:uid:0", flags=["--serves", AUDIENCE])
    create(server)
    without_mtls = dict.fromkeys(["require_client_certificate: true", "validation_context_sds_secret_config:"], "#")
    settings = example("envoy/envoy.yaml", {"/run/bonafide/agent.sock": agent.socket, **without_mtls})
    flags = ("-c", sandbox.write("envoy.yaml", settings), "--disable-hot-restart", "--concurrency", 1)
    envoy = sandbox.start("envoy", peer("envoy") / "envoy", *flags)
    caller = Caller(server.admin("bundle", "show"))
    envoy.until(lambda: caller.status() == 401, "its first answer")
    with service():
        answer = caller.ask(headers=WITH_KEY)
        assert (answer.values("bonafide-id"), answer.values("x-api-key")) == ([server.id("legacy/key")], [KEY])
        assert caller.ask(headers={"X-Api-Key": "guess"}).verdict == (401, "wrong_secret")
        assert caller.ask(headers={"Authorization": "Bearer junk", **WITH_KEY}).verdict == (401, "malformed")
        eventually(lambda: [user["name"] for user in status(server)["secret_users"]] == ["127.0.0.1"], "its user")

        server.admin("migration", "advance", "key", "dual")
        eventually(lambda: (now := caller.ask(headers=WITH_KEY)).headers and not now.values("x-api-key"), "its removal")
        server.admin("migration", "advance", "key", "svid-only", "--force")
        eventually(lambda: caller.ask(headers=WITH_KEY).verdict == (401, "secret_withdrawn"), "its refusal")


@pytest.mark.slow("it starts PostgreSQL and three replicas")
def test_counts_add_up_across_replicas_and_any_of_them_retires(sandbox: Sandbox) -> None:
    with Replicas(Postgres(sandbox)) as replicas:
        first, _, third = replicas.servers
        agents = [replicas.agent("one", 0), replicas.agent("two", 1)]
        set_policy(agents[0])
        for agent in agents:
            agent.register("reports", "unix:uid:0", flags=["--serves", AUDIENCE])
        create(first)
        eventually(lambda: [one["state"] for one in status(third)["receivers"]] == ["reporting"] * 2, "both reports")

        call = json.dumps({"headers": WITH_KEY, "audience": AUDIENCE, "action": "ReportRead", "tenant": "acme"})
        for agent in [*agents, *agents]:
            door = ("-H", "workload.spiffe.io: true", f"unix://{agent.socket}", "bonafide.v1.Authorizer/Authorize")
            answer = sandbox.run(peer("grpcurl") / "grpcurl", "-plaintext", "-d", "@", *door, stdin=call)
            assert json.loads(answer)["allowed"]
        eventually(lambda: [allowed(server) for server in replicas.servers] == [4] * 3, "the same sum everywhere")

        third.admin("migration", "advance", "key", "dual")
        eventually(lambda: succeeds(third, "advance", "key", "svid-only"), "a lull")
        assert third.json("migration", "drill", "key")["drill"]["receivers"] == 2
        eventually(lambda: succeeds(third, "retire", "key"), "the quiet period")
        eventually(lambda: status(first)["stage"] == "retired", "the first replica to follow")
        assert (allowed(first), status(first)["retirement"]["accounted_for"]) == (4, 2)
