import functools
import re
import runpy
from pathlib import Path

import pytest

import qdelta

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples" / "python").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_meets_its_own_checks(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", ["reference/python.md", "how-to/training.md", "how-to/serving.md"])
def test_the_code_in_the_docs_runs(page, monkeypatch):
    # test_check.py has the whole check of our own kernel.
    monkeypatch.setattr(qdelta, "assert_correct", functools.partial(qdelta.assert_correct, cases=4))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
        if "qdelta.distributed" not in block:
            exec(block, names)
    if "test_kernel" in names:
        names["test_kernel"]()
    assert names["out"].any()
