"""Who gets an identity, with real users, groups and namespaces."""

import base64
import grp
import hashlib
import json
import pwd
import shutil
import socket
import ssl
import sys
import time
from pathlib import Path

import pytest

from harness import pki
from harness.bonafide import Agent, Daemon, Server, binary
from harness.clients import PERMISSION_DENIED, UNAVAILABLE, Client, ids
from harness.evidence import present
from harness.host import Host
from harness.sandbox import Process, Sandbox, Word, as_user, eventually

# Accounts that every Linux system has.
ALICE, BOB = pwd.getpwnam("daemon"), pwd.getpwnam("nobody")
STAFF, GUESTS = grp.getgrnam("tty"), grp.getgrnam("disk")


@pytest.fixture
def client(sandbox: Sandbox, agent: Agent) -> Client:
    return Client.shared(sandbox, agent.socket)


def assert_denied(client: Client) -> None:
    for command in (["x509"], ["jwt", "reports"]):
        assert client.attempt(*command).get("status") == PERMISSION_DENIED


def test_another_uid_is_denied_until_it_has_an_entry(agent: Agent, client: Client) -> None:
    root_id = agent.register("root", "unix:uid:0")
    client.wait_for(root_id)
    bob = client.under(as_user(BOB.pw_uid))
    assert_denied(bob)

    bob_id = agent.register("bob", f"unix:uid:{BOB.pw_uid}")
    assert ids(bob.wait_for(bob_id)) == [bob_id]
    assert bob.call("jwt", "reports")["id"] == bob_id
    assert ids(client.call("x509")) == [root_id]


# Each stranger has the right number in the wrong place.
USER = as_user(ALICE.pw_uid, BOB.pw_uid), as_user(BOB.pw_uid, ALICE.pw_uid, [ALICE.pw_uid])
GROUP = as_user(BOB.pw_uid, STAFF.gr_gid), as_user(STAFF.gr_gid, GUESTS.gr_gid, [STAFF.gr_gid])
SUPPLEMENTARY = (
    as_user(BOB.pw_uid, BOB.pw_gid, [GUESTS.gr_gid, STAFF.gr_gid]),
    as_user(STAFF.gr_gid, STAFF.gr_gid, [GUESTS.gr_gid]),
)
CREDENTIALS = {
    "uid": (ALICE.pw_uid, *USER),
    "user": (ALICE.pw_name, *USER),
    "gid": (STAFF.gr_gid, *GROUP),
    "group": (STAFF.gr_name, *GROUP),
    "supplementary_gid": (STAFF.gr_gid, *SUPPLEMENTARY),
    "supplementary_group": (STAFF.gr_name, *SUPPLEMENTARY),
}


@pytest.mark.parametrize("kind", CREDENTIALS)
def test_a_credential_selector_matches_and_refuses(agent: Agent, client: Client, kind: str) -> None:
    value, owner, stranger = CREDENTIALS[kind]
    client.under(owner).wait_for(agent.register("web", f"unix:{kind}:{value}"))
    assert_denied(client.under(stranger))


def test_the_path_selector_matches_and_refuses(sandbox: Sandbox, agent: Agent, client: Client) -> None:
    bob = as_user(BOB.pw_uid)
    client.under(bob).wait_for(agent.register("web", f"unix:path:{client.command[0]}"))
    assert_denied(Client.shared(sandbox, agent.socket, "client2").under(bob))


def test_the_sha256_selector_matches_and_refuses(sandbox: Sandbox, agent: Agent, client: Client) -> None:
    bob, program = as_user(BOB.pw_uid), Path(str(client.command[0]))
    spiffe_id = agent.register("web", f"unix:sha256:{hashlib.sha256(program.read_bytes()).hexdigest()}")
    client.under(bob).wait_for(spiffe_id)
    assert ids(Client.shared(sandbox, agent.socket, "copy").under(bob).call("x509")) == [spiffe_id]

    # The same path and inode, so a remembered hash would still match.
    with program.open("r+b") as changed:
        changed.seek(-1, 2)
        last = changed.read(1)[0]
        changed.seek(-1, 2)
        changed.write(bytes([last ^ 1]))
    assert_denied(client.under(bob))


def test_an_entry_needs_all_of_its_selectors(agent: Agent, client: Client) -> None:
    spiffe_id = agent.register("web", f"unix:uid:{BOB.pw_uid}", f"unix:gid:{STAFF.gr_gid}")
    client.under(as_user(BOB.pw_uid, STAFF.gr_gid)).wait_for(spiffe_id)
    assert_denied(client.under(as_user(BOB.pw_uid, GUESTS.gr_gid)))
    assert_denied(client.under(as_user(ALICE.pw_uid, STAFF.gr_gid)))


