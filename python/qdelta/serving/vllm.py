"""vLLM's Gated DeltaNet calls, with the signatures of vLLM 0.35.

States are [slots, Hv, V, K]. Slot 0 and negative slots are padding, with zero output.
"""

from typing import Any

import torch
from torch import Tensor

from qdelta._call import Call, bad, shape_of
from qdelta._kernels import advance, run
from qdelta.serving import _common

__all__ = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]

_PADDING_SLOT = 0


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    core_attn_out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill, from one state for each sequence. Returns the output, and float32 states or None.

    The output goes to the start of `core_attn_out` if that is given. checkpoint_state[n] gets the
    state after checkpoint_offsets[n] tokens, if that is a multiple of 64 inside the sequence.
    `chunk_indices` and `chunk_offsets` repeat what `cu_seqlens` says, and are not read.
    """
    keywords = _common.common_keywords(q, k, v, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    keywords |= {"g": g, "beta": beta}
    if (checkpoint_state is None) != (checkpoint_offsets is None):
        raise bad("checkpoint_state", "checkpoint_offsets with it", "only one of them")
    if core_attn_out is None and checkpoint_state is None:
        return run(Call(**keywords, initial_state=initial_state), output_final_state)

    if core_attn_out is not None:
        if core_attn_out.numel() < v.numel() or not core_attn_out.is_contiguous():
            expected = f"{v.numel()} contiguous elements or more"
            raise bad("core_attn_out", expected, list(core_attn_out.shape))
        keywords["out"] = core_attn_out.view(-1)[: v.numel()].view(v.shape)
    states = _common.zero_states(keywords) if initial_state is None else initial_state
    if checkpoint_state is None or checkpoint_offsets is None:
        states = states.to(torch.float32, copy=True)
        out = advance(states, **keywords)
    else:
        count = _common.count_sequences(keywords)
        _common.require_one_each("checkpoint_offsets", checkpoint_offsets, count)
        whole = checkpoint_offsets % _common.CHUNK == 0
        chunks = torch.where(whole, checkpoint_offsets // _common.CHUNK, 0)
        live = torch.ones_like(whole)
        out, states = _common.advance_with_checkpoints(
            states, live, "checkpoint_state", checkpoint_state, chunks, keywords
        )
    return out, states if output_final_state else None


def _decode(
    keywords: dict[str, Any],
    pool: Tensor | None,
    in_place: bool,
    indices: Tensor | None,
    accepted: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if pool is None:
        raise bad("initial_state", "[slots, Hv, V, K]", "none")
    keywords = keywords | _common.FEW_TOKENS
    count = _common.count_sequences(keywords)
    if indices is None:
        if accepted is not None:
            raise bad("num_accepted_tokens", "ssm_state_indices with it", "none")
        if in_place:
            return advance(pool, **keywords), pool
        return _states_by_token(keywords, pool, torch.arange(count, device=pool.device))

    indices = indices[:count]
    if indices.ndim == 1:
        start = indices
    elif accepted is None:
        start = indices[:, 0]
    else:
        start = _last_accepted_slots(indices, accepted[:count])
    if not in_place:
        return _states_by_token(keywords, pool, torch.where(start == _PADDING_SLOT, -1, start))
    if indices.ndim == 2:
        keywords = keywords | {"snapshot_slots": indices, "commit": torch.zeros_like(start)}
    return advance(pool, **keywords, slots=start, padding_slot=_PADDING_SLOT), pool


def _last_accepted_slots(indices: Tensor, accepted: Tensor) -> Tensor:
    count, columns = shape_of("ssm_state_indices", indices, "[N] or [N, M]", 2)
    _common.require_one_each("num_accepted_tokens", accepted, count)
    if _common.is_readable(accepted) and (accepted[indices[:, 0] > _PADDING_SLOT] > columns).any():
        raise bad("num_accepted_tokens", f"at most M = {columns}", accepted.tolist())
    return indices.gather(1, (accepted[:, None].long() - 1).clamp(0, columns - 1))[:, 0]


def _states_by_token(
    keywords: dict[str, Any], pool: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """The output, and the state after each token, [B · T, Hv, V, K]."""
    batch, tokens = keywords["v"].shape[:2]
    states = pool.new_zeros(batch * tokens, *pool.shape[1:])
    if not len(states):
        return torch.empty_like(keywords["v"]), states
    first, _ = _common.starts_and_lengths(keywords)
    out = advance(
        states,
        **keywords,
        source=pool,
        initial_slots=start,
        slots=start.clamp(-1, 0),
        commit=torch.zeros_like(start),
        snapshot_slots=first[:, None] + torch.arange(tokens, device=first.device),
    )
    return out, states


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decode, or the verification of drafts. Returns the output and the pool.

    With `ssm_state_indices` of [N, M], sequence n starts from the slot in column
    num_accepted_tokens[n] − 1, and its state after token t goes to the slot in column t. Without
    `inplace_final_state` the pool is only read, and the state after each token is returned.
    """
    keywords = _common.common_keywords(q, k, v, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    keywords |= {"g": g, "beta": v.new_ones(()).expand(v.shape[:3]) if beta is None else beta}
    return _decode(
        keywords, initial_state, inplace_final_state, ssm_state_indices, num_accepted_tokens
    )


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The same from raw gates: g = −exp(A_log) · softplus(a + dt_bias), β = beta_scale · σ(b).

    `beta` and `threshold` are those of softplus.
    """
    keywords = _common.common_keywords(q, k, v, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    gates = _common.raw_gates(keywords, A_log, a, b, dt_bias, is_kda)
    keywords |= _common.with_softplus(gates, beta, threshold) | {"beta_max": beta_scale}
    return _decode(
        keywords, initial_state, inplace_final_state, ssm_state_indices, num_accepted_tokens
    )


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decodes each row of `mixed_qkv` into `out`, [B, 1, Hv, V]. Returns that and the pool."""
    keywords = _common.packed_decode_keywords(
        mixed_qkv, (A_log, a, b, dt_bias), initial_state, scale, use_qk_l2norm_in_kernel
    )
    advance(initial_state, **keywords, slots=ssm_state_indices, padding_slot=_PADDING_SLOT, out=out)
    return out, initial_state
