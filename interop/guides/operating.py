"""The pages on keys and stores."""

import os

from harness import pki
from harness.key_managers import Vault
from harness.postgres import Postgres
from harness.reader import Reader, follows


@follows("docs/rotation.md")
def rotation(reader: Reader) -> None:
    reader.domain("prod.example", "--refresh-hint 1s --x509-ttl 5s")
    reader.through("rotate status")
    assert reader.sh("bonafide rotate status").count("[2]") == 2
    # What runs under the lease is the reader's own business.
    for program in ("migrate-database.sh", "kubeadm"):
        reader.write(program, "#!/bin/sh\necho it ran\n")
    reader.sh("chmod +x migrate-database.sh kubeadm", "bonafide ksa invite --cluster eu-1")
    reader.add_to_path(reader.home)
    assert reader.finish().count("it ran") == 2


@follows("docs/keys.md")
def keys(reader: Reader) -> None:
    reader.check_tables("server", "[keys]")
    reader.configure_server()
    reader.server()
    bundle = reader.sh("bonafide bundle show")
    reader.stop("bonafide server")
    reader.until("--kek-wrapper")
    reader.stop("bonafide server")
    vault = Vault(reader.sandbox)
    vault.new_wrapper("bonafide")
    vault.write("sys/policies/acl/bonafide", policy=reader.listing("capabilities"))
    reader.sh(f"VAULT_ADDR={vault.address} VAULT_CACERT={vault.ca} VAULT_TOKEN={vault.secret}")
    assert "no key needs the previous key-encryption key" in reader.finish()
    assert reader.sh("bonafide bundle show") == bundle


@follows("docs/recovery.md")
def recovery(reader: Reader) -> None:
    reader.configure_server()
    reader.until("bonafide backup")
    reader.entry("web")
    reader.until("With the server stopped")
    reader.sh("bonafide revoke id spiffe://prod.example/web")
    reader.stop("bonafide server")
    reader.through("bonafide backup")
    reader.stop("bonafide server")
    postgres = Postgres(reader.sandbox)
    postgres.sql("CREATE ROLE bonafide LOGIN")
    postgres.sql("CREATE DATABASE bonafide OWNER bonafide")
    reader.finish()
    assert "postgres" in reader.sh("bonafide status")
    assert all("/web" in reader.sh(f"bonafide {what} list") for what in ("entry", "revoke"))
    assert ".backup" in reader.sh("ls /mnt/backups")


@follows("docs/replicas.md")
def replicas(reader: Reader) -> None:
    root = pki.issue(reader.sandbox, "db-ca", "p256")
    certificate, key = pki.issue(reader.sandbox, "db", "p256", root, "-addext", "subjectAltName=DNS:db.internal")
    os.chmod(key, 0o600)
    postgres = Postgres(reader.sandbox, ssl="on", ssl_cert_file=certificate, ssl_key_file=key)
    (postgres.directory / "pg_hba.conf").write_text("host all postgres all trust\nhostssl all all all scram-sha-256\n")
    for statement in ("SELECT pg_reload_conf()", *reader.listing("CREATE ROLE").splitlines()):
        postgres.sql(statement)
    reader.sh(f"cp {root[0]} /etc/bonafide", "echo change me > /etc/bonafide/db-password")
    reader.finish()
    invite = reader.sh("bonafide node invite --no-token --server unix:///var/lib/bonafide-server/admin.sock")
    assert "three.internal:8081" in invite


@follows("docs/ksa.md")
def ksa(reader: Reader) -> None:
    """The API server is away, so the rotation stays under way. test_ksa.py takes a real cluster through one."""
    reader.server()
    reader.write_kubeconfig("/etc/kubernetes/ksa.conf")
    reader.sh("mkdir -p /etc/kubernetes/pki /srv/www/prod", "openssl genrsa -out /etc/kubernetes/pki/sa.key 2048")
    assert "can't read the cluster" in reader.through("ksa rotate")
    assert "KSASigningKeyVersion 2" in reader.through("ksa status")
    assert "/srv/www/prod/jwks.json" in reader.through("target list")
