"""Every key manager passes one suite. Then come what only a PKCS#11 token, Vault or AWS does."""

import itertools
import json
import re
import subprocess
import threading
import time
import urllib.error
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from harness import pki
from harness.bonafide import DOMAIN, Agent, Server, binary
from harness.clients import Client
from harness.key_managers import Moto, SoftHsm, Vault
from harness.kubernetes import Cluster
from harness.postgres import PORT, Postgres
from harness.relay import Relay
from harness.sandbox import Sandbox, Word, eventually

needs_moto = pytest.mark.slow("installs moto")
other_types = pytest.mark.slow("repeats a test with another key type")
ROOT = "unix:uid:0"
CKF_WRITE_PROTECTED, CKF_USER_PIN_COUNT_LOW, CKF_USER_PIN_FINAL_TRY = 0x2, 0x10000, 0x20000


class KeyFiles:
    """A key file, in the shape of a key manager."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.directory, self.secret = sandbox, sandbox.directory / "keks", "bonafide-kek-1:"
        self.flags: list[Word] = []
        self.env: dict[str, Word] = {}
        self.directory.mkdir()

    def new_wrapper(self, name: str) -> Path:
        self.sandbox.run(binary(), "kek", "generate", self.directory / name)
        return self.directory / name

    def take_away(self) -> None:
        self.directory.rename(self.directory.with_name("away"))

    def bring_back(self) -> None:
        self.directory.with_name("away").rename(self.directory)


Manager = KeyFiles | SoftHsm | Vault | Moto
Env = Mapping[str, Word] | None


def naming(key: str | Path, prefix: str = "--") -> list[Word]:
    return [f"{prefix}kek-wrapper" if isinstance(key, str) else f"{prefix}kek-file", key]


def refusal(sandbox: Sandbox, *flags: Word, env: Env = None) -> str:
    place: list[Word] = ["--trust-domain", DOMAIN, "--data-dir", sandbox.directory / DOMAIN, "--listen", "127.0.0.1:0"]
    done = sandbox.attempt(binary(), "server", *place, *flags, env=env)
    assert done.returncode == 1, done.stderr
    return done.stderr


def keys_of(sandbox: Sandbox, *flags: Word, env: Env = None) -> object:
    """Starts a server, which has then signed its own SVID, and kills it."""
    server = Server(sandbox, *flags, env=env)
    keys = server.json("status")["keys"]
    server.process.kill()
    return keys


def rotate(server: Server, purpose: str = "x509") -> None:
    server.admin("rotate", purpose, "--emergency", "--wait", "--skip-prompt")


def assert_sdk_accepts(agent: Agent, spiffe_id: str) -> None:
    client = Client.of("go", agent.sandbox, agent.socket)
    client.wait_for(spiffe_id)
    eventually(
        lambda: client.attempt("verify", "api", client.call("jwt", "api")["token"]) == {"id": spiffe_id}, "a JWT"
    )


@pytest.fixture(params=[KeyFiles, SoftHsm, Vault, pytest.param(Moto, marks=needs_moto)])
def manager(request: pytest.FixtureRequest, sandbox: Sandbox) -> Manager:
    made: Manager = request.param(sandbox)
    return made


def test_keys_open_only_with_their_manager_which_can_be_changed(sandbox: Sandbox, manager: Manager) -> None:
    def start(*flags: Word) -> object:
        return keys_of(sandbox, *manager.flags, *flags, env=manager.env)

    def refused(*flags: Word) -> str:
        return refusal(sandbox, *manager.flags, *flags, env=manager.env)

    first, second, own_file = manager.new_wrapper("first"), manager.new_wrapper("second"), sandbox.directory / "own"
    keys = keys_of(sandbox, "--kek-file", own_file)
    assert "can't unseal" in refused(*naming(first))
    assert start(*naming(first), *naming(own_file, "--previous-")) == keys
    assert "can't unseal" in refusal(sandbox, "--kek-file", own_file)

    manager.take_away()
    assert "can't unseal" in refused(*naming(first))
    manager.bring_back()
    assert start(*naming(first)) == keys

    assert start(*naming(second), *naming(first, "--previous-")) == keys
    # moto does not compare the key that is named with the one that was used, as AWS does.
    assert isinstance(manager, Moto) or "can't unseal" in refused(*naming(first))
    assert start(*naming(second)) == keys
    assert start("--kek-file", own_file, *naming(second, "--previous-")) == keys
    assert keys_of(sandbox, "--kek-file", own_file) == keys

    written = [*sandbox.directory.glob("server-*.log"), *(sandbox.directory / DOMAIN / "store").iterdir()]
    assert not [path for path in written if re.search(f"{manager.secret}|bonafide-kek-1:".encode(), path.read_bytes())]


def test_a_running_server_issues_and_rotates_without_its_manager(sandbox: Sandbox, manager: Manager) -> None:
    flags = [*manager.flags, *naming(manager.new_wrapper("kek"))]
    server = Server(sandbox, *flags, env=manager.env)
    assert not (sandbox.directory / DOMAIN / "kek").exists()
    manager.take_away()
    rotate(server)
    agent = Agent(server)
    assert_sdk_accepts(agent, agent.register("web", ROOT))
    keys = server.json("status")["keys"]
    assert server.process.stop() == 0
    manager.bring_back()
    assert keys_of(sandbox, *flags, env=manager.env) == keys


@pytest.mark.slow("needs PostgreSQL")
def test_replicas_share_a_wrapped_key_and_change_it_one_by_one(sandbox: Sandbox) -> None:
    vault, store = Vault(sandbox), Postgres(sandbox).url
    old, new = vault.new_wrapper("old"), vault.new_wrapper("new")

    def replica(name: str, *flags: Word) -> Server:
        return Server(sandbox, "--store", store, *vault.flags, *flags, env=vault.env, name=name)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda name: replica(name, *naming(old)), ["first", "second"])
    assert first.json("status")["keys"] == second.json("status")["keys"]
    first.process.stop()
    first = replica("first", *naming(new), *naming(old, "--previous-"))

    # The replica that still has the old key goes on issuing, and seals nothing under it.
    agent = Agent(second)
    assert_sdk_accepts(agent, agent.register("web", ROOT))
    admin = {"BONAFIDE_SERVER": f"unix://{second.socket}"}
    assert sandbox.attempt(binary(), "rotate", "jwt", "--skip-prompt", env=admin).returncode == 1
    first.admin("rotate", "x509", "--emergency", "--skip-prompt")
    eventually(lambda: "has not opened" in unreadiness(second), "the stale replica to be unready")
    second.process.stop()
    second = replica("second", *naming(new))
    eventually(lambda: first.json("status")["keys"] == second.json("status")["keys"], "the same keys")
    Agent(first, "other")


@pytest.mark.slow("needs PostgreSQL")
def test_a_key_that_was_sealed_just_before_a_change_is_not_stored_after_it(sandbox: Sandbox) -> None:
    vault, files, store = Vault(sandbox), KeyFiles(sandbox), Postgres(sandbox).url
    old, new, relay = files.new_wrapper("old"), files.new_wrapper("new"), Relay(8100)
    vault.new_root()
    env = {"VAULT_ADDR": f"http://127.0.0.1:{relay.port}", "VAULT_TOKEN": vault.secret}
    stale = Server(sandbox, "--store", store, *naming(old), "--upstream-vault", "pki", env=env, name="stale")

    # The rotation seals its key, and then waits for the upstream CA.
    relay.hold()
    admin = {"BONAFIDE_SERVER": f"unix://{stale.socket}"}
    rotation = sandbox.start("rotate", binary(), "rotate", "x509", "--skip-prompt", env=admin)
    changed = Server(sandbox, "--store", store, *naming(new), *naming(old, "--previous-"), name="changed")
    relay.mend()
    assert rotation.wait() == 1
    assert "can't unseal" in rotation.log.read_text()
    changed.process.stop()
    Server(sandbox, "--store", store, *naming(new), name="changed")


def private_keys(hsm: SoftHsm) -> dict[str, str]:
    """Each key's label, and all that the token says of it."""
    objects = hsm.tool("--list-objects", "--type", "privkey").split("Private Key Object")[1:]
    return {re.findall(r"label: +(\S+)", text)[0].removeprefix(f"bonafide/{DOMAIN}/"): text for text in objects}


