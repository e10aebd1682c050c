"""Joining by evidence: with our agent and an invite without a token, or by the bare call."""

import time
from collections.abc import Iterator, Mapping

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from google.protobuf.wrappers_pb2 import BytesValue  # type: ignore[import-untyped]

from harness.bonafide import Daemon, Server, binary
from harness.sandbox import PATIENCE, Json, Process, Sandbox, Word


def server_with(sandbox: Sandbox, config: str, env: Mapping[str, Word] | None = None) -> Server:
    return Server(sandbox, "--config", sandbox.write("server.toml", config), env=env)


def refusal_to_start(sandbox: Sandbox, config: str) -> str:
    flags: list[Word] = ["--trust-domain", "a.test", "--data-dir", "unused", "--listen", "127.0.0.1:0"]
    done = sandbox.attempt(binary(), "server", *flags, "--config", sandbox.write("bad.toml", config))
    assert done.returncode == 1, done.stderr
    return done.stderr


class Machine:
    """Each agent that it starts has an empty disk."""

    def __init__(self, server: Server, *flags: Word) -> None:
        self.server, self.sandbox = server, server.sandbox
        invite = server.admin("node", "invite", "--no-token", "--address", server.address).strip()
        self._flags = ["--join", invite, *flags]

    def _fresh_flags(self) -> list[Word]:
        disk = self.sandbox.directory / f"disk-{len(self.sandbox.processes)}"
        self.socket = disk.with_suffix(".run") / "agent.sock"
        return [*self._flags, "--data-dir", disk, "--socket", self.socket]

    def _serials(self) -> list[str]:
        return [node["serial"] for node in self.server.nodes()]

    def start(self) -> Process:
        return self.sandbox.start("agent", binary(), "agent", *self._fresh_flags())

    def join(self) -> Json:
        """The node, once an agent has joined as it and stopped again."""
        Daemon(self.sandbox, "agent", *self._fresh_flags()).process.stop()
        [node] = self.server.nodes()
        return node

    def refusal(self) -> str:
        """The last words of an agent that gets nowhere."""
        before, agent = self._serials(), self.start()
        assert agent.wait() == 1
        assert self._serials() == before
        return agent.log.read_text().splitlines()[-1].replace("\\", "")

    def kept_waiting(self, reason: str) -> Process:
        """An agent that has logged `reason`, and goes on trying."""
        before, agent = self._serials(), self.start()
        agent.until(lambda: reason in agent.log.read_text(), reason)
        assert self._serials() == before
        return agent


def _fields(*values: bytes) -> bytes:
    """A protobuf message with these as its fields 1, 2 and so on."""
    return b"".join(
        bytes([number << 3 | 2]) + BytesValue(value=value).SerializeToString()[1:]
        for number, value in enumerate(values, 1)
    )


def present(server: Server, attestor: str, payload: bytes, times: int = 1, silence: int = 0) -> list[str]:
    """Sends evidence as SPIRE's agent does, and returns each refusal, or "" for a join.

    The call stays open for `silence` seconds, and answers no challenge.
    """
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(
        ec.generate_private_key(ec.SECP256R1()), SHA256()
    )
    message = _fields(_fields(_fields(attestor.encode(), payload), _fields(request.public_bytes(Encoding.DER))))

    def messages() -> Iterator[bytes]:
        yield message
        time.sleep(silence)

    def outcome(channel: grpc.Channel) -> str:
        call: grpc.StreamUnaryMultiCallable[bytes, bytes] = channel.stream_unary(
            "/spire.api.server.agent.v1.Agent/AttestAgent"
        )
        try:
            call(messages(), timeout=PATIENCE)
        except grpc.RpcError as refusal:
            return str(refusal)
        return ""

    with grpc.insecure_channel(f"unix://{server.socket}", [("grpc.default_authority", "localhost")]) as channel:
        return [outcome(channel) for _ in range(times)]


def selector_values(node: Json) -> set[str]:
    return {selector.removeprefix(f"{node['attestation_type']}:") for selector in node["selectors"]}
