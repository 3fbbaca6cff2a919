"""A call of the recurrence, kept so that it can be taken apart and changed."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self, Unpack

import numpy as np

from qdelta import _native
from qdelta._call import Array, Call, Keywords, bad
from qdelta._kernels import run
from qdelta._trace import Trace, trace
from qdelta.memory._arguments import Values, index
from qdelta.memory._edits import Edit, Site
from qdelta.memory._head import Head


def host_copy(value: Any) -> Any:
    if hasattr(value, "detach"):
        return value.detach().to("cpu", copy=True)
    return value.copy() if isinstance(value, np.ndarray) else value


def token_bounds(call: Call) -> list[tuple[int, int, int]]:
    """The row, first token and end of each sequence."""
    if call.cu_seqlens is None:
        return [(row, 0, call.q.shape[1]) for row in range(call.q.shape[0])]
    return [(0, *pair) for pair in itertools.pairwise(call.cu_seqlens.tolist())]


def chosen(name: str, one: int | None, count: int) -> Iterable[int]:
    return range(count) if one is None else [index(name, one, count)]


def require_edits(edits: Iterable[Any]) -> None:
    for edit in edits:
        if not isinstance(edit, Edit):
            raise bad("edits", "such as Block or SetState, one by one", type(edit).__name__)


def require_reached(edits: Iterable[Edit], lengths: list[int]) -> None:
    for edit in edits:
        name, end = edit._end()
        for sequence in chosen("sequence", edit.sequence, len(lengths)):
            if end > lengths[sequence]:
                expected = f"a place within the {lengths[sequence]} tokens of sequence {sequence}"
                raise bad(name, expected, getattr(edit, name))


def _like(values: Values, array: Any) -> Any:
    return values if isinstance(array, np.ndarray) else array.new_tensor(values)


class Run:
    """A copy, in host memory, of the arguments of `qdelta.forward`. It never changes."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        initial_state: Array | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        self._adopt(Call(*map(host_copy, Call(q, k, v, initial_state=initial_state, **keywords))))

    @classmethod
    def _of_layer(cls, call: Call, edits: Iterable[Edit], conv_size: int) -> Self:
        """The call is a copy already, and may end before the edits do."""
        made = cls.__new__(cls)
        made._adopt(call, conv_size)
        made._add(edits)
        return made

    def _adopt(self, call: Call, conv_size: int = 1) -> None:
        if call.variant != "none":
            expected = "none, because only the recurrence is a sum of writes"
            raise bad("variant", expected, call.variant)
        _native.validate(call)
        self._call, self._conv_size, self._bounds = call, conv_size, token_bounds(call)
        self._edits: dict[tuple[int, int], tuple[Edit, ...]] = {}

    def _places(self, edit: Edit) -> Iterator[tuple[int, int]]:
        sequences = chosen("sequence", edit.sequence, self.sequences)
        return itertools.product(sequences, chosen("head", edit.head, self.heads))

    def _add(self, edits: Iterable[Edit]) -> None:
        self._edits = dict(self._edits)
        for edit in edits:
            for place in self._places(edit):
                self._edits[place] = (*self._edits.get(place, ()), edit)

    @property
    def sequences(self) -> int:
        return len(self._bounds)

    @property
    def heads(self) -> int:
        """Value heads, each with a state."""
        return int(self._call.v.shape[2])

    def edited(self, *edits: Edit) -> Self:
        """This run with more edits, which act in their order."""
        require_edits(edits)
        require_reached(edits, [end - begin for _, begin, end in self._bounds])
        changed = copy.copy(self)
        changed._add(edits)
        return changed

    def head(self, head: int, sequence: int = 0) -> Head:
        sequence = index("sequence", sequence, self.sequences)
        return Head(self._native_head(sequence, index("head", head, self.heads)))

    def states(self, before: int | None = None) -> Values:
        """[N, Hv, K, V]: the states before a token, or after the last."""
        shape = (self.sequences, self.heads, self._call.k.shape[3], self._call.v.shape[3])
        states = np.empty(shape)
        for sequence, head in np.ndindex(shape[:2]):
            states[sequence, head] = self.head(head, sequence).state(before)
        return states

    def results(self) -> tuple[Any, Any]:
        """What `qdelta.forward` returns, bit for bit wherever the edits cannot reach."""
        out, state = run(self._call)
        self._store_changes(self._edits, out, state, self._bounds)
        return out, state

    def trace(self) -> Trace:
        """`qdelta.trace` of a run without edits."""
        if self._edits:
            raise bad("run", "one without edits, which the theory does not cover", "an edited one")
        return trace(**self._call._asdict())

    def _native_head(self, sequence: int, head: int) -> _native.MemoryHead:
        site = Site(self, sequence, head, _native.MemoryHead(self._call, sequence, head))
        for edit in self._edits.get((sequence, head), ()):
            edit._apply(site)
        return site.native

    def _store_changes(
        self,
        places: Iterable[tuple[int, int]],
        out: Any,
        state: Any,
        bounds: list[tuple[int, int, int]],
    ) -> None:
        """Overwrites results. `out` holds the last tokens of each sequence, at `bounds`."""
        for sequence, head in places:
            native = self._native_head(sequence, head)
            row, begin, end = bounds[sequence]
            skipped = native.length() - (end - begin)
            for reader in range(native.readers()):
                tiled = self._call.head_map == "tiled"
                column = reader * self.heads + head if tiled else head * native.readers() + reader
                tokens = np.array(native.changed_outputs(reader), np.int64)
                tokens = tokens[tokens >= skipped]
                rows = out[row, begin:end, column]
                rows[tokens - skipped] = _like(native.outputs(reader)[tokens], out)
            if native.changes_state():
                final = native.state(native.length())
                turned = self._call.state_layout == "vk"
                state[sequence, head] = _like(final.T if turned else final, state)
