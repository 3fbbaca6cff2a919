"""qdelta and its peers behind one interface."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor
from workloads import LOWEST_KEY_GATE, Inputs, Workload, bounds_of

import qdelta

# FLA would otherwise hand its calls to FlashQLA, which is timed under its own name.
os.environ["FLA_FLASH_QLA"] = "0"

Results = dict[str, Tensor]


def _leaves(x: Inputs) -> Inputs:
    floating = {n: t for n, t in x.items() if isinstance(t, Tensor) and t.is_floating_point()}
    return {name: tensor.detach().requires_grad_() for name, tensor in floating.items()}


@dataclass(frozen=True)
class Contender:
    name: str
    package: str
    takes: Callable[[Workload], bool]
    #: From the rule's name and the converted inputs to the output and the final state.
    call: Callable[[str, Inputs], Any]
    #: To its own conventions. This is not timed, as the kernels before it could do it.
    convert: Callable[[Inputs], Inputs] = dict
    value_first: bool = False

    @property
    def version(self) -> str | None:
        return next((found.version for found in distributions(name=self.package)), None)

    def results(self, rule: str, x: Inputs, d_out: Tensor | None = None) -> Results:
        """In qdelta's conventions, and with the gradients if `d_out` is given."""
        leaves = {} if d_out is None else _leaves(x)
        out, state = self.call(rule, self.convert(x | leaves))
        out = out.reshape(x["v"].shape)
        results = {"output": out, "state": state.mT if self.value_first else state}
        if d_out is not None:
            gradients = torch.autograd.grad(out, list(leaves.values()), d_out.to(out.dtype))
            results |= {f"d{name}": d for name, d in zip(leaves, gradients, strict=True)}
        return {name: result.detach() for name, result in results.items()}

    def work(self, rule: str, x: Inputs, d_out: Tensor | None = None) -> Callable[[], object]:
        """What is timed."""
        x = self.convert(x)
        if d_out is None:
            return lambda: self.call(rule, x)
        leaves = _leaves(x)
        x, wanted = x | leaves, list(leaves.values())
        given = d_out.view(*x["v"].shape[:-2], *d_out.shape[2:])  # packed, if the inputs are
        return lambda: torch.autograd.grad(self.call(rule, x)[0], wanted, given)


def _rwkv7(function: Any, x: Inputs) -> Any:
    """With the options that FLA's own layer sets, which choose its fastest kernels."""
    vectors = (x[name] for name in ("q", "g", "k", "v", "a", "b"))
    options = {"safe_gate": True, "lower_bound": -math.exp(-0.5), "chunk_size": 64}
    return function(*vectors, output_final_state=True, **options)


def _qdelta(rule: str, x: Inputs) -> Any:
    if rule == "RWKV-7":
        return _rwkv7(qdelta.fla.chunk_rwkv7, x)
    return (qdelta.advance(**x), x["state"]) if "state" in x else qdelta.forward(**x)


_IN_FLA = {
    "linear attention": "simple_gla",
    "simple GLA": "simple_gla",
    "GLA": "gla",
    "GDN": "gated_delta_rule",
    "KDA": "kda",
    "RWKV-7": "rwkv7",
}


def _fla(rule: str, x: Inputs) -> Any:
    from fla import ops

    method = "fused_recurrent" if x["q"].shape[1] == 1 else "chunk"
    function = getattr(ops, f"{method}_{_IN_FLA[rule]}")
    return _rwkv7(function, x) if rule == "RWKV-7" else function(**x, output_final_state=True)


def _for_fla(x: Inputs) -> Inputs:
    """Its faster kernel for KDA is used wherever the gate allows it."""
    others = {name: value for name, value in x.items() if name != "state_layout"}
    if "beta" in x and x["g"].dim() == 4 and x["g"].min() >= LOWEST_KEY_GATE:
        others["safe_gate"] = True
    return others | {"state_v_first": x.get("state_layout") == "vk"}


def _packed(x: Inputs) -> Inputs:
    batch, tokens = x["q"].shape[:2]
    rows = {name: x[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta")}
    return rows | {"cu_seqlens": x.get("cu_seqlens", bounds_of([tokens] * batch))}


def _flashinfer(rule: str, x: Inputs) -> Any:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    return chunk_gated_delta_rule(**x, output_final_state=True)


def _for_flashinfer(x: Inputs) -> Inputs:
    return _packed(x | {"g": x["g"].exp()})


def _cudnn(rule: str, x: Inputs) -> Any:
    from cudnn.linear_attention import gated_delta_net, kimi_delta_attention

    function = kimi_delta_attention if rule == "KDA" else gated_delta_net
    return function(**x, output_final_state=True)


def _for_cudnn(x: Inputs) -> Inputs:
    """Its kernels for Hopper want a key head for each value head."""
    group = x["v"].shape[2] // x["k"].shape[2]
    x = _packed(x | {name: x[name].repeat_interleave(group, dim=2) for name in "qk"})
    return x | {"cu_seqlens": x["cu_seqlens"].int()}


def _flashqla(rule: str, x: Inputs) -> Any:
    from flash_qla import chunk_gated_delta_rule

    return chunk_gated_delta_rule(**x, output_final_state=True)


def _is_plain_prefill(w: Workload, *rules: str) -> bool:
    """All that the peers with a fused kernel take."""
    plain = w.dtype == torch.bfloat16 and w.key_dim == w.value_dim == 128 and not w.time_innermost
    return plain and w.tokens > 1 and w.rule in rules


QDELTA = Contender("qdelta", "qdelta", lambda _: True, _qdelta)
FLA = Contender("FLA", "fla-core", lambda w: w.rule in _IN_FLA, _fla, _for_fla)
PEERS = (
    FLA,
    Contender(
        "FlashInfer",
        "flashinfer-python",
        lambda w: _is_plain_prefill(w, "GDN") and not w.training,
        _flashinfer,
        _for_flashinfer,
        value_first=True,
    ),
    Contender(
        "cuDNN",
        "nvidia-cudnn-frontend",
        lambda w: _is_plain_prefill(w, "GDN", "KDA"),
        _cudnn,
        _for_cudnn,
        value_first=True,
    ),
    Contender("FlashQLA", "flash-qla", lambda w: _is_plain_prefill(w, "GDN"), _flashqla),
)
