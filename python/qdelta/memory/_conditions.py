"""The interventions of the protocol, by name."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qdelta._call import bad
from qdelta.memory._batch import Answers, Batch, Context, Row
from qdelta.memory._edits import AddToState, Block, Edit, PatchOutput, ReplaceWrite, SetState
from qdelta.memory._geometry import random_control
from qdelta.memory._run import Run


class Trial:
    """A batch, with the recordings that conditions draw on. Each is made when first needed."""

    def __init__(self, batch: Batch, layers: Iterable[int], rng: np.random.Generator) -> None:
        self.rng, self._batch, self._layers = rng, batch, set(layers)
        self._recordings: dict[Context, Mapping[int, Run]] = {}
        self.clean, self._recordings["recipient"] = batch.ask(record=self._layers)

    def __getitem__(self, context: Context) -> Mapping[int, Run]:
        if context not in self._recordings:
            self._recordings[context] = self._batch.ask(context, record=self._layers)[1]
        return self._recordings[context]

    def under(self, condition: str, heads: Iterable[tuple[int, int]]) -> Answers:
        edits: list[Edit] = []
        for (sequence, row), (layer, head) in itertools.product(enumerate(self._batch.rows), heads):
            at = {"layer": layer, "head": head, "sequence": sequence}
            edits += [make(self, row, at) for make in CONDITIONS[condition]]
        return self._batch.ask(edits=edits)[0]


Maker = Callable[[Trial, Row, dict[str, Any]], Edit]


def _state_of(context: Context) -> Maker:
    return lambda trial, row, at: SetState(row.asked.start, trial[context], **at)


def _output_of(context: Context) -> Maker:
    return lambda trial, row, at: PatchOutput(row.asked, trial[context], **at)


def _random_edit(trial: Trial, row: Row, at: dict[str, Any]) -> Edit:
    """Of the same norm as the swap of states."""
    donor, clean = (
        recording[at["layer"]].head(at["head"], at["sequence"]).state(row.asked.start)
        for recording in (trial["donor"], trial["recipient"])
    )
    return AddToState(row.asked.start, random_control(donor - clean, trial.rng), **at)


CONDITIONS: dict[str, list[Maker]] = {
    "block value": [lambda _, row, at: Block(row.source.fact, "value", **at)],
    "block residual": [lambda _, row, at: Block(row.source.fact, "residual", **at)],
    "donor write": [lambda trial, row, at: ReplaceWrite(row.source.fact, trial["donor"], **at)],
    "donor state": [_state_of("donor")],
    "donor output": [_output_of("donor")],
    "donor state, clean output": [_state_of("donor"), _output_of("recipient")],
    "neutral state": [_state_of("neutral")],
    "random edit": [_random_edit],
}


def checked_conditions(names: Sequence[str] | None, have_neutral: bool) -> list[str]:
    """By default, all that the sources allow."""
    if names is None:
        return [name for name in CONDITIONS if have_neutral or name != "neutral state"]
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in names:
        if name not in CONDITIONS:
            raise bad("condition", f"one of {', '.join(map(repr, CONDITIONS))}", repr(name))
    if "neutral state" in names and not have_neutral:
        raise bad("sources", "a neutral context in each, for a neutral state", "one without")
    return names
