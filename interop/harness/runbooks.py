"""A deployment as docs/runbooks.md assumes it, and that page's commands to run on it."""

import json
import os
import re

from harness import manual
from harness.bonafide import Agent, Server, binary
from harness.federation import ENDPOINT, PARTNER, URL, polled
from harness.postgres import Postgres
from harness.sandbox import Process, Sandbox, Word, eventually

DOMAIN = "prod.example"
ADDRESSES = ["127.0.0.1:8081", "127.0.0.1:8082"]


def runbooks() -> dict[str, list[str]]:
    """The blocks of commands under each heading that has any."""
    found = dict[str, list[str]]()
    for block in manual.to_run("docs/runbooks.md"):
        found.setdefault(block.heading, []).append(block.text)
    return found


class Site:
    """`server` is the replica that the commands run on, and `daemons` has the processes that they restart."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.postgres, self.unused = sandbox, Postgres(sandbox), runbooks()
        for name in ("etc/bonafide", "mnt/safe", "mnt/backups"):
            (sandbox.directory / name).mkdir(parents=True)
        self.kek = sandbox.directory / "etc/bonafide/kek"
        shared = {"trust_domain": DOMAIN, "store": self.postgres.url, "kek_file": self.kek, "refresh_hint": "1s"}
        own = {"data_dir": sandbox.directory / "bonafide-server", "listen": ADDRESSES[0], "federation_listen": ENDPOINT}
        settings = shared | own | {"broker_issuer": f"{URL}/broker"}
        config = sandbox.write("etc/bonafide/server.toml", "".join(f'{k} = "{v}"\n' for k, v in settings.items()))
        self.server = Server(sandbox, "--config", config, domain=DOMAIN, name="bonafide-server", listen=ADDRESSES[0])
        self.web, self.receiver = (Agent(self.server, name, address=",".join(ADDRESSES)) for name in ("web-1", "api-1"))
        self.web.register("web", "unix:uid:0")
        self.receiver.register("api", "unix:uid:0")
        role = ("--cloud", "aws", "--role", "arn:aws:iam::123456789012:role/web", "--purpose", "a key to rotate")
        self.server.admin("credentials", "rule", "set", "web", *role, "--id", self.server.id("web"))
        self.daemons = {"server": self.server.process, "agent": self.web.process}

        self.partner = Server(sandbox, domain=PARTNER)
        offer = sandbox.write("first-offer", self.server.admin("federation", "offer"))
        self.partner.admin(
            "federation", "add", "--offer", offer, "--allow", f"spiffe://{DOMAIN}", "--grant", "api:Read"
        )
        polled(self.partner, DOMAIN)
        self.theirs = Agent(self.partner)
        self.theirs.register("api", "unix:uid:0", flags=["--federates-with", DOMAIN])
        self.web_home = sandbox.directory / f"{DOMAIN}-web-1"

    def second_replica(self) -> Server:
        flags = ("--store", self.postgres.url, "--kek-file", self.kek, "--refresh-hint", "1s")
        return Server(self.sandbox, *flags, domain=DOMAIN, name="two", listen=ADDRESSES[1])

    def empty_the_database(self) -> None:
        self.postgres.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")

    def follow(self, heading: str, block: int = 0) -> str:
        """Runs each line in a shell, with this sandbox's paths, and returns all that they print."""
        root, text, printed = self.sandbox.directory, runbooks()[heading][block], ""
        paths: dict[str, Word] = {
            "/var/lib/bonafide-agent": self.web_home,
            "/var/lib/bonafide-ksa": root / "control-2",
            "/var/lib/": f"{root}/",
            "/run/bonafide/agent.sock": self.web.socket,
            "/etc/": f"{root}/etc/",
            "/mnt/": f"{root}/mnt/",
        }
        for theirs, ours in paths.items():
            text = text.replace(f" {theirs}", f" {ours}")
        assert not re.search(rf"[ =](?!{root})/", text), f"a path leads out of the sandbox:\n{text}"
        env = {"PATH": f"{binary().parent}:{os.environ['PATH']}", "BONAFIDE_SERVER": f"unix://{self.server.socket}"}
        for line in text.splitlines():
            if line.startswith("#"):
                env["BONAFIDE_SERVER"] = f"unix://{(self.partner if 'partner' in line else self.server).socket}"
            elif role := re.search(r"bonafide (server|agent) ", line):
                self.daemons[role[1]] = self._start(role[1], line.replace("bonafide ", "exec bonafide ", 1), env)
            else:
                printed += self.sandbox.run("sh", "-c", line, env=env)
        self.unused.pop(heading, None)
        return printed

    def _start(self, role: str, line: str, env: dict[str, str]) -> Process:
        process = self.sandbox.start(role, "bash", "-c", line, env=env)
        if role == "server":
            status = (binary(), "status")
            process.until(lambda: self.sandbox.attempt(*status, env=env).returncode == 0, "the server's start")
        return process

    def token(self, *flags: Word) -> str:
        """One that the node `web` serves, and that a receiver here and one at the partner accept."""

        def accepted() -> str | None:
            fetch = (binary(), "svid", "fetch", "jwt", "--audience", "api", "--socket", self.web.socket, *flags)
            token = self.sandbox.attempt(*fetch).stdout
            return token if token and not any(self.refusals(token)) else None

        return eventually(accepted, "a token that everybody accepts")

    def refusals(self, token: str) -> list[str]:
        validate = (binary(), "svid", "validate", "--audience", "api", "--socket")
        return [self.sandbox.attempt(*validate, at.socket, stdin=token).stderr for at in (self.receiver, self.theirs)]

    def wait_until_refused(self, token: str, reason: str) -> None:
        eventually(lambda: all(reason in refusal for refusal in self.refusals(token)), f"a refusal with {reason!r}")

    def key_versions(self) -> dict[str, list[int]]:
        return {key["purpose"]: key["publicKeyVersions"] for key in self.server.json("rotate", "status")["keys"]}

    def signer(self, name: str) -> Process:
        invite, home = self.server.admin("ksa", "invite", "--cluster", "prod").strip(), self.sandbox.directory / name
        flags = ("--cluster", "prod", "--name", name, "--join", invite, "--data-dir", home, "--socket", home / "socket")
        return self.sandbox.start(name, binary(), "ksa", "signer", *flags)

    def cluster_keys(self) -> set[str]:
        url = f"{URL}/ksa/prod/openid/v1/jwks"
        answer = self.sandbox.attempt("curl", "--silent", "--fail", "--insecure", url).stdout
        return {key["kid"] for key in json.loads(answer)["keys"]} if answer else set()
