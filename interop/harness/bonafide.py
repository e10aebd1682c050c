"""Drives the `bonafide` binary."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.sandbox import PATIENCE, Json, Sandbox, Word

DOMAIN = "a.test"


def binary() -> Path:
    return Path(os.environ["BONAFIDE_BIN"])


def repeated(flag: str, values: Sequence[Word]) -> list[Word]:
    return [word for value in values for word in (flag, value)]


class Daemon:
    """It is ready once it is made."""

    def __init__(
        self,
        sandbox: Sandbox,
        role: str,
        *flags: Word,
        wrapper: Sequence[Word] = (),
        env: Mapping[str, Word] | None = None,
    ) -> None:
        self.sandbox = sandbox
        self.process = sandbox.start(role, *wrapper, binary(), *role.split(), "--log-format", "json", *flags, env=env)
        self.metrics_address = self.process.until(self._logged_address, "its metrics address")
        self.process.until(self.is_ready, "/ready")

    def _logged_address(self) -> str | None:
        lines = self.process.log.read_text().split("\n")[:-1]
        return next((json.loads(line)["address"] for line in lines if "serving /live" in line), None)

    def is_ready(self) -> bool:
        try:
            return bool(self.get("/ready"))
        except (urllib.error.URLError, ConnectionError):
            return False

    def get(self, path: str) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.metrics_address}{path}", timeout=PATIENCE) as response:
            return str(response.read().decode())


class Server(Daemon):
    def __init__(
        self,
        sandbox: Sandbox,
        *flags: Word,
        domain: str = DOMAIN,
        env: Mapping[str, Word] | None = None,
        name: str | None = None,
        listen: str = "127.0.0.1:0",
        wrapper: Sequence[Word] = (),
    ) -> None:
        self.domain = domain
        directory = sandbox.directory / (name or domain)
        self.socket = directory / "admin.sock"
        flags = ("--trust-domain", domain, "--data-dir", directory, "--listen", listen, *flags)
        super().__init__(sandbox, "server", *flags, wrapper=wrapper, env=env)
        self.address: str = self.json("status")["listen_address"]

    def id(self, path: str) -> str:
        return f"spiffe://{self.domain}/{path}"

    def admin(self, *arguments: Word) -> str:
        return self.sandbox.run(binary(), *arguments, env={"BONAFIDE_SERVER": f"unix://{self.socket}"})

    def json(self, *arguments: Word) -> Json:
        return dict(json.loads(self.admin(*arguments, "--output", "json")))

    def nodes(self) -> list[Json]:
        return list(json.loads(self.admin("node", "list", "--output", "json")))

    def create_entry(self, path: str, parent: str, selectors: Sequence[str], *flags: Word) -> Json:
        selector_flags = repeated("--selector", selectors)
        return self.json("entry", "create", "--id", self.id(path), "--parent", parent, *selector_flags, *flags)


class Agent(Daemon):
    def __init__(
        self,
        server: Server,
        name: str = "node",
        wrapper: Sequence[Word] = (),
        env: Mapping[str, Word] | None = None,
        flags: Sequence[Word] = (),
        address: str | None = None,
    ) -> None:
        self.server = server
        self.id = server.id(name)
        directory = server.sandbox.directory / f"{server.domain}-{name}"
        self.socket = directory.with_name(f"{directory.name}-run") / "agent.sock"
        invite = server.admin("node", "invite", "--id", self.id, "--address", address or server.address).strip()
        flags = ("--join", invite, "--data-dir", directory, "--socket", self.socket, *flags)
        super().__init__(server.sandbox, "agent", *flags, wrapper=wrapper, env=env)

    def register(self, path: str, *selectors: str, ttl: int | None = None, flags: Sequence[Word] = ()) -> str:
        """Makes an entry on this node, and returns its SPIFFE ID."""
        lifetimes = ["--x509-ttl", f"{ttl}s", "--jwt-ttl", f"{ttl}s"] if ttl else []
        return str(self.server.create_entry(path, self.id, selectors, *lifetimes, *flags)["id"])
