"""The limits of docs/limits.md on edges, polls and the federation listener, at their value and past it, under a cap."""

import base64
import http.client
import json
import resource
import socket
import threading
import time
import urllib.parse
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from harness.bad_clients import Clients, Http1, Listener, any_server, capped, is_closed, memory_mib
from harness.bonafide import Agent, Server, binary
from harness.clock import running_at
from harness.federation import edge
from harness.limits import KIB, MIB, capped_server, field, refusal, revoking
from harness.listeners import DESCRIPTORS, FEDERATION_PORT, ISSUER, call, channel, fetch, status_line
from harness.partner import NO_KEYS, Answer, ContinuityKey, Partners, Poll, standing_in
from harness.postgres import Postgres, Replicas
from harness.sandbox import PATIENCE, Sandbox, eventually

ADD_EDGE, REVOKE = "/bonafide.v1.Federation/AddEdge", "/bonafide.v1.Revoker/Revoke"
SET_POLICY = "/bonafide.v1.Policies/SetPolicy"
LISTEN = ["--federation-listen", f"127.0.0.1:{FEDERATION_PORT}"]


@pytest.fixture
def partners(sandbox: Sandbox) -> Iterator[Partners]:
    with standing_in(sandbox) as partners:
        yield partners


def sized(size: int, make: Callable[[int], bytes]) -> bytes:
    """`make` gets the length of its filler."""
    filler = size // 2
    while len(made := make(filler)) != size:
        filler += size - len(made)
    return made


def root(size: int) -> bytes:
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=root")
    bare = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2120, 1, 1))

    def padded(filler: int) -> bytes:
        extension = x509.UnrecognizedExtension(x509.ObjectIdentifier("2.999"), bytes(filler))
        return bare.add_extension(extension, False).sign(key, SHA256()).public_bytes(Encoding.DER)

    return sized(size, padded)


def bundle(roots: list[bytes]) -> str:
    keys = [{"use": "x509-svid", "kty": "EC", "x5c": [base64.b64encode(one).decode()]} for one in roots]
    return json.dumps({"keys": keys})


