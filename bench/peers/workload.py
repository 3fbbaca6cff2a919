"""One Gated DeltaNet call, and what every contender has to offer for it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Element = TypeVar("Element", bound=np.generic)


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


def aligned(array: NDArray[Element]) -> NDArray[Element]:
    """A row-major copy that starts on a cache line."""
    room = np.empty(array.size + 64, array.dtype)
    start = -room.ctypes.data % 64 // array.itemsize
    copy = room[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


def to_bf16(array: Array) -> NDArray[np.uint16]:
    """The upper half of each number, since NumPy has no such type."""
    return (array.view(np.uint32) >> 16).astype(np.uint16)


def from_bf16(bits: NDArray[np.uint16]) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def draw(shape: Shape) -> Workload:
    """Unit queries and keys, and mild decay. The kind "bf16" has inputs which that type holds."""
    kind, batch, tokens, key_heads, value_heads, key_dim, value_dim = shape
    random = np.random.default_rng(0)

    def normal(*sizes: int) -> Array:
        return random.standard_normal(sizes, np.float32)

    def uniform(*sizes: int) -> Array:
        return random.random(sizes, np.float32)

    def stored(array: Array) -> Array:
        return from_bf16(to_bf16(array)) if kind == "bf16" else array

    q, k = normal(2, batch, tokens, key_heads, key_dim)
    per_head = (batch, tokens, value_heads)
    per_key = (key_dim,) if kind == "per-key" else ()
    return Workload(
        shape,
        q=stored(q / np.linalg.norm(q, axis=-1, keepdims=True)),
        k=stored(k / np.linalg.norm(k, axis=-1, keepdims=True)),
        v=stored(normal(*per_head, value_dim)),
        g=np.float32(-0.1) * uniform(*per_head, *per_key),
        beta=stored(uniform(*per_head)),
        state=normal(batch, value_heads, key_dim, value_dim),
    )
