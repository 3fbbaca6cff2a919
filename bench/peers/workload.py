"""One Gated DeltaNet call in f32, and what every contender has to offer for it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


class Shape(NamedTuple):
    kind: str
    batch: int
    tokens: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    def __str__(self) -> str:
        return "{}/{}x{}/{}:{}/{}x{}".format(*self)


@dataclass
class Workload:
    """Tensors are [B, T, H, D], states [B, Hv, K, V], and grouped heads interleaved."""

    shape: Shape
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    state: Array


class CannotRunError(Exception):
    """The contender has no kernel for this shape."""


class Contender(Protocol):
    """Holds its own copy of a workload, laid out as it likes best."""

    def run(self) -> None:
        """One call, with no conversion. It may continue from the state of the call before."""

    def results(self) -> tuple[Array, Array]:
        """The output and the final state, in the workload's layout."""


def aligned(array: Array) -> Array:
    """A row-major copy that starts on a cache line."""
    room = np.empty(array.size + 16, np.float32)
    start = -room.ctypes.data % 64 // 4
    copy = room[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


def draw(shape: Shape) -> Workload:
    """Unit queries and keys, and mild decay."""
    kind, batch, tokens, key_heads, value_heads, key_dim, value_dim = shape
    random = np.random.default_rng(0)

    def normal(*sizes: int) -> Array:
        return random.standard_normal(sizes, np.float32)

    def uniform(*sizes: int) -> Array:
        return random.random(sizes, np.float32)

    q, k = normal(2, batch, tokens, key_heads, key_dim)
    per_head = (batch, tokens, value_heads)
    per_key = (key_dim,) if kind == "per-key" else ()
    return Workload(
        shape,
        q=q / np.linalg.norm(q, axis=-1, keepdims=True),
        k=k / np.linalg.norm(k, axis=-1, keepdims=True),
        v=normal(*per_head, value_dim),
        g=np.float32(-0.1) * uniform(*per_head, *per_key),
        beta=uniform(*per_head),
        state=normal(batch, value_heads, key_dim, value_dim),
    )
