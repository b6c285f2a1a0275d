"""Every relative link and anchor in the Markdown files resolves."""

import functools
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@functools.cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    """Yields the target of each link and image on the page."""
    for block in parse(page):
        for token in block.children or []:
            if token.type == "link_open":
                yield token.attrs["href"]
            elif token.type == "image":
                yield token.attrs["src"]


def anchors(page):
    """Yields the anchor that GitHub gives each heading. A repeated heading gets the suffix -1, -2 and so on."""
    seen = Counter()
    for opening, heading in pairwise(parse(page)):
        if opening.type == "heading_open":
            text = "".join(token.content for token in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    if not target.exists():
        return False
    if url.fragment and target.suffix == ".md":
        return unquote(url.fragment) in anchors(target)
    return True


def broken_links(page):
    return [link for link in links(page) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_a_missing_file_image_or_anchor_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# etcd's `--flag`\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n\n"
        "[a](#top) [b](other.md#etcds---flag) [c](other.md#twice-1) [d](https://example.com/x#y) `[e](code.md)`\n\n"
        "[f](gone.md) ![g](gone.png) [h](#gone)\n\n"
        "| table |\n|---|\n| [i](other.md#comment) |\n"
    )
    assert broken_links(page) == ["gone.md", "gone.png", "#gone", "other.md#comment"]
