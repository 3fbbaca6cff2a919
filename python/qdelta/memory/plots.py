"""Plots of the analysis. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qdelta._call import bad
from qdelta.memory._arguments import Values, index
from qdelta.memory._findings import Screen
from qdelta.memory._head import Head, Write
from qdelta.memory._statistics import Estimate

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("plots need matplotlib: pip install 'qdelta[plots]'") from error

__all__ = ["access_map", "head_scores", "recall", "retention"]

_MARKERS = "osD^vPX"


def _axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _signed_image(ax: Axes, values: Values, meaning: str, **keywords: Any) -> float:
    """Zero is white, and NaN grey. Returns the end of the scale."""
    limit = float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
    colours = pyplot.get_cmap("RdBu_r").with_extremes(bad="0.85")
    image = ax.imshow(values, colours, vmin=-limit, vmax=limit, interpolation="none", **keywords)
    ax.figure.colorbar(image, ax=ax, label=meaning, shrink=0.85)
    return limit


def _require_labels(labels: Sequence[str] | None, head: Head) -> None:
    if labels is not None and len(labels) != len(head):
        raise bad("labels", f"one for each of the {len(head)} tokens", len(labels))


def access_map(
    head: Head,
    write: Write = "value",
    *,
    reader: int = 0,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How much each query reads of each write: the weight times the norm of the content."""
    _require_labels(labels, head)
    sizes = head.scale * np.linalg.norm(head.contents(write), axis=1)
    parts = head.access_map(write, reader) * sizes
    parts[np.triu_indices(len(head), 1)] = np.nan
    ax = _axes(ax)
    _signed_image(ax, parts, "signed size of the write in the output")
    ax.set(xlabel="write", ylabel="query")
    for axis, rotation in ((ax.xaxis, 90), (ax.yaxis, 0)):
        if labels is None:
            axis.set_major_locator(MaxNLocator(integer=True))
        else:
            axis.set_ticks(range(len(head)), labels, rotation=rotation, fontsize="x-small")
    return ax


def retention(
    head: Head,
    tokens: Iterable[int],
    write: Write = "value",
    *,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The norm of what is left of each of the tokens' writes, over time."""
    _require_labels(labels, head)
    chosen = [index("tokens", token, len(head)) for token in tokens]
    if not chosen:
        raise bad("tokens", "at least one", "none")
    ax = _axes(ax)
    for token in chosen:
        name = str(token) if labels is None else f"{token}: {labels[token]}"
        left = head.fading(token, write)[token:]
        ax.plot(range(token, len(head)), left, marker="o", markevery=[0], label=name)
    ax.set(xlabel="token", ylabel="norm of the write in the state", ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(title="write", fontsize="small", frameon=False)
    return ax


def head_scores(screen: Screen, *, ax: Axes | None = None) -> Axes:
    """The score of each head, by layer. A small grid has its numbers, and a large one a star."""
    layers = sorted({layer for layer, _ in screen.scores})
    grid = np.full((len(layers), max(head for _, head in screen.scores) + 1), np.nan)
    for (layer, head), score in screen.scores.items():
        grid[layers.index(layer), head] = score.mean
    ax = _axes(ax)
    limit = _signed_image(ax, grid, "mean margin shift (logits)", aspect="auto")
    ax.set(xlabel="head", ylabel="layer")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_yticks(range(len(layers)), map(str, layers))
    small = max(grid.shape) <= 8
    for layer, head in screen.ranked()[: None if small else 1]:
        mean = screen.scores[layer, head].mean
        colour = "white" if abs(mean) > 0.6 * limit else "black"
        mark = f"{mean:z.2f}" if small else "★"
        ax.text(head, layers.index(layer), mark, color=colour, ha="center", va="center")
    return ax


def recall(
    curves: Mapping[str, Mapping[int, Estimate]],
    against: str = "facts in the context",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Recall against load, or against distance: named curves, with their intervals side by side."""
    places = sorted({place for curve in curves.values() for place in curve})
    if not places or places[0] < 1 or not all(curves.values()):
        raise bad("curves", "estimates at loads or distances of 1 or more", places)
    ax = _axes(ax)
    spacing = np.diff(np.log2(places)).min(initial=1) * 0.6 / max(len(curves), 4)
    for number, (name, curve) in enumerate(curves.items()):
        mean, low, high = np.array([curve[place] for place in sorted(curve)]).T
        shifted = np.array(sorted(curve)) * 2 ** (spacing * (number - (len(curves) - 1) / 2))
        marker = _MARKERS[number % len(_MARKERS)]
        (line,) = ax.plot(shifted, mean, ":", linewidth=0.8, marker=marker, label=name)
        ax.vlines(shifted, low, high, color=line.get_color())
    ax.set_xscale("log", base=2)
    ax.set_xticks(places, map(str, places))
    ax.minorticks_off()
    ax.set(xlabel=against, ylabel="recall", ylim=(0, 1.03))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(fontsize="small", frameon=False)
    return ax
