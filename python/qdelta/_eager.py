"""Runs the kernels on torch tensors that have memory, out of autograd's sight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qdelta import _native
from qdelta._call import DIFFERENTIABLE, Call, fields, result_shapes


def state_dtype(call: Call) -> torch.dtype:
    initial = call.initial_state
    wide = call.v.dtype == torch.float64 or (initial is not None and initial.dtype == torch.float64)
    return torch.float64 if wide else torch.float32


def blank_results(call: Call, final_state: bool) -> tuple[Tensor, Tensor | None]:
    """For tracers: tensors like those that the extension makes."""
    out_shape, state_shape = result_shapes(call)
    state = call.v.new_empty(*state_shape, dtype=state_dtype(call)) if final_state else None
    return call.v.new_empty(*out_shape), state


def blank_gradients(call: Call, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [
        tensor.new_empty(tensor.shape) if want and tensor is not None else None
        for tensor, want in zip(fields(call, DIFFERENTIABLE), wanted, strict=True)
    ]


def _threads_and_stream(call: Call) -> tuple[int, int]:
    if call.q.is_cuda:
        # torch.cuda.current_stream builds an object that takes longer than a decode step.
        return 0, torch._C._cuda_getCurrentRawStream(call.q.get_device())
    return call.threads or torch.get_num_threads(), 0


def forward(call: Call, final_state: bool) -> tuple[Tensor, Tensor | None]:
    threads, stream = _threads_and_stream(call)
    return _native.forward(call, None, final_state or None, None, None, 1, threads, stream)


def advance(
    call: Call, slots: Tensor | None, snapshots: Tensor | None, every: int, out: Tensor | None
) -> Tensor:
    threads, stream = _threads_and_stream(call)
    state = call.initial_state
    output: Tensor = _native.forward(call, out, state, slots, snapshots, every, threads, stream)[0]
    return output


def backward(
    call: Call, grad_out: Tensor | None, grad_final_state: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    gradients = blank_gradients(call, wanted)
    for gradient in gradients:
        if gradient is not None:
            _native.prefer_huge_pages(gradient)
    _native.backward(call, grad_out, grad_final_state, tuple(gradients), *_threads_and_stream(call))
    return gradients
