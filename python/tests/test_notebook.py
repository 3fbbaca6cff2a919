"""docs/tutorial/tutorial.ipynb, in a Jupyter kernel."""

import json
from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "docs" / "tutorial" / "tutorial.ipynb"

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
    nbclient, nbformat, *_ = (
        pytest.importorskip(name, reason=f"the notebook needs {name}, from the dev group")
        for name in ("nbclient", "nbformat", "ipykernel", "ipywidgets")
    )
    # So that the user's own kernels and profile play no part, and are left alone.
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    plots = sum(cell.source.count("@sliders") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(MOVE_EVERY_SLIDER))

    nbclient.NotebookClient(notebook, startup_timeout=600).execute()

    [widgets] = notebook.metadata.widgets.values()
    shown = [
        out for widget in widgets["state"].values() for out in widget["state"].get("outputs", [])
    ]
    assert ["image/png" in output.get("data", {}) for output in shown] == [True] * plots, shown
    assert int(notebook.cells[-1].outputs[-1].text) == plots > 0
