"""Shows the `#:` comments of a Python class's fields, which AutoAPI leaves out."""

from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer

PACKAGE = Path(__file__).parents[2] / "python" / "qdelta"

# Without the module, because a class is documented where it is exported.
COMMENTS = {
    key: lines
    for file in PACKAGE.rglob("*.py")
    for key, lines in ModuleAnalyzer.for_file(file, file.stem).find_attr_docs().items()
}


def add_comment(app: Sphinx, what: str, name: str, member: Any, *_: object) -> None:
    if what == "attribute" and not member.docstring:
        owner, field = name.split(".")[-2:]
        comment = "\n".join(COMMENTS.get((owner, field), []))
        member.docstring = comment.replace("|", r"\|")  # an absolute value, and not markup


def setup(app: Sphinx) -> None:
    # The only event that AutoAPI raises for a member without a docstring.
    app.connect("autoapi-skip-member", add_comment)
