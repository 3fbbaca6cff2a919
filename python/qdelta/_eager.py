"""Runs the kernels on torch tensors that have memory, out of autograd's sight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qdelta import _native
from qdelta._call import DIFFERENTIABLE, Call, fields, result_shapes

_LARGE_BYTES = 4 << 20


def state_dtype(call: Call) -> torch.dtype:
    initial = call.initial_state
    wide = call.v.dtype == torch.float64 or (initial is not None and initial.dtype == torch.float64)
    return torch.float64 if wide else torch.float32


def blank_results(call: Call, final_state: bool) -> tuple[Tensor, Tensor | None]:
    out_shape, state_shape = result_shapes(call)
    state = call.v.new_empty(*state_shape, dtype=state_dtype(call)) if final_state else None
    return call.v.new_empty(*out_shape), state


def blank_gradients(call: Call, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [
        tensor.new_empty(tensor.shape) if want and tensor is not None else None
        for tensor, want in zip(fields(call, DIFFERENTIABLE), wanted, strict=True)
    ]


def _prepare_pages(results: Sequence[Tensor | None]) -> None:
    for tensor in results:
        if tensor is not None and tensor.nbytes >= _LARGE_BYTES:
            _native.prefer_huge_pages(tensor)


def _threads_and_stream(call: Call) -> tuple[int, int]:
    if call.q.is_cuda:
        # torch.cuda.current_stream builds an object that takes longer than a decode step.
        return 0, torch._C._cuda_getCurrentRawStream(call.q.get_device())
    return call.threads or torch.get_num_threads(), 0


def forward(call: Call, final_state: bool) -> tuple[Tensor, Tensor | None]:
    results = blank_results(call, final_state)
    _prepare_pages(results)
    _native.forward(call, *results, None, None, 1, *_threads_and_stream(call))
    return results


def advance(
    call: Call, slots: Tensor | None, snapshots: Tensor | None, snapshot_every: int, out: Tensor
) -> None:
    _native.forward(
        call, out, call.initial_state, slots, snapshots, snapshot_every, *_threads_and_stream(call)
    )


def backward(
    call: Call, grad_out: Tensor | None, grad_final_state: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    gradients = blank_gradients(call, wanted)
    _prepare_pages(gradients)
    _native.backward(call, grad_out, grad_final_state, tuple(gradients), *_threads_and_stream(call))
    return gradients
