"""Calls on torch tensors: through the operators if anything is watching, else straight in."""

from typing import Any

import torch
from torch import Tensor

from qdelta import _autograd, _eager, _onnx, ops
from qdelta._call import DIFFERENTIABLE, RAW_GATES, Call, bad, require_arrays, tensors_of
from qdelta._padding import zero_padding
from qdelta._raw_gates import widen, without_raw_gates
from qdelta._schemas import ADVANCE, FORWARD, join
from qdelta._tracing import need_gradient

__all__ = [
    "advance",
    "arange",
    "backward",
    "cast",
    "explain",
    "flip",
    "forward",
    "library",
    "ones",
    "split_tokens",
    "widen",
    "zero_padding",
]

library = torch

_FLOATING = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def _with_plain_gates(call: Call, **more: Any) -> Call:
    """The call as the operators take it, refused for what the extension would refuse."""
    require_arrays(call, Tensor, "a torch tensor", **more)
    for name in ("k", "v"):
        if getattr(call, name) is None:
            raise bad(name, "a torch tensor", "none")
    dtype = call.out_dtype
    if dtype is not None and dtype not in _FLOATING:
        expected = "float64, float32, float16 or bfloat16, as a type of torch"
        raise bad("out_dtype", expected, repr(dtype))
    return without_raw_gates(call)


def _split_scale(call: Call) -> tuple[Call, Tensor | None]:
    """The kernels take a number. A tensor becomes a factor on their output, which torch follows."""
    scale: object = call.scale
    if not isinstance(scale, Tensor):
        return call, None
    if scale.numel() != 1 or scale.is_complex():
        raise bad("scale", "a number or None", f"a tensor of {list(scale.shape)}, {scale.dtype}")
    # The default scale stays in the kernel, where it keeps a 16-bit output in range.
    return call._replace(scale=None), scale.reshape(()).double() * call.q.shape[-1] ** 0.5


def forward(call: Call, final_state: bool) -> tuple[Any, Any]:
    recorded = need_gradient(call, {})
    if recorded is False:
        return _eager.forward(call, final_state)
    call, factor = _split_scale(call)
    if recorded:
        if _has_raw_gates(call):
            call = _with_plain_gates(call)
        out, state = _autograd.forward(call, final_state)
    elif _onnx.is_exporting():
        out, state = _onnx.linear_attention(_with_plain_gates(call))
    else:
        call = _with_plain_gates(call)
        out, state = ops.forward(*join(FORWARD, call, final_state=final_state))
    return out if factor is None else out * factor, state if final_state else None


def _has_raw_gates(call: Call) -> bool:
    return any(getattr(call, name) is not None for name in RAW_GATES)


def advance(call: Call, more: dict[str, Any]) -> Any:
    if need_gradient(call, more) is False:
        out = _eager.advance(call, more)
        written = call.initial_state, more["snapshots"], more["out"]
        torch.autograd.graph.increment_version([t for t in written if t is not None])
        return out
    call, factor = _split_scale(_with_plain_gates(call, **more))
    tensors = [*tensors_of(call, more).values(), factor]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        raise RuntimeError(
            "qdelta.advance works in place and has no gradient: "
            "call it under torch.no_grad(), or use qdelta.forward"
        )
    if more["out"] is None:
        more = more | {"out": _eager.blank_output(call)}
    elif call.out_dtype is not None:
        raise bad("out_dtype", "none beside out", call.out_dtype)
    ops.advance(*join(ADVANCE, call, **more))
    return more["out"] if factor is None else more["out"].mul_(factor)


def _differentiable(call: Call) -> list[str]:
    return [name for name in DIFFERENTIABLE if getattr(call, name) is not None]


def backward(call: Call, grad_out: Any, grad_final_state: Any) -> dict[str, Tensor]:
    for name in RAW_GATES:
        if getattr(call, name) is not None:
            raise bad(name, "none, because backward takes g, beta and lam themselves", "a tensor")
    call = _with_plain_gates(call, grad_out=grad_out, grad_final_state=grad_final_state)
    call, factor = _split_scale(call)
    if factor is not None and grad_out is not None:
        grad_out = grad_out * factor
    return _autograd.backward(call, grad_out, grad_final_state, _differentiable(call))


def explain(call: Call, more: dict[str, Any] | None, backward: bool) -> dict[str, Any]:
    if not backward:
        return _eager.explain_forward(call, more)
    with torch.no_grad():
        call = _with_plain_gates(call)
    return _eager.explain_backward(call, _differentiable(call))


def ones(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Ones of at least single precision, which share one element."""
    return widen(like.new_ones(())).expand(shape)


def arange(like: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=like.device)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def flip(tensor: Tensor, axis: int) -> Tensor:
    return tensor.flip(axis)


def split_tokens(array: Tensor, size: int) -> list[Tensor]:
    return list(torch.split(array, size, 1))
