"""The code in interop/, fuzz/ and .ci/ passes each language's usual checks."""

import re
import subprocess
from pathlib import Path

import pytest

from harness.network import with_registries
from harness.peers import CHECKOUT, INTEROP, TARGET, peer


def check(*argv: str | Path, cwd: Path = INTEROP) -> str:
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_python() -> None:
    tools = peer("python")
    check(tools / "ruff", "format", "--no-cache", "--diff")
    check(tools / "ruff", "check", "--no-cache")
    check(tools / "mypy", "--cache-dir", tools.parent / "mypy-cache", ".")


def test_console_page() -> None:
    tools, page = peer("web-tools"), CHECKOUT / "src/commands/console/page"
    check(tools / "tsc", "--project", ".", cwd=page)
    check(tools / "biome", "ci", "--error-on-warnings", "--colors=off", ".", cwd=page)


def test_go() -> None:
    assert check("gofmt", "-d", ".", cwd=INTEROP / "clients/go") == ""
    check("go", "vet", "./...", cwd=INTEROP / "clients/go")


def test_java() -> None:
    # interop/install compiles each version of the source, with -Xlint and -Werror.
    assert (peer("java-client") / "Client.class").exists()


def test_rust() -> None:
    client = INTEROP / "clients/rust"
    check("cargo", "fmt", "--check", cwd=client)
    check("cargo", "clippy", "--locked", "--target-dir", TARGET, "--examples", "--", "-D", "warnings", cwd=client)


def test_fuzzers() -> None:
    # Compiling them takes minutes. This notices a source file that has moved, and a change of dependencies.
    check("cargo", "fmt", "--check", cwd=CHECKOUT / "fuzz")
    with with_registries():
        check("cargo", "tree", "--locked", "--depth=0", cwd=CHECKOUT / "fuzz")


@pytest.mark.slow("checks our crates once more")
def test_fuzzers_compile() -> None:
    with with_registries():
        check("cargo", "fetch", "--locked", cwd=CHECKOUT / "fuzz")
    # From here, and not from fuzz/, its profile is the workspace's, so most libraries have been checked already.
    fuzz = ["--manifest-path", "fuzz/Cargo.toml", "--no-default-features"]
    check("cargo", "clippy", *fuzz, "--locked", "--offline", "--target-dir", TARGET, "--", "-Dwarnings", cwd=CHECKOUT)


def test_shell() -> None:
    check(
        peer("shellcheck") / "shellcheck",
        "install",
        "run",
        CHECKOUT / ".ci/run",
        CHECKOUT / "bench/layout",
        CHECKOUT / "examples/federation/run",
        CHECKOUT / "fuzz/run",
    )
    check(
        peer("shellcheck") / "shellcheck", CHECKOUT / "deploy/deb/build", *(CHECKOUT / "deploy/deb/scripts").iterdir()
    )


def test_lock_files_name_no_mirror() -> None:
    for lock in (CHECKOUT / "Cargo.lock", CHECKOUT / "fuzz/Cargo.lock", INTEROP / "clients/rust/Cargo.lock"):
        assert set(re.findall(r"\w+://[^\s\"]+", lock.read_text())) == {"https://github.com/rust-lang/crates.io-index"}
    for pins in ("requirements.txt", "requirements-moto.txt", "clients/go/go.mod", "clients/go/go.sum"):
        assert "://" not in (INTEROP / pins).read_text()
