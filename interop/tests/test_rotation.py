"""Rotations under traffic from go-spiffe, with SPIRE beside us, and under a clock that has moved on."""

import json
from collections.abc import Callable

import pytest
from cryptography import x509
from test_replicas import refusal, token
from test_spire_federation import SPIRE_ENDPOINT, relationship, trust_spire

from harness.bonafide import DOMAIN, Agent, Daemon, Server, binary
from harness.clients import Client, certificate, leaf, succeeded
from harness.clock import FakeClock
from harness.federation import PARTNER, Origin, accept_offer, keys
from harness.postgres import Postgres, Replicas
from harness.sandbox import Json, Sandbox, Word, eventually
from harness.spire import SpireAgent, SpireCli, SpireServer, needs_spire

DAY = 24 * 3600
GRANT: list[Word] = ["--grant", "reports:Read", "--max-svid-ttl", "24h"]


def schedule(hint: int) -> list[Word]:
    """The quickest rotations that this refresh hint allows with SVIDs of 10 s."""
    notice = 3 * hint + 1
    return [
        *("--refresh-hint", f"{hint}s", "--max-svid-ttl", "10s", "--publish-ahead", f"{notice}s"),
        *("--rotate-every", f"{notice + 11}s", "--rotate-continuity-every", "12s", "--rotate-audit-every", "12s"),
    ]


def rotations(server: Server) -> dict[str, Json]:
    return {key["purpose"]: key for key in server.json("rotate", "status")["keys"]}


def has_rotated(server: Server, times: int) -> bool:
    return all(min(key["publicKeyVersions"]) > times for key in rotations(server).values())


def emergency(server: Server, purpose: str) -> None:
    server.admin("rotate", purpose, "--emergency", "--wait", "--skip-prompt")


def wait_for_keys(caller: Client, receiver: Client) -> None:
    eventually(lambda: "id" in receiver.attempt("verify", "reports", caller.call("jwt", "reports")["token"]), "keys")


def converse(one: tuple[Client, str], other: tuple[Client, str], is_over: Callable[[], bool]) -> set[x509.Name]:
    """Handshakes and tokens both ways, none of which may fail. Returns the issuers of `one`'s certificates."""
    wait_for_keys(one[0], other[0])
    wait_for_keys(other[0], one[0])
    listener = other[0].start("serve", 9000, one[1])
    succeeded(listener.read())
    dialer, issuers = one[0].start("dial", 9000, other[1]), set()
    for _ in range(20_000):
        dialer.prompt()
        succeeded(dialer.read())
        issuers.add(certificate(succeeded(listener.read())["peer"]).issuer)
        for (caller, caller_id), (receiver, _) in ((one, other), (other, one)):
            jwt = caller.call("jwt", "reports")["token"]
            for check in ("verify", "validate"):
                assert receiver.call(check, "reports", jwt) == {"id": caller_id}
        if is_over():
            return issuers
    raise AssertionError("the rotations did not end")


def workload(agent: Agent, partner: str) -> tuple[Client, str]:
    spiffe_id = agent.register("web", "unix:uid:0", flags=["--federates-with", partner])
    client = Client.of("go", agent.sandbox, agent.socket)
    client.wait_for(spiffe_id)
    return client, spiffe_id


@pytest.mark.slow("three rotations take a minute")
def test_no_call_between_two_domains_fails_through_three_rotations_of_every_key(sandbox: Sandbox) -> None:
    origin = Origin(sandbox, *schedule(1), domain=PARTNER)
    server = Server(sandbox, "--federation-listen", "127.0.0.1:8445", *schedule(1))
    accept_offer(server, origin, *GRANT)
    offer = sandbox.write("second-offer", server.admin("federation", "offer"))
    origin.admin("federation", "add", "--offer", offer, "--allow", f"spiffe://{DOMAIN}", *GRANT)
    ours, theirs = workload(Agent(origin), DOMAIN), workload(Agent(server), PARTNER)
    assert len(converse(ours, theirs, lambda: has_rotated(origin, 3) and has_rotated(server, 3))) >= 4
    for one in (origin, server):
        one.admin("audit", "verify")


def federated_spire(origin: Origin) -> SpireServer:
    spire = SpireServer(origin.sandbox, SPIRE_ENDPOINT + '\nexperimental { cache_reload_interval = "100ms" }')
    spire.cli.text("federation", "create", *relationship(origin))
    spire.cli.text("federation", "refresh", "-id", f"spiffe://{PARTNER}")
    return spire


