"""The pages on who may call what."""

import json
import re

from harness import pki
from harness.peers import peer
from harness.reader import Reader, follows
from harness.receiver import REPORT, Caller, service
from harness.sandbox import eventually


def start_the_partner(reader: Reader) -> None:
    addresses = "--listen 127.0.0.1:0 --federation-listen 127.0.0.1:8443"
    reader.sh(f"bonafide server --trust-domain prod.example --data-dir prod {addresses}")
    reader.sh("BONAFIDE_SERVER=unix://$HOME/prod/admin.sock")


@follows("docs/federation.md")
def federation(reader: Reader) -> None:
    start_the_partner(reader)
    reader.sh("bonafide node invite --id spiffe://prod.example/node > invite")
    reader.sh("BONAFIDE_JOIN=$(cat invite) bonafide agent --data-dir node --socket prod/agent.sock")
    reader.entry("ns/payments/sa/worker", node="node")
    told = reader.through("federation offer")
    reader.fill("FINGERPRINT", re.findall("[0-9a-f]{64}", told)[0])
    reader.domain("reports.partner")
    reader.entry("reports")
    assert "fresh" in reader.finish()
    token = reader.sh("bonafide svid fetch jwt --audience reports-api --socket prod/agent.sock").strip()
    assert "/ns/payments/sa/worker" in reader.sh(f"echo {token} | bonafide svid validate --audience reports-api")


@follows("docs/policy.md")
def policy(reader: Reader) -> None:
    reader.server()
    reader.write("reports.cedar", reader.listing("// reports.cedar"))
    reader.write("cases.toml", reader.listing("[[case]]"))


@follows("docs/proxy.md")
def proxy(reader: Reader) -> None:
    reader.domain("reports.partner", node="node")
    reader.write("reports.toml", reader.listing("# reports.toml"))
    reader.sh("mkdir /var/log/bonafide")
    reader.finish()
    reader.sh("bonafide svid fetch x509 --write certs")
    assert Caller(reader.sh("bonafide bundle show"), reader.home / "certs").status(8443) == 403


@follows("docs/envoy.md")
def envoy(reader: Reader) -> None:
    reader.check_tables("agent", "[[routes.")
    reader.domain("reports.partner", node="node")
    reader.add_to_path(peer("envoy"))
    reader.add_to_path(peer("grpcurl"))
    reader.through("entry create")
    reader.sh("bonafide entry update spiffe://reports.partner/reports --attribute tenant=acme")
    reader.through("envoy -c")
    reader.sh("bonafide svid fetch x509 --write certs")
    with service():
        caller = Caller(reader.sh("bonafide bundle show"), reader.home / "certs")
        eventually(lambda: caller.status() == 200, "Envoy's answer")
    assert json.loads(reader.through("grpcurl"))["allowed"]


@follows("docs/revocation.md")
def revocation(reader: Reader) -> None:
    reader.domain()
    reader.entry("web")
    reader.through("revoke status")
    eventually(lambda: reader.attempt("bonafide svid fetch x509").returncode, "a refusal")
    reader.finish()
    reader.sh("bonafide svid fetch x509")


@follows("docs/apply.md")
def apply(reader: Reader) -> None:
    start_the_partner(reader)
    reader.sh("bonafide bundle show --output json > prod.example.json", "cp examples/federation/reports.cedar .")
    reader.server("reports.partner")
    reader.through("bonafide export")
    reader.write("domain.toml", reader.listing("[[edge]]"))
    assert "prod.example" in reader.through("--dry-run")
    assert not reader.sh("bonafide export").strip()
    reader.finish()
    assert all(table in reader.sh("bonafide export") for table in ("[[entry]]", "[[edge]]", "[[policy]]"))


@follows("docs/migration.md")
def migration(reader: Reader) -> None:
    reader.domain()
    reader.entry("reports", "--serves reports-api")
    reader.entry("payments", "--attribute tenant=acme")
    reader.sh(
        "cd examples/migration", "echo the-old-key > api-key.txt", "echo 127.0.0.1 reports.internal >> /etc/hosts"
    )
    # Here both proxies are one user's, so each names its identity.
    reader.sh(*(f"""sed -i '1a id = "spiffe://prod.example/{name}"' {name}.toml""" for name in ("reports", "payments")))
    reader.fill("QUIET", "1s")
    call = f"curl -sf -H 'X-Api-Key: the-old-key' http://127.0.0.1:9000{REPORT}"
    with service():
        reader.until("migration status")
        assert "/legacy/reports-key" in reader.sh(call)
        reader.through("--percent 100")
        eventually(lambda: "spiffe://prod.example/payments" in reader.sh(call), "a call with the SVID")
        for gate in ("svid-only", "migration retire"):
            reader.until(gate)
            # The quiet period.
            reader.sh("sleep 1.5")
        reader.finish()
        assert "spiffe://prod.example/payments" in reader.sh(call)


@follows("docs/cloud-credentials.md")
def cloud_credentials(reader: Reader) -> None:
    root = pki.issue(reader.sandbox, "public-root", "p256")
    web = pki.issue(reader.sandbox, "web", "p256", root, "-addext", "subjectAltName=DNS:id.prod.example")
    reader.sh(f"cp {web[0]} {web[1]} .", f"SSL_CERT_FILE={root[0]}")
    reader.configure_server()
    reader.through("bonafide server")
    reader.node()
    reader.entry("ns/payments/sa/worker")
    assert "sts:AssumeRoleWithWebIdentity" in reader.through("rule set")
    assert "credential_process" in reader.through("--client-config")
    reader.sh("bonafide svid fetch x509")
    assert reader.through("credentials token").count(".") == 2
