"""Envoy gets its secrets and its decisions from the agent, configured as in examples/envoy."""

import json
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing

import pytest

from harness import pki
from harness.bonafide import Agent, Daemon, binary
from harness.federation import PARTNER, Origin, accept_offer
from harness.peers import peer
from harness.receiver import AUDIENCE, SERVICE_PORT, Caller, example, service, set_policy, svid_files
from harness.sandbox import PATIENCE, Process, Word, eventually

TCP_PORT = 9444
SERVED, REVOKED = (200, None), (401, "revoked")


@pytest.fixture(autouse=True)
def _service(agent: Agent) -> Iterator[None]:
    set_policy(agent)
    with service():
        yield


def register(agent: Agent, *flags: Word) -> str:
    """Makes Envoy's entry, and returns the entry's ID."""
    return str(agent.server.create_entry("reports", agent.id, ["unix:uid:0"], "--serves", AUDIENCE, *flags)["entry_id"])


def start_envoy(agent: Agent, caller: Caller, changes: Mapping[str, Word] | None = None, status: int = 200) -> Process:
    """It answers `caller` with `status` once this returns."""
    settings = example("envoy/envoy.yaml", {"/run/bonafide/agent.sock": agent.socket, **(changes or {})})
    flags: list[Word] = ["-c", agent.sandbox.write("envoy.yaml", settings), "--disable-hot-restart"]
    envoy = agent.sandbox.start("envoy", peer("envoy") / "envoy", *flags, "--concurrency", 1)
    envoy.until(lambda: caller.status() == status, "its first answer")
    return envoy


def caller_on(node: Agent, path: str, receiver: Agent) -> Caller:
    return Caller(receiver.server.admin("bundle", "show"), svid_files(node, path))


def test_mtls_goes_on_across_renewals_and_a_restart_of_envoy(agent: Agent) -> None:
    register(agent, "--x509-ttl", "9s")
    caller = caller_on(Agent(agent.server, "clients"), "payments", agent)
    envoy, seen = start_envoy(agent, caller), set()

    def has_shown(count: int) -> bool:
        with closing(caller.connect()) as connection:
            seen.add(connection.tls.getpeercert(binary_form=True))
            assert connection.ask().verdict == SERVED
        return len(seen) >= count

    eventually(lambda: has_shown(3), "two renewals")
    envoy.kill()
    start_envoy(agent, caller)
    before = len(seen)
    eventually(lambda: has_shown(before + 2), "a renewal after the restart")
    assert "rejected" not in agent.process.log.read_text()


def test_envoy_goes_on_after_a_restart_of_the_agent(agent: Agent) -> None:
    register(agent)
    caller = caller_on(Agent(agent.server, "clients"), "payments", agent)
    envoy = start_envoy(agent, caller)

    def certificate() -> bytes | None:
        with closing(caller.connect()) as connection:
            return connection.tls.getpeercert(binary_form=True)

    before = certificate()
    assert agent.process.stop() == 0
    assert caller.ask().status == 503
    Daemon(agent.sandbox, "agent", "--data-dir", agent.sandbox.directory / "a.test-node", "--socket", agent.socket)
    envoy.until(lambda: certificate() != before and caller.status() == 200, "a secret from the new agent")


def test_the_service_gets_the_verified_identity_and_only_permitted_calls(agent: Agent) -> None:
    register(agent)
    caller = caller_on(Agent(agent.server, "clients"), "payments", agent)
    start_envoy(agent, caller)
    forged = ["Bonafide-Id", "BONAFIDE_TENANT", "bonafide-role", "X-Forwarded-Client-Cert", "X-HTTP-Method-Override"]
    answer = caller.ask(headers=dict.fromkeys(forged, "forged"))
    assert answer.values("bonafide-id") == [agent.server.id("payments")]
    assert answer.values("bonafide-tenant") == ["acme"]
    assert "forged" not in str(answer.headers)
    assert not answer.values("x-forwarded-client-cert")
    other = "/tenants/globex/reports/1"
    assert caller.ask(other, {"bonafide-tenant": "globex"}).verdict == (403, "not_permitted")
    assert caller.ask(f"/tenants/acme/reports/../../..{other}").verdict == (403, "unmapped")
    assert agent.process.read()["peer"] == agent.server.id("payments")


def test_a_revoked_peer_is_refused_on_new_resumed_and_open_connections(agent: Agent) -> None:
    register(agent)
    clients = Agent(agent.server, "clients")
    honest, stolen = caller_on(clients, "honest", agent), caller_on(clients, "payments", agent)
    start_envoy(agent, stolen)
    assert (stolen.status(TCP_PORT), honest.status(TCP_PORT)) == (200, None)

    with closing(stolen.connect()) as kept:
        assert kept.ask().verdict == SERVED
        agent.server.admin("revoke", "id", agent.server.id("payments"))
        revision = f"bonafide_agent_revision {agent.server.json('status')['revision']}\n"
        eventually(lambda: revision in agent.get("/metrics"), "the revocation to reach the agent")

        with closing(stolen.connect(session=kept.tls.session)) as resumed:
            assert resumed.tls.session_reused
            assert resumed.ask().verdict == REVOKED
        assert kept.ask().verdict == REVOKED
    assert stolen.ask().verdict == REVOKED
    assert stolen.status(TCP_PORT) is None
    assert honest.ask().verdict == SERVED


