"""The limits of the agent's socket and calls, at their value and past it, under a cap."""

import math
import os
import socket
from collections.abc import Iterator, Sequence

import grpc
import pytest
from cryptography import x509

from harness.bad_clients import Clients, Grpc, Http1, Listener, capped, is_closed, memory_mib
from harness.bonafide import Agent, Server, binary
from harness.clouds.common import certificate, pem
from harness.http2 import GRPC, MAX_STREAMS, OK, REFUSED_STREAM, Http2, fields, padded_to
from harness.limits import KIB, MIB, answer, field, refusal
from harness.listeners import call, channel
from harness.sandbox import Word, eventually

BUNDLES, TOKEN = "/SpiffeWorkloadAPI/FetchJWTBundles", "/SpiffeWorkloadAPI/FetchJWTSVID"
VALIDATE = "/SpiffeWorkloadAPI/ValidateJWTSVID"
SDS = "/envoy.service.secret.v3.SecretDiscoveryService/StreamSecrets"
EMPTY = bytes(5)


class Node:
    """An agent that gives every user of root's group an identity."""

    def __init__(
        self, server: Server, descriptors: int = 1024, mebibytes: int = 512, flags: Sequence[Word] = ()
    ) -> None:
        self.agent = agent = Agent(server, wrapper=capped(descriptors, mebibytes))
        self.id = agent.register("web", "unix:gid:0", flags=flags)
        fetch: list[Word] = [binary(), "svid", "fetch", "x509", "--socket", agent.socket]
        self.listener = Listener(agent.process, agent.socket, Grpc(BUNDLES, 0), lambda: server.sandbox.run(*fetch))
        eventually(lambda: server.sandbox.attempt(*fetch).returncode == 0, "the SVID")

    def metric(self, part: str) -> int:
        lines = self.agent.get("/metrics").splitlines()
        return sum(int(line.split()[-1]) for line in lines if part in line and not line.startswith("#"))


def connect(clients: Clients, uid: int) -> socket.socket:
    """To the agent, each user of this process is a process of its own."""
    os.seteuid(uid)
    try:
        return clients.silent()
    finally:
        os.seteuid(0)


def shares(per_process: int, total: int) -> Iterator[tuple[int, int]]:
    """Users, each with what it can take after those before it. The last gets nothing."""
    uid, share = 1000, 1
    while share:
        share = min(per_process, math.ceil(total * 4 / 5))
        yield uid, share
        uid, total = uid + 1, total - share


QUOTAS = {
    "calls": (TOKEN, (16).to_bytes(5), 4096, 16_384, 512),
    "large requests": (VALIDATE, (16 * KIB + 1).to_bytes(5), 256, 1024, 512),
    "SDS streams": (SDS, b"", 2048, 8192, 512),
    "streams": (BUNDLES, EMPTY, 16_384, 131_072, 2048),
}


@pytest.mark.slow("fills an agent to its limits")
@pytest.mark.parametrize("name", QUOTAS)
def test_each_process_gets_its_share_until_all_have_the_total(server: Server, name: str) -> None:
    method, body, per_process, total, mebibytes = QUOTAS[name]
    node, head, is_answered = Node(server, mebibytes=mebibytes), fields("POST", method) | GRPC, "streams" in name

    def start(client: Http2, count: int) -> None:
        streams = [client.open(head, body, ends=body == EMPTY) for _ in range(count)]
        client.settle()
        for stream in streams if is_answered else ():
            client.head(stream)
        assert (client.ended, client.errors) == (set(), {})

    with Clients(node.listener) as clients:
        for number, (uid, share) in enumerate(shares(per_process, total), 1):
            for first in range(0, share, 1024):
                start(Http2(connect(clients, uid)), min(1024, share - first))
            one_more = Http2(connect(clients, uid))
            one_more.head(one_more.open(head, body, ends=body == EMPTY))
            assert node.metric('"ResourceExhausted"') == number
            if number == 1:
                node.listener.serve()
        print(f"{name}: {memory_mib(node.agent.process)} MiB")
    eventually(lambda: node.metric("agent_connections ") == 0, "the connections to end")
    node.listener.serve()


