"""The alert rules, the dashboard and the manual's list of metrics, against a Prometheus that scrapes real daemons."""

import json
import re
import socket
import urllib.error
import urllib.parse
import urllib.request

from harness import pki
from harness.bonafide import Agent, Daemon, Server, binary
from harness.federation import PARTNER, Origin, accept_offer
from harness.peers import CHECKOUT, peer
from harness.sandbox import PATIENCE, Json, Sandbox, eventually

MONITORING = CHECKOUT / "deploy/monitoring"
ALERTS = MONITORING / "alerts.yml"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
SELECTOR = re.compile(r"\b(?:bonafide_\w+|up)\b(?:\{[^}]*\})?")
PROMETHEUS, PROXY_PORT = "127.0.0.1:9090", 8444
NOWHERE = "127.0.0.1:1"


def test_each_alert_has_a_firing_and_a_quiet_case_and_says_what_to_do(sandbox: Sandbox) -> None:
    cases = MONITORING / "alerts.test.yml"
    sandbox.run(peer("prometheus") / "promtool", "check", "rules", "--lint-fatal", ALERTS)
    sandbox.run(peer("prometheus") / "promtool", "test", "rules", cases)
    names = re.findall(r"- alert: (\w+)", ALERTS.read_text())
    assert names == re.findall(r'alertname="(\w+)"', cases.read_text())
    assert ALERTS.read_text().count(" action: ") == len(names)


def test_the_dashboards_panels_have_their_own_ids_and_places() -> None:
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    places = [panel["gridPos"] for panel in panels]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) == 23


