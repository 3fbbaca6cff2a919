"""Sources in words: facts from templates, among passages of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qdelta._call import bad
from qdelta.memory._arguments import at_least
from qdelta.memory._sources import Question, Source

_NAMES = """Ann Bo Carla David Elena Farid Grace Hugo Irene Jonas Karen Luis Maria Nils Olga Peter
    Quentin Rosa Samuel Tara Umar Vera Walter Xenia Yusuf Zoe Alice Bruno Clara Dmitri Emma Felix"""
_CITIES = "Paris London Rome Berlin Madrid Oslo Lima Cairo Tokyo Dublin Vienna Nairobi"
_GAP = 4  #: filler beside each statement, so that a convolution of 4 never reaches the next
_OTHERS = 3


@dataclass(frozen=True)
class Template:
    """A kind of fact. The answer is the question's continuation, after a space."""

    statement: str = "{entity} moves to {value}."
    question: str = "{entity} lives in"
    entities: Sequence[str] = tuple(_NAMES.split())
    values: Sequence[str] = tuple(_CITIES.split())

    def __post_init__(self) -> None:
        for name, fields in (("statement", ["{entity}", "{value}"]), ("question", ["{entity}"])):
            text = getattr(self, name)
            if not isinstance(text, str) or not all(field in text for field in fields):
                raise bad(name, f"a string with {' and '.join(fields)}", repr(text))
        if "{value}" in self.question:
            raise bad("question", "one that ends before the {value}", repr(self.question))
        for name in ("entities", "values"):
            words = getattr(self, name)
            listed = isinstance(words, list | tuple) and all(isinstance(w, str) for w in words)
            if not listed or len(set(words)) != len(words):
                raise bad(name, "a list of different strings", repr(words))


class Encoder(NamedTuple):
    """The tokens of a template's sentences, each of which starts with a space."""

    tokenizer: Any
    template: Template

    def statement(self, entity: str, value: str) -> list[int]:
        return self._encode(self.template.statement.replace("{value}", value), entity)

    def value_start(self, entity: str) -> int:
        return len(self._encode(self.template.statement.partition("{value}")[0], entity))

    def question(self, entity: str, value: str) -> tuple[list[int], list[int]]:
        """And its answer, which is encoded in place because tokenizers differ over spaces."""
        asked = self._encode(self.template.question, entity)
        whole = self._encode(f"{self.template.question.rstrip()} {value}", entity)
        if whole[: len(asked)] != asked or whole == asked:
            raise bad("values", "ones whose tokens follow those of the question", repr(value))
        return asked, whole[len(asked) :]

    def _encode(self, text: str, entity: str) -> list[int]:
        words = f" {text.replace('{entity}', entity)}".rstrip()
        return list(self.tokenizer.encode(words, add_special_tokens=False))


class _Facts(NamedTuple):
    #: In their order: an entity, and its value in the recipient and in contexts that differ.
    statements: list[tuple[str, dict[str, str]]]
    first: int  #: the statement that first gives the fact which is asked for
    choices: list[str]


def _draw_facts(
    rng: np.random.Generator,
    template: Template,
    load: int,
    updates: int,
    mentions: int,
    choices: int | None,
) -> _Facts:
    def sample(name: str, words: Sequence[str], count: int) -> list[str]:
        if count > len(words):
            raise bad(name, f"{count} or more in the template", len(words))
        return [words[n] for n in rng.choice(len(words), count, replace=False).tolist()]

    target, *others = sample("entities", template.entities, load)
    values = template.values
    if choices is not None:
        values = sample("values", values, at_least("choices", choices, 2))
    own, donated = sample("values", values, 2)
    fact = (target, {"recipient": own, "donor": donated})
    history = [own, donated]
    while len(history) <= updates:
        history += [value for value in sample("values", values, 2) if value != history[-1]][:1]
    earlier = [(target, {"recipient": value}) for value in history[updates:0:-1]]
    later: list[tuple[str, dict[str, str]]] = []
    for entity in others:
        value, changed = sample("values", values, 2)
        later.append((entity, {"recipient": value} | ({} if later else {"neighbour": changed})))
    for _ in range(mentions - 1):
        later.insert(int(rng.integers(min(len(later), 1), len(later) + 1)), fact)
    return _Facts([*earlier, fact, *later], updates, [] if choices is None else list(values))


