"""An agent that knows its replicas by one name or address."""

from contextlib import closing

from harness.bonafide import Agent, Server
from harness.clients import Client, ids
from harness.postgres import Postgres, Replicas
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


def test_an_agent_whose_calls_fail_dials_a_load_balancer_again(sandbox: Sandbox) -> None:
    # With a heartbeat every six minutes, nothing but a failed call can move the agent.
    with Replicas(Postgres(sandbox), "--revocation-bound", "1h", count=2) as replicas, closing(Relay(8081)) as balancer:
        ailing, sound = replicas.servers
        agent = Agent(sound, address=f"127.0.0.1:{balancer.port}", flags=["--prefetch", 0])
        web, client = agent.register("web", "unix:uid:0"), Client.of("go", sandbox, agent.socket)
        eventually(lambda: "token" in client.attempt("jwt", "api"), "the entry")
        dialled = balancer.accepted

        balancer.prefer(8082)
        replicas.links[0].cut()
        assert ids(client.wait_for(web)) == [web]
        assert balancer.accepted > dialled
        assert ailing.process.is_running()
