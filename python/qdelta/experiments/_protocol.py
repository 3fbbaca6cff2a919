"""The command `protocol`: the experiments of "How Linear Attention Remembers", in order."""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from qdelta import Error, memory
from qdelta.experiments import _inputs
from qdelta.experiments._folder import Folder
from qdelta.experiments._settings import Protocol
from qdelta.memory import _hybrid, plots
from qdelta.memory._command import table

Table = dict[str, dict[str, memory.Estimate]]  # By row, and then by column.

_COMPETENCE = 0.8  #: the recall that the paper requires before it intervenes


def _templates(path: Path | None) -> list[memory.Template]:
    if path is None:
        return [memory.Template()]
    try:
        return [memory.Template(**fields) for fields in json.loads(_inputs.read_text(path))]
    except (json.JSONDecodeError, TypeError) as error:
        raise Error(f"{path} is not a JSON list of templates: {error}") from None


class Stages:
    """Every source is made first, so that a bad setting shows before the work begins."""

    def __init__(self, model: Any, text: memory.TextSources, settings: Protocol) -> None:
        count, load, distance = settings.sources, settings.load, settings.distance
        self.study = memory.Study(model, batch_size=settings.batch)
        self.development, self.sources = memory.hold_out(
            text.make(settings.development + count, load, distance), settings.development
        )
        self.restated = {
            "1 update": text.make(count, load, distance, updates=1, seed=1),
            "3 updates": text.make(count, load, distance, updates=3, seed=2),
            "stated twice": text.make(count, load, distance, mentions=2, seed=3),
        }
        self.grid = {
            n: {far: text.make(count, n, far, seed=4) for far in settings.distances}
            for n in settings.loads
        }
        recurrent = [layer.module for layer in memory.layers(model).values()]
        self.hybrid = bool(_hybrid.attention_layers(model, recurrent))

    def scores(self) -> list[list[float]]:
        return [[*at, *score] for at, score in self.study.screen(self.development).scores.items()]

    def tables(self, screen: memory.Screen) -> dict[str, Callable[[], Table]]:
        study, sources = self.study, self.sources
        return {
            "The best head": lambda: _by_row(study.confirm(sources, screen)),
            "Donor writes in the best heads": lambda: self._top_heads(screen),
            "Updates and repeats in the best head": lambda: self._restated(screen),
            "Logit lens": lambda: _by_row(
                {f"block {n}": readout for n, readout in enumerate(study.logit_lens(sources))}
            ),
            "Load against distance": self._load_and_distance,
        } | ({"Carriers in the hybrid": self._carriers} if self.hybrid else {})

    def _top_heads(self, screen: memory.Screen) -> Table:
        counts = [2**n for n in range(len(screen.scores).bit_length())]
        found = self.study.top_heads(self.sources, screen, counts)
        return {f"top {n}": top.effect._asdict() | {"share": top.share} for n, top in found.items()}

    def _restated(self, screen: memory.Screen) -> Table:
        conditions = ["block value", "block residual", "donor write"]
        return {
            f"{kind}: {name}": effect._asdict()
            for kind, sources in self.restated.items()
            for name, effect in self.study.confirm(sources, screen, 1, conditions).items()
        }

    def _load_and_distance(self) -> Table:
        return {
            f"load {n}": {f"recall at {far}": self.study.recall(made) for far, made in row.items()}
            for n, row in self.grid.items()
        }

    def _carriers(self) -> Table:
        return _by_row({"margin shift with the donor's": self.study.carriers(self.sources)})


def _by_row(findings: dict[str, Any]) -> Table:
    return {name: finding._asdict() for name, finding in findings.items()}


def _cell(column: str, estimate: Sequence[float]) -> str:
    is_rate = any(word in column for word in ("recall", "strength", "rate", "share"))
    text = format(memory.Estimate(*estimate), "z.1%" if is_rate else "z.2f")
    return "–" if math.isnan(estimate[0]) else text.replace("-", "−")


def _markdown(title: str, rows: Table) -> str:
    header = ["", *(column.replace("_", " ") for column in next(iter(rows.values())))]
    cells = ([name, *(_cell(*item) for item in row.items())] for name, row in rows.items())
    return table(title, header, cells)


def _draw_load(rows: Table, settings: Protocol, path: Path) -> None:
    curves = {
        f"after {far:,} tokens": {
            n: memory.Estimate(*rows[f"load {n}"][f"recall at {far}"]) for n in settings.loads
        }
        for far in settings.distances
    }
    figure = Figure((6.4, 3.8), layout="constrained")
    plots.recall(curves, ax=figure.subplots()).set_title("Recall, with 95% intervals over sources")
    figure.savefig(path, dpi=100)


def run(
    settings: Protocol,
    model: str,
    fla: bool,
    templates: Path | None,
    text: Path,
    folder: Path,
    device: str | None,
) -> str:
    filler, kinds, device = (
        _inputs.read_text(text),
        _templates(templates),
        _inputs.chosen_device(device),
    )
    loaded, tokenizer = _inputs.load_model(model, fla, device)
    needed = (settings.development + settings.sources) * max(settings.distance, *settings.distances)
    start = filler[: needed * _inputs.CHARACTERS_PER_TOKEN]
    stages = Stages(loaded, memory.TextSources(tokenizer, start, kinds), settings)
    saved = Folder(
        folder,
        settings,
        model=_inputs.fingerprint(loaded),
        text=_inputs.digest(filler),
        templates=[dataclasses.asdict(kind) for kind in kinds],
    )
    recall = memory.Estimate(*saved.kept("results/recall", stages.study.recall, stages.sources))
    parts = [f"Recall is {recall:.1%}. Brackets hold 95% intervals over sources.\n"]
    if recall.mean < _COMPETENCE:
        parts.append(f"**That is under {_COMPETENCE:.0%}, so the interventions mean little.**\n")
    print(f"Running on {device}.", *parts, file=sys.stderr)

    scores = saved.kept("results/screen", stages.scores)
    screen = memory.Screen({(layer, head): memory.Estimate(*s) for layer, head, *s in scores})
    figure = Figure(layout="constrained")
    plots.head_scores(screen, ax=figure.subplots()).set_title("Donor writes, by head")
    figure.savefig(folder / "heads.png", dpi=100)
    parts.append("The best head is number {1} of layer {0}.\n".format(*screen.ranked()[0]))
    for title, measure in stages.tables(screen).items():
        print(title, file=sys.stderr)
        rows = saved.kept(f"results/{title.lower().replace(' ', '-')}", measure)
        parts.append(_markdown(title, rows))
    _draw_load(saved.read("results/load-against-distance"), settings, folder / "load.png")
    return "\n".join(parts)
