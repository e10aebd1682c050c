"""The server's limits in docs/limits.md, at their value and past it, under a cap."""

import base64
import json
import re
import socket
import sqlite3
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import grpc
import pytest

from harness import pki
from harness.bad_clients import Clients, Grpc, Listener, any_server, capped, is_closed, memory_mib
from harness.bonafide import Agent, Server, binary
from harness.callers import admin, channel_as, node, values
from harness.evidence import present
from harness.http2 import GRPC, Http2, fields
from harness.limits import KIB, MIB, capped_server, field, fill, padding, refusal
from harness.listeners import FEDERATION_PORT, call, channel, fetch, port_of
from harness.sandbox import PATIENCE, Process, Sandbox, Word, eventually

ENTRIES = "/spire.api.server.entry.v1.Entry"
SIGN, GRANT = "/bonafide.v1.Node/SignX509", "/bonafide.v1.Roles/GrantRole"
APPLY, IMPORT = "/bonafide.v1.Declarations/Apply", "/bonafide.v1.Importer/Import"
fills = pytest.mark.slow("fills a server to its limits")


@pytest.fixture
def server(sandbox: Sandbox) -> Server:
    return capped_server(sandbox)


def api(server: Server, caller: ssl.SSLContext | None, speaks: Grpc) -> Clients:
    return Clients(Listener(server.process, port_of(server.address), speaks, server.nodes, caller))


def answers(server: Server, method: str, code: str) -> int:
    words = [f'"{method.rsplit("/", 1)[1]}"', f'"{code}"']
    lines = server.get("/metrics").splitlines()
    return sum(int(line.split()[-1]) for line in lines if all(word in line for word in words))


def await_answers(server: Server, method: str, code: str, number: int) -> None:
    eventually(lambda: answers(server, method, code) == number, f"{number} times {code}")


def streamed(server: Server, method: str, parts: Iterable[bytes]) -> bytes | str:
    """The messages of the answer, merged, or the refusal."""
    with channel(server.socket) as to:
        stub: grpc.StreamStreamMultiCallable[bytes, bytes] = to.stream_stream(method)
        try:
            return b"".join(stub(iter(parts), timeout=PATIENCE))
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"


def declared(number: int, more: bytes = b"", parent: str = "n") -> bytes:
    entry = field(2, f"spiffe://a.test/{number}") + field(3, f"spiffe://a.test/{parent}") + field(4, "t:x")
    return field(1, field(1, entry + more))


def apply(server: Server, declarations: list[bytes]) -> None:
    parts = (b"".join(declarations[first : first + 100]) for first in range(0, len(declarations), 100))
    assert isinstance(streamed(server, APPLY, [*parts, field(2, b"")]), bytes)


