"""The tables and the figure of `compare`: means over seeds, with Student's 95% intervals."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qdelta.experiments._settings import COMPARISONS, RULES, Compare
from qdelta.experiments._tasks import HOMES, overwritten_cases
from qdelta.memory._arguments import Values
from qdelta.memory._command import cell, table
from qdelta.memory._statistics import over_seeds

Runs = list[dict[str, Any]]  # By seed.
Results = dict[str, Runs]  # By rule.

_LEARNED = 50  #: percent
_COLOURS = {"gdn": "#999999", "qdelta": "#56b4e9", "authors": "#e69f00"}


def _perplexity(runs: Runs) -> Values:
    return np.array([run.get("perplexity", math.nan) for run in runs])


def _recall(runs: Runs, task: str, *cases: int | str) -> Values:
    """In percent, by seed, over those cases. NaN where a run diverged."""
    cells = [[run[task][str(n)] if task in run else math.nan for n in cases] for run in runs]
    return np.asarray(100 * np.mean(cells, axis=1))


def _endpoints(runs: Runs, settings: Compare) -> dict[str, Values]:
    updated = [name for name, (updates, _) in overwritten_cases(settings).items() if updates]
    return {
        "perplexity": _perplexity(runs),
        "needle (%)": _recall(runs, "needle", *settings.lengths),
        "overwritten (%)": _recall(runs, "overwritten", *updated),
    }


def _differences(title: str, results: Results, settings: Compare) -> str:
    """Seed by seed, because a seed fixes the training data, over the seeds that both have."""
    header, rows = ["", *_endpoints(next(iter(results.values())), settings)], []
    for pair in COMPARISONS[title]:
        cells = ["not run"] * (len(header) - 1)
        if {*pair} <= results.keys():
            seeds = min(len(results[rule]) for rule in pair)
            first, second = (_endpoints(results[rule][:seeds], settings) for rule in pair)
            cells = [cell(first[name] - second[name], 1, 2) for name in first]
        rows.append([" less ".join(RULES[rule][0] for rule in pair), *cells])
    return table(title, header, rows)


def _unlearned(results: Results, task: str, easiest: int | str) -> list[str]:
    if any((_recall(runs, task, easiest) >= _LEARNED).any() for runs in results.values()):
        return []
    return [
        f'**No model reaches {_LEARNED}% on the easiest case of "{task}", so that task cannot rank '
        "the rules.** Raise --tokens or --fact-share.\n"
    ]


def report(results: Results, settings: Compare) -> str:
    notes = [
        f"**{RULES[rule][0]} diverged with seed {seed}:** {run['diverged']}.\n"
        for rule, runs in results.items()
        for seed, run in enumerate(runs)
        if "diverged" in run
    ]
    notes += _unlearned(results, "needle", min(settings.lengths))
    cases = overwritten_cases(settings)
    notes += _unlearned(results, "overwritten", min(cases, key=cases.__getitem__))
    notes.append(
        "Each figure is a mean over seeds, ± half its 95% interval if there are several.\n"
    )
    sizes, needles, overwritten = [], [], []
    for rule, runs in results.items():
        name, parameters = RULES[rule][0], max(run.get("parameters", 0) for run in runs)
        size = f"{parameters:,}" if parameters else "–"
        sizes.append([name, size, cell(_perplexity(runs), 1, 2), str(len(runs))])
        needles.append([name, *(cell(_recall(runs, "needle", n), 1) for n in settings.lengths)])
        overwritten.append([name, *(cell(_recall(runs, "overwritten", n), 1) for n in cases)])
    tables = [
        *(_differences(title, results, settings) for title in COMPARISONS),
        table("Held-out perplexity", ["", "parameters", "perplexity", "seeds"], sizes),
        table("Needle retrieval (%)", ["tokens after it", *map(str, settings.lengths)], needles),
        table(
            f"The latest value (%; chance is {100 / len(HOMES.values):.1f})",
            ["updates, and tokens after them", *cases],
            overwritten,
        ),
    ]
    return "\n".join(notes + tables)


def draw_recall(results: Results, settings: Compare, path: Path) -> None:
    """The rules of the main comparison side by side, in each case of each task."""
    figure = Figure((10, 3.8), layout="constrained")
    cases = overwritten_cases(settings)
    panels: dict[str, tuple[list[str], str]] = {
        "needle": ([str(n) for n in settings.lengths], "tokens after the needle"),
        "overwritten": (list(cases), "updates of the fact, and tokens after them"),
    }
    shown = [rule for rule in _COLOURS if rule in results]
    for ax, (task, (names, label)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for number, rule in enumerate(shown):
            seeds = np.array([_recall(results[rule], task, name) for name in names])
            places = np.arange(len(names)) + 0.27 * (number - (len(shown) - 1) / 2)
            ax.bar(places, seeds.mean(1), 0.25, color=_COLOURS[rule], label=RULES[rule][0])
            ax.plot(places, seeds, ".", color="black", markersize=4, clip_on=False)
        ax.set_xticks(range(len(names)), [name.replace(" at", "\nat") for name in names])
        ax.set(xlabel=label, ylabel=f"{task} (%)", ylim=(0, 100))
        ax.spines[["top", "right"]].set_visible(False)
    title = "Bars are means, and each dot is a seed."
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3, title=title)
    figure.savefig(path, dpi=100)


def draw(results: Results, settings: Compare, path: Path) -> None:
    """A panel for each endpoint, and a line in it for each rule."""
    figure = Figure((10, 1.2 + 0.3 * len(results)), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for line, runs in enumerate(results.values()):
        for ax, (name, seeds) in zip(panels, _endpoints(runs, settings).items(), strict=True):
            mean, _, high = over_seeds(seeds)
            # The interval of two seeds is 13 times as wide as they are apart, and fills the panel.
            half = high - mean if len(seeds) > 2 else None
            ax.errorbar(mean, line, xerr=half, fmt="o", color="#0072b2", capsize=3)
            ax.plot(seeds, [line] * len(seeds), "|", color="black")
            ax.set_xlabel(name)
            ax.grid(axis="x", color="0.9")
    # One rule's interval can be many times as wide as the spread of all the rules.
    found = [p for runs in results.values() for p in _perplexity(runs) if math.isfinite(p)]
    if len(set(found)) > 1:
        margin = (max(found) - min(found)) / 5
        panels[0].set_xlim(min(found) - margin, max(found) + margin)
    for ax in panels[1:]:
        ax.set_xlim(-2, 102)
    panels[0].set_yticks(range(len(results)), [RULES[rule][0] for rule in results])
    panels[0].set_ylim(len(results) - 0.5, -0.5)
    figure.suptitle("Means, with 95% intervals from three seeds on. Each black mark is a seed.")
    figure.savefig(path, dpi=100)
