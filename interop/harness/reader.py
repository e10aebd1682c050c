"""Types a page's commands into a terminal, as its reader would. interop/README.md has the convention."""

import json
import re
import shlex
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import manual
from harness.bonafide import binary
from harness.manual import Command
from harness.peers import CHECKOUT
from harness.sandbox import PATIENCE, Process, Sandbox, Word

# Commands that keep their terminal. The reader opens another once a daemon is ready, or another program has spoken.
DAEMON = re.compile(r"^(?:\w+=(?:\$\(.*?\)|\S*) )*bonafide (?:dev|server|agent|proxy|ksa signer)\b(?!.* --check)")
LASTING = re.compile(r"^(?:bonafide console|bonafide .* --follow|envoy)\b|daemon off;|&$")
# What only reads may be typed again, since the last change can still be on its way to the agent.
READING = re.compile(r"bonafide svid |--server https|^(?:grp)?curl ")

_DATA = "/var/lib/bonafide-server"
_MACHINE = """
for directory in /run /var/lib /var/log /dev/shm /mnt /srv /opt; do mount -t tmpfs -o mode=755 tmpfs $directory; done
chmod 1777 /dev/shm
mkdir -p /run/etc/upper /run/etc/work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc
mkdir -p /etc/bonafide
hostname localhost
echo "127.0.0.1 localhost $*" > /etc/hosts
echo {}
exec sleep infinity
"""


def _is_as_shown(done: subprocess.CompletedProcess[str], shown: str | None) -> bool:
    if shown is None:
        return done.returncode == 0
    pattern = ".*".join(re.escape(part.strip()) for part in " ".join(shown.split()).split("…"))
    matches = re.fullmatch(pattern, " ".join((done.stdout + done.stderr).split()))
    return bool(matches) and bool(done.returncode) == shown.startswith("error: ")


class Terminal:
    """A shell on a machine with its own /etc, /run, /var/lib and the like, so that commands need no other paths."""

    def __init__(self, sandbox: Sandbox, host_names: set[str]) -> None:
        self.sandbox, self.home = sandbox, sandbox.directory / "home"
        self.trust_domain = "prod.example"
        self.lasting: dict[str, Process] = {}
        for name in ("examples", "deploy"):
            shutil.copytree(CHECKOUT / name, self.home / name)
        flags = ("--mount", "--propagation=private", "--uts")
        holder = sandbox.start("machine", "unshare", *flags, "sh", "-ec", _MACHINE, "sh", *host_names)
        holder.read()
        # The words to put before a command that is to run on it.
        self.inside: list[Word] = ["nsenter", "--target", holder.pid, "--mount", "--uts"]
        self.root = Path(f"/proc/{holder.pid}/root")
        start = f"cd {self.home}\nexport HOME=$PWD TMPDIR={sandbox.directory} PATH={binary().parent}:$PATH\n"
        self._state = sandbox.write("shell-state", start)
        self._env = {"BASH_ENV": sandbox.write("shell-start", f"unset BASH_ENV\n. {self._state}\nset -a\n")}

    def attempt(self, line: str) -> subprocess.CompletedProcess[str]:
        """Variables, functions and the working directory last from one line to the next. A question gets a yes."""
        # `set -a` exports functions too, and one can be too long for an environment.
        state = "export -p; export -nf $(compgen -A function); declare -f; echo cd ${PWD@Q}"
        keep = f"trap {shlex.quote(f'{{ {state}; }} > {self._state}')} EXIT"
        # Unlike the sandbox's own deadline, this one also ends the shell's children.
        argv = (
            *self.inside,
            "timeout",
            "--signal=KILL",
            PATIENCE - 5,
            "bash",
            "-e",
            "-o",
            "pipefail",
            "-c",
            f"{keep}\n{line}",
        )
        return self.sandbox.attempt(*argv, env=self._env, stdin="y\n")

    def sh(self, *lines: str) -> str:
        """Types each line, which has to succeed, and returns all that they print."""
        return "".join(map(self._type, lines))

    def _type(self, line: str, shown: str | None = None) -> str:
        flat = line.replace("\\\n", " ")
        if DAEMON.search(flat) or LASTING.search(flat):
            return self._open_another(line.removesuffix("&"), is_daemon=bool(DAEMON.search(flat)))
        deadline = time.monotonic() + PATIENCE
        while not _is_as_shown(done := self.attempt(line), shown):
            complaint = f"$ {line}\n{done.stdout}{done.stderr}(exit code {done.returncode}; the page shows {shown!r})"
            assert READING.search(flat), complaint
            assert time.monotonic() < deadline, complaint
            time.sleep(0.1)
        print(f"$ {line}\n{done.stdout}{done.stderr}", end="")
        return done.stdout + done.stderr

    def _open_another(self, line: str, is_daemon: bool) -> str:
        print(f"$ {line} &")
        process = self.sandbox.start("terminal", *self.inside, "bash", "-c", f"exec >&2; {line}", env=self._env)
        self.lasting[line] = process

        def is_ready() -> bool:
            found = re.search(r"serving /live.*?(\d+\.\d+\.\d+\.\d+:\d+)\D", process.log.read_text())
            return found is not None and self.sandbox.attempt("curl", "-qsf", f"{found[1]}/ready").returncode == 0

        if is_daemon:
            process.until(is_ready, f"/ready of: {line}")
        elif line.startswith(("bonafide console", "envoy")):
            process.until(process.log.read_text, f"output of: {line}")
        return process.log.read_text()

    def stop(self, words: str) -> None:
        """Ends the commands with these words that have kept their terminals, the newest first."""
        lines = [line for line in self.lasting if words in line]
        assert lines, f"nothing with {words!r} is running"
        for line in reversed(lines):
            self.lasting.pop(line).stop()

    def write(self, path: str, text: str) -> None:
        file = self.root / str(self.home / path).lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def add_to_path(self, directory: Path) -> None:
        self.sh(f"PATH={directory}:$PATH")

    def write_kubeconfig(self, path: str) -> None:
        """Of an API server that is down."""
        cluster = {"name": "it", "cluster": {"server": "https://127.0.0.1:6443"}}
        context = {"name": "it", "context": {"cluster": "it", "user": "it"}}
        users = [{"name": "it", "user": {"token": "unused"}}]
        self.write(
            path, json.dumps({"clusters": [cluster], "contexts": [context], "users": users, "current-context": "it"})
        )

    def configure_server(self) -> None:
        """For a page that starts the server itself, with server.toml."""
        self.write("server.toml", f'trust_domain = "{self.trust_domain}"\ndata_dir = "{_DATA}"\n')
        self.sh(f"export BONAFIDE_SERVER=unix://{_DATA}/admin.sock")

    def server(self, trust_domain: str = "prod.example", *flags: str) -> None:
        self.trust_domain = trust_domain
        self.sh(f"bonafide server --trust-domain {trust_domain} --data-dir {_DATA} {' '.join(flags)}")
        self.sh(f"export BONAFIDE_SERVER=unix://{_DATA}/admin.sock")

    def node(self, alias: str = "node/web-1") -> None:
        self.sh(
            f"BONAFIDE_JOIN=$(bonafide node invite --id spiffe://{self.trust_domain}/{alias}) "
            "bonafide agent --data-dir /var/lib/bonafide-agent --socket /run/bonafide/agent.sock",
            "export SPIFFE_ENDPOINT_SOCKET=unix:///run/bonafide/agent.sock",
        )

    def domain(self, name: str = "prod.example", *flags: str, node: str = "node/web-1") -> None:
        """What most pages assume: a server, a node without entries, and the two variables that lead to them."""
        self.server(name, *flags)
        self.node(node)

    def entry(self, path: str, *flags: str, node: str = "node/web-1") -> None:
        """An identity for the reader's own user."""
        names = f"--id spiffe://{self.trust_domain}/{path} --parent spiffe://{self.trust_domain}/{node}"
        self.sh(f"bonafide entry create {names} --selector unix:uid:0 {' '.join(flags)}")


