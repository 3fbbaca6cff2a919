"""The torch operators `qdelta::forward`, `qdelta::backward` and `qdelta::advance`.

The rest of the package calls them where autograd or a tracer has to see a call. Import this module
before loading an exported program that holds them.
"""

from typing import Any

import torch
from torch import Tensor

from qdelta import _eager
from qdelta._call import DIFFERENTIABLE, OPTIONS, TENSORS, Call

__all__ = ["advance", "backward", "forward"]

# Each operator starts with the fields of a Call, less the raw gates.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? lam, Tensor? x, {state}, "
    "Tensor? cu_seqlens, float? scale, bool l2norm, str rule, str head_map, str state_layout, "
    "str method, int chunk, str variant, int threads"
)
_READS_STATE = _CALL.format(state="Tensor? initial_state")
_WRITES_STATE = _CALL.format(state="Tensor(a!) state")


def _split(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return Call(*arguments[: OPTIONS.stop]), *arguments[OPTIONS.stop :]


def _both(out: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    return out, out.new_empty(0) if state is None else state


def _given(tensors: list[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


@torch.library.custom_op(
    "qdelta::forward",
    mutates_args=(),
    schema=f"({_READS_STATE}, bool final_state) -> (Tensor, Tensor)",
)
def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output and the final state, which is empty unless it is asked for."""
    return _both(*_eager.forward(*_split(arguments)))


@torch.library.custom_op(
    "qdelta::backward",
    mutates_args=(),
    schema=f"({_READS_STATE}, Tensor? grad_out, Tensor? grad_state, bool[] wanted) -> Tensor[]",
)
def backward(*arguments: Any) -> list[Tensor]:
    """The gradients of those of the first eight arguments that are given and wanted."""
    return _given(_eager.backward(*_split(arguments)))


@torch.library.custom_op(
    "qdelta::advance",
    mutates_args=("state", "snapshots", "out"),
    schema=f"({_WRITES_STATE}, Tensor? slots, Tensor(b!)? snapshots, int snapshot_every, "
    "Tensor(c!) out) -> ()",
)
def advance(*arguments: Any) -> None:
    """Continues the states in place."""
    _eager.advance(*_split(arguments))


@forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _both(*_eager.blank_results(*_split(arguments)))


@backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    call, _, _, wanted = _split(arguments)
    return _given(_eager.blank_gradients(call, wanted))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[TENSORS])
    ctx.options = inputs[OPTIONS]
    ctx.has_final_state = inputs[-1]
    ctx.set_materialize_grads(False)
    if not ctx.has_final_state:
        ctx.mark_non_differentiable(output[1])


def _differentiate(
    ctx: Any, grad_out: Tensor | None, grad_state: Tensor | None
) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[DIFFERENTIABLE])
    grad_state = grad_state if ctx.has_final_state else None
    gradients = iter(backward(*ctx.saved_tensors, *ctx.options, grad_out, grad_state, wanted))
    return tuple(next(gradients) if needed else None for needed in ctx.needs_input_grad)


forward.register_autograd(_differentiate, setup_context=_save_inputs)