@pytest.mark.parametrize(
    ("method", "announced", "limit"),
    [
        (SIGN, 4 * MIB, 4),
        (SIGN, 16 * KIB, 1024),
        (SIGN, 16, 1024),
        (f"{ENTRIES}/GetAuthorizedEntries", 16, 16),
        (f"{ENTRIES}/ListEntries", 4 * MIB, 4),
    ],
)
def test_one_callers_calls_share_16_mib(server: Server, method: str, announced: int, limit: int) -> None:
    join, small = (admin, "ListEntries") if "List" in method else (node, "GetAuthorizedEntries")
    caller, speaks, small = join(server, "greedy"), Grpc(method, announced), f"{ENTRIES}/{small}"
    with channel_as(server, caller) as own, channel_as(server, join(server, "other")) as other:
        with api(server, caller, speaks) as clients:
            for _ in range(4):
                clients.sending(speaks.unsent(limit // 4))
            clients.sending(speaks.unsent(1))
            await_answers(server, method, "ResourceExhausted", 1)
            assert "at most 16 MiB" in refusal(own, small, b"")
            assert refusal(other, small, padding(4 * MIB)) == ""
            assert refusal(other, small, padding(4 * MIB + 1)).startswith("OUT_OF_RANGE")
            assert answers(server, method, "ResourceExhausted") == 1 + (method == small)
        eventually(lambda: not refusal(own, small, padding(4 * MIB)), "the share to come back")


def test_a_stream_counts_as_its_largest_message(server: Server) -> None:
    with channel_as(server, node(server, "n")) as to:
        follow: grpc.StreamStreamMultiCallable[bytes, bytes] = to.stream_stream("/bonafide.v1.Node/Follow")
        streams = []
        for _ in range(4):
            streams.append(follow(iter([padding(4 * MIB)] * 2), timeout=PATIENCE))
            assert next(streams[-1])
        assert "at most 16 MiB" in refusal(to, SIGN, b"")
        streams[0].cancel()
        eventually(lambda: "a batch holds" in refusal(to, SIGN, b""), "its share to come back")
        assert all(stream.is_active() for stream in streams[1:])


def test_an_answer_counts_until_it_is_read(server: Server) -> None:
    caller, speaks = node(server, "n"), Grpc(f"{ENTRIES}/GetAuthorizedEntries", 0)
    apply(server, [declared(number, field(9, "x" * KIB), "spire/agent/join_token/n") for number in range(100)])
    with api(server, caller, speaks) as clients:
        for number in range(1, 17):
            clients.sending(speaks.calls(1))
            await_answers(server, speaks.method, "OK", number)
        clients.sending(speaks.calls(1))
        await_answers(server, speaks.method, "ResourceExhausted", 1)


def test_a_nodes_oldest_connection_makes_way_and_a_flood_holds_little(server: Server) -> None:
    speaks = Grpc(SIGN, 4 * MIB)
    with api(server, node(server, "a"), speaks) as clients, api(server, node(server, "b"), speaks) as others:
        connections = [others.sending(speaks.calls(1))]
        for number in range(1, 34):
            await_answers(server, SIGN, "InvalidArgument", number)
            connections.append(clients.sending(speaks.calls(1)))
        eventually(lambda: is_closed(connections[1]), "the oldest to be closed")
        assert sum(map(is_closed, connections)) == 1
        # A call that arrived after the flood would be refused too.
        await_answers(server, SIGN, "InvalidArgument", 34)

        for _ in range(8):
            clients.sending(speaks.unsent(256))
        await_answers(server, SIGN, "ResourceExhausted", 8 * 256 - 4)
        assert memory_mib(server.process, "VmHWM") < 256


def test_strangers_have_half_the_descriptors(server: Server) -> None:
    with api(server, None, Grpc(SIGN, 0)) as clients:
        crowd = clients.crowd(513, hosts=1)
        eventually(lambda: is_closed(crowd[-1]), "the last one to be refused")
        assert not any(map(is_closed, crowd[:-1]))


def test_a_call_waits_past_256_on_a_connection_and_64_may_follow_the_trail(server: Server) -> None:
    with channel(server.socket) as to:
        watch: grpc.UnaryStreamMultiCallable[bytes, bytes] = to.unary_stream("/grpc.health.v1.Health/Watch")
        streams = [watch(b"", timeout=PATIENCE) for _ in range(256)]
        assert all(map(next, streams))
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            next(watch(b"", timeout=0.3))
        waiting = watch(b"", timeout=PATIENCE)
        streams[0].cancel()
        assert next(waiting)
    with channel(server.socket) as to:
        read: grpc.UnaryStreamMultiCallable[bytes, bytes] = to.unary_stream("/bonafide.v1.Audit/ReadAudit")
        streams = [read(field(3, 1), timeout=PATIENCE) for _ in range(64)]
        assert all(map(next, streams))
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            next(read(b"", timeout=PATIENCE))
        streams[0].cancel()
        export: list[Word] = [binary(), "audit", "export", "--server", f"unix://{server.socket}"]
        eventually(lambda: server.sandbox.attempt(*export).returncode == 0, "a free place")


def test_evidence_is_read_up_to_its_limits(sandbox: Sandbox) -> None:
    root = pki.issue(sandbox, "root", "p256")
    leaf = base64.b64encode(ssl.PEM_cert_to_DER_cert(pki.issue(sandbox, "host", "p256", root)[0].read_text())).decode()
    cluster = {"name": "c", "cluster": {"server": "https://127.0.0.1:1", "certificate-authority": str(root[0])}}
    context = {"name": "c", "context": {"cluster": "c"}}
    sandbox.write("kubeconfig", json.dumps({"clusters": [cluster], "contexts": [context], "current-context": "c"}))
    table = (
        "[attestors.k8s_psat.c]\nkube_config_file = 'kubeconfig'\nservice_account_allow_list = ['a:a']\nwatch = false"
    )
    flags: list[Word] = ["--x509pop-ca", root[0], "--config", sandbox.write("server.toml", table)]
    server = Server(sandbox, *flags, wrapper=capped(1024, 512))
    cases: list[tuple[str, int, Callable[[int], object], str, str]] = [
        ("x509pop", 5, lambda n: {"certificates": [leaf] * n}, "missing challenge response", "1 to 5 certificates"),
        ("k8s_psat", 16 * KIB, lambda n: {"cluster": "c", "token": "t" * n}, "ask the cluster", "at most 16 KiB"),
    ]
    for attestor, limit, evidence, next_step, cause in cases:
        assert next_step in present(server, attestor, json.dumps(evidence(limit)).encode())[0]
        assert cause in present(server, attestor, json.dumps(evidence(limit + 1)).encode())[0]


def test_postgresqls_roots_are_read_up_to_4_mib(sandbox: Sandbox) -> None:
    def failure_of(server: Process) -> str:
        return eventually(lambda: re.search("limit of 4 MiB|refused", server.log.read_text()), "a failure")[0]

    root = pki.issue(sandbox, "root", "p256")[0].read_text()
    at, past = (sandbox.write(f"{size}.pem", root.ljust(size)) for size in (4 * MIB, 4 * MIB + 1))
    for file, is_refused in [(at, False), (past, True), ("/dev/zero", True)]:
        flags = [
            "--trust-domain",
            "a.test",
            "--data-dir",
            "d",
            "--store",
            f"postgres://u@127.0.0.1:1/d?sslrootcert={file}",
        ]
        server = sandbox.start("server", *capped(64, 512), binary(), "server", *flags)
        assert (failure_of(server) != "refused") == is_refused
        server.kill()


def test_a_grants_limits_hold_at_their_own(server: Server) -> None:
    def scope(kind: int, form: str, items: int) -> bytes:
        listed = b"".join(field(kind, form.format(number)) for number in range(items))
        return listed if kind == 1 else field(1, "spiffe://a.test") + listed

    def of_size(size: int) -> bytes:
        most = scope(4, "{:02000}", 16)
        return most + field(4, "x" * (size - len(most) - 3))

    forms = ["spiffe://a.test/{}", "spiffe://a.test/{}", "t:{}", "a{}", "k={}", "n{}.test", "d{}.test"]
    pairs = [(scope(kind, form, 256), scope(kind, form, 257)) for kind, form in enumerate(forms, 1)]
    grant = field(1, server.id("w")) + field(2, "registrar")
    with channel(server.socket) as to:
        for at, past in [*pairs, (of_size(32 * KIB), of_size(32 * KIB + 1))]:
            assert refusal(to, GRANT, grant + field(3, at)) == ""
            assert "256 items of a kind, and 32768 bytes" in refusal(to, GRANT, grant + field(3, past))


@fills
def test_grants_fill_and_then_are_only_replaced(server: Server) -> None:
    def grant(number: int) -> bytes:
        return field(1, server.id(str(number))) + field(2, "viewer")

    assert "at most 10000 grants" in fill(server, GRANT, 10_000, grant, at_once=50)
    with channel(server.socket) as to:
        call(to, GRANT, grant(0) + field(3, field(1, "spiffe://a.test/team")))


@fills
@pytest.mark.parametrize(("text", "each", "proposers"), [(0, 100, 10), (MIB // 2 - 2 * KIB, 8, 8)])
def test_proposals_fill_for_each_proposer_and_for_all(server: Server, text: int, each: int, proposers: int) -> None:
    server.admin("approvals", "require")
    numbers = count()

    def propose(to: grpc.Channel) -> str:
        policy = field(1, f"a{next(numbers)}") + field(2, "//".ljust(text, "x"))
        return refusal(to, "/bonafide.v1.Policies/SetPolicy", policy)

    for proposer in range(proposers):
        with channel_as(server, admin(server, f"p{proposer}")) as to:
            for _ in range(each):
                last = propose(to)
                assert "waits as proposal" in last
            assert "you may have at most 100 open proposals, of 8 MiB" in propose(to)
    with channel_as(server, admin(server, "late")) as to:
        assert "at most 1000 open proposals, of 64 MiB" in propose(to)
        server.admin("proposal", "reject", last.split("approve ")[1].rstrip("`"))
        assert "waits as proposal" in propose(to)


@fills
def test_a_page_holds_10000_items_or_3_mib(server: Server) -> None:
    def pages(parent: str) -> Iterator[bytes]:
        token: list[bytes] = [b""]
        with channel(server.socket) as to:
            while token:
                yield (
                    page := call(to, "/bonafide.v1.Admin/ListEntries", field(3, server.id(parent)) + field(5, *token))
                )
                token = values(page, 2)

    apply(server, [declared(number) for number in range(10_001)])
    assert [len(values(page, 1)) for page in pages("n")] == [10_000, 1]
    with channel(server.socket) as to:
        assert len(values(call(to, f"{ENTRIES}/ListEntries", field(3, 10_001)), 1)) == 10_000

    # Long texts, and texts that are shorter than their framing.
    long = b"".join(field(18, f"{number:02000}") for number in range(15))
    short = b"".join(field(kind, f"{number:02x}") for kind in (18, 19) for number in range(256))
    for parent, more, entries, least in [("long", long, 110, 2.9 * MIB), ("short", short, 1300, MIB)]:
        apply(server, [declared(number, more, parent) for number in range(entries)])
        found = list(pages(parent))
        assert least < len(found[0]) <= 3 * MIB
        assert sum(len(values(page, 1)) for page in found) == entries


def adding_up_to(total: int, part: Callable[[int], bytes]) -> Iterator[bytes]:
    """`part` wraps a text of a given length."""
    framing = len(part(MIB)) - MIB
    yield from [part(MIB - framing)] * (total // MIB - 1)
    yield part(MIB + total % MIB - framing)


@fills
def test_one_apply_is_read_up_to_its_limits(sandbox: Sandbox) -> None:
    server = Server(sandbox, wrapper=capped(1024, 2048))
    for parts in (
        lambda more: [*[declared(0) * 10_000] * 100, declared(0) * more],
        lambda more: adding_up_to(256 * MIB + more, lambda size: declared(0, field(9, "x" * size))),
    ):
        # Without its last message, none of it is carried out.
        assert "cut short" in str(streamed(server, APPLY, parts(0)))
        assert "at most 1000000 items, of 256 MiB" in str(streamed(server, APPLY, parts(1)))


@fills
def test_one_import_is_read_up_to_its_limits_and_its_remarks_are_cut_short(sandbox: Sandbox) -> None:
    server, empty, finish = Server(sandbox, wrapper=capped(1024, 2048)), field(1, b""), field(5, b"")
    for parts in (
        lambda more: [*[empty * 100_000] * 10, empty * more],
        lambda more: adding_up_to(512 * MIB + more, lambda size: field(1, field(1000, bytes(size)))),
    ):
        assert "cut short" in str(streamed(server, IMPORT, parts(0)))
        assert "at most 1000000 items, of 512 MiB" in str(streamed(server, IMPORT, parts(1)))

    def subjects(entries: bytes) -> list[bytes]:
        report = streamed(server, IMPORT, [entries, finish])
        assert isinstance(report, bytes), report
        return values(report, 2, 2)

    for entries, listed in [(100_000, 100_000), (100_001, 100_001), (100_002, 100_001)]:
        found = subjects(empty * entries)
        assert (len(found), found[-1] == b"and more") == (listed, entries > 100_000)
    names = ["a" * 400, "b" * 401, "c" + "é" * 400]
    assert [len(one) for one in subjects(b"".join(field(1, field(1, name)) for name in names))] == [400, 400, 399]


def add_to_ledger(server: Server, path: str, numbers: range) -> None:
    """Rows for certificates that follow each other with gaps. Signing as many would take minutes."""
    now, stamp = int(time.time()), (1).to_bytes() + bytes(4)
    rows = ((now + 601 + 2 * n, stamp + n.to_bytes(8), server.id(path), now + 600 + 2 * n) for n in numbers)
    with closing(sqlite3.connect(server.socket.parent / "store/bonafide.sqlite", PATIENCE)) as store, store:
        store.executemany("INSERT INTO ledger VALUES (?, ?, ?, 0, 1, ?)", rows)


@fills
def test_holders_are_listed_up_to_100000(server: Server) -> None:
    method, request = "/bonafide.v1.Audit/ListHolders", field(1, server.id("web"))
    with channel(server.socket) as to:
        add_to_ledger(server, "web", range(100_000))
        assert len(values(call(to, method, request), 1)) == 100_000
        add_to_ledger(server, "web", range(100_000, 100_001))
        assert "over 100000 answers" in refusal(to, method, request)


@fills
def test_a_crl_is_pushed_up_to_1_mib(server: Server) -> None:
    agent, sizes = Agent(server), [0]
    agent.register("web", "unix:uid:0")
    eventually(lambda: svids_of(agent), "the SVID")

    def revoke(numbers: range) -> int:
        add_to_ledger(server, f"gone{numbers.stop}", numbers)
        server.admin("revoke", "id", server.id(f"gone{numbers.stop}"))
        before = sizes[-1] + len(numbers) * 16
        sizes.append(eventually(lambda: (size := len(fetch(FEDERATION_PORT, "/crl"))) > before and size, "the CRL"))
        return sizes[-1]

    first = revoke(range(10_000))
    each = round((revoke(range(10_000, 11_000)) - first) / 1000)
    # A signature's length varies by a byte or two.
    most = 11_000 + (MIB - 4 - sizes[-1]) // each
    assert MIB - 2 * each < revoke(range(11_000, most)) <= MIB
    eventually(lambda: sum(map(len, values(svids_of(agent), 2))) == sizes[-1], "the push")
    assert "CRL is over" not in server.admin("status")
    assert MIB < revoke(range(most, most + 2)) < MIB + 3 * each
    eventually(lambda: not values(svids_of(agent), 2), "the CRL to be left out")
    assert "CRL is over 1 MiB" in server.admin("status")


def svids_of(agent: Agent) -> bytes:
    """The first answer of `FetchX509SVID`, or nothing."""
    with channel(agent.socket) as to, suppress(grpc.RpcError):
        stub: grpc.UnaryStreamMultiCallable[bytes, bytes] = to.unary_stream("/SpiffeWorkloadAPI/FetchX509SVID")
        return next(stub(b"", timeout=PATIENCE, metadata=(("workload.spiffe.io", "true"),)))
    return b""


@pytest.mark.slow("lines of 64 MiB")
def test_a_line_of_an_export_is_read_up_to_64_mib(server: Server) -> None:
    checkpoint, first, *rest = server.admin("audit", "export").splitlines()
    verify: list[Word] = [*capped(64, 512), binary(), "audit", "verify", "export", "--checkpoint", "checkpoint"]
    server.sandbox.write("checkpoint", checkpoint)
    for ending, more, said in [("\n", 0, ""), ("\r\n", 0, ""), ("\n", 1, "line 2 is longer than 64 MiB")]:
        server.sandbox.write("export", ending.join([checkpoint, first.ljust(64 * MIB + more), *rest]))
        done = server.sandbox.attempt(*verify)
        assert (done.returncode, said in done.stderr) == (more, True), done.stderr


@pytest.mark.slow("thousands of calls")
def test_a_stranger_that_reads_no_refusals_is_closed(server: Server) -> None:
    method = f"{ENTRIES}/CountEntries"
    head = fields("POST", method) | GRPC
    with api(server, any_server("h2"), Grpc(method, 0)) as clients:
        context = clients.listener.tls
        assert context
        ordinary = socket.create_connection(("127.0.0.1", port_of(server.address)), PATIENCE)
        reader = Http2(clients.enter_context(context.wrap_socket(ordinary)))
        for _ in range(4):
            streams = [reader.open(head) for _ in range(256)]
            for stream in streams:
                reader.head(stream)

        # This network namespace's own setting, so that the kernel takes few of them. It would block the bursts too.
        Path("/proc/sys/net/ipv4/tcp_wmem").write_text("4096 4096 4096")
        deaf = Http2(clients.enter_context(context.wrap_socket(clients.silent())))

        def flood() -> None:
            for _ in range(2000):
                for _ in range(16):
                    deaf.open(head)
                deaf.send_without_reading()
                reader.head(reader.open(head))

        with pytest.raises((ConnectionError, ssl.SSLEOFError)):
            flood()
        reader.settle()
