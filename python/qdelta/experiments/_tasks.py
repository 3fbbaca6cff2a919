"""The tasks of recall: examples to train on, and prompts to measure with."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qdelta import memory
from qdelta.experiments._corpus import Rows
from qdelta.experiments._settings import Compare

HOMES = memory.Template()
_PAIRS = range(10, 100)
NEEDLES = memory.Template(
    "{entity} picks the number {value}.",
    "The number of {entity} is",
    values=[f"{first}-{second}" for first in _PAIRS for second in _PAIRS],
)
#: In the order in which a row's tokens are marked as their answers, from 1.
TASKS = {"needle": NEEDLES, "overwritten": HOMES}
#: The tokenizer learns these, as it would from a text that had the facts.
WORDS = [*HOMES.entities, *HOMES.values, "moves", "lives", "picks", "number"]
WORDS += [f"{pair}-{pair}" for pair in _PAIRS]
_MAX_ENTITIES = 16
_MIN_SPACING = 8  #: tokens from one sentence to the next, which leaves little room for text

#: By task, and then by the name of the case.
Prompts = dict[str, dict[str, list[memory.Source]]]


class Facts:
    """Puts statements among text, and answered questions about the latest of them."""

    def __init__(self, tokenizer: Any) -> None:
        # No token of our tokenizer spans two words, so each word is encoded only once.
        self._word = functools.cache(lambda word: tokenizer.encode(f" {word}"))

    def _encode(self, words: str) -> list[int]:
        return [token for word in words.split() for token in self._word(word)]

    def _sentences(
        self, rng: np.random.Generator, template: memory.Template, count: int
    ) -> list[tuple[list[int], int]]:
        """Each with the number of tokens at its end that are an answer."""
        people = round(min(count // 2, _MAX_ENTITIES) ** rng.random())
        subjects = rng.choice(rng.permutation(len(template.entities))[:people], count)
        values, asked = rng.integers(len(template.values), size=count), rng.random(count) < 2 / 3
        latest: dict[str, str] = {}
        sentences = []
        for subject, value, ask in zip(subjects, values, asked, strict=True):
            entity = template.entities[int(subject)]
            if ask and entity in latest:
                question, answer = template.question.format(entity=entity), latest[entity]
                sentences.append((self._encode(f"{question} {answer}"), len(self._word(answer))))
            else:
                latest[entity] = template.values[int(value)]
                statement = template.statement.format(entity=entity, value=latest[entity])
                sentences.append((self._encode(statement), 0))
        return sentences

    def among(
        self, rng: np.random.Generator, row: Rows, spread: float
    ) -> tuple[Rows, NDArray[np.int64]]:
        """The row with one task's sentences, and that task's number at the tokens of answers.

        With a `spread` of 0 they fill the row. With 1 there may be as few as two.
        """
        task = int(rng.integers(len(TASKS)))
        most = len(row) / _MIN_SPACING
        count = round(most * (2 / most) ** rng.uniform(0, spread))
        tokens: list[int] = []
        marks: list[int] = []
        lengths = []
        for sentence, answer in self._sentences(rng, list(TASKS.values())[task], count):
            if len(tokens) + len(sentence) > len(row):
                break
            tokens += sentence
            marks += [0] * (len(sentence) - answer) + [task + 1] * answer
            lengths.append(len(sentence))
        text = row[: len(row) - len(tokens)]
        places = np.sort(rng.integers(len(text), size=len(lengths), endpoint=True)).repeat(lengths)
        return np.insert(text, places, tokens), np.insert(np.zeros_like(text), places, marks)


def overwritten_cases(settings: Compare) -> dict[str, tuple[int, int]]:
    """By name: the updates and the distance. Those without an update show what is merely lost."""
    pairs = [(n, distance) for distance in settings.distances for n in (0, *settings.updates)]
    return {f"{n} at {distance}": (n, distance) for n, distance in pairs}


def prompts(tokenizer: Any, held_out: str, settings: Compare) -> Prompts:
    """The same for every model."""
    needles, homes = (memory.TextSources(tokenizer, held_out, [t]) for t in TASKS.values())
    count, cities = settings.prompts, len(HOMES.values)
    return {
        "needle": {
            str(n): needles.make(count, 1, n, choices=None, seed=n) for n in settings.lengths
        },
        "overwritten": {
            name: homes.make(count, settings.load, distance, updates=n, choices=cities, seed=n)
            for name, (n, distance) in overwritten_cases(settings).items()
        },
    }
