"""The geometry of edits of a state. An edit is [K, V], or a stack of those."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from qdelta._call import Array, bad
from qdelta.memory._arguments import Values, doubles, index

Side = Literal["keys", "values", "whole"]


class Parts(NamedTuple):
    """Two parts that sum to an edit."""

    parallel: Values
    orthogonal: Values


def _edits(name: str, given: Any) -> Values:
    edits = doubles(given)
    if edits.ndim < 2 or edits.size == 0:
        raise bad(name, "[..., K, V], not empty", list(edits.shape))
    if not np.isfinite(edits).all():
        raise bad(name, "finite numbers", "NaN or infinity")
    return edits


def _norms(edits: Values) -> Values:
    norms: Values = np.linalg.norm(edits, axis=(-2, -1), keepdims=True)
    return norms


def split(edit: Array, other: Array) -> Parts:
    """The parts of `edit` along `other` and at right angles to it, in the Frobenius product."""
    whole, along = _edits("edit", edit), _edits("other", other)
    if along.shape not in (whole.shape, whole.shape[-2:]):
        raise bad("other", f"{list(whole.shape)}, as edit is", list(along.shape))
    if not _norms(along).all():
        raise bad("other", "a direction", "zeros")
    unit = along / _norms(along)
    parallel = (whole * unit).sum((-2, -1), keepdims=True) * unit
    return Parts(parallel, whole - parallel)


def random_control(edit: Array, seed: int | np.random.Generator | None = None) -> Values:
    """An edit of the same norm, in a direction drawn uniformly."""
    edits = _edits("edit", edit)
    control = np.random.default_rng(seed).standard_normal(edits.shape)
    return control * (_norms(edits) / _norms(control))


def low_rank(edit: Array, rank: int) -> Values:
    """The nearest edit of at most this rank."""
    edits = _edits("edit", edit)
    rank = index("rank", rank, edits.shape[-1] + 1)
    left, strengths, right = np.linalg.svd(edits, full_matrices=False)
    return np.asarray((left[..., :rank] * strengths[..., None, :rank]) @ right[..., :rank, :])


class Subspace:
    """The `rank` directions that hold the most of some edits, or as many as those span.

    The directions are among "keys" (where the edits write), "values" (what they write), or the
    "whole" edits, each as one vector.
    """

    def __init__(self, edits: Array, rank: int, side: Side = "values") -> None:
        if side not in get_args(Side):
            raise bad("side", "one of keys, values, whole", repr(side))
        stack = _edits("edits", edits)
        self._side, self._size = side, stack.shape[-2:]
        rows = self._as_rows(stack)
        rows = rows.reshape(-1, rows.shape[-1])
        rank = index("rank", rank, rows.shape[1] + 1)
        _, strengths, directions = np.linalg.svd(rows, full_matrices=False)
        spanned = int((strengths**2 > 1e-13 * strengths[0] ** 2).sum())
        #: Orthonormal columns, the strongest first.
        self.basis: Values = directions[: min(rank, spanned)].T

    def split(self, edit: Array) -> Parts:
        """The parts of an edit inside the subspace and outside it."""
        whole = _edits("edit", edit)
        if whole.shape[-2:] != self._size:
            raise bad("edit", f"[..., {self._size[0]}, {self._size[1]}]", list(whole.shape))
        inside = self._as_rows(whole) @ self.basis @ self.basis.T
        inside = inside.swapaxes(-2, -1) if self._side == "keys" else inside.reshape(whole.shape)
        return Parts(inside, whole - inside)

    def _as_rows(self, edits: Values) -> Values:
        if self._side == "whole":
            return edits.reshape(*edits.shape[:-2], -1)
        return edits.swapaxes(-2, -1) if self._side == "keys" else edits
