"""The .deb, under the real dpkg, on a throw-away copy of this machine that has no checkout."""

import json
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.bonafide import binary
from harness.host import Host
from harness.peers import CHECKOUT
from harness.receiver import AUDIENCE, EXAMPLES, REPORT, Caller, service
from harness.sandbox import Process, Sandbox

UNITS = [f"bonafide-{role}.service" for role in ("server", "ksa", "agent", "proxy")]
# Every change lands on the host's own tmpfs. Container images leave out documents and forbid starting services.
THROW_AWAY = """
cd /opt; mkdir upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
for path in run tmp "$1"; do mkdir -p "root/$path"; mount -t tmpfs tmpfs "root/$path"; done
mount -t proc proc root/proc
mount --rbind /dev root/dev
rm -f root/etc/dpkg/dpkg.cfg.d/* root/usr/sbin/policy-rc.d root/var/lib/man-db/auto-update
cp "$2" root/tmp/bonafide.deb
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    build = ["env", "DPKG_DEB_COMPRESSOR_TYPE=none", f"{CHECKOUT}/deploy/deb/build", f"{binary()}", "out"]
    path = Path(subprocess.check_output(build, cwd=tmp_path_factory.mktemp("deb"), text=True).strip())
    yield path
    path.unlink()


@pytest.fixture
def machine(sandbox: Sandbox, package: Path) -> Iterator[Host]:
    with Host(sandbox) as host:
        host.env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        host.run("sh", "-ec", THROW_AWAY, "sh", CHECKOUT, package)
        host.inside += ["chroot", "/opt/root"]
        host.run("dpkg", "--install", "/tmp/bonafide.deb")
        yield host


def write(machine: Host, path: str, text: str) -> None:
    machine.run("sh", "-c", 'printf "%s\\n" "$2" > "$1"', "sh", path, text)


def uncomment(machine: Host, role: str) -> None:
    machine.run("sed", "-i", r"s/^#\(\S\)/\1/", f"/etc/bonafide/{role}.toml")


def command_of(machine: Host, role: str, *variables: str) -> list[str]:
    """The installed unit's command, as its user, once its directories are there."""
    unit = dict(re.findall(r"^(\w+)=(.*)$", machine.run("cat", f"/lib/systemd/system/bonafide-{role}.service"), re.M))
    user = "nobody" if "DynamicUser" in unit else unit.get("User", "root")
    for key, parent in (("StateDirectory", "/var/lib"), ("RuntimeDirectory", "/run")):
        if key in unit:
            machine.run("install", "-d", "-o", user, "-m", unit.get(f"{key}Mode", "755"), f"{parent}/{unit[key]}")
    return ["env", *variables, "setpriv", f"--reuid={user}", "--init-groups", *shlex.split(unit["ExecStart"])]


def start_server(machine: Host) -> Process:
    machine.env["BONAFIDE_SERVER"] = "unix:///var/lib/bonafide-server/admin.sock"
    server = machine.start("server", *command_of(machine, "server"))
    server.until(lambda: machine.succeeds("bonafide", "status"), "the server")
    return server


def test_the_units_commands_serve_a_call_with_the_packaged_configuration(machine: Host, sandbox: Sandbox) -> None:
    assert machine.run("ls", "-A", CHECKOUT) == ""
    assert machine.run("dpkg", "--verify", "bonafide") == ""
    assert "bonafide-entry" in machine.run("env", "LANG=C", "man", "bonafide")
    assert machine.run("find", "/etc/systemd", "-name", "bonafide*") == ""
    unconfigured = sandbox.attempt(*machine.inside, *command_of(machine, "server"), env=machine.env)
    assert (unconfigured.returncode, "trust_domain" in unconfigured.stderr) == (2, True)

    uncomment(machine, "server")
    start_server(machine)
    node, ours = "spiffe://prod.example/node", "spiffe://prod.example"
    invite = machine.run("bonafide", "node", "invite", "--id", node, "--address", "127.0.0.1:8081")
    create = ["bonafide", "entry", "create", "--parent", node, "--id"]
    machine.run(*create, f"{ours}/reports", "--selector", "unix:user:bonafide-proxy", "--serves", AUDIENCE)
    machine.run(*create, f"{ours}/caller", "--selector", "unix:uid:0", "--attribute", "tenant=acme")
    write(machine, "/tmp/policy", (EXAMPLES / "envoy/reports.cedar").read_text())
    machine.run("bonafide", "policy", "set", "--audience", AUDIENCE, "/tmp/policy")
    agent = machine.start("agent", *command_of(machine, "agent", f"BONAFIDE_JOIN={invite}"))
    fetch = ["bonafide", "svid", "fetch", "x509", "--socket", "/run/bonafide/agent.sock", "--write", "/tmp/svid"]
    agent.until(lambda: machine.succeeds(*fetch), "an SVID")
    for name in ("svid.pem", "key.pem"):
        sandbox.write(name, machine.run("cat", f"/tmp/svid/{name}"))
    caller = Caller(machine.run("cat", "/tmp/svid/bundle.pem"), sandbox.directory)

    uncomment(machine, "proxy")
    with service():
        proxy = machine.start("proxy", *command_of(machine, "proxy"))
        proxy.until(lambda: caller.status(8443) == 200, "the proxy")
        connection = caller.connect(8443)
        assert connection.ask(REPORT).values("bonafide-id") == [f"{ours}/caller"]
        connection.close()


def test_an_upgrade_keeps_the_configuration_and_a_purge_the_trust_domain(machine: Host) -> None:
    def bundle() -> object:
        server = start_server(machine)
        shown = json.loads(machine.run("bonafide", "bundle", "show", "--output", "json"))
        machine.run("sh", "-c", 'kill "$(pgrep --uid nobody)"')
        assert server.wait() == 0
        return shown

    def told_to_systemd(*dpkg: str) -> str:
        write(machine, "/tmp/told", "")
        machine.run("dpkg", *dpkg)
        return machine.run("cat", "/tmp/told")

    uncomment(machine, "server")
    before = bundle()
    machine.run("bonafide", "kek", "generate", "/etc/bonafide/kek")
    machine.run("mkdir", "-p", "/run/systemd/system", "/etc/systemd/system/multi-user.target.wants")
    machine.run("ln", "-s", f"/lib/systemd/system/{UNITS[0]}", "/etc/systemd/system/multi-user.target.wants")
    # No manager runs here, so this takes down what one would be told.
    write(machine, "/usr/bin/systemctl", '#!/bin/sh\necho "$*" >> /tmp/told')
    machine.run("chmod", "+x", "/usr/bin/systemctl")

    assert f"try-restart {' '.join(UNITS)}" in told_to_systemd("--install", "/tmp/bonafide.deb")
    assert '\ntrust_domain = "prod.example"' in machine.run("cat", "/etc/bonafide/server.toml")

    assert f"stop {' '.join(reversed(UNITS))}" in told_to_systemd("--purge", "bonafide")
    assert machine.run("find", "/usr/bin", "/usr/share/man", "/lib/systemd", "/etc/systemd", "-name", "bonafide*") == ""
    assert machine.run("ls", "/etc/bonafide") == "kek"

    assert told_to_systemd("--install", "/tmp/bonafide.deb") == "daemon-reload"
    uncomment(machine, "server")
    assert bundle() == before
