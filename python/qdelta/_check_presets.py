"""How other libraries' kernels are called, for `qdelta.check`."""

import math
from typing import Any, Literal

from qdelta._call import PER_TOKEN
from qdelta._check_adapter import Adapter, Arrays, Results

Preset = Literal["fla", "transformers", "flashinfer", "vllm", "heads-first"]

# What GPU kernels are built for. Each other size would be another compilation.
_TENSOR_CORES = {"dtypes": ["bfloat16"], "key_dims": [128], "value_dims": [128]}


def _packed(case: Arrays) -> dict[str, Any]:
    """The rows of a batch as packed sequences."""
    import torch

    if "cu_seqlens" in case:
        return dict(case)
    batch, tokens = case["q"].shape[:2]
    bounds = tokens * torch.arange(batch + 1, dtype=torch.int32, device=case["q"].device)
    rows = {name: case[name].flatten(0, 1)[None] for name in PER_TOKEN if name in case}
    return {**case, **rows, "cu_seqlens": bounds}


def _without_layout(case: Arrays) -> dict[str, Any]:
    """For a kernel whose states are always value-first."""
    return {name: value for name, value in case.items() if name != "state_layout"}


class _HeadsFirst(Adapter):
    """Tensors are [B, H, T, D], and gates [B, H, T]."""

    def call(self, case: Arrays) -> Results:
        turned = {name: case[name].swapaxes(1, 2) for name in PER_TOKEN if name in case}
        if all(_is_row_major(case[name]) for name in turned):
            turned = {n: a.contiguous() if self.torch else a.copy() for n, a in turned.items()}
        out, final_state = super().call({**case, **turned})
        return out.swapaxes(1, 2), final_state


def _is_row_major(array: Any) -> bool:
    return bool(array.is_contiguous() if hasattr(array, "detach") else array.flags.c_contiguous)


class _Transformers(Adapter):
    """The torch functions in a model's module. Only their names say that a decay is per key."""

    always_torch = True

    def implied_support(self) -> dict[str, Any]:
        name = getattr(self.kernel, "__name__", "") + type(self.kernel).__name__
        per_key = {"decays": ["key"]} if "kimi" in name else {}
        return super().implied_support() | {"dtypes": ["float32", "bfloat16"]} | per_key


class _Fla(Adapter):
    """The functions of fla.ops. Only their names say that a decay is per key."""

    always_torch = True

    def implied_support(self) -> dict[str, Any]:
        name = getattr(self.kernel, "__name__", "")
        support = super().implied_support() | _TENSOR_CORES
        if name.endswith(("_kda", "_gla")) and not name.endswith("simple_gla"):
            support["decays"] = ["key"]
        return support | {"grouped_values": name.endswith("gated_delta_rule")}

    def call(self, case: Arrays) -> Results:
        keywords = _without_layout(case)
        if "state_layout" in case:
            keywords["state_v_first"] = True
        if "cu_seqlens" in case:
            keywords["cu_seqlens"] = case["cu_seqlens"].long()
        return super().call(keywords)


class _FlashInfer(Adapter):
    """Its prefill: always packed, with no batch axis, exp(g) for g, and value-first states."""

    always_torch = True

    def implied_support(self) -> dict[str, Any]:
        # It asks for contiguous tensors, and takes use_qk_l2norm_in_kernel without heeding it.
        own = {"state_layouts": ["vk"], "grouped_values": True, "strided": False, "l2norm": False}
        return super().implied_support() | _TENSOR_CORES | own

    def call(self, case: Arrays) -> Results:
        keywords = _packed(_without_layout(case))
        keywords |= {name: keywords[name][0] for name in PER_TOKEN if name in keywords}
        keywords |= {"g": keywords["g"].exp(), "cu_seqlens": keywords["cu_seqlens"].long()}
        out, final_state = super().call(keywords)
        return out.unflatten(0, case["q"].shape[:2]), final_state


class _Vllm(Adapter):
    """Always packed, with value-first states. Decode updates a pool, whose slot 0 is padding."""

    always_torch = True

    def implied_support(self) -> dict[str, Any]:
        own = {"state_layouts": ["vk"], "grouped_values": True}
        return super().implied_support() | _TENSOR_CORES | own

    def call(self, case: Arrays) -> Results:
        import torch

        q, v = case["q"], case["v"]
        keywords = _packed(_without_layout(case))
        if not self.takes("ssm_state_indices"):
            out, final_state = super().call(keywords)
            return out.reshape(v.shape), final_state
        count = len(keywords["cu_seqlens"]) - 1
        shape = (count + 1, v.shape[2], v.shape[3], q.shape[3])
        pool = torch.full(shape, math.nan, device=v.device)
        slots = torch.arange(count, 0, -1, device=v.device)
        pool[slots] = case.get("initial_state", 0.0)
        # Each token's state goes to a slot of its own. Here all go to one, where the last stays.
        indices = slots.int()[:, None].repeat(1, q.shape[1])
        out, _ = super().call(keywords | {"initial_state": pool, "ssm_state_indices": indices})
        return out.reshape(v.shape), pool[slots]


PRESETS: dict[Preset | None, type[Adapter]] = {
    None: Adapter,
    "fla": _Fla,
    "transformers": _Transformers,
    "flashinfer": _FlashInfer,
    "vllm": _Vllm,
    "heads-first": _HeadsFirst,
}
