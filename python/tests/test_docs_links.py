"""Every link in the README and the manual leads somewhere, as GitHub shows them."""

import json
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md")), *sorted(DOCS.glob("*/*.ipynb"))]


def parse(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    return MarkdownIt().enable("table").parse(text)


def anchors(page):
    tokens, seen = parse(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(part.content for part in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def relative_links(page):
    """Yields each link as it is written, with the file and the anchor that it names."""
    for token in parse(page):
        for part in token.children or ():
            link = part.attrGet("href") or part.attrGet("src")
            if link and not (url := urlsplit(link)).scheme:
                target = page.parent / unquote(url.path) if url.path else page
                yield link, target.resolve(), unquote(url.fragment)


def broken_links(page):
    return [
        link
        for link, target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `first`, part\n# Twice\n# Twice\n```\n# code\n[a](in-code.md)\n```\n"
        "[a](#the-first-part) [a](page.md#twice-1) [a](#code) [a](gone.md) ![a](gone.png)\n\n"
        "| a |\n|---|\n| [a](page.md#twice-2) |\n"
    )
    assert broken_links(page) == ["#code", "gone.md", "gone.png", "page.md#twice-2"]


def test_the_index_lists_every_page():
    listed = {target for _, target, _ in relative_links(DOCS / "index.md")}
    assert set(DOCS.glob("*/*.md")) - listed == set()


def test_the_pages_that_the_sources_name_exist():
    patterns = ["Makefile", "pyproject.toml", ".ci/run", "CMakeLists.txt"]
    for folder in ("bench", "cmake", "examples", "include", "python", "src", "tests"):
        patterns += [f"{folder}/**/*.{end}" for end in ("[ch]*", "py", "sh", "txt")]
    files = [file for pattern in patterns for file in ROOT.glob(pattern) if file.is_file()]
    named = {name for file in files for name in re.findall(rb"docs/[\w/-]+\.md", file.read_bytes())}
    assert named
    assert [name for name in named if not (ROOT / name.decode()).exists()] == []
