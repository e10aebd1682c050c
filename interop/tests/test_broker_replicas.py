"""The broker on replicas of one PostgreSQL, behind one address."""

import json
import secrets
import ssl
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from subprocess import CompletedProcess

import jwt
import pytest

from harness import pki
from harness.bonafide import Server, binary
from harness.postgres import Postgres, Replicas
from harness.relay import Relay
from harness.sandbox import PATIENCE, Sandbox, Word, eventually

pytestmark = pytest.mark.slow("needs PostgreSQL")

RULE = ["--cloud", "other", "--audience", "api", "--purpose", "a test", "--id", "spiffe://a.test/web"]


class Front:
    """The issuer's address, which leads to one replica at a time."""

    def __init__(self, sandbox: Sandbox) -> None:
        root = pki.issue(sandbox, "web-root", "p256")
        certificate, key = pki.issue(sandbox, "web", "p256", root, "-addext", "subjectAltName=IP:127.0.0.1")
        self.root, self.relay = root[0], Relay(1)
        self.issuer = f"https://127.0.0.1:{self.relay.port}/broker"
        self.flags: list[Word] = ["--federation-listen", "127.0.0.1:0", "--broker-issuer", self.issuer]
        self.flags += ["--federation-cert", certificate, "--federation-key", key]

    def lead_to(self, server: Server) -> None:
        line = next(one for one in server.process.log.read_text().splitlines() if "the federation endpoint" in one)
        self.relay.redirect(int(json.loads(line)["address"].split(":")[1]))

    def key_ids(self, server: Server) -> list[str] | int:
        """Or the status of a refusal."""
        self.lead_to(server)
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.root))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        try:
            with direct.open(f"{self.issuer}/keys", timeout=PATIENCE) as response:
                return [key["kid"] for key in json.load(response)["keys"]]
        except urllib.error.HTTPError as error:
            with error:
                return error.code


def test_replicas_share_one_key_and_one_without_its_store_offers_nothing(sandbox: Sandbox) -> None:
    front = Front(sandbox)
    with Replicas(Postgres(sandbox), *front.flags, "--revocation-bound", "6s", count=2) as replicas:
        first, second = replicas.servers
        agent = replicas.agent("node", 0)
        agent.register("web", "unix:uid:0")

        def set_rule(server: Server, name: str) -> None:
            server.admin("credentials", "rule", "set", name, "--role", name, *RULE)

        def exchange(server: Server) -> CompletedProcess[str]:
            front.lead_to(server)
            where: list[Word] = ["--broker", front.issuer, "--ca-file", front.root, "--socket", agent.socket]
            return sandbox.attempt(binary(), "credentials", "token", "--role", "one", *where)

        def signing_key(server: Server) -> str:
            token = eventually(lambda: exchange(server).stdout.strip(), "a token")
            return str(jwt.get_unverified_header(token)["kid"])

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(set_rule, replicas.servers, ["one", "two"]))
        old = signing_key(first)
        assert signing_key(second) == old
        eventually(lambda: front.key_ids(first) == front.key_ids(second) == [old], "one key on both")

        replicas.links[1].cut()
        assert "the broker refused" in exchange(second).stderr
        first.admin("rotate", "broker", "--emergency", "--skip-prompt")
        new = signing_key(first)
        assert new != old
        eventually(lambda: front.key_ids(second) == 503, "the withdrawn key to be offered no more")
        replicas.links[1].mend()
        eventually(lambda: front.key_ids(second) == [new], "the new key alone")
        assert signing_key(second) == new
    front.relay.close()


def test_a_lagging_replica_stores_no_first_key_under_a_replaced_key_encryption_key(sandbox: Sandbox) -> None:
    front, postgres = Front(sandbox), Postgres(sandbox)
    new = sandbox.write("new.kek", f"bonafide-kek-1:{secrets.token_hex(32)}\n")
    new.chmod(0o600)
    with Replicas(postgres, *front.flags, count=1) as replicas:
        replicas.lag(0)
        admin = {"BONAFIDE_SERVER": f"unix://{replicas.servers[0].socket}"}
        setting = sandbox.start("rule", binary(), "credentials", "rule", "set", "r", "--role", "r", *RULE, env=admin)
        flags: list[Word] = ["--store", postgres.url, "--kek-file", new]
        changed = Server(sandbox, *flags, "--previous-kek-file", replicas.kek, name="changed")
        replicas.links[0].mend()
        assert setting.wait() == 1
        changed.process.stop()
        Server(sandbox, *flags, name="changed")
    front.relay.close()
