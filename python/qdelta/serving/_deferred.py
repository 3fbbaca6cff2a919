"""Decode that reads the states at every step, and writes them only now and then."""

import math
from typing import Any, Unpack

from qdelta._call import PER_TOKEN, Array, ArrayT, Keywords, bad, shape_of
from qdelta._kernels import advance, backend_of

# With zeros in the rest, these make a token that leaves the state as it is.
_NO_DECAY = {"alpha": 1.0, "a": -math.inf}


class DeferredDecode:
    """Decodes a batch, and holds each token until `period` of them are written to the pool at once.

    A step runs the pending tokens again from the stored state, which costs less than writing that
    state. So the pool is up to date only after `flush`. Nothing here waits for a GPU.

    Args:
        pool: the states, as for `qdelta.advance`.
        slots: [N], the slot of each row of the batch.
        period: steps from one write to the next.
        keywords: those of `qdelta.forward` that hold for every token, such as `l2norm` and `a_log`.
    """

    def __init__(
        self,
        pool: Array,
        slots: Array,
        period: int = 4,
        *,
        padding_slot: int | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        if not isinstance(period, int) or period < 1:
            raise bad("period", "an integer, 1 or more", repr(period))
        for name in keywords:
            if name in (*PER_TOKEN, "cu_seqlens") or name not in Keywords.__annotations__:
                raise bad(name, "none, because only options hold for every step", "a value")
        shape_of("pool", pool, "[slots, Hv, K, V]", 4)
        self._pool, self._period = pool, period
        self._require_indices(slots)
        self._options: dict[str, Any] = {"padding_slot": padding_slot, **keywords}
        if not keywords.get("batch_invariant"):
            self._options.setdefault("method", "recurrent")
        self._library = backend_of(pool).library
        self._slots = self._library.concatenate([slots])  # a copy
        self._commit_nothing = self._library.zeros_like(slots)
        self._tokens: dict[str, Any] = {}  # each [N, period, ...]
        self._pending = 0

    @property
    def pending(self) -> int:
        """How many steps the pool lacks."""
        return self._pending

    def step(self, q: ArrayT, k: ArrayT, v: ArrayT, **gates: Array | None) -> ArrayT:
        """The output for one more token of each row. Each array is [N, 1, ...]."""
        given = {"q": q, "k": k, "v": v} | {n: a for n, a in gates.items() if a is not None}
        self._hold(given)
        count = self._pending + 1
        commit = None if count == self._period else self._commit_nothing
        out: ArrayT = self._run(count, self._slots, commit)[:, -1:]
        self._pending = count % self._period
        return out

    def flush(self) -> None:
        """Writes the pending tokens. Call it before anything else reads or writes those slots."""
        if self._pending:
            self._run(self._pending, self._slots, None)
            self._pending = 0

    def reassign(self, slots: Array) -> None:
        """Changes the slots of the rows. Only the rows that change are flushed."""
        self._require_indices(slots)
        if slots.shape != self._slots.shape:
            raise bad("slots", f"[N] = {list(self._slots.shape)}", list(slots.shape))
        if self._pending:
            changed = self._slots != slots
            self._run(self._pending, self._library.where(changed, self._slots, -1), None)
            for name, held in self._tokens.items():
                held[changed] = _NO_DECAY.get(name, 0.0)
        self._slots[:] = slots

    def _require_indices(self, slots: Any) -> None:
        """Copying them would convert any other numbers without a word."""
        shape_of("slots", slots, "[N]", 1)
        backend = backend_of(self._pool)
        integers = (backend.library.int32, backend.library.int64)
        if backend_of(slots) is not backend or slots.dtype not in integers:
            expected = "int32 or int64, in the kind of array that the pool is"
            raise bad("slots", expected, f"{type(slots).__name__} of {slots.dtype}")

    def _hold(self, given: dict[str, Any]) -> None:
        for name, array in given.items():
            if name not in PER_TOKEN:
                raise TypeError(f"step() got an unexpected keyword argument {name!r}")
            if tuple(array.shape[:2]) != (len(self._slots), 1):
                raise bad(name, f"[N, 1, ...] with N = {len(self._slots)}", list(array.shape))
        if self._forms(given) != self._forms(self._tokens):
            if self._pending:
                expected = f"arrays like those of the pending tokens, {self._forms(self._tokens)}"
                raise bad("step", expected, self._forms(given))
            join = self._library.concatenate
            self._tokens = {name: join([array] * self._period, 1) for name, array in given.items()}
        for name, array in given.items():
            self._tokens[name][:, self._pending : self._pending + 1] = array

    @staticmethod
    def _forms(arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: (tuple(array.shape[2:]), array.dtype) for name, array in arrays.items()}

    def _run(self, count: int, slots: Any, commit: Any) -> Any:
        tokens = {name: held[:, :count] for name, held in self._tokens.items()}
        return advance(self._pool, **tokens, slots=slots, commit=commit, **self._options)
