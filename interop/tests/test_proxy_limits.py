"""The proxy's limits, on both its sides, at their value and past it, under a cap."""

import pytest

from harness import receiver
from harness.bad_clients import is_closed, raise_descriptor_limit
from harness.bonafide import binary
from harness.http2 import FLOW_CONTROL_ERROR, MAX_STREAMS, REFUSED_STREAM, STREAM_WINDOW, Http2, fields, padded_to
from harness.limits import KIB, MIB
from harness.listeners import Deployment, status_line
from harness.proxy_rig import NO_CONTENT, Rig
from harness.sandbox import Sandbox, eventually


@pytest.fixture
def deployment(sandbox: Sandbox) -> Deployment:
    return Deployment(sandbox)


def padded(start: bytes, size: int) -> bytes:
    return (start + b"x: ").ljust(size - 4, b"x") + b"\r\n\r\n"


def test_a_head_is_read_up_to_its_limits(deployment: Deployment) -> None:
    start, head = b"GET / HTTP/1.1\r\nhost: localhost\r\n", fields("GET", "/")
    with Rig(deployment) as rig:
        # What the last listener takes fails in another way, and never at a second proxy's limit.
        rig.service.close()
        for side, taken in [("inbound", b"403"), ("stuck", b"502")]:
            for at, past in [
                (padded(start, 64 * KIB), padded(start, 64 * KIB + 1)),
                (start + b"x: x\r\n" * 99 + b"\r\n", start + b"x: x\r\n" * 100 + b"\r\n"),
            ]:
                assert [status_line(rig.ask(side, request))[9:] for request in (at, past)] == [taken, b"431"], side

            for size, is_taken in [(64 * KIB, True), (64 * KIB + 1, False)]:
                client = Http2(rig.connect(side, "h2"))
                # The refusal has nothing but its status.
                answer = client.head(client.open(padded_to(size, head)))
                assert (len(answer) > len(b"..431")) == is_taken, (side, size)


def test_a_responses_head_is_read_up_to_its_limit(deployment: Deployment) -> None:
    with Rig(deployment) as rig:
        for size, status in [(64 * KIB + 1, b"502"), (64 * KIB, b"204")]:
            client = rig.ask("inbound")
            rig.accept().sendall(padded(NO_CONTENT[:-2], size))
            assert status_line(client)[9:] == status


def test_an_http2_caller_has_its_streams_and_windows(deployment: Deployment) -> None:
    upload = fields("POST", receiver.REPORT)
    with Rig(deployment, "timeouts.connect = '1m'") as rig, rig.unreachable():
        for side in ("inbound", "stuck"):
            many, large, heavy = (Http2(rig.connect(side, "h2")) for _ in range(3))
            assert (many.settings[MAX_STREAMS], many.settings[STREAM_WINDOW], many.window) == (256, MIB, 8 * MIB)
            for client, count, size in [(many, 256, 0), (large, 1, MIB), (heavy, 8, MIB)]:
                for _ in range(count):
                    client.open(upload, bytes(size), ends=False)
                client.settle()
                assert (client.heads, client.errors, client.window) == ({}, {}, 8 * MIB), side
            assert many.error(many.open(upload)) == REFUSED_STREAM
            assert large.error(large.open(upload, bytes(MIB + 1), ends=False)) == FLOW_CONTROL_ERROR
            heavy.open(upload, b"x", ends=False)
            assert heavy.error(0) == FLOW_CONTROL_ERROR


def test_each_side_has_max_connections_and_strangers_make_way(deployment: Deployment) -> None:
    with Rig(deployment, "max_connections = 8") as rig:
        local = [rig.connect("outbound") for _ in range(9)]
        assert local[8].recv(1) == b""

        strangers = [rig.silent() for _ in range(7)]
        assert strangers[6].recv(1) == b""
        # The first finds the strangers' share full, the next two find room, and the rest find every place taken.
        leaving = iter(strangers)
        for number in range(7):
            assert status_line(rig.ask("inbound", b"GET / HTTP/1.1\r\n\r\n"))[9:] == b"403"
            if number not in (1, 2):
                assert next(leaving).recv(1) == b""
        assert rig.silent(host=2).recv(1) == b""
        assert not any(map(is_closed, [*local[:8], strangers[5]]))


def test_strangers_have_half_of_the_open_files(deployment: Deployment) -> None:
    with Rig(deployment, descriptors=256) as rig:
        crowd = rig.crowd(129, hosts=1)
        assert crowd[128].recv(1) == b""
        assert not any(map(is_closed, crowd[:128]))


@pytest.mark.slow("a thousand calls at once")
def test_a_worker_keeps_1024_unused_connections(deployment: Deployment) -> None:
    raise_descriptor_limit()
    with Rig(deployment, "timeouts.pool = '10m'") as rig:
        clients = [Http2(rig.connect("inbound", "h2")) for _ in range(5)]
        streams = [(client, client.open(fields("GET", receiver.REPORT))) for client in clients for _ in range(205)]
        for client in clients:
            client.settle()
        upstream = [rig.accept() for _ in range(1025)]
        for connection in upstream:
            connection.sendall(NO_CONTENT)
        for client, stream in streams:
            client.head(stream)
        assert eventually(lambda: sum(map(is_closed, upstream)), "one to be closed") == 1


@pytest.mark.slow("hundreds of threads")
def test_it_starts_with_256_threads(deployment: Deployment) -> None:
    with Rig(deployment, "threads = 256") as rig:
        client = rig.ask("outbound")
        rig.accept().sendall(NO_CONTENT)
        assert status_line(client)[9:] == b"204"
        more = deployment.sandbox.write("more.toml", rig.config.read_text().replace("= 256", "= 257"))
        assert "from 1 to 256" in deployment.sandbox.attempt(binary(), "proxy", "--config", more).stderr
