"""Runs the kernels on torch tensors that have memory, out of autograd's sight."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qdelta import _native
from qdelta._call import Call, as_targets, result_shapes
from qdelta._schemas import SAVED


def state_dtype(call: Call) -> torch.dtype:
    initial = call.initial_state
    wide = call.v.dtype == torch.float64 or (initial is not None and initial.dtype == torch.float64)
    return torch.float64 if wide else torch.float32


def blank_output(call: Call) -> Tensor:
    """For tracers: a tensor like the one that the extension makes."""
    out: Tensor = call.v.new_empty(*result_shapes(call)[0], dtype=call.out_dtype)
    return out


def blank_state(call: Call) -> Tensor:
    state: Tensor = call.v.new_empty(*result_shapes(call)[1], dtype=state_dtype(call))
    return state


def blank_gradients(call: Call, wanted: Iterable[str]) -> dict[str, Tensor]:
    dense = torch.contiguous_format
    return {name: torch.empty_like(getattr(call, name), memory_format=dense) for name in wanted}


def save_call(ctx: Any, call: Call) -> None:
    """For the backward pass. Autograd gets the tensors, to watch for changes and to free them."""
    ctx.save_for_backward(*call[: len(SAVED)])
    ctx.options = call[len(SAVED) :]
    ctx.set_materialize_grads(False)


def saved_call(ctx: Any) -> Call:
    return Call._make(ctx.saved_tensors + ctx.options)


def _threads_and_stream(call: Call) -> tuple[int, int]:
    if call.q.is_cuda:
        # torch.cuda.current_stream builds an object that takes longer than a decode step.
        return 0, torch._C._cuda_getCurrentRawStream(call.q.get_device())
    return torch.get_num_threads(), 0


def forward(call: Call, final_state: bool) -> tuple[Tensor, Tensor | None]:
    return _native.forward(call, final_state, *_threads_and_stream(call))


def advance(call: Call, more: dict[str, Any]) -> Tensor:
    out: Tensor = _native.advance(call, more, *_threads_and_stream(call))
    return out


def backward(
    call: Call, grad_out: Tensor | None, grad_final_state: Tensor | None, wanted: Iterable[str]
) -> dict[str, Tensor]:
    gradients = blank_gradients(call, wanted)
    given = {"grad_out": grad_out, "grad_final_state": grad_final_state}
    _native.backward(call, given | as_targets(gradients), *_threads_and_stream(call))
    return gradients


def explain_forward(call: Call, more: dict[str, Any] | None) -> dict[str, Any]:
    if more is None:
        return _native.explain_forward(call, *_threads_and_stream(call))
    return _native.explain_advance(call, more, *_threads_and_stream(call))


def explain_backward(call: Call, wanted: Iterable[str]) -> dict[str, Any]:
    targets = as_targets(blank_gradients(call, wanted))
    return _native.explain_backward(call, targets, *_threads_and_stream(call))
