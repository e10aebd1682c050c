"""The manual's commands work as written, and its links lead somewhere."""

import itertools
import re

import pytest

import guides  # noqa: F401
from harness import manual
from harness.bonafide import binary
from harness.peers import CHECKOUT, INTEROP
from harness.reader import GUIDES, Guide, Reader
from harness.sandbox import Sandbox

# Pages whose commands need a whole test around them.
ELSEWHERE = {
    "docs/runbooks.md": "test_runbooks.py",
    "docs/from-spire.md": "test_spire_move.py",
    "examples/federation/README.md": "test_proxy.py",
}
# Generated from the code, with synopses in place of commands.
WRITTEN = [page for page in manual.pages() if not page.startswith("docs/reference/")]
# Their text names the flags of the benchmark, of the tests, or of SPIRE.
OF_OTHER_PROGRAMS = {"docs/performance.md", "docs/spire.md", "interop/README.md"}
FOREIGN_FLAG = re.compile("--service-account-")


def followed_pages() -> list[object]:
    pages = sorted({page for page in WRITTEN if manual.to_run(page) and page not in ELSEWHERE} | set(GUIDES))
    reasons = {page: GUIDES.get(page, Guide()).slow for page in pages}
    return [pytest.param(page, marks=[pytest.mark.slow(slow)] if slow else []) for page, slow in reasons.items()]


@pytest.mark.parametrize("page", followed_pages())
def test_the_commands_work(sandbox: Sandbox, page: str) -> None:
    assert manual.to_run(page), "the page has nothing to run"
    reader = Reader(sandbox, page)
    GUIDES.get(page, Guide()).follow(reader)
    reader.finish()


def test_the_other_pages_have_their_tests() -> None:
    for page, test in ELSEWHERE.items():
        assert page.removesuffix("README.md") in (INTEROP / "tests" / test).read_text()


def mistake(sandbox: Sandbox, arguments: list[str]) -> str | None:
    """The parser reads what stands before --help, and nothing is run. The usage line then names what is required."""
    done = sandbox.attempt(binary(), *(word for word in arguments if word not in ("--", "...")), "--help")
    if done.returncode:
        return done.stderr
    usage = re.sub(r"\[.*?\]|<.*?>", "", next(line for line in done.stdout.splitlines() if line.startswith("Usage:")))
    long_names = dict(re.findall(r"(-\w), (--[\w-]+)", done.stdout))
    missing = set(re.findall(r"--[\w-]+", usage)) - {long_names.get(word, word.split("=")[0]) for word in arguments}
    return f"{missing} is missing" if missing and "..." not in arguments else None


def test_the_commands_that_are_not_run_here_parse(sandbox: Sandbox) -> None:
    mistakes = [
        f"{page}: {command.text}: {found}"
        for page in WRITTEN
        for block in manual.blocks(page)
        if block.language in manual.SHELLS and (block.excuse or page in ELSEWHERE or GUIDES.get(page, Guide()).slow)
        for command in block.commands()
        for arguments in command.invocations()
        if (found := mistake(sandbox, arguments))
    ]
    assert not mistakes, "\n".join(mistakes)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("A=1 bonafide status --verbose # why not", "unexpected argument"),
        ("true && bonafide node invite --ttl soon --no-token | cat", "invalid value"),
        ("bonafide maintenance -- bonafide entry \\\n make", "unrecognized subcommand"),
        ("X=$(bonafide policy set reports.cedar)", "--audience"),
    ],
)
def test_a_wrong_command_is_noticed(sandbox: Sandbox, line: str, complaint: str) -> None:
    assert complaint in str(mistake(sandbox, manual.Command(line).invocations()[-1]))


def test_no_command_hides_in_another_kind_of_block() -> None:
    for page in WRITTEN:
        for block in manual.blocks(page):
            is_shell = block.language in ("bash", "shell", "zsh") or re.search(r"^(\$ )?bonafide ", block.text, re.M)
            assert block.language in manual.SHELLS or not is_shell, f"{page}: make this an sh block:\n{block.text}"


def unknown_names(code: str, commands: set[str], flags: set[str]) -> list[str]:
    """In a piece of inline code, which may leave out the program's name."""
    words = code.removeprefix("bonafide ").split()
    if not code.startswith(("bonafide ", "--")) and f"bonafide {words[0]}" not in commands:
        return []
    unknown = [flag for flag in re.findall(r"--\w[\w-]*", code) if flag not in flags and not FOREIGN_FLAG.match(flag)]
    command = "bonafide"
    for word in itertools.takewhile(re.compile("[a-z][a-z0-9-]*").fullmatch, words):
        if not any(other.startswith(f"{command} ") for other in commands):
            break
        if (command := f"{command} {word}") not in commands:
            unknown.append(command)
    return unknown


def test_the_text_names_only_commands_and_flags_that_exist(sandbox: Sandbox) -> None:
    reference = sandbox.run(binary(), "manual")
    commands = set(re.findall(r"^#+ `?(bonafide[\w -]*)", reference, re.MULTILINE))
    flags = set(re.findall(r"--[\w-]+", reference))
    assert unknown_names("node join --via X", commands, flags) == ["--via", "bonafide node join"]
    unknown = [
        f"{page}: {name}"
        for page in sorted(set(WRITTEN) - OF_OTHER_PROGRAMS)
        for code in re.findall(r"`\s*([^`\s][^`]*)`", manual.prose(page))
        for name in unknown_names(code, commands, flags)
    ]
    assert not unknown, "\n".join(unknown)


def test_links_lead_somewhere() -> None:
    broken = [
        f"{page}: {target}#{anchor}"
        for page in manual.pages()
        for target, anchor in manual.relative_links(page)
        if not target.exists() or (anchor and anchor not in manual.anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_lists_every_page() -> None:
    listed = {target for target, _ in manual.relative_links("README.md")}
    assert not set((CHECKOUT / "docs").glob("*.md")) - listed
