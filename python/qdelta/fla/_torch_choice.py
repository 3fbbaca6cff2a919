"""The look at g for torch tensors. Under `torch.compile` it happens inside one operator."""

from typing import Any

import torch
from torch import Tensor

from qdelta import _eager
from qdelta._call import Call
from qdelta._fusion import is_compiled
from qdelta._tracing import is_traced
from qdelta.fla._undecayed import lowest_log_decay, with_division, without_division

_FIELDS = ("q", "k", "v", "g", "x", "beta", "initial_state")
_OPTIONS = ("cu_seqlens", "scale", "l2norm", "method", "state_layout")
# b and the fields, which have gradients, and then the options.
_SCHEMA = (
    ", ".join(f"Tensor? {name}" for name in ("b", *_FIELDS))
    + ", Tensor? cu_seqlens, float? scale, bool l2norm, str method, str state_layout"
)


def _may_be_too_low(g: Tensor) -> bool:
    """It waits for the GPU. A trace or a CUDA graph will meet other values, so there it is true."""
    if is_traced() or g.is_meta or (g.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    return g.numel() > 0 and not g.detach().amin().item() >= lowest_log_decay(g)


def _after_a_look(call: Call, b: Any, final_state: bool = True) -> tuple[Any, Any]:
    return (without_division if _may_be_too_low(call.g) else with_division)(call, b, final_state)


def _call_and_b(b: Any, *arguments: Any) -> tuple[Call, Any]:
    return Call(**dict(zip(_FIELDS + _OPTIONS, arguments, strict=True))), b


@torch.library.custom_op(
    "qdelta::undecayed", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)"
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, state = _after_a_look(*_call_and_b(*arguments))
    return out.contiguous(), state.contiguous()


@_forward.register_fake
def _blank_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, _ = _call_and_b(*arguments)
    return _eager.blank_output(call._replace(out_dtype=call.q.dtype)), _eager.blank_state(call)


def _is_differentiable(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


@torch.library.custom_op(
    "qdelta::undecayed_backward", mutates_args=(), schema=f"(Tensor[] grads, {_SCHEMA}) -> Tensor[]"
)
def _backward(grads: list[Tensor], *arguments: Any) -> list[Tensor]:
    """It repeats the forward pass, with autograd, which the dispatcher has turned off here."""
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        given = [a.detach().requires_grad_() if _is_differentiable(a) else a for a in arguments]
        results = _after_a_look(*_call_and_b(*given))
        found = torch.autograd.grad(results, list(filter(_is_differentiable, given)), grads)
    # An operator's results may share no memory.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


@_backward.register_fake
def _blank_gradients(grads: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in filter(_is_differentiable, arguments)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, scale, l2norm, method, state_layout = inputs
    ctx.save_for_backward(*tensors)
    ctx.options = scale, l2norm, method, state_layout


def _differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    arguments = *ctx.saved_tensors, *ctx.options
    found = iter(_backward(list(grads), *arguments))
    return tuple(next(found) if _is_differentiable(argument) else None for argument in arguments)


_forward.register_autograd(_differentiate, setup_context=_save_inputs)


def evaluate(call: Call, b: Any, final_state: bool) -> tuple[Any, Any]:
    if not is_compiled() or isinstance(call.scale, Tensor):
        return _after_a_look(call, b, final_state)
    out, state = _forward(b, *(getattr(call, name) for name in _FIELDS + _OPTIONS))
    return out, state if final_state else None
