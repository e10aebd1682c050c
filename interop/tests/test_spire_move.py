"""A running SPIRE is moved to Bonafide by the commands in docs/from-spire.md."""

import json
import re
import shlex
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cryptography import x509

from harness import manual, pki
from harness.bonafide import DOMAIN, Daemon, Server, binary
from harness.clients import Client, certificate, ids, leaf
from harness.postgres import Postgres, Replicas
from harness.relay import Relay
from harness.sandbox import Json, Sandbox, Word, eventually
from harness.spire import SpireAgent, SpireCli, SpireServer, needs_spire

pytestmark = needs_spire

TD = f"spiffe://{DOMAIN}"


class Guide:
    """Hands out the guide's commands in order, with this test's names and paths."""

    def __init__(self, sandbox: Sandbox, spire: SpireServer) -> None:
        self.sandbox = sandbox
        text = "".join(block.text for block in manual.to_run("docs/from-spire.md"))
        for theirs, ours in {
            "prod.example": DOMAIN,
            "0.0.0.0": "127.0.0.1",
            "/var/lib": sandbox.directory,
            "/run/spire/api.sock": spire.cli.socket,
        }.items():
            text = text.replace(theirs, str(ours))
        self.env = dict(re.findall(r"^export (\w+)=(.*)$", text, re.MULTILINE))
        self.commands = [line for line in text.splitlines() if not line.startswith("export")]

    def take(self, expected: str) -> str:
        assert self.commands[0].startswith(f"bonafide {expected}"), self.commands[0]
        return self.commands.pop(0)

    def run(self, command: str) -> str:
        return self.sandbox.run(binary(), *shlex.split(command)[1:], env=self.env)

    def step(self, expected: str) -> str:
        return self.run(self.take(expected))

    def start(self, command: str, ready: str) -> None:
        process = self.sandbox.start("bonafide", binary(), *shlex.split(command)[1:])
        process.until(lambda: ready in process.log.read_text(), ready)


@contextmanager
def calling_each_other(workloads: list[tuple[Client, str]]) -> Iterator[list[Json]]:
    """Yields the outcome of each call so far. Each is a new handshake."""
    callers, outcomes, stop = [], [], threading.Event()
    for port, ((client, own_id), (peer, peer_id)) in enumerate(zip(workloads, workloads[::-1], strict=True), 9000):
        assert client.start("serve", port, peer_id).read() == {"ready": True}
        callers.append(peer.start("dial", port, own_id))

    def keep_calling() -> None:
        try:
            while not stop.wait(0.02):
                for caller in callers:
                    caller.prompt()
                    outcomes.append(caller.read())
        except (AssertionError, OSError) as error:
            outcomes.append({"error": str(error)})

    thread = threading.Thread(target=keep_calling)
    thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        thread.join()


def test_the_guide_moves_a_running_spire_and_no_call_fails(sandbox: Sandbox) -> None:
    spire, balancer = SpireServer(sandbox), Relay(8081)
    agents = [SpireAgent(spire.cli, f"127.0.0.1:{balancer.port}", name=f"node/{name}") for name in ("web", "db")]
    clients = [Client.of("go", sandbox, agent.socket) for agent in agents]
    web, db = agents[0].register("web", "unix:uid:0"), f"{TD}/db"
    # This entry hangs from the agent's own ID, which holds its token.
    db_node = spire.cli.json("entry", "show", "-spiffeID", agents[1].id)["entries"][0]["parent_id"]["path"]
    spire.cli.text("entry", "create", "-spiffeID", db, "-parentID", TD + db_node, "-selector", "unix:uid:0")
    spires_ca = leaf(clients[0].wait_for(web)).issuer
    clients[1].wait_for(db)
    token, guide = clients[0].call("jwt", "db")["token"], Guide(sandbox, spire)

    with calling_each_other(list(zip(clients, (web, db), strict=True))) as outcomes:

        def more_calls() -> list[Json]:
            before = len(outcomes)
            eventually(lambda: len(outcomes) >= before + 20, "twenty more calls")
            return outcomes[-2:]

        def roots_are(count: int) -> bool:
            return all(len(client.call("roots", DOMAIN)["roots"]) == count for client in clients)

        def spires_svids_are_out_of_use() -> bool:
            return all(certificate(call["peer"]).issuer != spires_ca for call in more_calls())

        more_calls()
        guide.start(guide.take("server"), "the server is ready")
        assert "nothing was changed" in guide.step("import spire")
        assert "Not carried over" not in guide.step("import spire")
        eventually(lambda: roots_are(2), "our root on both nodes")

        balancer.redirect(8082)
        assert "Not carried over" not in guide.step("import spire")
        assert guide.step("status").count("Can't enforce revocation") == 2
        eventually(spires_svids_are_out_of_use, "our SVIDs on both nodes")
        assert clients[1].call("validate", "db", token) == {"id": web}

        invite, join = guide.take("node invite"), guide.take("agent")
        for agent, client, spiffe_id in zip(agents, clients, (web, db), strict=True):
            line = guide.run(invite.replace(f"{TD}/node/web", agent.id)).strip()
            agent.process.stop()
            more_calls()
            command = join.replace("INVITE", line).replace("/run/spire/agent.sock", str(agent.socket))
            guide.start(
                command.replace("bonafide-agent", f"agent-{agent.id.split('/')[-1]}"), "serving the Workload API"
            )
            assert ids(client.wait_for(spiffe_id)) == [spiffe_id]
            for check in ("validate", "verify"):
                assert client.call(check, "db", token) == {"id": web}
            more_calls()

        assert "SPIRE's agent" not in guide.step("import status")
        assert "ended" in guide.step("import finish")
        spire.process.stop()
        eventually(lambda: roots_are(1), "SPIRE's root to leave both nodes")
        assert "error" in clients[1].attempt("validate", "db", token)
        more_calls()

    assert Counter(call.get("error") for call in outcomes).keys() == {None}
    assert not guide.commands
    balancer.close()


