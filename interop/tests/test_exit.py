"""How the process ends. glibc's loader says whose destructors it calls."""

import pytest

from harness.bonafide import Server, binary
from harness.sandbox import Sandbox, Word

TRACED, DESTRUCTOR = {"LD_DEBUG": "libs"}, "calling fini"
SERVER = "server --trust-domain a.test --listen 127.0.0.1:0"


@pytest.mark.parametrize(
    ("command", "code", "last_words"),
    [
        ("completions bash", 0, ""),
        (f"{SERVER} --data-dir /dev/null/data", 1, "error: "),
        (f"{SERVER} --data-dir data --rotate-audit-every 0s", 2, "error: --rotate-audit-every is at least 5s"),
    ],
)
def test_a_command_ends_with_its_code_and_runs_no_c_destructor(
    sandbox: Sandbox, command: str, code: int, last_words: str
) -> None:
    assert DESTRUCTOR in sandbox.attempt("true", env=TRACED).stderr
    done = sandbox.attempt(binary(), *command.split(), env=TRACED)
    assert (done.returncode, last_words in done.stderr, DESTRUCTOR in done.stderr) == (code, True, False)
    assert done.stdout.endswith("fi\n") == (code == 0)


def test_nor_does_a_daemon_that_is_stopped(sandbox: Sandbox) -> None:
    process = Server(sandbox, env=TRACED).process
    assert process.stop() == 0
    log = process.log.read_text()
    assert ("calling init" in log, DESTRUCTOR in log) == (True, False)


@pytest.mark.parametrize("command", ["completions bash", "manual", "bundle show", "status --output json"])
def test_output_that_cannot_be_written_is_a_failure(server: Server, command: str) -> None:
    full: list[Word] = ["sh", "-c", 'exec "$@" > /dev/full', "sh", binary(), *command.split()]
    done = server.sandbox.attempt(*full, env={"BONAFIDE_SERVER": f"unix://{server.socket}"})
    assert (done.returncode, "No space left on device" in done.stderr) == (1, True)
