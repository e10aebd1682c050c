"""The audit trail on replicas of one PostgreSQL."""

import hashlib
import json

import pytest

from harness.bonafide import Server, binary
from harness.postgres import Postgres, Replicas
from harness.sandbox import Sandbox, Word, eventually

pytestmark = pytest.mark.slow("needs PostgreSQL")

OFTEN: list[Word] = ["--audit-checkpoint-every", "100ms"]


def command(server: Server, *words: Word) -> list[Word]:
    return [binary(), "audit", *words, "--server", f"unix://{server.socket}"]


def finding(server: Server) -> str:
    return server.sandbox.attempt(*command(server, "verify")).stderr


def create(server: Server, path: str) -> None:
    server.create_entry(path, server.id("node"), ["unix:uid:0"])


def test_replicas_follow_and_sign_one_trail_and_each_finds_it_cut(sandbox: Sandbox) -> None:
    postgres = Postgres(sandbox)
    with Replicas(postgres, *OFTEN, count=2) as replicas:
        first, second = replicas.servers
        create(first, "one")
        saved = sandbox.write("saved", first.admin("audit", "checkpoint"))
        follower = sandbox.start("follower", *command(second, "--follow", "--action", "entry", "-o", "json"))
        assert follower.read()["subject"] == first.id("one")
        create(first, "two")
        assert follower.read()["subject"] == first.id("two")
        # A backup's record takes no revision, so only the trail's own notice tells the other replica.
        backups = sandbox.start("backups", *command(second, "--follow", "--action", "store", "-o", "json"))
        for name in ("first", "second"):
            first.admin("backup", sandbox.directory / f"{name}.backup")
            assert backups.read()["action"] == "store.backup"

        second.admin("rotate", "audit", "--wait", "--skip-prompt")
        for server in replicas.servers:
            server.admin("audit", "verify", "--checkpoint", saved)
        export = sandbox.write("export", second.admin("audit", "export"))
        assert "are whole" in sandbox.run(binary(), "audit", "verify", export, "--checkpoint", saved)

        postgres.sql("UPDATE bonafide_audit SET unix_ms = unix_ms + 1 WHERE sequence = 2")
        assert "record 2 has been altered" in finding(first)
        postgres.sql("DELETE FROM bonafide_audit WHERE sequence > 1")
        assert all("a server found" in finding(server) for server in replicas.servers)


def test_a_replica_believes_the_others_seals_and_no_record_without_one(sandbox: Sandbox) -> None:
    postgres = Postgres(sandbox)
    with Replicas(postgres, "--audit-checkpoint-every", "1h", count=2) as replicas:
        first, second = replicas.servers
        for path in ("one", "two"):
            create(first, path)
            second.admin("audit", "verify")
            for _ in range(2):
                first.admin("rotate", "audit", "--emergency", "--wait", "--skip-prompt")
        second.admin("audit", "verify")
        create(first, "three")
        first.process.kill()
        last = second.json("audit", "verify")

        sequence = last["last"] + 1
        numbers = b"".join(number.to_bytes(8, "big") for number in (sequence, 0, 0))
        fields = b"".join(len(field).to_bytes(8, "big") + field for field in (b"uid:7", b"node.ban", b"", b""))
        digest = hashlib.sha256(bytes.fromhex(last["hash"]) + numbers + fields).hexdigest()
        forged = f"{sequence}, 0, 0, 'uid:7', 'node.ban', '', '', decode('{digest}', 'hex'), ''"
        postgres.sql(f"INSERT INTO bonafide_audit VALUES ({forged})")
        assert f"record {sequence} was not written by a server" in finding(second)


def test_a_replica_that_was_away_or_is_new_believes_the_signed_pruning(sandbox: Sandbox) -> None:
    postgres = Postgres(sandbox)
    with Replicas(postgres, *OFTEN, "--audit-retention", "1s", count=2) as replicas:
        first, second = replicas.servers
        second.process.stop()
        create(first, "one")
        left = "SELECT count(*) FROM bonafide_audit WHERE action NOT LIKE 'audit.%'"
        eventually(lambda: postgres.sql(left) == "0", "the trail to be pruned")
        assert replicas.start(1).json("audit", "verify")["pruned"] > 0

        replicas.servers[1].process.stop()
        (second.socket.parent / "audit-checkpoint").unlink()
        assert replicas.start(1).json("audit", "verify")["pruned"] > 0
        assert "broken" not in first.process.log.read_text()


def test_holders_are_the_same_on_every_replica(sandbox: Sandbox) -> None:
    with Replicas(Postgres(sandbox), count=2) as replicas:
        first, second = replicas.servers
        agent = replicas.agent("node", 0)
        web = agent.register("web", "unix:uid:0")
        eventually(
            lambda: sandbox.attempt(binary(), "svid", "fetch", "x509", "--socket", agent.socket).stdout, "an SVID"
        )
        [held] = second.json("audit", "holders", web)["holdings"]
        assert held["node"] == json.loads(first.admin("audit", "--action", "node.attest", "-o", "json"))["subject"]
