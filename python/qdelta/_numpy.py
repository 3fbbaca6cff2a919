"""Calls on NumPy arrays. `_torch` has the same functions."""

from typing import Any

import numpy as np

from qdelta import _native
from qdelta._call import (
    DIFFERENTIABLE,
    RAW_GATES,
    TENSORS,
    Call,
    fields,
    require_arrays,
    result_shapes,
)

library = np


def _require_numpy(call: Call, **others: Any) -> None:
    for array in (*fields(call, TENSORS), *fields(call, RAW_GATES), *others.values()):
        if array is not None and not isinstance(array, np.ndarray):
            require_arrays(call, np.ndarray, "a NumPy array", **others)


def state_dtype(call: Call) -> Any:
    initial = call.initial_state
    wide = call.v.itemsize == 8 or (initial is not None and initial.itemsize == 8)
    return np.float64 if wide else np.float32


def forward(call: Call, final_state: bool) -> tuple[Any, Any]:
    _require_numpy(call)
    out_shape, state_shape = result_shapes(call)
    out = np.empty(out_shape, call.v.dtype)
    state = np.empty(state_shape, state_dtype(call)) if final_state else None
    _native.forward(call, out, state, None, None, 1, call.threads, 0)
    return out, state


def advance(call: Call, slots: Any, snapshots: Any, snapshot_every: int, out: Any) -> Any:
    _require_numpy(call, slots=slots, snapshots=snapshots, out=out)
    if out is None:
        out = np.empty(result_shapes(call)[0], call.v.dtype)
    _native.forward(
        call, out, call.initial_state, slots, snapshots, snapshot_every, call.threads, 0
    )
    return out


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
