"""Shared libraries that stand between a program and what a test can't otherwise change."""

from pathlib import Path

from harness.sandbox import Sandbox


def compiled(sandbox: Sandbox, name: str) -> Path:
    library, source = sandbox.directory / f"{name}.so", Path(__file__).with_name(f"{name}.c")
    sandbox.run("cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", library, source, "-ldl")
    return library
