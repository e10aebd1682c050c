"""Messages of an exact size, and filling a server, for the tests of docs/limits.md."""

import os
from collections.abc import Callable
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from google.protobuf.wrappers_pb2 import UInt64Value  # type: ignore[import-untyped]

from harness.bad_clients import Clients, Listener, capped, memory_mib
from harness.bonafide import Server
from harness.listeners import FEDERATION_PORT, ISSUER, call, channel, status_line
from harness.sandbox import PATIENCE, Sandbox

KIB, MIB = 1 << 10, 1 << 20
UNKNOWN_FIELD = 15
# How much dearer the last quarter of a job may be than its first. Quadratic cost gives 7.
MOST_GROWTH = 2.5


def _varint(number: int) -> bytes:
    return bytes(UInt64Value(value=number).SerializeToString()[1:] or b"\0")


def field(number: int, value: bytes | str | int) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    content = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def padding(size: int) -> bytes:
    """A message of this size, with nothing that its reader knows."""
    return next(padded for head in range(2, 7) if len(padded := field(UNKNOWN_FIELD, bytes(size - head))) == size)


def refusal(to: grpc.Channel, method: str, request: bytes) -> str:
    try:
        call(to, method, request)
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"
    return ""


def csr(size: int) -> bytes:
    key, names = ec.generate_private_key(ec.SECP256R1()), [x509.UniformResourceIdentifier("spiffe://a.test/web")]
    bare = x509.CertificateSigningRequestBuilder(x509.Name([])).add_extension(x509.SubjectAlternativeName(names), False)
    der, filler = b"", size // 2
    # A signature's length varies by a byte or two.
    while len(der) != size:
        padded = bare.add_extension(x509.UnrecognizedExtension(x509.ObjectIdentifier("2.999"), bytes(filler)), False)
        der = padded.sign(key, SHA256()).public_bytes(Encoding.DER)
        filler += size - len(der)
    return der


def answer(listener: Listener, request: bytes) -> bytes:
    with Clients(listener) as clients:
        return status_line(clients.sending(request))[9:]


def capped_server(sandbox: Sandbox) -> Server:
    endpoint = ["--federation-listen", f"127.0.0.1:{FEDERATION_PORT}", "--broker-issuer", f"{ISSUER}/broker"]
    return Server(sandbox, *endpoint, wrapper=capped(1024, 1024))


def cpu_seconds(server: Server) -> float:
    user, system = Path(f"/proc/{server.process.pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def fill(server: Server, method: str, count: int, request: Callable[[int], bytes], at_once: int = 1) -> str:
    """Makes `count` calls at a cost that stays level, and returns the refusal of one more."""
    costs = []
    with channel(server.socket) as to:
        stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = to.unary_unary(method)
        for quarter in range(4):
            numbers, before = range(count * quarter // 4, count * (quarter + 1) // 4), cpu_seconds(server)
            for first in range(0, len(numbers), at_once):
                for pending in [stub.future(request(n), timeout=PATIENCE) for n in numbers[first : first + at_once]]:
                    pending.result()
            costs.append(cpu_seconds(server) - before)
        print(f"{method}: {costs} s, {memory_mib(server.process, 'VmHWM')} MiB")
        assert costs[-1] < MOST_GROWTH * max(costs[0], 0.2)
        return refusal(to, method, request(count))


def revoking(number: int) -> bytes:
    """512 IDs that count as 2 KiB each."""
    ids = (f"spiffe://a.test/{number}/{index}/".ljust(2048 - 64, "x") for index in range(512))
    return b"".join(field(1, field(1, one)) for one in ids)


def migration(number: int, audience: str, rounds: int = 1) -> bytes:
    secret = field(1, number.to_bytes(16)) + field(2, rounds) + field(3, number.to_bytes(32))
    return field(1, f"m{number}") + field(2, audience) + field(3, "bearer") + field(4, secret) + field(7, 60_000)
