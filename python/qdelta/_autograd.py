"""Autograd for calls that nothing traces, which is several times cheaper than the operators'."""

import itertools
from typing import Any

import torch
from torch import Tensor

from qdelta import _eager, ops
from qdelta._call import DIFFERENTIABLE, Call
from qdelta._schemas import BACKWARD, SAVED, join
from qdelta._tracing import need_gradient


class QDeltaFunction(torch.autograd.Function):
    """Takes whether to return the final state, the call, and its tensors again for autograd."""

    @staticmethod
    def forward(ctx: Any, final_state: bool, call: Call, *tensors: Any) -> tuple[Any, Any]:
        results = _eager.forward(call, final_state)
        _eager.save_call(ctx, call)
        return results

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_state: Any) -> tuple[Tensor | None, ...]:
        wanted = list(itertools.compress(SAVED, ctx.needs_input_grad[2:]))
        gradients = backward(_eager.saved_call(ctx), grad_out, grad_state, wanted)
        return None, None, *map(gradients.get, SAVED)


# Function.apply only adds the support for torch.func, whose transforms never come here.
_apply: Any = super(torch.autograd.Function, QDeltaFunction).apply


def forward(call: Call, final_state: bool) -> tuple[Any, Any]:
    """For a call without raw gates."""
    results: tuple[Any, Any] = _apply(final_state, call, *call[: len(SAVED)])
    return results


def _without_memory(gradient: Tensor | None) -> bool:
    """Autograd has a kind of zeros that only the dispatcher can read."""
    return gradient is not None and gradient._is_zerotensor()


def backward(
    call: Call, grad_out: Tensor | None, grad_state: Tensor | None, wanted: list[str]
) -> dict[str, Tensor]:
    """The wanted gradients. The operator serves tracers, and refuses a second derivative."""
    plain = need_gradient(call, {"grad_out": grad_out, "grad_state": grad_state}) is False
    if plain and not _without_memory(grad_out) and not _without_memory(grad_state):
        return _eager.backward(call, grad_out, grad_state, wanted)
    flags = [name in wanted for name in DIFFERENTIABLE]
    arguments = join(BACKWARD, call, grad_out=grad_out, grad_state=grad_state, wanted=flags)
    return dict(zip(wanted, ops.backward(*arguments), strict=True))
