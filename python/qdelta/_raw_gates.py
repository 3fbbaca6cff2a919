"""Raw gates turned into g, β and λ by torch, so that autograd and compilers can follow."""

import math
from typing import Any

import torch
from torch import Tensor

from qdelta._call import PER_TOKEN, RAW_GATES, Call, bad
from qdelta._padding import zero_padding

_FORMS = (("g", "alpha", "a"), ("beta", "beta_logit"), ("lam", "lam_logit"))

# A gradient of 0 times an infinite factor is NaN, so the factors of a gate are capped where it has
# long been saturated. The product of these two is finite in float32.
_LARGEST_LOG_RATE = 40.0
_LARGEST_INPUT = 1e20
# exp of this is 0 in float64 too.
_FULL_DECAY = -1000.0


def widen(tensor: Tensor) -> Tensor:
    """The tensor in at least single precision."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _require_consistent(call: Call) -> None:
    for forms in _FORMS:
        given = [name for name in forms if getattr(call, name) is not None]
        if len(given) > 1:
            raise bad(given[1], f"none beside {given[0]}", list(getattr(call, given[1]).shape))
    for name, tensor in (("a_log", call.a_log), ("dt_bias", call.dt_bias)):
        if call.a is None and tensor is not None:
            raise bad(name, "none, because a is not given", list(tensor.shape))
    if call.beta_logit is None and call.beta_max != 1:
        raise bad("beta_max", "1 without beta_logit", call.beta_max)
    if not -math.inf < call.beta_max < math.inf:
        raise bad("beta_max", "a finite number", call.beta_max)
    if call.lower_bound is not None and call.a is None:
        raise bad("lower_bound", "none, because a is not given", call.lower_bound)
    if call.lower_bound is not None and not -math.inf < call.lower_bound < 0:
        raise bad("lower_bound", "a finite, negative number", call.lower_bound)


def _biased(a: Tensor, a_log: Tensor | None, dt_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """a + dt_bias, and a_log in a shape that broadcasts with it."""
    if a.ndim not in (3, 4):
        raise bad("a", "[B, T, Hv, K] or [B, T, Hv]", list(a.shape))
    if a_log is not None and a_log.shape == (1, 1, a.shape[2], 1):  # as KDA's checkpoints hold it
        a_log = a_log.flatten()
    if a_log is None or a_log.shape != a.shape[2:3]:
        got = "none" if a_log is None else list(a_log.shape)
        raise bad("a_log", f"[Hv] = [{a.shape[2]}]", got)
    per_head = (a.shape[2], *[1] * (a.ndim - 3))
    a = widen(a)
    if dt_bias is not None:
        if dt_bias.shape != a.shape[2:] and dt_bias.shape != a_log.shape:
            raise bad("dt_bias", "[Hv], or [Hv, K] with a decay per key", list(dt_bias.shape))
        a = a + (dt_bias.view(per_head) if dt_bias.ndim == 1 else dt_bias)
    return a, widen(a_log).view(per_head)


def softplus_decay(a: Tensor, a_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    """g = −exp(a_log) · softplus(a + dt_bias), with gradients of 0 where exp(g) underflows."""
    a, a_log = _biased(a, a_log, dt_bias)
    # The rest of a larger a_log moves into a. Either softplus is exp there, or exp(g) is 0 anyway.
    capped = a_log.clamp(max=_LARGEST_LOG_RATE)
    excess = (a_log - _LARGEST_LOG_RATE).relu()
    step = torch.nn.functional.softplus((a + excess).clamp(max=_LARGEST_INPUT), threshold=40)
    return (-capped.exp() * step).clamp(min=_FULL_DECAY)


def bounded_decay(
    a: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float
) -> Tensor:
    """g = lower_bound · σ(exp(a_log) · (a + dt_bias)), with gradients of 0 where σ saturates."""
    a, a_log = _biased(a, a.new_zeros(a.shape[2:3]) if a_log is None else a_log, dt_bias)
    rate = a_log.clamp(max=_LARGEST_LOG_RATE).exp()
    return lower_bound * (rate * a.clamp(-_LARGEST_INPUT, _LARGEST_INPUT)).sigmoid()


def _log(alpha: Tensor) -> Tensor:
    """log α, with a gradient of 0 at α = 0 where the plain one is 0 / 0."""
    reset = alpha == 0
    return widen(alpha).masked_fill(reset, 1).log().masked_fill(reset, -math.inf)


def without_raw_gates(call: Call) -> Call:
    _require_consistent(call)
    for name in RAW_GATES:
        if name in PER_TOKEN and getattr(call, name) is not None:
            zeroed: dict[str, Any] = {name: zero_padding(getattr(call, name), call.cu_seqlens)}
            call = call._replace(**zeroed)
    g, beta, lam = call.g, call.beta, call.lam
    if call.alpha is not None:
        g = _log(call.alpha)
    if call.a is not None and call.lower_bound is not None:
        g = bounded_decay(call.a, call.a_log, call.dt_bias, call.lower_bound)
    elif call.a is not None:
        g = softplus_decay(call.a, call.a_log, call.dt_bias)
    if call.beta_logit is not None:
        beta = call.beta_max * widen(call.beta_logit).sigmoid()
    if call.lam_logit is not None:
        lam = widen(call.lam_logit).sigmoid()
    changes: dict[str, Any] = dict.fromkeys([*RAW_GATES, "lower_bound"])
    changes |= {"g": g, "beta": beta, "lam": lam, "beta_max": 1.0}
    return call._replace(**changes)
