"""Where the time of `qdelta.nn.QDelta` goes on a GPU, in a forward and a backward pass."""

import argparse
import re
import statistics
from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from qdelta.nn import QDelta

ROWS, TOKENS, WIDTH, HEADS, HEAD_DIM = 8, 2048, 1024, 6, 128
CALLS, ROUNDS = 10, 5
# By the names of their kernels. Any other counts as the rest, as cuDNN's "implicit_gemm" does.
PARTS = {"recurrence": r"\bqd(elta)?::", "projections": r"nvjet|(?<!implicit_)gemm|gemv|cublas"}

Work = Callable[[], object]


def training_pass(compiled: bool) -> Work:
    """The paper's layer in bf16, warmed up."""
    layer = QDelta(WIDTH, HEADS, HEAD_DIM).to("cuda", torch.bfloat16)
    hidden = torch.randn(ROWS, TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)
    gradient, inputs = torch.randn_like(hidden), [hidden.requires_grad_(), *layer.parameters()]
    forward = torch.compile(layer, fullgraph=True) if compiled else layer

    def work() -> object:
        return torch.autograd.grad(forward(hidden), inputs, gradient)

    work()
    return work


def elapsed(work: Work) -> float:
    """Milliseconds a call in the median round, with any time that the GPU waits for Python."""
    rounds: list[float] = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        for _ in range(CALLS):
            work()
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) / CALLS)
    return statistics.median(rounds)


def kernel_times(work: Work) -> dict[str, float]:
    """Milliseconds a call, by kernel."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            work()
        torch.cuda.synchronize()
    return {e.key: e.self_device_time_total / 1e3 / CALLS for e in profiler.key_averages()}


def part_of(kernel: str) -> str:
    return next((part for part, names in PARTS.items() if re.search(names, kernel)), "rest")


def report(works: dict[str, Work], each_kernel: bool) -> None:
    print("| | Elapsed, ms | Recurrence | Projections | Rest | Share of the rest |")
    print("|---|---:|---:|---:|---:|---:|")
    totals = {name: elapsed(work) for name, work in works.items()}  # The profiler slows launches.
    for name, work in works.items():
        kernels = Counter(kernel_times(work))
        parts = dict.fromkeys([*PARTS, "rest"], 0.0)
        for kernel, time in kernels.most_common():
            parts[part_of(kernel)] += time
            if each_kernel and time > 0.005:
                print(f"    {time:.3f} {part_of(kernel):11} {kernel[:110]}")
        cells = " | ".join(f"{time:.2f}" for time in (totals[name], *parts.values()))
        print(f"| {name} | {cells} | {parts['rest'] / sum(parts.values()):.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    report({"eager": training_pass(False), "compiled": training_pass(True)}, arguments.kernels)
