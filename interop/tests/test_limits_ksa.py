"""The limits of docs/limits.md on Kubernetes token keys, at their value and past it, under a cap."""

import json
import socket
import ssl
from collections.abc import Iterator

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from harness.bad_clients import HEADERS, PING, RESET, SETTINGS, Clients, Grpc, capped, frame
from harness.bonafide import Server, binary
from harness.limits import KIB, capped_server, field, padding, refusal
from harness.listeners import FEDERATION_PORT, Deployment, channel, fetch
from harness.sandbox import PATIENCE, Process, Sandbox, Word, eventually

METADATA = "/v1.ExternalJWTSigner/Metadata"


def frames(client: socket.socket) -> Iterator[tuple[int, int, bytes]]:
    """Kind, stream and payload."""
    client.settimeout(PATIENCE)
    with client.makefile("rb") as stream:
        while head := stream.read(9):
            yield head[3], int.from_bytes(head[5:]), stream.read(int.from_bytes(head[:3]))


def test_a_signer_takes_1024_calls_on_a_connection_and_64_large_requests(sandbox: Sandbox) -> None:
    listener = Deployment(sandbox).signer()
    assert not isinstance(listener.address, int)
    with Clients(listener) as clients, channel(listener.address) as to:
        many = clients.sending(b"")
        many.settimeout(PATIENCE)
        many.sendall(Grpc(METADATA, 16 * KIB).unsent(1025))
        answers = frames(many)
        settings = next(payload for kind, _, payload in answers if kind == SETTINGS)
        # SETTINGS_MAX_CONCURRENT_STREAMS, which makes a client wait.
        assert (3).to_bytes(2) + (1024).to_bytes(4) in settings
        assert next((kind, stream) for kind, stream, _ in answers if stream) == (RESET, 2 * 1025 - 1)

        large = Grpc(METADATA, 16 * KIB + 1)
        arriving = clients.sending(large.unsent(65))
        kinds = (kind for kind, _, _ in frames(arriving))
        assert HEADERS in kinds
        assert refusal(to, METADATA, padding(large.most)).startswith("RESOURCE_EXHAUSTED")
        assert refusal(to, METADATA, padding(16 * KIB)) == ""
        arriving.sendall(frame(PING, 0, 0, bytes(8)))
        assert next(kind for kind in kinds if kind in (HEADERS, PING)) == PING, "more than one was refused"


def test_a_targets_roots_have_64_kib(sandbox: Sandbox) -> None:
    server = capped_server(sandbox)
    server.admin("ksa", "invite", "--cluster", "c")

    def target(size: int) -> bytes:
        """Base64 comes in fours, so it takes some small ones to reach each size."""
        choices = (
            [bytes(large), *[b"1"] * small] for small in range(32) for large in range(48_400 - 44 * small, 0, -3)[:32]
        )
        roots = next(roots for roots in choices if sum(len(ssl.DER_cert_to_PEM_cert(one)) for one in roots) == size)
        return field(1, "c") + field(2, "https://127.0.0.1:1/") + b"".join(field(3, one) for one in roots)

    with channel(server.socket) as to:
        assert "at most 64 KiB" in refusal(to, "/bonafide.v1.Ksa/AddTarget", target(64 * KIB + 1))
        assert refusal(to, "/bonafide.v1.Ksa/AddTarget", target(64 * KIB)) == ""


def signer(server: Server, name: str, *flags: Word) -> list[Word]:
    invite, directory = server.admin("ksa", "invite", "--cluster", "c"), server.sandbox.directory / name[:8]
    place: list[Word] = ["--name", name, "--data-dir", directory, "--socket", directory / "s"]
    return [*capped(256, 256), binary(), "ksa", "signer", "--cluster", "c", "--join", invite, *place, *flags]


def join(server: Server, name: str, *flags: Word) -> Process:
    return server.sandbox.start("signer", *signer(server, name, *flags))


def wait_until_listed(server: Server, count: int) -> None:
    def listed() -> int:
        return len(json.loads(server.admin("ksa", "signers", "--cluster", "c", "--output", "json")))

    eventually(lambda: listed() == count, f"{count} signers")


@pytest.mark.slow("33 signers")
def test_a_cluster_has_32_signers_with_names_of_253_bytes(sandbox: Sandbox) -> None:
    server = capped_server(sandbox)
    assert "up to 253" in sandbox.attempt(*signer(server, "x" * 254)).stderr
    for number in range(32):
        join(server, str(number).ljust(253, "x"))
    wait_until_listed(server, 32)
    last = join(server, "last")
    last.until(lambda: "at most 32 signers" in last.log.read_text(), "its refusal")
    server.admin("ksa", "remove-signer", "--cluster", "c", "0".ljust(253, "x"))
    wait_until_listed(server, 32)


@pytest.mark.slow("ten signers")
def test_a_version_has_128_keys(sandbox: Sandbox) -> None:
    server = capped_server(sandbox)
    # Each also makes a key, since it imports no private one.
    for number in range(8):
        keys = (ec.generate_private_key(ec.SECP256R1()).public_key() for _ in range(15))
        text = b"".join(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo) for key in keys)
        join(server, str(number), "--import-key", sandbox.write(f"{number}.pem", text.decode()))

    def listed() -> int:
        return len(json.loads(fetch(FEDERATION_PORT, "/ksa/c/openid/v1/jwks"))["keys"])

    wait_until_listed(server, 8)
    eventually(lambda: listed() == 128, "all their keys")
    last = join(server, "last")
    last.until(lambda: "at most 128 keys" in last.log.read_text(), "its refusal")
    assert listed() == 128