def test_an_imported_agent_renews_here_and_outlasts_the_move(sandbox: Sandbox, server: Server) -> None:
    spire = SpireServer(sandbox, 'agent_ttl = "60s"\nexperimental { cache_reload_interval = "100ms" }')
    balancer = Relay(8081)
    agent = SpireAgent(spire.cli, f"127.0.0.1:{balancer.port}")
    client = Client.of("go", sandbox, agent.socket)
    server.admin("import", "spire", "--from", spire.cli.socket)
    client.wait_for(agent.register("there", "unix:uid:0"))
    eventually(lambda: len(client.call("roots", DOMAIN)["roots"]) == 2, "our root")
    balancer.redirect(int(server.address.split(":")[1]))
    server.admin("import", "spire", "--from", spire.cli.socket)
    eventually(lambda: not server.json("import", "status")["nodes_under_spire"], "the agent to renew its SVID here")

    server.admin("import", "finish")
    agent.process.stop()
    agent.start()
    client.wait_for(server.create_entry("here", agent.id, ["unix:uid:0"])["id"])
    balancer.close()


def test_an_import_through_one_replica_holds_on_the_other(sandbox: Sandbox) -> None:
    spire, balancer = SpireServer(sandbox), Relay(8081)
    agent = SpireAgent(spire.cli, f"127.0.0.1:{balancer.port}")
    client, web = Client.of("go", sandbox, agent.socket), agent.register("web", "unix:uid:0")
    spires_ca = leaf(client.wait_for(web)).issuer
    with Replicas(Postgres(sandbox), count=2, first_port=8082) as replicas:
        first, second = replicas.servers
        first.admin("import", "spire", "--from", spire.cli.socket)
        eventually(lambda: len(client.call("roots", DOMAIN)["roots"]) == 2, "our root")
        again = second.json("import", "spire", "--from", spire.cli.socket)
        assert (again["keys_given_to_spire"], again["imported"]["node"]["unchanged"]) == (0, 1)
        balancer.redirect(8083)
        eventually(lambda: leaf(client.wait_for(web)).issuer != spires_ca, "an SVID of ours")

        invite = first.admin("node", "invite", "--replace", agent.id, "--address", second.address).strip()
        agent.process.stop()
        Daemon(sandbox, "agent", "--join", invite, "--data-dir", sandbox.directory / "ours", "--socket", agent.socket)
        first.admin("import", "finish")
        eventually(lambda: len(client.call("roots", DOMAIN)["roots"]) == 1, "SPIRE's root to leave")
        assert ids(client.wait_for(web)) == [web]
    balancer.close()


