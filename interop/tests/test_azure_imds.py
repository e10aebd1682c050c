"""`azure_imds`, against a stand-in."""

from collections.abc import Iterator
from datetime import timedelta

import pytest

from harness.clouds.azure import CROSS_SIGNED, DOCUMENT, GRAPH, ISSUER, MACHINE, SUBSCRIPTION, TENANT, Azure
from harness.evidence import Machine, refusal_to_start, selector_values, server_with
from harness.sandbox import Json, Sandbox

NODE = f"spiffe://a.test/spire/agent/azure_imds/{TENANT}/{SUBSCRIPTION}/{MACHINE}"
OTHER = "dddddddd-0000-0000-0000-000000000000"
TENANT_TABLE = "attestors.azure_imds.tenants.'shop.onmicrosoft.com'"


@pytest.fixture
def azure(sandbox: Sandbox) -> Iterator[Azure]:
    with Azure() as azure:
        yield azure


def machine_in(sandbox: Sandbox, azure: Azure, more: str = "", fetches: bool = True) -> Machine:
    config = f"""[attestors.azure_imds]
        issuer_hosts = {[azure.host] if fetches else []}
        [{TENANT_TABLE}]
        id = "{TENANT}"
        subscriptions = ["{SUBSCRIPTION.upper()}"]
        {more}"""
    # The system's roots, which are the default, are these.
    server = server_with(sandbox, config, {"SSL_CERT_FILE": sandbox.write("roots.pem", azure.root)})
    return Machine(server, "--node-attestor", "azure_imds", "--metadata-url", azure.url)


def test_a_machine_rejoins_unaided_and_no_other_document_does(sandbox: Sandbox, azure: Azure) -> None:
    machine = machine_in(sandbox, azure)
    for _ in range(2):
        node = machine.join()
        assert (node["id"], selector_values(node)) == (NODE, {f"subscription-id:{SUBSCRIPTION}"})
    genuine = [*azure.certificates, azure.intermediate]
    cases: list[tuple[Json, str]] = [
        ({"lifetime": timedelta(seconds=-1)}, "has expired"),
        ({"fields": {"subscriptionId": OTHER}}, f"subscription {OTHER} is not in the allow-list"),
        ({"damage": (MACHINE.encode(), OTHER.encode())}, "signature is wrong"),
        ({"signer": "forger", "certificates": [azure.leaf("forger", "forger"), *genuine]}, "verification failed"),
        ({"certificates": [azure.leaf("azure", "issuing", "notmetadata.azure.com")]}, "signer is not"),
        ({"certificates": [azure.leaf("azure", "issuing", days=-1)]}, "Expired"),
    ]
    for changes, reason in cases:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in changes.items():
                patch.setattr(azure, name, value)
            assert reason in machine.refusal()
    assert azure.count(ISSUER) == 1


def test_a_cached_document_admits_nobody_and_the_agent_waits_for_a_new_one(sandbox: Sandbox, azure: Azure) -> None:
    machine = machine_in(sandbox, azure)
    first, azure.repeats_document = machine.join(), True
    agent = machine.kept_waiting("nonce is not this challenge")
    asked = azure.count(DOCUMENT)
    agent.until(lambda: azure.count(DOCUMENT) > asked, "another attempt")
    assert [node["serial"] for node in machine.server.nodes()] == [first["serial"]]
    azure.repeats_document = False
    agent.until(lambda: machine.server.nodes()[0]["serial"] != first["serial"], "the join")


def test_a_chain_through_a_cross_signed_root_is_fetched(sandbox: Sandbox, azure: Azure) -> None:
    azure.cross_sign()
    assert machine_in(sandbox, azure).join()["id"] == NODE
    assert (azure.count(ISSUER), azure.count(CROSS_SIGNED)) == (1, 1)


def test_an_intermediate_is_fetched_from_no_unlisted_host(sandbox: Sandbox, azure: Azure) -> None:
    machine = machine_in(sandbox, azure, fetches=False)
    assert "UnknownIssuer" in machine.refusal()
    azure.certificates.append(azure.intermediate)
    assert machine.join()["id"] == NODE
    assert azure.count(ISSUER) == 0


@pytest.mark.slow("it waits out a document's lifetime")
def test_a_document_of_five_seconds_outlasts_a_slow_certificate_host(sandbox: Sandbox, azure: Azure) -> None:
    azure.lifetime, azure.issuer_delay = timedelta(seconds=5), 6
    assert machine_in(sandbox, azure).join()["id"] == NODE


def inventory_at(azure: Azure, more: str = "") -> str:
    urls = "".join(f"{name} = '{azure.url}'\n" for name in ("url", "login_url", "metadata_url"))
    return f"[{TENANT_TABLE}.inventory]\ntag_keys = ['team']\n{urls}{more}"


@pytest.mark.slow("it waits for Resource Graph's quota")
def test_resource_graph_is_asked_within_its_quota_and_where_the_last_machine_was(
    sandbox: Sandbox, azure: Azure
) -> None:
    machine, azure.scale_set, azure.quota = machine_in(sandbox, azure, inventory_at(azure)), "pool", 2
    for _ in range(2):
        assert "vmss-name:pool" in selector_values(machine.join())
    assert (azure.count(GRAPH), azure.throttled) == (3, 0)


def test_the_log_says_why_azure_refuses_the_server(sandbox: Sandbox, azure: Azure) -> None:
    credentials = f"client_id = 'reader'\nclient_secret_file = '{sandbox.write('secret', 'outdated')}'"
    machine = machine_in(sandbox, azure, inventory_at(azure, credentials))
    assert "AADSTS" not in machine.kept_waiting("Azure Resource Manager").log.read_text()
    machine.server.process.until(lambda: "AADSTS7000215" in machine.server.process.log.read_text(), "the cause")


@pytest.mark.parametrize(
    ("credentials", "scale_set"), [("", None), ("client_secret_file", "pool"), ("federated_token_file", None)]
)
def test_resource_manager_adds_selectors(
    sandbox: Sandbox, azure: Azure, credentials: str, scale_set: str | None
) -> None:
    secret = sandbox.write("secret", "s3cret\r\n")
    inventory = inventory_at(azure, f"client_id = 'reader'\n{credentials} = '{secret}'" if credentials else "")
    machine, azure.scale_set, azure.down = machine_in(sandbox, azure, inventory), scale_set, {GRAPH}
    machine.kept_waiting("Azure Resource Manager").stop()
    azure.down = set()
    assert selector_values(machine.join()) == {
        f"subscription-id:{SUBSCRIPTION}",
        *("vm-name:web-1", "vm-location:westeurope", "resource-group:shop", "vm-tag:team:Shop"),
        *("network-security-group:shop:web", "virtual-network:main", "virtual-network-subnet:main:front"),
        *("vm-name:WEB-1", "network-security-group:SHOP:Web"),
        *("virtual-network:Main", "virtual-network-subnet:Main:Front"),
        *([f"vmss-name:{scale_set}"] if scale_set else []),
    }
    azure.tenant = OTHER
    assert "another tenant" in machine.refusal()


def test_the_allow_lists_are_required(sandbox: Sandbox) -> None:
    assert "at least one tenant" in refusal_to_start(sandbox, "[attestors.azure_imds]\ntenants = {}")
    no_subscriptions = f"[{TENANT_TABLE}]\nid = '{TENANT}'\nsubscriptions = []"
    assert "at least one subscription" in refusal_to_start(sandbox, no_subscriptions)
