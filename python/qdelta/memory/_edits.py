"""Interventions, as values that say what to change and where."""

import abc
import itertools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Protocol, Self, get_args

import numpy as np

from qdelta._call import Array, bad
from qdelta._native import MemoryHead
from qdelta.memory._arguments import (
    Tokens,
    Values,
    at_least,
    doubles,
    index,
    integer,
    merged,
    spans,
)
from qdelta.memory._head import Write


class EditedRun(Protocol):
    """What an edit needs of a `Run`."""

    _conv_size: int

    @property
    def sequences(self) -> int: ...

    @property
    def heads(self) -> int: ...

    def _native_head(self, sequence: int, head: int) -> MemoryHead: ...


Donor = EditedRun | Mapping[int, EditedRun]


class Site(NamedTuple):
    """One state of a run, while edits are applied to it."""

    run: EditedRun
    sequence: int
    head: int
    native: MemoryHead

    def within(self, tokens: range) -> tuple[int, int]:
        """The part of a span that has run so far."""
        return min(tokens.start, self.native.length()), min(tokens.stop, self.native.length())


@dataclass(frozen=True, eq=False, kw_only=True)
class Edit(abc.ABC):
    """Where an intervention acts. Tokens are counted from the start of their sequence."""

    layer: int | None = None  #: needed on a model
    head: int | None = None  #: a value head; all by default
    sequence: int | None = None  #: a row of the batch, or a packed sequence; all by default

    @abc.abstractmethod
    def _end(self) -> tuple[str, int]:
        """The argument that names tokens, and how many have to run."""

    @abc.abstractmethod
    def _acts_in(self, begin: int, end: int, conv_size: int) -> bool:
        """Whether a call over these tokens has anything to change."""

    @abc.abstractmethod
    def _apply(self, site: Site) -> None: ...

    @abc.abstractmethod
    def _in_steps(self, steps: int) -> Self:
        """For a layer in which each token takes so many steps of the recurrence."""

    def _donor_head(self, donor: Any, site: Site) -> MemoryHead:
        if isinstance(donor, Mapping):
            if self.layer not in donor:
                raise bad("donor", f"a recording of layer {self.layer}", f"layers {list(donor)}")
            donor = donor[self.layer]
        if not isinstance(donor, type(site.run)):
            raise bad("donor", "a Run or a recording", type(donor).__name__)
        if donor.sequences not in (1, site.run.sequences):
            raise bad("donor", f"1 or {site.run.sequences} sequences", donor.sequences)
        if donor.heads != site.run.heads:
            raise bad("donor", f"{site.run.heads} heads", donor.heads)
        return donor._native_head(site.sequence % donor.sequences, site.head)


def _is_array(given: object) -> bool:
    return hasattr(given, "shape") or isinstance(given, list | tuple)


@dataclass(frozen=True, eq=False)
class _SpanEdit(Edit):
    tokens: Tokens

    def __post_init__(self) -> None:
        spans(self.tokens)

    def _spans(self, conv_size: int) -> list[range]:
        return spans(self.tokens)

    def _end(self) -> tuple[str, int]:
        return "tokens", spans(self.tokens)[-1].stop

    def _acts_in(self, begin: int, end: int, conv_size: int) -> bool:
        return any(max(begin, s.start) < min(end, s.stop) for s in self._spans(conv_size))

    def _in_steps(self, steps: int) -> Self:
        parts = (range(s.start * steps, s.stop * steps) for s in spans(self.tokens))
        return replace(self, tokens=list(itertools.chain(*parts)))


@dataclass(frozen=True, eq=False)
class _WriteEdit(_SpanEdit):
    _: KW_ONLY
    #: Take in the conv_size − 1 later writes, over which the layer's convolution spreads a token.
    spread: bool = True

    def _spans(self, conv_size: int) -> list[range]:
        reach = conv_size - 1 if self.spread else 0
        return merged(range(s.start, s.stop + reach) if s else s for s in spans(self.tokens))

    def _writes(self, site: Site) -> list[tuple[int, int]]:
        """The first write and the end of each span that has begun to run."""
        parts = map(site.within, self._spans(site.run._conv_size))
        return [(begin, end) for begin, end in parts if begin < end]


@dataclass(frozen=True, eq=False)
class Block(_WriteEdit):
    """Takes writes away. "value" sets v = 0, which still erases. "residual" sets β = 0."""

    write: Write

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.write not in get_args(Write):
            raise bad("write", "one of value, residual", repr(self.write))

    def _apply(self, site: Site) -> None:
        for begin, end in self._writes(site):
            site.native.block(begin, end, self.write)


