"""NOT Q-DELTA: the K Xᵀ formula of the authors' kernel, in plain torch for gradients and GPUs.

In a chunk, with x = k + λq, γ_i = α_1 ⋯ α_i and H_ij = γ_i / γ_j for j ≤ i:

    A_ij = β_i H_ij k_iᵀx_j  (j < i),  where Q-Delta has x_iᵀk_j
    (I + A) Z = Diag(β) (V − Diag(γ) X S)
    O = scale · (Diag(γ) Q S + (H ⊙ Q Kᵀ) Z)
    S ← γ_C S + Kᵀ Diag(γ_C / γ) Z
"""

import torch
from torch import Tensor

from qdelta._call import PER_TOKEN, Call, token_range
from qdelta._raw_gates import widen

_CHUNK = 64
_FULL_DECAY = -1000.0  # exp of this is 0 in float64 too


def transposed_gram(call: Call, kept: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and final state of a layer's call. `kept` is [B, T], and false at padding.

    The result depends on where chunks begin: every 64 tokens of a sequence, padding not counted.
    """
    if call.cu_seqlens is not None:
        bounds = call.cu_seqlens.tolist()
        parts = [token_range(call, *bounds[n : n + 2]) for n in range(len(bounds) - 1)]
        outs, states = zip(*map(_rows, parts), strict=True)
        return torch.cat(outs, 1), torch.cat(states)
    if kept is None:
        return _rows(call)
    # Padding has k = 0 and g = 0, so it changes nothing once it comes last.
    rows = torch.arange(len(kept), device=kept.device)[:, None]
    order = (~kept).argsort(dim=1, stable=True)
    tensors = {name: getattr(call, name) for name in PER_TOKEN}
    moved = {name: tensor[rows, order] for name, tensor in tensors.items() if tensor is not None}
    out, state = _rows(call._replace(**moved))
    return out[rows, order.argsort(dim=1)], state


def _rows(call: Call) -> tuple[Tensor, Tensor]:
    with torch.autocast(call.v.device.type, enabled=False):
        v = widen(call.v).transpose(1, 2)  # [B, Hv, T, V]
        q, k = (_unit_heads(tensor, v.shape[1]) for tensor in (call.q, call.k))
        beta, lam = (gate.mT[..., None].to(v.dtype) for gate in (call.beta, call.lam))
        g = torch.zeros_like(beta) if call.g is None else call.g.mT[..., None]
        state = call.initial_state
        if state is None:
            state = v.new_zeros(*v.shape[:2], k.shape[3], v.shape[3])
        outs = []
        for chunk in zip(*(t.split(_CHUNK, 2) for t in (q, k, v, g, beta, lam)), strict=True):
            out, state = _chunk(state, *chunk)
            outs.append(out)
        out = torch.cat(outs, 2).transpose(1, 2) * k.shape[3] ** -0.5
    return out.to(call.out_dtype or call.v.dtype), state


def _unit_heads(tensor: Tensor, value_heads: int) -> Tensor:
    """[B, T, Hk, K] as [B, Hv, T, K], normalised."""
    wide = widen(tensor).transpose(1, 2)
    unit = wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)
    return unit.repeat_interleave(value_heads // unit.shape[1], 1)


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lam: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens are rows, and the gates are columns."""
    log_gamma = g.clamp(min=_FULL_DECAY).double().cumsum(2)
    gamma = log_gamma.to(v.dtype).exp()
    ratios = (log_gamma - log_gamma.mT).to(v.dtype).tril().exp().tril()
    x = k + lam * q
    z = torch.linalg.solve_triangular(
        beta * ratios * (k @ x.mT), beta * (v - gamma * x @ state), upper=False, unitriangular=True
    )
    out = gamma * q @ state + (ratios * (q @ k.mT)) @ z
    return out, gamma[:, :, -1:] * state + k.mT @ (ratios[:, :, -1:].mT * z)
