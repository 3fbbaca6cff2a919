"""Asks a model the questions of some sources, all in one batch."""

import inspect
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
from qdelta.memory._sources import Question, Source

Context = Literal["recipient", "donor", "neutral"]


class Row(NamedTuple):
    source: Source
    question: Question

    @property
    def asked(self) -> range:
        """Where the question stands in the prompt."""
        start = len(self.source.recipient)
        return range(start, start + len(self.question.tokens))


class Answers(NamedTuple):
    """Each has an entry for each row."""

    right: Values  #: 1 where the recipient's answer wins
    donated: Values  #: 1 where the donor's does
    margin: Values


def _last_logits(model: Module, ids: Tensor, last: Tensor) -> Tensor:
    """[rows, vocabulary], without the logits of every token if the model can spare them."""
    keywords: dict[str, Any] = {}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        kept, last = torch.unique(last, return_inverse=True)
        keywords = {"logits_to_keep": kept, "use_cache": False}
    result = model(ids, **keywords)
    logits = getattr(result, "logits", result)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise bad("model", "one from token ids [B, T] to logits [B, T, vocabulary]", got)
    return logits[torch.arange(len(ids)), last].cpu()


def _judge(row: Row, logits: Values) -> tuple[bool, bool, float]:
    answer, donated, choices = row.question.answer, row.source.donor_answer, row.source.choices
    largest = max(answer, donated, *(choices or ()))
    if largest >= len(logits):
        raise bad("sources", f"answers and choices below {len(logits)}", largest)
    winner = logits.argmax() if choices is None else max(choices, key=logits.item)
    return bool(winner == answer), bool(winner == donated), logits[donated] - logits[answer]


class Batch:
    def __init__(self, model: Module, rows: Sequence[Row]) -> None:
        self.model, self.rows = model, rows

    def ask(
        self, context: Context = "recipient", edits: Iterable[Edit] = (), record: Iterable[int] = ()
    ) -> tuple[Answers, Mapping[int, Run]]:
        """Prompts are padded at the end, which a causal model cannot see."""
        last = np.array([row.asked[-1] for row in self.rows])
        ids = np.zeros((len(self.rows), last.max() + 1), np.int64)
        for line, row in zip(ids, self.rows, strict=True):
            line[: row.asked.stop] = (*getattr(row.source, context), *row.question.tokens)
        device = next(self.model.parameters()).device
        with intervene(self.model, *edits, record=record) as recording:
            inputs = (torch.from_numpy(array).to(device) for array in (ids, last))
            logits = _last_logits(self.model, *inputs).double().numpy()
        if np.isnan(logits).any():
            raise bad("model", "logits that are numbers", "NaN")
        judged = np.array([_judge(*pair) for pair in zip(self.rows, logits, strict=True)])
        return Answers(*judged.T), recording


def joined(parts: Iterable[Answers]) -> Answers:
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))
