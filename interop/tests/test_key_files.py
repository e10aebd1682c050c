"""Keys and certificates in each form that OpenSSL writes, saved on Windows, and swapped as a kubelet swaps them."""

import json
import ssl
from pathlib import Path

import pytest

from harness import pki
from harness.bonafide import Agent, Daemon, Server, binary
from harness.evidence import Machine
from harness.listeners import FEDERATION_PORT, ISSUER, fetch
from harness.sandbox import Sandbox, Word, eventually

Pair = tuple[Path, Path]
# The kind of key, what `openssl pkey` is asked for, and the block that this gives.
FORMS = {
    "pkcs8-ec": ("p256", [], "PRIVATE KEY"),
    "pkcs8-rsa": ("rsa", [], "PRIVATE KEY"),
    "pkcs1": ("rsa", ["-traditional"], "RSA PRIVATE KEY"),
    "sec1": ("p256", ["-traditional"], "EC PRIVATE KEY"),
}
SERVER: list[Word] = ["server", "--trust-domain", "a.test", "--data-dir", "unused", "--listen", "127.0.0.1:0"]
ENDPOINT: list[Word] = ["--federation-listen", f"127.0.0.1:{FEDERATION_PORT}"]


def save_on_windows(path: Path, text: str) -> None:
    path.write_text("\ufeff" + text.strip(), newline="\r\n")


def flags(prefix: str, pair: Pair) -> list[Word]:
    return [f"--{prefix}-cert", pair[0], f"--{prefix}-key", pair[1]]


def signer_flags(server: Server, key: Path) -> list[Word]:
    invite, directory = server.admin("ksa", "invite", "--cluster", "c"), server.sandbox.directory / "signer"
    place: list[Word] = ["--data-dir", directory, "--socket", directory / "s"]
    return ["--cluster", "c", "--name", "s", "--join", invite, *place, "--import-key", key]


def presented() -> str:
    return ssl.get_server_certificate(("127.0.0.1", FEDERATION_PORT))


@pytest.mark.parametrize("form", FORMS)
def test_each_reader_takes_each_form_of_a_key(sandbox: Sandbox, form: str) -> None:
    kind, conversion, label = FORMS[form]
    root = pki.issue(sandbox, "root", kind)
    leaf = pki.issue(sandbox, "leaf", kind, root)
    clean_root, clean_leaf = root[0].read_text(), leaf[0].read_text()
    parameters = sandbox.run("openssl", "ecparam", "-name", "P-256") if form == "sec1" else ""
    for certificate, key in (root, leaf):
        converted = sandbox.run("openssl", "pkey", "-in", key, "-text", *conversion)
        assert converted.startswith(f"-----BEGIN {label}-----")
        save_on_windows(key, parameters + converted)
        save_on_windows(certificate, sandbox.run("openssl", "x509", "-in", certificate, "-text"))
    kek = sandbox.directory / "kek"
    sandbox.run(binary(), "kek", "generate", kek)
    save_on_windows(kek, kek.read_text())

    files: list[Word] = [*flags("upstream", root), *flags("federation", leaf), "--x509pop-ca", root[0]]
    server = Server(sandbox, *ENDPOINT, *files, "--kek-file", kek)
    assert server.admin("bundle", "show").strip() == clean_root.strip()
    assert presented() == clean_leaf
    assert Machine(server, *flags("x509pop", leaf)).join()["attestation_type"] == "x509pop"
    Daemon(sandbox, "ksa signer", *signer_flags(server, leaf[1]))
    eventually(lambda: server.json("ksa", "status", "--cluster", "c")["signers"], "the signer's report")
    [published] = json.loads(fetch(FEDERATION_PORT, "/ksa/c/openid/v1/jwks"))["keys"]
    assert published["kty"] == ("RSA" if kind == "rsa" else "EC")


@pytest.mark.parametrize(
    ("conversion", "cause"),
    [
        (["-aes256", "-passout", "pass:secret"], "encrypted"),
        (["-aes256", "-passout", "pass:secret", "-traditional"], "encrypted"),
        (["-outform", "DER"], "not PEM text"),
        ([], "UTF-16"),
    ],
)
def test_a_key_that_cannot_be_read_is_refused_with_the_cause(server: Server, conversion: list[str], cause: str) -> None:
    sandbox = server.sandbox
    certificate, plain = pki.issue(sandbox, "root", "p256")
    key = sandbox.directory / "saved.key"
    sandbox.run("openssl", "pkey", "-in", plain, "-out", key, *conversion)
    if cause == "UTF-16":
        key.write_text(plain.read_text(), encoding="utf-16")
    pair = certificate, key
    agent: list[Word] = ["agent", "--data-dir", "disk", "--socket", sandbox.directory / "run/agent.sock"]
    commands: list[list[Word]] = [
        [*SERVER, *flags("upstream", pair)],
        [*SERVER, *ENDPOINT, *flags("federation", pair)],
        [*agent, "--join", server.admin("node", "invite", "--no-token"), *flags("x509pop", pair)],
        ["ksa", "signer", *signer_flags(server, key)],
    ]
    for command in commands:
        done = sandbox.attempt(binary(), *command)
        assert done.returncode == 1
        assert cause in done.stderr
        assert key.name in done.stderr


class Volume:
    """Each name is a link through `..data`, and an update replaces that link and removes the old files."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._versions = directory, 0

    def update(self, **files: str) -> None:
        self._versions += 1
        (version := self.directory / f"..{self._versions}").mkdir()
        for name, text in files.items():
            (version / name).write_text(text)
            if self._versions == 1:
                (self.directory / name).symlink_to(f"..data/{name}")
        (link := self.directory / "..data_tmp").symlink_to(version.name)
        link.replace(self.directory / "..data")
        for old in self.directory.glob(f"..{self._versions - 1}/*"):
            old.unlink()


def test_running_daemons_follow_a_swapped_volume(sandbox: Sandbox) -> None:
    volume, here = Volume(sandbox.directory), sandbox.directory
    root = pki.issue(sandbox, "root", "p256")

    def update(number: int) -> tuple[str, str]:
        web = pki.issue(sandbox, f"web{number}", "p256", root)
        ca = pki.issue(sandbox, f"ca{number}", "p256")
        outbound = f'listen = "127.0.0.1:{9000 + number}"\nupstream = "unix:///a"\nserver_id = "spiffe://a.test/a"'
        texts = dict(zip(["web", "web_key", "ca", "ca_key"], map(Path.read_text, [*web, *ca]), strict=True))
        volume.update(**texts, proxy=f"[[outbound]]\n{outbound}")
        return texts["web"], texts["ca"]

    web, ca = update(1)
    files = [*flags("federation", (here / "web", here / "web_key")), *flags("upstream", (here / "ca", here / "ca_key"))]
    server = Server(sandbox, *ENDPOINT, "--jwt-issuer", ISSUER, *files)
    agent = Agent(server)
    agent.register("proxy", "unix:uid:0")
    env = {"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"}
    proxy = Daemon(sandbox, "proxy", "--config", here / "proxy", env=env)
    assert (presented(), server.admin("bundle", "show").strip()) == (web, ca.strip())

    web, ca = update(2)
    eventually(lambda: presented() == web, "the new certificate")
    proxy.process.until(lambda: "127.0.0.1:9002" in proxy.process.log.read_text(), "its new listener")
    server.admin("rotate", "x509", "--emergency", "--wait", "--skip-prompt")
    assert ca.strip() in server.admin("bundle", "show")
