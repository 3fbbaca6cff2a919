"""What a study returns. A margin is log p(the donor's answer) − log p(the recipient's)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qdelta.memory._statistics import Estimate


class Effect(NamedTuple):
    """Of one intervention."""

    recall: Estimate  #: how often the recipient's answer is given
    edit_strength: Estimate  #: how often the donor's is
    margin_shift: Estimate  #: the margin, less that of the clean run
    break_rate: Estimate  #: how many right answers about other facts turn wrong


@dataclass(frozen=True)
class Screen:
    """The mean margin shift of each head on the development sources."""

    scores: dict[tuple[int, int], Estimate]  #: by layer and head
    contexts: frozenset[Sequence[int]] = field(default=frozenset(), repr=False)

    def ranked(self) -> list[tuple[int, int]]:
        """Layers and heads, from the largest shift toward the donor's answer."""
        return sorted(self.scores, key=lambda place: -self.scores[place].mean)


class TopHeads(NamedTuple):
    """Of one intervention in a screen's best heads, all at once."""

    effect: Effect
    share: Estimate  #: of the margin shift with every head


class Readout(NamedTuple):
    """What the model would answer from the output of one block."""

    recall: Estimate
    margin: Estimate


class Carriers(NamedTuple):
    """Margin shifts when a hybrid meets the question with parts of the donor's cache."""

    recurrent: Estimate  #: the recurrent states, with the convolutions' histories
    kv: Estimate  #: the KV caches
    both: Estimate
    recurrent_share: Estimate  #: of the shift with both
    kv_share: Estimate
