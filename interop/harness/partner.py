"""A stand-in for partners' federation endpoints, which answers each poll as a test tells it to."""

import base64
import hashlib
import http.server
import json
import ssl
import threading
import time
import urllib.parse
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.api_jws import encode as sign

from harness import pki
from harness.bonafide import Server
from harness.limits import field, refusal
from harness.listeners import call, channel
from harness.sandbox import Json, Sandbox

PORT = 9443
NO_KEYS = '{"keys":[]}'


class ContinuityKey:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        spki = self._key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        self.public, self.pin = base64.urlsafe_b64encode(spki).decode().rstrip("="), hashlib.sha256(spki).hexdigest()

    def sign(self, kind: str, claims: Json) -> str:
        return sign(json.dumps(claims).encode(), self._key, "ES256", {"typ": f"bonafide-{kind}+jwt"})

    def handover(self, domain: str, successor: "ContinuityKey") -> Json:
        return {"key": self.public, "token": self.sign("handover", {"domain": domain, "successor": successor.pin})}


class Poll(http.server.BaseHTTPRequestHandler):
    """Of `/DOMAIN`, or of a path below it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Partners"

    def do_GET(self) -> None:
        url = urllib.parse.urlsplit(self.path)
        self.domain, self.query = url.path.split("/")[1], dict(urllib.parse.parse_qsl(url.query))
        self.server.arrivals[self.domain].append(time.monotonic())
        self.server.answers.get(self.domain, Poll.stall)(self)

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def send(self, body: str, missing: int = 0, location: str = "") -> None:
        self.send_response(307 if location else 200)
        self.send_header("content-length", str(len(body) + missing))
        self.send_header("location", location)
        self.end_headers()
        self.wfile.write(body.encode())

    def stall(self) -> None:
        """Until the poller gives up."""
        self.rfile.read()

    def statement(
        self, bundle: str = NO_KEYS, handovers: Sequence[Json] = (), key: ContinuityKey | None = None, **news: object
    ) -> str:
        """Each has the next sequence."""
        key, now = key or self.server.key, int(time.time())
        claims: Json = {"version": 1, "domain": self.domain, "nonce": self.query["nonce"], "since": None}
        claims |= {"sequence": int(self.query.get("after", 0)) + 1, "stamping": [], "revocations": []}
        claims |= {"held_ms": 0, "age_ms": 0, "issued_at_ms": now * 1000, "expires_at": now + 3600}
        signed = key.sign("statement", claims | {"bundle_hash": hashlib.sha256(bundle.encode()).hexdigest()} | news)
        return json.dumps({"key": key.public, "statement": signed, "bundle": bundle, "handovers": handovers})


Answer = Callable[[Poll], None]


class Partners(http.server.ThreadingHTTPServer):
    """A domain without an answer stalls."""

    block_on_close = False

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(("127.0.0.1", PORT), Poll)
        root = pki.issue(sandbox, "partners-root", "p256")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*pki.issue(sandbox, "partners", "p256", root, "-addext", "subjectAltName=IP:127.0.0.1"))
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self._root, self.key = ssl.PEM_cert_to_DER_cert(root[0].read_text()), ContinuityKey()
        self.answers: dict[str, Answer] = {}
        self.arrivals: dict[str, list[float]] = defaultdict(list)

    def add_edge(self, server: Server, domain: str, pinned: bool = True, bound_ms: int = 300_000) -> None:
        source = field(1, f"https://127.0.0.1:{PORT}/{domain}") + field(2, field(1, self._root))
        source += field(4, self.key.pin if pinned else "")
        edge = field(1, domain) + field(2, source) + field(3, field(1, f"spiffe://{domain}")) + field(4, bound_ms)
        with channel(server.socket) as to:
            call(to, "/bonafide.v1.Federation/AddEdge", field(1, edge))

    def poll(self, server: Server, domain: str, answer: Answer) -> str:
        """Why a poll that gets this answer fails, if it does."""
        self.answers[domain] = lambda poll: answer(poll) if poll.query.get("wait_ms", "0") == "0" else poll.stall()
        with channel(server.socket) as to:
            outcome = refusal(to, "/spire.api.server.trustdomain.v1.TrustDomain/RefreshBundle", field(1, domain))
        del self.answers[domain]
        return outcome


@contextmanager
def standing_in(sandbox: Sandbox) -> Iterator[Partners]:
    with Partners(sandbox) as partners:
        threading.Thread(target=partners.serve_forever, args=(0.05,), daemon=True).start()
        yield partners
        partners.shutdown()
