"""The torch operators `qdelta::forward`, `qdelta::backward` and `qdelta::advance`.

The rest of the package calls them where a tracer or a transform has to see a call. Import this
module before loading an exported program that holds them.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qdelta import _eager, _native
from qdelta._call import DIFFERENTIABLE, Call, bad, tensors_of
from qdelta._schemas import (
    ADVANCE,
    BACKWARD,
    CALL,
    FORWARD,
    join,
    schema,
    split,
)

__all__ = ["advance", "backward", "forward"]


def _forward_call(arguments: tuple[Any, ...]) -> tuple[Call, bool]:
    call, own = split(FORWARD, arguments)
    return call, own["final_state"]


def _wanted(call: Call, flags: Iterable[bool]) -> list[str]:
    chosen = itertools.compress(DIFFERENTIABLE, flags)
    return [name for name in chosen if getattr(call, name) is not None]


@torch.library.custom_op(
    "qdelta::forward", mutates_args=(), schema=schema(FORWARD, "(Tensor, Tensor)")
)
def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output and the final state, which is empty unless it is asked for."""
    out, state = _eager.forward(*_forward_call(arguments))
    return out, out.new_empty(0) if state is None else state


@torch.library.custom_op("qdelta::backward", mutates_args=(), schema=schema(BACKWARD, "Tensor[]"))
def backward(*arguments: Any) -> list[Tensor]:
    """The gradients of those of the first eight arguments that are given and wanted."""
    call, own = split(BACKWARD, arguments)
    wanted = _wanted(call, own["wanted"])
    return list(_eager.backward(call, own["grad_out"], own["grad_state"], wanted).values())


@torch.library.custom_op(
    "qdelta::advance",
    mutates_args=("state", "snapshots", "out"),
    schema=schema(ADVANCE, "()", in_place=True),
)
def advance(*arguments: Any) -> None:
    """Continues the states in place."""
    _eager.advance(*split(ADVANCE, arguments))


def _require_memory(arguments: dict[str, Tensor], results: Iterable[Tensor]) -> None:
    """One tensor on the meta device sends a call here, where no result gets its values."""
    if all(result.is_meta for result in results):
        return
    for name, tensor in arguments.items():
        if tensor.is_meta:
            raise bad(name, "a dense tensor in host or CUDA memory", "one on the meta device")


@forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, final_state = _forward_call(arguments)
    out = _eager.blank_output(call)
    _require_memory(tensors_of(call, {}), [out])
    return out, _eager.blank_state(call) if final_state else out.new_empty(0)


@backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    call, own = split(BACKWARD, arguments)
    gradients = list(_eager.blank_gradients(call, _wanted(call, own["wanted"])).values())
    given = {"grad_out": own["grad_out"], "grad_final_state": own["grad_state"]}
    _require_memory(tensors_of(call, given), gradients)
    return gradients


@advance.register_fake
def _advance_shapes(*arguments: Any) -> None:
    call, own = split(ADVANCE, arguments)
    tensors = tensors_of(call, own)
    tensors["state"] = tensors.pop("initial_state")
    _require_memory(tensors, [t for n, t in tensors.items() if n in (*_native.written, "state")])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call, ctx.has_final_state = _forward_call(inputs)
    _eager.save_call(ctx, call)
    if not ctx.has_final_state:
        ctx.mark_non_differentiable(output[1])


def _differentiate(
    ctx: Any, grad_out: Tensor | None, grad_state: Tensor | None
) -> tuple[Tensor | None, ...]:
    call = _eager.saved_call(ctx)
    needed = dict(zip(CALL, ctx.needs_input_grad, strict=False))
    wanted = [needed[name] for name in DIFFERENTIABLE]
    grad_state = grad_state if ctx.has_final_state else None
    arguments = join(BACKWARD, call, grad_out=grad_out, grad_state=grad_state, wanted=wanted)
    gradients = iter(backward(*arguments))
    return tuple(next(gradients) if needed else None for needed in ctx.needs_input_grad)


forward.register_autograd(_differentiate, setup_context=_save_inputs)


def _refuse_second_derivative(ctx: Any, gradients: list[Tensor]) -> None:
    raise NotImplementedError("qdelta has no second derivative")


backward.register_autograd(_refuse_second_derivative)


def _refuse_other_derivatives(kernel: Any, keys: Any, *arguments: Any) -> Any:
    if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
        raise NotImplementedError("qdelta has no forward-mode derivative")
    transformed = torch._C._are_functorch_transforms_active() and torch.is_grad_enabled()
    if transformed and any(isinstance(a, Tensor) and a.requires_grad for a in arguments):
        raise NotImplementedError(
            "qdelta has no gradient under torch.func's grad, vjp or jacrev: use torch.autograd"
        )
    return kernel.call_boxed(keys, *arguments)


def _has_tangent(argument: object) -> bool:
    if not isinstance(argument, Tensor):
        return False
    return forward_ad.unpack_dual(argument).tangent is not None  # type: ignore[no-untyped-call]


# A custom operator drops tangents, which makes its derivative zero. The check sits in front of its
# autograd kernel, because nested transforms each come through there with their own tangents.
_library = torch.library.Library("qdelta", "IMPL")  # type: ignore[no-untyped-call]
for _name, _key in itertools.product(__all__, ("AutogradCPU", "AutogradCUDA")):
    _kernel = torch.library.get_kernel(f"qdelta::{_name}", _key)
    _library.impl(  # type: ignore[no-untyped-call]
        _name, functools.partial(_refuse_other_derivatives, _kernel), _key, with_keyset=True
    )
