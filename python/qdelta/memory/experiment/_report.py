"""The tables, in Markdown. Each figure is a mean over seeds, with Student's 95% interval."""

from collections.abc import Callable, Sequence

import numpy as np

from qdelta.memory._command import cell, table
from qdelta.memory.experiment._measure import GRID_DISTANCES, GRID_LOADS, LOADS, Result
from qdelta.memory.experiment._model import VARIANTS

Results = dict[str, list[Result]]  # By variant, and then by seed.


def _by_variant(
    title: str, header: Sequence[str], results: Results, cells: Callable[[list[Result]], list[str]]
) -> str:
    rows = ([VARIANTS[variant][0], *cells(runs)] for variant, runs in results.items())
    return table(title, ["", *header], rows)


def _recall(runs: list[Result]) -> list[str]:
    recalls = [cell(run["recall"][str(load)] for run in runs) for load in LOADS]
    return [f"{runs[0]['parameters']:,}", *recalls]


def _differences(results: Results) -> str:
    """Seed by seed, because a seed fixes the training data."""
    rows = []
    for other, runs in results.items():
        pairs = [(a["recall"], b["recall"]) for a, b in zip(results["qdelta"], runs, strict=True)]
        cells = [cell(a[str(load)] - b[str(load)] for a, b in pairs) for load in LOADS]
        rows += [[VARIANTS[other][0], *cells]] if other != "qdelta" else []
    header = ["Q-Delta less", *(f"{load} facts" for load in LOADS)]
    return table("Differences in recall (points)", header, rows)


def _theory(runs: list[Result]) -> list[str]:
    def of(name: str) -> list[float]:
        return [run["theory"][name] for run in runs]

    means = [cell(of(name), 1, 3) for name in ("beta_a", "drift", "cosine")]
    largest = [f"{max(of('max_growth')):.4f}", f"{max(of('max_state_norm')):.0f}"]
    return [*means, cell(of("contracts")), cell(of("may_grow")), *largest]


def _effects(title: str, results: Results, scope: str, columns: list[tuple[str, str]]) -> str:
    def cells(runs: list[Result]) -> list[str]:
        return [
            cell((run[scope][name][of][0] for run in runs), 1 if of == "margin_shift" else 100)
            for name, of in columns
        ]

    header = [f"{name}: {of.replace('_', ' ')}" for name, of in columns]
    return _by_variant(title, header, results, cells)


def _load_and_distance(results: Results) -> str:
    """From one start, four times the load against four times the distance."""
    few, many, near, far = GRID_LOADS[-2], GRID_LOADS[-1], GRID_DISTANCES[0], GRID_DISTANCES[-1]

    def cells(runs: list[Result]) -> list[str]:
        start, distant, loaded, both = (
            np.array([run["grid"][f"{load} at {distance}"][0] for run in runs])
            for load in (few, many)
            for distance in (near, far)
        )
        return [cell(start), cell(start - loaded), cell(start - distant), cell(loaded - both)]

    header = [f"{few} facts, {near} tokens away", f"lost at {many} facts", f"lost at {far} tokens"]
    header.append(f"lost at {far} tokens, with {many} facts")
    return _by_variant("Load against distance (%)", header, results, cells)


def _warnings(results: Results) -> list[str]:
    failed = [
        f"{variant} with seed {seed}"
        for variant, runs in results.items()
        for seed, run in enumerate(runs)
        if run["recall"][str(LOADS[0])] < 0.8
    ]
    warning = f"**Recall of {LOADS[0]} facts is under 80%, so these need more steps:**"
    return [f"{warning} {', '.join(failed)}.\n"] if failed else []


def report(results: Results) -> str:
    loads = ["parameters", *(f"{load} facts" for load in LOADS)]
    theory = ["βa", "drift", "cosine", "0 < βa < 2 (%)", "growth > 1 (%)", "max growth", "max ‖S‖"]
    writes = [("clean", "recall"), ("block value", "recall"), ("block residual", "recall")]
    writes += [("donor write", "edit_strength"), ("donor write", "break_rate")]
    reads = ["donor state", "donor output", "donor state, clean output", "random edit"]
    shifts = [(name, "margin_shift") for name in reads] + [("neutral state", "recall")]
    tables = [
        *_warnings(results),
        _by_variant("Recall (%)", loads, results, _recall),
        *([_differences(results)] if "qdelta" in results and len(results) > 1 else []),
        _by_variant("The theory's quantities", theory, results, _theory),
        _effects("Writes of the best head (%)", results, "best_head", writes),
        _effects("Writes of all heads in its layer (%)", results, "best_layer", writes),
        _effects("State and output of the best head (logits, %)", results, "best_head", shifts),
        _load_and_distance(results),
    ]
    return "\n".join(tables)
