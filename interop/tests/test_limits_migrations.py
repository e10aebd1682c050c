"""The limits of docs/limits.md on migrations, at their value and past it, under a cap."""

import grpc
import pytest

from harness.bad_clients import capped
from harness.bonafide import Agent
from harness.limits import KIB, capped_server, field, fill, migration, refusal
from harness.listeners import call, channel
from harness.sandbox import PATIENCE, Json, Sandbox, eventually

CREATE, CHANGE = "/bonafide.v1.Migrations/CreateMigration", "/bonafide.v1.Migrations/ChangeMigration"
REPORT = "/bonafide.v1.Local/ReportCounts"


@pytest.mark.slow("fills a server to its limits")
def test_all_migrations_have_16_mib_of_members(sandbox: Sandbox) -> None:
    server = capped_server(sandbox)
    assert fill(server, CREATE, 256, lambda number: migration(number, f"a{number}")) == ""

    def members(number: int) -> bytes:
        ids = [f"spiffe://a.test/{number}/{index}/".ljust(2 * KIB, "x") for index in range(32)]
        listed = ids if number < 256 else ["spiffe://a"]
        return field(1, f"m{number}") + field(4, field(1, "g") + b"".join(field(2, one) for one in listed))

    assert "16 MiB of members" in fill(server, CHANGE, 256, members)
    server.admin("migration", "group", "m0", "g", "--member", "spiffe://a.test/few")
    with channel(server.socket) as to:
        call(to, CHANGE, members(256))


@pytest.mark.slow("a thousand receivers")
def test_a_node_has_1024_receivers_and_a_migration_names_1000_users(sandbox: Sandbox) -> None:
    server = capped_server(sandbox)
    agent = Agent(server, wrapper=capped(1024, 512))
    agent.register("api", "unix:uid:0", flags=["--serves", "api"])
    with channel(server.socket) as to:
        call(to, CREATE, migration(0, "api"))

    def status(what: str) -> list[Json]:
        return list(server.json("migration", "status", "m0")[what])

    def report(receiver: int, sequence: int = 1) -> bytes:
        """Of one user of its own, and of some for whom it had no room."""
        users = (field(6, field(1, name) + field(2, 1)) for name in ("others", f"user{receiver}"))
        return field(1, "m0") + b"\x11" + receiver.to_bytes(8, "little") + field(3, sequence) + b"".join(users)

    # The agent is a receiver itself.
    eventually(lambda: [one["state"] for one in status("receivers")] == ["reporting"], "the agent's report")
    with channel(agent.socket) as to:
        stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = to.unary_unary(REPORT)
        header = (("workload.spiffe.io", "true"),)
        # At once, so that they share commits.
        calls = [stub.future(report(number), timeout=PATIENCE, metadata=header) for number in range(1100)]
        refused = [number for number, one in enumerate(calls) if one.exception()]
        assert (len(refused), len(status("receivers"))) == (1100 - 1023, 1024)
        assert "up to 1024 receivers" in refusal(to, REPORT, report(refused[0]))
        call(to, REPORT, report(next(number for number in range(1100) if number not in refused), 2))

        users = {one["name"]: one["calls"] for one in status("secret_users")}
        assert (users.pop("others"), len(users)) == (1023 + 23, 1000)

        lost = next(one["name"] for one in status("receivers") if one["workload"])
        server.admin("migration", "write-off", "m0", lost, "--reason", "crashed")
        assert [bool(refusal(to, REPORT, report(number))) for number in refused[:2]] == [False, True]

        rows = (field(5, field(1, str(number).ljust(64, "g")) + field(3, 2**63)) for number in range(256))
        names = (field(6, field(1, str(number).ljust(512, "u")) + field(2, 2**63)) for number in range(126))
        assert refusal(to, REPORT, report(refused[0], 2) + b"".join([*rows, *names])) == "", "the largest report"