@needs_spire
def test_no_call_with_a_spire_partner_fails_through_three_rotations(sandbox: Sandbox) -> None:
    # SPIRE polls every 15 s at best, which three hints must outlast.
    origin = Origin(sandbox, *schedule(7), domain=PARTNER)
    spire = federated_spire(origin)
    trust_spire(origin, spire, *GRANT)
    spire_agent, their_id = SpireAgent(spire.cli, spire.address), f"spiffe://{DOMAIN}/web"
    entry = ["-spiffeID", their_id, "-parentID", spire_agent.id, "-selector", "unix:uid:0"]
    spire.cli.text("entry", "create", *entry, "-federatesWith", f"spiffe://{PARTNER}")
    theirs = Client.of("go", sandbox, spire_agent.socket)
    theirs.wait_for(their_id)
    assert len(converse(workload(Agent(origin), DOMAIN), (theirs, their_id), lambda: has_rotated(origin, 3))) >= 3


@needs_spire
def test_a_spire_partner_fetches_the_bundle_across_two_emergencies(sandbox: Sandbox) -> None:
    origin = Origin(sandbox, domain=PARTNER)
    spire = federated_spire(origin)
    for purpose in ("x509", "x509", "jwt"):
        emergency(origin, purpose)
    spire.cli.text("federation", "refresh", "-id", f"spiffe://{PARTNER}")
    held = json.loads(spire.cli.text("bundle", "list", "-id", f"spiffe://{PARTNER}", "-format", "spiffe"))
    assert keys(held) == keys(json.loads(origin.bundle_file().read_text()))


def serves_only_the_present_root(server: Server, client: Client) -> bool:
    [root] = x509.load_pem_x509_certificates(server.admin("bundle", "show").encode())
    roots, update = client.attempt("roots", DOMAIN).get("roots", []), client.attempt("x509")
    return [certificate(one) for one in roots] == [root] and "svids" in update and leaf(update).issuer == root.subject


@needs_spire
def test_a_spire_agent_comes_through_an_emergency_that_it_slept_through(sandbox: Sandbox, server: Server) -> None:
    spire_agent = SpireAgent(SpireCli(sandbox, server.socket), server.address)
    client = Client.of("go", sandbox, spire_agent.socket)
    client.wait_for(spire_agent.register("web", "unix:uid:0"))
    cached = client.call("jwt", "reports")["token"]

    emergency(server, "jwt")
    eventually(lambda: client.call("jwt", "reports")["token"] != cached, "the cached token to go")
    assert "error" in client.attempt("validate", "reports", cached)
    client.call("validate", "reports", client.call("jwt", "reports")["token"])

    emergency(server, "x509")
    spire_agent.process.until(lambda: serves_only_the_present_root(server, client), "new SVIDs")
    spire_agent.process.stop()
    emergency(server, "x509")
    spire_agent.start()
    spire_agent.process.until(lambda: serves_only_the_present_root(server, client), "new SVIDs after a restart")


@needs_spire
@pytest.mark.parametrize("purpose", ["x509", "jwt"])
def test_spires_command_line_drives_a_rotation(sandbox: Sandbox, purpose: str) -> None:
    server = Server(sandbox, "--refresh-hint", "1s")
    cli = SpireCli(sandbox, server.socket)
    spire_agent = SpireAgent(cli, server.address)
    client = Client.of("go", sandbox, spire_agent.socket)
    client.wait_for(spire_agent.register("web", "unix:uid:0"))

    def credential() -> object:
        return leaf(client.call("x509")).issuer if purpose == "x509" else client.call("jwt", "reports")["token"]

    def step(verb: str, *arguments: Word) -> Json:
        return cli.json("localauthority", purpose, verb, *arguments)

    before, old = credential(), step("show")["active"]["authority_id"]
    new = step("prepare")["prepared_authority"]["authority_id"]
    assert rotations(server)[purpose]["publicKeyVersions"] == [1, 2]
    step("activate", "-authorityID", new)
    assert [step("show")[slot]["authority_id"] for slot in ("active", "old")] == [new, old]
    assert "current local authority" in cli.attempt("localauthority", purpose, "revoke", "-authorityID", new).stderr
    step("taint", "-authorityID", old)
    spire_agent.process.until(lambda: credential() != before, "the tainted credential to go")
    step("revoke", "-authorityID", old)
    server.admin("rotate", "status", "--wait")
    assert rotations(server)[purpose]["publicKeyVersions"] == [2]
    spire_agent.process.until(lambda: serves_only_the_present_root(server, client), "the new bundle")