def test_a_tcp_service_is_not_connected_to_for_a_peer_that_is_denied(agent: Agent) -> None:
    register(agent)
    clients = Agent(agent.server, "clients")
    denied, allowed = caller_on(clients, "other", agent), caller_on(clients, "payments", agent)
    database = {
        "          cluster: service\n          #": "          cluster: database\n          #",
        "  clusters:\n": "  clusters:\n  - {name: database, load_assignment: {cluster_name: database, endpoints: "
        "[{lb_endpoints: [{endpoint: {address: {socket_address: "
        f"{{address: 127.0.0.1, port_value: {SERVICE_PORT + 1}}}"
        "}}}]}]}}\n",
    }
    start_envoy(agent, allowed, database)
    with socket.create_server(("127.0.0.1", SERVICE_PORT + 1)) as listener:
        listener.settimeout(PATIENCE)
        assert denied.status(TCP_PORT) is None
        with closing(allowed.connect(TCP_PORT)) as connection:
            connection.tls.sendall(b"allowed")
            with listener.accept()[0] as first:
                assert first.recv(100) == b"allowed"


@pytest.mark.parametrize("secret", ["ALL", f"spiffe://{PARTNER}"])
def test_a_running_envoy_stops_trusting_a_removed_partner(agent: Agent, secret: str) -> None:
    origin = Origin(agent.sandbox, domain=PARTNER)
    limits = ("--grant", f"{AUDIENCE}:ReportRead", "--allow-attribute", "tenant=acme")
    accept_offer(agent.server, origin, *limits)
    entry_id = register(agent, "--federates-with", PARTNER)
    partner, local = caller_on(Agent(origin), "payments", agent), caller_on(agent, "local", agent)
    envoy = start_envoy(agent, partner, {"name: ALL": f'name: "{secret}"'})
    local_status = 200 if secret == "ALL" else None
    assert local.status() == local_status

    with closing(partner.connect()) as kept:
        assert kept.ask().verdict == SERVED
        session = kept.tls.session
    agent.server.admin("federation", "remove", PARTNER)
    # No status at all: it is the handshake that fails, before ext_authz is asked.
    envoy.until(lambda: partner.status() is None, "it refuses the partner's handshake")
    with closing(partner.connect(session=session)) as resumed, pytest.raises((ssl.SSLError, ConnectionError)):
        resumed.ask()
    assert local.status() == local_status

    accept_offer(agent.server, origin, *limits)
    agent.server.admin("entry", "update", entry_id, "--federates-with", PARTNER)
    envoy.until(lambda: partner.status() == 200, "it trusts the partner again")
    assert "rejected" not in agent.process.log.read_text()


def test_a_partner_whose_chain_has_an_intermediate_is_served_over_http(agent: Agent) -> None:
    sandbox = agent.sandbox
    root = pki.issue(sandbox, "root", "p256")
    intermediate, signer = pki.issue(sandbox, "intermediate", "p256")
    sandbox.run("openssl", "x509", "-in", intermediate, "-CA", root[0], "-CAkey", root[1], "-out", intermediate)
    name = f"subjectAltName=URI:spiffe://{PARTNER}/payments"
    leaf, key = pki.issue(sandbox, "leaf", "p256", (intermediate, signer), "-addext", name)
    sandbox.write("svid.pem", leaf.read_text() + intermediate.read_text())
    sandbox.write("key.pem", key.read_text())
    agent.server.admin(
        *("federation", "add", "--trust-domain", PARTNER, "--bundle", root[0], "--allow", f"spiffe://{PARTNER}"),
        *("--grant", f"{AUDIENCE}:ReportRead", "--assign-attribute", f"spiffe://{PARTNER},tenant=acme"),
    )
    register(agent, "--federates-with", PARTNER)
    caller = Caller(agent.server.admin("bundle", "show"), sandbox.directory)
    start_envoy(agent, caller)
    assert caller.ask().values("bonafide-id") == [f"spiffe://{PARTNER}/payments"]


def test_a_token_is_judged_alike_through_envoy_and_grpcurl(agent: Agent) -> None:
    register(agent)
    clients = Agent(agent.server, "clients")
    svid_files(clients, "payments")
    fetch: list[Word] = [binary(), "svid", "fetch", "jwt", "--socket", clients.socket, "--audience", AUDIENCE]
    token, anonymous = agent.sandbox.run(*fetch).strip(), Caller(agent.server.admin("bundle", "show"))
    without_mtls = ["require_client_certificate: true", "validation_context_sds_secret_config:"]
    start_envoy(agent, anonymous, dict.fromkeys(without_mtls, "#"), status=401)
    assert anonymous.ask().verdict == (401, "no_credential")
    assert anonymous.status(TCP_PORT) is None
    answer = anonymous.ask(headers={"Authorization": f"Bearer {token}"})
    assert answer.values("bonafide-id") == [agent.server.id("payments")]
    assert not answer.values("authorization")

    call = json.dumps({"token": token, "audience": AUDIENCE, "action": "ReportRead", "tenant": "acme"})
    grpcurl: list[Word] = [peer("grpcurl") / "grpcurl", "-plaintext", "-H", "workload.spiffe.io: true", "-d", "@"]
    grpcurl.append(f"unix://{agent.socket}")
    decision = json.loads(agent.sandbox.run(*grpcurl, "bonafide.v1.Authorizer/Authorize", stdin=call))
    assert (decision["allowed"], decision["spiffeId"]) == (True, agent.server.id("payments"))
