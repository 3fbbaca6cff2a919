"""Runs the checker on other libraries' kernels and on ours, and prints a table by kind of input."""

import argparse
import importlib
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from workload import Array, Shape, Workload

import qdelta

Check = Callable[..., qdelta.Report]
KINDS = (
    *("ordinary", "correlated-keys", "query-near-key", "identical-keys", "reflecting-keys"),
    *("long-keys", "tiny-decay", "fast-decay", "strong-decay", "huge-gate", "reset-gate"),
    *("extreme-gates", "tiny-and-padded", "large-state", "strided", "one-token-last"),
    *("trailing-tokens", "empty-sequences"),
)
ON_GPU: dict[str, Any] = {
    "device": "cuda",
    "dtypes": ["bfloat16"],
    "key_dims": [128],
    "value_dims": [128],
}


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _ours(method: str, **options: Any) -> qdelta.Report:
    def kernel(q: Any, k: Any, v: Any, **keywords: Any) -> Any:
        return qdelta.forward(q, k, v, method=method, **keywords)  # type: ignore[arg-type]

    takes: dict[str, Any] = {"l2norm": True, "packed": True} | options
    return qdelta.check(kernel, arrays="torch", rules=["gdn"], **takes)


def _transformers(name: str, **options: Any) -> qdelta.Report:
    kernel = _imported("transformers.models.qwen3_5.modeling_qwen3_5", name)
    return qdelta.check(kernel, preset="transformers", dtypes=["float32"], **options)


def _contender(module: str, name: str, **options: Any) -> qdelta.Report:
    """One of the CPU benchmark's, which copies its inputs."""

    def kernel(q: Array, k: Array, v: Array, g: Array, beta: Array, initial_state: Any) -> Any:
        batch, tokens, key_heads, key_dim = q.shape
        shape = Shape("prefill", batch, tokens, key_heads, v.shape[2], key_dim, v.shape[3])
        zeros = np.zeros((batch, v.shape[2], key_dim, v.shape[3]), np.float32)
        state = zeros if initial_state is None else initial_state
        contender = _imported(module, name)(Workload(shape, q, k, v, g, beta, state), 1)
        contender.run()
        return contender.results()

    sizes: dict[str, Any] = {"key_dims": [32], "value_dims": [32]}
    return qdelta.check(kernel, grouped_values=True, strided=False, **sizes, **options)


def _always_packed(function: Any, *, value_first: bool, batch_axis: bool) -> Callable[..., Any]:
    """With bounds and an initial state in every call, a library compiles one configuration."""
    import torch

    def kernel(q: Any, k: Any, v: Any, g: Any, beta: Any, **given: Any) -> Any:
        batch, tokens, heads, _ = v.shape
        if heads == 1 and batch_axis:  # which only the shrinking of a failure asks for
            raise ValueError("Triton would compile anew for another number of heads")
        bounds = given.get("cu_seqlens", tokens * torch.arange(batch + 1, device=v.device))
        dims = (v.shape[3], q.shape[3]) if value_first else (q.shape[3], v.shape[3])
        zeros = torch.zeros(len(bounds) - 1, heads, *dims, device=v.device)
        rows = [
            x.flatten(0, 1)[None] if batch_axis else x.flatten(0, 1) for x in (q, k, v, g, beta)
        ]
        out, state = function(
            *rows,
            initial_state=given.get("initial_state", zeros),
            cu_seqlens=bounds.long() if batch_axis else bounds.int(),
            output_final_state=True,
            use_qk_l2norm_in_kernel=given.get("l2norm", False),
        )
        return out.reshape(v.shape), state

    return kernel


def _on_gpu(module: str, name: str, **options: Any) -> qdelta.Report:
    fla = module.startswith("fla")
    kernel = _always_packed(_imported(module, name), value_first=not fla, batch_axis=fla)
    takes: dict[str, Any] = {"initial_state": True, "packed": True, "l2norm": fla}
    takes |= {"state_layouts": ["kv" if fla else "vk"]} | ON_GPU | options
    return qdelta.check(kernel, arrays="torch", **takes)


def _preset(preset: Any, module: str, name: str, **options: Any) -> qdelta.Report:
    kernel = _imported(module, name)
    return qdelta.check(
        kernel, preset=preset, scale=False, grouped_values=False, **ON_GPU, **options
    )


_CUDNN = "cudnn.linear_attention"
_VLLM = "vllm.third_party.flash_linear_attention.ops"
_KDA: dict[str, Any] = {"decays": ["key"]}

