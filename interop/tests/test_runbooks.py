"""One deployment goes through every disaster of docs/runbooks.md, by that page's own commands."""

import shutil

import pytest

from harness.bonafide import Agent, binary
from harness.runbooks import Site
from harness.sandbox import Sandbox, eventually


def lose_a_replica_and_then_the_database(site: Site) -> None:
    root, second = site.sandbox.directory, site.second_replica()
    site.daemons["server"].kill()
    shutil.rmtree(root / "bonafide-server")
    site.kek.unlink()
    eventually(lambda: second.json("status")["replicas"][0]["connected_nodes"] == 2, "both nodes to move")
    site.follow("A lost replica")

    stolen = site.token()
    later = site.web.register("later", "unix:uid:1")
    site.sandbox.write("domain.toml", site.server.admin("export"))
    # Only the other replica's journal has this revocation.
    site.daemons["server"].stop()
    second.admin("revoke", "id", site.server.id("web"), "--reissue")
    second.process.stop()
    shutil.copy(root / "two/journal", root / "mnt/backups/two.journal")
    site.empty_the_database()
    site.follow("A lost database")
    assert later in site.server.admin("entry", "list")
    assert site.server.id("web") in site.server.admin("revoke", "list")
    assert site.token() != stolen
    site.wait_until_refused(stolen, "revoked")


def have_every_key_stolen(site: Site) -> None:
    stolen = site.token()
    site.follow("A workload's")
    site.wait_until_refused(stolen, "revoked")

    stolen, old_kek = site.token(), site.kek.read_bytes()
    site.daemons["server"].stop()
    site.follow("The key-encryption key")
    site.follow("One of the domain's")
    site.follow("Beforehand")
    assert site.kek.read_bytes() != old_kek
    assert site.key_versions() == {purpose: [2] for purpose in ("x509", "jwt", "continuity", "broker", "audit")}
    site.wait_until_refused(stolen, "key")
    site.token()

    robbed, site.daemons["signer"] = site.signer("control-1"), site.signer("control-2")
    old = eventually(lambda: keys if len(keys := site.cluster_keys()) == 2 else None, "both signers' keys")
    robbed.kill()
    site.follow("A cluster's token key")
    assert len(site.cluster_keys()) == 1
    assert not site.cluster_keys() & old


def have_an_administrator_compromised(site: Site) -> None:
    alice = site.server.id("people/alice")
    site.server.admin("role", "grant", "admin", "--id", alice, "--unlimited")
    site.follow("A compromised administrator")
    assert alice in site.server.admin("revoke", "list")
    assert alice not in site.server.admin("role", "list")


def have_a_node_compromised(site: Site) -> None:
    stolen = site.token()
    assert site.server.id("web") + " " in site.follow("A compromised node")
    site.wait_until_refused(stolen, "revoked")
    assert site.daemons["agent"].wait() == 1
    shutil.rmtree(site.web_home)
    site.follow("A compromised node", 1)
    site.token()
    site.wait_until_refused(stolen, "revoked")


def lose_the_key_encryption_key(site: Site) -> None:
    kek, safe = site.kek.read_bytes(), site.sandbox.directory / "mnt/safe/kek"
    site.kek.unlink()
    safe.unlink()
    site.follow("While a server still runs")
    assert site.kek.read_bytes() == safe.read_bytes() == kek

    old, cluster_keys = site.token(), site.cluster_keys()
    for process in (*site.daemons.values(), site.receiver.process):
        process.stop()
    site.kek.unlink()
    refused = site.sandbox.attempt(binary(), "server", "--config", site.kek.with_name("server.toml"))
    assert "can't unseal" in refused.stderr
    site.empty_the_database()
    site.follow("With no server running")
    shutil.rmtree(site.web_home.with_name("prod.example-api-1"))
    site.receiver = Agent(site.server, "api-1")
    site.token()
    site.wait_until_refused(old, "key")
    site.signer("control-2")
    eventually(lambda: site.cluster_keys() == cluster_keys, "the cluster's keys, from its signer")


@pytest.mark.slow("takes half a minute")
def test_the_runbooks_work_as_written(sandbox: Sandbox) -> None:
    site = Site(sandbox)
    site.follow("Beforehand")
    have_an_administrator_compromised(site)
    lose_a_replica_and_then_the_database(site)
    have_every_key_stolen(site)
    have_a_node_compromised(site)
    lose_the_key_encryption_key(site)
    assert not site.unused
