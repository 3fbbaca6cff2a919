"""Whether torch's dispatcher has to see a call. It costs many times as much as a small one."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from qdelta import _native
from qdelta._call import Call

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# Each tracer, transform and dispatch mode turns on a key of its own in the thread. So the test is
# for keys that are known to be harmless, and holds for tracers that do not exist yet.
_ORDINARY = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
_OTHER_KEYS = ~_ORDINARY.raw_repr()
_keys_of_thread = torch._C._dispatch_tls_local_include_set


def need_gradient(call: Call, *more: Any) -> bool | None:
    """None if the call has to go through the operators, and else whether autograd records it."""
    if (
        torch.compiler.is_compiling()
        or _keys_of_thread().raw_repr() & _OTHER_KEYS
        or forward_ad._current_level >= 0
        or call.q.is_meta
    ):
        return None
    values = call + more if more else call
    return _native.need_gradient(values, _PLAIN_TYPES, torch.is_grad_enabled())
