"""docs/tutorial/tutorial.ipynb, cell by cell in IPython."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "docs" / "tutorial" / "tutorial.ipynb"

# Without a Jupyter kernel, because nbclient sometimes hangs on cells that show widgets.
RUN_CELLS = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

shell = InteractiveShell.instance()
shown = 0
for cell in json.load(sys.stdin):
    with capture_output(stdout=False, stderr=False) as captured:
        shell.run_cell(cell).raise_error()
    shown += any("image/png" in output.data for output in captured.outputs)
print(shown)
"""

# `interact` shows an exception without raising it, so each plot is also called directly. Its data
# are compared and not its pixels, because a title alone may change with a gate.
MOVE_EVERY_SLIDER = """
def plotted(plot, gates):
    plot(**gates)
    artists = [artist for axes in plt.gcf().axes for artist in (*axes.lines, *axes.images)]
    data = [a.get_array() if hasattr(a, "get_array") else a.get_ydata() for a in artists]
    plt.close("all")
    return np.concatenate([np.ravel(values) for values in data])

plt.show = lambda: None
plots = [value for value in globals().values() if "widget" in getattr(value, "__dict__", ())]
for plot in plots:
    start = plot.widget.kwargs
    assert set(start) == {"beta", "alpha", "lam"}
    before = plotted(plot, start)
    for slider in plot.widget.kwargs_widgets:
        name = {"β": "beta", "α": "alpha", "λ": "lam"}[slider.description]
        for end in {slider.min, slider.max} - {slider.value}:
            after = plotted(plot, start | {name: end})
            assert not np.allclose(before, after, atol=1e-3), (plot.__name__, name, end)
print(len(plots))
"""


def test_the_notebook_is_stored_without_outputs():
    notebook = json.loads(NOTEBOOK.read_text("utf-8"))
    assert "widgets" not in notebook["metadata"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook["cells"])


def test_the_notebook_runs_and_its_plots_respond_to_every_gate(monkeypatch, tmp_path):
    pytest.importorskip("ipywidgets", reason="the notebook needs ipywidgets, from the dev group")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))  # the user's own profile is left alone
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    notebook = json.loads(NOTEBOOK.read_text("utf-8"))
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]

    script = json.dumps([*cells, MOVE_EVERY_SLIDER])
    command = [sys.executable, "-X", "utf8", "-c", RUN_CELLS]
    run = subprocess.run(command, input=script, capture_output=True, encoding="utf-8", check=False)

    assert run.returncode == 0, run.stdout + run.stderr
    responding, shown = map(int, run.stdout.split()[-2:])
    assert responding == shown == "".join(cells).count("@sliders") > 0
