"""The sizes on the wire and the large limits of docs/limits.md, at their value and past it, under a cap."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from harness import pki, receiver
from harness.bad_clients import Clients, Grpc, Listener, capped
from harness.bonafide import Daemon, Server, binary
from harness.limits import KIB, MIB, answer, capped_server, csr, field, fill, migration, padding, refusal, revoking
from harness.listeners import FEDERATION_PORT, Deployment, call, channel, fetch, status_line
from harness.sandbox import Sandbox, Word, eventually


@pytest.fixture
def deployment(sandbox: Sandbox) -> Iterator[Deployment]:
    with receiver.service():
        yield Deployment(sandbox)


def test_a_message_is_read_up_to_its_limit(deployment: Deployment) -> None:
    agent, signer = deployment.agent.socket, deployment.signer().address
    assert isinstance(signer, Path)
    for path, method, limit in [
        (deployment.server.socket, "/spire.api.server.entry.v1.Entry/CountEntries", 4 * MIB),
        (agent, "/SpiffeWorkloadAPI/FetchJWTSVID", 16 * KIB),
        (agent, "/SpiffeWorkloadAPI/ValidateJWTSVID", 144 * KIB),
        (agent, "/bonafide.v1.Authorizer/Authorize", 144 * KIB),
        (agent, "/envoy.service.auth.v3.Authorization/Check", 256 * KIB),
        (agent, "/envoy.service.secret.v3.SecretDiscoveryService/FetchSecrets", 256 * KIB),
        (signer, "/v1.ExternalJWTSigner/Metadata", MIB),
    ]:
        with channel(path) as to:
            assert refusal(to, method, padding(limit)) == refusal(to, method, b""), method
            assert refusal(to, method, padding(limit + 1)).startswith("OUT_OF_RANGE"), method


def test_a_name_and_a_token_are_read_up_to_their_limits(deployment: Deployment) -> None:
    with channel(deployment.agent.socket) as to:
        authorize = [field(3, receiver.AUDIENCE) + field(4, "a" * size) for size in (8 * KIB, 8 * KIB + 1)]
        at, past = (refusal(to, "/bonafide.v1.Authorizer/Authorize", request) for request in authorize)
        assert (at, "at most 8 KiB" in past) == ("", True)
        validate = [field(1, "api") + field(2, "t" * size) for size in (128 * KIB, 128 * KIB + 1)]
        at, past = (refusal(to, "/SpiffeWorkloadAPI/ValidateJWTSVID", request) for request in validate)
        assert ("128 KiB" in at, "128 KiB" in past) == (False, True)


def test_fields_of_admin_calls_are_read_up_to_their_limits(deployment: Deployment) -> None:
    deployment.server.admin("ksa", "invite", "--cluster", "c")
    missing = f"{deployment.sandbox.directory}/" + "directory/" * 190

    def target(size: int) -> bytes:
        return field(1, "c") + field(2, missing.ljust(size, "x"))

    def evidence(size: int) -> bytes:
        return field(1, field(1, field(1, "join_token") + field(2, b"x" * size)) + field(2, field(1, csr(KIB))))

    cases: list[tuple[str, int, Callable[[int], bytes], str]] = [
        ("bonafide.v1.Ksa/AddTarget", 2048, target, "up to 2048 bytes"),
        ("bonafide.v1.Migrations/CreateMigration", 5_000_000, lambda n: migration(n, "api", n), "5000000 rounds"),
        ("spire.api.server.agent.v1.Agent/AttestAgent", 128 * KIB, evidence, "at most 128 KiB"),
        ("spire.api.server.svid.v1.SVID/MintX509SVID", 64 * KIB, lambda size: field(1, csr(size)), "at most 64 KiB"),
    ]
    with channel(deployment.server.socket) as to:
        for method, limit, request, cause in cases:
            assert cause not in refusal(to, f"/{method}", request(limit))
            assert cause in refusal(to, f"/{method}", request(limit + 1))


@pytest.mark.parametrize(
    ("method", "announced", "limit"),
    [
        ("SpiffeWorkloadAPI/FetchJWTSVID", 16, 4096),
        ("SpiffeWorkloadAPI/ValidateJWTSVID", 16 * KIB + 1, 256),
        ("envoy.service.secret.v3.SecretDiscoveryService/StreamSecrets", 16, 2048),
    ],
    ids=["calls", "large requests", "SDS streams"],
)
def test_one_process_has_its_share_of_the_agent(
    deployment: Deployment, method: str, announced: int, limit: int
) -> None:
    listener, speaks = deployment.workload_api(), Grpc(f"/{method}", announced)

    def refused() -> int:
        lines = deployment.agent.get("/metrics").splitlines()
        return sum(int(line.split()[-1]) for line in lines if '"ResourceExhausted"' in line)

    with Clients(listener) as clients:
        for count in [*[64] * (limit // 64), 1]:
            clients.sending(speaks.unsent(count))
        eventually(refused, "a refusal")
        listener.serve()
        assert refused() == 1


def test_an_http_request_is_read_up_to_its_limits(deployment: Deployment) -> None:
    federation, outbound = deployment.federation(), deployment.outbound()
    inbound = Listener(outbound.daemon, receiver.PORT, outbound.speaks, outbound.serve, federation.tls)
    for listener, limit in [
        (federation, 16 * KIB),
        (deployment.metrics(), 16 * KIB),
        (deployment.forward_auth(), 32 * KIB),
        (inbound, 64 * KIB),
        (deployment.console(), 64 * KIB),
    ]:
        usual = listener.speaks.calls(1)
        at, past = (usual[:-2] + b"x: ".ljust(size - len(usual) - 2, b"x") + b"\r\n\r\n" for size in (limit, limit + 1))
        assert (answer(listener, at), answer(listener, past)) == (answer(listener, usual), b"431"), limit

    def get(target: str, headers: int = 0) -> bytes:
        return f"GET {target} HTTP/1.1\r\nhost: localhost\r\n".encode() + b"x: x\r\n" * headers + b"\r\n"

    assert [answer(federation, get("/?nonce=" + "n" * size)) for size in (128, 129)] == [b"200", b"400"]
    long_paths = [get(receiver.REPORT.ljust(size, "1")) for size in (8 * KIB, 8 * KIB + 1)]
    assert [answer(outbound, request) for request in long_paths] == [b"200", b"403"]
    assert [answer(inbound, get("/", more)) == b"431" for more in (99, 100)] == [False, True]

    for at_limit, past_limit, cause in [
        ("a=".ljust(64 * KIB, "a"), "a=".ljust(64 * KIB + 1, "a"), "at most 64 KiB"),
        (*("&".join(f"p{n}=a" for n in range(count)) for count in (32, 33)), "at most 32 parameters"),
    ]:
        with pytest.raises(AssertionError, match="grant_type"):
            fetch(FEDERATION_PORT, "/broker/token", at_limit)
        with pytest.raises(AssertionError, match=cause):
            fetch(FEDERATION_PORT, "/broker/token", past_limit)


def broker_rule(number: int) -> bytes:
    texts = {1: f"r{number}", 2: "spiffe://a.test/w", 4: "other", 5: f"role{number}", 6: "a", 8: "p"}
    return b"".join(field(*pair) for pair in texts.items()) + field(9, 60)


def revocations(number: int) -> bytes:
    """1 MiB of IDs and tokens for each of the first 40, and then one token."""
    tokens = [field(1, field(4, f"{number:032x}{index:032x}")) for index in range(512)]
    ids = (f"spiffe://a.test/{number}/{index}/".ljust(2048 - 64, "x") for index in range(480))
    return b"".join([*tokens, *(field(1, field(1, one)) for one in ids)]) if number < 40 else tokens[0]


COLLECTIONS = {
    "clusters": ("Ksa/InviteSigner", 1000, lambda n: field(1, f"c{n}") + field(2, 600), 20, "at most 1000 clusters"),
    "broker rules": ("Broker/SetBrokerRule", 10_000, broker_rule, 50, "at most 10000 rules"),
    "revocations": ("Revoker/Revoke", 40, revocations, 1, "40 MiB"),
}


@pytest.mark.slow("fills a server to its limits")
@pytest.mark.parametrize("name", COLLECTIONS)
def test_a_collection_fills_at_a_level_cost_and_then_refuses(sandbox: Sandbox, name: str) -> None:
    method, count, request, at_once, cause = COLLECTIONS[name]
    server = capped_server(sandbox)
    refused = fill(server, f"/bonafide.v1.{method}", count, request, at_once)
    assert refused.startswith("RESOURCE_EXHAUSTED")
    assert cause in refused
    server.json("status")


@pytest.mark.slow("fills a server to its limits")
def test_migrations_and_targets_fill_and_then_refuse(sandbox: Sandbox) -> None:
    server = capped_server(sandbox)
    server.admin("policy", "set", "--audience", "api", sandbox.write("empty.cedar", ""))
    refused = fill(server, "/bonafide.v1.Migrations/CreateMigration", 64, lambda n: migration(n, "api"))
    assert "an audience 64 at a time" in refused

    def group(number: int) -> bytes:
        return field(1, "m0") + field(4, field(1, f"g{number}") + field(2, f"spiffe://a.test/{number}"))

    assert "up to 100 groups" in fill(server, "/bonafide.v1.Migrations/ChangeMigration", 100, group)

    server.admin("ksa", "invite", "--cluster", "c")
    target = f"{sandbox.directory}/keys"
    refused = fill(server, "/bonafide.v1.Ksa/AddTarget", 16, lambda n: field(1, "c") + field(2, f"{target}{n}"))
    assert "at most 16 targets" in refused


@pytest.mark.slow("fills a server to its limits")
def test_a_policy_costs_the_same_among_thousands_and_a_prune_makes_room(sandbox: Sandbox) -> None:
    server, method = capped_server(sandbox), "/bonafide.v1.Policies/SetPolicy"
    assert fill(server, method, 2000, lambda number: field(1, f"small{number}"), at_once=20) == ""
    refused = fill(server, method, 32, lambda n: field(1, f"a{n}") + field(2, "//".ljust(2 * MIB - 1, "x") + "\n"))
    assert "at most 64 MiB" in refused
    server.admin("apply", "--prune", "-f", sandbox.write("one.toml", "[[policy]]\naudience = 'new'\ntext = '// new'"))


@pytest.mark.slow("fills a server to its limits")
def test_a_list_needs_paging_past_200000_entries(sandbox: Sandbox) -> None:
    server, service = capped_server(sandbox), "/spire.api.server.entry.v1.Entry"
    rest = field(3, field(1, "a.test") + field(2, "/node")) + field(4, field(1, "t") + field(2, "x"))

    def batch(number: int, size: int = 5000) -> bytes:
        ids = (field(1, "a.test") + field(2, f"/{number}/{index}") for index in range(size))
        return b"".join(field(1, field(2, one) + rest) for one in ids) + field(2, b"")

    # The 41st call holds no entry.
    assert fill(server, f"{service}/BatchCreateEntry", 40, lambda n: batch(n, 5000 if n < 40 else 0)) == ""
    with channel(server.socket) as to:
        assert refusal(to, f"{service}/ListEntries", field(2, b"")) == ""
        call(to, f"{service}/BatchCreateEntry", batch(40, 1))
        assert "more than 200000 items" in refusal(to, f"{service}/ListEntries", field(2, b""))


@pytest.mark.slow("seventeen keys")
def test_a_signer_imports_sixteen_keys(server: Server) -> None:
    sandbox = server.sandbox
    keys = [pki.issue(sandbox, f"key{number}", "p256")[1].read_text() for number in range(17)]

    def flags(count: int) -> list[Word]:
        invite, directory = server.admin("ksa", "invite", "--cluster", "c"), sandbox.directory / f"s{count}"
        place: list[Word] = ["--name", directory.name, "--data-dir", directory, "--socket", directory / "s"]
        file = sandbox.write("keys.pem", "".join(keys[:count]))
        return ["--cluster", "c", "--join", invite, *place, "--import-key", file]

    assert "at most 16 keys" in sandbox.attempt(binary(), "ksa", "signer", *flags(17)).stderr
    Daemon(sandbox, "ksa signer", *flags(16))


@pytest.mark.slow("files of hundreds of megabytes")
@pytest.mark.parametrize(
    ("command", "text", "mebibytes"),
    [(["apply", "-f"], "", 128), (["import", "spire", "--file"], '{"entries": []}', 512)],
)
def test_a_large_file_is_read_up_to_its_limit(server: Server, command: list[str], text: str, mebibytes: int) -> None:
    path = server.sandbox.write("large", text.ljust(mebibytes * MIB))
    run: list[Word] = [*capped(64, 10 * mebibytes), binary(), *command, path, "--server", f"unix://{server.socket}"]
    server.sandbox.run(*run)
    with path.open("a") as file:
        file.write(" ")
    assert f"limit of {mebibytes} MiB" in server.sandbox.attempt(*run).stderr
    run[run.index(path)] = "/dev/zero"
    assert f"limit of {mebibytes} MiB" in server.sandbox.attempt(*run).stderr


@pytest.mark.slow("a long list of revocations")
def test_readers_that_stall_hold_up_no_other_addresss_large_statement(sandbox: Sandbox) -> None:
    deployment = Deployment(sandbox)
    with channel(deployment.server.socket) as to:
        # More than the kernel takes of an answer that nobody reads.
        for number in range(6):
            call(to, "/bonafide.v1.Revoker/Revoke", revoking(number))
    federation = deployment.federation()
    with Clients(federation) as clients:
        stalled = [clients.sending(federation.speaks.calls(1)) for _ in range(12)]
        # Once each has the start of an answer or a refusal, all that they can hold is held.
        assert sorted(status_line(client)[9:] for client in stalled) == [b"200"] * 2 + [b"503"] * 10
        assert len(fetch(FEDERATION_PORT, "/?nonce=n")) > 4 * MIB
