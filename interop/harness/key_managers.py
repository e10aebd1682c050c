"""SoftHSM, Vault and moto, each with what a server needs in order to use it."""

import fcntl
import json
import re
import socket
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import pki, shims
from harness.peers import peer
from harness.sandbox import PATIENCE, Json, Sandbox, Word


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _post(url: str, headers: Mapping[str, str], body: bytes, ca: Path | None = None) -> str:
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    try:
        with direct.open(urllib.request.Request(url, body, dict(headers)), timeout=PATIENCE) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        raise AssertionError(f"{url} answered {error.code}: {error.read().decode()}") from None


class SoftHsm:
    secret = "pin-of-the-token"

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.module = next(peer("softhsm").glob("lib/*/softhsm/libsofthsm2.so"))
        self.tokens = sandbox.directory / "tokens"
        self.tokens.mkdir()
        self.env: dict[str, Word] = {
            "SOFTHSM2_CONF": sandbox.write("softhsm.conf", f"directories.tokendir = {self.tokens}\n")
        }
        self.pin_file = sandbox.write("pin", f"\ufeff{self.secret}\r\n")
        self.flags: list[Word] = ["--pkcs11-module", self.module, "--pkcs11-token", "hsm"]
        self.flags += ["--pkcs11-pin-file", self.pin_file]
        utility: list[Word] = [peer("softhsm") / "bin/softhsm2-util", "--module", self.module, "--init-token", "--free"]
        sandbox.run(*utility, "--label", "hsm", "--pin", self.secret, "--so-pin", "officer", env=self.env)

    def limit(self, token_flags: int = 0, sessions: int = 100) -> None:
        """From now on, `flags` and `env` give a slow token with these limits."""
        self.flags[1] = shims.compiled(self.sandbox, "token")
        self.env |= {"REAL_MODULE": self.module, "TOKEN_FLAGS": token_flags, "MAX_SESSIONS": sessions}

    def tool(self, *arguments: Word) -> str:
        """OpenSC's `pkcs11-tool`, logged in."""
        env = self.env | {"LD_LIBRARY_PATH": self.module.parent.parent}
        login: list[Word] = ["--module", self.module, "--token-label", "hsm", "--login", "--pin", self.secret]
        return self.sandbox.run(peer("softhsm") / "bin/pkcs11-tool", *login, *arguments, env=env)

    def new_wrapper(self, name: str) -> str:
        self.tool("--keygen", "--key-type", "AES:32", "--label", name, "--sensitive", "--private")
        return f"pkcs11:{name}"

    @contextmanager
    def hanging(self) -> Iterator[None]:
        """SoftHSM waits for the locks on its files, as a network HSM waits for an answer."""
        with ExitStack() as files:
            for path in self.tokens.glob("*/*"):
                fcntl.lockf(files.enter_context(path.open("r+b")), fcntl.LOCK_EX)
            yield

    def take_away(self) -> None:
        self.tokens.rename(self.tokens.with_name("away"))

    def bring_back(self) -> None:
        self.tokens.with_name("away").rename(self.tokens)


