"""go-spiffe's federation client, go-oidc and OpenSSL on our federation endpoint."""

import json

import pytest

from harness import pki
from harness.bonafide import Agent, Server
from harness.clients import Client
from harness.federation import ENDPOINT, PARTNER, URL, Origin, edge, keys
from harness.sandbox import Sandbox, Word, eventually


@pytest.mark.parametrize("command", ["bundle", "bundle-tls12"])
@pytest.mark.parametrize("profile", ["https_spiffe", "https_web"])
def test_go_spiffe_fetches_the_bundle(sandbox: Sandbox, profile: str, command: str) -> None:
    origin = Origin(sandbox, "--refresh-hint", "7s", profile=profile)
    client = Client.of("go", sandbox, sandbox.directory / "no-agent.sock")
    fetch = [command, origin.domain, URL]
    endpoint_id = [origin.endpoint_id] if profile == "https_spiffe" else []

    fetched = client.call(*fetch, origin.roots, *endpoint_id)["bundle"]
    ours = json.loads(origin.bundle_file().read_text())
    assert keys(fetched) == keys(ours)
    assert {key["use"] for key in fetched["keys"]} == {"x509-svid", "jwt-svid"}
    assert (fetched["spiffe_sequence"], fetched["spiffe_refresh_hint"]) == (ours["spiffe_sequence"], 7)

    other_root = pki.issue(sandbox, "other", "p256")[0]
    assert "unknown authority" in client.attempt(*fetch, other_root, *endpoint_id)["error"]
    if endpoint_id:
        assert "unexpected ID" in client.attempt(*fetch, origin.roots, origin.id("other"))["error"]


def test_the_endpoint_takes_only_the_versions_and_ciphers_of_mozillas_intermediate_list(sandbox: Sandbox) -> None:
    Origin(sandbox)

    def shake_hands(version: str, ciphers: str) -> str:
        offer = [version, "-cipher", f"{ciphers}:@SECLEVEL=0"]
        return sandbox.attempt("openssl", "s_client", "-brief", "-connect", ENDPOINT, *offer).stderr

    listed = [f"ECDHE-ECDSA-{cipher}" for cipher in ["AES128-GCM-SHA256", "AES256-GCM-SHA384", "CHACHA20-POLY1305"]]
    for suite in listed:
        assert f"Ciphersuite: {suite}" in shake_hands("-tls1_2", suite)
    all_others = ":".join(["ALL", "eNULL", *(f"!{suite}" for suite in listed)])
    for version, ciphers in [("-tls1", "ALL"), ("-tls1_1", "ALL"), ("-tls1_2", all_others)]:
        assert "SSL alert number" in shake_hands(version, ciphers)


def test_a_web_endpoint_that_is_named_only_in_its_common_name_is_refused(sandbox: Sandbox) -> None:
    root = pki.issue(sandbox, "web-root", "p256")
    certificate, key = pki.issue(sandbox, "127.0.0.1", "p256", root)
    Origin(sandbox, "--federation-cert", certificate, "--federation-key", key, domain=PARTNER)
    source: list[Word] = ["--url", URL, "--profile", "https_web", "--web-ca", root[0]]
    ours = Server(sandbox)
    ours.admin("federation", "add", "--trust-domain", PARTNER, "--allow", f"spiffe://{PARTNER}", *source)
    assert "not valid for" in eventually(lambda: edge(ours, PARTNER)["last_error"], "a failed poll")


@pytest.mark.parametrize("issuer", [URL, f"{URL}/tenants/a"])
def test_go_oidc_verifies_a_jwt_svid_through_discovery(sandbox: Sandbox, issuer: str) -> None:
    def workload_of(server: Server) -> Client:
        agent = Agent(server)
        client = Client.of("go", sandbox, agent.socket)
        client.wait_for(agent.register("web", "unix:uid:0"))
        return client

    origin = Origin(sandbox, "--jwt-issuer", issuer, profile="https_web")
    client = workload_of(origin)
    token = client.call("jwt", "reports")["token"]
    assert client.call("oidc", issuer, origin.roots, "reports", token) == {"id": origin.id("web")}
    assert "expected audience" in client.attempt("oidc", issuer, origin.roots, "billing", token)["error"]

    # Another domain can name the same issuer, but its key is not in the set.
    foreign = workload_of(Server(sandbox, "--jwt-issuer", issuer, domain=PARTNER)).call("jwt", "reports")["token"]
    assert "failed to verify signature" in client.attempt("oidc", issuer, origin.roots, "reports", foreign)["error"]
