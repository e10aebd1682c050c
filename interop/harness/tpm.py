"""swtpm, with a manufacturer's certificate and DevID keys made by tpm2-tools."""

import hashlib
import os
import socket as sockets
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness.peers import peer
from harness.sandbox import Sandbox, Word

CREATE_PRIMARY, ACTIVATE_CREDENTIAL, CERTIFY, SIGN, READ_PUBLIC = 0x131, 0x147, 0x148, 0x15D, 0x173
_STORAGE_KEY = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|decrypt"


class Tpm:
    def __init__(self, sandbox: Sandbox, name: str = "tpm") -> None:
        self.sandbox, self.directory, self._programs = sandbox, sandbox.directory / name, peer("swtpm")
        self.socket = self.directory / "socket"
        self.directory.mkdir()
        self._env = {"PATH": f"{self._programs}:{os.environ['PATH']}", "TPM2TOOLS_TCTI": f"swtpm:path={self.socket}"}
        self._manufacture()
        channels = ["--server", f"type=unixio,path={self.socket}", "--ctrl", f"type=unixio,path={self.socket}.ctrl"]
        state = ["--tpm2", "--tpmstate", f"dir={self.directory}", "--flags", "not-need-init,startup-clear"]
        swtpm = sandbox.start("swtpm", self._programs / "swtpm", "socket", *state, *channels)
        swtpm.until(lambda: sandbox.attempt("tpm2_getrandom", "--hex", 1, env=self._env).returncode == 0, "an answer")

    def _manufacture(self) -> None:
        self.manufacturer, key = self.directory / "maker.pem", self.directory / "maker.key"
        root = ["req", "-x509", "-noenc", "-newkey", "rsa:2048", "-subj", f"/CN={self.directory.name}"]
        self.sandbox.run("openssl", *root, "-out", self.manufacturer, "-keyout", key)
        ca, platform, setup = (self.directory / name for name in ("ca.conf", "platform.conf", "setup.conf"))
        ca.write_text(
            f"statedir = {self.directory}\nsigningkey = {key}\nissuercert = {self.manufacturer}\n"
            f"certserial = {self.directory}/serial\n"
        )
        platform.write_text("--platform-manufacturer test\n--platform-version 1\n--platform-model test\n")
        setup.write_text(
            f"create_certs_tool = {self._programs}/swtpm_localca\n"
            f"create_certs_tool_config = {ca}\ncreate_certs_tool_options = {platform}\n"
        )
        state: list[Word] = ["--tpm2", "--tpmstate", self.directory, "--config", setup]
        self.sandbox.run("swtpm_setup", *state, "--create-ek-cert", env=self._env)

    def tool(self, name: str, *arguments: Word) -> str:
        printed = self.sandbox.run(f"tpm2_{name}", *arguments, env=self._env)
        if name != "getcap":
            # There is no resource manager to do this.
            self.sandbox.run("tpm2_flushcontext", "--transient-object", env=self._env)
        return printed

    def key_hash(self) -> str:
        """Of the standard endorsement key, which it keeps."""
        self.tool("readpublic", "-c", "0x81010001", "-f", "der", "-o", "ek.der")
        return hashlib.sha256((self.sandbox.directory / "ek.der").read_bytes()).hexdigest()

    def devid(self, name: str, kind: str, issuer: tuple[Path, Path], *flags: Word) -> tuple[Path, Path, Path]:
        """A certificate, and the public and private parts of its key, as tpm2-tools writes them."""
        certificate, public, private, parent, spki = (
            self.directory / f"{name}.{suffix}" for suffix in ("pem", "pub", "priv", "ctx", "spki")
        )
        storage, signing = {"rsa": ("rsa2048", "rsassa"), "ecc": ("ecc256", "ecdsa")}[kind]
        self.tool("createprimary", "-C", "o", "-G", f"{storage}:null:aes128cfb", "-a", _STORAGE_KEY, "-c", parent)
        parts: list[Word] = ["-u", public, "-r", private, "--format", "pem", "--output", spki]
        self.tool("create", "-C", parent, "-G", f"{storage}:{signing}-sha256", *parts, *flags)
        usage = self.sandbox.write("devid.conf", "keyUsage = digitalSignature")
        signed: list[Word] = ["-CA", issuer[0], "-CAkey", issuer[1], "-extfile", usage, "-out", certificate]
        self.sandbox.run("openssl", "x509", "-new", "-subj", f"/CN={name}", "-force_pubkey", spki, *signed)
        return certificate, public, private


Edit = Callable[[bytearray], None]


class FaultyTpm:
    """A socket that passes commands to a TPM, and edits those commands and answers that it is told to."""

    def __init__(self, tpm: Tpm) -> None:
        self.socket = tpm.directory / "faulty"
        self.commands: dict[int, Edit] = {}
        self.answers: dict[int, Edit] = {}
        self._listener = sockets.socket(sockets.AF_UNIX)
        self._listener.bind(str(self.socket))
        self._listener.listen()
        threading.Thread(target=self._serve, args=(tpm.socket,), daemon=True).start()

    def _serve(self, real: Path) -> None:
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as caller, sockets.socket(sockets.AF_UNIX) as tpm:
                    tpm.connect(str(real))
                    with suppress(ConnectionError):
                        self._relay(caller, tpm)

    def _relay(self, caller: sockets.socket, tpm: sockets.socket) -> None:
        while command := bytearray(caller.recv(4096)):
            code = int.from_bytes(command[6:10])
            if code in self.commands:
                self.commands[code](command)
            tpm.sendall(command)
            answer = bytearray(tpm.recv(4096))
            if code in self.answers and not any(answer[6:10]):
                self.answers[code](answer)
            caller.sendall(answer)

    def close(self) -> None:
        self._listener.shutdown(sockets.SHUT_RDWR)
        self._listener.close()


def flip(index: int, bits: int) -> Edit:
    def edit(message: bytearray) -> None:
        message[index] ^= bits

    return edit
