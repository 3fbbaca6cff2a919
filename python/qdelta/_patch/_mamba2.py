"""Our versions of the functions that transformers' Mamba-2 layers call.

Mamba-2 is linear attention with q = C, k = B, v = x, β = Δ and g = Δ A, plus D x. Its states are
[B, H, V, K].
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from qdelta._call import Call
from qdelta._layer_kernel import layer_kernel
from qdelta._patch._plan import Function
from qdelta._patch._replacement import Arguments, device_obstacle, in_place_of
from qdelta._patch._transformers_functions import kept_apart, with_precision
from qdelta._raw_gates import widen
from qdelta.ssm import _scan


def time_step(dt: Tensor, dt_bias: Tensor | None, dt_softplus: bool) -> Tensor:
    dt = widen(dt) if dt_bias is None else widen(dt) + dt_bias
    return softplus(dt) if dt_softplus else dt


def _call(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> Call:
    return _scan(x, dt, A * dt, B, C, state)


def with_skip_and_gate(out: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    out = widen(out) if D is None else torch.addcmul(widen(out), x, D)
    return out if z is None else out * silu(z)


def chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **model_keywords: Any,
) -> Any:
    """The output is in at least single precision, as the stock one is."""
    dt = time_step(dt, dt_bias, dt_softplus).clamp(dt_limit[0], dt_limit[1])
    call = _call(hidden_states, dt, A, B, C, initial_states)
    call = kept_apart(call, cu_seq_lens_q if cu_seqlens is None else cu_seqlens, seq_idx)
    out, state = layer_kernel(with_precision(call), bool(return_final_states))
    skip = D[:, None] if D is not None and D.ndim == 1 else D
    out = with_skip_and_gate(out, hidden_states, skip, z)
    return (out, state) if return_final_states else out


def state_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **model_keywords: Any,
) -> Tensor:
    """One token, in place. dt, dt_bias and A repeat one number for each head."""
    dt = time_step(dt[:, None, :, 0], None if dt_bias is None else dt_bias[:, 0], dt_softplus)
    # Autograd keeps the initial state, which is about to be overwritten.
    initial = state.clone() if torch.is_grad_enabled() else state
    call = _call(hidden_states[:, None], dt, A[:, 0, 0], B[:, None], C[:, None], initial)
    out, final = layer_kernel(call, True)
    state.copy_(final)
    return with_skip_and_gate(out[:, 0], hidden_states, D, z).to(hidden_states.dtype)


def state_update_obstacle(arguments: Arguments) -> str:
    for name, rank, shared in (("dt", 3, (2,)), ("dt_bias", 2, (1,)), ("A", 3, (1, 2))):
        tensor = arguments[name]
        if tensor is not None and (
            tensor.ndim != rank or any(tensor.stride(i) and tensor.shape[i] > 1 for i in shared)
        ):
            return f"{name} is not one number for each head"
    # The state comes first, and is wider than the inputs.
    return device_obstacle({"x": arguments["hidden_states"], **arguments})


def without_fusion(stock: Function) -> Function:
    """In training a layer first tries one fused function, and calls the scan if that gives None."""

    def fused_layer(zxbcdt: Tensor, *args: Any, **keywords: Any) -> Any:
        return stock(zxbcdt, *args, **keywords) if device_obstacle({"x": zxbcdt}) else None

    return in_place_of(stock, fused_layer)
