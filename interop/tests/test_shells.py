"""Real shells complete our commands, and groff accepts our man pages."""

from harness.bonafide import binary
from harness.peers import peer
from harness.sandbox import Sandbox

BASH = """source <("$0" completions bash)
COMP_WORDS=(bonafide entry create --sel); COMP_CWORD=3; _bonafide bonafide --sel create; echo "${COMPREPLY[@]}"
"""
# zsh completes only on a terminal.
ZSH = r"""zmodload zsh/zpty; "$0" completions zsh > _bonafide
zpty shell "$1" -f -i
zpty -w shell 'fpath=($PWD $fpath); autoload compinit; compinit -u -D; bonafide() { echo "got=$*=" }; echo is"-"ready'
zpty -r shell seen '*is-ready*'
zpty -w shell $'bonafide entry create --sel\tX'
zpty -r shell seen '*got=entry*'; zpty -r shell rest; print -r -- $seen$rest
"""


def test_bash(sandbox: Sandbox) -> None:
    assert sandbox.run("bash", "-c", BASH, binary()) == "--selector\n"


def test_zsh(sandbox: Sandbox) -> None:
    zsh = peer("shells") / "zsh"
    assert "got=entry create --selector" in sandbox.run(zsh, "-fc", ZSH, binary(), zsh)


def test_fish(sandbox: Sandbox) -> None:
    script = f"{binary()} completions fish | source; complete --do-complete 'bonafide entry create --sel'"
    env = {"HOME": sandbox.directory}
    assert sandbox.run(peer("shells") / "fish", "--no-config", "-c", script, env=env).startswith("--selector\t")


def test_groff(sandbox: Sandbox) -> None:
    sandbox.run(binary(), "manual", "--man-dir", "man1")
    done = sandbox.attempt(
        "groff", "-k", "-man", "-Tutf8", "-P-cbou", "-ww", "-rLL=1000n", *sandbox.directory.glob("man1/*")
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Lifetime of X.509-SVIDs [default: 15m]" in done.stdout
