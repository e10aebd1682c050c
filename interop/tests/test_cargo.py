"""What the manifests promise: licences, directions, the proxy-only build, and crates that stand alone."""

import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness.bonafide import Agent, Daemon
from harness.network import with_registries
from harness.peers import CHECKOUT, TARGET, peer
from harness.receiver import AUDIENCE, PORT, SERVICE_PORT, Caller, service, set_policy, svid_files
from harness.sandbox import Sandbox

HEAVY = re.compile(r"sql|postgres|kube|k8s|^aws-(?!lc)|azure|google|cryptoki|tpm|zbus|reqwest")


def cargo(*arguments: str | Path) -> str:
    with with_registries():
        return subprocess.check_output(["cargo", *arguments], cwd=CHECKOUT, text=True)


def deny(checkout: Path, *checks: str) -> subprocess.CompletedProcess[str]:
    # It reads the manifests of other platforms' crates too.
    cargo("fetch", "--locked")
    argv: list[str | Path] = [peer("cargo-deny") / "cargo-deny", "--offline", "check", *checks]
    return subprocess.run(argv, cwd=checkout, capture_output=True, text=True)


def test_licences_sources_and_directions_are_as_allowed() -> None:
    done = deny(CHECKOUT, "licenses", "bans", "sources")
    assert done.returncode == 0, done.stderr


def test_a_dependency_in_the_wrong_direction_is_refused(tmp_path: Path) -> None:
    copy = shutil.copytree(CHECKOUT, tmp_path / "copy", ignore=shutil.ignore_patterns(".git", "target", "interop"))
    wrong = {"agent": "bonafide-server", "tls": "bonafide-ca", "proxy": "rusqlite"}
    for user, used in wrong.items():
        manifest, heading = copy / "crates" / user / "Cargo.toml", "[dependencies]\n"
        manifest.write_text(manifest.read_text().replace(heading, f"{heading}{used}.workspace = true\n"))
    done = deny(copy, "bans")
    assert done.returncode != 0
    assert set(re.findall(r"crate '(\S+) = \S+' is explicitly banned", done.stderr)) == set(wrong.values())


def crates(*flags: str) -> set[str]:
    tree = cargo("tree", "--locked", "--edges", "normal", "--prefix", "none", *flags)
    return {line.split()[0] for line in tree.splitlines()}


def test_a_proxy_only_build_has_no_sql_cloud_or_kubernetes_crate() -> None:
    assert {"rusqlite", "tokio-postgres", "kube", "aws-config"} <= set(filter(HEAVY.search, crates()))
    light = crates("--no-default-features")
    assert list(filter(HEAVY.search, light)) == []
    ours = {name.removeprefix("bonafide-") for name in light if name.startswith("bonafide-")}
    assert ours == {"core", "policy", "proto", "proxy", "runtime", "sink", "tls", "workload"}
    apis = cargo("tree", "--no-default-features", "--edges=normal", "--invert=bonafide-proto", "--depth=0", "-f{f}")
    assert apis.strip() == "bonafide,workload"


def test_the_core_and_the_profiles_have_no_runtime() -> None:
    assert not {"tokio", "mio", "futures-core", "rustix"} & crates("--package", "bonafide-ca")


def test_deciding_needs_no_http_or_tls() -> None:
    assert not {"hyper", "rustls", "tonic"} & crates("--package", "bonafide-policy")


@pytest.mark.slow("it compiles the proxy-only build")
def test_a_proxy_only_build_proxies(agent: Agent, sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch) -> None:
    root = sandbox.directory / "installed"
    cargo("install", "--path=.", "--debug", "--locked", "--no-default-features", "--target-dir", TARGET, "--root", root)
    light = root / "bin/bonafide"
    assert sandbox.attempt(light, "server").returncode == 2
    assert not re.search(rb"sqlite3_|amazonaws|k8s\.io", light.read_bytes())

    set_policy(agent)
    proxy_id = agent.register("proxy", "unix:uid:0", flags=["--serves", AUDIENCE])
    files = svid_files(agent, "caller")
    config = f"""socket = "unix://{agent.socket}"
        id = "{proxy_id}"
        [[inbound]]
        listen = "127.0.0.1:{PORT}"
        upstream = "127.0.0.1:{SERVICE_PORT}"
        route = [{{ path = "/tenants/{{tenant}}/**", audience = "{AUDIENCE}", action = "ReportRead" }}]
        """
    monkeypatch.setenv("BONAFIDE_BIN", str(light))
    Daemon(sandbox, "proxy", "--config", sandbox.write("proxy.toml", config))
    caller = Caller((files / "bundle.pem").read_text(), files)
    with service():
        assert caller.ask().values("bonafide-id") == [agent.server.id("caller")]
        assert caller.ask("/tenants/globex/reports/1").verdict == (403, "not_permitted")


def test_each_crate_packs_its_licence_and_all_of_its_source(tmp_path: Path) -> None:
    cargo("package", "--workspace", "--allow-dirty", "--no-verify", "--exclude-lockfile", "--target-dir", tmp_path)
    for directory in (CHECKOUT, *(path for path in (CHECKOUT / "crates").iterdir() if path.name != "testkit")):
        name = "bonafide" if directory == CHECKOUT else f"bonafide-{directory.name}"
        (archive,) = tmp_path.glob(f"package/{name}-[0-9]*.crate")
        with tarfile.open(archive) as crate:
            sizes = {member.name.split("/", 1)[1]: member.size for member in crate}
        assert sizes["LICENSE"] == (CHECKOUT / "LICENSE").stat().st_size, name
        source = [path for top in ("src", "proto") for path in (directory / top).rglob("*") if path.is_file()]
        included = [
            (path.parent / file).resolve()
            for path in source
            if path.suffix == ".rs"
            for file in re.findall(r'include_(?:str|bytes)!\("(.+?)"\)', path.read_text())
        ]
        packed = {directory / file for file in sizes}
        assert {directory / "README.md", *source, *included} - packed == set()


@pytest.mark.slow("it compiles each crate from its package")
def test_each_crate_builds_from_its_package(sandbox: Sandbox) -> None:
    # Cargo takes a packaged dependency for unchanged while its version is, so no earlier build may be used.
    quicker = "--config=profile.dev.debug=false"
    cargo("package", "--workspace", "--locked", "--allow-dirty", quicker, "--target-dir", sandbox.directory)
