"""The recurrence, on NumPy arrays and torch tensors alike."""

import sys
from typing import Any, Unpack

import numpy as np

from qdelta import _numpy
from qdelta._call import Array, ArrayT, Call, Keywords, bad


def backend_of(q: Any) -> Any:
    """The module that serves q's kind of array. torch is imported only for its tensors."""
    if isinstance(q, np.ndarray):
        return _numpy
    if not hasattr(q, "requires_grad"):
        raise bad("q", "a NumPy array or a torch tensor", type(q).__name__)
    # An import statement would take a tenth as long as a small call.
    if (backend := getattr(sys.modules["qdelta"], "_torch", None)) is not None:
        return backend
    import qdelta._torch

    return qdelta._torch


def run(call: Call, final_state: bool = True) -> tuple[Any, Any]:
    """The output, and the final state or None."""
    results: tuple[Any, Any] = backend_of(call.q).forward(call, final_state)
    return results


def forward(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    initial_state: Array | None = None,
    **keywords: Unpack[Keywords],
) -> tuple[ArrayT, ArrayT]:
    """Runs the recurrence over every token, and returns the output and the final state.

        S' = Diag(exp g) S,    z = β (v − S'ᵀx),    S = S' + k zᵀ,    o = scale · Sᵀq

    The gates that are given pick the rule: linear attention (x = 0) without `beta`, DeltaNet or
    Gated DeltaNet (x = k) with it, and Q-Delta (x = k + λq) with `lam` too. Arrays may have any
    strides and mix floating types. Torch tensors get gradients.

    Args:
        q: [B, T, Hq, K].
        k: [B, T, Hk, K], where Hk divides Hv.
        v: [B, T, Hv, V].
        initial_state: [N, Hv, K, V], zeros by default. It is not changed.
        g: log decay, [B, T, Hv], or [B, T, Hv, K] per key. −∞ is allowed.
        beta, lam: [B, T, Hv] or [B, T, 1].
        x: [B, T, Hk or Hv, K], in place of the rule's own.
        cu_seqlens: [N + 1], the bounds of packed sequences, with B = 1. Any tokens after the last
            bound are padding, with zero outputs and gradients.
        scale: multiplies the output; K^-½ by default. A tensor of one element gets a gradient.
        l2norm: normalise q and k first.
        rule: name one, to have gates that are missing or not its own refused.
        head_map: value head h uses key head h // group ("interleaved") or h % Hk ("tiled").
        state_layout: "vk" for states of [N, Hv, V, K].
        method, chunk: how to compute. They change only the rounding.
        variant: "transposed-gram" is NOT Q-Delta but the K Xᵀ formula of the authors' kernel, to
            reproduce models trained with it. It is slow, and has no gradient.
        threads: by default torch's thread count for tensors, and every core for NumPy.
        alpha: exp(g), in place of g.
        a, a_log, dt_bias: g = −exp(a_log) · softplus(a + dt_bias), in place of g.
        lower_bound: with those, g = lower_bound · σ(exp(a_log) · (a + dt_bias)), as in KDA.
        beta_logit, beta_max: β = beta_max · σ(beta_logit), in place of beta.
        lam_logit: λ = σ(lam_logit), in place of lam.
        out_dtype: the output's type; v's by default.
        batch_invariant: give a sequence the same bits whatever else is in the batch, and wherever
            it is cut at a multiple of the chunk.
        precision: the type of the arithmetic: "f64" if any array is, and else "f32". "bf16" rounds
            the operands of a prompt's products, on a CPU that has a matrix unit for them.

    Returns:
        The output, [B, T, max(Hq, Hv), V], and the final state, in float32 unless v or
        the initial state is float64.
    """
    return run(Call(q, k, v, initial_state=initial_state, **keywords))


def advance(
    state: ArrayT,
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    slots: Array | None = None,
    snapshots: ArrayT | None = None,
    snapshot_every: int = 1,
    out: ArrayT | None = None,
    initial_slots: Array | None = None,
    snapshot_slots: Array | None = None,
    commit: Array | None = None,
    padding_slot: int | None = None,
    source: Array | None = None,
    **keywords: Unpack[Keywords],
) -> ArrayT:
    """As `forward`, but continues `state` in place and returns only the output. For serving.

    Args:
        state: [N, Hv, K, V], or a pool of any size with `slots`.
        slots: [N]. Sequence n uses state[slots[n]]. A negative slot is padding, with zero output.
        snapshots: [N, M, Hv, K, V]. Entry [n, m] gets the state of sequence n after
            (m + 1) · snapshot_every tokens.
        out: where to write the output, instead of a new array.
        initial_slots: [N]. Sequence n starts from this row instead, or from zero if it is negative.
        snapshot_slots: [N, M], in place of `snapshots`: the rows of `state` that get them. A
            negative entry skips that snapshot.
        commit: [N]. Every token gets its output, but the state keeps only the first commit[n]
            tokens, and is not written for 0.
        padding_slot: a slot that counts as negative, wherever it is named.
        source: another pool, to read the initial states from. `state` is then only written.
    """
    if state is None:
        raise bad("state", "[N, Hv, K, V]", "none")
    call = Call(q, k, v, initial_state=state, **keywords)
    more = {
        "slots": slots,
        "initial_slots": initial_slots,
        "snapshot_slots": snapshot_slots,
        "commit": commit,
        "padding_slot": padding_slot,
        "snapshots": snapshots,
        "snapshot_every": snapshot_every,
        "out": out,
        "source": source,
    }
    result: ArrayT = backend_of(q).advance(call, more)
    return result


def backward(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    grad_out: Array | None = None,
    grad_final_state: Array | None = None,
    initial_state: Array | None = None,
    **keywords: Unpack[Keywords],
) -> dict[str, ArrayT]:
    """The gradient of each floating input of `forward`, by its name, from those of the results.

    It needs nothing from the forward pass. A gradient that is not given counts as zero.
    """
    call = Call(q, k, v, initial_state=initial_state, **keywords)
    gradients: dict[str, ArrayT] = backend_of(q).backward(call, grad_out, grad_final_state)
    return gradients
