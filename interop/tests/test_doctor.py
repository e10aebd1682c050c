"""`bonafide doctor`, where causing a finding takes a wrong clock, another user, a key manager or PostgreSQL."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence

import pytest

from harness import pki
from harness.bonafide import DOMAIN, Agent, Server, binary
from harness.clock import FakeClock
from harness.federation import PARTNER, Origin, accept_offer
from harness.key_managers import SoftHsm, Vault
from harness.postgres import Postgres, Replicas
from harness.sandbox import Sandbox, Word, as_user, eventually


def doctor(sandbox: Sandbox, *words: Word, env: Mapping[str, Word] | None = None, user: Sequence[Word] = ()) -> str:
    """A line for each finding."""
    program = sandbox.directory / "bonafide" if user else binary()
    done = sandbox.attempt(*user, program, "doctor", *words, "--output", "json", env=env)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (1 if report["failures"] else 0)
    return "".join(f"{one['level']} {one['check']}: {one['message']}\n" for one in report["findings"])


def of_server(sandbox: Sandbox, *flags: Word, name: str = DOMAIN) -> list[Word]:
    place: list[Word] = ["--data-dir", sandbox.directory / name, "--listen", "127.0.0.1:0"]
    return ["server", "--trust-domain", DOMAIN, *place, *flags]


def ask(server: Server) -> str:
    return doctor(server.sandbox, "--server", server.socket)


def test_a_wrong_clock_is_found_on_a_node_an_operator_and_a_partner(sandbox: Sandbox, server: Server) -> None:
    clock = FakeClock(sandbox, "wrong", 30)
    agent = Agent(server, env=clock.env)
    agent.register("operator", "unix:uid:0", flags=["--admin"])
    accept_offer(server, Origin(sandbox, domain=PARTNER, env=clock.env))
    eventually(lambda: "warning clock: the clock of the furthest node" in ask(server), "the node's skew")
    assert f"warning clock: the clock of {PARTNER} is" in ask(server)

    remote = {"BONAFIDE_SERVER": f"https://{server.address}", "SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"}
    eventually(lambda: "ok clock: this machine's clock" in doctor(sandbox, env=remote), "the operator's SVID")
    assert "warning clock: this machine's clock is" in doctor(sandbox, env=remote | clock.env)

    node: list[Word] = ["agent", "--data-dir", sandbox.directory / f"{DOMAIN}-node", "--socket", agent.socket]
    assert "ok clock: this machine's clock" in doctor(sandbox, *node)
    for seconds in (-7200, 7200):
        assert "failure clock: this machine's clock is" in doctor(
            sandbox, *node, env=FakeClock(sandbox, "far", seconds).env
        )
    server.process.stop()
    report = doctor(sandbox, *of_server(sandbox), env=FakeClock(sandbox, "far", -3 * 86400).env)
    assert "failure clock: by this machine's clock" in report
    assert f"ok partner: the endpoint of {PARTNER} answers" in doctor(sandbox, *of_server(sandbox))


def test_another_user_is_told_what_it_lacks_and_root_may_look_at_any(sandbox: Sandbox, server: Server) -> None:
    sandbox.share(binary(), "bonafide")
    report = doctor(sandbox, *of_server(sandbox), user=as_user(4001))
    assert "failure data directory: can't write in" in report
    assert "failure socket: this user may not connect" in report
    # It can't see the store, which is no sign that there is none.
    assert "ok store" not in report

    server.process.stop()
    os.chown(server.socket.parent, 4001, 4001)
    assert "ok data directory: only user 4001" in doctor(sandbox, *of_server(sandbox))
    assert "failure data directory: other users" in doctor(sandbox, *of_server(sandbox), user=as_user(4002))


@pytest.mark.parametrize("kind", [SoftHsm, pytest.param(Vault, marks=pytest.mark.slow("it installs Vault"))])
def test_a_key_manager_that_is_gone_is_found(sandbox: Sandbox, kind: type[SoftHsm] | type[Vault]) -> None:
    manager = kind(sandbox)
    flags: list[Word] = [*manager.flags, "--kek-wrapper", manager.new_wrapper("kek")]

    def report() -> str:
        return doctor(sandbox, *of_server(sandbox, *flags), env=manager.env)

    assert "has wrapped nothing yet" in report()
    Server(sandbox, *flags, env=manager.env)
    assert "ok key manager: all" in report()
    manager.take_away()
    assert "failure key manager" in report()
    assert manager.secret not in report()


def test_postgres_a_silent_replica_and_a_copied_data_directory(sandbox: Sandbox) -> None:
    postgres = Postgres(sandbox)
    assert "holds nothing yet" in doctor(sandbox, *of_server(sandbox, "--store", postgres.url))
    assert postgres.sql("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'bonafide%'") == "0"

    with Replicas(postgres, "--revocation-bound", "5s", count=2) as replicas:
        first, second = replicas.servers
        flags: list[Word] = ["--store", postgres.url, "--kek-file", replicas.kek]
        words = of_server(sandbox, *flags, name="replica-0")
        assert all(line.startswith("ok ") for line in doctor(sandbox, *words).splitlines())

        second.process.kill()
        eventually(lambda: "warning replicas" in ask(first), "the silent replica")
        assert "bonafide_server_twin 0" in first.get("/metrics")

        copy = sandbox.directory / "copy"
        copy.mkdir(mode=0o700)
        shutil.copy(first.socket.with_name("replica"), copy)
        twin = Server(sandbox, *flags, "--revocation-bound", "5s", name="copy")
        for server in (first, twin):
            eventually(lambda server=server: "failure replicas" in ask(server), "the twin")  # type: ignore[misc]
            assert "another server has this replica's ID" in server.process.log.read_text()
        eventually(lambda: "bonafide_server_twin 1" in first.get("/metrics"), "the gauge")
        eventually(lambda: "has this replica's ID" in first.admin("status"), "the note")
        twin.process.stop()
        eventually(lambda: "failure" not in ask(first), "the twin to be forgotten")

        postgres.crash()
        eventually(lambda: "the server has lost its store" in ask(first), "the lost store")
        assert "failure store: can't read the store" in doctor(sandbox, *words)


def test_a_server_whose_token_is_gone_has_no_heartbeat(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    flags: list[Word] = [*hsm.flags, "--signing-keys", "pkcs11", "--revocation-bound", "2s"]
    server = Server(sandbox, *flags, env=hsm.env)
    assert "keys open, with the PKCS#11 token" in doctor(sandbox, *of_server(sandbox, *flags), env=hsm.env)
    hsm.take_away()
    eventually(lambda: "failure store: there has been no heartbeat" in ask(server), "the late heartbeat")
    assert "bonafide_server_can_sign 0" in server.get("/metrics")


@pytest.mark.slow("it waits for a scheduled rotation")
def test_a_rotation_that_fails_or_is_held_is_found(sandbox: Sandbox) -> None:
    certificate, key = pki.issue(sandbox, "root", "p256")
    schedule = ["--rotate-every", "8s", "--publish-ahead", "3s", "--ca-ttl", "1h", "--max-svid-ttl", "5s"]
    bounds = ["--refresh-hint", "1s", "--revocation-bound", "2s"]
    server = Server(sandbox, *schedule, *bounds, "--upstream-cert", certificate, "--upstream-key", key)
    key.unlink()
    sandbox.start("maintenance", binary(), "maintenance", "--server", server.socket, "--", "sleep", "600")
    eventually(lambda: "failure rotation: the x509 key can't rotate" in ask(server), "the failure")
    eventually(lambda: "warning rotation: the jwt key's rotation is held" in ask(server), "the hold")
    assert 'bonafide_server_rotation_overdue{purpose="jwt"} 1' in server.get("/metrics")
