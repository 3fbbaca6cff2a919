"""The Q-Delta layer, with the other rules as its ablations."""

import dataclasses
import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional

from qdelta._call import Call, bad
from qdelta._convolution import causal_convolution
from qdelta._layer_kernel import layer_kernel
from qdelta._raw_gates import softplus_decay, widen

__all__ = ["Cache", "QDelta"]

# The decays that each rule can have, its default first.
_DECAYS = {
    "qdelta": ("head", "key", "none"),
    "gdn": ("head", "key"),
    "deltanet": ("none",),
    "linear": ("none", "head", "key"),
}
_INITIAL_LAM_BIAS = -0.8


@dataclasses.dataclass
class Cache:
    """What one layer carries from call to call. It starts empty, and does not grow."""

    state: Tensor | None = None  #: [N, Hv, K, V]
    history: Tensor | None = None  #: [N, conv_size − 1, channels]: the convolution's last inputs


class QDelta(Module):
    """A token mixer, from [B, T, hidden_size] to the same shape.

        q, k, v = SiLU(convolution(W h)), with q and k normalised
        g = −exp(A_log) · softplus(W_a h + dt_bias),   β = σ(W_β h),   λ = σ(W_λ h + b)
        out = W_o (RMSNorm(o) ⊙ SiLU(W_g h))

    Args:
        num_heads: query and key heads.
        head_dim: K; hidden_size / num_heads by default.
        expand_v: V / K.
        num_v_heads: value heads, a multiple of num_heads.
        rule: which recurrence. Parameters that it does not use are left out.
        decay: one per "head", one per "key", or "none". By default per head for qdelta and gdn,
            and none for the others. Per key, gdn is KDA and linear is GLA.
        lam: a fixed λ, instead of a learned one.
        conv_size: the convolution's width; 0 leaves it out.
        allow_neg_eigval: let β reach 2.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int | None = None,
        *,
        expand_v: float = 2,
        num_v_heads: int | None = None,
        rule: Literal["qdelta", "gdn", "deltanet", "linear"] = "qdelta",
        decay: Literal["head", "key", "none"] | None = None,
        lam: float | None = None,
        conv_size: int = 4,
        allow_neg_eigval: bool = False,
        norm_eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.num_heads = num_heads
        self.head_dim = hidden_size // max(num_heads, 1) if head_dim is None else head_dim
        self.head_v_dim = round(self.head_dim * expand_v)
        self.num_v_heads = num_heads if num_v_heads is None else num_v_heads
        self.rule = rule
        self.decay = _DECAYS.get(rule, ("none",))[0] if decay is None else decay
        self.lam = lam
        self.conv_size = conv_size
        self.allow_neg_eigval = allow_neg_eigval
        self.norm_eps = norm_eps
        self._require_sound_sizes(expand_v)
        self._require_sound_rule()
        self._add_parameters()
        self.reset_parameters()

    def _require_sound_sizes(self, expand_v: float) -> None:
        for name in ("hidden_size", "num_heads", "head_dim", "num_v_heads"):
            if getattr(self, name) < 1:
                raise bad(name, "1 or more", getattr(self, name))
        if self.head_v_dim < 1 or not math.isclose(self.head_v_dim, self.head_dim * expand_v):
            raise bad("expand_v", f"a whole number when multiplied by {self.head_dim}", expand_v)
        if self.num_v_heads % self.num_heads:
            raise bad("num_v_heads", f"a multiple of {self.num_heads}", self.num_v_heads)
        if self.conv_size < 0:
            raise bad("conv_size", "0 or more", self.conv_size)

    def _require_sound_rule(self) -> None:
        if self.rule not in _DECAYS:
            raise bad("rule", f"one of {', '.join(_DECAYS)}", repr(self.rule))
        if self.decay not in _DECAYS[self.rule]:
            allowed = ", ".join(_DECAYS[self.rule])
            raise bad("decay", f"one of {allowed} for the rule {self.rule}", repr(self.decay))
        if self.lam is not None and self.rule != "qdelta":
            raise bad("lam", "none, because only the rule qdelta has one", self.lam)
        if self.lam is not None and not math.isfinite(self.lam):
            raise bad("lam", "a finite number", self.lam)
        if self.allow_neg_eigval and self.rule == "linear":
            raise bad("allow_neg_eigval", "False, because the rule linear has no beta", True)

    def _add_parameters(self) -> None:
        hidden, heads = self.hidden_size, self.num_v_heads
        keys, values = self.num_heads * self.head_dim, heads * self.head_v_dim
        self._widths = [keys, keys, values]
        self.qkv_proj = Linear(hidden, sum(self._widths), bias=False)
        if self.conv_size:
            self.conv_weight = Parameter(torch.empty(sum(self._widths), self.conv_size))
        if self.decay != "none":
            self.a_proj = self._decay_projection()
            self.A_log = Parameter(torch.empty(heads))
            per_key = self.decay == "key"
            self.dt_bias = Parameter(torch.empty((heads, self.head_dim) if per_key else (heads,)))
        if self.rule != "linear":
            self.beta_proj = Linear(hidden, heads, bias=False)
        if self.rule == "qdelta" and self.lam is None:
            self.lam_proj = Linear(hidden, heads, bias=False)
            self.lam_bias = Parameter(torch.empty(1))
        self.gate_proj = Linear(hidden, values, bias=False)
        self.norm_weight = Parameter(torch.empty(self.head_v_dim))
        self.out_proj = Linear(values, hidden, bias=False)

    def _decay_projection(self) -> Module:
        if self.decay == "head":
            return Linear(self.hidden_size, self.num_v_heads, bias=False)
        # Of low rank, as in GLA and KDA.
        return torch.nn.Sequential(
            Linear(self.hidden_size, self.head_dim, bias=False),
            Linear(self.head_dim, self.num_v_heads * self.head_dim, bias=False),
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the parameters that belong to no projection."""
        self.norm_weight.fill_(1)
        if self.conv_size:
            self.conv_weight.uniform_(-(self.conv_size**-0.5), self.conv_size**-0.5)
        if self.decay != "none":
            # As in Mamba-2: rates in [1, 16], and steps spread evenly in log over [0.001, 0.1].
            self.A_log.uniform_(1, 16).log_()
            self.dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()
        if self.rule == "qdelta" and self.lam is None:
            self.lam_bias.fill_(_INITIAL_LAM_BIAS)

    def extra_repr(self) -> str:
        fixed = "" if self.lam is None else f", lam={self.lam}"
        return f"rule={self.rule}, decay={self.decay}{fixed}, conv_size={self.conv_size}"

    def forward(
        self,
        hidden: Tensor,
        cache: Cache | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Mixes the tokens, after those that `cache` has seen, and brings the cache up to date.

        Args:
            cu_seqlens: [N + 1], the bounds of packed sequences, with B = 1.
            mask: [B, T], false or 0 at padding, which is skipped and has zero output.
        """
        sequences = self._count_sequences(hidden, cache, cu_seqlens, mask)
        padding = None if mask is None else (mask == 0)[..., None]
        if padding is not None:
            hidden = hidden.masked_fill(padding, 0)

        qkv, history = self.qkv_proj(hidden), None if cache is None else cache.history
        if self.conv_size:
            if history is None:
                history = qkv.new_zeros(sequences, self.conv_size - 1, qkv.shape[-1])
            kept = None if padding is None else ~padding[..., 0]
            qkv, history = causal_convolution(
                qkv, self.conv_weight, history.to(qkv.dtype), cu_seqlens, kept
            )
        qkv = functional.silu(qkv)
        g, beta, lam = self._gates(hidden)
        if padding is not None:
            # With k = 0 and g = 0 a token leaves the state as it is.
            qkv = qkv.masked_fill(padding, 0)
            g = g if g is None else g.flatten(2).masked_fill(padding, 0).view_as(g)

        q, k, v = torch.split(qkv, self._widths, -1)
        q, k = (torch.unflatten(part, -1, (self.num_heads, self.head_dim)) for part in (q, k))
        v = torch.unflatten(v, -1, (self.num_v_heads, self.head_v_dim))
        state = None if cache is None else cache.state
        call = Call(q, k, v, g, beta, lam, None, state, cu_seqlens, l2norm=True, rule=self.rule)
        out, state = layer_kernel(call, cache is not None)
        if cache is not None:
            # A copy, or the history would keep the whole prompt alive.
            cache.state, cache.history = state, None if history is None else history.clone()
        return self._gated_output(out, hidden)

    def _count_sequences(
        self, hidden: Tensor, cache: Cache | None, cu_seqlens: Tensor | None, mask: Tensor | None
    ) -> int:
        if hidden.ndim != 3 or hidden.shape[2] != self.hidden_size:
            raise bad("hidden", f"[B, T, {self.hidden_size}]", list(hidden.shape))
        if mask is not None and mask.shape != hidden.shape[:2]:
            raise bad("mask", f"[B, T] = {list(hidden.shape[:2])}", list(mask.shape))
        sequences = hidden.shape[0]
        if cu_seqlens is not None:
            if mask is not None:
                raise bad("mask", "none beside cu_seqlens", list(mask.shape))
            if sequences != 1:
                raise bad("cu_seqlens", "B = 1", f"hidden of {list(hidden.shape)}")
            if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
                raise bad("cu_seqlens", "[N + 1]", list(cu_seqlens.shape))
            sequences = cu_seqlens.shape[0] - 1
        if cache is not None and cache.history is not None:
            expected = (sequences, self.conv_size - 1, sum(self._widths))
            if cache.history.shape != expected:
                raise bad("cache", f"a history of {list(expected)}", list(cache.history.shape))
        return sequences

    def _gates(self, hidden: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """g, β and λ, in at least single precision."""
        g = beta = lam = None
        if self.decay != "none":
            a = self.a_proj(hidden).unflatten(-1, self.dt_bias.shape)
            g = softplus_decay(a, self.A_log, self.dt_bias)
        if self.rule != "linear":
            beta = widen(self.beta_proj(hidden)).sigmoid()
            beta = 2 * beta if self.allow_neg_eigval else beta
            if self.lam is not None:
                lam = torch.full_like(beta, self.lam)
            elif self.rule == "qdelta":
                lam = (widen(self.lam_proj(hidden)) + self.lam_bias).sigmoid()
        return g, beta, lam

    def _gated_output(self, out: Tensor, hidden: Tensor) -> Tensor:
        wide = widen(out)
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.norm_eps)
        gate = functional.silu(self.gate_proj(hidden))
        mixed: Tensor = self.out_proj((normed * self.norm_weight).flatten(2).to(gate.dtype) * gate)
        return mixed
