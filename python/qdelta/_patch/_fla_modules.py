"""In plain torch, the Triton kernels that FLA's layers run around a recurrence.

Each takes the arguments of FLA's function, computes in at least single precision, and returns its
input's type.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qdelta._call import bad
from qdelta._convolution import causal_convolution
from qdelta._patch._plan import Function
from qdelta._raw_gates import widen
from qdelta.fla._options import refuse

_ACTIVATIONS: dict[str | None, Function] = {
    None: lambda x: x,
    "silu": functional.silu,
    "swish": functional.silu,
    "sigmoid": torch.sigmoid,
}


def _activated(x: Tensor, activation: str | None) -> Tensor:
    if activation not in _ACTIVATIONS:
        raise bad("activation", "silu, swish, sigmoid or none", repr(activation))
    result: Tensor = _ACTIVATIONS[activation](x)
    return result


def causal_conv1d(
    x: Tensor,
    weight: Any = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    seq_idx: Tensor | None = None,
    **model_keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """x is [B, T, C] and weight [C, W]. A state, [N, C, W], holds the last W inputs."""
    refuse(cp_context=cp_context, seq_idx=seq_idx if cu_seqlens is None else None)
    wide = widen(x)
    sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    state = wide.new_zeros(sequences, *weight.shape) if initial_state is None else initial_state
    # A leading tap of zero makes the history as long as FLA's.
    taps = functional.pad(weight, (1, 0)).to(wide.dtype)
    y, history = causal_convolution(wide, taps, state.mT.to(wide.dtype), cu_seqlens, None)
    y = _activated(y if bias is None else y + bias, activation)
    y = y if residual is None else y + residual
    return y.to(x.dtype), history.mT.to(x.dtype).contiguous() if output_final_state else None


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Any = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """One token of each sequence, with the state in `cache` continued in place."""
    cache.copy_(torch.cat([cache[..., 1:], x.reshape(*cache.shape[:2], 1)], -1))
    y = (widen(cache) * weight).sum(-1)
    y = _activated(y if bias is None else y + bias, activation).view(x.shape)
    return (y if residual is None else y + residual).to(x.dtype), cache


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    num_groups: int = 1,
    gate: Tensor | None = None,
) -> Any:
    """Normalises x + residual. With `prenorm` it returns that sum as well."""
    total = widen(x) if residual is None else widen(x) + residual
    groups = torch.unflatten(total, -1, (num_groups, -1))
    normalise = functional.rms_norm if is_rms_norm else functional.layer_norm
    y = normalise(groups, list(groups.shape[-1:]), eps=eps).flatten(-2)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = (y if gate is None else y * gate).to(x.dtype)
    if not prenorm:
        return y
    if residual is not None:
        return y, total.to(residual.dtype)
    return y, total if residual_in_fp32 else x


def gated_norm(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    is_rms_norm: bool = False,
) -> Any:
    gate = _activated(widen(g), activation).reshape(x.shape)
    return group_norm(
        x, weight, bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm, gate=gate
    )


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    wide = widen(x)
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(output_dtype or x.dtype)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return (functional.silu(widen(x)) * y).to(x.dtype)


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(swiglu(x, y), weight, bias)


def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
) -> Tensor:
    """x is [B, T, H, D], and cos and sin have a row for each position."""
    position, sequence = torch.arange(x.shape[1])[None], torch.arange(len(x))[:, None]
    if cu_seqlens is not None:
        sequence = torch.searchsorted(cu_seqlens[1:-1].long(), position, right=True)
        position = position - cu_seqlens[sequence]
    position = position + (
        seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    )
    cos, sin, half = cos[position][:, :, None], sin[position][:, :, None], cos.shape[-1]
    wide = widen(x[..., : 2 * half])
    first, second = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    turned_part = torch.stack(turned, -1 if interleaved else -2).flatten(-2)
    y = torch.cat([turned_part.to(x.dtype), x[..., 2 * half :]], -1)
    return x.copy_(y) if inplace else y


def token_shift(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    cache: Tensor | None = None,
    output_cache: bool = False,
    chunk_indices: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
) -> Any:
    """The token before, less this one. `cache`, [N, C], has each sequence's last token."""
    taps = x.new_tensor([1, -1]).expand(x.shape[2], 2)
    state = None if cache is None else functional.pad(cache.reshape(len(cache), -1, 1), (1, 0))
    y, state = causal_conv1d(
        x, taps, initial_state=state, output_final_state=True, cu_seqlens=cu_seqlens,
        cp_context=cp_context,
    )  # fmt: skip
    return (y, state[..., 1]) if output_cache and state is not None else y


def rwkv7_mix(
    hidden_states: Tensor,
    delta: Tensor,
    xr: Tensor,
    xw: Tensor,
    xk: Tensor,
    xv: Tensor,
    xa: Tensor,
    xg: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    shares = (xr, xw, xk, xv, xa, xg)
    return tuple(None if s is None else torch.addcmul(hidden_states, delta, s) for s in shares)


def rwkv7_key(
    k: Tensor, a: Tensor, ka: Tensor, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None
) -> Tensor:
    return (k * (1 + (widen(a) - 1) * ka)).to(k.dtype)


def rwkv7_output(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """Adds each token's bonus for its own value, and gates the sum."""
    bonus = (widen(r) * k * r_k).sum(-1, keepdim=True) * v
    return ((o + bonus.flatten(-2)) * g).to(o.dtype)


def _activation(name: str, function: Function) -> dict[str, Function]:
    """Layers bind an activation when they are built, but it looks up these two on every call."""

    def forward(x: Tensor, output_contiguous: bool = False, **options: Any) -> Any:
        return function(x, **options)

    def backward(x: Tensor, dy: Tensor, output_contiguous: bool = False, **options: Any) -> Any:
        return torch.func.vjp(functools.partial(function, **options), x)[1](dy)[0]

    return {f"{name}_fwd": forward, f"{name}_bwd": backward}


def _logsigmoid(x: Tensor, temperature: float = 1.0) -> Tensor:
    return functional.logsigmoid(x) / temperature


#: Our functions, by the module of FLA that has the same.
ON_THE_CPU: dict[str, dict[str, Any]] = {
    "fla.modules.causal_conv1d": {
        "causal_conv1d": causal_conv1d,
        "causal_conv1d_update": causal_conv1d_update,
    },
    "fla.modules.norm.layernorm": {
        "layer_norm": group_norm,
        "group_norm": group_norm,
        "rms_norm": functools.partial(group_norm, is_rms_norm=True),
    },
    "fla.modules.norm.fused_norm_gate": {
        "layer_norm_gated": gated_norm,
        "rms_norm_gated": functools.partial(gated_norm, is_rms_norm=True),
    },
    "fla.modules.norm.l2norm": {"l2norm": l2norm},
    "fla.modules.rotary.ops": {"rotary_embedding": rotary_embedding},
    "fla.modules.token_shift.ops": {"token_shift": token_shift},
    "fla.ops.rwkv7.fused_addcmul": {"fused_addcmul_rwkv7": rwkv7_mix},
    "fla.ops.rwkv7.fused_k_update": {"fused_k_rwkv7": rwkv7_key},
    "fla.ops.rwkv7.gate_output_correction": {"gate_output_correction": rwkv7_output},
    "fla.modules.activations.ops": {
        "swiglu": swiglu,
        "swiglu_linear": swiglu_linear,
        **_activation("swish", functional.silu),
        **_activation("sigmoid", torch.sigmoid),
        **_activation("logsigmoid", _logsigmoid),
    },
}
