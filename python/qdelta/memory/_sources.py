"""The prompts of a study."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qdelta._call import bad
from qdelta.memory._arguments import at_least, index, integer, spans


class Question(NamedTuple):
    """Tokens that follow a context, and the one token that should come next."""

    tokens: Sequence[int]
    answer: int


def _tokens(name: str, given: Any) -> tuple[int, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise bad(name, "a sequence of token ids", type(given).__name__)
    tokens = tuple(at_least(name, token, 0) for token in given)
    if not tokens:
        raise bad(name, "at least one token", "none")
    return tokens


def _question(name: str, given: Question) -> Question:
    return Question(_tokens(name, given[0]), at_least(name, given[1], 0))


@dataclass(frozen=True)
class Source:
    """Two contexts of one length that differ in the value of one fact, and what to ask of them."""

    recipient: Sequence[int]
    donor: Sequence[int]
    question: Question  #: about that fact, with the recipient's answer
    donor_answer: int
    others: Sequence[Question] = ()  #: about other facts, for the break rate
    neutral: Sequence[int] | None = None  #: a context of the same length, without the fact
    choices: Sequence[int] | None = None  #: the tokens that compete to be an answer; all by default
    #: Where the contexts state the fact; by default, the tokens in which they differ.
    fact_positions: Sequence[int] | None = None

    def __post_init__(self) -> None:
        names = ["recipient", "donor"]
        names += [name for name in ("neutral", "choices") if getattr(self, name) is not None]
        plain: dict[str, Any] = {name: _tokens(name, getattr(self, name)) for name in names}
        plain["question"] = _question("question", self.question)
        plain["donor_answer"] = at_least("donor_answer", self.donor_answer, 0)
        plain["others"] = tuple(_question("others", other) for other in self.others)
        if self.fact_positions is not None:
            positions = _tokens("fact_positions", self.fact_positions)
            length = len(plain["recipient"])
            plain["fact_positions"] = tuple(index("fact_positions", p, length) for p in positions)
        vars(self).update(plain)
        self._require_a_pair()

    def _require_a_pair(self) -> None:
        for name, context in (("donor", self.donor), ("neutral", self.neutral)):
            if context is not None and len(context) != len(self.recipient):
                raise bad(name, f"{len(self.recipient)} tokens, as recipient has", len(context))
        if self.donor == self.recipient:
            raise bad("donor", "a context that differs from recipient", "the same")
        if self.donor_answer == self.question.answer:
            raise bad("donor_answer", "another than the recipient's", self.donor_answer)
        answers = {self.donor_answer, *(asked.answer for asked in (self.question, *self.others))}
        if self.choices is not None and not answers <= set(self.choices):
            raise bad("choices", "every answer", f"none of {sorted(answers - set(self.choices))}")

    @property
    def fact(self) -> Sequence[int]:
        """The positions of the fact: a range, or a tuple if other tokens lie between them."""
        differing = np.flatnonzero(np.not_equal(self.recipient, self.donor)).tolist()
        parts = spans(self.fact_positions or differing)
        return parts[0] if len(parts) == 1 else tuple(token for part in parts for token in part)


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
    shuffled = [sources[i] for i in np.random.default_rng(seed).permutation(len(sources))]
    used = contexts_of(shuffled[:development])
    return shuffled[:development], [s for s in shuffled if used.isdisjoint(contexts_of([s]))]
