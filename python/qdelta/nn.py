"""The Q-Delta layer, with the other rules as its ablations."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional

from qdelta._cache import Cache, RecentCall, fork, refuse_recomputation, store
from qdelta._call import Call, bad, shape_of
from qdelta._convolution import causal_convolution
from qdelta._fused_convolution import can_fuse, silu_of_convolution
from qdelta._layer_kernel import layer_kernel
from qdelta._padding import zero_padding
from qdelta._parameters import new_parameter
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
# An entry of the output is at most the state's largest, give or take what the call adds to it.
_LARGEST_STATE_FOR_FP16 = 2.0**14


def _draw_conv_weight(weight: Tensor) -> None:
    weight.uniform_(-(weight.shape[-1] ** -0.5), weight.shape[-1] ** -0.5)


def _draw_rates(a_log: Tensor) -> None:
    """As in Mamba-2: in [1, 16]."""
    a_log.uniform_(1, 16).log_()


def _draw_steps(dt_bias: Tensor) -> None:
    """As in Mamba-2: softplus(dt_bias) is spread evenly in log over [0.001, 0.1]."""
    dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


def _fill_ones(weight: Tensor) -> None:
    weight.fill_(1)


def _fill_lam_bias(bias: Tensor) -> None:
    bias.fill_(_INITIAL_LAM_BIAS)


# The parameters that belong to no projection.
_INITIALISERS = {
    "norm_weight": _fill_ones,
    "conv_weight": _draw_conv_weight,
    "A_log": _draw_rates,
    "dt_bias": _draw_steps,
    "lam_bias": _fill_lam_bias,
}


def _parameter(name: str, *shape: int) -> Parameter:
    return new_parameter(shape, _INITIALISERS[name])


def _output_dtype(v: Tensor, state: Tensor | None) -> torch.dtype | None:
    """float32 where an fp16 output could overflow before the norm brings it back into range."""
    if v.dtype != torch.float16:
        return None
    # On a GPU, a prompt runs on the tensor cores only if its output has the type of its input.
    if v.is_cuda and v.shape[1] >= 16:
        if state is None or state.numel() == 0:
            return None
        readable = not (torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing())
        if readable and state.detach().abs().max() < _LARGEST_STATE_FOR_FP16:
            return None
    return torch.float32


def _may_be_offloaded(projection: Module) -> bool:
    """Offloading replaces, wraps or hooks it, and fetches its weight only when it is called."""
    wrapped = type(projection) is not Linear or "forward" in vars(projection)
    return wrapped or bool(projection._forward_pre_hooks)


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
            self.conv_weight = _parameter("conv_weight", sum(self._widths), self.conv_size)
        if self.decay != "none":
            self.a_proj = self._decay_projection()
            self.A_log = _parameter("A_log", heads)
            per_key = [self.head_dim] if self.decay == "key" else []
            self.dt_bias = _parameter("dt_bias", heads, *per_key)
        if self.rule != "linear":
            self.beta_proj = Linear(hidden, heads, bias=False)
        if self.rule == "qdelta" and self.lam is None:
            self.lam_proj = Linear(hidden, heads, bias=False)
            self.lam_bias = _parameter("lam_bias", 1)
        self.gate_proj = Linear(hidden, values, bias=False)
        self.norm_weight = _parameter("norm_weight", self.head_v_dim)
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
        for name, initialise in _INITIALISERS.items():
            if hasattr(self, name):
                initialise(getattr(self, name))

    def new_cache(self, sequences: int) -> Cache:
        """As good as an empty Cache, but with tensors, which an exported program needs."""
        like = self.norm_weight.detach()
        state = widen(like).new_zeros(sequences, self.num_v_heads, self.head_dim, self.head_v_dim)
        if not self.conv_size:
            return Cache(state)
        return Cache(state, like.new_zeros(sequences, self.conv_size - 1, sum(self._widths)))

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
            cu_seqlens: [N + 1], the bounds of packed sequences, with B = 1. Any tokens after the
                last bound are padding.
            mask: [B, T], false or 0 at padding, which is skipped and has zero output.
        """
        sequences = self._count_sequences(hidden, cache, cu_seqlens, mask)
        self._require_memory(hidden)
        if cache is None:
            return self._mix(hidden, None, sequences, cu_seqlens, mask)
        refuse_recomputation(cache, hidden)
        if cu_seqlens is not None or not 0 < cache.max_crop < hidden.shape[1]:
            return self._mix(hidden, cache, sequences, cu_seqlens, mask)
        # The tokens that can be taken back run apart, so that the state before them is known.
        outputs = [
            self._mix(
                hidden[:, part], cache, sequences, None, mask if mask is None else mask[:, part]
            )
            for part in (slice(-cache.max_crop), slice(-cache.max_crop, None))
        ]
        return torch.cat(outputs, 1)

    def step(
        self,
        hidden: Tensor,
        cache: Cache | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Cache]:
        """Calls the layer, but leaves `cache` as it is and returns the next one beside the output.

        This can be run twice, as activation checkpointing does.
        """
        following = Cache() if cache is None else fork(cache)
        return self(hidden, following, cu_seqlens=cu_seqlens, mask=mask), following

    def _mix(
        self,
        hidden: Tensor,
        cache: Cache | None,
        sequences: int,
        cu_seqlens: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor:
        kept = None if mask is None else mask != 0
        padding = None if kept is None else ~kept[..., None]
        if padding is not None:
            hidden = hidden.masked_fill(padding, 0)
        hidden = zero_padding(hidden, cu_seqlens)

        projected = self.qkv_proj(hidden)
        before = history = None
        plain = cache is None and cu_seqlens is None and mask is None
        if plain and self.conv_size and can_fuse(projected, self.conv_weight):
            q, k, v = silu_of_convolution(projected, self.conv_weight, self._widths[0])
        else:
            qkv = projected
            if self.conv_size:
                before = self._history(cache, projected, sequences)
                qkv, history = causal_convolution(qkv, self.conv_weight, before, cu_seqlens, kept)
            qkv = functional.silu(qkv)
            qkv = qkv if padding is None else qkv.masked_fill(padding, 0)
            q, k, v = torch.split(qkv, self._widths, -1)
        g, beta, lam = self._gates(hidden)
        if padding is not None and g is not None:
            # With k = 0 and g = 0 a token leaves the state as it is.
            g = g.flatten(2).masked_fill(padding, 0).view_as(g)

        q, k = (torch.unflatten(part, -1, (self.num_heads, self.head_dim)) for part in (q, k))
        v = torch.unflatten(v, -1, (self.num_v_heads, self.head_v_dim))
        state = None if cache is None else cache.state
        call = Call(
            q, k, v, g=g, beta=beta, lam=lam, initial_state=state, cu_seqlens=cu_seqlens,
            l2norm=True, rule=self.rule, out_dtype=_output_dtype(v, state),
        )  # fmt: skip
        out, state = self._recurrence(call, cache is not None, kept)
        if cache is not None:
            recent = RecentCall(call, before, projected, kept) if cu_seqlens is None else None
            store(cache, state, history, recent)
        return self._gated_output(out, hidden)

    def _history(self, cache: Cache | None, projected: Tensor, sequences: int) -> Tensor:
        if cache is None or cache.history is None:
            return projected.new_zeros(sequences, self.conv_size - 1, projected.shape[-1])
        return cache.history.to(projected.dtype)

    def _recurrence(self, call: Call, final_state: bool, kept: Tensor | None) -> tuple[Any, Any]:
        return layer_kernel(call, final_state)

    def _require_memory(self, hidden: Tensor) -> None:
        """Some of torch's own operators answer a weight on the meta device with garbage."""
        if hidden.is_meta:
            return
        for prefix, module in self.named_modules():
            for name, parameter in module._parameters.items():
                missing = parameter is not None and parameter.is_meta
                if missing and (module is self or not _may_be_offloaded(module)):
                    path = f"{prefix}.{name}" if prefix else name
                    raise bad(path, f"a parameter on {hidden.device}", "one on the meta device")

    def _count_sequences(
        self, hidden: Tensor, cache: Cache | None, cu_seqlens: Tensor | None, mask: Tensor | None
    ) -> int:
        if hidden.ndim != 3 or hidden.shape[2] != self.hidden_size:
            raise bad("hidden", f"[B, T, {self.hidden_size}]", list(hidden.shape))
        if cache is not None and not isinstance(cache, Cache):
            raise bad("cache", "a qdelta.nn.Cache", f"a {type(cache).__name__}")
        if mask is not None and shape_of("mask", mask, "[B, T]", 2) != hidden.shape[:2]:
            raise bad("mask", f"[B, T] = {list(hidden.shape[:2])}", list(mask.shape))
        sequences = hidden.shape[0]
        if cu_seqlens is not None:
            if mask is not None:
                raise bad("mask", "none beside cu_seqlens", list(mask.shape))
            if sequences != 1:
                raise bad("cu_seqlens", "B = 1", f"hidden of {list(hidden.shape)}")
            if shape_of("cu_seqlens", cu_seqlens, "[N + 1]", 1)[0] < 2:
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
        # In the shape of the norm, so that a compiler makes one kernel of both.
        gate = functional.silu(self.gate_proj(hidden).view_as(out))
        mixed: Tensor = self.out_proj(
            ((normed * self.norm_weight).to(gate.dtype) * gate).flatten(2)
        )
        return mixed