@pytest.mark.slow("thousands of calls")
def test_a_call_is_in_progress_until_its_answer_is_read(server: Server) -> None:
    node, head, request = Node(server), fields("POST", TOKEN) | GRPC, field(1, "api")
    with Clients(node.listener) as clients:
        # Its window lets the first answers through, and it never opens that again.
        client, streams = Http2(clients.silent()), list[int]()
        for _ in range(16):
            streams.extend([client.open(head, len(request).to_bytes(5) + request) for _ in range(256)])
            client.until(lambda: len(client.heads) == len(streams))
        client.settle()
        assert 0 < len(client.ended) < 256
        other = Http2(clients.silent())
        for _ in range(len(client.ended) + 1):
            other.open(head, (16).to_bytes(5), ends=False)
        other.until(lambda: other.ended)
        node.listener.serve()
        assert node.metric('"ResourceExhausted"') == 1


@pytest.mark.slow("tens of thousands of calls")
def test_a_process_that_reads_no_refusals_loses_a_connection(server: Server) -> None:
    node, head = Node(server), fields("POST", "/SpiffeWorkloadAPI/Unknown") | GRPC

    def refuse(client: Http2, count: int) -> None:
        for _ in range(count):
            client.open(head)
        total = node.metric('method="unknown"') + count
        client.send_without_reading()
        eventually(lambda: node.metric('method="unknown"') == total, "the refusals")

    with Clients(node.listener) as clients:
        reader = Http2(clients.silent())
        for _ in range(21):
            reader.head(max(reader.open(head) for _ in range(1024)))
        deaf = [Http2(clients.silent()) for _ in range(6)]
        for client in deaf:
            client.clog(reader)
        for client in deaf[:5] * 4:
            refuse(client, 1024)
        node.listener.serve()
        assert node.metric('"ResourceExhausted"') == 16_384
        eventually(lambda: node.metric("agent_connections ") == 7, "the good caller to leave")
        refuse(deaf[5], 1)
        eventually(lambda: node.metric("agent_connections ") == 6, "the connection to be closed")
        # Once they are read, the process has room again.
        for client in deaf[:5]:
            client.head(2 * 4096 - 1)
            client.settle()
        assert reader.head(reader.open(fields("POST", BUNDLES) | GRPC, EMPTY)).startswith(OK)
        assert node.metric("agent_streams ") == 1


def test_a_request_of_16_kib_is_not_a_large_one(server: Server) -> None:
    node = Node(server)
    with Clients(node.listener) as clients:
        client = Http2(clients.silent())
        for size in [16 * KIB] * 8 + [16 * KIB + 1] * 257:
            client.open(fields("POST", VALIDATE) | GRPC, size.to_bytes(5), ends=False)
        client.until(lambda: client.ended)
        node.listener.serve()
        assert node.metric('"ResourceExhausted"') == 1


@pytest.mark.slow("thousands of streams")
def test_a_connection_has_4096_streams(server: Server) -> None:
    node, head = Node(server), fields("POST", BUNDLES) | GRPC
    with Clients(node.listener) as clients:
        client = Http2(clients.silent())
        assert client.settings[MAX_STREAMS] == 4096
        for _ in range(4):
            for stream in [client.open(head, EMPTY) for _ in range(1024)]:
                client.head(stream)
        assert client.error(client.open(head, EMPTY)) == REFUSED_STREAM
        assert node.metric("agent_streams ") == 4096


