"""What the README says of speed is what the tables of the performance pages say."""

import importlib
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def chart(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    return importlib.import_module("speed_chart")


def test_the_chart_was_drawn_from_the_tables_as_they_are(chart):
    with Image.open(ROOT / "docs/images/speed.png") as image:
        drawn = image.info["Description"]
    assert drawn == chart.description(), "run python docs/speed_chart.py"


def test_the_geometric_mean_is_that_of_the_table(chart):
    mean = chart.gpu_table()[-1]
    assert mean["Call"].startswith("Geometric mean")
    assert f"| {mean['Ratio']}× the fastest of" in (ROOT / "README.md").read_text("utf-8")