def _starts(rng: np.random.Generator, widths: list[int], first: int, distance: int) -> list[int]:
    """Statements up to the first of the fact come in a row, and the rest at random places."""
    starts = np.cumsum([_GAP, *(width + _GAP for width in widths)])
    needed = starts[-1] - starts[first] - widths[first]
    if distance < needed:
        raise bad("distance", f"{needed} or more, to hold the other statements", distance)
    later = len(widths) - first - 1
    starts[first + 1 : -1] += np.sort(rng.integers(distance - needed, size=later, endpoint=True))
    return [int(start) for start in starts[:-1]]


class TextSources:
    """Makes sources from a tokenizer of transformers, a text for filler, and templates."""

    def __init__(
        self, tokenizer: Any, filler: str, templates: Sequence[Template] | None = None
    ) -> None:
        if not isinstance(filler, str):
            raise bad("filler", "a text, as a string", type(filler).__name__)
        templates = [Template()] if templates is None else templates
        listed = isinstance(templates, Sequence) and all(isinstance(t, Template) for t in templates)
        if not listed or not templates:
            raise bad("templates", "a list of one Template or more", repr(templates))
        self._encoders = [Encoder(tokenizer, template) for template in templates]
        self._filler: list[int] = tokenizer.encode(filler, add_special_tokens=False, verbose=False)
        self._start = [t for t in tokenizer.encode("")[:1] if t == tokenizer.bos_token_id]

    def make(
        self,
        count: int,
        load: int = 4,
        distance: int = 128,
        *,
        updates: int = 0,
        mentions: int = 1,
        choices: int | None = 4,
        seed: int = 0,
    ) -> list[Source]:
        """Sources that take the templates in turn, in passages spread evenly over the filler.

        Args:
            load: facts in a context. The first is asked for, and the next is its neighbour.
            distance: tokens between the first and the question. The other facts lie there.
            updates: earlier values that the entity had. The donor restates the last of them.
            mentions: how often the fact is stated. Repeats come among the other facts.
            choices: how many values compete. With None, greedy decoding has to give the answer.
        """
        for name, number in (("count", count), ("load", load), ("mentions", mentions)):
            at_least(name, number, 1)
        at_least("updates", updates, 0)
        at_least("distance", distance, 0)
        rng = np.random.default_rng(seed)
        sources = []
        for number, share in enumerate(rng.permutation(count) / count):
            encoder = self._encoders[number % len(self._encoders)]
            facts = _draw_facts(rng, encoder.template, load, updates, mentions, choices)
            sources.append(self._source(rng, encoder, facts, distance, share))
        return sources

    def _source(
        self,
        rng: np.random.Generator,
        encoder: Encoder,
        facts: _Facts,
        distance: int,
        share: float,
    ) -> Source:
        """Each statement has a slot for its longest wording, which keeps the contexts in step."""
        wordings = [
            {context: encoder.statement(entity, value) for context, value in values.items()}
            for entity, values in facts.statements
        ]
        widths = [max(map(len, wording.values())) for wording in wordings]
        starts = _starts(rng, widths, facts.first, distance)
        length = starts[facts.first] + widths[facts.first] + distance
        if length > len(self._filler):
            raise bad("filler", f"a text of {length} tokens or more", len(self._filler))
        begin = round(share * (len(self._filler) - length))
        passage = self._filler[begin : begin + length]

        target, values = facts.statements[facts.first]
        contexts = {name: passage.copy() for name in ("recipient", "donor", "neutral", "neighbour")}
        positions: list[int] = []
        for n, (entity, _) in enumerate(facts.statements):
            is_fact = entity == target and n >= facts.first
            for name, context in contexts.items():
                if not (is_fact and name == "neutral"):
                    statement = wordings[n].get(name, wordings[n]["recipient"])
                    context[starts[n] : starts[n] + len(statement)] = statement
            if is_fact:
                positions += range(starts[n] + encoder.value_start(target), starts[n] + widths[n])

        others = [(e, said["recipient"]) for e, said in facts.statements if e != target]
        return Source(
            recipient=self._start + contexts["recipient"],
            donor=self._start + contexts["donor"],
            question=Question(*encoder.question(target, values["recipient"])),
            donor_answer=encoder.question(target, values["donor"])[1],
            others=[Question(*encoder.question(*fact)) for fact in others[:_OTHERS]],
            neutral=self._start + contexts["neutral"],
            choices=[encoder.question(target, value)[1] for value in facts.choices] or None,
            fact_positions=[len(self._start) + position for position in positions],
            neighbour=self._start + contexts["neighbour"] if others else None,
        )
