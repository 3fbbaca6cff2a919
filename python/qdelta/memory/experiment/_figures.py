"""The figures of the report."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from qdelta import memory
from qdelta.memory import plots
from qdelta.memory._statistics import over_seeds
from qdelta.memory.experiment import _measure, _task
from qdelta.memory.experiment._model import VARIANTS, RecallModel
from qdelta.memory.experiment._report import Results

_COLOURS = {
    "linear": "#666666",
    "gla": "#cc79a7",
    "deltanet": "#009e73",
    "gdn": "#0072b2",
    "qdelta": "#d55e00",
    "qdelta-fixed": "#e69f00",
}


def draw_recall(results: Results, path: Path) -> None:
    figure = Figure((12, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for ax in (left, right):
        ax.set_prop_cycle(color=[_COLOURS[variant] for variant in results])
    load = _measure.GRID_LOADS[-1]
    by_load, by_distance = {}, {}
    for variant, runs in results.items():
        name = VARIANTS[variant][0]
        by_load[name] = {n: over_seeds(r["recall"][str(n)] for r in runs) for n in _measure.LOADS}
        by_distance[name] = {
            far: over_seeds(run["grid"][f"{load} at {far}"][0] for run in runs)
            for far in _measure.GRID_DISTANCES
        }
    plots.recall(by_load, ax=left).set_title(f"Every fact in {_measure.LENGTH} tokens")
    plots.recall(by_distance, "distance in tokens", ax=right).set_title(
        f"The first of {load} facts"
    )
    left.legend().remove()
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    curves = [*by_load.values(), *by_distance.values()]
    lowest = min(point.mean for curve in curves for point in curve.values())
    left.set_ylim(max(lowest - 0.15, 0), 1.01)
    figure.savefig(path, dpi=100)


def _label(token: int) -> str:
    if token < _task.VALUES:
        return f"v{token}"
    return f"K{token - _task.VALUES}" if token < _task.VALUES + _task.KEYS else "·"


def draw_head(model: RecallModel, result: _measure.Result, path: Path) -> None:
    """The screen of one model, and its best head on a short prompt."""
    scores = {(layer, head): memory.Estimate(*score) for layer, head, *score in result["screen"]}
    screen = memory.Screen(scores)
    layer, number = screen.ranked()[0]
    prompt, _ = _task.batch(np.random.default_rng(0), rows=1, load=5, length=22)
    with torch.no_grad(), memory.record(model, [layer]) as recording:
        model(prompt)
    head, tokens = recording[layer].head(number), prompt[0].tolist()
    labels = [_label(token) for token in tokens]
    values = [at for at, token in enumerate(tokens) if token < _task.VALUES]

    figure = Figure((13, 4.2), layout="constrained")
    spacing = {"wspace": 0.08}
    left, middle, right = figure.subplots(1, 3, width_ratios=[0.55, 1, 1], gridspec_kw=spacing)
    plots.head_scores(screen, ax=left).set_title("Donor writes, by head")
    plots.access_map(head, labels=labels, ax=middle).set_title(f"Layer {layer}, head {number}")
    plots.retention(head, values, labels=labels, ax=right).set_title("Its writes at the values")
    figure.savefig(path, dpi=100)