def test_another_user_cannot_open_the_admin_socket(sandbox: Sandbox, server: Server) -> None:
    command: list[Word] = [sandbox.share(binary(), "bonafide"), "entry", "list", "--server", f"unix://{server.socket}"]
    sandbox.run(*command)
    refused = sandbox.attempt(*as_user(BOB.pw_uid), *command)
    assert refused.returncode == 1
    assert "permission denied" in refused.stderr.lower()


def test_another_user_cannot_call_explain(sandbox: Sandbox, agent: Agent, client: Client) -> None:
    bob = as_user(BOB.pw_uid)
    client.under(bob).wait_for(agent.register("bob", f"unix:uid:{BOB.pw_uid}"))
    own_process = sandbox.start("cat", *bob, "cat")
    program, env = sandbox.share(binary(), "bonafide"), {"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"}

    assert f"unix:uid:{BOB.pw_uid}" in sandbox.run(program, "explain", "--pid", own_process.pid, env=env)
    refused = sandbox.attempt(*bob, program, "explain", "--pid", own_process.pid, env=env)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "root" in refused.stderr


def test_a_caller_from_an_invisible_pid_namespace_fails_alone(sandbox: Sandbox, server: Server) -> None:
    agent = Agent(server, wrapper=["unshare", "--pid", "--mount-proc", "--kill-child"])
    namespaces = f"/proc/{agent.process.pid}/ns"
    outside = Client.of("go", sandbox, agent.socket)
    inside = outside.under(["nsenter", f"--pid={namespaces}/pid_for_children"])
    first = agent.register("first", "unix:uid:0")
    inside.wait_for(first)
    stream = inside.start("watch")
    assert ids(stream.read()) == [first]

    for command in (["x509"], ["jwt", "reports"]):
        assert "status" in outside.attempt(*command)

    second = agent.register("second", "unix:uid:0")
    assert ids(stream.read()) == [first, second]
    assert ids(inside.call("x509")) == [first, second]


def test_a_caller_from_a_nested_pid_namespace_is_attested(agent: Agent, client: Client) -> None:
    container = client.under(as_user(BOB.pw_uid)).under(["unshare", "--pid", "--mount-proc", "--kill-child"])
    container.wait_for(agent.register("web", f"unix:uid:{BOB.pw_uid}", f"unix:path:{client.command[0]}"))


# Python is loaded before it drops root, since its files may be root's alone.
CONNECTOR = """
import os, socket, sys
fd, path, uid, *next_program = sys.argv[1:]
os.setuid(int(uid))
connection = socket.socket(fileno=int(fd))
connection.connect(path)
# The agent accepts in order and never speaks first, so an answer on a later connection shows that it has this one.
later = socket.socket(socket.AF_UNIX)
later.connect(path)
later.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n")
later.recv(1)
print("{}", flush=True)
if next_program:
    os.execv(next_program[0], next_program)
sys.stdin.read()
"""


def connect_as(agent: Agent, shared: socket.socket, uid: int, *next_program: Word) -> Process:
    """A process of `uid` that has connected `shared` to the agent and seen it accepted. It then waits, or execs."""
    fd = shared.fileno()
    argv: list[Word] = [sys.executable, "-c", CONNECTOR, fd, agent.socket, uid, *next_program]
    env: dict[str, Word] = {"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}", "CONNECTED_FD": fd}
    connector = agent.sandbox.start("connector", *argv, env=env, fds=[fd])
    connector.read()
    return connector


@pytest.mark.parametrize("giver", ["alive", "gone"])
def test_a_handed_socket_gains_its_receiver_nothing(agent: Agent, client: Client, giver: str) -> None:
    alice_id = agent.register("alice", f"unix:uid:{ALICE.pw_uid}")
    bob = client.under(as_user(BOB.pw_uid))
    bob.wait_for(agent.register("bob", f"unix:uid:{BOB.pw_uid}"))
    with socket.socket(socket.AF_UNIX) as kept:
        assert ids(connect_as(agent, kept, ALICE.pw_uid, *client.command, "x509").read()) == [alice_id]

    for command in (["x509"], ["jwt", "reports"]):
        with socket.socket(socket.AF_UNIX) as handed:
            alice = connect_as(agent, handed, ALICE.pw_uid)
            if giver == "gone":
                alice.stop()
            assert bob.attempt(*command, connected_fd=handed.fileno()).get("status") == UNAVAILABLE


# While the agent is stopped, one user connects and exits, and another's client gets that socket and that PID.
PID_REUSER = """
import os, signal, socket, struct, subprocess, sys, time
from pathlib import Path
path, first, second, *client = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as probe:
    probe.connect(path)
    agent = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
os.kill(agent, signal.SIGSTOP)
while not all("(stopped)" in status.read_text() for status in Path(f"/proc/{agent}/task").glob("*/status")):
    time.sleep(0.01)
shared = socket.socket(socket.AF_UNIX)
if not (pid := os.fork()):
    os.setuid(int(first))
    shared.connect(path)
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
env = {"SPIFFE_ENDPOINT_SOCKET": f"unix://{path}", "CONNECTED_FD": str(shared.fileno())}
successor = subprocess.Popen([*client, "x509"], env=env, pass_fds=[shared.fileno()], user=int(second))
os.kill(agent, signal.SIGCONT)
assert successor.pid == pid
successor.wait()
"""


