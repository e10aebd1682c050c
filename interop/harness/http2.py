"""An HTTP/2 client that does only what it is told, so that it can go up to a limit and past it."""

import select
import socket
import ssl
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress

from harness.bad_clients import CONTINUATION, DATA, END_HEADERS, END_STREAM, HEADERS, PING, RESET, SETTINGS, frame
from harness.sandbox import PATIENCE

GOAWAY, WINDOW_UPDATE, ACK = 7, 8, 1
MAX_STREAMS, STREAM_WINDOW = 3, 4
FLOW_CONTROL_ERROR, REFUSED_STREAM = 3, 7
FRAME_BYTES = 16_384
# `:status: 200`, from HPACK's static table.
OK = b"\x88"
GRPC = {"content-type": "application/grpc", "te": "trailers", "workload.spiffe.io": "true"}


def _string(text: str) -> bytes:
    if len(text) < 127:
        return bytes([len(text)]) + text.encode()
    rest, length = len(text) - 127, [127]
    while rest >= 128:
        rest, low = divmod(rest, 128)
        length.append(low | 128)
    return bytes([*length, rest]) + text.encode()


def _pieces(payload: bytes) -> list[bytes]:
    return [payload[start : start + FRAME_BYTES] for start in range(0, len(payload), FRAME_BYTES)]


def fields(method: str, path: str) -> dict[str, str]:
    return {":method": method, ":scheme": "http", ":path": path, ":authority": "localhost"}


def padded_to(size: int, head: dict[str, str]) -> dict[str, str]:
    """HTTP/2 counts 32 bytes more for each field."""
    used = sum(len(name) + len(value) + 32 for name, value in (head | {"x": ""}).items())
    return head | {"x": "x" * (size - used)}


class Http2:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket, self._received, self._next_stream, self._pongs = connection, b"", 1, 0
        self._unsent = bytearray(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0))
        self.settings: dict[int, int] = {}
        # All that the connection may send, from its start.
        self.window = 65_535
        # Each stream's first head, still encoded, and the streams that the other end has finished.
        self.heads: dict[int, bytes] = {}
        self.ended: set[int] = set()
        # By stream. The connection's own is under 0.
        self.errors: dict[int, int] = {}
        self.until(lambda: self.settings)
        self.settle()

    def open(self, head: Mapping[str, str], body: bytes = b"", *, ends: bool = True) -> int:
        """Queues a request, and returns its stream."""
        stream, self._next_stream = self._next_stream, self._next_stream + 2
        block = _pieces(b"".join(b"\0" + _string(name) + _string(value) for name, value in head.items()))
        for number, piece in enumerate(block, 1):
            flags = (END_HEADERS if number == len(block) else 0) | (ends and not body and number == 1)
            self._unsent += frame(HEADERS if number == 1 else CONTINUATION, flags, stream, piece)
        data = _pieces(body)
        for number, piece in enumerate(data, 1):
            self._unsent += frame(DATA, ends and number == len(data), stream, piece)
        return stream

    def settle(self) -> None:
        """Returns once the other end has read all that was queued."""
        self._unsent += frame(PING, 0, 0, bytes(8))
        before = self._pongs
        self.until(lambda: self._pongs > before)

    def send_without_reading(self) -> None:
        self._socket.settimeout(PATIENCE)
        self._socket.sendall(self._unsent)
        self._socket.setblocking(False)
        self._unsent.clear()

    def clog(self, other: "Http2") -> None:
        """Leaves pongs unread until no more fit. The server must serve this and `other` on one thread."""
        sent = 0
        while not sent or len(self._socket.recv(1 << 20, socket.MSG_PEEK)) == sent:
            sent += self._socket.send(frame(PING, 0, 0, bytes(8)))
            for _ in range(3):
                other.settle()

    def head(self, stream: int) -> bytes:
        self.until(lambda: stream in self.heads)
        return self.heads[stream]

    def error(self, stream: int) -> int:
        self.until(lambda: stream in self.errors)
        return self.errors[stream]

    def until(self, condition: Callable[[], object], patience: float = PATIENCE) -> None:
        poll = select.poll()
        while not condition():
            poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            assert poll.poll(patience * 1000), "the other end is silent"
            with suppress(BlockingIOError, ssl.SSLWantWriteError, ConnectionError, ssl.SSLEOFError):
                if self._unsent:
                    del self._unsent[: self._socket.send(self._unsent[:FRAME_BYTES])]
            with suppress(BlockingIOError, ssl.SSLWantReadError):
                more = self._socket.recv(1 << 16)
                assert more, f"the other end has closed: {self.errors.get(0)}"
                self._received += more
            while len(self._received) >= (end := 9 + int.from_bytes(self._received[:3])):
                whole, self._received = self._received[:end], self._received[end:]
                self._take(whole[3], whole[4], int.from_bytes(whole[5:9]), whole[9:])

    def _take(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == SETTINGS and not flags & ACK:
            self.settings |= dict(struct.iter_unpack(">HI", payload))
            self._unsent += frame(SETTINGS, ACK, 0)
        elif kind == PING:
            self._pongs += flags & ACK
        elif kind == WINDOW_UPDATE and stream == 0:
            self.window += int.from_bytes(payload)
        elif kind in (RESET, GOAWAY):
            self.errors.setdefault(stream, int.from_bytes(payload[4:8] if kind == GOAWAY else payload))
        elif kind == HEADERS:
            self.heads.setdefault(stream, payload)
        if kind in (HEADERS, DATA) and flags & END_STREAM:
            self.ended.add(stream)
