"""The first steps, and the pages on servers, nodes and workloads."""

import re
import subprocess

from harness import network, pki
from harness.peers import CHECKOUT, TARGET, peer
from harness.reader import Reader, follows
from harness.receiver import Caller
from harness.sandbox import eventually
from harness.tpm import Tpm


@follows("README.md")
def readme(reader: Reader) -> None:
    reader.sh("bonafide dev")
    reader.sh(*re.findall(r"export .*", reader.lasting["bonafide dev"].log.read_text()))
    assert "spiffe://dev.test/dev" in reader.through("svid validate")
    reader.through("revoke id")
    eventually(lambda: reader.attempt("bonafide svid fetch x509").returncode, "a refusal")


@follows("docs/quick-start.md")
def quick_start(reader: Reader) -> None:
    reader.finish()
    decisions = reader.lasting["bonafide proxy --config reports.toml"].log
    eventually(lambda: '"reason":"not_permitted"' in decisions.read_text(), "the decision's line")


@follows("docs/server.md")
def server(reader: Reader) -> None:
    assert "ca.prod.example:8081" in reader.through("node invite")
    reader.until("entry update")
    reader.stop("bonafide server")
    reader.write("server.toml", reader.listing("[observe]"))
    reader.sh("bonafide server --config server.toml")
    reader.until("--server https")
    reader.node("ops")
    reader.entry("operator", "--admin", node="ops")
    assert "spiffe://prod.example/operator" in reader.finish()


@follows("docs/agent.md")
def agent(reader: Reader) -> None:
    reader.server()
    assert "connected" in reader.through("node show")


@follows("docs/attestors.md")
def attestors(reader: Reader) -> None:
    reader.check_tables("server", "[attestors.")
    reader.server()
    reader.until("tpm2_nvread")
    reader.stop("bonafide server")
    reader.add_to_path(peer("swtpm"))
    tpm = Tpm(reader.sandbox)
    reader.sh(f"TPM2TOOLS_TCTI=swtpm:path={tpm.socket}")
    assert tpm.key_hash() in reader.through("tpm2_nvread")

    root = pki.issue(reader.sandbox, "hosts", "p256")
    reader.sh(f"cp {root[0]} {' '.join(map(str, pki.issue(reader.sandbox, 'host', 'p256', root)))} /etc/bonafide")
    reader.finish()
    assert "/spire/agent/x509pop/" in reader.sh("bonafide node list")


@follows("docs/kubernetes.md")
def kubernetes(reader: Reader) -> None:
    reader.write_kubeconfig("/etc/bonafide/prod.conf")
    reader.write("server.toml", reader.listing("k8s_psat") + 'kube_config_file = "/etc/bonafide/prod.conf"\n')
    reader.server("prod.example", "--config server.toml")


@follows("docs/workloads.md")
def workloads(reader: Reader) -> None:
    reader.domain()
    assert "spiffe://prod.example/web" in reader.through("explain")
    assert "URI:spiffe://prod.example/web" in reader.through("openssl x509")
    site = f"server {{ listen 9443 ssl; {reader.listing('ssl_certificate')} return 204; }}"
    reader.write("/etc/nginx/nginx.conf", f"events {{}} http {{ access_log off; {site} }}")
    reader.sh("mkdir -p /var/lib/nginx /var/log/nginx")
    reader.add_to_path(peer("nginx"))
    reader.finish()
    caller = Caller(reader.sh("bonafide bundle show"), reader.home / "certs")
    eventually(lambda: caller.status() == 204, "nginx's answer")


@follows("docs/library.md", slow="it builds the library's examples")
def library(reader: Reader) -> None:
    with network.with_registries():
        subprocess.run(["cargo", "build", "--locked", "--workspace", "--examples"], cwd=CHECKOUT, check=True)
    reader.add_to_path(TARGET / "debug/examples")
    reader.sh(f"ln -s {CHECKOUT}/crates .")
    reader.through("tonic_server")
    eventually(lambda: len(re.findall("_server", reader.sh("ss --listening --tcp --processes"))) == 2, "both servers")
