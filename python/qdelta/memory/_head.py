"""One head's run over one sequence, taken apart."""

from typing import Literal, NamedTuple

from qdelta._native import MemoryHead
from qdelta.memory._arguments import Values, index

#: "value" is β k vᵀ, which later tokens decay and erase. "residual" is the net change k zᵀ, which
#: they only decay.
Write = Literal["value", "residual"]


class Access(NamedTuple):
    """An output, write by write: `scale * weights @ contents + rest`."""

    weights: Values  #: [T]; 0 after the query
    rest: Values  #: [V]: from the initial state and edits of the state; or a patched output


class Retention(NamedTuple):
    """A state, write by write: `keys.T @ contents + rest`."""

    keys: Values  #: [tokens, K]: what is left of each write's key
    contents: Values  #: [tokens, V]: v, or z
    rest: Values  #: [K, V]: what is left of the initial state, and of edits of the state


class Head:
    """What `Run.head` returns. All is in float64, and reflects the run's edits.

    Where several query heads read the state, `reader` counts among them.
    """

    def __init__(self, native: MemoryHead) -> None:
        self._native = native

    def __len__(self) -> int:
        return self._native.length()

    @property
    def scale(self) -> float:
        return self._native.scale()

    def keys(self) -> Values:
        """[T, K], after any normalisation."""
        return self._native.keys()

    def contents(self, write: Write = "value") -> Values:
        """[T, V]: what each token writes, v or z."""
        return self._native.contents(write)

    def outputs(self, reader: int = 0) -> Values:
        """[T, V]."""
        return self._native.outputs(self._reader(reader))

    def state(self, before: int | None = None) -> Values:
        """[K, V]: the state before a token, or after the last."""
        return self._native.state(self._boundary(before))

    def access(self, query: int, write: Write = "value", reader: int = 0) -> Access:
        """Each write's part in the output of one query. O(TK)."""
        query = index("query", query, len(self))
        return Access(*self._native.access(query, write, self._reader(reader)))

    def access_map(self, write: Write = "value", reader: int = 0) -> Values:
        """[T, T]: the weights, by query and then by write. O(T²K)."""
        return self._native.access_map(write, self._reader(reader))

    def retention(self, before: int | None = None, write: Write = "value") -> Retention:
        """Each write's part in `state(before)`. O(TK²)."""
        return Retention(*self._native.retention(self._boundary(before), write))

    def fading(self, token: int, write: Write = "value") -> Values:
        """[T]: the norm of what is left of one token's write, after each token."""
        return self._native.fading(index("token", token, len(self)), write)

    def _boundary(self, before: int | None) -> int:
        return len(self) if before is None else index("before", before, len(self) + 1)

    def _reader(self, reader: int) -> int:
        return index("reader", reader, self._native.readers())
