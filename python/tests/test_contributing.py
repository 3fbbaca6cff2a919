import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs" / "how-to"
PAGE = (DOCS / "contributing.md").read_text("utf-8")


def test_the_example_of_a_new_rule_meets_its_equation():
    [code] = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    names = {}
    exec(code, names)
    assert names["state"].any()


def test_the_files_that_it_sends_a_contributor_to_exist():
    paths = re.findall(r"\]\(([^#)]+)", PAGE)
    assert paths
    assert [path for path in paths if not (DOCS / path).exists()] == []
