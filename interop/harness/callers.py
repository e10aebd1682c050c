"""Nodes and admins that call a server over TLS, with whatever requests a test likes."""

import asyncio
import ssl
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from google.protobuf.empty_pb2 import Empty  # type: ignore[import-untyped]
from google.protobuf.unknown_fields import UnknownFieldSet  # type: ignore[import-untyped]

from harness.bad_clients import any_server
from harness.bonafide import Server
from harness.limits import field
from harness.listeners import call, channel, port_of


def values(message: bytes, number: int, *below: int) -> list[bytes]:
    """Of a message's field, or of a field within it."""
    found = [one.data for one in UnknownFieldSet(Empty.FromString(message)) if one.field_number == number]
    return [inner for one in found for inner in values(one, *below)] if below else found


def _key_and_request(name: str) -> tuple[bytes, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(name)])
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).add_extension(names, False).sign(key, SHA256())
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), request.public_bytes(Encoding.DER)


def _presenting(key: bytes, certificate: bytes) -> ssl.SSLContext:
    context = any_server("h2")
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(key + ssl.DER_cert_to_PEM_cert(certificate).encode())
        context.load_cert_chain(file.name)
    return context


def node(server: Server, name: str) -> ssl.SSLContext:
    """Joins as `/spire/agent/join_token/NAME`."""
    (key, request), service = _key_and_request(server.id(name)), "/spire.api.server.agent.v1.Agent"
    evidence = field(1, field(1, "join_token") + field(2, name)) + field(2, field(1, request))
    with channel(server.socket) as to:
        call(to, f"{service}/CreateJoinToken", field(1, 600) + field(2, name))
        return _presenting(key, values(call(to, f"{service}/AttestAgent", field(1, evidence)), 1, 1, 1)[0])


def admin(server: Server, name: str) -> ssl.SSLContext:
    key, request = _key_and_request(server.id(name))
    with channel(server.socket) as to:
        call(to, "/bonafide.v1.Roles/GrantRole", field(1, server.id(name)) + field(2, "admin"))
        minted = call(to, "/spire.api.server.svid.v1.SVID/MintX509SVID", field(1, request))
    return _presenting(key, values(minted, 1, 1)[0])


@contextmanager
def channel_as(server: Server, caller: ssl.SSLContext) -> Iterator[grpc.Channel]:
    """gRPC's own TLS wants a DNS name from the server, so a relay speaks it."""

    async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await source.read(1 << 16):
                sink.write(data)
        sink.transport.abort()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port_of(server.address), ssl=caller)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with asyncio.Runner() as runner, tempfile.TemporaryDirectory(dir=server.sandbox.directory) as directory:
        listener, loop = runner.run(asyncio.start_unix_server(relay, f"{directory}/s")), runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            with channel(Path(directory) / "s") as to:
                yield to
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            listener.close()
