"""`gcp_iit`, against a stand-in."""

import json
import time
from collections.abc import Iterator

import pytest

from harness.bonafide import Server
from harness.clients import Client
from harness.clouds.gcp import ACCOUNT, IDENTITY, INSTANCE, KEYS, PROJECT, ZONE, Gcp
from harness.evidence import Machine, refusal_to_start, selector_values, server_with
from harness.sandbox import Sandbox
from harness.spire import SpireAgent, SpireCli, needs_spire

NODE = f"spiffe://a.test/spire/agent/gcp_iit/{PROJECT}/{INSTANCE}"
SIGNED = {f"project-id:{PROJECT}", f"zone:{ZONE}", "instance-name:web-1", f"sa:{ACCOUNT}"}


@pytest.fixture
def gcp(sandbox: Sandbox) -> Iterator[Gcp]:
    with Gcp() as gcp:
        yield gcp


def serve(sandbox: Sandbox, gcp: Gcp, options: str = "") -> Server:
    return server_with(
        sandbox, f"[attestors.gcp_iit]\nprojects = ['{PROJECT}']\nkeys_url = '{gcp.url}{KEYS}'\n{options}"
    )


def instance(server: Server, gcp: Gcp) -> Machine:
    return Machine(server, "--node-attestor", "gcp_iit", "--metadata-url", gcp.url)


def test_an_instance_rejoins_unaided_and_no_other_token_does(sandbox: Sandbox, gcp: Gcp) -> None:
    machine = instance(serve(sandbox, gcp), gcp)
    for _ in range(2):
        node = machine.join()
        assert (node["id"], selector_values(node)) == (NODE, SIGNED)
    for name, value, reason in [
        ("repeats_token", True, "another audience"),
        ("claims", {"aud": "spire-gcp-node-attestor"}, "another audience"),
        ("signer", "forger", "not Google's"),
        ("claims", {"exp": int(time.time())}, "has expired"),
        ("claims", {"iat": int(time.time()) + 3000}, "not valid yet"),
        ("claims", {"iss": "https://issuer.test"}, "another issuer"),
        ("claims", {"google": None}, "names no instance"),
        ("machine", gcp.machine | {"project_id": "other"}, 'project "other" is not in the allow-list'),
        ("machine", gcp.machine | {"instance_id": "../../../server"}, "holds a slash"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gcp, name, value)
            assert reason in machine.refusal()
    assert gcp.count(KEYS) == 1


@pytest.mark.slow("it waits out the pause between two fetches of the keys")
def test_a_new_signing_key_is_fetched_but_not_for_each_token(sandbox: Sandbox, gcp: Gcp) -> None:
    server = serve(sandbox, gcp)
    machine, gcp.key_id = instance(server, gcp), "unknown"
    assert "not one of Google's" in machine.refusal()
    gcp.signer = gcp.key_id = gcp.published = "next"
    assert machine.join()["id"] == NODE
    assert gcp.count(KEYS) == 2 < gcp.count(IDENTITY)


@pytest.mark.parametrize("credentials", ["metadata", "file"])
def test_the_compute_api_adds_selectors(sandbox: Sandbox, gcp: Gcp, credentials: str) -> None:
    key_file = f"service_account_file = '{sandbox.write('key.json', json.dumps(gcp.key_file()))}'"
    options = f"""[attestors.gcp_iit.compute]
        label_keys = ["team"]
        metadata_keys = ["tier", "startup-script"]
        url = "{gcp.url}"
        metadata_url = "{gcp.url}"
        {key_file if credentials == "file" else ""}"""
    machine = instance(serve(sandbox, gcp, options), gcp)
    assert selector_values(machine.join()) == SIGNED | {"tag:web", "label:team:shop", "metadata:tier:front"}
    assert gcp.count("/token") == (credentials == "file")
    gcp.machine["instance_id"] = "1"
    assert "another has its name" in machine.refusal()


def test_an_instance_without_a_token_is_told_what_it_needs(sandbox: Sandbox, gcp: Gcp) -> None:
    gcp.down = {IDENTITY}
    instance(serve(sandbox, gcp), gcp).kept_waiting("must have a service account")


def test_the_allow_list_is_required(sandbox: Sandbox) -> None:
    assert "at least one project" in refusal_to_start(sandbox, "[attestors.gcp_iit]\nprojects = []")
    assert "scoped to a domain" in refusal_to_start(sandbox, "[attestors.gcp_iit]\nprojects = ['shop.test:prod']")


@needs_spire
def test_a_stock_agent_joins_once(sandbox: Sandbox, gcp: Gcp) -> None:
    server = serve(sandbox, gcp)
    cli = SpireCli(sandbox, server.socket)
    agent = SpireAgent(cli, server.address, attestor=("gcp_iit", {"identity_token_host": gcp.host}))
    assert [(node["id"], selector_values(node)) for node in server.nodes()] == [(NODE, SIGNED)]
    Client.of("go", sandbox, agent.socket).wait_for(server.create_entry("web", NODE, ["unix:uid:0"])["id"])
    assert "has already been used" in agent.refusal_without_its_disk()
    gcp.claims = {"aud": "another-service"}
    assert "another audience" in agent.refusal_without_its_disk()