@pytest.mark.parametrize("key_type", ["p256", *(pytest.param(name, marks=other_types) for name in ("p384", "rsa2048"))])
def test_signing_keys_live_and_die_in_the_token(sandbox: Sandbox, key_type: str) -> None:
    hsm = SoftHsm(sandbox)
    flags = [*hsm.flags, "--signing-keys", "pkcs11", "--x509-key-type", key_type, "--jwt-key-type", key_type]
    keys = keys_of(sandbox, *flags, env=hsm.env)
    assert "--pkcs11-module" in refusal(sandbox)
    server = Server(sandbox, *flags, env=hsm.env)
    assert server.json("status")["keys"] == keys
    assert all("never extractable" in text for text in private_keys(hsm).values())
    assert set(re.findall(r"Usage: +(.*)", hsm.tool("--list-objects", "--type", "pubkey"))) == {"verify"}

    rotate(server, "x509")
    rotate(server, "jwt")
    eventually(
        lambda: sorted(private_keys(hsm)) == ["audit/1", "continuity/1", "jwt/2", "x509/2"], "the old keys to go"
    )
    agent = Agent(server)
    assert_sdk_accepts(agent, agent.register("web", ROOT))
    chain = json.loads(workload(agent, "svid", "fetch", "x509", "--output", "json").stdout)["svids"][0]["chain"]
    assert pki.verify_strictly(sandbox, server.admin("bundle", "show"), chain)
    assert server.process.stop() == 0


