"""Mamba and Mamba-2, on NumPy arrays and torch tensors.

Both are linear attention with q = C, k = B, v = x, β = Δ and g = Δ A, plus D x:

    h = exp(Δ A) h + Δ x Bᵀ,    y = h C + D x
"""

from typing import Any, cast

from qdelta._call import Array, ArrayT, Call, shape_of
from qdelta._kernels import backend_of, run
from qdelta.fla._rewrite import require_shape

__all__ = ["mamba", "mamba2"]

# Mamba's g is K times the size of x. Formed for a few tokens at a time, it stays in the cache.
_DECAYS_AT_ONCE = 2**19
_FEWEST_TOKENS = 16


def _scan(x: Any, dt: Any, g: Any, B: Any, C: Any, state: Any) -> Call:
    return Call(
        C, B, x, g=g, beta=dt, initial_state=state, scale=1.0, rule="linear", state_layout="vk"
    )


def _require_shapes(x: Any, **arrays: tuple[Any, tuple[int, ...]]) -> None:
    for name, (array, shape) in arrays.items():
        if array is not None or name not in ("D", "initial_state"):
            require_shape(name, array, x, shape)


def _with_axis(array: Any, axis: int) -> Any:
    return None if array is None else array[(slice(None),) * axis + (None,)]


def _with_skip(out: Any, x: Any, D: Any) -> Any:
    return backend_of(x).cast(out if D is None else out + D * x, x.dtype)


def mamba2(
    x: ArrayT,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    *,
    initial_state: Array | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Returns y, which is like x, and the final state.

    Args:
        x: [batch, T, H, V].
        dt: Δ, [batch, T, H], after its softplus.
        A, D: [H]. A is negative.
        B, C: [batch, T, groups, K], where the number of groups divides H.
        initial_state: [batch, H, V, K], zeros by default.
    """
    rows, tokens, heads, _ = shape_of("x", x, "[batch, T, H, V]", 4)
    keys = rows, tokens, *shape_of("B", B, "[batch, T, groups, K]", 4)[2:]
    _require_shapes(
        x, dt=(dt, (rows, tokens, heads)), A=(A, (heads,)), B=(B, keys), C=(C, keys),
        D=(D, (heads,)),
    )  # fmt: skip
    widen = backend_of(x).widen
    out, state = run(_scan(x, dt, widen(dt) * A, B, C, initial_state))
    return _with_skip(out, x, None if D is None else widen(D)[:, None]), state


def mamba(
    x: ArrayT,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    *,
    initial_state: Array | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Returns y, which is like x, and the final state. Each channel is a head with V = 1.

    Args:
        x, dt: [batch, T, channels]. dt is Δ, after its softplus.
        A: [channels, K], negative.
        B, C: [batch, T, K].
        D: [channels].
        initial_state: [batch, channels, K], zeros by default.
    """
    rows, tokens, channels = shape_of("x", x, "[batch, T, channels]", 3)
    size = shape_of("A", A, "[channels, K]", 2)[1]
    keys = rows, tokens, size
    _require_shapes(
        x, dt=(dt, x.shape), A=(A, (channels, size)), B=(B, keys), C=(C, keys), D=(D, (channels,)),
        initial_state=(initial_state, (rows, channels, size)),
    )  # fmt: skip
    if getattr(x, "is_cuda", False):
        from qdelta import _fused_scan

        given: list[Any] = [x, dt, A, B, C, initial_state]
        if _fused_scan.can_fuse(*given):
            given[0] = backend_of(x).widen(x)
            axes = 2, 2, 0, 2, 2, 1  # for the one group
            y, final = _fused_scan.scan(*map(_with_axis, given, axes))
            return _with_skip(y[:, :, 0], x, D), cast(ArrayT, final[:, 0])
    backend = backend_of(x)
    tensors = _with_axis(backend.widen(x), 3), backend.widen(dt), _with_axis(B, 2), _with_axis(C, 2)
    at_once = max(_DECAYS_AT_ONCE // max(rows * channels * size, 1), _FEWEST_TOKENS)
    state = _with_axis(initial_state, 2)
    outs = []
    parts = (backend.split_tokens(tensor, at_once) for tensor in tensors)
    for v, beta, k, q in zip(*parts, strict=True):
        out, state = run(_scan(v, beta, beta[..., None] * A, k, q, state))
        outs.append(out[..., 0])
    return _with_skip(backend.library.concatenate(outs, 1), x, D), state[:, :, 0]
