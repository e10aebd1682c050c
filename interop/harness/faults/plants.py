"""Bugs that are planted in a copy of the source, to show that the checker can fail. The product has none of this."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import network
from harness.faults import nemesis
from harness.peers import CHECKOUT, TARGET

# In that copy's binary, it names the plant that is live.
SWITCH = "BONAFIDE_PLANTED"


@dataclass(frozen=True)
class Plant:
    file: str
    old: str
    # LIVE stands for whether the plant is live.
    new: str
    # The one fault of its run.
    fault: nemesis.Fault = nemesis.isolate_agent


# By the property that each breaks.
PLANTS = {
    # An entry is acknowledged and served, and never stored.
    "durable": Plant(
        "crates/server/src/log/write.rs",
        ".map(encode)",
        ".filter(|(one, _)| !(LIVE && matches!(&one.record, "
        'Some(Record::Entry(entry)) if entry.spiffe_id.as_str().contains("/item/")))).map(encode)',
    ),
    # A token is not spent.
    "single-use": Plant(
        "crates/server/src/nodes/join.rs",
        "write.delete::<JoinToken>(&key);",
        "if !LIVE { write.delete::<JoinToken>(&key); }",
    ),
    # Neighbouring users are taken for one.
    "right-caller": Plant(
        "crates/agent/src/attest/unix.rs",
        '[selector("uid", uid),',
        '[selector("uid", &if LIVE { *uid & !1 } else { *uid }),',
    ),
    # Stale trust counts as fresh, which shows only on an agent that misses a revocation.
    "revoked": Plant(
        "crates/agent/src/api/validate.rs",
        "verdict.and_then(Peer::require_fresh)",
        "verdict.and_then(|peer| if LIVE { Ok(peer) } else { peer.require_fresh() })",
    ),
    # A replica that has lost its store never believes that it is back.
    "recovers": Plant(
        "crates/server/src/log/writer.rs",
        "if confirmed {",
        "if confirmed && !(LIVE && self.shared.store_error.borrow().is_some()) {",
        nemesis.crash_database,
    ),
}


def planted_sources() -> dict[str, str]:
    sources = {plant.file: (CHECKOUT / plant.file).read_text() for plant in PLANTS.values()}
    for name, plant in PLANTS.items():
        assert sources[plant.file].count(plant.old) == 1, f"the plant {name} has lost its place in {plant.file}"
        live = f'std::env::var("{SWITCH}").is_ok_and(|name| name == "{name}")'
        sources[plant.file] = sources[plant.file].replace(plant.old, plant.new.replace("LIVE", live))
    return sources


def build() -> Path:
    """One binary with every plant. It reuses the checkout's libraries, so only the planted crates are compiled."""
    home, sources = TARGET / "planted", planted_sources()
    copy = home / "source"
    shutil.rmtree(copy, ignore_errors=True)
    # The files keep their times, by which cargo finds them unchanged.
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".git", "target", "interop", TARGET.name))
    for file, text in sources.items():
        (copy / file).write_text(text)
    # With settings of their own, these crates and the binary get other file names than the true ones, and so can never
    # be taken for them.
    crates = sorted({Path(file).parts[1] for file in sources})
    apart = [f"--config=profile.dev.package.bonafide-{crate}.codegen-units=255" for crate in crates]
    with network.with_registries():
        about = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=CHECKOUT)
        env = os.environ | {"CARGO_BUILD_BUILD_DIR": json.loads(about)["build_directory"]}
        subprocess.run(["cargo", "build", "--locked", "--target-dir", home, *apart], cwd=copy, env=env, check=True)
    return home / "debug/bonafide"
