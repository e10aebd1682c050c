"""`aws_iid`, against a stand-in."""

import json
import time
from collections.abc import Iterator

import pytest

from harness.bonafide import Server
from harness.clients import Client
from harness.clouds.aws import ACCOUNT, INSTANCE, REGION, ROLE, Aws
from harness.evidence import Machine, present, refusal_to_start, selector_values, server_with
from harness.postgres import Postgres, Replicas
from harness.sandbox import Sandbox, Word, eventually
from harness.spire import SpireAgent, SpireCli, needs_spire

NODE = f"spiffe://a.test/spire/agent/aws_iid/{ACCOUNT}/{REGION}/{INSTANCE}"
SIGNED = {f"account_id:{ACCOUNT}", f"region:{REGION}", f"az:{REGION}a", f"instance:id:{INSTANCE}", "image:id:ami-0abc"}
DESCRIBED = {"tag:team:a:b", "tag:bare:", "sg:id:sg-1", "sg:name:web & db", f"iamrole:{ROLE}"}
USED = "has already been used"


@pytest.fixture
def aws(sandbox: Sandbox) -> Iterator[Aws]:
    with Aws() as aws:
        yield aws


def table(sandbox: Sandbox, aws: Aws, options: str, *other_accounts: str) -> str:
    return f"""[attestors.aws_iid]
        accounts = {[ACCOUNT, *other_accounts]}
        regions.{REGION} = "{sandbox.write("aws.pem", aws.certificate)}"
        {options}"""


def serve(sandbox: Sandbox, aws: Aws, options: str = "") -> Server:
    return server_with(sandbox, table(sandbox, aws, options), aws.server_environment())


def instance(server: Server, aws: Aws) -> Machine:
    return Machine(server, "--node-attestor", "aws_iid", "--metadata-url", aws.url)


def test_an_instance_joins_serves_and_rejoins_without_its_disk(sandbox: Sandbox, aws: Aws) -> None:
    server = serve(sandbox, aws)
    machine = instance(server, aws)
    node = machine.join()
    assert (node["id"], selector_values(node)) == (NODE, SIGNED | DESCRIBED)

    alias = server.create_entry("webs", server.id("spire/server"), [f"aws_iid:iamrole:{ROLE}"])["id"]
    web = server.create_entry("web", alias, ["unix:uid:0"])["id"]
    agent = machine.start()
    agent.until(machine.socket.exists, "its socket")
    Client.of("go", sandbox, machine.socket).wait_for(web)
    assert server.nodes()[0]["number"] == node["number"]
    challenges = [one.headers["x-bonafide-challenge"] for one in aws.requests if "GetCallerIdentity" in one.body]
    assert len(set(challenges)) == len(challenges) > 1

    machine.kept_waiting("another agent is connected").stop()

    server.admin("node", "ban", NODE)
    assert agent.wait() == 1
    assert "banned" in machine.refusal()


