"""Adds what only the site needs, so that the pages stay plain Markdown."""

import re

from sphinx.application import Sphinx


def toctree(caption: str, entries: list[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *entries, "```", ""])


def append_toctrees(app: Sphinx, page: str, source: list[str]) -> None:
    """Makes the sidebar from the tables of index.md."""
    if page != "index":
        return
    for caption, section in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", source[0], re.S | re.M):
        rows = re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", section, re.M)
        source[0] += toctree(caption, [f"{title} <{path}>" for title, path in rows])
    source[0] += toctree("API from the sources", ["api/cpp", "api/c", "api/python"])


def unlink_folders(app: Sphinx, page: str, source: list[str]) -> None:
    """Sphinx copies a source file that a page links to, but it cannot copy a folder."""
    folder = (app.srcdir / page).parent
    source[0] = re.sub(
        r"\[([^][]+)\]\((\.\./[\w./-]+)\)",
        lambda link: link[1] if (folder / link[2]).is_dir() else link[0],
        source[0],
    )


def setup(app: Sphinx) -> None:
    app.connect("source-read", append_toctrees)
    app.connect("source-read", unlink_folders)
