"""The systemd units in deploy/."""

import hashlib
from pathlib import Path

import pytest

from harness.bonafide import binary
from harness.clients import Client
from harness.host import Host
from harness.peers import CHECKOUT, peer
from harness.sandbox import Sandbox, as_user

pytestmark = pytest.mark.slow("it installs systemd")

ROLES = ("server", "agent", "proxy", "ksa")
PROXY = """socket = "unix:///run/bonafide/agent.sock"
decision_log = "/run/bonafide-proxy/decisions"
outbound = [{ listen = "127.0.0.1:9000", upstream = "127.0.0.1:1", server_id = "spiffe://a.test/a", uids = [0] }]
"""


def unit_text(name: str) -> str:
    return (CHECKOUT / "deploy/systemd" / name).read_text().replace("/usr/local/bin/bonafide", "/var/lib/bonafide")


@pytest.mark.parametrize(("role", "most_exposure"), [("server", 15), ("agent", 35), ("proxy", 20), ("ksa", 20)])
def test_systemd_accepts_the_unit_and_finds_it_hardened(sandbox: Sandbox, role: str, most_exposure: int) -> None:
    name, analyze = f"bonafide-{role}.service", peer("systemd") / "systemd-analyze"
    unit = sandbox.write(name, unit_text(name).replace("/var/lib/bonafide ", f"{binary()} "))
    env = {"SYSTEMD_UNIT_PATH": f"{sandbox.directory}:{peer('systemd').parent}/lib/systemd/system"}
    verified = sandbox.attempt(analyze, "verify", "--man=no", unit, env=env)
    assert (verified.returncode, [line for line in verified.stderr.splitlines() if name in line]) == (0, [])
    # In tenths, of 10.
    print(sandbox.run(analyze, "security", "--offline=true", f"--threshold={most_exposure}", unit, env=env)[-120:])


def test_the_roles_work_within_their_units(sandbox: Sandbox) -> None:
    """Under root's own user manager, which applies all but DynamicUser. The host's /run and /var/lib are its own."""
    units = sandbox.directory / "units"
    units.mkdir()
    (units / "default.target").write_text("[Unit]\n")
    (units / "basic.target").write_text("[Unit]\n")
    for name in (f"bonafide-{role}.service" for role in ROLES):
        text = unit_text(name).replace("/etc/bonafide/", "/run/").replace("DynamicUser=yes", "")
        (units / name).write_text(text.replace("User=bonafide-proxy", "User=daemon"))

    with Host(sandbox, peer("systemd")) as host:
        # It reads these units only, and runs no generator.
        host.env |= {"SYSTEMD_UNIT_PATH": units, "SYSTEMD_GENERATOR_PATH": "/run/none", "XDG_RUNTIME_DIR": "/run"}
        host.env |= {"SYSTEMD_ENVIRONMENT_GENERATOR_PATH": "/run/none", "HOME": "/run", "XDG_CONFIG_HOME": "/var/lib"}
        host.env |= {"SYSTEMD_LOG_TARGET": "console", "BONAFIDE_SERVER": "unix:///var/lib/bonafide-server/admin.sock"}
        host.run("cp", binary(), "/var/lib/bonafide")
        host.run("mkdir", "-p", "/run/systemd/system")
        host.run("cp", sandbox.write("server.toml", 'trust_domain = "a.test"'), sandbox.write("agent.toml", ""), "/run")
        manager = host.start("systemd", *host.in_cgroup("manager"), "systemd", "--user")
        manager.until(lambda: host.succeeds("systemctl", "--user", "start", "bonafide-server"), "the manager")
        manager.until(lambda: host.succeeds(binary(), "status"), "the server")

        node, workload = "spiffe://a.test/node", "spiffe://a.test/workload"
        invite = host.run(binary(), "node", "invite", "--id", node, "--address", "127.0.0.1:8081")
        host.run("cp", sandbox.write("agent.env", f"BONAFIDE_JOIN={invite}"), "/run")
        host.run("systemctl", "--user", "start", "bonafide-agent")
        client = Client.shared(sandbox, Path("/run/bonafide/agent.sock"))
        digest = hashlib.sha256(Path(str(client.command[0])).read_bytes()).hexdigest()
        selectors = ["--selector", "unix:user:nobody", f"unix:sha256:{digest}"]
        host.run(binary(), "entry", "create", "--id", workload, "--parent", node, *selectors)
        manager.until(lambda: host.succeeds("test", "-S", client.socket), "the agent")
        client.under([*host.inside, *as_user(65534)]).wait_for(workload)

        host.run(binary(), "entry", "create", "--id", f"{workload}/proxy", "--parent", node, "--selector", "unix:uid:1")
        host.run("cp", sandbox.write("proxy.toml", PROXY), "/run")
        host.run("systemctl", "--user", "start", "bonafide-proxy")
        # Only a caller whom the proxy could tell from other users gets an answer.
        call = ["curl", "--silent", "--include", "http://127.0.0.1:9000"]
        manager.until(lambda: "upstream_unreachable" in sandbox.attempt(*call).stdout, "the proxy")

        signers = host.run(binary(), "ksa", "invite", "--cluster", "prod", "--address", "127.0.0.1:8081")
        host.run("cp", sandbox.write("ksa.env", f"BONAFIDE_JOIN={signers}"), "/run")
        host.run("cp", sandbox.write("ksa.toml", 'cluster = "prod"\nname = "control-1"'), "/run")
        host.run("systemctl", "--user", "start", "bonafide-ksa")
        manager.until(lambda: "control-1" in host.run(binary(), "ksa", "signers", "--cluster", "prod"), "the signer")
        host.run("systemctl", "--user", "stop", "bonafide-ksa")
        assert host.succeeds("test", "-d", "/run/bonafide-ksa")
        host.run("systemctl", "--user", "start", "bonafide-ksa")
        manager.until(lambda: host.succeeds("test", "-S", "/run/bonafide-ksa/signer.sock"), "the signer's socket")

        for role in ROLES:
            pid = host.run("systemctl", "--user", "show", "--property=MainPID", "--value", f"bonafide-{role}")
            assert "Seccomp:\t2" in host.run("cat", f"/proc/{pid}/status")
            assert host.run("findmnt", "--task", pid, "--noheadings", "--output=OPTIONS", "/").startswith("ro,")
