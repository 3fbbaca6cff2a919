"""qdelta and its peers behind one interface, and a clock for both."""

from __future__ import annotations

import ctypes
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from workloads import Inputs, with_gradients

# FLA would otherwise hand its calls to FlashQLA, which is timed under its own name.
os.environ["FLA_FLASH_QLA"] = "0"

Results = tuple[torch.Tensor, torch.Tensor]
Gradients = tuple[torch.Tensor, ...]

# In the order of qdelta::DType.
_DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32]
_Axes = ctypes.c_int64 * 5


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", _Axes),
        ("strides", _Axes),
    )


class _Argument(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("tensor", _Tensor), ("option", ctypes.c_int64))


def _describe(name: str, value: torch.Tensor | int) -> _Argument:
    if isinstance(value, int):
        return _Argument(name.encode(), _Tensor(), value)
    axes = _Axes(*value.shape), _Axes(*value.stride())
    tensor = _Tensor(value.data_ptr(), _DTYPES.index(value.dtype), value.dim(), *axes)
    return _Argument(name.encode(), tensor)


class Qdelta:
    """The kernels in a built libqdelta_bench_cuda.so."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library.resolve()))
        self._library.bench_run.restype = ctypes.c_char_p
        self._library.bench_free_workspaces.restype = ctypes.c_size_t

    def forward(self, x: Inputs) -> Results:
        out = x.v.new_empty(x.v.shape)
        final = torch.empty(x.state_shape(), device="cuda")
        self.run(x, final_state=final, out=out)
        return out, final

    def train(self, x: Inputs, d_out: torch.Tensor) -> Gradients:
        """The output, and then the gradients of `x.leaves()`."""
        out, _ = self.forward(x)
        gradients = tuple(map(torch.empty_like, x.leaves()))
        names = ("grad_q", "grad_k", "grad_v", "grad_g", "grad_beta", "grad_lam")
        self.run(x, grad_out=d_out, **dict(zip(names, gradients, strict=False)))
        return out, *gradients

    def free_workspaces(self) -> int:
        """Returns their bytes."""
        return int(self._library.bench_free_workspaces())

    def run(self, x: Inputs, **others: torch.Tensor | int | None) -> None:
        """Keywords are those of the Python package. An enumeration is given by its number."""
        names = ("q", "k", "v", "g", "beta", "lam", "cu_seqlens", "l2norm")
        given = {name: getattr(x, name) for name in names}
        given |= {"initial_state": x.initial, "state_layout": x.value_first, **others}
        arguments = [_describe(name, value) for name, value in given.items() if value is not None]
        if error := self._library.bench_run(
            (_Argument * len(arguments))(*arguments),
            ctypes.c_size_t(len(arguments)),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        ):
            raise RuntimeError(error.decode())


def _fla(x: Inputs) -> Results:
    from fla import ops

    method = "fused_recurrent" if x.q.shape[1] == 1 else "chunk"
    out, final = getattr(ops, f"{method}_{'kda' if x.g.dim() == 4 else 'gated_delta_rule'}")(
        q=x.q,
        k=x.k,
        v=x.v,
        g=x.g,
        beta=x.beta,
        initial_state=x.initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=x.l2norm,
        state_v_first=x.value_first,
        cu_seqlens=x.cu_seqlens,
    )
    return out, final


def _flashqla(x: Inputs) -> Results:
    from flash_qla import chunk_gated_delta_rule

    out, final = chunk_gated_delta_rule(
        x.q, x.k, x.v, x.g, x.beta, output_final_state=True, use_qk_l2norm_in_kernel=x.l2norm
    )
    return out, final


@dataclass(frozen=True)
class Peer:
    name: str
    forward: Callable[[Inputs], Results]

    def train(self, x: Inputs, d_out: torch.Tensor) -> Gradients:
        return with_gradients(lambda leaves: self.forward(leaves)[0], x, d_out)


FLA = Peer("FLA", _fla)
FLASHQLA = Peer("FlashQLA", _flashqla)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that torch has allocated during a call, beyond what it had before."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


def seconds(work: Callable[[], object], calls: int = 4, replays: int = 15) -> float:
    """The median time of one call, from replays of a CUDA graph that makes several."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    marks = [torch.Event("cuda", enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    spans = (marks[i].elapsed_time(marks[i + 1]) for i in range(replays))
    return 1e-3 * statistics.median(spans) / calls


def copy_bandwidth() -> float:
    """Bytes read plus bytes written in a second, by a copy of 1 GiB."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return (
        2
        * source.nbytes
        / min(seconds(lambda: target.copy_(source)), seconds(lambda: torch.neg(source, out=target)))
    )
