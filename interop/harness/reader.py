"""Types a page's commands into a terminal, as its reader would. interop/README.md has the convention."""

import re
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


class Terminal:
    """A shell on a machine with its own /etc, /run, /var/lib and the like, so that commands need no other paths."""

    def __init__(self, sandbox: Sandbox, host_names: set[str]) -> None:
        self.sandbox, self.home = sandbox, sandbox.directory / "home"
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
        self._env = {"BASH_ENV": sandbox.write("shell-start", f"unset BASH_ENV\nset -a\n. {self._state}\n")}

    def attempt(self, line: str) -> subprocess.CompletedProcess[str]:
        """Variables, functions and the working directory last from one line to the next. A question gets a yes."""
        keep = f"trap '{{ export -p; declare -f; echo cd ${{PWD@Q}}; }} > {self._state}' EXIT"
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

    def _type(self, line: str) -> str:
        flat = line.replace("\\\n", " ")
        if DAEMON.search(flat) or LASTING.search(flat):
            return self._open_another(line.removesuffix("&"), is_daemon=bool(DAEMON.search(flat)))
        deadline = time.monotonic() + PATIENCE
        while (done := self.attempt(line)).returncode and READING.search(flat) and time.monotonic() < deadline:
            time.sleep(0.2)
        print(f"$ {line}\n{done.stdout}{done.stderr}", end="")
        assert done.returncode == 0, f"exit code {done.returncode} from: {line}\n{done.stdout}{done.stderr}"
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
        """Ends the commands with these words that have kept their terminals."""
        lines = [line for line in self.lasting if words in line]
        assert lines, f"nothing with {words!r} is running"
        for line in lines:
            self.lasting.pop(line).stop()

    def write(self, path: str, text: str) -> None:
        file = self.root / str(self.home / path).lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def add_to_path(self, directory: Path) -> None:
        self.sh(f"PATH={directory}:$PATH")

    def domain(self, name: str = "prod.example", *flags: str, node: str = "node/web-1") -> None:
        """What most pages assume: a server, a node without entries, and the two variables that lead to them."""
        self.sh(
            f"bonafide server --trust-domain {name} --data-dir /var/lib/bonafide-server {' '.join(flags)}",
            "export BONAFIDE_SERVER=unix:///var/lib/bonafide-server/admin.sock",
            f"BONAFIDE_JOIN=$(bonafide node invite --id spiffe://{name}/{node}) "
            "bonafide agent --data-dir /var/lib/bonafide-agent --socket /run/bonafide/agent.sock",
            "export SPIFFE_ENDPOINT_SOCKET=unix:///run/bonafide/agent.sock",
        )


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
        if line.startswith("#"):
            return ""
        if command.shown is None:
            return self.sh(line)
        expected = ".*".join(re.escape(part) for part in " ".join(command.shown.split()).split("…"))
        printed = self.attempt(line) if command.shown.startswith("error: ") else None
        output = printed.stdout + printed.stderr if printed else self.sh(line)
        assert re.fullmatch(expected, " ".join(output.split())), (
            f"{self.page} shows another output for: {line}\n{output}"
        )
        return output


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
