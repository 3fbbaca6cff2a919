"""SGLang's Gated DeltaNet calls, with the signatures of SGLang 1.0.

States are [slots, Hv, V, K]. Negative slots are padding, with zero output.
"""

from typing import Any

import torch
from torch import Tensor

from qdelta._call import PER_TOKEN, bad
from qdelta._kernels import advance
from qdelta.serving import _common

__all__ = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]


def _refuse(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"qdelta.serving.sglang does not implement {name}")


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
) -> tuple[Tensor, None, None]:
    """Prefill, which continues the pool `initial_state` in place. Returns (output, None, None).

    track_state[n] gets the state before chunk track_chunk_idx[n] of 64 tokens, if the sequence has
    that chunk. It stands in for SGLang's third result, the state before every chunk. Token t's
    output goes to out[0, output_indices[t]] if those are given. `chunk_indices` and
    `chunk_offsets` repeat what `cu_seqlens` says, and are not read.
    """
    _refuse(head_first=head_first)
    if (out is None) != (output_indices is None):
        raise bad("out", "output_indices with it", "only one of them")
    if (track_state is None) != (track_chunk_idx is None):
        raise bad("track_state", "track_chunk_idx with it", "only one of them")
    keywords = _common.common_keywords(q, k, v, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    keywords |= {"g": g, "beta": beta}
    pool, slots = initial_state, initial_state_indices
    if pool is None:
        pool, slots = _common.zero_states(keywords), None
    if slots is None:
        slots = torch.arange(_common.count_sequences(keywords), device=v.device)

    if track_state is None or track_chunk_idx is None:
        commit = None if inplace_update else torch.zeros_like(slots)
        output = advance(pool, **keywords, slots=slots, commit=commit)
    else:
        _require_sound_slots(slots, _common.count_sequences(keywords), len(pool), inplace_update)
        output, states = _prefill_and_track(keywords, pool, slots, track_state, track_chunk_idx)
        if inplace_update:
            _scatter(pool, slots, states)
    if out is None or output_indices is None:
        return output, None, None
    return out.index_copy_(1, output_indices.long(), output), None, None


def _require_sound_slots(slots: Tensor, count: int, rows: int, written: bool) -> None:
    """What `advance` would refuse, had it been given the pool and not a copy of its rows."""
    _common.require_one_each("initial_state_indices", slots, count)
    if not _common.is_readable(slots):
        return
    live = slots[slots >= 0]
    if (live >= rows).any():
        raise bad("initial_state_indices", f"entries below the pool's size, {rows}", slots.tolist())
    if written and len(set(live.tolist())) < len(live):
        raise bad("initial_state_indices", "each slot at most once", slots.tolist())


def _prefill_and_track(
    keywords: dict[str, Any], pool: Tensor, slots: Tensor, tracked: Tensor, chunks: Tensor
) -> tuple[Tensor, Tensor]:
    _common.require_one_each("track_chunk_idx", chunks, len(slots))
    live, states = slots >= 0, pool.index_select(0, slots.clamp_min(0))
    results = _common.advance_with_checkpoints(
        states, live, "track_state", tracked, chunks, keywords
    )
    at_start = live & (chunks == 0) & (_common.starts_and_lengths(keywords)[1] > 0)
    tracked.copy_(torch.where(at_start[:, None, None, None], states, tracked))
    return results


def _scatter(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    """pool[slots] = states. Padding, whose states are copies of pool[0], changes nothing."""
    if len(slots):
        # Selecting the live rows would wait for the GPU, so padding repeats the first of them.
        live = slots >= 0
        rows = torch.where(live, torch.arange(len(slots), device=slots.device), live.int().argmax())
        pool.index_copy_(0, slots[rows].clamp_min(0).long(), states[rows].to(pool.dtype))


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    ring_indices: Tensor | None = None,
    match_cutedsl_decode: bool = False,
    round_beta_to_input_dtype: bool = False,
    u_states_buffer: Tensor | None = None,
    k_states_buffer: Tensor | None = None,
    g_states_buffer: Tensor | None = None,
) -> Tensor:
    """Decode, or the verification of drafts, from raw gates. Returns the output.

    The state of sequence n after token t goes to row intermediate_state_indices[n] and step t of
    `intermediate_states_buffer`, whose own shape makes `cache_steps` needless. In a tree of drafts,
    that token continues from token retrieve_parent_token[n, t].
    """
    _refuse(
        cache_ring=cache_ring,
        match_cutedsl_decode=match_cutedsl_decode,
        u_states_buffer=u_states_buffer,
        k_states_buffer=k_states_buffer,
        g_states_buffer=g_states_buffer,
    )
    keywords = _common.common_keywords(q, k, v, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    gates = _common.raw_gates(keywords, A_log, a, b, dt_bias, is_kda)
    if lower_bound is None:
        gates = _common.with_softplus(gates, softplus_beta, softplus_threshold)
    if round_beta_to_input_dtype:
        gates["beta"] = gates.pop("beta_logit").sigmoid()
    keywords |= gates | _common.FEW_TOKENS | {"lower_bound": lower_bound}
    count = _common.count_sequences(keywords)
    pool, slots = initial_state_source, initial_state_indices[:count]

    is_tree = retrieve_parent_token is not None
    if is_tree and (intermediate_states_buffer is None or not disable_state_update):
        expected = "intermediate_states_buffer and disable_state_update with it"
        raise bad("retrieve_parent_token", expected, "not both")
    if intermediate_states_buffer is not None:
        if intermediate_state_indices is None:
            raise bad("intermediate_state_indices", "[N] with intermediate_states_buffer", "none")
        steps, rows = _as_pool(intermediate_states_buffer, pool, intermediate_state_indices[:count])
        if retrieve_parent_token is not None:
            return _verify_tree(keywords, pool, slots, steps, rows, retrieve_parent_token[:count])
        out = advance(
            steps,
            **keywords,
            source=pool,
            initial_slots=slots,
            slots=slots.clamp(-1, 0),
            commit=torch.zeros_like(slots),
            snapshot_slots=rows,
        )
        if disable_state_update:
            return out
    commit = torch.zeros_like(slots) if disable_state_update else None
    return advance(pool, **keywords, slots=slots, commit=commit)


def _as_pool(buffer: Tensor, pool: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The buffer as a pool of states, and each sequence's slots in it, [N, steps]."""
    state = pool.shape[1:]
    whole = buffer.ndim == 5 and buffer.numel() > 0 and buffer.shape[2:].numel() == state.numel()
    if not whole or not buffer[0].is_contiguous() or buffer.stride(0) % state.numel():
        expected = f"[rows, steps, Hv, V, K] with contiguous rows, for states of {list(state)}"
        raise bad("intermediate_states_buffer", expected, list(buffer.shape))
    (rows, steps), pitch = buffer.shape[:2], buffer.stride(0) // state.numel()
    flat = buffer.as_strided([((rows - 1) * pitch + steps) * state.numel()], [1])
    slots = indices[:, None] * pitch + torch.arange(steps, device=indices.device)
    return flat.view(-1, *state), torch.where(indices[:, None] >= 0, slots, -1)


def _require_trees(parents: Tensor, lengths: Tensor) -> None:
    if len(parents) != len(lengths) or (lengths > parents.shape[1]).any():
        expected = f"a parent for each token of sequences of {lengths.tolist()}"
        raise bad("retrieve_parent_token", expected, list(parents.shape))
    token = torch.arange(parents.shape[1])
    has_parent = (token > 0) & (token < lengths[:, None])
    if (has_parent & ((parents < 0) | (parents >= token))).any():
        raise bad(
            "retrieve_parent_token", "an earlier token for each but the first", parents.tolist()
        )


def _verify_tree(
    keywords: dict[str, Any],
    pool: Tensor,
    slots: Tensor,
    steps: Tensor,
    rows: Tensor,
    parents: Tensor,
) -> Tensor:
    """One call for each position, since a parent comes before its children."""
    if parents.ndim != 2 or parents.shape[1] > rows.shape[1]:
        expected = f"[N, steps], with at most the buffer's {rows.shape[1]} steps"
        raise bad("retrieve_parent_token", expected, list(parents.shape))
    v: Tensor = keywords["v"]
    first, lengths = _common.starts_and_lengths(keywords)
    if _common.is_readable(parents):
        _require_trees(parents, torch.where(slots >= 0, lengths, 0))
    tokens = {name: keywords[name].flatten(0, 1) for name in PER_TOKEN if name in keywords}
    total = len(tokens["v"])
    out = v.new_zeros(total + 1, *v.shape[2:])  # The last row takes the outputs of padding.
    for step in range(parents.shape[1] if total else 0):
        live = (step < lengths) & (slots >= 0)
        at = (first + step).clamp(max=total - 1)
        start = slots
        if step > 0:
            start = rows.gather(1, parents[:, step, None].long().clamp(0, step - 1))[:, 0]
        token: dict[str, Any] = {name: tensor[at, None] for name, tensor in tokens.items()}
        token["cu_seqlens"] = None
        output = advance(
            steps,
            **keywords | token,
            source=pool if step == 0 else None,
            initial_slots=start,
            slots=torch.where(live, rows[:, step], -1),
        )
        out.index_copy_(0, torch.where(live, at, total), output[:, 0])
    return out[:total].view(v.shape)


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
    advance(initial_state, **keywords, slots=ssm_state_indices, out=out)
    return out, initial_state