class Reader(Terminal):
    """Goes through one page from top to bottom. `sh` is for what the page leaves to its reader."""

    def __init__(self, sandbox: Sandbox, page: str) -> None:
        text = (CHECKOUT / page).read_text()
        super().__init__(sandbox, set(re.findall(r"\b[a-z][a-z0-9.-]*\.(?:example|internal|partner)\b", text)))
        self.page = page
        self._ahead = deque(command for block in manual.to_run(page) for command in block.commands())
        self._values: dict[str, str] = {}

    def fill(self, placeholder: str, value: Word) -> None:
        """Gives a word in capitals, such as INVITE, its value in the commands ahead."""
        assert placeholder.isupper(), "a page's commands run as written"
        self._values[placeholder] = str(value).strip()

    def listing(self, words: str) -> str:
        """The page's first block with these words that holds no commands."""
        listings = (block.text for block in manual.blocks(self.page) if block.language not in manual.SHELLS)
        return next(text for text in listings if words in text)

    def check_tables(self, role: str, words: str) -> None:
        """The daemon reads each TOML block with these words, and stops only for want of its required options."""
        tables = [block.text for block in manual.blocks(self.page) if block.language == "toml" and words in block.text]
        assert tables, f"{self.page} has no {words!r}"
        for text in tables:
            self.write("excerpt.toml", text)
            complaint = self.attempt(f"bonafide {role} --config excerpt.toml").stderr
            assert re.search("error: .*--(trust-domain|data-dir)", complaint), f"{text}{complaint}"

    def until(self, words: str) -> str:
        """Goes up to the next command or comment with these words, and returns all that was printed on the way."""
        assert any(words in command.text for command in self._ahead), f"{self.page} has no {words!r} ahead"
        printed = ""
        while words not in self._ahead[0].text:
            printed += self._follow(self._ahead.popleft())
        return printed

    def through(self, words: str) -> str:
        """Goes one further than `until`, and returns what that command printed."""
        self.until(words)
        return self._follow(self._ahead.popleft())

    def finish(self) -> str:
        printed = "".join(self._follow(self._ahead.popleft()) for _ in range(len(self._ahead)))
        for line, process in self.lasting.items():
            assert process.is_running(), f"exit code {process.wait()} from: {line}"
        return printed

    def _follow(self, command: Command) -> str:
        line = command.text
        for placeholder, value in self._values.items():
            line = re.sub(rf"(?<![\w$-]){re.escape(placeholder)}(?![\w-])", value, line)
        return "" if line.startswith("#") else self._type(line, command.shown)


@dataclass(frozen=True)
class Guide:
    follow: Callable[[Reader], None] = Reader.domain
    slow: str | None = None


GUIDES: dict[str, Guide] = {}


def follows(page: str, slow: str | None = None) -> Callable[[Callable[[Reader], None]], None]:
    """Registers a page's set-up and checks. The commands that the function leaves are run after it."""

    def register(follow: Callable[[Reader], None]) -> None:
        assert page not in GUIDES
        GUIDES[page] = Guide(follow, slow)

    return register
