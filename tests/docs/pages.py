"""The manual's pages, and the blocks, inline code and links in them."""

import re
import textwrap
from typing import NamedTuple

from support.jobs import REPOSITORY

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
_INLINE = re.compile(r"`([^`]+)`")

PAGES = {
    str(path.relative_to(REPOSITORY)): path.read_text()
    for pattern in ("README.md", "docs/**/*.md", "examples/**/*.md", "tests/**/README.md")
    for path in sorted(REPOSITORY.glob(pattern))
}


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


BLOCKS = [
    Block(page, text.count("\n", 0, found.start(3)) + 1, found[2], textwrap.dedent(found[3]))
    for page, text in PAGES.items()
    for found in _FENCED.finditer(text)
]


def blocks(*languages):
    return [block for block in BLOCKS if block.language in languages]


def prose(page):
    return _FENCED.sub("", PAGES[page])


def inline_code(page):
    return [" ".join(code.split()) for code in _INLINE.findall(prose(page))]


def links(page):
    return re.findall(r"\]\(([^)]+)\)", _INLINE.sub("", prose(page)))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