def test_forged_expired_replayed_and_foreign_evidence_is_refused(sandbox: Sandbox, aws: Aws) -> None:
    machine = instance(serve(sandbox, aws), aws)
    role = f"arn:aws:sts::{ACCOUNT}:assumed-role"
    for name, value, reason in [
        ("signer", "forger", "signature is not AWS's"),
        ("unsigned", {"instanceId": "i-0other"}, "that of another document"),
        ("document", aws.document | {"accountId": "444455556666"}, "account 444455556666 is not in the allow-list"),
        ("document", aws.document | {"region": "us-east-1"}, 'region "us-east-1" is not in the allow-list'),
        # A good document, in the hands of another instance, of another account, and of a role's user.
        ("caller", f"{role}/aws:ec2-instance/i-0other", "not signed by the document's instance"),
        ("caller", aws.caller.replace(ACCOUNT, "444455556666"), "not signed by the document's instance"),
        ("caller", f"{role}/web/{INSTANCE}", "not signed by the document's instance"),
        ("instance_secret", "guessed", "STS refused"),
        ("seconds_ahead", 1000, "STS refused"),
        ("state", "terminated", "not running"),
        ("root_attached", "2026-03-01T10:01:01.000Z", "root volume"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(aws, name, value)
            assert reason in machine.refusal()


def test_a_node_waits_out_each_outage_and_gets_no_partial_selectors(sandbox: Sandbox, aws: Aws) -> None:
    server = serve(sandbox, aws, 'assume_role = "reader"')
    outages = {"/latest/api/token": "IMDSv2", "GetCallerIdentity": "STS", "DescribeInstances": "EC2"}
    for service, name in outages.items():
        aws.down = {service}
        instance(server, aws).kept_waiting(name).stop()
    aws.down = {"GetInstanceProfile"}
    agent = instance(server, aws).kept_waiting("IAM")
    aws.down = set()
    assert selector_values(agent.until(server.nodes, "the join")[0]) == SIGNED | DESCRIBED
    described = [one.headers["authorization"] or "" for one in aws.requests if "DescribeInstances" in one.body]
    assert all("Credential=READER/" in signature for signature in described)


def test_a_session_that_ends_early_is_replaced_and_is_no_verdict(sandbox: Sandbox, aws: Aws) -> None:
    machine = instance(serve(sandbox, aws, 'assume_role = "reader"'), aws)
    first, aws.expired = machine.join(), {"INSTANCE", "READER"}
    agent = machine.kept_waiting("no usable answer from STS")
    aws.expired.remove("INSTANCE")
    agent.until(lambda: machine.server.nodes()[0]["serial"] != first["serial"], "the join")


def test_the_role_is_assumed_in_each_nodes_own_account_and_region(sandbox: Sandbox, aws: Aws) -> None:
    other, options = "444455556666", f'assume_role = "ops/reader"\nregions.us-west-2 = "{sandbox.directory}/aws.pem"'
    server = server_with(sandbox, table(sandbox, aws, options, other), aws.server_environment())
    role = "arn:aws:iam::{}:role/ops/reader".format

    def attempt(account: str, region: str) -> str:
        aws.document |= {"accountId": account, "region": region}
        payload = {"document": json.dumps(aws.document), "rsa2048": aws.signature()}
        return present(server, "aws_iid", json.dumps(payload).encode())[0]

    def calls(action: str) -> list[tuple[str, str, str | None]]:
        """Who signed each, for which region, and the role that it names."""
        made = [one for one in aws.requests if one.form.get("Action") == action]
        scopes = [(one.headers["authorization"] or "").partition("=")[2].split("/") for one in made]
        return [(scope[0], scope[2], one.form.get("RoleArn")) for scope, one in zip(scopes, made, strict=True)]

    # The server's own credentials never stand in for a role that it may not assume.
    assert "UNAVAILABLE" in attempt(ACCOUNT, REGION)
    assert "AccessDenied" in server.process.log.read_text()
    assert (server.nodes(), calls("DescribeInstances")) == ([], [])

    aws.assumable, aws.requests[:] = {role(ACCOUNT), role(other)}, []
    places = [(ACCOUNT, REGION), (other, REGION), (ACCOUNT, "us-west-2")]
    assert [attempt(*place) for place in places] == ["", "", ""]
    assert calls("AssumeRole") == [("SERVER", region, role(account)) for account, region in places]
    assert calls("DescribeInstances") == [("READER", region, None) for _, region in places]
    assert [signer for signer, _, _ in calls("GetInstanceProfile")] == ["READER"] * 3
    assert "secret-of" not in server.process.log.read_text()


def test_options_under_which_a_node_would_wait_forever_are_refused(sandbox: Sandbox, aws: Aws) -> None:
    assert "not its ARN" in refusal_to_start(sandbox, table(sandbox, aws, f'assume_role = "{ROLE}"'))
    assert "need assume_role" in refusal_to_start(sandbox, table(sandbox, aws, "", "444455556666"))


def test_first_use_admits_one_agent_until_an_operator_reopens_it(sandbox: Sandbox, aws: Aws) -> None:
    options = "rejoin = false\ndescribe_instances = false"
    server = serve(sandbox, aws, options)
    machine = instance(server, aws)
    agents = [machine.start() for _ in range(4)]
    server.process.until(lambda: sum(USED in agent.log.read_text() for agent in agents) == 3, "three refusals")
    assert [selector_values(node) for node in server.nodes()] == [SIGNED]
    assert not any("DescribeInstances" in one.body for one in aws.requests)
    with pytest.raises(AssertionError, match="evict it first"):
        server.admin("node", "reopen", NODE)

    server.admin("node", "evict", NODE)
    assert [agent.wait() for agent in agents] == [1] * 4
    server.process.stop()
    server = serve(sandbox, aws, options)
    machine = instance(server, aws)
    assert USED in machine.refusal()
    server.admin("node", "reopen", NODE)
    assert machine.join()["id"] == NODE
    assert USED in machine.refusal()


def test_a_bare_document_works_once_and_costs_ec2_only_so_many_calls(sandbox: Sandbox, aws: Aws) -> None:
    server = serve(sandbox, aws)
    payload = json.dumps({"document": json.dumps(aws.document), "rsa2048": aws.signature()}).encode()
    assert "at most 128 KiB" in present(server, "aws_iid", payload + b" " * 131_072)[0]
    began = time.monotonic()
    first, *replays = present(server, "aws_iid", payload, 100)
    assert first == ""
    assert all(USED in refusal or "too many nodes" in refusal for refusal in replays)
    assert sum("DescribeInstances" in one.body for one in aws.requests) <= 51 + 10 * (time.monotonic() - began)


@pytest.mark.slow("it needs PostgreSQL")
def test_replicas_admit_one_agent_between_them(sandbox: Sandbox, aws: Aws) -> None:
    config = sandbox.write("server.toml", table(sandbox, aws, "rejoin = false"))
    with Replicas(Postgres(sandbox), "--config", config, env=aws.server_environment()) as replicas:
        machines = [instance(server, aws) for server in replicas.servers]
        agents = [machine.start() for machine in machines * 2]
        eventually(lambda: sum(USED in agent.log.read_text() for agent in agents) == 5, "five refusals")
        assert eventually(replicas.servers[0].nodes, "the node")[0]["id"] == NODE


def test_the_allow_lists_are_required(sandbox: Sandbox) -> None:
    for table, reason in [
        ("regions = {}", "missing field `accounts`"),
        ("accounts = []\nregions = {}", "at least one account"),
        (f"accounts = ['{ACCOUNT}']\nregions = {{}}", "at least one region"),
    ]:
        assert reason in refusal_to_start(sandbox, f"[attestors.aws_iid]\n{table}")


def spire_agent(server: Server, aws: Aws) -> SpireAgent:
    settings: dict[str, Word] = {"ec2_metadata_endpoint": aws.url}
    return SpireAgent(SpireCli(server.sandbox, server.socket), server.address, attestor=("aws_iid", settings))


@needs_spire
def test_a_stock_agent_joins_once_and_ours_takes_over(sandbox: Sandbox, aws: Aws) -> None:
    server = serve(sandbox, aws)
    agent = spire_agent(server, aws)
    assert [(node["id"], selector_values(node)) for node in server.nodes()] == [(NODE, SIGNED | DESCRIBED)]
    Client.of("go", sandbox, agent.socket).wait_for(server.create_entry("web", NODE, ["unix:uid:0"])["id"])
    assert USED in agent.refusal_without_its_disk()
    assert instance(server, aws).join()["bonafide_agent"]
    server.admin("node", "evict", NODE)
    assert USED in agent.refusal_without_its_disk()


@needs_spire
@pytest.mark.parametrize(("options", "reason"), [("", USED), ("spire_agents = false", "can be replayed")])
def test_a_bare_document_never_displaces_our_agent(sandbox: Sandbox, aws: Aws, options: str, reason: str) -> None:
    server = serve(sandbox, aws, options)
    instance(server, aws).join()
    with pytest.raises(AssertionError, match="exited"):
        spire_agent(server, aws)
    assert reason in sandbox.processes[-1].log.read_text()
