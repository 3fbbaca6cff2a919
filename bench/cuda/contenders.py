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
_Axes = ctypes.c_int64 * 4


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", _Axes),
        ("strides", _Axes),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("tensors", _Tensor * 17),
        ("l2norm", ctypes.c_int32),
        ("value_first", ctypes.c_int32),
        ("stream", ctypes.c_void_p),
    )


def _describe(tensor: torch.Tensor | None) -> _Tensor:
    if tensor is None:
        return _Tensor()
    axes = _Axes(*tensor.shape), _Axes(*tensor.stride())
    return _Tensor(tensor.data_ptr(), _DTYPES.index(tensor.dtype), tensor.dim(), *axes)


class Qdelta:
    """The kernels in a built libqdelta_bench_cuda.so."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library.resolve()))
        self._library.bench_run.restype = ctypes.c_char_p
        self._library.bench_free_workspaces.restype = ctypes.c_size_t

    def forward(self, x: Inputs) -> Results:
        out = torch.empty_like(x.v)
        final = torch.empty(x.state_shape(), device="cuda")
        self._run(x, final, out)
        return out, final

    def train(self, x: Inputs, d_out: torch.Tensor) -> Gradients:
        """The output, and then the gradients of `x.leaves()`."""
        out, _ = self.forward(x)
        gradients = tuple(map(torch.empty_like, x.leaves()))
        self._run(x, None, None, d_out, *gradients)
        return out, *gradients

    def free_workspaces(self) -> int:
        """Returns their bytes."""
        return int(self._library.bench_free_workspaces())

    def _run(self, x: Inputs, *others: torch.Tensor | None) -> None:
        tensors = (x.q, x.k, x.v, x.g, x.beta, x.lam, x.cu_seqlens, x.initial, *others)
        stream = torch.cuda.current_stream().cuda_stream
        call = _Call(tuple(map(_describe, tensors)), x.l2norm, x.value_first, stream)
        if error := self._library.bench_run(ctypes.byref(call)):
            raise RuntimeError(error.decode())


def _fla(x: Inputs) -> Results:
    from fla.ops import chunk_gated_delta_rule, chunk_kda, fused_recurrent_gated_delta_rule

    chunked = chunk_kda if x.g.dim() == 4 else chunk_gated_delta_rule
    out, final = (fused_recurrent_gated_delta_rule if x.q.shape[1] == 1 else chunked)(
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