def test_a_reused_pid_gains_nothing(sandbox: Sandbox, server: Server) -> None:
    # It takes Linux 6.5, whose sockets pin the process that connected.
    with Host(sandbox) as host:
        agent = Agent(server, wrapper=host.inside)
        client = Client.shared(sandbox, agent.socket)
        for user in (ALICE, BOB):
            spiffe_id = agent.register(user.pw_name, f"unix:uid:{user.pw_uid}")
            client.under(as_user(user.pw_uid)).under(host.inside).wait_for(spiffe_id)
        answer = host.run(sys.executable, "-c", PID_REUSER, agent.socket, ALICE.pw_uid, BOB.pw_uid, *client.command)
        assert json.loads(answer).get("status") == UNAVAILABLE


def test_a_connection_gains_nothing_when_its_process_runs_another_program(agent: Agent, client: Client) -> None:
    client.under(as_user(BOB.pw_uid)).wait_for(agent.register("web", f"unix:path:{client.command[0]}"))
    with socket.socket(socket.AF_UNIX) as kept:
        answer = connect_as(agent, kept, BOB.pw_uid, *client.command, "x509").read()
    assert answer.get("status") in (PERMISSION_DENIED, UNAVAILABLE)


def test_the_hash_is_of_the_running_image_whatever_its_name_and_its_file_become(sandbox: Sandbox, agent: Agent) -> None:
    program = sandbox.share(Path(str(shutil.which("sleep"))), "a) R 1 (b")
    running = f"unix:sha256:{hashlib.sha256(program.read_bytes()).hexdigest()}"
    process = sandbox.start("sleeper", "bash", "-c", 'exec -a sleep "$0" infinity', program)
    process.until(lambda: Path(f"/proc/{process.pid}/exe").resolve() == program, "its exec")
    sandbox.write("another", "another program").replace(program)

    explain: list[Word] = [binary(), "explain", "--socket", agent.socket, "--pid", process.pid, "--output", "json"]
    assert {running, "unix:uid:0"} <= set(json.loads(sandbox.run(*explain))["selectors"])
    process.kill()


def test_failed_attestations_leave_no_descriptor_open(sandbox: Sandbox, server: Server) -> None:
    agent = Agent(server, flags=["--max-hashed-mib", "0"])
    client = Client.shared(sandbox, agent.socket)
    agent.register("hashed", "unix:uid:0", f"unix:sha256:{'0' * 64}")
    eventually(lambda: client.attempt("x509").get("status") == UNAVAILABLE, "the entry")

    def descriptors() -> int:
        return len(list(Path(f"/proc/{agent.process.pid}/fd").iterdir()))

    before = descriptors()
    for _ in range(10):
        assert "--max-hashed-mib" in client.attempt("x509")["error"]
        assert_denied(client.under(as_user(BOB.pw_uid)))
    eventually(lambda: descriptors() <= before, "the descriptors to close")


def test_no_key_file_is_open_to_others_under_a_lax_umask(sandbox: Sandbox, server: Server) -> None:
    lax = ["sh", "-c", 'umask 0; exec "$@"', "sh"]
    agent, written = Agent(server, wrapper=lax), sandbox.directory / "written"
    Client.of("go", sandbox, agent.socket).wait_for(agent.register("web", "unix:uid:0"))
    sandbox.run(*lax, binary(), "svid", "fetch", "x509", "--socket", agent.socket, "--write", written)
    other = sandbox.directory / "other"
    Daemon(sandbox, "server", "--trust-domain", "b.test", "--listen", "127.0.0.1:0", "--data-dir", other, wrapper=lax)

    paths = [path for top in (sandbox.directory / "a.test-node", written, other) for path in (top, *top.rglob("*"))]
    assert {"node.json", "key.pem", "kek", "bonafide.sqlite"} <= {path.name for path in paths}
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


@pytest.mark.slow("it waits out a challenge's 30 seconds")
def test_a_challenge_that_is_not_answered_runs_out(sandbox: Sandbox) -> None:
    root = pki.issue(sandbox, "root", "p256")
    leaf = ssl.PEM_cert_to_DER_cert(pki.issue(sandbox, "host", "p256", root)[0].read_text())
    payload = json.dumps({"certificates": [base64.b64encode(leaf).decode()]}).encode()
    server, began = Server(sandbox, "--x509pop-ca", root[0]), time.monotonic()
    [refusal] = present(server, "x509pop", payload, silence=50)
    assert "did not go on in time" in refusal
    assert 30 <= time.monotonic() - began < 38
