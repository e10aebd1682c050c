"""The `docker` attestor, against Docker and Podman."""

import json
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import images
from harness.bonafide import Agent, Server, binary
from harness.clients import PERMISSION_DENIED, UNAVAILABLE, Client, ids
from harness.host import Host
from harness.peers import peer
from harness.sandbox import Process, Sandbox, Word

IMAGE = "localhost/web:1"


@dataclass
class Engine:
    host: Host
    socket: Path
    daemon: Process
    command: list[Word]

    def container(self, agent: Agent, *flags: Word) -> str:
        """The ID of a container that sleeps, and can reach the agent."""
        endpoint = ["-v", f"{agent.socket.parent}:/agent", "-e", "SPIFFE_ENDPOINT_SOCKET=unix:///agent/agent.sock"]
        limits = ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024", "--network", "none"]
        cgroup = f"--cgroup-parent=/{self.host.cgroup}"
        return self.host.run(*self.command, "run", "-d", "--pull", "never", cgroup, *endpoint, *limits, *flags, IMAGE)

    def client(self, agent: Agent, container: str) -> Client:
        command: list[Word] = [*self.host.inside, "env", f"PATH={self.host.env['PATH']}", *self.command]
        return Client(self.host.sandbox, agent.socket, [*command, "exec", container, "/client"])


def start_docker(host: Host, api: Path) -> tuple[Process, list[Word]]:
    config = host.sandbox.write("docker.json", json.dumps({"deprecated-key-path": "/run/key.json"}))
    quiet = ["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false", "--userland-proxy=false"]
    flags = [f"--config-file={config}", f"--host=unix://{api}", "--storage-driver=vfs", "--oom-score-adjust=0"]
    daemon = host.start("dockerd", "dockerd", *flags, *quiet, "--exec-opt", "native.cgroupdriver=cgroupfs")
    return daemon, [peer("docker") / "docker", f"--config={api.parent}/cli", f"--host=unix://{api}"]


