import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples" / "python").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_meets_its_own_checks(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