def busy_domain(sandbox: Sandbox) -> list[Daemon]:
    """Each kind of daemon, once all that a labelled metric waits for has happened."""
    root, _ = pki.issue(sandbox, "cluster", "p256")
    kubeconfig = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": f"https://{NOWHERE}", "certificate-authority": str(root)}}],
        "users": [{"name": "c", "user": {"token": "none"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
    }
    cluster = f"""[attestors.k8s_psat.away]
        service_account_allow_list = ["a:b"]
        kube_config_file = "{sandbox.write("kubeconfig", json.dumps(kubeconfig))}"
        """
    server = Server(sandbox, "--config", sandbox.write("server.toml", cluster))
    accept_offer(server, Origin(sandbox, domain=PARTNER))
    policy = sandbox.write("api.cedar", 'permit (principal, action == Action::"Read", resource);')
    server.admin("policy", "set", "--audience", "api", policy)
    agent = Agent(server)
    own_id = agent.register("app", "unix:uid:0", flags=["--serves", "api", "--federates-with", PARTNER])
    env = {"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"}

    routes = ", ".join(f'{{ path = "/{name}", audience = "api", action = "{name}" }}' for name in ("Read", "Write"))
    config = f"""decision_log = "decisions.log"
        [[inbound]]
        listen = "127.0.0.1:{PROXY_PORT}"
        upstream = "{NOWHERE}"
        route = [{routes}]
        [[outbound]]
        listen = "127.0.0.1:{PROXY_PORT + 1}"
        upstream = "127.0.0.1:{PROXY_PORT}"
        server_id = "{own_id}"
        """
    proxy = Daemon(sandbox, "proxy", "--config", sandbox.write("proxy.toml", config), env=env)
    for action, status in (("Read", 502), ("Write", 403)):
        assert get(f"127.0.0.1:{PROXY_PORT + 1}", f"/{action}")[0] == status
    with socket.create_connection(("127.0.0.1", PROXY_PORT)) as stranger:
        stranger.sendall(b"no handshake")

    sandbox.run(binary(), "svid", "fetch", "jwt", "--audience", "api", env=env)
    sandbox.attempt(binary(), "svid", "validate", "--audience", "api", env=env, stdin="no.token.at-all")
    call = json.dumps({"token": "none", "audience": "api", "action": "Read"})
    grpcurl = [str(peer("grpcurl") / "grpcurl"), "-plaintext", "-H", "workload.spiffe.io: true", "-d", call]
    sandbox.run(*grpcurl, f"unix://{agent.socket}", "bonafide.v1.Authorizer/Authorize")
    assert sandbox.attempt(binary(), "status", "--server", f"https://{server.address}", env=env).returncode == 1

    invite = server.admin("ksa", "invite", "--cluster", "c").strip()
    place = ["--data-dir", str(sandbox.directory / "signer"), "--socket", str(sandbox.directory / "signer.sock")]
    return [server, agent, proxy, Daemon(sandbox, "ksa signer", "--cluster", "c", "--join", invite, *place)]


def get(address: str, path: str) -> tuple[int, str]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{address}{path}", timeout=PATIENCE) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except urllib.error.URLError:
        return 0, ""


def query(expression: str) -> list[Json]:
    filled = expression.replace("$__rate_interval", "1m").replace("$job", "bonafide")
    status, body = get(PROMETHEUS, "/api/v1/query?" + urllib.parse.urlencode({"query": filled}))
    assert status == 200, f"{filled}: {body}"
    return list(json.loads(body)["data"]["result"])


def rules() -> list[Json]:
    groups = json.loads(get(PROMETHEUS, "/api/v1/rules")[1])["data"]["groups"]
    return [rule for group in groups for rule in group["rules"]]


def documented() -> set[str]:
    """Each table's heading gives the prefix of the names in its first column."""
    names, prefix = set(), ""
    for line in (CHECKOUT / "docs/monitoring.md").read_text().splitlines():
        if heading := re.match(r"\| After `(\w+)`", line):
            prefix = heading[1]
        elif not line.startswith("|"):
            prefix = ""
        elif prefix:
            names |= {prefix + name for name in re.findall(r"`(\w+)[{`]", line.split("|")[1])}
    shared = {name for name in names if "_ROLE_" in name}
    return names - shared | {name.replace("ROLE", role) for name in shared for role in ("agent", "proxy")}


def test_every_expression_finds_its_series_in_real_daemons(sandbox: Sandbox) -> None:
    daemons = busy_domain(sandbox)
    job = {"job_name": "bonafide", "static_configs": [{"targets": [daemon.metrics_address for daemon in daemons]}]}
    every = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = {"global": every, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    flags = [f"--config.file={sandbox.write('prometheus.yml', json.dumps(config))}", "--storage.tsdb.path=tsdb"]
    prometheus = sandbox.start(
        "prometheus", peer("prometheus") / "prometheus", *flags, f"--web.listen-address={PROMETHEUS}"
    )
    prometheus.until(lambda: get(PROMETHEUS, "/-/ready")[0] == 200, "its start")
    eventually(lambda: len(query("count_over_time(bonafide_ready[1m]) > 2")) == len(daemons), "three scrapes")

    expressions = [target["expr"] for target in TARGETS] + [rule["query"] for rule in rules()]
    selectors = {selector for expression in expressions for selector in SELECTOR.findall(expression)}
    assert [selector for selector in selectors if not query(selector)] == []
    for target in TARGETS:
        results = query(target["expr"])
        assert results, target["expr"]
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= set(results[0]["metric"]), target

    # The one thing wrong here is the cluster that can't be reached.
    assert [rule["name"] for rule in rules() if rule["health"] != "ok"] == []
    assert {rule["name"] for rule in rules() if rule["alerts"]} == {"BonafideClusterWatchLate"}

    exported = set()
    for daemon in daemons:
        text = daemon.get("/metrics")
        sandbox.run(peer("prometheus") / "promtool", "check", "metrics", stdin=text)
        exported |= set(re.findall(r"^# TYPE (\w+)", text, re.MULTILINE))
    # The broker's appears with its first request.
    assert exported | {"bonafide_server_broker_exchanges_total"} == documented()

    daemons[1].process.kill()
    cut_off = {"BonafideDown", "BonafideProxyCutOff"}
    eventually(lambda: cut_off <= {rule["name"] for rule in rules() if rule["alerts"]}, "the alerts")
