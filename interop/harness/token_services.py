"""Stand-ins for the token services of AWS, Google and Azure, built from their documentation.

Each finds the issuer's keys by discovery, and checks a token against the trust policy that a test has installed.
"""

import json
import secrets
import ssl
import threading
import urllib.request
from datetime import UTC, datetime, timedelta
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import jwt

from harness.sandbox import PATIENCE, Json

Answer = tuple[int, str]


class RefusedError(Exception):
    pass


def require(holds: object, why: str) -> None:
    if not holds:
        raise RefusedError(why)


class TokenServices:
    """One HTTPS listener on loopback for all three. `policies` holds each role's trust policy."""

    def __init__(self, issuer: str, root: Path, certificate: Path, key: Path) -> None:
        self.issuer, self._root = issuer, root
        self.policies: dict[str, Json] = {}
        # What each credential that was handed out stands for.
        self.issued: dict[str, str] = {}
        # Codes with which STS answers the next calls, as when it can't fetch the issuer's keys.
        self.aws_errors: list[str] = []
        services = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"])).decode()
                status, text = services._answer(self.path, self.headers, dict(parse_qsl(body)))
                self.send_response(status)
                self.send_header("Content-Type", "text/xml" if text.startswith("<") else "application/json")
                self.send_header("Content-Length", str(len(text)))
                self.end_headers()
                self.wfile.write(text.encode())

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"https://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _get(self, url: str) -> Json:
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._root))
        with urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(url, timeout=PATIENCE) as answer:
            return dict(json.load(answer))

    def _verified(self, token: str, issuer: str, audiences: list[str]) -> Json:
        discovery = self._get(f"{issuer}/.well-known/openid-configuration")
        require(discovery["issuer"] == issuer, "discovery names another issuer")
        keys = {key["kid"]: jwt.PyJWK(key) for key in self._get(discovery["jwks_uri"])["keys"]}
        try:
            key = keys[jwt.get_unverified_header(token)["kid"]]
            return jwt.decode(
                token, key, ["RS256"], issuer=issuer, audience=audiences, options={"require": ["exp", "iat", "sub"]}
            )
        except (jwt.PyJWTError, KeyError) as error:
            raise RefusedError(f"the token is not valid: {error}") from error

    def _issue(self, identity: str) -> str:
        credential = secrets.token_hex(16)
        self.issued[credential] = identity
        return credential

    def _answer(self, path: str, headers: Message, form: dict[str, str]) -> Answer:
        if path == "/" and self.aws_errors:
            return 400, f"<ErrorResponse><Error><Code>{self.aws_errors.pop()}</Code></Error></ErrorResponse>"
        try:
            if path == "/":
                return 200, self._aws(headers, form)
            if path.endswith("/oauth2/v2.0/token"):
                return 200, json.dumps(self._azure(form))
            return 200, json.dumps(self._google_sts(form) if path == "/v1/token" else self._google_iam(path, headers))
        except RefusedError as why:
            if path == "/":
                error = f"<Error><Type>Sender</Type><Code>AccessDenied</Code><Message>{why}</Message></Error>"
                return 403, f"<ErrorResponse>{error}</ErrorResponse>"
            return 400, json.dumps({"error": "invalid_grant", "error_description": str(why)})

    def _aws(self, headers: Message, form: dict[str, str]) -> str:
        action = form["Action"]
        if action == "GetCallerIdentity":
            session = headers.get("X-Amz-Security-Token", "")
            require(session in self.issued and f"Credential=ASIA{session}/" in headers["Authorization"], "no session")
            result = f"<Arn>{self.issued[session]}</Arn>"
        else:
            require(action == "AssumeRoleWithWebIdentity" and "Authorization" not in headers, "not an unsigned call")
            result = self._assume_role(form)
        namespace = 'xmlns="https://sts.amazonaws.com/doc/2011-06-15/"'
        return f"<{action}Response {namespace}>\n<{action}Result>{result}</{action}Result>\n</{action}Response>"

    def _assume_role(self, form: dict[str, str]) -> str:
        role, name, seconds = form["RoleArn"], form["RoleSessionName"], int(form["DurationSeconds"])
        require(2 <= len(name) <= 64 and all(c.isalnum() or c in "_+=,.@-" for c in name), "bad session name")
        require(900 <= seconds <= 3600, "bad duration")
        claims = self._verified(form["WebIdentityToken"], self.issuer, ["sts.amazonaws.com"])
        provider, account = self.issuer.removeprefix("https://"), role.split(":")[4]
        context = {f"{provider}:{claim}": claims[claim] for claim in ("aud", "sub")}
        allows = (
            statement["Effect"] == "Allow"
            and statement["Action"] == "sts:AssumeRoleWithWebIdentity"
            and statement["Principal"] == {"Federated": f"arn:aws:iam::{account}:oidc-provider/{provider}"}
            and statement["Condition"]["StringEquals"].items() <= context.items()
            for statement in self.policies[role]["Statement"]
        )
        require(any(allows), "Not authorized to perform sts:AssumeRoleWithWebIdentity")
        session = self._issue(f"arn:aws:sts::{account}:assumed-role/{role.split('/')[-1]}/{name}")
        end = datetime.now(UTC) + timedelta(seconds=seconds)
        return (
            f"<SubjectFromWebIdentityToken>{claims['sub']}</SubjectFromWebIdentityToken><Credentials>"
            f"<SessionToken>{session}</SessionToken><SecretAccessKey>{secrets.token_hex(20)}</SecretAccessKey>"
            f"<Expiration>{end:%FT%TZ}</Expiration><AccessKeyId>ASIA{session}</AccessKeyId></Credentials>"
        )

    def _google_sts(self, form: dict[str, str]) -> Json:
        require(form["grant_type"] == "urn:ietf:params:oauth:grant-type:token-exchange", "bad grant type")
        require(form["subject_token_type"] == "urn:ietf:params:oauth:token-type:jwt", "bad token type")
        provider = form["audience"]
        subject = self._verified(form["subject_token"], self.issuer, [provider, f"https:{provider}"])["sub"]
        require(len(subject) <= 127, "google.subject is too long")
        principal = f"principal:{provider.split('/providers/')[0]}/subject/{subject}"
        return {"access_token": self._issue(principal), "token_type": "Bearer", "expires_in": 3600}

    def _google_iam(self, path: str, headers: Message) -> Json:
        account = path.removeprefix("/v1/projects/-/serviceAccounts/").removesuffix(":generateAccessToken")
        principal = self.issued.get(headers["Authorization"].removeprefix("Bearer "))
        bindings = self.policies[account]["bindings"]
        allows = (one["role"] == "roles/iam.workloadIdentityUser" and principal in one["members"] for one in bindings)
        require(any(allows), "Permission 'iam.serviceAccounts.getAccessToken' denied")
        return {"accessToken": self._issue(account), "expireTime": f"{datetime.now(UTC) + timedelta(hours=1):%FT%TZ}"}

    def _azure(self, form: dict[str, str]) -> Json:
        require(form["grant_type"] == "client_credentials", "bad grant type")
        require(form["client_assertion_type"] == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer", "bad type")
        credential = self.policies[form["client_id"]]
        claims = self._verified(form["client_assertion"], credential["issuer"], credential["audiences"])
        require(claims["sub"] == credential["subject"], "AADSTS700213: No matching federated identity record")
        return {"access_token": self._issue(form["client_id"]), "token_type": "Bearer", "expires_in": 3599}