def start_podman(host: Host, api: Path) -> tuple[Process, list[Word]]:
    policy = host.sandbox.write("policy.json", json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    programs = [f"--conmon={peer('podman')}/conmon", f"--runtime={peer('containerd')}/usr/sbin/runc"]
    settings = ["--cgroup-manager=cgroupfs", "--events-backend=none", "--storage-driver=vfs", "--network-backend=cni"]
    host.env["PODMAN_POLICY"] = policy
    command: list[Word] = [peer("podman") / "podman", *programs, *settings, f"--network-config-dir={api.parent}/cni"]
    return host.start("podman", *command, "system", "service", "--time=0", f"unix://{api}"), command


@pytest.fixture(params=["docker", "podman"])
def engine(request: pytest.FixtureRequest, sandbox: Sandbox) -> Iterator[Engine]:
    runtime, api = peer("containerd"), sandbox.directory / "engine.sock"
    with Host(sandbox, peer(request.param), runtime / "usr/bin", runtime / "usr/sbin") as host:
        daemon, command = {"docker": start_docker, "podman": start_podman}[request.param](host, api)
        daemon.until(lambda: api.exists() and host.succeeds(*command, "ps"), "an answer")
        policy = [f"--signature-policy={host.env['PODMAN_POLICY']}"] if request.param == "podman" else []
        host.run(
            *command, "load", *policy, "-i", images.assemble(sandbox, IMAGE, {"/client": peer("go-client") / "client"})
        )
        yield Engine(host, api, daemon, command)


@pytest.mark.slow("it installs Docker and Podman")
def test_only_the_container_itself_gets_its_identity(sandbox: Sandbox, server: Server, engine: Engine) -> None:
    host = engine.host
    agent = Agent(server, wrapper=host.inside, flags=["--docker-socket", engine.socket])
    digest = host.run(*engine.command, "image", "inspect", "--format={{.Id}}", IMAGE).removeprefix("sha256:")
    facts = [f"image_id:{IMAGE}", f"image_config_digest:sha256:{digest}", "label:app:web:v1", "env:TIER=front"]
    web = agent.register("web", *(f"docker:{fact}" for fact in facts))
    container = engine.container(agent, "--label", "app=web:v1", "-e", "TIER=front", "-e", "PASSWORD=s3cret")
    client = engine.client(agent, container)
    assert ids(client.wait_for(web)) == [web]
    other = engine.container(agent, "--label", "app=db", "-e", "TIER=front")
    assert engine.client(agent, other).attempt("x509")["status"] == PERMISSION_DENIED

    outside = Client.of("go", sandbox, agent.socket)
    for cgroup, status in [
        ("plain", PERMISSION_DENIED),
        ("f" * 64, PERMISSION_DENIED),
        (f"{other}/{container}", PERMISSION_DENIED),
        (f"delegated.service/{container}", UNAVAILABLE),
    ]:
        assert outside.under([*host.inside, *host.in_cgroup(cgroup)]).attempt("x509").get("status") == status, cgroup

    pid = host.run(*engine.command, "inspect", "--format={{.State.Pid}}", container)
    host.env["SPIFFE_ENDPOINT_SOCKET"] = f"unix://{agent.socket}"
    explained = host.run(binary(), "explain", "--pid", pid)
    assert "docker:env:TIER=front" in explained
    assert "s3cret" not in explained + agent.process.log.read_text()

    # Without the daemon's word, not even an entry that needs only the uid is served.
    agent.register("root", "unix:uid:0")
    client.wait_for(server.id("root"))
    engine.socket.rename(moved := engine.socket.with_suffix(".moved"))
    engine.command = [str(word).replace(str(engine.socket), str(moved)) for word in engine.command]
    assert engine.client(agent, container).attempt("x509")["status"] == UNAVAILABLE


def test_a_users_daemon_is_not_asked_about_anothers_container(sandbox: Sandbox, server: Server) -> None:
    with Host(sandbox) as host, socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(str(sandbox.directory / "rootless.sock"))
        os.seteuid(7)
        try:
            daemon.listen()
        finally:
            os.seteuid(0)
        agent = Agent(server, flags=["--docker-socket", daemon.getsockname()])
        agent.register("web", f"docker:image_id:{IMAGE}")
        root, client = agent.register("root", "unix:uid:0"), Client.of("go", sandbox, agent.socket)
        assert ids(client.under(host.in_cgroup("f" * 64)).wait_for(root)) == [root]
        with daemon.accept()[0] as connection:
            assert connection.recv(100) == b""


def test_explain_misses_a_daemon_only_once_an_entry_needs_it(sandbox: Sandbox, server: Server) -> None:
    with Host(sandbox) as host:
        agent = Agent(server, flags=["--docker-socket", sandbox.directory / "absent.sock"])
        contained = sandbox.start("contained", *host.in_cgroup("f" * 64), "sh", "-c", "echo {}; exec sleep infinity")
        contained.read()

        def problems() -> list[str]:
            command: list[Word] = [binary(), "explain", "--pid", contained.pid, "--output", "json"]
            printed = sandbox.run(*command, env={"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"})
            return list(json.loads(printed)["problems"])

        try:
            assert problems() == []
            agent.register("web", f"docker:image_id:{IMAGE}")
            assert "absent.sock" in agent.process.until(problems, "a problem")[0]
        finally:
            contained.kill()


def test_a_workloads_own_mounts_put_it_into_no_container(sandbox: Sandbox, server: Server) -> None:
    with Host(sandbox) as host:
        # Without a daemon, a caller that is taken for a container gets Unavailable.
        agent = Agent(server, flags=["--docker-socket", sandbox.directory / "absent.sock"])
        agent.register("web", f"docker:image_id:{IMAGE}")
        root, client, container = agent.register("root", "unix:uid:0"), Client.of("go", sandbox, agent.socket), "f" * 64
        client.wait_for(root)
        assert client.under(host.in_cgroup(container)).attempt("x509").get("status") == UNAVAILABLE

        # A mount table like a container's, and a cgroup file that says the same to whoever looks through it.
        source = sandbox.directory / "docker/containers" / container
        source.mkdir(parents=True)
        (source / "cgroup").write_text(f"0::/docker/{container}\n")
        mounts = 'mount --bind "$0" "$0"; mount --bind "$0/cgroup" /proc/$$/cgroup; exec "$@"'
        assert ids(client.under(["unshare", "--mount", "sh", "-ec", mounts, source]).call("x509")) == [root]
