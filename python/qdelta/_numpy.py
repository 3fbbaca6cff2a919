"""Calls on NumPy arrays. `_torch` has the same functions."""

from typing import Any

import numpy as np

from qdelta import _native
from qdelta._call import DIFFERENTIABLE, Call, as_targets

library = np


def forward(call: Call, final_state: bool) -> tuple[Any, Any]:
    return _native.forward(call, final_state, 0, 0)


def advance(call: Call, more: dict[str, Any]) -> Any:
    return _native.advance(call, more, 0, 0)


def _blank_gradients(call: Call) -> dict[str, Any]:
    inputs = {name: getattr(call, name) for name in DIFFERENTIABLE}
    return {n: np.empty(a.shape, a.dtype) for n, a in inputs.items() if isinstance(a, np.ndarray)}


def backward(call: Call, grad_out: Any, grad_final_state: Any) -> dict[str, Any]:
    gradients = _blank_gradients(call)
    given = {"grad_out": grad_out, "grad_final_state": grad_final_state}
    _native.backward(call, given | as_targets(gradients), 0, 0)
    return gradients


def explain(call: Call, more: dict[str, Any] | None, backward: bool) -> dict[str, Any]:
    """Reports on `advance` if there is `more`."""
    if backward:
        return _native.explain_backward(call, as_targets(_blank_gradients(call)), 0, 0)
    if more is None:
        return _native.explain_forward(call, 0, 0)
    return _native.explain_advance(call, more, 0, 0)


def ones(like: Any, shape: tuple[int, ...]) -> Any:
    """Ones of at least single precision, which share one element."""
    return np.broadcast_to(np.ones((), np.float64 if like.itemsize == 8 else np.float32), shape)


def arange(like: Any, count: int) -> Any:
    return np.arange(count)


def zero_padding(array: Any, cu_seqlens: Any) -> Any:
    """Only autograd needs it."""
    return array


def cast(array: Any, dtype: Any) -> Any:
    return array.astype(dtype, copy=False)


def widen(array: Any) -> Any:
    """The array in at least single precision."""
    return array if array.itemsize >= 4 else array.astype(np.float32)


def flip(array: Any, axis: int) -> Any:
    return np.flip(array, axis).copy()


def split_tokens(array: Any, size: int) -> Any:
    """[B, T, ...] in parts of `size` tokens, of which there is at least one."""
    return np.split(array, range(size, array.shape[1], size), 1)
