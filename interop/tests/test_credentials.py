"""The AWS CLI, google-auth and azure-identity get credentials through the broker, as `credentials` sets them up."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from harness import pki
from harness.bonafide import Agent, Server, binary
from harness.peers import peer
from harness.sandbox import Sandbox, Word, eventually
from harness.token_services import TokenServices

pytestmark = pytest.mark.slow("the clouds' clients take a minute to install")

ISSUER = "https://127.0.0.1/broker"
PROVIDER = "//iam.googleapis.com/projects/42/locations/global/workloadIdentityPools/pool/providers/bonafide"

GOOGLE = """
import sys
from google.auth import pluggable
from google.auth.transport.requests import Request
credentials = pluggable.Credentials.from_file(sys.argv[1], scopes=["https://www.googleapis.com/auth/cloud-platform"])
credentials.refresh(Request())
print(credentials.token)
"""
AZURE = """
from azure.identity import WorkloadIdentityCredential
print(WorkloadIdentityCredential(disable_instance_discovery=True).get_token("https://storage.azure.com/.default").token)
"""


@dataclass
class World:
    sandbox: Sandbox
    server: Server
    agent: Agent
    workload: str
    clouds: TokenServices
    root: Path

    def allow(self, name: str, cloud: str, role: str, *flags: Word) -> str:
        """Sets a rule and installs its trust policy. Returns the client's configuration."""
        rule = ["--cloud", cloud, "--role", role, "--id", self.workload, "--purpose", "a test"]
        self.server.admin("credentials", "rule", "set", name, *rule, *flags)
        setup = ["credentials", cloud, "--role", role]
        self.clouds.policies[role] = json.loads(self.server.admin(*setup, "--trust-policy"))
        return self.server.admin(*setup, "--client-config", "--ca-file", self.root, "--socket", self.agent.socket)

    def tool(self, name: str, *arguments: Word, **env: Word) -> CompletedProcess[str]:
        env |= {"HOME": self.sandbox.directory, "REQUESTS_CA_BUNDLE": self.root}
        return self.sandbox.attempt(peer("cloud-tools") / name, *arguments, env=env)

    def identity(self, done: CompletedProcess[str]) -> str:
        assert done.returncode == 0, done.stderr
        return self.clouds.issued[done.stdout.strip()]


@pytest.fixture
def world(sandbox: Sandbox) -> Iterator[World]:
    root = pki.issue(sandbox, "web-root", "p256")
    certificate, key = pki.issue(sandbox, "web", "p256", root, "-addext", "subjectAltName=IP:127.0.0.1")
    endpoint: list[Word] = ["--federation-listen", "127.0.0.1:443", "--federation-cert", certificate]
    server = Server(sandbox, *endpoint, "--federation-key", key, "--broker-issuer", ISSUER)
    workload = server.create_entry("ns/payments/worker", server.id("node"), ["unix:uid:0"])["id"]
    clouds = TokenServices(ISSUER, root[0], certificate, key)
    yield World(sandbox, server, Agent(server), workload, clouds, root[0])
    clouds.close()


def test_the_aws_cli_assumes_its_role_and_no_other(world: World) -> None:
    reports, admin = (f"arn:aws:iam::123456789012:role/{name}" for name in ("reports", "admin"))
    config = world.sandbox.write("aws-config", world.allow("reports", "aws", reports))
    env: dict[str, Word] = {
        "AWS_CONFIG_FILE": config,
        "AWS_ENDPOINT_URL": world.clouds.url,
        "AWS_CA_BUNDLE": world.root,
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    who_am_i = ["sts", "get-caller-identity", "--profile", "reports"]
    world.clouds.aws_errors = ["IDPCommunicationError", "InvalidIdentityToken"]
    done = world.tool("aws", *who_am_i, **env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["Arn"] == "arn:aws:sts::123456789012:assumed-role/reports/a.test,ns,payments,worker"

    world.allow("admin", "aws", admin)
    fetch: list[Word] = ["--broker", ISSUER, "--ca-file", world.root, "--socket", world.agent.socket]
    token = world.sandbox.run(binary(), "credentials", "token", "--role", reports, *fetch).strip()
    assume = ["sts", "assume-role-with-web-identity", "--role-session-name", "by-hand", "--duration-seconds", "900"]
    assert (
        "Not authorized" in world.tool("aws", *assume, "--role-arn", admin, "--web-identity-token", token, **env).stderr
    )

    world.server.admin("credentials", "rule", "delete", "reports")
    assert "no rule gives" in world.tool("aws", *who_am_i, **env).stderr


def test_google_auth_impersonates_its_service_account(world: World) -> None:
    account = "reports@project.iam.gserviceaccount.com"
    config = world.allow("reports", "gcp", account, "--audience", PROVIDER)
    for host in ("sts", "iamcredentials"):
        config = config.replace(f"https://{host}.googleapis.com", world.clouds.url)
    path = world.sandbox.write("external-account.json", config)

    def refresh() -> CompletedProcess[str]:
        return world.tool("python", "-c", GOOGLE, path, GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES="1")

    assert world.identity(refresh()) == account
    world.server.admin("credentials", "rule", "delete", "reports")
    world.server.admin(
        *("credentials", "rule", "set", "renamed", "--cloud", "gcp", "--role", account, "--audience", PROVIDER),
        *("--id", world.workload, "--purpose", "a test", "--scope", "reports"),
    )
    assert "getAccessToken" in refresh().stderr
    world.server.admin("credentials", "rule", "delete", "renamed")
    assert "no rule gives" in refresh().stderr


def test_azure_identity_reads_the_token_file(world: World) -> None:
    client, other = (f"00000000-0000-4000-8000-00000000000{n}" for n in (1, 2))
    config = world.allow("reports", "azure", client, "--ttl", "30s")
    assert "--jwt-ttl 30m" in config
    command = config.splitlines()[-1].removesuffix("&")
    world.allow("other", "azure", other)
    path = world.sandbox.directory / "azure-token"
    keeper = world.sandbox.start("keeper", *shlex.split(command), env={"AZURE_FEDERATED_TOKEN_FILE": path})
    first = keeper.until(lambda: path.exists() and path.read_text(), "the token file")
    assert path.stat().st_mode & 0o777 == 0o600
    eventually(lambda: path.read_text() != first, "a new token")

    def sign_in(client_id: str) -> CompletedProcess[str]:
        env = {"AZURE_AUTHORITY_HOST": world.clouds.url, "AZURE_TENANT_ID": "tenant", "AZURE_CLIENT_ID": client_id}
        return world.tool("python", "-c", AZURE, AZURE_FEDERATED_TOKEN_FILE=path, **env)

    assert world.identity(sign_in(client)) == client
    assert "AADSTS700213" in sign_in(other).stderr
