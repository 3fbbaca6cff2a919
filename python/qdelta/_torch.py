"""Calls on torch tensors: through the operators if anything is watching, else straight in."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qdelta import _eager, _native, ops
from qdelta._call import (
    DIFFERENTIABLE,
    OPTIONS,
    RAW_GATES,
    TENSORS,
    Call,
    bad,
    fields,
    require_arrays,
    result_shapes,
)
from qdelta._raw_gates import widen, without_raw_gates

__all__ = ["advance", "backward", "cast", "flip", "forward", "library", "ones", "widen"]

library = torch

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_POSITIONS = range(len(Call._fields))
_tensors_of = operator.itemgetter(*_POSITIONS[TENSORS], *_POSITIONS[RAW_GATES])


def _unwatched(call: Call, *others: Any) -> bool:
    """Whether the dispatcher, which costs many times a small call, has nothing to do."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or call.q.is_meta
    ):
        return False
    return _native.are_plain(_tensors_of(call) + others, _PLAIN_TYPES, torch.is_grad_enabled())


def _tangent(tensor: Tensor) -> Any:
    return forward_ad.unpack_dual(tensor).tangent  # type: ignore[no-untyped-call]


def _operator_arguments(call: Call, **others: Any) -> tuple[Any, ...]:
    require_arrays(call, Tensor, "a torch tensor", **others)
    for name in ("k", "v"):
        if getattr(call, name) is None:
            raise bad(name, "a torch tensor", "none")
    given: object = call.l2norm
    if isinstance(given, str):
        raise bad("l2norm", "True or False", repr(given))
    call = without_raw_gates(call)._replace(l2norm=bool(call.l2norm))
    if forward_ad._current_level >= 0:
        for tensor in fields(call, DIFFERENTIABLE):
            if tensor is not None and _tangent(tensor) is not None:
                raise NotImplementedError("qdelta has no forward-mode derivative")
    return call[: OPTIONS.stop]


def forward(call: Call, final_state: bool) -> tuple[Any, Any]:
    if _unwatched(call):
        return _eager.forward(call, final_state)
    out, state = ops.forward(*_operator_arguments(call), final_state)
    return out, state if final_state else None


def advance(call: Call, slots: Any, snapshots: Any, snapshot_every: int, out: Any) -> Any:
    unwatched = _unwatched(call, slots, snapshots, out)
    written = [tensor for tensor in (call.initial_state, snapshots, out) if tensor is not None]
    if unwatched:
        out = _eager.advance(call, slots, snapshots, snapshot_every, out)
        torch.autograd.graph.increment_version(written)
        return out
    arguments = _operator_arguments(call, slots=slots, snapshots=snapshots, out=out)
    tensors = [*arguments[TENSORS], *written]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        raise RuntimeError(
            "qdelta.advance works in place and has no gradient: "
            "call it under torch.no_grad(), or use qdelta.forward"
        )
    out = call.v.new_empty(*result_shapes(call)[0]) if out is None else out
    ops.advance(*arguments, slots, snapshots, snapshot_every, out)
    return out


def backward(call: Call, grad_out: Any, grad_final_state: Any) -> list[Any]:
    for name, tensor in zip(Call._fields[RAW_GATES], fields(call, RAW_GATES), strict=True):
        if tensor is not None:
            raise bad(name, "none, because backward takes g, beta and lam themselves", "a tensor")
    arguments = _operator_arguments(call, grad_out=grad_out, grad_final_state=grad_final_state)
    wanted = [tensor is not None for tensor in fields(call, DIFFERENTIABLE)]
    gradients = iter(ops.backward(*arguments, grad_out, grad_final_state, wanted))
    return [next(gradients) if want else None for want in wanted]


def ones(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Ones of at least single precision, which share one element."""
    return widen(like.new_ones(())).expand(shape)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def flip(tensor: Tensor, axis: int) -> Tensor:
    return tensor.flip(axis)