# The package whose version counts, and the check.
KERNELS: dict[str, tuple[str, Check]] = {
    "qdelta-cpu": ("qdelta", partial(_ours, "chunked")),
    "qdelta-cpu-recurrent": ("qdelta", partial(_ours, "recurrent")),
    "transformers": ("transformers", partial(_transformers, "torch_chunk_gated_delta_rule")),
    "transformers-recurrent": (
        "transformers",
        partial(_transformers, "torch_recurrent_gated_delta_rule"),
    ),
    "onnxruntime": ("onnxruntime", partial(_contender, "with_onnxruntime", "LinearAttention")),
    "onnxruntime-gdn": ("onnxruntime", partial(_contender, "with_onnxruntime", "GatedDeltaNet")),
    "ggml": ("llama-cpp-python", partial(_contender, "with_ggml", "Ggml")),
    "qdelta-cuda": ("qdelta", partial(_ours, "chunked", **ON_GPU)),
    "qdelta-cuda-recurrent": ("qdelta", partial(_ours, "recurrent", **ON_GPU)),
    "qdelta-cuda-kda": ("qdelta", partial(_ours, "chunked", **ON_GPU, **_KDA)),
    "fla": ("fla-core", partial(_on_gpu, "fla.ops", "chunk_gated_delta_rule")),
    "fla-kda": ("fla-core", partial(_on_gpu, "fla.ops", "chunk_kda", **_KDA)),
    "fla-recurrent": (
        "fla-core",
        partial(_preset, "fla", "fla.ops", "fused_recurrent_gated_delta_rule"),
    ),
    "flashinfer": (
        "flashinfer-python",
        partial(_preset, "flashinfer", "flashinfer.gdn_prefill", "chunk_gated_delta_rule"),
    ),
    "vllm": ("vllm", partial(_preset, "vllm", f"{_VLLM}.chunk", "chunk_gated_delta_rule")),
    "vllm-decode": (
        "vllm",
        partial(
            _preset,
            "vllm",
            f"{_VLLM}.fused_sigmoid_gating",
            "fused_sigmoid_gating_delta_rule_update",
        ),
    ),
    "cudnn": ("nvidia-cudnn-frontend", partial(_on_gpu, _CUDNN, "gated_delta_net")),
    "cudnn-kda": (
        "nvidia-cudnn-frontend",
        partial(_on_gpu, _CUDNN, "kimi_delta_attention", **_KDA),
    ),
}
_DIFFERENTIABLE = ("qdelta-cpu", "transformers", "qdelta-cuda", "fla", "cudnn")
KERNELS |= {
    f"{name}-backward": (package, partial(check, gradients=True))
    for name, (package, check) in KERNELS.items()
    if name.removesuffix("-kda") in _DIFFERENTIABLE
}


def by_kind(check: Check, kinds: Sequence[str]) -> Iterator[tuple[str, qdelta.Report]]:
    """A check for each kind that the kernel takes, so that every failure gets a report."""
    for kind in kinds:
        others = [other for other in KINDS if other != kind]
        cases = 14 if kind == "ordinary" else 6  # there are 14 ordinary lengths
        # Kernels that differ only in whether they can normalise then get the same cases.
        l2norm = {} if kind == "tiny-and-padded" else {"l2norm": False}
        try:
            yield kind, check(skip=others, cases=cases, seed=KINDS.index(kind), **l2norm)
        except ValueError as error:
            if "supports.skip" not in str(error):  # which says that no kind is left to run
                raise


def cell(kind: qdelta.KindReport) -> str:
    error = f"{kind.error:.0e}".replace("e-0", "e-").replace("e+0", "e")
    if kind.tensor and kind.tensor.startswith("grad_") and kind.verdict == "cannot tell":
        error += f" in `{kind.tensor}`"
    return {"agrees": error, "cannot tell": f"? {error}"}.get(kind.verdict, f"**{kind.diagnosis}**")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="+", choices=KERNELS)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="of input")
    options = parser.parse_args()
    cells = {}
    for name in options.kernels:
        package, check = KERNELS[name]
        version = qdelta.__version__ if package == "qdelta" else importlib.metadata.version(package)
        print(f"{name}, from {package} {version}", flush=True)
        for kind, report in by_kind(check, options.kinds):
            cells[kind, name] = cell(report.kinds[kind])
            print(f"{name} on {kind}: {cells[kind, name]}", flush=True)
            if not report:
                print(report, end="\n\n", flush=True)
    print("\n| Kind of input |", " | ".join(options.kernels), "|")
    print("|---" * (len(options.kernels) + 1) + "|")
    for kind in options.kinds:
        row = [cells.get((kind, name), "") for name in options.kernels]
        print(f"| `{kind}` |", " | ".join(row), "|")


if __name__ == "__main__":
    main()
