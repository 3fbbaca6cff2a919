"""The token mixer of each rule. RWKV-7 and Mamba change only the gates and the recurrence."""

import copy
import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn import Linear, Parameter, Sequential, functional

from qdelta import _fused_scan
from qdelta._call import Call, bad
from qdelta._kernels import run
from qdelta._layer_kernel import is_intercepted
from qdelta._parameters import Initialiser, new_parameter
from qdelta._raw_gates import widen
from qdelta.fla import chunk_rwkv7
from qdelta.fla._rewrite import normalised, per_value_head
from qdelta.lm._config import QDeltaConfig, Rule
from qdelta.lm._mixer import Mixer
from qdelta.nn import _draw_steps

_RWKV7_LOWEST_G = -math.exp(-0.5)


def _as_linear_attention(config: QDeltaConfig, decay: Literal["key", "none"]) -> QDeltaConfig:
    if config.decay is not None:
        raise bad("decay", f"None, because the rule {config.rule} has its own", repr(config.decay))
    changed = copy.copy(config)
    changed.rule, changed.decay = "linear", decay
    return changed


@torch.no_grad()
def _initialised(shape: tuple[int, ...], initialise: Initialiser) -> Parameter:
    parameter = new_parameter(shape, initialise)
    initialise(parameter)
    return parameter


class Rwkv7Mixer(Mixer):
    """S = Diag(α) S − (a ⊙ κ) (Sᵀκ)ᵀ + k̃ vᵀ, with a rate a = σ(W h) for each key.

    It removes along κ, the unit vector of ξ ⊙ k, and writes along k̃ = k ⊙ (1 + μ ⊙ (a − 1)).
    ξ and μ are learned, as their differences from 1. The decay is g = −e^(−½) σ(W h + b).
    """

    def __init__(self, config: QDeltaConfig) -> None:
        super().__init__(_as_linear_attention(config, "key"))
        self.rule = "rwkv7"  # type: ignore[assignment]
        del self.log_rate_bias
        self.rate_proj = self._decay_projection()
        keys = (self.num_v_heads * self.head_dim,)
        self.removal_bias = _initialised(keys, torch.nn.init.zeros_)
        self.replacement_bias = _initialised(keys, torch.nn.init.zeros_)

    def _gates(self, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
        """The rate takes the place of β."""
        a = self.a_proj(hidden).unflatten(-1, self.dt_bias.shape)
        rate = widen(self.rate_proj(hidden)).sigmoid().view_as(a)
        return _RWKV7_LOWEST_G * (widen(a) + self.dt_bias).sigmoid(), rate, None

    def _recurrence(self, call: Call, final_state: bool, kept: Tensor | None) -> tuple[Any, Any]:
        q, k = (per_value_head(normalised(vectors), call.v) for vectors in (call.q, call.k))
        xi, mu = (1 + b.view_as(self.dt_bias) for b in (self.removal_bias, self.replacement_bias))
        removed, rate = normalised(xi * k), call.beta
        vectors = q, k * (1 + mu * (rate - 1)), call.v, -removed, rate * removed
        q, k, v, a, b = (tensor.to(call.out_dtype or call.v.dtype) for tensor in vectors)
        scale = self.head_dim**-0.5
        return chunk_rwkv7(
            q, call.g, k, v, a, b, scale, call.initial_state, final_state, call.cu_seqlens,
            lower_bound=_RWKV7_LOWEST_G,
        )  # fmt: skip


class MambaMixer(Mixer):
    """S_ic = exp(Δ_c A_ic) S_ic + Δ_c k_i v_c, with Δ_c = softplus(W h + b) in each channel c.

    Without the fused scan, each channel is a head with V = 1, and g is a state's size a token.
    """

    def __init__(self, config: QDeltaConfig) -> None:
        super().__init__(_as_linear_attention(config, "none"))
        self.rule = "mamba"  # type: ignore[assignment]
        channels, rank = self.num_v_heads * self.head_v_dim, math.ceil(self.hidden_size / 16)
        self.step_proj = Sequential(
            Linear(self.hidden_size, rank, bias=False), Linear(rank, channels, bias=False)
        )
        self.step_bias = _initialised((channels,), _draw_steps)
        self.log_rates_bias = _initialised((channels * self.head_dim,), self._fill_log_rates)

    def _fill_log_rates(self, log_rates: Tensor) -> None:
        """As in Mamba, −A is 1 to K in each channel."""
        log_rates.view(-1, self.head_dim).copy_(
            torch.arange(1.0, self.head_dim + 1, device="cpu").log()
        )

    def _gates(self, hidden: Tensor) -> tuple[None, Tensor, None]:
        """Δ takes the place of β."""
        return None, functional.softplus(widen(self.step_proj(hidden)) + self.step_bias), None

    def _recurrence(self, call: Call, final_state: bool, kept: Tensor | None) -> tuple[Any, Any]:
        if is_intercepted():
            raise bad("rule", "one whose heads qdelta.memory can follow", repr(self.rule))
        step = call.beta if kept is None else call.beta * kept[..., None]
        A = -widen(self.log_rates_bias).view(-1, self.head_dim).exp()
        state = None if call.initial_state is None else call.initial_state.mT
        given = call.v, step, A, call.k, call.q, state
        if call.cu_seqlens is None and _fused_scan.can_fuse(*given):
            B, C = (per_value_head(normalised(vectors), call.v) for vectors in (call.k, call.q))
            x, by_head = call.v.to(call.out_dtype or call.v.dtype), call.v.shape[2:]
            out, state = _fused_scan.scan(
                x, step.view_as(x), A.view(*by_head, -1), B, C * self.head_dim**-0.5, state
            )
            return out, state.mT
        by_channel = call._replace(
            v=call.v.flatten(2)[..., None], g=step[..., None] * A, beta=step, rule="linear",
            initial_state=None if state is None else state.flatten(1, 2)[..., None],
        )  # fmt: skip
        out, state = run(by_channel, final_state)
        if state is not None:
            state = state[..., 0].unflatten(1, call.v.shape[2:]).mT
        return out.reshape(call.v.shape), state


def new_mixer(config: QDeltaConfig) -> Mixer:
    if config.rule not in get_args(Rule):
        raise bad("rule", f"one of {', '.join(get_args(Rule))}", repr(config.rule))
    return {"rwkv7": Rwkv7Mixer, "mamba": MambaMixer}.get(config.rule, Mixer)(config)
