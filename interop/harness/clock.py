"""A wall clock that a test can move, through libfaketime, and a suspend of one process."""

import os
import signal
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness import shims
from harness.peers import peer
from harness.sandbox import Process, Sandbox, Word


class FakeClock:
    """A program reads it if it is started with `env`."""

    def __init__(self, sandbox: Sandbox, name: str, seconds: int = 0) -> None:
        self._file = sandbox.directory / f"{name}.clock"
        self.set(seconds)
        self.env: dict[str, Word] = {
            "LD_PRELOAD": peer("faketime") / "libfaketimeMT.so.1",
            "FAKETIME_TIMESTAMP_FILE": self._file,
            "FAKETIME_NO_CACHE": 1,
            # Timed waits hang without this.
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
        }

    def set(self, seconds: int) -> None:
        """Puts it this far ahead of the true time."""
        whole = self._file.with_suffix(".next")
        whole.write_text(f"{seconds:+}\n")
        whole.replace(self._file)


class Suspend:
    """For a program that is started with `env`, only CLOCK_BOOTTIME counts the time that it is suspended."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._file = sandbox.directory / "slept"
        self._file.write_bytes(bytes(8))
        self.env: dict[str, Word] = {"LD_PRELOAD": shims.compiled(sandbox, "suspend"), "SLEPT_FILE": self._file}

    @contextmanager
    def of(self, process: Process, seconds: int) -> Iterator[None]:
        os.kill(process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        yield
        time.sleep(seconds)
        with self._file.open("r+b") as mapped:
            mapped.write(struct.pack("q", seconds * 10**9))
        os.kill(process.pid, signal.SIGCONT)


def running_at(speed: float) -> dict[str, Word]:
    """For a program whose timers are to run this many times as fast."""
    return {"LD_PRELOAD": peer("faketime") / "libfaketimeMT.so.1", "FAKETIME": f"+0 x{speed}"}
