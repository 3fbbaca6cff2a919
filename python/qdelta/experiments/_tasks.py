"""The tasks of recall: examples to train on, and prompts to measure with."""

import math
from typing import Any

import numpy as np

from qdelta import memory
from qdelta.experiments._corpus import Rows
from qdelta.experiments._settings import Compare
from qdelta.memory._text import Encoder

HOMES = memory.Template()
NEEDLES = memory.Template(
    "{entity} picks the number {value}.",
    "The number of {entity} is",
    values=[str(number) for number in range(1000, 10000)],
)
UPDATES = (0, 1, 3)
_MAX_ENTITIES = 16
_TOKENS_PER_SENTENCE = 16

#: By task, and then by the length or the number of updates.
Prompts = dict[str, dict[int, list[memory.Source]]]


def with_facts(rng: np.random.Generator, tokenizer: Any, row: Rows) -> Rows:
    """The row with statements among its text, and answered questions about the latest of them."""
    template = (HOMES, NEEDLES)[rng.integers(2)]
    encoder = Encoder(tokenizer, template)
    count = round(2 ** rng.uniform(1, math.log2(len(row) / _TOKENS_PER_SENTENCE)))
    entities = rng.permutation(template.entities)[
        : rng.integers(min(count // 2, _MAX_ENTITIES)) + 1
    ]
    latest: dict[str, str] = {}
    sentences, left = [], len(row)
    for entity in rng.choice(entities, count).tolist():
        if entity in latest and rng.random() < 2 / 3:
            question, answer = encoder.question(entity, latest[entity])
            sentence = question + answer
        else:
            latest[entity] = template.values[int(rng.integers(len(template.values)))]
            sentence = encoder.statement(entity, latest[entity])
        if len(sentence) > left:
            break
        sentences.append(sentence)
        left -= len(sentence)
    places = np.sort(rng.integers(left, size=len(sentences), endpoint=True))
    inserted = [token for sentence in sentences for token in sentence]
    return np.insert(row[:left], places.repeat(list(map(len, sentences))), inserted)


def prompts(tokenizer: Any, held_out: str, settings: Compare) -> Prompts:
    """The same for every model."""
    needles, homes = (memory.TextSources(tokenizer, held_out, [t]) for t in (NEEDLES, HOMES))
    count = settings.prompts
    return {
        "needle": {n: needles.make(count, 1, n, choices=None, seed=n) for n in settings.lengths},
        "overwritten": {
            n: homes.make(count, 4, settings.distance, updates=n, seed=n) for n in UPDATES
        },
    }
