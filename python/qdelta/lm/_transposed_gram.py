"""NOT Q-DELTA: the K Xᵀ formula of the authors' kernel, in plain torch for gradients and GPUs.

In a chunk, with x = k + λq, γ_i = α_1 ⋯ α_i and H_ij = γ_i / γ_j for j ≤ i:

    A_ij = β_i H_ij k_iᵀx_j  (j < i),  where Q-Delta has x_iᵀk_j
    (I + A) Z = Diag(β) (V − Diag(γ) X S)
    O = scale · (Diag(γ) Q S + (H ⊙ Q Kᵀ) Z)
    S ← γ_C S + Kᵀ Diag(γ_C / γ) Z
"""

import torch
from torch import Tensor
from torch.nn import functional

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
        out, state = _chunks(state, *map(_in_chunks, (q, k, v, g, beta, lam)))
        out = out.flatten(2, 3)[:, :, : v.shape[2]].transpose(1, 2) * k.shape[3] ** -0.5
    return out.to(call.out_dtype or call.v.dtype), state


def _unit_heads(tensor: Tensor, value_heads: int) -> Tensor:
    """[B, T, Hk, K] as [B, Hv, T, K], normalised."""
    wide = widen(tensor).transpose(1, 2)
    unit = wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)
    return unit.repeat_interleave(value_heads // unit.shape[1], 1)


def _in_chunks(tensor: Tensor) -> Tensor:
    """[B, H, T, n] as [B, H, chunks, C, n]. The zeros that fill the last one change no state."""
    size = max(min(_CHUNK, tensor.shape[2]), 1)
    chunks = max(-(-tensor.shape[2] // size), 1)
    padded = functional.pad(tensor, (0, 0, 0, chunks * size - tensor.shape[2]))
    return torch.unflatten(padded, 2, (chunks, size))


def _chunks(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lam: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens are rows, and the gates are columns. Only the state goes from chunk to chunk."""
    log_gamma = g.clamp(min=_FULL_DECAY).double().cumsum(3)
    gamma = log_gamma.to(v.dtype).exp()
    ratios = (log_gamma - log_gamma.mT).to(v.dtype).tril().exp().tril()
    x = k + lam * q
    solver = torch.linalg.solve_triangular(
        beta * ratios * (k @ x.mT), beta[..., 0].diag_embed(), upper=False, unitriangular=True
    )
    u, w = solver @ v, solver @ (gamma * x)  # Z = U − W S
    keys = k.mT * ratios[..., -1:, :]
    identity = torch.eye(k.shape[-1], dtype=v.dtype, device=v.device)
    transitions, writes = gamma[..., -1:, :] * identity - keys @ w, keys @ u
    states = [state]
    for transition, write in zip(transitions.unbind(2), writes.unbind(2), strict=True):
        states.append(transition @ states[-1] + write)
    entering = torch.stack(states[:-1], 2)
    return gamma * q @ entering + (ratios * (q @ k.mT)) @ (u - w @ entering), states[-1]
