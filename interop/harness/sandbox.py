"""One test's directory and processes."""

import itertools
import json
import os
import queue
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from harness import network

T = TypeVar("T")
Word = str | int | Path
Json = dict[str, Any]

# Seconds. Only a failing test waits this long.
PATIENCE = 60


def eventually(probe: Callable[[], T | None], what: str) -> T:
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
        time.sleep(0.05)
    return value


def _environment(extra: Mapping[str, Word] | None) -> dict[str, str]:
    # No proxy, socket or server of the caller's may reach a program under test.
    return {"PATH": os.environ["PATH"]} | {name: str(value) for name, value in (extra or {}).items()}


class Process:
    """A program in the background. Its standard error goes to `log`."""

    def __init__(self, argv: Sequence[Word], log: Path, env: Mapping[str, Word] | None, fds: Sequence[int]) -> None:
        self.log = log
        with log.open("w") as stderr:
            self._child = subprocess.Popen(
                list(map(str, argv)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=_environment(env),
                cwd=log.parent,
                pass_fds=fds,
                start_new_session=True,
                text=True,
            )
        self.pid = self._child.pid
        self._lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._collect, daemon=True).start()

    def _collect(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(None)

    def read(self) -> Json:
        """The next JSON line on standard output."""
        try:
            line = self._lines.get(timeout=PATIENCE)
        except queue.Empty:
            raise AssertionError(f"{self.log.stem} printed nothing for {PATIENCE} s") from None
        assert line is not None, f"{self.log.stem} exited with {self.wait()}"
        return dict(json.loads(line))

    def prompt(self) -> None:
        """Sends an empty line to standard input."""
        print(file=self._child.stdin, flush=True)

    def until(self, probe: Callable[[], T | None], what: str) -> T:
        """Like `eventually`, but fails at once if the program exits."""

        def while_alive() -> T | None:
            assert self._child.poll() is None, f"{self.log.stem} exited with {self.wait()} before {what}"
            return probe()

        return eventually(while_alive, what)

    def is_running(self) -> bool:
        return self._child.poll() is None

    def wait(self) -> int:
        return self._child.wait(PATIENCE)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._child.send_signal(signal.SIGCONT)

    def stop(self) -> int:
        self._child.terminate()
        return self.wait()

    def kill(self) -> None:
        # Once the child is reaped, its number may be someone else's.
        if self._child.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.close()


class Sandbox:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.processes: list[Process] = []
        self._numbers = itertools.count()

    def write(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text)
        return path

    def share(self, program: Path, name: str) -> Path:
        """A copy that every user can run. The original may lie below a private home directory."""
        copy = self.directory / name
        shutil.copyfile(program, copy)
        copy.chmod(0o755)
        return copy

    def start(self, name: str, *argv: Word, env: Mapping[str, Word] | None = None, fds: Sequence[int] = ()) -> Process:
        process = Process(argv, self.directory / f"{name}-{next(self._numbers)}.log", env, fds)
        self.processes.append(process)
        return process

    def attempt(
        self, *argv: Word, env: Mapping[str, Word] | None = None, stdin: str = "", fds: Sequence[int] = ()
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            list(map(str, argv)),
            input=stdin,
            capture_output=True,
            env=_environment(env),
            cwd=self.directory,
            pass_fds=fds,
            timeout=PATIENCE,
            text=True,
        )

    def run(self, *argv: Word, env: Mapping[str, Word] | None = None, stdin: str = "") -> str:
        """The standard output of a command that has to succeed."""
        done = self.attempt(*argv, env=env, stdin=stdin)
        assert done.returncode == 0, (
            f"{shlex.join(done.args)} exited with {done.returncode}\n{done.stdout}{done.stderr}"
        )
        return done.stdout

    def close(self) -> None:
        for process in reversed(self.processes):
            process.kill()
            # libfaketime leaves these behind in a killed program, where a later one with its number would find them.
            for name in ("faketime_shm", "sem.faketime_sem"):
                Path(f"/dev/shm/{name}_{process.pid}").unlink(missing_ok=True)
            # pytest shows this when the test has failed.
            print(f"--- {process.log.name}", *process.log.read_text(errors="replace").splitlines()[-30:], sep="\n")


@contextmanager
def sandboxed() -> Iterator[Sandbox]:
    """A network namespace with no route out, and a directory that other users can enter."""
    # Directly under /tmp, because a Unix socket's path has at most 107 bytes.
    with network.isolated(), tempfile.TemporaryDirectory(prefix="bonafide-", dir="/tmp") as directory:
        sandbox = Sandbox(Path(directory))
        sandbox.directory.chmod(0o755)
        try:
            yield sandbox
        finally:
            sandbox.close()


def as_user(uid: int, gid: int | None = None, groups: Sequence[int] = ()) -> list[Word]:
    """The words to put before a command."""
    supplementary = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid if gid is None else gid}", supplementary]
