"""Clients that are slow, stall, flood or vanish, and daemons under a cap on memory and descriptors."""

import os
import random
import resource
import socket
import ssl
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.sandbox import PATIENCE, Process, Word

DATA, HEADERS, RESET, SETTINGS, PING, CONTINUATION = 0, 1, 3, 4, 6, 9
END_STREAM, END_HEADERS = 1, 4


def capped(descriptors: int, mebibytes: int) -> list[Word]:
    """The words to put before a daemon. Past the memory an allocation fails, and that ends it."""
    return ["prlimit", f"--nofile={descriptors}", f"--data={mebibytes << 20}"]


def raise_descriptor_limit() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def descriptors(daemon: Process) -> int:
    return len(os.listdir(f"/proc/{daemon.pid}/fd"))


def memory_mib(daemon: Process, field: str = "RssAnon") -> float:
    lines = Path(f"/proc/{daemon.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def any_server(protocol: str) -> ssl.SSLContext:
    """Who answers is not what these clients test."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([protocol])
    return context


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


@dataclass
class Http1:
    request: bytes
    opening = b""

    @classmethod
    def get(cls, path: str) -> "Http1":
        return cls(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())

    def calls(self, count: int) -> bytes:
        return self.request * count

    def floods(self) -> list[bytes]:
        line = self.request.split(b"\r\n")[0] + b"\r\n"
        return [line + b"x: " + b"x" * (1 << 20), line + b"x: x\r\n" * 100_000, b"\r\n" * 100_000]


@dataclass
class Grpc:
    method: str
    # The largest message that it takes.
    most: int
    opening = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0)

    def _head(self, stream: int, flags: int = END_HEADERS) -> bytes:
        fields = {":method": "POST", ":scheme": "http", ":path": self.method, ":authority": "localhost"}
        fields |= {"content-type": "application/grpc", "te": "trailers", "workload.spiffe.io": "true"}
        block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items())
        return frame(HEADERS, flags, stream, block.encode())

    def calls(self, count: int) -> bytes:
        return b"".join(self._head(n) + frame(DATA, END_STREAM, n, bytes(5)) for n in range(1, 2 * count, 2))

    def unsent(self, count: int) -> bytes:
        """Calls that announce the largest message, and send none of it."""
        return b"".join(self._head(n) + frame(DATA, 0, n, self.most.to_bytes(5)) for n in range(1, 2 * count, 2))

    def floods(self) -> list[bytes]:
        streams = range(1, 2000, 2)
        return [
            b"".join(self._head(n) + frame(RESET, 0, n, (8).to_bytes(4)) for n in streams),
            self.unsent(1000),
            *[self.unsent(16)] * 12,
            self._head(1, flags=0) + frame(CONTINUATION, 0, 1, b"\0\1x\1x" * 100) * 1000,
            self._head(1) + frame(DATA, 0, 1) * 5000,
            frame(PING, 0, 0, bytes(8)) * 5000,
            frame(SETTINGS, 0, 0) * 5000,
        ]


@dataclass
class Listener:
    daemon: Process
    address: Path | int
    speaks: Http1 | Grpc
    # One call by a well-behaved client, from 127.0.0.1 or another process. It raises if that is not served.
    serve: Callable[[], object]
    tls: ssl.SSLContext | None = None
    # Anybody may connect, so it must outlast more callers than it has descriptors.
    is_public: bool = True


class Clients(ExitStack):
    """Connections to one listener, which close with this."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener

    def silent(self, host: int = 1) -> socket.socket:
        address = self.listener.address
        client = self.enter_context(socket.socket(socket.AF_UNIX if isinstance(address, Path) else socket.AF_INET))
        client.settimeout(PATIENCE)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        if isinstance(address, Path):
            client.connect(str(address))
        else:
            client.bind((f"127.0.1.{host}", 0))
            with suppress(ConnectionResetError):
                client.connect(("127.0.0.1", address))
        return client

    def sending(self, payload: bytes, host: int = 1) -> socket.socket:
        """After the protocol's opening, sends as much as is taken. It reads nothing."""
        client = self.silent(host)
        if self.listener.tls:
            client = self.enter_context(self.listener.tls.wrap_socket(client))
        client.settimeout(0.2)
        with suppress(OSError):
            client.sendall(self.listener.speaks.opening + payload)
        return client

    def crowd(self, count: int, hosts: int) -> list[socket.socket]:
        raise_descriptor_limit()
        return [self.silent(1 + number * hosts // count) for number in range(count)]


def is_closed(client: socket.socket) -> bool:
    """By the other end. What that has sent is thrown away."""
    client.setblocking(False)
    try:
        while client.recv(65536):
            pass
    except (BlockingIOError, ssl.SSLWantReadError):
        return False
    except OSError:
        pass
    return True


def slow(clients: Clients) -> None:
    request = clients.listener.speaks.calls(1)
    trickling = [clients.sending(b"") for _ in range(8)]
    for index in range(len(request) - 1):
        for client in trickling:
            with suppress(OSError):
                client.send(request[index : index + 1])


def stalled(clients: Clients) -> None:
    for _ in range(4):
        clients.silent()
        # The start of a TLS record.
        clients.silent().sendall(b"\x16\x03\x01\x02\x00\x01")
        clients.sending(b"")
        clients.sending(clients.listener.speaks.calls(1)[:-3])
    clients.sending(clients.listener.speaks.calls(200))


def flooding(clients: Clients) -> None:
    noise = random.Random(1).randbytes(1 << 18)
    with suppress(OSError):
        raw = clients.silent()
        raw.settimeout(0.2)
        raw.sendall(noise)
    for payload in [noise, *clients.listener.speaks.floods()]:
        clients.sending(payload)


def vanishing(clients: Clients) -> None:
    calls = clients.listener.speaks.calls(2)
    for length in range(0, len(calls) + 1, max(1, len(calls) // 16)):
        for client in (clients.silent(), clients.sending(calls[:length])):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.close()


@contextmanager
def beside(listener: Listener, misbehave: Callable[[Clients], object]) -> Iterator[None]:
    with Clients(listener) as clients:
        misbehave(clients)
        yield
