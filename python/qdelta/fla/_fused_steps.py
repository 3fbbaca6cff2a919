"""DPLR's steps, laid out by one operator on a GPU.

In plain torch that takes longer than the recurrence itself.
"""

from typing import Any

import torch
from torch import Tensor

from qdelta import _fusion
from qdelta._call import Call


def laid_out(call: Call, b: Tensor, keys: int, lowest: float) -> Call | None:
    """None if the operator cannot serve. `keys` counts the spare ones too."""
    given = call.q, call.k, call.v, call.x, b, call.g
    if not _fusion.can_fuse(*given) or call.k.dtype != b.dtype or call.q.shape != b.shape:
        return None
    # The backward kernels write the gradient of g in place only if it is float32.
    wide = call.g.requires_grad and torch.is_grad_enabled()
    q, k, v, g, x = _steps(*given, keys, lowest, wide)
    return call._replace(q=q, k=k, v=v, g=g, x=x)


def _blank_steps(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, g: Tensor, keys: int, lowest: float,
    wide: bool,
) -> list[Tensor]:  # fmt: skip
    rows, tokens, heads, own_keys = q.shape
    divides = keys == own_keys

    def blank(width: int, dtype: torch.dtype) -> Tensor:
        return q.new_empty(rows, (2 if divides else 3) * tokens, heads, width, dtype=dtype)

    x_type = a.dtype
    if divides:  # Tensor cores take x only in the type of v. fp16 has not the range.
        x_type = v.dtype if v.dtype == torch.bfloat16 and tokens >= 16 else torch.float32
    types = q.dtype, k.dtype, v.dtype, torch.float32 if wide else g.dtype, x_type
    return list(map(blank, (keys, keys, v.shape[3], keys, keys), types))


def _blank_gradients(a: Tensor, g: Tensor, lowest: float, grad_steps: list[Tensor]) -> list[Tensor]:
    q, k, v = grad_steps[:3]
    by_key = [like.new_empty(a.shape) for like in (q, k, a, k, g)]
    return [*by_key[:2], v.new_empty(*a.shape[:3], v.shape[3]), *by_key[2:]]


@torch.library.custom_op("qdelta::dplr_steps", mutates_args=())
def _steps(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, g: Tensor, keys: int, lowest: float,
    wide: bool,
) -> list[Tensor]:  # fmt: skip
    """q, k, v, g and x, with a row for each step."""
    from qdelta.fla import _triton_steps

    steps = _blank_steps(q, k, v, a, b, g, keys, lowest, wide)
    with torch.cuda.device(q.get_device()):
        _triton_steps.forward([t.contiguous() for t in (q, k, v, a, b, g)], lowest, steps)
    return steps


@torch.library.custom_op("qdelta::dplr_steps_backward", mutates_args=())
def _gradients(a: Tensor, g: Tensor, lowest: float, grad_steps: list[Tensor]) -> list[Tensor]:
    from qdelta.fla import _triton_steps

    gradients = _blank_gradients(a, g, lowest, grad_steps)
    with torch.cuda.device(a.get_device()):
        _triton_steps.backward([t.contiguous() for t in (a, g, *grad_steps)], lowest, gradients)
    return gradients


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, _, _, a, _, g, _, ctx.lowest, _ = inputs
    ctx.save_for_backward(a, g)


def _differentiate(ctx: Any, grad_steps: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *_gradients(*ctx.saved_tensors, ctx.lowest, grad_steps), None, None, None


_steps.register_fake(_blank_steps)
_gradients.register_fake(_blank_gradients)
_steps.register_autograd(_differentiate, setup_context=_save_inputs)
