"""ggml's operator, from the shared libraries that llama-cpp-python builds for this processor."""

import ctypes
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from workload import Array, CannotRunError, Workload


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, list[type]] = {
    "ggml_init": [_InitParams],
    "ggml_free": [c_void_p],
    "ggml_new_tensor_4d": [c_void_p, c_int, *[c_int64] * 4],
    "ggml_get_data": [c_void_p],
    "ggml_gated_delta_net": [*[c_void_p] * 7, c_int64],
    "ggml_new_graph": [c_void_p],
    "ggml_build_forward_expand": [c_void_p, c_void_p],
    "ggml_backend_cpu_init": [],
    "ggml_backend_cpu_set_n_threads": [c_void_p, c_int],
    "ggml_backend_graph_compute": [c_void_p, c_void_p],
    "ggml_backend_free": [c_void_p],
}


@cache
def _library() -> ctypes.CDLL:
    folder = Path(str(distribution("llama-cpp-python").locate_file("llama_cpp/lib")))
    ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    for name, arguments in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, c_void_p
    return library


def _contents(tensor: int, size: int) -> Array:
    memory = (ctypes.c_float * size).from_address(_library().ggml_get_data(tensor))
    return np.frombuffer(memoryview(memory), np.float32)


class Ggml:
    _context = _backend = None

    def __init__(self, work: Workload, threads: int) -> None:
        shape = work.shape
        if shape.key_dim != shape.value_dim:
            raise CannotRunError("needs K = V")
        # ggml tiles grouped heads, so its value head i is our head order[i].
        self._order = np.arange(shape.value_heads).reshape(shape.key_heads, -1).T.ravel()
        per_value_head = [
            array[:, :, self._order].reshape(*work.beta.shape, -1)
            for array in (work.v, work.g, work.beta)
        ]
        arrays = [work.q, work.k, *per_value_head, work.state[:, self._order].swapaxes(2, 3)]
        self._work = work

        self._c = c = _library()
        room = sum(array.nbytes for array in [*arrays, work.v, work.state]) + 2**24
        self._context = c.ggml_init(_InitParams(room, None, False))
        tensors = [c.ggml_new_tensor_4d(self._context, 0, *a.shape[::-1]) for a in arrays]
        for tensor, array in zip(tensors, arrays, strict=True):
            _contents(tensor, array.size)[:] = array.ravel()
        self._result = c.ggml_gated_delta_net(self._context, *tensors, 1)
        self._graph = c.ggml_new_graph(self._context)
        c.ggml_build_forward_expand(self._graph, self._result)
        self._backend = c.ggml_backend_cpu_init()
        c.ggml_backend_cpu_set_n_threads(self._backend, threads)

    def __del__(self) -> None:
        if self._backend:
            self._c.ggml_backend_free(self._backend)
            self._c.ggml_free(self._context)

    def run(self) -> None:
        self._c.ggml_backend_graph_compute(self._backend, self._graph)

    def results(self) -> tuple[Array, Array]:
        v, state = self._work.v, self._work.state
        out, final = np.split(_contents(self._result, v.size + state.size), [v.size])
        ours = np.argsort(self._order)
        return out.reshape(v.shape)[:, :, ours], final.reshape(state.shape)[:, ours].swapaxes(2, 3)