def test_an_x509pop_node_moves_under_a_shared_upstream_ca(sandbox: Sandbox) -> None:
    fleet, company = pki.issue(sandbox, "fleet", "p256"), pki.issue(sandbox, "company", "p256")
    machine = pki.issue(sandbox, "machine-1", "p256", fleet)
    plugins: dict[str, dict[str, Word]] = {
        'NodeAttestor "x509pop"': {"ca_bundle_path": fleet[0]},
        'UpstreamAuthority "disk"': {"cert_file_path": company[0], "key_file_path": company[1]},
    }
    spire, balancer = SpireServer(sandbox, more_plugins=plugins), Relay(8081)
    agent = SpireAgent(spire.cli, f"127.0.0.1:{balancer.port}", x509pop=machine)
    spire.cli.text("entry", "create", "-node", "-spiffeID", agent.id, "-selector", "x509pop:subject:cn:machine-1")
    client, web = Client.of("go", sandbox, agent.socket), agent.register("web", "unix:uid:0")
    spires_ca = leaf(client.wait_for(web)).issuer

    server = Server(sandbox, "--x509pop-ca", fleet[0], "--upstream-cert", company[0], "--upstream-key", company[1])
    report = server.json("import", "spire", "--from", spire.cli.socket)
    assert (report["keys_given_to_spire"], report["left_behind"], report["warnings"]) == (1, [], [])
    balancer.redirect(int(server.address.split(":")[1]))
    eventually(lambda: leaf(client.wait_for(web)).issuer != spires_ca, "an SVID of ours")

    agent.process.stop()
    evidence: list[Word] = ["--node-attestor", "x509pop", "--x509pop-cert", machine[0], "--x509pop-key", machine[1]]
    join = ["--join", server.admin("node", "invite", "--no-token").strip()]
    Daemon(sandbox, "agent", *join, "--data-dir", sandbox.directory / "ours", "--socket", agent.socket, *evidence)
    server.admin("import", "finish")
    eventually(lambda: len(client.call("roots", DOMAIN)["roots"]) == 1, "the company's root alone")
    assert ids(client.wait_for(web)) == [web]
    assert [node["aliases"] for node in server.nodes()] == [[agent.id]]
    balancer.close()


def test_spire_shows_the_same_on_both_servers_after_an_import(sandbox: Sandbox, server: Server) -> None:
    spire, ours = SpireServer(sandbox), SpireCli(sandbox, server.socket)
    for name in ("kept", "banned"):
        SpireAgent(spire.cli, spire.address, name=name).process.stop()
    banned = spire.cli.json("agent", "list")["agents"][1]["id"]["path"]
    spire.cli.text("agent", "ban", "-spiffeID", TD + banned)
    spire.cli.join_token(f"{TD}/unused")
    for domain in ("by-hand.test", "polled.test"):
        spire.cli.text("bundle", "set", "-id", f"spiffe://{domain}", "-path", pki.issue(sandbox, domain, "p256")[0])
    endpoint = ["-bundleEndpointURL", "https://127.0.0.1:1/", "-bundleEndpointProfile", "https_spiffe"]
    spire.cli.text(
        "federation", "create", "-trustDomain", "polled.test", *endpoint, "-endpointSpiffeID", "spiffe://polled.test/s"
    )
    plain = {"parent_id": f"{TD}/kept", "selectors": [{"type": "unix", "value": "uid:1"}]}
    rich = {
        "hint": "h",
        "admin": True,
        "x509_svid_ttl": 600,
        "jwt_svid_ttl": 60,
        "entryExpiry": int(time.time()) + 9000,
    }
    entries = [plain | {"spiffe_id": f"{TD}/many/{n}"} for n in range(1100)] + [
        plain
        | rich
        | {"spiffe_id": f"{TD}/rich", "dns_names": ["z.test", "a.test"], "federates_with": ["by-hand.test"]},
        plain | {"spiffe_id": f"{TD}/alias", "parent_id": f"{TD}/spire/server"},
        plain | {"spiffe_id": f"{TD}/odd", "dns_names": ["not a name"]},
    ]
    data = sandbox.write("entries.json", json.dumps({"entries": entries}))
    spire.cli.text("entry", "create", "-data", data)

    report = server.json("import", "spire", "--from", spire.cli.socket)
    left = {f"{TD}/odd", f"{TD}/unused"}
    assert {remark["subject"].split()[-1] for remark in report["left_behind"]} == left

    def shown(cli: SpireCli) -> list[object]:
        found = [entry | {"created_at": 0} for entry in cli.json("entry", "show")["entries"]]
        return [
            sorted((one for one in found if TD + one["spiffe_id"]["path"] not in left), key=lambda one: one["id"]),
            sorted(cli.json("agent", "list")["agents"], key=lambda agent: agent["id"]["path"]),
            cli.text("bundle", "list"),
            cli.text("federation", "list"),
            set(x509.load_pem_x509_certificates(cli.text("bundle", "show").encode())),
        ]

    assert shown(ours) == shown(spire.cli)
    for file in (data, sandbox.write("shown.json", spire.cli.text("entry", "show", "-output", "json"))):
        again = server.json("import", "spire", "--file", file, "--dry-run")
        assert again["imported"]["entry"]["unchanged"] >= 1102
        assert [remark["subject"].split()[-1] for remark in again["left_behind"]] == [f"{TD}/odd"]
