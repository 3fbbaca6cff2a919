"""your-own-kernel.md, followed as a reader would: each edit gets its stated verdict."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial" / "your-own-kernel.md").read_text("utf-8")
# Each is a listing or a diff, with the quotation that follows it.
HARNESS, *EDITS, FINISHED = re.findall(
    r"^```(python|diff)\n(.*?)^```\n\n((?:>[^\n]*\n)*)", PAGE, re.S | re.M
)
VERDICT = r"\*\*(\w+)\*\*(?:: `(.+)`)?"


def patched(source, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def source_after(edits):
    source = ""
    for language, code, _ in edits:
        source = patched(source, code) if language == "diff" else code
    return source


def defined(name, source):
    names = {}
    exec(source, names)
    return names[name]


@pytest.mark.parametrize("edit", range(len(EDITS)))
def test_the_checker_gives_the_verdict_that_the_page_states(edit):
    kernel = defined("kernel", source_after(EDITS[: edit + 1]))
    report = defined("check", HARNESS[1])(kernel)
    quotation = EDITS[edit][2]
    stated = re.search(f"The checker {VERDICT}", quotation).groups()
    assert (report.verdict, report.diagnosis) == stated, report
    for line in re.finditer(f"On `(.+)` input it {VERDICT}", quotation):
        kind = report.kinds[line[1]]
        assert (kind.verdict, kind.diagnosis) == (line[2], line[3]), report


def test_the_edits_lead_to_the_finished_kernel():
    assert source_after(EDITS) == FINISHED[1]
    assert "The checker **agrees**" in EDITS[-1][2]
