"""RetNet: linear attention whose head h decays by 1 − 2^(−5−h) at every token."""

from typing import Any

from qdelta._call import Array, ArrayT, shape_of
from qdelta._kernels import backend_of
from qdelta.fla._linear import chunk_simple_gla, fused_recurrent_simple_gla


def _log_decays(v: Any) -> Any:
    backend, heads = backend_of(v), shape_of("v", v, "[B, T, H, V]", 4)[2]
    head_plus_one = backend.ones(v, (heads,)).cumsum(0)
    return backend.library.log1p(-(2 ** (-4 - head_plus_one)))


def chunk_retention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """RetNet's retention."""
    return chunk_simple_gla(
        q, k, v, None, _log_decays(v), scale, initial_state, output_final_state,
        cu_seqlens=cu_seqlens, **kwargs,
    )  # fmt: skip


def fused_chunk_retention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """`chunk_retention`, by the signature of FLA's other kernel for it."""
    return chunk_retention(q, k, v, scale, initial_state, output_final_state, cu_seqlens)


def fused_recurrent_retention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    out: ArrayT | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """RetNet's retention, token by token."""
    return fused_recurrent_simple_gla(
        q, k, v, None, _log_decays(v), scale, initial_state, output_final_state, reverse,
        state_v_first, cu_seqlens, out, **kwargs,
    )  # fmt: skip