@pytest.mark.slow("a gigabyte of answers")
def test_a_process_has_1_gib_of_large_answers(server: Server) -> None:
    extensions = (
        x509.BasicConstraints(True, None),
        x509.UnrecognizedExtension(x509.ObjectIdentifier("2.9"), bytes(2000)),
    )
    roots = server.sandbox.write("roots.pem", pem(*(certificate("b", "b", *extensions) for _ in range(200))))
    server.admin("federation", "add", "--trust-domain", "b.test", "--allow", "spiffe://b.test", "--bundle", roots)
    node, method = Node(server, mebibytes=2560, flags=["--federates-with", "b.test"]), BUNDLES.replace("JWT", "X509")
    with channel(node.agent.socket) as to:
        stub: grpc.UnaryStreamMultiCallable[bytes, bytes] = to.unary_stream(method)
        stream = stub(b"", metadata=(("workload.spiffe.io", "true"),))
        size = len(EMPTY + next(stream))
        stream.cancel()
    eventually(lambda: node.metric("agent_streams ") == 0, "the stream to end")
    with Clients(node.listener) as clients:
        client, fits = Http2(clients.silent()), 1024 * MIB // size
        for stream_id in [client.open(fields("POST", method) | GRPC, EMPTY) for _ in range(fits + 1)]:
            client.head(stream_id)
        client.until(lambda: client.ended)
        with channel(node.agent.socket) as to:
            assert "RESOURCE_EXHAUSTED: too many bytes of large answers" in refusal(to, method, b"")
        eventually(lambda: node.metric("agent_streams ") == fits, "the refused streams to end")
        client.settle()
        assert len(client.ended) == 1
        node.listener.serve()
        assert memory_mib(node.agent.process) < 1200


def test_connections_take_half_of_the_open_files_beyond_128(server: Server) -> None:
    node = Node(server, descriptors=128 + 2 * 200)
    eventually(lambda: node.metric("agent_connections ") == 0, "the first connection to end")
    with Clients(node.listener) as clients:
        held = []
        for uid, share in shares(8192, 200):
            held += [connect(clients, uid) for _ in range(share)]
            assert connect(clients, uid).recv(1) == b""
        assert not any(map(is_closed, held))
        assert node.metric("agent_connections ") == 200


def test_a_calls_head_is_read_up_to_its_limits(server: Server) -> None:
    node, head = Node(server), fields("POST", BUNDLES) | GRPC
    for size, is_taken in [(16 * KIB, True), (16 * KIB + 1, False)]:
        with Clients(node.listener) as clients:
            client = Http2(clients.silent())
            assert client.head(client.open(padded_to(size, head), EMPTY)).startswith(OK) == is_taken

    node.listener.speaks = Http1.get("/")
    requests = [b"GET / HTTP/1.1\r\n" + b"x: x\r\n" * count + b"\r\n" for count in (100, 101)]
    assert [answer(node.listener, request) for request in requests] == [b"404", b"431"]


@pytest.mark.slow("hundreds of signatures")
def test_8_mib_of_tokens_are_cached_and_the_entry_with_most_gives_way(server: Server) -> None:
    node = Node(server)
    quiet = node.agent.register("app", "unix:gid:0")
    eventually(lambda: node.metric("agent_x509_svids ") == 2, "the entry")
    with channel(node.agent.socket) as to:

        def token(spiffe_id: str, number: int) -> bytes:
            audiences = (f"{number}.{part}".ljust(2 * KIB, "a") for part in range(4))
            return call(to, TOKEN, b"".join(field(1, one) for one in audiences) + field(2, spiffe_id))

        first_quiet, first = token(quiet, 0), token(node.id, 0)
        # A token counts with its audiences, and 256 bytes more.
        fits = 8 * MIB // (len(first[first.index(b"eyJ") :]) + 8 * KIB + 256)
        for number in range(1, fits - 1):
            token(node.id, number)
        assert node.metric("agent_jwt_svids ") == fits
        token(node.id, fits)
        assert node.metric("agent_jwt_svids ") == fits
        assert (token(quiet, 0) == first_quiet, token(node.id, 0) == first) == (True, False)
