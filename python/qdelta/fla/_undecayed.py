"""Rules that read the state S before it decays, where our x meets S' = Diag(α) S.

    DPLR:   S = Diag(α) S + b (Sᵀx)ᵀ + k vᵀ
    Comba:  S = αS + βk (v − Sᵀx)ᵀ,  for which b is None

Sᵀx = S'ᵀ(x / α) is the fast way, and holds unless α is tiny. At α = 0 nothing of S outlives the
decay, so what was read needs a row of its own.
"""

import math
from typing import Any

from qdelta._call import Call, result_shapes
from qdelta._kernels import backend_of
from qdelta.fla._evaluate import evaluate
from qdelta.fla._rewrite import (
    interleaved,
    normalised,
    one_step_of_each_token,
    per_value_head,
    require_shape,
    zero_padding,
    zeros_like,
)

_KEY_MULTIPLE = 8  #: that tensor cores need of K


def lowest_log_decay(g: Any) -> float:
    """Down to this g, x / α is far from overflow."""
    return -100.0 if g.itemsize == 8 else -30.0


def _divided(call: Call) -> tuple[Any, Any]:
    """x / α and g. Both stay finite if g is lower than it should be."""
    backend, v = backend_of(call.g), call.v
    x, g = backend.widen(call.x), backend.widen(call.g)
    g = backend.cast(g, x.dtype) if x.itemsize > g.itemsize else g
    g = g.clip(min=lowest_log_decay(g))
    x = x * backend.library.exp(-(g if g.ndim == 4 else g[..., None]))
    # Tensor cores take x only in the type of v. fp16 has not the range, and keeps off them.
    chunked = call.method == "auto" and v.shape[1] >= 16 and getattr(v, "is_cuda", False)
    return x.to(v.dtype) if chunked and v.dtype == backend.library.bfloat16 else x, g


def _with_steps(call: Call, **steps: tuple[Any, ...]) -> Call:
    return call._replace(**{name: interleaved(own) for name, own in steps.items()})


def _evaluate_steps(call: Call, steps: int, final_state: bool) -> tuple[Any, Any]:
    """Of a call whose tensors count steps and whose bounds count tokens."""
    bounds = None if call.cu_seqlens is None else steps * call.cu_seqlens
    out, state = evaluate(call._replace(cu_seqlens=bounds), final_state)
    return one_step_of_each_token(out, steps - 1, steps), state


def _fused(call: Call, b: Any, keys: int) -> Call | None:
    """The steps from one GPU kernel, if it can serve. With spare keys there are three."""
    if not getattr(call.v, "is_cuda", False):
        return None
    from qdelta.fla import _fused_steps

    return _fused_steps.laid_out(call, b, keys, lowest_log_decay(call.g))


def _two_steps(call: Call, b: Any) -> Call:
    """The decay, and key b that reads with −x / α and has v = 0. Then key k, which only writes."""
    (x, g), q, v = _divided(call), call.q, call.v
    return _with_steps(
        call, q=(zeros_like(q), q), k=(b, call.k), v=(zeros_like(v), v), g=(g, zeros_like(g)),
        x=(-x, zeros_like(x)),
    )  # fmt: skip


def with_division(call: Call, b: Any, final_state: bool) -> tuple[Any, Any]:
    """One step a token for Comba, and two for DPLR."""
    if b is not None:
        steps = _fused(call, b, call.k.shape[3]) or _two_steps(call, b)
        return _evaluate_steps(steps, 2, final_state)
    x, g = _divided(call)
    return evaluate(call._replace(x=x, g=g), final_state)


def _comba_as_dplr(call: Call) -> Call:
    """Its k is βk, and serves as b too."""
    q, k, beta = zero_padding(call.cu_seqlens, call.q, call.k, call.beta)
    if call.l2norm:
        q, k = normalised(q), normalised(k)
    backend = backend_of(call.v)
    k = backend.widen(beta)[..., None] * per_value_head(k, call.v)
    q, k, x = (backend.cast(array, call.q.dtype) for array in (q, k, -call.x))
    g = backend.library.broadcast_to(call.g[..., None], k.shape)
    q = per_value_head(q, call.v) if q.shape[2] < k.shape[2] else q
    return call._replace(q=q, k=k, x=x, g=g, beta=None, l2norm=False)


def _count_spare_keys(keys: int) -> int:
    return _KEY_MULTIPLE - keys % _KEY_MULTIPLE


def _with_spare_keys(array: Any, value: float = 0, axis: int = 3) -> Any:
    """The first of them has this value, and the others are 0."""
    library = backend_of(array).library
    one = array[:, :, :1] if axis == 2 else array[..., :1]
    others = [zeros_like(one)] * (_count_spare_keys(array.shape[axis]) - 1)
    return library.concatenate([array, library.full_like(one, value), *others], axis)


def _three_steps(call: Call, b: Any) -> Call:
    """On a state with a spare row, whose unit key is e.

    Key e reads with −x, which puts u = Sᵀx in that row. After the decay, key b reads with −e, which
    adds b uᵀ. Then key k only writes.
    """
    q, k, g, x, b = map(_with_spare_keys, (call.q, call.k, call.g, call.x, b))
    e, no_value = _with_spare_keys(zeros_like(call.k), 1), zeros_like(call.v)
    return _with_steps(
        call,
        q=(zeros_like(q), zeros_like(q), q),
        k=(e, b, k),
        v=(no_value, no_value, call.v),
        g=(_with_spare_keys(zeros_like(call.g), -math.inf), g, zeros_like(g)),
        x=(-x, -e, zeros_like(e)),
    )


def without_division(call: Call, b: Any, final_state: bool) -> tuple[Any, Any]:
    """Three steps a token."""
    if b is None:
        call = _comba_as_dplr(call)
        b = call.k
    keys, axis = call.k.shape[3], 2 if call.state_layout == "kv" else 3
    state, scale = call.initial_state, keys**-0.5 if call.scale is None else call.scale
    if state is not None:
        require_shape("initial_state", state, call.v, result_shapes(call)[1])
        state = _with_spare_keys(state, axis=axis)
    call = call._replace(initial_state=state, scale=scale)
    steps = _fused(call, b, keys + _count_spare_keys(keys)) or _three_steps(call, b)
    out, state = _evaluate_steps(steps, 3, final_state)
    if state is None:
        return out, None
    return out, (state[:, :, :keys] if axis == 2 else state[..., :keys]) * 1  # in its own memory