@dataclass(frozen=True, eq=False)
class ReplaceWrite(_WriteEdit):
    """Gives the tokens the donor's k, v, β and x. The decay stays the recipient's."""

    donor: Donor
    donor_start: int | None = None  #: where the donor has the first, if elsewhere

    def _apply(self, site: Site) -> None:
        shift = 0
        if self.donor_start is not None:
            shift = at_least("donor_start", self.donor_start, 0) - spans(self.tokens)[0].start
        for begin, end in self._writes(site):
            donor = self._donor_head(self.donor, site)
            site.native.replace_writes(begin, end, donor, begin + shift)

    def _in_steps(self, steps: int) -> Self:
        start = None if self.donor_start is None else self.donor_start * steps
        return replace(super()._in_steps(steps), donor_start=start)


@dataclass(frozen=True, eq=False)
class TurnKey(_WriteEdit):
    """Turns each key through `amount` of its angle to another, and keeps its norm."""

    toward: int | Array  #: a token, for its key in the same head; or a vector [K]
    amount: float = 1.0

    def _apply(self, site: Site) -> None:
        writes = self._writes(site)
        if not writes:
            return
        if doubles(self.toward).ndim == 0:
            toward = site.native.keys()[index("toward", self.toward, site.native.length())]
        else:
            toward = doubles(self.toward)
        for begin, end in writes:
            site.native.turn_keys(begin, end, toward.reshape(-1, 1), self.amount)

    def _in_steps(self, steps: int) -> Self:
        if doubles(self.toward).ndim:
            return super()._in_steps(steps)
        last = (integer("toward", self.toward) + 1) * steps - 1
        return replace(super()._in_steps(steps), toward=last)


@dataclass(frozen=True, eq=False)
class PatchOutput(_SpanEdit):
    """Fixes the outputs of queries: to a donor's, or to the clean run's to restore them."""

    outputs: Donor | Array  #: or an array [tokens, V]

    def _apply(self, site: Site) -> None:
        parts = spans(self.tokens)
        ends = list(itertools.accumulate(map(len, parts)))
        for part, end in zip(parts, ends, strict=True):
            self._patch(site, part, end - len(part), ends[-1])

    def _in_steps(self, steps: int) -> Self:
        if not _is_array(self.outputs):
            return super()._in_steps(steps)
        rows = np.atleast_2d(doubles(self.outputs)).repeat(steps, 0)
        return replace(super()._in_steps(steps), outputs=rows)

    def _patch(self, site: Site, tokens: range, first_row: int, count: int) -> None:
        begin, end = site.within(tokens)
        for reader in range(site.native.readers() if begin < end else 0):
            if _is_array(self.outputs):
                rows = np.atleast_2d(doubles(self.outputs))
                if rows.ndim != 2 or len(rows) != count:
                    raise bad("outputs", f"[{count}, V]", list(rows.shape))
                rows = rows[first_row:]
            else:
                rows = self._donor_head(self.outputs, site).outputs(reader)[begin:]
                if len(rows) < end - begin:
                    raise bad("outputs", f"a run of at least {end} tokens", "a shorter one")
            site.native.patch_outputs(begin, end, rows[: end - begin], reader)


@dataclass(frozen=True, eq=False)
class _StateEdit(Edit):
    before: int  #: the token that first meets the new state; T edits the final state

    def __post_init__(self) -> None:
        at_least("before", self.before, 0)

    def _end(self) -> tuple[str, int]:
        return "before", integer("before", self.before)

    def _acts_in(self, begin: int, end: int, conv_size: int) -> bool:
        return begin < self.before <= end or self.before == begin == 0

    def _in_steps(self, steps: int) -> Self:
        return replace(self, before=self.before * steps)

    @staticmethod
    def _matrix(name: str, array: Any, site: Site) -> Values:
        shape = list(np.shape(array))
        if len(shape) == 4 and shape[:2] == [site.run.sequences, site.run.heads]:
            return doubles(array[site.sequence][site.head])
        if len(shape) != 2:
            raise bad(name, f"[K, V] or [{site.run.sequences}, {site.run.heads}, K, V]", shape)
        return doubles(array)


@dataclass(frozen=True, eq=False)
class SetState(_StateEdit):
    """Swaps in the state that a donor or a neutral run has there, or a given one."""

    state: Donor | Array | None = None  #: an array is [K, V] or [N, Hv, K, V]; None is zeros

    def _apply(self, site: Site) -> None:
        if self.before > site.native.length():
            return
        if self.state is None:
            state = np.zeros_like(site.native.state(0))
        elif _is_array(self.state):
            state = self._matrix("state", self.state, site)
        else:
            donor = self._donor_head(self.state, site)
            if donor.length() < self.before:
                raise bad("state", f"a run of at least {self.before} tokens", donor.length())
            state = donor.state(self.before)
        site.native.set_state(self.before, state)


@dataclass(frozen=True, eq=False)
class AddToState(_StateEdit):
    """Adds to the state."""

    edit: Array  #: [K, V] or [N, Hv, K, V]

    def _apply(self, site: Site) -> None:
        if self.before <= site.native.length():
            site.native.add_to_state(self.before, self._matrix("edit", self.edit, site))
