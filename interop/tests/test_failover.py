"""An agent that knows its replicas by one name or address."""

from contextlib import closing

import pytest

from harness.bonafide import Agent, Server
from harness.clients import Client, ids
from harness.key_managers import SoftHsm
from harness.postgres import PORT, Postgres, Replicas
from harness.relay import Relay
from harness.sandbox import Sandbox, eventually

NAME = "servers.test"


def test_an_agent_uses_every_record_of_a_name_and_looks_it_up_again(sandbox: Sandbox) -> None:
    postgres, bounds = Postgres(sandbox), ("--revocation-bound", "4s")
    with Replicas(postgres, *bounds, count=1) as first:
        flags = ("--store", postgres.url, "--kek-file", first.kek, *bounds)
        others = [Server(sandbox, *flags, name=f"other-{last}", listen=f"127.0.0.{last}:8081") for last in (2, 3)]
        hosts = sandbox.write("hosts", f"127.0.0.2 {NAME}\n127.0.0.3 {NAME}\n")
        own_hosts = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', str(hosts)]
        Agent(first.servers[0], wrapper=own_hosts, env={"RESOLV_MULTI": "on"}, address=f"{NAME}:8081")

        def has_the_agent(server: Server) -> bool:
            return bool(server.json("status")["replicas"][0]["connected_nodes"])

        chosen = eventually(lambda: next(filter(has_the_agent, others), None), "the agent to follow a replica")
        others.remove(chosen)
        chosen.process.stop()
        eventually(lambda: has_the_agent(others[0]), "the agent to use the other record")

        hosts.write_text(f"127.0.0.1 {NAME}\n")
        eventually(lambda: has_the_agent(first.servers[0]), "the agent to follow the name to its new address")


@pytest.mark.parametrize("lost", ["token", pytest.param("store", marks=pytest.mark.slow("the same, by another cause"))])
def test_an_agent_whose_calls_fail_dials_a_load_balancer_again(sandbox: Sandbox, lost: str) -> None:
    postgres, hsm, own_way = Postgres(sandbox), SoftHsm(sandbox), sandbox.directory / "way-to-the-token"
    own_way.symlink_to(hsm.tokens)
    env = {"SOFTHSM2_CONF": sandbox.write("own.conf", f"directories.tokendir = {own_way}\n")}
    # With a heartbeat every six minutes, the age of its trust moves no agent.
    flags = [*hsm.flags, "--signing-keys", "pkcs11", "--kek-wrapper", "pkcs11:kek", "--revocation-bound", "1h"]
    sound = Server(sandbox, *flags, "--store", postgres.url, listen="127.0.0.1:8082", env=hsm.env)
    with closing(Relay(PORT)) as database, closing(Relay(8081)) as balancer:
        store = f"postgres://postgres@127.0.0.1:{database.port}/postgres"
        ailing = Server(sandbox, *flags, "--store", store, name="ailing", listen="127.0.0.1:8081", env=env)
        agent = Agent(ailing, address=f"127.0.0.1:{balancer.port}", flags=["--prefetch", 0])
        web, client = agent.register("web", "unix:uid:0"), Client.of("go", sandbox, agent.socket)
        eventually(lambda: "token" in client.attempt("jwt", "api"), "the entry")

        balancer.prefer(8082)
        if lost == "store":
            database.cut()
        else:
            # A replica says that it has lost its store. That it can't sign, only a failed call shows.
            own_way.unlink()
            eventually(lambda: not ailing.is_ready(), "the replica to miss its token")
            assert not sound.json("status")["replicas"][0]["connected_nodes"]
        assert ids(client.wait_for(web)) == [web]
        assert sound.json("status")["replicas"][0]["connected_nodes"] == 1
        assert ailing.process.is_running()
