"""The prompts of a study."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qdelta._call import bad
from qdelta.memory._arguments import at_least, index, integer, spans

#: One token, or several.
Answer = int | Sequence[int]


class Question(NamedTuple):
    """Tokens that follow a context, and what should come next."""

    tokens: Sequence[int]
    answer: Answer


def tokens_of(answer: Answer) -> tuple[int, ...]:
    return (answer,) if isinstance(answer, int) else tuple(answer)


def _listed(name: str, given: Any) -> tuple[Any, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise bad(name, "a sequence of token ids", type(given).__name__)
    if not (items := tuple(given)):
        raise bad(name, "at least one token", "none")
    return items


def _tokens(name: str, given: Any) -> tuple[int, ...]:
    return tuple(at_least(name, token, 0) for token in _listed(name, given))


def _answer(name: str, given: Any) -> Answer:
    tokens = _tokens(name, given if np.ndim(given) else [given])
    return tokens[0] if len(tokens) == 1 else tokens


def _question(name: str, given: Question) -> Question:
    return Question(_tokens(name, given[0]), _answer(name, given[1]))


@dataclass(frozen=True)
class Source:
    """Two contexts of one length that differ in the value of one fact, and what to ask of them."""

    recipient: Sequence[int]
    donor: Sequence[int]
    question: Question  #: about that fact, with the recipient's answer
    donor_answer: Answer
    others: Sequence[Question] = ()  #: about other facts, for the break rate
    neutral: Sequence[int] | None = None  #: a context of the same length, without the fact
    choices: Sequence[Answer] | None = None  #: the answers that compete; any tokens by default
    #: Where the contexts state the fact; by default, the tokens in which they differ.
    fact_positions: Sequence[int] | None = None
    #: The recipient's context with another value for one other fact, usually a later one.
    neighbour: Sequence[int] | None = None

    def __post_init__(self) -> None:
        names = ["recipient", "donor"]
        names += [name for name in ("neutral", "neighbour") if getattr(self, name) is not None]
        plain: dict[str, Any] = {name: _tokens(name, getattr(self, name)) for name in names}
        plain["question"] = _question("question", self.question)
        plain["donor_answer"] = _answer("donor_answer", self.donor_answer)
        plain["others"] = tuple(_question("others", other) for other in self.others)
        if self.choices is not None:
            plain["choices"] = tuple(
                _answer("choices", c) for c in _listed("choices", self.choices)
            )
        if self.fact_positions is not None:
            positions = _tokens("fact_positions", self.fact_positions)
            length = len(plain["recipient"])
            plain["fact_positions"] = tuple(index("fact_positions", p, length) for p in positions)
        vars(self).update(plain)
        self._require_a_pair()
        self._require_distinct_answers()

    def _require_a_pair(self) -> None:
        for name in ("donor", "neutral", "neighbour"):
            context = getattr(self, name)
            if context is not None and len(context) != len(self.recipient):
                raise bad(name, f"{len(self.recipient)} tokens, as recipient has", len(context))
            if name != "neutral" and context == self.recipient:
                raise bad(name, "a context that differs from recipient", "the same")

    def _require_distinct_answers(self) -> None:
        if self.donor_answer == self.question.answer:
            raise bad("donor_answer", "another than the recipient's", self.donor_answer)
        answers = {self.donor_answer, *(asked.answer for asked in (self.question, *self.others))}
        if self.choices is not None and not answers <= set(self.choices):
            missing = sorted(answers - set(self.choices), key=tokens_of)
            raise bad("choices", "every answer", f"none of {missing}")
        # The shorter of two such answers would always be the likelier.
        rivals = {*map(tokens_of, self.choices or (self.question.answer, self.donor_answer))}
        for first, second in itertools.pairwise(sorted(rivals)):
            if second[: len(first)] == first:
                raise bad("answers", "none that begins another", f"{first} and {second}")

    @property
    def fact(self) -> Sequence[int]:
        """The positions of the fact: a range, or a tuple if other tokens lie between them."""
        parts = spans(self.fact_positions or differences(self.recipient, self.donor))
        return parts[0] if len(parts) == 1 else tuple(token for part in parts for token in part)


def differences(context: Any, other: Any) -> list[int]:
    positions: list[int] = np.flatnonzero(np.not_equal(context, other)).tolist()
    return positions


def contexts_of(sources: Iterable[Source]) -> frozenset[Sequence[int]]:
    return frozenset(context for s in sources for context in (s.recipient, s.donor))


def hold_out(
    sources: Sequence[Source], development: int, seed: int = 0
) -> tuple[list[Source], list[Source]]:
    """So many sources at random to choose heads on, and the rest to confirm them on.

    The rest leaves out any that shares a context with the first.
    """
    if not 0 < integer("development", development) < len(sources):
        raise bad("development", f"1 or more, and under the {len(sources)} sources", development)
    shuffled = [sources[int(i)] for i in np.random.default_rng(seed).permutation(len(sources))]
    used = contexts_of(shuffled[:development])
    return shuffled[:development], [s for s in shuffled if used.isdisjoint(contexts_of([s]))]
