"""The interventions of the protocol, by name."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from qdelta._call import bad
from qdelta.memory._arguments import Values
from qdelta.memory._batch import Answers, Batch, Context
from qdelta.memory._edits import (
    AddToState,
    Block,
    Edit,
    PatchOutput,
    ReplaceWrite,
    SetState,
    TurnKey,
)
from qdelta.memory._geometry import random_control, split
from qdelta.memory._head import Head
from qdelta.memory._run import Run, require_edits
from qdelta.memory._sources import Source, differences


class Trial:
    """One question and one head, for which a condition makes edits. The study aims them there.

    A context is "recipient", "donor", "neutral" or "neighbour".
    """

    def __init__(self, trials: "Trials", row: int, layer: int, head: int) -> None:
        self.source: Source = trials.batch.rows[row].source
        #: The positions of the question, and of all but the last token of an answer.
        self.asked: range = trials.batch.rows[row].asked
        self.layer, self.head = layer, head
        self.rng: np.random.Generator = trials.rng
        self._trials, self._row, self._steps = trials, trials.batch.rows[row], trials.steps[layer]
        self._sequences = [s for s, (n, _) in enumerate(trials.batch.sequences) if n == row]

    def recording(self, context: Context) -> Mapping[int, Run]:
        """Of the question after that context, to be the donor of an edit."""
        return self._trials.recording(context)

    def state(self, context: Context) -> Values:
        """[K, V]: the head's state between that context and the question."""
        return self._head(context).state(self.asked.start * self._steps)

    def key(self) -> Values:
        """[K]: of the fact's write of which the question's last token reads the most."""
        head, steps = self._head("recipient"), self._steps
        query = (self.asked.start + len(self._row.question.tokens)) * steps - 1
        read = np.abs(head.access(query).weights) * np.linalg.norm(head.contents(), axis=1)
        writes = [token * steps + step for token in self.source.fact for step in range(steps)]
        key: Values = head.keys()[max(writes, key=read.item)]
        return key

    def _head(self, context: Context) -> Head:
        return self.recording(context)[self.layer].head(self.head, self._sequences[0])


Condition = Callable[[Trial], Edit | Sequence[Edit]]


class Trials:
    """A batch, with the recordings that conditions draw on. Each is made when first needed."""

    def __init__(self, batch: Batch, steps: Mapping[int, int], rng: np.random.Generator) -> None:
        """`steps` has the layers to record, each with its steps for a token."""
        self.batch, self.steps, self.rng = batch, steps, rng
        self._recordings: dict[Context, Mapping[int, Run]] = {}
        self.clean, self._recordings["recipient"] = batch.ask(record=steps)

    def recording(self, context: Context) -> Mapping[int, Run]:
        if context not in self._recordings:
            _require_context([row.source for row in self.batch.rows], context)
            self._recordings[context] = self.batch.ask(context, record=self.steps)[1]
        return self._recordings[context]

    def under(self, condition: Condition, heads: Iterable[tuple[int, int]]) -> Answers:
        edits: list[Edit] = []
        for row, (layer, head) in itertools.product(range(len(self.batch.rows)), heads):
            trial = Trial(self, row, layer, head)
            made = condition(trial)
            made = made if isinstance(made, Sequence) else [made]
            require_edits(made)
            edits += [
                dataclasses.replace(edit, layer=layer, head=head, sequence=sequence)
                for sequence, edit in itertools.product(trial._sequences, made)
            ]
        return self.batch.ask(edits=edits)[0]


def _have(sources: Sequence[Source], context: str) -> bool:
    return all(getattr(source, context, None) is not None for source in sources)


def _require_context(sources: Sequence[Source], context: str) -> None:
    if not _have(sources, context):
        raise bad("sources", f"a {context} context in each", "one without")


def _state_of(trial: Trial, context: Context) -> Edit:
    return SetState(trial.asked.start, trial.recording(context))


def _output_of(trial: Trial, context: Context) -> Edit:
    return PatchOutput(trial.asked, trial.recording(context))


def _change(trial: Trial, context: Context) -> Values:
    return trial.state(context) - trial.state("recipient")


def _parallel(trial: Trial) -> Values:
    """The part of the neighbour's change of the state that lies along the donor's."""
    own = _change(trial, "donor")
    return split(_change(trial, "neighbour"), own).parallel if own.any() else own


def _adding(edit: Callable[[Trial], Values]) -> Condition:
    return lambda trial: AddToState(trial.asked.start, edit(trial))


def _turning(toward: Callable[[Trial], Values]) -> Condition:
    return lambda t: TurnKey(differences(t.source.recipient, t.source.neighbour), toward(t))


# By the context that they need.
_CONDITIONS: dict[Context, dict[str, Condition]] = {
    "donor": {
        "block value": lambda t: Block(t.source.fact, "value"),
        "block residual": lambda t: Block(t.source.fact, "residual"),
        "donor write": lambda t: ReplaceWrite(t.source.fact, t.recording("donor")),
        "donor state": lambda t: _state_of(t, "donor"),
        "donor output": lambda t: _output_of(t, "donor"),
        "donor state, clean output": lambda t: [_state_of(t, "donor"), _output_of(t, "recipient")],
        "random edit": _adding(lambda t: random_control(_change(t, "donor"), t.rng)),
    },
    "neutral": {"neutral state": lambda t: _state_of(t, "neutral")},
    "neighbour": {
        "aligned key": _turning(Trial.key),
        "random key": _turning(lambda t: t.rng.standard_normal(len(t.state("recipient")))),
        "cross-fact edit": _adding(lambda t: _change(t, "neighbour")),
        "cross-fact parallel": _adding(_parallel),
        "cross-fact orthogonal": _adding(lambda t: _change(t, "neighbour") - _parallel(t)),
        "cross-fact random": _adding(lambda t: random_control(_change(t, "neighbour"), t.rng)),
    },
}
_NEEDS = {name: context for context, group in _CONDITIONS.items() for name in group}


class Conditions:
    """The protocol's, and the user's own."""

    def __init__(self, own: Mapping[str, Condition]) -> None:
        if not isinstance(own, Mapping) or not all(map(callable, own.values())):
            raise bad("conditions", "functions of a Trial, by name", repr(own))
        if taken := sorted(own.keys() & {"clean", *_NEEDS}):
            raise bad("conditions", "names that the protocol does not use", taken)
        self._all = {name: _CONDITIONS[needed][name] for name, needed in _NEEDS.items()} | {**own}

    def __getitem__(self, name: str) -> Condition:
        return self._all[name]

    def checked(self, names: Sequence[str] | None, sources: Sequence[Source]) -> list[str]:
        """By default, all that the sources allow."""
        if names is None:
            return [name for name in self._all if _have(sources, _NEEDS.get(name, "donor"))]
        names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        for name in names:
            if name not in self._all:
                raise bad("condition", f"one of {', '.join(map(repr, self._all))}", repr(name))
            _require_context(sources, _NEEDS.get(name, "donor"))
        return names
