"""Asks a model the questions of some sources, all in one batch."""

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from qdelta._call import bad
from qdelta.memory._arguments import Values
from qdelta.memory._edits import Edit
from qdelta.memory._run import Run
from qdelta.memory._session import intervene
from qdelta.memory._sources import Question, Source, tokens_of

Context = Literal["recipient", "donor", "neutral", "neighbour"]
Ids = tuple[int, ...]


class Row(NamedTuple):
    source: Source
    question: Question

    @property
    def answers(self) -> list[Ids]:
        """Those that are scored: the recipient's, the donor's, and the choices."""
        named = (self.question.answer, self.source.donor_answer, *(self.source.choices or ()))
        return [tokens_of(answer) for answer in named]

    @property
    def continuations(self) -> list[Ids]:
        """The fewest that the model has to read after the question, to score every answer."""
        read = sorted({answer[:-1] for answer in self.answers})
        return [a for a, b in itertools.pairwise(read) if b[: len(a)] != a] + read[-1:]

    @property
    def asked(self) -> range:
        """Where the question stands in the prompt, with all but the last token of an answer."""
        start = len(self.source.recipient)
        return range(start, start + len(self.question.tokens) + max(map(len, self.answers)) - 1)


class Answers(NamedTuple):
    """Each has an entry for each row."""

    right: Values  #: 1 where the recipient's answer wins
    donated: Values  #: 1 where the donor's does
    margin: Values


def _log_probabilities(model: Module, ids: Tensor, positions: Tensor) -> Tensor:
    """At positions [B, n], without the logits of every token if the model can spare them."""
    keywords: dict[str, Any] = {}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        kept, positions = torch.unique(positions, return_inverse=True)
        keywords = {"logits_to_keep": kept, "use_cache": False}
    result = model(ids, **keywords)
    logits = getattr(result, "logits", result)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise bad("model", "one from token ids [B, T] to logits [B, T, vocabulary]", got)
    return logits.take_along_dim(positions[..., None], 1).cpu().double().log_softmax(-1)


def _judge(row: Row, after: dict[Ids, Values]) -> tuple[bool, bool, float]:
    """`after` has the log probabilities of the next token, by the part of an answer before it."""
    largest, vocabulary = max(map(max, row.answers)), len(after[()])
    if largest >= vocabulary:
        raise bad("sources", f"answers and choices below {vocabulary}", largest)

    def score(answer: Ids) -> float:
        return float(sum(after[answer[:n]][token] for n, token in enumerate(answer)))

    def wins(answer: Ids) -> bool:
        if row.source.choices is None:
            return all(after[answer[:n]].argmax() == token for n, token in enumerate(answer))
        return answer == max(map(tokens_of, row.source.choices), key=score)

    own, donated = row.answers[:2]
    return wins(own), wins(donated), score(donated) - score(own)


class Batch:
    """A row takes one sequence for each of its `continuations`."""

    def __init__(self, model: Module, rows: Sequence[Row]) -> None:
        self.model, self.rows = model, rows
        #: The number of a row, and the tokens after its question.
        self.sequences = [(n, tail) for n, row in enumerate(rows) for tail in row.continuations]

    def ask(
        self, context: Context = "recipient", edits: Iterable[Edit] = (), record: Iterable[int] = ()
    ) -> tuple[Answers, Mapping[int, Run]]:
        """Prompts are padded at the end, which a causal model cannot see."""
        ids = np.zeros((len(self.sequences), max(row.asked.stop for row in self.rows)), np.int64)
        longest = max(len(tail) for _, tail in self.sequences)
        positions = np.zeros((len(ids), longest + 1), np.int64)
        for sequence, (n, tail) in enumerate(self.sequences):
            prompt = (*getattr(self.rows[n].source, context), *self.rows[n].question.tokens)
            ids[sequence, : len(prompt) + len(tail)] = (*prompt, *tail)
            positions[sequence] = len(prompt) - 1 + np.arange(longest + 1).clip(max=len(tail))
        device = next(self.model.parameters()).device
        with intervene(self.model, *edits, record=record) as recording:
            inputs = (torch.from_numpy(array).to(device) for array in (ids, positions))
            scores = _log_probabilities(self.model, *inputs).numpy()
        if np.isnan(scores).any():
            raise bad("model", "logits that are numbers", "NaN")
        after: list[dict[Ids, Values]] = [{} for _ in self.rows]
        for (n, tail), following in zip(self.sequences, scores, strict=True):
            after[n] |= {tail[:length]: following[length] for length in range(len(tail) + 1)}
        judged = np.array([_judge(*pair) for pair in zip(self.rows, after, strict=True)])
        return Answers(*judged.T), recording


def joined(parts: Iterable[Answers]) -> Answers:
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))
