"""Pieces from which other rules are written as the one recurrence."""

from collections.abc import Sequence
from typing import Any

from qdelta._call import bad, shape_of
from qdelta._kernels import backend_of


def require_shape(name: str, array: Any, like: Any, shape: Sequence[int]) -> None:
    """Broadcasting would accept many a wrong shape, and NumPy a tensor without its gradient."""
    if not hasattr(array, "shape") or tuple(array.shape) != tuple(shape):
        expected = str(list(shape))
        raise bad(name, expected, list(shape_of(name, array, expected, len(shape))))
    if backend_of(array) is not backend_of(like):
        raise bad(name, "the kind of array that v is", type(array).__name__)


def zero_padding(bounds: Any, *arrays: Any) -> list[Any]:
    """The arrays with zeros after the last bound, so that their products get finite gradients."""
    return [backend_of(array).zero_padding(array, bounds) for array in arrays]


def normalised(vectors: Any) -> Any:
    wide = backend_of(vectors).widen(vectors)
    return wide / ((wide * wide).sum(-1)[..., None] + 1e-6) ** 0.5


def per_value_head(vectors: Any, v: Any) -> Any:
    """[B, T, H, K] to [B, T, Hv, K]."""
    heads = shape_of("k", vectors, "[B, T, H, K]", 4)[2]
    value_heads = shape_of("v", v, "[B, T, Hv, V]", 4)[2]
    if heads == value_heads:
        return vectors
    if not heads or value_heads % heads:
        raise bad("k", f"a number of heads that divides Hv = {value_heads}", heads)
    return vectors[:, :, [head * heads // value_heads for head in range(value_heads)]]


def interleaved(steps: Sequence[Any]) -> Any:
    """n arrays of [B, T, ...] as one of [B, n T, ...], in which each token takes n steps."""
    rows, tokens, *rest = steps[0].shape
    stacked = backend_of(steps[0]).library.stack(list(steps), 2)
    return stacked.reshape(rows, tokens * len(steps), *rest)


def zeros_like(array: Any) -> Any:
    return backend_of(array).library.zeros_like(array)


def one_step_of_each_token(out: Any, step: int, steps: int) -> Any:
    """Undoes `interleaved`, into memory of its own."""
    return out[:, step::steps] * 1
