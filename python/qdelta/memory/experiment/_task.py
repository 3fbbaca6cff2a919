"""Multi-query associative recall.

A context holds facts, each a key and then its value, among filler tokens. Keys follow, and the
model has to name the value of each. The answers are never fed back.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qdelta.memory._sources import Question, Source

VALUES, KEYS, FILLERS = 32, 64, 16  # In this order in the vocabulary.
VOCABULARY = VALUES + KEYS + FILLERS
LEAD = 4  # Filler before the first fact of a source.

Tokens = NDArray[np.int64]


def _shuffled(rng: np.random.Generator, rows: int, count: int) -> Tokens:
    return rng.permuted(np.tile(np.arange(count), (rows, 1)), axis=1)


def filler(rng: np.random.Generator, rows: int, length: int) -> Tokens:
    return VALUES + KEYS + rng.integers(FILLERS, size=(rows, length))


def facts(rng: np.random.Generator, rows: int, load: int) -> tuple[Tokens, Tokens]:
    """Keys that differ within a row, and values that need not."""
    return VALUES + _shuffled(rng, rows, KEYS)[:, :load], rng.integers(VALUES, size=(rows, load))


def scatter(rng: np.random.Generator, keys: Tokens, values: Tokens, length: int) -> Tokens:
    """Contexts of `length` tokens, with the facts in their order at random places."""
    rows, load = keys.shape
    context = filler(rng, rows, length)
    places = np.sort(_shuffled(rng, rows, length - load)[:, :load]) + np.arange(load)
    np.put_along_axis(context, places, keys, 1)
    np.put_along_axis(context, places + 1, values, 1)
    return context


def batch(rng: np.random.Generator, rows: int, load: int, length: int) -> tuple[Tensor, Tensor]:
    """Contexts followed by all their keys in a new order, and the answers to those."""
    keys, values = facts(rng, rows, load)
    order = _shuffled(rng, rows, load)
    tokens = np.hstack([scatter(rng, keys, values, length), np.take_along_axis(keys, order, 1)])
    return torch.from_numpy(tokens), torch.from_numpy(np.take_along_axis(values, order, 1))


def sources(
    rng: np.random.Generator, count: int, load: int, distance: int, gap: int = 0
) -> list[Source]:
    """The first fact is asked for, `distance` tokens after its value. The other facts lie between,
    after a `gap` of filler. Three of them are the other questions."""
    keys, values = facts(rng, count, load)
    lead = filler(rng, count, LEAD)
    later = scatter(rng, keys[:, 1:], values[:, 1:], distance - gap)
    recipients = np.hstack([lead, keys[:, :1], values[:, :1], filler(rng, count, gap), later])
    donors, neutrals = recipients.copy(), recipients.copy()
    donors[:, LEAD + 1] = (values[:, 0] + rng.integers(1, VALUES, size=count)) % VALUES
    neutrals[:, LEAD : LEAD + 2] = filler(rng, count, 2)
    made = []
    for recipient, donor, neutral, pairs in zip(
        *(array.tolist() for array in (recipients, donors, neutrals, np.dstack([keys, values]))),
        strict=True,
    ):
        first, *others = (Question([key], value) for key, value in pairs[:4])
        made.append(Source(recipient, donor, first, donor[LEAD + 1], others, neutral))
    return made
