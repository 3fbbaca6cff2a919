"""What the calls of vLLM and SGLang share. Nothing here reads a GPU's tensors on the host."""

import math
from typing import Any

import torch
from torch import Tensor

from qdelta._call import bad, shape_of
from qdelta._kernels import advance
from qdelta._tracing import is_traced

#: Both engines keep a state for their prefix cache only at a multiple of this many tokens.
CHUNK = 64
#: The host cannot see that packed sequences are short, and would launch the chunked kernels too.
FEW_TOKENS = {"method": "recurrent"}
# The engines take softplus(x) for x above their threshold. From here on that is only rounding.
_LEAST_THRESHOLD = 15


def common_keywords(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, l2norm: bool, cu_seqlens: Tensor | None
) -> dict[str, Any]:
    shape_of("v", v, "[B, T, Hv, V]", 4)
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens": cu_seqlens}
    return tensors | {"scale": scale, "l2norm": l2norm, "state_layout": "vk"}


def count_sequences(keywords: dict[str, Any]) -> int:
    bounds = keywords["cu_seqlens"]
    return len(keywords["v"]) if bounds is None else len(bounds) - 1


def starts_and_lengths(keywords: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Of each sequence, among the tokens of all rows."""
    bounds, v = keywords["cu_seqlens"], keywords["v"]
    if bounds is None:
        bounds = torch.arange(len(v) + 1, device=v.device) * v.shape[1]
    return bounds[:-1].long(), bounds.diff().long()


def require_one_each(name: str, indices: Tensor, count: int) -> None:
    """A single index would be broadcast to every sequence."""
    if shape_of(name, indices, "[N]", 1)[0] != count:
        raise bad(name, f"[N] = [{count}]", list(indices.shape))


def is_readable(indices: Tensor) -> bool:
    """Without waiting for a GPU, or breaking a trace."""
    return indices.is_cpu and not is_traced()


def _per_token(name: str, gate: Tensor, v: Tensor, *tail: int) -> Tensor:
    """[B, T, *tail], from a gate whose axes may be merged, and which may have rows to spare."""
    batch, tokens = v.shape[:2]
    size = math.prod(tail)
    if gate.numel() % size or gate.numel() < batch * tokens * size:
        raise bad(name, f"the numbers of {[batch, tokens, *tail]}", list(gate.shape))
    return gate.reshape(-1, *tail)[: batch * tokens].reshape(batch, tokens, *tail)


def raw_gates(
    keywords: dict[str, Any], a_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, per_key: bool
) -> dict[str, Any]:
    v = keywords["v"]
    tail = (v.shape[2], keywords["k"].shape[-1]) if per_key else (v.shape[2],)
    if dt_bias.numel() != math.prod(tail):
        raise bad("dt_bias", f"the numbers of {list(tail)}", list(dt_bias.shape))
    return {
        "a": _per_token("a", a, v, *tail),
        "a_log": a_log.reshape(-1),
        "dt_bias": dt_bias.reshape(tail),
        "beta_logit": _per_token("b", b, v, v.shape[2]),
    }


def with_softplus(gates: dict[str, Any], beta: float, threshold: float) -> dict[str, Any]:
    """The gates for softplus(beta · x) / beta in place of softplus(x)."""
    if not threshold >= _LEAST_THRESHOLD:
        raise bad("threshold", f"{_LEAST_THRESHOLD} or more, where softplus is linear", threshold)
    if not beta > 0:
        raise bad("beta", "a positive slope for softplus", beta)
    if beta == 1:
        return gates
    scaled = {name: beta * gates[name].float() for name in ("a", "dt_bias")}
    return gates | scaled | {"a_log": gates["a_log"].float() - math.log(beta)}


def packed_decode_keywords(
    mixed_qkv: Tensor,
    gates: tuple[Tensor, Tensor, Tensor, Tensor],
    pool: Tensor,
    scale: float,
    l2norm: bool,
) -> dict[str, Any]:
    """For one token of each sequence, with q, k and v side by side in a row.

    `gates` are A_log, a, b and dt_bias.
    """
    _, heads, value_dim, key_dim = shape_of("initial_state", pool, "[slots, Hv, V, K]", 4)
    symbols = "[B, 2 · Hk · K + Hv · V]"
    keys = (shape_of("mixed_qkv", mixed_qkv, symbols, 2)[1] - heads * value_dim) // 2
    if keys < 1 or keys % key_dim or 2 * keys + heads * value_dim != mixed_qkv.shape[1]:
        raise bad("mixed_qkv", f"{symbols} for a pool of {list(pool.shape)}", list(mixed_qkv.shape))
    q, k, v = torch.split(mixed_qkv[:, None], [keys, keys, heads * value_dim], -1)
    q, k = (torch.unflatten(part, -1, (keys // key_dim, key_dim)) for part in (q, k))
    v = torch.unflatten(v, -1, (heads, value_dim))
    keywords = common_keywords(q, k, v, scale, l2norm, None)
    return keywords | raw_gates(keywords, *gates, per_key=False)


def zero_states(keywords: dict[str, Any]) -> Tensor:
    v: Tensor = keywords["v"]
    shape = (count_sequences(keywords), *v.shape[2:], keywords["k"].shape[-1])
    return v.new_zeros(shape, dtype=torch.float32)


def advance_with_checkpoints(
    states: Tensor,
    live: Tensor,
    name: str,
    checkpoints: Tensor,
    chunks: Tensor,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Returns the output and the final states of the sequences that are `live`.

    checkpoints[n] gets the state after chunks[n] · CHUNK tokens, if that is inside the sequence
    and not at either end. `name` is what the engine calls them.
    """
    count = len(states)
    if checkpoints.shape != states.shape:
        raise bad(name, f"[N, Hv, V, K] = {list(states.shape)}", list(checkpoints.shape))
    pool = torch.cat([states.float(), checkpoints.float()])
    rows = torch.arange(count, device=pool.device)
    ends = torch.arange(1, keywords["v"].shape[1] // CHUNK + 1, device=pool.device)
    inside = chunks * CHUNK < starts_and_lengths(keywords)[1]
    wanted = (ends == chunks[:, None]) & inside[:, None]
    out = advance(
        pool,
        **keywords,
        slots=torch.where(live, rows, -1),
        snapshot_slots=torch.where(wanted, count + rows[:, None], -1) if len(ends) else None,
        snapshot_every=CHUNK,
    )
    checkpoints.copy_(pool[count:])
    return out, pool[:count]
