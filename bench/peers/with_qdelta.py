"""qdelta, through its C library."""

import ctypes
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p, sizeof
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from workload import Array, Workload, aligned, from_bf16, to_bf16

_F32, _BF16 = 0, 3  # in qdelta_dtype
PRECISION_F32, PRECISION_BF16 = 1, 3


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


class _Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("chunk", c_int64),
        ("method", c_int32),
        ("precision", c_int32),
    )


def _describe(array: NDArray[Any]) -> _Tensor:
    dtype = _BF16 if array.dtype == np.uint16 else _F32
    return _Tensor(array.ctypes.data, dtype, array.ndim, array.shape)


class Qdelta:
    def __init__(
        self, library: Path, work: Workload, threads: int, precision: int = PRECISION_F32
    ) -> None:
        self._c = ctypes.CDLL(str(library))
        self._c.qdelta_last_error.restype = c_char_p
        self._executor = c_void_p()
        self._require(self._c.qdelta_create_cpu(threads, byref(self._executor)))
        self._in_bf16 = work.shape.kind == "bf16"
        vectors: list[NDArray[Any]] = [
            to_bf16(array) if self._in_bf16 else array for array in (work.q, work.k, work.v)
        ]
        self._held = [aligned(array) for array in (*vectors, work.g, work.beta)]
        self._out, self._state = aligned(np.zeros_like(vectors[2])), aligned(work.state)
        state = _describe(self._state)
        self._arguments = (
            byref(_Inputs(sizeof(_Inputs), tuple(map(_describe, self._held)))),
            byref(_States(sizeof(_States), (state, state))),
            byref(_describe(self._out)),
            byref(_Options(sizeof(_Options), precision=precision)),
        )

    def __del__(self) -> None:
        self._c.qdelta_destroy(self._executor)

    def run(self) -> None:
        self._require(self._c.qdelta_forward(self._executor, *self._arguments))

    def results(self) -> tuple[Array, Array]:
        return from_bf16(self._out) if self._in_bf16 else self._out, self._state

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
