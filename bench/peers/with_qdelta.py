"""qdelta, through its C library."""

import ctypes
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p, sizeof
from pathlib import Path

import numpy as np
from workload import Array, Workload, aligned


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * 5),
        ("strides", c_int64 * 6),
    )


class _Inputs(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("tensors", _Tensor * 14),
        ("numbers", c_double * 2),
        ("choices", c_int32 * 4),
    )


class _States(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("tensors", _Tensor * 4), ("choices", c_int64 * 2))


def _describe(array: Array) -> _Tensor:
    return _Tensor(array.ctypes.data, 0, array.ndim, array.shape)


class Qdelta:
    def __init__(self, library: Path, work: Workload, threads: int) -> None:
        self._c = ctypes.CDLL(str(library))
        self._c.qdelta_last_error.restype = c_char_p
        self._executor = c_void_p()
        self._require(self._c.qdelta_create_cpu(threads, byref(self._executor)))
        self._held = [aligned(a) for a in (work.q, work.k, work.v, work.g, work.beta)]
        self._out, self._state = aligned(np.zeros_like(work.v)), aligned(work.state)
        state = _describe(self._state)
        self._arguments = (
            byref(_Inputs(sizeof(_Inputs), tuple(map(_describe, self._held)))),
            byref(_States(sizeof(_States), (state, state))),
            byref(_describe(self._out)),
            None,
        )

    def __del__(self) -> None:
        self._c.qdelta_destroy(self._executor)

    def run(self) -> None:
        self._require(self._c.qdelta_forward(self._executor, *self._arguments))

    def results(self) -> tuple[Array, Array]:
        return self._out, self._state

    def _require(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(self._c.qdelta_last_error().decode())


def describe_library(library: Path) -> str:
    c = ctypes.CDLL(str(library))
    c.qdelta_version.restype = c.qdelta_instruction_set.restype = c_char_p
    executor = c_void_p()
    c.qdelta_create_cpu(1, byref(executor))
    text = f"{c.qdelta_version().decode()} ({c.qdelta_instruction_set(executor).decode()})"
    c.qdelta_destroy(executor)
    return text
