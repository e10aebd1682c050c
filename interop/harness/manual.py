"""Reads the manual's pages: their blocks, commands, links and anchors."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness.peers import CHECKOUT

SHELLS = ("sh", "console")
_BLOCK_OR_HEADING = re.compile(
    r"^(?: *<!-- not run: (?P<excuse>[^\n]+) -->\n)?(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^ *```$"
    r"|^#+ (?P<heading>[^\n]+)",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Command:
    """A line with its continuations, or a comment. `shown` is the output that a `console` block gives for it."""

    text: str
    shown: str | None = None

    def invocations(self) -> list[list[str]]:
        """The arguments of each `bonafide` in it."""
        lexer = shlex.shlex(self.text.replace("\\\n", " ").split("\n")[0], posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        found, words = [], list[str]()
        for word in [*lexer, ";"]:
            if word and set(word) <= set(lexer.punctuation_chars):
                found.append(words)
                words = []
            elif word in ("--", "sudo"):
                found.append([*words, word])
                words = []
            elif words or not re.match(r"\w+=", word):
                words.append(word)
        return [words[1:] for words in found if words[:1] == ["bonafide"]]


@dataclass(frozen=True)
class Block:
    heading: str
    language: str
    text: str
    # Why it is not run.
    excuse: str | None

    def commands(self) -> list[Command]:
        if self.language == "console":
            pairs = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", self.text, re.MULTILINE)
            assert self.text.startswith("$ "), f"a console block begins with `$ `:\n{self.text}"
            return [Command(text, shown) for text, shown in pairs]
        here_document, continued = r".*<<'?(\w+)'?.*\n(?:.*\n)*?\1$", r"(?:.*(?:\\|\||&&)\n)*.+"
        return [Command(found[0]) for found in re.finditer(f"{here_document}|{continued}", self.text, re.MULTILINE)]


def pages() -> list[str]:
    """Their paths from the checkout's root."""
    patterns = ("README.md", "docs/**/*.md", "examples/**/*.md", "interop/README.md")
    return sorted(str(path.relative_to(CHECKOUT)) for pattern in patterns for path in CHECKOUT.glob(pattern))


def blocks(page: str) -> list[Block]:
    found, heading = [], ""
    for match in _BLOCK_OR_HEADING.finditer((CHECKOUT / page).read_text()):
        if match["heading"]:
            heading = match["heading"]
        else:
            text = re.sub(f"^{match['indent']}", "", match["text"], flags=re.MULTILINE)
            found.append(Block(heading, match["language"], text, match["excuse"]))
    return found


def to_run(page: str) -> list[Block]:
    return [block for block in blocks(page) if block.language in SHELLS and not block.excuse]


def prose(page: str) -> str:
    return _BLOCK_OR_HEADING.sub(lambda match: match["heading"] or "", (CHECKOUT / page).read_text())


def anchors(path: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    found, seen = set(), Counter[str]()
    for match in _BLOCK_OR_HEADING.finditer(path.read_text()):
        if match["heading"]:
            slug = re.sub(r"[^\w\- ]", "", match["heading"].lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def relative_links(page: str) -> list[tuple[Path, str]]:
    """Each target, with its anchor."""
    here, text = CHECKOUT / page, re.sub(r"`[^`\n]*`", "", prose(page))
    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", text)
    return [((here.parent / path).resolve() if path else here, anchor) for path, anchor in links]
