"""Reads the README and the pages under docs/: their code blocks, links and headings."""

import dataclasses
import re

import toy
from markdown_it import MarkdownIt

PAGES = ["README.md", *sorted(str(p.relative_to(toy.ROOT)) for p in toy.ROOT.glob("docs/**/*.md"))]
RUNNABLE = ("python", "sh")
# Any other name is refused, so that a block cannot go untested by being called "bash" or "py".
NOT_CODE = ("text", "gin", "json", "jsonl", "csv", "tsv", "yaml", "toml")


@dataclasses.dataclass(frozen=True)
class Block:
    """A fenced block. One with a `file` is saved, and one with a `reason` is not run."""

    page: str
    line: int
    language: str
    text: str
    file: str | None
    reason: str | None

    def __str__(self):
        return f"{self.page}:{self.line}"


def tokens_of(page):
    return MarkdownIt().enable("table").parse((toy.ROOT / page).read_text(encoding="utf-8"))


def blocks_of(page):
    tokens, blocks = tokens_of(page), []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("fence", "code_block"):
            comment = before.content if before and before.type == "html_block" else ""
            reason = re.fullmatch(r"<!-- not run: (\S.*) -->\s*", comment, re.DOTALL)
            title = re.search(r'title="(.+)"', token.info)
            language = token.info.partition(" ")[0]
            details = (title and title[1], reason and reason[1])
            blocks.append(Block(page, token.map[0] + 1, language, token.content, *details))
    return blocks


def links_of(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    return [token.attrs["href"] for token in inline if token.type == "link_open"]


def anchors_of(page):
    """Returns the anchors that GitHub gives a page's headings."""
    tokens = tokens_of(page)
    headings = (tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
