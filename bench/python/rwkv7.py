"""RWKV-7 on a GPU: qdelta's two steps a token beside FLA's own kernels, in bf16."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from fla.ops import chunk_rwkv7
from torch import Tensor
from torch.nn.functional import normalize

import qdelta
from layer import elapsed

ROWS, TOKENS, HEADS, HEAD_DIM = 8, 2048, 16, 64
LOWEST_LOG_DECAY = -math.exp(-0.5)  # of RWKV-7's layer, which tells FLA's kernels of it

Function = Callable[..., Any]

BOUND: dict[str, Any] = {"safe_gate": True, "lower_bound": LOWEST_LOG_DECAY, "chunk_size": 64}
FUNCTIONS: dict[str, Function] = {
    "qdelta, bounded decay": functools.partial(qdelta.fla.chunk_rwkv7, **BOUND),
    "FLA, bounded decay": functools.partial(chunk_rwkv7, **BOUND),
    "qdelta, any decay": qdelta.fla.chunk_rwkv7,
    "FLA, any decay": chunk_rwkv7,
}


def draw() -> list[Tensor]:
    """r, w, k, v, a and b, related as in the layer."""
    torch.manual_seed(0)
    r, w, k, v, rate = torch.randn(5, ROWS, TOKENS, HEADS, HEAD_DIM, device="cuda")
    removed = normalize(k, dim=-1)
    tensors = r, LOWEST_LOG_DECAY * (w - 3).sigmoid(), k, v, -removed, removed * rate.sigmoid()
    return [tensor.bfloat16().requires_grad_() for tensor in tensors]


def training(function: Function, inputs: list[Tensor]) -> list[Tensor]:
    """The output and the gradients. v stands in for the output's gradient."""
    out, _ = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, inputs[3].detach())]


def report(name: str, inputs: list[Tensor], exact: list[Tensor]) -> None:
    function = FUNCTIONS[name]
    pairs = zip(training(function, inputs), exact, strict=True)
    out, *gradients = (float((got[:1] - want).norm() / want.norm()) for got, want in pairs)
    with torch.no_grad():
        forward = elapsed(lambda: function(*inputs))
    both = elapsed(lambda: training(function, inputs))
    print(f"| {name} | {forward:.2f} | {both:.2f} | {out:.2%} | {max(gradients):.2%} |", flush=True)


def exact_results(inputs: list[Tensor]) -> list[Tensor]:
    """Of the first row, in float64 on the CPU."""
    wide = [tensor[:1].detach().cpu().double().requires_grad_() for tensor in inputs]
    return [result.cuda() for result in training(qdelta.fla.chunk_rwkv7, wide)]


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| | Forward, ms | With backward, ms | Error of the output | Of the worst gradient |")
    print("|---|---:|---:|---:|---:|")
    drawn = draw()
    exact = exact_results(drawn)
    for name in FUNCTIONS:
        report(name, drawn, exact)