@pytest.mark.slow("needs PostgreSQL")
def test_a_key_stays_in_the_token_when_only_the_answer_to_its_commit_is_lost(sandbox: Sandbox) -> None:
    hsm, postgres, link = SoftHsm(sandbox), Postgres(sandbox), Relay(PORT)
    store, kek = postgres.url.replace(str(PORT), str(link.port)), KeyFiles(sandbox).new_wrapper("kek")
    server = Server(sandbox, "--store", store, *naming(kek), *hsm.flags, "--signing-keys", "pkcs11", env=hsm.env)
    postgres.sql("""
        CREATE TABLE go ();
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN WHILE NOT EXISTS (SELECT FROM go) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON bonafide_audit INITIALLY DEFERRED
            FOR EACH ROW WHEN (NEW.action LIKE 'rotation.%') EXECUTE FUNCTION hold()
    """)
    admin = {"BONAFIDE_SERVER": f"unix://{server.socket}"}
    rotation = sandbox.start("rotate", binary(), "rotate", "x509", "--emergency", "--skip-prompt", env=admin)
    eventually(lambda: postgres.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"), "the commit")
    link.cut()
    assert rotation.wait() == 1
    postgres.sql("INSERT INTO go DEFAULT VALUES")
    link.mend()

    eventually(lambda: [key for key in private_keys(hsm) if "x509" in key] == ["x509/2"], "the new key to take over")
    agent = Agent(server)
    assert_sdk_accepts(agent, agent.register("web", ROOT))


def test_a_rotation_moves_a_sealed_key_into_the_token(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    keys_of(sandbox)
    server = Server(sandbox, *hsm.flags, "--signing-keys", "pkcs11", env=hsm.env)
    assert "until its next rotation" in server.process.log.read_text()
    rotate(server)
    assert list(private_keys(hsm)) == ["x509/2"]
    Agent(server)


def workload(agent: Agent, *arguments: Word, stdin: str = "") -> subprocess.CompletedProcess[str]:
    env = {"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"}
    return agent.sandbox.attempt(binary(), *arguments, env=env, stdin=stdin)


def unreadiness(server: Server) -> str:
    try:
        server.get("/ready")
    except urllib.error.HTTPError as error:
        return error.read().decode()
    return ""


def test_without_its_token_a_server_fails_closed_and_recovers_unaided(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    server = Server(sandbox, *hsm.flags, "--signing-keys", "pkcs11", "--revocation-bound", "2s", env=hsm.env)
    agent = Agent(server)
    assert_sdk_accepts(agent, agent.register("web", ROOT))
    token = workload(agent, "svid", "fetch", "jwt", "--audience", "api").stdout

    def validation() -> subprocess.CompletedProcess[str]:
        return workload(agent, "svid", "validate", "--audience", "api", stdin=token)

    hsm.take_away()
    eventually(lambda: "PKCS#11" in unreadiness(server), "the server to be unready")
    eventually(lambda: "stale" in validation().stderr, "high-risk calls to fail")
    assert workload(agent, "svid", "fetch", "jwt", "--audience", "another").returncode == 1
    late = agent.register("late", ROOT)

    # A PIN that the token has refused is not tried again, until the file changes.
    hsm.pin_file.write_text("wrong-pin")
    hsm.bring_back()
    eventually(lambda: "refused the PIN" in unreadiness(server), "the PIN to be refused")
    hsm.pin_file.write_text(hsm.secret)
    eventually(lambda: not unreadiness(server), "the server to be ready")
    eventually(lambda: validation().returncode == 0, "high-risk calls to pass")
    Client.of("go", sandbox, agent.socket).wait_for(late)
    assert "wrong-pin" not in server.process.log.read_text()


@pytest.mark.slow("waits for time-outs")
def test_a_token_that_hangs_holds_up_nothing_else(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    server = Server(sandbox, *hsm.flags, "--signing-keys", "pkcs11", env=hsm.env)
    agent = Agent(server)
    assert_sdk_accepts(agent, agent.register("web", ROOT))
    with hsm.hanging(), ThreadPoolExecutor(16) as pool:
        calls = [pool.submit(workload, agent, "svid", "fetch", "jwt", "--audience", f"new-{n}") for n in range(16)]
        late = agent.register("late", ROOT)
        eventually(lambda: "does not answer" in unreadiness(server), "the server to be unready")
        assert {call.result().returncode for call in calls} == {1}
    eventually(lambda: not unreadiness(server), "the server to be ready")
    Client.of("go", sandbox, agent.socket).wait_for(late)


@pytest.mark.slow("waits for time-outs")
def test_nodes_that_renew_while_the_token_hangs_hold_up_no_write(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    server = Server(sandbox, *hsm.flags, "--signing-keys", "pkcs11", "--x509-ttl", "6s", env=hsm.env)
    agents = [Agent(server, f"node-{number}") for number in range(3)]
    waits = list[float]()

    def write_until_unready() -> bool:
        began = time.monotonic()
        server.create_entry(f"web-{len(waits)}", server.id("elsewhere"), [ROOT])
        waits.append(time.monotonic() - began)
        return bool(unreadiness(server))

    with hsm.hanging():
        eventually(write_until_unready, "the server to be unready")
    assert max(waits) < 1.5, "a write waited out the 2 s that a signature has"
    before = {node["serial"] for node in server.nodes()}
    eventually(lambda: before.isdisjoint(node["serial"] for node in server.nodes()), "each node to renew")
    assert_sdk_accepts(agents[0], agents[0].register("web", ROOT))


def test_a_key_that_is_gone_from_the_token_is_replaced_in_an_emergency(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    server = Server(sandbox, *hsm.flags, "--signing-keys", "pkcs11", "--revocation-bound", "2s", env=hsm.env)
    hsm.tool("--delete-object", "--type", "privkey", "--label", f"bonafide/{DOMAIN}/x509/1")
    eventually(lambda: "no private key" in unreadiness(server), "the server to be unready")
    eventually(lambda: not server.json("status")["replicas"][0]["leases"], "its leases to run out")
    rotate(server)
    agent = Agent(server)
    assert_sdk_accepts(agent, agent.register("web", ROOT))


def test_calls_share_the_sessions_that_a_token_allows(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    hsm.limit(sessions=1)
    server = Server(sandbox, *hsm.flags, "--signing-keys", "pkcs11", env=hsm.env)
    agent = Agent(server)
    assert_sdk_accepts(agent, agent.register("web", ROOT))
    audiences = (f"new-{number}" for number in itertools.count())

    def have_met() -> bool:
        with ThreadPoolExecutor(8) as pool:
            calls = [
                pool.submit(workload, agent, "svid", "fetch", "jwt", "--audience", next(audiences)) for _ in range(8)
            ]
        assert [call.result().stderr for call in calls] == [""] * 8
        return "token: too many sessions" in server.process.log.read_text()

    eventually(have_met, "two calls to meet at the token")
    log = server.process.log.read_text()
    assert (log.count("token: login"), "gave no signature" in log) == (1, False)


def test_a_write_protected_token_opens_the_keys_and_its_own_key_wraps_no_other(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    keys = keys_of(sandbox, *hsm.flags, *naming("pkcs11:kek"), env=hsm.env)
    [uses] = re.findall(r"Usage: +(.*)", hsm.tool("--list-objects", "--type", "secrkey"))
    assert "wrap" not in uses
    hsm.limit(CKF_WRITE_PROTECTED)
    assert keys_of(sandbox, *hsm.flags, *naming("pkcs11:kek"), env=hsm.env) == keys


def test_a_tokens_last_try_is_left_to_its_operator(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)
    hsm.limit(CKF_USER_PIN_COUNT_LOW | CKF_USER_PIN_FINAL_TRY)
    said = refusal(sandbox, *hsm.flags, *naming("pkcs11:kek"), env=hsm.env)
    assert ("one more wrong PIN would lock" in said, "token: login" in said) == (True, False)
    hsm.limit(CKF_USER_PIN_COUNT_LOW)
    assert keys_of(sandbox, *hsm.flags, *naming("pkcs11:kek"), env=hsm.env)


def test_a_tokens_mistakes_are_named(sandbox: Sandbox) -> None:
    hsm = SoftHsm(sandbox)

    def flags(module: Path = hsm.module, label: str = "hsm") -> list[Word]:
        return ["--kek-wrapper", "pkcs11:made-by-the-server", "--pkcs11-module", module, "--pkcs11-token", label]

    env = hsm.env | {"BONAFIDE_PKCS11_PIN": hsm.secret}
    assert "can't load the PKCS#11 module" in refusal(sandbox, *flags(module=hsm.pin_file), env=env)
    assert '0 tokens labelled "other"' in refusal(sandbox, *flags(label="other"), env=env)
    assert "refused the PIN" in refusal(sandbox, *flags(), env=env | {"BONAFIDE_PKCS11_PIN": "wrong-pin"})
    assert keys_of(sandbox, *flags(), env=env) == keys_of(sandbox, *flags(), env=env)


@pytest.mark.slow("waits for retries")
def test_vault_needs_a_trusted_address_and_both_rights(sandbox: Sandbox) -> None:
    vault = Vault(sandbox)
    flags, env = naming(vault.new_wrapper("kek")), {"VAULT_TOKEN": vault.secret}
    other_ca, _ = pki.issue(sandbox, "other", "p256")
    assert "certificate" in refusal(sandbox, *flags, "--vault-ca", other_ca, env=env | vault.env)
    sandbox.run("ip", "address", "add", "192.0.2.1/32", "dev", "lo")
    assert "loopback only" in refusal(sandbox, *flags, "--vault-addr", "http://192.0.2.1:8200", env=env)
    vault.write("sys/policies/acl/bonafide", policy='path "transit/encrypt/*" { capabilities = ["update"] }')
    assert "403 Forbidden to transit/decrypt/kek" in refusal(sandbox, *flags, *vault.connection, env=env)


def test_a_new_version_of_vaults_key_replaces_the_old(sandbox: Sandbox) -> None:
    vault = Vault(sandbox)
    key = vault.new_wrapper("kek")
    keys = keys_of(sandbox, *vault.flags, *naming(key), env=vault.env)
    vault.write("transit/keys/kek/rotate")
    keys_of(sandbox, *vault.flags, *naming(key), *naming(key, "--previous-"), env=vault.env)
    vault.write("transit/keys/kek/config", min_decryption_version=2)
    assert keys_of(sandbox, *vault.flags, *naming(key), env=vault.env) == keys


@pytest.mark.slow("waits for renewals")
def test_a_vault_token_is_renewed_and_its_file_is_read_again(sandbox: Sandbox) -> None:
    vault = Vault(sandbox)
    vault.new_root()
    token = vault.new_token(period="6s")
    vault.token_file.write_text(token)
    server = Server(sandbox, *vault.flags, "--upstream-vault", "pki", env=vault.env)

    def renewed_for() -> int:
        data = vault.write("auth/token/lookup", token=token)["data"]
        return int(data.get("last_renewal_time", 0) - data["creation_time"])

    eventually(lambda: renewed_for() >= 3, "two renewals")
    vault.write("auth/token/revoke", token=token)
    vault.token_file.write_text(vault.new_token())
    rotate(server)


def test_approle_logs_in_again_when_its_token_is_gone(sandbox: Sandbox) -> None:
    vault = Vault(sandbox)
    vault.new_root()
    vault.write("sys/auth/machines", type="approle")
    vault.write("auth/machines/role/server", policies=["bonafide"], role_id="the-role")
    secret_id = vault.write("auth/machines/role/server/secret-id")["data"]["secret_id"]
    flags = [*vault.connection, "--upstream-vault", "pki", "--vault-role-id", "the-role"]
    flags += ["--vault-auth-mount", "machines"]
    assert "can't log in to Vault" in refusal(sandbox, *flags, env={"BONAFIDE_VAULT_SECRET_ID": "wrong"})
    server = Server(sandbox, *flags, "--vault-secret-id-file", sandbox.write("secret-id", secret_id))
    vault.write("sys/leases/revoke-prefix/auth/machines", sync=True)
    rotate(server)


@pytest.mark.slow("starts a Kubernetes API server")
def test_a_service_account_logs_in_to_vault(sandbox: Sandbox) -> None:
    vault = Vault(sandbox)
    with Cluster(sandbox) as cluster:
        cluster.start_api_server()
        for account in ("server", "other"):
            cluster.kubectl("create", "serviceaccount", account)
        vault.write("sys/auth/kubernetes", type="kubernetes")
        reviewer = {"kubernetes_ca_cert": cluster.ca[0].read_text(), "token_reviewer_jwt": cluster.admin_token}
        vault.write("auth/kubernetes/config", kubernetes_host=cluster.api.url, **reviewer)
        bound = {"bound_service_account_names": "server", "bound_service_account_namespaces": "default"}
        vault.write("auth/kubernetes/role/bonafide", policies=["bonafide"], **bound)
        token = sandbox.write("token", cluster.kubectl("create", "token", "other"))
        flags = [*vault.connection, *naming(vault.new_wrapper("kek")), "--vault-kubernetes-role", "bonafide"]
        flags += ["--vault-kubernetes-token-file", token]
        assert "not authorized" in refusal(sandbox, *flags)
        token.write_text(cluster.kubectl("create", "token", "server"))
        assert keys_of(sandbox, *flags) == keys_of(sandbox, *flags)


@pytest.mark.slow("waits for retries")
def test_the_namespace_goes_with_each_request_through_a_standby(sandbox: Sandbox) -> None:
    """Only Vault Enterprise has namespaces and lagging standbys, so a stand-in in front of Vault plays one."""
    vault, seen = Vault(sandbox), list[str]()

    class Standby(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            seen.append(self.headers["X-Vault-Namespace"])
            self.send_response(412 if len(seen) == 1 else 307)
            self.send_header("Location", f"http://127.0.0.1:8100{self.path}")
            self.end_headers()

        def do_GET(self) -> None:
            self.do_POST()

    with HTTPServer(("127.0.0.1", 8300), Standby) as standby:
        threading.Thread(target=standby.serve_forever, daemon=True).start()
        env = {"VAULT_ADDR": "http://127.0.0.1:8300", "VAULT_NAMESPACE": "root/", "VAULT_TOKEN": vault.secret}
        keys_of(sandbox, *naming(vault.new_wrapper("kek")), env=env)
        standby.shutdown()
    assert len(seen) >= 3
    assert set(seen) == {"root"}


@pytest.mark.slow("waits as long as Vault asks")
def test_a_rate_limit_of_vault_is_waited_out(sandbox: Sandbox) -> None:
    vault = Vault(sandbox)
    wrapper = vault.new_wrapper("kek")
    vault.write("sys/quotas/config", enable_rate_limit_response_headers=True)
    vault.write("sys/quotas/rate-limit/slow", path="transit/", rate=1, interval="4s")
    # A new key is wrapped and at once unwrapped, which is one call too many.
    Server(sandbox, *vault.flags, *naming(wrapper), env=vault.env)


@needs_moto
def test_aws_credentials_come_from_a_profile_and_sign_each_request(sandbox: Sandbox) -> None:
    moto = Moto(sandbox)
    key = moto.new_wrapper("kek")
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "kms:*", "Resource": "*"}]}
    moto.query("iam", "CreateUser", UserName="server")
    moto.query("iam", "PutUserPolicy", UserName="server", PolicyName="kms", PolicyDocument=json.dumps(policy))
    created = moto.query("iam", "CreateAccessKey", UserName="server")
    key_id, secret = (re.findall(f"<{name}>(.*?)<", created)[0] for name in ("AccessKeyId", "SecretAccessKey"))
    moto.check_signatures()

    def profile(secret: str) -> Env:
        text = f"[profile ca]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret}\n"
        # The region is the key's own.
        env: dict[str, Word] = {"AWS_CONFIG_FILE": sandbox.write("aws-config", text), "AWS_PROFILE": "ca"}
        return env | {"AWS_ENDPOINT_URL_KMS": moto.address, "AWS_EC2_METADATA_DISABLED": "true"}

    assert "SignatureDoesNotMatch" in refusal(sandbox, *naming(key), env=profile("wrong"))
    assert keys_of(sandbox, *naming(key), env=profile(secret)) == keys_of(sandbox, *naming(key), env=profile(secret))
