"""Whether torch's dispatcher has to see a call. It costs many times as much as a small one."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.autograd import forward_ad

from qdelta import _native
from qdelta._call import Call

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _traced_before_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)


def is_traced() -> bool:
    """By a compiler, a dispatch mode or a transform."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        # Such a tracer also sets a function mode, which is much quicker to ask for.
        or (torch._C._len_torch_function_stack() and _traced_before_dispatch())
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_exporting() -> bool:
    """torch 2.11 takes `torch.compiler.is_exporting()` for true under `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def need_gradient(call: Call, more: dict[str, Any]) -> bool | None:
    """None if the call has to go through the operators, and else whether autograd records it."""
    if is_traced() or call.q.is_meta:
        return None
    return _native.need_gradient(call, more, _PLAIN_TYPES, torch.is_grad_enabled())
