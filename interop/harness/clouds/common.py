"""What the stand-ins share: an HTTP server, keys, certificates and PKCS #7."""

import base64
import functools
import json
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from harness.sandbox import Json

Answer = tuple[int, str | bytes | Json]


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    body: str

    @property
    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body))


class StandIn:
    echoed_headers: Sequence[str] = ()

    def __init__(self) -> None:
        self.requests: list[Request] = []
        # Paths and AWS actions that answer 503.
        self.down: set[str] = set()
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
                request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body.decode())
                stand_in.requests.append(request)
                is_down = stand_in.down & {request.path, request.form.get("Action")}
                status, content = (503, "") if is_down else stand_in.answer(request)
                content = json.dumps(content) if isinstance(content, dict) else content
                content = content.encode() if isinstance(content, str) else content
                self.send_response(status)
                self.send_header("content-length", str(len(content)))
                for name in stand_in.echoed_headers:
                    self.send_header(name, self.headers.get(name, ""))
                for name, value in stand_in.headers_for(request).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_POST = do_PUT = do_GET

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}"

    def answer(self, request: Request) -> Answer:
        raise NotImplementedError

    def headers_for(self, request: Request) -> dict[str, str]:
        return {}

    def count(self, path: str) -> int:
        return sum(request.path == path for request in self.requests)

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()


@functools.cache
def key(owner: str) -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(65537, 2048)


def key_pem(owner: str) -> str:
    return key(owner).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def pem(*certificates: x509.Certificate) -> str:
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in certificates)


def certificate(owner: str, issuer: str, *extensions: x509.ExtensionType, days: int = 1) -> x509.Certificate:
    """For `key(owner)`, signed by `key(issuer)`."""
    subject, by = (x509.Name.from_rfc4514_string(f"CN={name}") for name in (owner, issuer))
    now = datetime.now(UTC)
    period = now - timedelta(days=9), now + timedelta(days=days)
    builder = x509.CertificateBuilder(by, subject, key(owner).public_key(), x509.random_serial_number(), *period)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(key(issuer), SHA256())


def pkcs7(content: str, owner: str, certificates: Sequence[x509.Certificate], *flags: str) -> bytes:
    """Signed by `key(owner)`, whose certificate comes first."""
    with tempfile.TemporaryDirectory() as directory:
        signer, others = Path(directory, "signer.pem"), Path(directory, "others.pem")
        signer.write_text(pem(certificates[0]) + key_pem(owner))
        others.write_text(pem(*certificates[1:]))
        command = ["openssl", "cms", "-sign", "-binary", "-nodetach", "-md", "sha256", "-outform", "DER", *flags]
        command += ["-signer", str(signer), *(["-certfile", str(others)] if certificates[1:] else [])]
        return subprocess.check_output(command, input=content.encode())


def wrapped(data: bytes) -> str:
    return base64.encodebytes(data).decode().strip()