class Vault:
    """A development server, over TLS under a private CA."""

    address = "https://127.0.0.1:8200"
    POLICY = """
        path "transit/encrypt/*" { capabilities = ["update"] }
        path "transit/decrypt/*" { capabilities = ["update"] }
        path "+/root/sign-intermediate" { capabilities = ["update"] }
        path "+/issuer/+/sign-intermediate" { capabilities = ["update"] }
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        ca = pki.issue(sandbox, "vault-ca", "p256")
        self.ca = ca[0]
        certificate, key = pki.issue(sandbox, "vault", "p256", ca, "-addext", "subjectAltName=IP:127.0.0.1")
        listener = {"address": "127.0.0.1:8200", "tls_cert_file": str(certificate), "tls_key_file": str(key)}
        config = sandbox.write("vault.json", json.dumps({"listener": [{"tcp": listener}]}))
        development = ["-dev", "-dev-root-token-id=root", "-dev-no-store-token", "-dev-listen-address=127.0.0.1:8100"]
        command: list[Word] = [peer("vault") / "vault", "server", *development, f"-config={config}"]
        process = sandbox.start("vault", "sh", "-c", 'exec "$@" >&2', "sh", *command)
        self._unseal_key = process.until(lambda: re.search(r"Unseal Key: (\S+)\n", process.log.read_text()), "it")[1]
        self.write("sys/mounts/transit", type="transit")
        self.write("sys/policies/acl/bonafide", policy=self.POLICY)
        self.secret = self.new_token()
        self.token_file = sandbox.write("vault-token", f"{self.secret}\n")
        self.connection: list[Word] = ["--vault-addr", self.address, "--vault-ca", self.ca]
        self.flags: list[Word] = ["--vault-ca", self.ca, "--vault-token-file", self.token_file]
        self.env: dict[str, Word] = {"VAULT_ADDR": self.address}

    def write(self, path: str, /, **body: object) -> Json:
        answer = _post(f"{self.address}/v1/{path}", {"X-Vault-Token": "root"}, json.dumps(body).encode(), self.ca)
        return dict(json.loads(answer or "{}"))

    def new_token(self, **settings: object) -> str:
        return str(self.write("auth/token/create", policies=["bonafide"], **settings)["auth"]["client_token"])

    def new_wrapper(self, name: str) -> str:
        self.write(f"transit/keys/{name}")
        return f"vault:transit/{name}"

    def new_root(self, mount: str = "pki") -> str:
        self.write(f"sys/mounts/{mount}", type="pki", config={"max_lease_ttl": "240h"})
        root = self.write(f"{mount}/root/generate/internal", common_name="Company root", key_type="ec", ttl="240h")
        return str(root["data"]["certificate"])

    def take_away(self) -> None:
        self.write("sys/seal")

    def bring_back(self) -> None:
        self.write("sys/unseal", key=self._unseal_key)


class Moto:
    """A stand-in for AWS. It checks no signature until `check_signatures`."""

    address = "http://127.0.0.1:5000"
    REGION = "eu-west-1"

    def __init__(self, sandbox: Sandbox) -> None:
        process = sandbox.start("moto", peer("moto") / "moto_server", "-H", "127.0.0.1", "-p", "5000")
        process.until(lambda: _is_listening(5000), "its port")
        self.secret = "secret-access-key"
        self.flags: list[Word] = []
        self.env: dict[str, Word] = {
            "AWS_ENDPOINT_URL": self.address,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": self.REGION,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }

    def _call(self, service: str, headers: Mapping[str, str], body: str) -> str:
        scope = f"AWS4-HMAC-SHA256 Credential=test/20200101/{self.REGION}/{service}/aws4_request"
        return _post(
            self.address, {"Authorization": f"{scope}, SignedHeaders=host, Signature=0", **headers}, body.encode()
        )

    def query(self, service: str, action: str, **parameters: str) -> str:
        return self._call(service, {}, urllib.parse.urlencode({"Action": action, **parameters}))

    def kms(self, action: str, **body: object) -> Json:
        headers = {"X-Amz-Target": f"TrentService.{action}", "Content-Type": "application/x-amz-json-1.1"}
        return dict(json.loads(self._call("kms", headers, json.dumps(body)) or "{}") or {})

    def new_wrapper(self, name: str) -> str:
        return f"aws-kms:{self.kms('CreateKey', Description=name)['KeyMetadata']['Arn']}"

    def check_signatures(self, checked: bool = True) -> None:
        _post(f"{self.address}/moto-api/reset-auth", {"Content-Type": "text/plain"}, b"0" if checked else b"inf")

    def take_away(self) -> None:
        self.check_signatures()

    def bring_back(self) -> None:
        self.check_signatures(False)
