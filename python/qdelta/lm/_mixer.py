"""`qdelta.nn.QDelta`, with what the language model's config adds to it."""

import math
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import Linear, Parameter, functional

from qdelta._call import Call, Variant, bad
from qdelta._layer_kernel import is_intercepted
from qdelta._parameters import new_parameter
from qdelta._raw_gates import widen
from qdelta.lm._config import QDeltaConfig
from qdelta.lm._transposed_gram import transposed_gram
from qdelta.nn import QDelta

# Trainer spares a parameter from weight decay only if its name has "bias" or ends in "_norm".
_NAMES = {"A_log": "log_rate_bias", "norm_weight": "output_norm"}
_OUTPUT_GATES = ("silu", "sigmoid", "none")


def _require_sound_options(config: QDeltaConfig) -> None:
    if config.output_gate not in _OUTPUT_GATES:
        raise bad("output_gate", f"one of {', '.join(_OUTPUT_GATES)}", repr(config.output_gate))
    if config.variant not in get_args(Variant):
        raise bad("variant", f"one of {', '.join(get_args(Variant))}", repr(config.variant))
    if config.variant != "none" and (config.rule != "qdelta" or config.decay == "key"):
        expected = "none, but for the rule qdelta without a decay per key"
        raise bad("variant", expected, repr(config.variant))
    if config.decay == "fixed" and config.rule != "linear":
        raise bad("decay", "fixed only for the rule linear", f"the rule {config.rule}")
    for name, default in (("lam_bias", None), ("lam_max", 1), ("lam_gate", False)):
        value = getattr(config, name)
        if value != default and (config.rule != "qdelta" or config.lam is not None):
            raise bad(name, f"{default}, because this model learns no λ", value)
        if value is not None and not math.isfinite(value):
            raise bad(name, "a finite number", value)


class Mixer(QDelta):
    def __init__(self, config: QDeltaConfig) -> None:
        _require_sound_options(config)
        super().__init__(
            config.hidden_size,
            config.num_heads,
            config.head_dim,
            expand_v=config.expand_v,
            num_v_heads=config.num_v_heads,
            rule=config.rule,  # type: ignore[arg-type]
            decay="none" if config.decay == "fixed" else config.decay,
            lam=config.lam if config.lam_bias is None else 0.0,  # which leaves out the learned b
            conv_size=config.conv_size,
            allow_neg_eigval=config.allow_neg_eigval,
            norm_eps=config.norm_eps,
        )
        self.fixed_decay = config.decay == "fixed"
        self.output_gate = config.output_gate
        self.constant_lam_bias = config.lam_bias
        self.lam_max = config.lam_max
        self.lam_gate = config.lam_gate
        self.variant = config.variant
        if config.output_gate == "none":
            del self.gate_proj
        if config.lam_bias is not None:
            self.lam_proj = Linear(self.hidden_size, self.num_v_heads, bias=False)
        if config.lam_gate:
            self.lam_gate_bias = new_parameter((self.num_v_heads,), torch.nn.init.zeros_)
            torch.nn.init.zeros_(self.lam_gate_bias)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        super().register_parameter(_NAMES.get(name, name), param)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(_NAMES.get(name, name))

    def extra_repr(self) -> str:
        lam = "" if self.lam is None or self.constant_lam_bias is not None else f", lam={self.lam}"
        decay = "fixed" if self.fixed_decay else self.decay
        return f"rule={self.rule}, decay={decay}{lam}, variant={self.variant}"

    def _gates(self, hidden: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        g, beta, lam = super()._gates(hidden)
        if self.fixed_decay:  # α = 1 − 2^(−5−h) in head h
            heads = torch.arange(self.num_v_heads, device=hidden.device)
            g = torch.log1p(-torch.exp2(-5.0 - heads)).repeat(*hidden.shape[:2], 1)
        if self.constant_lam_bias is not None:
            lam = (widen(self.lam_proj(hidden)) + self.constant_lam_bias).sigmoid()
        if lam is not None and self.lam_max != 1:
            lam = self.lam_max * lam
        if lam is not None and self.lam_gate:
            lam = widen(self.lam_gate_bias).tanh() * lam
        return g, beta, lam

    def _recurrence(self, call: Call, final_state: bool, kept: Tensor | None) -> tuple[Any, Any]:
        if self.variant == "none":
            return super()._recurrence(call, final_state, kept)
        if is_intercepted():
            expected = "none, because qdelta.memory follows the recurrence"
            raise bad("variant", expected, repr(self.variant))
        return transposed_gram(call, kept)

    def _gated_output(self, out: Tensor, hidden: Tensor) -> Tensor:
        if self.output_gate == "silu":
            return super()._gated_output(out, hidden)
        normed = functional.rms_norm(widen(out), [self.head_v_dim], eps=self.norm_eps)
        normed = (normed * self.norm_weight).flatten(2).to(hidden.dtype)
        if self.output_gate == "sigmoid":
            normed = normed * self.gate_proj(hidden).sigmoid()
        mixed: Tensor = self.out_proj(normed)
        return mixed