def test_a_server_that_was_off_for_longer_than_its_root_lasts_starts_and_rotates(sandbox: Sandbox) -> None:
    clock = FakeClock(sandbox, "server")
    server = Server(sandbox, env=clock.env)
    invite = server.admin("node", "invite", "--id", server.id("node"), "--ttl", "500d").strip()
    address = server.address
    server.process.stop()

    clock.set(400 * DAY)
    server = Server(sandbox, env=clock.env)
    eventually(lambda: rotations(server)["continuity"]["publicKeyVersions"] == [2], "a new continuity key")
    shown = rotations(server)
    assert shown["x509"]["publicKeyVersions"] == [2]
    assert (shown["jwt"]["rotation"]["kind"], shown["jwt"]["publicKeyVersions"]) == ("scheduled", [1, 2])
    flags: list[Word] = ["--data-dir", sandbox.directory / "node", "--socket", sandbox.directory / "run/agent.sock"]
    Daemon(sandbox, "agent", "--join", invite.replace(address, server.address), *flags, env=clock.env)

    # The scheduled rotation holds no lock yet, and an operator's takes it over.
    server.admin("maintenance", "--", "true")
    assert server.json("rotate", "jwt", "--skip-prompt")["publicKeyVersions"] == [1, 2]


def test_a_scheduled_rotation_waits_for_the_domains_maintenance_but_not_for_a_clusters(sandbox: Sandbox) -> None:
    server = Server(sandbox, "--rotate-continuity-every", "5s")
    env: dict[str, Word] = {"BONAFIDE_SERVER": f"unix://{server.socket}"}
    began: list[Word] = ["--", "sh", "-c", "echo {}; exec sleep 600"]
    whole = sandbox.start("maintenance", binary(), "maintenance", *began, env=env)
    whole.read()

    def held() -> bool:
        rotation = rotations(server)["continuity"]["rotation"]
        return bool(rotation and any("the maintenance of a.test" in wait["what"] for wait in rotation["waits_for"]))

    eventually(held, "the rotation to give way")
    assert whole.stop() == 128 + 15
    eventually(lambda: rotations(server)["continuity"]["publicKeyVersions"] == [2], "the rotation to end")
    server.admin("ksa", "invite", "--cluster", "k1")
    sandbox.start("maintenance", binary(), "maintenance", "--cluster", "k1", *began, env=env).read()
    eventually(lambda: min(rotations(server)["continuity"]["publicKeyVersions"]) > 2, "the next rotation")


def test_an_emergency_reaches_every_replica_and_a_lagging_one_brings_no_key_back(sandbox: Sandbox) -> None:
    with Replicas(Postgres(sandbox), count=2) as replicas:
        holder = eventually(lambda: [number] if (number := replicas.holder("rotate")) is not None else None, "a lease")[
            0
        ]
        first, second = replicas.servers[holder], replicas.servers[1 - holder]
        current, lagging = replicas.agent("current", holder), replicas.agent("lagging", 1 - holder)
        clients = [Client.of("go", sandbox, agent.socket) for agent in (current, lagging)]
        for client, agent in zip(clients, (current, lagging), strict=True):
            client.wait_for(agent.register("web", "unix:uid:0"))

        emergency(second, "x509")
        assert all(serves_only_the_present_root(first, client) for client in clients)

        replicas.lag(1 - holder)
        first.admin("rotate", "jwt", "--emergency", "--skip-prompt")
        signed_since = token(lagging, "after")
        eventually(lambda: "current key" in refusal(current, "after", signed_since), "the refusal")
        [wait] = rotations(first)["jwt"]["rotation"]["waits_for"]
        assert wait["what"].startswith("the replica ")
        replicas.links[1 - holder].mend()
        first.admin("rotate", "status", "--wait")
        assert "current key" in refusal(lagging, "after", signed_since)
        assert not refusal(current, "after", token(lagging, "after"))
        assert first.admin("bundle", "show", "--format", "spiffe") == second.admin(
            "bundle", "show", "--format", "spiffe"
        )