def edge_of(domain: str, size: int) -> bytes:
    def allowing(filler: int) -> bytes:
        whole = [f"spiffe://{domain}/{number}/".ljust(1000, "x") for number in range(size // 1003 - 1)]
        last = f"spiffe://{domain}/" + "x" * (filler - size // 2 + 500)
        return field(1, domain) + field(3, b"".join(field(1, one) for one in [*whole, last]))

    return sized(size, allowing)


def by_hand(domain: str, size: int = 4 * KIB, roots: tuple[bytes, ...] = ()) -> bytes:
    return field(1, edge_of(domain, size)) + field(2, b"".join(field(1, field(1, one)) for one in roots))


def ids(under: str, weight: int) -> list[str]:
    """Whose revocations count as this many bytes."""
    weights = [2048] * (weight // 2048 - 1) + [2048 + weight % 2048]
    return [f"spiffe://{under}/{number}/".ljust(one - 64, "x") for number, one in enumerate(weights)]


def listener_of(server: Server, port: int = FEDERATION_PORT) -> Listener:
    return Listener(server.process, port, Http1.get("/"), lambda: fetch(port, "/"), any_server("http/1.1"))


def sequence_of(statement: bytes) -> int:
    return int(
        json.loads(base64.urlsafe_b64decode(json.loads(statement)["statement"].split(".")[1] + "=="))["sequence"]
    )


def test_an_edge_and_a_partners_answer_are_taken_up_to_their_limits(sandbox: Sandbox, partners: Partners) -> None:
    server, successor = capped_server(sandbox), ContinuityKey()
    with channel(server.socket) as to:
        assert "larger than 256 KiB" in refusal(to, ADD_EDGE, by_hand("large.test", 256 * KIB + 1))
        call(to, ADD_EDGE, by_hand("large.test", 256 * KIB))
    # What the server has added to it does not count.
    server.admin("federation", "update", "large.test", "--clear", "grant")

    def redirects(count: int) -> Answer:
        return lambda poll: poll.send(NO_KEYS, location=f"{poll.path}/on" if poll.path.count("/") <= count else "")

    def handovers(count: int) -> Answer:
        chain = [successor.handover("signed.test", successor)] * (count - 1)
        chain.append(partners.key.handover("signed.test", successor))
        return lambda poll: poll.send(poll.statement(handovers=chain, key=successor))

    cases: list[tuple[str, int, Callable[[int], Answer], str]] = [
        ("plain.test", MIB, lambda size: lambda poll: poll.send(NO_KEYS.ljust(size)), "larger than 1 MiB"),
        ("plain.test", 8 * KIB, lambda size: lambda poll: poll.send(bundle([root(size)])), "at most 8192 bytes"),
        ("plain.test", 256, lambda count: lambda poll: poll.send(bundle([root(KIB)] * count)), "at most 256 keys"),
        ("plain.test", 5, redirects, "too many redirects"),
        ("signed.test", 1024, handovers, "1024 handovers"),
    ]
    partners.add_edge(server, "plain.test", pinned=False)
    partners.add_edge(server, "signed.test")
    for domain, limit, answer, cause in cases:
        assert cause in partners.poll(server, domain, answer(limit + 1))
        assert partners.poll(server, domain, answer(limit)) == "", cause


@pytest.mark.slow("a thousand edges")
def test_a_full_set_of_edges_can_be_changed_and_replaced(sandbox: Sandbox) -> None:
    server = capped_server(sandbox)
    sandbox.write("keys.json", NO_KEYS)
    # The second time, 999 change, one goes and one comes.
    for first in (0, 1):
        edges = (
            f"trust_domain = 'd{n}.test'\nallow = ['spiffe://d{n}.test/{first}']" for n in range(first, first + 1000)
        )
        file = sandbox.write("edges.toml", "".join(f"[[edge]]\n{one}\nbundle_file = 'keys.json'\n" for one in edges))
        server.admin("apply", "--prune", "-f", file)
    assert edge(server, "d1000.test")
    with channel(server.socket) as to:
        assert refusal(to, ADD_EDGE, by_hand("d0.test")) == "RESOURCE_EXHAUSTED: a domain has at most 1000 edges"


@pytest.mark.slow("statements of 64 MiB")
def test_a_statement_has_64_mib_and_four_large_ones_are_read_at_once(sandbox: Sandbox, partners: Partners) -> None:
    server = capped_server(sandbox)

    def padded(size: int) -> Answer:
        return lambda poll: poll.send(poll.statement().ljust(size))

    def unsigned(poll: Poll) -> None:
        poll.send(poll.statement().replace('"handovers": [', '"handovers": [' + '{"key":"","token":""},' * MIB + "0"))

    partners.add_edge(server, "b.test")
    assert "1024 handovers" in partners.poll(server, "b.test", unsigned)
    # The answer has 22 MiB, and its handovers would take 48.
    assert memory_mib(server.process, "VmHWM") - memory_mib(server.process, "VmRSS") < 40
    assert "larger than 64 MiB" in partners.poll(server, "b.test", padded(64 * MIB + 1))
    assert partners.poll(server, "b.test", padded(64 * MIB)) == ""

    sent, may_end = [], threading.Event()

    def nearly_whole(poll: Poll) -> None:
        del partners.answers[poll.domain]
        # More than the kernel takes of an answer that nobody reads.
        poll.send(poll.statement().ljust(48 * MIB), missing=1)
        sent.append(poll.domain)
        may_end.wait()

    for number in range(4):
        partners.answers[f"slow{number}.test"] = nearly_whole
        partners.add_edge(server, f"slow{number}.test")
    eventually(lambda: len(sent) == 4, "four to be read")
    assert partners.poll(server, "b.test", padded(MIB)) == ""
    with ThreadPoolExecutor() as pool:
        fifth = pool.submit(partners.poll, server, "b.test", padded(MIB + 1))
        with pytest.raises(TimeoutError):
            fifth.result(2)
        server.admin("federation", "remove", "slow0.test")
        assert fifth.result() == ""
    may_end.set()


@pytest.mark.slow("fills a server to its limits")
def test_an_agent_follows_a_server_that_is_full_of_all_that_it_sends(sandbox: Sandbox, partners: Partners) -> None:
    server = Server(sandbox, wrapper=capped(1024, 2048))

    def revoked(weight: int) -> Answer:
        return lambda poll: poll.send(
            poll.statement(revocations=[{"target": {"id": one}, "revision": 1} for one in ids(poll.domain, weight)])
        )

    for domain, room in [("b.test", 40 * MIB), ("c.test", 8 * MIB + 32 * KIB), ("d.test", 16 * KIB)]:
        partners.add_edge(server, domain)
        assert "over 48 MiB" in partners.poll(server, domain, revoked(room + 1))
        assert partners.poll(server, domain, revoked(room)) == ""

    def grown(poll: Poll) -> None:
        poll.send(poll.statement(bundle([root(KIB)]), since=int(poll.query["after"])))

    assert "over 48 MiB" in partners.poll(server, "d.test", grown)
    with channel(server.socket) as to:
        # A root counts as 32 bytes more.
        half = root(8 * KIB - 32)
        assert "over 48 MiB" in refusal(to, ADD_EDGE, by_hand("e.test", roots=(half, root(8 * KIB - 31))))
        call(to, ADD_EDGE, by_hand("e.test", roots=(half, half)))
        for number in range(128):
            call(to, ADD_EDGE, by_hand(f"large{number}.test", (16 + 128) * KIB))
        assert "at most 16 MiB" in refusal(to, ADD_EDGE, by_hand("f.test", 16 * KIB + 1))
        call(to, ADD_EDGE, by_hand("f.test", 16 * KIB))
        for number in range(32):
            policy = field(1, f"a{number}") + field(2, "//".ljust(2 * MIB - 1, "x") + "\n")
            call(to, SET_POLICY, policy)
        assert "at most 64 MiB" in refusal(to, SET_POLICY, field(1, "more") + field(2, " "))
        call(to, REVOKE, revoking(0))
    serves = [word for number in range(32) for word in ("--serves", f"a{number}")]
    server.create_entry("web", server.id("node"), ["unix:uid:0"], *serves)
    agent = Agent(server, wrapper=capped(1024, 2048))
    eventually(lambda: sandbox.attempt(binary(), "svid", "fetch", "x509", "--socket", agent.socket).stdout, "an SVID")


@pytest.mark.slow("counts polls for some seconds")
def test_a_partner_that_always_has_news_is_polled_at_the_stated_rates(sandbox: Sandbox, partners: Partners) -> None:
    def gaps(server: Server, domain: str, count: int, answer: Answer) -> list[float]:
        partners.answers[domain] = answer
        partners.add_edge(server, domain, pinned=domain != "plain.test", bound_ms=2000)
        eventually(lambda: len(partners.arrivals[domain]) > count + 1, "the polls")
        del partners.answers[domain]
        # The first brings no change.
        return [later - earlier for earlier, later in pairwise(partners.arrivals[domain][1 : count + 2])]

    def new_bundle() -> str:
        return json.dumps({"keys": [], "spiffe_sequence": time.monotonic_ns()})

    server = capped_server(sandbox)
    assert min(gaps(server, "plain.test", 2, lambda poll: poll.send(new_bundle()))) >= 1
    assert min(gaps(server, "signed.test", 2, lambda poll: poll.send(poll.statement(new_bundle())))) >= 1
    # On a slow clock, so that the work of a poll is not what holds the next one back.
    slowed = Server(sandbox, name="slowed", env=running_at(1 / 50))
    assert sum(gaps(slowed, "news.test", 10, lambda poll: poll.send(poll.statement()))) >= 9 * 50 / 200


@pytest.mark.slow("waits out two minutes, at twice the speed")
def test_polls_and_connections_end_at_their_stated_times(sandbox: Sandbox, partners: Partners) -> None:
    speed, ended = 2, dict[str, float]()
    server = Server(sandbox, *LISTEN, wrapper=capped(1024, 1024), env=running_at(speed))
    with channel(server.socket) as to:
        # More than the kernel takes of an answer that nobody reads.
        for number in range(6):
            call(to, REVOKE, revoking(number))
    held = f"/?nonce=n&after={sequence_of(fetch(FEDERATION_PORT, '/?nonce=n'))}&wait_ms=3600000"

    def timed(what: str, wait: Callable[[], object]) -> None:
        began = time.monotonic()
        wait()
        ended.setdefault(what, (time.monotonic() - began) * speed)

    def head(poll: Poll) -> None:
        timed(poll.domain, poll.stall)

    def body(poll: Poll) -> None:
        poll.send("{", missing=1)
        timed(poll.domain, poll.stall)

    def hold(poll: Poll) -> None:
        if "after" in poll.query:
            head(poll)
        else:
            poll.send(poll.statement())

    def keep_asking(client: socket.socket) -> None:
        while not is_closed(client):
            client.send(Http1.get("/").request)
            time.sleep(0.2)

    def never_read(client: socket.socket) -> None:
        port = f"dport = :{client.getsockname()[1]}"
        while sandbox.run("ss", "--no-header", "--tcp", "state", "established", port):
            time.sleep(0.5)

    partners.answers = {"plain.test": body, "head.test": head, "hold.test": hold, "body.test": body}
    for domain in partners.answers:
        partners.add_edge(server, domain, pinned=domain != "plain.test")
    with Clients(listener_of(server)) as clients, ThreadPoolExecutor(3) as pool:
        unread, busy = clients.sending(Http1.get("/?nonce=n").request), clients.sending(b"")
        waits = [
            pool.submit(timed, "an unread answer", lambda: never_read(unread)),
            pool.submit(timed, "a busy connection", lambda: keep_asking(busy)),
            pool.submit(timed, "a held poll", lambda: fetch(FEDERATION_PORT, held)),
        ]
        try:
            for wait in waits:
                wait.result(PATIENCE + 10)
        finally:
            server.process.kill()
    stated = {"plain.test": 10, "head.test": 10, "hold.test": 30 + 10, "body.test": 60}
    stated |= {"a held poll": 30, "a busy connection": 60, "an unread answer": 120}
    assert ended == pytest.approx(stated, abs=5)


def test_strangers_have_a_quarter_of_the_descriptors(sandbox: Sandbox) -> None:
    server = Server(sandbox, *LISTEN, wrapper=capped(DESCRIPTORS, 512))
    with Clients(listener_of(server)) as clients:
        crowd = clients.crowd(DESCRIPTORS // 4 + 1, hosts=1)
        eventually(lambda: is_closed(crowd[-1]), "the last one to be refused")
        assert not any(map(is_closed, crowd[:-1]))
        fetch(FEDERATION_PORT, "/")


@pytest.mark.slow("a long list of revocations")
def test_eight_large_statements_are_sent_at_once_and_usual_ones_beside_them(sandbox: Sandbox) -> None:
    server = capped_server(sandbox)

    with channel(server.socket) as to, Clients(listener_of(server)) as clients:

        def asking(after: int, host: int) -> socket.socket:
            return clients.sending(Http1.get(f"/?nonce=n&after={after}").request, host)

        def adding(weight: int) -> int:
            """The sequence before."""
            before = sequence_of(fetch(FEDERATION_PORT, f"/?nonce=n&after={last}"))
            call(to, REVOKE, b"".join(field(1, field(1, one)) for one in ids(f"a.test/{weight}", weight)))
            return before

        # More than the kernel takes of an answer that nobody reads.
        for number in range(6):
            call(to, REVOKE, revoking(number))
        last = sequence_of(fetch(FEDERATION_PORT, "/?nonce=n"))
        stalled = [asking(0, 1 + number // 2) for number in range(8)]
        assert [status_line(client)[9:] for client in stalled] == [b"200"] * 8
        assert status_line(asking(adding(128 * KIB), 5))[9:] == b"200"
        large, began = adding(128 * KIB + 1), time.monotonic()
        assert status_line(asking(large, 5))[9:] == b"503"
        assert 5 <= time.monotonic() - began < 8
        stalled.pop().close()
        assert status_line(asking(large, 5))[9:] == b"200"


def exchange(server: Server) -> bytes:
    """A request that the server's broker grants."""
    agent = Agent(server)
    rule = ["--cloud", "other", "--role", "r", "--audience", "a", "--purpose", "p"]
    server.admin("credentials", "rule", "set", "r", *rule, "--id", agent.register("web", "unix:uid:0"))
    ask = ["svid", "fetch", "jwt", "--socket", str(agent.socket), "--audience", f"{ISSUER}/broker"]
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": eventually(lambda: server.sandbox.attempt(binary(), *ask).stdout.strip(), "a token"),
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "resource": "r",
    }
    body = urllib.parse.urlencode(form)
    head = f"host: a\r\ncontent-type: application/x-www-form-urlencoded\r\ncontent-length: {len(body)}"
    return f"POST /broker/token HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()


def outcome(client: socket.socket) -> str:
    client.settimeout(PATIENCE)
    response = http.client.HTTPResponse(client)
    response.begin()
    return f"{response.status} {json.load(response).get('error_description', '')}".strip()


@pytest.mark.slow("hundreds of exchanges")
def test_one_id_gets_600_tokens_in_a_minute(sandbox: Sandbox) -> None:
    server, outcomes = capped_server(sandbox), Counter[str]()
    request = exchange(server)
    with Clients(listener_of(server)) as clients:
        connections = [clients.sending(b"") for _ in range(20)]
        for _ in range(600 // 20):
            for client in connections:
                client.sendall(request)
            outcomes.update(map(outcome, connections))
        assert outcomes == {"200": 600}
        assert outcome(clients.sending(request)).startswith(f"503 {server.id('web')} has had its 600 tokens")


@pytest.mark.slow("needs PostgreSQL")
def test_1024_exchanges_wait_for_the_store(sandbox: Sandbox) -> None:
    flags = [*LISTEN, "--broker-issuer", f"{ISSUER}/broker", "--broker-rate", "2000"]
    with Replicas(Postgres(sandbox), *flags, count=1) as replicas:
        server, link = replicas.servers[0], replicas.links[0]
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (1024 * MIB, 1024 * MIB))
        request = exchange(server)
        with Clients(listener_of(server)) as clients, ThreadPoolExecutor(8) as pool:
            # For the descriptors that it lets this process have.
            clients.crowd(0, hosts=1)
            connections = list(pool.map(clients.sending, [b""] * 1025))
            link.hold()
            for client in connections:
                client.sendall(request)
            eventually(lambda: 'outcome="temporarily_unavailable"' in server.get("/metrics"), "a refusal")
            link.mend()
            assert Counter(map(outcome, connections)) == {"200": 1024, "503 too many exchanges are in progress": 1}
