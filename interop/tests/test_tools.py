"""OpenSSL and grpcurl."""

import json
import urllib.parse

import pytest
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import ObjectIdentifier

from harness.bonafide import Agent, Server
from harness.clients import Client, certificate, leaf
from harness.peers import peer
from harness.pki import verify_strictly
from harness.sandbox import Json, Sandbox

WORKLOAD_API = "SpiffeWorkloadAPI"
CALLS = ["FetchX509SVID", "FetchX509Bundles", "FetchJWTSVID", "FetchJWTBundles", "ValidateJWTSVID"]
HEADER = ["-H", "workload.spiffe.io: true"]
DESCRIPTION = ObjectIdentifier("2.5.4.13")


def fetch(agent: Agent, *flags: str) -> Json:
    return Client.of("go", agent.sandbox, agent.socket).wait_for(agent.register("web", "unix:uid:0", flags=flags))


def pem_chain(update: Json) -> str:
    return "".join(certificate(der).public_bytes(Encoding.PEM).decode() for der in update["svids"][0]["chain"])


@pytest.mark.parametrize("purpose", ["sslclient", "sslserver"])
def test_openssl_accepts_our_chain(sandbox: Sandbox, agent: Agent, purpose: str) -> None:
    chain = pem_chain(fetch(agent))
    assert verify_strictly(sandbox, agent.server.admin("bundle", "show"), chain, "-purpose", purpose)
    assert not verify_strictly(sandbox, Server(sandbox, domain="b.test").admin("bundle", "show"), chain)


def test_openssl_accepts_dns_names_and_attributes(sandbox: Sandbox, agent: Agent) -> None:
    names = ["--dns", "web.a.test", "--dns", "*.web.a.test"]
    update = fetch(agent, *names, "--attribute", "tenant=acme & co", "--attribute", "tier=gold")
    roots, chain = agent.server.admin("bundle", "show"), pem_chain(update)
    for name, matches in {"web.a.test": True, "eu.web.a.test": True, "db.a.test": False}.items():
        assert verify_strictly(sandbox, roots, chain, "-purpose", "sslserver", "-verify_hostname", name) == matches
    [description] = leaf(update).subject.get_attributes_for_oid(DESCRIPTION)
    assert urllib.parse.parse_qsl(str(description.value)) == [("tenant", "acme & co"), ("tier", "gold")]


def test_grpcurl_lists_describes_and_calls_by_reflection(sandbox: Sandbox, agent: Agent) -> None:
    spiffe_id = fetch(agent)["svids"][0]["id"]
    grpcurl, target = [str(peer("grpcurl") / "grpcurl"), "-plaintext"], f"unix://{agent.socket}"

    services = sandbox.run(*grpcurl, *HEADER, target, "list").split()
    assert WORKLOAD_API in services
    described = {service: sandbox.run(*grpcurl, *HEADER, target, "describe", service) for service in services}
    for call in CALLS:
        assert f"rpc {call} " in described[WORKLOAD_API]

    call_jwt = ["-d", '{"audience": ["reports"]}', target, f"{WORKLOAD_API}/FetchJWTSVID"]
    assert json.loads(sandbox.run(*grpcurl, *HEADER, *call_jwt))["svids"][0]["spiffeId"] == spiffe_id
    assert "InvalidArgument" in sandbox.attempt(*grpcurl, "-reflect-header", HEADER[1], *call_jwt).stderr
