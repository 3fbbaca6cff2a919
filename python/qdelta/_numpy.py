"""Calls on NumPy arrays. `_torch` has the same functions."""

from typing import Any

import numpy as np

from qdelta import _native
from qdelta._call import DIFFERENTIABLE, RAW_GATES, TENSORS, Call, fields, require_arrays

library = np


def _require_numpy(call: Call, **others: Any) -> None:
    for array in (*fields(call, TENSORS), *fields(call, RAW_GATES), *others.values()):
        if array is not None and not isinstance(array, np.ndarray):
            require_arrays(call, np.ndarray, "a NumPy array", **others)


def forward(call: Call, final_state: bool) -> tuple[Any, Any]:
    _require_numpy(call)
    return _native.forward(call, None, final_state or None, None, None, 1, call.threads, 0)


def advance(call: Call, slots: Any, snapshots: Any, snapshot_every: int, out: Any) -> Any:
    _require_numpy(call, slots=slots, snapshots=snapshots, out=out)
    state = call.initial_state
    return _native.forward(call, out, state, slots, snapshots, snapshot_every, call.threads, 0)[0]


def backward(call: Call, grad_out: Any, grad_final_state: Any) -> list[Any]:
    _require_numpy(call, grad_out=grad_out, grad_final_state=grad_final_state)
    gradients = [
        None if array is None else np.empty(array.shape, array.dtype)
        for array in fields(call, DIFFERENTIABLE)
    ]
    _native.backward(call, grad_out, grad_final_state, tuple(gradients), call.threads, 0)
    return gradients


def ones(like: Any, shape: tuple[int, ...]) -> Any:
    """Ones of at least single precision, which share one element."""
    return np.broadcast_to(np.ones((), np.float64 if like.itemsize == 8 else np.float32), shape)


def cast(array: Any, dtype: Any) -> Any:
    return array.astype(dtype, copy=False)


def widen(array: Any) -> Any:
    """The array in at least single precision."""
    return array if array.itemsize >= 4 else array.astype(np.float32)


def flip(array: Any, axis: int) -> Any:
    return np.flip(array, axis).copy()
